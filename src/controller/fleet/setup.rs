//! Connects to each cluster with what its Secret says now, and stores whether that works.

use std::collections::BTreeSet;

use super::worker::{Access, Worker};
use super::{Fleet, WorkerEffect};
use crate::api::kubeconfig::Credentials;
use crate::api::kueue::{AdmissionCheck, MultiKueueCluster};
use crate::api::write::{Target, Write};
use crate::api::{conditions, names};
use crate::controller::checks::Activity;
use crate::controller::watches::State;
use crate::controller::work_queue::Key;
use crate::controller::{Controller, Effect};
use crate::jobs::kinds::{self, Origin};
use crate::lifecycle::dispatch::{HICCUP, Link};
use crate::lifecycle::workload::{self, FINISHED};
use crate::metrics::{self, Registry};
use crate::model::{Name, Time, after};

/// The reason of the `Active` condition of a cluster that has been declared lost.
pub(super) const LOST: &str = "Lost";

impl Fleet {
    /// A check is active while any of its clusters is.
    pub fn activity(&self, check: &AdmissionCheck) -> Activity {
        let inactive = |reason, message| Activity::Inactive { reason, message };
        let Some(config) = check.fleet() else {
            return inactive("BadConfig", "spec.parameters must name a MultiKueueConfig".into());
        };
        let Some(members) = self.configs.get(config) else {
            return inactive("BadConfig", format!("MultiKueueConfig {config:?} does not exist"));
        };
        let known = || members.iter().filter_map(|name| self.clusters.get(name.as_str()));
        if known().any(MultiKueueCluster::is_active) {
            Activity::Active
        } else if known().any(|cluster| cluster.activity().is_none()) {
            Activity::Unknown
        } else {
            inactive("NoUsableClusters", format!("none of its clusters is active: {}", members.join(", ")))
        }
    }
}

impl Controller {
    /// The set-up, or a Secret, has changed.
    pub(in crate::controller) fn review_fleet(&mut self, now: Time) {
        let (fleet, settings) = (&mut self.checks.fleet, &self.config.multi_kueue);
        let wanted: BTreeSet<&str> = fleet.clusters.values().filter_map(|it| it.secret().ok()).collect();
        self.watches.follow_secrets(&settings.namespace, &wanted);
        fleet.secrets.retain(|name, _| wanted.contains(&**name));
        // Any worker has these.
        let usual = kinds::queueable().map(|it| it.info()).filter(|it| it.origin != Origin::Operator);
        fleet.kinds.extend(usual.filter(|it| it.managed_by.is_some()).map(|it| it.kind()));

        let names: BTreeSet<Name> = fleet.clusters.keys().chain(fleet.workers.keys()).cloned().collect();
        if fleet.changed_at == Time::default() || names.len() != fleet.clusters.len() {
            fleet.changed_at = now;
        }
        for name in names {
            let access = self.checks.fleet.clusters.get(&name).map(|cluster| self.access(cluster));
            let fleet = &mut self.checks.fleet;
            let is_same = |old: &Worker| access.as_ref().is_some_and(|new| old.access == *new);
            if !fleet.workers.get(&name).is_some_and(is_same) {
                let old = fleet.workers.remove(&name);
                fleet.effects.extend(old.map(|old| Effect::Worker(old.connection, WorkerEffect::Disconnect)));
                let Some(access) = access else { continue };
                fleet.connections += 1;
                let (origin, effects) = (&self.config.multi_kueue.origin, &mut fleet.effects);
                let worker = Worker::connect(fleet.connections, access, &fleet.kinds, origin, effects, now);
                fleet.workers.insert(name.clone(), worker);
            }
            // It may have been declared lost.
            fleet.workers.get_mut(&name).into_iter().for_each(Worker::touch_all);
            self.add_setup(Key::Worker(name));
        }
    }

    fn access(&self, cluster: &MultiKueueCluster) -> Access {
        let name = match cluster.secret() {
            Ok(name) => name,
            Err(why) => return Access::Denied(why),
        };
        let title = format!("Secret {}/{name}", self.config.multi_kueue.namespace);
        match (self.checks.fleet.secrets.get(name), self.watches.of_secret(name)) {
            (Some(secret), _) => match secret.data.kubeconfig.as_ref().map(|it| Credentials::parse(&it.0)) {
                Some(Ok(credentials)) => Access::Granted(credentials),
                Some(Err(why)) => Access::Denied(format!("the kubeconfig in {title} cannot be used: {why}")),
                None => Access::Denied(format!("{title} has no key kubeconfig")),
            },
            (None, State::Live) => Access::Denied(format!("{title} does not exist")),
            (None, State::Refused { message, .. }) => {
                Access::Denied(format!("{title} cannot be read: {message}"))
            }
            (None, _) => Access::Unread,
        }
    }

    /// The write that brings a MultiKueueCluster's `Active` condition up to date.
    pub(in crate::controller) fn activate_worker(&mut self, name: &Name, now: Time) -> Option<Write> {
        let (cluster, worker) = (self.checks.fleet.clusters.get(name)?, self.checks.fleet.workers.get(name)?);
        let (is_active, reason, message) = match worker.link(None) {
            _ if cluster.is_lost() => {
                (false, LOST, format!("an admin has declared it lost, with {}", names::LOST))
            }
            Link::Live => (true, "Active", "Connected".into()),
            Link::Connecting => return None,
            Link::Down { why, .. } if !worker.has_credentials() => (false, "BadKubeConfig", why),
            Link::Down { since, .. } if cluster.is_active() && now < after(since, HICCUP) => {
                self.work_queue.wake(Key::Worker(name.clone()), after(since, HICCUP));
                return None;
            }
            Link::Down { why, .. } => (false, "ClientConnectionFailed", why),
        };
        let stored = cluster.status.clone().unwrap_or_default();
        let mut status = stored.clone();
        conditions::set(&mut status.conditions, "Active", is_active, reason, &message, now);
        conditions::observe(&mut status.conditions, &[], cluster.metadata.generation);
        (status != stored).then(|| Target::of(cluster).put_status(&status))
    }

    pub(in crate::controller) fn read_fleet(&self, registry: &mut Registry) {
        for (name, cluster) in &self.checks.fleet.clusters {
            registry.add(
                &metrics::names::WORKER_ACTIVE,
                &[("cluster", name)],
                f64::from(cluster.is_active()),
            );
            registry.add(&metrics::names::WORKER_JOBS, &[("cluster", name)], 0.0);
        }
        let workloads = self.cache.unpacked().filter_map(|(_, entry)| entry.objects.workload.as_deref());
        for cluster in workloads.filter(|it| !workload::holds(it, FINISHED)).filter_map(|it| it.cluster()) {
            registry.add(&metrics::names::WORKER_JOBS, &[("cluster", cluster)], 1.0);
        }
    }
}
