//! ClusterQueues and LocalQueues. Either may be known only by name, from a workload that uses it.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use super::choice::{Choice, Part};
use super::order::Turn;
use super::table::{ClassId, JobId, LocalId, MenuId, OwnerId};
use super::units::{Cell, Charge};
use super::usage::Past;
use super::view::Change;
use crate::model::{
    Amount, Blocker, CheckRule, ClusterQueue, Eviction, Labels, LocalQueue, LocalQueueId, Name, StopPolicy,
};

pub struct Queue {
    /// Empty unless it exists.
    pub spec: ClusterQueue,
    pub exists: bool,
    pub menu: MenuId,
    pub inactive: Option<(&'static str, String)>,
    pub locals: Vec<LocalId>,
    /// The classes that it may admit, by their first workloads.
    pub line: BTreeSet<(Turn, ClassId)>,
    /// The workloads that hold its quota, by priority.
    pub held: BTreeSet<(i32, JobId)>,
    /// The workloads that are nominated for its quota.
    pub nominees: BTreeSet<JobId>,
    pub totals: Totals,
}

#[derive(Default)]
pub struct Local {
    pub spec: Option<LocalQueue>,
    /// Its ClusterQueue, if that exists.
    pub parent: Option<OwnerId>,
    /// The same, if its workloads may be admitted there.
    pub open_to: Option<OwnerId>,
    pub classes: BTreeSet<ClassId>,
    pub pending: u32,
    pub inadmissible: u32,
    pub totals: Totals,
    pub past: Past,
}

/// What is held through a queue.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub reserving: u32,
    pub admitted: u32,
    /// Reserved, and the admitted part of that.
    pub usage: BTreeMap<Cell, (Amount, Amount)>,
}

impl Totals {
    pub fn count(&mut self, charge: &Charge, admitted: bool, change: Change) {
        let step = if change == Change::Add { 1 } else { -1 };
        self.reserving = self.reserving.saturating_add_signed(step);
        self.admitted = self.admitted.saturating_add_signed(step * i32::from(admitted));
        for (cell, amount) in charge.iter() {
            let used = self.usage.entry(cell).or_default();
            used.0 += change.of(amount);
            used.1 += change.of(amount * u32::from(admitted));
            if used.0 == Amount::ZERO {
                self.usage.remove(&cell);
            }
        }
    }
}

impl Queue {
    pub fn new(menu: MenuId) -> Self {
        Self {
            spec: ClusterQueue::default(),
            exists: false,
            menu,
            inactive: None,
            locals: Vec::new(),
            line: BTreeSet::new(),
            held: BTreeSet::new(),
            nominees: BTreeSet::new(),
            totals: Totals::default(),
        }
    }

    pub fn held_jobs(&self) -> impl Iterator<Item = JobId> {
        self.held.iter().map(|entry| entry.1)
    }

    pub fn checks(&self, choice: &Choice) -> impl Iterator<Item = &Name> {
        let used = |flavor: &Name| choice.sets.iter().any(|set| set.flavors.values().any(|f| f == flavor));
        let applies = move |rule: &&CheckRule| rule.on_flavors.is_empty() || rule.on_flavors.iter().any(used);
        self.spec.checks.iter().filter(applies).map(|rule| &rule.check)
    }

    /// What must have nodes before quota is reserved: nothing, if admission checks come first.
    pub fn parts<'a>(&self, choice: &'a Choice) -> &'a [Part] {
        if self.checks(choice).next().is_some() { &[] } else { &choice.parts }
    }
}

impl Scheduler {
    pub(super) fn inactivity(&self, id: OwnerId) -> Option<(&'static str, String)> {
        let spec = &self.queues[id].spec;
        let flavors = || spec.groups.iter().flat_map(|group| &group.flavors).map(|quotas| &quotas.flavor);
        let checks = || spec.checks.iter().map(|rule| &rule.check);
        let config = &self.config;
        let mut topologies = flavors().filter_map(|name| config.flavors.get(name)?.topology.as_ref());
        Some(if spec.terminating {
            ("Terminating", "it is being deleted".into())
        } else if let Some(why) = &spec.invalid {
            ("InvalidSpec", why.clone())
        } else if let Some(flaw) = spec.cohort.as_ref().and_then(|cohort| self.flaw_of(cohort)) {
            flaw
        } else if let Some(name) = flavors().find(|name| !config.flavors.contains_key(*name)) {
            ("FlavorNotFound", format!("ResourceFlavor \"{name}\" does not exist"))
        } else if let Some(name) = topologies.find(|name| !config.topologies.contains_key(*name)) {
            ("TopologyNotFound", format!("Topology \"{name}\" does not exist"))
        } else if let Some(name) = checks().find(|name| !config.checks.contains_key(*name)) {
            ("AdmissionCheckNotFound", format!("AdmissionCheck \"{name}\" does not exist"))
        } else if let Some(name) = checks().find(|name| config.checks.get(*name) == Some(&false)) {
            ("AdmissionCheckInactive", format!("AdmissionCheck {name} is not active"))
        } else if spec.stop != StopPolicy::None {
            ("Stopped", "it is stopped".into())
        } else {
            return None;
        })
    }

    pub(super) fn flaw_of(&self, cohort: &str) -> Option<(&'static str, String)> {
        self.config.cohorts.flaw(cohort).map(|flaw| flaw.describe(cohort))
    }

    pub(super) fn connect(&mut self, id: LocalId) {
        let named = self.locals[id].spec.as_ref().and_then(|spec| self.queues.find(&spec.cluster_queue));
        let parent = named.filter(|&queue| self.queues[queue].exists);
        self.locals[id].parent = parent;
        self.locals[id].open_to = parent.filter(|_| self.closure(self.locals.key(id)).is_none());
        if let Some(parent) = parent {
            self.queues[parent].locals.push(id);
        }
    }

    /// Why no workload of a LocalQueue is admitted. A stop is named only if nothing else is wrong.
    pub(super) fn closure(&self, id: &LocalQueueId) -> Option<Blocker> {
        let LocalQueueId { namespace, name } = id.clone();
        let local = self.locals.find(id).map(|local| &self.locals[local]);
        let Some((spec, parent)) = local.and_then(|local| Some((local.spec.as_ref()?, local.parent))) else {
            let near =
                self.locals.iter().filter(|(_, id, local)| id.namespace == namespace && local.spec.is_some());
            let mut known: Vec<_> = near.map(|(_, id, _)| id.name.clone()).collect();
            known.sort_unstable();
            return Some(Blocker::NoLocalQueue { name, namespace, known });
        };
        let queue = spec.cluster_queue.clone();
        let Some(parent) = parent.map(|parent| &self.queues[parent]) else {
            return Some(Blocker::NoClusterQueue { name: queue });
        };
        let unlabelled = Labels::new();
        let labels = self.config.namespaces.get(&namespace).unwrap_or(&unlabelled);
        let welcome = parent.spec.namespaces.as_ref().is_some_and(|selector| selector.matches(labels));
        match parent.inactive.clone() {
            Some((reason, message)) if welcome || reason != "Stopped" => {
                Some(Blocker::QueueInactive { queue, reason, message })
            }
            _ if !welcome => Some(Blocker::NamespaceRefused { queue, namespace }),
            _ => (spec.stop != StopPolicy::None).then_some(Blocker::LocalQueueStopped { name }),
        }
    }

    /// Why a workload that holds quota must give it back, if one of its queues is being drained.
    pub(super) fn drain_of(&self, job: JobId) -> Option<Eviction> {
        let job = &self.jobs[job];
        let held = job.held.as_ref().filter(|held| !held.is_draining())?;
        if self.queues[held.queue].spec.stop == StopPolicy::HoldAndDrain {
            return Some(Eviction::ClusterQueueStopped);
        }
        let local = self.locals[job.local].spec.as_ref()?;
        (local.stop == StopPolicy::HoldAndDrain).then_some(Eviction::LocalQueueStopped)
    }

    pub(super) fn drain_stopped_queues(&mut self) {
        let held = self.queues.iter().flat_map(|(.., queue)| queue.held_jobs());
        let drained: Vec<_> = held.filter_map(|job| Some((job, self.drain_of(job)?))).collect();
        drained.into_iter().for_each(|(job, why)| self.evict(job, why));
    }

    pub(super) fn forget_unused_queues(&mut self) {
        for id in self.locals.ids() {
            let local = &self.locals[id];
            if local.spec.is_none() && local.pending == 0 && local.totals.reserving == 0 {
                self.changed.locals.remove(&id);
                self.locals.remove(id);
            }
        }
        for id in self.queues.ids() {
            if !self.queues[id].exists && self.queues[id].held.is_empty() {
                self.changed.queues.remove(&id);
                self.reservations.denied.remove(&id);
                self.queues.remove(id);
                self.config.stale = true;
            }
        }
    }
}
