//! Turns the scheduler's decisions into what a job is to store.

use std::collections::BTreeMap;

use super::Controller;
use super::commit::Commit;
use super::entry::{JobEntry, ReconcileState};
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::job;
use crate::lifecycle::request::Waiting;
use crate::lifecycle::workload::Grant;
use crate::metrics::names;
use crate::model::{
    Admission, Cause, Decision, Eviction, Name, NodeAssignment, PreemptionReason, Time, WorkloadId,
};
use crate::translate::admission::to_api;

/// A reason is rewritten when its kind changes. Its figures are kept fresh only for the first few
/// jobs of each namespace, or one freed GPU would rewrite every waiting job.
const FRESH_IN_A_NAMESPACE: usize = 8;
const FRESH_IN_ALL: usize = 256;

impl Controller {
    /// All are noted before any job is synced, since the scheduler has already acted on them all.
    pub(super) fn decided(&mut self, decisions: Vec<Decision>, now: Time) {
        let jobs: Vec<Name> = decisions.into_iter().filter_map(|decision| self.note(decision, now)).collect();
        jobs.iter().for_each(|entry| self.sync(entry, now));
    }

    fn note(&mut self, decision: Decision, now: Time) -> Option<Name> {
        match &decision {
            Decision::Grow { workload, admission } => return self.note_growth(workload, admission, now),
            Decision::Shrink { workload, by, pods } => {
                let taker = self.title_for(workload, by);
                return self.note_shrink(workload, pods, &taker, now);
            }
            _ => {}
        }
        let (Decision::Admit { workload: id, .. }
        | Decision::Place { workload: id, .. }
        | Decision::Evict { workload: id, .. }
        | Decision::Grow { workload: id, .. }
        | Decision::Shrink { workload: id, .. }
        | Decision::Wait { workload: id, .. }
        | Decision::Estimate { workload: id, .. }
        | Decision::Broken { workload: id }) = &decision;
        let preemptor = match &decision {
            Decision::Evict { why: Eviction::Preempted { by, reason }, .. } => {
                self.count_preemption(by, *reason);
                self.title_for(id, by)
            }
            _ => String::new(),
        };
        let JobEntry { objects, state } = self.cache.entry_of(id)?;
        let workload = objects.workload.as_ref()?;
        let encode = |admission: &Admission| to_api(admission, |node| self.setup_cache.hostname_of(node));
        match decision {
            Decision::Admit { workload: id, admission, checks, borrowing } => {
                tracing::info!(workload = %id.0, queue = %admission.cluster_queue, "admitting");
                state.commit = Commit::decided(workload);
                let unplaced = unplaced(state, &admission);
                match encode(&admission) {
                    Ok(admission) => {
                        state.assumed.grant = Some(Grant { admission, checks, borrowing, unplaced })
                    }
                    Err(why) => state.commit = Commit::refused(why, now),
                }
                state.synced.iter_mut().for_each(|synced| synced.is_charged = true);
                (state.waiting, state.estimate) = (None, None);
            }
            Decision::Place { admission, .. } => {
                state.waiting = None;
                state.assume_move(encode(&admission));
            }
            Decision::Evict { workload: id, why } => {
                tracing::info!(workload = %id.0, ?why, "evicting");
                state.assumed.evict = Some(Evict::decided(&why, &preemptor));
            }
            Decision::Wait { blocker, .. } => {
                let fresh = Waiting::from(&blocker);
                // After a restart, what is stored stands if it is of the same kind.
                let is_first = state.waiting.is_none() && fresh.cause != Cause::Never;
                let stored = is_first.then(|| job::shown_on(workload, objects.job(), &fresh)).flatten();
                state.waiting = Some(stored.unwrap_or(fresh));
            }
            Decision::Estimate { start, .. } => state.estimate = start,
            Decision::Broken { .. } | Decision::Grow { .. } | Decision::Shrink { .. } => {}
        }
        // One pass may tell thousands why they wait.
        objects.put_away();
        Some(objects.id.clone())
    }

    fn count_preemption(&mut self, by: &WorkloadId, reason: PreemptionReason) {
        let Some(synced) = self.cache.entry_of(by).and_then(|entry| entry.state.synced.as_ref()) else {
            return;
        };
        let queue = self.setup_cache.cluster_queue_of(&synced.workload.queue);
        let labels =
            [("preempting_cluster_queue", queue.unwrap_or_default()), ("reason", &format!("{reason:?}"))];
        self.counters.add(&names::PREEMPTIONS, &labels, 1.0);
    }

    /// How a victim may know the job that takes its place: by name only within its own namespace.
    fn title_for(&mut self, victim: &WorkloadId, by: &WorkloadId) -> String {
        let namespace = self.cache.entry_of(victim).map(|entry| entry.objects.namespace.clone());
        let Some(synced) = self.cache.entry_of(by).and_then(|entry| entry.state.synced.as_ref()) else {
            return "another job".into();
        };
        let preemptor = &synced.workload;
        let queue = self.setup_cache.cluster_queue_of(&preemptor.queue);
        match queue {
            _ if Some(&preemptor.queue.namespace) == namespace.as_ref() => preemptor.title.to_string(),
            Some(queue) => format!("a job of ClusterQueue {queue}"),
            None => "another job".into(),
        }
    }

    pub(super) fn refresh_reasons(&mut self) {
        let mut waiting: Vec<_> = (self.cache.jobs.values())
            .filter(|entry| entry.state.waiting.is_some() && entry.state.assumed.is_empty())
            .filter_map(|entry| entry.state.synced.as_ref().map(|synced| &synced.workload))
            .filter(|workload| workload.obstacle.is_none())
            .collect();
        waiting.sort_unstable_by_key(|workload| {
            (std::cmp::Reverse(workload.priority), workload.queued_at, workload.arrival)
        });
        let mut counts: BTreeMap<&Name, usize> = BTreeMap::new();
        let first = waiting.into_iter().filter(|workload| {
            let count = counts.entry(&workload.queue.namespace).or_default();
            *count += 1;
            *count <= FRESH_IN_A_NAMESPACE
        });
        let ids: Vec<WorkloadId> = first.take(FRESH_IN_ALL).map(|workload| workload.id.clone()).collect();
        for id in ids {
            let fresh = self.scheduler.blocker(&id).as_ref().map(Waiting::from);
            if let Some(entry) =
                self.cache.entry_of(&id).filter(|entry| fresh.is_some() && entry.state.waiting != fresh)
            {
                entry.state.waiting = fresh;
                let id = entry.objects.id.clone();
                self.cache.touched.insert(id);
            }
        }
    }
}

/// Why a pod set is admitted without nodes, if that is for a reason of its own.
fn unplaced(state: &ReconcileState, admission: &Admission) -> Option<String> {
    let pod_sets = &state.synced.as_ref()?.workload.pod_sets;
    let quota_only = admission
        .assignments
        .iter()
        .filter(|assignment| assignment.node_assignment == NodeAssignment::QuotaOnly);
    quota_only.into_iter().find_map(|assignment| {
        let why = pod_sets.iter().find(|set| set.name == assignment.pod_set)?.shape.unmodelled.as_ref()?;
        Some(format!("pod set {} is admitted on quota alone: {why}", assignment.pod_set))
    })
}
