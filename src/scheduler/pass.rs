//! One pass: follow up on what has changed, then let the queues take turns, best offer first.

use std::cmp::Reverse;
use std::mem::take;

use super::base::{OwnerId, WorkloadKey, sorted};
use super::cache::Plan;
use super::decisions::UnsentEviction;
use super::offer::{Act, Offer, Offers};
use super::preemption::{Fate, Targets, review_nomination};
use super::queue::{Item, Timer};
use super::{Scheduler, backfill, repair, scale_up};
use crate::model::{Allocation, Blocker, Decision, Eviction, Preemption, Stage, Time, WorkloadId};

/// The steps of one pass. It bounds how long events have to wait.
const STEPS: usize = 4096;
const MOST_DECISIONS: usize = 1024;

impl Scheduler {
    /// Decides what can be decided, up to a fixed amount of work.
    pub fn pass(&mut self, now: Time) -> Vec<Decision> {
        self.cache.set_time(now);
        self.refresh();
        self.ring_timers(now);
        self.follow_limits();
        for key in self.cache.find_broken() {
            self.decisions.push(Decision::Broken { workload: self.id_of(key) });
        }
        if take(&mut self.cache.due().drains) {
            for key in self.cache.all_holders() {
                self.cache[key].drain(self.cache.config()).into_iter().for_each(|why| self.evict(key, why));
            }
        }
        if take(&mut self.cache.due().nodes) {
            self.follow_nodes();
        }
        for _ in 0..STEPS {
            if self.decisions.count() >= MOST_DECISIONS || self.is_paused() || !self.step() {
                break;
            }
            self.follow_limits();
        }
        let mut decisions = self.decisions.send();
        decisions.extend(self.cache.take_estimates());
        decisions
    }

    fn ring_timers(&mut self, now: Time) {
        while let Some((_, key)) = self.cache.next_overdue().filter(|(at, _)| *at <= now) {
            self.cache.revise_allocation(key, |_| {});
        }
        while let Some(timer) = self.queues.pop_timer(now) {
            match timer {
                Timer::Queue(queue) => self.queues.wake_queue(queue),
                Timer::Notice(class) => self.queues.notice_class(class),
                Timer::Budget(payer) => _ = self.cache.due().accounts.insert(payer),
                Timer::Growth => self.cache.consider_growth(),
                Timer::Sample => self.queues.sample_usage(&self.cache),
                Timer::Backoff => self.history.end_backoffs(&mut self.queues, |_, it| it.until <= now),
            }
        }
    }

    /// A node has changed, and with it what could ever start, preempt or reserve.
    fn follow_nodes(&mut self) {
        self.queues.notice_nodes();
        for queue in self.cache.config().queues().ids() {
            let spec = self.cache.queue(queue);
            if spec.preemption != Preemption::default() {
                self.cache.due().freed.insert(queue);
            } else if spec.reserve_after.is_some() || self.cache.ledger().awaits_quota(queue) {
                self.queues.work_queue().add(Item::Queue(queue), None);
            }
        }
        self.cache.forget_denials();
    }

    /// Does the most urgent thing that is due. Returns whether there was one.
    fn step(&mut self) -> bool {
        let Self { cache, queues, explainer, decisions, .. } = self;
        cache.due().retries.drain(..).for_each(|queue| queues.work_queue().add(Item::Queue(queue), None));
        if let Some(queue) = cache.due().freed.pop_first() {
            queues.quota_freed(cache, queue);
            cache.doubt_nominations_beside(queue);
            cache.consider_growth();
        } else if take(&mut cache.due().gangs) {
            self.offer_spare_pods();
        } else if let Some(nodes) = cache.take_grown() {
            queues.room_freed(cache, &nodes);
        } else if !cache.due().nominations.is_empty() {
            self.settle_nominations();
        } else if take(&mut cache.due().placing) {
            self.place_delayed();
        } else if let Some(key) = cache.next_to_review() {
            if !backfill::review_reservation(cache, explainer, key) {
                self.reclassify(key);
            }
            self.queues.wake_workload(key);
        } else if let Some(item) = queues.work_queue().pop() {
            match item {
                Item::Condition(condition) => queues.wake_first(cache, condition),
                Item::Queue(queue) => self.take_turn(queue),
            }
        } else if let Some(queue) = cache.due().taken.pop_first() {
            queues.quota_taken(cache, queue);
        } else if take(&mut cache.due().growth) {
            self.grow_gangs();
        } else if let Some(class) = queues.next_to_notify() {
            queues.notify(class, cache, explainer, decisions);
        } else {
            return false;
        }
        true
    }

    fn settle_nominations(&mut self) {
        let mut keys = Vec::from_iter(take(&mut self.cache.due().nominations));
        keys.retain(|&key| self.cache.nominations().of(key).is_some());
        // Where nominations no longer fit together, the last in line gives way.
        keys.sort_by_cached_key(|&key| Reverse(self.cache[key].turn));
        for key in keys {
            let Some(plan) = self.cache.promise_to(key).cloned() else { continue };
            match review_nomination(&mut self.cache, key, plan) {
                Fate::Lands(_) if self.is_paused() => drop(self.cache.due().nominations.insert(key)),
                Fate::Lands(plan) => self.admit(key, &plan),
                Fate::Stands => {}
                Fate::Lost => self.undo_nomination(key),
            }
        }
    }

    fn place_delayed(&mut self) {
        let keys = Vec::from_iter(self.cache.holders().placing.iter().map(|turn| turn.workload));
        let mut placing =
            Vec::from_iter(keys.into_iter().map(|key| (key, scale_up::choice_of(&mut self.cache, key))));
        // New nodes go to the gang that asked first, so that two gangs do not each get half. Stored times are in seconds.
        placing.sort_by_key(|(key, scaling)| {
            scaling.as_ref().and(self.cache[*key].held.as_ref()).map(|held| held.allocation.since.timestamp())
        });
        for (key, scaling) in placing {
            match repair::place_again(&mut self.cache, key, &[], &[]) {
                Ok(allocation) => {
                    let admission = allocation.admission.clone();
                    self.set_allocation(
                        key,
                        Allocation { stage: Stage::Admitted(self.cache.now()), ..allocation },
                    );
                    self.decisions.place(self.id_of(key), admission);
                }
                Err(_) if let Some(choice) = scaling => {
                    let has_changed = scale_up::keep_room(&mut self.cache, key, &choice);
                    let blocker = Blocker::ScalingUp(Box::new(scale_up::progress(&self.cache, key, &choice)));
                    if has_changed || self.queues.is_news(key, &blocker) {
                        self.queues.tell(&self.cache, key, blocker, &mut self.decisions);
                    }
                }
                Err(blocker) if !self.queues.is_news(key, &blocker) => {}
                Err(blocker) => self.queues.tell(&self.cache, key, blocker, &mut self.decisions),
            }
        }
    }

    /// Whether only its preemption gates keep a waiting workload from preempting, or from having nodes added.
    pub fn waits_at_its_gate(&mut self, id: &WorkloadId) -> bool {
        self.refresh();
        let Some(key) = self.find(id) else { return false };
        let info = &self.cache[key];
        let waits = info.pod_sets.is_gated && info.held.is_none() && info.obstacle.is_none();
        let open_to = self.cache.config().locals()[info.local].open_to.filter(|_| waits && !self.is_paused());
        open_to.is_some_and(|queue| {
            self.queues.first_in(&self.cache, queue).is_none_or(|first| first == key)
                && self.offers(queue).exists_ungated(key)
        })
    }

    fn offers(&mut self, queue: OwnerId) -> Offers<'_> {
        let Self { cache, queues, explainer, history, .. } = self;
        Offers { queue, cache, queues, explainer, history }
    }

    fn take_turn(&mut self, queue: OwnerId) {
        let offer = self.offers(queue).best();
        let awaited = if offer.is_none() { self.offers(queue).awaited() } else { None };
        self.cache.withhold(queue, awaited);
        let Some(offer) = offer else { return };
        if self.queues.work_queue().may_beat(offer.rank) {
            return self.queues.work_queue().add(Item::Queue(queue), Some(offer.rank));
        }
        self.carry_out(offer, queue);
        self.queues.work_queue().add(Item::Queue(queue), None);
    }

    fn carry_out(&mut self, Offer { workload: key, act, .. }: Offer, queue: OwnerId) {
        match act {
            Act::Admit(plan) => self.admit(key, &plan),
            Act::Preempt(targets) => {
                if targets.victims.iter().filter(|victim| self.overturn(victim.0, key, queue)).count() == 0 {
                    self.preempt(key, targets);
                } else if let Ok(afresh) = self.offers(queue).of(key) {
                    // It keeps its turn, or everyone who may preempt would search once more for nothing.
                    self.carry_out(afresh, queue);
                }
            }
            Act::Reserve => {
                let outranked = self.cache.reservations().holder_in(queue);
                if backfill::reserve(&mut self.cache, &mut self.explainer, key, queue) {
                    outranked.into_iter().chain([key]).for_each(|key| self.reclassify(key));
                    // In a strict queue, the others may pass from now on.
                    self.queues.wake_queue(queue);
                    self.queues.notice_queue(queue);
                }
            }
        }
    }

    fn admit(&mut self, key: WorkloadKey, plan: &Plan) {
        let (now, admission) = (self.cache.now(), plan.admission(&self.cache, key));
        let checks = sorted(plan.choice.checks(self.cache.queue(plan.queue)).cloned());
        let stage = Stage::first(&admission, &checks, now);
        self.set_allocation(
            key,
            Allocation { admission: admission.clone(), since: now, stage, leaving: Vec::new() },
        );
        self.queues.count_admission(&self.cache, key);
        self.admissions_left = self.admissions_left.map(|left| left.saturating_sub(1));
        let borrowing = self.is_borrowing(self.cache.workloads().key(key));
        self.decisions.push(Decision::Admit { workload: self.id_of(key), admission, checks, borrowing });
    }

    fn evict(&mut self, key: WorkloadKey, why: Eviction) {
        let stage = Stage::Draining(self.cache[key].stop_time(self.cache.config(), self.cache.now()));
        self.cache.revise_allocation(key, |allocation| allocation.stage = stage);
        self.decisions.push(Decision::Evict { workload: self.id_of(key), why });
    }

    fn preempt(
        &mut self,
        key: WorkloadKey,
        Targets { victims, shrinks, already_leaving, plan, .. }: Targets,
    ) {
        let mut stopping = already_leaving + shrinks.len();
        shrinks.into_iter().for_each(|(gang, pods)| self.shrink(gang, pods, key));
        for (victim, reason) in victims {
            if self.cache.reservations().of(victim).is_none() {
                self.history.count(victim, self.cache.ledger()[plan.queue].root);
            }
            match self.cache[victim].held.as_ref().map(|held| held.allocation.stage) {
                Some(_) if self.decisions.retract_admission(&self.id_of(victim)) => self.requeue(victim),
                Some(stage_before) => {
                    self.evict(victim, Eviction::Preempted { by: self.id_of(key), reason });
                    self.decisions.note_eviction(UnsentEviction { victim, by: key, stage_before });
                    stopping += 1;
                }
                None => {
                    self.decisions.pass_on_evictions(victim, key, self.cache.workloads());
                    self.give_up_promises(victim);
                }
            }
        }
        self.give_up_promises(key);
        let start = backfill::start_after_notices(&self.cache, &plan);
        self.cache.nominate(key, plan, stopping.max(1), start);
        self.reclassify(key);
    }

    /// If `taker` would take a nomination of another queue whose evictions are unsent, undoes that nomination
    /// and returns true. Both then plan again.
    fn overturn(&mut self, loser: WorkloadKey, taker: WorkloadKey, queue: OwnerId) -> bool {
        let is_elsewhere =
            self.cache.nominations().of(loser).is_some_and(|theirs| theirs.plan.queue != queue);
        let Some(evictions) = self.decisions.evictions_for(loser).filter(|_| is_elsewhere) else {
            return false;
        };
        self.queues.set_timer(self.history.back_off(evictions, taker, self.cache.now()), Timer::Backoff);
        self.undo_nomination(loser);
        true
    }

    /// Those of its victims stay whose evictions are still unsent.
    pub(super) fn undo_nomination(&mut self, key: WorkloadKey) {
        for eviction in self.decisions.retract_evictions(key, self.cache.workloads()) {
            self.history.uncount(eviction.victim);
            self.cache
                .revise_allocation(eviction.victim, |allocation| allocation.stage = eviction.stage_before);
            let queue = self.cache[eviction.victim].held.as_ref().map(|held| held.queue);
            self.cache.due().taken.extend(queue);
        }
        self.give_up_promises(key);
    }

    pub(super) fn id_of(&self, key: WorkloadKey) -> WorkloadId {
        self.cache.workloads().key(key).clone()
    }
}
