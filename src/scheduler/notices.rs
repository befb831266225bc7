//! Tells the caller of blockers: each workload's first, and then only those of another kind.
//!
//! Each notice may become a write to the cluster, so a class whose blocker keeps changing between
//! passing causes is told at intervals.

use std::hash::BuildHasher;
use std::mem::{Discriminant, discriminant, take};

use rustc_hash::FxBuildHasher;

use super::Scheduler;
use super::conditions::WakeCondition;
use super::order::Item;
use super::pass::Timer;
use super::table::{ClassId, JobId, OwnerId};
use crate::model::{Blocker, Cause, Decision, Span, Time, after};

const INTERVAL: Span = Span::seconds(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub cause: Cause,
    variant: Discriminant<Blocker>,
    /// It was tried and did not fit.
    pub tried: bool,
}

impl Kind {
    fn of(blocker: &Blocker) -> Self {
        let tried = !matches!(blocker, Blocker::Behind { .. } | Blocker::Preempting { .. });
        Self { cause: blocker.cause(), variant: discriminant(blocker), tried }
    }
}

/// What the members of a class have heard.
#[derive(Default)]
pub struct Notice {
    pub blocker: Option<Box<Blocker>>,
    at: Time,
    /// Members that have not heard it, and perhaps workloads that have left since.
    pub newcomers: Vec<JobId>,
    /// A digest of the conditions that it was last parked on.
    conditions: u64,
    /// The member that heard its own blocker, as the first of a strict queue.
    first: Option<JobId>,
}

fn lasts(blocker: &Blocker) -> bool {
    matches!(blocker.cause(), Cause::Never | Cause::Held)
}

impl Scheduler {
    pub(super) fn notice_conditions(&mut self, class: ClassId, conditions: &[WakeCondition]) {
        let digest = FxBuildHasher.hash_one(conditions);
        let notice = &mut self.classes[class].notice;
        if std::mem::replace(&mut notice.conditions, digest) != digest || notice.blocker.is_none() {
            self.due.notices.insert(class);
        }
    }

    pub(super) fn notice_head(&mut self, id: ClassId) {
        let class = &self.classes[id];
        if class.notice.first != class.head().map(|head| head.job) {
            self.due.notices.insert(id);
        }
    }

    pub(super) fn notice_queue(&mut self, queue: OwnerId) {
        self.due.notices.extend(self.queues[queue].line.iter().map(|entry| entry.1));
    }

    /// A node has changed, and with it what could ever fit.
    pub(super) fn notice_nodes(&mut self) {
        let about_nodes = |blocker: &Blocker| match blocker {
            Blocker::Room(shortage) => shortage.beyond_cluster,
            other => other.cause() == Cause::Never,
        };
        let classes = self
            .classes
            .iter()
            .filter(|(.., class)| class.notice.blocker.as_deref().is_some_and(about_nodes));
        for class in classes.map(|(id, ..)| id).collect::<Vec<_>>() {
            self.due.notices.insert(class);
            self.wake(class);
        }
        for queue in
            self.ledger.owners().iter().filter(|owner| !owner.is_cohort).enumerate().map(|(at, _)| at)
        {
            let queue = super::table::Id::new(queue);
            let Some(entry) = self.queues.get(queue) else { continue };
            if entry.spec.preemption != Default::default() {
                self.due.freed.insert(queue);
            } else if entry.spec.reserve_after.is_some() || self.ledger.awaits_quota(queue) {
                self.work_queue.add(Item::Queue(queue), None);
            }
        }
        self.reservations.denied.clear();
    }

    pub(super) fn notify(&mut self, id: ClassId) {
        let class = &self.classes[id];
        let Some(head) = class.head().map(|head| head.job) else { return };
        let first = class.queue.and_then(|queue| self.first_in(queue));
        let quiet_until = after(class.notice.at, INTERVAL);
        let quiet =
            self.now < quiet_until && class.notice.blocker.as_deref().is_some_and(|told| !lasts(told));
        if quiet && first.is_none() && class.notice.newcomers.is_empty() {
            self.timers.insert((quiet_until, Timer::Notice(id)));
            return;
        }
        let Some(blocker) = self.explain_as(head, first.is_none()) else { return };
        let notice = &mut self.classes[id].notice;
        let mut hearers = take(&mut notice.newcomers);
        hearers.extend(std::mem::replace(&mut notice.first, first.filter(|&first| first == head)));
        let same = |told: &Blocker| {
            if lasts(told) { *told == blocker } else { Kind::of(told) == Kind::of(&blocker) }
        };
        let (news, mut reworded) = (!notice.blocker.as_deref().is_some_and(same), false);
        if news && quiet && !lasts(&blocker) {
            self.timers.insert((quiet_until, Timer::Notice(id)));
        } else if news {
            reworded = lasts(&blocker) && notice.blocker.is_some();
            (notice.blocker, notice.at) = (Some(Box::new(blocker.clone())), self.now);
            hearers = self.classes[id].members.iter().map(|turn| turn.job).collect();
        }
        hearers
            .retain(|&job| Some(job) != first && self.jobs.get(job).is_some_and(|job| job.class == Some(id)));
        hearers.into_iter().for_each(|job| self.tell(job, &blocker, reworded));
        if first == Some(head)
            && let Some(own) = self.explain_as(head, true)
        {
            self.tell(head, &own, reworded);
        }
    }

    pub(super) fn tell(&mut self, job: JobId, blocker: &Blocker, even_if_same_kind: bool) {
        let kind = Some(Kind::of(blocker));
        if even_if_same_kind || self.jobs[job].told != kind {
            self.set_told(job, kind);
            self.decisions
                .push(Decision::Wait { workload: self.jobs.key(job).clone(), blocker: blocker.clone() });
        }
    }

    pub(super) fn set_told(&mut self, id: JobId, kind: Option<Kind>) {
        let job = &mut self.jobs[id];
        let [before, after] = [job.told, kind].map(|kind| i32::from(kind.is_some_and(|kind| kind.tried)));
        job.told = kind;
        if before != after && job.held.is_none() {
            let local = &mut self.locals[job.local];
            local.inadmissible = local.inadmissible.saturating_add_signed(after - before);
            self.changed.locals.insert(job.local);
        }
    }
}
