//! The objects that a sandbox starts with, as JSON.

use anyhow::{Context, Result};
use kube::Client;
use serde_json::{Value, json};

pub const GPU: &str = "nvidia.com/gpu";
pub(super) const KUEUE: &str = "kueue.x-k8s.io/v1beta2";
const FLAVOR: &str = "default-flavor";
const RACK: &str = "topology.kubernetes.io/rack";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// How many virtual nodes there are, and how large.
#[derive(Clone, Copy, clap::Args)]
pub struct Nodes {
    /// Number of virtual nodes
    #[arg(long = "nodes", value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(..=5000))]
    pub count: u32,
    /// GPUs on each node
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(..=1024))]
    pub gpus_per_node: u32,
    /// Nodes that share a value of the label topology.kubernetes.io/rack
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    pub nodes_per_rack: u32,
}

impl Nodes {
    pub fn objects(self) -> impl Iterator<Item = Value> {
        let room: Value = self.room(1).into_iter().collect();
        (0..self.count).map(move |index| {
            let name = format!("node-{}", index + 1);
            let rack = format!("rack-{}", index / self.nodes_per_rack + 1);
            json!({
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": {HOSTNAME: name, RACK: rack, "kubernetes.io/os": "linux"}},
                "status": {"capacity": room, "allocatable": room},
            })
        })
    }

    /// What `count` of these nodes can hold.
    pub fn room(self, count: u32) -> [(&'static str, String); 6] {
        let times = |each: u32| u64::from(each) * u64::from(count);
        [
            ("cpu", times(128).to_string()),
            ("memory", format!("{}Ti", times(2))),
            ("ephemeral-storage", format!("{}Ti", times(4))),
            ("pods", times(110).to_string()),
            (GPU, times(self.gpus_per_node).to_string()),
            ("nvidia.com/roce_gdr", times(2).to_string()),
        ]
    }
}

pub fn priority_classes() -> [Value; 3] {
    [("low-priority", 1), ("default-priority", 5), ("high-priority", 10)].map(|(name, value)| {
        json!({
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": {"name": name},
            "value": value,
            "globalDefault": name == "default-priority",
        })
    })
}

/// The shipped roles for people, and those that are aggregated into them.
pub fn roles() -> Result<Vec<Value>> {
    let files = [
        include_str!("../../manifests/roles/people.yaml"),
        include_str!("../../manifests/roles/job-kinds.yaml"),
    ];
    crate::yaml::documents(&files.join("\n---\n")).map_err(anyhow::Error::msg)
}

/// The flavor of every node, and its topology of racks and hosts.
pub fn flavor() -> [Value; 2] {
    let levels = json!([{"nodeLabel": RACK}, {"nodeLabel": HOSTNAME}]);
    let spec = json!({"nodeLabels": {"kubernetes.io/os": "linux"}, "topologyName": "racks"});
    [
        json!({"apiVersion": KUEUE, "kind": "Topology", "metadata": {"name": "racks"}, "spec": {"levels": levels}}),
        json!({"apiVersion": KUEUE, "kind": "ResourceFlavor", "metadata": {"name": FLAVOR}, "spec": spec}),
    ]
}

/// A ClusterQueue named after `namespace`, and the `default-queue` that leads to it from there.
pub fn queues(namespace: &str, quota: &[(&str, String)]) -> [Value; 2] {
    let covered: Vec<_> = quota.iter().map(|(name, _)| name).collect();
    let resources: Vec<_> =
        quota.iter().map(|(name, most)| json!({"name": name, "nominalQuota": most})).collect();
    [
        json!({
            "apiVersion": KUEUE,
            "kind": "ClusterQueue",
            "metadata": {"name": namespace},
            "spec": {
                "namespaceSelector": {},
                "resourceGroups": [
                    {"coveredResources": covered, "flavors": [{"name": FLAVOR, "resources": resources}]},
                ],
            },
        }),
        json!({
            "apiVersion": KUEUE,
            "kind": "LocalQueue",
            "metadata": {
                "name": "default-queue",
                "namespace": namespace,
                "annotations": {"kueue.x-k8s.io/default-queue": "true"},
            },
            "spec": {"clusterQueue": namespace},
        }),
    ]
}

/// A flavor for the nodes that have `label=name` as a label and a taint, and queues of that name.
pub fn tainted_pool(label: &str, name: &str, quota: &[(&str, String)]) -> [Value; 3] {
    let taint = json!({"key": label, "value": name, "effect": "NoSchedule"});
    let spec = json!({"nodeLabels": {label: name}, "tolerations": [taint]});
    let flavor =
        json!({"apiVersion": KUEUE, "kind": "ResourceFlavor", "metadata": {"name": name}, "spec": spec});
    let [mut cluster_queue, mut local_queue] = queues("default", quota);
    cluster_queue["metadata"]["name"] = name.into();
    cluster_queue["spec"]["resourceGroups"][0]["flavors"][0]["name"] = name.into();
    local_queue["metadata"] = json!({"name": name, "namespace": "default"});
    local_queue["spec"]["clusterQueue"] = name.into();
    [flavor, cluster_queue, local_queue]
}

pub async fn create(client: &Client, objects: impl IntoIterator<Item = Value>) -> Result<()> {
    use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, PostParams};
    let params = PostParams { field_manager: Some(super::FIELD_MANAGER.into()), ..Default::default() };
    for object in objects {
        let object: DynamicObject = serde_json::from_value(object)?;
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("an object has no kind")?)?;
        let resource = ApiResource::from_gvk(&kind);
        let api = match &object.metadata.namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        };
        api.create(&params, &object).await.with_context(|| format!("cannot create a {}", kind.kind))?;
    }
    Ok(())
}
