//! What administrators set up: nodes, namespaces, queues and classes. It keeps what the lifecycles
//! need, tells the scheduler, and says who else must be reconciled.

use std::collections::{BTreeMap, BTreeSet};

use kube::Resource;

use super::referents::Referents;
use super::watches::Setup;
use super::work_queue::Key;
use crate::api::config::Config;
use crate::api::kueue::{AdmissionCheck, ClusterQueue, Cohort, LocalQueue, ResourceFlavor, Topology};
use crate::api::watch::Change;
use crate::lifecycle::loss::{NodeHealth, Nodes};
use crate::lifecycle::maintenance::Calendar;
use crate::lifecycle::notice;
use crate::model::{self, Effect, Event, HOSTNAME, LocalQueueId, Name, Time};
use crate::scheduler::Scheduler;
use crate::translate::devices::Slices;
use crate::translate::node::NodeState;
use crate::translate::{self, Environment, queues};

/// Who is affected by a change, beyond the scheduler.
#[derive(Debug, PartialEq, Eq)]
pub enum Affected {
    None,
    /// An object whose status or finalizer muster keeps. `edited` is false for a new status alone.
    Object {
        key: Key,
        edited: bool,
    },
    /// The node's health, or whether it is set aside.
    Node(Name),
    /// What jobs request, or whether they are queued: in one namespace, or in all.
    Jobs(Option<Name>),
    /// The same, for the jobs that have claims of volumes or devices.
    Claims(Option<Name>),
    /// What the ResourceQuotas of this namespace have left.
    ResourceQuota(Name),
    /// The value of this WorkloadPriorityClass.
    Priority(Name),
}

pub struct NodeRecord {
    pub uid: Name,
    hostname: Option<String>,
    pub set_aside_until: Option<Time>,
}

#[derive(Default)]
pub struct SetupCache {
    pub environment: Environment,
    pub referents: Referents,
    pub slices: Slices,
    /// Quota has come or gone by which a DeviceClass may be charged.
    pub has_new_quotas: bool,
    /// The namespaces whose queues have other time limits than before. `None` stands for all.
    pub retimed: BTreeSet<Option<Name>>,
    pub flavors: BTreeMap<Name, ResourceFlavor>,
    pub topologies: BTreeMap<Name, Topology>,
    pub checks: BTreeMap<Name, AdmissionCheck>,
    pub cohorts: BTreeMap<Name, Cohort>,
    pub cluster_queues: BTreeMap<Name, ClusterQueue>,
    pub local_queues: BTreeMap<LocalQueueId, LocalQueue>,
    pub nodes: BTreeMap<Name, NodeRecord>,
    pub health: Nodes,
    pub calendar: Calendar,
    /// The names of the objects by which node autoscalers show.
    pub autoscalers: BTreeSet<Name>,
    /// Whether each namespace's jobs may be queued.
    pub managed: BTreeMap<Name, bool>,
    /// The namespaces that are being deleted.
    pub terminating: BTreeSet<Name>,
    by_hostname: BTreeMap<String, BTreeSet<Name>>,
}

impl SetupCache {
    pub fn apply(
        &mut self,
        change: Setup,
        config: &Config,
        scheduler: &mut Scheduler,
        now: Time,
    ) -> Affected {
        let mut sync_scheduler = |event| scheduler.apply(event, now);
        let environment = &mut self.environment;
        match change {
            Setup::Node(change) => self.node(change, config, now, sync_scheduler),
            Setup::Namespace(Change::Set(id, namespace)) => {
                let labels = namespace.metadata.labels;
                let managed =
                    translate::selector(&config.managed_namespaces).is_ok_and(|s| s.matches(&labels));
                sync_scheduler(Event::Namespace(id.name.clone(), labels));
                let changed = self.managed.insert(id.name.clone(), managed) != Some(managed);
                let is_going = match namespace.metadata.deletion_timestamp {
                    Some(_) => self.terminating.insert(id.name.clone()),
                    None => self.terminating.remove(&id.name),
                };
                if changed || is_going { Affected::Jobs(Some(id.name)) } else { Affected::None }
            }
            Setup::Namespace(Change::Gone(id)) => {
                self.managed.remove(&id.name);
                self.terminating.remove(&id.name);
                sync_scheduler(Event::NamespaceGone(id.name));
                Affected::None
            }
            Setup::Topology(change) => {
                sync_scheduler(event(
                    &change,
                    |topology| Event::Topology(queues::topology(topology)),
                    Event::TopologyGone,
                ));
                keep(&mut self.topologies, name(&change), change, Key::Topology)
            }
            Setup::Check(change) => {
                sync_scheduler(event(&change, queues::check, Event::CheckGone));
                keep(&mut self.checks, name(&change), change, Key::Check)
            }
            Setup::Flavor(change) => {
                sync_scheduler(event(
                    &change,
                    |flavor| Event::Flavor(queues::flavor(flavor)),
                    Event::FlavorGone,
                ));
                keep(&mut self.flavors, name(&change), change, Key::Flavor)
            }
            Setup::Autoscaler(change) => {
                match change {
                    Change::Set(id, _) => self.autoscalers.insert(id.name),
                    Change::Gone(id) => self.autoscalers.remove(&id.name),
                };
                sync_scheduler(Event::Autoscaler(!self.autoscalers.is_empty()));
                Affected::None
            }
            Setup::Cohort(change) => {
                sync_scheduler(event(
                    &change,
                    |cohort| Event::Cohort(queues::cohort(cohort)),
                    Event::CohortGone,
                ));
                keep(&mut self.cohorts, name(&change), change, Key::Cohort)
            }
            Setup::ClusterQueue(change) => {
                sync_scheduler(event(
                    &change,
                    |queue| Event::ClusterQueue(queues::cluster_queue(queue)),
                    Event::ClusterQueueGone,
                ));
                let metadata = if let Change::Set(_, queue) = &change { Some(&queue.metadata) } else { None };
                self.retimed.extend(
                    environment.time_limits.set_cluster_queue(name(&change), metadata).then_some(None),
                );
                let affected = keep(&mut self.cluster_queues, name(&change), change, Key::ClusterQueue);
                if matches!(affected, Affected::Object { edited: true, .. }) {
                    self.has_new_quotas |= self.follow_quotas(config, sync_scheduler);
                }
                affected
            }
            Setup::LocalQueue(change) => {
                let (namespace, name) = namespaced(&change);
                let id = LocalQueueId { namespace, name };
                let gone = |_| Event::LocalQueueGone(id.clone());
                sync_scheduler(event(&change, |queue| Event::LocalQueue(queues::local_queue(queue)), gone));
                let queue = if let Change::Set(_, queue) = &change { Some(queue) } else { None };
                let route =
                    queue.map(|it| (&it.metadata, it.spec.cluster_queue.as_deref().unwrap_or_default()));
                if environment.time_limits.set_local_queue(&id, route) {
                    self.retimed.insert(Some(id.namespace.clone()));
                }
                keep(&mut self.local_queues, id, change, Key::LocalQueue)
            }
            Setup::WorkloadPriority(change) => {
                let class = name(&change);
                let changed = replace(
                    &mut environment.workload_priorities,
                    class.clone(),
                    change.map(|class| class.value),
                );
                if changed { Affected::Priority(class) } else { Affected::None }
            }
            Setup::PriorityClass(change) => everywhere(&mut environment.priority_classes, change),
            Setup::RuntimeClass(change) => everywhere(&mut environment.runtime_classes, change),
            Setup::LimitRange(change) => in_its_namespace(&mut environment.limit_ranges, change),
            Setup::ResourceQuota(change) => {
                match in_its_namespace(&mut environment.resource_quotas, change) {
                    Affected::Jobs(Some(namespace)) => Affected::ResourceQuota(namespace),
                    unchanged => unchanged,
                }
            }
            Setup::Claimable(change) => self.claimable(change, config, sync_scheduler),
        }
    }

    fn node(
        &mut self,
        change: Change<NodeState>,
        config: &Config,
        now: Time,
        mut sync_scheduler: impl FnMut(Event),
    ) -> Affected {
        let name = name(&change);
        let (old_health, old) = (self.health.remove(&name), self.nodes.remove(&name));
        if let Some(hostname) = old.as_ref().and_then(|old| old.hostname.as_ref())
            && self.by_hostname.get_mut(hostname).is_some_and(|nodes| nodes.remove(&name) && nodes.is_empty())
        {
            self.by_hostname.remove(hostname);
        }
        let old_window = old_health.as_ref().and_then(|old| old.maintenance);
        let Change::Set(
            _,
            NodeState {
                mut node,
                maintenance,
                uid,
                not_ready_since,
                lost,
                fenced,
                cordoned,
                set_aside_until,
                ..
            },
        ) = change
        else {
            self.calendar.set(&name, old_window, None);
            sync_scheduler(Event::NodeGone(name.clone()));
            return Affected::Node(name);
        };
        let unreadable = |why: &String| tracing::warn!(node = %name, "its maintenance is ignored: {why}");
        let maintenance =
            maintenance.and_then(|it| it.inspect_err(unreadable).ok()).filter(|it| now < it.end);
        node.maintenance = maintenance;
        self.calendar.set(&name, old_window, Some(&node));
        let omens = notice::omens(&node.taints, old_health.as_ref().map_or(&[], |old| &old.omens), now);
        let failing = failing_resources(&node, config);
        let health = NodeHealth { not_ready_since, lost, fenced, cordoned, failing, omens, maintenance };
        let same = old_health.as_ref() == Some(&health)
            && old.is_some_and(|old| old.set_aside_until == set_aside_until);
        let hostname = node.labels.get(HOSTNAME).cloned();
        if let Some(hostname) = &hostname {
            self.by_hostname.entry(hostname.clone()).or_default().insert(name.clone());
        }
        self.health.insert(name.clone(), health);
        self.nodes.insert(name.clone(), NodeRecord { uid, hostname, set_aside_until });
        sync_scheduler(Event::Node(node));
        if same { Affected::None } else { Affected::Node(name) }
    }

    /// How a placement names a node: by its hostname label, unless that is missing or shared.
    pub fn hostname_of(&self, node: &str) -> String {
        let hostname = self.nodes.get(node).and_then(|record| record.hostname.as_ref());
        hostname.filter(|hostname| self.by_hostname[*hostname].len() == 1).map_or(node, String::as_str).into()
    }

    pub fn node_of(&self, hostname: &str) -> Name {
        let sharing = self.by_hostname.get(hostname);
        sharing
            .and_then(|nodes| nodes.get(hostname).or(nodes.first()))
            .cloned()
            .unwrap_or_else(|| hostname.into())
    }

    pub fn cluster_queue_of(&self, queue: &LocalQueueId) -> Option<&str> {
        self.local_queues.get(queue)?.spec.cluster_queue.as_deref()
    }
}

fn failing_resources(node: &model::Node, config: &Config) -> Vec<Name> {
    let autopilot = &config.appwrapper.autopilot;
    let failing = autopilot.resources.iter().filter(|(_, labels)| {
        labels.iter().any(|label| {
            label.effect == Effect::NoExecute && node.labels.get(&label.key) == Some(&label.value)
        })
    });
    failing.filter(|_| autopilot.monitor_nodes).map(|(resource, _)| resource.as_str().into()).collect()
}

pub fn namespaced<T>(change: &Change<T>) -> (Name, Name) {
    let (Change::Set(id, _) | Change::Gone(id)) = change;
    (id.namespace.clone(), id.name.clone())
}

pub fn name<T>(change: &Change<T>) -> Name {
    namespaced(change).1
}

fn event<T>(change: &Change<T>, set: impl FnOnce(&T) -> Event, gone: impl FnOnce(Name) -> Event) -> Event {
    match change {
        Change::Set(_, object) => set(object),
        Change::Gone(id) => gone(id.name.clone()),
    }
}

/// Whether that changed anything.
pub fn replace<K: Ord, T: PartialEq>(all: &mut BTreeMap<K, T>, key: K, change: Change<T>) -> bool {
    let (_, new) = change.split();
    let changed = all.get(&key) != new.as_ref();
    match new {
        Some(new) => all.insert(key, new),
        None => all.remove(&key),
    };
    changed
}

fn everywhere<T: PartialEq>(all: &mut BTreeMap<Name, T>, change: Change<T>) -> Affected {
    if replace(all, name(&change), change) { Affected::Jobs(None) } else { Affected::None }
}

fn in_its_namespace<T: PartialEq>(all: &mut BTreeMap<(Name, Name), T>, change: Change<T>) -> Affected {
    let key = namespaced(&change);
    if replace(all, key.clone(), change) { Affected::Jobs(Some(key.0)) } else { Affected::None }
}

fn keep<K: Ord + Clone, T: Resource + PartialEq>(
    all: &mut BTreeMap<K, T>,
    id: K,
    change: Change<T>,
    key: fn(K) -> Key,
) -> Affected {
    let edits = |all: &BTreeMap<K, T>| {
        all.get(&id).map(|object| (object.meta().generation, object.meta().finalizers.clone()))
    };
    let before = edits(all);
    replace(all, id.clone(), change);
    Affected::Object { edited: edits(all) != before, key: key(id) }
}
