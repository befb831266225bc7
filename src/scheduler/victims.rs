//! Whom a waiting workload is entitled to preempt, and in what order.
//!
//! A nomination or a reservation is treated like the workload that it will become, and is taken before
//! anything that runs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Scheduler;
use super::choice::Choice;
use super::conditions::WakeCondition;
use super::offer::Plan;
use super::table::{Id, JobId, OwnerId};
use super::units::{Cell, Charge, Resource};
use super::view::{PlannedStay, Tense, View};
use crate::model::{Amount, FairStrategy, PreemptionReason, Stage, Time, Victims, after};

/// A workload's attempt to make room for one choice of flavors.
pub struct Bid<'a> {
    pub job: JobId,
    pub queue: OwnerId,
    pub choice: &'a Choice,
    pub view: View,
    /// The quota that it lacks.
    pub short: Vec<Cell>,
    /// What it would borrow, and can have without evicting anyone. That costs it no right to the rest.
    pub uncontested: Vec<Cell>,
    pub lacks_room: bool,
    /// What the nodes have too little of, if that is known.
    pub scarce: Vec<Resource>,
    /// The most that it can free in its own queue.
    pub own: Charge,
}

impl Bid<'_> {
    /// Whether borrowing this puts a workload in the bid's way.
    fn contests(&self, cell: Cell) -> bool {
        let takes_room =
            cell.resource.is_gpu() || self.scarce.is_empty() || self.scarce.contains(&cell.resource);
        self.short.contains(&cell) || (self.lacks_room && takes_room)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relation {
    /// It agreed to give way to reservations.
    Filler,
    /// `ours` and `theirs` are the branches at which the paths of the two queues part.
    Neighbour {
        ours: OwnerId,
        theirs: OwnerId,
    },
    Own,
}

#[derive(Clone, Copy)]
pub struct Candidate {
    pub job: JobId,
    pub queue: OwnerId,
    pub relation: Relation,
    /// Its place among all candidates, once they are sorted.
    pub position: u32,
}

#[derive(Default)]
pub struct Candidates {
    pub list: Vec<Candidate>,
    /// How many that it would be entitled to preempt are leaving already.
    pub leaving: usize,
    /// When the first of those that have not had their minimum run time will have had it.
    pub unshielded_at: Option<Time>,
}

impl Scheduler {
    pub(super) fn promise_to(&self, job: JobId) -> Option<&Plan> {
        let nominated = self.nominations.get(&job).map(|nomination| &nomination.plan);
        nominated.or_else(|| self.reservations.of(job).map(|reservation| &reservation.plan))
    }

    /// What a workload holds or is promised.
    pub(super) fn charge_of(&self, job: JobId) -> Option<&Charge> {
        let held = self.jobs[job].held.as_ref().map(|held| &held.charge);
        held.or_else(|| self.promise_to(job).map(|plan| &plan.choice.charge))
    }

    pub(super) fn own_candidates(&self, job: JobId, queue: OwnerId) -> Candidates {
        let mut found = Candidates::default();
        let policy = self.queues[queue].spec.preemption.within_queue;
        self.gather(job, queue, policy, Relation::Own, &mut found);
        found
    }

    /// Whether a bid may look beyond its own queue. If it may not, `conditions` says what would change that.
    pub(super) fn may_reach_out(&self, bid: &Bid, conditions: &mut Vec<WakeCondition>) -> bool {
        let rules = self.queues[bid.queue].spec.preemption;
        if rules.reclaim == Victims::Never || self.ledger[bid.queue].parent.is_none() {
            return false;
        }
        let fair = self.settings.fair_sharing.is_some();
        if !fair && rules.while_borrowing != Victims::Never {
            return true;
        }
        let mut branches = self.ledger.path(bid.queue).filter(|&owner| self.ledger[owner].parent.is_some());
        branches.any(|owner| match self.excess(bid, owner, &bid.own) {
            Some((cell, wanted)) => {
                conditions.extend((owner != bid.queue).then_some(WakeCondition::Nominal {
                    owner,
                    cell,
                    wanted,
                }));
                fair && self.may_have_smaller_share(bid, owner, conditions)
            }
            None => true,
        })
    }

    /// Whether `owner`, after evicting all that it may in the bid's queue, would not have the top share.
    fn may_have_smaller_share(&self, bid: &Bid, owner: OwnerId, conditions: &mut Vec<WakeCondition>) -> bool {
        let Some(cohort) = self.ledger[owner].parent else { return false };
        let net = |cell| bid.choice.charge.get(cell) - bid.own.get(cell);
        let condition = WakeCondition::Share { cohort, above: self.ledger.share_if(owner, bid.queue, net) };
        let open = self.is_open(&condition);
        conditions.extend((!open).then_some(condition));
        open
    }

    /// Where the bid takes `owner` above its nominal quota, though its queue frees `freed`.
    fn excess(&self, bid: &Bid, owner: OwnerId, freed: &Charge) -> Option<(Cell, Amount)> {
        let net =
            |(cell, amount)| (cell, self.ledger.reaching(bid.queue, owner, cell, amount - freed.get(cell)));
        let counts = |(cell, _): &(Cell, Amount)| owner != bid.queue || !bid.uncontested.contains(cell);
        bid.choice
            .charge
            .iter()
            .filter(counts)
            .map(net)
            .find(|&(cell, wanted)| self.ledger[owner].borrows(cell, wanted))
    }

    /// Whether the bid is within the nominal quota of its queue, or of a cohort up to `top`.
    pub(super) fn is_owed(&self, bid: &Bid, top: OwnerId, freed: &Charge) -> bool {
        self.ledger.path_to(bid.queue, top).any(|owner| self.excess(bid, owner, freed).is_none())
    }

    /// The condition to wait for if all that its own queue can give up is not enough.
    pub(super) fn beyond_own_victims(&self, bid: &Bid) -> Option<WakeCondition> {
        let (tense, planned_stay) = (Tense::Later, PlannedStay::Exempt);
        bid.choice.charge.iter().find_map(|(cell, amount)| {
            let wanted = Some(amount - bid.own.get(cell)).filter(|wanted| *wanted > Amount::ZERO)?;
            let short = self.ledger.short_of(bid.queue, cell, wanted, &View::exempt(tense))?;
            Some(WakeCondition::Quota { owner: short.owner, cell, wanted: short.wanted, tense, planned_stay })
                .filter(|condition| !self.is_open(condition))
        })
    }

    pub(super) fn add_neighbours(&self, bid: &Bid, found: &mut Candidates) {
        let policy = self.queues[bid.queue].spec.preemption.reclaim;
        let fair = self.settings.fair_sharing.is_some();
        let may_borrow = self.queues[bid.queue].spec.preemption.while_borrowing != Victims::Never;
        for ours in self.ledger.path(bid.queue) {
            let Some(parent) = self.ledger[ours].parent else { break };
            let owed = self.is_owed(bid, ours, &bid.own);
            if !(owed || fair || may_borrow) {
                continue;
            }
            for &theirs in self.ledger[parent].children.iter().filter(|&&theirs| theirs != ours) {
                let mut below = vec![theirs];
                while let Some(owner) = below.pop() {
                    if !self.ledger[owner].may_be_borrowing() {
                        continue;
                    }
                    below.extend(&self.ledger[owner].children);
                    if !self.ledger[owner].is_cohort {
                        self.gather(bid.job, owner, policy, Relation::Neighbour { ours, theirs }, found);
                    }
                }
            }
        }
    }

    pub(super) fn add_fillers(&self, found: &mut Candidates) {
        found.list.retain(|candidate| !self.holders.preemptible.contains(&candidate.job));
        for &job in &self.holders.preemptible {
            if let Some(held) = &self.jobs[job].held {
                self.consider(
                    Candidate { job, queue: held.queue, relation: Relation::Filler, position: 0 },
                    found,
                );
            }
        }
    }

    fn gather(
        &self,
        bidder: JobId,
        queue: OwnerId,
        policy: Victims,
        relation: Relation,
        found: &mut Candidates,
    ) {
        let (ours, entry) = (self.jobs[bidder].turn, &self.queues[queue]);
        // It would be evicted again for the reservation that its victim then earns.
        if policy == Victims::Never || (self.jobs[bidder].preemptible && entry.spec.reserve_after.is_some()) {
            return;
        }
        let by_shares = self.settings.fair_sharing.is_some() && relation != Relation::Own;
        let most = if policy == Victims::Any { i32::MAX } else { ours.priority.0 };
        let held = entry.held.iter().take_while(|entry| entry.0 <= most).map(|entry| entry.1);
        for job in held.chain(entry.nominees.iter().copied()).chain(self.reservations.holder_in(queue)) {
            let theirs = self.jobs[job].turn;
            let allowed = match policy {
                Victims::LowerOrNewerEqualPriority => ours < theirs,
                Victims::Any if relation != Relation::Own => true,
                // A nomination has nothing to lose yet, so between equals the shares decide who starts.
                _ if by_shares && self.nominations.contains_key(&job) => ours.priority <= theirs.priority,
                _ => ours.priority < theirs.priority,
            };
            if allowed {
                self.consider(Candidate { job, queue, relation, position: 0 }, found);
            }
        }
    }

    fn consider(&self, candidate: Candidate, found: &mut Candidates) {
        let held = self.jobs[candidate.job].held.as_ref();
        match held.map(|held| held.holding.stage) {
            Some(Stage::Draining(_)) => {
                found.leaving += usize::from(held.is_some_and(|held| held.outlook.leaving))
            }
            Some(Stage::Admitted(at)) => {
                let mut shield = self.queues[candidate.queue].spec.min_runtime.unwrap_or_default();
                if self.settings.fair_sharing.is_some()
                    && matches!(candidate.relation, Relation::Neighbour { .. })
                {
                    shield = shield.max(self.settings.fair_min_runtime);
                }
                match Some(after(at, shield)).filter(|end| !shield.is_zero() && *end > self.now) {
                    Some(end) => {
                        found.unshielded_at = Some(found.unshielded_at.map_or(end, |first| first.min(end)))
                    }
                    None => found.list.push(candidate),
                }
            }
            _ => found.list.push(candidate),
        }
    }

    /// Whether a neighbour's workload is within its queue's quota but for lower priorities, which it
    /// may evict. It would then be owed its place, and two such workloads would evict each other.
    pub(super) fn would_reclaim_in_turn(&self, Candidate { job, queue, relation, .. }: &Candidate) -> bool {
        let (entry, priority) = (&self.queues[*queue], self.jobs[*job].priority());
        let rules = entry.spec.preemption;
        let lower = || entry.held.iter().take_while(move |held| held.0 < priority);
        let staying = || {
            lower().filter_map(|held| self.jobs[held.1].held.as_ref()).filter(|held| !held.outlook.leaving)
        };
        let within = |(cell, _): (Cell, Amount)| {
            let freed: Amount = staying().map(|held| held.charge.get(cell)).sum();
            !self.ledger[*queue].borrows(cell, Amount::ZERO - freed)
        };
        matches!(relation, Relation::Neighbour { .. })
            && ![rules.within_queue, rules.reclaim].contains(&Victims::Never)
            && self.jobs[*job].held.as_ref().is_some_and(|held| held.charge.iter().all(within))
    }

    /// Whether evicting it frees any quota or room that the bid lacks.
    pub(super) fn is_useful(&self, bid: &Bid, candidate: &Candidate) -> bool {
        let uses = |charge: &Charge| bid.short.iter().any(|&cell| charge.get(cell) > Amount::ZERO);
        let same_tree = self.ledger[candidate.queue].root == self.ledger[bid.queue].root;
        let pools = || bid.choice.parts.iter().map(|part| &self.pools.members[part.demand.pool]);
        let in_the_way = |node: &super::table::NodeId| pools().any(|pool| pool.contains(node.index()));
        // Its own queue's workloads may have to go so that it stays within its nominal quota.
        candidate.relation == Relation::Own
            || (same_tree && self.charge_of(candidate.job).is_some_and(uses))
            || (bid.lacks_room && self.nodes_of(candidate.job).iter().any(in_the_way))
    }

    pub(super) fn sort_candidates(&self, list: &mut [Candidate]) {
        list.sort_by_cached_key(|&Candidate { job: id, queue, relation, .. }| {
            let job = &self.jobs[id];
            let (group, usage) = match relation {
                Relation::Filler => (0, 0),
                Relation::Neighbour { .. } => (1, 0),
                Relation::Own => (2, self.usage_score(queue, id)),
            };
            let since = job.held.as_ref().map(|held| held.holding.since);
            (since.is_some(), group, Reverse(usage), job.priority(), Reverse((since, job.turn)))
        });
        // Past usage compares only within a queue, so a neighbour's workloads trade places among themselves.
        let mut places = BTreeMap::<OwnerId, Vec<usize>>::new();
        for (at, one) in list.iter().enumerate() {
            let is_running_neighbour =
                || matches!(one.relation, Relation::Neighbour { .. }) && self.jobs[one.job].held.is_some();
            if self.queues[one.queue].spec.usage_based && is_running_neighbour() {
                places.entry(one.queue).or_default().push(at);
            }
        }
        for (queue, places) in places {
            let mut theirs: Vec<_> = places.iter().map(|&at| list[at]).collect();
            theirs.sort_by_key(|one| Reverse(self.usage_score(queue, one.job)));
            places.into_iter().zip(theirs).for_each(|(at, one)| list[at] = one);
        }
        list.iter_mut().zip(0..).for_each(|(one, position)| one.position = position);
    }

    /// Why the bid may evict a candidate that is still in the ledgers. `freed` is what it has yet to
    /// free in its own queue, and `strategy` applies to fair sharing.
    pub(super) fn grounds(
        &self,
        bid: &Bid,
        candidate: &Candidate,
        freed: &Charge,
        strategy: Option<FairStrategy>,
    ) -> Option<PreemptionReason> {
        let (ours, theirs) = match candidate.relation {
            Relation::Filler => return Some(PreemptionReason::Reservation),
            Relation::Own => return Some(PreemptionReason::InClusterQueue),
            Relation::Neighbour { ours, theirs } => (ours, theirs),
        };
        let charge = self.charge_of(candidate.job)?;
        // A reservation is not in the usage yet.
        let (with, without): (i32, i32) =
            if self.reservations.of(candidate.job).is_some() { (1, 0) } else { (0, -1) };
        let borrowed = |(cell, amount): (Cell, Amount)| {
            let contested = bid.contests(cell);
            let extra =
                |owner| self.ledger.reaching(candidate.queue, owner, cell, amount * with.unsigned_abs());
            let mut path = self.ledger.path_to(candidate.queue, theirs);
            contested && path.all(|owner| self.ledger[owner].borrows(cell, extra(owner)))
        };
        if !charge.iter().any(borrowed) {
            return None;
        }
        let has_ours = |entry: (Cell, Amount)| !bid.uncontested.contains(&entry.0) && borrowed(entry);
        if self.is_owed(bid, ours, freed) && (bid.uncontested.is_empty() || charge.iter().any(has_ours)) {
            return Some(PreemptionReason::InCohortReclamation);
        }
        if self.settings.fair_sharing.is_some() {
            let our_share = self.ledger.share_with(ours, bid.queue, &bid.choice.charge);
            let their_share = |times: i32| self.ledger.share_after(theirs, candidate.queue, charge, times);
            let fair = our_share < their_share(with)
                && (strategy? == FairStrategy::LessThanInitialShare || our_share <= their_share(without));
            return fair.then_some(PreemptionReason::InCohortFairSharing);
        }
        let (rules, priority) = (self.queues[bid.queue].spec.preemption, self.jobs[candidate.job].priority());
        let allowed = rules.while_borrowing != Victims::Never
            && priority < self.jobs[bid.job].priority()
            && rules.max_victim_priority.is_none_or(|most| priority <= most);
        allowed.then_some(PreemptionReason::InCohortReclaimWhileBorrowing)
    }
}
