//! Quota and slots kept for a preemptor until its victims have left.
//!
//! A nomination counts in *later* only. It lands as soon as its gang fits now, and is dropped as soon as
//! it would not fit later, as when a victim will not stop or a node is lost.

use std::cmp::Reverse;

use super::Scheduler;
use super::offer::Plan;
use super::preemption::Victims;
use super::retraction::UnsentEviction;
use super::table::{JobId, NodeId, OwnerId};
use super::trial::Ledgers;
use super::view::{Change, Presence, Tense, View};
use crate::model::{Eviction, Time};

pub struct Nomination {
    pub plan: Plan,
    pub victims: usize,
    /// Its quota is free already, so room on any node may let it land.
    has_quota: bool,
}

impl Scheduler {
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
        self.queues[plan.queue].nominees.insert(job);
        self.nominations.insert(job, Nomination { plan, victims: stopping.max(1), has_quota: false });
        self.count_nomination(job, Ledgers::BOTH, Change::Add);
        self.reclassify(job);
        self.due.nominations.insert(job);
    }

    pub(super) fn count_nomination(&mut self, job: JobId, ledgers: Ledgers, change: Change) {
        let Some(Nomination { plan, .. }) = self.nominations.get(&job) else { return };
        if ledgers.quota && !self.config.stale {
            self.ledger.change(plan.queue, &plan.choice.charge, change, Presence::LATER, Time::MAX_UTC);
        }
        if ledgers.room {
            plan.slots().for_each(|slots| self.room.count_nomination(&slots, change));
        }
    }

    pub(super) fn drop_nomination(&mut self, job: JobId) {
        self.count_nomination(job, Ledgers::BOTH, Change::Remove);
        if let Some(Nomination { plan, .. }) = self.nominations.remove(&job) {
            self.queues[plan.queue].nominees.remove(&job);
            self.promise_ended(&plan);
            self.reclassify(job);
        }
    }

    /// Puts in a plan with the same quota and slots.
    pub(super) fn restate_nomination(&mut self, job: JobId, plan: Plan) {
        self.count_nomination(job, Ledgers::ROOM, Change::Remove);
        self.room.grown.extend(plan.slots().map(|slots| slots.node));
        self.nominations.entry(job).and_modify(|nomination| nomination.plan = plan);
        self.count_nomination(job, Ledgers::ROOM, Change::Add);
    }

    /// Enters the nominations in a new quota ledger.
    pub(super) fn recharge_nominations(&mut self) {
        for job in self.nominations.keys().copied().collect::<Vec<_>>() {
            self.count_nomination(job, Ledgers::QUOTA, Change::Add);
        }
    }

    /// Has the nominations on the quota of this queue's tree looked at again.
    pub(super) fn doubt_nominations_beside(&mut self, queue: OwnerId) {
        let root = |queue| self.ledger.get(queue).map(|owner| owner.root);
        let in_tree =
            self.nominations.iter().filter(|(_, nomination)| root(nomination.plan.queue) == root(queue));
        self.due.nominations.extend(in_tree.map(|(job, _)| *job));
    }

    /// The same for the nominations that a change on these nodes, which are sorted, may end or let land.
    pub(super) fn doubt_nominations_on(&mut self, nodes: &[NodeId]) {
        let touched =
            |plan: &Plan| plan.slots.iter().flatten().any(|slot| nodes.binary_search(&slot.0).is_ok());
        let doubtful = self
            .nominations
            .iter()
            .filter(|(_, nomination)| nomination.has_quota || touched(&nomination.plan));
        self.due.nominations.extend(doubtful.map(|(job, _)| *job));
    }

    pub(super) fn settle_nominations(&mut self) {
        let mut jobs = Vec::from_iter(std::mem::take(&mut self.due.nominations));
        jobs.retain(|job| self.nominations.contains_key(job));
        // Where nominations no longer fit together, the last in line gives way.
        jobs.sort_by_cached_key(|&job| Reverse(self.jobs[job].turn));
        for job in jobs {
            let plan = self.nominations[&job].plan.clone();
            let current = self.is_current(job, &plan);
            let mut trial = self.trial();
            trial.lift(job, Ledgers::BOTH);
            let stands = current && trial.holds(&plan, View::exempt(Tense::Later));
            let view = trial.view(job, plan.queue, &plan.choice);
            let has_quota =
                trial.ledger.shortage(plan.queue, &plan.choice.charge, &View::exempt(Tense::Both)).is_none();
            let slots = match stands && trial.holds(&plan, View::exempt(Tense::Both)) {
                true => Some(plan.slots.clone()),
                false if stands && has_quota => trial.fit(job, plan.queue, &plan.choice, view),
                false => None,
            };
            drop(trial);
            match slots {
                Some(slots) => self.admit(job, &Plan { slots, ..plan }),
                None if stands => self
                    .nominations
                    .get_mut(&job)
                    .into_iter()
                    .for_each(|nomination| nomination.has_quota = has_quota),
                None => {
                    self.retract_evictions(job);
                    self.drop_nomination(job);
                }
            }
        }
    }
}
