//! One node's ledger: used = every pod on it + every slot that no pod fills.

use std::sync::Arc;

use super::devices::Devices;
use crate::model::{Amount, Name, Node, Time};
use crate::scheduler::base::{
    Change, Footprint, NodeId, ONE, Presence, Resource, Seniority, Stay, Table, Tense, UsageId, View,
    times_in,
};

/// What a node has of each resource that is not limited: more than its pods can ever take.
const MARKS: Amount = Amount::from_units(1 << 60);

pub type NodeTable = Table<NodeId, Name, NodeInfo>;

/// A node that is known, or only named by a pod or a placement.
#[derive(Default)]
pub struct NodeInfo {
    pub resources: Vec<FreeResource>,
    pub bookings: Vec<Booking>,
    /// Oldest first.
    pub sets: Vec<PodSetUsage>,
    pub open: bool,
    pub spec: Option<Box<Node>>,
    pub devices: Option<Box<Devices>>,
    /// By CSI driver.
    pub attach_limits: Box<[(Name, u32)]>,
    pub spares: Vec<Spare>,
}

/// What a pod that only keeps the node warm would give up. It is in no figure of the ledger.
#[derive(PartialEq)]
pub struct Spare {
    pub uid: Name,
    pub priority: i32,
    pub pod: Footprint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeResource {
    pub resource: Resource,
    pub allocatable: Amount,
    /// What is free. Negative if the node is overbooked.
    pub now: Amount,
    pub later: Amount,
}

/// A workload and one of its pod sets, or no workload.
pub type Member = Option<(UsageId, Name)>;

/// The slots and pods of one pod set on this node, or the pods that belong to no workload.
pub struct PodSetUsage {
    pub member: Member,
    pub slot: Arc<Footprint>,
    pub slots: u32,
    /// Sorted by UID, so that which pods fill the slots does not depend on the order of events.
    pub pods: Vec<(Name, Footprint)>,
    pub outlook: Outlook,
}

/// When a workload will be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlook {
    /// It is not counted in *later*.
    pub leaving: bool,
    /// It is certain to be gone, or can be evicted, by this time.
    pub until: Time,
}

impl Default for Outlook {
    fn default() -> Self {
        Self { leaving: false, until: Time::MAX_UTC }
    }
}

/// Slots that a reservation keeps on this node.
pub struct Booking {
    pub seniority: Seniority,
    pub start: Option<Time>,
    pub slot: Arc<Footprint>,
    pub slots: u32,
    pub suspended: bool,
}

impl PodSetUsage {
    pub fn usage_id(&self) -> Option<UsageId> {
        self.member.as_ref().map(|member| member.0)
    }

    pub fn unfilled(&self) -> u32 {
        self.slots.saturating_sub(self.pods.len() as u32)
    }

    /// The slots that are charged for a resource. One that stands for what a pod will be given is charged
    /// only until the pod has it.
    pub fn charged_slots(&self, resource: Resource) -> u32 {
        match resource {
            _ if matches!(resource, Resource::Claims(_)) || resource == Resource::DEVICE_GPUS => {
                let served = self.pods.iter().filter(|(_, pod)| pod.devices().next().is_some());
                self.slots.saturating_sub(served.count() as u32)
            }
            Resource::NewVolumes(_) => self.unfilled(),
            _ => self.slots,
        }
    }

    /// Whether what a pod has is charged as part of its slot. Its devices never are: its claims' templates may
    /// have changed since.
    fn covers(&self, pod: usize, resource: Resource) -> bool {
        pod < self.slots as usize && resource != Resource::DEVICE_GPUS
    }

    /// A pod in a slot is charged the larger of the two.
    pub fn charge(&self, resource: Resource) -> Amount {
        let slot = self.slot.get(resource);
        let covered = |at: usize| if self.covers(at, resource) { slot } else { Amount::ZERO };
        let beyond = self.pods.iter().enumerate().map(|(at, (_, pod))| pod.get(resource) - covered(at));
        slot * self.charged_slots(resource) + beyond.map(|amount| amount.max(Amount::ZERO)).sum()
    }

    /// The same for each resource, in pieces.
    pub fn charges(&self, mut charge: impl FnMut(Resource, Amount)) {
        for (resource, amount) in self.slot.iter() {
            if let slots @ 1.. = self.charged_slots(resource) {
                charge(resource, amount * slots);
            }
        }
        for (at, (_, pod)) in self.pods.iter().enumerate() {
            for (resource, amount) in pod.iter() {
                let covered = if self.covers(at, resource) { self.slot.get(resource) } else { Amount::ZERO };
                if amount > covered {
                    charge(resource, amount - covered);
                }
            }
        }
    }
}

impl FreeResource {
    pub fn full(resource: Resource, allocatable: Amount) -> Self {
        Self { resource, allocatable, now: allocatable, later: allocatable }
    }

    pub fn unlisted(resource: Resource) -> Self {
        let allocatable = match resource {
            Resource::Gpu(_) | Resource::Plain(_) => Amount::ZERO,
            Resource::Port(_) => ONE,
            _ => MARKS,
        };
        Self::full(resource, allocatable)
    }
}

/// Charges `amount`, which may be negative. Entries that say nothing are dropped.
pub fn charge_resource(resources: &mut Vec<FreeResource>, resource: Resource, amount: Amount, at: Presence) {
    let index = resources.iter().position(|entry| entry.resource == resource).unwrap_or_else(|| {
        resources.push(FreeResource::unlisted(resource));
        resources.len() - 1
    });
    let entry = &mut resources[index];
    if at.now {
        entry.now -= amount;
    }
    if at.later {
        entry.later -= amount;
    }
    if *entry == FreeResource::unlisted(resource) {
        resources.remove(index);
    }
}

impl NodeInfo {
    #[inline]
    pub fn resource_of(&self, resource: Resource) -> FreeResource {
        let listed = self.resources.iter().find(|entry| entry.resource == resource);
        listed.copied().unwrap_or_else(|| FreeResource::unlisted(resource))
    }

    /// Whether the pod would fit if nothing else were here.
    pub fn is_large_enough(&self, pod: &Footprint) -> bool {
        pod.iter().all(|(resource, needed)| self.resource_of(resource).allocatable >= needed)
    }

    pub(super) fn pods_of(&self, member: &Member) -> &[(Name, Footprint)] {
        self.sets.iter().find(|set| set.member == *member).map_or(&[], |set| &set.pods)
    }

    pub(super) fn edit_set<T>(&mut self, index: usize, edit: impl FnOnce(&mut PodSetUsage) -> T) -> T {
        self.count_set(index, Change::Remove);
        let result = edit(&mut self.sets[index]);
        self.count_set(index, Change::Add);
        result
    }

    /// Only *later* depends on the outlook. What-ifs spend most of their time here.
    pub(super) fn set_outlook(&mut self, index: usize, outlook: Outlook) {
        let Self { resources, sets, .. } = self;
        if std::mem::replace(&mut sets[index].outlook, outlook).leaving != outlook.leaving {
            let change = if outlook.leaving { Change::Remove } else { Change::Add };
            sets[index].charges(|resource, amount| {
                charge_resource(resources, resource, change.of(amount), Presence::LATER)
            });
        }
    }

    pub(super) fn count_set(&mut self, index: usize, change: Change) {
        let Self { resources, sets, .. } = self;
        let at = Presence::held(sets[index].outlook.leaving);
        sets[index].charges(|resource, amount| charge_resource(resources, resource, change.of(amount), at));
    }

    pub fn free(&self, resource: Resource, view: &View) -> Amount {
        let resources = self.resource_of(resource);
        let reserved = || self.booked(resource, view).max(Amount::ZERO);
        let later = || {
            let unreserved = self.bookings.is_empty() || !view.heeds_reservations();
            if unreserved { resources.later } else { resources.later - reserved() }
        };
        match view.tense {
            Tense::Both => resources.now.min(later()),
            Tense::Later => later(),
            Tense::Now => resources.now,
            Tense::Empty if view.stay == Stay::Planning => resources.allocatable - reserved(),
            Tense::Empty => resources.allocatable,
        }
    }

    /// How many pods with a mark are sure to be here, and how many may be.
    pub fn marked(&self, mark: Resource, view: &View) -> (u32, u32) {
        let FreeResource { now, later, .. } = self.resource_of(mark);
        let untaken = match view.tense {
            Tense::Both => now.max(later),
            Tense::Later => later,
            Tense::Now => now,
            Tense::Empty => MARKS,
        };
        (times_in(MARKS - untaken, ONE), times_in(MARKS - self.free(mark, view), ONE))
    }

    /// What reservations need of the free room: all they keep, less what ends before they start.
    pub(super) fn booked(&self, resource: Resource, view: &View) -> Amount {
        let counts =
            |booking: &&Booking| !booking.suspended && !view.ignores(booking.seniority, view.as_reserved);
        let counted = || self.bookings.iter().filter(counts);
        // An unknown start sorts first, and nothing is sure to end before it.
        let Some(first) = counted().map(|booking| booking.start).filter(|start| !view.passes(*start)).min()
        else {
            return Amount::ZERO;
        };
        let mut kept: Amount = counted().map(|booking| booking.slot.get(resource) * booking.slots).sum();
        if let Some(start) = first.filter(|_| view.stay != Stay::Planning) {
            for set in self.sets.iter().filter(|t| !t.outlook.leaving && t.outlook.until <= start) {
                kept -= set.charge(resource);
            }
        }
        kept
    }

    /// How many such pods fit, beside `taken` of each resource, if they needed no devices or volumes.
    pub fn capacity(&self, pod: &Footprint, view: &View, taken: impl Fn(Resource) -> Amount) -> u32 {
        let mut pods = if self.open { u32::MAX } else { 0 };
        for (resource, each) in pod.iter() {
            if pods == 0 {
                break;
            }
            if !resource.is_limited() {
                if resource.opposite().is_some_and(|mark| self.free(mark, view) - taken(mark) < MARKS) {
                    return 0;
                }
                continue;
            }
            let free = self.free(resource, view) - taken(resource);
            if pods == u32::MAX || free < each * pods {
                pods = pods.min(times_in(free, each));
            }
        }
        pods
    }

    /// Those that count its GPUs, each GPU once.
    pub fn gpu_resources(&self) -> impl Iterator<Item = &FreeResource> {
        let aliases = self.devices.as_ref().map_or(&[][..], |devices| &devices.stand_for);
        self.resources.iter().filter(|entry| entry.resource.is_gpu() && !aliases.contains(&entry.resource))
    }

    /// Its GPUs: all of them, and those that are free later.
    pub fn gpus(&self) -> (Amount, Amount) {
        self.gpu_resources().fold((Amount::ZERO, Amount::ZERO), |(all, free), entry| {
            (all + entry.allocatable, free + entry.later.max(Amount::ZERO))
        })
    }

    /// Its GPUs that no reservation keeps, under every name that they have.
    pub fn unreserved_gpus(&self) -> Amount {
        let planning = View::new(Tense::Empty, Stay::Planning);
        let gpus = self.resources.iter().filter(|entry| entry.resource.is_gpu());
        gpus.map(|entry| self.free(entry.resource, &planning).max(Amount::ZERO)).sum()
    }

    /// The pod sets whose unfilled slots must yield: to a pod that repels them or has their devices, or
    /// because the node is overbooked. There the newest yields first.
    pub fn crowded_out(&self) -> Vec<usize> {
        let is_repelled = |&index: &usize| {
            let set = &self.sets[index];
            let others = self.sets.iter().filter(|other| other.usage_id() != set.usage_id());
            let mut repelling = others.flat_map(|other| &other.pods).map(|(_, pod)| set.slot.repels(pod));
            set.unfilled() > 0
                && ((set.slot.marks().next().is_some() && repelling.any(|repels| repels))
                    || self.lacks_devices(&set.slot, set.unfilled()))
        };
        let mut yielding: Vec<_> = (0..self.sets.len()).filter(is_repelled).collect();
        if self.resources.iter().all(|entry| entry.now >= Amount::ZERO) {
            return yielding;
        }
        let mut resources = self.resources.clone();
        // Such a claim may be that of a slot's own pod, which is about to be bound.
        for (claim, at) in self.devices.iter().flat_map(|devices| &devices.unowned) {
            claim
                .iter()
                .for_each(|(it, amount)| charge_resource(&mut resources, it, Change::Remove.of(amount), *at));
        }
        for (index, set) in self.sets.iter().enumerate().rev() {
            let over = |entry: &FreeResource| {
                entry.now < Amount::ZERO && set.slot.get(entry.resource) > Amount::ZERO
            };
            if set.unfilled() > 0 && resources.iter().any(over) {
                yielding.push(index);
                let freed = |resource| set.slot.get(resource) * set.unfilled();
                resources.iter_mut().for_each(|entry| entry.now += freed(entry.resource));
            }
        }
        yielding
    }
}
