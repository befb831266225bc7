//! A stand-in for Cluster Autoscaler, which follows its documented rules for resources, selectors and taints.
//!
//! A node group is a ConfigMap in kube-system. Only pods that kube-scheduler has found unschedulable cause a
//! scale-up, by as few nodes as hold them. A node is removed once it has been empty for a while.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Node as ApiNode, Pod, Taint};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::changes::{Change, changes};
use super::objects::{self, Nodes};
use crate::api::config::Config;
use crate::api::provisioning_request::CONSUMES;
use crate::api::{duration, names};
use crate::model::{Amount, HOSTNAME, Node, PODS, Resources, Selector, Shape};
use crate::translate::node::{NodeState, RawNode};
use crate::translate::{self, Environment};

/// A label of a node group's ConfigMap, and of its nodes: the group's name.
const GROUP: &str = "sandbox.muster.dev/node-group";
/// The sandbox's own group, and its flavor and queues.
const POOL: &str = "autoscaled";
const LEAVING: &str = "ToBeDeletedByClusterAutoscaler";
const SCAN_EVERY: Duration = Duration::from_secs(1);
/// Pods of a lower priority cause no scale-up.
const EXPENDABLE_BELOW: i32 = -10;

/// A pool of at most `most` nodes like the others, with none yet, and the queue that leads to it.
pub fn pool(nodes: Nodes, most: u32) -> Vec<Value> {
    let taint = json!({"key": GROUP, "value": POOL, "effect": "NoSchedule"});
    let room: Value = nodes.room(1).into_iter().collect();
    let node = json!({"spec": {"taints": [taint]}, "status": {"capacity": room, "allocatable": room}});
    let group = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": POOL, "namespace": "kube-system", "labels": {GROUP: POOL}},
        "data": {"node": node.to_string(), "max-size": most.to_string(), "boot-time": "10s", "unneeded-time": "30s"},
    });
    let [mut flavor, cluster_queue, local_queue] = objects::tainted_pool(GROUP, POOL, &nodes.room(most));
    flavor["metadata"]["annotations"] = json!({names::AUTOSCALE: "true"});
    vec![group, flavor, cluster_queue, local_queue]
}

/// What is known of a group between scans.
#[derive(Default)]
struct Progress {
    /// When each node that has been ordered comes.
    booting: Vec<Instant>,
    empty_since: HashMap<String, Instant>,
    made: u32,
}

pub async fn run(client: Client) {
    let mut maps = std::pin::pin!(changes::<ConfigMap>(&client, "metadata.namespace=kube-system"));
    let mut groups = BTreeMap::<String, (BTreeMap<String, String>, Progress)>::new();
    let mut scans = tokio::time::interval(SCAN_EVERY);
    scans.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(change) = maps.next() => match change {
                Change::Seen(map) if map.labels().contains_key(GROUP) => {
                    groups.entry(map.name_any()).or_default().0 = map.data.clone().unwrap_or_default();
                }
                Change::Seen(_) => {}
                Change::Gone { name, .. } => drop(groups.remove(&name)),
            },
            _ = scans.tick() => for (name, (settings, progress)) in &mut groups {
                // The API server may be away, and the next scan starts afresh.
                if let Err(error) = scan(&client, name, settings, progress).await
                    && !error.is::<kube::Error>()
                {
                    eprintln!("The node group {name} is ignored until it is edited: {error:#}");
                    settings.clear();
                }
            },
        }
    }
}

async fn scan(
    client: &Client,
    group: &str,
    settings: &BTreeMap<String, String>,
    progress: &mut Progress,
) -> Result<()> {
    if settings.is_empty() {
        return Ok(());
    }
    let setting = |key: &str| settings.get(key).with_context(|| format!("it has no {key}"));
    let after = |key: &str| -> Result<Duration> {
        Ok(duration::parse(setting(key)?).map_err(anyhow::Error::msg)?.to_std()?)
    };
    let most: usize = setting("max-size")?.parse().context("max-size")?;
    let template: Value = serde_json::from_str(setting("node")?).context("node")?;
    let named = |number: u32| {
        let (mut node, name) = (template.clone(), format!("{group}-{number}"));
        let metadata = json!({"name": name, "labels": {HOSTNAME: name, GROUP: group}});
        json_patch::merge(&mut node, &json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}));
        node
    };
    let now = Instant::now();
    while progress.booting.first().is_some_and(|ready| *ready <= now) {
        progress.made += 1;
        objects::create(client, [named(progress.made)]).await?;
        progress.booting.remove(0);
    }

    let (node_api, pod_api) = (Api::<ApiNode>::all(client.clone()), Api::<Pod>::all(client.clone()));
    let nodes = node_api.list(&ListParams::default().labels(&format!("{GROUP}={group}"))).await?;
    let unfinished = |node: &str| {
        ListParams::default()
            .fields(&format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"))
    };
    let (fresh, mut room) = (model_of(&named(0))?, Vec::new());
    for node in &nodes {
        let (name, pods) = (node.name_any(), pod_api.list(&unfinished(&node.name_any())).await?.items);
        let since = *progress.empty_since.entry(name.clone()).or_insert(now);
        if !pods.is_empty() {
            progress.empty_since.remove(&name);
        }
        // It is tainted one scan before it goes, so that no pod is bound to it in between.
        let is_unneeded = pods.is_empty() && now - since >= after("unneeded-time")?;
        let spec = node.spec.clone().unwrap_or_default();
        let (leaving, mut taints): (Vec<_>, Vec<_>) =
            spec.taints.into_iter().flatten().partition(|taint| taint.key == LEAVING);
        if is_unneeded && !leaving.is_empty() {
            node_api.delete(&name, &DeleteParams::default()).await?;
            continue;
        } else if is_unneeded || !leaving.is_empty() {
            let taint = Taint { key: LEAVING.into(), effect: "NoSchedule".into(), ..Taint::default() };
            taints.extend(is_unneeded.then_some(taint));
            let patch =
                json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": taints}});
            node_api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        let is_open = !is_unneeded && spec.unschedulable != Some(true);
        let mut free = if is_open { fresh.allocatable.clone() } else { Resources::default() };
        pods.iter().filter_map(shape_of).for_each(|pod| _ = take(&mut free, &pod.requests));
        room.push(free);
    }
    room.extend(progress.booting.iter().map(|_| fresh.allocatable.clone()));
    let pending = pod_api.list(&unfinished("")).await?;
    let pending = pending.iter().filter(|pod| asks_for_a_node(pod)).filter_map(shape_of);
    let more = nodes_to_add(&fresh, room, pending, most);
    progress.booting.extend(std::iter::repeat_n(now + after("boot-time")?, more));
    Ok(())
}

fn model_of(node: &Value) -> Result<Node> {
    Ok(NodeState::from(serde_json::from_str::<RawNode>(&node.to_string())?).node)
}

fn shape_of(pod: &Pod) -> Option<Shape> {
    let spec = pod.spec.as_ref()?;
    let affinity = json!({"nodeAffinity": spec.affinity.as_ref().map(|it| &it.node_affinity)});
    let spec = json!({
        "containers": spec.containers,
        "initContainers": spec.init_containers,
        "nodeSelector": spec.node_selector,
        "tolerations": spec.tolerations,
        "affinity": affinity,
    });
    let workload =
        serde_json::from_value(json!({"spec": {"podSets": [{"template": {"spec": spec}}]}})).ok()?;
    let sets = translate::workload::pod_sets(&workload, &Environment::default(), &Config::default()).ok()?;
    Some(Shape::clone(&sets.first()?.shape))
}

/// A gated pod does not: its reason is another.
fn asks_for_a_node(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|it| it.type_ == "PodScheduled" && it.reason.as_deref() == Some("Unschedulable"))
        && pod.metadata.deletion_timestamp.is_none()
        && pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0) >= EXPENDABLE_BELOW
        && pod.status.as_ref().is_none_or(|status| status.nominated_node_name.is_none())
        && !pod.annotations().contains_key(CONSUMES)
}

/// Takes a pod's room, if there is enough.
fn take(free: &mut Resources, requests: &Resources) -> bool {
    let mut needed = requests.clone();
    needed.set(&PODS.into(), Amount::from_units(1));
    let fits = needed.iter().all(|(resource, amount)| free.get(resource) >= amount);
    needed
        .iter()
        .filter(|_| fits)
        .for_each(|(resource, amount)| free.set(resource, free.get(resource) - amount));
    fits
}

/// `room` has what is free on each of the group's nodes, those that are still booting too.
fn nodes_to_add(
    fresh: &Node,
    mut room: Vec<Resources>,
    pods: impl Iterator<Item = Shape>,
    most: usize,
) -> usize {
    let is_welcome = |pod: &Shape| {
        Selector::exactly(&pod.node_selector).matches(&fresh.labels)
            && pod
                .affinity
                .iter()
                .all(|terms| terms.iter().any(|term| term.matches(&fresh.name, &fresh.labels)))
            && !fresh.taints.iter().any(|taint| taint.repels(&pod.tolerations))
    };
    let before = room.len();
    for pod in pods.filter(is_welcome) {
        let mut new = fresh.allocatable.clone();
        if !room.iter_mut().any(|free| take(free, &pod.requests))
            && room.len() < most
            && take(&mut new, &pod.requests)
        {
            room.push(new);
        }
    }
    room.len() - before
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_adds_as_few_nodes_as_hold_the_pods_that_a_new_node_would_take() {
        let node = json!({"metadata": {"labels": {"pool": "a"}}, "status": {"allocatable": {"cpu": "8", "pods": "9"}}});
        let fresh = model_of(&node).unwrap();
        let pod = |cpus: i64, pool: &str| Shape {
            requests: [("cpu", Amount::from_units(cpus))].into_iter().collect(),
            node_selector: [("pool".into(), pool.into())].into(),
            ..Shape::default()
        };
        let pods = [pod(4, "a"), pod(8, "a"), pod(4, "a"), pod(8, "a"), pod(9, "a"), pod(8, "b")];
        let adds = |booting, most| {
            nodes_to_add(&fresh, vec![fresh.allocatable.clone(); booting], pods.iter().cloned(), most)
        };
        assert_eq!([adds(0, 9), adds(2, 9), adds(1, 2)], [3, 1, 1]);
    }
}
