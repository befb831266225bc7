//! What the present pass has decided. What it overturns itself is taken back before anyone hears of it.
//!
//! One decision can give another workload the right to undo it: an admission makes a queue a borrower,
//! and a nomination can be taken by someone who could not have evicted its victims. Nothing is started only
//! to be stopped, and nobody is evicted for a preemptor that has already lost what they free.

use std::collections::BTreeMap;
use std::mem::take;

use super::base::WorkloadKey;
use super::workloads::Workloads;
use crate::model::{Admission, Decision, Eviction, Stage, WorkloadId};

pub struct UnsentEviction {
    pub victim: WorkloadKey,
    /// The workload that chose the victim.
    pub by: WorkloadKey,
    pub stage_before: Stage,
}

#[derive(Default)]
pub struct Decisions {
    list: Vec<Decision>,
    /// By the workload that has the nomination.
    evictions: BTreeMap<WorkloadKey, Vec<UnsentEviction>>,
}

impl Decisions {
    pub fn count(&self) -> usize {
        self.list.len()
    }

    pub fn push(&mut self, decision: Decision) {
        self.list.push(decision);
    }

    pub fn send(&mut self) -> Vec<Decision> {
        take(self).list
    }

    pub fn note_eviction(&mut self, eviction: UnsentEviction) {
        self.evictions.entry(eviction.by).or_default().push(eviction);
    }

    pub fn evictions_for(&self, key: WorkloadKey) -> Option<&[UnsentEviction]> {
        self.evictions.get(&key).map(Vec::as_slice)
    }

    pub fn admits(&self, id: &WorkloadId) -> bool {
        self.list.iter().any(|one| matches!(one, Decision::Admit { workload, .. } if workload == id))
    }

    /// Whatever is unsent about the gang's size is amended, so that it is resized once, or not at all.
    pub fn grow(&mut self, id: WorkloadId, larger: Admission, borrows: bool) {
        for decision in &mut self.list {
            match decision {
                Decision::Admit { workload, admission, borrowing, .. } if *workload == id => {
                    (*admission, *borrowing) = (larger, borrows);
                    return;
                }
                Decision::Grow { workload, admission } if *workload == id => return *admission = larger,
                _ => {}
            }
        }
        self.list.push(Decision::Grow { workload: id, admission: larger });
    }

    /// A workload that finds room in the pass that gave it quota is admitted with that room.
    pub fn place(&mut self, id: WorkloadId, placed: Admission) {
        self.list.retain(|one| !matches!(one, Decision::Wait { workload, .. } if *workload == id));
        let unsent = self.list.iter_mut().find_map(|one| match one {
            Decision::Admit { workload, admission, .. } if *workload == id => Some(admission),
            _ => None,
        });
        match unsent {
            Some(admission) => *admission = placed,
            None => self.list.push(Decision::Place { workload: id, admission: placed }),
        }
    }

    /// Returns whether its admission was still unsent.
    pub fn retract_admission(&mut self, id: &WorkloadId) -> bool {
        let is_it = |one: &mut Decision| matches!(one, Decision::Admit { workload, .. } if workload == id);
        let was_unsent = self.list.extract_if(.., is_it).count() > 0;
        if was_unsent {
            self.list.retain(|one| !matches!(one, Decision::Shrink { workload, .. } if workload == id));
        }
        was_unsent
    }

    /// Returns the evictions for this workload that were still unsent.
    pub fn retract_evictions(&mut self, key: WorkloadKey, workloads: &Workloads) -> Vec<UnsentEviction> {
        let evictions = self.evictions.remove(&key).unwrap_or_default();
        for id in evictions.iter().map(|eviction| workloads.key(eviction.victim)) {
            self.list.retain(|one| !matches!(one, Decision::Evict { workload, .. } if workload == id));
        }
        evictions
    }

    /// Within a queue the quota goes where it was meant to, so the victims make room for the heir.
    pub fn pass_on_evictions(&mut self, loser: WorkloadKey, heir: WorkloadKey, workloads: &Workloads) {
        let Some(evictions) = self.evictions.remove(&loser) else { return };
        self.evictions.entry(heir).or_default().extend(evictions);
        for decision in &mut self.list {
            if let Decision::Evict { why: Eviction::Preempted { by, .. }, .. } = decision
                && by == workloads.key(loser)
            {
                by.clone_from(workloads.key(heir));
            }
        }
    }
}
