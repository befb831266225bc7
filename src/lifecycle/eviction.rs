//! Why a workload loses its admission, how that is recorded, and how long it then backs off.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::notice::{self, Departure};
use super::pods::{Fault, NODE_REJECTED};
use super::request::{Clock, STEADY_RUN, fault_pause, repeat_pause};
use super::workload::{self, ADMITTED, DEACTIVATION, EVICTED, Owner, PODS_READY, PREEMPTED, REQUEUED, Seen};
use super::{growth, scale_up};
use crate::api::attempt::Attempt;
use crate::api::config::Config;
use crate::api::kueue::{CheckState, EvictionCount, UnhealthyNode, Workload, WorkloadStatus};
use crate::api::{conditions, duration, time};
use crate::model::{Eviction, Name, PreemptionReason, Span, Time, after};

pub const DEACTIVATED: &str = "Deactivated";
pub const INACTIVE: &str = "the workload is deactivated";
/// The reason with which a job goes to the back of its queue at its time limit.
pub const SLOT_OVER: &str = "TimeLimit";
pub const NODE_FAILURES: &str = "NodeFailures";
const READY_TIMEOUT: &str = "PodsReadyTimeout";
const CHECK: &str = "AdmissionCheck";
const SCALE_UP: &str = "ScaleUpFailed";
const TIMEOUT: &str = "Timeout";
const FAILED_TO_START: &str = "FailedToStart";
const OUT_OF_TIME: &str = "MaximumExecutionTimeExceeded";
const UNSCHEDULABLE: &str = "Unschedulable";
/// After this many placements that kube-scheduler would not bind, a workload is admitted on quota alone.
const STRIKES: i32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evict {
    pub reason: &'static str,
    pub underlying: &'static str,
    pub message: String,
    pub preemption: Option<PreemptionReason>,
    /// A node to avoid from now on.
    pub node: Option<Name>,
    /// What went wrong with a bare job's pods.
    pub fault: Option<Fault>,
    /// The job could go on for a while, so it gets the notice that it asks for.
    pub is_planned: bool,
    /// That notice ends by then.
    pub deadline: Option<Time>,
}

impl Evict {
    fn new(reason: &'static str, underlying: &'static str, message: impl Into<String>) -> Self {
        Self { reason, underlying, message: message.into(), ..Self::default() }
    }

    fn planned(reason: &'static str, underlying: &'static str, message: impl Into<String>) -> Self {
        Self { is_planned: true, ..Self::new(reason, underlying, message) }
    }

    /// `preemptor` is how the victim may know the job that takes its place.
    pub fn decided(why: &Eviction, preemptor: &str) -> Self {
        let reason = match why {
            Eviction::ClusterQueueStopped => {
                return Self::planned("ClusterQueueStopped", "", "its ClusterQueue is being drained");
            }
            Eviction::LocalQueueStopped => {
                return Self::planned("LocalQueueStopped", "", "its LocalQueue is being drained");
            }
            Eviction::Preempted { reason, .. } => *reason,
        };
        let because = match reason {
            PreemptionReason::InClusterQueue => "which comes first in their ClusterQueue",
            PreemptionReason::InCohortReclamation => "whose queue takes back quota that it had lent",
            PreemptionReason::InCohortFairSharing => "whose queue has less than its fair share",
            PreemptionReason::InCohortReclaimWhileBorrowing => {
                "which has a higher priority and needs the borrowed quota"
            }
            PreemptionReason::Reservation => "which had reserved the room that this preemptible job used",
        };
        Self {
            preemption: Some(reason),
            ..Self::planned(PREEMPTED, "", format!("preempted by {preemptor}, {because}"))
        }
    }

    /// The gang cannot go on where it is, through no fault of its own.
    pub fn displaced(underlying: &'static str, message: String) -> Self {
        Self::new(NODE_FAILURES, underlying, message)
    }

    /// A bare job cannot go on, and its pods that do run must not keep their room for ever.
    pub fn for_fault(fault: Fault) -> Self {
        let reason = if fault.cluster { NODE_FAILURES } else { READY_TIMEOUT };
        let node = fault.node.clone().filter(|_| !fault.cluster || fault.cause == NODE_REJECTED);
        Self { node, fault: Some(fault.clone()), ..Self::new(reason, fault.cause, fault.message) }
    }

    pub fn departing(node: Option<Name>, Departure { message, deadline }: Departure) -> Self {
        Self { node, deadline, ..Self::planned(NODE_FAILURES, "NodeLeaving", message) }
    }

    pub fn unbindable(node: &Name, message: String) -> Self {
        Self { node: Some(node.clone()), ..Self::displaced(UNSCHEDULABLE, message) }
    }

    pub fn unstorable(why: &str) -> Self {
        Self::displaced("PlacementBroken", format!("its new placement cannot be stored: {why}"))
    }

    pub fn failed_to_start(why: &str) -> Self {
        Self::new(FAILED_TO_START, "", format!("it could not be started: {why}"))
    }

    pub fn scale_up_timeout(message: String) -> Self {
        Self::new(SCALE_UP, TIMEOUT, message)
    }

    pub fn no_longer_autoscaled() -> Self {
        Self::new(SCALE_UP, "NotAutoscaled", "it waited for nodes, and its flavor is no longer autoscaled")
    }

    pub fn changed() -> Self {
        Self::new("OutOfSync", "", "the job was changed and must be admitted again")
    }

    /// For a dispatched job whose queue no longer has the check that would ask for this.
    pub fn recalled(message: String) -> Self {
        Self::new(CHECK, "", message)
    }

    pub fn shrunk() -> Self {
        Self::new("OutOfSync", "", "its retry needs quota that it had given back")
    }

    /// Whether the workload is also deactivated.
    fn is_final(&self) -> bool {
        is_final(self.reason, self.underlying)
    }
}

fn is_final(reason: &str, underlying: &str) -> bool {
    reason == DEACTIVATED && !matches!(underlying, "" | "Held" | "Deleted")
}

/// Whether muster has deactivated it, as at its time limit, and its pods have stopped.
pub fn is_given_up(workload: &Workload) -> bool {
    let stats = workload.status.iter().flat_map(|status| &status.scheduling_stats);
    workload.spec.active == Some(false)
        && !workload::is_reserved(workload)
        && stats.flat_map(|stats| &stats.evictions).any(|it| is_final(&it.reason, &it.underlying_cause))
}

/// An eviction that follows from the Workload and its job alone.
pub fn due(seen: &Seen, clock: &mut Clock) -> Option<Evict> {
    due_for(seen.workload, seen.owner, seen.config, clock)
}

pub fn due_for(workload: &Workload, owner: &Owner, config: &Config, clock: &mut Clock) -> Option<Evict> {
    if workload.metadata.deletion_timestamp.is_some() {
        return Some(Evict::new(DEACTIVATED, "Deleted", "its Workload was deleted"));
    }
    if !workload::is_active(workload) {
        return Some(Evict::planned(DEACTIVATED, "", INACTIVE));
    }
    if matches!(owner, Owner::Job(job) if job.held) {
        return Some(Evict::planned(DEACTIVATED, "Held", "the job was put on hold"));
    }
    let checks = || workload.status.iter().flat_map(|status| &status.admission_checks);
    if let Some(check) = checks().find(|check| check.state == CheckState::Rejected) {
        let message = format!("admission check {} rejected it: {}", check.name, check.message);
        return Some(Evict::new(DEACTIVATED, CHECK, message));
    }
    if let Some(check) = checks().find(|check| check.state == CheckState::Retry) {
        return Some(Evict::new(
            CHECK,
            "",
            format!("admission check {} asks for a retry: {}", check.name, check.message),
        ));
    }
    let admitted_at =
        conditions::since(workload.conditions(), ADMITTED).filter(|_| workload::may_run(workload))?;
    out_of_time(workload, owner, admitted_at, clock)
        .or_else(|| not_ready_in_time(workload, owner, config, admitted_at, clock))
}

/// The notice lies within the limit, which others count on.
fn out_of_time(workload: &Workload, owner: &Owner, admitted_at: Time, clock: &mut Clock) -> Option<Evict> {
    // Only its own cluster knows how long a dispatched job has run.
    let left = workload::time_left(workload).filter(|_| !workload.is_dispatched())?;
    let (notice, requeues) = match owner {
        Owner::Job(job) => (job.notice, job.requeues_at_limit),
        _ => (Span::zero(), false),
    };
    if !clock.elapsed(admitted_at, left - notice::lead(notice, left)) {
        return None;
    }
    at_limit(workload, requeues)
}

/// The eviction of a workload that has used up its time.
pub fn at_limit(workload: &Workload, requeues: bool) -> Option<Evict> {
    let limit = duration::format(Span::seconds(workload.spec.maximum_execution_time_seconds?.into()));
    let message = format!("it reached its time limit of {limit}");
    Some(match requeues {
        true => Evict::planned(SLOT_OVER, "", format!("{message}, and goes to the back of its queue")),
        false => Evict::planned(DEACTIVATED, OUT_OF_TIME, message),
    })
}

/// When the notice ends that a job gets if it is evicted now. `None` if it gets none.
pub fn end_of_notice(seen: &Seen, evict: &Evict, now: Time) -> Option<Time> {
    let Owner::Job(job) = seen.owner else { return None };
    let admitted_at = conditions::since(seen.workload.conditions(), ADMITTED)
        .filter(|_| evict.is_planned && workload::may_run(seen.workload))?;
    // The stored time of its admission has lost its fraction of a second.
    let limit = workload::time_left(seen.workload).map(|left| after(admitted_at, left + Span::seconds(1)));
    let end = limit.into_iter().chain(evict.deadline).fold(after(now, job.notice), Time::min);
    (end.timestamp() > now.timestamp()).then_some(end)
}

/// When the pods of an evicted workload are, or were, told to stop.
pub fn stop_time(workload: &Workload) -> Option<Time> {
    let evicted =
        conditions::since(workload.conditions(), EVICTED).filter(|_| workload::holds(workload, EVICTED))?;
    Some(workload.status.as_ref()?.stop_at.as_ref().map_or(evicted, time::to_model))
}

/// When the notice of a workload that has yet to give back its quota was given, and when it ends.
pub fn notice(workload: &Workload) -> Option<(Time, Time)> {
    let stop_at = workload.status.as_ref()?.stop_at.as_ref().map(time::to_model)?;
    let is_current = workload::is_reserved(workload)
        && workload::holds(workload, EVICTED)
        && !workload::holds(workload, workload::FINISHED);
    Some((conditions::since(workload.conditions(), EVICTED).filter(|_| is_current)?, stop_at))
}

fn not_ready_in_time(
    workload: &Workload,
    owner: &Owner,
    config: &Config,
    admitted_at: Time,
    clock: &mut Clock,
) -> Option<Evict> {
    let limits = config.wait_for_pods_ready.as_ref()?;
    let is_timed = match owner {
        Owner::Job(job) => !job.ready && !job.is_wrapped,
        // If nobody ever calls it ready, it must not block the others for ever.
        Owner::None | Owner::Foreign => limits.blocks_admission && growth::base_of(workload).is_none(),
        Owner::Gone => false,
    };
    if !is_timed {
        return None;
    }
    let (underlying, since, limit) = match conditions::find(workload.conditions(), PODS_READY) {
        Some(ready) if ready.status == "True" => return None,
        Some(ready) if ready.reason == "WaitForRecovery" => {
            ("WaitForRecovery", time::to_model(&ready.last_transition_time), limits.recovery_timeout?)
        }
        _ => ("WaitForStart", admitted_at, limits.timeout),
    };
    if !clock.elapsed(since, limit) {
        return None;
    }
    let message = format!("not all of its pods were ready within {}", duration::format(limit));
    let requeues =
        workload.status.as_ref().and_then(|status| status.requeue_state.as_ref()?.count).unwrap_or(0);
    Some(match limits.backoff_limit {
        Some(most) if i64::from(requeues) >= i64::from(most) => {
            Evict::new(DEACTIVATED, "RequeuingLimitExceeded", format!("{message}, after {requeues} requeues"))
        }
        _ => Evict::new(READY_TIMEOUT, underlying, message),
    })
}

pub fn record(status: &mut WorkloadStatus, evict: &Evict, config: &Config, now: Time) {
    conditions::set(&mut status.conditions, EVICTED, true, evict.reason, &evict.message, now);
    if let Some(reason) = evict.preemption {
        conditions::set(&mut status.conditions, PREEMPTED, true, &format!("{reason:?}"), &evict.message, now);
    }
    if evict.is_final() {
        conditions::set(&mut status.conditions, DEACTIVATION, true, evict.underlying, &evict.message, now);
    }
    if (evict.reason, evict.underlying) == (SCALE_UP, TIMEOUT) {
        scale_up::note_timeout(status, now);
    }
    if let Some(node) = &evict.node {
        status.unhealthy_nodes.retain(|known| known.name != **node);
        status.unhealthy_nodes.insert(0, UnhealthyNode { name: node.to_string() });
        status.unhealthy_nodes.truncate(STRIKES as usize);
    }
    let counts = &mut status.scheduling_stats.get_or_insert_default().evictions;
    match counts
        .iter_mut()
        .find(|count| count.reason == evict.reason && count.underlying_cause == evict.underlying)
    {
        Some(known) => known.count = known.count.saturating_add(1),
        None => counts.push(EvictionCount {
            reason: evict.reason.into(),
            underlying_cause: evict.underlying.into(),
            count: 1,
        }),
    }
    if let Some(pause) = back_off(status, evict.reason, config, now) {
        let until =
            (pause > Span::zero()).then(|| time::from_model(after(after(now, pause), Span::seconds(1))));
        status.requeue_state.get_or_insert_default().requeue_at = until;
    }
}

/// Counts a requeue that calls for a back-off, and says how long that is.
fn back_off(status: &mut WorkloadStatus, reason: &str, config: &Config, now: Time) -> Option<Span> {
    let ran_steadily =
        conditions::since(&status.conditions, ADMITTED).is_some_and(|since| now - since >= STEADY_RUN);
    let mut count = |afresh: bool| {
        let count = status.requeue_state.get_or_insert_default().count.get_or_insert(0);
        *count = if afresh { 1 } else { count.saturating_add(1).max(1) };
        count.unsigned_abs()
    };
    match (reason, &config.wait_for_pods_ready) {
        (NODE_FAILURES, _) => Some(fault_pause(count(ran_steadily))),
        (FAILED_TO_START, _) | (READY_TIMEOUT, None) => Some(repeat_pause(count(false).saturating_add(2))),
        (READY_TIMEOUT, Some(limits)) => {
            let doubled = limits.backoff_base.checked_mul(1 << (count(false) - 1).min(30));
            Some(doubled.map_or(limits.backoff_max, |pause| pause.min(limits.backoff_max)))
        }
        (CHECK, _) => {
            let retries = status.admission_checks.iter_mut().filter(|check| check.state == CheckState::Retry);
            let pauses = retries.map(|check| {
                let tries = check.retry_count.insert(check.retry_count.unwrap_or(0).saturating_add(1));
                check
                    .requeue_after_seconds
                    .map_or(repeat_pause(tries.unsigned_abs()), |s| Span::seconds(s.into()))
            });
            pauses.max()
        }
        _ => None,
    }
}

/// Whether the cause of an eviction keeps the workload from being tried again.
pub fn outlasts_release(reason: &str) -> bool {
    matches!(reason, DEACTIVATED | "ClusterQueueStopped" | "LocalQueueStopped")
}

/// Records that whatever kept an evicted workload from being tried has passed.
pub fn note_requeued(all: &mut Vec<Condition>, now: Time) {
    let Some(requeued) = conditions::find(all, REQUEUED).filter(|requeued| requeued.status != "True") else {
        return;
    };
    let reason = match requeued.reason.as_str() {
        DEACTIVATED => "Reactivated",
        "ClusterQueueStopped" => "ClusterQueueRestarted",
        "LocalQueueStopped" => "LocalQueueRestarted",
        _ => "BackoffFinished",
    };
    conditions::set(all, REQUEUED, true, reason, "The workload is back in its queue", now);
}

/// The time from which an evicted workload queues, if it does not keep its old place.
pub fn requeued_at(workload: &Workload, config: &Config) -> Option<Time> {
    let evicted =
        conditions::find(workload.conditions(), EVICTED).filter(|evicted| evicted.status == "True")?;
    let keeps_place = config.wait_for_pods_ready.as_ref().is_some_and(|limits| limits.requeue_by_creation);
    let goes_back =
        [CHECK, SLOT_OVER].contains(&&*evicted.reason) || (evicted.reason == READY_TIMEOUT && !keeps_place);
    goes_back.then(|| stop_time(workload))?
}

/// Whether kube-scheduler has refused so many placements that it should choose the nodes itself.
pub fn has_struck_out(workload: &Workload) -> bool {
    let stats = workload.status.as_ref().and_then(|status| status.scheduling_stats.as_ref());
    stats.is_some_and(|stats| {
        stats.evictions.iter().any(|e| e.underlying_cause == UNSCHEDULABLE && e.count >= STRIKES)
    })
}

/// Whether kube-scheduler has refused any of its placements.
pub fn has_strikes(workload: &Workload) -> bool {
    was_evicted_for(workload, UNSCHEDULABLE)
}

/// Whether it has been stopped for good at its time limit, or is being.
pub fn is_out_of_time(workload: &Workload) -> bool {
    let target = conditions::find(workload.conditions(), DEACTIVATION);
    !workload::is_active(workload)
        && (was_evicted_for(workload, OUT_OF_TIME) || target.is_some_and(|it| it.reason == OUT_OF_TIME))
}

fn was_evicted_for(workload: &Workload, underlying: &str) -> bool {
    let stats = workload.status.iter().flat_map(|status| &status.scheduling_stats);
    stats.flat_map(|stats| &stats.evictions).any(|it| it.underlying_cause == underlying)
}

/// How the attempt of an evicted workload's job ends.
pub fn ending(all: &[Condition]) -> Option<Fault> {
    let evicted = conditions::find(all, EVICTED).filter(|evicted| evicted.status == "True")?;
    let is_out_of_time = evicted.reason == SLOT_OVER
        || conditions::find(all, DEACTIVATION).is_some_and(|c| c.reason == OUT_OF_TIME);
    let cause = if is_out_of_time { Attempt::TIME_LIMIT } else { Attempt::SUSPENDED };
    Some(Fault { cluster: !is_out_of_time, ..Fault::of_job(cause, &evicted.message) })
}

/// How many times the workload has been evicted.
pub fn count(workload: &Workload) -> u32 {
    let all =
        workload.status.iter().flat_map(|status| &status.scheduling_stats).flat_map(|stats| &stats.evictions);
    all.map(|each| each.count.unsigned_abs()).fold(0, u32::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::config::WaitForPodsReady;
    use crate::lifecycle::samples::at;

    #[test]
    fn a_workload_with_no_job_is_timed_only_if_it_blocks_the_others() {
        let is_evicted = |blocks_admission| {
            let limits = WaitForPodsReady { blocks_admission, ..Default::default() };
            let mut clock = Clock::new(at(1) + limits.timeout);
            let config = Config { wait_for_pods_ready: Some(limits), ..Config::default() };
            not_ready_in_time(&Workload::default(), &Owner::None, &config, at(0), &mut clock).is_some()
        };
        assert!(is_evicted(true) && !is_evicted(false));
    }
}
