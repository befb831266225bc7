//! What-ifs. A trial lifts workloads out of *later*, and puts them back when it is dropped.

use std::ops::Deref;

use super::Scheduler;
use super::choice::{Demand, Part};
use super::node_info::Outlook;
use super::placement::Placer;
use super::table::{JobId, NodeId};
use super::view::{Change, Presence, View};

/// Which ledgers a workload is lifted out of.
#[derive(Clone, Copy)]
pub struct Ledgers {
    pub quota: bool,
    pub room: bool,
}

impl Ledgers {
    pub const BOTH: Self = Self { quota: true, room: true };
    pub const QUOTA: Self = Self { quota: true, room: false };
    pub const ROOM: Self = Self { quota: false, room: true };
}

pub struct Trial<'a> {
    scheduler: &'a mut Scheduler,
    lifted: Vec<(JobId, Ledgers)>,
    gauges: Vec<Gauge>,
}

/// How many pods of a part fit, kept up to date so that hopeless placements are not tried.
struct Gauge {
    demand: Demand,
    view: View,
    missing: i64,
}

impl Deref for Trial<'_> {
    type Target = Scheduler;
    fn deref(&self) -> &Scheduler {
        self.scheduler
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        while let Some((job, ledgers)) = self.lifted.pop() {
            self.scheduler.count_later(job, ledgers, Change::Add);
        }
        self.scheduler.ledger.end_what_if();
    }
}

impl Trial<'_> {
    /// Starts counting slots for the parts that have too few. Call it before lifting anything.
    pub fn watch(&mut self, parts: &[Part], view: View) {
        for part in parts {
            let demand = Demand { topology: None, ..part.demand.clone() };
            let found = Placer::new(&self.room, &self.pools, &[], view).count(&demand, part.count);
            if found < part.count {
                self.gauges.push(Gauge { demand, view, missing: i64::from(part.count - found) });
            }
        }
    }

    /// Whether each watched part has enough slots, taken alone.
    pub fn may_have_room(&self) -> bool {
        self.gauges.iter().all(|gauge| gauge.missing <= 0)
    }

    /// The workload must not be leaving, or lifted already from the same ledgers.
    pub fn lift(&mut self, job: JobId, ledgers: Ledgers) {
        self.lifted.push((job, ledgers));
        self.shift(job, ledgers, Change::Remove);
    }

    pub fn put_back(&mut self, job: JobId) {
        if let Some(at) = self.lifted.iter().rposition(|entry| entry.0 == job) {
            let (_, ledgers) = self.lifted.remove(at);
            self.shift(job, ledgers, Change::Add);
        }
    }

    pub fn ledger_mut(&mut self) -> &mut super::quota::Ledger {
        &mut self.scheduler.ledger
    }

    fn shift(&mut self, job: JobId, ledgers: Ledgers, change: Change) {
        let nodes = if ledgers.room && !self.gauges.is_empty() { self.nodes_of(job) } else { Vec::new() };
        self.read_gauges(&nodes, 1);
        self.scheduler.count_later(job, ledgers, change);
        self.read_gauges(&nodes, -1);
    }

    fn read_gauges(&mut self, nodes: &[NodeId], sign: i64) {
        for gauge in &mut self.gauges {
            let placer = Placer::new(&self.scheduler.room, &self.scheduler.pools, &[], gauge.view);
            let slots = nodes.iter().map(|&node| i64::from(placer.capacity_alone(&gauge.demand, node)));
            gauge.missing += sign * slots.sum::<i64>();
        }
    }
}

impl Scheduler {
    pub(super) fn trial(&mut self) -> Trial<'_> {
        self.ledger.begin_what_if();
        Trial { scheduler: self, lifted: Vec::new(), gauges: Vec::new() }
    }

    /// The nodes that a workload is on, or is promised.
    pub(super) fn nodes_of(&self, job: JobId) -> Vec<NodeId> {
        if let Some(held) = &self.jobs[job].held {
            return self.room.workload_usages[held.usage_id].nodes.clone();
        }
        let slots = self.promise_to(job).into_iter().flat_map(|plan| plan.slots.iter().flatten());
        let mut nodes: Vec<_> = slots.map(|slot| slot.0).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    fn count_later(&mut self, job: JobId, ledgers: Ledgers, change: Change) {
        let Some(held) = &self.jobs[job].held else {
            self.count_nomination(job, ledgers, change);
            return self.suspend_reservation(job, change == Change::Remove);
        };
        if ledgers.quota {
            self.ledger.change(held.queue, &held.charge, change, Presence::LATER, held.outlook.until);
        }
        if ledgers.room {
            self.room
                .set_outlook(held.usage_id, Outlook { leaving: change == Change::Remove, ..held.outlook });
        }
    }
}
