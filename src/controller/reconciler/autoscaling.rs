//! A gang that holds quota while an autoscaler adds its nodes: its placeholders, and how long it waits.
//!
//! Placeholders exist only while the stored Workload holds quota and has no nodes. They are gone before it is
//! admitted, and before its quota is released, so neither they nor the job's pods ever exceed that quota.

use std::collections::HashSet;

use super::Reconciler;
use crate::api::kueue::{AdmissionCheckState, Workload};
use crate::api::write::Write;
use crate::api::{duration, names};
use crate::jobs::Start;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::placeholder::{self, Gang};
use crate::lifecycle::request::{Waiting, pod_target};
use crate::lifecycle::{job, provisioning, scale_up, workload};
use crate::model::{Blocker, Cause, Pod, ScaleUp, Span, Stage, after, autoscales};
use crate::translate::queues;

const MOST_AT_ONCE: usize = 256;
/// How long no placeholder is made after one has given way, so that the other pod is bound first.
const YIELD_FOR: Span = Span::seconds(5);

impl Reconciler<'_> {
    pub(super) fn tend_scale_up(&mut self) {
        let Some(workload) = self.workload() else { return };
        self.state.waiting.take_if(|waiting| waiting.cause == Cause::ScalingUp);
        let scale_up = self.scale_up(workload);
        if let Some(scale_up) = &scale_up {
            let mut waiting = Waiting::from(&Blocker::ScalingUp(Box::new(scale_up.clone())));
            if let Some(why) = &self.state.demand_refusal {
                let what = format!("{} Its placeholder pods are refused: {why}", waiting.obstacle);
                waiting = Waiting::new(Cause::ScalingUp, &what, "tell an admin.");
            }
            self.state.waiting = Some(waiting);
        }
        if scale_up.is_some() || !self.placeholders.is_empty() {
            self.tend_placeholders(workload, &scale_up.unwrap_or_default());
        }
    }

    /// What it waits for, unless it is time to let go.
    fn scale_up(&mut self, workload: &Workload) -> Option<ScaleUp> {
        let is_placing = workload::is_reserved(workload) && workload::stage(workload) == Stage::Placing;
        let id =
            &self.state.synced.as_ref().filter(|_| is_placing && self.state.assumed.is_empty())?.workload.id;
        let Some(scale_up) = self.scheduler.scale_up(id) else {
            let mut assignments = workload.admission().into_iter().flat_map(|it| &it.pod_set_assignments);
            let is_delayed = assignments
                .any(|it| it.delayed_topology_request.is_some() && it.topology_assignment.is_none());
            // Only admission checks are another reason to hold quota without nodes.
            if is_delayed && workload.status.as_ref().is_some_and(|status| status.admission_checks.is_empty())
            {
                self.evict(Evict::no_longer_autoscaled());
            }
            return None;
        };
        let flavors = scale_up.flavors.iter().filter_map(|name| self.setup_cache.flavors.get(name));
        let timeout =
            flavors.filter_map(queues::autoscale_timeout).max().unwrap_or(self.config.autoscaling.timeout);
        if scale_up::began(workload).is_some_and(|since| self.clock.elapsed(since, timeout)) {
            let (within, found, pods) = (duration::format(timeout), scale_up.found, scale_up.pods());
            self.evict(Evict::scale_up_timeout(format!(
                "its nodes did not come within {within}: flavor {} had room for {found} of its {pods} pods",
                scale_up.flavors.join("+")
            )));
            return None;
        }
        Some(scale_up)
    }

    fn tend_placeholders(&mut self, workload: &Workload, scale_up: &ScaleUp) {
        let checks = || workload.status.iter().flat_map(|status| &status.admission_checks);
        let is_provisioned =
            |set: &str| checks().any(|check| provisioning::consumed(check, Some(set)).is_some());
        let asking: Vec<_> =
            scale_up.pod_sets.iter().filter(|(set, _)| !is_provisioned(set)).cloned().collect();
        let sets: Vec<_> =
            self.state.synced.iter().flat_map(|it| it.workload.pod_sets.iter().cloned()).collect();
        let gang = Gang::new(workload, &sets, &asking);
        let wanted = gang.placeholders();
        self.delete_placeholders(&wanted.iter().map(|it| it.name.as_str()).collect());

        let existing: HashSet<&str> = self.placeholders.iter().map(|pod| &*pod.name).collect();
        let missing = wanted.iter().filter(|it| !existing.contains(it.name.as_str()));
        let missing: Vec<_> = missing.take(MOST_AT_ONCE).collect();
        if missing.is_empty() || self.is_yielding() {
            return;
        }
        let classes = &self.setup_cache.environment.priority_classes;
        if let Some(class) = placeholder::priority_class(|name| classes.contains_key(name)) {
            return self.send([class]);
        }
        let (starts, image) =
            (job::starts(workload, &self.setup_cache.flavors), &self.config.autoscaling.image);
        let create = |it| Write::create(&self.objects.namespace, gang.pod(it, &starts, image));
        // While they are refused, one is enough to find out when that is over.
        let most = if self.state.demand_refusal.is_some() { 1 } else { MOST_AT_ONCE };
        let creates: Vec<_> = missing.into_iter().take(most).map(create).collect();
        self.send(creates);
    }

    fn delete_placeholders(&mut self, wanted: &HashSet<&str>) {
        let gives_way = self.placeholders.iter().any(|pod| self.all_placeholders.is_in_the_way(pod));
        // Those without a node would take the room that is given up, one after the other.
        let steps_back = gives_way && self.is_yielding();
        if gives_way {
            self.state.yielded_at = Some(self.clock.now);
        }
        let must_go = |pod: &&&Pod| {
            !wanted.contains(&*pod.name)
                || pod.is_finished()
                || self.all_placeholders.is_in_the_way(pod)
                || (steps_back && pod.node.is_none())
        };
        let deletes: Vec<_> =
            self.placeholders.iter().filter(must_go).map(|pod| pod_target(pod).force_delete()).collect();
        self.send(deletes);
    }

    fn is_yielding(&mut self) -> bool {
        self.state.yielded_at.is_some_and(|at| !self.clock.reached(after(at, YIELD_FOR)))
    }

    /// What the admission checks that muster serves say now.
    pub(super) fn answer_checks(&mut self, workload: &Workload) -> Vec<AdmissionCheckState> {
        let Some(id) = self.objects.workload_id() else { return Vec::new() };
        let subject = provisioning::Subject {
            workload,
            job: self.objects.job().map(|job| job.meta()),
            flavors: &self.setup_cache.flavors,
            image: &self.config.autoscaling.image,
            refusal: self.state.demand_refusal.as_deref(),
        };
        let (states, writes) = self.checks.reconcile(&id, &subject, &self.setup_cache.checks, self.clock.now);
        self.send(writes);
        states
    }

    /// What admission adds to each pod set. Where an autoscaler could take a node away, that marks the pods.
    pub(super) fn starts(&self, workload: &Workload) -> Vec<Start> {
        let mut starts = job::starts(workload, &self.setup_cache.flavors);
        let assignments = workload.admission().into_iter().flat_map(|it| &it.pod_set_assignments);
        let flavors = assignments
            .flat_map(|it| it.flavors.values())
            .filter_map(|it| self.setup_cache.flavors.get(&**it));
        let is_autoscaled = !self.setup_cache.autoscalers.is_empty()
            || flavors.into_iter().any(|flavor| autoscales([&queues::flavor(flavor)], false));
        // A Deployment's pods are no gang, and move at no loss.
        let is_a_replica = self.objects.job().is_some_and(|job| job.adapter.parent(job).is_some());
        for start in starts.iter_mut().filter(|_| is_autoscaled && !is_a_replica) {
            start.info.annotations.extend(names::KEEP_NODE.map(|(key, value)| (key.into(), value.into())));
        }
        starts
    }
}
