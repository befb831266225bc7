//! What a fault costs an AppWrapper: a retry, which a healthy day earns back, and a pause.

use super::Seen;
use super::status::{Draft, PODS_READY};
use crate::api::attempt::Attempt;
use crate::api::policy::Policy;
use crate::api::time;
use crate::lifecycle::pods::Fault;
use crate::lifecycle::request::{Clock, STEADY_RUN, fault_pause, retry_pause};
use crate::model::{Span, after};

const EARNS_A_RETRY: Span = Span::days(1);

/// Ends the attempt, and resets the gang or gives up.
pub fn retry(seen: &Seen, draft: &mut Draft, condition: &str, fault: &Fault) {
    let policy = seen.policy;
    // A rank that dies because a peer did exits with 1, which says nothing about the cause.
    let is_own = |code: &i32| *code != 1 || fault.exit_code.is_none_or(|first| first == 1);
    let spent = draft.status.resetting_count.unwrap_or(0);
    if fault.cluster {
        draft.reset(seen, condition, fault);
    } else if let Some(code) = seen.pods.exit_codes().filter(is_own).find(|code| policy.is_terminal(*code)) {
        draft.fail(seen, condition, fault, &format!("exit code {code} is not retried"));
    } else if i64::from(spent) >= i64::from(policy.retry_limit) {
        draft.fail(seen, condition, fault, &format!("the retry limit of {} is reached", policy.retry_limit));
    } else {
        draft.status.resetting_count = Some(spent + 1);
        draft.reset(seen, condition, fault);
        draft.status.healthy_seconds = None;
    }
}

/// Gives a retry back for each day that the gang has been whole since it last spent one. The day may
/// be spread over attempts, so that a job which runs in short slots earns them too.
pub fn earn_back(draft: &mut Draft, clock: &mut Clock) {
    while let Some(spent @ 1..) = draft.status.resetting_count.filter(|_| draft.holds(PODS_READY)) {
        let owed = EARNS_A_RETRY.num_seconds().saturating_sub(draft.status.healthy_seconds.unwrap_or(0));
        if !clock.reached(after(draft.since(PODS_READY), Span::try_seconds(owed).unwrap_or(Span::MAX))) {
            return;
        }
        draft.status.resetting_count = Some(spent - 1).filter(|spent| *spent > 0);
        draft.status.healthy_seconds = draft.status.resetting_count.map(|_| owed.saturating_neg());
    }
}

/// From the fault that ended the last attempt to the next.
pub fn pause(attempts: &[Attempt], policy: &Policy) -> Span {
    let was_short = |attempt: &&Attempt| {
        let started = attempt.started_at.as_ref().map(time::to_model);
        started.is_none_or(|started| time::to_model(&attempt.ended_at) - started < STEADY_RUN)
    };
    if attempts.last().is_some_and(|last| last.cluster_fault) {
        let faults = attempts.iter().rev().filter(|attempt| attempt.is_fault());
        return fault_pause(faults.take_while(|it| it.cluster_fault && was_short(it)).count() as u32);
    }
    // The fault that ended a steady run is the first of its series.
    let series = attempts.iter().rev().take(attempts.iter().rev().take_while(was_short).count() + 1);
    let in_a_row = series.filter(|attempt| attempt.is_fault() && !attempt.cluster_fault).count();
    policy.retry_pause.unwrap_or_else(|| retry_pause(in_a_row as u32))
}
