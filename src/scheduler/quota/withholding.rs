//! The part of the ledger that counts unused quota which is not lent, because its owner waits for it.

use super::{Ledger, ZERO, climb};
use crate::scheduler::base::{Cell, Charge, Id, OwnerId};

impl Ledger {
    /// Returns whether something that the queue awaited before has changed.
    pub fn await_quota(&mut self, queue: OwnerId, charge: Option<Charge>) -> bool {
        if self.awaited.get(&queue) == charge.as_ref() {
            return false;
        }
        let old = self.awaited.remove(&queue);
        self.awaited.extend(charge.clone().map(|charge| (queue, charge)));
        let cells = old.iter().chain(&charge).flat_map(Charge::iter);
        cells.for_each(|(cell, _)| self.recount_withheld(queue, cell));
        old.is_some()
    }

    pub fn awaits_quota(&self, queue: OwnerId) -> bool {
        self.awaited.contains_key(&queue)
    }

    pub(super) fn recount_withheld(&mut self, queue: OwnerId, cell: Cell) {
        let awaited = self.awaited.get(&queue).map_or(ZERO, |charge| charge.get(cell));
        let own = self.owners[queue.index()].open(cell);
        let mut change = (own.subtree - own.later).clamp(ZERO, awaited) - own.withheld;
        climb(&mut self.owners, queue, cell, |_, account| {
            account.withheld += change;
            change = account.spill(account.later, account.withheld) - account.withheld_above;
            account.withheld_above += change;
        });
    }

    /// Whether the charge would borrow what other queues withhold.
    pub fn is_withheld(&self, queue: OwnerId, charge: &Charge) -> bool {
        self.awaited.len() > usize::from(self.awaits_quota(queue))
            && charge.iter().any(|(cell, amount)| {
                let Some(mut below) = self[queue].account(cell) else { return false };
                let mut extra = amount - below.withheld;
                for account in self.path(queue).skip(1).filter_map(|owner| self[owner].account(cell)) {
                    let used = below.later + below.withheld;
                    if extra <= ZERO || used + extra <= below.subtree {
                        return false;
                    }
                    extra = below.spill(used, extra);
                    let wanted = account.later + account.withheld + extra;
                    if account.ceiling.is_some_and(|ceiling| wanted > ceiling) {
                        return true;
                    }
                    below = account;
                }
                false
            })
    }
}
