//! Whether a job could start if nothing else ran.

use std::sync::Arc;

use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::jobs::Job;
use crate::model::{self, Awaited, Cause, Effect, LocalQueueId, PodSet, Toleration};
use crate::scheduler::Scheduler;
use crate::translate::{self, Environment};

/// Why a Workload that has no priority has none.
pub fn missing_class(workload: &Workload, known: &Environment) -> Option<String> {
    priority(workload, known).err()
}

pub(super) fn priority(workload: &Workload, known: &Environment) -> Result<i32, String> {
    let (None, Some(class)) = (workload.spec.priority, &workload.spec.priority_class_ref) else {
        return Ok(workload.spec.priority.unwrap_or(0));
    };
    let name = Some(class.name.as_str());
    let (for_workloads, for_pods) = if class.is_workload_class() { (name, None) } else { (None, name) };
    translate::priority(for_workloads, for_pods, known).map(|(value, _)| value)
}

/// A claim of its pods that is missing, or that muster cannot judge.
pub fn missing_claim(workload: &Workload, job: &Job, known: &Environment, config: &Config) -> Option<String> {
    let sets =
        translate::workload::pod_sets_with(workload, &|kind, name| job.component(kind, name), known, config);
    Some(Awaited::of(&sets.ok()?).filter(|why| why.cause() == Cause::Never)?.to_string())
}

/// Why its pods could never be admitted.
pub fn misfit(
    workload: &Workload,
    known: &Environment,
    config: &Config,
    scheduler: &mut Scheduler,
) -> Option<String> {
    let queue = LocalQueueId {
        namespace: workload.metadata.namespace.as_deref().unwrap_or_default().into(),
        name: workload.spec.queue_name.as_deref().unwrap_or_default().into(),
    };
    translate::workload::pod_sets(workload, known, config).map_or_else(Some, |mut pod_sets| {
        pod_sets.iter_mut().for_each(tolerate_own_devices);
        scheduler.never(&model::Workload { queue, pod_sets, ..Default::default() }).map(|why| why.to_string())
    })
}

/// The API server may let a pod tolerate the taint of each extended resource that it asks for, as on GKE.
fn tolerate_own_devices(set: &mut PodSet) {
    let shape = Arc::make_mut(&mut set.shape);
    let devices =
        shape.requests.iter().filter(|(name, _)| name.contains('/') && !name.contains("kubernetes.io/"));
    shape.tolerations.extend(devices.map(|(name, _)| Toleration {
        key: Some(name.to_string()),
        value: None,
        effect: Some(Effect::NoSchedule),
    }));
}
