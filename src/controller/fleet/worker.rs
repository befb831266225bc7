//! One connection to a worker cluster: its watches, what they have shown, and its work queue.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde::Deserialize;

use super::WorkerEffect;
use crate::api::kubeconfig::Credentials;
use crate::api::kueue::Workload;
use crate::api::watch::{Change, Decode, Health, News, Source, Update, drop_bookkeeping};
use crate::api::write::{Kind, Outcome, Verb};
use crate::api::{Json, names};
use crate::controller::Effect;
use crate::controller::batch::{Report, Response};
use crate::controller::entry::workload_id;
use crate::controller::watches::{Subscription, WatchEvent};
use crate::controller::work_queue::{Key, Lane, WorkQueue};
use crate::jobs::{kinds, ownership};
use crate::lifecycle::dispatch::{Link, Refusal, RemoteJob, Site};
use crate::metrics::{self, Registry};
use crate::model::{Name, Time, WorkloadId};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct JobOutline {
    metadata: ObjectMeta,
    status: Option<Json>,
}

#[derive(Debug)]
pub enum RemoteEvent {
    Copy(Box<Change<Workload>>),
    Job(Box<Change<JobOutline>>),
}

#[derive(PartialEq, Eq)]
pub enum Access {
    /// Its Secret has yet to be read.
    Unread,
    Denied(String),
    Granted(Credentials),
}

struct Watch {
    kind: Kind,
    link: Link,
    /// The HTTP status with which it is down, or 0.
    status: u16,
    reached: u64,
}

/// What the cluster has under the name of one Workload.
#[derive(Default)]
struct Remote {
    copy: Option<Workload>,
    jobs: Vec<RemoteJob>,
    refusal: Option<Refusal>,
}

pub struct Worker {
    pub connection: u32,
    pub access: Access,
    /// Why no client could be made.
    flaw: Option<&'static str>,
    since: Time,
    /// That of Workloads is the first.
    watches: Vec<Watch>,
    remotes: BTreeMap<WorkloadId, Remote>,
    /// The Workload of each job, by the job's UID.
    homes: BTreeMap<Name, WorkloadId>,
    pub queue: WorkQueue,
    /// The jobs that it had when it returned, and that may be stale. Nothing is created before they are seen to.
    unswept: BTreeSet<WorkloadId>,
    /// What was to be created meanwhile.
    postponed: BTreeSet<WorkloadId>,
}

impl Worker {
    pub fn connect(
        connection: u32,
        access: Access,
        kinds: &BTreeSet<Kind>,
        origin: &str,
        effects: &mut Vec<Effect>,
        since: Time,
    ) -> Self {
        if let Access::Granted(credentials) = &access {
            effects.push(Effect::Worker(connection, WorkerEffect::Connect(credentials.clone().into())));
        }
        let (watches, remotes, homes, queue, unswept, postponed) = Default::default();
        let mut worker = Self {
            connection,
            access,
            flaw: None,
            since,
            watches,
            remotes,
            homes,
            queue,
            unswept,
            postponed,
        };
        [Kind::of::<Workload>()].iter().chain(kinds).for_each(|kind| worker.watch(kind, origin, effects));
        worker
    }

    pub fn watch(&mut self, kind: &Kind, origin: &str, effects: &mut Vec<Effect>) {
        if !self.has_credentials() {
            return;
        }
        let decode: Decode<WatchEvent> = match self.watches.is_empty() {
            true => |change| Ok(WatchEvent::Remote(RemoteEvent::Copy(change.parse()?.map(slim).into()))),
            false => |change| Ok(WatchEvent::Remote(RemoteEvent::Job(Box::new(change.parse()?)))),
        };
        let source =
            Source { labels: Some(format!("{}={origin}", names::ORIGIN)), ..Source::all(kind.clone()) };
        let subscription = Subscription { watch: self.watches.len(), source, decode };
        effects.push(Effect::Worker(self.connection, WorkerEffect::Watch(subscription)));
        self.watches.push(Watch { kind: kind.clone(), link: Link::Connecting, status: 0, reached: 0 });
    }

    pub fn has_credentials(&self) -> bool {
        matches!(self.access, Access::Granted(_)) && self.flaw.is_none()
    }

    pub fn fail(&mut self, why: &'static str) {
        self.flaw = Some(why);
    }

    pub fn is_live(&self) -> bool {
        self.watches.first().is_some_and(|watch| watch.link == Link::Live)
    }

    /// It differs whenever that of any watch does.
    pub fn health(&self) -> (bool, Vec<Link>) {
        (self.has_credentials(), self.watches.iter().map(|watch| watch.link.clone()).collect())
    }

    /// Whether its Workloads are known, and its jobs of this kind. It has none of a kind that it lacks.
    pub fn link(&self, kind: Option<&Kind>) -> Link {
        match (&self.access, self.flaw) {
            (Access::Denied(why), _) => return Link::Down { since: self.since, why: why.clone() },
            (_, Some(why)) => return Link::Down { since: self.since, why: why.into() },
            _ if !self.is_live() => {
                return self.watches.first().map_or(Link::Connecting, |it| it.link.clone());
            }
            _ => {}
        }
        match kind.map(|kind| self.watch_of(kind)) {
            None | Some(Some(Watch { status: 404, .. })) => Link::Live,
            Some(Some(watch)) => watch.link.clone(),
            Some(None) => Link::Connecting,
        }
    }

    fn watch_of(&self, kind: &Kind) -> Option<&Watch> {
        self.watches.iter().find(|watch| watch.kind == *kind)
    }

    pub fn site<'a>(&'a self, name: &'a str, id: &WorkloadId, kind: Option<&Kind>) -> Site<'a> {
        let remote = self.remotes.get(id);
        Site {
            name,
            server: if let Access::Granted(credentials) = &self.access { &credentials.server } else { "" },
            link: self.link(kind),
            exists: true,
            is_lost: false,
            serves: kind.and_then(|kind| self.watch_of(kind)).is_none_or(|watch| watch.status != 404),
            copy: remote.and_then(|it| it.copy.as_ref()),
            jobs: remote.iter().flat_map(|it| &it.jobs).collect(),
            refusal: remote.and_then(|it| it.refusal.as_ref()),
        }
    }

    pub fn has(&self, id: &WorkloadId) -> bool {
        self.remotes.contains_key(id)
    }

    /// That of the job that has adopted a copy.
    pub fn kind_of(&self, id: &WorkloadId) -> Option<Kind> {
        let owner = ownership::controller(&self.remotes.get(id)?.copy.as_ref()?.metadata)?;
        ownership::adapter_of(owner)
            .map(|it| it.info())
            .filter(|it| it.managed_by.is_some())
            .map(|it| it.kind())
    }

    pub fn touch(&mut self, id: &WorkloadId) {
        if self.is_live() {
            let namespace = id.0.split('/').next().unwrap_or_default();
            self.queue.add(Key::Copy(id.clone()), Lane::Running, namespace.into());
        }
    }

    pub fn touch_all(&mut self) {
        Vec::from_iter(self.remotes.keys().cloned()).iter().for_each(|id| self.touch(id));
    }

    /// Frees the keys whose writes have been delivered, and those whose time has come.
    pub fn catch_up(&mut self, now: Time) {
        self.queue.settle(|watch, version| self.watches[watch].reached >= version, now);
        while let Some(Key::Copy(id)) = self.queue.pop_due(now) {
            self.touch(&id);
        }
        self.resume();
    }

    pub fn is_sweeping(&self) -> bool {
        !self.unswept.is_empty()
    }

    fn resume(&mut self) {
        if !self.is_sweeping() {
            std::mem::take(&mut self.postponed).iter().for_each(|id| self.touch(id));
        }
    }

    /// Takes note of what is to be done next about a Workload.
    pub fn note_plan(&mut self, id: &WorkloadId, verb: Option<Verb>) {
        if verb != Some(Verb::Delete) {
            self.unswept.remove(id);
            self.resume();
        }
        match verb {
            Some(Verb::Create) if self.is_sweeping() => drop(self.postponed.insert(id.clone())),
            Some(Verb::Create) => {}
            _ => self.edit(id, |remote| remote.refusal = None),
        }
    }

    fn edit(&mut self, id: &WorkloadId, edit: impl FnOnce(&mut Remote)) {
        let remote = self.remotes.entry(id.clone()).or_default();
        edit(remote);
        if remote.copy.is_none() && remote.jobs.is_empty() && remote.refusal.is_none() {
            self.remotes.remove(id);
        }
    }

    /// Returns the Workloads that are concerned.
    pub fn ingest(
        &mut self,
        Update { watch, version, news }: Update<WatchEvent>,
        now: Time,
    ) -> Vec<WorkloadId> {
        self.watches[watch].reached = version.max(self.watches[watch].reached);
        let changed = match news {
            News::Change(WatchEvent::Remote(event)) => self.file(watch, event),
            News::Health(health) => {
                self.report(watch, health, now);
                Vec::new()
            }
            News::Change(_) | News::Progress => Vec::new(),
        };
        changed.iter().for_each(|id| self.touch(id));
        changed
    }

    fn file(&mut self, watch: usize, event: RemoteEvent) -> Vec<WorkloadId> {
        let (id, new) = match event {
            RemoteEvent::Job(change) => change.split(),
            RemoteEvent::Copy(change) => {
                let (id, new) = change.split();
                let id = workload_id(&id.namespace, &id.name);
                self.edit(&id, |remote| remote.copy = new);
                return vec![id];
            }
        };
        let mut changed = Vec::from_iter(self.homes.remove(&id.uid));
        for old in &changed {
            self.edit(old, |remote| remote.jobs.retain(|job| job.metadata.uid.as_deref() != Some(&id.uid)));
        }
        let Some(JobOutline { mut metadata, status }) = new else { return changed };
        drop_bookkeeping(&mut metadata);
        let name = [&metadata.annotations, &metadata.labels]
            .into_iter()
            .find_map(|it| it.as_ref()?.get(names::PREBUILT));
        // What a job's operator makes may inherit its labels.
        if let Some(name) = name.filter(|_| ownership::controller(&metadata).is_none()) {
            let (home, kind) = (workload_id(&id.namespace, name), self.watches[watch].kind.clone());
            let status = status.unwrap_or_else(|| Json::new(&serde_json::Value::Null));
            let report = kinds::of(&kind).report(&status.value());
            self.edit(&home, |remote| remote.jobs.push(RemoteJob { kind, metadata, status, report }));
            self.homes.insert(id.uid, home.clone());
            changed.push(home);
        }
        changed.dedup();
        changed
    }

    fn report(&mut self, at: usize, health: Health, now: Time) {
        let (watch, was_live) = (&self.watches[at], self.watches[at].link == Link::Live);
        let (link, status) = match (health, &watch.link) {
            (Health::Live, _) => (Link::Live, 0),
            // The words for a lost connection vary from try to try.
            (Health::Down { status, .. }, Link::Down { .. }) if status == watch.status => return,
            (Health::Down { status, message }, link) => {
                let since = if let Link::Down { since, .. } = link { *since } else { now };
                let why = match status {
                    401 => "it does not accept the credentials".into(),
                    404 => format!("it does not serve {} in {}", watch.kind.name, watch.kind.api_version),
                    _ => self.redact(&message),
                };
                (Link::Down { since, why }, status)
            }
        };
        (self.watches[at].link, self.watches[at].status) = (link, status);
        if self.is_live() && !was_live && self.watches[at].link == Link::Live {
            self.queue.extend_expectations(now);
            self.unswept.extend(self.homes.values().cloned());
            Vec::from_iter(self.unswept.clone()).iter().for_each(|id| self.touch(id));
            self.touch_all();
        }
    }

    fn redact(&self, message: &str) -> String {
        match &self.access {
            Access::Granted(credentials) => credentials.redact(message),
            _ => String::new(),
        }
    }

    /// Returns the Workload, if the cluster has newly refused something of it.
    pub fn ended(
        &mut self,
        report: Report,
        name: &str,
        counters: &mut Registry,
        now: Time,
    ) -> Vec<WorkloadId> {
        let Report { key: Key::Copy(id), lane, results } = report else { return Vec::new() };
        let (mut versions, mut refusal) = (Vec::new(), None);
        for result in &results {
            let Response::Wrote { verb, target, outcome, .. } = result else { continue };
            counters.add(
                &metrics::names::WORKER_WRITES,
                &[("cluster", name), ("outcome", outcome.name())],
                1.0,
            );
            match (verb, outcome) {
                (_, Outcome::Stored(version @ 1..)) => {
                    versions.extend(
                        self.watches.iter().position(|it| it.kind == target.kind).zip(Some(*version)),
                    );
                }
                (Verb::Create, Outcome::Refused { status, message }) if *status != 401 => {
                    refusal = Some((self.redact(message), true));
                }
                (Verb::Create, Outcome::Unknown(message)) => refusal = Some((self.redact(message), false)),
                (Verb::Create, Outcome::Taken { .. }) => {
                    refusal =
                        Some((format!("it has another {} named {}", target.kind.name, target.name), false));
                }
                _ => {}
            }
        }
        self.unswept.remove(&id);
        self.queue.finish(
            Key::Copy(id.clone()),
            lane,
            versions,
            !results.iter().all(Response::is_success),
            now,
        );
        let mut is_news = false;
        self.edit(&id, |remote| {
            let since = remote.refusal.as_ref().map_or(now, |it| it.since);
            let new = refusal.map(|(message, is_certain)| Refusal { message, since, is_certain });
            is_news = std::mem::replace(&mut remote.refusal, new.clone()) != new;
        });
        Vec::from_iter(is_news.then_some(id))
    }
}

/// Only its state is read, and its pod sets may be large.
fn slim(mut copy: Workload) -> Workload {
    drop_bookkeeping(&mut copy.metadata);
    copy.annotations_mut().retain(|key, _| [names::TICKET, names::CLUSTER].contains(&key.as_str()));
    copy.spec.pod_sets = Vec::new();
    if let Some(status) = &mut copy.status {
        status.admission.iter_mut().for_each(|admission| admission.pod_set_assignments = Vec::new());
        (status.resource_requests, status.attempts, status.runs) = Default::default();
    }
    copy
}
