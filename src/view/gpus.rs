//! Who has each GPU, by node and rack.

use std::collections::BTreeMap;

use super::Board;
use crate::model::{Amount, HOSTNAME, Name};

const ZONE: &str = "topology.kubernetes.io/zone";

#[derive(Debug, Default)]
pub struct GpuMap {
    /// The label that groups the nodes.
    pub rack_label: Option<String>,
    /// In order of rack, then name.
    pub nodes: Vec<NodeGpus>,
    /// Some nodes or pods are hidden, so what looks free may not be.
    pub is_partial: bool,
}

#[derive(Debug, Default)]
pub struct NodeGpus {
    pub name: Name,
    pub rack: String,
    /// Zero for a node that cannot be read.
    pub total: u32,
    /// Why it takes no new pods.
    pub closed: Option<&'static str>,
    /// Namespace and job, and how many GPUs it has here.
    pub tenants: BTreeMap<(Name, Name), u32>,
}

impl NodeGpus {
    pub fn used(&self) -> u32 {
        self.tenants.values().fold(0, |sum, gpus| sum.saturating_add(*gpus))
    }
}

impl Board {
    /// A node that cannot be read still appears if a pod that can be read is on it.
    pub fn gpu_map(&self) -> GpuMap {
        let rack_label = self.rack_label();
        let mut nodes = BTreeMap::new();
        for state in self.nodes.values().filter(|state| whole(state.node.allocatable.gpus()) > 0) {
            let node = &state.node;
            let reasons = [
                state.not_ready_since.map(|_| "not ready"),
                state.cordoned.then_some("cordoned"),
                state.set_aside_until.map(|_| "set aside"),
            ];
            let gpus = NodeGpus {
                name: node.name.clone(),
                rack: rack_label
                    .as_ref()
                    .and_then(|label| node.labels.get(label))
                    .cloned()
                    .unwrap_or_default(),
                total: whole(node.allocatable.gpus()),
                closed: reasons.into_iter().flatten().next(),
                tenants: BTreeMap::new(),
            };
            nodes.insert(node.name.clone(), gpus);
        }
        for pod in self.pods.values().filter(|pod| !pod.is_finished() && whole(pod.requests.gpus()) > 0) {
            let Some(name) = &pod.node else { continue };
            let node = nodes
                .entry(name.clone())
                .or_insert_with(|| NodeGpus { name: name.clone(), ..NodeGpus::default() });
            let job =
                pod.wrapper.as_ref().or(pod.owner.as_ref().map(|owner| &owner.name)).unwrap_or(&pod.name);
            let held = node.tenants.entry((pod.namespace.clone(), job.clone())).or_default();
            *held = held.saturating_add(whole(pod.requests.gpus()));
        }
        let mut nodes: Vec<_> = nodes.into_values().collect();
        // Shorter names first puts node-9 before node-10.
        nodes.sort_by_cached_key(|node| (node.rack.len(), node.rack.clone(), node.name.len()));
        GpuMap { rack_label, nodes, is_partial: false }
    }

    /// The narrowest level of a Topology above the host, else a label that speaks of racks, else the zone.
    fn rack_label(&self) -> Option<String> {
        let levels = self.topologies.values().flat_map(|topology| topology.spec.levels.iter().rev());
        let levels = levels.map(|level| level.node_label.as_str()).filter(|label| *label != HOSTNAME);
        let keys = || self.nodes.values().flat_map(|state| state.node.labels.keys()).map(String::as_str);
        let racks = keys().filter(|key| key.rsplit(['/', '.', '-', '_']).take(2).any(|word| word == "rack"));
        levels.chain(racks).chain([ZONE]).find(|label| keys().any(|key| key == *label)).map(Into::into)
    }
}

fn whole(gpus: Amount) -> u32 {
    u32::try_from(gpus.millis() / 1000).unwrap_or(u32::MAX)
}
