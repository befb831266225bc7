//! What is done about lost nodes and late verdicts, alike for wrapped and bare jobs.

use serde_json::json;

use super::Reconciler;
use crate::api::appwrapper::Phase;
use crate::api::kueue::Workload;
use crate::api::names;
use crate::jobs::Job;
use crate::jobs::kinds::{Completion, Coupling};
use crate::lifecycle::eviction::{self, Evict};
use crate::lifecycle::group::{Group, Shortfall, VERDICT_WAIT, Verdict};
use crate::lifecycle::request::{Request, Waiting, pod_as_seen, pod_target};
use crate::lifecycle::tracking::untrack;
use crate::lifecycle::workload::Owner;
use crate::lifecycle::{attempts, loss, workload};
use crate::model::{Cause, Pod, PodPhase, after};

impl Reconciler<'_> {
    /// Whether the job has been started, and has neither ended nor begun to stop.
    pub(super) fn is_running(&self, job: &Job) -> bool {
        let is_deployed = self.objects.wrapper().is_none_or(|it| it.phase() == Some(Phase::Running));
        is_deployed && !job.is_suspended() && job.outcome().is_none() && !job.is_deleted()
    }

    /// Returns what holds the job up, if a fault does.
    pub(super) fn handle_faults(&mut self, job: &Job) -> Option<Waiting> {
        let (is_wrapped, is_queued) = (self.objects.wrapper().is_some(), self.workload().is_some());
        self.leave_departing_nodes(job);
        self.count_late_successes();
        if !is_wrapped {
            self.judge_bare(job);
        }
        if !job.is_ours() || !(is_wrapped || is_queued || self.operates(job)) {
            return None;
        }
        let is_running = self.is_running(job);
        if is_running && (is_wrapped || is_queued) {
            if !self.requeue_if_stranded() {
                self.displace(is_wrapped);
            }
            self.discount_stopped_pods();
        }
        // In its other phases an AppWrapper removes its pods itself.
        if is_running || !is_wrapped {
            self.force_out();
        }
        let writes: Vec<_> =
            self.groups.iter().flat_map(|group| group.hurry_survivors(&mut self.clock)).collect();
        self.send(writes);
        if !is_wrapped && is_queued {
            let writes: Vec<_> =
                self.groups.iter().flat_map(|group| group.force_out_hung(&mut self.clock)).collect();
            self.send(writes);
        }
        self.await_fence().or_else(|| is_running.then(|| self.refusal())?)
    }

    /// Records an event when the job comes to be held up for a new cause.
    pub(super) fn announce(&mut self, stall: Option<&Waiting>) {
        let before = std::mem::replace(&mut self.state.announced, stall.map(|stall| stall.cause));
        let (Some(job), Some(stall)) = (self.objects.job(), stall.filter(|it| before != Some(it.cause)))
        else {
            return;
        };
        let reason = match stall.cause {
            Cause::Fencing => "FencingNeeded",
            Cause::Backoff => "FailedCreatePod",
            Cause::Never => "Inadmissible",
            _ => "PodsWaiting",
        };
        let event = job.target().event(true, reason, &stall.message(), self.clock.now);
        self.sequences.push(vec![vec![Request::Note(event)]]);
    }

    pub(super) fn lacks_pods(&mut self) -> bool {
        let lacks =
            |group: &Group| group.shortfall(false, &mut self.clock).is_some_and(Shortfall::lacks_pods);
        self.groups.iter().any(lacks)
    }

    fn refusal(&mut self) -> Option<Waiting> {
        let why = self.state.attempt.observed.pod_refusal.as_ref()?;
        let what = format!("the API server refuses its pods: {why:.1000}");
        self.lacks_pods().then(|| Waiting::new(Cause::Backoff, &what, "correct the job, or tell an admin."))
    }

    /// Removes the independent pods that must leave their nodes, so that they are made again elsewhere.
    fn displace(&mut self, heeds_autopilot: bool) {
        let (groups, gates) = (self.groups, self.workload().is_some());
        let mut leaving = Vec::new();
        for group in groups.iter().filter(|group| !group.is_gang()) {
            // Only a gate would keep the replacement of such a pod from starting beside it.
            let unfenced = if gates { Vec::new() } else { group.unfenced() };
            let must_leave = |pod: &&Pod| {
                // If the delete of an untracked pod was lost, its work would count for nothing.
                (pod.is_untracked && pod.stop_at.is_none())
                    || group.pods.is_lost(pod, &mut self.clock)
                    || (heeds_autopilot && group.pods.is_on_failing_node(pod))
            };
            leaving.extend(group.pods.live().filter(must_leave).filter(|pod| !unfenced.contains(pod)));
        }
        for pod in leaving {
            self.remove_blamelessly(pod);
        }
    }

    /// Keeps a Job from counting a pod that was told to stop as a completion.
    fn discount_stopped_pods(&mut self) {
        let pods = self
            .groups
            .iter()
            .filter(|group| group.traits.counts_stopped_pods)
            .flat_map(|group| &group.pods.all);
        let stopped = pods.filter(|pod| pod.told_to_stop && pod.phase != PodPhase::Failed);
        let patches: Vec<_> = stopped.copied().filter_map(untrack).collect();
        self.send(patches);
    }

    /// Deletes a pod, as it was seen, without that counting against its job.
    pub(super) fn remove_blamelessly(&mut self, pod: &Pod) {
        self.state.attempt.observed.removed_at = Some(self.clock.now);
        // A pod may be terminating for long, and a new leader must know that its elastic job is not to blame.
        let is_elastic = |group: &Group| {
            matches!(group.traits.coupling, Coupling::Elastic { .. }) && group.pods.all.contains(&pod)
        };
        let mark =
            (pod.node.is_some() && !pod.is_untracked && self.groups.iter().any(is_elastic)).then(|| {
                pod_as_seen(pod).patch(json!({"metadata": {"annotations": {names::UNTRACKED: "true"}}}))
            });
        let writes = match untrack(pod).or(mark) {
            Some(patch) => vec![patch, pod_target(pod).delete()],
            None => vec![pod_as_seen(pod).delete()],
        };
        self.sequences.push(writes.into_iter().map(|write| vec![Request::Write(write)]).collect());
    }

    pub(super) fn force_out(&mut self) {
        let writes: Vec<_> = self.groups.iter().flat_map(|group| group.force_out(&mut self.clock)).collect();
        self.send(writes);
    }

    pub(super) fn note_awaited_fences(&mut self) {
        self.state.unfenced =
            self.groups.iter().flat_map(|group| group.awaited_fences(&mut self.clock)).collect();
    }

    /// If none of the job runs while it waits for a fence, its quota goes to others.
    fn await_fence(&mut self) -> Option<Waiting> {
        let waiting = loss::fence_needed(&self.state.unfenced)?;
        let gang = self.pods;
        if gang.unfinished().all(|pod| pod.node.is_none() || gang.is_abandoned(pod, &mut self.clock)) {
            self.evict(Evict::displaced("NodeLost", waiting.obstacle.clone()));
        }
        Some(waiting)
    }

    /// Whether the job is due to be stopped, and must not be yet: its pods show a success, or what may
    /// be one, that it has yet to report.
    pub(super) fn awaits_verdict(&mut self, job: &Job, workload: &Workload, owner: &Owner) -> bool {
        let (gang, now) = (self.pods, self.clock.now);
        let is_due = workload::is_reserved(workload)
            && !job.is_gated()
            && gang.everyone().any(Pod::has_succeeded)
            && self.is_running(job)
            && (self.state.assumed.evict.is_some()
                || workload::holds(workload, workload::EVICTED)
                || eviction::due_for(workload, owner, self.config, &mut self.clock).is_some());
        let may_be_done = |group: &Group| {
            let is_fresh =
                |pod: &Pod| pod.has_succeeded() && pod.ended().is_some_and(|at| now - at < VERDICT_WAIT);
            matches!(
                group.verdict(self.policy.success_grace, true, &mut self.clock),
                Verdict::Succeeded { .. }
            ) || (group.pods.unfinished().next().is_none() && group.pods.count(PodPhase::Failed) == 0)
                || (group.traits.completion == Completion::Reported && group.pods.everyone().any(is_fresh))
        };
        let working = self.groups.iter().zip(self.layout).filter(|(_, layout)| layout.does_work());
        let is_likely = is_due && working.map(|(group, _)| group).all(may_be_done);
        let since = &mut self.state.attempt.verdict_awaited_since;
        *since = is_likely.then(|| since.unwrap_or(self.clock.now));
        since.is_some_and(|since| !self.clock.reached(after(since, VERDICT_WAIT)))
    }

    /// Stores the end of a bare job's log before its pods are deleted.
    pub(super) fn keep_log(&self, job: &Job) -> Vec<Request> {
        let attempt =
            self.workload().map_or(Some(1), attempts::latest).filter(|_| self.objects.wrapper().is_none());
        // The Secret of a pod would go with it.
        let attempt = attempt.filter(|_| !job.info().is_pod());
        let is_failing = job.report().outcome.is_some()
            || !job.is_suspended() && self.workload().is_none_or(workload::may_run);
        let fault = self.groups.first().filter(|_| is_failing).and_then(|group| group.pods.first_failure());
        let keep =
            |attempt| attempts::keep_log(job.target(), attempt, fault.as_ref(), self.pods, self.config);
        attempt.and_then(keep).into_iter().collect()
    }
}
