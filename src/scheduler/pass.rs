//! One pass: follow up on what has changed, then let the queues take turns, best offer first.

use std::collections::BTreeSet;
use std::mem::take;

use super::Scheduler;
use super::offer::{Act, Offer};
use super::order::Item;
use super::table::{ClassId, JobId, OwnerId};
use crate::model::{Decision, Strategy, Time};

/// The steps of one pass. It bounds how long events have to wait.
const STEPS: usize = 4096;
const MOST_DECISIONS: usize = 1024;

/// What has changed and has not been followed up.
#[derive(Default)]
pub struct Due {
    /// Queues whose usage has fallen.
    pub freed: BTreeSet<OwnerId>,
    /// Queues whose usage has risen.
    pub taken: BTreeSet<OwnerId>,
    /// Classes whose members may have a new blocker to hear of.
    pub notices: BTreeSet<ClassId>,
    /// Workloads whose nominations may have broken, or may land.
    pub nominations: BTreeSet<JobId>,
    pub nodes: bool,
    pub drains: bool,
    pub placing: bool,
}

/// A timer may outlive its subject, whose index is then reused. Looking again does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// A possible victim's minimum run time is over, or a reservation is earned.
    Queue(OwnerId),
    /// A draining workload should have left long ago.
    Overdue(JobId),
    Notice(ClassId),
    Sample,
    Setbacks,
}

impl Scheduler {
    /// Decides what can be decided, up to a fixed amount of work.
    pub fn pass(&mut self, now: Time) -> Vec<Decision> {
        self.now = now;
        self.refresh();
        self.ring_timers();
        self.find_broken_slots();
        if take(&mut self.due.drains) {
            self.drain_stopped_queues();
        }
        if take(&mut self.due.nodes) {
            self.notice_nodes();
        }
        for _ in 0..STEPS {
            if self.decisions.len() >= MOST_DECISIONS || !self.step() {
                break;
            }
        }
        self.announce_estimates();
        self.unsent = Default::default();
        take(&mut self.decisions)
    }

    /// Whether another pass would do more, with no new event and at the same time.
    pub fn is_busy(&self) -> bool {
        let Due { freed, taken, notices, nodes, drains, nominations, placing } = &self.due;
        self.config.stale
            || self.terms.is_outdated()
            || *nodes
            || *drains
            || *placing
            || !(freed.is_empty() && taken.is_empty() && notices.is_empty() && nominations.is_empty())
            || !(self.room.grown.is_empty() && self.room.disturbed.is_empty())
            || !self.work_queue.is_empty()
            || self.reservations.needs_review()
    }

    /// When a pass is next needed even if no event comes.
    pub fn next_wake(&self) -> Option<Time> {
        self.timers.first().map(|timer| timer.0)
    }

    fn ring_timers(&mut self) {
        while self.next_wake().is_some_and(|at| at <= self.now)
            && let Some((_, timer)) = self.timers.pop_first()
        {
            match timer {
                Timer::Queue(queue) => self.wake_queue(queue),
                Timer::Overdue(job) if self.jobs.get(job).is_some() => self.revise(job, |_| {}),
                Timer::Notice(class) if self.classes.get(class).is_some() => self.due.notices.extend([class]),
                Timer::Setbacks => {
                    let now = self.now;
                    self.forget_setbacks(|_, setbacks| setbacks.until <= now);
                }
                Timer::Sample => self.sample_usage(),
                _ => {}
            }
        }
    }

    /// Does the most urgent thing that is due. Returns whether there was one.
    fn step(&mut self) -> bool {
        if let Some(queue) = self.due.freed.pop_first() {
            self.quota_freed(queue);
            self.doubt_nominations_beside(queue);
        } else if !self.room.grown.is_empty() {
            self.room_freed();
        } else if !self.due.nominations.is_empty() {
            self.settle_nominations();
        } else if take(&mut self.due.placing) {
            self.place_delayed();
        } else if self.reservations.needs_review() {
            self.review_next_reservation();
        } else if let Some(item) = self.work_queue.pop() {
            match item {
                Item::WakeCondition(condition) => self.let_one_out(condition),
                Item::Queue(queue) => self.take_turn(queue),
            }
        } else if let Some(queue) = self.due.taken.pop_first() {
            if self.queues.get(queue).is_some() {
                self.quota_taken(queue);
            }
        } else if let Some(class) = self.due.notices.pop_first() {
            self.notify(class);
        } else {
            return false;
        }
        true
    }

    fn take_turn(&mut self, queue: OwnerId) {
        let offer = self.best_offer(queue);
        self.review_lending(queue, offer.is_none());
        let Some(offer) = offer else { return };
        if self.work_queue.may_beat(offer.rank) {
            return self.work_queue.add(Item::Queue(queue), Some(offer.rank));
        }
        self.carry_out(offer, queue);
        self.work_queue.add(Item::Queue(queue), None);
    }

    fn carry_out(&mut self, Offer { job, act, .. }: Offer, queue: OwnerId) {
        match act {
            Act::Admit(plan) => self.admit(job, &plan),
            Act::Preempt(plan, victims) => {
                if victims.chosen.iter().filter(|victim| self.overturn(victim.0, job, queue)).count() == 0 {
                    self.preempt(job, plan, victims);
                } else if let Ok(afresh) = self.offer(job, queue) {
                    // It keeps its turn, or everyone who may preempt would search once more for nothing.
                    self.carry_out(afresh, queue);
                }
            }
            Act::Reserve => self.reserve(job, queue),
        }
    }

    /// What the first workload of the line that can do anything would do. Those before it are parked.
    fn best_offer(&mut self, queue: OwnerId) -> Option<Offer> {
        let spec = &self.queues[queue].spec;
        let (mut strict, mut may_reserve) =
            (spec.strategy == Strategy::StrictFifo, spec.reserve_after.is_some());
        let mut best: Option<Offer> = None;
        for class in self.line_of(queue) {
            let head = self.classes[class].head()?.job;
            let ahead =
                |offer: &Offer| self.place_in_line(queue, offer.job) < self.place_in_line(queue, head);
            if best.as_ref().is_some_and(ahead) {
                break;
            }
            let tried =
                (!self.nominations.contains_key(&head) && self.rouse(class)).then(|| self.offer(head, queue));
            let refusal = match tried {
                Some(Ok(offer)) => return Some(offer),
                Some(Err(refusal)) => Some(refusal),
                None => None,
            };
            if may_reserve && let Some(offer) = self.bid_for_reservation(head, queue, &mut may_reserve) {
                return Some(offer);
            }
            // Passing the holder of a reservation is what the reservation is for.
            strict &= self.reservations.of(head).is_none();
            if let Some(mut refusal) = refusal {
                match (!strict).then(|| self.backfill(class, queue, &mut refusal)).flatten() {
                    Some(offer) => {
                        best = best
                            .into_iter()
                            .chain([offer])
                            .min_by_key(|offer| self.place_in_line(queue, offer.job));
                    }
                    None => self.park(class, refusal.rank, &refusal.conditions),
                }
            }
            if strict {
                self.notice_head(class);
                break;
            }
        }
        best
    }
}
