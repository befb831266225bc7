//! Tells the caller of blockers: each workload's first, and then only those of another kind.
//!
//! Each notice may become a write to the cluster, so a class whose blocker keeps changing between
//! passing causes is told at intervals.

use std::hash::BuildHasher;
use std::mem::{Discriminant, discriminant, take};

use rustc_hash::FxBuildHasher;

use super::conditions::WakeCondition;
use super::{Class, Queues, Timer};
use crate::model::{Blocker, Cause, Decision, Span, Time, after};
use crate::scheduler::base::{ClassId, OwnerId, WorkloadKey};
use crate::scheduler::cache::Cache;
use crate::scheduler::decisions::Decisions;
use crate::scheduler::explain::Explainer;

const INTERVAL: Span = Span::seconds(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BlockerKind {
    cause: Cause,
    variant: Discriminant<Blocker>,
    /// It was tried and did not fit.
    pub tried: bool,
}

impl BlockerKind {
    fn of(blocker: &Blocker) -> Self {
        let tried = !matches!(blocker, Blocker::Behind { .. } | Blocker::Preempting { .. });
        Self { cause: blocker.cause(), variant: discriminant(blocker), tried }
    }
}

/// What the members of a class have heard.
#[derive(Default)]
pub(super) struct Notice {
    blocker: Option<Box<Blocker>>,
    at: Time,
    /// Members that have not heard it, and perhaps workloads that have left since.
    pub newcomers: Vec<WorkloadKey>,
    /// A digest of the conditions that it was last parked on.
    conditions: u64,
    /// The member that heard its own blocker, as the first of a strict queue.
    first: Option<WorkloadKey>,
}

fn lasts(blocker: &Blocker) -> bool {
    matches!(blocker.cause(), Cause::Never | Cause::Held)
}

impl Queues {
    pub fn cause_told(&self, key: WorkloadKey) -> Option<Cause> {
        self.told[key].map(|kind| kind.cause)
    }

    /// Whether the class, or its first workload, has heard that it lacks room.
    pub fn lacks_room(&self, class: &Class) -> bool {
        let first = class.head().and_then(|head| self.cause_told(head.workload));
        let mut causes = class.notice.blocker.iter().map(|blocker| blocker.cause()).chain(first);
        causes.any(|cause| matches!(cause, Cause::Capacity | Cause::Fragmentation))
    }

    pub fn silence(&mut self) {
        self.is_silent = true;
    }

    pub(super) fn notice_newcomer(&mut self, class: ClassId, key: WorkloadKey) {
        if !self.is_silent {
            self.classes[class].notice.newcomers.push(key);
            self.to_notify.insert(class);
        }
    }

    pub(super) fn notice_conditions(&mut self, class: ClassId, conditions: &[WakeCondition]) {
        if self.is_silent {
            return;
        }
        let (notice, digest) = (&mut self.classes[class].notice, FxBuildHasher.hash_one(conditions));
        if std::mem::replace(&mut notice.conditions, digest) != digest || notice.blocker.is_none() {
            self.to_notify.insert(class);
        }
    }

    pub fn notice_class(&mut self, class: ClassId) {
        self.to_notify.extend(self.classes.get(class).map(|_| class));
    }

    pub fn notice_head(&mut self, id: ClassId) {
        if self.classes[id].notice.first != self.classes[id].head().map(|head| head.workload) {
            self.to_notify.insert(id);
        }
    }

    pub fn notice_queue(&mut self, queue: OwnerId) {
        self.to_notify.extend(self.lines[queue].iter().map(|entry| entry.1));
    }

    /// A node has changed, and with it what could ever fit.
    pub fn notice_nodes(&mut self) {
        let about_nodes = |blocker: &Blocker| match blocker {
            Blocker::Room(shortage) => shortage.beyond_cluster,
            other => matches!(other.cause(), Cause::Never | Cause::Maintenance),
        };
        for class in self.classes.ids() {
            if self.classes[class].notice.blocker.as_deref().is_some_and(about_nodes) {
                self.to_notify.insert(class);
                self.wake(class);
            }
        }
    }

    pub fn next_to_notify(&mut self) -> Option<ClassId> {
        self.to_notify.pop_first()
    }

    pub fn notify(&mut self, id: ClassId, cache: &mut Cache, explainer: &mut Explainer, out: &mut Decisions) {
        let (class, now) = (&self.classes[id], cache.now());
        let Some(head) = class.head().map(|head| head.workload).filter(|_| !self.is_silent) else { return };
        let first = class.queue.and_then(|queue| self.first_in(cache, queue));
        let quiet_until = after(class.notice.at, INTERVAL);
        let quiet = now < quiet_until && class.notice.blocker.as_deref().is_some_and(|told| !lasts(told));
        if quiet && first.is_none() && class.notice.newcomers.is_empty() {
            return self.set_timer(quiet_until, Timer::Notice(id));
        }
        let Some(blocker) = explainer.explain(cache, head, first.is_none()) else { return };
        let notice = &mut self.classes[id].notice;
        let mut hearers = take(&mut notice.newcomers);
        hearers.extend(std::mem::replace(&mut notice.first, first.filter(|&first| first == head)));
        let same = |told: &Blocker| {
            if lasts(told) { *told == blocker } else { BlockerKind::of(told) == BlockerKind::of(&blocker) }
        };
        let (news, mut reworded) = (!notice.blocker.as_deref().is_some_and(same), false);
        if news && quiet && !lasts(&blocker) {
            self.set_timer(quiet_until, Timer::Notice(id));
        } else if news {
            reworded = lasts(&blocker) && notice.blocker.is_some();
            (notice.blocker, notice.at) = (Some(Box::new(blocker.clone())), now);
            hearers = self.classes[id].members.keys().map(|turn| turn.workload).collect();
        }
        hearers.retain(|&key| Some(key) != first && self.class_of[key] == Some(id));
        let own = (first == Some(head)).then(|| explainer.explain(cache, head, true)).flatten();
        for (key, blocker) in
            hearers.into_iter().map(|key| (key, &blocker)).chain(own.iter().map(|own| (head, own)))
        {
            if reworded || self.is_news(key, blocker) {
                self.tell(cache, key, blocker.clone(), out);
            }
        }
    }

    /// Whether a blocker is of another kind than the workload last heard of.
    pub fn is_news(&self, key: WorkloadKey, blocker: &Blocker) -> bool {
        self.told[key] != Some(BlockerKind::of(blocker))
    }

    pub fn tell(&mut self, cache: &Cache, key: WorkloadKey, blocker: Blocker, out: &mut Decisions) {
        self.set_told(key, Some(BlockerKind::of(&blocker)));
        out.push(Decision::Wait { workload: cache.workloads().key(key).clone(), blocker });
    }

    pub fn forget_told(&mut self, key: WorkloadKey) {
        self.set_told(key, None);
    }

    fn set_told(&mut self, key: WorkloadKey, kind: Option<BlockerKind>) {
        let told = std::mem::replace(&mut self.told[key], kind);
        let [before, after] = [told, kind].map(|kind| i32::from(kind.is_some_and(|kind| kind.tried)));
        if let Some(class) = self.class_of[key].filter(|_| before != after) {
            let local = self.classes.key(class).local;
            let inadmissible = &mut self.pending[local].inadmissible;
            *inadmissible = inadmissible.saturating_add_signed(after - before);
            self.touched.insert(local);
        }
    }
}
