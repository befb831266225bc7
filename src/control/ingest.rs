//! Takes in what the watches deliver. Nothing is decided here.

use std::collections::BTreeSet;

use super::agenda::Key;
use super::catalog::Ripple;
use super::family::{Family, workload_id};
use super::feeds::{Arrival, Setup};
use super::{Controller, tally};
use crate::api::watch::{Change, News, Update};
use crate::lifecycle::appwrapper::is_deployed;
use crate::lifecycle::workload::is_reserved;
use crate::model::{Event, Name, Occupant, Pod, Time};

/// Changes that concern many jobs, gathered so that a burst of them costs one look at each job.
#[derive(Default)]
pub struct Ripples {
    nodes: BTreeSet<Name>,
    /// `None` stands for every namespace.
    namespaces: BTreeSet<Option<Name>>,
    priority_classes: BTreeSet<Name>,
    part_feeds: bool,
}

impl Controller {
    pub(super) fn ingest(&mut self, Update { feed, version, news }: Update<Arrival>, now: Time) {
        self.feeds.advance(feed, version);
        let arrival = match news {
            News::Change(arrival) => arrival,
            News::Health(health) => return self.ripples.part_feeds |= self.feeds.report(feed, health, now),
            News::Progress => return,
        };
        if self.started {
            self.tally(&arrival, now);
        }
        match arrival {
            Arrival::Setup(change) => self.ingest_setup(*change, now),
            Arrival::Pod(change) => {
                self.gpu_pods.observe(&change);
                self.engine.apply(occupancy(&change), now);
                self.store.pod(change, now);
            }
            Arrival::Wrapper(change) => self.store.wrapper(change),
            Arrival::Torch(change) => self.store.torch_job(change),
            Arrival::Batch(change) => self.store.batch_job(change),
            Arrival::Workload(change) => self.ingest_workload(change, now),
            Arrival::Part(change) => self.store.part(self.feeds.kind(feed), change),
            Arrival::Service(change) => self.store.service(change),
            Arrival::Autoscaler(change) => self.store.autoscaler(change),
            Arrival::Rival(change) => self.rivals.observe(change, now),
        }
    }

    fn tally(&mut self, arrival: &Arrival, now: Time) {
        let counters = &mut self.counters;
        match arrival {
            Arrival::Workload(Change::Set(id, new)) => {
                let family = self.store.family_of(&workload_id(&id.namespace, &id.name));
                tally::workload(
                    counters,
                    &self.catalog,
                    family.and_then(|family| family.objects.workload.as_deref()),
                    new,
                    now,
                );
            }
            Arrival::Wrapper(Change::Set(id, new)) => {
                tally::wrapper(counters, self.store.wrapper_of(&id.uid), new, now)
            }
            Arrival::Torch(Change::Set(id, new)) => {
                tally::torch_job(counters, &id.namespace, self.store.torch_job_of(&id.uid), Some(new))
            }
            Arrival::Torch(Change::Gone(id)) => tally::torch_job(counters, &id.namespace, None, None),
            _ => {}
        }
    }

    fn ingest_setup(&mut self, change: Setup, now: Time) {
        let ripple = self.catalog.apply(change, &self.config, &mut self.engine, now);
        match ripple {
            _ if !self.leads => {}
            Ripple::Object { key, edited: true } => self.edited(key),
            Ripple::Object { key, edited: false } => self.pace_status(key, now),
            Ripple::Node(name) => {
                let is_aside =
                    self.catalog.nodes.get(&name).is_some_and(|node| node.set_aside_until.is_some());
                self.suspects.observe(&name, is_aside, now);
                if is_aside {
                    self.add_setup(Key::Node(name.clone()));
                }
                self.ripples.nodes.insert(name);
            }
            Ripple::Jobs(namespace) => drop(self.ripples.namespaces.insert(namespace)),
            Ripple::Priority(class) if self.started => drop(self.ripples.priority_classes.insert(class)),
            Ripple::ResourceQuota(namespace) => {
                self.store.promises.wake(&namespace);
                self.store.touched.append(&mut self.store.promises.woken);
            }
            Ripple::Priority(_) | Ripple::None => {}
        }
    }

    pub(super) fn spread_ripples(&mut self) {
        let Ripples { nodes, namespaces, priority_classes, part_feeds } = std::mem::take(&mut self.ripples);
        if !nodes.is_empty() {
            self.store.touch_pods_on(&nodes);
        }
        if namespaces.is_empty() && priority_classes.is_empty() && !part_feeds {
            return;
        }
        let is_reshaped =
            |namespace: &Name| namespaces.contains(&None) || namespaces.contains(&Some(namespace.clone()));
        self.store.dry_runs.expire(is_reshaped);
        for (id, family) in &mut self.store.families {
            let Family { objects, memo } = &mut **family;
            let workload = objects.workload.as_deref();
            let class = workload.and_then(|workload| workload.spec.priority_class_ref.as_ref());
            let repriced = class
                .is_some_and(|class| class.is_workload_class() && priority_classes.contains(&*class.name));
            let reshaped = is_reshaped(&objects.namespace);
            memo.answered.take_if(|_| reshaped);
            memo.new_priority |= repriced;
            if repriced || reshaped {
                memo.matched = None;
            }
            if let Some(translation) = memo.translation.as_mut().filter(|_| reshaped) {
                translation.source = None;
            }
            let awaits_feed = part_feeds
                && objects.wrapper.as_deref().is_some_and(|w| is_deployed(w) || memo.layouts.is_some());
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
