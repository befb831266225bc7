//! How a job has ended, and whether it waits for another to.

use kube::ResourceExt;

use super::Reconciler;
use crate::api::{conditions, names};
use crate::controller::entry::Objects;
use crate::jobs::Job;
use crate::lifecycle::chains::Chains;
use crate::lifecycle::eviction;
use crate::lifecycle::workload::{FINISHED, Owner};
use crate::model::{Blocker, Cause, Fate};
use crate::sweeps::chain;

/// What keeps a job out of its queue, of the jobs that it names.
pub fn dependency(objects: &Objects, chains: &Chains) -> Option<Blocker> {
    chains.obstacle(&objects.id).or_else(|| {
        let message = chain::dependencies(objects.job()?.meta().annotations.as_ref()).err()?;
        Some(Blocker::Outside { cause: Cause::Never, message, advice: "correct the job.".into() })
    })
}

impl Reconciler<'_> {
    /// A job that is stopped has ended only once its pods have, so that what follows it cannot overlap with them.
    pub(super) fn fate(&mut self) -> Fate {
        let (job, workload) = (self.objects.job(), self.workload());
        if let Some(outcome) = job.and_then(|job| job.own_report()?.outcome.as_ref()) {
            return Fate::of_outcome(outcome.succeeded);
        } else if workload.is_some_and(eviction::is_given_up) {
            // Its last ranks may have succeeded as it was stopped. If not, their pods are about to be deleted.
            let may_succeed = job.is_some_and(|job| self.operates(job))
                && self.pods.all.iter().any(|pod| pod.has_succeeded());
            return if may_succeed { Fate::Unfinished } else { Fate::Failed };
        } else if !job
            .map_or_else(|| workload.is_none_or(|it| self.owner(it) == Owner::Gone), Job::is_deleted)
        {
            return Fate::Unfinished;
        }
        let is_torn_down = self
            .objects
            .wrapper()
            .is_none_or(|it| it.finalizers().iter().all(|it| it != names::WRAPPER_FINALIZER));
        match workload.and_then(|it| conditions::find(it.conditions(), FINISHED)).map(|it| &*it.reason) {
            Some(reason @ ("Succeeded" | "Failed")) => Fate::of_outcome(reason == "Succeeded"),
            _ if is_torn_down && !self.has_pods() => Fate::Cancelled,
            _ => Fate::Unfinished,
        }
    }
}
