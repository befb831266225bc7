//! Watches what a job does with its GPUs, for its Workload's record and its queue's counters.

use super::Reconciler;
use crate::api::appwrapper::Phase;
use crate::api::conditions;
use crate::api::gpu_time::{Activity, GpuTime};
use crate::api::kueue::Workload;
use crate::controller::counters::{in_both_queues, priority_class, waited};
use crate::controller::entry::Synced;
use crate::jobs::Job;
use crate::lifecycle::group::Group;
use crate::lifecycle::workload::{self, ADMITTED};
use crate::lifecycle::{eviction, gpu_time};
use crate::metrics::{Registry, names};
use crate::model::{Admission, Assignment, Name, PodPhase, Span, Time};
use crate::operators::appwrapper::{self, PODS_READY};

/// An API server whose CRD is out of date accepts the record and drops it.
const OFFER_AGAIN: Span = Span::minutes(1);

#[derive(Default)]
pub struct Meter {
    /// The record as it should be stored, while the job is admitted and has GPUs.
    pub gpu_time: Option<GpuTime>,
    /// The version of the Workload with which the record was last due, and when.
    offered: Option<(Option<String>, Time)>,
    /// Its ClusterQueue, its activity, its GPUs, and up to when they have been counted.
    held: Option<(Name, Activity, u32, Time)>,
    was_whole: bool,
}

impl Meter {
    pub fn flush(&mut self, registry: &mut Registry, now: Time) {
        if let Some((queue, activity, gpus, since)) = &mut self.held {
            let seconds = (now - std::mem::replace(since, now)).as_seconds_f64();
            count(registry, queue, activity.label(), f64::from(*gpus) * seconds);
        }
    }
}

fn count(registry: &mut Registry, queue: &str, state: &str, gpu_seconds: f64) {
    registry.add(&names::GPU_SECONDS, &[("cluster_queue", queue), ("state", state)], gpu_seconds);
}

/// Those of the pods that it still needs.
fn gpus(synced: &Synced, admission: &Admission) -> u32 {
    let of = |assignment: &Assignment| {
        let set = synced.workload.pod_sets.iter().find(|set| set.name == assignment.pod_set);
        let needed = set.map_or(assignment.count, |set| set.count.min(assignment.count));
        assignment.usage.gpus().as_f64() * f64::from(needed) / f64::from(assignment.count.max(1))
    };
    admission.assignments.iter().map(of).sum::<f64>().ceil() as u32
}

impl Reconciler<'_> {
    /// `is_news` is false for what was already so when the controller started.
    pub(super) fn meter(&mut self, is_news: bool) {
        let now = self.clock.now;
        let synced = self.state.synced.as_ref().filter(|synced| synced.is_charged);
        let workload = self.workload().filter(|workload| workload::holds(workload, ADMITTED));
        let (Some(synced), Some(workload), Some(job)) = (synced, workload, self.objects.job()) else {
            return std::mem::take(&mut self.state.meter).flush(self.counters, now);
        };
        let Some(admission) = synced.allocation.as_ref().map(|allocation| &allocation.admission) else {
            return;
        };
        let (queue, gpus) = (admission.cluster_queue.clone(), gpus(synced, admission));
        let is_whole = self.is_whole();
        if is_whole
            && workload::may_run(workload)
            && !std::mem::replace(&mut self.state.meter.was_whole, true)
            && is_news
        {
            let (labels, waited) = ([priority_class(workload)], waited(workload, now));
            in_both_queues(self.counters, self.setup_cache, workload, &names::READY_WAIT, &labels, waited);
        }
        let is_done = job.is_deleted() || job.report().outcome.as_ref().is_some_and(|it| it.succeeded);
        // Only the cluster that has its pods can tell what they saved.
        if is_done || job.is_dispatched() || (gpus == 0 && self.state.meter.gpu_time.is_none()) {
            self.state.meter.flush(self.counters, now);
            self.state.meter.held = None;
            return;
        }
        let stored = || workload.status.as_ref()?.gpu_time.clone();
        let mut record = self.state.meter.gpu_time.take().or_else(stored).unwrap_or_default();
        if record.activity.is_none() {
            record.switch(
                Activity::Starting,
                gpus,
                conditions::since(workload.conditions(), ADMITTED).unwrap_or(now),
            );
        }
        let lost_to_resize = self.note_resize(&mut record, gpus);
        let activity = self.activity(job, workload, is_whole, record.activity);
        // The pods know when they started, even if no leader saw it.
        let has_just_started = record.activity == Some(Activity::Starting) && activity == Activity::Running;
        let started = self.pods.all.iter().filter_map(|pod| pod.started).max().filter(|_| has_just_started);
        record.switch(activity, gpus, started.map_or(now, |started| started.min(now)));
        let lost = match activity != Activity::Running && !self.may_go_on(job, workload) {
            true => lost_to_resize + record.end_run(|ran| self.unsaved(workload, ran)),
            false => lost_to_resize,
        };
        let meter = &mut self.state.meter;
        if lost > 0 || meter.held.as_ref().is_none_or(|held| (held.1, held.2) != (activity, gpus)) {
            meter.flush(self.counters, now);
            count(self.counters, &queue, gpu_time::LOST, lost as f64);
            meter.held = Some((queue, activity, gpus, now));
        }
        meter.gpu_time = Some(record);
    }

    /// A resize restarts every rank of an elastic gang. Returns the GPU-seconds that are lost with that.
    fn note_resize(&self, record: &mut GpuTime, gpus: u32) -> i64 {
        let Some(size) = self.size.filter(|_| record.gpus != gpus) else { return 0 };
        let has_saved = !self.notice().is_zero() && !size.has_lost_a_node();
        *record = record.at(self.clock.now);
        record.end_run(|ran| if has_saved { Span::zero() } else { self.policy.checkpoints.unsaved(ran) })
    }

    fn is_whole(&mut self) -> bool {
        let has_all = match self.objects.wrapper() {
            _ if self.is_dispatched() => self.objects.job().is_some_and(|job| job.report().is_running),
            Some(wrapper) => conditions::holds(wrapper.conditions(), PODS_READY),
            None => self.pods.count(PodPhase::Running) > 0 && self.pods.count(PodPhase::Pending) == 0,
        };
        has_all && !self.groups.iter().any(|group| group.is_harmed(&mut self.clock))
    }

    fn activity(
        &mut self,
        job: &Job,
        workload: &Workload,
        is_whole: bool,
        before: Option<Activity>,
    ) -> Activity {
        if !workload::may_run(workload) || job.report().outcome.is_some() {
            let is_saving = eviction::notice(workload).is_some_and(|(given, stop_at)| {
                self.pods.any_is_saving(given) && !self.clock.reached(stop_at)
            });
            return if is_saving { Activity::Running } else { Activity::Restarting };
        }
        let (runs, starts) = match self.objects.wrapper() {
            Some(wrapper) => {
                let has_ended = matches!(wrapper.phase(), Some(Phase::Resetting | Phase::Failed));
                (is_whole, !has_ended && !appwrapper::has_started(wrapper))
            }
            None => {
                let (is_gang, pods) = (self.groups.iter().any(Group::is_gang), self.pods);
                let is_finishing = before == Some(Activity::Running)
                    && pods.count(PodPhase::Succeeded) > 0
                    && self.groups.iter().all(|group| group.pods.all.iter().all(|pod| pod.has_succeeded()));
                let runs = is_whole || is_finishing || (!is_gang && pods.count(PodPhase::Running) > 0);
                (runs, !is_gang || before == Some(Activity::Starting))
            }
        };
        match (runs, starts) {
            (true, _) => Activity::Running,
            (false, true) => Activity::Starting,
            (false, false) => Activity::Restarting,
        }
    }

    /// Whether a job that is not whole may yet go on from where it is.
    fn may_go_on(&self, job: &Job, workload: &Workload) -> bool {
        let is_patient = match self.objects.wrapper() {
            Some(wrapper) => appwrapper::has_started(wrapper),
            None => !self.groups.iter().any(Group::is_gang),
        };
        is_patient && workload::may_run(workload) && job.report().outcome.is_none()
    }

    /// How much is lost of a run that ends now.
    fn unsaved(&self, workload: &Workload, ran: Span) -> Span {
        if eviction::notice(workload).is_some_and(|(given, stop_at)| self.pods.have_saved(given, stop_at)) {
            return Span::zero();
        }
        // What its earlier pods completed is kept.
        let started =
            self.pods.everyone().filter(|pod| !pod.has_succeeded()).filter_map(|pod| pod.started).min();
        let is_kept = self.objects.wrapper().is_none() && self.pods.everyone().any(|pod| pod.has_succeeded());
        let ran = started.filter(|_| is_kept).map_or(ran, |started| ran.min(self.clock.now - started));
        self.policy.checkpoints.unsaved(ran)
    }

    /// Whether the record is to be stored now, even if nothing else in the status has changed.
    pub(super) fn is_gpu_time_due(&mut self, workload: &Workload) -> bool {
        let (Meter { gpu_time, offered, .. }, clock) = (&mut self.state.meter, &mut self.clock);
        let (stored, version) = (workload.status.as_ref(), &workload.metadata.resource_version);
        let is_due = gpu_time
            .as_ref()
            .is_some_and(|it| it.is_due(stored.and_then(|it| it.gpu_time.as_ref()), clock))
            && offered.as_ref().is_none_or(|(with, at)| with != version || clock.elapsed(*at, OFFER_AGAIN));
        if is_due {
            *offered = Some((version.clone(), clock.now));
        }
        is_due
    }
}
