//! The slots of workloads that hold quota: where they are kept, and which of them have broken.

use std::collections::BTreeMap;

use super::Cache;
use crate::model::{Name, NodeAssignment, NodeSlots, PodSetSlots, WorkloadId};
use crate::scheduler::base::{NodeId, WorkloadKey, sorted};
use crate::scheduler::nodes::{Filter, PodSetUsage, Slots};
use crate::scheduler::workloads::Held;

impl Cache {
    /// The workloads with slots that have broken since the last look.
    pub fn find_broken(&mut self) -> Vec<WorkloadKey> {
        let mut newly = Vec::new();
        for node in self.nodes.take_disturbed() {
            for at in 0..self.nodes[node].sets.len() {
                let Some((key, held)) = self.holder_of(&self.nodes[node].sets[at]) else { continue };
                if !held.is_draining() {
                    let (usage_id, is_broken) = (held.usage_id, self.is_broken(key, node));
                    newly.extend(self.nodes.set_broken(usage_id, node, is_broken).then_some(key));
                }
            }
        }
        sorted(newly)
    }

    pub(super) fn holder_of(&self, set: &PodSetUsage) -> Option<(WorkloadKey, &Held)> {
        let (key, _) = self.nodes.holder(set.usage_id()?)?;
        Some((key, self[key].held.as_ref()?))
    }

    /// Whether the node is gone, or cannot take those of the workload's pods that have yet to come.
    pub fn is_broken(&self, key: WorkloadKey, node: NodeId) -> bool {
        let (workload, info) = (&self[key], &self.nodes[node]);
        let Some(held) = &workload.held else { return false };
        let is_own = |set: &PodSetUsage| set.usage_id() == Some(held.usage_id) && set.slots > 0;
        info.sets.iter().enumerate().filter(|(_, set)| is_own(set)).any(|(at, set)| {
            let Some(spec) = &info.spec else { return true };
            let refused = || {
                let (_, name) = set.member.as_ref()?;
                let assignment =
                    held.allocation.admission.assignments.iter().find(|one| one.pod_set == *name)?;
                let shape = &workload.pod_sets.sets[workload.needs(assignment).0?].shape;
                Some(!Filter::new(shape, &self.config.flavors_of(assignment.flavors.values())).accepts(spec))
            };
            set.unfilled() > 0 && (!info.open || info.crowded_out().contains(&at) || refused() == Some(true))
        })
    }

    pub fn slots_of(&self, key: WorkloadKey) -> Vec<PodSetSlots> {
        let Some(held) = &self[key].held else { return Vec::new() };
        let sets = held.allocation.admission.assignments.iter().map(|assignment| {
            // A placement may name a node more than once.
            let mut dealt = BTreeMap::<NodeId, u32>::new();
            let run = |(name, ranks): &(Name, u32)| {
                let node = self.nodes.find(name);
                let slots = node.map_or(0, |node| {
                    let dealt = dealt.entry(node).or_default();
                    let kept = self.nodes.placed(held.usage_id, &assignment.pod_set, node).1;
                    let slots = (kept - *dealt).min(*ranks);
                    *dealt += slots;
                    slots
                });
                let broken = node.is_none_or(|node| self.is_broken(key, node));
                NodeSlots { node: name.clone(), ranks: *ranks, slots, broken }
            };
            let nodes = match &assignment.node_assignment {
                NodeAssignment::QuotaOnly => None,
                NodeAssignment::Delayed => Some(Vec::new()),
                NodeAssignment::Placed(placement) => Some(placement.iter().map(run).collect()),
            };
            PodSetSlots { pod_set: assignment.pod_set.clone(), count: self[key].needs(assignment).1, nodes }
        });
        sets.collect()
    }

    /// How many slots it has, unless some are broken or are not of the present size of its pods.
    pub fn sound_slots(&self, key: WorkloadKey) -> Option<u32> {
        let (workload, usage_id) = (&self[key], self[key].held.as_ref()?.usage_id);
        let on_node = |&node: &NodeId| {
            let own =
                self.nodes[node].sets.iter().filter(|set| set.usage_id() == Some(usage_id) && set.slots > 0);
            let slots = own.map(|set| workload.pod_sets.pods.contains(&set.slot).then_some(set.slots));
            slots.sum::<Option<u32>>().filter(|_| !self.is_broken(key, node))
        };
        self.nodes.used_by(usage_id).iter().map(on_node).sum()
    }

    /// Gives a workload that has no placement yet these slots, by pod set and node, in place of any others.
    pub fn keep_slots(&mut self, key: WorkloadKey, slots: &BTreeMap<(usize, NodeId), u32>) {
        let (workload, nodes) = (&self.workloads[key], &mut self.nodes);
        let Some(&Held { usage_id, queue, .. }) = workload.held.as_deref() else { return };
        let before = nodes.used_by(usage_id).to_vec();
        let closed =
            before.iter().flat_map(|&node| (0..workload.names.len()).map(move |set| ((set, node), 0)));
        for ((set, node), count) in closed.chain(slots.iter().map(|(slot, count)| (*slot, *count))) {
            let pod = workload.pod_sets.pods[set].clone();
            nodes.set_slots(usage_id, &workload.names[set], Slots { node, pod, count });
        }
        nodes.note_grown(before);
        self.due.taken.insert(queue);
    }

    /// Which slots a shrunk workload keeps depends on where its pods are.
    pub(super) fn follow_pods(&mut self, id: &WorkloadId) {
        let shrunk = |&key: &WorkloadKey| self[key].held.as_ref().is_some_and(|held| held.shrunk);
        if let Some(key) = self.workloads.find(id).filter(shrunk) {
            self.open_slots(key);
        }
    }

    /// Keeps a slot for each pod that is needed: filled ones first, then open ones, then by rank.
    pub(super) fn open_slots(&mut self, key: WorkloadKey) {
        let (workload, nodes) = (&self.workloads[key], &mut self.nodes);
        let Some(&Held { usage_id, shrunk, .. }) = workload.held.as_deref() else { return };
        for (set, mut left, placement) in workload.placements() {
            let (name, mut counts) = (&workload.names[set], BTreeMap::<NodeId, (u32, u32)>::new());
            let order: Vec<_> = placement.iter().map(|(node, pods)| (nodes.intern(node), *pods)).collect();
            for &(node, pods) in &order {
                let placed = &mut counts.entry(node).or_default().0;
                *placed = placed.saturating_add(pods);
            }
            for round in if shrunk { 0..3 } else { 2..3 } {
                for &(node, _) in &order {
                    let (pods, slots) = if shrunk { nodes.placed(usage_id, name, node) } else { (0, 0) };
                    let (placed, kept) = counts.entry(node).or_default();
                    let more = [pods, slots, *placed][round].min(*placed).saturating_sub(*kept).min(left);
                    (*kept, left) = (*kept + more, left - more);
                }
            }
            for (node, (_, count)) in counts {
                if shrunk && count < nodes.placed(usage_id, name, node).1 {
                    nodes.note_grown([node]);
                }
                let pod = workload.pod_sets.pods[set].clone();
                nodes.set_slots(usage_id, name, Slots { node, pod, count });
            }
        }
    }
}
