//! Pods that name the same group. No object stands for the group, so a job is put together from its
//! pods, with the metadata of the one that has been there longest.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use rustc_hash::FxBuildHasher;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::field::{Field, number, text};
use super::{Adapter, Completion, Coupling, KindInfo, Outcome, PodSetSpec, Report, Traits, pod};
use crate::api::kueue::Workload;
use crate::api::names;
use crate::jobs::{Job, owner_reference, template};
use crate::validation::Findings;
use crate::validation::pod::MAX_PODS;
use crate::validation::syntax::{self, annotation, label};

pub const TOTAL: &str = "kueue.x-k8s.io/pod-group-total-count";
/// `"true"`: the Workload is made from the first pod, as if all were like it.
const FAST_ADMISSION: &str = "kueue.x-k8s.io/pod-group-fast-admission";
/// `"true"`: it never ends, and keeps the quota of pods that do.
const SERVING: &str = "kueue.x-k8s.io/pod-group-serving";
/// `"false"`: no pod will replace one that fails.
const RETRIABLE: &str = "kueue.x-k8s.io/retriable-in-group";

pub fn name_of(pod: &Value) -> Option<&str> {
    label(pod, names::POD_GROUP).or(annotation(pod, names::POD_GROUP)).filter(|name| !name.is_empty())
}

/// The same for pods that scheduling cannot tell apart.
pub fn role_of(pod: &Value) -> String {
    let mut spec = template::cut_down(pod)["spec"].take();
    for key in ["containers", "initContainers"] {
        template::list(&mut spec, &[], key).iter_mut().for_each(|container| container["name"] = Value::Null);
    }
    Sha256::digest(spec.to_string())[..4].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn check_member(pod: &Value, findings: &mut Findings) {
    let path = format!("metadata.annotations[{TOTAL}]");
    match (name_of(pod), annotation(pod, TOTAL)) {
        (Some(name), Some(total)) => {
            findings.require(format!("metadata.labels[{}]", names::POD_GROUP), syntax::object_name(name));
            let total = total.parse().map_err(|_| format!("{total:?} is not a number of pods"));
            findings.require(path, total.and_then(|total| syntax::within(total, 1, MAX_PODS)));
        }
        (Some(_), None) => findings.refuse(path, "is required in a pod of a group"),
        (None, Some(_)) => findings.refuse(path, format!("needs the label {}", names::POD_GROUP)),
        (None, None) => {}
    }
}

/// The job of these pods. Once it has a Workload, that says which pods it should have.
pub fn assemble(name: &str, mut pods: Vec<&Job>, workload: Option<&Workload>) -> Option<Job> {
    let said = |pod: &Job, key: &str| pod.meta().annotations.as_ref()?.get(key).cloned();
    let any_says = |pods: &[&Job], key: &str, value: &str| {
        pods.iter().any(|pod| said(pod, key).as_deref() == Some(value))
    };
    let has_ended = |pod: &Job, succeeded| pod.outcome().is_some_and(|it| it.succeeded == succeeded);
    pods.sort_by_key(|pod| (pod.is_deleted(), &pod.meta().creation_timestamp, pod.name()));
    let first = *pods.first()?;
    let total: usize = said(first, TOTAL).and_then(|total| total.parse().ok()).unwrap_or(0);

    let mut roles: BTreeMap<String, (u32, Value)> = BTreeMap::new();
    let usable = pods.iter().filter(|pod| !pod.is_deleted() && !has_ended(pod, false)).take(total);
    for pod in usable.filter(|_| workload.is_none()) {
        roles.entry(said(pod, names::ROLE).unwrap_or_default()).or_insert_with(|| (0, pod.value())).0 += 1;
    }
    if let Some(mut only) = roles.first_entry().filter(|_| any_says(&pods, FAST_ADMISSION, "true")) {
        only.get_mut().0 = total as u32;
        roles = roles.pop_first().into_iter().collect();
    }
    let mut roles = Vec::from_iter(roles);
    let queued = workload.iter().flat_map(|workload| &workload.spec.pod_sets);
    roles.extend(queued.map(|set| (set.name.clone(), (set.count.unsigned_abs(), set.template.value()))));

    let is_serving = any_says(&pods, SERVING, "true");
    let succeeded = |role: &str| {
        let seen =
            pods.iter().filter(|pod| has_ended(pod, true) && said(pod, names::ROLE).as_deref() == Some(role));
        // Pods that succeeded may have been deleted since.
        let stored = workload.iter().flat_map(|it| &it.status).flat_map(|status| &status.reclaimable_pods);
        let stored = stored.filter(|it| it.name == role).map(|it| it.count.unsigned_abs());
        if is_serving { 0 } else { stored.fold(seen.count() as u32, u32::max) }
    };
    let roles: Vec<Value> = (roles.into_iter())
        .map(|(role, (count, template))| json!({"succeeded": succeeded(&role), "name": role, "count": count, "template": template}))
        .collect();
    let is_live = pods.iter().any(|pod| pod.outcome().is_none());
    let is_done = |role: &Value| number(&role["succeeded"]) >= number(&role["count"]);
    let outcome = match () {
        _ if is_live || is_serving => None,
        _ if !roles.is_empty() && roles.iter().all(is_done) => Some(true),
        _ => any_says(&pods, RETRIABLE, "false").then_some(false),
    };
    let agrees = |pod: &&&Job| {
        said(pod, TOTAL) == said(first, TOTAL) && pod.label(names::QUEUE) == first.label(names::QUEUE)
    };
    let odd_one = pods.iter().find(|pod| workload.is_none() && !agrees(pod)).map(|pod| pod.name());

    let owners: Vec<_> = pods.iter().map(|pod| owner_reference(pod::INFO.kind(), pod.meta())).collect();
    let mut metadata = first.meta().clone();
    metadata.generation =
        Some((FxBuildHasher.hash_one(owners.iter().map(|it| &it.uid).collect::<Vec<_>>()) >> 1) as i64);
    if any_says(&pods, names::HOLD, "true") {
        metadata.annotations.get_or_insert_default().insert(names::HOLD.into(), "true".into());
    }
    let spec = json!({"name": name, "total": total, "roles": roles, "oddOne": odd_one, "owners": owners});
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
        match (sets.iter().map(|set| set.replicas).sum::<u32>(), spec.value["oddOne"].as_str()) {
            (_, Some(pod)) => {
                Err(format!("pod {pod} names another queue or total count than the rest of group {name}"))
            }
            (pods, _) if pods < total => {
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
        workload.annotations = Some([(names::IS_GROUP.into(), "true".into())].into());
        workload.owner_references = Some(owners.into_iter().map(shared).collect());
    }
}
