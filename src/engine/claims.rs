//! Quota and slots kept for a preemptor until its victims have left.
//!
//! A claim counts in *later* only. It lands as soon as its gang fits now, and is dropped as soon as
//! it would not fit later, as when a victim will not stop or a node is lost.

use std::cmp::Reverse;

use super::Engine;
use super::offer::Plan;
use super::preemption::Victims;
use super::retraction::UnsentEviction;
use super::table::{JobId, NodeId, OwnerId};
use super::trial::Books;
use super::view::{Change, Presence, Tense, View};
use crate::model::{Eviction, Time};

pub struct Claim {
    pub plan: Plan,
    pub victims: usize,
    /// Its quota is free already, so room on any node may let it land.
    has_quota: bool,
}

impl Engine {
    pub(super) fn preempt(&mut self, job: JobId, plan: Plan, victims: Victims) {
        let by = self.jobs.key(job).clone();
        let mut stopping = victims.already_leaving;
        for (victim, reason) in victims.chosen {
            if self.reservations.of(victim).is_none() {
                self.strike(victim, plan.queue);
            }
            match self.jobs[victim].held.as_ref().map(|held| held.holding.stage) {
                Some(_) if self.retract_admission(victim) => {}
                Some(stage_before) => {
                    self.evict(victim, Eviction::Preempted { by: by.clone(), reason });
                    let eviction = UnsentEviction { victim, by: job, stage_before };
                    self.unsent.evictions.entry(job).or_default().push(eviction);
                    stopping += 1;
                }
                None => {
                    self.pass_on_evictions(victim, job);
                    self.give_up_promises(victim);
                }
            }
        }
        self.drop_reservation(job);
        self.due.taken.insert(plan.queue);
        self.queues[plan.queue].claimants.insert(job);
        self.claims.insert(job, Claim { plan, victims: stopping.max(1), has_quota: false });
        self.count_claim(job, Books::BOTH, Change::Add);
        self.reclassify(job);
        self.due.claims.insert(job);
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
            self.queues[plan.queue].claimants.remove(&job);
            self.promise_ended(&plan);
            self.reclassify(job);
        }
    }

    /// Puts in a plan with the same quota and seats.
    pub(super) fn restate_claim(&mut self, job: JobId, plan: Plan) {
        self.count_claim(job, Books::ROOM, Change::Remove);
        self.room.grown.extend(plan.slots().map(|slots| slots.node));
        self.claims.entry(job).and_modify(|claim| claim.plan = plan);
        self.count_claim(job, Books::ROOM, Change::Add);
    }

    /// Enters the claims in a new quota ledger.
    pub(super) fn recharge_claims(&mut self) {
        for job in self.claims.keys().copied().collect::<Vec<_>>() {
            self.count_claim(job, Books::QUOTA, Change::Add);
        }
    }

    /// Has the claims on the quota of this queue's tree looked at again.
    pub(super) fn doubt_claims_beside(&mut self, queue: OwnerId) {
        let root = |queue| self.ledger.get(queue).map(|owner| owner.root);
        let in_tree = self.claims.iter().filter(|(_, claim)| root(claim.plan.queue) == root(queue));
        self.due.claims.extend(in_tree.map(|(job, _)| *job));
    }

    /// The same for the claims that a change on these nodes, which are sorted, may end or let land.
    pub(super) fn doubt_claims_on(&mut self, nodes: &[NodeId]) {
        let touched =
            |plan: &Plan| plan.seats.iter().flatten().any(|seat| nodes.binary_search(&seat.0).is_ok());
        let doubtful = self.claims.iter().filter(|(_, claim)| claim.has_quota || touched(&claim.plan));
        self.due.claims.extend(doubtful.map(|(job, _)| *job));
    }

    pub(super) fn settle_claims(&mut self) {
        let mut jobs = Vec::from_iter(std::mem::take(&mut self.due.claims));
        jobs.retain(|job| self.claims.contains_key(job));
        // Where claims no longer fit together, the last in line gives way.
        jobs.sort_by_cached_key(|&job| Reverse(self.jobs[job].turn));
        for job in jobs {
            let plan = self.claims[&job].plan.clone();
            let current = self.is_current(job, &plan);
            let mut trial = self.trial();
            trial.lift(job, Books::BOTH);
            let stands = current && trial.holds(&plan, View::exempt(Tense::Later));
            let view = trial.view(job, plan.queue, &plan.choice);
            let has_quota =
                trial.ledger.shortage(plan.queue, &plan.choice.charge, &View::exempt(Tense::Both)).is_none();
            let seats = match stands && trial.holds(&plan, View::exempt(Tense::Both)) {
                true => Some(plan.seats.clone()),
                false if stands && has_quota => trial.fit(job, plan.queue, &plan.choice, view),
                false => None,
            };
            drop(trial);
            match seats {
                Some(seats) => self.admit(job, &Plan { seats, ..plan }),
                None if stands => {
                    self.claims.get_mut(&job).into_iter().for_each(|claim| claim.has_quota = has_quota)
                }
                None => {
                    self.retract_evictions(job);
                    self.drop_claim(job);
                }
            }
        }
    }
}
