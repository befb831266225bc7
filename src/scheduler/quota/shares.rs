//! Fair shares: how much of what its parent can lend a queue or a cohort borrows, over its weight.

use super::{Account, Ledger, ZERO};
use crate::model::Amount;
use crate::scheduler::base::{Cell, Charge, ONE, OwnerId};

/// A share of all that the parent can lend, at weight 1.
const WHOLE_SHARE: u64 = 1_000_000_000;
/// Borrowers of weight 0 have shares from here up: above all others, and in the order of what they borrow.
const WEIGHTLESS: u64 = 1 << 63;

/// The shares of the top branches on the way from the root to a queue.
pub type Shares = [u64; 4];

impl Ledger {
    /// The largest part of any lendable resource that `owner` borrows, over its weight.
    pub fn share(&self, owner: OwnerId) -> u64 {
        self.share_if(owner, owner, |_| ZERO)
    }

    /// The same as a status shows it.
    pub fn weighted_share(&self, owner: OwnerId) -> i64 {
        match self.share(owner) {
            WEIGHTLESS.. => i64::MAX,
            share => share.div_ceil(WHOLE_SHARE / 1000) as i64,
        }
    }

    pub fn shares_down_to(&self, queue: OwnerId, mut share: impl FnMut(OwnerId) -> u64) -> Shares {
        let mut shares = Shares::default();
        for owner in self.branches(queue) {
            shares.rotate_right(1);
            shares[0] = share(owner);
        }
        shares
    }

    /// The most that a member of the cohort can have. A reservation may take one to any share.
    pub fn top_share_in(&self, cohort: OwnerId) -> u64 {
        let is_real = self.drift.is_empty();
        if let Some((_, top)) = self.top_share.get().filter(|known| is_real && known.0 == cohort) {
            return top;
        }
        let share =
            |&member: &OwnerId| if self[member].has_bookings() { u64::MAX } else { self.share(member) };
        let top = self[cohort].children.iter().map(share).max().unwrap_or(0);
        if is_real {
            self.top_share.set(Some((cohort, top)));
        }
        top
    }

    /// The share of `owner` if `queue`, which is at or below it, took `charge`.
    pub fn share_with(&self, owner: OwnerId, queue: OwnerId, charge: &Charge) -> u64 {
        self.share_if(owner, queue, |cell| charge.get(cell))
    }

    /// The same for any change in the queue's usage.
    pub fn share_if(&self, owner: OwnerId, queue: OwnerId, change: impl Fn(Cell) -> Amount) -> u64 {
        let borrowed = |account: &Account| {
            let change = change(account.cell);
            let extra = if change == ZERO { ZERO } else { self.reaching(queue, owner, account.cell, change) };
            (account.later + extra - account.subtree).max(ZERO)
        };
        let resources = self[owner].accounts.chunk_by(|a, b| a.cell.resource == b.cell.resource);
        let shares = resources.map(|flavors| {
            let borrowed: Amount = flavors.iter().map(borrowed).sum();
            if borrowed == ZERO {
                return 0;
            }
            let lendable = flavors.iter().map(|account| account.lendable).max().unwrap_or(ZERO);
            share_of(borrowed, lendable, self[owner].weight)
        });
        shares.max().unwrap_or(0)
    }
}

fn share_of(borrowed: Amount, lendable: Amount, weight: Amount) -> u64 {
    if lendable == ZERO {
        return 0;
    }
    let (base, weight) = if weight == ZERO { (WEIGHTLESS, ONE) } else { (0, weight) };
    let scaled = borrowed.millis().saturating_mul(i128::from(WHOLE_SHARE) * ONE.millis());
    let share = scaled / lendable.millis().saturating_mul(weight.millis());
    base + u64::try_from(share).unwrap_or(u64::MAX).clamp(1, WEIGHTLESS - 2)
}
