//! Why the controller decides nothing. The loop, the log, `/readyz` and the metrics all read this.

use std::fmt;

use super::Controller;
use crate::metrics::names;
use crate::model::{Span, Time, after};

const AWAIT_RENEWAL: Span = Span::milliseconds(250);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Halt {
    /// What it knows may be out of date, and this says which watch is not live.
    Blind(String),
    LeaseNotRenewed,
    PreviousController {
        which: String,
        until: Time,
    },
}

impl Halt {
    /// The values of the metric's label.
    pub const CAUSES: [&str; 3] = ["blind", "lease", "previous_controller"];

    pub fn cause(&self) -> &'static str {
        Self::CAUSES[match self {
            Self::Blind(_) => 0,
            Self::LeaseNotRenewed => 1,
            Self::PreviousController { .. } => 2,
        }]
    }

    /// When it may be over, even if no watch says anything.
    pub fn check_at(&self, now: Time) -> Option<Time> {
        match self {
            Self::Blind(_) => None,
            Self::LeaseNotRenewed => Some(after(now, AWAIT_RENEWAL)),
            Self::PreviousController { until, .. } => Some(*until),
        }
    }
}

impl fmt::Display for Halt {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Blind(why) => write!(out, "muster cannot see the cluster: {why}"),
            Self::LeaseNotRenewed => write!(out, "muster cannot renew its lease"),
            Self::PreviousController { which, .. } => write!(out, "{which}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readiness {
    Starting,
    Ready,
    /// The webhooks are served, but nothing is decided, for this reason.
    Halted(String),
}

impl Controller {
    /// Tells the log and the counter when a halt begins or ends. Returns what the probe now says, if that is new.
    pub(super) fn report(&mut self, halt: Option<&Halt>, now: Time) -> Option<Readiness> {
        if matches!(halt, Some(Halt::Blind(_))) && self.starting_until.is_some_and(|until| now < until) {
            return None;
        }
        let readiness =
            |halt: Option<&Halt>| halt.map_or(Readiness::Ready, |halt| Readiness::Halted(halt.to_string()));
        let is_reworded =
            self.starting_until.take().is_some() || readiness(halt) != readiness(self.halted.as_ref());
        let is_new = halt.map(Halt::cause) != self.halted.as_ref().map(Halt::cause);
        match halt {
            Some(halt) if is_new || (is_reworded && !matches!(halt, Halt::Blind(_))) => {
                tracing::error!("{halt}; nothing is decided until that is over");
                self.counters.add(&names::HALTS, &[("cause", halt.cause())], f64::from(is_new));
            }
            None if is_new => tracing::info!("the halt is over"),
            _ => {}
        }
        self.halted = halt.cloned();
        is_reworded.then(|| readiness(halt))
    }

    pub(super) fn halt(&self, now: Time) -> Option<Halt> {
        if let Some(why) = self.watches.blindness(!self.started) {
            return Some(Halt::Blind(why));
        }
        if !self.may_write {
            return Some(Halt::LeaseNotRenewed);
        }
        let has_queue =
            |namespace: &str| self.setup_cache.local_queues.keys().any(|id| *id.namespace == *namespace);
        self.predecessors
            .leading(has_queue, now)
            .map(|(which, until)| Halt::PreviousController { which, until })
    }
}
