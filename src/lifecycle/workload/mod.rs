//! A Workload's status: admission, checks, eviction, release and the end.
//!
//! The stored Workload is the record of what is charged. Quota is given back in one place, `release`,
//! and only once the job is seen stopped.

mod annotations;
mod checks;
mod nodes;
mod order;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde_json::json;

pub use self::annotations::{annotations, gated, sync_annotations};
pub use self::checks::RequiredChecks;
use self::checks::pending_check;
pub use self::order::{arrival, queue_order};
use super::eviction::{self, Evict};
use super::pods::Fault;
use super::request::{Clock, Waiting};
use super::{attempts, dispatch, resize, runs};
use crate::api::config::Config;
use crate::api::gpu_time::GpuTime;
use crate::api::kueue::{
    Admission, AdmissionCheckState, BLOCKED_ON_GATES, CheckState, DelayedTopologyRequest, PodSetRequest,
    ReclaimablePod, Workload, WorkloadStatus,
};
use crate::api::resize::ResizeStatus;
use crate::api::write::{Target, Write, set_finalizer};
use crate::api::{conditions, names, time};
use crate::jobs::kinds::Outcome;
use crate::model::{Cause, Name, Span, Stage, Time};

pub const QUOTA_RESERVED: &str = "QuotaReserved";
pub const ADMITTED: &str = "Admitted";
pub const EVICTED: &str = "Evicted";
pub const PREEMPTED: &str = "Preempted";
pub const REQUEUED: &str = "Requeued";
pub const FINISHED: &str = "Finished";
pub const PODS_READY: &str = "PodsReady";
pub const DEACTIVATION: &str = "DeactivationTarget";

/// How long whoever runs a Workload that has no owner is given to acknowledge an eviction.
const UNOWNED_GRACE: Span = Span::seconds(5);

/// The scheduler's decisions about a workload that are in its ledgers and not yet stored.
#[derive(Clone, Debug, Default)]
pub struct Assumed {
    pub grant: Option<Grant>,
    /// The same admission with another placement, or size.
    pub moved: Option<Admission>,
    /// What an elastic gang stores together with that.
    pub resize: Option<ResizeStatus>,
    pub evict: Option<Evict>,
}

impl Assumed {
    pub fn is_empty(&self) -> bool {
        self.grant.is_none() && self.moved.is_none() && self.resize.is_none() && self.evict.is_none()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Grant {
    pub admission: Admission,
    pub checks: Vec<Name>,
    pub borrowing: bool,
    /// Why a pod set is admitted on quota alone although its flavor is placed.
    pub unplaced: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    /// The Workload was created directly.
    None,
    /// A job of a kind whose own controller starts and stops it.
    Foreign,
    Gone,
    Job(JobState),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobState {
    pub outcome: Option<Outcome>,
    pub held: bool,
    /// Suspended and restored, with nothing deployed.
    pub stopped: bool,
    pub ready: bool,
    /// An AppWrapper records its own attempts, and has its own deadlines in place of `waitForPodsReady`.
    pub is_wrapped: bool,
    /// What a bare job that has failed did so of.
    pub failure: Option<Fault>,
    pub reclaimable: Vec<ReclaimablePod>,
    /// The notice that it gets if it is evicted now. Zero is none.
    pub notice: Span,
    pub requeues_at_limit: bool,
}

pub struct Seen<'a> {
    pub workload: &'a Workload,
    pub owner: &'a Owner,
    /// Whether any pod may still be running.
    pub has_pods: bool,
    /// The nodes on which it has pods that no kubelet reports on.
    pub silent_nodes: &'a [Name],
    pub node_of: nodes::NodeOf<'a>,
    pub assumed: &'a Assumed,
    pub waiting: Option<&'a Waiting>,
    pub requests: &'a dyn Fn() -> Vec<PodSetRequest>,
    pub requires: &'a RequiredChecks,
    /// What the admission checks that muster serves say now.
    pub checked: &'a [AdmissionCheckState],
    /// For a job that runs in another cluster, while it holds quota.
    pub route: Option<&'a dispatch::Route>,
    /// It is stored with any other change to the status, and by itself only if it is due.
    pub gpu_time: Option<&'a GpuTime>,
    pub is_gpu_time_due: bool,
    /// `None` if it has no history. Its runs are stored as its GPU time is.
    pub runs: Option<runs::Facts<'a>>,
    pub are_runs_due: bool,
    /// Whether the history has all that there is to tell of it.
    pub is_recorded: bool,
    pub config: &'a Config,
}

/// Whether it is charged. Another controller may give quota up by the condition alone.
pub fn is_reserved(workload: &Workload) -> bool {
    workload.admission().is_some()
        && conditions::find(workload.conditions(), QUOTA_RESERVED).is_none_or(|c| c.status == "True")
}

pub fn holds(workload: &Workload, condition: &str) -> bool {
    conditions::holds(workload.conditions(), condition)
}

pub fn may_run(workload: &Workload) -> bool {
    is_reserved(workload)
        && holds(workload, ADMITTED)
        && !holds(workload, EVICTED)
        && !holds(workload, FINISHED)
}

pub fn is_active(workload: &Workload) -> bool {
    workload.spec.active != Some(false) && !holds(workload, DEACTIVATION)
}

/// How far a reserved workload has come.
pub fn stage(workload: &Workload) -> Stage {
    let since = |kind| conditions::since(workload.conditions(), kind).filter(|_| holds(workload, kind));
    match (eviction::stop_time(workload).into_iter().chain(since(FINISHED)).min(), since(ADMITTED)) {
        (Some(at), _) => Stage::Draining(at),
        (None, Some(at)) => Stage::Admitted(at),
        _ if workload.status.as_ref().is_some_and(checks_are_ready) => Stage::Placing,
        _ => Stage::Checking,
    }
}

/// What is left of the enforced run time, counted from the present admission.
pub fn time_left(workload: &Workload) -> Option<Span> {
    let spent = workload.status.as_ref().and_then(|status| status.accumulated_past_execution_time_seconds);
    let limit = workload.spec.maximum_execution_time_seconds?;
    Some(Span::seconds((i64::from(limit) - i64::from(spent.unwrap_or(0))).max(0)))
}

/// Why a workload waits, where the scheduler has no say in it.
pub fn own_reason(workload: &Workload, owner: &Owner) -> Option<Waiting> {
    let message_of = |kind| conditions::find(workload.conditions(), kind).map_or("", |c| c.message.as_str());
    if matches!(owner, Owner::Job(JobState { held: true, .. })) {
        Some(Waiting::new(Cause::Held, "the job is on hold", "release it with `muster release`."))
    } else if !is_active(workload) {
        let what = match conditions::find(workload.conditions(), EVICTED) {
            Some(evicted) if evicted.reason == eviction::DEACTIVATED => evicted.message.as_str(),
            _ => eviction::INACTIVE,
        };
        Some(Waiting::new(
            Cause::Held,
            what,
            "submit it again, or have an admin set spec.active on its Workload.",
        ))
    } else if !is_reserved(workload) || holds(workload, FINISHED) {
        None
    } else if holds(workload, EVICTED) {
        Some(Waiting::new(
            Cause::Evicted,
            message_of(EVICTED),
            "nothing: it is requeued once its pods have stopped.",
        ))
    } else if stage(workload) == Stage::Checking {
        let checks = workload.status.iter().flat_map(|status| &status.admission_checks);
        let describe = |check: &AdmissionCheckState| match check.message.as_str() {
            "" => check.name.clone(),
            message => format!("{} ({message})", check.name),
        };
        let pending: Vec<_> = checks.filter(|c| c.state != CheckState::Ready).map(describe).collect();
        let what =
            format!("quota is reserved, and these admission checks are not ready: {}", pending.join(", "));
        Some(Waiting::new(Cause::Checks, &what, "their controllers say more in the Workload's status."))
    } else {
        None
    }
}

/// The next write, if the stored Workload is behind.
pub fn step(seen: &Seen, clock: &mut Clock) -> Option<Write> {
    let workload = seen.workload;
    let let_go =
        || set_finalizer(workload, names::IN_USE, false).filter(|_| !seen.has_pods && seen.is_recorded);
    let is_deleted = workload.metadata.deletion_timestamp.is_some();
    let is_charged = is_reserved(workload) || seen.assumed.grant.is_some();
    if holds(workload, FINISHED) || (!is_charged && (is_deleted || *seen.owner == Owner::Gone)) {
        return let_go();
    }
    if holds(workload, DEACTIVATION) && workload.spec.active != Some(false) {
        return Some(Target::of(workload).patch(json!({"spec": {"active": false}})));
    }
    let none = WorkloadStatus::default();
    let stored = workload.status.as_ref().unwrap_or(&none);
    let mut status = stored.clone();
    advance(seen, &mut status, clock);
    dispatch::store(workload, &mut status, seen.route, seen.has_pods, clock.now);
    if !workload.is_dispatched() {
        note_gate(&mut status.conditions, clock.now);
    }
    let is_over = status.admission.is_none() || conditions::holds(&status.conditions, FINISHED);
    if status != *stored || seen.is_gpu_time_due {
        let record = seen.gpu_time.cloned().or(status.gpu_time.take());
        status.gpu_time = record.map(|record| if is_over { record.closed(clock.now) } else { record });
    }
    if let Some(facts) = seen.runs.filter(|_| status != *stored || seen.are_runs_due) {
        status.runs = runs::next(workload, &status, &facts, clock.now);
    }
    conditions::observe(&mut status.conditions, &stored.conditions, workload.metadata.generation);
    (status != *stored).then(|| Target::of(workload).put_status(&status))
}

fn advance(seen: &Seen, status: &mut WorkloadStatus, clock: &mut Clock) {
    let now = clock.now;
    if let Some((reason, message)) = ending(seen.owner) {
        close_attempts(seen, status, now);
        status.conditions.retain(|condition| condition.type_ != names::WAITING);
        return conditions::set(&mut status.conditions, FINISHED, true, reason, message, now);
    }
    let is_evicted = is_reserved(seen.workload) && holds(seen.workload, EVICTED);
    let is_stopping = is_evicted && !has_stopped(seen, clock);
    // Others may have what it gave back, so it asks for that again only as it gives up the rest.
    let total = |all: &[ReclaimablePod]| all.iter().map(|pods| i64::from(pods.count)).sum::<i64>();
    if let Owner::Job(job) = seen.owner
        && !(is_stopping && total(&job.reclaimable) < total(&status.reclaimable_pods))
    {
        status.reclaimable_pods.clone_from(&job.reclaimable);
    }
    if !is_reserved(seen.workload) {
        if status.admission.is_some() {
            release(seen, status, now);
        }
        return match &seen.assumed.grant {
            Some(grant) => reserve(status, grant, now),
            None => wait(seen, status, clock),
        };
    }
    if is_evicted {
        if !is_stopping {
            release(seen, status, now);
        }
        return;
    }
    // A check that is no longer asked for must not evict, so a change to the list is stored first.
    seen.requires.apply(&mut status.admission_checks, now);
    for check in &mut status.admission_checks {
        if let Some(new) = seen.checked.iter().find(|new| new.name == check.name) {
            check.clone_from(new);
        }
    }
    let same_checks =
        seen.workload.status.as_ref().is_some_and(|s| s.admission_checks == status.admission_checks);
    if let Some(evict) =
        seen.assumed.evict.clone().or_else(|| same_checks.then(|| eviction::due(seen, clock))?)
    {
        nodes::list(status, seen.workload.admission(), &[], seen.node_of);
        status.stop_at = eviction::end_of_notice(seen, &evict, now).map(time::from_model);
        eviction::record(status, &evict, seen.config, now);
        let fault = evict.fault.or_else(|| eviction::ending(&status.conditions));
        return end_attempt(seen, status, fault.as_ref(), now);
    }
    if let Some(moved) = &seen.assumed.moved {
        status.admission = Some(moved.clone());
    }
    if let Some(resize) = &seen.assumed.resize {
        status.resize = Some(resize.clone());
    }
    nodes::list(status, seen.workload.admission(), seen.silent_nodes, seen.node_of);
    if !holds(seen.workload, ADMITTED) {
        show(&mut status.conditions, seen.waiting, now);
        admit_if_ready(status, now);
    }
    if let (Owner::Job(job), Some(_), true) =
        (seen.owner, &seen.config.wait_for_pods_ready, may_run(seen.workload))
    {
        note_readiness(status, job.ready, now);
    }
}

fn end_attempt(seen: &Seen, status: &mut WorkloadStatus, fault: Option<&Fault>, now: Time) {
    let is_open = matches!(seen.owner, Owner::Job(job) if !job.is_wrapped) && may_run(seen.workload);
    if let (Some(fault), Some(number), true) = (fault, attempts::latest(seen.workload), is_open) {
        let started = conditions::since(&status.conditions, ADMITTED);
        attempts::push(&mut status.attempts, attempts::ended(number, fault, started, now));
    }
}

fn close_attempts(seen: &Seen, status: &mut WorkloadStatus, now: Time) {
    let Owner::Job(job) = seen.owner else { return };
    end_attempt(seen, status, job.failure.as_ref(), now);
    // It finished its work before the eviction had stopped it.
    let was_stopping = holds(seen.workload, ADMITTED) && holds(seen.workload, EVICTED);
    status.attempts.pop_if(|_| was_stopping && job.outcome.as_ref().is_some_and(|outcome| outcome.succeeded));
}

fn ending(owner: &Owner) -> Option<(&'static str, &str)> {
    match owner {
        Owner::Gone => Some(("OwnerNotFound", "the job was deleted")),
        Owner::Job(JobState { outcome: Some(outcome), .. }) => {
            Some((if outcome.succeeded { "Succeeded" } else { "Failed" }, &outcome.message))
        }
        _ => None,
    }
}

fn has_stopped(seen: &Seen, clock: &mut Clock) -> bool {
    let evicted_at = conditions::since(seen.workload.conditions(), EVICTED).unwrap_or(clock.now);
    let stopped = match seen.owner {
        Owner::Job(job) => job.stopped,
        Owner::None => !holds(seen.workload, ADMITTED) || clock.elapsed(evicted_at, UNOWNED_GRACE),
        Owner::Foreign | Owner::Gone => false,
    };
    stopped && !seen.has_pods
}

fn reserve(status: &mut WorkloadStatus, grant: &Grant, now: Time) {
    let queue = &grant.admission.cluster_queue;
    let all = &mut status.conditions;
    all.retain(|c| {
        ![names::WAITING, names::BORROWING, names::PLACED, PODS_READY].contains(&c.type_.as_str())
    });
    conditions::set(
        all,
        QUOTA_RESERVED,
        true,
        QUOTA_RESERVED,
        &format!("Quota reserved in ClusterQueue {queue}"),
        now,
    );
    for kind in [EVICTED, PREEMPTED] {
        if let Some(old) = conditions::find(all, kind).filter(|old| old.status == "True") {
            let message = format!("Previously: {}", old.message);
            conditions::set(all, kind, false, QUOTA_RESERVED, &message, now);
        }
    }
    eviction::note_requeued(all, now);
    if grant.borrowing {
        let message =
            format!("admitted above the nominal quota of ClusterQueue {queue}; the lender may take it back");
        conditions::set(all, names::BORROWING, true, "Borrowing", &message, now);
    }
    if let Some(why) = &grant.unplaced {
        conditions::set(all, names::PLACED, false, "QuotaOnly", why, now);
    }
    let earlier = std::mem::take(&mut status.admission_checks);
    status.admission_checks = grant.checks.iter().map(|name| pending_check(name, &earlier, now)).collect();
    status.admission = Some(grant.admission.clone());
    resize::forget_workers(status);
    status.resource_requests.clear();
    status.stop_at = None;
    if let Some(state) = &mut status.requeue_state {
        state.requeue_at = None;
    }
    admit_if_ready(status, now);
}

fn checks_are_ready(status: &WorkloadStatus) -> bool {
    status.admission_checks.iter().all(|check| check.state == CheckState::Ready)
}

fn admit_if_ready(status: &mut WorkloadStatus, now: Time) {
    let mut assignments = status.admission.iter().flat_map(|admission| &admission.pod_set_assignments);
    let unplaced = assignments.any(|a| a.delayed_topology_request == Some(DelayedTopologyRequest::Pending));
    let (admitted, reason, message) = match (checks_are_ready(status), unplaced) {
        (false, _) => (false, "UnsatisfiedAdmissionChecks", "Not all admission checks are ready"),
        (true, true) => (false, "PendingDelayedTopologyRequests", "The pods need nodes"),
        (true, false) => (true, ADMITTED, "The workload is admitted"),
    };
    conditions::set(&mut status.conditions, ADMITTED, admitted, reason, message, now);
    if admitted {
        status.scale_up_backoff = None;
        show(&mut status.conditions, None, now);
    }
}

fn release(seen: &Seen, status: &mut WorkloadStatus, now: Time) {
    let evicted = conditions::find(&status.conditions, EVICTED).cloned();
    let admitted_at =
        conditions::since(&status.conditions, ADMITTED).filter(|_| holds(seen.workload, ADMITTED));
    let until = eviction::stop_time(seen.workload).map_or(now, |stop_at| stop_at.min(now));
    // The job ran on through its notice, or as much of it as it needed.
    if let Some(stop_at) = &mut status.stop_at {
        *stop_at = time::from_model(until);
        status.attempts.last_mut().into_iter().for_each(|last| last.ended_at = stop_at.clone());
    }
    if let (Some(from), Some(_)) = (admitted_at, seen.workload.spec.maximum_execution_time_seconds) {
        let ran = i32::try_from((until - from).num_seconds().max(0)).unwrap_or(i32::MAX);
        let total = status.accumulated_past_execution_time_seconds.get_or_insert(0);
        *total = total.saturating_add(ran);
    }
    // Whoever reactivates a workload gives it a fresh start, and so does a new slot.
    if holds(seen.workload, DEACTIVATION)
        || evicted.as_ref().is_some_and(|it| it.reason == eviction::SLOT_OVER)
    {
        status.accumulated_past_execution_time_seconds = None;
        status.requeue_state = None;
        status.admission_checks.iter_mut().for_each(|check| check.retry_count = None);
    }
    status.admission = None;
    resize::forget_workers(status);
    let mut checks = std::mem::take(&mut status.admission_checks);
    // Only failures in a row count, or a job that is often preempted would run out of retries.
    checks.iter_mut().filter(|it| it.state == CheckState::Ready).for_each(|it| it.retry_count = None);
    status.admission_checks = checks.iter().map(|check| pending_check(&check.name, &checks, now)).collect();
    let all = &mut status.conditions;
    all.retain(|c| ![DEACTIVATION, names::BORROWING, names::PLACED].contains(&c.type_.as_str()));
    let (reason, message) =
        evicted.as_ref().map_or(("Pending", ""), |c| (c.reason.as_str(), c.message.as_str()));
    conditions::set(all, QUOTA_RESERVED, false, "Pending", message, now);
    conditions::set(all, ADMITTED, false, "NoReservation", "The workload has no reservation", now);
    let backs_off = status.requeue_state.as_ref().is_some_and(|state| state.requeue_at.is_some());
    conditions::set(all, REQUEUED, !backs_off && !eviction::outlasts_release(reason), reason, message, now);
    if conditions::holds(all, PODS_READY) {
        conditions::set(all, PODS_READY, false, "WaitForStart", "Not all pods are ready", now);
    }
}

fn wait(seen: &Seen, status: &mut WorkloadStatus, clock: &mut Clock) {
    // Whoever reactivates it gives it a fresh start.
    if seen.workload.spec.active == Some(false) {
        status.requeue_state = None;
        // A Kueue manager keeps its job's quota until the inactive copy says this.
        if dispatch::is_offer(seen.workload) && !holds(seen.workload, EVICTED) {
            conditions::set(
                &mut status.conditions,
                EVICTED,
                true,
                eviction::DEACTIVATED,
                eviction::INACTIVE,
                clock.now,
            );
        }
    }
    let Some(waiting) = seen.waiting else { return };
    let is_blocked = matches!(waiting.cause, Cause::Held | Cause::Backoff | Cause::Evicted);
    if !is_blocked {
        eviction::note_requeued(&mut status.conditions, clock.now);
    }
    let by_its_queue = waiting.cause == Cause::Held && own_reason(seen.workload, seen.owner).is_none();
    let gated = gated(seen.workload, None).map(|gated| gated.to_string());
    let (reason, message) = match &gated {
        Some(message) => ("AdmissionGated", message.as_str()),
        None if waiting.cause == Cause::Never || by_its_queue => ("Inadmissible", waiting.obstacle.as_str()),
        None => ("Pending", waiting.obstacle.as_str()),
    };
    conditions::set(&mut status.conditions, QUOTA_RESERVED, false, reason, message, clock.now);
    show(&mut status.conditions, Some(waiting), clock.now);
    status.resource_requests = (seen.requests)();
}

/// Sets or removes the condition that says why something waits.
pub fn show(all: &mut Vec<Condition>, waiting: Option<&Waiting>, now: Time) {
    match waiting {
        Some(waiting) => {
            conditions::set(all, names::WAITING, true, &waiting.reason(), &waiting.message(), now)
        }
        None => all.retain(|condition| condition.type_ != names::WAITING),
    }
}

/// Tells whoever keeps its preemption gates that opening them would help.
fn note_gate(all: &mut Vec<Condition>, now: Time) {
    let waiting = conditions::find(all, names::WAITING).map(|it| Cause::named(&it.reason));
    if waiting == Some(Some(Cause::PreemptionGate)) {
        let message = "It would preempt, or have nodes added, if its preemption gates were open";
        conditions::set(all, BLOCKED_ON_GATES, true, "PreemptionGated", message, now);
    } else {
        all.retain(|condition| condition.type_ != BLOCKED_ON_GATES);
    }
}

fn note_readiness(status: &mut WorkloadStatus, ready: bool, now: Time) {
    let before = conditions::find(&status.conditions, PODS_READY).map(|c| c.reason.as_str());
    let reason = match (ready, before) {
        (true, None | Some("WaitForStart" | "Started")) => "Started",
        (true, _) => "Recovered",
        (false, None | Some("WaitForStart")) => "WaitForStart",
        (false, _) => "WaitForRecovery",
    };
    let message = if ready { "All pods are ready" } else { "Not all pods are ready" };
    conditions::set(&mut status.conditions, PODS_READY, ready, reason, message, now);
}

#[cfg(test)]
mod tests;
