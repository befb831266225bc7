//! Gathers what a Workload's status is made of, and stores it.

use super::Reconciler;
use crate::api::kueue::{PodSetRequest, Workload};
use crate::api::write::{Target, Verb, Write};
use crate::api::{Json, names};
use crate::jobs::Job;
use crate::jobs::kinds::Origin;
use crate::lifecycle::request::Waiting;
use crate::lifecycle::workload::{self, FINISHED, Owner};
use crate::model::Cause;
use crate::translate::quantity;
use crate::translate::workload::has_claims;

/// Waiting jobs of one LocalQueue.
const LONG_LINE: u32 = 100;

impl Reconciler<'_> {
    pub(super) fn store_status(
        &mut self,
        workload: &Workload,
        owner: &Owner,
        waiting: Option<&Waiting>,
        is_recorded: bool,
    ) -> Option<Write> {
        let waiting = waiting.filter(|waiting| !self.is_left_to_its_job(workload, waiting));
        let are_runs_due = self.are_runs_due(workload);
        let (has_pods, is_gpu_time_due) = (self.has_pods(), self.is_gpu_time_due(workload));
        let mut checked = self.answer_checks(workload);
        checked.extend(self.workload().into_iter().flat_map(|it| self.answer_fleet_checks(it)));
        // Its own pods come only once the placeholders have made room for them.
        if self.state.assumed.moved.is_some()
            && self.state.assumed.evict.is_none()
            && self.may_have_other_pods()
        {
            return None;
        }
        let requests = || {
            let pod_sets =
                self.state.translation.iter().flat_map(|translation| &translation.pod_sets).flatten();
            let request = |set: &crate::model::PodSet| PodSetRequest {
                name: set.name.to_string(),
                resources: Json::new(&serde_json::json!(quantity::spell_all(
                    &set.shape.charge.times(set.count)
                ))),
            };
            pod_sets.map(request).collect()
        };
        let requires = workload::RequiredChecks::of(workload, &self.setup_cache.cluster_queues);
        let (assumed, config) = (&self.state.assumed, self.config);
        let out_of_reach = self.pods.unfinished().filter(|pod| self.pods.is_out_of_reach(pod));
        let silent_nodes: Vec<_> = out_of_reach.filter_map(|pod| pod.node.clone()).collect();
        let node_of = |hostname: &str| self.setup_cache.node_of(hostname);
        let seen = workload::Seen {
            workload,
            owner,
            has_pods,
            silent_nodes: &silent_nodes,
            node_of: &node_of,
            assumed,
            waiting,
            requests: &requests,
            requires: &requires,
            checked: &checked,
            route: self.route.as_ref(),
            gpu_time: self.state.meter.gpu_time.as_ref(),
            is_gpu_time_due,
            runs: self.keeps_history(workload).then(|| self.state.history.facts(self.objects, &node_of)),
            are_runs_due,
            is_recorded,
            config,
        };
        let write = workload::step(&seen, &mut self.clock)?;
        if write.verb == Verb::PutStatus && self.state.assumed.grant.is_some() {
            self.state.commit.send(workload);
        }
        Some(write)
    }

    /// In a long line, a job that says in its own status why it waits is spared the write of its Workload's.
    /// Readers take a Workload that has no status to be waiting its turn.
    fn is_left_to_its_job(&self, workload: &Workload, waiting: &Waiting) -> bool {
        let has_voice = |job: &Job| {
            job.is_ours() && (job.info().is_wrapper() || self.operates(job) || job.info().shows_waiting())
        };
        let pending = || self.scheduler.local_queue(&self.queue_of(workload)).map(|report| report.pending);
        workload.status.is_none()
            && matches!(waiting.cause, Cause::Quota | Cause::Capacity | Cause::Fragmentation | Cause::JobAhead)
            && self.objects.job().is_some_and(|job| has_voice(job) && !job.is_dispatched())
            && pending() > Some(LONG_LINE)
            // Only its Workload's status says how many GPUs its claims come to.
            && !has_claims(workload)
    }

    /// A job to whose status muster cannot write has what holds it up on its admitted Workload.
    pub(super) fn show_stall(&mut self, stall: Option<&Waiting>) {
        let is_mute = self
            .objects
            .job()
            .is_some_and(|it| it.info().origin != Origin::Muster && !it.info().shows_waiting());
        let has_news = |it: &&Workload| {
            workload::holds(it, workload::ADMITTED)
                && !workload::holds(it, FINISHED)
                && (stall.is_some() || workload::holds(it, names::WAITING))
        };
        let Some(stored) =
            self.workload().filter(|_| is_mute && self.state.assumed.is_empty()).filter(has_news)
        else {
            return;
        };
        let mut status = stored.status.clone().unwrap_or_default();
        workload::show(&mut status.conditions, stall, self.clock.now);
        if stored.status.as_ref() != Some(&status) {
            self.send([Target::of(stored).put_status(&status)]);
        }
    }
}
