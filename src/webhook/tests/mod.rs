//! The rules, tried on whole objects. This file builds them.

mod content;
mod queueing;
mod queues;
mod sweeps;

use serde_json::{Value, json};

use super::*;
use crate::api::names;

const POD: &str = "/spec/pytorchReplicaSpecs/Worker/template/spec";
const CONTAINER: &str = "/spec/pytorchReplicaSpecs/Worker/template/spec/containers/0";

trait Edit {
    /// Applies a merge patch at a JSON pointer.
    fn with(self, pointer: &str, patch: Value) -> Value;
    fn label(self, key: &str, value: impl Into<Value>) -> Value;
    fn annotate(self, key: &str, value: impl Into<Value>) -> Value;
}

impl Edit for Value {
    fn with(mut self, pointer: &str, patch: Value) -> Value {
        json_patch::merge(self.pointer_mut(pointer).expect(pointer), &patch);
        self
    }

    fn label(self, key: &str, value: impl Into<Value>) -> Value {
        self.with("/metadata", json!({"labels": {key: value.into()}}))
    }

    fn annotate(self, key: &str, value: impl Into<Value>) -> Value {
        self.with("/metadata", json!({"annotations": {key: value.into()}}))
    }
}

fn object(api_version: &str, kind: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "job"}, "spec": spec})
}

fn template() -> Value {
    let container =
        json!({"name": "pytorch", "image": "trainer", "resources": {"limits": {"nvidia.com/gpu": 8}}});
    json!({"spec": {"restartPolicy": "Never", "containers": [container]}})
}

fn pytorch() -> Value {
    let role = |replicas| json!({"replicas": replicas, "template": template()});
    object(
        "kubeflow.org/v1",
        "PyTorchJob",
        json!({"pytorchReplicaSpecs": {"Master": role(1), "Worker": role(3)}}),
    )
}

fn batch() -> Value {
    object("batch/v1", "Job", json!({"parallelism": 2, "template": template()}))
}

fn ray() -> Value {
    object("ray.io/v1", "RayCluster", json!({"headGroupSpec": {"template": template()}}))
}

fn wrap(components: impl IntoIterator<Item = Value>) -> Value {
    let components: Value = components.into_iter().map(|template| json!({"template": template})).collect();
    queued(object("workload.codeflare.dev/v1beta2", "AppWrapper", json!({"components": components})))
}

fn queued(job: Value) -> Value {
    job.label(names::QUEUE, "queue")
}

/// The webhook's side of a submission.
struct Door {
    around: Circumstances,
    config: Config,
}

fn door() -> Door {
    let around = Circumstances {
        namespace: "team".into(),
        user: "oidc:ada@example.org".into(),
        in_managed_namespace: true,
        ..Circumstances::default()
    };
    Door { around, config: Config::default() }
}

impl Door {
    fn review(&self, mut object: Value, old: Option<&Value>) -> (Value, FieldErrors) {
        let group = object["apiVersion"].as_str().unwrap_or_default().split('/').next().unwrap_or_default();
        let errors = match crate::jobs::kinds::find(group, object["kind"].as_str().unwrap_or_default()) {
            Some(kind) => admit_job(kind, &mut object, old, &self.around, &self.config),
            None => check_kueue_object(&object, old, &self.config),
        };
        (object, errors)
    }

    /// The object as stored, after checking that it drew no remark.
    #[track_caller]
    fn accepts(&self, object: Value, old: Option<&Value>) -> Value {
        let (stored, errors) = self.review(object, old);
        assert!(errors.is_clean() && errors.warnings().is_empty(), "{errors:?}");
        stored
    }

    #[track_caller]
    fn refuses(&self, object: Value, old: Option<&Value>, parts: &[&str]) {
        mentions(&self.review(object, old).1.refusal().unwrap_or_default(), parts);
    }

    #[track_caller]
    fn warns(&self, object: Value, parts: &[&str]) {
        let (_, errors) = self.review(object, None);
        assert_eq!(errors.refusal(), None);
        mentions(&errors.warnings().join("\n"), parts);
    }
}

#[track_caller]
fn mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in {text:?}");
    }
}
