//! The cluster as the scheduler has charged it: the configuration, the workloads, and the two ledgers.
//!
//! The ledgers are always the sum of the pods, allocations, nominations and reservations, because only
//! this module writes to either side. It decides nothing. What a change calls for is noted in `Due`.

mod accounts;
mod allocations;
mod audit;
mod gangs;
mod promises;
mod request;
mod slots;
mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use self::accounts::Accounts;
pub use self::accounts::{Payer, least_gpus};
pub use self::audit::ensure;
use self::gangs::Gang;
pub use self::promises::Reservation;
use self::promises::{Nominations, Reservations};
pub use self::request::{Plan, Request};
pub use self::trial::{Ledgers, Trial};
use crate::model::{
    Assignment, ClusterQueue, Event, Flavor, Labels, Mismatch, Name, NodeAssignment, Occupant, Settings, Time,
};
use crate::scheduler::base::{Change, Charge, LocalId, OwnerId, Units, WorkloadKey};
use crate::scheduler::config::Config;
use crate::scheduler::flavors::{Choice, Choices, Chooser, FlavorAssigner, PodSets, PodSetsCache};
use crate::scheduler::nodes::{Levels, Nodes, Terms};
use crate::scheduler::quota::Ledger;
use crate::scheduler::workloads::{Holders, WorkloadInfo, Workloads};

/// What has changed and has not been followed up.
#[derive(Default)]
pub struct Due {
    /// Queues whose usage has fallen.
    pub freed: BTreeSet<OwnerId>,
    /// Queues whose usage has risen.
    pub taken: BTreeSet<OwnerId>,
    /// Workloads whose nominations may have broken, or may land.
    pub nominations: BTreeSet<WorkloadKey>,
    /// Queues that may ask for a reservation again.
    pub retries: Vec<OwnerId>,
    /// Queues whose users hold more or less than before, or whose limits may allow something else.
    pub accounts: BTreeSet<Payer>,
    pub nodes: bool,
    pub drains: bool,
    pub placing: bool,
    /// An elastic gang may have new spare pods.
    pub gangs: bool,
    /// One may be able to grow.
    pub growth: bool,
    pub reports: Touched,
}

/// The queues whose reports may have changed. They may have been forgotten since.
#[derive(Default)]
pub struct Touched {
    pub queues: BTreeSet<OwnerId>,
    pub locals: BTreeSet<LocalId>,
    pub everything: bool,
}

#[derive(Default)]
pub struct Cache {
    now: Time,
    config: Config,
    units: Units,
    terms: Terms,
    pod_sets: PodSetsCache,
    assigner: FlavorAssigner,
    last_choice: u64,
    ledger: Ledger,
    nodes: Nodes,
    workloads: Workloads,
    nominations: Nominations,
    reservations: Reservations,
    gangs: BTreeMap<WorkloadKey, Gang>,
    accounts: Accounts,
    due: Due,
}

impl Index<WorkloadKey> for Cache {
    type Output = WorkloadInfo;
    fn index(&self, key: WorkloadKey) -> &WorkloadInfo {
        &self.workloads[key]
    }
}

impl Cache {
    pub fn new(settings: Settings) -> Self {
        Self { config: Config::new(settings), ..Self::default() }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn units(&self) -> &Units {
        &self.units
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    pub fn workloads(&self) -> &Workloads {
        &self.workloads
    }

    pub fn holders(&self) -> &Holders {
        self.workloads.holders()
    }

    pub fn nominations(&self) -> &Nominations {
        &self.nominations
    }

    pub fn reservations(&self) -> &Reservations {
        &self.reservations
    }

    pub fn queue(&self, id: OwnerId) -> &ClusterQueue {
        &self.config.queues()[id].spec
    }

    pub fn is_fair_sharing(&self) -> bool {
        self.config.settings().fair_sharing.is_some()
    }

    pub fn due(&mut self) -> &mut Due {
        &mut self.due
    }

    pub fn is_busy(&self) -> bool {
        let Due {
            freed,
            taken,
            nominations,
            retries,
            accounts,
            nodes,
            drains,
            placing,
            gangs,
            growth,
            reports: _,
        } = &self.due;
        (*nodes || *drains || *placing || *gangs || *growth)
            || !(freed.is_empty() && taken.is_empty() && nominations.is_empty() && retries.is_empty())
            || !accounts.is_empty()
            || self.config.is_stale()
            || self.terms.is_outdated()
            || self.nodes.has_news()
            || !self.reservations.to_review.is_empty()
    }

    pub fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    /// Takes in an event about nodes, pods or the configuration.
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Node(node) => {
                self.due.nodes |= self.nodes.set_node(&node.name.clone(), Some(node), &mut self.units)
            }
            Event::NodeGone(name) => self.due.nodes |= self.nodes.set_node(&name, None, &mut self.units),
            Event::Devices(node, list) => {
                self.due.nodes |= self.nodes.set_devices(&node, list, &mut self.units)
            }
            Event::DeviceClaim(uid, claim) => self.nodes.set_claim(&uid, claim),
            Event::AttachLimits(node, limits) => {
                self.due.nodes |= self.nodes.set_attach_limits(&node, limits)
            }
            Event::Volume(claim, driver) => self.nodes.set_volume(&claim, driver),
            Event::Occupant(pod) => self.add_pod(&pod),
            Event::OccupantGone(uid) => {
                self.nodes.remove_pod(&uid).iter().for_each(|id| self.follow_pods(id))
            }
            Event::Namespace(name, labels) => self.set_namespace(&name, Some(labels)),
            Event::NamespaceGone(name) => self.set_namespace(&name, None),
            Event::Flavor(flavor) => self.set_flavor(&flavor.name.clone(), Some(flavor)),
            Event::FlavorGone(name) => self.set_flavor(&name, None),
            Event::Autoscaler(exists) => {
                if self.config.set_autoscaler(exists) {
                    self.assigner.forget_choices();
                }
            }
            Event::Topology(topology) => self.set_topology(&topology.name, Some(topology.levels.into())),
            Event::TopologyGone(name) => self.set_topology(&name, None),
            Event::Check(name, active) => self.config.set_check(&name, Some(active)),
            Event::CheckGone(name) => self.config.set_check(&name, None),
            Event::Cohort(cohort) => self.config.set_cohort(&cohort.name.clone(), Some(cohort), &self.ledger),
            Event::CohortGone(name) => self.config.set_cohort(&name, None, &self.ledger),
            Event::ClusterQueue(queue) => self.set_queue(&queue.name.clone(), Some(queue)),
            Event::ClusterQueueGone(name) => self.set_queue(&name, None),
            Event::LocalQueue(local) => self.config.set_local(&local.id.clone(), Some(local)),
            Event::LocalQueueGone(id) => self.config.set_local(&id, None),
            // These change the queues too, so the scheduler takes them step by step.
            Event::Workload(_) | Event::Holds(..) | Event::Released(_) | Event::WorkloadGone(_) => {}
        }
    }

    fn add_pod(&mut self, pod: &Occupant) {
        let marks = self.terms.mark(std::slice::from_ref(&pod.identity), self.config.namespaces());
        self.nodes.add_pod(pod, self.units.footprint(&pod.requests, &pod.host_ports, &marks[0]));
        pod.member_of.iter().for_each(|(id, _)| self.follow_pods(id));
    }

    fn set_namespace(&mut self, name: &Name, labels: Option<Labels>) {
        if self.config.set_namespace(name, labels) {
            self.terms.namespace_changed(name);
        }
    }

    fn set_flavor(&mut self, name: &Name, flavor: Option<Flavor>) {
        if self.config.set_flavor(name, flavor) {
            self.assigner.forget_flavor(name);
        }
    }

    fn set_topology(&mut self, name: &Name, levels: Option<Levels>) {
        self.config.set_topology(name, levels).for_each(|flavor| self.assigner.forget_flavor(flavor));
    }

    fn set_queue(&mut self, name: &Name, spec: Option<ClusterQueue>) {
        let id = self.config.queue_named(name);
        if self.config.set_queue(id, spec) {
            self.assigner.set_queue(id, &self.config.queues()[id].spec);
        }
    }

    /// Forgets what neither the cache nor the `waiting` workloads refer to. Call it only while no
    /// class is parked, since wake conditions refer to pools.
    pub fn forget_unused<'a>(&mut self, waiting: impl Iterator<Item = (LocalId, &'a PodSets)>) {
        let (locals, mut used): (FxHashSet<_>, FxHashSet<_>) = waiting.unzip();
        let plans = self.nominations.plans().chain(self.reservations.plans());
        let promised: Vec<_> = plans.map(|plan| &plan.choice).collect();
        used.extend(promised.iter().map(|choice| &choice.pod_sets));
        let mut pools = self.assigner.retain(&used, &self.config);
        pools.extend(promised.iter().flat_map(|choice| choice.pools()));
        self.pod_sets.forget_unused();
        self.nodes.forget_unused(&pools, self.pod_sets.footprints());
        let (holders, Due { freed, taken, .. }) = (self.workloads.holders(), &self.due);
        let uses_queue = |queue| {
            holders.of(queue).chain(self.nominations.in_queue(queue)).next().is_some()
                || freed.contains(&queue)
                || taken.contains(&queue)
        };
        let uses_local = |local| locals.contains(&local) || holders.local_totals[local].reserving > 0;
        self.config.forget_unused(uses_queue, uses_local);
    }

    /// Makes the quota ledger anew from the configuration. Returns the workloads that lose their
    /// reservations by it.
    pub fn rebuild_quota(&mut self) -> Vec<WorkloadKey> {
        let holders = self.all_holders();
        // A queue's minimum run time decides when its preemptible workloads can be gone.
        for &key in &holders {
            if self[key].preemptible {
                self.revise(key, |_| {});
            }
        }
        self.ledger = self.config.refresh(&mut self.units);
        for key in holders {
            self.charge_quota(key, Change::Add);
            self.exclude_leaving(key, Ledgers::QUOTA, Change::Add);
        }
        (self.due.drains, self.due.reports.everything) = (true, true);
        self.recharge_promises()
    }

    /// The choices with about `fewer` pods left out.
    pub fn choices(&mut self, queue: OwnerId, pod_sets: &PodSets, fewer: u64) -> Arc<Choices> {
        let Self { config, units, nodes, terms, last_choice: serial, .. } = self;
        let pod_sets = self.pod_sets.reduced(pod_sets, fewer, units);
        self.assigner.choices(queue, pod_sets, &mut Chooser { config, units, nodes, terms, serial })
    }

    pub fn ungated(&mut self, key: WorkloadKey) -> PodSets {
        self.pod_sets.ungated(&self.workloads[key].pod_sets, &mut self.units)
    }

    /// The choices of a workload with the fewest pods that it can start with.
    pub fn smallest_choices(&mut self, queue: OwnerId, key: WorkloadKey) -> Arc<Choices> {
        self.choices(queue, &self[key].pod_sets.clone(), u64::MAX)
    }

    /// The choice that a workload's assignments stand for. There is an entry for each pod set.
    pub fn choice_of(&mut self, key: WorkloadKey, sets: &[Assignment]) -> Result<Arc<Choice>, Mismatch> {
        let Self { config, units, nodes, terms, workloads, last_choice: serial, .. } = self;
        let counts = Vec::from_iter(sets.iter().map(|set| workloads[key].needs(set).1));
        let pod_sets = self.pod_sets.resized(&workloads[key].pod_sets, &counts, units);
        let flavors = sets.iter().map(|set| set.flavors.clone()).collect();
        let placed = |at: usize| Some(sets[at].node_assignment != NodeAssignment::QuotaOnly);
        Chooser { config, units, nodes, terms, serial }.choose(&pod_sets, flavors, placed)
    }

    /// Keeps this much of a queue's unused quota from borrowers.
    pub fn withhold(&mut self, queue: OwnerId, charge: Option<Charge>) {
        if self.ledger.await_quota(queue, charge) {
            self.due.freed.insert(queue);
        }
    }
}
