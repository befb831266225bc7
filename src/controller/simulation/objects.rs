//! Making and reading the simulated cluster's objects.

use serde_json::{Value, json};

use super::api_server::Key;
use crate::model::Time;

pub const GPU: &str = "nvidia.com/gpu";
pub const OWNER_UID: &str = "/metadata/ownerReferences/0/uid";

pub fn object(version: &str, kind: &str, namespace: Option<&str>, name: &str, spec: Value) -> Value {
    let mut object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}});
    json_patch::merge(&mut object, &json!({"metadata": {"namespace": namespace}, "spec": spec}));
    object
}

/// The owner references of what `owner` has made.
pub fn controlled_by(owner: &Value) -> Value {
    let (version, kind) = (&owner["apiVersion"], &owner["kind"]);
    json!([{"apiVersion": version, "kind": kind, "name": owner.name(), "uid": owner.uid(), "controller": true}])
}

pub fn node_key(name: &str) -> Key {
    ("Node".into(), String::new(), name.into())
}

/// Readers that give an empty answer for what is absent.
pub trait Object {
    fn text(&self, pointer: &str) -> &str;
    fn items(&self, pointer: &str) -> &[Value];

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

    fn time(&self, pointer: &str) -> Option<Time> {
        self.text(pointer).parse().ok()
    }

    fn is_terminating(&self) -> bool {
        !self.text("/metadata/deletionTimestamp").is_empty()
    }

    fn is_gated(&self) -> bool {
        !self.items("/spec/schedulingGates").is_empty()
    }

    fn holds(&self, condition: &str) -> bool {
        self.items("/status/conditions")
            .iter()
            .any(|each| each["type"] == condition && each["status"] == "True")
    }

    /// The node that a pod is pinned to.
    fn pin(&self) -> &str {
        let terms =
            "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
        self.items(terms).first().map_or("", |term| term.text("/matchFields/0/values/0"))
    }

    /// What a pod's containers request of a resource, rounded up to whole units.
    fn requests(&self, resource: &str) -> u32 {
        let amounts =
            self.items("/spec/containers").iter().map(|each| &each["resources"]["limits"][resource]);
        let millis = |text: &str| match text.strip_suffix('m') {
            Some(millis) => millis.parse().ok(),
            None => text.parse().ok().map(|units: u32| units * 1000),
        };
        amounts.filter_map(|amount| millis(amount.as_str()?)).sum::<u32>().div_ceil(1000)
    }
}

/// As `Value::pointer`, which allocates for each step in case it is escaped.
fn find<'a>(object: &'a Value, pointer: &str) -> Option<&'a Value> {
    pointer.split('/').skip(1).try_fold(object, |value, step| match value {
        Value::Array(items) => items.get(step.parse::<usize>().ok()?),
        _ => value.get(step),
    })
}

impl Object for Value {
    fn text(&self, pointer: &str) -> &str {
        find(self, pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        find(self, pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }
}
