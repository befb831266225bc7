//! Resizes an elastic gang: stores what the scheduler decides, and sees off the pods that leave.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Reconciler;
use crate::api::kueue::Workload;
use crate::api::resize::Resize;
use crate::api::{conditions, time};
use crate::controller::Controller;
use crate::jobs::Job;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::group::Group;
use crate::lifecycle::notice::Departure;
use crate::lifecycle::request::pod_target;
use crate::lifecycle::resize::{self, Size};
use crate::lifecycle::slots::FreeSlots;
use crate::lifecycle::{layout, notice, workload};
use crate::metrics::names;
use crate::model::{Admission, Elastic, Name, Pod, PodPhase, Span, Time, WorkloadId, after, growth_wait};
use crate::translate::admission::{from_api, to_api};
use crate::translate::count;

impl Controller {
    /// These return the entry that must now be synced.
    pub(in crate::controller) fn note_growth(
        &mut self,
        id: &WorkloadId,
        larger: &Admission,
        now: Time,
    ) -> Option<Name> {
        let entry = self.cache.entry_of(id)?.objects.id.clone();
        self.with_reconciler(&entry, now, |reconciler| reconciler.grow(larger));
        Some(entry)
    }

    pub(in crate::controller) fn note_shrink(
        &mut self,
        id: &WorkloadId,
        slots: &[Option<Name>],
        taker: &str,
        now: Time,
    ) -> Option<Name> {
        let entry = self.cache.entry_of(id)?.objects.id.clone();
        self.with_reconciler(&entry, now, |reconciler| {
            reconciler.shrink(slots, Resize::GAVE_WAY, format!("for {taker}"));
            // It may not have been able to give up all of those.
            reconciler.tell_scheduler_again();
        });
        Some(entry)
    }
}

impl<'a> Reconciler<'a> {
    /// Its size and its admission, with the decisions that are not stored yet.
    fn assumed_size(&self) -> Option<(Size, Admission)> {
        let (workload, assumed) = (self.workload()?, &self.state.assumed);
        let granted = assumed.grant.as_ref().map(|grant| &grant.admission);
        let admission = assumed.moved.as_ref().or(granted).or(workload.admission())?;
        let size = Size::of(workload, admission, assumed.resize.as_ref())?;
        Some((size, from_api(admission, |host| self.setup_cache.node_of(host)).ok()?))
    }

    /// Has the next sync put what is stored in place of what the scheduler has decided.
    fn tell_scheduler_again(&mut self) {
        self.state.synced.iter_mut().for_each(|it| (it.allocation, it.version) = (None, None));
    }

    /// Where each Worker's pod is, or is pinned.
    fn nodes_of_workers(&self, size: &Size) -> impl Fn(u32) -> Option<Name> + use<> {
        let place = |pod: &Pod| Some((size.index_of(pod)?, pod.node.clone().or(pod.pinned_to.clone())?));
        let nodes: BTreeMap<_, _> = self.pods.unfinished().filter_map(place).collect();
        move |index| nodes.get(&index).cloned()
    }

    fn grow(&mut self, larger: &Admission) -> Option<()> {
        let before = self.assumed_size();
        let encoded = to_api(larger, |node| self.setup_cache.hostname_of(node));
        // Another job may have been promised that much of a ResourceQuota since the scheduler last heard.
        if encoded.as_ref().is_ok_and(|it| self.exceeds_resource_quotas(it)) {
            self.tell_scheduler_again();
            return None;
        }
        self.state.assume_move(encoded);
        self.check_resource_quotas(self.workload()?);
        let ((before, _), (size, _)) = before.zip(self.assumed_size())?;
        self.store_resize(before.pods(), size, Resize::IDLE, "into idle quota and room".into(), larger);
        Some(())
    }

    fn shrink(&mut self, slots: &[Option<Name>], cause: &str, message: String) -> Option<()> {
        let (mut size, admission) = self.assumed_size()?;
        let assignment = admission.assignments.iter().find(|it| it.pod_set == size.pod_set)?;
        let (from, node_of) = (size.pods(), self.nodes_of_workers(&size));
        size.give_up(slots, assignment, node_of, after(self.clock.now, self.notice()));
        (size.pods() < from).then(|| self.store_resize(from, size, cause, message, &admission))
    }

    fn store_resize(
        &mut self,
        from: u32,
        mut size: Size,
        cause: &str,
        message: String,
        admission: &Admission,
    ) {
        let workload = self.objects.workload_id().unwrap_or_default();
        tracing::info!(workload = %workload.0, from, to = size.pods(), cause, "resizing");
        self.counters.add(
            &names::RESIZES,
            &[("cluster_queue", &admission.cluster_queue), ("cause", cause)],
            1.0,
        );
        size.record(from, cause, message, self.clock.now);
        self.state.assumed.resize = Some(size.status());
    }

    /// Gives the leaving pods notice, deletes them, and then gives their quota and room back.
    pub(super) fn see_off_workers(&mut self, job: &Job) -> Option<()> {
        let size = self.size.filter(|size| !size.leaving.is_empty())?;
        let gang = self.pods.only(|pod| size.has_given_up(pod));
        if self.is_running(job) {
            let leaving =
                size.leaving.iter().filter_map(|it| Some((it.index, time::to_model(it.until.as_ref()?))));
            let deadlines: BTreeMap<_, _> = leaving.collect();
            for &pod in gang.all.iter().filter(|pod| !pod.is_terminating()) {
                let Some(&until) = pod.index.and_then(|index| deadlines.get(&index)) else { continue };
                let is_saving =
                    notice::is_saving(pod, after(until, -self.notice())) && !gang.is_out_of_reach(pod);
                match is_saving && !self.clock.reached(until) {
                    true => self.send(notice::tell(pod, until)),
                    false => self.send([pod_target(pod).delete()]),
                }
            }
            // Another job waits for them. A bare job's hung pods are forced out anyway.
            if self.objects.wrapper().is_some() {
                let hung = Group::unknown(gang.clone()).force_out_hung(&mut self.clock);
                self.send(hung);
            }
        }
        self.workload().filter(|it| workload::may_run(it) && self.state.assumed.is_empty())?;
        let is_there = |pod: &&&Pod| {
            !((pod.is_finished() && pod.is_terminating()) || gang.is_abandoned(pod, &mut self.clock))
        };
        let there = gang.all.iter().filter(is_there).filter_map(|pod| pod.index);
        let there: BTreeSet<u32> = there.chain(size.workers.iter().copied()).collect();
        let (mut size, mut admission) = self.assumed_size()?;
        let assignment = admission.assignments.iter_mut().find(|it| it.pod_set == size.pod_set)?;
        let node_of = self.nodes_of_workers(&size);
        size.release(|index| !there.contains(&index), assignment, node_of).then(|| {
            self.state.assume_move(to_api(&admission, |node| self.setup_cache.hostname_of(node)));
            self.state.assumed.resize = Some(size.status());
        })
    }

    /// Gives up the slots that can neither be filled nor moved. Below its minimum, the gang is requeued instead.
    /// Returns false if these pod sets are no elastic gang's.
    pub(super) fn shrink_for_lack_of_room(&mut self, free: &FreeSlots, moving: &[(Name, Name)]) -> bool {
        let Some(size) = self.size else { return false };
        let group = |pod_set: &str| layout::position(self.layout, Some(pod_set));
        let own: Vec<_> =
            moving.iter().filter(|(pod_set, _)| group(pod_set) == group(&size.pod_set)).collect();
        let Some((_, node)) = own.first() else { return false };
        let mut slots: Vec<_> = free.broken(&size.pod_set).map(Some).collect();
        for leaving in size.leaving_slots() {
            slots.iter().position(|node| *node == leaving.node).map(|at| slots.remove(at));
        }
        let message = format!("node {node} can no longer take its pods, and no other has room");
        if slots.len() > size.spare() || own.iter().any(|(pod_set, _)| *pod_set != size.pod_set) {
            self.evict(Evict { node: Some(node.clone()), ..Evict::displaced("PlacementBroken", message) });
        } else {
            self.shrink(&slots, Resize::NODE_LOST, format!("because {message}"));
        }
        true
    }

    /// A lost pod that may still write is not replaced while its peers run. If they cannot train without
    /// it, they are all stopped, which makes that safe. Returns whether that is so.
    pub(super) fn requeue_if_stranded(&mut self) -> bool {
        let Some(size) = self.size else { return false };
        let position = layout::position(self.layout, Some(&size.pod_set));
        let Some(group) = position.and_then(|at| self.groups.get(at)) else { return false };
        let mut held = group.unfenced();
        held.retain(|pod| !size.has_given_up(pod) && group.pods.is_lost(pod, &mut self.clock));
        let is_needed =
            |pod: &&&Pod| held.len() > size.spare() || matches!(size.index_of(pod), None | Some(0));
        let Some((pod, node)) = held.iter().find(is_needed).and_then(|pod| Some((pod, pod.node.as_ref()?)))
        else {
            return false;
        };
        let message = format!("node {node} is lost, and the gang cannot go on without pod {}", pod.name);
        self.evict(Evict::displaced("NodeLost", message));
        true
    }

    /// Gives up a pod whose node is about to go. Returns false if the whole job must stop instead.
    pub(super) fn shrink_off(&mut self, pod: &Pod, departure: &Departure) -> bool {
        let Some((mut size, admission)) = self.assumed_size() else { return false };
        let until = after(self.clock.now, self.notice()).min(departure.deadline.unwrap_or(Time::MAX_UTC));
        let from = size.pods();
        if size.index_of(pod).is_some_and(|index| size.let_go(index, pod.node.clone(), until)) {
            self.store_resize(
                from,
                size,
                Resize::NODE_LEAVING,
                format!("because {}", departure.message),
                &admission,
            );
            return true;
        }
        size.has_given_up(pod)
    }

    /// What the scheduler is told of it.
    pub(super) fn elastic(&mut self, workload: &Workload) -> Option<Elastic> {
        let set = resize::pod_set(workload)?;
        Some(Elastic {
            pod_set: set.name.as_str().into(),
            most: self.most_within_resource_quotas(workload, set).unwrap_or(count(set.count)),
            grows: self.growth_window(workload),
            shun: if self.size.is_some() { self.nodes_to_shun() } else { Vec::new() },
        })
    }

    /// Growing restarts every rank, so it waits until they have all run for a while, and will again.
    fn growth_window(&self, workload: &Workload) -> Option<Range<Time>> {
        let size = self.size.filter(|_| workload::may_run(workload) && self.state.assumed.is_empty())?;
        self.objects.job().filter(|job| self.is_running(job) && size.leaving.is_empty())?;
        let pods = || self.pods.all.iter().filter(|pod| size.index_of(pod).is_some());
        let runs = |pod: &&Pod| {
            (pod.phase, pod.stop_at) == (PodPhase::Running, None)
                && !(pod.is_terminating() || size.has_given_up(pod) || self.pods.is_out_of_reach(pod))
        };
        if pods().count() != size.workers.len() || !pods().all(runs) {
            return None;
        }
        let admitted = conditions::since(workload.conditions(), workload::ADMITTED)?;
        // A node's clock may be far ahead.
        let starts = pods().filter_map(|pod| pod.started).filter(|at| *at <= self.clock.now);
        let settled = starts.chain(size.resized_at()).fold(admitted, Time::max);
        let interval = growth_wait(self.policy.resize_interval, size.growths(), settled);
        let last =
            |left: Span| after(admitted, left.checked_sub(&interval).unwrap_or_default().max(Span::zero()));
        Some(after(settled, interval)..workload::time_left(workload).map_or(Time::MAX_UTC, last))
    }
}
