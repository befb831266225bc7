//! Takes in what the watches deliver. Nothing is decided here.

use std::collections::BTreeSet;

use super::job_entry::{JobEntry, workload_id};
use super::setup_cache::Affected;
use super::watches::{Setup, WatchEvent};
use super::work_queue::Key;
use super::{Controller, counters};
use crate::api::watch::{Change, News, Update};
use crate::lifecycle::workload::is_reserved;
use crate::model::{Event, Name, Occupant, Pod, Time};
use crate::operators::appwrapper::is_deployed;

/// Changes that concern many jobs, gathered so that a burst of them costs one reconcile of each job.
#[derive(Default)]
pub struct AffectedJobs {
    nodes: BTreeSet<Name>,
    /// `None` stands for every namespace.
    namespaces: BTreeSet<Option<Name>>,
    priority_classes: BTreeSet<Name>,
    part_feeds: bool,
}

impl Controller {
    pub(super) fn ingest(&mut self, Update { watch, version, news }: Update<WatchEvent>, now: Time) {
        self.watches.advance(watch, version);
        let event = match news {
            News::Change(event) => event,
            News::Health(health) => {
                return self.affected.part_feeds |= self.watches.report(watch, health, now);
            }
            News::Progress => return,
        };
        if self.started {
            self.count(&event, now);
        }
        match event {
            WatchEvent::Setup(change) => self.ingest_setup(*change, now),
            WatchEvent::Pod(change) => {
                self.gpu_pods.observe(&change);
                self.scheduler.apply(occupancy(&change), now);
                self.store.pod(change, now);
            }
            WatchEvent::Wrapper(change) => self.store.wrapper(change),
            WatchEvent::Torch(change) => self.store.torch_job(change),
            WatchEvent::Batch(change) => self.store.batch_job(change),
            WatchEvent::Workload(change) => self.ingest_workload(change, now),
            WatchEvent::Part(change) => self.store.part(self.watches.kind(watch), change),
            WatchEvent::Service(change) => self.store.service(change),
            WatchEvent::Autoscaler(change) => self.store.autoscaler(change),
            WatchEvent::Predecessor(change) => self.predecessors.observe(change, now),
        }
    }

    fn count(&mut self, event: &WatchEvent, now: Time) {
        let counters = &mut self.counters;
        match event {
            WatchEvent::Workload(Change::Set(id, new)) => {
                let job_entry = self.store.entry_of(&workload_id(&id.namespace, &id.name));
                counters::workload(
                    counters,
                    &self.setup_cache,
                    job_entry.and_then(|job_entry| job_entry.objects.workload.as_deref()),
                    new,
                    now,
                );
            }
            WatchEvent::Wrapper(Change::Set(id, new)) => {
                counters::wrapper(counters, self.store.wrapper_of(&id.uid), new, now)
            }
            WatchEvent::Torch(Change::Set(id, new)) => {
                counters::torch_job(counters, &id.namespace, self.store.torch_job_of(&id.uid), Some(new))
            }
            WatchEvent::Torch(Change::Gone(id)) => counters::torch_job(counters, &id.namespace, None, None),
            _ => {}
        }
    }

    fn ingest_setup(&mut self, change: Setup, now: Time) {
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
            Affected::Priority(class) if self.started => drop(self.affected.priority_classes.insert(class)),
            Affected::ResourceQuota(namespace) => {
                self.store.promises.wake(&namespace);
                self.store.touched.append(&mut self.store.promises.woken);
            }
            Affected::Priority(_) | Affected::None => {}
        }
    }

    pub(super) fn enqueue_affected(&mut self) {
        let AffectedJobs { nodes, namespaces, priority_classes, part_feeds } =
            std::mem::take(&mut self.affected);
        if !nodes.is_empty() {
            self.store.touch_pods_on(&nodes);
        }
        if namespaces.is_empty() && priority_classes.is_empty() && !part_feeds {
            return;
        }
        let is_reshaped =
            |namespace: &Name| namespaces.contains(&None) || namespaces.contains(&Some(namespace.clone()));
        self.store.dry_runs.expire(is_reshaped);
        for (id, job_entry) in &mut self.store.jobs {
            let JobEntry { objects, state } = &mut **job_entry;
            let workload = objects.workload.as_deref();
            let class = workload.and_then(|workload| workload.spec.priority_class_ref.as_ref());
            let repriced = class
                .is_some_and(|class| class.is_workload_class() && priority_classes.contains(&*class.name));
            let reshaped = is_reshaped(&objects.namespace);
            state.answered.take_if(|_| reshaped);
            state.new_priority |= repriced;
            if repriced || reshaped {
                state.matched = None;
            }
            if let Some(translation) = state.translation.as_mut().filter(|_| reshaped) {
                translation.source = None;
            }
            let awaits_feed = part_feeds
                && objects.wrapper.as_deref().is_some_and(|w| is_deployed(w) || state.layouts.is_some());
            if repriced || awaits_feed || (reshaped && !workload.is_some_and(is_reserved)) {
                self.store.touched.insert(id.clone());
            }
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
