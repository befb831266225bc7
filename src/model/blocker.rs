//! Why a workload waits. Conditions, `muster why` and metrics all read this one value.

use std::fmt;

/// The kind of a blocker. Its name is the reason of the `muster.dev/Waiting` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    /// Quota is in use.
    Quota,
    /// The nodes have too little room left.
    Capacity,
    /// The nodes have enough room in all, in pieces that are too small.
    Fragmentation,
    /// A job ahead of it, or a reservation, comes first.
    JobAhead,
    /// It waits for its victims to stop.
    Preempting,
    /// It was preempted or evicted and its pods are stopping.
    Evicted,
    Backoff,
    /// It, or its queue, is held.
    Held,
    /// Its admission checks are not ready.
    Checks,
    /// It cannot start until someone changes it, its queue or the cluster.
    Never,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocker {
    /// Found outside the engine, which only passes it on.
    Outside { cause: Cause, message: String, advice: String },
}

impl Blocker {
    pub fn cause(&self) -> Cause {
        match self {
            Self::Outside { cause, .. } => *cause,
        }
    }

    /// What would help, as one sentence.
    pub fn advice(&self) -> String {
        match self {
            Self::Outside { advice, .. } => advice.clone(),
        }
    }
}

/// What is in the way, in plain words that name no job of another namespace.
impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Outside { message, .. } => f.write_str(message),
        }
    }
}
