//! The Workload for a job, and whether an existing one still describes it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use super::Job;
use super::template;
use crate::api::config::Config;
use crate::api::kueue::{PodSet, PodSetTopologyRequest, PriorityClassRef, Workload, WorkloadSpec};
use crate::api::{Json, names};
use crate::translate::template::Template;
use crate::translate::{self, Environment, stored};

/// Kueue's limit, which the Workload's schema enforces.
const MOST_POD_SETS: usize = 18;

/// A pod set whose template is still whole.
pub struct PodSetDraft {
    pub name: String,
    pub count: u32,
    pub min_count: Option<u32>,
    pub template: Value,
    pub topology: Option<PodSetTopologyRequest>,
}

pub fn pod_sets(set_drafts: Vec<PodSetDraft>) -> Result<Vec<PodSet>, String> {
    if !(1..=MOST_POD_SETS).contains(&set_drafts.len()) {
        return Err(format!("it has {} pod sets, and a job needs 1 to {MOST_POD_SETS}", set_drafts.len()));
    }
    let pod_set = |set_draft: PodSetDraft| PodSet {
        name: set_draft.name,
        template: Json::new(&template::cut_down(&set_draft.template)),
        count: stored(set_draft.count),
        min_count: set_draft.min_count.map(stored),
        topology_request: set_draft.topology,
    };
    Ok(set_drafts.into_iter().map(pod_set).collect())
}

/// If the job's priority class does not exist, the Workload refers to it and has no priority.
pub fn draft_workload(job: Job, environment: &Environment, config: &Config) -> Result<Workload, String> {
    let workload_class = job.label(names::PRIORITY_CLASS).filter(|name| !name.is_empty());
    let pod_class = job.pod_priority_class();
    let (priority, priority_class_ref) =
        match translate::priority(workload_class, pod_class.as_deref(), environment) {
            Ok((priority, class)) => (Some(priority), class),
            Err(_) => {
                let missing = workload_class.map(PriorityClassRef::workload_class);
                (None, missing.or(pod_class.as_deref().map(PriorityClassRef::pod_class)))
            }
        };
    let time_limit = job.label(names::MAX_EXEC_TIME).map(|text| {
        let seconds = text.parse().ok().filter(|seconds| *seconds > 0);
        seconds.ok_or_else(|| {
            format!("label {} is {text:?}, not a positive number of seconds", names::MAX_EXEC_TIME)
        })
    });
    let owner = job.as_owner();
    Ok(Workload {
        metadata: ObjectMeta {
            name: Some(job.workload_name()),
            namespace: job.meta().namespace.clone(),
            labels: Some([(names::JOB_UID.into(), owner.uid.clone())].into()),
            finalizers: Some(vec![names::IN_USE.into()]),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        },
        spec: WorkloadSpec {
            pod_sets: job.pod_sets(config)?,
            queue_name: job.label(names::QUEUE).filter(|name| !name.is_empty()).map(String::from),
            priority_class_ref,
            priority,
            active: Some(true),
            maximum_execution_time_seconds: time_limit.transpose()?,
            ..WorkloadSpec::default()
        },
        status: None,
    })
}

/// Whether two lists of pod sets take the same quota: the same names, counts and requests.
///
/// Where Kueue wrote one of them, what Kueue did not record is left out of the comparison, so that
/// a job that it started can be adopted.
pub fn same_pod_sets(a: &[PodSet], b: &[PodSet]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_pod_set(a, b))
}

fn same_pod_set(a: &PodSet, b: &PodSet) -> bool {
    if a.name != b.name {
        return false;
    }
    if a.count == b.count && a.template.text() == b.template.text() {
        return true;
    }
    // muster stores no images.
    let is_kueues = |set: &PodSet| set.template.value()["spec"]["containers"][0]["image"].is_string();
    let from_kueue = is_kueues(a) || is_kueues(b);
    // Kueue leaves no trace on a partly admitted Job of the size that it asked for.
    let partly_admitted = |whole: &PodSet, part: &PodSet| {
        is_kueues(whole) && whole.min_count.is_some_and(|fewest| (fewest..=whole.count).contains(&part.count))
    };
    let needs = |set: &PodSet| {
        let mut spec = Template::parse(set.template.text()).ok()?.spec;
        if from_kueue {
            spec.init_containers.0.retain(|container| &*container.name != names::INIT_CONTAINER);
            spec.overhead = Default::default();
        }
        if from_kueue && !matches!(set.name.as_str(), "main" | "master" | "worker") {
            // The AppWrapper controller dropped these. A wrapped template cannot be edited anyway.
            spec.init_containers
                .0
                .iter_mut()
                .for_each(|container| container.restart_policy = Default::default());
            (spec.resources, spec.runtime_class_name) = Default::default();
        }
        Some((spec.requests(), spec.runtime_class_name))
    };
    (a.count == b.count || partly_admitted(a, b) || partly_admitted(b, a)) && needs(a) == needs(b)
}
