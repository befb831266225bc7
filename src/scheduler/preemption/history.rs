//! What earlier preemptions rule out, so that they neither go round in circles nor are tried in vain.
//!
//! Priority, nominal quota and fair shares are different orders, so A may have the right to evict
//! B, B to evict C, and C to evict A. A workload that has been preempted twice therefore preempts
//! nobody outside its own queue until a workload ends in its cohort tree, or the configuration changes.
//! Within one queue there is only one order, so with no new input evictions stop.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::ops::RangeBounds;

use crate::model::{Span, Time, after};
use crate::scheduler::base::{Column, OwnerId, WorkloadKey, sorted};
use crate::scheduler::decisions::UnsentEviction;
use crate::scheduler::queue::Queues;

const MOST_PREEMPTIONS: u8 = 2;
/// A workload whose plans have been overturned this often tries no others for the time being.
const MOST_OVERTURNED: usize = 4;
/// Rights shift with every admission, but each new try costs several searches.
const BACKOFF: Span = Span::minutes(5);

/// The victims that are no use to a workload, because others would take what they free.
#[derive(Default)]
pub struct Backoff {
    pub until: Time,
    pub victims: BTreeSet<WorkloadKey>,
    pub takers: Vec<WorkloadKey>,
}

#[derive(Default)]
pub struct History {
    /// How often each workload has been preempted of late.
    counts: Column<WorkloadKey, u8>,
    /// Those that have been, by the root of their tree.
    preempted: BTreeMap<OwnerId, BTreeSet<WorkloadKey>>,
    backoffs: BTreeMap<WorkloadKey, Backoff>,
}

impl History {
    /// Whether it may preempt nobody outside its own queue.
    pub fn stays_in_queue(&self, key: WorkloadKey) -> bool {
        self.counts[key] >= MOST_PREEMPTIONS
    }

    /// Call it before the victim is put back in a class.
    pub fn count(&mut self, victim: WorkloadKey, root: OwnerId) {
        self.counts[victim] = self.counts[victim].saturating_add(1);
        self.preempted.entry(root).or_default().insert(victim);
    }

    pub fn uncount(&mut self, victim: WorkloadKey) {
        self.counts[victim] = self.counts[victim].saturating_sub(1);
    }

    /// Returns whether it had to stay in its queue until now.
    pub fn forget(&mut self, key: WorkloadKey) -> bool {
        take(&mut self.counts[key]) >= MOST_PREEMPTIONS
    }

    /// Forgets the preemptions in the trees with these roots. Returns who may leave their queues again.
    pub fn forget_trees(&mut self, roots: impl RangeBounds<OwnerId>) -> Vec<WorkloadKey> {
        let mut keys: Vec<_> =
            self.preempted.extract_if(roots, |_, _| true).flat_map(|tree| tree.1).collect();
        keys.retain(|&key| self.forget(key));
        keys
    }

    pub(super) fn rules_out(&self, key: WorkloadKey) -> impl Fn(WorkloadKey) -> bool {
        let backoff = self.backoffs.get(&key);
        move |victim| {
            backoff.is_some_and(|it| it.takers.len() >= MOST_OVERTURNED || it.victims.contains(&victim))
        }
    }

    /// Notes that `taker` would have had what these evictions free. Returns when that is forgotten.
    pub fn back_off(&mut self, evictions: &[UnsentEviction], taker: WorkloadKey, now: Time) -> Time {
        let until = after(now, BACKOFF);
        for by in sorted(evictions.iter().map(|eviction| eviction.by)) {
            let backoff = self.backoffs.entry(by).or_insert(Backoff { until, ..Backoff::default() });
            backoff.victims.extend(evictions.iter().filter(|one| one.by == by).map(|one| one.victim));
            backoff.takers.push(taker);
        }
        until
    }

    /// Wakes the workloads whose back-offs are over.
    pub fn end_backoffs(&mut self, queues: &mut Queues, is_over: impl Fn(WorkloadKey, &Backoff) -> bool) {
        let over = self.backoffs.extract_if(.., |key, backoff| is_over(*key, backoff));
        over.for_each(|(key, _)| queues.wake_workload(key));
    }
}
