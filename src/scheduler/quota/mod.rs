//! The quota ledger: what each queue and cohort uses, may use, and has promised to reservations.
//!
//! A cohort's usage is what its children use beyond their guaranteed quota.

mod cohorts;
mod shares;
mod withholding;

use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::Index;

pub use self::cohorts::{Hierarchy, Inactive, build_ledger};
pub use self::shares::Shares;
use crate::model::{Amount, Name, Time};
use crate::scheduler::base::{Cell, Change, Charge, Id, OwnerId, Presence, Seniority, Stay, Tense, View};

const ZERO: Amount = Amount::ZERO;

#[derive(Default)]
pub struct Owner {
    pub parent: Option<OwnerId>,
    pub root: OwnerId,
    pub children: Vec<OwnerId>,
    pub is_cohort: bool,
    weight: Amount,
    /// Sorted by cell, so the flavors of one resource are neighbours.
    pub accounts: Vec<Account>,
}

#[derive(Default)]
pub struct Account {
    pub cell: Cell,
    pub now: Amount,
    pub later: Amount,
    pub subtree: Amount,
    pub guaranteed: Amount,
    /// The most that this owner's own limits let it use.
    ceiling: Option<Amount>,
    bookings: Vec<Booking>,
    /// What a trial has taken out of `later` for having ended by some time. It comes off every booking's credit.
    pub ended: Amount,
    /// The most that it could use if nobody else used anything.
    potential: Amount,
    /// What the parent could lend of this resource, over all flavors.
    lendable: Amount,
    borrowing_limit: Option<Amount>,
    lending_limit: Option<Amount>,
    /// What `later` would grow by if strict queues took the unused quota that they wait for.
    withheld: Amount,
    /// The part of that which is counted in the parent.
    withheld_above: Amount,
}

/// The part of a reservation that falls on one account.
struct Booking {
    seniority: Seniority,
    start: Option<Time>,
    amount: Amount,
    /// The most that may be in use at its start, itself included.
    ceiling: Option<Amount>,
    /// The usage that is certain to end by its start.
    credit: Amount,
    suspended: bool,
}

/// What one reservation had in each account.
pub type Booked = Vec<(OwnerId, Cell, Amount)>;

/// The first limit that a charge would break.
#[derive(Clone, Copy, Debug)]
pub struct Short {
    pub owner: OwnerId,
    pub cell: Cell,
    /// The headroom that `owner` needs, at the least.
    pub wanted: Amount,
    pub by: Amount,
}

impl Owner {
    #[inline]
    pub fn account(&self, cell: Cell) -> Option<&Account> {
        self.accounts.iter().find(|account| account.cell == cell)
    }

    /// Usage outlives its quota, so an account without any is opened on demand.
    fn open(&mut self, cell: Cell) -> &mut Account {
        let at = self.accounts.iter().position(|account| account.cell == cell).unwrap_or_else(|| {
            let at = self.accounts.partition_point(|account| account.cell < cell);
            self.accounts.insert(at, Account { cell, ..Account::default() });
            at
        });
        &mut self.accounts[at]
    }

    /// Whether it is above its nominal quota of anything, or leaving workloads or reservations take it there.
    pub fn may_be_borrowing(&self) -> bool {
        self.has_bookings() || self.accounts.iter().any(|a| a.now.max(a.later) > a.subtree)
    }

    fn has_bookings(&self) -> bool {
        self.accounts.iter().any(|account| !account.bookings.is_empty())
    }

    /// Whether it would use more than its nominal quota of `cell`, with `extra` on top.
    pub fn borrows(&self, cell: Cell, extra: Amount) -> bool {
        self.account(cell).is_none_or(|account| account.later + extra > account.subtree)
    }
}

impl Account {
    fn booking(&mut self, seniority: Seniority) -> Option<&mut Booking> {
        self.bookings.iter_mut().find(|booking| booking.seniority == seniority)
    }

    /// How much of a change in usage reaches the parent.
    fn spill(&self, used: Amount, change: Amount) -> Amount {
        if self.guaranteed == ZERO {
            return change;
        }
        (used + change - self.guaranteed).max(ZERO) - (used - self.guaranteed).max(ZERO)
    }

    /// The reservations that count for `view`: their sum, and the most that may be used beside it.
    fn booked(&self, view: &View, wanted: Amount) -> (Amount, Option<Amount>) {
        if self.bookings.is_empty() || !view.heeds_reservations() {
            return (ZERO, None);
        }
        let planning = view.stay == Stay::Planning;
        // Younger reservations were planned around as much as it has booked here, and no more.
        let juniors_too = view.own.is_some()
            && self.bookings.iter().any(|own| Some(own.seniority) == view.own && own.amount >= wanted);
        let (mut total, mut limit) = (ZERO, None::<Amount>);
        for booking in &self.bookings {
            if booking.suspended || view.ignores(booking.seniority, juniors_too) {
                continue;
            }
            total += booking.amount;
            if let Some(ceiling) = booking.ceiling.filter(|_| !view.passes(booking.start)) {
                let own = if planning { ceiling } else { ceiling + (booking.credit - self.ended).max(ZERO) };
                limit = Some(limit.map_or(own, |limit| limit.min(own)));
            }
        }
        (total, limit)
    }

    /// What is left under its own limits, now and later. `None` is no limit.
    fn headroom(&self, view: &View, wanted: Amount) -> [Option<Amount>; 2] {
        let now = self.ceiling.filter(|_| view.tense != Tense::Later).map(|ceiling| ceiling - self.now);
        if view.tense == Tense::Now {
            return [now, None];
        }
        let (booked, limit) = self.booked(view, wanted);
        let limits = self.ceiling.into_iter().chain(limit.map(|limit| limit - booked));
        [now, limits.min().map(|limit| limit - self.later)]
    }
}

#[derive(Default)]
pub struct Ledger {
    /// The queues at their own indexes, then the cohorts.
    owners: Vec<Owner>,
    cohorts: BTreeMap<Name, OwnerId>,
    /// What the first workloads of strict queues wait for, of their own queues' quota.
    awaited: BTreeMap<OwnerId, Charge>,
    /// The cohort that was last asked for its top share, and the answer, until usage changes.
    top_share: std::cell::Cell<Option<(OwnerId, u64)>>,
    /// For each what-if under way, the changes to credit that putting a workload back does not undo.
    drift: Vec<Vec<(OwnerId, Cell, Seniority, Amount)>>,
}

impl Index<OwnerId> for Ledger {
    type Output = Owner;
    fn index(&self, id: OwnerId) -> &Owner {
        &self.owners[id.index()]
    }
}

impl Ledger {
    pub fn cohorts(&self) -> &BTreeMap<Name, OwnerId> {
        &self.cohorts
    }

    /// `None` for a queue that is newer than the ledger.
    pub fn get(&self, id: OwnerId) -> Option<&Owner> {
        self.owners.get(id.index())
    }

    pub fn begin_what_if(&mut self) {
        self.drift.push(Vec::new());
    }

    pub fn end_what_if(&mut self) {
        for (owner, cell, seniority, change) in self.drift.pop().into_iter().flatten() {
            let own = self.owners[owner.index()].open(cell).booking(seniority);
            own.into_iter().for_each(|booking| booking.credit -= change);
        }
    }

    /// `from`, then its ancestors up to and including `top`.
    pub fn path_to(&self, from: OwnerId, top: OwnerId) -> impl Iterator<Item = OwnerId> {
        successors(Some(from), move |&owner| self[owner].parent.filter(|_| owner != top))
    }

    /// `from`, then its ancestors.
    pub fn path(&self, from: OwnerId) -> impl Iterator<Item = OwnerId> {
        successors(Some(from), |&owner| self[owner].parent)
    }

    /// `from` and its ancestors, but for the root.
    pub fn branches(&self, from: OwnerId) -> impl Iterator<Item = OwnerId> {
        self.path(from).filter(|&owner| self[owner].parent.is_some())
    }

    pub fn queues_under(&self, top: OwnerId) -> Vec<OwnerId> {
        let (mut queues, mut stack) = (Vec::new(), vec![top]);
        while let Some(owner) = stack.pop() {
            stack.extend(&self[owner].children);
            if !self[owner].is_cohort {
                queues.push(owner);
            }
        }
        queues
    }

    /// `until` is when the workload is certain to be gone, which reservations may count on.
    pub fn change(&mut self, queue: OwnerId, charge: &Charge, change: Change, at: Presence, until: Time) {
        if self.drift.is_empty() {
            self.top_share.take();
        }
        for (cell, amount) in charge.iter() {
            let [mut now, mut later] =
                [at.now, at.later].map(|counts| if counts { change.of(amount) } else { ZERO });
            // Above guaranteed quota, whose usage spills is not known, so credit only shrinks.
            let mut exact = true;
            climb(&mut self.owners, queue, cell, |id, account| {
                for booking in &mut account.bookings {
                    let counts =
                        if exact { booking.start.is_some_and(|start| until <= start) } else { later < ZERO };
                    if counts {
                        booking.credit += later;
                        if !exact && let Some(drift) = self.drift.last_mut() {
                            drift.push((id, cell, booking.seniority, later));
                        }
                    }
                }
                let spilt = (account.spill(account.now, now), account.spill(account.later, later));
                account.now += now;
                account.later += later;
                exact &= account.guaranteed == ZERO;
                (now, later) = spilt;
            });
            if !self.awaited.is_empty() {
                self.recount_withheld(queue, cell);
            }
        }
    }

    /// Takes all of a queue's usage that ends by some time out of *later*, or puts it back, during a what-if.
    ///
    /// A reservation that starts after that time counted on all of it. One that starts before is left with no
    /// credit, which is right too: all that it counted on has ended.
    pub fn change_ended(&mut self, queue: OwnerId, charge: &Charge, change: Change) {
        for (cell, amount) in charge.iter() {
            let mut later = change.of(amount);
            climb(&mut self.owners, queue, cell, |_, account| {
                let spilt = account.spill(account.later, later);
                account.later += later;
                account.ended -= later;
                later = spilt;
            });
            if !self.awaited.is_empty() {
                self.recount_withheld(queue, cell);
            }
        }
    }

    pub fn shortage(&self, queue: OwnerId, charge: &Charge, view: &View) -> Option<Short> {
        charge.iter().find_map(|(cell, amount)| self.short_of(queue, cell, amount, view))
    }

    pub fn short_of(&self, queue: OwnerId, cell: Cell, amount: Amount, view: &View) -> Option<Short> {
        if view.tense == Tense::Empty || self[queue].account(cell).is_none_or(|own| own.potential < amount) {
            let most = self[queue].account(cell).map_or(ZERO, |account| account.potential);
            let by = amount - most;
            return (by > ZERO).then_some(Short { owner: queue, cell, wanted: amount, by });
        }
        let mut wanted = [amount; 2];
        let mut worst: Option<Short> = None;
        for owner in self.path(queue) {
            let Some(account) = self[owner].account(cell) else { break };
            for (headroom, want) in account.headroom(view, wanted[1]).into_iter().zip(wanted) {
                let by = headroom.map_or(ZERO, |headroom| want - headroom.max(ZERO));
                if by > worst.map_or(ZERO, |worst| worst.by) {
                    worst = Some(Short { owner, cell, wanted: wanted[0].min(wanted[1]), by });
                }
            }
            let planned = if view.stay == Stay::Planning { account.booked(view, ZERO).0 } else { ZERO };
            wanted =
                [account.spill(account.now, wanted[0]), account.spill(account.later + planned, wanted[1])];
        }
        worst
    }

    pub fn has_headroom(&self, owner: OwnerId, cell: Cell, wanted: Amount, view: &View) -> bool {
        let headroom =
            self[owner].account(cell).map(|account| account.headroom(view, wanted)).unwrap_or_default();
        headroom.into_iter().flatten().all(|headroom| headroom.max(ZERO) >= wanted)
    }

    /// How much of a change in the usage of `queue` would reach `owner`, which is at or above it.
    pub fn reaching(&self, queue: OwnerId, owner: OwnerId, cell: Cell, change: Amount) -> Amount {
        let below =
            self.path(queue).take_while(|&step| step != owner).filter_map(|step| self[step].account(cell));
        below.fold(change, |change, account| account.spill(account.later, change))
    }

    /// How many levels up the tree `queue` must go to find all of `charge`.
    pub fn borrowing_distance(&self, queue: OwnerId, charge: &Charge) -> usize {
        let lacks = |&owner: &OwnerId| {
            charge
                .iter()
                .any(|(cell, amount)| self[owner].borrows(cell, self.reaching(queue, owner, cell, amount)))
        };
        self.branches(queue).take_while(lacks).count()
    }

    /// Whether it has guaranteed quota to spare, which changes what its members need from above.
    pub fn has_guaranteed_left(&self, owner: OwnerId) -> bool {
        self[owner].accounts.iter().any(|account| account.now.min(account.later) < account.guaranteed)
    }

    /// Books a reservation. Call it while the workloads that end by `start` are lifted, so that
    /// it falls on the accounts that it will really use, and pass the result to `credit`.
    ///
    /// It takes no less anywhere than it had `before`: younger reservations were planned around that.
    pub fn book(
        &mut self,
        queue: OwnerId,
        charge: &Charge,
        seniority: Seniority,
        start: Option<Time>,
        before: &Booked,
    ) -> Vec<Amount> {
        self.top_share.take();
        let mut lifted = Vec::new();
        for (cell, mut amount) in charge.iter() {
            let mut next = Some(queue);
            while let Some(id) = next.filter(|_| amount > ZERO) {
                next = self[id].parent;
                let account = self.owners[id.index()].open(cell);
                // It was planned around the older ones only.
                let older = account.bookings.iter().filter(|booking| booking.seniority < seniority);
                let used = account.later + older.map(|booking| booking.amount).sum();
                let had = before.iter().find(|had| (Some(had.0), had.1) == (next, cell));
                let spill = account.spill(used, amount).max(had.map_or(ZERO, |had| had.2));
                // What it takes from guaranteed quota is booked nowhere above, so it must stay there.
                let local = (spill < amount).then_some(account.guaranteed + spill);
                let ceiling = account.ceiling.into_iter().chain(local).min();
                let (credit, suspended) = (ZERO, false);
                account.bookings.push(Booking { seniority, start, amount, ceiling, credit, suspended });
                lifted.push(account.later);
                amount = spill;
            }
        }
        lifted
    }

    /// Completes `book`: what has come back since is what will have ended by the start.
    pub fn credit(&mut self, queue: OwnerId, charge: &Charge, seniority: Seniority, lifted: &[Amount]) {
        let mut lifted = lifted.iter();
        self.each_account(queue, charge, |_, Account { bookings, later, .. }| {
            if let Some(own) = bookings.iter_mut().find(|booking| booking.seniority == seniority) {
                let then = lifted.next().filter(|_| own.start.is_some());
                own.credit = then.map_or(ZERO, |then| (*later - *then).max(ZERO));
            }
        });
    }

    pub fn suspend(&mut self, queue: OwnerId, charge: &Charge, seniority: Seniority, suspended: bool) {
        self.each_account(queue, charge, |_, account| {
            account.booking(seniority).into_iter().for_each(|booking| booking.suspended = suspended);
        });
    }

    fn each_account(&mut self, queue: OwnerId, charge: &Charge, mut edit: impl FnMut(OwnerId, &mut Account)) {
        charge.iter().for_each(|(cell, _)| climb(&mut self.owners, queue, cell, &mut edit));
    }

    pub fn unbook(&mut self, queue: OwnerId, charge: &Charge, seniority: Seniority) -> Booked {
        self.top_share.take();
        let mut booked = Booked::new();
        self.each_account(queue, charge, |owner, account| {
            let own = account.bookings.extract_if(.., |booking| booking.seniority == seniority);
            booked.extend(own.map(|booking| (owner, account.cell, booking.amount)));
        });
        booked
    }
}

/// Visits the accounts of `cell` from a queue up to its root.
fn climb(owners: &mut [Owner], queue: OwnerId, cell: Cell, mut visit: impl FnMut(OwnerId, &mut Account)) {
    let mut next = Some(queue);
    while let Some(id) = next {
        next = owners[id.index()].parent;
        visit(id, owners[id.index()].open(cell));
    }
}
