//! Keeps the scheduler's ledgers in step with the stored Workloads: charge on deciding, release on observing.
//!
//! A decision stays in `ReconcileState::assumed` until the watch shows it stored. Until then the stored Workload
//! is behind the scheduler, and the scheduler is not told what it says.

use std::hash::BuildHasher;

use kube::ResourceExt;
use rustc_hash::FxBuildHasher;

use super::Reconciler;
use crate::api::appwrapper::Phase;
use crate::api::kueue::{ReclaimablePod, Workload};
use crate::api::{conditions, time};
use crate::controller::cache::DEEP_BACKLOG;
use crate::controller::commit::Commit;
use crate::controller::entry::{Synced, Translation, TranslationSource};
use crate::controller::work_queue::{Key, Lane};
use crate::controller::{Controller, feasibility};
use crate::lifecycle::request::Waiting;
use crate::lifecycle::resize::Size;
use crate::lifecycle::suspects::{Evidence, Progress};
use crate::lifecycle::workload::{self, EVICTED, FINISHED, Owner, QUOTA_RESERVED};
use crate::lifecycle::{eviction, growth, job, loss, scale_up, suspects};
use crate::model::{
    self, Allocation, Awaited, Blocker, Cause, Event, Fate, LocalQueueId, Name, PodPhase, PodSet, Time,
};
use crate::operators::appwrapper::PODS_READY;
use crate::translate::{self, admission, real_pods};

const STRUCK_OUT: &str = "kube-scheduler would not bind its pods to the nodes that muster chose";

/// A job that was made smaller would be admitted with too few pods, or none, while its Workload still gives
/// back what the larger one had to spare.
fn awaits_recount(workload: &Workload, owner: &Owner) -> Option<Blocker> {
    let Owner::Job(job) = owner else { return None };
    let is_spare = |stored: &ReclaimablePod| {
        job.reclaimable.iter().any(|now| now.name == stored.name && now.count >= stored.count)
    };
    (!workload.reclaimable_pods().iter().all(is_spare)).then(|| Blocker::Outside {
        cause: Cause::Evicted,
        message: "the pods that it still needs are being counted again".into(),
        advice: "nothing: it is then tried again.".into(),
    })
}

impl Controller {
    /// Tells the scheduler what has changed in a job, and puts it on the work queue.
    pub(in crate::controller) fn sync(&mut self, id: &Name, now: Time) {
        self.cache.assemble(id);
        let Some(entry) = self.cache.jobs.get(id) else { return };
        if entry.objects.is_empty() {
            self.cache.promises.forget(&entry.objects.namespace, id);
            self.cache.jobs.remove(id);
            self.cache.unready.remove(id);
            self.follow_array(id);
            return self.work_queue.forget(&Key::JobEntry(id.clone()));
        }
        self.follow_dependencies(id);
        let (started, mut fate) = (self.started, Fate::Unfinished);
        let booked = self.with_reconciler(id, now, |reconciler| {
            reconciler.note_awaited_fences();
            match reconciler.workload() {
                Some(workload) => reconciler.sync(workload),
                None => reconciler.promises.forget(&reconciler.objects.namespace, id),
            }
            reconciler.meter(started);
            fate = reconciler.fate();
            let has_stopped = reconciler.state.deleted_workload.is_some() && !reconciler.has_pods();
            let deleted = reconciler.state.deleted_workload.take_if(|_| has_stopped);
            let namespace = reconciler.objects.namespace.clone();
            (reconciler.lane(), namespace, reconciler.evidence(), deleted, reconciler.blocks_admission())
        });
        let Some((lane, namespace, evidence, deleted, blocks)) = booked else { return };
        if blocks {
            self.cache.unready.insert(id.clone())
        } else {
            self.cache.unready.remove(id)
        };
        self.follow_fate(id, fate);
        self.follow_dispatch(id);
        let is_array = self.follow_array(id);
        self.work_queue.add(
            Key::JobEntry(id.clone()),
            self.hurried_lane(id, is_array).unwrap_or(lane),
            namespace,
        );
        deleted.into_iter().for_each(|workload| self.remove_workload(workload, now));
        if lane == Lane::Waiting && self.work_queue.line_length(lane) > DEEP_BACKLOG {
            self.cache.pack(id);
        }
        for (evidence, at) in evidence {
            let (node, is_recent) = (evidence.node.clone(), now - at <= self.config.faults.set_aside.within);
            // Faults from before a restart may have been answered already.
            if is_recent && self.suspects.record(evidence, at) && started {
                self.add_setup(Key::Node(node));
            }
        }
    }
}

impl Reconciler<'_> {
    fn lane(&self) -> Lane {
        let runs = !self.state.assumed.is_empty()
            || self.state.wants_dry_run
            || self.pods.all.iter().any(|pod| !self.waits_with_its_job(pod))
            || self.workload().is_some_and(workload::is_reserved)
            || self.objects.job().is_some_and(|job| !job.is_suspended() && !job.is_gated());
        if runs { Lane::Running } else { Lane::Waiting }
    }

    /// Whether it is admitted and its pods are not all ready, where that keeps all others waiting.
    fn blocks_admission(&self) -> bool {
        let is_unready = |it: &Workload| {
            let is_granted = self.state.assumed.grant.as_ref().is_some_and(|grant| grant.checks.is_empty());
            growth::base_of(it).is_none()
                && (is_granted || (workload::may_run(it) && !workload::holds(it, workload::PODS_READY)))
        };
        self.config.wait_for_pods_ready.as_ref().is_some_and(|it| it.blocks_admission)
            && self.workload().is_some_and(is_unready)
    }

    /// What the job shows against nodes.
    fn evidence(&mut self) -> Vec<(Evidence, Time)> {
        let id = &self.objects.id;
        let mut found: Vec<_> = self
            .pods
            .everyone()
            .filter(|_| self.workload().is_some())
            .filter_map(|pod| suspects::rejection(id, pod))
            .collect();
        // The nodes that a dispatched job names are another cluster's.
        let wrapper = self.objects.wrapper().filter(|_| !self.is_dispatched());
        let Some(status) = wrapper.and_then(|wrapper| wrapper.status.as_ref()) else {
            return found;
        };
        let ready = conditions::find(&status.conditions, PODS_READY).filter(|ready| ready.status == "True");
        let progress = match (status.phase, ready) {
            (Some(Phase::Succeeded), _) => Progress::Succeeded,
            (Some(Phase::Running), Some(ready)) if self.pods.count(PodPhase::Failed) == 0 => {
                Progress::WholeSince(time::to_model(&ready.last_transition_time))
            }
            _ => return found,
        };
        found.extend(suspects::cleared(id, &status.attempts, progress, &self.pods.all, &mut self.clock));
        found
    }

    fn sync(&mut self, workload: &Workload) {
        let (owner, has_pods) = (self.owner(workload), self.has_pods());
        let is_reserved = workload::is_reserved(workload);
        let is_finished = workload::holds(workload, FINISHED) || self.is_spent_growth();
        let may_wait = !is_finished
            && workload::is_active(workload)
            && workload.metadata.deletion_timestamp.is_none()
            && match &owner {
                Owner::Job(job) => !job.held && job.outcome.is_none(),
                Owner::None | Owner::Foreign => true,
                Owner::Gone => false,
            };
        self.settle_assumed(workload, may_wait);
        let holds_quota = is_reserved && (has_pods || !is_finished);
        if self.state.assumed.grant.is_none() && !holds_quota && !may_wait {
            self.promises.forget(&self.objects.namespace, &self.objects.id);
            self.state.commit = Commit::Idle;
            (self.state.waiting, self.state.estimate, self.state.translation) = (None, None, None);
            if let Some(synced) = self.state.synced.take() {
                self.scheduler.apply(Event::WorkloadGone(synced.workload.id), self.clock.now);
            }
            return;
        }
        self.translate(workload);
        self.check_resource_quotas(workload);
        self.check_dry_run();
        let forbidden = self.forbidden_offer(workload);
        if forbidden.is_some() && !matches!(self.state.commit, Commit::Sent { .. }) {
            self.state.withdraw_grant();
        }
        let is_charged = self.state.assumed.grant.is_some() || holds_quota;
        let obstacle = match is_charged {
            true => None,
            false => {
                self.obstacle(workload, has_pods).or_else(|| awaits_recount(workload, &owner)).or(forbidden)
            }
        };
        self.sync_scheduler(workload, obstacle);
    }

    /// Forgets the decisions that are stored, and those that never will be.
    fn settle_assumed(&mut self, workload: &Workload, may_wait: bool) {
        let state = &mut *self.state;
        let is_reserved = workload::is_reserved(workload);
        if is_reserved || !state.commit.stands(workload, may_wait && state.assumed.evict.is_none()) {
            state.withdraw_grant();
        }
        let has_ended =
            !is_reserved || workload::holds(workload, EVICTED) || workload::holds(workload, FINISHED);
        if has_ended || state.assumed.moved.as_ref() == workload.admission() {
            state.assumed.moved = None;
        }
        if state.assumed.resize.as_ref() == workload.status.as_ref().and_then(|status| status.resize.as_ref())
        {
            state.assumed.resize = None;
        }
        if has_ended && state.assumed.grant.is_none() {
            (state.assumed.evict, state.assumed.resize) = (None, None);
        }
    }

    fn translate(&mut self, workload: &Workload) {
        let reclaimable = workload.status.as_ref().map(|status| status.reclaimable_pods.clone());
        let struck_out = eviction::has_struck_out(workload);
        let exhausted = scale_up::exhausted(workload, &mut self.clock);
        let checks = workload.status.iter().flat_map(|status| &status.admission_checks);
        let mut updates: Vec<_> = checks.flat_map(|check| check.pod_set_updates.clone()).collect();
        let outdated = |it| job::outdated_selectors(it, workload, &self.setup_cache.flavors);
        updates.extend(self.objects.job().into_iter().flat_map(outdated));
        let ends_before = self.ends_before(workload);
        let source = Some(TranslationSource {
            exhausted: exhausted.clone(),
            updates: updates.clone(),
            generation: workload.metadata.generation,
            reclaimable: reclaimable.unwrap_or_default(),
            has_struck_out: struck_out,
            has_closed_gate: workload.has_closed_gate(),
            is_dispatched: workload.is_dispatched(),
            is_hopeless: workload.is_hopeless(),
            real_pods: FxBuildHasher.hash_one(real_pods::stored(workload)),
        });
        let is_current = |known: &Translation| {
            known.source == source
                && known.pod_sets.iter().flatten().all(|it| it.shape.ends_before == ends_before)
        };
        if self.state.translation.as_ref().is_some_and(is_current) {
            return;
        }
        let before = self.state.translation.as_ref().and_then(|known| known.source.as_ref());
        if before.zip(source.as_ref()).is_some_and(|(old, new)| old.real_pods != new.real_pods)
            && !matches!(self.state.commit, Commit::Sent { .. })
        {
            self.state.withdraw_grant();
        }
        let covers = |resource: &str| {
            let queue = self.setup_cache.cluster_queue_of(&self.queue_of(workload));
            let groups = queue
                .and_then(|name| self.setup_cache.cluster_queues.get(name))
                .map(|it| &it.spec.resource_groups);
            groups
                .into_iter()
                .flatten()
                .any(|group| group.covered_resources.iter().any(|name| name == resource))
        };
        let component = |kind: &str, name: &str| self.objects.job()?.component(kind, name);
        let environment = &self.setup_cache.environment;
        let mut pod_sets = real_pods::pod_sets(workload, covers, &component, environment, self.config);
        for pod_set in pod_sets.iter_mut().flatten().filter(|_| struck_out) {
            std::sync::Arc::make_mut(&mut pod_set.shape).unmodelled.get_or_insert_with(|| STRUCK_OUT.into());
        }
        for pod_set in pod_sets.iter_mut().flatten() {
            let shape = std::sync::Arc::make_mut(&mut pod_set.shape);
            shape.ends_before = ends_before;
            shape.exhausted.extend(exhausted.iter().cloned());
            for update in updates.iter().filter(|update| *update.name == *pod_set.name) {
                shape.node_selector.extend(update.node_selector.clone());
                shape.tolerations.extend(update.tolerations.iter().filter_map(translate::toleration));
            }
        }
        let base = self.related.filter(|_| growth::base_of(workload).is_some());
        for held in base.and_then(|it| it.workload.admission()).iter().flat_map(|it| &it.pod_set_assignments)
        {
            for pod_set in pod_sets.iter_mut().flatten().filter(|set| *set.name == *held.name) {
                let flavors = held.flavors.values().map(|name| name.as_str().into());
                std::sync::Arc::make_mut(&mut pod_set.shape).flavors = flavors.collect();
            }
        }
        pod_sets.iter_mut().flatten().for_each(|pod_set| self.shapes.share(&mut pod_set.shape));
        self.state.translation = Some(Translation {
            source,
            pod_sets,
            stop_grace: translate::workload::stop_grace(workload),
            has_claims: translate::workload::has_claims(workload),
            demands: None,
        });
    }

    pub(super) fn queue_of(&self, workload: &Workload) -> LocalQueueId {
        let name = workload.spec.queue_name.as_deref().unwrap_or_default().into();
        LocalQueueId { namespace: self.objects.namespace.clone(), name }
    }

    /// What keeps a waiting workload from being tried.
    fn obstacle(&mut self, workload: &Workload, has_pods: bool) -> Option<Blocker> {
        if let Some(gated) = workload::gated(workload, self.objects.job().map(|job| job.meta())) {
            return Some(gated);
        }
        let outside = |cause, message: &str, advice: &str| {
            Some(Blocker::Outside { cause, message: message.into(), advice: advice.into() })
        };
        if self.is_unseen() {
            return outside(Cause::Backoff, "muster cannot watch jobs of its kind", "tell an admin.");
        }
        let unreadable =
            self.state.translation.as_ref().and_then(|translation| translation.pod_sets.as_ref().err());
        if let Some(flaw) = self.state.flaw.as_ref().or(unreadable) {
            return outside(Cause::Never, flaw, "correct the job, or what it refers to.");
        }
        if let Err(unknown) = feasibility::priority(workload, &self.setup_cache.environment) {
            return outside(Cause::Never, &unknown, "name one of those, or have an admin create the class.");
        }
        if let Some(obstacle) =
            super::dependency(self.objects, self.chains).or_else(|| self.dispatch_obstacle(workload))
        {
            return Some(obstacle);
        }
        let queue = self.queue_of(workload);
        let max = self.setup_cache.environment.time_limits.of(&queue).max;
        let asked = workload.spec.maximum_execution_time_seconds;
        if let Some(why) = asked.and_then(|asked| translate::limits::too_long(asked.into(), max, &queue.name))
        {
            return outside(
                Cause::Never,
                &why,
                "ask for less time, or have an admin raise muster.dev/max-time-limit.",
            );
        }
        if let Commit::Refused { why, until } = &self.state.commit
            && !self.clock.reached(*until)
        {
            return outside(
                Cause::Backoff,
                &format!("its admission cannot be stored: {why}"),
                "tell an admin.",
            );
        }
        let requeue_at =
            workload.status.as_ref().and_then(|status| status.requeue_state.as_ref()?.requeue_at.as_ref());
        if let Some(until) = requeue_at.map(time::to_model).filter(|until| !self.clock.reached(*until)) {
            let why =
                conditions::find(workload.conditions(), EVICTED).map_or("it was evicted", |c| &c.message);
            let until = until.to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
            let (cause, advice) = match workload.is_hopeless() {
                true => (Cause::Never, "correct the job, or have an admin change one of those clusters."),
                false => (Cause::Backoff, "nothing: it is then tried again."),
            };
            return outside(cause, &format!("it backs off until {until}, because {why}"), advice);
        }
        if let Some(fence) = loss::fence_needed(&self.state.unfenced) {
            return outside(Cause::Fencing, &fence.obstacle, &fence.advice);
        }
        if self.objects.job().is_some_and(|job| job.report().outcome.is_some()) {
            return outside(Cause::Evicted, "it has ended, and is being cleared away", "nothing.");
        }
        let has_growth = self.related.is_some_and(|it| growth::base_of(&it.workload).is_some());
        if has_pods || has_growth || self.objects.job().is_some_and(|job| !self.is_idle(job)) {
            return outside(
                Cause::Evicted,
                "its earlier pods are still stopping",
                "nothing: it is tried once they have.",
            );
        }
        let pod_sets = self.state.translation.as_ref().and_then(|it| it.pod_sets.as_deref().ok());
        pod_sets.and_then(Awaited::of).or_else(|| self.resource_quota_obstacle(workload))
    }

    fn sync_scheduler(&mut self, workload: &Workload, obstacle: Option<Blocker>) {
        let elastic = self.elastic(workload);
        let (now, new) = (self.clock.now, model::Workload { elastic, ..self.model(workload, obstacle) });
        let old = self.state.synced.take();
        if old.as_ref().map_or(&None, |old| &old.workload.obstacle) != &new.obstacle {
            self.state.waiting = new.obstacle.as_ref().map(Waiting::from);
        }
        if old.as_ref().is_none_or(|old| old.workload != new) {
            self.scheduler.apply(Event::Workload(new.clone()), now);
        }
        let mut synced = Synced { workload: new, ..old.unwrap_or_default() };
        let id = &synced.workload.id;
        if !self.state.assumed.is_empty() {
            // The scheduler is ahead, and is told what was stored once the watch shows it.
            (synced.allocation, synced.version) = (None, None);
        } else if !workload::is_reserved(workload) {
            if synced.is_charged {
                self.scheduler.apply(Event::Released(id.clone()), now);
            }
            (synced.is_charged, synced.allocation, synced.version) = (false, None, None);
        } else if !synced.is_charged || synced.version != workload.metadata.resource_version {
            let allocation = self.allocation(workload);
            if let Some(allocation) =
                allocation.clone().filter(|allocation| synced.allocation.as_ref() != Some(allocation))
            {
                self.scheduler.apply(Event::Holds(id.clone(), allocation), now);
            }
            (synced.is_charged, synced.allocation, synced.version) =
                (true, allocation, workload.metadata.resource_version.clone());
        }
        self.state.synced = Some(synced);
    }

    fn model(&self, workload: &Workload, obstacle: Option<Blocker>) -> model::Workload {
        let meta = self.objects.job().map_or(&workload.metadata, |job| job.meta());
        let created = meta.creation_timestamp.as_ref().map_or(self.clock.now, time::to_model);
        let translation = self.state.translation.as_ref();
        model::Workload {
            id: self.objects.workload_id().unwrap_or_default(),
            title: meta.name.as_deref().unwrap_or_default().into(),
            queue: self.queue_of(workload),
            user: crate::lifecycle::history::submitter(workload, self.objects.job()).into(),
            priority: feasibility::priority(workload, &self.setup_cache.environment).unwrap_or(0),
            queued_at: eviction::requeued_at(workload, self.config).unwrap_or(created),
            arrival: workload::arrival(workload).unwrap_or(self.state.arrival),
            pod_sets: self.pod_sets(workload),
            elastic: None,
            time_limit: workload::time_left(workload),
            stop_grace: translation.map(|translation| translation.stop_grace).unwrap_or_default(),
            checkpoints: self.policy.checkpoints,
            restarted_at: self.objects.attempts().last().map(|last| time::to_model(&last.ended_at)),
            preemptible: self.is_preemptible(workload),
            cluster: workload.cluster().map(Name::from),
            avoid: self.nodes_to_avoid(workload),
            obstacle,
        }
    }

    /// A running workload stays charged even if its templates no longer make valid pods.
    fn pod_sets(&self, workload: &Workload) -> Vec<PodSet> {
        if let Some(Translation { pod_sets: Ok(pod_sets), .. }) = &self.state.translation {
            return pod_sets.clone();
        }
        let shapeless = workload.spec.pod_sets.iter().map(|set| PodSet {
            name: set.name.as_str().into(),
            count: translate::count(set.count),
            ..PodSet::default()
        });
        self.state
            .synced
            .as_ref()
            .map_or_else(|| shapeless.collect(), |synced| synced.workload.pod_sets.clone())
    }

    fn nodes_to_avoid(&self, workload: &Workload) -> Vec<Name> {
        let unbindable =
            workload.status.iter().flat_map(|status| &status.unhealthy_nodes).map(|node| node.name.as_str());
        let mut nodes: Vec<Name> = self
            .objects
            .attempts()
            .iter()
            .filter_map(suspects::node_to_avoid)
            .chain(unbindable)
            .map(Name::from)
            .collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    fn allocation(&self, workload: &Workload) -> Option<Allocation> {
        let mut stored = workload.admission()?.clone();
        for assignment in &mut stored.pod_set_assignments {
            let declared =
                || workload.spec.pod_sets.iter().find(|set| set.name == assignment.name).map(|set| set.count);
            assignment.count = assignment.count.or_else(declared);
        }
        let node_of = |hostname: &str| self.setup_cache.node_of(hostname);
        let admission = admission::from_api(&stored, node_of).or_else(|_| {
            stored
                .pod_set_assignments
                .iter_mut()
                .for_each(|assignment| assignment.topology_assignment = None);
            admission::from_api(&stored, node_of)
        });
        let unreadable = |error: &String| {
            tracing::error!(workload = workload.name_any(), "its admission is not charged: {error}")
        };
        Some(Allocation {
            admission: admission.inspect_err(unreadable).ok()?,
            since: conditions::since(workload.conditions(), QUOTA_RESERVED).unwrap_or(Time::UNIX_EPOCH),
            stage: workload::stage(workload),
            leaving: self.size.map(Size::leaving_slots).unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::workload::JobState;

    #[test]
    fn a_workload_is_not_admitted_while_it_gives_back_more_than_its_job_can_spare() {
        let spare = |count| vec![ReclaimablePod { name: "main".into(), count }];
        let mut workload = Workload::default();
        workload.status.get_or_insert_default().reclaimable_pods = spare(2);
        let waits = |reclaimable| {
            awaits_recount(&workload, &Owner::Job(JobState { reclaimable, ..JobState::default() })).is_some()
        };
        assert_eq!([Vec::new(), spare(1), spare(2), spare(3)].map(waits), [true, true, false, false]);
    }
}
