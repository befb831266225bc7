//! Between a job and its Workload: what admission adds to its pods, and which
//! changes to a job reach its Workload.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodSchedulingGate;
use kube::ResourceExt;
use serde_json::{Map, json};

use super::request::Waiting;
use super::workload;
use crate::api::appwrapper::PodSetInfo;
use crate::api::kueue::{PodSetAssignment, PodSetUpdate, ResourceFlavor, Workload};
use crate::api::write::{self, Target, Write};
use crate::api::{conditions, names, time};
use crate::jobs::{self, Job, Start};
use crate::model::{Labels, Name, Time};

pub fn is_flagged(annotations: Option<&BTreeMap<String, String>>, name: &str) -> bool {
    annotations.and_then(|all| all.get(name)).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// What admission adds to each pod set, in the order of the Workload's.
pub fn starts(workload: &Workload, flavors: &BTreeMap<Name, ResourceFlavor>) -> Vec<Start> {
    let Some(admission) = workload.admission() else { return Vec::new() };
    let starts = workload.spec.pod_sets.iter().map(|pod_set| {
        let assignment =
            admission.pod_set_assignments.iter().find(|assignment| assignment.name == pod_set.name);
        let mut info = assignment.map(|assignment| from_flavors(assignment, flavors)).unwrap_or_default();
        let labels = [
            (names::POD_SET, pod_set.name.as_str()),
            (names::LOCAL_QUEUE, workload.spec.queue_name.as_deref().unwrap_or_default()),
            (names::CLUSTER_QUEUE, &admission.cluster_queue),
        ];
        // An object's name may be too long to be a label's value.
        info.labels.extend(
            labels.iter().filter(|(_, value)| value.len() <= 63).map(|(k, v)| ((*k).into(), (*v).into())),
        );
        info.annotations.insert(names::WORKLOAD.into(), workload.name_any());
        info.scheduling_gates.push(PodSchedulingGate { name: names::GATE.into() });
        let checks = workload.status.iter().flat_map(|status| &status.admission_checks);
        for update in
            checks.flat_map(|check| &check.pod_set_updates).filter(|update| update.name == pod_set.name)
        {
            info.labels.extend(update.labels.clone());
            info.annotations.extend(update.annotations.clone());
            info.node_selector.extend(update.node_selector.clone());
            info.tolerations.extend(update.tolerations.iter().cloned());
        }
        let count = assignment.and_then(|assignment| assignment.count).unwrap_or(pod_set.count);
        Start { count: count.try_into().unwrap_or(0), info }
    });
    starts.collect()
}

/// The node selectors that a started job's pods keep although their flavors no longer have them.
pub fn outdated_selectors(
    job: &Job,
    workload: &Workload,
    flavors: &BTreeMap<Name, ResourceFlavor>,
) -> Vec<PodSetUpdate> {
    let Some(admission) = workload.admission().filter(|_| !job.is_suspended()) else { return Vec::new() };
    let outdated = |(name, mut node_selector): (String, Labels)| {
        let assignment = admission.pod_set_assignments.iter().find(|it| it.name == name)?;
        let own = || assignment.flavors.values().filter_map(|name| flavors.get(name.as_str()));
        node_selector.retain(|key, value| own().all(|it| it.spec.node_labels.get(key) != Some(value)));
        (!node_selector.is_empty()).then(|| PodSetUpdate { name, node_selector, ..PodSetUpdate::default() })
    };
    job.adapter.node_selectors(job).into_iter().filter_map(outdated).collect()
}

fn from_flavors(assignment: &PodSetAssignment, flavors: &BTreeMap<Name, ResourceFlavor>) -> PodSetInfo {
    let mut info = PodSetInfo::default();
    for flavor in assignment.flavors.values().filter_map(|name| flavors.get(name.as_str())) {
        info.node_selector.extend(flavor.spec.node_labels.clone());
        for toleration in &flavor.spec.tolerations {
            if !info.tolerations.contains(toleration) {
                info.tolerations.push(toleration.clone());
            }
        }
    }
    info
}

/// How a stored Workload compares with the one that its job would be given now.
#[derive(Debug, PartialEq, Eq)]
pub enum Drift {
    None,
    Patch(Write),
    /// The job now needs something other than what was admitted.
    Readmit,
}

/// `new_value` says that the priority class's value has changed. Otherwise a priority that an admin
/// set on the Workload stands.
pub fn drift(job: &Job, stored: &Workload, draft: &Workload, new_value: bool) -> Drift {
    let (old, new) = (&stored.spec, &draft.spec);
    let is_reserved = workload::is_reserved(stored);
    let mut spec = Map::new();
    if !is_reserved && old.queue_name != new.queue_name {
        spec.insert("queueName".into(), json!(new.queue_name));
    }
    if !is_reserved && old.maximum_execution_time_seconds != new.maximum_execution_time_seconds {
        spec.insert("maximumExecutionTimeSeconds".into(), json!(new.maximum_execution_time_seconds));
    }
    let named_by_label = new.priority_class_ref.as_ref().is_some_and(|class| class.is_workload_class());
    let new_class = old.priority_class_ref != new.priority_class_ref && (named_by_label || !is_reserved);
    let new_priority =
        old.priority != new.priority && new.priority.is_some() && (old.priority.is_none() || new_value);
    if (new_class && !(is_reserved && new.priority.is_none())) || new_priority {
        spec.insert("priority".into(), json!(new.priority));
        spec.insert("priorityClassRef".into(), json!(new.priority_class_ref));
    }
    if !is_reserved && old.pod_sets != new.pod_sets {
        spec.insert("podSets".into(), json!(new.pod_sets));
    }
    // A pod group's Workload would be collected with the pods that it began with.
    let has_new_owner = draft.owner_references().iter().any(|new| {
        new.controller.is_none() && stored.owner_references().iter().all(|old| old.uid != new.uid)
    });
    let has_news = draft.annotations().iter().any(|(key, new)| stored.annotations().get(key) != Some(new));
    if has_new_owner || (has_news && (job.info().is_pod() || job.is_dispatched())) {
        let mut metadata =
            json!({"ownerReferences": draft.owner_references(), "annotations": draft.annotations()});
        // It was let go if all of those went before the next came.
        let is_kept = has_new_owner && stored.metadata.deletion_timestamp.is_none();
        if let Some(all) = write::finalizers(&stored.metadata, names::IN_USE, true).filter(|_| is_kept) {
            metadata["finalizers"] = json!(all);
        }
        Drift::Patch(Target::of(stored).patch(json!({"metadata": metadata})))
    } else if is_reserved && job.can_outgrow() && !describes(job, stored, draft) {
        Drift::Readmit
    } else if spec.is_empty() {
        Drift::None
    } else {
        Drift::Patch(Target::of(stored).patch(json!({"spec": spec})))
    }
}

/// Whether a stored Workload takes the quota that its job needs. An elastic job's size is followed apart.
pub fn describes(job: &Job, stored: &Workload, draft: &Workload) -> bool {
    let mut wanted = draft.spec.pod_sets.clone();
    if job.is_elastic() {
        wanted.iter_mut().zip(&stored.spec.pod_sets).for_each(|(new, old)| new.count = old.count);
    }
    jobs::same_pod_sets(&stored.spec.pod_sets, &wanted)
}

/// The write that makes an object show the estimated start, or no longer show one.
pub fn show_estimate(
    target: Target,
    annotations: Option<&BTreeMap<String, String>>,
    start: Option<Time>,
) -> Option<Write> {
    let wanted = start.map(|start| start.to_rfc3339_opts(chrono::SecondsFormat::Secs, true));
    let shown = annotations.and_then(|all| all.get(names::ESTIMATED_START));
    (shown != wanted.as_ref())
        .then(|| target.patch(json!({"metadata": {"annotations": {names::ESTIMATED_START: wanted}}})))
}

/// The strategic merge patch that makes a status which another controller writes show `waiting`.
pub fn show_waiting(job: &Job, waiting: Option<&Waiting>, now: Time) -> Option<Write> {
    let all = job.conditions();
    let shown = conditions::find(&all, names::WAITING).map(|it| (it.reason.clone(), it.message.clone()));
    let condition = match waiting.map(|waiting| (waiting.reason(), waiting.message())) {
        wanted if wanted == shown => return None,
        None => json!({"type": names::WAITING, "$patch": "delete"}),
        Some((reason, message)) => json!({
            "type": names::WAITING, "status": "True", "reason": reason, "message": message,
            "lastTransitionTime": time::from_model(now),
        }),
    };
    Some(job.target().patch_status(json!({"conditions": [condition]})))
}

/// The words in which a Workload, or else its job, already says that it waits for the same cause.
pub fn shown_on(workload: &Workload, job: Option<&Job>, fresh: &Waiting) -> Option<Waiting> {
    let own = job.filter(|_| workload.status.is_none()).map(Job::conditions);
    let all = own.as_deref().unwrap_or(workload.conditions());
    let shown = conditions::find(all, names::WAITING).filter(|it| it.reason == fresh.reason())?;
    let (obstacle, advice) = shown.message.rsplit_once(names::ADVICE).unwrap_or((&shown.message, ""));
    Some(Waiting::new(fresh.cause, obstacle, advice))
}
