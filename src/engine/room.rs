//! The node ledger: every node's books, who sits where, and what has changed.
//!
//! Pods, slots and nodes may arrive in any order. The books depend only on which of them exist.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::host::{self, Booking, Host, Outlook, Stock, Tenant};
use super::shelves::Shelves;
use super::table::{Id, NodeId, PartyId, Table};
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
pub struct Party {
    pub nodes: Vec<NodeId>,
    outlook: Outlook,
    held: bool,
}

/// Where a pod is in the books.
struct Resident {
    node: NodeId,
    member: Option<(PartyId, Name)>,
    identity: Option<Arc<PodIdentity>>,
}

#[derive(Default)]
pub struct Room {
    pub hosts: Table<NodeId, Name, Host>,
    pub parties: Table<PartyId, WorkloadId, Party>,
    pods: FxHashMap<Name, Resident>,
    by_free: Shelves,
    by_size: Shelves,
    /// Nodes that exist and take no new pods.
    pub closed: FixedBitSet,
    /// Nodes that may have more room than before.
    pub grown: Vec<NodeId>,
    /// Nodes whose unfilled slots may have broken.
    pub disturbed: Vec<NodeId>,
    /// Counts changes, so that what was worked out from the books can be kept until the next.
    pub version: u64,
}

impl Room {
    pub fn shelves(&self, tense: Tense) -> &Shelves {
        if matches!(tense, Tense::Both | Tense::Later) { &self.by_free } else { &self.by_size }
    }

    pub fn node(&mut self, name: &Name) -> NodeId {
        self.hosts.intern(name, Host::default)
    }

    pub fn set_node(&mut self, id: NodeId, node: Option<Node>, units: &mut Units) {
        let host = &mut self.hosts[id];
        let listed = node.iter().flat_map(|node| node.allocatable.iter());
        let mut stock: Vec<_> =
            listed.map(|(name, all)| Stock::full(units.resource(name), supply(all))).collect();
        stock.retain(|entry| *entry != Stock::unlisted(entry.resource));
        stock.sort_unstable_by_key(|entry| entry.resource);
        for old in &host.stock {
            let now = Presence { now: true, later: false };
            host::take(&mut stock, old.resource, old.allocatable - old.now, now);
            host::take(&mut stock, old.resource, old.allocatable - old.later, Presence::LATER);
        }
        host.stock = stock;
        host.open = node.as_ref().is_some_and(|node| node.open);
        self.closed.grow(id.index() + 1);
        self.closed.set(id.index(), node.is_some() && !host.open);
        host.spec = node.map(Box::new);
        let (gpus, _) = host.gpus();
        self.by_size.file(id, host.open.then_some((gpus, gpus)));
        self.refile(id);
        self.grown.push(id);
        self.disturbed.push(id);
    }

    /// Forgets nodes that are gone and that nothing names any more.
    pub fn forget_absent_nodes(&mut self) {
        for id in self.hosts.ids() {
            let host = &self.hosts[id];
            if host.spec.is_none()
                && host.stock.is_empty()
                && host.tenants.is_empty()
                && host.bookings.is_empty()
            {
                self.hosts.remove(id);
            }
        }
        let Self { hosts, grown, disturbed, .. } = self;
        [grown, disturbed].into_iter().for_each(|nodes| nodes.retain(|&node| hosts.get(node).is_some()));
    }

    /// The books do not change when a pod just fills its slot.
    pub fn add_pod(&mut self, pod: &Occupant, footprint: Footprint) {
        let node = self.node(&pod.node);
        let member_of = |room: &mut Self| {
            pod.member_of.as_ref().map(|(id, set)| (room.parties.intern(id, Party::default), set.clone()))
        };
        let member = member_of(self);
        let tenant = self.hosts[node].tenants.iter().find(|tenant| tenant.member == member);
        if tenant
            .is_some_and(|tenant| tenant.pods.iter().any(|(uid, had)| *uid == pod.uid && *had == footprint))
        {
            self.pods
                .get_mut(&pod.uid)
                .into_iter()
                .for_each(|known| known.identity.clone_from(&pod.identity));
            return;
        }
        self.remove_pod(&pod.uid);
        // Removing the pod's earlier record may have removed its party.
        let member = member_of(self);
        self.pods.insert(
            pod.uid.clone(),
            Resident { node, member: member.clone(), identity: pod.identity.clone() },
        );
        let changed = self.edit(node, member, |tenant| {
            let at = tenant.pods.partition_point(|(uid, _)| *uid < pod.uid);
            let fills = tenant.unfilled() > 0 && tenant.slot.covers(&footprint);
            tenant.pods.insert(at, (pod.uid.clone(), footprint));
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
        let (node, tenants) = (*node, &self.hosts[*node].tenants);
        let pods =
            tenants.iter().find(|tenant| tenant.member == *member).map_or(&[][..], |tenant| &tenant.pods);
        let Ok(at) = pods.binary_search_by(|pod| pod.0.cmp(uid)) else { return };
        if !pods[at].1.marks().eq(marks.iter().copied()) {
            self.edit(node, member.clone(), |tenant| tenant.pods[at].1 = tenant.pods[at].1.with_marks(marks));
            self.grown.push(node);
            self.disturbed.push(node);
        }
    }

    /// Returns whose pod it was.
    pub fn remove_pod(&mut self, uid: &Name) -> Option<WorkloadId> {
        let Resident { node, member, .. } = self.pods.remove(uid)?;
        let workload = member.as_ref().map(|member| self.parties.key(member.0).clone());
        let changed = self.edit(node, member, |tenant| {
            let Some(at) = tenant.pods.iter().position(|pod| pod.0 == *uid) else { return false };
            let (_, footprint) = tenant.pods.remove(at);
            tenant.unfilled() == 0 || !tenant.slot.covers(&footprint)
        });
        if changed {
            self.grown.push(node);
        }
        self.disturbed.push(node);
        workload
    }

    /// The party of a workload that holds quota. It lasts until `release`.
    pub fn hold(&mut self, workload: &WorkloadId) -> PartyId {
        let party = self.parties.intern(workload, Party::default);
        self.parties[party].held = true;
        party
    }

    pub fn set_slots(&mut self, party: PartyId, set: &Name, slots: &Slots) {
        self.edit(slots.node, Some((party, set.clone())), |tenant| {
            (tenant.slot, tenant.slots) = (slots.pod.clone(), slots.count);
        });
    }

    /// How many pods and slots a pod set has on a node.
    pub fn seated(&self, party: PartyId, set: &Name, node: NodeId) -> (u32, u32) {
        let is_it = |tenant: &&Tenant| tenant.member.as_ref().is_some_and(|m| m.0 == party && m.1 == *set);
        self.hosts[node]
            .tenants
            .iter()
            .find(is_it)
            .map_or((0, 0), |tenant| (tenant.pods.len() as u32, tenant.slots))
    }

    /// Closes its slots. Its pods stay charged.
    pub fn release(&mut self, party: PartyId) {
        let mut nodes = std::mem::take(&mut self.parties[party].nodes);
        self.grown.extend(&nodes);
        nodes.retain(|&node| {
            self.edit_party(node, party, |tenant| (tenant.slots, tenant.outlook) = (0, Outlook::default()));
            let tenants = &mut self.hosts[node].tenants;
            tenants.retain(|tenant| tenant.slots > 0 || !tenant.pods.is_empty());
            tenants.iter().any(|tenant| tenant.party() == Some(party))
        });
        if nodes.is_empty() {
            self.parties.remove(party);
        } else {
            self.parties[party] = Party { nodes, ..Party::default() };
        }
    }

    pub fn set_outlook(&mut self, party: PartyId, outlook: Outlook) {
        self.parties[party].outlook = outlook;
        for at in 0..self.parties[party].nodes.len() {
            self.edit_party(self.parties[party].nodes[at], party, |tenant| tenant.outlook = outlook);
        }
    }

    /// Takes a party's slots and pods out of the books, or puts them back.
    pub fn count_party(&mut self, party: PartyId, change: Change) {
        for at in 0..self.parties[party].nodes.len() {
            let node = self.parties[party].nodes[at];
            let host = &mut self.hosts[node];
            for index in 0..host.tenants.len() {
                if host.tenants[index].party() == Some(party) {
                    host.count_tenant(index, change);
                }
            }
            self.refile(node);
        }
    }

    pub fn count_claim(&mut self, slots: &Slots, change: Change) {
        for (resource, amount) in slots.pod.iter() {
            host::take(
                &mut self.hosts[slots.node].stock,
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
        self.hosts[slots.node].bookings.push(booking);
        self.version += 1;
    }

    pub fn suspend(&mut self, node: NodeId, seniority: Seniority, suspended: bool) {
        let own = self.hosts[node].bookings.iter_mut().filter(|booking| booking.seniority == seniority);
        own.for_each(|booking| booking.suspended = suspended);
        self.version += 1;
    }

    pub fn unbook(&mut self, node: NodeId, seniority: Seniority) {
        self.hosts[node].bookings.retain(|booking| booking.seniority != seniority);
        self.version += 1;
    }

    fn edit_party(&mut self, node: NodeId, party: PartyId, edit: impl Fn(&mut Tenant)) {
        let host = &mut self.hosts[node];
        for index in 0..host.tenants.len() {
            if host.tenants[index].party() == Some(party) {
                host.count_tenant(index, Change::Remove);
                edit(&mut host.tenants[index]);
                host.count_tenant(index, Change::Add);
            }
        }
        self.refile(node);
    }

    /// Changes a tenant, which exists for as long as it has slots or pods.
    fn edit<T>(
        &mut self,
        node: NodeId,
        member: Option<(PartyId, Name)>,
        edit: impl FnOnce(&mut Tenant) -> T,
    ) -> T {
        let party = member.as_ref().map(|member| member.0);
        let host = &mut self.hosts[node];
        let is_here = |host: &Host| host.tenants.iter().any(|tenant| tenant.party() == party);
        let was_here = is_here(host);
        let index = host.tenants.iter().position(|tenant| tenant.member == member).unwrap_or_else(|| {
            let outlook = party.map(|party| self.parties[party].outlook).unwrap_or_default();
            host.tenants.push(Tenant { member, slot: Arc::default(), slots: 0, pods: Vec::new(), outlook });
            host.tenants.len() - 1
        });
        host.count_tenant(index, Change::Remove);
        let result = edit(&mut host.tenants[index]);
        host.count_tenant(index, Change::Add);
        if host.tenants[index].slots == 0 && host.tenants[index].pods.is_empty() {
            host.tenants.remove(index);
        }
        if let Some(party) = party {
            let entry = &mut self.parties[party];
            match (was_here, is_here(host)) {
                (false, true) => entry.nodes.push(node),
                (true, false) => entry.nodes.retain(|other| *other != node),
                _ => {}
            }
            if entry.nodes.is_empty() && !entry.held {
                self.parties.remove(party);
            }
        }
        self.refile(node);
        result
    }

    fn refile(&mut self, node: NodeId) {
        let host = &self.hosts[node];
        self.by_free.file(node, host.open.then(|| host.gpus()));
        self.version += 1;
    }
}
