//! The worker clusters of a manager: their set-up, their credentials, and what each is sent.
//!
//! Every worker has watches and a work queue of its own, and no batch of the manager's own has a request
//! to a worker. So one that is slow or dead holds up nothing else.

mod setup;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde::Deserialize;

pub use self::worker::RemoteEvent;
use self::worker::Worker;
use super::batch::{Batch, Report};
use super::watches::{Subscription, WatchEvent};
use super::work_queue::{Key, Lane};
use super::{Controller, Effect, STRIDE};
use crate::api::kubeconfig::Credentials;
use crate::api::kueue::{MultiKueueCluster, MultiKueueConfig};
use crate::api::watch::{Change, Update};
use crate::api::write::{Kind, Verb};
use crate::api::{names, time};
use crate::lifecycle::dispatch::{Link, Local, Site, copies};
use crate::lifecycle::request::{Clock, Request};
use crate::model::{Name, Time, WorkloadId};

pub enum WorkerEffect {
    Connect(Box<Credentials>),
    /// Its watches end, and its requests are given up.
    Disconnect,
    Watch(Subscription),
    Run(Batch),
}

pub enum WorkerInput {
    Watch(Update<WatchEvent>),
    Done(Report),
    /// No client could be made of its credentials.
    Unusable(&'static str),
}

/// The one key that is kept of a Secret.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Secret {
    data: SecretData,
}

#[derive(Default, Deserialize)]
struct SecretData {
    kubeconfig: Option<ByteString>,
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Secret")
    }
}

#[derive(Debug)]
pub enum FleetEvent {
    Config(Change<MultiKueueConfig>),
    Cluster(Change<MultiKueueCluster>),
    Secret(Change<Secret>),
}

#[derive(Default)]
pub struct Fleet {
    configs: BTreeMap<Name, Vec<String>>,
    clusters: BTreeMap<Name, MultiKueueCluster>,
    secrets: BTreeMap<Name, Secret>,
    /// One for each of `clusters`.
    workers: BTreeMap<Name, Worker>,
    /// The kinds of job that are watched in every worker.
    kinds: BTreeSet<Kind>,
    /// How many connections have been made. Each is known by its number.
    connections: u32,
    /// When a cluster last came or went. One that is missing has been for at least so long.
    changed_at: Time,
    pub effects: Vec<Effect>,
}

impl Fleet {
    pub fn observe(&mut self, event: FleetEvent) {
        fn keep<T>(all: &mut BTreeMap<Name, T>, change: Change<T>) {
            match change.split() {
                (id, Some(new)) => all.insert(id.name, new),
                (id, None) => all.remove(&id.name),
            };
        }
        match event {
            FleetEvent::Config(change) => keep(&mut self.configs, change.map(|it| it.spec.clusters)),
            FleetEvent::Cluster(change) => keep(&mut self.clusters, change),
            FleetEvent::Secret(change) => keep(&mut self.secrets, change),
        }
    }

    pub fn is_unused(&self) -> bool {
        self.configs.is_empty() && self.clusters.is_empty()
    }

    /// The clusters of a MultiKueueConfig.
    pub fn members(&self, config: &str) -> &[String] {
        self.configs.get(config).map_or(&[], Vec::as_slice)
    }

    /// What a cluster has of a Workload whose job is of this kind.
    pub fn site<'a>(&'a self, name: &'a str, id: &WorkloadId, kind: Option<&Kind>) -> Site<'a> {
        let (Some(cluster), Some(worker)) = (self.clusters.get(name), self.workers.get(name)) else {
            let link =
                Link::Down { since: self.changed_at, why: "there is no such MultiKueueCluster".into() };
            let (server, jobs) = Default::default();
            return Site {
                name,
                server,
                link,
                exists: false,
                is_lost: false,
                serves: true,
                copy: None,
                jobs,
                refusal: None,
            };
        };
        let mut site = worker.site(name, id, kind);
        site.is_lost = cluster.is_lost();
        // An earlier leader may have seen it go.
        let stored = cluster.activity().filter(|it| it.status == "False" && it.reason != setup::LOST);
        if let (Link::Down { since, .. }, Some(stored)) = (&mut site.link, stored) {
            *since = time::to_model(&stored.last_transition_time).min(*since);
        }
        // Two names may lead to one cluster, and neither must delete what the other has made.
        let is_its = |meta: &ObjectMeta| {
            let maker = meta.annotations.as_ref().and_then(|all| all.get(names::CLUSTER));
            maker.is_none_or(|maker| maker == name || !self.clusters.contains_key(maker.as_str()))
        };
        site.copy.take_if(|copy| !is_its(&copy.metadata));
        site.jobs.retain(|job| is_its(&job.metadata));
        site
    }

    /// Has every worker watch the jobs of this kind.
    fn follow_kind(&mut self, kind: Kind, origin: &str) {
        if self.kinds.insert(kind.clone()) {
            self.workers.values_mut().for_each(|worker| worker.watch(&kind, origin, &mut self.effects));
        }
    }

    /// Has the workers look again that have something of this Workload, or that `is_named`.
    pub fn touch(&mut self, id: &WorkloadId, is_named: impl Fn(&str) -> bool) {
        let concerned = self.workers.iter_mut().filter(|(name, worker)| is_named(name) || worker.has(id));
        concerned.for_each(|(_, worker)| worker.touch(id));
    }
}

impl Controller {
    pub(super) fn hear_worker(&mut self, connection: u32, input: WorkerInput, now: Time) {
        let fleet = &mut self.checks.fleet;
        let Some((name, worker)) = fleet.workers.iter_mut().find(|(_, it)| it.connection == connection)
        else {
            return;
        };
        let (name, before) = (name.clone(), worker.health());
        let changed = match input {
            WorkerInput::Watch(update) => worker.ingest(update, now),
            WorkerInput::Done(report) => worker.ended(report, &name, &mut self.counters, now),
            WorkerInput::Unusable(why) => {
                worker.fail(why);
                Vec::new()
            }
        };
        let has_news = worker.health() != before;
        // An earlier leader may have left a job of a kind that nothing here has now.
        let kinds: Vec<Kind> = changed.iter().filter_map(|id| worker.kind_of(id)).collect();
        kinds.into_iter().for_each(|kind| fleet.follow_kind(kind, &self.config.multi_kueue.origin));
        self.cache.touch(changed);
        if has_news {
            self.affected.checks = true;
            self.add_setup(Key::Worker(name));
        }
    }

    /// Tells the workers of a change to an entry.
    pub(super) fn follow_dispatch(&mut self, id: &Name) {
        let fleet = &mut self.checks.fleet;
        let objects =
            self.cache.jobs.get(id).map(|entry| &entry.objects).filter(|_| !fleet.workers.is_empty());
        let Some((objects, workload)) = objects.and_then(|it| Some((it, it.workload.as_deref()?))) else {
            return;
        };
        let is_dispatched = workload.is_dispatched() || workload.cluster().is_some();
        if let Some(kind) = objects.kind().filter(|_| is_dispatched) {
            fleet.follow_kind(kind, &self.config.multi_kueue.origin);
        }
        let is_named = |name: &str| {
            workload.cluster() == Some(name) || workload.nominated_clusters().iter().any(|it| it == name)
        };
        objects.workload_id().into_iter().for_each(|id| fleet.touch(&id, is_named));
    }

    /// Makes the batches for the workers, and returns when to do so again if nothing arrives.
    pub(super) fn serve_workers(&mut self, effects: &mut Vec<Effect>, now: Time) -> Option<Time> {
        let names: Vec<Name> = self.checks.fleet.workers.keys().cloned().collect();
        names.iter().filter_map(|name| self.serve_worker(name, effects, now)).min()
    }

    fn serve_worker(&mut self, name: &Name, effects: &mut Vec<Effect>, now: Time) -> Option<Time> {
        self.checks.fleet.workers.get_mut(name).filter(|worker| worker.is_live())?.catch_up(now);
        for _ in 0..STRIDE {
            let worker = self.checks.fleet.workers.get_mut(name)?;
            let Some((Key::Copy(id), _)) = worker.queue.next() else { return worker.queue.next_wake() };
            let entry = self.cache.by_workload.get(&id).and_then(|home| self.cache.jobs.get(home));
            let objects = entry.map(|entry| &entry.objects);
            let local = objects.and_then(|it| {
                Some(Local { workload: it.workload.as_deref()?, job: it.job(), config: &self.config })
            });
            let kind = objects.and_then(|it| it.kind()).filter(|kind| self.checks.fleet.kinds.contains(kind));
            let (site, mut clock) = (self.checks.fleet.site(name, &id, kind.as_ref()), Clock::new(now));
            let is_seen = site.link == Link::Live;
            let mut writes =
                if is_seen { copies::step(local.as_ref(), &site, &mut clock) } else { Vec::new() };
            let namespace = local.and_then(|it| it.workload.namespace()).unwrap_or_default().into();

            let (worker, key) = (self.checks.fleet.workers.get_mut(name)?, Key::Copy(id.clone()));
            clock.wake_at.into_iter().for_each(|at| worker.queue.wake(key.clone(), at));
            worker.note_plan(&id, writes.first().map(|write| write.verb));
            writes.retain(|write| write.verb != Verb::Create || !worker.is_sweeping());
            if writes.is_empty() {
                worker.queue.rest(&key);
                continue;
            }
            worker.queue.start(&key, Lane::Running, &namespace);
            writes.iter_mut().for_each(|write| write.pack());
            let sequences = vec![writes.into_iter().map(|write| vec![Request::Write(write)]).collect()];
            let batch = Batch { key, lane: Lane::Running, namespace, sequences, log_lines: 0 };
            effects.push(Effect::Worker(worker.connection, WorkerEffect::Run(batch)));
        }
        Some(now)
    }
}
