//! A job that no AppWrapper owns. Its own policy handles its own faults, and a gang that cannot go on
//! goes back to its queue.

use super::Reconciler;
use super::pytorch::{Leeway, Roles};
use crate::api::conditions;
use crate::api::pytorchjob::PyTorchJob;
use crate::jobs::Job;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::group::{Group, Shortfall, Verdict};
use crate::lifecycle::request::{Request, Waiting, pod_as_seen};
use crate::lifecycle::slots::{self, FreeSlots};
use crate::lifecycle::{job, workload};
use crate::model::{Pod, PodPhase};

impl Reconciler<'_> {
    pub(super) fn judge_bare(&mut self, job: &Job) {
        let timed_from = self.state.attempt.observed.timed_from.take();
        let (Some(group), Some(workload)) = (self.groups.first(), self.workload()) else { return };
        let is_open = group.verdict(self.policy.success_grace, false, &mut self.clock) == Verdict::Open;
        match job.outcome() {
            // A queued pod comes through two watches, and may still look alive in the other.
            Some(outcome) if job.info().is_pod() || (outcome.succeeded && is_open) => {}
            Some(outcome) if outcome.succeeded || self.has_lingered(group) => self.stop_leftovers(job),
            // It is about to be resumed, and gains no time by that.
            None if workload::may_run(workload) && job.is_suspended() => {
                self.state.attempt.observed.timed_from = timed_from;
            }
            None if is_open && workload::may_run(workload) => {
                let fault = group.cluster_fault(false, &mut self.clock).or_else(|| {
                    // Nothing may make a gated job's pods again, so a slow start does not cost it them.
                    let shortfall = self.stuck(group).filter(|_| !job.is_gated())?;
                    let observed = &mut self.state.attempt.observed;
                    let since = *observed.timed_from.insert(timed_from.unwrap_or(self.clock.now));
                    let refusal = observed.pod_refusal.as_deref();
                    let fault = group.overdue(shortfall, since, self.policy, refusal, &mut self.clock)?;
                    observed.pod_refusal = None;
                    Some(fault)
                });
                fault.into_iter().for_each(|fault| self.evict(Evict::for_fault(fault)));
            }
            _ => {}
        }
    }

    /// Whether the pods of a job that has failed have been kept for long enough.
    fn has_lingered(&mut self, group: &Group) -> bool {
        let kept_for = self.policy.failure_grace + self.policy.deletion_on_failure_grace;
        group.pods.live().next().is_some()
            && group.report.ended_at.is_some_and(|at| self.clock.elapsed(at, kept_for))
    }

    /// How the gang falls short, unless it is merely slow to start or `waitForPodsReady` times it.
    fn stuck(&mut self, group: &Group) -> Option<Shortfall> {
        let ready = conditions::find(self.workload()?.conditions(), workload::PODS_READY);
        let is_starting = ready.is_none_or(|ready| ready.reason == "WaitForStart");
        if self
            .config
            .wait_for_pods_ready
            .as_ref()
            .is_some_and(|it| is_starting || it.recovery_timeout.is_some())
        {
            return None;
        }
        let has_pods = group.pods.unfinished().next().is_some() || group.pods.count(PodPhase::Failed) > 0;
        let shortfall = group.shortfall(has_pods, &mut self.clock)?;
        let is_in_trouble = |pod: &Pod| {
            !matches!(pod.waiting.as_deref(), None | Some("ContainerCreating" | "PodInitializing"))
        };
        let is_stuck = shortfall.started > 0
            || group.pods.count(PodPhase::Running) > 0
            || shortfall.lacks_pods()
            || group.pods.live().any(is_in_trouble);
        is_stuck.then_some(shortfall)
    }

    /// Pods that run on after their job has ended would hold their GPUs for ever.
    fn stop_leftovers(&mut self, job: &Job) {
        // An operator may make others in their place, and those stay at their gate.
        let running = self.pods.live().filter(|pod| !slots::is_gated(pod));
        let deletes: Vec<Request> = running.map(|pod| Request::Write(pod_as_seen(pod).delete())).collect();
        if !deletes.is_empty() {
            self.sequences.push(vec![self.keep_log(job), deletes]);
        }
    }

    pub(super) fn run_bare(
        &mut self,
        job: &Job,
        is_queued: bool,
        waiting: Option<&Waiting>,
        free: Option<&mut FreeSlots>,
    ) {
        let is_new =
            |typed: &PyTorchJob| typed.status.is_none() && job.is_suspended() && self.pods.all.is_empty();
        match job.typed::<PyTorchJob>() {
            // It may be admitted before there is anything to say.
            Some(typed) if is_queued && is_new(typed) && waiting.is_none() => {}
            Some(_) if is_queued => self.run_queued_torch_job(job, waiting, free),
            Some(_) => self.run_torch_job(job, None, waiting, Leeway::All, None),
            // Between two reasons there is nothing to say, and the last one stands.
            None if job.info().shows_waiting() && (waiting.is_some() || !job.is_suspended()) => {
                self.send(job::show_waiting(job, waiting, self.clock.now));
            }
            None => {}
        }
    }

    fn run_queued_torch_job(&mut self, job: &Job, waiting: Option<&Waiting>, free: Option<&mut FreeSlots>) {
        // Pods that the cluster took away must not count as the job's failures.
        if self.state.assumed.evict.is_some() && self.state.attempt.verdict_awaited_since.is_none() {
            return;
        }
        let leeway = match !job.is_suspended() && self.has_notice(job) {
            true if self.seems_to_fail() => return,
            true => Leeway::Report,
            false => Leeway::All,
        };
        let pod_sets = self.workload().into_iter().flat_map(|workload| &workload.spec.pod_sets);
        let roles: Roles = pod_sets.map(|set| (set.name.clone(), set.name.as_str())).collect();
        self.run_torch_job(job, Some(&roles), waiting, leeway, free);
    }
}
