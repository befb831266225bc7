//! Keeps `Chains` in step with the cache, and has each job that waits store what it has seen.

use serde_json::json;

use super::Controller;
use super::entry::Objects;
use super::work_queue::Key;
use crate::api::names;
use crate::jobs::kinds::KindInfo;
use crate::jobs::{Job, ownership};
use crate::lifecycle::chains;
use crate::lifecycle::request::{Request, Sequence};
use crate::model::{Fate, Name, Time};
use crate::sweeps::chain;

/// The kind and name of the job, even if only its Workload is left.
fn identity(objects: &Objects) -> Option<(&'static KindInfo, &str)> {
    objects.job().map(|job| (job.info(), job.name())).or_else(|| {
        let owner = ownership::controller(&objects.workload.as_ref()?.metadata)?;
        Some((ownership::adapter_of(owner)?.info(), &owner.name))
    })
}

impl Controller {
    /// Comes before the scheduler is told of the job, which must know whether it waits.
    pub(super) fn follow_dependencies(&mut self, id: &Name) {
        let Some(objects) = self.cache.jobs.get(id).map(|entry| &entry.objects) else { return };
        let job = objects.job().filter(|job| !job.is_deleted() && job.outcome().is_none() && !job.is_gated());
        let waits = job.and_then(|job| {
            let all =
                chain::dependencies(job.meta().annotations.as_ref()).ok().filter(|all| !all.is_empty())?;
            Some(((objects.namespace.clone(), job.name().into()), all))
        });
        self.chains.set_dependencies(id, waits);
    }

    pub(super) fn follow_fate(&mut self, id: &Name, fate: Fate) {
        let Some(objects) = self.cache.jobs.get(id).map(|entry| &entry.objects) else { return };
        let is_deleted = objects.job().is_none_or(Job::is_deleted);
        match identity(objects).filter(|_| self.chains.job(id).is_none()) {
            Some((kind, name)) => {
                let title = (objects.namespace.clone(), name.into());
                self.chains.add(id, chains::Job { title, kind, fate, is_deleted, members: None });
            }
            None => self.chains.set_fate(id, fate, is_deleted),
        }
    }

    /// A job that deletes itself as it ends may be gone within the same step.
    pub(super) fn note_outcome(&mut self, uid: &str, job: &Job) {
        if let Some(outcome) = job.own_report().and_then(|report| report.outcome.as_ref()) {
            self.chains.set_fate(uid, Fate::of_outcome(outcome.succeeded), job.is_deleted());
        }
    }

    /// The next entry that has changed. Chains come last, because a job that they do not know of seems to be gone.
    pub(super) fn next_touched(&mut self, now: Time) -> Option<Name> {
        if self.cache.touched.is_empty() {
            self.cache.touched = self.chains.settle(now);
        }
        self.cache.touched.pop_first()
    }

    /// Whether a job that has ended must be left alone until those that wait for it have stored that.
    pub(super) fn is_awaited(&mut self, id: &Name, now: Time) -> bool {
        let until = self.chains.awaited_until(id).filter(|until| now < *until);
        until.into_iter().for_each(|until| self.work_queue.wake(Key::JobEntry(id.clone()), until));
        until.is_some()
    }

    /// Adds the write of the job's record, unless the job is being written already.
    pub(super) fn store_seen(&self, id: &Name, sequences: &mut Vec<Sequence>) {
        let Some(record) = self.chains.unstored(id) else { return };
        let Some(target) = self.cache.jobs.get(id).and_then(|it| it.objects.job()).map(Job::target) else {
            return;
        };
        let writes_job = |it: &Request| matches!(it, Request::Write(write) if write.target.uid == target.uid);
        if !sequences.iter().flatten().flatten().any(writes_job) {
            let write = target.patch(json!({"metadata": {"annotations": {names::AFTER_SEEN: record}}}));
            sequences.push(vec![vec![Request::Write(write)]]);
        }
    }
}
