//! A training job's conditions. Their order matters: `kubectl get` shows the last as the job's state.

use crate::api::pytorchjob::{JobCondition, JobStatus};
use crate::api::{names, time};
use crate::lifecycle::request::Waiting;
use crate::model::Time;

pub const CREATED: &str = "Created";
pub const SUSPENDED: &str = "Suspended";
pub const RUNNING: &str = "Running";
pub const RESTARTING: &str = "Restarting";
pub const SUCCEEDED: &str = "Succeeded";
pub const FAILED: &str = "Failed";

pub fn find<'a>(status: &'a JobStatus, kind: &str) -> Option<&'a JobCondition> {
    status.conditions.iter().find(|condition| condition.type_ == kind)
}

pub fn holds(status: &JobStatus, kind: &str) -> bool {
    find(status, kind).is_some_and(|condition| condition.status == "True")
}

pub fn message<'a>(status: &'a JobStatus, kind: &str) -> &'a str {
    find(status, kind).and_then(|condition| condition.message.as_deref()).unwrap_or_default()
}

/// Moves the condition to the end if its status or reason changes, and otherwise leaves it alone.
pub fn set(status: &mut JobStatus, kind: &str, holds: bool, reason: String, message: String, now: Time) {
    let (truth, now) = (if holds { "True" } else { "False" }, Some(time::from_model(now)));
    let same_truth = find(status, kind).filter(|old| old.status == truth);
    if same_truth.is_some_and(|old| old.reason.as_ref() == Some(&reason)) {
        return;
    }
    let new = JobCondition {
        type_: kind.into(),
        status: truth.into(),
        reason: Some(reason),
        message: Some(message),
        last_transition_time: same_truth.map_or(now.clone(), |old| old.last_transition_time.clone()),
        last_update_time: now,
    };
    remove(status, kind);
    status.conditions.push(new);
}

pub fn remove(status: &mut JobStatus, kind: &str) {
    status.conditions.retain(|condition| condition.type_ != kind);
}

/// Makes the condition false where it stands, with its reason kept.
pub fn end(status: &mut JobStatus, kind: &str, now: Time) {
    for condition in status.conditions.iter_mut().filter(|each| each.type_ == kind && each.status == "True") {
        condition.status = "False".into();
        condition.last_update_time = Some(time::from_model(now));
        condition.last_transition_time = Some(time::from_model(now));
    }
}

/// Changes the condition's message where it stands.
pub fn reword(status: &mut JobStatus, kind: &str, message: String, now: Time) {
    if let Some(condition) = status.conditions.iter_mut().find(|condition| condition.type_ == kind) {
        condition.message = Some(message);
        condition.last_update_time = Some(time::from_model(now));
    }
}

/// kubectl shows the last condition as a PyTorchJob's state, so the reason for waiting goes before it.
pub fn show_waiting(status: &mut JobStatus, waiting: Option<&Waiting>, now: Time) {
    let all = &mut status.conditions;
    let old = all.iter().position(|condition| condition.type_ == names::WAITING).map(|at| all.remove(at));
    let (Some(waiting), Some(last)) = (waiting, all.len().checked_sub(1)) else { return };
    let since = old.and_then(|old| old.last_transition_time).unwrap_or_else(|| time::from_model(now));
    let condition = JobCondition {
        type_: names::WAITING.into(),
        status: "True".into(),
        reason: Some(waiting.reason()),
        message: Some(waiting.message()),
        last_update_time: Some(since.clone()),
        last_transition_time: Some(since),
    };
    all.insert(last, condition);
}
