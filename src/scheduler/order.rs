//! Who goes first, within a queue and among queues. Every order is total, and smaller goes first.

use std::cmp::Reverse;

use priority_queue::PriorityQueue;
use rustc_hash::FxBuildHasher;

use super::Scheduler;
use super::table::{ClassId, ConditionId, JobId, OwnerId};
use super::units::Charge;
use crate::model::QueueOrder;

/// A workload's place in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub order: QueueOrder,
    pub job: JobId,
}

impl std::ops::Deref for Turn {
    type Target = QueueOrder;
    fn deref(&self) -> &QueueOrder {
        &self.order
    }
}

pub type Shares = [u64; 4];

/// A workload's place among those that the other queues put forward.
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Item {
    Queue(OwnerId),
    /// A wake condition that may now hold.
    WakeCondition(ConditionId),
}

/// What is left to look at, each item under a rank that nothing behind it can beat.
#[derive(Default)]
pub struct WorkQueue(PriorityQueue<Item, Reverse<(Option<Rank>, Item)>, FxBuildHasher>);

impl WorkQueue {
    /// Without a rank, the item comes before all that have one.
    pub fn add(&mut self, item: Item, rank: Option<Rank>) {
        self.0.push_increase(item, Reverse((rank, item)));
    }

    pub fn pop(&mut self) -> Option<Item> {
        self.0.pop().map(|(item, _)| item)
    }

    pub fn remove(&mut self, item: Item) {
        self.0.remove(&item);
    }

    pub fn contains(&self, item: Item) -> bool {
        self.0.get(&item).is_some()
    }

    pub fn may_beat(&self, rank: Rank) -> bool {
        self.0.peek().is_some_and(|(_, Reverse((first, _)))| *first < Some(rank))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Scheduler {
    pub(super) fn rank(&self, queue: OwnerId, charge: &Charge, turn: Turn) -> Rank {
        let mut rank = Rank::best(turn);
        rank.borrows = self.ledger[queue].parent.is_some() && self.ledger.borrows(queue, charge);
        if self.settings.fair_sharing.is_some() {
            rank.shares = self.shares_down_to(queue, |owner| self.ledger.share_with(owner, queue, charge));
        }
        rank
    }

    /// The shares of the top branches on the way from the root to a queue.
    pub(super) fn shares_down_to(&self, queue: OwnerId, mut share: impl FnMut(OwnerId) -> u64) -> Shares {
        let mut shares = Shares::default();
        for owner in self.ledger.path(queue).filter(|&owner| self.ledger[owner].parent.is_some()) {
            shares.rotate_right(1);
            shares[0] = share(owner);
        }
        shares
    }

    /// A queue's classes in the order in which they are tried.
    pub(super) fn line_of(&self, queue: OwnerId) -> Vec<ClassId> {
        let queue = &self.queues[queue];
        let mut line: Vec<_> = queue.line.iter().map(|entry| entry.1).collect();
        if queue.spec.usage_based {
            line.sort_by_key(|&class| self.locals[self.classes.key(class).local].past.score);
        }
        line
    }

    /// What orders workloads of different classes within a queue.
    pub(super) fn place_in_line(&self, queue: OwnerId, job: JobId) -> (u64, Turn) {
        (self.usage_score(queue, job), self.jobs[job].turn)
    }

    pub(super) fn usage_score(&self, queue: OwnerId, job: JobId) -> u64 {
        if self.queues[queue].spec.usage_based { self.locals[self.jobs[job].local].past.score } else { 0 }
    }
}
