//! Counts what has happened, from the difference between two stored versions of an object. A write
//! that is retried or lost is therefore never counted twice.

use super::setup_cache::SetupCache;
use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::kueue::{EvictionCount, Workload};
use crate::api::pytorchjob::PyTorchJob;
use crate::api::{conditions, time};
use crate::jobs::Job;
use crate::lifecycle::workload::{self, ADMITTED, FINISHED, QUOTA_RESERVED, REQUEUED};
use crate::metrics::{Labels, Metric, Registry, names};
use crate::model::{LocalQueueId, Name, Time};
use crate::operators::appwrapper::PODS_READY;

pub fn workload(
    registry: &mut Registry,
    setup_cache: &SetupCache,
    old: Option<&Workload>,
    new: &Workload,
    now: Time,
) {
    let became = |kind| workload::holds(new, kind) && !old.is_some_and(|old| workload::holds(old, kind));
    let (class, waited) = (priority_class(new), waited(new, now));
    let mut add = |metric, value| in_both_queues(registry, setup_cache, new, metric, &[class], value);
    if became(QUOTA_RESERVED) {
        add(&names::RESERVATIONS, 1.0);
        add(&names::RESERVATION_WAIT, waited);
    }
    if became(ADMITTED) {
        add(&names::ADMISSIONS, 1.0);
        add(&names::ADMISSION_WAIT, waited);
    }
    if became(FINISHED) {
        add(&names::FINISHES, 1.0);
    }
    for count in evictions(new) {
        let is_same = |other: &&EvictionCount| {
            (&other.reason, &other.underlying_cause) == (&count.reason, &count.underlying_cause)
        };
        let before = old.and_then(|old| evictions(old).iter().find(is_same)).map_or(0, |count| count.count);
        let labels = [("reason", &*count.reason), ("underlying_cause", &*count.underlying_cause), class];
        if count.count > before {
            in_both_queues(
                registry,
                setup_cache,
                new,
                &names::EVICTIONS,
                &labels,
                f64::from(count.count) - f64::from(before),
            );
        }
        if let Some(admission) = new.admission().filter(|_| before == 0) {
            registry.add(
                &names::FIRST_EVICTIONS,
                &[&[("cluster_queue", &*admission.cluster_queue)], &labels[..]].concat(),
                1.0,
            );
        }
    }
}

fn evictions(workload: &Workload) -> &[EvictionCount] {
    workload
        .status
        .as_ref()
        .and_then(|status| status.scheduling_stats.as_ref())
        .map_or(&[], |stats| &stats.evictions)
}

pub fn priority_class(workload: &Workload) -> (&'static str, &str) {
    ("priority_class", workload.spec.priority_class_ref.as_ref().map_or("", |class| &class.name))
}

/// The seconds since it was last put in its queue.
pub fn waited(workload: &Workload, now: Time) -> f64 {
    let created = workload.metadata.creation_timestamp.as_ref().map(time::to_model);
    conditions::since(workload.conditions(), REQUEUED)
        .or(created)
        .map_or(0.0, |since| (now - since).as_seconds_f64())
}

pub fn in_both_queues(
    registry: &mut Registry,
    setup_cache: &SetupCache,
    workload: &Workload,
    metric: &Metric,
    more: &Labels,
    value: f64,
) {
    let text = |name: &Option<String>| Name::from(name.as_deref().unwrap_or_default());
    let local =
        LocalQueueId { namespace: text(&workload.metadata.namespace), name: text(&workload.spec.queue_name) };
    let admitting = workload.admission().map(|admission| admission.cluster_queue.as_str());
    if let Some(queue) = admitting.or_else(|| setup_cache.cluster_queue_of(&local)) {
        registry.add(metric, &[&[("cluster_queue", queue)], more].concat(), value);
        registry.add_local(metric, &local, more, value);
    }
}

/// The series of the two operators that muster replaces.
pub fn job(registry: &mut Registry, namespace: &str, old: Option<&Job>, new: Option<&Job>, now: Time) {
    if let Some(new) = new.and_then(Job::typed) {
        wrapper(registry, old.and_then(Job::typed), new, now);
    }
    let [old, new] = [old, new].map(|job| job.and_then(Job::typed));
    if old.or(new).is_some() {
        torch_job(registry, namespace, old, new);
    }
}

fn wrapper(registry: &mut Registry, old: Option<&AppWrapper>, new: &AppWrapper, now: Time) {
    let namespace = ("namespace", new.metadata.namespace.as_deref().unwrap_or_default());
    let entered = new.phase().filter(|phase| Some(*phase) != old.and_then(AppWrapper::phase));
    if let Some(phase) = entered {
        registry.add(&names::PHASES, &[namespace, ("phase", &format!("{phase:?}"))], 1.0);
    }
    let Some(last) =
        new.status.as_ref().and_then(|status| status.attempts.last()).filter(|last| last.is_fault())
    else {
        return;
    };
    let fault = ("fault", if last.cluster_fault { "cluster" } else { "job" });
    if entered == Some(Phase::Resetting) {
        registry.add(&names::RETRIES, &[namespace, ("cause", &last.cause), fault], 1.0);
    }
    // Within one attempt, a gang that loses a pod and gets it back has not restarted.
    let was_starting = old
        .and_then(|old| conditions::find(old.conditions(), PODS_READY))
        .is_some_and(|c| c.reason == "Resuming");
    if was_starting && conditions::holds(new.conditions(), PODS_READY) {
        registry.add(
            &names::RECOVERY,
            &[namespace, fault],
            (now - time::to_model(&last.ended_at)).as_seconds_f64(),
        );
    }
}

fn torch_job(registry: &mut Registry, namespace: &str, old: Option<&PyTorchJob>, new: Option<&PyTorchJob>) {
    let holds = |job: Option<&PyTorchJob>, kind: &str| {
        let mut all = job.into_iter().flat_map(|job| &job.status).flat_map(|status| &status.conditions);
        all.any(|condition| condition.type_ == kind && condition.status == "True")
    };
    let became = |kind| holds(new, kind) && !holds(old, kind);
    let events = [
        (names::JOBS_CREATED, old.is_none() && new.is_some()),
        (names::JOBS_DELETED, new.is_none()),
        (names::JOBS_SUCCEEDED, became("Succeeded")),
        (names::JOBS_FAILED, became("Failed")),
        (names::JOBS_RESTARTED, became("Restarting")),
    ];
    for (metric, happened) in events {
        registry.add(&metric, &[("job_namespace", namespace), ("framework", "pytorch")], f64::from(happened));
    }
}
