//! Takes in what the watches deliver. Nothing is decided here.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::entry::{JobEntry, workload_id};
use super::provisioning::ProvisioningEvent;
use super::setup_cache::Affected;
use super::watches::{Setup, WatchEvent};
use super::work_queue::Key;
use super::{Controller, counters};
use crate::api::names;
use crate::api::provisioning_request::ProvisioningRequest;
use crate::api::watch::{Change, News, Update};
use crate::api::write::Kind;
use crate::jobs::{Job, kinds};
use crate::lifecycle::workload::{ADMITTED, holds};
use crate::model::{Event, Name, Occupant, Pod, Time};
use crate::operators::appwrapper::is_deployed;
use crate::translate::workload::has_claims;

/// Changes that concern many jobs, gathered so that a burst of them costs one reconcile of each job.
#[derive(Default)]
pub struct AffectedJobs {
    nodes: BTreeSet<Name>,
    /// `None` stands for every namespace.
    namespaces: BTreeSet<Option<Name>>,
    /// The same, for the jobs that have claims.
    claims: BTreeSet<Option<Name>>,
    priority_classes: BTreeSet<Name>,
    /// The kinds whose watch has come or gone.
    kinds: BTreeSet<Kind>,
    /// An AdmissionCheck, or its settings.
    pub checks: bool,
    /// A worker cluster, or its Secret.
    fleet: bool,
    /// Whether a flavor is autoscaled, or for how long gangs wait for its nodes.
    scale_ups: bool,
}

impl Controller {
    pub(super) fn ingest(&mut self, Update { watch, version, news }: Update<WatchEvent>, now: Time) {
        if self.watches.is_stopped(watch) {
            return;
        }
        self.watches.advance(watch, version);
        let event = match news {
            News::Change(event) => event,
            News::Health(health) => {
                let matters = self.watches.report(watch, health, now);
                return self.affected.kinds.extend(matters.then(|| self.watches.kind(watch).clone()));
            }
            News::Progress => return,
        };
        match event {
            WatchEvent::Setup(change) => self.ingest_setup(*change, now),
            WatchEvent::Pod(change) => {
                let (change, workloads) = self.cache.placeholders.sift(change);
                self.cache.touch(workloads);
                self.gpu_pods.observe(&change);
                self.scheduler.apply(occupancy(&change), now);
                match change {
                    Change::Gone(id) if self.leads && !self.started => self.early_departures.push(id),
                    change => self.cache.pod(change, now),
                }
            }
            WatchEvent::DeviceClaim(change) => {
                let (id, claim) = change.split();
                self.scheduler.apply(Event::DeviceClaim(id.uid, claim.flatten()), now);
            }
            WatchEvent::Job(change) => self.ingest_job(watch, change, now),
            WatchEvent::Referent(change) => {
                let (id, new) = change.split();
                if self.setup_cache.referents.set(self.watches.kind(watch).clone(), &id, new) {
                    self.affected.namespaces.insert(Some(id.namespace).filter(|it| !it.is_empty()));
                }
            }
            WatchEvent::Definition(change) => {
                let (id, exists) = change.split();
                if let Some(gone) =
                    self.watches.define(&id.name, exists.is_some(), self.started.then_some(now))
                {
                    if gone == Kind::of::<ProvisioningRequest>() {
                        self.checks.provisioning.forget_requests();
                    }
                    self.cache.forget_kind(&gone);
                    self.setup_cache.referents.forget_kind(&gone);
                    self.affected.kinds.insert(gone);
                }
            }
            WatchEvent::Workload(change) => {
                // It is charged again, in its job's entry, before the next pass.
                if let Change::Set(id, new) = &change
                    && self.cache.is_adopted(id, new)
                {
                    self.remove_workload(id.clone(), now);
                }
                if let Change::Gone(id) = &change {
                    self.checks.fleet.touch(&workload_id(&id.namespace, &id.name), |_| false);
                }
                let (Change::Set(id, _) | Change::Gone(id)) = &change;
                let uid = id.uid.clone();
                self.ingest_workload(change, now);
                self.pack_if_listed(&uid);
            }
            WatchEvent::Component(change) => self.cache.part(self.watches.kind(watch), change),
            WatchEvent::Service(change) => self.cache.service(change),
            WatchEvent::Autoscaler(change) => self.cache.autoscaler(change),
            WatchEvent::Provisioning(event) => {
                self.affected.checks |= matches!(*event, ProvisioningEvent::Config(_));
                self.cache.touch(self.checks.provisioning.observe(*event));
            }
            WatchEvent::Fleet(event) => {
                self.affected.fleet = true;
                self.checks.fleet.observe(*event);
            }
            WatchEvent::Remote(_) => {}
            WatchEvent::Predecessor(change) => self.predecessors.observe(change, now),
        }
    }

    fn ingest_job(&mut self, watch: usize, change: Change<Box<RawValue>>, now: Time) {
        let (adapter, (id, text)) = (kinds::of(self.watches.kind(watch)), change.split());
        let new = match text.map(|text| Job::read(adapter, text.get())).transpose() {
            Ok(new) => new,
            Err(error) => {
                let (kind, namespace, name) = (adapter.info().name, id.namespace, id.name);
                return tracing::error!(kind, %namespace, %name, %error, "cannot read an object; its last readable version stands");
            }
        };
        if self.started {
            counters::job(
                &mut self.counters,
                &id.namespace,
                self.cache.job_by_uid(&id.uid),
                new.as_ref(),
                now,
            );
        }
        new.iter().for_each(|job| self.note_outcome(&id.uid, job));
        let uid = id.uid.clone();
        self.cache.job(match new {
            Some(new) => Change::Set(id, Arc::new(new)),
            None => Change::Gone(id),
        });
        self.pack_if_listed(&uid);
    }

    /// Nothing is read until the first lists are complete, and they would otherwise all be whole at once.
    fn pack_if_listed(&mut self, uid: &Name) {
        if !self.started {
            self.cache.pack_arrival(uid);
        }
    }

    fn ingest_setup(&mut self, change: Setup, now: Time) {
        self.affected.scale_ups |= matches!(change, Setup::Flavor(_) | Setup::Autoscaler(_));
        let affected = self.setup_cache.apply(change, &self.config, &mut self.scheduler, now);
        match affected {
            _ if !self.leads => {}
            Affected::Object { key, edited: true } => self.edited(key),
            Affected::Object { key, edited: false } => self.pace_status(key, now),
            Affected::Node(name) => {
                let is_aside =
                    self.setup_cache.nodes.get(&name).is_some_and(|node| node.set_aside_until.is_some());
                self.suspects.observe(&name, is_aside, now);
                if is_aside {
                    self.add_setup(Key::Node(name.clone()));
                }
                self.affected.nodes.insert(name);
            }
            Affected::Jobs(namespace) => drop(self.affected.namespaces.insert(namespace)),
            Affected::Claims(namespace) => drop(self.affected.claims.insert(namespace)),
            Affected::Priority(class) if self.started => drop(self.affected.priority_classes.insert(class)),
            Affected::ResourceQuota(namespace) => {
                self.cache.promises.wake(&namespace);
                self.cache.touched.append(&mut self.cache.promises.woken);
            }
            Affected::Priority(_) | Affected::None => {}
        }
    }

    pub(super) fn enqueue_affected(&mut self, now: Time) {
        self.affected.namespaces.append(&mut self.setup_cache.retimed);
        self.affected.claims.extend(std::mem::take(&mut self.setup_cache.has_new_quotas).then_some(None));
        let AffectedJobs { nodes, namespaces, claims, priority_classes, kinds, checks, fleet, scale_ups } =
            std::mem::take(&mut self.affected);
        let fleet = fleet || kinds.contains(&super::watches::secret()) || !self.started;
        if fleet {
            self.review_fleet(now);
        }
        if checks || fleet || kinds.contains(&Kind::of::<ProvisioningRequest>()) {
            self.review_checks();
        }
        if scale_ups {
            self.cache.touch(self.scheduler.placing());
        }
        if !nodes.is_empty() {
            self.cache.touch_pods_on(&nodes);
        }
        if namespaces.is_empty() && claims.is_empty() && priority_classes.is_empty() && kinds.is_empty() {
            return;
        }
        let is_reshaped =
            |namespace: &Name| namespaces.contains(&None) || namespaces.contains(&Some(namespace.clone()));
        self.cache.dry_runs.expire(is_reshaped);
        for (id, entry) in &mut self.cache.jobs {
            let JobEntry { objects, state } = &mut **entry;
            let reshaped = is_reshaped(&objects.namespace);
            let has_other_claims = (claims.contains(&None)
                || claims.contains(&Some(objects.namespace.clone())))
                && state
                    .translation
                    .as_ref()
                    .map_or_else(|| objects.workload.as_deref().is_some_and(has_claims), |it| it.has_claims);
            if !reshaped && !has_other_claims && priority_classes.is_empty() && kinds.is_empty() {
                objects.put_away();
                continue;
            }
            let workload = objects.workload.as_deref();
            let class = workload.and_then(|workload| workload.spec.priority_class_ref.as_ref());
            let repriced = class
                .is_some_and(|class| class.is_workload_class() && priority_classes.contains(&*class.name));
            let named = objects.job().and_then(|job| job.label(names::PRIORITY_CLASS));
            let repriced = repriced || named.is_some_and(|class| priority_classes.contains(class));
            state.answered.take_if(|_| reshaped);
            state.new_priority |= repriced;
            if repriced || reshaped {
                state.matched = None;
            }

            if let Some(translation) = state.translation.as_mut().filter(|_| reshaped || has_other_claims) {
                translation.source = None;
            }
            let is_replanned =
                (reshaped || has_other_claims) && !workload.is_some_and(|it| holds(it, ADMITTED));
            let awaits_watch = !kinds.is_empty()
                && (objects.wrapper().is_some_and(|wrapper| is_deployed(wrapper) || state.layouts.is_some())
                    || objects.job().is_some_and(Job::has_references)
                    || objects.kind().is_some_and(|kind| kinds.contains(&kind)));
            if repriced || awaits_watch || is_replanned {
                self.cache.touched.insert(id.clone());
            }
            objects.put_away();
        }
    }
}

fn occupancy(change: &Change<Box<Pod>>) -> Event {
    let pod = match change {
        Change::Set(_, pod) => pod,
        Change::Gone(id) => return Event::OccupantGone(id.uid.clone()),
    };
    let Some(node) = pod.node.as_ref().or(pod.nominated_node.as_ref()).filter(|_| !pod.is_finished()) else {
        return Event::OccupantGone(pod.uid.clone());
    };
    let workload = pod.workload.as_ref().map(|name| workload_id(&pod.namespace, name));
    Event::Occupant(Occupant::of(pod, node.clone(), workload.zip(pod.pod_set.clone())))
}
