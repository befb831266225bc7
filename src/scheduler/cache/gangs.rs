//! The pods of elastic gangs that are leaving, or could. A leaving pod keeps its quota and its slot
//! *now*, and is taken out of *later*, as a whole workload is when it drains.

use std::sync::Arc;

use super::Cache;
use super::trial::Ledgers;
use crate::model::{Assignment, Name, Stage, Time, after};
use crate::scheduler::base::{Change, Charge, Footprint, NodeId, OwnerId, Presence, WorkloadKey, demand};
use crate::scheduler::nodes::Slots;

/// The elastic pod set of a gang that runs.
#[derive(Clone)]
pub struct Gang {
    /// The quota of one pod.
    pub each: Charge,
    pod: Arc<Footprint>,
    /// The nodes of the pods that are out of *later*.
    pub leaving: Vec<Option<NodeId>>,
    /// Those of the others above its minimum, in rank order. Rank 0 is never among them.
    pub spare: Vec<Option<NodeId>>,
}

impl Gang {
    pub fn charge(&self, pods: u32) -> Charge {
        let mut charge = Charge::default();
        self.each.iter().for_each(|(cell, amount)| charge.add(cell, amount * pods));
        charge
    }

    pub(super) fn leaving_slots(&self) -> impl Iterator<Item = Slots> {
        self.leaving.iter().flatten().map(|&node| Slots { node, pod: self.pod.clone(), count: 1 })
    }
}

impl Cache {
    pub fn gang(&self, key: WorkloadKey) -> Option<&Gang> {
        self.gangs.get(&key)
    }

    pub fn gangs(&self) -> impl Iterator<Item = (WorkloadKey, &Gang)> {
        self.gangs.iter().map(|(key, gang)| (*key, gang))
    }

    /// Notes that quota or room may have come free.
    pub fn consider_growth(&mut self) {
        self.due.growth |= !self.gangs.is_empty();
    }

    /// When the notice of each leaving pod in a queue's cohort tree ends, and when it is certain to be gone.
    pub fn pods_leaving_beside(&self, queue: OwnerId) -> impl Iterator<Item = (Time, Time)> {
        self.gangs.keys().flat_map(move |&key| {
            let held =
                self[key].held.iter().filter(move |it| self.ledger[it.queue].root == self.ledger[queue].root);
            let pods = held.flat_map(|held| &held.allocation.leaving);
            pods.map(move |pod| (pod.until, after(pod.until, self[key].stop_grace)))
        })
    }

    /// The position and the assignment of the pod set that can be resized now.
    pub fn elastic_set(&self, key: WorkloadKey) -> Option<(usize, &Assignment)> {
        let (workload, held) = (&self[key], self[key].held.as_ref()?);
        let name = &workload.elastic.as_ref()?.pod_set;
        let assignment = held.allocation.admission.assignments.iter().find(|it| it.pod_set == *name)?;
        let (set, needed) = workload.needs(assignment);
        let runs = matches!(held.allocation.stage, Stage::Admitted(_)) && needed == assignment.count;
        Some((set?, assignment)).filter(|_| runs && needed > 0)
    }

    /// Reads a workload that has changed. Its leaving pods must not be counted at the time.
    pub(super) fn read_gang(&mut self, key: WorkloadKey) {
        let Some((set, assignment)) = self.elastic_set(key) else { return drop(self.gangs.remove(&key)) };
        let (mut one, mut staying) = (assignment.clone(), assignment.pod_nodes());
        one.scale_to(1);
        let mut each = Charge::default();
        for (resource, flavor) in &one.flavors {
            each.add(self.units.cell(flavor, resource), demand(one.usage.get(resource)));
        }
        let workload = &self.workloads[key];
        let leaving = workload.held.iter().flat_map(|held| &held.allocation.leaving).filter_map(|pod| {
            let at = staying.iter().rposition(|node| *node == pod.node).or(staying.len().checked_sub(1))?;
            Some(staying.remove(at))
        });
        let leaving: Vec<_> = leaving.collect();
        let spare = staying.get(workload.pod_sets.sets[set].least as usize..).unwrap_or_default();
        let [leaving, spare] = [&leaving[..], spare].map(|nodes| {
            let intern = |node: &Option<Name>| node.as_ref().map(|name| self.nodes.intern(name));
            nodes.iter().map(intern).collect()
        });
        self.gangs.insert(key, Gang { each, pod: workload.pod_sets.pods[set].clone(), leaving, spare });
        (self.due.gangs, self.due.growth) = (true, true);
    }

    /// Follows a change to how the whole workload counts in *later*, in which its leaving pods have no part.
    pub(super) fn exclude_leaving(&mut self, key: WorkloadKey, ledgers: Ledgers, whole: Change) {
        let Some(leaving) = self.gang(key).map(|gang| gang.leaving.clone()) else { return };
        let change = if whole == Change::Add { Change::Remove } else { Change::Add };
        leaving.into_iter().for_each(|node| self.count_pod(key, node, ledgers, change));
    }

    /// Has a spare pod leave, or a leaving one be spare again. The workload itself must not be lifted.
    pub(super) fn shift_pod(&mut self, key: WorkloadKey, node: Option<NodeId>, change: Change) {
        let Some(Gang { leaving, spare, .. }) = self.gangs.get_mut(&key) else { return };
        let (from, to) = if change == Change::Remove { (spare, leaving) } else { (leaving, spare) };
        let Some(at) = from.iter().rposition(|it| *it == node) else { return };
        to.push(from.remove(at));
        self.count_pod(key, node, Ledgers::BOTH, change);
    }

    /// Undoes all of `shift_pod` since the gang was like this.
    pub(super) fn restore_gang(&mut self, key: WorkloadKey, was: Gang) {
        let kept = was.leaving.len();
        let lifted = self.gangs.insert(key, was).into_iter().flat_map(|gang| gang.leaving).skip(kept);
        lifted.for_each(|node| self.count_pod(key, node, Ledgers::BOTH, Change::Add));
    }

    fn count_pod(&mut self, key: WorkloadKey, node: Option<NodeId>, ledgers: Ledgers, change: Change) {
        let (Some(gang), Some(held)) = (self.gangs.get(&key), &self.workloads[key].held) else { return };
        if ledgers.quota && !self.config.is_stale() {
            self.ledger.change(held.queue, &gang.each, change, Presence::LATER, held.outlook.until);
        }
        if let Some(node) = node.filter(|_| ledgers.room) {
            self.nodes.count_nomination(&Slots { node, pod: gang.pod.clone(), count: 1 }, change);
        }
    }
}
