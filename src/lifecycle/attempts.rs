//! Ending an attempt, alike for wrapped and bare jobs: its record, and the log that is kept of it.

use super::eviction;
use super::pods::{Fault, JobPods};
use super::request::Request;
use super::workload::{ADMITTED, EVICTED, FINISHED, holds};
use crate::api::attempt::Attempt;
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::write::Target;
use crate::api::{conditions, time};
use crate::model::Time;

/// How many ended attempts are kept.
pub const HISTORY: u32 = 10;

pub fn ended(number: u32, fault: &Fault, started: Option<Time>, ended: Time) -> Attempt {
    Attempt {
        number,
        cause: fault.cause.into(),
        message: fault.message.chars().take(512).collect(),
        cluster_fault: fault.cluster,
        pod: fault.pod.as_deref().map(Into::into),
        node: fault.node.as_deref().map(Into::into),
        exit_code: fault.exit_code,
        admitted_at: None,
        started_at: started.map(time::from_model),
        ended_at: time::from_model(ended),
    }
}

pub fn push(history: &mut Vec<Attempt>, attempt: Attempt) {
    history.push(attempt);
    history.drain(..history.len().saturating_sub(HISTORY as usize));
}

/// Stores the end of the log that says most, before the pods are deleted.
pub fn keep_log(
    job: Target,
    attempt: u32,
    fault: Option<&Fault>,
    pods: &JobPods,
    config: &Config,
) -> Option<Request> {
    let container = fault.and_then(|fault| fault.log.clone()).or_else(|| pods.first_log())?;
    config.faults.keep_logs.then_some(Request::KeepLog { job, container, attempt })
}

/// Those of a bare job. Each admission is one attempt.
pub fn of(workload: &Workload) -> &[Attempt] {
    workload.status.as_ref().map_or(&[], |status| &status.attempts)
}

/// The number of a bare job's present attempt, or else of its last.
pub fn latest(workload: &Workload) -> Option<u32> {
    // A Workload from another controller, or an earlier release, has only counted its evictions.
    let over = of(workload).last().map_or_else(|| eviction::count(workload), |last| last.number);
    let has_failed =
        conditions::find(workload.conditions(), FINISHED).is_some_and(|end| end.reason == "Failed");
    let is_open = holds(workload, ADMITTED) && !holds(workload, EVICTED) && !has_failed;
    Some(over.saturating_add(is_open.into())).filter(|number| *number > 0)
}
