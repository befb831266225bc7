//! The scheduling scheduler: events in, decisions out. It is synchronous and deterministic, and reads
//! no clock.
//!
//! It keeps two ledgers, of quota and of room on nodes, and charges both in the step that decides.
//! Look-alike waiting workloads form a class. A class that does not fit is parked, and is not
//! tried again until one of its wake conditions holds.

mod anti_affinity;
mod audit;
mod choice;
mod classes;
mod cohorts;
mod conditions;
mod config;
mod contention;
mod explain;
mod flavors;
mod forecast;
mod gang;
mod gpu_index;
mod hierarchy;
mod holdings;
mod jobs;
mod lending;
mod node_info;
mod nominations;
mod notices;
mod offer;
mod order;
mod pass;
mod placement;
mod pools;
mod preemption;
mod queues;
mod quota;
mod repair;
mod reports;
mod reservations;
mod restraint;
mod retraction;
mod room;
mod table;
#[cfg(test)]
mod tests;
mod topology;
mod trial;
mod units;
mod usage;
mod victims;
mod view;

use std::collections::{BTreeMap, BTreeSet};

pub use reports::Changed;

use self::table::{ClassId, JobId, LocalId, OwnerId, Table};
use crate::model::{Decision, Event, LocalQueueId, Name, Node, Occupant, Settings, Time, WorkloadId};

#[derive(Default)]
pub struct Scheduler {
    settings: Settings,
    now: Time,
    config: config::Config,
    units: units::Units,
    gangs: gang::Gangs,
    routes: flavors::Routes,
    terms: anti_affinity::Terms,

    ledger: quota::Ledger,
    room: room::Room,
    pools: pools::Pools,

    queues: Table<OwnerId, Name, queues::Queue>,
    locals: Table<LocalId, LocalQueueId, queues::Local>,
    jobs: Table<JobId, WorkloadId, jobs::Job>,
    holders: holdings::Holders,
    nominations: BTreeMap<JobId, nominations::Nomination>,
    reservations: reservations::Reservations,
    /// Workloads that have been preempted, by the root of their tree.
    struck: BTreeMap<OwnerId, BTreeSet<JobId>>,
    setbacks: BTreeMap<JobId, retraction::Setbacks>,

    classes: Table<ClassId, classes::SchedulingKey, classes::Class>,
    conditions: conditions::WakeConditions,
    work_queue: order::WorkQueue,
    due: pass::Due,
    timers: BTreeSet<(Time, pass::Timer)>,

    findings: explain::Findings,
    changed: reports::Touched,
    decisions: Vec<Decision>,
    unsent: retraction::Unsent,
}

impl Scheduler {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Updates the ledgers. Whatever follows from the event is decided by the next `pass`.
    pub fn apply(&mut self, event: Event, now: Time) {
        self.now = now;
        match event {
            Event::Node(node) => self.set_node(&node.name.clone(), Some(node)),
            Event::NodeGone(name) => self.set_node(&name, None),
            Event::Occupant(pod) => self.add_pod(&pod),
            Event::OccupantGone(uid) => self.remove_pod(&uid),
            Event::Namespace(name, labels) => self.set_namespace(name, Some(labels)),
            Event::NamespaceGone(name) => self.set_namespace(name, None),
            Event::Flavor(flavor) => self.set_flavor(flavor.name.clone(), Some(flavor)),
            Event::FlavorGone(name) => self.set_flavor(name, None),
            Event::Topology(topology) => self.set_topology(topology.name, Some(topology.levels.into())),
            Event::TopologyGone(name) => self.set_topology(name, None),
            Event::Check(name, active) => self.set_check(name, Some(active)),
            Event::CheckGone(name) => self.set_check(name, None),
            Event::Cohort(cohort) => self.set_cohort(&cohort.name.clone(), Some(cohort)),
            Event::CohortGone(name) => self.set_cohort(&name, None),
            Event::ClusterQueue(queue) => self.set_queue(&queue.name.clone(), Some(queue)),
            Event::ClusterQueueGone(name) => self.set_queue(&name, None),
            Event::LocalQueue(local) => self.set_local(&local.id.clone(), Some(local)),
            Event::LocalQueueGone(id) => self.set_local(&id, None),
            Event::Workload(workload) => self.set_workload(workload),
            Event::Holds(id, holding) => self.jobs.find(&id).map_or((), |job| self.set_holding(job, holding)),
            Event::Released(id) => self.jobs.find(&id).map_or((), |job| self.requeue(job)),
            Event::WorkloadGone(id) => self.jobs.find(&id).map_or((), |job| self.remove_workload(job)),
        }
    }

    /// Tries everything that is parked again, and forgets what nothing refers to any more.
    pub fn sweep(&mut self) {
        self.refresh();
        self.forget_unused_terms();
        self.wake_everything();
        self.forget_unused_routes();
        self.forget_unused_queues();
        self.pools.refresh_layouts(&self.room);
        self.room.forget_absent_nodes();
    }

    fn set_node(&mut self, name: &Name, node: Option<Node>) {
        let id = self.room.node(name);
        let known = self.room.node_infos[id].spec.as_deref();
        if known == node.as_ref() {
            return;
        }
        let relabelled = known.map(|node| &node.labels) != node.as_ref().map(|node| &node.labels);
        self.pools.update(id, node.as_ref(), relabelled);
        self.room.set_node(id, node, &mut self.units);
        self.findings.forget();
        self.due.nodes = true;
    }

    fn add_pod(&mut self, pod: &Occupant) {
        let marks = self.mark(std::slice::from_ref(&pod.identity)).pop().unwrap_or_default();
        let footprint = self.units.footprint(&pod.requests, &pod.host_ports, &marks);
        self.room.add_pod(pod, footprint);
        if let Some((workload, _)) = &pod.member_of {
            self.follow_pods(workload);
        }
    }

    fn remove_pod(&mut self, uid: &Name) {
        if let Some(workload) = self.room.remove_pod(uid) {
            self.follow_pods(&workload);
        }
    }
}
