//! Starts and stops a job as its Workload says.

use serde_json::json;

use super::Reconciler;
use crate::api::kueue::Workload;
use crate::api::names;
use crate::api::write::{self, Write};
use crate::jobs::Job;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::workload;
use crate::model::Pod;

impl Reconciler<'_> {
    /// Has a suspended job count the pods that succeeded as it stopped, or in another cluster, so that their work is not run again.
    fn credit(&mut self, job: &Job) -> Option<Write> {
        const MOST_TRIES: u8 = 5;
        let is_open = job.is_suspended() && job.report().outcome.is_none();
        let is_own =
            |pod: &&Pod| pod.owner.as_ref().is_some_and(|it| Some(&*it.uid) == job.meta().uid.as_deref());
        let successes = self.pods.everyone().filter(|pod| is_open && pod.has_succeeded()).filter(is_own);
        let indexes: Vec<u32> = successes
            .filter_map(|pod| pod.index)
            .chain(job.completed_elsewhere().take_while(|_| is_open))
            .collect();
        let patch = (!indexes.is_empty()).then(|| job.adapter.credit(&job.value(), &indexes)).flatten();
        let tries = &mut self.state.attempt.credits;
        *tries = if patch.is_some() { tries.saturating_add(1) } else { 0 };
        patch.filter(|_| *tries <= MOST_TRIES).map(|status| job.target().patch_status(status))
    }

    pub(super) fn start_or_stop(
        &mut self,
        job: &Job,
        workload: &Workload,
        is_matched: bool,
    ) -> Option<Write> {
        if let Some(credit) = self.credit(job) {
            return Some(credit);
        }
        if !workload::may_run(workload) {
            return stop(job, workload);
        }
        if !job.is_suspended() || !is_matched || self.state.assumed.evict.is_some() {
            return None;
        }
        let unlock = unlock(job);
        if unlock.is_some() || job.report().outcome.is_some() {
            return unlock;
        }
        // Until its status says that it was suspended, it would take the pods that were stopped for failures.
        let has_noted_it = job.typed().is_none_or(crate::operators::pytorch::is_suspended);
        if !has_noted_it && self.operates(job) && !self.pods.all.is_empty() {
            return None;
        }
        let refusal = self.state.job_refusal.take();
        let started = refusal.map_or_else(|| job.start(&self.starts(workload), workload), Err);
        let mut patch = started.map_err(|why| self.evict(Evict::failed_to_start(&why))).ok()?;
        let is_our_wrapper = job.info().is_wrapper() && job.is_ours();
        if let Some(all) =
            write::finalizers(job.meta(), names::WRAPPER_FINALIZER, true).filter(|_| is_our_wrapper)
        {
            patch["metadata"]["finalizers"] = json!(all);
        }
        Some(job.target().patch(patch))
    }
}

fn unlock(job: &Job) -> Option<Write> {
    job.unlock().map(|status| job.target().patch_status(status))
}

pub(super) fn stop(job: &Job, workload: &Workload) -> Option<Write> {
    unlock(job).or_else(|| Some(job.target().patch(job.stop(workload)?)))
}
