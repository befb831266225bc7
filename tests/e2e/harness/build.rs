//! Building and reading objects as JSON.

use serde_json::{Value, json};

pub const GPU: &str = "nvidia.com/gpu";
pub const QUEUE: &str = "kueue.x-k8s.io/queue-name";
pub const WRAPPER: &str = "workload.codeflare.dev/appwrapper";
pub const WAITING: &str = "muster.dev/Waiting";

/// An object with a name and a spec, in its kind's usual API version.
pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    let object = json!({"apiVersion": super::api::lookup(kind).0, "kind": kind, "metadata": {"name": name}});
    object.with(json!({"spec": spec}))
}

pub fn container(name: &str, gpus: u32) -> Value {
    let limits = if gpus > 0 { json!({GPU: gpus}) } else { json!({}) };
    json!({"name": name, "image": "trainer:1", "resources": {"limits": limits}})
}

pub fn pod(name: &str, gpus: u32) -> Value {
    object("Pod", name, json!({"restartPolicy": "Never", "containers": [container("main", gpus)]}))
}

/// A PyTorchJob with no queue: a master and `pods - 1` workers, with `gpus` each.
pub fn pytorch(name: &str, pods: u32, gpus: u32) -> Value {
    let template = json!({"spec": {"containers": [container("pytorch", gpus)]}});
    let role = |replicas| {
        (replicas > 0).then(|| json!({"replicas": replicas, "restartPolicy": "Never", "template": template}))
    };
    let roles = json!({}).with(json!({"Master": role(1), "Worker": role(pods - 1)}));
    object("PyTorchJob", name, json!({"pytorchReplicaSpecs": roles}))
}

/// A batch Job with no queue.
pub fn batch_job(name: &str, pods: u32, gpus: u32) -> Value {
    let template = json!({"spec": pod(name, gpus)["spec"]});
    object("Job", name, json!({"parallelism": pods, "completions": pods, "template": template}))
}

/// An Indexed Job with no queue.
pub fn sweep(name: &str, parallelism: u32, completions: u32, gpus: u32) -> Value {
    batch_job(name, parallelism, gpus)
        .with(json!({"spec": {"completions": completions, "completionMode": "Indexed"}}))
}

/// A Deployment, or another kind with replicas and a selector.
pub fn replicated(kind: &str, name: &str, replicas: u32, gpus: u32) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container("main", gpus)]}});
    object(
        kind,
        name,
        json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}),
    )
}

pub fn custom(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Lets a ClusterQueue preempt its own jobs of lower priority.
pub fn preempting(queue: Value) -> Value {
    queue.with(json!({"spec": {"preemption": {"withinClusterQueue": "LowerPriority"}}}))
}

/// An AppWrapper in `default-queue`, named after its last component, with no failure grace or retry pause.
pub fn wrap(components: impl IntoIterator<Item = Value>) -> Value {
    let components: Vec<_> = components.into_iter().map(|template| json!({"template": template})).collect();
    object("AppWrapper", components.last().unwrap()["template"].name(), json!({"components": components}))
        .queued()
        .policy("failureGracePeriodDuration", "0s")
        .policy("retryPausePeriodDuration", "0s")
}

/// The usual job: a wrapped PyTorchJob.
pub fn job(name: &str, pods: u32, gpus: u32) -> Value {
    wrap([pytorch(name, pods, gpus)])
}

/// Chainable edits, and readers that give an empty answer for what is absent.
pub trait Object: Sized {
    fn json(&self) -> &Value;
    fn edit(self, change: impl FnOnce(&mut Value)) -> Self;

    /// Applies a merge patch, in which `null` removes a field.
    fn with(self, patch: Value) -> Self {
        self.edit(|object| json_patch::merge(object, &patch))
    }

    /// Applies a merge patch at a JSON pointer.
    fn with_at(self, pointer: &str, patch: Value) -> Self {
        self.edit(|object| json_patch::merge(object.pointer_mut(pointer).expect(pointer), &patch))
    }

    fn label(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"labels": {key: value}}}))
    }

    fn annotate(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    fn queued(self) -> Self {
        self.label(QUEUE, "default-queue")
    }

    /// Sets one of an AppWrapper's fault-tolerance annotations.
    fn policy(self, key: &str, value: &str) -> Self {
        self.annotate(&format!("workload.codeflare.dev.appwrapper/{key}"), value)
    }

    /// Patches every pod template inside, however deeply it is wrapped.
    fn templates(self, patch: Value) -> Self {
        self.edit(|object| each_template(object, &|template| json_patch::merge(template, &patch)))
    }

    fn pod_specs(self, patch: Value) -> Self {
        self.templates(json!({"spec": patch}))
    }

    /// Patches the first container of every pod template inside.
    fn containers(self, patch: Value) -> Self {
        self.edit(|object| {
            each_template(object, &|pod| json_patch::merge(&mut pod["spec"]["containers"][0], &patch))
        })
    }

    /// `low`, `default` or `high`.
    fn priority(self, level: &str) -> Self {
        self.pod_specs(json!({"priorityClassName": format!("{level}-priority")}))
    }

    /// Tells the sandbox how the pods behave: `run-time`, `exit-code`, `log-every`, `start-delay`, `stop-delay`.
    fn simulate(self, setting: &str, value: &str) -> Self {
        self.templates(json!({"metadata": {"annotations": {format!("sandbox.muster.dev/{setting}"): value}}}))
    }

    fn text(&self, pointer: &str) -> &str {
        self.json().pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn number(&self, pointer: &str) -> i64 {
        self.json().pointer(pointer).and_then(Value::as_i64).unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.json().pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    fn phase(&self) -> &str {
        self.text("/status/phase")
    }

    fn node(&self) -> &str {
        self.text("/spec/nodeName")
    }

    fn is_deleted(&self) -> bool {
        !self.text("/metadata/deletionTimestamp").is_empty()
    }

    fn condition(&self, kind: &str) -> &Value {
        self.items("/status/conditions")
            .iter()
            .find(|condition| condition["type"] == kind)
            .unwrap_or(&Value::Null)
    }

    fn holds(&self, condition: &str) -> bool {
        self.condition(condition)["status"] == "True"
    }

    fn reason(&self, condition: &str) -> &str {
        self.condition(condition).text("/reason")
    }

    fn message(&self, condition: &str) -> &str {
        self.condition(condition).text("/message")
    }

    /// The value that a pod's first container gets for a variable.
    fn env(&self, name: &str) -> Option<&str> {
        let variables = self.items("/spec/containers/0/env");
        variables.iter().rfind(|variable| variable["name"] == name).map(|variable| variable.text("/value"))
    }
}

impl Object for Value {
    fn json(&self) -> &Value {
        self
    }

    fn edit(mut self, change: impl FnOnce(&mut Value)) -> Self {
        change(&mut self);
        self
    }
}

fn each_template(value: &mut Value, change: &impl Fn(&mut Value)) {
    if value["spec"]["containers"].is_array() {
        return change(value);
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|field| each_template(field, change)),
        Value::Array(items) => items.iter_mut().for_each(|item| each_template(item, change)),
        _ => {}
    }
}

/// The node of each pod.
pub fn nodes_of(pods: &[Value]) -> Vec<&str> {
    pods.iter().map(Object::node).collect()
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, parts: &[&str]) {
    for part in parts {
        assert!(text.as_ref().contains(part), "expected {part:?} in:\n{}", text.as_ref());
    }
}
