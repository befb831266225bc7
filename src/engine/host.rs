//! One node's books: used = every pod on it + every slot that no pod fills.

use std::sync::Arc;

use super::table::PartyId;
use super::units::{Footprint, ONE, Resource, times_in};
use super::view::{Change, Presence, Seniority, Stay, Tense, View};
use crate::model::{Amount, Name, Node, Time};

/// What a node has of each mark of anti-affinity: more than its pods can ever take.
const MARKS: Amount = Amount::from_units(1 << 60);

/// A node that is known, or only named by a pod or a placement.
#[derive(Default)]
pub struct Host {
    pub stock: Vec<Stock>,
    pub bookings: Vec<Booking>,
    /// Oldest first.
    pub tenants: Vec<Tenant>,
    pub open: bool,
    pub spec: Option<Box<Node>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stock {
    pub resource: Resource,
    pub allocatable: Amount,
    /// What is free. Negative if the node is overbooked.
    pub now: Amount,
    pub later: Amount,
}

/// The slots and pods of one pod set on this node, or the pods that belong to no workload.
pub struct Tenant {
    pub member: Option<(PartyId, Name)>,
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

impl Tenant {
    pub fn party(&self) -> Option<PartyId> {
        self.member.as_ref().map(|member| member.0)
    }

    pub fn unfilled(&self) -> u32 {
        self.slots.saturating_sub(self.pods.len() as u32)
    }

    /// A pod in a slot is charged the larger of the two, for each resource.
    pub fn charges(&self, mut charge: impl FnMut(Resource, Amount)) {
        if self.slots > 0 {
            self.slot.iter().for_each(|(resource, amount)| charge(resource, amount * self.slots));
        }
        for (at, (_, pod)) in self.pods.iter().enumerate() {
            for (resource, amount) in pod.iter() {
                let covered = if at < self.slots as usize { self.slot.get(resource) } else { Amount::ZERO };
                if amount > covered {
                    charge(resource, amount - covered);
                }
            }
        }
    }
}

impl Stock {
    pub fn full(resource: Resource, allocatable: Amount) -> Self {
        Self { resource, allocatable, now: allocatable, later: allocatable }
    }

    pub fn unlisted(resource: Resource) -> Self {
        let allocatable = match resource {
            Resource::Gpu(_) | Resource::Plain(_) => Amount::ZERO,
            Resource::Port(_) => ONE,
            Resource::Avoids(_) | Resource::Selected(_) => MARKS,
        };
        Self::full(resource, allocatable)
    }
}

/// Charges `amount`, which may be negative. Entries that say nothing are dropped.
pub fn take(stock: &mut Vec<Stock>, resource: Resource, amount: Amount, at: Presence) {
    let index = stock.iter().position(|entry| entry.resource == resource).unwrap_or_else(|| {
        stock.push(Stock::unlisted(resource));
        stock.len() - 1
    });
    let entry = &mut stock[index];
    if at.now {
        entry.now -= amount;
    }
    if at.later {
        entry.later -= amount;
    }
    if *entry == Stock::unlisted(resource) {
        stock.remove(index);
    }
}

impl Host {
    pub fn stock_of(&self, resource: Resource) -> Stock {
        let listed = self.stock.iter().find(|entry| entry.resource == resource);
        listed.copied().unwrap_or_else(|| Stock::unlisted(resource))
    }

    pub fn count_tenant(&mut self, index: usize, change: Change) {
        let Self { stock, tenants, .. } = self;
        let at = Presence::held(tenants[index].outlook.leaving);
        tenants[index].charges(|resource, amount| take(stock, resource, change.of(amount), at));
    }

    pub fn free(&self, resource: Resource, view: &View) -> Amount {
        let stock = self.stock_of(resource);
        let later = || {
            let unreserved = self.bookings.is_empty() || !view.heeds_reservations();
            if unreserved { stock.later } else { stock.later - self.reserved(resource, view) }
        };
        match view.tense {
            Tense::Both => stock.now.min(later()),
            Tense::Later => later(),
            Tense::Now => stock.now,
            Tense::Empty if view.stay == Stay::Planning => stock.allocatable - self.reserved(resource, view),
            Tense::Empty => stock.allocatable,
        }
    }

    /// What reservations need of the free room: all they keep, less what ends before they start.
    fn reserved(&self, resource: Resource, view: &View) -> Amount {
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
            for tenant in self.tenants.iter().filter(|t| !t.outlook.leaving && t.outlook.until <= start) {
                tenant.charges(|used, amount| kept -= if used == resource { amount } else { Amount::ZERO });
            }
        }
        kept.max(Amount::ZERO)
    }

    /// How many such pods fit, beside `taken` of each resource.
    pub fn capacity(&self, pod: &Footprint, view: &View, taken: impl Fn(Resource) -> Amount) -> u32 {
        let mut pods = if self.open { u32::MAX } else { 0 };
        for (resource, each) in pod.iter() {
            if pods == 0 {
                break;
            }
            if let Some(opposite) = resource.opposite() {
                if self.free(opposite, view) - taken(opposite) < MARKS {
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

    /// Its GPUs: all of them, and those that are free later.
    pub fn gpus(&self) -> (Amount, Amount) {
        let gpus = self.stock.iter().filter(|entry| entry.resource.is_gpu());
        gpus.fold((Amount::ZERO, Amount::ZERO), |(all, free), entry| {
            (all + entry.allocatable, free + entry.later.max(Amount::ZERO))
        })
    }

    /// The tenants whose unfilled slots must yield, to a pod that repels them or because the node is
    /// overbooked. There the newest yields first.
    pub fn crowded_out(&self) -> Vec<usize> {
        let is_repelled = |&index: &usize| {
            let tenant = &self.tenants[index];
            let others = self.tenants.iter().filter(|other| other.party() != tenant.party());
            tenant.unfilled() > 0
                && tenant.slot.marks().next().is_some()
                && others.flat_map(|other| &other.pods).any(|(_, pod)| tenant.slot.repels(pod))
        };
        let mut yielding: Vec<_> = (0..self.tenants.len()).filter(is_repelled).collect();
        if self.stock.iter().all(|entry| entry.now >= Amount::ZERO) {
            return yielding;
        }
        let mut stock = self.stock.clone();
        for (index, tenant) in self.tenants.iter().enumerate().rev() {
            let over =
                |entry: &Stock| entry.now < Amount::ZERO && tenant.slot.get(entry.resource) > Amount::ZERO;
            if tenant.unfilled() > 0 && stock.iter().any(over) {
                yielding.push(index);
                stock
                    .iter_mut()
                    .for_each(|entry| entry.now += tenant.slot.get(entry.resource) * tenant.unfilled());
            }
        }
        yielding
    }
}
