//! An AppWrapper's phases.
//!
//! A phase, an attempt or a retry is stored before anything is done about it, and every deadline
//! counts from a stored time, so a restart of the controller forgets nothing and repeats nothing.

mod deploy;
mod health;
pub mod keep_alive;
mod retries;
mod status;
mod teardown;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::deploy::reclaim;
pub use self::health::Logs;
use self::retries::retry;
use self::status::{DELETING, DEPLOYED, Draft, QUOTA_RESERVED, UNHEALTHY};
pub use self::status::{PODS_READY, has_started, is_component_done};
use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::config::Config;
use crate::api::policy::Policy;
use crate::api::write::{Target, set_finalizer};
use crate::api::{conditions, names, time};
use crate::jobs::Job;
use crate::jobs::kinds::Report;
use crate::lifecycle::group::Group;
use crate::lifecycle::layout::Layout;
use crate::lifecycle::pods::{Fault, JobPods};
use crate::lifecycle::request::{Clock, Request, Sequence, Waiting};
use crate::model::Time;

/// An object that the AppWrapper controls.
#[derive(Clone, Debug)]
pub struct LiveComponent {
    pub target: Target,
    /// The component that its label names.
    pub index: Option<usize>,
    pub deleting: bool,
    pub report: Report,
    /// The whole of it, if its kind is watched for jobs to queue.
    pub job: Option<Arc<Job>>,
}

/// Why the API server would not create something.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub message: String,
    /// Trying again cannot help.
    pub fatal: bool,
}

/// What earlier requests of this attempt found out. A restart of the controller asks again.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub component_refusal: Option<Refusal>,
    pub pod_refusal: Option<String>,
    /// The API server has confirmed that a component is gone.
    pub missing: bool,
    pub logs: Option<Logs>,
    /// The earliest time from which a slow start counts.
    pub timed_from: Option<Time>,
    /// When muster last removed a pod, to have it made again elsewhere.
    pub removed_at: Option<Time>,
    /// When each pod that has left its gate was first seen without a node, by UID.
    pub unbound: std::collections::BTreeMap<crate::model::Name, Time>,
    pub heartbeat: keep_alive::Heard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    /// Suspended, or queued and not admitted.
    Stop,
    /// Admitted, with a placement that is being changed.
    Hold,
    /// Evicted, with time to save. Whatever becomes of its pods meanwhile is no fault.
    Notice,
    Run,
}

pub struct Seen<'a> {
    pub wrapper: &'a AppWrapper,
    pub policy: &'a Policy,
    pub config: &'a Config,
    pub permit: Permit,
    /// It has a Workload, or is about to.
    pub queued: bool,
    pub waiting: Option<&'a Waiting>,
    /// What holds it up although it has been deployed.
    pub stall: Option<&'a Waiting>,
    /// Why it is being stopped, if its Workload was evicted.
    pub eviction: Option<Fault>,
    pub layout: &'a [Layout],
    pub parts: &'a [LiveComponent],
    pub pods: &'a JobPods<'a>,
    /// One for each of `layout`.
    pub groups: &'a [Group<'a>],
    pub observed: &'a Observed,
}

/// Whether the AppWrapper may have components or pods, or is about to.
pub fn is_deployed(wrapper: &AppWrapper) -> bool {
    conditions::holds(wrapper.conditions(), DEPLOYED) || !is_at_rest(wrapper)
}

fn is_at_rest(wrapper: &AppWrapper) -> bool {
    matches!(
        wrapper.phase(),
        None | Some(Phase::Suspended | Phase::Succeeded | Phase::Failed | Phase::Unknown)
    )
}

pub fn step(seen: &Seen, clock: &mut Clock) -> Sequence {
    let mut draft = Draft::new(seen.wrapper, clock.now);
    draft.show_stall(seen.stall);
    if let Some(deleted) = &seen.wrapper.metadata.deletion_timestamp {
        return terminate(seen, draft, time::to_model(deleted), clock);
    }
    let then = match seen.wrapper.phase() {
        None | Some(Phase::Suspended | Phase::Terminating | Phase::Unknown) => {
            suspended(seen, &mut draft, clock)
        }
        // Work that was done before its pods were told to stop is not done again.
        Some(Phase::Resuming | Phase::Running | Phase::Suspending)
            if health::succeed(seen, &mut draft, clock) =>
        {
            Vec::new()
        }
        // A node that comes back may have finished the job meanwhile.
        Some(Phase::Resetting) if is_blameless(&draft) && health::succeed(seen, &mut draft, clock) => {
            Vec::new()
        }
        Some(Phase::Resuming | Phase::Running | Phase::Resetting) if seen.permit == Permit::Stop => {
            draft.suspend(seen);
            Vec::new()
        }
        Some(Phase::Resuming | Phase::Running) if seen.permit == Permit::Notice => Vec::new(),
        Some(Phase::Resuming) => deploy::resume(seen, &mut draft, clock),
        Some(Phase::Running) => health::check(seen, &mut draft, clock),
        Some(Phase::Resetting) => resetting(seen, &mut draft, clock),
        Some(Phase::Suspending) => suspending(seen, &mut draft, clock),
        Some(Phase::Failed) => failed(seen, &mut draft, clock),
        Some(Phase::Succeeded) => succeeded(seen, &mut draft, clock),
    };
    draft.finish(then)
}

/// Whether its last attempt ended by the cluster's fault.
fn is_blameless(draft: &Draft) -> bool {
    draft.status.attempts.last().is_some_and(|it| it.cluster_fault)
}

fn suspended(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Sequence {
    if !teardown::is_done(seen) {
        return teardown::remove(seen, draft.since(DEPLOYED), clock);
    }
    let keep_finalizer = seen.permit != Permit::Stop;
    if let Some(write) = set_finalizer(seen.wrapper, names::WRAPPER_FINALIZER, keep_finalizer) {
        return vec![vec![Request::Write(write)]];
    }
    match seen.permit {
        Permit::Run => draft.resume(seen.layout),
        Permit::Hold | Permit::Notice => {}
        // Nobody has looked at it yet, and it may be admitted before there is anything to say.
        Permit::Stop if seen.queued && seen.waiting.is_none() => {}
        Permit::Stop => draft.rest(seen.waiting),
    }
    Vec::new()
}

fn suspending(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Sequence {
    if !teardown::is_done(seen) {
        return teardown::remove_unless_done(seen, draft.since(DELETING), clock);
    }
    draft.undeployed("Suspended");
    draft.rest(seen.waiting);
    Vec::new()
}

fn resetting(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Sequence {
    if !teardown::is_done(seen) {
        // Ranks die within seconds of a peer's node, and Kubernetes takes longer to notice.
        if let Some(fault) = seen.pods.silent_node() {
            draft.refund(&fault);
        }
        let remove = if is_blameless(draft) { teardown::remove_unless_done } else { teardown::remove };
        return remove(seen, draft.since(DELETING), clock);
    }
    draft.undeployed("Resetting");
    let pause = retries::pause(&draft.status.attempts, seen.policy);
    if clock.elapsed(draft.since(UNHEALTHY), pause) && seen.permit == Permit::Run {
        draft.resume(seen.layout);
    }
    Vec::new()
}

fn failed(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Sequence {
    if !draft.holds(DEPLOYED) {
        return Vec::new();
    }
    if !draft.holds(DELETING) {
        let paused_at = draft.since(DELETING);
        if seen.permit == Permit::Stop || clock.elapsed(paused_at, seen.policy.deletion_on_failure_grace) {
            draft.start_deleting();
        }
        return Vec::new();
    }
    if !teardown::is_done(seen) {
        return teardown::remove(seen, draft.since(DELETING), clock);
    }
    draft.undeployed("Failed");
    draft.set(QUOTA_RESERVED, false, "Failed", "");
    Vec::new()
}

fn succeeded(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Sequence {
    if !draft.holds(DEPLOYED) {
        return Vec::new();
    }
    let succeeded_at = draft.since(QUOTA_RESERVED);
    if !clock.elapsed(succeeded_at, seen.policy.success_ttl) {
        return teardown::stop_leftovers(seen, succeeded_at, clock);
    }
    if !teardown::is_done(seen) {
        return teardown::remove(seen, clock.now, clock);
    }
    draft.undeployed("Succeeded");
    Vec::new()
}

fn terminate(seen: &Seen, mut draft: Draft, deleted_at: Time, clock: &mut Clock) -> Sequence {
    if teardown::is_done(seen) {
        let write = set_finalizer(seen.wrapper, names::WRAPPER_FINALIZER, false);
        return vec![write.map(Request::Write).into_iter().collect()];
    }
    if seen.pods.unfinished().next().is_some() {
        draft.status.phase = Some(Phase::Terminating);
        draft.start_deleting();
    }
    draft.finish(teardown::remove(seen, deleted_at, clock))
}
