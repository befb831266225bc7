//! What a preemptor lacks, and the grounds on which it may evict others for it.
//!
//! With fair sharing, only the resources that it has to fight for decide who may evict whom. So a queue
//! that borrows one resource can take back, and keep, its own quota of another.

use std::ops::Deref;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::model::{Amount, FairStrategy, PreemptionReason, Victims};
use crate::scheduler::base::{
    Cell, Charge, Id, NodeId, OwnerId, PlannedStay, Resource, Tense, View, WorkloadKey,
};
use crate::scheduler::cache::{Cache, Request};
use crate::scheduler::placement::{Demand, Part};
use crate::scheduler::queue::{Conditions, WakeCondition};
use crate::scheduler::quota::{Account, Ledger};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Relation {
    /// It agreed to give way to reservations.
    Preemptible,
    /// `ours` and `theirs` are the branches at which the paths of the two queues part.
    Neighbour { ours: OwnerId, theirs: OwnerId },
    /// It is in the preemptor's own queue.
    Own,
}

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub workload: WorkloadKey,
    pub queue: OwnerId,
    pub relation: Relation,
    /// Its place among all candidates, once they are sorted.
    pub position: u32,
}

impl Candidate {
    pub fn is_neighbour(&self) -> bool {
        matches!(self.relation, Relation::Neighbour { .. })
    }

    /// What it holds or is promised.
    pub fn charge<'a>(&self, cache: &'a Cache) -> Option<&'a Charge> {
        let held = cache[self.workload].held.as_ref().map(|held| &held.charge);
        held.or_else(|| cache.promise_to(self.workload).map(|plan| &plan.choice.charge))
    }

    /// A reservation is not in the usage yet.
    pub fn is_in_usage(&self, cache: &Cache) -> bool {
        cache.reservations().of(self.workload).is_none()
    }
}

/// Shares that have been worked out since the last lift.
pub(super) type KnownShares = FxHashMap<OwnerId, u64>;

/// A workload's attempt to make room for one choice of flavors.
pub(super) struct Preemptor<'a> {
    request: Request<'a>,
    /// The most that it can free in its own queue.
    pub own: Charge,
    pub lacks_room: bool,
    /// The quota that it lacks.
    short: Vec<Cell>,
    /// What it would borrow, and can have without evicting anyone. That costs it no right to the rest.
    uncontested: Vec<Cell>,
    /// What the nodes have too little of, if that is known.
    scarce: Vec<Resource>,
}

impl<'a> Deref for Preemptor<'a> {
    type Target = Request<'a>;
    fn deref(&self) -> &Request<'a> {
        &self.request
    }
}

impl<'a> Preemptor<'a> {
    pub fn new(request: &Request<'a>, own: Charge) -> Self {
        // A nomination does not know when it will start, so it passes no reservation.
        let request = request.in_view(View { tense: Tense::Later, stay: View::FOR_EVER, ..request.view });
        let (lacks_room, short, uncontested, scarce) = Default::default();
        Self { request, own, lacks_room, short, uncontested, scarce }
    }

    /// Fills in `short` and `lacks_room`.
    pub fn find_lack(&mut self, cache: &Cache) {
        let short = self.choice.charge.iter().filter(|&entry| self.is_short(cache, entry));
        self.short = short.map(|entry| entry.0).collect();
        self.lacks_room = self.find_slots(cache).is_none();
    }

    fn is_short(&self, cache: &Cache, (cell, amount): (Cell, Amount)) -> bool {
        cache.ledger().short_of(self.queue, cell, amount, &self.view).is_some()
    }

    /// The condition that its queue will have this much quota, if it is short of it.
    fn awaiting(&self, cache: &Cache, cell: Cell, amount: Amount) -> Option<WakeCondition> {
        let short = cache.ledger().short_of(self.queue, cell, amount, &View::exempt(Tense::Later))?;
        Some(WakeCondition::quota(short, Tense::Later, PlannedStay::Exempt))
    }

    /// Fills in `uncontested`, if it is short of quota that its queue owns. `conditions` gains what
    /// would make more of what it borrows so.
    pub fn find_uncontested(&mut self, cache: &Cache, conditions: &mut Conditions) {
        let (charge, owner) = (&self.request.choice.charge, &cache.ledger()[self.queue]);
        let borrowed = |&(cell, amount): &(Cell, Amount)| owner.borrows(cell, amount);
        if !cache.is_fair_sharing()
            || cache.queue(self.queue).preemption.reclaim == Victims::Never
            || !charge.iter().any(|entry| !borrowed(&entry) && self.is_short(cache, entry))
        {
            return;
        }
        for (cell, amount) in charge.iter().filter(borrowed) {
            let room =
                |(demand, pods)| WakeCondition::Room { demand, pods, planned_stay: PlannedStay::Exempt };
            if let Some(quota) = self.awaiting(cache, cell, amount) {
                // If it holds, this is more than the queue can ever have, and no change in usage helps.
                conditions.extend(Some(quota).filter(|quota| !quota.holds(cache)));
            } else if let Some(room) =
                demands_of(self.parts, cell.resource).map(room).find(|room| !room.holds(cache))
            {
                conditions.push(room);
            } else {
                self.uncontested.extend((!self.is_short(cache, (cell, amount))).then_some(cell));
                continue;
            }
            if owner.borrows(cell, amount - self.own.get(cell)) {
                return self.uncontested.clear();
            }
        }
    }

    /// Fills in `scarce`. `conditions` gains what would add to it.
    ///
    /// Borrowed GPUs are always in the way, so it only matters beside a neighbour that borrows none.
    pub fn find_scarce(&mut self, cache: &Cache, candidates: &[Candidate], conditions: &mut Conditions) {
        let borrows_gpus =
            |account: &Account| account.cell.resource.is_gpu() && account.later > account.subtree;
        let matters = |one: &Candidate| {
            one.queue != self.queue && !cache.ledger()[one.queue].accounts.iter().any(borrows_gpus)
        };
        if !cache.is_fair_sharing() || !self.lacks_room || !candidates.iter().any(matters) {
            return;
        }
        let mut plentiful = Vec::new();
        for (Cell { resource, .. }, _) in self.request.choice.charge.iter() {
            for (demand, pods) in demands_of(self.parts, resource) {
                let condition = WakeCondition::Scarce { demand, pods };
                if condition.holds(cache) { self.scarce.push(resource) } else { plentiful.push(condition) }
            }
        }
        conditions.extend(plentiful.into_iter().filter(|_| !self.scarce.is_empty()));
    }

    /// `conditions` gains the changes to nodes after which a search that has failed may succeed.
    pub fn await_room(&self, cache: &Cache, conditions: &mut Conditions) {
        // A reservation gives it victims in other trees. Rules, and what fair sharing counts as scarce,
        // depend on nodes that it cannot use.
        let has_rules = self.parts.iter().any(|part| !part.demand.rules.is_empty());
        if self.view.own.is_some() || has_rules || cache.is_fair_sharing() {
            return conditions.push(WakeCondition::Nodes);
        }
        let root = cache.ledger()[self.queue].root;
        let room =
            |part: &Part| WakeCondition::RoomBeside { root, demand: part.demand.clone(), pods: part.count };
        conditions.extend(self.parts.iter().map(room));
    }

    /// Whether it may look beyond its own queue. If it may not, `conditions` says what would change that.
    pub fn may_reach_out(&self, cache: &Cache, conditions: &mut Conditions) -> bool {
        let (ledger, rules) = (cache.ledger(), cache.queue(self.queue).preemption);
        if rules.reclaim == Victims::Never || ledger[self.queue].parent.is_none() {
            return false;
        }
        if !cache.is_fair_sharing() && rules.while_borrowing != Victims::Never {
            return true;
        }
        ledger.branches(self.queue).any(|owner| {
            let Some((cell, wanted)) = self.excess(ledger, owner, &self.own) else { return true };
            conditions.extend((owner != self.queue).then_some(WakeCondition::Nominal {
                owner,
                cell,
                wanted,
            }));
            let Some(cohort) = ledger[owner].parent.filter(|_| cache.is_fair_sharing()) else { return false };
            // After evicting all that it may in its own queue, the branch must not have the top share.
            let net = |cell| self.choice.charge.get(cell) - self.own.get(cell);
            let smaller = WakeCondition::Share { cohort, above: ledger.share_if(owner, self.queue, net) };
            let holds = smaller.holds(cache);
            conditions.extend((!holds).then_some(smaller));
            holds
        })
    }

    /// Where it takes `owner` above its nominal quota, though its queue frees `freed`.
    fn excess(&self, ledger: &Ledger, owner: OwnerId, freed: &Charge) -> Option<(Cell, Amount)> {
        let net = |(cell, amount)| (cell, ledger.reaching(self.queue, owner, cell, amount - freed.get(cell)));
        let counts = |(cell, _): &(Cell, Amount)| owner != self.queue || !self.uncontested.contains(cell);
        let mut wanted = self.choice.charge.iter().filter(counts).map(net);
        wanted.find(|&(cell, wanted)| ledger[owner].borrows(cell, wanted))
    }

    /// Whether it is within the nominal quota of its queue, or of a cohort up to `top`.
    pub fn is_owed(&self, ledger: &Ledger, top: OwnerId, freed: &Charge) -> bool {
        ledger.path_to(self.queue, top).any(|owner| self.excess(ledger, owner, freed).is_none())
    }

    /// Whether all that its own queue can give up may be enough. If not, `conditions` gains what it lacks.
    pub fn own_may_suffice(&self, cache: &Cache, conditions: &mut Conditions) -> bool {
        let unmet = self.choice.charge.iter().find_map(|(cell, amount)| {
            let wanted = Some(amount - self.own.get(cell)).filter(|wanted| *wanted > Amount::ZERO)?;
            self.awaiting(cache, cell, wanted).filter(|condition| !condition.holds(cache))
        });
        unmet.map(|condition| conditions.push(condition)).is_none()
    }

    /// Whether evicting the candidate frees any quota or room that it lacks.
    pub fn gains_from(&self, cache: &Cache, candidate: &Candidate) -> bool {
        let uses = |charge: &Charge| self.short.iter().any(|&cell| charge.get(cell) > Amount::ZERO);
        let same_tree = cache.ledger()[candidate.queue].root == cache.ledger()[self.queue].root;
        let pools = || self.choice.parts.iter().map(|part| cache.nodes().pool(part.demand.pool));
        // A rule reaches beyond the nodes that the gang may use.
        let rules = || self.choice.parts.iter().flat_map(|part| part.demand.rules.iter());
        let is_marked = |node| rules().any(|rule| cache.nodes()[node].marked(rule.mark, &self.view).1 > 0);
        let in_the_way = |node: &NodeId| pools().any(|pool| pool.contains(node.index())) || is_marked(*node);
        // Its own queue's workloads may have to go so that it stays within its nominal quota.
        candidate.relation == Relation::Own
            || (same_tree && candidate.charge(cache).is_some_and(uses))
            || (self.lacks_room && cache.nodes_of(candidate.workload).iter().any(in_the_way))
    }

    /// Whether borrowing this puts a workload in its way.
    fn contests(&self, cell: Cell) -> bool {
        let takes_room =
            cell.resource.is_gpu() || self.scarce.is_empty() || self.scarce.contains(&cell.resource);
        self.short.contains(&cell) || (self.lacks_room && takes_room)
    }

    /// Whether this part of a candidate's charge is contested, and borrowed all the way up to `top`.
    fn is_borrowed(
        &self,
        cache: &Cache,
        candidate: &Candidate,
        top: OwnerId,
        (cell, amount): (Cell, Amount),
    ) -> bool {
        let (ledger, queue) = (cache.ledger(), candidate.queue);
        let extra = |owner| match candidate.is_in_usage(cache) {
            true => Amount::ZERO,
            false => ledger.reaching(queue, owner, cell, amount),
        };
        self.contests(cell)
            && ledger.path_to(queue, top).all(|owner| ledger[owner].borrows(cell, extra(owner)))
    }

    /// Whether it can come to have grounds against the candidate. Evicting others makes nobody borrow.
    pub fn may_get_grounds(&self, cache: &Cache, candidate: &Candidate) -> bool {
        let Relation::Neighbour { theirs, .. } = candidate.relation else { return true };
        let borrowed = |entry| self.is_borrowed(cache, candidate, theirs, entry);
        candidate.charge(cache).is_some_and(|charge| charge.iter().any(borrowed))
    }

    /// The share of a branch, with what the preemptor asks for if that is below it.
    pub fn share_of(&self, ledger: &Ledger, owner: OwnerId, known: &mut KnownShares) -> u64 {
        *known.entry(owner).or_insert_with(|| match ledger.path(self.queue).any(|ours| ours == owner) {
            true => ledger.share_with(owner, self.queue, &self.choice.charge),
            false => ledger.share(owner),
        })
    }

    /// Why it may evict a candidate that is still in the ledgers. `freed` is what it has yet to free in
    /// its own queue, and `strategy` applies to fair sharing.
    pub fn grounds(
        &self,
        cache: &Cache,
        candidate: &Candidate,
        freed: &Charge,
        strategy: Option<FairStrategy>,
        known: &mut KnownShares,
    ) -> Option<PreemptionReason> {
        let (ours, theirs) = match candidate.relation {
            Relation::Preemptible => return Some(PreemptionReason::Reservation),
            Relation::Own => return Some(PreemptionReason::InClusterQueue),
            Relation::Neighbour { ours, theirs } => (ours, theirs),
        };
        let (ledger, charge) = (cache.ledger(), candidate.charge(cache)?);
        let missing = u32::from(!candidate.is_in_usage(cache));
        let borrowed = |entry| self.is_borrowed(cache, candidate, theirs, entry);
        if !charge.iter().any(borrowed) {
            return None;
        }
        let has_ours = |entry: (Cell, Amount)| !self.uncontested.contains(&entry.0) && borrowed(entry);
        if self.is_owed(ledger, ours, freed) && (self.uncontested.is_empty() || charge.iter().any(has_ours)) {
            return Some(PreemptionReason::InCohortReclamation);
        }
        if cache.is_fair_sharing() {
            let (our_share, as_is) =
                (self.share_of(ledger, ours, known), self.share_of(ledger, theirs, known));
            let with = if missing == 0 { as_is } else { ledger.share_with(theirs, candidate.queue, charge) };
            let less = |cell| Amount::ZERO - charge.get(cell);
            let without =
                || if missing == 0 { ledger.share_if(theirs, candidate.queue, less) } else { as_is };
            let fair = our_share < with
                && (strategy? == FairStrategy::LessThanInitialShare || our_share <= without());
            return fair.then_some(PreemptionReason::InCohortFairSharing);
        }
        let (rules, priority) = (cache.queue(self.queue).preemption, cache[candidate.workload].priority());
        let allowed = rules.while_borrowing != Victims::Never
            && priority < cache[self.workload].priority()
            && rules.max_victim_priority.is_none_or(|most| priority <= most);
        allowed.then_some(PreemptionReason::InCohortReclaimWhileBorrowing)
    }
}

/// The pods, if they needed nothing but one resource, and how many there are of each.
fn demands_of(parts: &[Part], resource: Resource) -> impl Iterator<Item = (Demand, u32)> {
    parts.iter().filter(move |part| part.demand.pod.get(resource) > Amount::ZERO).map(move |part| {
        (Demand { pod: Arc::new(part.demand.pod.only(resource)), ..part.demand.clone() }, part.count)
    })
}
