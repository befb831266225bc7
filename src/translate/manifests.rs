//! Files of nodes and queues, as `kubectl get -o yaml` writes them, as events for the scheduler.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::node::{NodeState, RawNode};
use super::queues;
use crate::api::kueue;
use crate::model::{Event, Labels};

pub const KUEUE_GROUP: &str = "kueue.x-k8s.io/";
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

/// An event for each node, namespace and queue object.
pub fn events(objects: Vec<Value>) -> Result<Vec<Event>, String> {
    let read = |(index, object): (usize, Value)| {
        let title = match (object["kind"].as_str(), object["metadata"]["name"].as_str()) {
            (Some(kind), Some(name)) => format!("{kind} {name}"),
            _ => format!("object {}", index + 1),
        };
        event(object).map_err(|why| format!("{title}: {why}")).transpose()
    };
    objects.into_iter().enumerate().filter_map(read).collect()
}

/// `None` for an object of another kind.
pub fn event(mut object: Value) -> Result<Option<Event>, String> {
    let kind = object["kind"].as_str().ok_or("it is not a Kubernetes object: it has no kind")?.to_owned();
    let is_kueues = object["apiVersion"].as_str().is_none_or(|version| version.starts_with(KUEUE_GROUP));
    if !(matches!(&*kind, "Node" | "Namespace") || is_kueues && QUEUE_KINDS.contains(&&*kind)) {
        return Ok(None);
    }
    let name =
        object["metadata"]["name"].as_str().ok_or("it has no metadata.name that is a string")?.to_owned();
    Ok(Some(match &*kind {
        "Node" => node(object)?,
        "Namespace" => {
            let labels: Option<Labels> = decode(object["metadata"]["labels"].take())?;
            let mut labels = labels.unwrap_or_default();
            labels.insert("kubernetes.io/metadata.name".into(), name.clone());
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
    }))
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
    decode(kueue::convert(object, kueue::V1BETA2)?)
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
        events(objects(yaml::documents(text).unwrap()))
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
            ("just some words", "object 1: it is not a Kubernetes object"),
            ("{kind: Node, metadata: 3}", "object 1: it has no metadata.name"),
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
