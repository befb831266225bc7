//! The pods to create in a dry run, which shows what admission plugins and webhooks would add.

use std::hash::BuildHasher;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use rustc_hash::FxBuildHasher;
use serde_json::{Value, json};

use super::Job;
use super::template::{self, REQUIRED, list, section};
use crate::api::config::Config;
use crate::api::kueue::{PodSet, Workload};
use crate::model::Loss;
use crate::translate::real_pods;

const STAND_IN: &str = "dry-run";
/// What is taken from the answer.
const FIELDS: [&str; 9] = [
    "containers",
    "hostNetwork",
    "initContainers",
    "nodeSelector",
    "overhead",
    "resources",
    "runtimeClassName",
    "schedulerName",
    "tolerations",
];

pub struct Question {
    pub pod_set: String,
    /// The same for the pods of look-alike jobs, which share an answer.
    pub digest: u64,
    pub pod: Value,
}

pub fn questions(job: &Job, config: &Config) -> Result<Vec<Question>, String> {
    if job.info().is_pod() {
        return Ok(Vec::new());
    }
    let ask = |draft: super::draft::PodSetDraft| question(draft.name, draft.template, job.meta());
    Ok(job.drafts(config)?.into_iter().map(ask).collect())
}

/// For a Workload that has whole templates, and no job yet.
pub fn questions_of_offer(offer: &Workload) -> Vec<Question> {
    let ask = |(set, real): (&PodSet, &PodSet)| {
        let mut template = set.template.value();
        super::offer::restore(&mut template, &real.template.value());
        question(set.name.clone(), template, &offer.metadata)
    };
    offer.spec.pod_sets.iter().zip(&real_pods::of(offer).spec.pod_sets).map(ask).collect()
}

fn question(pod_set: String, template: Value, owner: &ObjectMeta) -> Question {
    let pod = pod(template, owner.name.as_deref().unwrap_or_default());
    let marks =
        json!([template::cut_down(&pod), pod["metadata"]["annotations"], pod["spec"]["serviceAccountName"]]);
    Question { pod_set, digest: FxBuildHasher.hash_one((&owner.namespace, marks.to_string())), pod }
}

/// A valid pod with neither the job's name nor its commands and environment.
fn pod(mut template: Value, job: &str) -> Value {
    for (key, value) in section(&mut template, &["metadata", "labels"]) {
        if value == job || key.ends_with("job-name") {
            *value = STAND_IN.into();
        }
    }
    template::remove_from(&mut template, "/spec/affinity", |kind, _| kind != "nodeAffinity");
    for key in ["containers", "initContainers"] {
        for container in list(&mut template, &["spec"], key) {
            let container = section(container, &[]);
            container.retain(|field, _| !["args", "command", "env", "envFrom"].contains(&field.as_str()));
            container.entry("image").or_insert(STAND_IN.into());
        }
    }
    // These stand for a StatefulSet's claims, and no real pod has them.
    let is_anticipated =
        |it: &&mut Value| it["ephemeral"]["volumeClaimTemplate"]["metadata"]["generateName"].is_string();
    for volume in list(&mut template, &["spec"], "volumes").iter_mut().filter(is_anticipated) {
        *volume = json!({"name": volume["name"], "emptyDir": {}});
    }
    let [labels, annotations] = ["labels", "annotations"].map(|key| &template["metadata"][key]);
    let metadata = json!({"generateName": "muster-dry-run-", "labels": labels, "annotations": annotations});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
}

/// A merge patch that gives a pod set's spec what scheduling reads of the pod that was answered.
pub fn answer(pod: &Value) -> Value {
    let mut cut = template::cut_down(pod);
    // Every pod gets these, and no node that has those taints takes pods.
    template::remove_from(&mut cut, "/spec/tolerations", |_, toleration| {
        Loss::ALL.iter().any(|loss| toleration["key"] == loss.taint())
    });
    let required = cut["spec"]["affinity"]["nodeAffinity"][REQUIRED].clone();
    let spec = section(&mut cut, &["spec"]);
    spec.retain(|field, _| FIELDS.contains(&field.as_str()));
    if !required.is_null() {
        spec.insert("affinity".into(), json!({"nodeAffinity": {REQUIRED: required}}));
    }
    cut["spec"].take()
}
