//! Stops preemption from going round in circles.
//!
//! Priority, nominal quota and fair shares are different orders, so A may have the right to evict
//! B, B to evict C, and C to evict A. A workload that has been preempted twice therefore preempts
//! nobody outside its own queue until a job ends in its cohort tree, or the configuration changes.
//! Within one queue there is only one order, so with no new input evictions stop.

use super::Scheduler;
use super::jobs::Job;
use super::table::{JobId, OwnerId};

const STRIKES: u8 = 2;

impl Job {
    pub fn is_restrained(&self) -> bool {
        self.strikes >= STRIKES
    }
}

impl Scheduler {
    /// Call it before the victim is put back in a class.
    pub(super) fn strike(&mut self, victim: JobId, queue: OwnerId) {
        self.jobs[victim].strikes = self.jobs[victim].strikes.saturating_add(1);
        self.struck.entry(self.ledger[queue].root).or_default().insert(victim);
    }

    pub(super) fn forgive_tree_of(&mut self, queue: OwnerId) {
        let Some(root) = self.ledger.get(queue).map(|owner| owner.root) else { return };
        self.struck.remove(&root).into_iter().flatten().for_each(|job| self.forgive(job));
    }

    pub(super) fn forgive_all(&mut self) {
        std::mem::take(&mut self.struck).into_values().flatten().for_each(|job| self.forgive(job));
        self.forget_setbacks(|_, _| true);
    }

    fn forgive(&mut self, job: JobId) {
        let Some(was_restrained) = self.jobs.get(job).map(Job::is_restrained) else { return };
        self.jobs[job].strikes = 0;
        if was_restrained {
            self.reclassify(job);
        }
    }
}
