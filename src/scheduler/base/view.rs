//! What counts as free, for one workload, in both ledgers.
//!
//! Each ledger keeps two figures. *Now* counts everything that is held. *Later* is what will be
//! held once draining workloads have left and nominations have landed. Reservations come on top.

use std::collections::BTreeSet;

use crate::model::{Amount, Span, Time, after};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tense {
    /// Free now and later: what an admission may use.
    Both,
    /// What a nomination or a reservation may count on.
    Later,
    /// Free now, even if nominated. Only explanations ask.
    Now,
    /// What there would be if nothing ran.
    Empty,
}

/// How long a workload would stay, which decides the reservations that it may pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stay {
    /// It passes all of them.
    Exempt,
    /// It can be evicted from this time on.
    Preemptible(Time),
    /// It is gone by this time.
    Until(Time),
    /// It passes none, and counts on nothing that leaves for them: it is planning its own.
    Planning,
}

/// A stay that has not begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PlannedStay {
    Exempt,
    Preemptible(Span),
    For(Span),
}

impl PlannedStay {
    pub fn from(self, now: Time) -> Stay {
        match self {
            Self::Exempt => Stay::Exempt,
            Self::Preemptible(span) => Stay::Preemptible(after(now, span)),
            Self::For(Span::MAX) => View::FOR_EVER,
            Self::For(span) => Stay::Until(after(now, span)),
        }
    }
}

/// The order in which reservations were granted, or last moved.
pub type Seniority = u64;

#[derive(Clone, Copy, Debug)]
pub struct View {
    pub tense: Tense,
    pub stay: Stay,
    /// The workload's own reservation, which is never in its way.
    pub own: Option<Seniority>,
    /// It takes exactly what it reserved, which younger reservations were planned around.
    pub as_reserved: bool,
}

impl View {
    pub const FOR_EVER: Stay = Stay::Until(Time::MAX_UTC);

    pub const fn new(tense: Tense, stay: Stay) -> Self {
        Self { tense, stay, own: None, as_reserved: false }
    }

    pub const fn exempt(tense: Tense) -> Self {
        Self::new(tense, Stay::Exempt)
    }

    pub fn heeds_reservations(&self) -> bool {
        self.stay != Stay::Exempt && self.tense != Tense::Empty
    }

    /// Whether the workload is out of the way of a reservation with this start.
    pub fn passes(&self, start: Option<Time>) -> bool {
        match self.stay {
            Stay::Exempt => true,
            Stay::Preemptible(from) => start.is_none_or(|start| from < start),
            Stay::Until(end) => start.is_some_and(|start| end <= start),
            Stay::Planning => false,
        }
    }

    pub fn ignores(&self, seniority: Seniority, juniors_too: bool) -> bool {
        self.own.is_some_and(|own| seniority == own || (juniors_too && seniority > own))
    }
}

/// Which of a ledger's two figures a charge counts in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Presence {
    pub now: bool,
    pub later: bool,
}

impl Presence {
    pub const LATER: Self = Self { now: false, later: true };

    pub fn held(leaving: bool) -> Self {
        Self { now: true, later: !leaving }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Add,
    Remove,
}

impl Change {
    pub fn of(self, amount: Amount) -> Amount {
        match self {
            Self::Add => amount,
            Self::Remove => Amount::ZERO - amount,
        }
    }

    pub fn apply<T: Ord>(self, set: &mut BTreeSet<T>, value: T) {
        match self {
            Self::Add => set.insert(value),
            Self::Remove => set.remove(&value),
        };
    }
}
