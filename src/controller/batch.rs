//! The requests that come of reconciling one key, and how each ended.

use serde_json::value::RawValue;

use super::work_queue::{Key, Lane};
use crate::api::watch::version_number;
use crate::api::write::{Outcome, Target, Verb};
use crate::lifecycle::request::Sequence;
use crate::model::Name;
use crate::operators::appwrapper::Logs;

pub struct Batch {
    pub key: Key,
    pub lane: Lane,
    pub namespace: Name,
    /// Each runs by itself, whatever becomes of the others.
    pub sequences: Vec<Sequence>,
    pub log_lines: u32,
}

pub enum Response {
    Wrote {
        verb: Verb,
        target: Target,
        is_component: bool,
        outcome: Outcome,
    },
    /// Whether a component exists, if the API server answered.
    Exists(Option<bool>),
    Heard(Logs),
    /// The pod as it would be stored, without its bulk.
    DryRun {
        digest: u64,
        pod: Result<Box<RawValue>, Outcome>,
    },
}

pub struct Report {
    pub key: Key,
    pub lane: Lane,
    pub results: Vec<Response>,
}

impl Response {
    pub fn is_success(&self) -> bool {
        match self {
            Self::Wrote { verb: Verb::Delete, target, outcome: Outcome::Outdated, .. } => {
                target.version.is_empty()
            }
            // A write that changed nothing would be repeated at once, and for ever.
            Self::Wrote { verb, target, outcome: Outcome::Stored(version), .. } => {
                *verb == Verb::Delete || *version != version_number(&target.version)
            }
            Self::Wrote { .. } => false,
            Self::Exists(exists) => *exists == Some(false),
            Self::Heard(_) | Self::DryRun { .. } => true,
        }
    }
}
