//! Waiting workloads, grouped so that if the first of a class does not fit, none of them does.
//!
//! The one exception is a workload with a shorter time limit, which may pass a reservation.

use std::collections::BTreeSet;

use super::Scheduler;
use super::gang::Gang;
use super::notices::Notice;
use super::order::{Item, Rank, Turn};
use super::table::{ClassId, ConditionId, JobId, LocalId, OwnerId};
use crate::model::Span;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SchedulingKey {
    pub local: LocalId,
    pub gang: Gang,
    pub preemptible: bool,
    pub restrained: bool,
    /// A workload with an obstacle, a nomination or a reservation is like no other.
    pub alone: Option<JobId>,
}

#[derive(Default)]
pub struct Class {
    pub members: BTreeSet<Turn>,
    /// The members that have a time limit.
    pub spans: BTreeSet<(Span, JobId)>,
    /// The queue in whose line it is.
    pub queue: Option<OwnerId>,
    /// Where it waits, and under what rank, unless it is awake.
    pub parked: Option<(Rank, Vec<ConditionId>)>,
    pub notice: Notice,
}

impl Class {
    pub fn head(&self) -> Option<Turn> {
        self.members.first().copied()
    }
}

impl Scheduler {
    pub(super) fn enqueue(&mut self, id: JobId) {
        let job = &self.jobs[id];
        let promised = self.nominations.contains_key(&id) || self.reservations.of(id).is_some();
        let alone = (promised || job.obstacle.is_some()).then_some(id);
        let scheduling_key = SchedulingKey {
            local: job.local,
            gang: job.gang.clone(),
            preemptible: job.preemptible,
            restrained: job.is_restrained(),
            alone,
        };
        let (turn, span, local) = (job.turn, job.span, &mut self.locals[job.local]);
        let class = self.classes.intern(&scheduling_key, || Class {
            queue: local.open_to.filter(|_| job.obstacle.is_none()),
            ..Class::default()
        });
        local.classes.insert(class);
        local.pending += 1;
        self.changed.locals.insert(job.local);
        self.jobs[id].class = Some(class);
        self.edit_class(class, |class| {
            class.members.insert(turn);
            class.spans.extend(span.map(|span| (span, id)));
            class.notice.newcomers.push(id);
        });
        self.due.notices.insert(class);
    }

    pub(super) fn dequeue(&mut self, id: JobId) {
        let Some(class) = self.jobs[id].class.take() else { return };
        let (turn, span, local) = (self.jobs[id].turn, self.jobs[id].span, self.jobs[id].local);
        self.locals[local].pending -= 1;
        self.changed.locals.insert(local);
        self.edit_class(class, |class| {
            class.members.remove(&turn);
            span.map(|span| class.spans.remove(&(span, id)));
        });
        if self.classes[class].members.is_empty() {
            self.locals[local].classes.remove(&class);
            self.due.notices.remove(&class);
            self.classes.remove(class);
        }
    }

    /// Moves a workload to the class that it belongs in, after it gained or lost a promise.
    pub(super) fn reclassify(&mut self, job: JobId) {
        if self.jobs[job].class.is_some() {
            self.dequeue(job);
            self.enqueue(job);
        }
    }

    fn edit_class(&mut self, id: ClassId, edit: impl FnOnce(&mut Class)) {
        let class = &mut self.classes[id];
        let (head, shortest) = (class.head(), class.spans.first().copied());
        edit(class);
        let Some(queue) = class.queue else { return };
        if head != class.head() {
            let line = &mut self.queues[queue].line;
            head.map(|head| line.remove(&(head, id)));
            line.extend(class.head().map(|head| (head, id)));
        } else if shortest == class.spans.first().copied() {
            return;
        }
        self.wake(id);
    }

    pub(super) fn wake(&mut self, class: ClassId) {
        self.unpark(class);
        if let Some(queue) = self.classes[class].queue {
            self.work_queue.add(Item::Queue(queue), None);
        }
    }

    pub(super) fn wake_queue(&mut self, queue: OwnerId) {
        let Some(line) = self.queues.get(queue).map(|queue| &queue.line).filter(|line| !line.is_empty())
        else {
            return;
        };
        let parked = line.iter().map(|entry| entry.1).filter(|&class| self.classes[class].parked.is_some());
        parked.collect::<Vec<_>>().into_iter().for_each(|class| self.unpark(class));
        self.work_queue.add(Item::Queue(queue), None);
    }

    pub(super) fn wake_everything(&mut self) {
        self.conditions = Default::default();
        self.work_queue = Default::default();
        for (id, _, class) in self.classes.iter_mut() {
            class.parked = None;
            self.due.notices.insert(id);
        }
        self.queues.ids().into_iter().for_each(|queue| self.wake_queue(queue));
        self.reservations.review_all();
        self.due.nominations.extend(self.nominations.keys());
        self.due.placing = true;
    }

    /// Puts every class in the line that its LocalQueue now leads to.
    pub(super) fn line_up_again(&mut self) {
        self.queues.iter_mut().for_each(|(.., queue)| queue.line.clear());
        for (id, scheduling_key, class) in self.classes.iter_mut() {
            let hindered = scheduling_key.alone.is_some_and(|job| self.jobs[job].obstacle.is_some());
            class.queue = self.locals[scheduling_key.local].open_to.filter(|_| !hindered);
            if let (Some(queue), Some(head)) = (class.queue, class.head()) {
                self.queues[queue].line.insert((head, id));
            }
        }
    }
}
