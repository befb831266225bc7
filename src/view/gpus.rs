//! Who has each GPU, by node and rack.

use std::collections::BTreeMap;

use super::Cache;
use super::capacity::{Closure, Machine};
use crate::model::{HOSTNAME, Name, Window};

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
    pub total: u32,
    /// Less than the total if some are unhealthy.
    pub offered: u32,
    /// Why it takes no new pods.
    pub closed: Option<&'static str>,
    /// It may be over.
    pub maintenance: Option<Window>,
    /// Namespace and job, and how many GPUs it has here.
    pub users: BTreeMap<(Name, Name), u32>,
}

impl NodeGpus {
    pub fn used(&self) -> u32 {
        self.users.values().fold(0, |sum, gpus| sum.saturating_add(*gpus))
    }

    /// Those that a new pod could be given.
    pub fn free(&self) -> u32 {
        if self.closed.is_some() { 0 } else { self.offered.saturating_sub(self.used()) }
    }

    pub fn runs(&self, job: &super::JobView) -> bool {
        self.users.keys().any(|(namespace, name)| **namespace == job.namespace && **name == job.name)
    }
}

impl Cache {
    /// A node that cannot be read still appears if a pod that can be read is on it.
    pub fn gpu_map(&self) -> GpuMap {
        let (rack_label, devices) = (self.rack_label(), self.device_gpus());
        let mut nodes = BTreeMap::new();
        let has_gpus = |machine: &&Machine| {
            machine.gpus > 0
                || devices.on(&machine.state.node.name) > 0
                || (machine.has_had_gpus && machine.state.not_ready_since.is_some())
        };
        for machine in self.nodes.values().filter(has_gpus) {
            let node = &machine.state.node;
            let gpus = NodeGpus {
                name: node.name.clone(),
                rack: rack_label
                    .as_ref()
                    .and_then(|label| node.labels.get(label))
                    .cloned()
                    .unwrap_or_default(),
                total: machine.gpus.max(devices.on(&node.name)),
                offered: machine.offered().max(devices.on(&node.name)),
                closed: machine.closure().map(Closure::words),
                maintenance: machine.state.maintenance.clone().and_then(Result::ok),
                users: BTreeMap::new(),
            };
            nodes.insert(node.name.clone(), gpus);
        }
        for pod in self.pods.values().filter(|pod| !pod.is_finished() && devices.of(pod) > 0) {
            let Some(name) = &pod.node else { continue };
            let node = nodes
                .entry(name.clone())
                .or_insert_with(|| NodeGpus { name: name.clone(), ..NodeGpus::default() });
            let job =
                pod.wrapper.as_ref().or(pod.owner.as_ref().map(|owner| &owner.name)).unwrap_or(&pod.name);
            let held = node.users.entry((pod.namespace.clone(), job.clone())).or_default();
            *held = held.saturating_add(devices.of(pod));
        }
        let mut nodes: Vec<_> = nodes.into_values().collect();
        // A node that has stopped reporting its GPUs has at least those that its pods were given.
        nodes.iter_mut().for_each(|node| node.total = node.total.max(node.used()));
        // Shorter names first puts node-9 before node-10.
        nodes.sort_by_cached_key(|node| (node.rack.len(), node.rack.clone(), node.name.len()));
        GpuMap { rack_label, nodes, is_partial: false }
    }

    /// The narrowest level of a Topology above the host, else a label that speaks of racks, else the zone.
    fn rack_label(&self) -> Option<String> {
        let levels = self.topologies.values().flat_map(|topology| topology.spec.levels.iter().rev());
        let levels = levels.map(|level| level.node_label.as_str()).filter(|label| *label != HOSTNAME);
        let keys =
            || self.nodes.values().flat_map(|machine| machine.state.node.labels.keys()).map(String::as_str);
        let racks = keys().filter(|key| key.rsplit(['/', '.', '-', '_']).take(2).any(|word| word == "rack"));
        levels.chain(racks).chain([ZONE]).find(|label| keys().any(|key| key == *label)).map(Into::into)
    }
}
