//! Every workload that the scheduler knows. Each either waits in a class or holds quota.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Scheduler;
use super::gang::Gang;
use super::holdings::Held;
use super::notices::Kind;
use super::order::Turn;
use super::queues::Local;
use super::table::{ClassId, Id, JobId, LocalId};
use crate::model::{Blocker, Name, PodIdentity, QueueOrder, Span, Workload};

pub struct Job {
    pub spec: Spec,
    pub class: Option<ClassId>,
    pub held: Option<Box<Held>>,
    /// The kind of blocker that the caller last heard of.
    pub told: Option<Kind>,
    /// How often it has been preempted of late.
    pub strikes: u8,
}

#[derive(PartialEq)]
pub struct Spec {
    pub local: LocalId,
    pub turn: Turn,
    pub gang: Gang,
    /// Of the gang's pod sets.
    pub names: Box<[Name]>,
    /// The same, or empty if none has one.
    pub identities: Box<[Option<Arc<PodIdentity>>]>,
    /// The longest that it can stay once admitted, the time to stop included.
    pub span: Option<Span>,
    pub stop_grace: Span,
    pub preemptible: bool,
    pub avoid: Box<[Name]>,
    pub obstacle: Option<Box<Blocker>>,
}

impl std::ops::Deref for Job {
    type Target = Spec;
    fn deref(&self) -> &Spec {
        &self.spec
    }
}

impl Spec {
    pub fn priority(&self) -> i32 {
        self.turn.priority.0
    }
}

impl Scheduler {
    pub(super) fn set_workload(&mut self, workload: Workload) {
        let Workload { id, priority, queued_at, arrival, pod_sets, .. } = workload;
        let known = self.jobs.find(&id);
        let stop_grace = workload.stop_grace.max(Span::zero());
        let has_identity = pod_sets.iter().any(|set| set.identity.is_some());
        let identities: Box<[_]> =
            pod_sets.iter().filter(|_| has_identity).map(|set| set.identity.clone()).collect();
        let marks = self.mark(&identities);
        let mut spec = Spec {
            local: self.locals.intern(&workload.queue, Local::default),
            turn: Turn {
                order: QueueOrder { priority: Reverse(priority), queued_at, arrival },
                job: known.unwrap_or(JobId::new(0)),
            },
            gang: self.gangs.of(&pod_sets, &marks, &mut self.units),
            identities,
            names: pod_sets.into_iter().map(|set| set.name).collect(),
            span: workload.time_limit.and_then(|limit| limit.max(Span::zero()).checked_add(&stop_grace)),
            stop_grace,
            preemptible: workload.preemptible,
            avoid: workload.avoid.into(),
            obstacle: workload.obstacle.map(Box::new),
        };
        match known {
            Some(job) if self.jobs[job].spec == spec => {}
            Some(job) if self.jobs[job].held.is_some() => self.revise(job, |job| job.spec = spec),
            Some(job) => self.change_waiting(job, spec),
            None => {
                spec.turn.job = self.jobs.next_id();
                let job =
                    self.jobs.intern(&id, || Job { spec, class: None, held: None, told: None, strikes: 0 });
                self.enqueue(job);
            }
        }
    }

    fn change_waiting(&mut self, job: JobId, spec: Spec) {
        self.forget_setbacks_around(job);
        let old = &self.jobs[job];
        let same_request =
            old.gang == spec.gang && old.local == spec.local && old.preemptible == spec.preemptible;
        if !same_request || old.priority() > spec.priority() || old.obstacle != spec.obstacle {
            self.give_up_promises(job);
            self.set_told(job, None);
        } else if old.priority() < spec.priority() {
            self.due.nominations.extend(self.nominations.keys());
        }
        self.dequeue(job);
        self.jobs[job].spec = spec;
        self.enqueue(job);
    }

    /// Takes a workload out of the line, if it is in one.
    pub(super) fn withdraw(&mut self, job: JobId) {
        self.forget_setbacks_around(job);
        self.give_up_promises(job);
        self.set_told(job, None);
        self.dequeue(job);
    }

    pub(super) fn give_up_promises(&mut self, job: JobId) {
        self.drop_nomination(job);
        self.drop_reservation(job);
    }

    pub(super) fn requeue(&mut self, job: JobId) {
        if self.jobs[job].held.is_some() {
            self.release(job);
            self.enqueue(job);
        }
    }

    pub(super) fn remove_workload(&mut self, job: JobId) {
        self.withdraw(job);
        if let Some(queue) = self.jobs[job].held.as_ref().map(|held| held.queue) {
            self.forgive_tree_of(queue);
        }
        self.release(job);
        self.reservations.estimates.remove(&job);
        self.jobs.remove(job);
    }
}
