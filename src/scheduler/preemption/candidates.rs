//! Whom the queues' policies let a workload preempt, and in what order.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::preemptor::{Candidate, Preemptor, Relation};
use crate::model::{Amount, Stage, Time, Victims, after};
use crate::scheduler::base::{Charge, OwnerId, WorkloadKey};
use crate::scheduler::cache::{Cache, Request};
use crate::scheduler::queue::Queues;

#[derive(Default)]
pub(super) struct Candidates {
    pub list: Vec<Candidate>,
    /// How many that it would be entitled to preempt are leaving already.
    pub leaving: usize,
    /// When the first of those that have not had their minimum run time will have had it.
    pub protected_until: Option<Time>,
}

impl Candidates {
    pub fn in_own_queue(cache: &Cache, request: &Request) -> Self {
        let mut found = Self::default();
        found.gather(cache, request, request.queue, Relation::Own);
        found
    }

    /// The usage that evicting all of them would free.
    pub fn charge(&self, cache: &Cache) -> Charge {
        let mut sum = Charge::default();
        for charge in
            self.list.iter().filter(|one| one.is_in_usage(cache)).filter_map(|one| one.charge(cache))
        {
            sum.add_all(charge);
        }
        sum
    }

    pub fn add_neighbours(&mut self, cache: &Cache, preemptor: &Preemptor) {
        let (ledger, rules) = (cache.ledger(), cache.queue(preemptor.queue).preemption);
        let may_borrow = cache.is_fair_sharing() || rules.while_borrowing != Victims::Never;
        let mut below = Vec::new();
        for ours in ledger.path(preemptor.queue) {
            let Some(parent) = ledger[ours].parent else { break };
            if !(may_borrow || preemptor.is_owed(ledger, ours, &preemptor.own)) {
                continue;
            }
            for &theirs in ledger[parent].children.iter().filter(|&&theirs| theirs != ours) {
                below.push(theirs);
                while let Some(owner) = below.pop() {
                    if !ledger[owner].may_be_borrowing() {
                        continue;
                    }
                    below.extend(&ledger[owner].children);
                    if !ledger[owner].is_cohort {
                        self.gather(cache, preemptor, owner, Relation::Neighbour { ours, theirs });
                    }
                }
            }
        }
    }

    pub fn add_preemptible(&mut self, cache: &Cache) {
        let preemptible = &cache.holders().preemptible;
        self.list.retain(|one| !preemptible.contains(&one.workload));
        for &workload in preemptible {
            if let Some(held) = &cache[workload].held {
                self.consider(cache, workload, held.queue, Relation::Preemptible);
            }
        }
    }

    fn gather(&mut self, cache: &Cache, request: &Request, queue: OwnerId, relation: Relation) {
        let (ours, rules) = (&cache[request.workload], cache.queue(request.queue).preemption);
        let policy = if relation == Relation::Own { rules.within_queue } else { rules.reclaim };
        // It would be evicted again for the reservation that its victim then earns.
        if policy == Victims::Never || (ours.preemptible && cache.queue(queue).reserve_after.is_some()) {
            return;
        }
        let by_shares = cache.is_fair_sharing() && relation != Relation::Own;
        let most = if policy == Victims::Any { i32::MAX } else { ours.priority() };
        let held = cache.holders().by_queue[queue].iter().take_while(|held| held.0 <= most);
        let promised = cache.nominations().in_queue(queue).chain(cache.reservations().holder_in(queue));
        for key in held.map(|held| held.1).chain(promised) {
            let theirs = &cache[key];
            let allowed = match policy {
                // Where users take turns, a newer workload that runs has had its turn.
                Victims::LowerOrNewerEqualPriority if cache.user_score(theirs.local, "").is_none() => {
                    ours.turn < theirs.turn
                }
                Victims::Any if relation != Relation::Own => true,
                // A nomination has nothing to lose yet, so between equals the shares decide who starts.
                _ if by_shares && cache.nominations().of(key).is_some() => {
                    ours.priority() >= theirs.priority()
                }
                _ => ours.priority() > theirs.priority(),
            };
            if allowed {
                self.consider(cache, key, queue, relation);
            }
        }
    }

    fn consider(&mut self, cache: &Cache, workload: WorkloadKey, queue: OwnerId, relation: Relation) {
        let candidate = Candidate { workload, queue, relation, position: 0 };
        match cache[workload].held.as_ref().map(|held| (held.allocation.stage, held.outlook)) {
            Some((Stage::Draining(_), outlook)) => self.leaving += usize::from(outlook.leaving),
            Some((Stage::Admitted(at), _)) => {
                let mut min_runtime = cache.queue(queue).min_runtime.unwrap_or_default();
                if cache.is_fair_sharing() && candidate.is_neighbour() {
                    min_runtime = min_runtime.max(cache.config().settings().fair_min_runtime);
                }
                let end = (!min_runtime.is_zero()).then(|| after(at, min_runtime));
                match end.filter(|end| *end > cache.now()) {
                    Some(end) => self.protected_until = self.protected_until.into_iter().chain([end]).min(),
                    None => self.list.push(candidate),
                }
            }
            _ => self.list.push(candidate),
        }
    }

    pub fn sort(&mut self, cache: &Cache, queues: &Queues, wanted: &Charge) {
        let list = &mut self.list;
        let past_usage = |one: &Candidate| Reverse(queues.place_in_line(cache, one.queue, one.workload).0);
        list.sort_by_cached_key(|one| {
            let workload = &cache[one.workload];
            let (group, usage) = match one.relation {
                Relation::Preemptible => (0, None),
                Relation::Neighbour { .. } => (1, None),
                Relation::Own => (2, Some(past_usage(one))),
            };
            let since = workload.held.as_ref().map(|held| held.allocation.since);
            let loss = cache.config().settings().least_loss.then(|| loss(cache, one.workload, wanted));
            (since.is_some(), group, usage, workload.priority(), loss, Reverse((since, workload.turn)))
        });
        // Past usage compares only within a queue, so a neighbour's workloads trade places among themselves.
        let mut places = BTreeMap::<OwnerId, Vec<usize>>::new();
        for (at, one) in list.iter().enumerate() {
            if cache.queue(one.queue).usage_based && one.is_neighbour() && cache[one.workload].held.is_some()
            {
                places.entry(one.queue).or_default().push(at);
            }
        }
        for places in places.into_values() {
            let mut theirs: Vec<_> = places.iter().map(|&at| list[at]).collect();
            theirs.sort_by_key(past_usage);
            places.into_iter().zip(theirs).for_each(|(at, one)| list[at] = one);
        }
        list.iter_mut().zip(0..).for_each(|(one, position)| one.position = position);
    }
}

/// The GPU time that evicting a workload throws away, for each GPU of it that the preemptor can use.
/// By their totals alone, eight old jobs of one GPU would go in place of one young job of eight.
fn loss(cache: &Cache, key: WorkloadKey, wanted: &Charge) -> i128 {
    let gpus = |charge: &Charge| {
        charge.iter().filter(|(cell, _)| cell.resource.is_gpu()).map(|entry| entry.1).sum::<Amount>().millis()
    };
    let held = cache[key].held.as_ref().map_or(0, |held| gpus(&held.charge));
    let unsaved = cache[key].unsaved(cache.config(), cache.now());
    held.saturating_mul(unsaved.num_milliseconds().into()) / held.min(gpus(wanted)).max(1)
}
