//! Makes room for a waiting workload out of spare pods, and evicts only for what those cannot give.
//!
//! Whatever the preemption policies, a spare pod gives way to every workload of its own queue, and to
//! one that is within its nominal quota for as long as the pod's queue borrows. All such pods are
//! lifted, victims are sought if that is not enough, and then every pod that is not needed is put back.

use std::collections::BTreeMap;

use crate::model::{Amount, PreemptionReason};
use crate::scheduler::base::{NodeId, OwnerId, Tense, View, WorkloadKey};
use crate::scheduler::cache::{Cache, Ledgers, Request, Trial};
use crate::scheduler::explain::Explainer;
use crate::scheduler::placement::{GangSlots, Placer};
use crate::scheduler::preemption::{self, History, Targets};
use crate::scheduler::queue::{Conditions, Queues, Rank, WakeCondition};

/// If it finds none, `conditions` gains what could change that, other than a plain fit.
pub fn find_targets(
    request: &Request,
    cache: &mut Cache,
    explainer: &mut Explainer,
    queues: &mut Queues,
    history: &History,
    conditions: &mut Conditions,
) -> Option<Targets> {
    let mut evict = |cache: &mut Cache, conditions: &mut Conditions| {
        preemption::find_targets(request, cache, explainer, queues, history, conditions)
    };
    if cache.gangs().all(|(_, gang)| gang.spare.is_empty() && gang.leaving.is_empty()) {
        return evict(cache, conditions);
    }
    let mut search = Search::new(cache, request);
    let gangs = search.gangs_in_tree();
    if !gangs.is_empty() {
        let root = search.trial.ledger()[request.queue].root;
        conditions.extend([WakeCondition::Usage(root), WakeCondition::Nodes, WakeCondition::Taken]);
    }
    let is_shrinking = |&key: &WorkloadKey| {
        search.trial.gang(key).is_some_and(|gang| !gang.leaving.is_empty())
            && search.parting(key).is_none_or(|(ours, _)| search.is_owed(ours))
    };
    let shrinking = gangs.iter().copied().filter(is_shrinking).count();
    if !gangs.is_empty() && search.fits() {
        // What it needs is coming free. It has a right to that only if it could have freed it.
        if shrinking > 0 {
            return search.targets(shrinking);
        }
        drop(search);
        return evict(cache, conditions);
    }
    gangs.into_iter().for_each(|key| search.lift_spare_pods(key));
    if search.pods.is_empty() || !search.fits() {
        // Conditions that were worked out with pods lifted need not be true of the real ledgers.
        let conditions = if search.pods.is_empty() { conditions } else { &mut Conditions::new() };
        let targets = search.trial.nested(|cache| evict(cache, conditions))?;
        if search.pods.is_empty() && targets.victims.iter().all(|it| search.trial.gang(it.0).is_none()) {
            return Some(targets);
        }
        search.take(targets);
    }
    while search.put_back_the_needless() {}
    search.targets(0)
}

#[derive(Clone, Copy)]
struct SparePod {
    gang: WorkloadKey,
    node: Option<NodeId>,
    /// For a pod that is reclaimed, the branch up to which the request must be within a nominal quota.
    owed_to: Option<OwnerId>,
}

struct Search<'a> {
    trial: Trial<'a>,
    request: Request<'a>,
    /// In the order in which they were lifted.
    pods: Vec<SparePod>,
    victims: Vec<(WorkloadKey, PreemptionReason)>,
    /// The last placement found.
    slots: Option<GangSlots>,
}

impl<'a> Search<'a> {
    fn new(cache: &'a mut Cache, request: &Request<'a>) -> Self {
        // A nomination does not know when it will start, so it passes no reservation.
        let request = request.in_view(View { tense: Tense::Later, stay: View::FOR_EVER, ..request.view });
        Self { trial: cache.trial(), request, pods: Vec::new(), victims: Vec::new(), slots: None }
    }

    fn queue_of(&self, key: WorkloadKey) -> Option<OwnerId> {
        let held = self.trial[key].held.as_ref().map(|held| held.queue);
        held.or_else(|| Some(self.trial.promise_to(key)?.queue))
    }

    /// Those of its own queue come first, and among the rest the last in line.
    fn gangs_in_tree(&self) -> Vec<WorkloadKey> {
        let (cache, own) = (&self.trial, self.request.queue);
        let in_tree = |queue| cache.ledger()[queue].root == cache.ledger()[own].root;
        let gangs = cache.gangs().filter(|(_, gang)| !(gang.spare.is_empty() && gang.leaving.is_empty()));
        let mut keys =
            Vec::from_iter(gangs.map(|it| it.0).filter(|&key| self.queue_of(key).is_some_and(in_tree)));
        keys.sort_by_key(|&key| (self.queue_of(key) != Some(own), std::cmp::Reverse(cache[key].turn)));
        keys
    }

    /// The branches, ours and theirs, at which the paths of the two queues part.
    fn parting(&self, key: WorkloadKey) -> Option<(OwnerId, OwnerId)> {
        let (ledger, queue) = (self.trial.ledger(), self.queue_of(key)?);
        ledger.branches(self.request.queue).find_map(|ours| {
            let is_sibling =
                |&theirs: &OwnerId| theirs != ours && ledger[theirs].parent == ledger[ours].parent;
            Some((ours, ledger.branches(queue).find(is_sibling)?))
        })
    }

    /// Whether the request is within the nominal quota of its queue, or of a cohort up to `top`.
    fn is_owed(&self, top: OwnerId) -> bool {
        let (ledger, Request { queue, choice, .. }) = (self.trial.ledger(), self.request);
        ledger.path_to(queue, top).any(|owner| {
            let exceeds =
                |(cell, amount)| ledger[owner].borrows(cell, ledger.reaching(queue, owner, cell, amount));
            !choice.charge.iter().any(exceeds)
        })
    }

    fn is_borrowed(&self, key: WorkloadKey, theirs: OwnerId) -> bool {
        let (Some(gang), Some(queue)) = (self.trial.gang(key), self.queue_of(key)) else { return false };
        let ledger = self.trial.ledger();
        let borrows =
            |cell| ledger.path_to(queue, theirs).all(|owner| ledger[owner].borrows(cell, Amount::ZERO));
        gang.each.iter().any(|(cell, _)| borrows(cell))
    }

    fn lift_spare_pods(&mut self, key: WorkloadKey) {
        let parting = self.parting(key);
        while parting.is_none_or(|(ours, theirs)| self.is_owed(ours) && self.is_borrowed(key, theirs))
            && self.lift_last_pod(key, parting.map(|(ours, _)| ours))
        {}
    }

    /// Returns whether there was one.
    fn lift_last_pod(&mut self, gang: WorkloadKey, owed_to: Option<OwnerId>) -> bool {
        let Some(&node) = self.trial.gang(gang).and_then(|it| it.spare.last()) else { return false };
        self.trial.lift_pod(gang, node);
        self.pods.push(SparePod { gang, node, owed_to });
        true
    }

    fn owed_to(&self, (victim, reason): (WorkloadKey, PreemptionReason)) -> Option<OwnerId> {
        self.parting(victim).filter(|_| reason == PreemptionReason::InCohortReclamation).map(|it| it.0)
    }

    /// Takes these victims too, but for the gangs whose spare pods are enough.
    fn take(&mut self, Targets { victims, plan, .. }: Targets) {
        victims.iter().for_each(|victim| self.trial.lift(victim.0, Ledgers::BOTH));
        (self.victims, self.slots) = (victims, Some(plan.slots));
        for at in (0..self.victims.len()).rev() {
            let victim @ (key, _) = self.victims[at];
            if self.trial.gang(key).is_none_or(|gang| gang.spare.is_empty()) {
                continue;
            }
            self.victims.remove(at);
            self.trial.put_back(key);
            let owed_to = self.owed_to(victim);
            while self.lift_last_pod(key, owed_to) {}
            if !self.fits() {
                self.trial.lift(key, Ledgers::BOTH);
                self.victims.insert(at, victim);
            }
        }
        self.pods.retain(|pod| self.victims.iter().all(|victim| victim.0 != pod.gang));
    }

    fn fits(&mut self) -> bool {
        let of_victims = self.victims.iter().filter_map(|&victim| self.owed_to(victim));
        let mut tops: Vec<_> = self.pods.iter().filter_map(|pod| pod.owed_to).chain(of_victims).collect();
        tops.dedup();
        if !tops.into_iter().all(|top| self.is_owed(top)) {
            return false;
        }
        let (trial, request) = (&self.trial, &self.request);
        let placer = Placer::new(trial.nodes(), request.parts, request.view);
        if request.view.own.is_none() && self.slots.as_ref().is_some_and(|slots| placer.holds(slots)) {
            return request.has_quota(trial);
        }
        request.fit(trial).map(|slots| self.slots = Some(slots)).is_some()
    }

    /// Borrowers go before its own queue's gangs, and high ranks before low. Returns whether any pod was
    /// put back, after which others may be needless too.
    fn put_back_the_needless(&mut self) -> bool {
        let before = self.pods.len();
        self.pods.sort_by_key(|pod| pod.owed_to.is_none());
        for at in (0..before).rev() {
            let pod = self.pods.remove(at);
            self.trial.put_back_pod(pod.gang, pod.node);
            if !self.fits() {
                self.trial.lift_pod(pod.gang, pod.node);
                self.pods.insert(at, pod);
            }
        }
        self.pods.len() < before
    }

    fn targets(mut self, already_leaving: usize) -> Option<Targets> {
        let mut shrinks = BTreeMap::<_, Vec<_>>::new();
        for pod in &self.pods {
            shrinks
                .entry(pod.gang)
                .or_default()
                .push(pod.node.map(|node| self.trial.nodes().key(node).clone()));
        }
        let (plan, rank) = (self.request.plan(self.slots.take()?), Rank::of(&self.trial, &self.request));
        Some(Targets { victims: self.victims, shrinks, already_leaving, plan, rank })
    }
}
