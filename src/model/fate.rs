//! How a job has ended, as far as an array or a job that waits for it is concerned.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Unfinished,
    /// By its own fault, or stopped for good, as at its time limit.
    Failed,
    /// Deleted before it had ended.
    Cancelled,
    Succeeded,
}

impl Fate {
    pub const ALL: [Self; 4] = [Self::Unfinished, Self::Failed, Self::Cancelled, Self::Succeeded];

    pub fn of_outcome(has_succeeded: bool) -> Self {
        if has_succeeded { Self::Succeeded } else { Self::Failed }
    }

    pub fn has_ended(self) -> bool {
        self != Self::Unfinished
    }

    /// As it is stored.
    pub fn word(self) -> &'static str {
        match self {
            Self::Unfinished => "Unfinished",
            Self::Failed => "Failed",
            Self::Cancelled => "Cancelled",
            Self::Succeeded => "Succeeded",
        }
    }

    /// To follow a job's name.
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Unfinished => "has not ended",
            Self::Failed => "has failed",
            Self::Cancelled => "was cancelled",
            Self::Succeeded => "has succeeded",
        }
    }
}
