//! What administrators have configured. A change only marks it stale, and the next refresh rebuilds
//! what depends on it, so that a thousand changes cost as much as one.
//!
//! A ClusterQueue or a LocalQueue may be known only by name, from a workload that uses it.

use std::collections::BTreeMap;

use super::base::{LocalId, OwnerId, Table, Units, sorted};
use super::nodes::{Levels, Namespaces};
use super::quota::{Hierarchy, Inactive, Ledger, build_ledger};
use crate::model::{
    Blocker, ClusterQueue, Cohort, Flavor, Labels, LocalQueue, LocalQueueId, Name, Settings, StopPolicy,
};

#[derive(Default)]
pub struct ClusterQueueInfo {
    /// Empty unless it exists.
    pub spec: ClusterQueue,
    pub exists: bool,
    pub inactive: Option<Inactive>,
    pub locals: Vec<LocalId>,
    /// It or one of its LocalQueues orders users by their recent use.
    pub orders_users: bool,
}

#[derive(Default)]
pub struct LocalQueueInfo {
    pub spec: Option<LocalQueue>,
    /// Its ClusterQueue, if that exists.
    pub parent: Option<OwnerId>,
    /// The same, if its workloads may be admitted there.
    pub open_to: Option<OwnerId>,
}

#[derive(Default)]
pub struct Config {
    settings: Settings,
    flavors: BTreeMap<Name, Flavor>,
    topologies: BTreeMap<Name, Levels>,
    checks: BTreeMap<Name, bool>,
    cohorts: Hierarchy,
    namespaces: Namespaces,
    has_autoscaler: bool,
    queues: Table<OwnerId, Name, ClusterQueueInfo>,
    locals: Table<LocalId, LocalQueueId, LocalQueueInfo>,
    stale: bool,
}

/// Returns whether anything changed, as the setters below do.
fn put<V: PartialEq>(map: &mut BTreeMap<Name, V>, name: &Name, value: Option<V>) -> bool {
    let changed = map.get(name) != value.as_ref();
    match value {
        Some(value) => map.insert(name.clone(), value),
        None => map.remove(name),
    };
    changed
}

impl Config {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn queues(&self) -> &Table<OwnerId, Name, ClusterQueueInfo> {
        &self.queues
    }

    pub fn locals(&self) -> &Table<LocalId, LocalQueueId, LocalQueueInfo> {
        &self.locals
    }

    pub fn namespaces(&self) -> &Namespaces {
        &self.namespaces
    }

    /// While it is, the quota ledger is out of date and is left alone.
    pub fn is_stale(&self) -> bool {
        self.stale
    }

    /// Those of the flavors that exist, each once.
    pub fn flavors_of<'a>(&self, names: impl IntoIterator<Item = &'a Name>) -> Vec<&Flavor> {
        sorted(names).into_iter().filter_map(|name| self.flavors.get(name)).collect()
    }

    pub fn levels_of(&self, flavor: &Flavor) -> Option<&Levels> {
        self.topologies.get(flavor.topology.as_ref()?)
    }

    pub fn flaw_of(&self, cohort: &str) -> Option<Inactive> {
        self.cohorts.flaw(cohort)
    }

    pub fn set_namespace(&mut self, name: &Name, labels: Option<Labels>) -> bool {
        let changed = put(&mut self.namespaces, name, labels);
        self.stale = self.stale || (changed && self.locals.iter().any(|(_, id, _)| id.namespace == *name));
        changed
    }

    pub fn set_flavor(&mut self, name: &Name, flavor: Option<Flavor>) -> bool {
        let changed = put(&mut self.flavors, name, flavor);
        self.stale |= changed;
        changed
    }

    pub fn set_autoscaler(&mut self, exists: bool) -> bool {
        let changed = std::mem::replace(&mut self.has_autoscaler, exists) != exists;
        self.stale |= changed;
        changed
    }

    pub fn has_autoscaler(&self) -> bool {
        self.has_autoscaler
    }

    pub fn set_check(&mut self, name: &Name, active: Option<bool>) {
        self.stale |= put(&mut self.checks, name, active);
    }

    /// Returns the flavors that are changed by it.
    pub fn set_topology(&mut self, name: &Name, levels: Option<Levels>) -> impl Iterator<Item = &Name> {
        let changed = put(&mut self.topologies, name, levels);
        self.stale |= changed;
        let users =
            self.flavors.values().filter(move |flavor| changed && flavor.topology.as_ref() == Some(name));
        users.map(|flavor| &flavor.name)
    }

    pub fn set_cohort(&mut self, name: &Name, cohort: Option<Cohort>, ledger: &Ledger) {
        let before = self.cohorts.flaw(name);
        if self.cohorts.set(name, cohort) {
            // A cohort that was in no tree, and is in none now, changes no quota.
            let after = self.cohorts.flaw(name);
            let is_news = after.is_none() || (before.is_some() && before != after);
            self.stale |= is_news || ledger.cohorts().contains_key(name);
        }
    }

    pub fn set_queue(&mut self, id: OwnerId, spec: Option<ClusterQueue>) -> bool {
        let queue = &mut self.queues[id];
        let changed = queue.exists.then_some(&queue.spec) != spec.as_ref();
        (queue.exists, queue.spec) = (spec.is_some(), spec.unwrap_or_default());
        self.stale |= changed;
        changed
    }

    pub fn set_local(&mut self, id: &LocalQueueId, spec: Option<LocalQueue>) {
        let id = self.local_named(id);
        self.stale |= self.locals[id].spec != spec;
        self.locals[id].spec = spec;
    }

    pub fn queue_named(&mut self, name: &Name) -> OwnerId {
        self.stale |= self.queues.find(name).is_none();
        self.queues.intern(name, ClusterQueueInfo::default)
    }

    pub fn local_named(&mut self, id: &LocalQueueId) -> LocalId {
        self.locals.intern(id, LocalQueueInfo::default)
    }

    /// Forgets the queues that do not exist, except those that the two functions say are in use.
    pub fn forget_unused(&mut self, queues: impl Fn(OwnerId) -> bool, locals: impl Fn(LocalId) -> bool) {
        self.locals.retain(|id, local| local.spec.is_some() || locals(id));
        self.stale |= self.queues.retain(|id, queue| queue.exists || queues(id));
    }

    /// Works out which queues are active and where each LocalQueue leads. Returns an empty quota ledger.
    pub fn refresh(&mut self, units: &mut Units) -> Ledger {
        self.stale = false;
        for id in self.queues.ids() {
            self.queues[id].inactive = self.inactivity(&self.queues[id].spec);
            self.queues[id].locals.clear();
            self.queues[id].orders_users = self.queues[id].spec.limits.fair_users.is_some();
        }
        for id in self.locals.ids() {
            let named = self.locals[id].spec.as_ref().and_then(|spec| self.queues.find(&spec.cluster_queue));
            let parent = named.filter(|&queue| self.queues[queue].exists);
            self.locals[id].parent = parent;
            self.locals[id].open_to = parent.filter(|_| self.closure(self.locals.key(id)).is_none());
            if let Some((parent, spec)) = parent.zip(self.locals[id].spec.as_ref()) {
                self.queues[parent].locals.push(id);
                self.queues[parent].orders_users |= spec.limits.fair_users.is_some();
            }
        }
        let specs: Vec<_> = self.queues.iter().map(|(id, _, queue)| (id, &queue.spec)).collect();
        build_ledger(&specs, &self.cohorts, units)
    }

    fn inactivity(&self, spec: &ClusterQueue) -> Option<Inactive> {
        let flavors = || spec.groups.iter().flat_map(|group| &group.flavors).map(|quotas| &quotas.flavor);
        let checks = || spec.checks.iter().map(|rule| &rule.check);
        let mut topologies = flavors().filter_map(|name| self.flavors.get(name)?.topology.as_ref());
        Some(if spec.terminating {
            ("Terminating", "it is being deleted".into())
        } else if let Some(why) = &spec.invalid {
            ("InvalidSpec", why.clone())
        } else if let Some(flaw) = spec.cohort.as_ref().and_then(|cohort| self.flaw_of(cohort)) {
            flaw
        } else if let Some(name) = flavors().find(|name| !self.flavors.contains_key(*name)) {
            ("FlavorNotFound", format!("ResourceFlavor \"{name}\" does not exist"))
        } else if let Some(name) = topologies.find(|name| !self.topologies.contains_key(*name)) {
            ("TopologyNotFound", format!("Topology \"{name}\" does not exist"))
        } else if let Some(name) = checks().find(|name| !self.checks.contains_key(*name)) {
            ("AdmissionCheckNotFound", format!("AdmissionCheck \"{name}\" does not exist"))
        } else if let Some(name) = checks().find(|name| self.checks.get(*name) == Some(&false)) {
            ("AdmissionCheckInactive", format!("AdmissionCheck {name} is not active"))
        } else if spec.stop != StopPolicy::None {
            ("Stopped", "it is stopped".into())
        } else {
            return None;
        })
    }

    /// Why no workload of a LocalQueue is admitted. A stop is named only if nothing else is wrong.
    pub fn closure(&self, id: &LocalQueueId) -> Option<Blocker> {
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
        let labels = self.namespaces.get(&namespace).unwrap_or(&unlabelled);
        let welcome = parent.spec.namespaces.as_ref().is_some_and(|selector| selector.matches(labels));
        match parent.inactive.clone() {
            Some((reason, message)) if welcome || reason != "Stopped" => {
                Some(Blocker::QueueInactive { queue, reason, message })
            }
            _ if !welcome => Some(Blocker::NamespaceRefused { queue, namespace }),
            _ => (spec.stop != StopPolicy::None).then_some(Blocker::LocalQueueStopped { name }),
        }
    }
}
