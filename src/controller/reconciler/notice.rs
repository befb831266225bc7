//! Gives a job, or some of its pods, notice before a planned stop, alike for wrapped and bare jobs.

use super::Reconciler;
use crate::api::appwrapper::Phase;
use crate::api::kueue::Workload;
use crate::jobs::Job;
use crate::jobs::kinds::Coupling;
use crate::lifecycle::eviction::{self, Evict};
use crate::lifecycle::group::Group;
use crate::lifecycle::notice::{self, Departure};
use crate::lifecycle::request::Request;
use crate::lifecycle::{slots, tracking, workload};
use crate::model::{Pod, Span, Time, after};
use crate::translate::queues;

impl Reconciler<'_> {
    /// What the job asks for, as far as the ClusterQueue that admitted it allows. Zero is none.
    pub(super) fn notice(&self) -> Span {
        let checkpoints = self.policy.checkpoints;
        let admission = checkpoints.notice.and(self.workload()).and_then(Workload::admission);
        let queue = admission.and_then(|it| self.setup_cache.cluster_queues.get(it.cluster_queue.as_str()));
        checkpoints.notice_in(queue.and_then(|queue| queues::max_notice(queue).ok()?))
    }

    /// The notice that it would get if it were evicted now.
    pub(super) fn useful_notice(&self, job: &Job) -> Span {
        let notice = self.notice();
        let has_work =
            || self.groups.iter().any(Group::can_save) || (job.is_dispatched() && job.report().is_running);
        let can_save = !notice.is_zero() && self.is_deployed(job) && has_work();
        if can_save { notice } else { Span::zero() }
    }

    pub(super) fn is_deployed(&self, job: &Job) -> bool {
        let phase = self.objects.wrapper().map(|wrapper| wrapper.phase());
        !job.is_suspended() && matches!(phase, None | Some(Some(Phase::Resuming | Phase::Running)))
    }

    /// Whether its pods' exits are answers to a notice, which is stored or about to be.
    pub(super) fn has_notice(&self, job: &Job) -> bool {
        let is_planned = self.state.assumed.evict.as_ref().is_some_and(|evict| evict.is_planned);
        self.workload().and_then(eviction::notice).is_some()
            || (is_planned && !self.useful_notice(job).is_zero())
    }

    /// Whether its operator would take what has become of a pod for a failure.
    pub(super) fn seems_to_fail(&self) -> bool {
        let given = self.workload().and_then(eviction::notice).map_or(self.clock.now, |(given, _)| given);
        let has_left =
            |pod: &Pod| pod.is_finished() || pod.was_interrupted() || notice::has_answered(pod, given);
        self.pods.all.iter().any(|pod| has_left(pod) && !pod.has_succeeded())
    }

    /// Tells the pods of an evicted job when they will be stopped. Returns whether they still have time.
    pub(super) fn is_under_notice(&mut self, job: &Job, workload: &Workload) -> bool {
        let Some((given, stop_at)) = eviction::notice(workload) else { return false };
        let gang = self.pods;
        let is_busy =
            gang.any_is_saving(given) || gang.all.iter().copied().find_map(tracking::track_again).is_some();
        if !self.is_deployed(job) || !is_busy || self.clock.reached(stop_at) {
            return false;
        }
        let is_first = gang.everyone().all(|pod| pod.stop_at != Some(stop_at));
        let released = gang.unfinished().filter(|pod| !slots::is_gated(pod));
        let patches: Vec<_> =
            released.filter_map(|pod| notice::tell(pod, stop_at)).map(Request::Write).collect();
        let event = (is_first && !patches.is_empty()).then(|| {
            let message = format!("Its pods have until {} to save and exit", stop_at.format("%T UTC"));
            Request::Note(job.target().event(false, "Notice", &message, self.clock.now))
        });
        self.sequences.push(vec![patches, event.into_iter().collect()]);
        true
    }

    /// Has a Job count the pods that finished their work during a notice, or before their delete arrived.
    pub(super) fn count_late_successes(&mut self) {
        let gang = self.pods;
        self.send(gang.all.iter().copied().filter_map(tracking::track_again));
    }

    /// A gang goes back to its queue with notice, unless it can shrink. An independent pod gets its own, and is made again.
    pub(super) fn leave_departing_nodes(&mut self, job: &Job) {
        self.leave_for_maintenance(job);
        let notice = self.notice();
        if notice.is_zero() || !self.is_deployed(job) || !self.workload().is_some_and(workload::may_run) {
            return;
        }
        for group in self.groups {
            for pod in group.pods.unfinished() {
                let departure = group.pods.departure(pod, notice, &mut self.clock);
                if group.traits.coupling == Coupling::Independent {
                    self.see_off(pod, departure, notice);
                } else if let Some(departure) = departure.or_else(|| self.failing_node(group, pod))
                    && group.can_save()
                    && !self.shrink_off(pod, &departure)
                {
                    return self.evict(Evict::departing(pod.node.clone(), departure));
                }
            }
        }
    }

    fn failing_node(&self, group: &Group, pod: &Pod) -> Option<Departure> {
        let is_failing = self.objects.wrapper().is_some() && group.pods.is_on_failing_node(pod);
        let fault = is_failing.then(|| group.pods.failing_node())??;
        Some(Departure { message: fault.message, deadline: None })
    }

    /// Tells a pod that is to leave by itself, and removes it once its notice is over.
    pub(super) fn see_off(&mut self, pod: &Pod, departure: Option<Departure>, notice: Span) {
        match (pod.stop_at, departure) {
            (None, Some(Departure { deadline, .. })) => {
                let stop_at = after(self.clock.now, notice).min(deadline.unwrap_or(Time::MAX_UTC));
                self.send(notice::tell(pod, stop_at));
            }
            (Some(stop_at), _) if !pod.is_terminating() => {
                let is_due = !notice::is_saving(pod, after(stop_at, -notice)) || self.clock.reached(stop_at);
                if is_due {
                    self.remove_blamelessly(pod);
                }
            }
            _ => {}
        }
    }
}
