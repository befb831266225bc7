//! A PyTorchJob or a batch Job that no AppWrapper owns. Its own policy handles its own faults, and
//! a gang that cannot go on goes back to its queue.

use super::reconciler::{Reconciler, Standing};
use super::torch::{Leeway, Roles};
use crate::api::pytorchjob::PyTorchJob;
use crate::api::{conditions, names};
use crate::jobs::Job;
use crate::jobs::batch::BatchJob;
use crate::lifecycle::eviction::{self, Evict};
use crate::lifecycle::group::{Group, Shortfall, Verdict};
use crate::lifecycle::slots::FreeSlots;
use crate::lifecycle::task::{Task, Waiting, pod_target};
use crate::lifecycle::{job, workload};
use crate::model::{Pod, PodPhase};

impl Reconciler<'_> {
    pub fn watch_bare_job(&mut self, job: Job) {
        let short_since = self.state.attempt.short_since.take();
        let (Some(group), Some(workload), None) =
            (self.groups.first(), self.workload(), &self.objects.wrapper)
        else {
            return;
        };
        let verdict = group.verdict(self.policy.success_grace, false, &mut self.clock);
        if let Some(outcome) = job.outcome() {
            let kept_for = self.policy.failure_grace + self.policy.deletion_on_failure_grace;
            let has_lingered =
                |ended| group.gang.live().next().is_some() && self.clock.elapsed(ended, kept_for);
            if if outcome.succeeded {
                verdict != Verdict::Open
            } else {
                group.report.ended_at.is_some_and(has_lingered)
            } {
                self.stop_leftovers(job, eviction::count(workload) + 1);
            }
        } else if workload::may_run(workload) && !job.is_suspended() && verdict == Verdict::Open {
            if let Some(fault) = group.cluster_fault(false, &mut self.clock) {
                self.evict(Evict::for_fault(fault));
            } else if let Some(shortfall) = self.stuck(group) {
                let since = *self.state.attempt.short_since.insert(short_since.unwrap_or(self.clock.now));
                let grace = shortfall.grace(self.policy);
                if self.clock.elapsed(since, grace) {
                    let refusal = self.state.attempt.findings.pod_refusal.take();
                    self.evict(Evict::partly_running(group.slow_start(shortfall, grace, refusal.as_deref())));
                }
            }
        }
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
        let has_pods = group.gang.unfinished().next().is_some() || group.gang.count(PodPhase::Failed) > 0;
        let shortfall = group.shortfall(has_pods, &mut self.clock)?;
        let is_in_trouble = |pod: &Pod| {
            !matches!(pod.waiting.as_deref(), None | Some("ContainerCreating" | "PodInitializing"))
        };
        let is_stuck = shortfall.started > 0
            || group.gang.count(PodPhase::Running) > 0
            || shortfall.lacks_pods()
            || group.gang.live().any(is_in_trouble);
        is_stuck.then_some(shortfall)
    }

    /// Pods that run on after their job has ended would hold their GPUs for ever.
    fn stop_leftovers(&mut self, job: Job, attempt: u32) {
        let deletes: Vec<Task> = self.gang.live().map(|pod| Task::Write(pod_target(pod).delete())).collect();
        if !deletes.is_empty() {
            self.sequences.push(vec![self.keep_log(job, attempt).into_iter().collect(), deletes]);
        }
    }

    pub fn run_unwrapped(&mut self, job: Job, standing: &Standing, free: Option<&mut FreeSlots>) {
        let waiting = self.stall.take().or_else(|| standing.waiting.clone());
        match job {
            Job::PyTorch(job) if standing.queued => self.run_queued_torch_job(job, waiting.as_ref(), free),
            Job::PyTorch(job) => self.run_torch_job(job, None, waiting.as_ref(), Leeway::All, None),
            Job::Batch(job) => self.show_on_batch_job(job, waiting.as_ref()),
            Job::AppWrapper(_) => {}
        }
    }

    fn run_queued_torch_job(
        &mut self,
        job: &PyTorchJob,
        waiting: Option<&Waiting>,
        free: Option<&mut FreeSlots>,
    ) {
        // It may be admitted before there is anything to say.
        let is_new = job.status.is_none() && Job::PyTorch(job).is_suspended() && waiting.is_none();
        // Pods that the cluster took away must not count as the job's failures.
        let is_being_evicted =
            self.state.assumed.evict.is_some() && self.state.attempt.verdict_awaited_since.is_none();
        if is_new || is_being_evicted {
            return;
        }
        let pod_sets = self.workload().into_iter().flat_map(|workload| &workload.spec.pod_sets);
        let roles: Roles = pod_sets.map(|set| (set.name.clone(), set.name.as_str())).collect();
        self.run_torch_job(job, Some(&roles), waiting, Leeway::All, free);
    }

    fn show_on_batch_job(&mut self, job: &BatchJob, waiting: Option<&Waiting>) {
        let shown =
            job.status.conditions.iter().flatten().find(|condition| condition.type_ == names::WAITING);
        let shown = shown.map(|condition| Waiting {
            reason: condition.reason.clone().unwrap_or_default(),
            message: condition.message.clone().unwrap_or_default(),
        });
        // Between two reasons there is nothing to say, and the last one stands.
        if waiting.is_some() || !Job::Batch(job).is_suspended() {
            let status = job::show_on_batch_job(shown, waiting, self.clock.now);
            self.send(status.map(|status| job::target(Job::Batch(job)).patch_status(status)));
        }
    }
}
