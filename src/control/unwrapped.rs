//! A PyTorchJob or a batch Job that no AppWrapper owns. Its own policy handles its own faults, and
//! the cluster's faults send it back to its queue.

use super::look::{Look, Standing};
use super::torch::{self, Leeway, Roles};
use crate::api::names;
use crate::api::pytorchjob::PyTorchJob;
use crate::kinds::Job;
use crate::kinds::batch::BatchJob;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::seats::Seats;
use crate::lifecycle::task::{Waiting, pod_target};
use crate::lifecycle::{job, workload};
use crate::model::{PodPhase, Span};

impl Look<'_> {
    pub fn watch_for_faults(&mut self, job: Job) {
        let runs =
            self.workload().is_some_and(workload::may_run) && !job.is_suspended() && job.outcome().is_none();
        // Other jobs go on with a pod fewer, until it is made again.
        let needs_every_rank = runs && matches!(job, Job::PyTorch(job) if job.spec.elastic_policy.is_none());
        if !needs_every_rank {
            self.remember = |_| false;
        }
        if runs {
            // A node that is not Ready is given its grace only while the gang is unharmed.
            let is_harmed = needs_every_rank && self.gang.count(PodPhase::Failed) > 0;
            let grace = if is_harmed { Span::zero() } else { self.config.appwrapper.policy.failure_grace };
            let disruption = self.gang.disruption().filter(|_| needs_every_rank);
            if let Some(fault) = disruption.or_else(|| self.gang.lost_node(grace, &mut self.clock)) {
                self.evict(Evict::displaced(fault.cause, fault.message));
            }
        }
        if self.workload().is_some() || (matches!(job, Job::PyTorch(_)) && self.config.pytorch.reconciler) {
            self.force_out();
        }
    }

    pub fn force_out(&mut self) {
        if self.config.faults.force_delete_on_lost_nodes {
            let policy = &self.config.appwrapper.policy;
            let writes =
                self.gang.force_out(policy.failure_grace, policy.forceful_deletion_grace, &mut self.clock);
            self.send(writes);
        }
    }

    pub fn run_unwrapped(&mut self, job: Job, standing: &Standing, seats: Option<&mut Seats>) {
        match job {
            Job::PyTorch(job) => self.run_lone_torch_job(job, standing, seats),
            Job::Batch(job) => self.show_on_batch_job(job, standing.waiting.as_ref()),
            Job::AppWrapper(_) => {}
        }
    }

    fn run_lone_torch_job(&mut self, job: &PyTorchJob, standing: &Standing, seats: Option<&mut Seats>) {
        if !standing.queued {
            return self.run_torch_job(job, None, None, Leeway::All, None);
        }
        // It may be admitted before there is anything to say.
        let is_new = job.status.is_none() && Job::PyTorch(job).is_suspended() && standing.waiting.is_none();
        // Pods that the cluster took away must not count as the job's failures.
        if is_new || self.memo.intent.evict.is_some() || self.replace_disrupted(job) {
            return;
        }
        let succeeded = Job::PyTorch(job).outcome().is_some_and(|outcome| outcome.succeeded);
        let leftovers = self.gang.unfinished().filter(|pod| succeeded && !pod.is_terminating());
        let deletes: Vec<_> = leftovers.map(|pod| pod_target(pod).delete()).collect();
        if !deletes.is_empty()
            && torch::ended_at(job).is_some_and(|at| self.clock.elapsed(at, self.config.faults.success_grace))
        {
            self.send(deletes);
        }
        let pod_sets = self.workload().into_iter().flat_map(|workload| &workload.spec.pod_sets);
        let roles: Roles = pod_sets.map(|set| (set.name.clone(), set.name.as_str())).collect();
        self.run_torch_job(job, Some(&roles), standing.waiting.as_ref(), Leeway::All, seats);
    }

    /// Deletes an elastic job's pods that ended through no fault of theirs, and says if there were any.
    fn replace_disrupted(&mut self, job: &PyTorchJob) -> bool {
        let applies = job.spec.elastic_policy.is_some()
            && self.config.pytorch.reconciler
            && Job::PyTorch(job).outcome().is_none();
        let ended =
            self.gang.pods.iter().filter(|pod| {
                applies && pod.disruption.is_some() && pod.is_finished() && !pod.is_terminating()
            });
        let deletes: Vec<_> = ended.map(|pod| pod_target(pod).delete()).collect();
        let any = !deletes.is_empty();
        self.send(deletes);
        any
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
