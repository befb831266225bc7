//! Chooses victims against quota and nodes together. Nothing is evicted here: the result is a plan.
//!
//! Candidates are lifted in order until the whole gang fits. Then every one that is not needed is put
//! back. A nomination or a reservation is treated like the workload that it will become, and is taken
//! before anything that runs.

mod candidates;
mod history;
mod preemptor;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use self::candidates::Candidates;
pub use self::history::{Backoff, History};
use self::preemptor::{Candidate, KnownShares, Preemptor, Relation};
use crate::model::{Amount, FairStrategy, Name, PreemptionReason, Victims};
use crate::scheduler::base::{Cell, Charge, OwnerId, Tense, View, WorkloadKey};
use crate::scheduler::cache::{Cache, Ledgers, Plan, Request, Trial};
use crate::scheduler::explain::Explainer;
use crate::scheduler::placement::{GangSlots, Placer};
use crate::scheduler::queue::{Conditions, Queues, Rank, Timer, WakeCondition};

pub struct Targets {
    pub victims: Vec<(WorkloadKey, PreemptionReason)>,
    /// The elastic gangs that give up pods, and the node of each pod.
    pub shrinks: BTreeMap<WorkloadKey, Vec<Option<Name>>>,
    /// If it needs no victims, how many workloads that are leaving already it waits for.
    pub already_leaving: usize,
    pub plan: Plan,
    pub rank: Rank,
}

/// If it finds none, `conditions` gains what could change that, other than a plain fit.
pub fn find_targets(
    request: &Request,
    cache: &mut Cache,
    explainer: &mut Explainer,
    queues: &mut Queues,
    history: &History,
    conditions: &mut Conditions,
) -> Option<Targets> {
    let Request { workload, queue, choice, .. } = *request;
    if !choice.pod_sets.may_preempt {
        return None;
    }
    let mut candidates = Candidates::in_own_queue(cache, request);
    let mut preemptor = Preemptor::new(request, candidates.charge(cache));
    let may_leave_queue = !history.stays_in_queue(workload);
    let evicts_preemptible =
        may_leave_queue && request.view.own.is_some() && !cache.holders().preemptible.is_empty();
    if may_leave_queue {
        preemptor.find_uncontested(cache, conditions);
    }
    let reaches_out = may_leave_queue && preemptor.may_reach_out(cache, conditions);
    // Simple sums may show that a search is hopeless.
    let has_own = !candidates.list.is_empty() || candidates.leaving > 0;
    let is_hopeful =
        (reaches_out || evicts_preemptible || (has_own && preemptor.own_may_suffice(cache, conditions)))
            && explainer.could_ever_fit(cache, queue, choice);
    if is_hopeful {
        preemptor.find_lack(cache);
        if reaches_out {
            candidates.add_neighbours(cache, &preemptor);
            preemptor.find_scarce(cache, &candidates.list, conditions);
        }
        if evicts_preemptible {
            candidates.add_preemptible(cache);
        }
    }
    candidates.protected_until.into_iter().for_each(|at| queues.set_timer(at, Timer::Queue(queue)));
    if !is_hopeful {
        return None;
    }
    let is_ruled_out = history.rules_out(workload);
    candidates.list.retain(|one| preemptor.gains_from(cache, one) && !is_ruled_out(one.workload));
    let usage = WakeCondition::Usage(cache.ledger()[queue].root);
    if preemptor.lacks_room && !may_make_room(cache, &preemptor, &candidates.list) {
        conditions.push(usage);
        preemptor.await_room(cache, conditions);
        return None;
    }
    candidates.sort(cache, queues, &choice.charge);
    let in_one_cluster = victims_in_one_cluster(cache, &preemptor, &candidates.list);
    match in_one_cluster.map_or_else(|| find_victims(cache, &preemptor, candidates.list), Ok) {
        Ok(targets) if !targets.victims.is_empty() => return Some(targets),
        Ok(targets) if candidates.leaving > 0 => {
            return Some(Targets { already_leaving: candidates.leaving, ..targets });
        }
        // What it needs is coming free by itself, and it has no more right to that than others.
        Ok(_) => conditions.extend([usage, WakeCondition::loss_of_room(request)]),
        Err(Failure::Quota) if !preemptor.lacks_room => conditions.push(usage),
        Err(_) => {
            conditions.push(usage);
            preemptor.await_room(cache, conditions);
        }
    }
    None
}

/// In a full cluster most searches would fail for lack of room, and sums tell that.
fn may_make_room(cache: &mut Cache, preemptor: &Preemptor, candidates: &[Candidate]) -> bool {
    let trial = watched_trial(cache, preemptor);
    let possible = candidates.iter().filter(|one| preemptor.may_get_grounds(&trial, one));
    let (keys, view) =
        (Vec::from_iter(possible.map(|one| one.workload)), View { as_reserved: true, ..preemptor.view });
    trial.may_gain_room(keys.iter().copied())
        && preemptor.parts.iter().all(|part| trial.may_gain_domain(part, view, keys.iter().copied()))
}

fn watched_trial<'a>(cache: &'a mut Cache, preemptor: &Preemptor) -> Trial<'a> {
    let mut trial = cache.trial();
    if preemptor.lacks_room {
        // Its own reservation lets it ignore younger ones.
        trial.watch(preemptor.parts, View { as_reserved: true, ..preemptor.view });
    }
    trial
}

/// What has become of a nomination.
pub enum Fate {
    /// Its gang fits now.
    Lands(Plan),
    Stands,
    /// It would not fit later, as when a victim will not stop or a node is lost.
    Lost,
}

pub fn review_nomination(cache: &mut Cache, key: WorkloadKey, plan: Plan) -> Fate {
    if !cache.is_current(key, &plan) {
        return Fate::Lost;
    }
    let mut trial = cache.trial();
    trial.lift(key, Ledgers::BOTH);
    if !plan.holds(&trial, View::exempt(Tense::Later)) {
        return Fate::Lost;
    }
    let (request, free) = (Request::new(&trial, key, plan.queue, &plan.choice), View::exempt(Tense::Both));
    let has_quota = request.in_view(free).shortage(&trial).is_none();
    if has_quota && plan.holds(&trial, free) {
        return Fate::Lands(plan);
    }
    if has_quota && let Some(slots) = request.fit(&trial) {
        return Fate::Lands(request.plan(slots));
    }
    drop(trial);
    cache.set_has_quota(key, has_quota);
    Fate::Stands
}

/// How often a search starts over without a victim that turned out to have a right to stay.
const RETRIES: usize = 8;

enum Failure {
    Quota,
    Room,
    /// There would be too few slots even with every candidate gone.
    Hopeless,
    /// It would fit, but this victim would then be entitled to come straight back.
    Unjust(WorkloadKey),
}

/// A gang runs in one worker cluster, so what its victims free is of most use if they are all in one.
fn victims_in_one_cluster(
    cache: &mut Cache,
    preemptor: &Preemptor,
    candidates: &[Candidate],
) -> Option<Targets> {
    let clusters: BTreeSet<Name> =
        candidates.iter().filter_map(|one| cache[one.workload].cluster.clone()).collect();
    let found = clusters.into_iter().filter_map(|cluster| {
        let is_there =
            |one: &&Candidate| cache[one.workload].cluster.as_ref().is_none_or(|it| *it == cluster);
        let there = candidates.iter().filter(is_there).copied().collect();
        find_victims(cache, preemptor, there).ok()
    });
    found.min_by_key(|targets| {
        candidates.iter().rposition(|one| targets.victims.iter().any(|(victim, _)| *victim == one.workload))
    })
}

fn find_victims(cache: &mut Cache, preemptor: &Preemptor, mut candidates: Vec<Candidate>) -> Outcome {
    // A neighbour stops borrowing after a few evictions, which may not have been on the right nodes, and with
    // fair sharing it may lose its larger share to a victim that is too small. So the second search lifts all
    // that could go first, and checks the rights after.
    let searches_twice =
        (preemptor.lacks_room || cache.is_fair_sharing()) && candidates.iter().any(Candidate::is_neighbour);
    let mut failure = Failure::Quota;
    for lenient in [false].into_iter().chain(searches_twice.then_some(true)) {
        for _ in 0..RETRIES {
            failure = match Search::new(cache, preemptor).run(&candidates, lenient) {
                settled @ (Ok(_) | Err(Failure::Hopeless)) => return settled,
                Err(failure) => failure,
            };
            let Failure::Unjust(spared) = failure else { break };
            candidates.retain(|candidate| candidate.workload != spared);
        }
    }
    Err(failure)
}

type Outcome = Result<Targets, Failure>;
type Lines = BTreeMap<Option<OwnerId>, VecDeque<Candidate>>;

struct Search<'a> {
    trial: Trial<'a>,
    preemptor: &'a Preemptor<'a>,
    ledgers: Ledgers,
    lifted: Vec<(Candidate, PreemptionReason)>,
    /// What may still be freed in the preemptor's own queue.
    own_left: Charge,
    /// The last placement found.
    slots: Option<GangSlots>,
}

impl<'a> Search<'a> {
    fn new(cache: &'a mut Cache, preemptor: &'a Preemptor<'a>) -> Self {
        let trial = watched_trial(cache, preemptor);
        let ledgers = Ledgers { quota: true, room: preemptor.lacks_room };
        Self { trial, preemptor, ledgers, lifted: Vec::new(), own_left: preemptor.own.clone(), slots: None }
    }

    fn run(mut self, candidates: &[Candidate], lenient: bool) -> Outcome {
        let fits =
            self.fits() || if lenient { self.lift_all(candidates) } else { self.lift_in_order(candidates) };
        if !fits && self.lifted.len() == candidates.len() && !self.trial.may_have_room() {
            return Err(Failure::Hopeless);
        } else if !fits {
            return Err(self.preemptor.shortage(&self.trial).map_or(Failure::Room, |_| Failure::Quota));
        }
        while self.put_back_the_needless() {}
        self.check_rights()?;
        Ok(Targets {
            victims: self.lifted.iter().map(|(victim, reason)| (victim.workload, *reason)).collect(),
            shrinks: BTreeMap::new(),
            already_leaving: 0,
            plan: self.preemptor.plan(self.slots.take().ok_or(Failure::Room)?),
            rank: Rank::of(&self.trial, self.preemptor),
        })
    }

    fn strategies(&self) -> impl Iterator<Item = Option<FairStrategy>> {
        let listed = self.trial.config().settings().fair_sharing.as_deref().unwrap_or_default();
        listed.iter().copied().map(Some).chain(listed.is_empty().then_some(None))
    }

    fn any_grounds(
        &self,
        it: &Candidate,
        freed: &Charge,
        memo: &mut KnownShares,
    ) -> Option<PreemptionReason> {
        self.strategies().find_map(|rule| self.preemptor.grounds(&self.trial, it, freed, rule, memo))
    }

    fn lift_in_order(&mut self, candidates: &[Candidate]) -> bool {
        let mut rest = candidates.to_vec();
        for strategy in Vec::from_iter(self.strategies()) {
            let (mut lines, mut shares) = (Lines::new(), KnownShares::default());
            for one in rest.drain(..) {
                // With fair sharing, each queue's running workloads are a line of their own.
                let by_share = self.trial.is_fair_sharing()
                    && one.relation != Relation::Preemptible
                    && self.trial[one.workload].held.is_some();
                lines.entry(by_share.then_some(one.queue)).or_default().push_back(one);
            }
            while let Some(candidate) = self.next(&mut lines, &mut shares) {
                match self.preemptor.grounds(&self.trial, &candidate, &self.own_left, strategy, &mut shares) {
                    Some(reason) if self.lift(candidate, reason) => return true,
                    Some(_) => shares.clear(),
                    None => rest.push(candidate),
                }
            }
        }
        false
    }

    fn lift_all(&mut self, candidates: &[Candidate]) -> bool {
        let candidates = candidates.iter().filter(|one| !would_reclaim_in_turn(&self.trial, one));
        let (freed, known) = (&self.own_left, &mut KnownShares::default());
        let grounded = candidates.filter_map(|one| Some((*one, self.any_grounds(one, freed, known)?)));
        let grounded = Vec::from_iter(grounded);
        self.trial.may_gain_room(grounded.iter().map(|(one, _)| one.workload))
            && grounded.into_iter().any(|(candidate, reason)| self.lift(candidate, reason))
    }

    /// The first of the common line, or else of the queue that following the highest share down
    /// from the root leads to. Among equal shares, the order of the candidates decides.
    fn next(&self, lines: &mut Lines, known: &mut KnownShares) -> Option<Candidate> {
        if let Some(first) = lines.get_mut(&None).and_then(VecDeque::pop_front) {
            return Some(first);
        }
        let ledger = self.trial.ledger();
        let mut share = |owner| self.preemptor.share_of(ledger, owner, known);
        let mut standing =
            |one: &Candidate| (ledger.shares_down_to(one.queue, &mut share), Reverse(one.position));
        lines.values_mut().max_by_key(|line| line.front().map(&mut standing))?.pop_front()
    }

    /// Returns whether the gang fits now.
    fn lift(&mut self, candidate: Candidate, reason: PreemptionReason) -> bool {
        if candidate.relation == Relation::Own && candidate.is_in_usage(&self.trial) {
            candidate.charge(&self.trial).into_iter().for_each(|charge| self.own_left.subtract(charge));
        }
        self.trial.lift(candidate.workload, self.ledgers);
        self.lifted.push((candidate, reason));
        self.fits()
    }

    fn fits(&mut self) -> bool {
        let (trial, preemptor) = (&self.trial, self.preemptor);
        if !trial.may_have_room() || !self.reclaims_only_what_it_is_owed() {
            return false;
        }
        let placer = Placer::new(trial.nodes(), &preemptor.choice.parts, preemptor.view);
        let placed = self.slots.as_ref().is_some_and(|slots| !preemptor.lacks_room || placer.holds(slots));
        if placed && preemptor.view.own.is_none() {
            return preemptor.has_quota(trial);
        }
        preemptor.fit(trial).map(|slots| self.slots = Some(slots)).is_some()
    }

    fn reclaims_only_what_it_is_owed(&self) -> bool {
        let (mut checked, ledger) = (None, self.trial.ledger());
        self.lifted.iter().all(|(victim, reason)| match (victim.relation, reason) {
            (Relation::Neighbour { ours, .. }, PreemptionReason::InCohortReclamation) => {
                checked.replace(ours) == Some(ours)
                    || self.preemptor.is_owed(ledger, ours, &Charge::default())
            }
            _ => true,
        })
    }

    /// Returns whether any was put back, after which others may be needless too.
    fn put_back_the_needless(&mut self) -> bool {
        let before = self.lifted.len();
        for at in (0..before).rev() {
            let victim = self.lifted.remove(at);
            self.trial.put_back(victim.0.workload);
            if !self.fits() {
                self.trial.lift(victim.0.workload, self.ledgers);
                self.lifted.insert(at, victim);
            }
        }
        self.lifted.len() < before
    }

    /// An owed workload may evict for as long as the neighbour borrows. Any other needs grounds
    /// against each victim with all the others gone, or that one would come back and preempt it.
    fn check_rights(&mut self) -> Result<(), Failure> {
        let mut reclaimed = Vec::new();
        for at in (0..self.lifted.len()).rev() {
            let victim @ Candidate { workload, relation: Relation::Neighbour { .. }, .. } = self.lifted[at].0
            else {
                continue;
            };
            self.trial.put_back(workload);
            let grounds = self.any_grounds(&victim, &Charge::default(), &mut KnownShares::default());
            let reason = grounds.ok_or(Failure::Unjust(workload))?;
            self.lifted[at].1 = reason;
            match reason {
                PreemptionReason::InCohortReclamation => reclaimed.push(workload),
                _ => self.trial.lift(workload, self.ledgers),
            }
        }
        reclaimed.into_iter().for_each(|key| self.trial.lift(key, self.ledgers));
        Ok(())
    }
}

/// Whether a neighbour's workload is within its queue's quota but for lower priorities, which it
/// may evict. It would then be owed its place, and two such workloads would evict each other.
fn would_reclaim_in_turn(cache: &Cache, candidate: &Candidate) -> bool {
    let (queue, workload) = (candidate.queue, &cache[candidate.workload]);
    let rules = cache.queue(queue).preemption;
    let within = |(cell, _): (Cell, Amount)| {
        let lower = cache.holders().by_queue[queue].iter().take_while(|held| held.0 < workload.priority());
        let staying =
            lower.filter_map(|held| cache[held.1].held.as_ref()).filter(|held| !held.outlook.leaving);
        let freed: Amount = staying.map(|held| held.charge.get(cell)).sum();
        !cache.ledger()[queue].borrows(cell, Amount::ZERO - freed)
    };
    candidate.is_neighbour()
        && ![rules.within_queue, rules.reclaim].contains(&Victims::Never)
        && workload.held.as_ref().is_some_and(|held| held.charge.iter().all(within))
}
