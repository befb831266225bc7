//! What keeps a job that cannot be suspended in its queue: each of its pods is born at a gate.

use serde_json::{Value, json};

use super::queueing::{keep_label, needs_quota, queue_of};
use super::{Circumstances, FieldErrors};
use crate::api::config::Config;
use crate::api::names;
use crate::jobs::kinds::{self, Adapter, Hold, KindInfo, Member, Workloads, pod_group};
use crate::jobs::{items, list, pointer, templates};
use crate::validation::syntax::{annotation, label};

/// Has the job's pods gated, and gives them the labels that their Workloads are made from.
pub fn mark_templates(kind: &KindInfo, job: &mut Value, old: Option<&Value>) {
    let paths: Vec<String> =
        templates("spec", &job["spec"]).into_iter().map(|(path, _)| pointer(&path)).collect();
    let [own, annotations] = ["labels", "annotations"].map(|field| job["metadata"][field].clone());
    // A change to a template replaces its pods, so those that share the job's Workloads get no labels.
    for path in paths {
        let Some(template) = job.pointer_mut(&path) else { continue };
        json_patch::merge(
            template,
            &json!({"metadata": {"annotations": {names::GATED_BY_PARENT: kind.framework()}}}),
        );
        for key in [names::QUEUE, names::PRIORITY_CLASS, names::MAX_EXEC_TIME] {
            let is_or_was_set = own[key].is_string() || old.is_some_and(|old| label(old, key).is_some());
            if kind.queues_pod_by_pod && is_or_was_set {
                json_patch::merge(template, &json!({"metadata": {"labels": {key: own[key]}}}));
            }
        }
        for key in [names::NOTICE, names::CHECKPOINT_INTERVAL] {
            let is_or_was_set =
                annotations[key].is_string() || old.is_some_and(|old| annotation(old, key).is_some());
            if kind.queues_pod_by_pod && is_or_was_set {
                json_patch::merge(template, &json!({"metadata": {"annotations": {key: annotations[key]}}}));
            }
        }
    }
}

/// The kind whose job had this pod or template gated.
fn gated_by(pod: &Value) -> Option<&'static dyn Adapter> {
    let framework = annotation(pod, names::GATED_BY_PARENT)?;
    kinds::queueable().find(|it| it.info().hold == Hold::Gate && it.info().framework() == framework)
}

/// The name of the job's owner, if its pods are gated for another job, as a LeaderWorkerSet's StatefulSets are.
pub fn gated_for(kind: &KindInfo, job: &Value) -> Option<String> {
    let all = templates("spec", &job["spec"]);
    let is_anothers =
        |(_, template): &(String, &Value)| gated_by(template).is_some_and(|it| it.info() != kind);
    let owner = job["metadata"]["ownerReferences"][0]["name"].as_str().map(String::from);
    owner.filter(|_| kind.hold == Hold::Gate && !all.is_empty() && all.iter().all(is_anothers))
}

/// The job that must be looked up to tell a new pod's Workload.
pub fn member(pod: &Value) -> Option<(&'static dyn Adapter, Member)> {
    let adapter = gated_by(pod)?;
    Some((adapter, adapter.member(pod)?))
}

pub fn create_pod(pod: &mut Value, around: &Circumstances, config: &Config, errors: &mut FieldErrors) {
    let is_marked = annotation(pod, names::GATED_BY_PARENT).is_some();
    // It has been admitted with its job.
    let is_a_part = pod["metadata"]["ownerReferences"].is_array()
        && [names::POD_SET, names::WRAPPER].iter().any(|key| label(pod, key).is_some());
    let asks = queue_of(pod).is_some() && !is_a_part && needs_quota(pod, around, config);
    if !(is_marked && around.in_managed_namespace || asks) {
        return;
    }
    let gates = list(pod, &["spec"], "schedulingGates");
    gates.retain(|gate| ![names::GATE, names::ADMISSION_GATE].iter().any(|ours| gate["name"] == *ours));
    gates.push(json!({"name": names::ADMISSION_GATE}));
    let (mut labels, mut annotations) =
        (json!({names::MANAGED: "true", names::POD_SET: null}), json!({names::WORKLOAD: null}));
    match (member(pod), &around.maker, kinds::pod::Pod.workloads(pod)) {
        (Some((adapter, member)), Some(job), _) => {
            let sets = adapter.pod_sets(&job.value()).unwrap_or_default();
            labels[names::POD_SET] =
                json!(if member.leads { sets.first() } else { sets.last() }.map(|set| &set.name));
            annotations[names::WORKLOAD] = job.workload_name(member.workload).into();
        }
        (.., Workloads::Numbered(_)) => {
            let path = format!("metadata.annotations[{}]", names::GATED_BY_PARENT);
            return errors.refuse(path, "no such job has made this pod; remove the annotation");
        }
        (.., Workloads::Shared(_)) => annotations[names::ROLE] = pod_group::role_of(pod).into(),
        (.., Workloads::One) => {}
    }
    json_patch::merge(pod, &json!({"metadata": {"labels": labels, "annotations": annotations}}));
}

/// Only muster releases a pod, and no edit hides one from it or moves it to another Workload.
pub fn update_pod(pod: &Value, old: &Value, errors: &mut FieldErrors) {
    let is_gated = |pod: &Value| {
        items(&pod["spec"]["schedulingGates"]).iter().any(|it| it["name"] == names::ADMISSION_GATE)
    };
    if is_gated(old) && !is_gated(pod) {
        errors.refuse(
            "spec.schedulingGates",
            format!("muster removes {} when the pod is admitted", names::ADMISSION_GATE),
        );
    }
    for key in [names::MANAGED, names::POD_GROUP, names::POD_SET] {
        keep_label(key, pod, old, "in a queued pod", errors);
    }
    for key in [names::QUEUE, names::MAX_EXEC_TIME]
        .into_iter()
        .filter(|key| !is_gated(old) || label(pod, key).is_none())
    {
        keep_label(key, pod, old, "in a queued pod", errors);
    }
    let fixed = [names::WORKLOAD, names::POD_GROUP, names::ROLE, names::GATED_BY_PARENT, pod_group::TOTAL];
    for key in fixed.into_iter().filter(|key| annotation(pod, key) != annotation(old, key)) {
        errors.refuse(format!("metadata.annotations[{key}]"), "cannot be changed in a queued pod");
    }
}
