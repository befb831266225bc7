//! What a lifecycle asks to have done, and when it wants to look again.

use super::slots::Slot;
use crate::api::appwrapper::PodSetInfo;
use crate::api::names;
use crate::api::write::{Kind, Target, Write};
use crate::model::{Blocker, Cause, Container, Pod, Span, Time, after};

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Write(Write),
    /// Creates or deletes a component of an AppWrapper.
    Component(Write),
    /// Pins a pod that another controller made, and lifts its gate.
    Ungate {
        pod: Target,
        slot: Slot,
        admission: Option<Box<PodSetInfo>>,
    },
    /// Asks what the API server would make of a pod. `digest` comes back with the answer.
    DryRun {
        digest: u64,
        write: Write,
    },
    /// An event. Nothing depends on it.
    Note(Write),
    /// Stores the end of a rank's log, if it can be read.
    KeepLog {
        job: Target,
        container: Container,
        attempt: u32,
    },
    /// Asks the API server whether a component that the cache lacks is really gone.
    Confirm(Target),
    /// Looks for a log line later than `since`.
    Listen {
        containers: Vec<Container>,
        since: Time,
    },
}

/// The requests of a stage run side by side, and a stage runs only if the one before it was stored.
pub type Sequence = Vec<Vec<Request>>;

/// The present, and the earliest deadline that was asked about and has not come yet.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    pub now: Time,
    pub wake_at: Option<Time>,
}

impl Clock {
    pub fn new(now: Time) -> Self {
        Self { now, wake_at: None }
    }

    pub fn reached(&mut self, deadline: Time) -> bool {
        if self.now < deadline {
            self.wake_at = Some(self.wake_at.map_or(deadline, |earlier| earlier.min(deadline)));
        }
        self.now >= deadline
    }

    /// Whether `span` has passed since a stored time. Storing drops the fraction of a second, so a
    /// second is added and no period is ever cut short.
    pub fn elapsed(&mut self, since: Time, span: Span) -> bool {
        span <= Span::zero() || self.reached(after(after(since, span), Span::seconds(1)))
    }
}

/// Why a job does not run, as its conditions say it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Waiting {
    pub cause: Cause,
    /// What is in the way.
    pub obstacle: String,
    pub advice: String,
}

impl Waiting {
    pub fn new(cause: Cause, what: &str, advice: &str) -> Self {
        // A condition's message is limited to 32 KiB, and parts of this one are users' text.
        let mut obstacle: String = what.chars().take(2000).collect();
        obstacle.extend((!advice.is_empty() && !obstacle.ends_with('.')).then_some('.'));
        Self { cause, obstacle, advice: advice.into() }
    }

    /// The same, after some words that say where.
    pub fn within(self, place: &str) -> Self {
        Self { obstacle: format!("{place} {}", self.obstacle), ..self }
    }

    pub fn reason(&self) -> String {
        format!("{:?}", self.cause)
    }

    pub fn message(&self) -> String {
        [self.obstacle.as_str(), if self.advice.is_empty() { "" } else { names::ADVICE }, &self.advice]
            .concat()
    }
}

impl From<&Blocker> for Waiting {
    fn from(blocker: &Blocker) -> Self {
        Self::new(blocker.cause(), &blocker.to_string(), &blocker.advice())
    }
}

/// The pod, at any version.
pub fn pod_target(pod: &Pod) -> Target {
    Target::named(Kind::pod(), &pod.namespace, &pod.name, &pod.uid)
}

/// The pod, unless it has changed since it was seen.
pub fn pod_as_seen(pod: &Pod) -> Target {
    Target { version: pod.version.to_string(), ..pod_target(pod) }
}

/// Nothing for the first two in a row, then ten seconds, doubling up to ten minutes.
pub fn repeat_pause(in_a_row: u32) -> Span {
    match in_a_row.checked_sub(3) {
        None => Span::zero(),
        Some(doublings) => Span::seconds(10 << doublings.min(6)).min(Span::minutes(10)),
    }
}

/// The longest that GPUs are left idle after a fault, unless someone asks for it.
const LONGEST_FAULT_PAUSE: Span = Span::seconds(90);

/// After so many faults in a row that spend no retry.
pub fn fault_pause(in_a_row: u32) -> Span {
    repeat_pause(in_a_row).min(LONGEST_FAULT_PAUSE)
}

/// After so many of a job's own faults in a row: nothing for the first, then ten seconds, doubling.
pub fn retry_pause(in_a_row: u32) -> Span {
    fault_pause(in_a_row.saturating_add(1))
}

/// How long a report waits for the rest of a gang's pods to start or end, counted from a stored time.
pub const SETTLING: Span = Span::seconds(2);

/// A run that lasted this long ends a series of repeated faults.
pub const STEADY_RUN: Span = Span::minutes(10);
