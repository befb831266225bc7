//! Chooses victims against quota and nodes together.
//!
//! Candidates are lifted in order until the whole gang fits. Then every one that is not needed is
//! put back. Nothing is evicted here: the result is an offer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Scheduler;
use super::choice::Choice;
use super::conditions::WakeCondition;
use super::offer::{Act, Offer, Plan};
use super::order::Rank;
use super::pass::Timer;
use super::placement::{GangSlots, Placer};
use super::table::{JobId, OwnerId};
use super::trial::{Ledgers, Trial};
use super::units::Charge;
use super::victims::{Bid, Candidate, Candidates, Relation};
use super::view::{Tense, View};
use crate::model::{FairStrategy, PreemptionReason};

/// How often a search starts over without a victim that turned out to have a right to stay.
const RETRIES: usize = 8;

pub struct Victims {
    pub chosen: Vec<(JobId, PreemptionReason)>,
    pub already_leaving: usize,
}

struct Found {
    chosen: Vec<(JobId, PreemptionReason)>,
    slots: GangSlots,
    rank: Rank,
}

enum Failure {
    Quota,
    Room,
    /// It would fit, but this victim would then be entitled to come straight back.
    Unjust(JobId),
}

impl Scheduler {
    /// If there is no offer, `conditions` gains what could bring one about, other than a plain fit.
    pub(super) fn preemption(
        &mut self,
        job: JobId,
        queue: OwnerId,
        choice: &Arc<Choice>,
        conditions: &mut Vec<WakeCondition>,
    ) -> Option<Offer> {
        if !choice.gang.may_preempt {
            return None;
        }
        // A nomination does not know when it will start, so it passes no reservation.
        let view = View { tense: Tense::Later, stay: View::FOR_EVER, ..self.view(job, queue, choice) };
        let (short, uncontested, scarce, own) = Default::default();
        let mut bid = Bid { job, queue, choice, view, short, uncontested, lacks_room: false, scarce, own };
        let mut candidates = self.candidates(&mut bid, conditions)?;
        self.sort_candidates(&mut candidates.list);
        let usage = WakeCondition::Usage(self.ledger[queue].root);
        match self.find_victims(&bid, candidates.list) {
            // What it needs is coming free by itself, and it has no more right to that than others.
            Ok(found) if found.chosen.is_empty() && candidates.leaving == 0 => {
                conditions.extend([usage, self.condition_for_loss_of_room(&bid)])
            }
            Ok(Found { chosen, slots, rank }) => {
                let already_leaving = if chosen.is_empty() { candidates.leaving } else { 0 };
                let plan = Plan { queue, choice: choice.clone(), slots };
                return Some(Offer {
                    job,
                    rank,
                    act: Act::Preempt(plan, Victims { chosen, already_leaving }),
                });
            }
            Err(Failure::Quota) if !bid.lacks_room => conditions.push(usage),
            Err(_) => conditions.extend([usage, WakeCondition::Nodes]),
        }
        None
    }

    /// Counting slots tells whether a gang fits only if its pods are alike.
    fn condition_for_loss_of_room(&self, bid: &Bid) -> WakeCondition {
        match self.queues[bid.queue].parts(bid.choice) {
            [part] if bid.view.own.is_none() && !part.demand.is_sliced() => {
                WakeCondition::Scarce { demand: part.demand.clone(), pods: part.count }
            }
            _ => WakeCondition::Taken,
        }
    }

    /// Completes the bid and lists its candidates, unless simple sums show that it is hopeless.
    fn candidates(&mut self, bid: &mut Bid, conditions: &mut Vec<WakeCondition>) -> Option<Candidates> {
        let Bid { job, queue, choice, view, .. } = *bid;
        let mut found = self.own_candidates(job, queue);
        for candidate in found.list.iter().filter(|own| self.reservations.of(own.job).is_none()) {
            let charge = self.charge_of(candidate.job).into_iter().flat_map(Charge::iter);
            charge.for_each(|(cell, amount)| bid.own.add(cell, amount));
        }
        let free = !self.jobs[job].is_restrained();
        let evicts_fillers = free && view.own.is_some() && !self.holders.preemptible.is_empty();
        if free {
            self.find_uncontested(bid, conditions);
        }
        let reaches_out = free && self.may_reach_out(bid, conditions);
        let hopeless = if reaches_out || evicts_fillers {
            false
        } else if found.list.is_empty() && found.leaving == 0 {
            true
        } else {
            self.beyond_own_victims(bid).map(|condition| conditions.push(condition)).is_some()
        };
        let hopeless = hopeless || !self.could_ever_fit(queue, choice);
        if !hopeless {
            let short = |&(cell, amount): &_| self.ledger.short_of(queue, cell, amount, &view).is_some();
            bid.short = choice.charge.iter().filter(short).map(|entry| entry.0).collect();
            bid.lacks_room = self.find_slots(job, queue, choice, view).is_none();
            if reaches_out {
                self.add_neighbours(bid, &mut found);
                self.find_scarce(bid, &found.list, conditions);
            }
            if evicts_fillers {
                self.add_fillers(&mut found);
            }
            let setbacks = self.setbacks.get(&job);
            found
                .list
                .retain(|one| self.is_useful(bid, one) && setbacks.is_none_or(|all| !all.rules_out(one.job)));
        }
        self.timers.extend(found.unshielded_at.map(|at| (at, Timer::Queue(queue))));
        (!hopeless).then_some(found)
    }

    fn find_victims(&mut self, bid: &Bid, mut candidates: Vec<Candidate>) -> Result<Found, Failure> {
        let has_neighbours =
            candidates.iter().any(|other| matches!(other.relation, Relation::Neighbour { .. }));
        let mut failure = Failure::Quota;
        // A neighbour stops borrowing after a few evictions, which may not have been on the right
        // nodes. So the second search lifts all that could go first, and checks the rights after.
        for lenient in
            [false, true].into_iter().filter(|&lenient| !lenient || (has_neighbours && bid.lacks_room))
        {
            for _ in 0..RETRIES {
                failure = match Search::new(self.trial(), bid).run(&candidates, lenient) {
                    Ok(found) => return Ok(found),
                    Err(failure) => failure,
                };
                let Failure::Unjust(spared) = failure else { break };
                candidates.retain(|candidate| candidate.job != spared);
            }
        }
        Err(failure)
    }
}

struct Search<'a> {
    trial: Trial<'a>,
    bid: &'a Bid<'a>,
    ledgers: Ledgers,
    lifted: Vec<(Candidate, PreemptionReason)>,
    /// What may still be freed in the bid's own queue.
    own_left: Charge,
    /// The last placement found.
    slots: Option<GangSlots>,
}

impl<'a> Search<'a> {
    fn new(mut trial: Trial<'a>, bid: &'a Bid<'a>) -> Self {
        if bid.lacks_room {
            let parts = trial.queues[bid.queue].parts(bid.choice);
            // Its own reservation lets it ignore younger ones.
            trial.watch(parts, View { as_reserved: true, ..bid.view });
        }
        let ledgers = Ledgers { quota: true, room: bid.lacks_room };
        Self { trial, bid, ledgers, lifted: Vec::new(), own_left: bid.own.clone(), slots: None }
    }

    fn run(mut self, candidates: &[Candidate], lenient: bool) -> Result<Found, Failure> {
        let fits =
            self.fits() || if lenient { self.lift_all(candidates) } else { self.lift_in_order(candidates) };
        if !fits {
            let short = self.trial.ledger.shortage(self.bid.queue, &self.bid.choice.charge, &self.bid.view);
            return Err(if short.is_some() { Failure::Quota } else { Failure::Room });
        }
        while self.put_back_the_needless() {}
        self.check_rights()?;
        let Bid { job, queue, choice, .. } = *self.bid;
        Ok(Found {
            chosen: self.lifted.iter().map(|(victim, reason)| (victim.job, *reason)).collect(),
            slots: self.slots.take().ok_or(Failure::Room)?,
            rank: self.trial.rank(queue, &choice.charge, self.trial.jobs[job].turn),
        })
    }

    fn strategies(&self) -> Vec<Option<FairStrategy>> {
        let listed = self.trial.settings.fair_sharing.iter().flatten().copied().map(Some);
        Some(listed.collect::<Vec<_>>()).filter(|all| !all.is_empty()).unwrap_or(vec![None])
    }

    fn any_grounds(&self, candidate: &Candidate, freed: &Charge) -> Option<PreemptionReason> {
        self.strategies()
            .into_iter()
            .find_map(|strategy| self.trial.grounds(self.bid, candidate, freed, strategy))
    }

    fn lift_in_order(&mut self, candidates: &[Candidate]) -> bool {
        let mut rest = candidates.to_vec();
        for strategy in self.strategies() {
            let mut lines = self.lines(std::mem::take(&mut rest));
            let mut shares = FxHashMap::default();
            while let Some(candidate) = self.next(&mut lines, &mut shares) {
                match self.trial.grounds(self.bid, &candidate, &self.own_left, strategy) {
                    Some(reason) if self.lift(candidate, reason) => return true,
                    Some(_) => shares.clear(),
                    None => rest.push(candidate),
                }
            }
        }
        false
    }

    fn lift_all(&mut self, candidates: &[Candidate]) -> bool {
        let candidates = candidates.iter().filter(|one| !self.trial.would_reclaim_in_turn(one));
        let grounded = candidates.filter_map(|one| Some((*one, self.any_grounds(one, &self.own_left)?)));
        grounded.collect::<Vec<_>>().into_iter().any(|(candidate, reason)| self.lift(candidate, reason))
    }

    /// With fair sharing, each queue's running workloads are a line of their own.
    fn lines(&self, candidates: Vec<Candidate>) -> BTreeMap<Option<OwnerId>, VecDeque<Candidate>> {
        let fair = self.trial.settings.fair_sharing.is_some();
        let mut lines = BTreeMap::<_, VecDeque<_>>::new();
        for one in candidates {
            let by_share =
                fair && one.relation != Relation::Filler && self.trial.jobs[one.job].held.is_some();
            lines.entry(by_share.then_some(one.queue)).or_default().push_back(one);
        }
        lines
    }

    /// The first of the common line, or else of the queue that following the highest share down
    /// from the root leads to. Among equal shares, the order of the candidates decides.
    /// `known` keeps the shares until the next lift.
    fn next(
        &self,
        lines: &mut BTreeMap<Option<OwnerId>, VecDeque<Candidate>>,
        known: &mut FxHashMap<OwnerId, u64>,
    ) -> Option<Candidate> {
        if let Some(first) = lines.get_mut(&None).and_then(VecDeque::pop_front) {
            return Some(first);
        }
        let (ledger, Bid { queue, choice, .. }) = (&self.trial.ledger, self.bid);
        let share = |owner| match ledger.path(*queue).any(|ours| ours == owner) {
            true => ledger.share_with(owner, *queue, &choice.charge),
            false => ledger.share(owner),
        };
        let mut known_share = |owner| *known.entry(owner).or_insert_with(|| share(owner));
        let mut standing = |first: &Candidate| {
            (self.trial.shares_down_to(first.queue, &mut known_share), Reverse(first.position))
        };
        lines.values_mut().max_by_key(|line| line.front().map(&mut standing))?.pop_front()
    }

    /// Returns whether the gang fits now.
    fn lift(&mut self, candidate: Candidate, reason: PreemptionReason) -> bool {
        if candidate.relation == Relation::Own && self.trial.reservations.of(candidate.job).is_none() {
            self.trial.charge_of(candidate.job).into_iter().for_each(|charge| self.own_left.subtract(charge));
        }
        self.trial.lift(candidate.job, self.ledgers);
        self.lifted.push((candidate, reason));
        self.fits()
    }

    fn fits(&mut self) -> bool {
        let (trial, Bid { job, queue, choice, view, lacks_room, .. }) = (&self.trial, self.bid);
        if !trial.may_have_room() || !self.reclaims_only_what_it_is_owed() {
            return false;
        }
        let placer = Placer::new(&trial.room, &trial.pools, &choice.parts, *view);
        let placed = self.slots.as_ref().is_some_and(|slots| !lacks_room || placer.holds(slots));
        if placed && view.own.is_none() {
            return trial.has_quota(*queue, choice, view);
        }
        trial.fit(*job, *queue, choice, *view).map(|slots| self.slots = Some(slots)).is_some()
    }

    fn reclaims_only_what_it_is_owed(&self) -> bool {
        let mut checked = None;
        self.lifted.iter().all(|(victim, reason)| match (victim.relation, reason) {
            (Relation::Neighbour { ours, .. }, PreemptionReason::InCohortReclamation) => {
                checked.replace(ours) == Some(ours) || self.trial.is_owed(self.bid, ours, &Charge::default())
            }
            _ => true,
        })
    }

    /// Returns whether any was put back, after which others may be needless too.
    fn put_back_the_needless(&mut self) -> bool {
        let before = self.lifted.len();
        for at in (0..before).rev() {
            let victim = self.lifted.remove(at);
            self.trial.put_back(victim.0.job);
            if !self.fits() {
                self.trial.lift(victim.0.job, self.ledgers);
                self.lifted.insert(at, victim);
            }
        }
        self.lifted.len() < before
    }

    /// An owed workload may evict for as long as the neighbour borrows. Any other needs grounds
    /// against each victim with all the others gone, or that one would come back and preempt it.
    fn check_rights(&mut self) -> Result<(), Failure> {
        let is_neighbour = |victim: &(Candidate, _)| matches!(victim.0.relation, Relation::Neighbour { .. });
        let mut reclaimed = Vec::new();
        for at in (0..self.lifted.len()).rev() {
            if !is_neighbour(&self.lifted[at]) {
                continue;
            }
            let victim = self.lifted[at].0;
            self.trial.put_back(victim.job);
            let reason = self.any_grounds(&victim, &Charge::default()).ok_or(Failure::Unjust(victim.job))?;
            self.lifted[at].1 = reason;
            match reason {
                PreemptionReason::InCohortReclamation => reclaimed.push(victim.job),
                _ => self.trial.lift(victim.job, self.ledgers),
            }
        }
        reclaimed.into_iter().for_each(|job| self.trial.lift(job, self.ledgers));
        Ok(())
    }
}
