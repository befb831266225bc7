//! What is kept for workloads that still wait.
//!
//! A nomination keeps quota and slots for a preemptor until its victims have left. It counts in *later*
//! only. A reservation keeps them for the first waiting gang of a queue, so that small workloads cannot
//! starve it. A queue has at most one.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use super::Cache;
use super::request::Plan;
use super::trial::Ledgers;
use crate::model::{Decision, Time};
use crate::scheduler::base::{Change, Column, NodeId, OwnerId, Presence, Seniority, WorkloadKey};
use crate::scheduler::flavors::Choice;
use crate::scheduler::nodes::{Booking, Nodes, Slots};
use crate::scheduler::quota::Booked;

pub struct Nomination {
    pub plan: Plan,
    pub victims: usize,
    /// Its estimate, if it waits out a notice.
    start: Option<Time>,
    /// Its quota is free already, so room on any node may let it land.
    has_quota: bool,
}

#[derive(Default)]
pub struct Nominations {
    pub(super) all: BTreeMap<WorkloadKey, Nomination>,
    by_queue: Column<OwnerId, BTreeSet<WorkloadKey>>,
}

impl Nominations {
    pub fn of(&self, key: WorkloadKey) -> Option<&Nomination> {
        self.all.get(&key)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn in_queue(&self, queue: OwnerId) -> impl Iterator<Item = WorkloadKey> {
        self.by_queue[queue].iter().copied()
    }

    pub(super) fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.all.values().map(|nomination| &nomination.plan)
    }

    /// A node may come more than once.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.plans().flat_map(Plan::nodes)
    }

    /// Those that a change on these nodes, which are sorted, may end or let land.
    pub(super) fn affected_by(&self, nodes: &[NodeId]) -> impl Iterator<Item = WorkloadKey> {
        let touches = |plan: &Plan| plan.nodes().any(|node| nodes.binary_search(&node).is_ok());
        self.all.iter().filter(move |(_, one)| one.has_quota || touches(&one.plan)).map(|(key, _)| *key)
    }

    pub(super) fn is_indexed(&self) -> bool {
        let mut by_queue = Column::default();
        self.all.iter().for_each(|(key, one)| Change::Add.apply(&mut by_queue[one.plan.queue], *key));
        self.by_queue == by_queue
    }
}

/// How many queues that were refused a reservation try again when another promise ends.
const RETRIED: usize = 2;

#[derive(Clone)]
pub struct Reservation {
    pub seniority: Seniority,
    pub plan: Plan,
    /// Unknown if a workload without a time limit is in the way.
    pub start: Option<Time>,
}

impl Reservation {
    fn book(&self, nodes: &mut Nodes) {
        let (seniority, start, suspended) = (self.seniority, self.start, false);
        for Slots { node, pod: slot, count: slots } in self.plan.slots() {
            nodes.edit_bookings(node, |all| all.push(Booking { seniority, start, slot, slots, suspended }));
        }
    }

    fn unbook(&self, nodes: &mut Nodes) {
        for node in self.plan.nodes() {
            nodes.edit_bookings(node, |all| all.retain(|booking| booking.seniority != self.seniority));
        }
    }
}

#[derive(Default)]
pub struct Reservations {
    all: BTreeMap<WorkloadKey, Reservation>,
    by_queue: BTreeMap<OwnerId, WorkloadKey>,
    by_seniority: BTreeMap<Seniority, WorkloadKey>,
    granted: Seniority,
    pub(super) to_review: BTreeSet<Seniority>,
    /// The last one that was reviewed just because its turn had come.
    last_in_turn: Seniority,
    /// Queues whose first workload found everything promised to others, and in what order.
    denied: BTreeMap<OwnerId, (Seniority, WorkloadKey)>,
    /// Workloads whose estimate may have changed, with the one that the caller knows.
    pub(super) estimates: BTreeMap<WorkloadKey, Option<Time>>,
}

impl Reservations {
    pub fn of(&self, key: WorkloadKey) -> Option<&Reservation> {
        self.all.get(&key)
    }

    pub fn holder_in(&self, queue: OwnerId) -> Option<WorkloadKey> {
        self.by_queue.get(&queue).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn is_denied(&self, queue: OwnerId, key: WorkloadKey) -> bool {
        self.denied.get(&queue).is_some_and(|denied| denied.1 == key)
    }

    pub(super) fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.all.values().map(|reservation| &reservation.plan)
    }

    pub(super) fn review_all(&mut self) {
        self.to_review.extend(self.by_seniority.keys());
        self.denied.clear();
    }

    /// Any reservation may gain from a release, but a review is dear: the others take turns.
    pub(super) fn review_after_release(&mut self, queue: OwnerId) {
        let own = self.holder_in(queue).and_then(|key| self.of(key)).map(|own| own.seniority);
        let next = self.by_seniority.range(self.last_in_turn + 1..).chain(&self.by_seniority).next();
        self.last_in_turn = next.map_or(0, |next| *next.0);
        self.to_review.extend(own.into_iter().chain(next.map(|next| *next.0)));
    }
}

impl Cache {
    pub fn nominate(&mut self, key: WorkloadKey, plan: Plan, victims: usize, start: Option<Time>) {
        if start.is_some() {
            self.reservations.estimates.entry(key).or_insert(None);
        }
        self.due.taken.insert(plan.queue);
        self.due.nominations.insert(key);
        self.nominations.by_queue[plan.queue].insert(key);
        self.note_accounts(key, plan.queue);
        self.nominations.all.insert(key, Nomination { plan, victims, start, has_quota: false });
        self.count_nomination(key, Ledgers::BOTH, Change::Add);
    }

    /// Returns whether it had a nomination or a reservation. It never has both.
    pub fn drop_promise(&mut self, key: WorkloadKey) -> bool {
        self.count_nomination(key, Ledgers::BOTH, Change::Remove);
        let nomination = self.nominations.all.remove(&key);
        if let Some(start) = nomination.as_ref().and_then(|nomination| nomination.start) {
            self.reservations.estimates.entry(key).or_insert(Some(start));
        }
        let nominated = nomination.map(|nomination| nomination.plan);
        let Some(plan) = nominated.or_else(|| Some(self.unbook(key)?.0.plan)) else { return false };
        self.nominations.by_queue[plan.queue].remove(&key);
        self.note_accounts(key, plan.queue);
        self.end_promise(&plan);
        true
    }

    pub fn set_has_quota(&mut self, key: WorkloadKey, has_quota: bool) {
        self.nominations.all.entry(key).and_modify(|nomination| nomination.has_quota = has_quota);
    }

    /// Has the nominations on the quota of this queue's tree looked at again.
    pub fn doubt_nominations_beside(&mut self, queue: OwnerId) {
        let root = |queue| self.ledger.get(queue).map(|owner| owner.root);
        let in_tree = self.nominations.all.iter().filter(|(_, one)| root(one.plan.queue) == root(queue));
        self.due.nominations.extend(in_tree.map(|(key, _)| *key));
    }

    pub(super) fn count_nomination(&mut self, key: WorkloadKey, ledgers: Ledgers, change: Change) {
        let Some(Nomination { plan, .. }) = self.nominations.of(key) else { return };
        if ledgers.quota && !self.config.is_stale() {
            self.ledger.change(plan.queue, &plan.choice.charge, change, Presence::LATER, Time::MAX_UTC);
        }
        if ledgers.room {
            plan.slots().for_each(|slots| self.nodes.count_nomination(&slots, change));
        }
    }

    /// The nodes that may have more room than before. What is promised on them is looked at again.
    pub fn take_grown(&mut self) -> Option<Vec<NodeId>> {
        let grown = self.nodes.take_grown()?;
        let bookings = grown.iter().flat_map(|&node| &self.nodes[node].bookings);
        self.reservations.to_review.extend(bookings.map(|booking| booking.seniority));
        self.due.nominations.extend(self.nominations.affected_by(&grown));
        self.due.placing = true;
        self.consider_growth();
        Some(grown)
    }

    /// What a waiting workload is nominated for, or has reserved.
    pub fn promise_to(&self, key: WorkloadKey) -> Option<&Plan> {
        let nominated = self.nominations.of(key).map(|nomination| &nomination.plan);
        nominated.or_else(|| self.reservations.of(key).map(|reservation| &reservation.plan))
    }

    /// Whether the configuration still allows a plan that was made for a waiting workload.
    pub fn is_current(&mut self, key: WorkloadKey, Plan { queue, choice, slots }: &Plan) -> bool {
        self.config.locals()[self[key].local].open_to == Some(*queue)
            && [choice.parts_in(self.queue(*queue)), choice.fixed_parts_in(self.queue(*queue))]
                .iter()
                .any(|parts| parts.len() == slots.len())
            && self.choices(*queue, &choice.pod_sets, 0).list.iter().any(|it| it.serial == choice.serial)
    }

    /// Follows up on a plan that has been taken out of the ledgers for good.
    pub fn end_promise(&mut self, plan: &Plan) {
        self.due.freed.insert(plan.queue);
        self.nodes.note_grown(plan.nodes());
        let denied = &mut self.reservations.denied;
        for _ in 0..RETRIED {
            let Some((&queue, _)) = denied.iter().min_by_key(|(_, denied)| denied.0) else { break };
            denied.remove(&queue);
            self.due.retries.push(queue);
        }
    }

    /// Has everything that is promised or waits for room looked at again.
    pub fn review_everything(&mut self) {
        self.reservations.review_all();
        self.due.nominations.extend(self.nominations.all.keys());
        self.due.retries.clear();
        self.consider_growth();
        self.due.placing = true;
    }

    /// The seniority of a reservation that is new, or has moved.
    pub fn next_seniority(&mut self) -> Seniority {
        self.reservations.granted += 1;
        self.reservations.granted
    }

    /// Gives a workload its queue's reservation.
    pub fn reserve(&mut self, key: WorkloadKey, plan: Plan, start: Option<Time>) {
        self.reservations.denied.remove(&plan.queue);
        self.due.taken.insert(plan.queue);
        let seniority = self.next_seniority();
        self.book(key, Reservation { seniority, plan, start }, &Booked::new());
    }

    pub fn deny_reservation(&mut self, queue: OwnerId, key: WorkloadKey) {
        let seniority = self.next_seniority();
        self.reservations.denied.insert(queue, (seniority, key));
    }

    pub fn forget_denials(&mut self) {
        self.reservations.denied.clear();
    }

    pub fn next_to_review(&mut self) -> Option<WorkloadKey> {
        self.reservations.by_seniority.get(&self.reservations.to_review.pop_first()?).copied()
    }

    /// `before` is what `unbook` returned, if it stays where it was.
    pub fn book(&mut self, key: WorkloadKey, reservation: Reservation, before: &Booked) {
        let Reservation { seniority, ref plan, start } = reservation;
        let trial = self.trial_at(plan, start, Ledgers::QUOTA);
        let lifted = trial.cache.ledger.book(plan.queue, &plan.choice.charge, seniority, start, before);
        drop(trial);
        self.ledger.credit(plan.queue, &plan.choice.charge, seniority, &lifted);
        reservation.book(&mut self.nodes);
        let reservations = &mut self.reservations;
        reservations.estimates.entry(key).or_insert(None);
        reservations.by_queue.insert(plan.queue, key);
        reservations.by_seniority.insert(seniority, key);
        reservations.all.insert(key, reservation);
    }

    /// Follow it with `book` or `end_promise`.
    pub fn unbook(&mut self, key: WorkloadKey) -> Option<(Reservation, Booked)> {
        let reservations = &mut self.reservations;
        let reservation = reservations.all.remove(&key)?;
        let Reservation { seniority, ref plan, start } = reservation;
        reservations.estimates.entry(key).or_insert(start);
        reservations.by_queue.remove(&plan.queue);
        reservations.by_seniority.remove(&seniority);
        reservations.to_review.remove(&seniority);
        let booked =
            (!self.config.is_stale()).then(|| self.ledger.unbook(plan.queue, &plan.choice.charge, seniority));
        reservation.unbook(&mut self.nodes);
        Some((reservation, booked.unwrap_or_default()))
    }

    /// While it is suspended, a reservation is in nobody's way.
    pub fn suspend_reservation(&mut self, key: WorkloadKey, suspended: bool) {
        if let Some(Reservation { seniority, plan, .. }) = self.reservations.of(key) {
            self.ledger.suspend(plan.queue, &plan.choice.charge, *seniority, suspended);
            for node in plan.nodes() {
                self.nodes.edit_bookings(node, |all| {
                    let own = all.iter_mut().filter(|booking| booking.seniority == *seniority);
                    own.for_each(|booking| booking.suspended = suspended);
                });
            }
        }
    }

    /// The estimates that differ from those that the caller knows.
    pub fn take_estimates(&mut self) -> impl Iterator<Item = Decision> {
        take(&mut self.reservations.estimates).into_iter().filter_map(|(key, known)| {
            let reserved = self.reservations.of(key).and_then(|reservation| reservation.start);
            let start = reserved.or_else(|| self.nominations.of(key)?.start);
            (start != known).then(|| Decision::Estimate { workload: self.workloads.key(key).clone(), start })
        })
    }

    /// Puts a choice with the same quota and slots in a workload's nomination or reservation.
    pub(super) fn restate_promise(&mut self, key: WorkloadKey, choice: Arc<Choice>) {
        if let Some(reservation) = self.reservations.all.get_mut(&key) {
            reservation.plan.choice = choice;
            reservation.unbook(&mut self.nodes);
            return reservation.book(&mut self.nodes);
        }
        self.count_nomination(key, Ledgers::ROOM, Change::Remove);
        self.nominations.all.entry(key).and_modify(|nomination| nomination.plan.choice = choice);
        self.count_nomination(key, Ledgers::ROOM, Change::Add);
    }

    /// Enters them all in a new quota ledger. Returns the workloads that lose their reservations.
    pub(super) fn recharge_promises(&mut self) -> Vec<WorkloadKey> {
        for key in Vec::from_iter(self.nominations.all.keys().copied()) {
            self.count_nomination(key, Ledgers::QUOTA, Change::Add);
        }
        let mut lost = Vec::new();
        for key in Vec::from_iter(self.reservations.by_seniority.values().copied()) {
            let Some((old, booked)) = self.unbook(key) else { continue };
            if self.queue(old.plan.queue).reserve_after.is_some() && self.is_current(key, &old.plan) {
                self.book(key, old, &booked);
            } else {
                self.end_promise(&old.plan);
                lost.push(key);
            }
        }
        lost
    }
}
