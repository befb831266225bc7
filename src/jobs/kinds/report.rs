//! What an object's status says.

use serde_json::Value;

use super::field::{text, time};
use crate::jobs::items;
use crate::model::Time;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub succeeded: bool,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub outcome: Option<Outcome>,
    /// Its outcome is settled, and its controller has yet to finish with it.
    pub is_winding_up: bool,
    pub ended_at: Option<Time>,
    /// Its pods that have succeeded, collected ones included, if it counts them.
    pub succeeded_pods: Option<u32>,
    /// The kind has no status in which it could ever say how it ended.
    pub is_mute: bool,
    /// These three are only shown to people.
    pub is_running: bool,
    pub retries: u32,
    /// Its first rank has succeeded, and others still run.
    pub has_stragglers: bool,
}

/// The first of these conditions that is true.
pub fn holding<'a>(status: &'a Value, kinds: &[&str]) -> Option<&'a Value> {
    let is_wanted = |condition: &Value| kinds.iter().any(|kind| condition["type"] == *kind);
    items(&status["conditions"])
        .iter()
        .find(|condition| condition["status"] == "True" && is_wanted(condition))
}

impl Report {
    /// From the first true condition among those that stand for success and for failure.
    pub fn from_conditions(status: &Value, success: &[&str], failure: &[&str]) -> Self {
        let Some(condition) = holding(status, &[success, failure].concat()) else { return Self::default() };
        let succeeded = success.iter().any(|kind| condition["type"] == *kind);
        Self {
            outcome: Some(Outcome { succeeded, message: text(&condition["message"]) }),
            ended_at: time(&status["completionTime"]).or(time(&condition["lastTransitionTime"])),
            ..Self::default()
        }
    }
}
