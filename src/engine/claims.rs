//! Quota and slots kept for a preemptor until its victims have left.
//!
//! A claim counts in *later* only. It lands as soon as its gang fits now, and is dropped as soon as
//! it would not fit later, as when a victim will not stop or a node is lost.

use super::Engine;
use super::offer::Plan;
use super::preemption::Victims;
use super::table::JobId;
use super::trial::Books;
use super::view::{Change, Presence, Tense, View};
use crate::model::{Eviction, Time};

pub struct Claim {
    pub plan: Plan,
    pub victims: usize,
}

impl Engine {
    pub(super) fn preempt(&mut self, job: JobId, plan: Plan, victims: Victims) {
        let by = self.jobs.key(job).clone();
        let mut stopping = victims.already_leaving;
        for (victim, reason) in victims.chosen {
            if self.reservations.of(victim).is_none() {
                self.strike(victim, plan.queue);
            }
            if self.jobs[victim].held.is_some() {
                self.evict(victim, Eviction::Preempted { by: by.clone(), reason });
                stopping += 1;
            } else {
                self.give_up_promises(victim);
            }
        }
        self.drop_reservation(job);
        self.due.taken.insert(plan.queue);
        self.claims.insert(job, Claim { plan, victims: stopping.max(1) });
        self.count_claim(job, Books::BOTH, Change::Add);
        self.reclassify(job);
        self.due.claims = true;
    }

    pub(super) fn count_claim(&mut self, job: JobId, books: Books, change: Change) {
        let Some(Claim { plan, .. }) = self.claims.get(&job) else { return };
        if books.quota && !self.config.stale {
            self.ledger.change(plan.queue, &plan.choice.charge, change, Presence::LATER, Time::MAX_UTC);
        }
        if books.room {
            plan.slots().for_each(|slots| self.room.count_claim(&slots, change));
        }
    }

    pub(super) fn drop_claim(&mut self, job: JobId) {
        self.count_claim(job, Books::BOTH, Change::Remove);
        if let Some(Claim { plan, .. }) = self.claims.remove(&job) {
            self.promise_ended(&plan);
            self.reclassify(job);
        }
    }

    /// Enters the claims in a new quota ledger.
    pub(super) fn recharge_claims(&mut self) {
        for job in self.claimants() {
            self.count_claim(job, Books::QUOTA, Change::Add);
        }
    }

    fn claimants(&self) -> Vec<JobId> {
        let mut jobs: Vec<_> = self.claims.keys().copied().collect();
        jobs.sort_unstable_by_key(|&job| self.jobs[job].turn);
        jobs
    }

    pub(super) fn settle_claims(&mut self) {
        // Where claims no longer fit together, the last in line gives way.
        for job in self.claimants().into_iter().rev() {
            let plan = self.claims[&job].plan.clone();
            let current = self.is_current(job, &plan);
            let mut trial = self.trial();
            trial.lift(job, Books::BOTH);
            let stands = current && trial.holds(&plan, View::exempt(Tense::Later));
            let seats = match stands && trial.holds(&plan, View::exempt(Tense::Both)) {
                true => Some(plan.seats.clone()),
                false if stands => {
                    trial.fit(job, plan.queue, &plan.choice, trial.view(job, plan.queue, &plan.choice))
                }
                false => None,
            };
            drop(trial);
            match seats {
                Some(seats) => self.admit(job, &Plan { seats, ..plan }),
                None if stands => {}
                None => self.drop_claim(job),
            }
        }
    }
}
