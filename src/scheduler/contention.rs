//! Which resources a bid has to fight for. With fair sharing only those decide who may evict whom, so
//! a queue that borrows one resource can take back, and keep, its own quota of another.

use std::sync::Arc;

use super::Scheduler;
use super::choice::Demand;
use super::conditions::WakeCondition;
use super::units::{Cell, Resource};
use super::victims::{Bid, Candidate};
use super::view::{PlannedStay, Tense, View};
use crate::model::{Amount, Victims};

impl Scheduler {
    /// Fills in `uncontested`, if the bid is short of quota that its queue owns. `conditions`
    /// gains what would make more of what it borrows so.
    pub(super) fn find_uncontested(&self, bid: &mut Bid, conditions: &mut Vec<WakeCondition>) {
        let Bid { queue, choice, view, .. } = *bid;
        let borrowed = |&(cell, amount): &(Cell, Amount)| self.ledger[queue].borrows(cell, amount);
        let is_short = |(cell, amount)| self.ledger.short_of(queue, cell, amount, &view).is_some();
        if self.settings.fair_sharing.is_none()
            || self.queues[queue].spec.preemption.reclaim == Victims::Never
            || !choice.charge.iter().any(|entry| !borrowed(&entry) && is_short(entry))
        {
            return;
        }
        let (tense, planned_stay) = (Tense::Later, PlannedStay::Exempt);
        for (cell, amount) in choice.charge.iter().filter(borrowed) {
            let short = self.ledger.short_of(queue, cell, amount, &View::exempt(tense));
            let quota = short.map(|short| WakeCondition::Quota {
                owner: short.owner,
                cell,
                wanted: short.wanted,
                tense,
                planned_stay,
            });
            let room = || {
                let each = self.demands_of(bid, cell.resource);
                each.map(|(demand, pods)| WakeCondition::Room { demand, pods, planned_stay })
                    .find(|condition| !self.is_open(condition))
            };
            let Some(condition) = quota.or_else(room) else {
                bid.uncontested.extend((!is_short((cell, amount))).then_some(cell));
                continue;
            };
            // A condition that holds means more than the queue can ever have, and then no change in usage helps.
            conditions
                .extend(Some(condition).filter(|condition| short.is_none() || !self.is_open(condition)));
            if self.ledger[queue].borrows(cell, amount - bid.own.get(cell)) {
                return bid.uncontested.clear();
            }
        }
    }

    /// Fills in `scarce`. `conditions` gains what would add to it.
    ///
    /// Borrowed GPUs are always in the way, so it only matters beside a neighbour that borrows none.
    pub(super) fn find_scarce(
        &self,
        bid: &mut Bid,
        candidates: &[Candidate],
        conditions: &mut Vec<WakeCondition>,
    ) {
        let borrows_gpus = |queue| {
            self.ledger[queue]
                .accounts
                .iter()
                .any(|account| account.cell.resource.is_gpu() && account.later > account.subtree)
        };
        let matters = |one: &Candidate| one.queue != bid.queue && !borrows_gpus(one.queue);
        if self.settings.fair_sharing.is_none() || !bid.lacks_room || !candidates.iter().any(matters) {
            return;
        }
        let (mut scarce, mut plentiful) = (Vec::new(), Vec::new());
        for (cell, _) in bid.choice.charge.iter() {
            for (demand, pods) in self.demands_of(bid, cell.resource) {
                let condition = WakeCondition::Scarce { demand, pods };
                if self.is_open(&condition) { scarce.push(cell.resource) } else { plentiful.push(condition) }
            }
        }
        conditions.extend(plentiful.into_iter().filter(|_| !scarce.is_empty()));
        bid.scarce = scarce;
    }

    /// The bid's pods, if they needed nothing but one resource, and how many there are of each.
    fn demands_of(&self, bid: &Bid, resource: Resource) -> impl Iterator<Item = (Demand, u32)> {
        let parts = self.queues[bid.queue].parts(bid.choice).iter();
        parts.filter(move |part| part.demand.pod.get(resource) > Amount::ZERO).map(move |part| {
            (Demand { pod: Arc::new(part.demand.pod.only(resource)), ..part.demand.clone() }, part.count)
        })
    }
}
