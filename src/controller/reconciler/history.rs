//! Tells the history when an attempt begins or ends, and when the job does.

use kube::ResourceExt;

use super::Reconciler;
use crate::api::kueue::Workload;
use crate::api::names;
use crate::controller::history::{has_history, latest_attempt};
use crate::jobs::kinds::Origin;
use crate::lifecycle::history::{Stage, is_drafted};
use crate::lifecycle::runs;
use crate::lifecycle::workload::{self, FINISHED, Owner};

impl Reconciler<'_> {
    pub(super) fn keeps_history(&self, workload: &Workload) -> bool {
        self.config.history.is_kept && has_history(workload)
    }

    /// Returns whether the history has all that there is to tell.
    pub(super) fn tell_history(&mut self, workload: &Workload, owner: &Owner) -> bool {
        if !self.keeps_history(workload) {
            return true;
        }
        let ended_elsewhere = self.ended_elsewhere();
        let (stage, progress) = (Stage::of(workload, *owner == Owner::Gone), &mut self.state.history);
        if stage.closed != progress.offered.closed && runs::open(workload).is_some() {
            progress.nodes.clear();
        }
        if runs::open(workload).is_some_and(|run| run.attempt == latest_attempt(self.objects)) {
            let is_current = |pod: &&&crate::model::Pod| !pod.is_finished();
            progress.nodes.extend(self.pods.all.iter().filter(is_current).filter_map(|pod| pod.node.clone()));
        }
        let ends = self.pods.all.iter().flat_map(|pod| &pod.exits).filter_map(|exit| exit.at);
        // Other kinds say for themselves when they ended, whether or not muster ran.
        let is_own = self.objects.job().is_some_and(|job| job.info().origin == Origin::Muster);
        let have_ended = self.pods.departed.is_empty() && self.pods.unfinished().next().is_none();
        progress.pods_ended_at = ends.max().filter(|_| is_own && have_ended).or(ended_elsewhere);
        // An earlier leader let it go, and so had its receipt.
        if progress.offered == Stage::default()
            && workload::holds(workload, FINISHED)
            && !workload.finalizers().iter().any(|it| it == names::IN_USE)
            && (is_drafted(workload) || runs::of(workload).is_empty())
        {
            (progress.offered, progress.kept) = (stage, stage);
        }
        if stage != progress.offered {
            let node_of = |hostname: &str| self.setup_cache.node_of(hostname);
            self.outbox.offer(self.objects, progress, stage, &node_of, self.clock.now);
        }
        if !stage.is_open {
            progress.nodes.clear();
        }
        stage == progress.kept
    }

    /// Once for each version, because an API server whose CRD is out of date accepts the runs and drops them.
    pub(super) fn are_runs_due(&mut self, workload: &Workload) -> bool {
        let latest = latest_attempt(self.objects);
        self.keeps_history(workload) && runs::are_behind(workload, latest) && {
            let occasion = Some((workload.metadata.resource_version.clone(), latest));
            std::mem::replace(&mut self.state.history.written_for, occasion.clone()) != occasion
        }
    }
}
