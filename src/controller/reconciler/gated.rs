//! A job that cannot be suspended. Its pods exist while it waits, at their gate, and it is stopped by
//! deleting those that have been released.

use serde_json::json;

use super::{Reconciler, Standing};
use crate::api::appwrapper::PodSetInfo;
use crate::api::names;
use crate::jobs::Job;
use crate::lifecycle::request::{Request, pod_as_seen};
use crate::lifecycle::{job, slots};
use crate::model::Pod;
use crate::operators::appwrapper::Permit;

impl Reconciler<'_> {
    pub(super) fn waits_with_its_job(&self, pod: &Pod) -> bool {
        pod.is_queued_itself && slots::is_gated(pod)
    }

    pub(super) fn enforce_gates(&mut self, standing: &Standing) {
        let must_stop = |job: &&Job| {
            job.is_gated()
                && !job.is_deleted()
                && job.outcome().is_none()
                && standing.queued
                && standing.permit == Permit::Stop
        };
        let Some(job) = self.objects.job().filter(must_stop) else { return };
        let released = self.pods.live().filter(|pod| pod.is_queued_itself && !slots::is_gated(pod));
        let deletes: Vec<Request> = released.map(|pod| Request::Write(pod_as_seen(pod).delete())).collect();
        if !deletes.is_empty() {
            self.sequences.push(vec![self.keep_log(job), deletes]);
        }
    }

    /// What admission adds to a pod whose template it could not be given to.
    pub(super) fn admission_of(&self, pod: &Pod) -> Option<Box<PodSetInfo>> {
        let workload = self.workload().filter(|_| pod.is_queued_itself)?;
        let at = workload.spec.pod_sets.iter().position(|set| pod.pod_set.as_deref() == Some(&set.name))?;
        Some(Box::new(job::starts(workload, &self.setup_cache.flavors).into_iter().nth(at)?.info))
    }

    /// Kueue keeps its pods until it has seen them end, and is no longer there to let them go.
    pub(super) fn drop_kueues_finalizers(&mut self) {
        let patch = |pod: &&Pod| {
            let others: Vec<_> = pod.finalizers.iter().filter(|name| &***name != names::MANAGED).collect();
            (others.len() < pod.finalizers.len() && pod.is_terminating())
                .then(|| pod_as_seen(pod).patch(json!({"metadata": {"finalizers": others}})))
        };
        let patches: Vec<_> = self.pods.all.iter().filter_map(patch).collect();
        self.send(patches);
    }
}
