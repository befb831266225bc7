//! The waiting workloads: in what order they are tried, what they wait for, and what they have been told.
//!
//! They are grouped in classes, so that if the first of a class does not fit, none of them does. The
//! one exception is a workload with a shorter time limit, which may pass a reservation.

mod conditions;
mod limits;
mod notices;
mod parking;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use rustc_hash::FxHashMap;

pub use self::conditions::{Conditions, WakeCondition};
use self::notices::{BlockerKind, Notice};
pub use self::parking::{Item, Rank};
use self::parking::{Parking, WorkQueue};
use self::usage::PastUsage;
use crate::model::{Name, QueueOrder, Span, Strategy, Time, deal_by_score};
use crate::scheduler::base::{ClassId, Column, ConditionId, LocalId, OwnerId, Table, WorkloadKey};
use crate::scheduler::cache::{Cache, Payer, ensure, least_gpus};
use crate::scheduler::flavors::PodSets;
use crate::scheduler::workloads::{Spec, Turn};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SchedulingKey {
    pub local: LocalId,
    pub pod_sets: PodSets,
    user: Name,
    preemptible: bool,
    stays_in_queue: bool,
    /// A workload with an obstacle, a nomination or a reservation is like no other.
    alone: Option<WorkloadKey>,
}

#[derive(Default)]
pub struct Class {
    /// Each with the longest that it can stay.
    pub members: BTreeMap<Turn, Span>,
    /// The members that have a time limit.
    pub spans: BTreeSet<(Span, WorkloadKey)>,
    /// The queue in whose line it is.
    queue: Option<OwnerId>,
    /// What it waits for, and under what rank, unless it is awake.
    parked: Option<(Rank, Vec<ConditionId>)>,
    notice: Notice,
}

impl Class {
    pub fn head(&self) -> Option<Turn> {
        self.members.first_key_value().map(|(turn, _)| *turn)
    }
}

/// What waits in a LocalQueue.
#[derive(Default, PartialEq)]
pub struct Pending {
    pub classes: BTreeSet<ClassId>,
    pub count: u32,
    pub inadmissible: u32,
}

/// A timer may outlive its subject, whose index is then reused. Looking again does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// A possible victim's minimum run time is over, or a reservation is earned.
    Queue(OwnerId),
    Notice(ClassId),
    Sample,
    Backoff,
    /// An elastic gang may grow again.
    Growth,
    /// It runs out, or renews.
    Budget(Payer),
}

#[derive(Default)]
pub struct Queues {
    classes: Table<ClassId, SchedulingKey, Class>,
    class_of: Column<WorkloadKey, Option<ClassId>>,
    /// The classes that each ClusterQueue may admit, by their first workloads.
    lines: Column<OwnerId, BTreeSet<(Turn, ClassId)>>,
    pending: Column<LocalId, Pending>,
    past: FxHashMap<LocalId, PastUsage>,
    parking: Parking,
    work_queue: WorkQueue,
    timers: BTreeSet<(Time, Timer)>,
    /// The one timer of each budget.
    alarms: BTreeMap<Payer, Time>,
    /// The kind of blocker that the caller last heard of.
    told: Column<WorkloadKey, Option<BlockerKind>>,
    /// Classes whose members may have a new blocker to hear of.
    to_notify: BTreeSet<ClassId>,
    /// The caller wants to hear of no waiting workload's blocker.
    is_silent: bool,
    /// LocalQueues whose reports may have changed.
    touched: BTreeSet<LocalId>,
}

impl Queues {
    pub fn classes(&self) -> &Table<ClassId, SchedulingKey, Class> {
        &self.classes
    }

    pub fn pending(&self, local: LocalId) -> &Pending {
        &self.pending[local]
    }

    pub fn work_queue(&mut self) -> &mut WorkQueue {
        &mut self.work_queue
    }

    pub fn take_touched(&mut self) -> BTreeSet<LocalId> {
        take(&mut self.touched)
    }

    pub fn is_busy(&self) -> bool {
        !(self.work_queue.0.is_empty() && self.to_notify.is_empty())
    }

    pub fn set_timer(&mut self, at: Time, timer: Timer) {
        self.timers.insert((at, timer));
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|timer| timer.0)
    }

    pub fn pop_timer(&mut self, now: Time) -> Option<Timer> {
        (self.next_timer()? <= now).then(|| Some(self.timers.pop_first()?.1))?
    }

    /// With `stays_in_queue`, it may preempt nobody outside its own queue.
    pub fn enqueue(&mut self, cache: &Cache, key: WorkloadKey, stays_in_queue: bool) {
        let Spec { local, turn, span, preemptible, ref pod_sets, ref obstacle, .. } = cache[key].spec;
        let alone = (obstacle.is_some() || cache.promise_to(key).is_some()).then_some(key);
        let user = cache[key].user.clone();
        let alike =
            SchedulingKey { local, user, pod_sets: pod_sets.clone(), preemptible, stays_in_queue, alone };
        let class = self.classes.intern(&alike, || Class { queue: alike.queue(cache), ..Class::default() });
        self.pending[local].classes.insert(class);
        self.pending[local].count += 1;
        self.touched.insert(local);
        self.class_of[key] = Some(class);
        self.edit_class(class, |class| {
            class.members.insert(turn, span.unwrap_or(Span::MAX));
            class.spans.extend(span.map(|span| (span, key)));
        });
        self.notice_newcomer(class, key);
    }

    /// Returns whether it was waiting.
    pub fn dequeue(&mut self, &Spec { local, turn, span, .. }: &Spec) -> bool {
        let Some(class) = self.class_of[turn.workload].take() else { return false };
        self.pending[local].count -= 1;
        self.touched.insert(local);
        self.edit_class(class, |class| {
            class.members.remove(&turn);
            span.map(|span| class.spans.remove(&(span, turn.workload)));
        });
        if self.classes[class].members.is_empty() {
            self.pending[local].classes.remove(&class);
            self.to_notify.remove(&class);
            self.classes.remove(class);
        }
        true
    }

    fn edit_class(&mut self, id: ClassId, edit: impl FnOnce(&mut Class)) {
        let class = &mut self.classes[id];
        let (head, shortest) = (class.head(), class.spans.first().copied());
        edit(class);
        let Some(queue) = class.queue else { return };
        if head != class.head() {
            let line = &mut self.lines[queue];
            head.map(|head| line.remove(&(head, id)));
            line.extend(class.head().map(|head| (head, id)));
        } else if shortest == class.spans.first().copied() {
            return;
        }
        self.wake(id);
    }

    /// Puts every class in the line that its LocalQueue now leads to.
    pub fn line_up_again(&mut self, cache: &Cache) {
        self.lines = Column::default();
        for (id, alike, class) in self.classes.iter_mut() {
            class.queue = alike.queue(cache);
            if let (Some(queue), Some(head)) = (class.queue, class.head()) {
                self.lines[queue].insert((head, id));
            }
        }
    }

    /// A queue's classes, each with its first workload, in the order in which they are tried.
    pub fn line_of(&self, cache: &Cache, queue: OwnerId) -> Vec<(ClassId, WorkloadKey)> {
        let mut line: Vec<_> =
            self.lines[queue].iter().map(|(head, class)| (*class, head.workload)).collect();
        if cache.queue(queue).usage_based {
            line.sort_by_key(|&(class, _)| self.score_of(self.classes.key(class).local));
        }
        if cache.config().queues()[queue].orders_users {
            deal_by_score(&mut line, |(class, head)| {
                let SchedulingKey { local, user, .. } = self.classes.key(class);
                let (payer, score) = cache.user_score(*local, user)?;
                let (usage, turn) = self.place_in_line(cache, queue, head);
                Some(((payer, usage, turn.order.priority), score))
            });
        }
        line
    }

    /// What orders workloads of different classes within a queue: past usage, and then their turns. Where users
    /// are ordered by their use, equal priorities are equal here, and `line_of` has the last word.
    pub fn place_in_line(&self, cache: &Cache, queue: OwnerId, key: WorkloadKey) -> (u64, Turn) {
        let Spec { local, mut turn, .. } = cache[key].spec;
        if cache.user_score(local, "").is_some() {
            let order = QueueOrder { priority: turn.order.priority, ..QueueOrder::default() };
            turn = Turn { order, workload: WorkloadKey::default() };
        }
        (if cache.queue(queue).usage_based { self.score_of(local) } else { 0 }, turn)
    }

    /// The workload that holds up all others in a strict queue.
    pub fn first_in(&self, cache: &Cache, queue: OwnerId) -> Option<WorkloadKey> {
        let spec = cache.queue(queue);
        let first = match spec.strategy {
            Strategy::BestEffortFifo => return None,
            Strategy::StrictFifo => match self.lines[queue].first()?.0 {
                first if !spec.usage_based && cache.user_score(cache[first.workload].local, "").is_none() => {
                    first.workload
                }
                _ => self.line_of(cache, queue).first()?.1,
            },
        };
        Some(first).filter(|&first| cache.reservations().of(first).is_none())
    }

    pub fn audit(&self, cache: &Cache) -> Result<(), String> {
        let mut pending = Column::<LocalId, Pending>::default();
        for (key, id, workload) in cache.workloads().iter() {
            let is_member = |&id: &ClassId| {
                self.classes.get(id).is_some_and(|c| {
                    c.members.get(&workload.turn) == Some(&workload.span.unwrap_or(Span::MAX))
                })
            };
            let class = self.class_of[key].filter(is_member);
            ensure(class.is_some() != workload.held.is_some(), || {
                format!("{} must either wait or hold quota", id.0)
            })?;
            if let Some(class) = class {
                let pending = &mut pending[workload.local];
                pending.classes.insert(class);
                pending.count += 1;
                pending.inadmissible += u32::from(self.told[key].is_some_and(|kind| kind.tried));
            }
        }
        let is_in_its_line =
            |(_, alike, class): (_, &SchedulingKey, &Class)| class.queue == alike.queue(cache);
        ensure(
            cache.is_busy()
                || self.next_timer().is_some_and(|at| at <= cache.now())
                || self.classes.iter().all(is_in_its_line),
            || "a class is not in the line that its limits put it in".into(),
        )?;
        ensure(pending == self.pending, || "what waits in the LocalQueues is miscounted".into())
    }
}

impl SchedulingKey {
    fn queue(&self, cache: &Cache) -> Option<OwnerId> {
        let hindered = self.alone.is_some_and(|key| cache[key].obstacle.is_some())
            || cache.limit(self.local, &self.user, least_gpus(&self.pod_sets), self.alone).is_some();
        cache.config().locals()[self.local].open_to.filter(|_| !hindered)
    }
}
