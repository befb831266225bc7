//! Pods that name the same group. No object stands for the group, so a job is put together from its
//! pods, with the metadata of the one that has been there longest.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::ResourceExt;
use rustc_hash::FxBuildHasher;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::field::{Field, text};
use super::{Adapter, Completion, Coupling, KindInfo, Outcome, PodSetSpec, Report, Traits, pod};
use crate::api::kueue::{PodSet, Workload};
use crate::api::{conditions, names};
use crate::jobs::{Job, owner_reference, template};
use crate::validation::FieldErrors;
use crate::validation::pod::MAX_PODS;
use crate::validation::syntax::{self, annotation, label};

pub const TOTAL: &str = "kueue.x-k8s.io/pod-group-total-count";
/// `"true"`: the Workload is made from the first pod, as if all were like it.
const FAST_ADMISSION: &str = "kueue.x-k8s.io/pod-group-fast-admission";
/// `"true"`: it never ends, and keeps the quota of pods that do.
const SERVING: &str = "kueue.x-k8s.io/pod-group-serving";
/// `"false"`: no pod will replace one that fails.
const RETRIABLE: &str = "kueue.x-k8s.io/retriable-in-group";
/// On the Workload: `Successes`, as JSON. It outlasts the pods.
const SUCCEEDED: &str = "muster.dev/succeeded-pods";

pub fn name_of(pod: &Value) -> Option<&str> {
    label(pod, names::POD_GROUP).or(annotation(pod, names::POD_GROUP)).filter(|name| !name.is_empty())
}

/// The same for pods that fit on the same nodes.
pub fn role_of(pod: &Value) -> String {
    let mut spec = template::cut_down(pod)["spec"].take();
    template::remove_from(&mut spec, "/affinity/nodeAffinity", |key, _| key != template::REQUIRED);
    for key in ["containers", "initContainers"] {
        template::list(&mut spec, &[], key).iter_mut().for_each(|container| container["name"] = Value::Null);
    }
    Sha256::digest(spec.to_string())[..4].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn check_member(pod: &Value, errors: &mut FieldErrors) {
    let path = format!("metadata.annotations[{TOTAL}]");
    match (name_of(pod), annotation(pod, TOTAL)) {
        (Some(name), Some(total)) => {
            errors.require(format!("metadata.labels[{}]", names::POD_GROUP), syntax::object_name(name));
            let total = total.parse().map_err(|_| format!("{total:?} is not a number of pods"));
            errors.require(path, total.and_then(|total| syntax::within(total, 1, MAX_PODS)));
        }
        (Some(_), None) => errors.refuse(path, "is required in a pod of a group"),
        (None, Some(_)) => errors.refuse(path, format!("needs the label {}", names::POD_GROUP)),
        (None, None) => {}
    }
}

fn said<'a>(pod: &'a Job, key: &str) -> Option<&'a str> {
    pod.meta().annotations.as_ref()?.get(key).map(String::as_str)
}

fn any_says(pods: &[&Job], key: &str, value: &str) -> bool {
    pods.iter().any(|pod| said(pod, key) == Some(value))
}

/// Whether it has yet to be released, which gives it the label of its pod set.
pub fn is_waiting(pod: &Job) -> bool {
    pod.label(names::POD_SET).is_none() && pod.outcome().is_none() && !pod.is_deleted()
}

/// The name, count and template of each pod set that the waiting pods make up.
fn roles_of(pods: &[&Job], total: u32) -> Vec<(String, (u32, Value))> {
    let is_fast = any_says(pods, FAST_ADMISSION, "true");
    let (counted, each) = if is_fast { (1, total) } else { (total, 1) };
    let mut roles = BTreeMap::new();
    for pod in pods.iter().filter(|pod| is_waiting(pod)).take(counted as usize) {
        let role = said(pod, names::ROLE).unwrap_or_default().to_owned();
        roles.entry(role).or_insert_with(|| (0, pod.value())).0 += each;
    }
    roles.into_iter().collect()
}

/// For each pod set, the pods that have succeeded, by the start of their UIDs.
type Successes = BTreeMap<String, BTreeSet<String>>;

/// A pod that is being deleted may exit with 0 because it was told to stop, so it counts only if it did before.
fn successes(pods: &[&Job], workload: Option<&Workload>) -> Successes {
    let stored = workload.and_then(|it| serde_json::from_str(it.annotations().get(SUCCEEDED)?).ok());
    let mut all: Successes = stored.unwrap_or_default();
    for pod in pods.iter().filter(|pod| pod.outcome().is_some_and(|it| it.succeeded) && !pod.is_deleted()) {
        let uid = pod.meta().uid.iter().flat_map(|uid| uid.chars()).take(13).collect();
        all.entry(said(pod, names::ROLE).unwrap_or_default().into()).or_default().insert(uid);
    }
    all
}

/// The job of the pods that name this group. Once it has a Workload, that says which pods it should
/// have. Pods that come after it has ended begin another run.
pub fn assemble(name: &str, mut pods: Vec<&Job>, workload: Option<&Workload>) -> Option<Job> {
    let end = workload
        .and_then(|it| conditions::find(it.conditions(), "Finished"))
        // The removal of its Workload is no verdict, and stops its pods.
        .filter(|it| it.status == "True" && it.reason != "Deleted");
    let is_later =
        |pod: &Job| pod.meta().creation_timestamp.as_ref() >= end.map(|it| &it.last_transition_time);
    let is_new_run = end.is_some() && pods.iter().any(|pod| is_waiting(pod) && is_later(pod));
    let (workload, end) = (workload.filter(|_| !is_new_run), end.filter(|_| !is_new_run));
    let owners: BTreeSet<_> =
        workload.iter().flat_map(|it| it.owner_references()).map(|it| &it.uid).collect();
    // A replacement may have run before it was listed as an owner.
    let is_replacement =
        |pod: &Job| workload.is_some_and(|it| pod.meta().creation_timestamp > it.metadata.creation_timestamp);
    pods.retain(|pod| {
        pod.outcome().is_none()
            || is_replacement(pod)
            || pod.meta().uid.as_ref().is_some_and(|uid| owners.contains(uid))
    });
    pods.sort_by_key(|pod| (pod.is_deleted(), &pod.meta().creation_timestamp, pod.name()));
    let first = *pods.first()?;
    let total = said(first, TOTAL).and_then(|total| total.parse().ok()).unwrap_or(0);

    let as_queued = |set: &PodSet| (set.name.clone(), (set.count.unsigned_abs(), set.template.value()));
    let roles = workload
        .map_or_else(|| roles_of(&pods, total), |it| it.spec.pod_sets.iter().map(as_queued).collect());
    let is_serving = any_says(&pods, SERVING, "true");
    let successes = if is_serving { Successes::new() } else { successes(&pods, workload) };
    let succeeded = |role: &str| successes.get(role).map_or(0, |pods| pods.len() as u32);
    let needed: u32 = roles.iter().map(|(role, (count, _))| count.saturating_sub(succeeded(role))).sum();
    let waiting = |role: &str| {
        pods.iter().filter(|it| is_waiting(it) && said(it, names::ROLE) == Some(role)).count() as u32
    };
    // It is admitted, also after an eviction, only once the pods that it needs are there.
    let missing: u32 = match workload {
        Some(workload) if workload.admission().is_some() => 0,
        _ if any_says(&pods, FAST_ADMISSION, "true") && pods.iter().any(|pod| is_waiting(pod)) => 0,
        Some(_) => {
            roles.iter().map(|(role, (count, _))| count.saturating_sub(succeeded(role) + waiting(role))).sum()
        }
        None => total.saturating_sub(roles.iter().map(|(_, (count, _))| count).sum()),
    };
    let describe = |(role, (count, template)): (String, _)| json!({"succeeded": succeeded(&role), "name": role, "count": count, "template": template});
    let roles: Vec<Value> = roles.into_iter().map(describe).collect();
    let is_live = |pod: &&Job| pod.outcome().is_none() && !(needed == 0 && is_waiting(pod));
    let outcome = match end {
        Some(end) => Some(end.reason == "Succeeded"),
        None if is_serving || pods.iter().any(is_live) => None,
        None if needed == 0 && workload.is_some() => Some(true),
        None => any_says(&pods, RETRIABLE, "false").then_some(false),
    };
    let agrees = |pod: &Job| {
        said(pod, TOTAL) == said(first, TOTAL) && pod.label(names::QUEUE) == first.label(names::QUEUE)
    };
    let odd_one = pods.iter().find(|pod| workload.is_none() && !agrees(pod)).map(|pod| pod.name());

    let owners: Vec<_> = pods.iter().map(|pod| owner_reference(pod::INFO.kind(), pod.meta())).collect();
    let mut metadata = first.meta().clone();
    // Whatever is kept for one generation of a job is then kept for one set of pods.
    let uids: Vec<_> = owners.iter().map(|owner| &owner.uid).collect();
    metadata.generation =
        Some((FxBuildHasher.hash_one((uids, workload.is_some(), &successes, missing)) >> 1) as i64);
    if any_says(&pods, names::HOLD, "true") {
        metadata.annotations.get_or_insert_default().insert(names::HOLD.into(), "true".into());
    }
    let successes = (!successes.is_empty()).then(|| json!(successes).to_string());
    let spec = json!({
        "name": name, "total": total, "missing": missing, "roles": roles, "oddOne": odd_one, "owners": owners,
        "successes": successes,
    });
    let job = json!({"metadata": metadata, "spec": spec, "status": {"succeeded": outcome}});
    Job::read(&PodGroup, &job.to_string()).ok()
}

struct PodGroup;

impl Adapter for PodGroup {
    fn info(&self) -> &KindInfo {
        &pod::INFO
    }

    fn pod_sets(&self, group: &Value) -> Result<Vec<PodSetSpec>, String> {
        let spec = Field::spec(group);
        let role = |role: Field| {
            let (count, succeeded) =
                (role.count("count")?.unwrap_or(0), role.count("succeeded")?.unwrap_or(0));
            let remaining = (succeeded > 0).then(|| count.saturating_sub(succeeded));
            Ok(PodSetSpec { remaining, ..role.pod_set(&text(&role.value["name"]), count, &[]) })
        };
        let sets = spec.get("roles").items().map(role).collect::<Result<Vec<_>, String>>()?;
        let (name, total) = (text(&spec.value["name"]), spec.count("total")?.unwrap_or(0));
        match (spec.count("missing")?.unwrap_or(0), spec.value["oddOne"].as_str()) {
            (_, Some(pod)) => {
                Err(format!("pod {pod} names another queue or total count than the rest of group {name}"))
            }
            (missing @ 1.., _) => {
                let pods = total.saturating_sub(missing);
                Err(format!("only {pods} of the {total} pods of group {name} exist"))
            }
            _ => Ok(sets),
        }
    }

    /// Whoever made its pods replaces them, one by one.
    fn traits(&self, _: &Value) -> Traits {
        Traits::new(Coupling::Independent, Completion::Reported)
    }

    fn report(&self, status: &Value) -> Report {
        let outcome = status["succeeded"].as_bool().map(|succeeded| Outcome {
            succeeded,
            message: if succeeded { "Every pod succeeded" } else { "A pod failed, and is not replaced" }
                .into(),
        });
        Report { outcome, ..Report::default() }
    }

    fn identify(&self, job: &Job, workload: &mut ObjectMeta) {
        let spec = &job.value()["spec"];
        let owners = Vec::<OwnerReference>::deserialize(&spec["owners"]).unwrap_or_default();
        let shared = |owner| OwnerReference { controller: None, block_owner_deletion: None, ..owner };
        workload.name = Some(text(&spec["name"]));
        workload.labels = None;
        let annotations = workload.annotations.insert([(names::IS_GROUP.into(), "true".into())].into());
        annotations.extend(spec["successes"].as_str().map(|pods| (SUCCEEDED.into(), pods.into())));
        workload.owner_references = Some(owners.into_iter().map(shared).collect());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::draft_workload;

    fn member(name: &str, phase: &str) -> Job {
        let labels = json!({names::POD_GROUP: "group", names::POD_SET: (phase != "Pending").then_some("a")});
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{}]}, "status": {"phase": phase}});
        let metadata = json!({"name": name, "uid": name, "creationTimestamp": "2025-01-01T00:00:00Z", "labels": labels, "annotations": {TOTAL: "2", names::ROLE: "a"}});
        json_patch::merge(&mut pod, &json!({"metadata": metadata}));
        Job::of_value(&pod).unwrap()
    }

    fn group(pods: &[(&str, &str)], workload: Option<&Workload>) -> Job {
        let pods: Vec<Job> = pods.iter().map(|(name, phase)| member(name, phase)).collect();
        assemble("group", pods.iter().collect(), workload).unwrap()
    }

    #[test]
    fn a_group_keeps_its_verdict_until_new_pods_begin_another_run() {
        let draft = |job: &Job| draft_workload(job, &Default::default(), &Default::default());
        assert!(draft(&group(&[("a", "Pending")], None)).unwrap_err().contains("1 of the 2"));
        let mut workload = draft(&group(&[("a", "Pending"), ("b", "Pending")], None)).unwrap();
        let verdict =
            |pods, workload: &Workload| group(pods, Some(workload)).outcome().map(|it| it.succeeded);
        assert_eq!(verdict(&[("a", "Succeeded"), ("b", "Failed")], &workload), None);
        assert_eq!(verdict(&[("a", "Succeeded"), ("b", "Succeeded")], &workload), Some(true));

        let first_done = group(&[("a", "Succeeded"), ("b", "Running"), ("c", "Pending")], Some(&workload));
        workload.metadata.annotations = draft(&first_done).unwrap().metadata.annotations;
        assert_eq!(first_done.spare("a", 2), 1);
        assert_eq!(
            verdict(&[("b", "Succeeded"), ("c", "Pending")], &workload),
            Some(true),
            "a was collected"
        );
        assert!(draft(&group(&[("b", "Failed")], Some(&workload))).is_err(), "no pod waits to be admitted");

        let all = &mut workload.status.get_or_insert_default().conditions;
        conditions::set(all, "Finished", true, "Succeeded", "", Default::default());
        assert_eq!(verdict(&[("a", "Succeeded")], &workload), Some(true));
        let again = group(&[("a", "Succeeded"), ("c", "Pending"), ("d", "Pending")], Some(&workload));
        let owners = draft(&again).unwrap().metadata.owner_references.unwrap();
        assert!(again.outcome().is_none() && owners.iter().map(|it| &it.name).eq(["c", "d"]));
    }
}
