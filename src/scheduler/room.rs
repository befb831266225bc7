//! The node ledger: what uses each node, and what has changed.
//!
//! Pods, slots and nodes may arrive in any order. The ledgers depend only on which of them exist.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::gpu_index::FreeGpuIndex;
use super::node_info::{self, Booking, FreeResource, NodeInfo, Outlook, PodSetUsage};
use super::table::{Id, NodeId, Table, UsageId};
use super::units::{Footprint, Resource, Units, supply};
use super::view::{Change, Presence, Seniority, Tense};
use crate::model::{Name, Node, Occupant, PodIdentity, Time, WorkloadId};

/// Slots for pods of one shape on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slots {
    pub node: NodeId,
    pub pod: Arc<Footprint>,
    pub count: u32,
}

/// A workload, as far as nodes are concerned. Its pods may be known before it is.
#[derive(Default)]
pub struct WorkloadUsage {
    pub nodes: Vec<NodeId>,
    outlook: Outlook,
    held: bool,
}

/// Where a pod is in the ledgers.
struct Resident {
    node: NodeId,
    member: Option<(UsageId, Name)>,
    identity: Option<Arc<PodIdentity>>,
}

#[derive(Default)]
pub struct Room {
    pub node_infos: Table<NodeId, Name, NodeInfo>,
    pub workload_usages: Table<UsageId, WorkloadId, WorkloadUsage>,
    pods: FxHashMap<Name, Resident>,
    by_free: FreeGpuIndex,
    by_size: FreeGpuIndex,
    /// Nodes that exist and take no new pods.
    pub closed: FixedBitSet,
    /// Nodes that may have more room than before.
    pub grown: Vec<NodeId>,
    /// Nodes whose unfilled slots may have broken.
    pub disturbed: Vec<NodeId>,
    /// Counts changes, so that what was worked out from the ledgers can be kept until the next.
    pub version: u64,
}

impl Room {
    pub fn gpu_index(&self, tense: Tense) -> &FreeGpuIndex {
        if matches!(tense, Tense::Both | Tense::Later) { &self.by_free } else { &self.by_size }
    }

    pub fn node(&mut self, name: &Name) -> NodeId {
        self.node_infos.intern(name, NodeInfo::default)
    }

    pub fn set_node(&mut self, id: NodeId, node: Option<Node>, units: &mut Units) {
        let node_info = &mut self.node_infos[id];
        let listed = node.iter().flat_map(|node| node.allocatable.iter());
        let mut resources: Vec<_> =
            listed.map(|(name, all)| FreeResource::full(units.resource(name), supply(all))).collect();
        resources.retain(|entry| *entry != FreeResource::unlisted(entry.resource));
        resources.sort_unstable_by_key(|entry| entry.resource);
        for old in &node_info.resources {
            let now = Presence { now: true, later: false };
            node_info::take(&mut resources, old.resource, old.allocatable - old.now, now);
            node_info::take(&mut resources, old.resource, old.allocatable - old.later, Presence::LATER);
        }
        node_info.resources = resources;
        node_info.open = node.as_ref().is_some_and(|node| node.open);
        self.closed.grow(id.index() + 1);
        self.closed.set(id.index(), node.is_some() && !node_info.open);
        node_info.spec = node.map(Box::new);
        let (gpus, _) = node_info.gpus();
        self.by_size.file(id, node_info.open.then_some((gpus, gpus)));
        self.refile(id);
        self.grown.push(id);
        self.disturbed.push(id);
    }

    /// Forgets nodes that are gone and that nothing names any more.
    pub fn forget_absent_nodes(&mut self) {
        for id in self.node_infos.ids() {
            let node_info = &self.node_infos[id];
            if node_info.spec.is_none()
                && node_info.resources.is_empty()
                && node_info.set_usages.is_empty()
                && node_info.bookings.is_empty()
            {
                self.node_infos.remove(id);
            }
        }
        let Self { node_infos, grown, disturbed, .. } = self;
        [grown, disturbed].into_iter().for_each(|nodes| nodes.retain(|&node| node_infos.get(node).is_some()));
    }

    /// The ledgers do not change when a pod just fills its slot.
    pub fn add_pod(&mut self, pod: &Occupant, footprint: Footprint) {
        let node = self.node(&pod.node);
        let member_of = |room: &mut Self| {
            pod.member_of
                .as_ref()
                .map(|(id, set)| (room.workload_usages.intern(id, WorkloadUsage::default), set.clone()))
        };
        let member = member_of(self);
        let set_usage = self.node_infos[node].set_usages.iter().find(|set_usage| set_usage.member == member);
        if set_usage.is_some_and(|set_usage| {
            set_usage.pods.iter().any(|(uid, had)| *uid == pod.uid && *had == footprint)
        }) {
            self.pods
                .get_mut(&pod.uid)
                .into_iter()
                .for_each(|known| known.identity.clone_from(&pod.identity));
            return;
        }
        self.remove_pod(&pod.uid);
        // Removing the pod's earlier record may have removed its workload's usage.
        let member = member_of(self);
        self.pods.insert(
            pod.uid.clone(),
            Resident { node, member: member.clone(), identity: pod.identity.clone() },
        );
        let changed = self.edit(node, member, |set_usage| {
            let at = set_usage.pods.partition_point(|(uid, _)| *uid < pod.uid);
            let fills = set_usage.unfilled() > 0 && set_usage.slot.covers(&footprint);
            set_usage.pods.insert(at, (pod.uid.clone(), footprint));
            !fills
        });
        if changed {
            self.grown.push(node);
        }
        self.disturbed.push(node);
    }

    pub fn identities(&self) -> impl Iterator<Item = (&Name, &PodIdentity)> {
        self.pods.iter().filter_map(|(uid, pod)| Some((uid, pod.identity.as_deref()?)))
    }

    pub fn mark_pod(&mut self, uid: &Name, marks: &[Resource]) {
        let Some(Resident { node, member, .. }) = self.pods.get(uid) else { return };
        let (node, set_usages) = (*node, &self.node_infos[*node].set_usages);
        let pods = set_usages
            .iter()
            .find(|set_usage| set_usage.member == *member)
            .map_or(&[][..], |set_usage| &set_usage.pods);
        let Ok(at) = pods.binary_search_by(|pod| pod.0.cmp(uid)) else { return };
        if !pods[at].1.marks().eq(marks.iter().copied()) {
            self.edit(node, member.clone(), |set_usage| {
                set_usage.pods[at].1 = set_usage.pods[at].1.with_marks(marks)
            });
            self.grown.push(node);
            self.disturbed.push(node);
        }
    }

    /// Returns whose pod it was.
    pub fn remove_pod(&mut self, uid: &Name) -> Option<WorkloadId> {
        let Resident { node, member, .. } = self.pods.remove(uid)?;
        let workload = member.as_ref().map(|member| self.workload_usages.key(member.0).clone());
        let changed = self.edit(node, member, |set_usage| {
            let Some(at) = set_usage.pods.iter().position(|pod| pod.0 == *uid) else { return false };
            let (_, footprint) = set_usage.pods.remove(at);
            set_usage.unfilled() == 0 || !set_usage.slot.covers(&footprint)
        });
        if changed {
            self.grown.push(node);
        }
        self.disturbed.push(node);
        workload
    }

    /// The usage of a workload that holds quota. It lasts until `release`.
    pub fn hold(&mut self, workload: &WorkloadId) -> UsageId {
        let usage_id = self.workload_usages.intern(workload, WorkloadUsage::default);
        self.workload_usages[usage_id].held = true;
        usage_id
    }

    pub fn set_slots(&mut self, usage_id: UsageId, set: &Name, slots: &Slots) {
        self.edit(slots.node, Some((usage_id, set.clone())), |set_usage| {
            (set_usage.slot, set_usage.slots) = (slots.pod.clone(), slots.count);
        });
    }

    /// How many pods and slots a pod set has on a node.
    pub fn placed(&self, usage_id: UsageId, set: &Name, node: NodeId) -> (u32, u32) {
        let is_it = |set_usage: &&PodSetUsage| {
            set_usage.member.as_ref().is_some_and(|m| m.0 == usage_id && m.1 == *set)
        };
        self.node_infos[node]
            .set_usages
            .iter()
            .find(is_it)
            .map_or((0, 0), |set_usage| (set_usage.pods.len() as u32, set_usage.slots))
    }

    /// Closes its slots. Its pods stay charged.
    pub fn release(&mut self, usage_id: UsageId) {
        let mut nodes = std::mem::take(&mut self.workload_usages[usage_id].nodes);
        self.grown.extend(&nodes);
        nodes.retain(|&node| {
            self.edit_workload(node, usage_id, |set_usage| {
                (set_usage.slots, set_usage.outlook) = (0, Outlook::default())
            });
            let set_usages = &mut self.node_infos[node].set_usages;
            set_usages.retain(|set_usage| set_usage.slots > 0 || !set_usage.pods.is_empty());
            set_usages.iter().any(|set_usage| set_usage.usage_id() == Some(usage_id))
        });
        if nodes.is_empty() {
            self.workload_usages.remove(usage_id);
        } else {
            self.workload_usages[usage_id] = WorkloadUsage { nodes, ..WorkloadUsage::default() };
        }
    }

    pub fn set_outlook(&mut self, usage_id: UsageId, outlook: Outlook) {
        self.workload_usages[usage_id].outlook = outlook;
        for at in 0..self.workload_usages[usage_id].nodes.len() {
            self.edit_workload(self.workload_usages[usage_id].nodes[at], usage_id, |set_usage| {
                set_usage.outlook = outlook
            });
        }
    }

    /// Takes a workload's slots and pods out of the ledgers, or puts them back.
    pub fn count_workload(&mut self, usage_id: UsageId, change: Change) {
        for at in 0..self.workload_usages[usage_id].nodes.len() {
            let node = self.workload_usages[usage_id].nodes[at];
            let node_info = &mut self.node_infos[node];
            for index in 0..node_info.set_usages.len() {
                if node_info.set_usages[index].usage_id() == Some(usage_id) {
                    node_info.count_set_usage(index, change);
                }
            }
            self.refile(node);
        }
    }

    pub fn count_nomination(&mut self, slots: &Slots, change: Change) {
        for (resource, amount) in slots.pod.iter() {
            node_info::take(
                &mut self.node_infos[slots.node].resources,
                resource,
                change.of(amount * slots.count),
                Presence::LATER,
            );
        }
        self.refile(slots.node);
    }

    pub fn book(&mut self, slots: &Slots, seniority: Seniority, start: Option<Time>) {
        let booking =
            Booking { seniority, start, slot: slots.pod.clone(), slots: slots.count, suspended: false };
        self.node_infos[slots.node].bookings.push(booking);
        self.version += 1;
    }

    pub fn suspend(&mut self, node: NodeId, seniority: Seniority, suspended: bool) {
        let own = self.node_infos[node].bookings.iter_mut().filter(|booking| booking.seniority == seniority);
        own.for_each(|booking| booking.suspended = suspended);
        self.version += 1;
    }

    pub fn unbook(&mut self, node: NodeId, seniority: Seniority) {
        self.node_infos[node].bookings.retain(|booking| booking.seniority != seniority);
        self.version += 1;
    }

    fn edit_workload(&mut self, node: NodeId, usage_id: UsageId, edit: impl Fn(&mut PodSetUsage)) {
        let node_info = &mut self.node_infos[node];
        for index in 0..node_info.set_usages.len() {
            if node_info.set_usages[index].usage_id() == Some(usage_id) {
                node_info.count_set_usage(index, Change::Remove);
                edit(&mut node_info.set_usages[index]);
                node_info.count_set_usage(index, Change::Add);
            }
        }
        self.refile(node);
    }

    /// Changes a pod set's usage, which exists for as long as it has slots or pods.
    fn edit<T>(
        &mut self,
        node: NodeId,
        member: Option<(UsageId, Name)>,
        edit: impl FnOnce(&mut PodSetUsage) -> T,
    ) -> T {
        let usage_id = member.as_ref().map(|member| member.0);
        let node_info = &mut self.node_infos[node];
        let is_here = |node_info: &NodeInfo| {
            node_info.set_usages.iter().any(|set_usage| set_usage.usage_id() == usage_id)
        };
        let was_here = is_here(node_info);
        let index =
            node_info.set_usages.iter().position(|set_usage| set_usage.member == member).unwrap_or_else(
                || {
                    let outlook =
                        usage_id.map(|usage_id| self.workload_usages[usage_id].outlook).unwrap_or_default();
                    node_info.set_usages.push(PodSetUsage {
                        member,
                        slot: Arc::default(),
                        slots: 0,
                        pods: Vec::new(),
                        outlook,
                    });
                    node_info.set_usages.len() - 1
                },
            );
        node_info.count_set_usage(index, Change::Remove);
        let result = edit(&mut node_info.set_usages[index]);
        node_info.count_set_usage(index, Change::Add);
        if node_info.set_usages[index].slots == 0 && node_info.set_usages[index].pods.is_empty() {
            node_info.set_usages.remove(index);
        }
        if let Some(usage_id) = usage_id {
            let entry = &mut self.workload_usages[usage_id];
            match (was_here, is_here(node_info)) {
                (false, true) => entry.nodes.push(node),
                (true, false) => entry.nodes.retain(|other| *other != node),
                _ => {}
            }
            if entry.nodes.is_empty() && !entry.held {
                self.workload_usages.remove(usage_id);
            }
        }
        self.refile(node);
        result
    }

    fn refile(&mut self, node: NodeId) {
        let node_info = &self.node_infos[node];
        self.by_free.file(node, node_info.open.then(|| node_info.gpus()));
        self.version += 1;
    }
}
