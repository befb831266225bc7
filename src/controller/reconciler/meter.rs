//! The GPU time of a workload, told apart by whether all of its pods ran.

use super::Reconciler;
use crate::api::conditions;
use crate::controller::counters::{in_both_queues, priority_class, waited};
use crate::lifecycle::workload;
use crate::metrics::{Registry, names};
use crate::model::{Name, PodPhase, Time};
use crate::operators::appwrapper::PODS_READY;

#[derive(Default)]
pub struct Meter {
    /// Its ClusterQueue, its GPUs, and up to when they have been counted.
    held: Option<(Name, f64, Time)>,
    is_whole: bool,
    was_whole: bool,
}

impl Meter {
    pub fn flush(&mut self, registry: &mut Registry, now: Time) {
        if let Some((queue, gpus, since)) = &mut self.held {
            let state = if self.is_whole { "running" } else { "lost" };
            let seconds = (now - std::mem::replace(since, now)).as_seconds_f64();
            registry.add(&names::GPU_SECONDS, &[("cluster_queue", queue), ("state", state)], *gpus * seconds);
        }
    }
}

impl Reconciler<'_> {
    /// `is_news` is false for what was already so when the controller started.
    pub(super) fn meter(&mut self, is_news: bool) {
        let now = self.clock.now;
        let synced =
            self.state.synced.as_ref().filter(|synced| synced.is_charged && self.objects.job().is_some());
        let (Some(synced), Some(workload)) = (synced, self.workload()) else {
            return std::mem::take(&mut self.state.meter).flush(self.counters, now);
        };
        let Some(admission) = synced.allocation.as_ref().map(|allocation| &allocation.admission) else {
            return;
        };
        let is_whole = match self.objects.wrapper() {
            Some(wrapper) => {
                conditions::holds(wrapper.conditions(), PODS_READY)
                    && !self.groups.iter().any(|group| group.is_harmed(&mut self.clock))
            }
            None => {
                self.pods.count(PodPhase::Running) > 0
                    && self.pods.count(PodPhase::Pending) == 0
                    && workload::may_run(workload)
            }
        };
        let meter = &mut self.state.meter;
        let gpus = admission.assignments.iter().map(|assignment| assignment.usage.gpus().as_f64()).sum();
        if meter.is_whole != is_whole || meter.held.as_ref().is_none_or(|(_, held, _)| *held != gpus) {
            meter.flush(self.counters, now);
            (meter.held, meter.is_whole) = (Some((admission.cluster_queue.clone(), gpus, now)), is_whole);
        }
        if is_whole && !std::mem::replace(&mut meter.was_whole, true) && is_news {
            in_both_queues(
                self.counters,
                self.setup_cache,
                workload,
                &names::READY_WAIT,
                &[priority_class(workload)],
                waited(workload, now),
            );
        }
    }
}
