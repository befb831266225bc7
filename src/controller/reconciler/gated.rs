//! A job that cannot be suspended. Its pods exist while it waits, at their gate, and it is stopped by
//! deleting those that have been released.

use serde_json::json;

use super::{Reconciler, Standing};
use crate::api::appwrapper::PodSetInfo;
use crate::api::names;
use crate::jobs::Job;
use crate::lifecycle::request::{Request, pod_as_seen};
use crate::lifecycle::{slots, workload};
use crate::model::Pod;
use crate::operators::appwrapper::Permit;
use crate::translate::count;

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
            // A pod's Workload goes with it, and then only this says what became of it.
            let why = standing.waiting.as_ref().map_or("it has no admission", |it| &it.obstacle);
            let event =
                job.target().event(true, "Stopped", &format!("Pods are deleted: {why}"), self.clock.now);
            self.sequences.push(vec![self.keep_log(job), deletes, vec![Request::Note(event)]]);
        }
    }

    /// The pods beyond a group's total would otherwise wait for ever once it has ended.
    pub(super) fn delete_surplus(&mut self) {
        let has_ended = self.objects.job().is_some_and(|job| job.outcome().is_some())
            && self.workload().is_some_and(|it| workload::holds(it, workload::FINISHED));
        let Some((_, members)) = self.objects.group.as_ref().filter(|_| has_ended) else { return };
        let surplus = self.pods.live().filter(|pod| slots::is_gated(pod) && members.contains_key(&pod.uid));
        self.send(surplus.map(|pod| pod_as_seen(pod).delete()));
    }

    /// The most pods of one pod set that a pod group may have now. A success must be counted before another
    /// pod takes its slot, and it comes through two watches.
    pub(super) fn group_still_needs(&self, pod_set: &str) -> u32 {
        let (Some((_, members)), Some(job), Some(workload)) =
            (&self.objects.group, self.objects.job(), self.workload())
        else {
            return u32::MAX;
        };
        let is_uncounted = |pod: &&&Pod| {
            pod.has_succeeded() && members.get(&pod.uid).is_some_and(|member| member.outcome().is_none())
        };
        let sets = workload.spec.pod_sets.iter().filter(|set| set.name == pod_set);
        let declared: u32 = sets.map(|set| count(set.count)).sum();
        let uncounted = self.pods.all.iter().filter(is_uncounted).count() as u32;
        (declared - job.spare(pod_set, declared)).saturating_sub(uncounted)
    }

    /// Kueue names the pod sets of a group otherwise, so a new pod of a group that it admitted is given the
    /// one that requests the same.
    pub(super) fn assign_roles(&mut self) {
        let translation = self.state.translation.as_ref().filter(|_| self.objects.group.is_some());
        let Some(sets) = translation.and_then(|it| it.pod_sets.as_ref().ok()) else { return };
        let is_odd =
            |pod: &&Pod| slots::is_gated(pod) && sets.iter().all(|it| pod.pod_set.as_ref() != Some(&it.name));
        let patch = |pod: &Pod| {
            let has = |name| self.pods.live().filter(|it| it.pod_set.as_ref() == Some(name)).count() as u32;
            let set = sets.iter().find(|it| it.shape.requests == pod.requests && has(&it.name) < it.count)?;
            Some(pod_as_seen(pod).patch(json!({"metadata": {"annotations": {names::ROLE: set.name}}})))
        };
        let first = self.pods.live().filter(is_odd).find_map(patch);
        self.send(first);
    }

    /// What admission adds to a pod whose template it could not be given to, or not all of it.
    pub(super) fn admission_of(&self, pod: &Pod) -> Option<Box<PodSetInfo>> {
        let workload = self
            .workload()
            .filter(|_| pod.is_queued_itself || self.objects.job().is_some_and(Job::is_elastic))?;
        let at = workload.spec.pod_sets.iter().position(|set| pod.pod_set.as_deref() == Some(&set.name))?;
        Some(Box::new(self.starts(workload).into_iter().nth(at)?.info))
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
