//! Capacity that quota promises and the queues cannot use: closed nodes, and GPUs taken outside every queue.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Cache, counted, listed, stamp, whole};
use crate::lifecycle::{placeholder, slots};
use crate::model::{Amount, Name, Pod, Selector, Time, is_gpu};
use crate::translate::node::NodeState;
use crate::translate::{quantity, queues};

/// Set by NVIDIA's feature discovery, and left alone when the device plugin stops.
const GPU_COUNT: &str = "nvidia.com/gpu.count";

pub struct Machine {
    pub state: NodeState,
    /// The GPUs that it has, whether or not it offers them now.
    pub gpus: u32,
    /// Its status names a GPU resource, if only with a zero.
    pub has_had_gpus: bool,
}

/// The part of a Node that placement has no use for.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Inventory {
    status: InventoryStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct InventoryStatus {
    capacity: BTreeMap<String, String>,
}

impl Machine {
    /// A node that is not ready may report no GPUs at all. It still has those that it had `before`.
    pub fn of(state: NodeState, inventory: Inventory, before: Option<&Self>) -> Self {
        let kinds: Vec<_> = inventory.status.capacity.iter().filter(|(name, _)| is_gpu(name)).collect();
        let capacity: Amount = kinds.iter().filter_map(|(_, count)| quantity::parse(count).ok()).sum();
        let mut gpus = whole(capacity.max(state.node.allocatable.gpus()));
        if gpus == 0 && state.not_ready_since.is_some() {
            let labelled = state.node.labels.get(GPU_COUNT).and_then(|count| count.parse().ok());
            gpus = before.map(|before| before.gpus).filter(|gpus| *gpus > 0).or(labelled).unwrap_or(0);
        }
        Self { gpus, has_had_gpus: gpus > 0 || !kinds.is_empty(), state }
    }

    /// The GPUs that pods can be given, were the node open.
    pub fn offered(&self) -> u32 {
        whole(self.state.node.allocatable.gpus())
    }

    pub fn closure(&self) -> Option<Closure> {
        let closures = [
            self.state.not_ready_since.map(|_| Closure::NotReady),
            self.state.cordoned.then_some(Closure::Cordoned),
            self.state.set_aside_until.map(|_| Closure::SetAside),
        ];
        closures.into_iter().flatten().next()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Closure {
    SetAside,
    Cordoned,
    NotReady,
    /// The node is open, and its device plugin withholds some GPUs.
    Unhealthy,
}

impl Closure {
    pub fn words(self) -> &'static str {
        match self {
            Self::SetAside => "set aside",
            Self::Cordoned => "cordoned",
            Self::NotReady => "not ready",
            Self::Unhealthy => "unhealthy",
        }
    }
}

/// The nodes that take no new pods for one reason.
#[derive(Clone, Debug, Serialize)]
pub struct Closed {
    pub reason: Closure,
    pub gpus: u64,
    pub nodes: Vec<Name>,
    /// When the first of them is no longer set aside.
    pub until: Option<Time>,
}

impl Closed {
    /// `16 GPUs on 2 nodes are cordoned: a, b.`
    pub fn sentence(&self) -> String {
        let nodes = counted(self.nodes.len(), "node");
        let (subject, count) = match self.gpus {
            0 => (nodes, self.nodes.len() as u64),
            gpus => (format!("{} on {nodes}", counted(gpus, "GPU")), gpus),
        };
        let verb = if count == 1 { "is" } else { "are" };
        let until = self.until.map(|time| format!(" The first returns at {}.", stamp(time)));
        format!(
            "{subject} {verb} {}: {}.{}",
            self.reason.words(),
            listed(&self.nodes),
            until.unwrap_or_default()
        )
    }
}

/// Something whose pods have GPUs, or ask for them, with no quota.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Unqueued {
    pub kind: Name,
    pub namespace: Name,
    pub name: Name,
    pub gpus: u64,
    /// Of its pods that have no node yet.
    pub pending_gpus: u64,
}

impl Unqueued {
    pub const ADVICE: &str = "Give such a job the label kueue.x-k8s.io/queue-name. \
        In a namespace labelled muster.dev/require-queue=true, new jobs get the default queue.";

    /// `Job lab/rogue uses 8 GPUs outside every queue.`
    pub fn sentence(&self) -> String {
        let what = match (self.gpus, self.pending_gpus) {
            (gpus, 0) => format!("uses {}", counted(gpus, "GPU")),
            (0, pending) => format!("asks for {}", counted(pending, "GPU")),
            (gpus, pending) => format!("uses {} and asks for {pending} more", counted(gpus, "GPU")),
        };
        format!("{} {}/{} {what} outside every queue.", self.kind, self.namespace, self.name)
    }
}

impl Cache {
    /// Among the nodes of one ClusterQueue's flavors, if it is named and they can be read, or else among all.
    pub fn closed(&self, cluster_queue: Option<&str>) -> Vec<Closed> {
        let pools = cluster_queue.and_then(|name| self.pools_of(name));
        let (mut groups, devices) = (BTreeMap::new(), self.device_gpus());
        for machine in self.nodes.values() {
            let node = &machine.state.node;
            let (reason, gpus) = match machine.closure() {
                _ if pools.as_ref().is_some_and(|pools| !pools.iter().any(|p| p.matches(&node.labels))) => {
                    continue;
                }
                Some(closure) => (closure, machine.gpus.max(devices.on(&node.name))),
                None if machine.offered() < machine.gpus => {
                    (Closure::Unhealthy, machine.gpus - machine.offered())
                }
                None => continue,
            };
            let group =
                groups.entry(reason).or_insert(Closed { reason, gpus: 0, nodes: Vec::new(), until: None });
            group.gpus += u64::from(gpus);
            group.nodes.push(node.name.clone());
            let until = machine.state.set_aside_until.filter(|_| reason == Closure::SetAside);
            group.until = group.until.into_iter().chain(until).min();
        }
        groups.values_mut().for_each(|group| group.nodes.sort_by_key(|name| (name.len(), name.clone())));
        groups.into_values().collect()
    }

    fn pools_of(&self, name: &str) -> Option<Vec<Selector>> {
        let queue =
            self.cluster_queues.values().find(|queue| queue.metadata.name.as_deref() == Some(name))?;
        let pool = |name: &str| {
            let flavor =
                self.flavors.values().find(|flavor| flavor.metadata.name.as_deref() == Some(name))?;
            Some(Selector::exactly(&flavor.spec.node_labels))
        };
        let groups = queues::cluster_queue(queue).groups;
        groups.iter().flat_map(|group| &group.flavors).map(|quotas| pool(&quotas.flavor)).collect()
    }

    /// Largest first. Only namespaces whose Workloads can be read are judged.
    pub fn unqueued(&self) -> Vec<Unqueued> {
        let (mut workloads, mut owners) = (BTreeSet::new(), BTreeSet::new());
        for workload in self.workloads.values().filter(|workload| workload.admitted_to.is_some()) {
            workloads.insert((workload.own.namespace.as_str(), workload.own.name.as_str()));
            owners.extend(workload.own.owner.as_ref().map(|(_, uid)| uid.as_str()));
        }
        let has_quota = |pod: &Pod| {
            pod.workload.as_deref().is_some_and(|name| workloads.contains(&(&*pod.namespace, name)))
                || pod.owner.as_ref().is_some_and(|owner| owners.contains(&*owner.uid))
                || placeholder::owner(pod).is_some_and(|name| workloads.contains(&(&*pod.namespace, name)))
        };
        let is_judged = |pod: &Pod| self.shows(&pod.namespace) && self.reach.covers(&pod.namespace);
        let (mut found, devices) = (BTreeMap::new(), self.device_gpus());
        for pod in self.pods.values().filter(|pod| !pod.is_finished() && !pod.is_terminating()) {
            let gpus = u64::from(devices.of(pod));
            let waits_for_quota = pod.is_queued_itself && slots::is_gated(pod);
            if gpus == 0 || waits_for_quota || !is_judged(pod) || has_quota(pod) {
                continue;
            }
            let (kind, name) = match &pod.owner {
                Some(owner) => (owner.kind.clone(), owner.name.clone()),
                None => ("Pod".into(), pod.name.clone()),
            };
            let key = (pod.namespace.clone(), kind.clone(), name.clone());
            let job = Unqueued { kind, namespace: pod.namespace.clone(), name, ..Unqueued::default() };
            let job = found.entry(key).or_insert(job);
            *if pod.node.is_some() { &mut job.gpus } else { &mut job.pending_gpus } += gpus;
        }
        let mut found: Vec<_> = found.into_values().collect();
        found.sort_by_key(|job| std::cmp::Reverse(job.gpus));
        found
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::Reach;
    use super::super::samples::{Sample, at};
    use super::*;
    use crate::api::names;

    #[test]
    fn closed_nodes_keep_their_gpus_on_the_map_and_are_named() {
        let gpus = |count: &str| json!({"nvidia.com/gpu": count});
        let down = json!([{"type": "Ready", "status": "False"}]);
        let emptied = json!({"capacity": gpus("0"), "allocatable": gpus("0"), "conditions": down});
        let mut cache = Cache::whole();
        cache.add_node("well", json!({}));
        cache.add_node("cordoned", json!({"spec": {"unschedulable": true}}));
        cache.add_node("aside", json!({"metadata": {"annotations": {names::SET_ASIDE_UNTIL: at(0)}}}));
        cache.add_node("sick", json!({"status": {"allocatable": gpus("7")}}));
        cache.add_node("down-1", json!({"status": {"allocatable": gpus("0"), "conditions": down}}));
        cache.add_node("down-2", json!({}));
        cache.add_node("down-2", json!({"status": emptied}));
        cache.add_node("down-3", json!({"metadata": {"labels": {GPU_COUNT: "8"}}, "status": emptied}));
        cache.add_node("down-4", json!({"status": emptied}));
        assert_eq!(
            Vec::from_iter(cache.closed(None).iter().map(Closed::sentence)),
            [
                "8 GPUs on 1 node are set aside: aside. The first returns at 2027-01-15 08:00:00 UTC.",
                "8 GPUs on 1 node are cordoned: cordoned.",
                "24 GPUs on 4 nodes are not ready: down-1, down-2, down-3, down-4.",
                "1 GPU on 1 node is unhealthy: sick.",
            ]
        );
        let nodes = cache.gpu_map().nodes;
        assert_eq!((nodes.len(), nodes.iter().map(|node| node.total).sum::<u32>()), (8, 56));
    }

    #[test]
    fn gpu_pods_without_quota_are_found_where_workloads_can_be_read() {
        let mut cache = Cache::whole();
        Sample::running("lab", "queued").add_to(&mut cache);
        let marked = json!({"metadata": {"annotations": {names::WORKLOAD: "queued"}}});
        let owner = json!({"kind": "Job", "name": "rogue", "uid": "1", "controller": true});
        cache.add_pod("lab", "queued-0", marked.clone());
        cache.add_pod("other", "copy", marked);
        let workload = json!({"kind": "Workload", "name": "queued", "uid": "2", "controller": true});
        cache.add_pod("lab", "muster-placeholder-0", json!({"metadata": {"ownerReferences": [workload]}}));
        cache.add_pod("lab", "done", json!({"status": {"phase": "Succeeded"}}));
        cache.add_pod("lab", "rogue-0", json!({"metadata": {"ownerReferences": [owner]}}));
        cache.add_pod(
            "lab",
            "rogue-1",
            json!({"metadata": {"ownerReferences": [owner]}, "spec": {"nodeName": null}}),
        );
        let found = |cache: &Cache| Vec::from_iter(cache.unqueued().iter().map(Unqueued::sentence));
        let rogue = "Job lab/rogue uses 8 GPUs and asks for 8 more outside every queue.";
        assert_eq!(found(&cache), [rogue, "Pod other/copy uses 8 GPUs outside every queue."]);
        cache.reach = Reach::Namespace("lab".into());
        assert_eq!(found(&cache), [rogue]);
    }
}
