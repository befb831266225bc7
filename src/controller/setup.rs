//! What muster writes on administrators' objects: queue status, in-use finalizers, nodes set aside.

use std::collections::HashMap;

use kube::Resource;
use serde::Serialize;
use serde_json::json;

use super::Controller;
use super::checks::Activity;
use super::work_queue::{Key, Lane};
use crate::api::kueue::{ClusterQueue, QueueStatus};
use crate::api::write::{Kind, Target, Write, set_finalizer};
use crate::api::{conditions, duration, names};
use crate::lifecycle::request::{Request, Sequence};
use crate::model::{Name, Span, Time, after};
use crate::translate::{limits, status};

const ONE_QUEUE_EVERY: Span = Span::seconds(1);
const ANY_QUEUE_EVERY: Span = Span::milliseconds(50);
const LONGEST_LAG: Span = Span::seconds(5);

/// Spaces out status writes, so that one covers many admissions.
#[derive(Default)]
pub struct Pace {
    written: HashMap<Key, Time>,
    next_slot: Time,
}

impl Controller {
    pub(super) fn add_setup(&mut self, key: Key) {
        self.work_queue.add(key, Lane::Setup, Name::default());
    }

    pub(super) fn edited(&mut self, key: Key) {
        if let Key::ClusterQueue(queue) = &key {
            let leaving = self
                .setup_cache
                .flavors
                .iter()
                .filter(|(_, flavor)| flavor.metadata.deletion_timestamp.is_some());
            let keys: Vec<Key> = leaving.map(|(name, _)| Key::Flavor(name.clone())).collect();
            keys.into_iter().for_each(|key| self.add_setup(key));
            // It may ask for other checks than its workloads have.
            let has_checks = self
                .setup_cache
                .cluster_queues
                .get(queue)
                .is_some_and(|q| q.spec.admission_checks_strategy.is_some());
            let checking = self.cache.unpacked().filter(|(_, entry)| {
                let status = entry.objects.workload.as_ref().and_then(|workload| workload.status.as_ref());
                status.is_some_and(|s| {
                    (has_checks || !s.admission_checks.is_empty())
                        && s.admission.as_ref().is_some_and(|a| *a.cluster_queue == **queue)
                })
            });
            self.cache.touched.extend(Vec::from_iter(checking.map(|(id, _)| id.clone())));
        }
        if let Key::Check(_) = &key {
            self.affected.checks = true;
        }
        if let Key::Flavor(_) = &key {
            let leaving =
                self.setup_cache.topologies.iter().filter(|(_, it)| it.metadata.deletion_timestamp.is_some());
            let keys: Vec<Key> = leaving.map(|(name, _)| Key::Topology(name.clone())).collect();
            keys.into_iter().for_each(|key| self.add_setup(key));
        }
        if let Key::ClusterQueue(_) | Key::LocalQueue(_) = key {
            self.track_series(&key);
            self.affected.checks |= !self.checks.fleet.is_unused();
        }
        self.pace.written.remove(&key);
        self.add_setup(key);
    }

    pub(super) fn note_changed_queues(&mut self, now: Time) {
        let changed = self.scheduler.take_changed();
        let keys = (changed.cluster_queues.into_iter().map(Key::ClusterQueue))
            .chain(changed.local_queues.into_iter().map(Key::LocalQueue))
            .chain(changed.cohorts.into_iter().map(Key::Cohort));
        keys.for_each(|key| self.pace_status(key, now));
    }

    pub(super) fn pace_status(&mut self, key: Key, now: Time) {
        if self.work_queue.has_timer(&key) {
            return;
        }
        let pace = &mut self.pace;
        pace.next_slot = after(pace.next_slot.max(now), ANY_QUEUE_EVERY).min(after(now, LONGEST_LAG));
        let rested = pace.written.get(&key).map_or(now, |written| after(*written, ONE_QUEUE_EVERY));
        self.work_queue.wake(key, rested.max(pace.next_slot));
    }

    pub(super) fn reconcile_setup(&mut self, key: &Key, now: Time) -> Sequence {
        let write = match key {
            Key::Node(name) => return self.reconcile_node(name, now).unwrap_or_default(),
            Key::Flavor(name) => self.reconcile_flavor(name),
            Key::Topology(name) => self.reconcile_topology(name),
            Key::Check(name) => self.activate_check(name, now),
            Key::Worker(name) => self.activate_worker(name, now),
            _ => self.reconcile_queue(key, now),
        };
        let Some(write) = write else {
            self.pace.written.remove(key);
            return Vec::new();
        };
        self.pace.written.insert(key.clone(), now);
        vec![vec![Request::Write(write)]]
    }

    fn reconcile_queue(&mut self, key: &Key, now: Time) -> Option<Write> {
        match key {
            Key::ClusterQueue(name) => {
                let (queue, report) =
                    (self.setup_cache.cluster_queues.get(name)?, self.scheduler.cluster_queue(name)?);
                let gpu_account = self.scheduler.cluster_queue_account(name).and_then(limits::to_status);
                let status = QueueStatus { gpu_account, ..status::cluster_queue(queue, &report, now) };
                in_use(queue, report.reserving > 0).or_else(|| put(queue, &queue.status, status))
            }
            Key::LocalQueue(id) => {
                let (queue, report) =
                    (self.setup_cache.local_queues.get(id)?, self.scheduler.local_queue(id)?);
                let gpu_account = self.scheduler.local_queue_account(id).and_then(limits::to_status);
                put(
                    queue,
                    &queue.status,
                    QueueStatus { gpu_account, ..status::local_queue(queue, &report, now) },
                )
            }
            Key::Cohort(name) => {
                let (cohort, report) = (self.setup_cache.cohorts.get(name)?, self.scheduler.cohort(name)?);
                put(cohort, &cohort.status, status::cohort(cohort, &report, now))
            }
            Key::JobEntry(_) | Key::Flavor(_) | Key::Topology(_) | Key::Check(_) | Key::Node(_) => None,
            Key::Worker(_) | Key::Copy(_) => None,
        }
    }

    fn reconcile_flavor(&self, name: &Name) -> Option<Write> {
        let refers = |queue: &ClusterQueue| {
            queue
                .spec
                .resource_groups
                .iter()
                .flat_map(|group| &group.flavors)
                .any(|flavor| *flavor.name == **name)
        };
        in_use(self.setup_cache.flavors.get(name)?, self.setup_cache.cluster_queues.values().any(refers))
    }

    fn reconcile_topology(&self, name: &Name) -> Option<Write> {
        let mut named =
            self.setup_cache.flavors.values().filter_map(|flavor| flavor.spec.topology_name.as_deref());
        in_use(self.setup_cache.topologies.get(name)?, named.any(|topology| topology == &**name))
    }

    fn activate_check(&self, name: &Name, now: Time) -> Option<Write> {
        let check = self.setup_cache.checks.get(name)?;
        let (is_active, reason, message) = match self.checks.activity(check)? {
            Activity::Active => (true, "Active", "muster serves this check".to_owned()),
            Activity::Inactive { reason, message } => (false, reason, message),
            Activity::Unknown => return None,
        };
        let mut status = check.status.clone().unwrap_or_default();
        conditions::set(&mut status.conditions, "Active", is_active, reason, &message, now);
        conditions::observe(&mut status.conditions, &[], check.metadata.generation);
        put(check, &check.status, status)
    }

    fn reconcile_node(&mut self, name: &Name, now: Time) -> Option<Sequence> {
        let node = self.setup_cache.nodes.get(name)?;
        let target = Target::named(Kind::new("v1", "Node"), "", name, &node.uid);
        let mark = |until: Option<String>| {
            Request::Write(
                target.clone().patch(json!({"metadata": {"annotations": {names::SET_ASIDE_UNTIL: until}}})),
            )
        };
        match node.set_aside_until {
            Some(until) if now < until => {
                self.work_queue.wake(Key::Node(name.clone()), until);
                None
            }
            Some(_) => Some(vec![vec![mark(None)]]),
            None => {
                let rules = &self.config.faults.set_aside;
                let jobs = self.suspects.verdict(name, self.setup_cache.nodes.len(), rules, now)?;
                let until = after(now, rules.duration).to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
                let message = format!(
                    "{jobs} faults within {} were put down to this node (jobs that failed here ran well elsewhere, \
                     or its kubelet turned pods away), so it gets no new gangs until {until}. \
                     To release it: kubectl annotate node {name} {}-",
                    duration::format(rules.within),
                    names::SET_ASIDE_UNTIL
                );
                tracing::warn!(node = %name, "{message}");
                Some(vec![
                    vec![mark(Some(until))],
                    vec![Request::Note(target.event(true, "SetAside", &message, now))],
                ])
            }
        }
    }
}

/// The finalizer goes on when the object is made, and comes off once it is deleted and unused.
fn in_use<K: Resource<DynamicType = ()>>(object: &K, is_used: bool) -> Option<Write> {
    match object.meta().deletion_timestamp {
        None => set_finalizer(object, names::IN_USE, true),
        Some(_) => set_finalizer(object, names::IN_USE, false).filter(|_| !is_used),
    }
}

fn put<K: Resource<DynamicType = ()>, S: Serialize + PartialEq + Default>(
    object: &K,
    stored: &Option<S>,
    status: S,
) -> Option<Write> {
    (*stored.as_ref().unwrap_or(&S::default()) != status).then(|| Target::of(object).put_status(&status))
}
