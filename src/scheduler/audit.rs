//! Recounts the ledgers from the workloads and pods, to catch a running total that has drifted.

use std::collections::BTreeMap;

use super::Scheduler;
use super::queues::Totals;
use super::table::{Id, LocalId, NodeId, OwnerId};
use super::units::{Cell, Resource};
use super::view::Change;
use crate::model::{Amount, NodeAssignment};

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

impl Scheduler {
    /// Returns the first difference between the ledgers and a count from scratch.
    pub fn audit(&self) -> Result<(), String> {
        self.audit_workloads()?;
        self.audit_totals()?;
        self.audit_nodes()?;
        if self.config.stale { Ok(()) } else { self.audit_quota() }
    }

    fn audit_workloads(&self) -> Result<(), String> {
        for (id, name, job) in self.jobs.iter() {
            let waits = job
                .class
                .and_then(|class| self.classes.get(class))
                .is_some_and(|c| c.members.contains(&job.turn));
            ensure(waits != job.held.is_some(), || format!("{} must either wait or hold quota", name.0))?;
            let Some(held) = &job.held else { continue };
            ensure(self.promise_to(id).is_none(), || format!("{} holds quota and is promised more", name.0))?;
            for assignment in &held.holding.admission.assignments {
                let ((Some(_), needed), NodeAssignment::Placed(placement)) =
                    (job.needs(assignment), &assignment.node_assignment)
                else {
                    continue;
                };
                let placed = placement.iter().map(|slot| u64::from(slot.1)).sum::<u64>().min(needed.into());
                let nodes = self.room.workload_usages[held.usage_id].nodes.iter();
                let slots: u64 = nodes
                    .map(|&n| u64::from(self.room.placed(held.usage_id, &assignment.pod_set, n).1))
                    .sum();
                ensure(slots == placed, || format!("{} has {slots} slots for {placed} pods", name.0))?;
            }
        }
        Ok(())
    }

    fn audit_totals(&self) -> Result<(), String> {
        let (mut queues, mut locals) =
            (BTreeMap::<OwnerId, Totals>::new(), BTreeMap::<LocalId, Totals>::new());
        let mut waiting = BTreeMap::<LocalId, (u32, u32)>::new();
        for (.., job) in self.jobs.iter() {
            let Some(held) = &job.held else {
                let counts = waiting.entry(job.local).or_default();
                *counts = (counts.0 + 1, counts.1 + u32::from(job.told.is_some_and(|kind| kind.tried)));
                continue;
            };
            queues.entry(held.queue).or_default().count(&held.charge, held.is_admitted(), Change::Add);
            locals.entry(job.local).or_default().count(&held.charge, held.is_admitted(), Change::Add);
        }
        for (id, name, queue) in self.queues.iter() {
            ensure(queue.totals == queues.remove(&id).unwrap_or_default(), || {
                format!("ClusterQueue {name} is miscounted")
            })?;
        }
        self.locals.iter().try_for_each(|(id, name, local)| {
            let agrees = local.totals == locals.remove(&id).unwrap_or_default()
                && (local.pending, local.inadmissible) == waiting.remove(&id).unwrap_or_default();
            ensure(agrees, || format!("LocalQueue {}/{} is miscounted", name.namespace, name.name))
        })
    }

    fn audit_nodes(&self) -> Result<(), String> {
        let mut used = BTreeMap::<(NodeId, Resource), (Amount, Amount)>::new();
        for slots in self.nominations.values().flat_map(|nomination| nomination.plan.slots()) {
            slots.pod.iter().for_each(|(resource, each)| {
                used.entry((slots.node, resource)).or_default().1 += each * slots.count
            });
        }
        let mut booked = self
            .reservations
            .iter()
            .map(|(_, reservation)| reservation.plan.slots().count() as i64)
            .sum::<i64>();
        for (id, name, node_info) in self.room.node_infos.iter() {
            booked -= node_info.bookings.iter().filter(|booking| !booking.suspended).count() as i64;
            for set_usage in &node_info.set_usages {
                let job = set_usage
                    .usage_id()
                    .and_then(|usage_id| self.jobs.find(self.room.workload_usages.key(usage_id)));
                let outlook = job.and_then(|job| self.jobs[job].held.as_ref()).map(|held| held.outlook);
                let orphaned = outlook.is_none() && set_usage.slots > 0;
                ensure(!orphaned && set_usage.outlook == outlook.unwrap_or_default(), || {
                    format!("node {name} has a stale tenant")
                })?;
                set_usage.charges(|resource, amount| {
                    let (now, later) = used.entry((id, resource)).or_default();
                    (*now, *later) = (*now + amount, *later + amount * u32::from(!set_usage.outlook.leaving));
                });
            }
            for resources in &node_info.resources {
                let counted = used.remove(&(id, resources.resource)).unwrap_or_default();
                ensure(
                    counted
                        == (resources.allocatable - resources.now, resources.allocatable - resources.later),
                    || format!("node {name} has miscounted {}", self.units.resource_name(resources.resource)),
                )?;
            }
        }
        ensure(used.is_empty(), || "a node's books lack a resource that is in use".into())?;
        ensure(booked == 0, || "the nodes' bookings are not those of the reservations".into())
    }

    fn audit_quota(&self) -> Result<(), String> {
        let mut used = BTreeMap::<(OwnerId, Cell), (Amount, Amount)>::new();
        let held = self.jobs.iter().filter_map(|(.., job)| job.held.as_ref());
        let held = held.map(|held| (held.queue, &held.charge, true, !held.outlook.leaving));
        let nominated = self
            .nominations
            .values()
            .map(|nomination| (nomination.plan.queue, &nomination.plan.choice.charge, false, true));
        for (queue, charge, now, later) in held.chain(nominated) {
            for (cell, amount) in charge.iter() {
                let sum = used.entry((queue, cell)).or_default();
                *sum = (sum.0 + amount * u32::from(now), sum.1 + amount * u32::from(later));
            }
        }
        for (at, owner) in self.ledger.owners().iter().enumerate() {
            for account in &owner.accounts {
                let mut counted = used.remove(&(OwnerId::new(at), account.cell)).unwrap_or_default();
                for child in
                    owner.children.iter().filter_map(|&child| self.ledger[child].account(account.cell))
                {
                    counted.0 += (child.now - child.guaranteed).max(Amount::ZERO);
                    counted.1 += (child.later - child.guaranteed).max(Amount::ZERO);
                }
                ensure(counted == (account.now, account.later), || {
                    format!("the quota of {} is miscounted", self.units.resource_name(account.cell.resource))
                })?;
            }
        }
        ensure(used.is_empty(), || "the quota ledger lacks an account that is in use".into())
    }
}
