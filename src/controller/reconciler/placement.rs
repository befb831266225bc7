//! Keeps an admitted gang's placement one that can be filled, and releases pods into it.

mod binding;
mod claims;

use std::collections::BTreeSet;

use super::Reconciler;
use crate::api::appwrapper::Phase;
use crate::controller::entry::Synced;
use crate::jobs::Job;
use crate::jobs::kinds::Coupling;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::group::Group;
use crate::lifecycle::request::{Request, STEADY_RUN, Waiting, pod_target};
use crate::lifecycle::slots::{self, FreeSlots, Repair};
use crate::lifecycle::{layout, tracking, workload};
use crate::model::{
    Admission, Amount, Blocker, Cause, Kept, Name, Pod, PodPhase, PodSetSlots, Shape, Span, WorkloadId, after,
};
use crate::operators::appwrapper;
use crate::translate::admission::to_api;

const MOST_UNGATED: usize = 256;
/// How often room is sought for a pod of a running job, and how long it waits before that is reported.
const SEEK_EVERY: Span = Span::seconds(5);

impl<'a> Reconciler<'a> {
    /// The free slots, if the gang may run and its stored placement is sound, and why it runs with fewer pods.
    pub(super) fn tend_placement(&mut self) -> (Option<FreeSlots>, Option<Waiting>) {
        if !self.workload().is_some_and(workload::is_reserved) {
            self.state.attempt.deleted_nodes.clear();
        }
        let may_run = self.workload().is_some_and(workload::may_run) && self.state.assumed.is_empty();
        let Some(Synced { workload, allocation: Some(allocation), .. }) =
            self.state.synced.as_ref().filter(|_| may_run)
        else {
            return (None, None);
        };
        let (id, admission) = (workload.id.clone(), allocation.admission.clone());
        let (mut slots, refusing) = (self.scheduler.slots(&id), self.refusing_nodes());
        self.follow_deleted_nodes(&id, &admission, &slots);
        if !self.state.assumed.is_empty() {
            return (None, None);
        }
        let deleted = &self.state.attempt.deleted_nodes;
        for each in slots.iter_mut().flat_map(|set| set.nodes.iter_mut().flatten()) {
            each.broken |=
                deleted.contains(&each.node) || refusing.contains(&each.node) || self.is_failing(&each.node);
        }
        slots.iter_mut().for_each(|set| set.count = set.count.min(self.group_still_needs(&set.pod_set)));
        let mut free = FreeSlots::new(&slots, &self.pods.all);
        let mut stall = None;
        match self.objects.wrapper().and_then(|wrapper| wrapper.phase()) {
            Some(Phase::Resetting) if self.has_given_back() => self.evict(Evict::shrunk()),
            Some(Phase::Resetting) => self.place_afresh(&id, &admission, &slots),
            Some(Phase::Succeeded | Phase::Failed) => {}
            _ if self.objects.job().is_some_and(|job| job.outcome().is_some()) => {}
            _ if self.remove_stranded(&slots) => return (None, None),
            _ => {
                stall = self.enforce_claims(&admission, &mut free);
                if !self.state.assumed.is_empty() {
                    return (None, None);
                }
                self.enforce_bind_deadline(&free);
                stall = self.repair(&id, &admission, &free).or(stall);
            }
        }
        (self.state.assumed.is_empty().then_some(free), stall)
    }

    /// Notes the nodes that are deleted under its slots, and places the slots again on those that have come back.
    fn follow_deleted_nodes(&mut self, id: &WorkloadId, admission: &Admission, slots: &[PodSetSlots]) {
        let all = || slots.iter().flat_map(|set| set.nodes.iter().flatten().map(move |each| (set, each)));
        let (deleted, health) = (&mut self.state.attempt.deleted_nodes, &self.setup_cache.health);
        let is_doubted = |node: &&Name| deleted.contains(*node) || !health.contains_key(*node);
        *deleted = all().map(|(_, each)| &each.node).filter(is_doubted).cloned().collect();
        let back = BTreeSet::from_iter(deleted.iter().filter(|node| health.contains_key(*node)).cloned());
        if back.is_empty() || self.objects.job().is_some_and(|job| job.outcome().is_some()) {
            return;
        }
        let others = all().filter(|(_, each)| !back.contains(&each.node));
        let kept = others.map(|(set, each)| Kept {
            pod_set: set.pod_set.clone(),
            node: each.node.clone(),
            count: each.slots,
        });
        if self.replace(id, admission, &Vec::from_iter(kept)).is_ok() {
            self.state.attempt.deleted_nodes.retain(|node| !back.contains(node));
        }
    }

    fn has_given_back(&self) -> bool {
        self.workload()
            .and_then(|it| it.status.as_ref())
            .is_some_and(|status| !status.reclaimable_pods.is_empty())
    }

    /// Whether Autopilot calls a resource that the AppWrapper uses failing on the node.
    fn is_failing(&self, node: &str) -> bool {
        let pod_sets = self
            .state
            .synced
            .iter()
            .filter(|_| self.objects.wrapper().is_some())
            .flat_map(|it| &it.workload.pod_sets);
        let is_used =
            |resource: &Name| pod_sets.clone().any(|set| set.shape.requests.get(resource) > Amount::ZERO);
        self.setup_cache.health.get(node).is_some_and(|health| health.failing.iter().any(is_used))
    }

    /// The nodes that have lately not taken an independent pod. A gang starts afresh instead.
    fn refusing_nodes(&mut self) -> BTreeSet<Name> {
        let now = self.clock.now;
        self.state.attempt.unbindable.retain(|(_, at)| now - *at < STEADY_RUN);
        let pods =
            self.groups.iter().filter(|group| !group.is_gang()).flat_map(|group| group.pods.everyone());
        let rejecting = pods
            .filter(|pod| pod.rejected && now - pod.created < STEADY_RUN)
            .filter_map(|pod| pod.node.clone());
        rejecting.chain(self.state.attempt.unbindable.iter().map(|(node, _)| node.clone())).collect()
    }

    fn group_of(&self, pod_set: Option<&str>) -> Option<&'a Group<'a>> {
        self.groups.get(layout::position(self.layout, pod_set)?)
    }

    fn has_started(&self, group: &Group) -> bool {
        self.objects.wrapper().map_or(group.succeeded() > 0, appwrapper::has_started)
    }

    /// Whether the job had better go on than be requeued, while a pod of this pod set has no node.
    fn can_do_without(&self, pod_set: Option<&str>, free: &FreeSlots) -> bool {
        let Some(group) = self.group_of(pod_set).filter(|group| !group.is_gang()) else { return false };
        // A bare Job keeps its completions when it is requeued, and a wrapped one does not.
        self.pods.live().any(|pod| pod.phase == PodPhase::Running)
            || (self.has_started(group) && (self.objects.wrapper().is_some() || free.has_sound_slot()))
    }

    /// Between two attempts the whole gang may move. It stays if it has no reason to.
    fn place_afresh(&mut self, id: &WorkloadId, admission: &Admission, slots: &[PodSetSlots]) {
        let Some(synced) = &self.state.synced else { return };
        let nodes = || slots.iter().flat_map(|set| set.nodes.iter().flatten());
        let must_move = nodes().any(|each| each.broken);
        let would_rather =
            !self.state.attempt.replaced && nodes().any(|each| synced.workload.avoid.contains(&each.node));
        if !must_move && !would_rather {
            return;
        }
        self.state.attempt.replaced = true;
        if let Err(blocker) = self.replace(id, admission, &[])
            && must_move
        {
            let message = format!("it lost a node and has no other room: {blocker}");
            self.evict(Evict::displaced("NoRoomToRestart", message));
        }
    }

    /// Says whether pods are being taken off slots that must move.
    fn remove_stranded(&mut self, slots: &[PodSetSlots]) -> bool {
        let stranded = slots::stranded(slots, &self.pods.all);
        if let Some(node) =
            stranded.iter().find(|pod| !self.is_remade(pod)).and_then(|pod| pod.pinned_to.as_ref())
        {
            self.evict(Evict::displaced(
                "PlacementBroken",
                format!("node {node} can no longer take its pods"),
            ));
            return true;
        }
        stranded.iter().filter(|pod| !pod.is_terminating()).for_each(|pod| self.remove_blamelessly(pod));
        !stranded.is_empty()
    }

    /// Whether the pod would be made again, at no cost to its job.
    fn is_remade(&self, pod: &Pod) -> bool {
        let Some(owner) = &pod.owner else { return false };
        self.objects.all_jobs().any(|job| job.meta().uid.as_deref() == Some(&owner.uid) && self.operates(job))
            || self.group_of(pod.pod_set.as_deref()).is_some_and(|group| !group.is_gang())
    }

    /// How many more pods of this pod set are waiting or about to come.
    fn wants(&self, pod_set: &str) -> u32 {
        let Some(group) = self.group_of(Some(pod_set)) else { return u32::MAX };
        let gated =
            group.pods.live().filter(|pod| slots::is_gated(pod) && pod.pod_set.as_deref() == Some(pod_set));
        let accounted = group.pods.unfinished().filter(|pod| !slots::is_gated(pod)).count() as u32
            + group.pods.count(PodPhase::Failed)
            + group.succeeded();
        let is_expected = match group.traits.coupling {
            _ if group.is_done => false,
            // Its pods may have succeeded and been collected.
            _ if group.report.succeeded_pods.is_none() && self.has_started(group) => false,
            Coupling::Independent => accounted == 0,
            Coupling::Gang | Coupling::Elastic { .. } => true,
        };
        (gated.count() as u32).max(if is_expected { group.size.saturating_sub(accounted) } else { 0 })
    }

    fn repair(&mut self, id: &WorkloadId, admission: &Admission, free: &FreeSlots) -> Option<Waiting> {
        let Repair { moving, kept } = free.repair(|pod_set| self.wants(pod_set), u32::MAX)?;
        let can_go_on = moving.iter().all(|(pod_set, _)| self.can_do_without(Some(pod_set), free));
        let is_open = |pod: &Pod| {
            !self.pods.is_out_of_reach(pod) && self.pods.node_of(pod).is_some_and(|it| !it.cordoned)
        };
        let is_new = |pod: &&Pod| self.clock.now - pod.created < self.policy.warmup_grace && is_open(pod);
        let mut crowding = self
            .pods
            .live()
            .filter(is_new)
            .filter(|pod| moving.iter().any(|(_, node)| pod.node.as_ref() == Some(node)));
        let is_larger = |pod: &&Pod| {
            self.shape_of(pod)
                .is_some_and(|it| pod.requests.iter().any(|(name, amount)| amount > it.requests.get(name)))
        };
        if let Some(pod) = crowding.find(is_larger) {
            self.dry_runs.expire(|namespace| *namespace == pod.namespace);
            // Starting again would cost a wrapped job the work that its other pods have done.
            if !(can_go_on && self.objects.wrapper().is_some_and(appwrapper::has_started)) {
                let message = format!("the cluster made pod {} larger than a dry run had shown", pod.name);
                self.evict(Evict::unbindable(&moving[0].1, message));
                return None;
            }
        }
        let blocker = self.replace(id, admission, &kept).err()?;
        let node = &moving[0].1;
        if !can_go_on {
            let message =
                format!("node {node} can no longer take its pods, and there is no other room: {blocker}");
            self.evict(Evict { node: Some(node.clone()), ..Evict::displaced("PlacementBroken", message) });
            return None;
        }
        let one = free.repair(|pod_set| self.wants(pod_set), 1).filter(|one| one.kept != kept);
        if one.is_some_and(|one| self.replace(id, admission, &one.kept).is_ok()) {
            return None;
        }
        if self.shrink_for_lack_of_room(free, &moving) {
            return None;
        }
        self.clock.reached(after(self.clock.now, SEEK_EVERY));
        // Waiting for room is no slow start of the job's.
        self.state.attempt.observed.timed_from = Some(self.clock.now);
        let what =
            format!("node {node} can no longer take its pods and no other has room, so it runs with fewer");
        Some(Waiting::new(Cause::Capacity, &what, "nothing: they start once a node has room."))
    }

    pub(super) fn nodes_to_shun(&mut self) -> Vec<Name> {
        let mut shun: Vec<Name> = self.refusing_nodes().into_iter().collect();
        shun.extend(self.setup_cache.health.keys().filter(|node| self.is_failing(node)).cloned());
        shun
    }

    fn replace(&mut self, id: &WorkloadId, old: &Admission, kept: &[Kept]) -> Result<(), Blocker> {
        let shun = [self.nodes_to_shun(), self.nodes_due(old)].concat();
        let new = self.scheduler.replace(id, kept, &shun, self.clock.now)?;
        if new != *old {
            tracing::info!(workload = %id.0, "moving its placement");
            self.state.assume_move(to_api(&new, |node| self.setup_cache.hostname_of(node)));
        }
        Ok(())
    }

    /// Pins and releases the pods of other controllers. Returns why some stay at their gate for good.
    pub(super) fn ungate(&mut self, free: &mut FreeSlots) -> Option<Waiting> {
        let gang = self.pods;
        let rank = |pod: &'a Pod| pod.pod_set.as_ref().zip(pod.index);
        // Two copies of one rank never run at once.
        let taken: BTreeSet<_> =
            gang.unfinished().filter(|pod| !slots::is_gated(pod)).filter_map(rank).collect();
        // A deleted AppWrapper's pods have the label of the next one of its name.
        let own = self.objects.wrapper().and(self.workload()).and_then(|it| it.metadata.name.as_deref());
        let is_a_namesakes =
            |pod: &Pod| own.zip(pod.workload.as_deref()).is_some_and(|(own, its)| own != its);
        let gated = gang.live().filter(|pod| {
            slots::is_releasable(pod) && !is_a_namesakes(pod) && !self.objects.has_replaced_owner_of(pod)
        });
        let is_completed = |pod: &Pod| tracking::is_completed(pod, self.objects.all_jobs());
        let (repeats, gated) = tracking::repeats(gang, gated, is_completed);
        repeats.into_iter().for_each(|pod| self.remove_blamelessly(pod));
        let mut cut_off: Vec<&Pod> =
            gang.unfinished().filter(|pod| pod.is_terminating() && gang.is_out_of_reach(pod)).collect();
        let (mut requests, mut stall) = (Vec::new(), None);
        let is_elastic = self.objects.job().is_some_and(Job::is_elastic);
        for pod in gated.into_iter().filter(|pod| rank(pod).is_none_or(|rank| !taken.contains(&rank))) {
            let Some(pod_set) = pod.pod_set.as_ref().filter(|_| !self.awaits_growth(pod)) else { continue };
            // A pod with no rank may be the replacement of any that is stopping out of reach.
            if pod.index.is_none()
                && let Some(at) = cut_off.iter().position(|old| old.pod_set == pod.pod_set)
            {
                cut_off.swap_remove(at);
            } else if self.shape_of(pod).is_some_and(|shape| pod.requests.gpus() > shape.requests.gpus()) {
                stall = stall
                    .or_else(|| self.hold_up(pod, "a pod asks for more GPUs than the job was admitted with"));
            } else if let Some(slot) = free.take(pod_set, pod.index) {
                requests.push(Request::Ungate {
                    pod: pod_target(pod),
                    slot,
                    admission: self.admission_of(pod),
                });
            } else if !is_elastic && free.is_full(pod_set) && !gang.unfinished().any(Pod::is_terminating) {
                stall = stall.or_else(|| {
                    self.hold_up(pod, "it has made more pods than it was admitted with, and the others wait")
                });
            }
        }
        requests.truncate(MOST_UNGATED);
        self.sequences.push(vec![requests]);
        stall
    }

    /// Unknown if the templates no longer make valid pods.
    fn shape_of(&self, pod: &Pod) -> Option<&Shape> {
        let pod_sets = self.state.translation.as_ref()?.pod_sets.as_ref().ok()?;
        Some(&pod_sets.iter().find(|set| Some(&set.name) == pod.pod_set.as_ref())?.shape)
    }

    fn hold_up(&mut self, pod: &Pod, what: &str) -> Option<Waiting> {
        let advice = "submit it again at the size that it needs. A rollout fits if its maxSurge is 0.";
        self.clock.elapsed(pod.created, SEEK_EVERY).then(|| Waiting::new(Cause::Quota, what, advice))
    }
}
