//! A job that names a Workload which someone else makes. muster adopts that, and never edits its spec.

use kube::ResourceExt;
use serde_json::json;

use super::Reconciler;
use crate::api::kueue::Workload;
use crate::api::write::{self, Target};
use crate::api::{conditions, names};
use crate::controller::entry;
use crate::jobs::{Job, offer, ownership};
use crate::lifecycle::dispatch;
use crate::lifecycle::job::{self, Drift};
use crate::lifecycle::request::Waiting;
use crate::lifecycle::workload::FINISHED;
use crate::model::Cause;

impl Reconciler<'_> {
    /// Returns why it cannot be adopted.
    pub(super) fn adopt(&mut self, draft: &Workload) -> Option<Waiting> {
        let waiting = |what: &str, advice| {
            let what = format!("its prebuilt Workload {} {what}", draft.name_any());
            Some(Waiting::new(Cause::Never, &what, advice))
        };
        let Some(found) =
            self.related.map(|it| &it.workload).filter(|it| it.metadata.deletion_timestamp.is_none())
        else {
            return waiting("does not exist", "create it.");
        };
        let is_taken = ownership::controller(&found.metadata).is_some()
            || (entry::home_of(found).is_some() && !found.owner_references().is_empty());
        let is_its =
            self.objects.job().is_none_or(|job| dispatch::belong_together(job.meta(), &found.metadata));
        if is_taken || !is_its {
            return waiting("belongs to something else", "submit the job again with a Workload of its own.");
        }
        let mut metadata = json!({
            "labels": draft.labels(),
            "annotations": draft.annotations(),
            "ownerReferences": ([found.owner_references(), draft.owner_references()].concat()),
        });
        // Slots that its real pods do not fit then break, and move before any pod is made.
        if let Some(text) =
            offer::annotation(found, &draft.spec.pod_sets).filter(|_| dispatch::is_offer(found))
        {
            metadata["annotations"][names::REAL_PODS] = text.into();
        }
        if let Some(all) = write::finalizers(&found.metadata, names::IN_USE, true) {
            metadata["finalizers"] = json!(all);
        }
        self.send([Target::of(found).patch(json!({"metadata": metadata}))]);
        None
    }

    pub(super) fn is_prebuilt(&self, job: &Job) -> bool {
        // A pod group takes its pod sets from its Workload, whoever made that.
        let name = job.prebuilt_workload().filter(|_| self.objects.group.is_none());
        name.is_some_and(|name| self.workload().is_some_and(|it| it.name_any() == name))
    }

    /// It ends if it does not describe the job's pods.
    pub(super) fn prebuilt_drift(&self, job: &Job, workload: &Workload, draft: &Workload) -> Drift {
        if job::describes(job, workload, draft) {
            return Drift::None;
        }
        let (mut status, why) =
            (workload.status.clone().unwrap_or_default(), "its pod sets are not the job's");
        conditions::set(&mut status.conditions, FINISHED, true, "OutOfSync", why, self.clock.now);
        Drift::Patch(Target::of(workload).put_status(&status))
    }

    pub(super) fn prebuilt_has_ended(&self, job: &Job) -> Option<Waiting> {
        let end =
            conditions::find(self.workload()?.conditions(), FINISHED).filter(|it| it.status == "True")?;
        let what = format!("its prebuilt Workload has finished: {}", end.message);
        self.is_prebuilt(job)
            .then(|| Waiting::new(Cause::Never, &what, "delete that Workload, and create it anew."))
    }
}
