//! Keeps a strict queue's unused quota from borrowers while its first workload waits for it.
//!
//! Otherwise each piece would be lent as it came free, and a workload that cannot take it back would
//! never have all of them at once.

use super::Scheduler;
use super::table::{JobId, OwnerId};
use super::units::Charge;
use crate::model::Victims;

impl Scheduler {
    /// Call it after each look at a queue's line. `is_stuck` says that its workloads can do nothing.
    pub(super) fn review_lending(&mut self, queue: OwnerId, is_stuck: bool) {
        let first = self.first_in(queue).filter(|_| is_stuck);
        let awaited = first.and_then(|first| self.awaited_by(first, queue));
        if self.ledger.await_quota(queue, awaited) {
            self.due.freed.insert(queue);
        }
    }

    /// What a workload needs of its queue's own quota, unless it is sure to get that back from borrowers.
    fn awaited_by(&mut self, job: JobId, queue: OwnerId) -> Option<Charge> {
        let gang = self.jobs[job].gang.clone();
        let reclaims = gang.may_preempt && self.queues[queue].spec.preemption.reclaim == Victims::Any;
        if reclaims || self.ledger[queue].parent.is_none() || self.nominations.contains_key(&job) {
            return None;
        }
        let gang = self.smallest_gang(&gang);
        let route = self.route(queue, &gang);
        let is_owned = |scheduler: &Self, charge: &Charge| {
            charge.iter().all(|(cell, amount)| {
                scheduler.ledger[queue].account(cell).is_some_and(|own| amount <= own.subtree)
            })
        };
        let choice =
            route.choices.iter().find(|c| is_owned(self, &c.charge) && self.could_ever_fit(queue, c))?;
        Some(choice.charge.clone())
    }
}
