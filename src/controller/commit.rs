//! How far an admission has come between the scheduler's decision and the watch showing it stored.

use crate::api::kueue::Workload;
use crate::model::{Span, Time, after};

/// How long a workload whose admission cannot be stored leaves the room to others.
const REFUSED_PAUSE: Span = Span::seconds(10);

/// `generation` is that of the Workload for which it was decided.
#[derive(Debug, Default, PartialEq, Eq)]
pub enum Commit {
    #[default]
    Idle,
    Unsent {
        generation: Option<i64>,
        awaits: Option<Awaited>,
        has_repeated_dry_run: bool,
    },
    /// While the Workload is at `version`, the write may yet be stored.
    Sent {
        generation: Option<i64>,
        version: Option<String>,
        has_lost_reply: bool,
    },
    Refused {
        why: String,
        until: Time,
    },
}

/// What keeps an admission from being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    ResourceQuota { since: Time },
    DryRun,
}

impl Commit {
    pub fn decided(workload: &Workload) -> Self {
        Self::Unsent { generation: workload.metadata.generation, awaits: None, has_repeated_dry_run: false }
    }

    pub fn refused(why: String, now: Time) -> Self {
        Self::Refused { why, until: after(now, REFUSED_PAUSE) }
    }

    pub fn awaits(&self) -> Option<Awaited> {
        match self {
            Self::Unsent { awaits, .. } => *awaits,
            _ => None,
        }
    }

    pub fn send(&mut self, workload: &Workload) {
        let version = workload.metadata.resource_version.clone();
        match self {
            Self::Unsent { generation, .. } => {
                *self = Self::Sent { generation: *generation, version, has_lost_reply: false };
            }
            Self::Sent { version: sent_at, .. } => *sent_at = version,
            Self::Idle | Self::Refused { .. } => {}
        }
    }

    pub fn lose_reply(&mut self) {
        if let Self::Sent { has_lost_reply, .. } = self {
            *has_lost_reply = true;
        }
    }

    pub fn refuse(&mut self, why: String, now: Time) {
        match self {
            // The write that got no reply may yet be stored, so one refusal proves nothing.
            Self::Sent { has_lost_reply: lost @ true, .. } => *lost = false,
            _ => *self = Self::refused(why, now),
        }
    }

    /// Whether the admission must stay charged. `is_wanted` says that the workload should still run.
    pub fn stands(&self, workload: &Workload, is_wanted: bool) -> bool {
        match self {
            Self::Sent { version, .. } if *version == workload.metadata.resource_version => true,
            Self::Unsent { generation, .. } | Self::Sent { generation, .. } => {
                is_wanted && *generation == workload.metadata.generation
            }
            Self::Idle | Self::Refused { .. } => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn workload(generation: i64, version: &str) -> Workload {
        let mut workload = Workload::default();
        workload.metadata.generation = Some(generation);
        workload.metadata.resource_version = Some(version.into());
        workload
    }

    #[test]
    fn an_admission_that_may_yet_be_stored_stays_charged() {
        let seen = workload(1, "5");
        let mut commit = Commit::decided(&seen);
        assert!(commit.stands(&seen, true) && !commit.stands(&seen, false));
        assert!(!commit.stands(&workload(2, "6"), true));

        commit.send(&seen);
        assert!(commit.stands(&seen, false) && !commit.stands(&workload(1, "6"), false));

        commit.lose_reply();
        commit.send(&seen);
        commit.refuse("no".into(), Time::UNIX_EPOCH);
        assert!(commit.stands(&seen, false));
        commit.refuse("no".into(), Time::UNIX_EPOCH);
        assert!(!commit.stands(&seen, true));
    }
}
