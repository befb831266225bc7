//! The node ledger: what uses each node, and what has changed.
//!
//! Pods, slots and nodes may arrive in any order. The ledgers depend only on which of them exist.

mod capacity;
mod claims;
mod devices;
mod gpu_index;
mod node_info;
mod pools;
mod terms;
mod volumes;

use std::collections::BTreeSet;
use std::mem::take;
use std::ops::Deref;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::capacity::Seeker;
use self::claims::Claims;
use self::gpu_index::FreeGpuIndex;
pub use self::gpu_index::{NO_GPUS, buckets_holding, partly_used_buckets, pods_in_bucket, untouched_buckets};
pub use self::node_info::{Booking, FreeResource, NodeInfo, Outlook, PodSetUsage};
use self::node_info::{Member, NodeTable, Spare, charge_resource};
use self::pools::Pools;
pub use self::pools::{Filter, Layout, Levels};
pub use self::terms::{Marks, Namespaces, Terms};
use self::volumes::Volumes;
use crate::model::{Amount, Name, Node, Occupant, PodIdentity, WorkloadId};
use crate::scheduler::base::{
    Change, Column, Footprint, Id, NodeId, OwnerId, PoolId, Presence, Resource, Table, Tense, Units, UsageId,
    WorkloadKey, sorted, supply,
};

/// Slots for pods of one shape on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slots {
    pub node: NodeId,
    pub pod: Arc<Footprint>,
    pub count: u32,
}

/// A workload, as far as nodes are concerned. Its pods may be known before it is.
#[derive(Default)]
struct WorkloadUsage {
    nodes: Vec<NodeId>,
    outlook: Outlook,
    /// The nodes that the caller has heard are broken.
    broken: BTreeSet<NodeId>,
    /// The workload and its queue, while it holds quota.
    holder: Option<(WorkloadKey, OwnerId)>,
}

/// Where a pod is in the ledgers.
struct PodInfo {
    node: NodeId,
    member: Member,
    identity: Option<Arc<PodIdentity>>,
}

#[derive(Default)]
pub struct Nodes {
    infos: NodeTable,
    workloads: Table<UsageId, WorkloadId, WorkloadUsage>,
    pods: FxHashMap<Name, PodInfo>,
    pools: Pools,
    claims: Claims,
    volumes: Volumes,
    /// How many of the pods are spare.
    spares: usize,
    by_free: FreeGpuIndex,
    by_size: FreeGpuIndex,
    /// The GPUs of each node that no reservation keeps.
    unreserved: Column<NodeId, Amount>,
    /// Nodes that exist and take no new pods.
    closed: FixedBitSet,
    /// Nodes that may have more room than before.
    grown: Vec<NodeId>,
    /// Nodes whose unfilled slots may have broken.
    disturbed: Vec<NodeId>,
    /// Counts changes, so that what was worked out from the ledgers can be kept until the next.
    version: u64,
}

impl Deref for Nodes {
    type Target = NodeTable;
    fn deref(&self) -> &NodeTable {
        &self.infos
    }
}

impl Nodes {
    pub fn gpu_index(&self, tense: Tense) -> &FreeGpuIndex {
        if matches!(tense, Tense::Both | Tense::Later) { &self.by_free } else { &self.by_size }
    }

    /// The most GPUs that a new reservation can have on a node.
    pub fn unreserved_gpus(&self, node: NodeId) -> Amount {
        self.unreserved[node]
    }

    /// The open nodes of a pool that may have this many free GPUs, tightest first.
    pub fn with_gpus(&self, pool: PoolId, gpus: Amount, tense: Tense) -> impl Iterator<Item = NodeId> {
        let (gpu_index, pool) = (self.gpu_index(tense), self.pool(pool));
        let buckets = buckets_holding(gpus).filter(|&bucket| gpu_index.has_nodes(bucket));
        buckets.flat_map(move |bucket| gpu_index.nodes(bucket, pool))
    }

    /// How many of a node's spare pods below a priority have a mark that stays in the ledger.
    pub fn spares_with(&self, node: NodeId, mark: Resource, below: i32) -> u32 {
        let info = &self.infos[node];
        let has_it = |spare: &&Spare| {
            let mut pods = info.pods_of(&self.pods[&spare.uid].member).iter();
            spare.priority < below && pods.any(|pod| pod.0 == spare.uid && pod.1.get(mark) > Amount::ZERO)
        };
        info.spares.iter().filter(has_it).count() as u32
    }

    pub fn has_spares(&self) -> bool {
        self.spares > 0
    }

    pub fn closed_in(&self, pool: PoolId) -> u32 {
        self.pool(pool).intersection_count(&self.closed) as u32
    }

    /// The nodes on which a workload has slots or pods.
    pub fn used_by(&self, usage_id: UsageId) -> &[NodeId] {
        &self.workloads[usage_id].nodes
    }

    pub fn holder(&self, usage_id: UsageId) -> Option<(WorkloadKey, OwnerId)> {
        self.workloads[usage_id].holder
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn has_news(&self) -> bool {
        !(self.grown.is_empty() && self.disturbed.is_empty())
    }

    pub fn note_grown(&mut self, nodes: impl IntoIterator<Item = NodeId>) {
        self.grown.extend(nodes);
    }

    pub fn take_grown(&mut self) -> Option<Vec<NodeId>> {
        (!self.grown.is_empty()).then(|| sorted(take(&mut self.grown)))
    }

    pub fn note_disturbed(&mut self, usage_id: UsageId) {
        self.disturbed.extend(&self.workloads[usage_id].nodes);
    }

    pub fn take_disturbed(&mut self) -> Vec<NodeId> {
        sorted(take(&mut self.disturbed))
    }

    /// Notes whether a workload's slots on a node are broken. Returns whether they were not before.
    pub fn set_broken(&mut self, usage_id: UsageId, node: NodeId, is_broken: bool) -> bool {
        let broken = &mut self.workloads[usage_id].broken;
        broken.retain(|other| is_broken || *other != node);
        is_broken && broken.insert(node)
    }

    pub fn intern(&mut self, name: &Name) -> NodeId {
        self.infos.intern(name, NodeInfo::default)
    }

    /// Returns whether that changed anything.
    pub fn set_node(&mut self, name: &Name, node: Option<Node>, units: &mut Units) -> bool {
        let id = self.intern(name);
        let info = &mut self.infos[id];
        if info.spec.as_deref() == node.as_ref() {
            return false;
        }
        self.pools.update(id, info.spec.as_deref(), node.as_ref());
        info.open = node.as_ref().is_some_and(|node| node.open);
        self.closed.grow(id.index() + 1);
        self.closed.set(id.index(), node.is_some() && !info.open);
        info.spec = node.map(Box::new);
        self.recount(id, units);
        true
    }

    /// Gives a node's ledger what its spec and its devices now offer.
    fn recount(&mut self, id: NodeId, units: &mut Units) {
        let of_devices = self.match_devices(id, units);
        let info = &mut self.infos[id];
        let listed = info.spec.iter().flat_map(|node| node.allocatable.iter());
        let all = listed.map(|(name, all)| (units.resource(name), all)).chain(of_devices);
        let full = all.map(|(resource, all)| FreeResource::full(resource, supply(all)));
        let mut resources: Vec<_> = full.filter(|it| *it != FreeResource::unlisted(it.resource)).collect();
        resources.sort_unstable_by_key(|entry| entry.resource);
        for old in &info.resources {
            let now = Presence { now: true, later: false };
            charge_resource(&mut resources, old.resource, old.allocatable - old.now, now);
            charge_resource(&mut resources, old.resource, old.allocatable - old.later, Presence::LATER);
        }
        info.resources = resources;
        let (gpus, _) = info.gpus();
        self.unreserved[id] = info.unreserved_gpus();
        self.by_size.file(id, info.open.then_some((gpus, gpus)));
        self.refile(id);
        self.grown.push(id);
        self.disturbed.push(id);
    }

    /// Forgets all other pools, the claims that no `slots` or pods have, and the nodes that are gone and that
    /// nothing names any more.
    pub fn forget_unused<'a>(
        &mut self,
        pools: &FxHashSet<PoolId>,
        slots: impl Iterator<Item = &'a Footprint>,
    ) {
        self.pools.retain(pools);
        self.refresh_layouts();
        let on_nodes = self.infos.iter().flat_map(|(.., info)| &info.resources).map(|entry| entry.resource);
        let used = slots.flat_map(Footprint::iter).map(|entry| entry.0).chain(on_nodes);
        let used: FxHashSet<_> = used.filter(|resource| resource.is_claim()).collect();
        self.forget_needs(|resource| used.contains(&resource));
        self.forget_volumes(|resource| used.contains(&resource));
        self.infos.retain(|_, NodeInfo { spec, resources, sets, bookings, devices, attach_limits, .. }| {
            let is_described = spec.is_some() || devices.is_some() || !attach_limits.is_empty();
            is_described || !(resources.is_empty() && sets.is_empty() && bookings.is_empty())
        });
        let Self { infos, grown, disturbed, .. } = self;
        [grown, disturbed].into_iter().for_each(|nodes| nodes.retain(|&node| infos.get(node).is_some()));
    }

    /// The ledgers do not change when a pod just fills its slot.
    pub fn add_pod(&mut self, pod: &Occupant, footprint: Footprint) {
        let node = self.intern(&pod.node);
        let footprint = self.with_volumes(footprint, pod.identity.as_deref());
        let (footprint, spare) = split(pod, self.with_devices(node, &pod.uid, footprint));
        let member_of = |nodes: &mut Self| {
            let (id, set) = pod.member_of.as_ref()?;
            Some((nodes.workloads.intern(id, WorkloadUsage::default), set.clone()))
        };
        let member = member_of(self);
        if self.infos[node].pods_of(&member).iter().any(|(uid, had)| *uid == pod.uid && *had == footprint)
            && self.infos[node].spares.iter().find(|it| it.uid == pod.uid) == spare.as_ref()
            && let Some(known) = self.pods.get_mut(&pod.uid)
        {
            return known.identity.clone_from(&pod.identity);
        }
        self.remove_pod(&pod.uid);
        // Removing the pod's earlier record may have removed its workload's usage.
        let member = member_of(self);
        let identity = pod.identity.clone();
        self.spares += usize::from(spare.is_some());
        self.infos[node].spares.extend(spare);
        self.pods.insert(pod.uid.clone(), PodInfo { node, member: member.clone(), identity });
        let changed = self.edit(node, member, |set| {
            let at = set.pods.partition_point(|(uid, _)| *uid < pod.uid);
            let fills = set.unfilled() > 0 && set.slot.covers(&footprint);
            set.pods.insert(at, (pod.uid.clone(), footprint));
            !fills
        });
        self.recharge_unowned(node);
        self.grown.extend(changed.then_some(node));
        self.disturbed.push(node);
    }

    pub fn identities(&self) -> impl Iterator<Item = (&Name, &PodIdentity)> {
        self.pods.iter().filter_map(|(uid, pod)| Some((uid, pod.identity.as_deref()?)))
    }

    pub fn mark_pod(&mut self, uid: &Name, marks: &[Resource]) {
        let Some(node) = self.pods.get(uid).map(|pod| pod.node) else { return };
        let mut marks = marks.to_vec();
        if let Some(spare) = self.infos[node].spares.iter_mut().find(|spare| spare.uid == *uid) {
            spare.pod = spare.pod.with_marks(&Vec::from_iter(marks.extract_if(.., |mark| gives_way(*mark))));
            self.version += 1;
            self.grown.push(node);
        }
        self.edit_pod(uid, |pod| pod.with_marks(&marks));
    }

    fn edit_pod(&mut self, uid: &Name, edit: impl FnOnce(&Footprint) -> Footprint) {
        let Some(PodInfo { node, member, .. }) = self.pods.get(uid) else { return };
        let (node, pods) = (*node, self.infos[*node].pods_of(member));
        let Ok(at) = pods.binary_search_by(|pod| pod.0.cmp(uid)) else { return };
        let new = edit(&pods[at].1);
        if new != pods[at].1 {
            self.edit(node, member.clone(), |set| set.pods[at].1 = new);
            self.grown.push(node);
            self.disturbed.push(node);
        }
    }

    /// Returns whose pod it was.
    pub fn remove_pod(&mut self, uid: &Name) -> Option<WorkloadId> {
        let PodInfo { node, member, .. } = self.pods.remove(uid)?;
        let workload = member.as_ref().map(|member| self.workloads.key(member.0).clone());
        let changed = self.edit(node, member, |set| {
            let Some(at) = set.pods.iter().position(|pod| pod.0 == *uid) else { return false };
            let (_, footprint) = set.pods.remove(at);
            set.unfilled() == 0 || !set.slot.covers(&footprint)
        });
        self.spares -= self.infos[node].spares.extract_if(.., |spare| spare.uid == *uid).count();
        self.recharge_unowned(node);
        self.grown.extend(changed.then_some(node));
        self.disturbed.push(node);
        workload
    }

    /// The usage of a workload that holds quota. It lasts until `release`.
    pub fn hold(&mut self, workload: &WorkloadId, key: WorkloadKey, queue: OwnerId) -> UsageId {
        let usage_id = self.workloads.intern(workload, WorkloadUsage::default);
        self.workloads[usage_id].holder = Some((key, queue));
        usage_id
    }

    pub fn set_slots(&mut self, usage_id: UsageId, name: &Name, Slots { node, pod, count }: Slots) {
        self.edit(node, Some((usage_id, name.clone())), |set| (set.slot, set.slots) = (pod, count));
    }

    /// How many pods and slots a pod set has on a node.
    pub fn placed(&self, usage_id: UsageId, name: &Name, node: NodeId) -> (u32, u32) {
        let is_it = |set: &&PodSetUsage| set.member.as_ref().is_some_and(|m| m.0 == usage_id && m.1 == *name);
        self.infos[node].sets.iter().find(is_it).map_or((0, 0), |set| (set.pods.len() as u32, set.slots))
    }

    /// Closes its slots. Its pods stay charged.
    pub fn release(&mut self, usage_id: UsageId) {
        let close = |set: &mut PodSetUsage| (set.slots, set.outlook) = (0, Outlook::default());
        self.each_set(usage_id, |info, index| info.edit_set(index, close));
        let mut nodes = take(&mut self.workloads[usage_id].nodes);
        self.grown.extend(&nodes);
        nodes.retain(|&node| {
            let sets = &mut self.infos[node].sets;
            sets.retain(|set| set.slots > 0 || !set.pods.is_empty());
            sets.iter().any(|set| set.usage_id() == Some(usage_id))
        });
        if nodes.is_empty() {
            self.workloads.remove(usage_id);
        } else {
            self.workloads[usage_id] = WorkloadUsage { nodes, ..WorkloadUsage::default() };
        }
    }

    pub fn set_outlook(&mut self, usage_id: UsageId, outlook: Outlook) {
        if std::mem::replace(&mut self.workloads[usage_id].outlook, outlook) != outlook {
            self.each_set(usage_id, |info, index| info.set_outlook(index, outlook));
        }
    }

    /// Takes a workload's slots and pods out of the ledger, or puts them back.
    pub fn count_workload(&mut self, usage_id: UsageId, change: Change) {
        self.each_set(usage_id, |info, index| info.count_set(index, change));
    }

    pub fn count_nomination(&mut self, slots: &Slots, change: Change) {
        let resources = &mut self.infos[slots.node].resources;
        for (resource, amount) in slots.pod.iter() {
            charge_resource(resources, resource, change.of(amount * slots.count), Presence::LATER);
        }
        self.refile(slots.node);
    }

    /// Changes the slots that reservations keep on a node.
    pub fn edit_bookings(&mut self, node: NodeId, edit: impl FnOnce(&mut Vec<Booking>)) {
        edit(&mut self.infos[node].bookings);
        self.unreserved[node] = self.infos[node].unreserved_gpus();
        self.version += 1;
    }

    fn each_set(&mut self, usage_id: UsageId, visit: impl Fn(&mut NodeInfo, usize)) {
        for at in 0..self.workloads[usage_id].nodes.len() {
            let node = self.workloads[usage_id].nodes[at];
            let info = &mut self.infos[node];
            for index in 0..info.sets.len() {
                if info.sets[index].usage_id() == Some(usage_id) {
                    visit(info, index);
                }
            }
            self.refile(node);
        }
    }

    /// Changes a pod set's usage, which exists for as long as it has slots or pods.
    fn edit<T>(&mut self, node: NodeId, member: Member, edit: impl FnOnce(&mut PodSetUsage) -> T) -> T {
        let usage_id = member.as_ref().map(|member| member.0);
        let info = &mut self.infos[node];
        let is_here = |info: &NodeInfo| info.sets.iter().any(|set| set.usage_id() == usage_id);
        let was_here = is_here(info);
        let index = info.sets.iter().position(|set| set.member == member).unwrap_or_else(|| {
            let outlook = usage_id.map(|id| self.workloads[id].outlook).unwrap_or_default();
            info.sets.push(PodSetUsage { member, slot: Arc::default(), slots: 0, pods: Vec::new(), outlook });
            info.sets.len() - 1
        });
        let result = info.edit_set(index, edit);
        if info.sets[index].slots == 0 && info.sets[index].pods.is_empty() {
            info.sets.remove(index);
        }
        if let Some(usage_id) = usage_id {
            let entry = &mut self.workloads[usage_id];
            match (was_here, is_here(info)) {
                (false, true) => entry.nodes.push(node),
                (true, false) => entry.nodes.retain(|other| *other != node),
                _ => {}
            }
            if entry.nodes.is_empty() && entry.holder.is_none() {
                self.workloads.remove(usage_id);
            }
        }
        self.refile(node);
        result
    }

    fn refile(&mut self, node: NodeId) {
        let info = &self.infos[node];
        self.by_free.file(node, info.open.then(|| info.gpus()));
        self.version += 1;
    }
}

/// Whether kube-scheduler evicts a spare pod for this. It does only on the node that it is looking at.
fn gives_way(resource: Resource) -> bool {
    resource.is_limited() || resource.opposite().is_some()
}

/// What a pod is charged, and what it holds only until a gang needs it.
fn split(pod: &Occupant, whole: Footprint) -> (Footprint, Option<Spare>) {
    let Some(priority) = pod.spare else { return (whole, None) };
    let yielded = |resource: Resource| gives_way(resource) && !resource.is_device();
    let spare = Spare { uid: pod.uid.clone(), priority, pod: whole.replacing(|it| !yielded(it), []) };
    (whole.replacing(yielded, []), Some(spare))
}
