//! Quota and nodes kept for the first waiting gang of a queue, so that small jobs cannot starve it.
//!
//! A queue has at most one. It stays where it is until a plan with an earlier start is found, or
//! its own can no longer be kept.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use super::choice::Choice;
use super::forecast::Forecast;
use super::offer::{Act, Offer, Plan};
use super::order::Item;
use super::pass::Timer;
use super::quota::Booked;
use super::table::{JobId, NodeId, OwnerId};
use super::view::Seniority;
use crate::model::{Decision, Time, after};

/// How many queues that were refused a reservation try again when another promise ends.
const RETRIED: usize = 2;

#[derive(Clone)]
pub struct Reservation {
    pub seniority: Seniority,
    pub plan: Plan,
    /// Unknown if a workload without a time limit is in the way.
    pub start: Option<Time>,
}

#[derive(Default)]
pub struct Reservations {
    by_job: BTreeMap<JobId, Reservation>,
    by_queue: BTreeMap<OwnerId, JobId>,
    by_seniority: BTreeMap<Seniority, JobId>,
    granted: Seniority,
    to_review: BTreeSet<Seniority>,
    /// The last one that was reviewed just because its turn had come.
    rota: Seniority,
    /// Queues whose first workload found everything promised to others, and in what order.
    pub denied: BTreeMap<OwnerId, (Seniority, JobId)>,
    /// Workloads whose estimate may have changed, with the one that the caller knows.
    pub estimates: BTreeMap<JobId, Option<Time>>,
}

impl Reservations {
    pub fn of(&self, job: JobId) -> Option<&Reservation> {
        self.by_job.get(&job)
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobId, &Reservation)> {
        self.by_job.iter().map(|(job, reservation)| (*job, reservation))
    }

    pub fn holder_in(&self, queue: OwnerId) -> Option<JobId> {
        self.by_queue.get(&queue).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.by_job.is_empty()
    }

    pub fn needs_review(&self) -> bool {
        !self.to_review.is_empty()
    }

    fn grant(&mut self) -> Seniority {
        self.granted += 1;
        self.granted
    }

    pub fn review_all(&mut self) {
        self.to_review.extend(self.by_seniority.keys());
        self.denied.clear();
    }

    /// Any reservation may gain from a release, but a review is dear: the others take turns.
    pub fn review_after_release(&mut self, queue: OwnerId) {
        let own = self.holder_in(queue).and_then(|job| self.of(job)).map(|own| own.seniority);
        let next = self.by_seniority.range(self.rota + 1..).chain(&self.by_seniority).next();
        self.rota = next.map_or(0, |next| *next.0);
        self.to_review.extend(own.into_iter().chain(next.map(|next| *next.0)));
    }
}

impl Scheduler {
    pub(super) fn reserved_plan(&self, job: JobId, choice: &Choice) -> Option<&Plan> {
        let plan = self.reservations.of(job).map(|reservation| &reservation.plan);
        plan.filter(|plan| plan.choice.serial == choice.serial)
    }

    /// Called for the workloads of a line in order, while `open`, which it clears once the queue's
    /// reservation is spoken for.
    pub(super) fn bid_for_reservation(
        &mut self,
        job: JobId,
        queue: OwnerId,
        open: &mut bool,
    ) -> Option<Offer> {
        let holder = self.reservations.holder_in(queue);
        if holder.is_some_and(|holder| self.jobs[holder].priority() >= self.jobs[job].priority()) {
            *open = false;
            return None;
        }
        if self.jobs[job].preemptible || self.nominations.contains_key(&job) {
            return None;
        }
        let gang = self.smallest_gang(&self.jobs[job].gang.clone());
        let choice = self.route(queue, &gang).choices.iter().find(|c| self.could_ever_fit(queue, c))?.clone();
        *open = false;
        let turn = self.jobs[job].turn;
        let wait = self.queues[queue].spec.reserve_after?;
        // The submitter's clock may be ahead of ours.
        if !wait.is_zero() && after(turn.queued_at, wait) > self.now {
            self.timers.insert((after(turn.queued_at, wait), Timer::Queue(queue)));
            return None;
        }
        let denied = self.reservations.denied.get(&queue).is_some_and(|denied| denied.1 == job);
        (!denied).then(|| Offer { job, rank: self.rank(queue, &choice.charge, turn), act: Act::Reserve })
    }

    /// A workload of higher priority takes the queue's reservation over.
    pub(super) fn reserve(&mut self, job: JobId, queue: OwnerId) {
        let outranked = self.reservations.holder_in(queue);
        outranked.into_iter().for_each(|holder| self.suspend_reservation(holder, true));
        let forecast = self.forecast(job, queue, None);
        outranked.into_iter().for_each(|holder| self.suspend_reservation(holder, false));
        let seniority = self.reservations.grant();
        let Some(Forecast { plan, start }) = forecast else {
            self.reservations.denied.insert(queue, (seniority, job));
            return;
        };
        outranked.into_iter().for_each(|holder| self.drop_reservation(holder));
        self.reservations.denied.remove(&queue);
        self.book(job, Reservation { seniority, plan, start }, &Booked::new());
        self.reclassify(job);
        self.due.taken.insert(queue);
        // In a strict queue, the others may pass from now on.
        self.wake_queue(queue);
        self.notice_queue(queue);
    }

    fn book(&mut self, job: JobId, reservation: Reservation, before: &Booked) {
        let Reservation { seniority, plan, start } = &reservation;
        let mut trial = self.trial_at(plan, start.unwrap_or(Time::MAX_UTC), false);
        let lifted = trial.ledger_mut().book(plan.queue, &plan.choice.charge, *seniority, *start, before);
        drop(trial);
        self.ledger.credit(plan.queue, &plan.choice.charge, *seniority, &lifted);
        plan.slots().for_each(|slots| self.room.book(&slots, *seniority, *start));
        let all = &mut self.reservations;
        all.estimates.entry(job).or_insert(None);
        all.by_queue.insert(plan.queue, job);
        all.by_seniority.insert(*seniority, job);
        all.by_job.insert(job, reservation);
    }

    fn unbook(&mut self, job: JobId) -> Option<(Reservation, Booked)> {
        let all = &mut self.reservations;
        let reservation = all.by_job.remove(&job)?;
        let Reservation { seniority, plan, start } = &reservation;
        all.estimates.entry(job).or_insert(*start);
        all.by_queue.remove(&plan.queue);
        all.by_seniority.remove(seniority);
        all.to_review.remove(seniority);
        let booked =
            (!self.config.stale).then(|| self.ledger.unbook(plan.queue, &plan.choice.charge, *seniority));
        plan.slots().for_each(|slots| self.room.unbook(slots.node, *seniority));
        Some((reservation, booked.unwrap_or_default()))
    }

    /// Puts in a plan with the same quota and slots.
    pub(super) fn restate_reservation(&mut self, job: JobId, plan: Plan) {
        let Some(old) = self.reservations.by_job.get_mut(&job) else { return };
        plan.slots().for_each(|slots| self.room.unbook(slots.node, old.seniority));
        plan.slots().for_each(|slots| self.room.book(&slots, old.seniority, old.start));
        self.room.grown.extend(plan.slots().map(|slots| slots.node));
        old.plan = plan;
    }

    pub(super) fn drop_reservation(&mut self, job: JobId) {
        if let Some((reservation, _)) = self.unbook(job) {
            self.promise_ended(&reservation.plan);
            self.reclassify(job);
        }
    }

    pub(super) fn promise_ended(&mut self, plan: &Plan) {
        self.due.freed.insert(plan.queue);
        self.room.grown.extend(plan.slots.iter().flatten().map(|slot| slot.0));
        for _ in 0..RETRIED {
            let denied = self.reservations.denied.iter();
            let Some((&queue, _)) = denied.min_by_key(|(_, denied)| denied.0) else { break };
            self.reservations.denied.remove(&queue);
            self.work_queue.add(Item::Queue(queue), None);
        }
    }

    pub(super) fn suspend_reservation(&mut self, job: JobId, suspended: bool) {
        if let Some(Reservation { seniority, plan, .. }) = self.reservations.of(job) {
            self.ledger.suspend(plan.queue, &plan.choice.charge, *seniority, suspended);
            plan.slots().for_each(|slots| self.room.suspend(slots.node, *seniority, suspended));
        }
    }

    /// Enters the reservations in a new quota ledger.
    pub(super) fn rebook_reservations(&mut self) {
        for job in self.reservations.by_seniority.values().copied().collect::<Vec<_>>() {
            let Some((old, booked)) = self.unbook(job) else { continue };
            if self.queues[old.plan.queue].spec.reserve_after.is_some() && self.is_current(job, &old.plan) {
                self.book(job, old, &booked);
            } else {
                self.promise_ended(&old.plan);
                self.reclassify(job);
            }
        }
    }

    pub(super) fn review_reservations_on(&mut self, nodes: &[NodeId]) {
        let bookings = nodes.iter().flat_map(|&node| &self.room.node_infos[node].bookings);
        self.reservations.to_review.extend(bookings.map(|booking| booking.seniority));
    }

    pub(super) fn review_next_reservation(&mut self) {
        let next = self.reservations.to_review.pop_first();
        let Some(&job) = next.and_then(|next| self.reservations.by_seniority.get(&next)) else { return };
        let Some(old) = self.reservations.of(job).cloned() else { return };
        let stands = self.still_stands(&old);
        let Some((_, mut booked)) = self.unbook(job) else { return };
        let to_beat = stands.then_some(&old);
        // A start that has come cannot be bettered.
        let hopeful = to_beat.and_then(|old| old.start).is_none_or(|start| start > self.now);
        match hopeful.then(|| self.forecast(job, old.plan.queue, to_beat)).flatten() {
            Some(Forecast { plan, start }) => {
                let mut seniority = old.seniority;
                if (start, &plan.slots, plan.choice.serial)
                    != (old.start, &old.plan.slots, old.plan.choice.serial)
                {
                    self.promise_ended(&old.plan);
                    // The others were planned around its old place, not this one.
                    seniority = self.reservations.grant();
                    booked.clear();
                }
                self.book(job, Reservation { seniority, plan, start }, &booked);
            }
            None if stands => self.book(job, old, &booked),
            None => {
                self.promise_ended(&old.plan);
                self.reclassify(job);
            }
        }
        self.jobs[job].class.into_iter().for_each(|class| self.wake(class));
    }

    pub(super) fn announce_estimates(&mut self) {
        for (job, known) in std::mem::take(&mut self.reservations.estimates) {
            let start = self.reservations.of(job).and_then(|reservation| reservation.start);
            if start != known {
                self.decisions.push(Decision::Estimate { workload: self.jobs.key(job).clone(), start });
            }
        }
    }
}
