//! What-ifs. A trial lifts workloads out of *later*, and puts them back when it is dropped.

use std::ops::Deref;

use super::Engine;
use super::choice::{Demand, Part};
use super::host::Outlook;
use super::placement::Placer;
use super::table::{JobId, NodeId};
use super::view::{Change, Presence, View};

/// Which ledgers a workload is lifted out of.
#[derive(Clone, Copy)]
pub struct Books {
    pub quota: bool,
    pub room: bool,
}

impl Books {
    pub const BOTH: Self = Self { quota: true, room: true };
    pub const QUOTA: Self = Self { quota: true, room: false };
    pub const ROOM: Self = Self { quota: false, room: true };
}

pub struct Trial<'a> {
    engine: &'a mut Engine,
    lifted: Vec<(JobId, Books)>,
    gauges: Vec<Gauge>,
}

/// How many pods of a part fit, kept up to date so that hopeless placements are not tried.
struct Gauge {
    demand: Demand,
    view: View,
    missing: i64,
}

impl Deref for Trial<'_> {
    type Target = Engine;
    fn deref(&self) -> &Engine {
        self.engine
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        while let Some((job, books)) = self.lifted.pop() {
            self.engine.count_later(job, books, Change::Add);
        }
        self.engine.ledger.end_what_if();
    }
}

impl Trial<'_> {
    /// Starts counting seats for the parts that have too few. Call it before lifting anything.
    pub fn watch(&mut self, parts: &[Part], view: View) {
        for part in parts {
            let demand = Demand { topology: None, ..part.demand.clone() };
            let found = Placer::new(&self.room, &self.pools, &[], view).count(&demand, part.count);
            if found < part.count {
                self.gauges.push(Gauge { demand, view, missing: i64::from(part.count - found) });
            }
        }
    }

    /// Whether each watched part has enough seats, taken alone.
    pub fn may_have_room(&self) -> bool {
        self.gauges.iter().all(|gauge| gauge.missing <= 0)
    }

    /// The workload must not be leaving, or lifted already from the same books.
    pub fn lift(&mut self, job: JobId, books: Books) {
        self.lifted.push((job, books));
        self.shift(job, books, Change::Remove);
    }

    pub fn put_back(&mut self, job: JobId) {
        if let Some(at) = self.lifted.iter().rposition(|entry| entry.0 == job) {
            let (_, books) = self.lifted.remove(at);
            self.shift(job, books, Change::Add);
        }
    }

    pub fn ledger_mut(&mut self) -> &mut super::quota::Ledger {
        &mut self.engine.ledger
    }

    fn shift(&mut self, job: JobId, books: Books, change: Change) {
        let nodes = if books.room && !self.gauges.is_empty() { self.nodes_of(job) } else { Vec::new() };
        self.read_gauges(&nodes, 1);
        self.engine.count_later(job, books, change);
        self.read_gauges(&nodes, -1);
    }

    fn read_gauges(&mut self, nodes: &[NodeId], sign: i64) {
        for gauge in &mut self.gauges {
            let placer = Placer::new(&self.engine.room, &self.engine.pools, &[], gauge.view);
            let seats = nodes.iter().map(|&node| i64::from(placer.capacity_alone(&gauge.demand, node)));
            gauge.missing += sign * seats.sum::<i64>();
        }
    }
}

impl Engine {
    pub(super) fn trial(&mut self) -> Trial<'_> {
        self.ledger.begin_what_if();
        Trial { engine: self, lifted: Vec::new(), gauges: Vec::new() }
    }

    /// The nodes that a workload is on, or is promised.
    pub(super) fn nodes_of(&self, job: JobId) -> Vec<NodeId> {
        if let Some(held) = &self.jobs[job].held {
            return self.room.parties[held.party].nodes.clone();
        }
        let seats = self.promise_to(job).into_iter().flat_map(|plan| plan.seats.iter().flatten());
        let mut nodes: Vec<_> = seats.map(|seat| seat.0).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    fn count_later(&mut self, job: JobId, books: Books, change: Change) {
        let Some(held) = &self.jobs[job].held else {
            self.count_claim(job, books, change);
            return self.suspend_reservation(job, change == Change::Remove);
        };
        if books.quota {
            self.ledger.change(held.queue, &held.charge, change, Presence::LATER, held.outlook.until);
        }
        if books.room {
            self.room.set_outlook(held.party, Outlook { leaving: change == Change::Remove, ..held.outlook });
        }
    }
}
