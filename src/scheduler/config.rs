//! What administrators have configured. A change only marks the scheduler stale, and `refresh`
//! rebuilds what depends on it, so that a thousand changes cost as much as one.

use std::collections::BTreeMap;

use super::hierarchy::Hierarchy;
use super::pools::Levels;
use super::queues::{Local, Queue};
use super::quota::Ledger;
use super::{Scheduler, cohorts};
use crate::model::{ClusterQueue, Cohort, Flavor, Labels, LocalQueue, LocalQueueId, Name};

#[derive(Default)]
pub struct Config {
    pub flavors: BTreeMap<Name, Flavor>,
    pub topologies: BTreeMap<Name, Levels>,
    pub checks: BTreeMap<Name, bool>,
    pub cohorts: Hierarchy,
    pub namespaces: BTreeMap<Name, Labels>,
    /// While it is set, the quota ledger is out of date and is left alone.
    pub stale: bool,
}

impl Config {
    /// Those of the flavors that exist, each once.
    pub fn flavors_of<'a>(&self, names: impl Iterator<Item = &'a Name>) -> Vec<&Flavor> {
        let mut flavors: Vec<_> = names.filter_map(|name| self.flavors.get(name)).collect();
        flavors.sort_unstable_by_key(|flavor| &flavor.name);
        flavors.dedup_by_key(|flavor| flavor.name.clone());
        flavors
    }
}

/// Returns whether anything changed.
fn put<V: PartialEq>(map: &mut BTreeMap<Name, V>, name: Name, value: Option<V>) -> bool {
    let changed = map.get(&name) != value.as_ref();
    match value {
        Some(value) => map.insert(name, value),
        None => map.remove(&name),
    };
    changed
}

impl Scheduler {
    pub(super) fn set_namespace(&mut self, name: Name, labels: Option<Labels>) {
        if put(&mut self.config.namespaces, name.clone(), labels) {
            self.terms.namespace_changed(&name);
            self.config.stale =
                self.config.stale || self.locals.iter().any(|(_, id, _)| id.namespace == name);
        }
    }

    pub(super) fn set_flavor(&mut self, name: Name, flavor: Option<Flavor>) {
        if put(&mut self.config.flavors, name.clone(), flavor) {
            self.routes.forget_flavor(&name);
            self.config.stale = true;
        }
    }

    pub(super) fn set_topology(&mut self, name: Name, levels: Option<Levels>) {
        if put(&mut self.config.topologies, name.clone(), levels) {
            let users = self.config.flavors.values().filter(|flavor| flavor.topology.as_ref() == Some(&name));
            users.for_each(|flavor| self.routes.forget_flavor(&flavor.name));
            self.config.stale = true;
        }
    }

    pub(super) fn set_check(&mut self, name: Name, active: Option<bool>) {
        self.config.stale |= put(&mut self.config.checks, name, active);
    }

    pub(super) fn set_cohort(&mut self, name: &Name, cohort: Option<Cohort>) {
        let before = self.config.cohorts.flaw(name);
        if self.config.cohorts.set(name, cohort) {
            // A cohort that was in no tree, and is in none now, changes no quota.
            let after = self.config.cohorts.flaw(name);
            let is_news = after.is_none() || before.is_some_and(|before| Some(before) != after);
            self.config.stale |= is_news || self.ledger.cohorts.contains_key(name);
        }
    }

    pub(super) fn set_queue(&mut self, name: &Name, spec: Option<ClusterQueue>) {
        let id = self.queue_named(name);
        let queue = &mut self.queues[id];
        if queue.exists.then_some(&queue.spec) != spec.as_ref() {
            queue.exists = spec.is_some();
            queue.spec = spec.unwrap_or_default();
            queue.menu = self.routes.menu_of(&queue.spec);
            self.config.stale = true;
        }
    }

    pub(super) fn queue_named(&mut self, name: &Name) -> super::OwnerId {
        self.queues.intern(name, || {
            self.config.stale = true;
            Queue::new(self.routes.menu_of(&ClusterQueue::default()))
        })
    }

    pub(super) fn set_local(&mut self, id: &LocalQueueId, mut spec: Option<LocalQueue>) {
        let id = self.locals.intern(id, Local::default);
        let local = &mut self.locals[id];
        let consumed = spec.as_mut().and_then(|spec| spec.consumed.take());
        if local.spec.is_none() {
            local.past = super::usage::Past::new(consumed, self.now);
        }
        self.config.stale |= local.spec != spec;
        local.spec = spec;
    }

    /// Brings everything that is derived from the configuration and the nodes' labels up to date.
    pub(super) fn refresh(&mut self) {
        self.pools.refresh_layouts(&self.room);
        self.refresh_marks();
        if !self.config.stale {
            return;
        }
        let holders: Vec<_> = self.queues.iter().flat_map(|(.., queue)| queue.held_jobs()).collect();
        // A queue's minimum run time decides when its preemptible workloads can be gone.
        for &job in &holders {
            if self.jobs[job].preemptible {
                self.revise(job, |_| {});
            }
        }
        let specs: Vec<_> = self.queues.iter().map(|(id, _, queue)| (id, &queue.spec)).collect();
        self.ledger = Ledger::new(cohorts::build(&specs, &self.config.cohorts, &mut self.units));
        self.config.stale = false;
        holders.into_iter().for_each(|job| self.charge_quota(job, super::view::Change::Add));
        self.recharge_nominations();

        for queue in self.queues.ids() {
            self.queues[queue].inactive = self.inactivity(queue);
            self.queues[queue].locals.clear();
        }
        self.locals.ids().into_iter().for_each(|local| self.connect(local));
        self.rebook_reservations();
        self.line_up_again();
        self.forgive_all();
        self.wake_everything();
        self.schedule_sampling();
        self.due.drains = true;
        self.changed.everything = true;
    }
}
