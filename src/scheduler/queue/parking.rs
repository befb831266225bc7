//! Parks the classes that do not fit, and wakes them when what they wait for may have come.
//!
//! A condition wakes its classes one at a time, best first, for as long as it holds. So the end
//! of one workload costs a few tries, however many wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use priority_queue::PriorityQueue;
use rustc_hash::FxBuildHasher;

use super::Queues;
use super::conditions::WakeCondition;
use crate::model::{Preemption, Victims};
use crate::scheduler::base::{ClassId, ConditionId, NodeId, OwnerId, Table, WorkloadKey, sorted};
use crate::scheduler::cache::{Cache, Request};
use crate::scheduler::config::Config;
use crate::scheduler::quota::Shares;
use crate::scheduler::workloads::Turn;

/// A workload's place among those that the other queues put forward. Smaller goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub borrows: bool,
    /// With fair sharing, the shares that it would lead to, from the top of the tree down.
    shares: Shares,
    turn: Turn,
}

impl Rank {
    pub fn best(turn: Turn) -> Self {
        Self { borrows: false, shares: [0; 4], turn }
    }

    pub fn of(cache: &Cache, &Request { workload, queue, choice, .. }: &Request) -> Self {
        let (ledger, mut rank) = (cache.ledger(), Self::best(cache[workload].turn));
        let borrows = |(cell, amount)| ledger[queue].borrows(cell, amount);
        rank.borrows = ledger[queue].parent.is_some() && choice.charge.iter().any(borrows);
        if cache.is_fair_sharing() {
            rank.shares =
                ledger.shares_down_to(queue, |owner| ledger.share_with(owner, queue, &choice.charge));
        }
        rank
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Item {
    Queue(OwnerId),
    /// A wake condition that may now hold.
    Condition(ConditionId),
}

/// What is left to look at, each item under a rank that nothing behind it can beat.
#[derive(Default)]
pub struct WorkQueue(pub(super) PriorityQueue<Item, Reverse<(Option<Rank>, Item)>, FxBuildHasher>);

impl WorkQueue {
    /// Without a rank, the item comes before all that have one.
    pub fn add(&mut self, item: Item, rank: Option<Rank>) {
        self.0.push_increase(item, Reverse((rank, item)));
    }

    pub fn pop(&mut self) -> Option<Item> {
        self.0.pop().map(|(item, _)| item)
    }

    pub fn may_beat(&self, rank: Rank) -> bool {
        self.0.peek().is_some_and(|(_, Reverse((first, _)))| *first < Some(rank))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Quota(OwnerId),
    Shares(OwnerId),
    Room,
    Taken,
}

fn topic_of(condition: &WakeCondition) -> Topic {
    match *condition {
        WakeCondition::Quota { owner, .. } | WakeCondition::Nominal { owner, .. } => Topic::Quota(owner),
        WakeCondition::Usage(owner) => Topic::Quota(owner),
        WakeCondition::Share { cohort, .. } => Topic::Shares(cohort),
        WakeCondition::Room { .. } | WakeCondition::RoomBeside { .. } | WakeCondition::Nodes => Topic::Room,
        WakeCondition::Scarce { .. } | WakeCondition::Taken => Topic::Taken,
    }
}

/// A condition is kept for as long as a class waits for it.
#[derive(Default)]
pub(super) struct Parking {
    waiting: Table<ConditionId, WakeCondition, BTreeSet<(Rank, ClassId)>>,
    by_topic: BTreeMap<Topic, BTreeSet<ConditionId>>,
}

impl Queues {
    pub fn park(&mut self, class: ClassId, rank: Rank, conditions: &[WakeCondition]) {
        let Parking { waiting, by_topic } = &mut self.parking;
        let ids = sorted(conditions.iter().map(|condition| waiting.intern(condition, BTreeSet::new)));
        for &id in &ids {
            if waiting[id].is_empty() {
                by_topic.entry(topic_of(waiting.key(id))).or_default().insert(id);
            }
            waiting[id].insert((rank, class));
            self.work_queue.0.remove(&Item::Condition(id));
        }
        self.classes[class].parked = Some((rank, ids));
        self.notice_conditions(class, conditions);
    }

    fn unpark(&mut self, class: ClassId) {
        let Some((rank, conditions)) = self.classes[class].parked.take() else { return };
        let Parking { waiting, by_topic } = &mut self.parking;
        for id in conditions {
            waiting[id].remove(&(rank, class));
            if waiting[id].is_empty() {
                by_topic.entry(topic_of(waiting.key(id))).or_default().remove(&id);
                waiting.remove(id);
                self.work_queue.0.remove(&Item::Condition(id));
            }
        }
    }

    pub(super) fn wake(&mut self, class: ClassId) {
        self.unpark(class);
        if let Some(queue) = self.classes[class].queue {
            self.work_queue.add(Item::Queue(queue), None);
        }
    }

    pub fn wake_workload(&mut self, key: WorkloadKey) {
        self.class_of[key].into_iter().for_each(|class| self.wake(class));
    }

    pub fn wake_queue(&mut self, queue: OwnerId) {
        if !self.lines[queue].is_empty() {
            let line = self.lines[queue].iter().map(|entry| entry.1);
            let parked: Vec<_> = line.filter(|&class| self.classes[class].parked.is_some()).collect();
            parked.into_iter().for_each(|class| self.unpark(class));
            self.work_queue.add(Item::Queue(queue), None);
        }
    }

    pub fn wake_everything(&mut self, config: &Config) {
        (self.parking, self.work_queue) = Default::default();
        for (id, _, class) in self.classes.iter_mut() {
            class.parked = None;
            self.to_notify.insert(id);
        }
        config.queues().iter().for_each(|(queue, ..)| self.wake_queue(queue));
    }

    /// Whether the class is awake, or has just been woken because one of its conditions holds.
    pub fn try_waking(&mut self, cache: &Cache, class: ClassId) -> bool {
        let Some((_, conditions)) = &self.classes[class].parked else { return true };
        for &id in conditions {
            if !self.work_queue.0.contains(&Item::Condition(id)) {
                continue;
            }
            if self.parking.waiting.key(id).holds(cache) {
                self.unpark(class);
                return true;
            }
            self.work_queue.0.remove(&Item::Condition(id));
        }
        false
    }

    /// Wakes the best class that waits for a condition, if it holds.
    pub fn wake_first(&mut self, cache: &Cache, id: ConditionId) {
        if self.parking.waiting.key(id).holds(cache) {
            let mut waiting = self.parking.waiting[id].iter().copied();
            let (first, next) = (waiting.next(), waiting.next());
            next.into_iter().for_each(|(rank, _)| self.work_queue.add(Item::Condition(id), Some(rank)));
            first.into_iter().for_each(|(_, class)| self.wake(class));
        }
    }

    /// Has those conditions on a topic looked at again that `may_hold`.
    fn recheck(&mut self, topic: Topic, may_hold: impl Fn(&WakeCondition) -> bool) {
        for id in Vec::from_iter(self.parking.by_topic.get(&topic).into_iter().flatten().copied()) {
            // Waking the classes of one condition may have emptied another.
            let Some(waiting) = self.parking.waiting.get(id) else { continue };
            match self.parking.waiting.key(id) {
                condition @ WakeCondition::RoomBeside { .. } if !may_hold(condition) => {
                    // Its classes stay parked, but their queues take a turn as if they had been tried.
                    for queue in waiting.iter().filter_map(|&(_, class)| self.classes[class].queue) {
                        self.work_queue.add(Item::Queue(queue), None);
                    }
                }
                condition if !may_hold(condition) => {}
                WakeCondition::Usage(_)
                | WakeCondition::RoomBeside { .. }
                | WakeCondition::Nodes
                | WakeCondition::Taken => self.wake_all(id),
                _ => self.work_queue.add(Item::Condition(id), waiting.first().map(|first| first.0)),
            }
        }
    }

    fn wake_all(&mut self, id: ConditionId) {
        let classes: Vec<_> = self.parking.waiting[id].iter().map(|entry| entry.1).collect();
        classes.into_iter().for_each(|class| self.wake(class));
    }

    /// Follows up on quota that `queue` has given back.
    pub fn quota_freed(&mut self, cache: &Cache, queue: OwnerId) {
        let ledger = cache.ledger();
        // The ranks and the conditions of these queues were worked out from usage that has now fallen.
        let shifts = |&owner: &OwnerId| cache.is_fair_sharing() || ledger.has_guaranteed_left(owner);
        let top = ledger.branches(queue).filter(shifts).last().unwrap_or(queue);
        // A queue that stands alone and evicts nobody would be parked again only to keep its blockers fresh.
        if self.is_silent
            && ledger[queue].parent.is_none()
            && cache.queue(queue).preemption == Preemption::default()
        {
            self.work_queue.add(Item::Queue(queue), None);
        } else {
            ledger.queues_under(top).into_iter().for_each(|queue| self.wake_queue(queue));
        }
        ledger.path(queue).for_each(|owner| self.recheck(Topic::Quota(owner), |_| true));
        // A workload that will not stop is counted again.
        self.shares_grown(cache, queue);
    }

    /// Follows up on admissions to `queue`, which others may now be able to preempt.
    pub fn quota_taken(&mut self, cache: &Cache, queue: OwnerId) {
        if cache.queue(queue).preemption.within_queue != Victims::Never {
            self.wake_queue(queue);
        }
        let usage = self.parking.waiting.find(&WakeCondition::Usage(cache.ledger()[queue].root));
        usage.into_iter().for_each(|id| self.wake_all(id));
        self.recheck(Topic::Taken, |_| true);
        self.shares_grown(cache, queue);
    }

    fn shares_grown(&mut self, cache: &Cache, queue: OwnerId) {
        for cohort in cache.ledger().path(queue).skip(1) {
            self.recheck(Topic::Shares(cohort), |condition| condition.holds(cache));
        }
    }

    pub fn room_freed(&mut self, cache: &Cache, nodes: &[NodeId]) {
        self.recheck(Topic::Room, |condition| condition.is_helped_by(cache, nodes));
        // A node that has changed may also have less room.
        self.recheck(Topic::Taken, |_| true);
    }
}
