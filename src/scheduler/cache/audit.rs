//! Recounts the ledgers from the workloads and pods, to catch a running total that has drifted.

use std::collections::BTreeMap;

use super::Cache;
use super::request::Plan;
use crate::model::Amount;
use crate::scheduler::base::{Cell, Id, NodeId, OwnerId, Resource};
use crate::scheduler::nodes::{FreeResource, Slots};
use crate::scheduler::quota::Account;

pub fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

impl Cache {
    pub fn audit(&self) -> Result<(), String> {
        ensure(self.workloads.is_indexed(), || "the queues' holders or totals are miscounted".into())?;
        ensure(self.nominations.is_indexed(), || "the queues' nominees are not those nominated".into())?;
        audit_workloads(self)?;
        audit_nodes(self)?;
        if self.config.is_stale() { Ok(()) } else { audit_quota(self) }
    }
}

fn audit_workloads(cache: &Cache) -> Result<(), String> {
    for (key, id, workload) in cache.workloads.iter() {
        let Some(held) = &workload.held else { continue };
        ensure(cache.promise_to(key).is_none(), || format!("{} holds quota and is promised more", id.0))?;
        ensure(cache.nodes.holder(held.usage_id) == Some((key, held.queue)), || {
            format!("the nodes take {} for another, or for another queue's", id.0)
        })?;
        for (set, needed, placement) in workload.placements() {
            let placed = placement.iter().map(|slot| u64::from(slot.1)).sum::<u64>().min(needed.into());
            let slots_on = |&node| u64::from(cache.nodes.placed(held.usage_id, &workload.names[set], node).1);
            let slots: u64 = cache.nodes.used_by(held.usage_id).iter().map(slots_on).sum();
            ensure(slots == placed, || format!("{} has {slots} slots for {placed} pods", id.0))?;
        }
    }
    Ok(())
}

fn audit_nodes(cache: &Cache) -> Result<(), String> {
    let mut used = BTreeMap::<(NodeId, Resource), (Amount, Amount)>::new();
    for Slots { node, pod, count } in cache.nominations.plans().flat_map(Plan::slots) {
        pod.iter().for_each(|(resource, each)| used.entry((node, resource)).or_default().1 += each * count);
    }
    for Slots { node, pod, .. } in cache.gangs().flat_map(|(_, gang)| gang.leaving_slots()) {
        pod.iter().for_each(|(resource, each)| used.entry((node, resource)).or_default().1 -= each);
    }
    let mut booked = cache.reservations.plans().flat_map(Plan::slots).count() as i64;
    for (id, name, info) in cache.nodes.iter() {
        booked -= info.bookings.iter().filter(|booking| !booking.suspended).count() as i64;
        ensure(cache.nodes.unreserved_gpus(id) == info.unreserved_gpus(), || {
            format!("node {name} has miscounted its unreserved GPUs")
        })?;
        for (claim, at) in info.devices.iter().flat_map(|devices| &devices.unowned) {
            for (resource, amount) in claim.iter() {
                let (now, later) = used.entry((id, resource)).or_default();
                (*now, *later) = (*now + amount, *later + amount * u32::from(at.later));
            }
        }
        for set in &info.sets {
            let outlook = cache.holder_of(set).map(|(_, held)| held.outlook);
            let is_current =
                (outlook.is_some() || set.slots == 0) && set.outlook == outlook.unwrap_or_default();
            ensure(is_current, || format!("node {name} has a stale pod set"))?;
            set.charges(|resource, amount| {
                let (now, later) = used.entry((id, resource)).or_default();
                (*now, *later) = (*now + amount, *later + amount * u32::from(!set.outlook.leaving));
            });
        }
        for &FreeResource { resource, allocatable, now, later } in &info.resources {
            let agrees =
                used.remove(&(id, resource)).unwrap_or_default() == (allocatable - now, allocatable - later);
            ensure(agrees, || format!("node {name} has miscounted {}", cache.units.resource_name(resource)))?;
        }
    }
    ensure(used.values().all(|sums| *sums == Default::default()), || {
        "a node's ledger lacks a resource that is in use".into()
    })?;
    ensure(booked == 0, || "the nodes' bookings are not those of the reservations".into())
}

fn audit_quota(cache: &Cache) -> Result<(), String> {
    let mut used = BTreeMap::<(OwnerId, Cell), (Amount, Amount)>::new();
    let held = cache.workloads.iter().filter_map(|(.., workload)| workload.held.as_ref());
    let held = held.map(|held| (held.queue, &held.charge, true, !held.outlook.leaving));
    let nominated = cache.nominations.plans().map(|plan| (plan.queue, &plan.choice.charge, false, true));
    for (queue, charge, now, later) in held.chain(nominated) {
        for (cell, amount) in charge.iter() {
            let sum = used.entry((queue, cell)).or_default();
            *sum = (sum.0 + amount * u32::from(now), sum.1 + amount * u32::from(later));
        }
    }
    for (gang, held) in cache.gangs().filter_map(|(key, gang)| Some((gang, cache[key].held.as_ref()?))) {
        for (cell, amount) in gang.charge(gang.leaving.len() as u32).iter() {
            used.entry((held.queue, cell)).or_default().1 -= amount;
        }
    }
    for (id, owner) in (0..).map(OwnerId::new).map_while(|id| Some((id, cache.ledger.get(id)?))) {
        for &Account { cell, now, later, ended, .. } in &owner.accounts {
            let mut counted = used.remove(&(id, cell)).unwrap_or_default();
            for child in owner.children.iter().filter_map(|&child| cache.ledger[child].account(cell)) {
                counted.0 += (child.now - child.guaranteed).max(Amount::ZERO);
                counted.1 += (child.later - child.guaranteed).max(Amount::ZERO);
            }
            let fault = || format!("the quota of {} is miscounted", cache.units.resource_name(cell.resource));
            ensure(counted == (now, later) && ended == Amount::ZERO, fault)?;
        }
    }
    ensure(used.is_empty(), || "the quota ledger lacks an account that is in use".into())
}
