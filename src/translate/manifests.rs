//! Files of nodes and queues, as `kubectl get -o yaml` writes them, as events for the engine.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::node::{NodeState, RawNode};
use super::queues;
use crate::api::kueue;
use crate::model::{Event, Labels};

const KUEUE_GROUP: &str = "kueue.x-k8s.io/";
const STORED_VERSION: &str = "kueue.x-k8s.io/v1beta2";
const QUEUE_KINDS: [&str; 6] =
    ["ResourceFlavor", "Topology", "Cohort", "AdmissionCheck", "ClusterQueue", "LocalQueue"];
/// The kubelet's default `maxPods`.
const USUAL_POD_LIMIT: &str = "110";

/// The documents, with each List replaced by its items.
pub fn objects(documents: Vec<Value>) -> Vec<Value> {
    let mut all = Vec::new();
    for mut document in documents {
        let item_kind =
            document["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_owned);
        let (Some(kind), Some(Value::Array(items))) = (item_kind, document.get_mut("items").map(Value::take))
        else {
            all.push(document);
            continue;
        };
        // The API server's own lists, such as NodeList, give their items no type.
        all.extend(objects(items).into_iter().map(|mut item| {
            if let Some(fields) = item.as_object_mut().filter(|_| !kind.is_empty()) {
                fields.entry("kind").or_insert_with(|| kind.as_str().into());
                fields.entry("apiVersion").or_insert_with(|| document["apiVersion"].clone());
            }
            item
        }));
    }
    all
}

/// An event for each node, namespace and queue object. Objects of other kinds are passed over.
pub fn events(documents: Vec<Value>) -> Result<Vec<Event>, String> {
    let mut events = Vec::new();
    for (index, object) in objects(documents).into_iter().enumerate() {
        let Some(kind) = object["kind"].as_str().map(str::to_owned) else {
            return Err(format!("object {} is not a Kubernetes object: it has no kind", index + 1));
        };
        let is_kueues = object["apiVersion"].as_str().is_none_or(|version| version.starts_with(KUEUE_GROUP));
        if !(matches!(&*kind, "Node" | "Namespace") || is_kueues && QUEUE_KINDS.contains(&&*kind)) {
            continue;
        }
        let Some(name) = object["metadata"]["name"].as_str().map(str::to_owned) else {
            return Err(format!("object {}, a {kind}, has no metadata.name that is a string", index + 1));
        };
        events.push(event(&kind, &name, object).map_err(|why| format!("{kind} {name}: {why}"))?);
    }
    Ok(events)
}

fn event(kind: &str, name: &str, mut object: Value) -> Result<Event, String> {
    Ok(match kind {
        "Node" => node(object)?,
        "Namespace" => {
            let labels: Option<Labels> = decode(object["metadata"]["labels"].take())?;
            let mut labels = labels.unwrap_or_default();
            labels.insert("kubernetes.io/metadata.name".into(), name.into());
            Event::Namespace(name.into(), labels)
        }
        "ResourceFlavor" => Event::Flavor(queues::flavor(&stored(object)?)),
        "Topology" => Event::Topology(queues::topology(&stored(object)?)),
        "Cohort" => Event::Cohort(queues::cohort(&stored(object)?)),
        "AdmissionCheck" => queues::check(&stored(object)?),
        "ClusterQueue" => Event::ClusterQueue(queues::cluster_queue(&stored(object)?)),
        _ => {
            let mut queue: kueue::LocalQueue = stored(object)?;
            queue.metadata.namespace.get_or_insert_with(|| "default".into());
            Event::LocalQueue(queues::local_queue(&queue))
        }
    })
}

/// A node that someone typed has no kubelet to report for it, so it gets what one would report.
fn node(mut object: Value) -> Result<Event, String> {
    let mut status = json!({"allocatable": {"pods": USUAL_POD_LIMIT}});
    let given = &object["status"];
    let room = [&given["allocatable"], &given["capacity"]].into_iter().find(|room| room.is_object());
    json_patch::merge(&mut status["allocatable"], room.ok_or("it has no status.allocatable")?);
    status["conditions"] = match &given["conditions"] {
        Value::Null => json!([{"type": "Ready", "status": "True"}]),
        conditions => conditions.clone(),
    };
    object["status"] = status;
    Ok(Event::Node(NodeState::from(decode::<RawNode>(object)?).node))
}

fn stored<T: DeserializeOwned>(object: Value) -> Result<T, String> {
    decode(kueue::convert(object, STORED_VERSION)?)
}

fn decode<T: DeserializeOwned>(value: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Amount;
    use crate::yaml;

    fn read(text: &str) -> Result<Vec<Event>, String> {
        events(yaml::documents(text).unwrap())
    }

    #[test]
    fn lists_are_opened_and_both_versions_mean_the_same() {
        let events = read(
            "
apiVersion: v1
kind: List
items:
- {apiVersion: kueue.x-k8s.io/v1beta1, kind: ClusterQueue, metadata: {name: a}, spec: {cohort: lab}}
- {apiVersion: v1, kind: ConfigMap, metadata: {name: other}}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueueList
items: [{metadata: {name: a}, spec: {cohortName: lab}}]
",
        );
        let [Event::ClusterQueue(old), Event::ClusterQueue(new)] = &events.unwrap()[..] else { panic!() };
        assert_eq!(old, new);
        assert_eq!(old.cohort.as_deref(), Some("lab"));
    }

    #[test]
    fn a_typed_node_is_ready_unless_it_says_otherwise() {
        let node =
            |status: &str| match read(&format!("{{kind: Node, metadata: {{name: a}}, status: {status}}}"))
                .unwrap()
                .pop()
            {
                Some(Event::Node(node)) => (node.open, node.allocatable.gpus(), node.allocatable.get("pods")),
                other => panic!("{other:?}"),
            };
        let units = Amount::from_units;
        assert_eq!(node("{capacity: {nvidia.com/gpu: 8}}"), (true, units(8), units(110)));
        let lost = "{allocatable: {pods: '5'}, conditions: [{type: Ready, status: Unknown}]}";
        assert_eq!(node(lost), (false, units(0), units(5)));
    }

    #[test]
    fn an_error_names_the_object_and_the_field() {
        for (text, expected) in [
            ("just some words", "object 1 is not a Kubernetes object"),
            ("{kind: Node, metadata: 3}", "object 1, a Node, has no metadata.name"),
            ("{kind: Node, metadata: {name: a}, status: []}", "Node a: it has no status.allocatable"),
            (
                "{apiVersion: kueue.x-k8s.io/v1beta2, kind: ClusterQueue, metadata: {name: a}, spec: {queueingStrategy: X}}",
                "ClusterQueue a: spec.queueingStrategy: unknown variant",
            ),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
