//! The pod sets of a wrapped object, where its kind tells them.

use serde_json::Value;

use super::kinds::{self, Inferred};
use super::template::set_labels;
use crate::api::write::Kind;

/// An object's API group and kind. A kind is the same in all of its versions.
pub fn identity(object: &Value) -> (&str, &str) {
    let version = object["apiVersion"].as_str().unwrap_or_default();
    (version.split_once('/').map_or("", |(group, _)| group), object["kind"].as_str().unwrap_or_default())
}

/// `None` for a kind that muster does not know. Errors start with a path in the component.
pub fn pod_sets(object: &Value) -> Result<Option<Vec<Inferred>>, String> {
    match identity(object) {
        ("", "PodTemplate") => Ok(Some(Vec::new())),
        ("apps", kind @ "DaemonSet")
        | ("batch", kind @ "CronJob")
        | ("workload.codeflare.dev", kind @ "AppWrapper") => Err(format!(
            "template.kind: a nested {kind} cannot be queued, because its pods cannot be counted"
        )),
        _ => kinds::known(&Kind::of_object(object)).map(|adapter| adapter.pod_sets(object)).transpose(),
    }
}

/// Whether the kind makes pods although it may hold no pod template.
pub fn hides_its_pods(object: &Value) -> bool {
    matches!(
        identity(object),
        ("trainer.kubeflow.org", "TrainJob")
            | ("sparkoperator.k8s.io", "SparkApplication")
            | ("argoproj.io", "Workflow" | "CronWorkflow")
            | ("tekton.dev", "PipelineRun" | "TaskRun")
    )
}

/// Adds to a copy of a template what its controller will add to the pods, if scheduling reads it.
pub fn anticipate(template: &mut Value, object: &Value, set: &Inferred) {
    set_labels(template, set.labels.iter().map(|(key, value)| (*key, value.as_str())));
    kinds::of(&Kind::of_object(object)).anticipate(template, object, set);
}
