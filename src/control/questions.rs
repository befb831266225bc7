//! Tells the admission webhook whether a job that is being submitted could ever start.

use serde::Deserialize;
use serde_json::Value;

use super::Controller;
use super::family::workload_id;
use crate::api::appwrapper::AppWrapper;
use crate::api::names;
use crate::api::pytorchjob::PyTorchJob;
use crate::kinds::batch::BatchJob;
use crate::kinds::{self, Job};
use crate::model::{LocalQueueId, Workload};
use crate::server::Question;
use crate::translate;

impl Controller {
    /// A question that is dropped counts as unanswered.
    pub(super) fn answer(&mut self, Question { job, reply }: Question) {
        if let Some(causes) = self.feeds.are_live().then(|| self.causes(&job)).flatten() {
            let _ = reply.send(causes);
        }
    }

    fn causes(&mut self, job: &Value) -> Option<Vec<String>> {
        Some(match job["kind"].as_str()? {
            "AppWrapper" => self.never(Job::AppWrapper(&AppWrapper::deserialize(job).ok()?)),
            "PyTorchJob" => self.never(Job::PyTorch(&PyTorchJob::deserialize(job).ok()?)),
            "Job" => self.never(Job::Batch(&BatchJob::deserialize(job).ok()?)),
            _ => return None,
        })
    }

    fn never(&mut self, job: Job) -> Vec<String> {
        let (environment, config) = (&self.catalog.environment, &*self.config);
        let namespace = job.meta().namespace.as_deref().unwrap_or_default();
        let priority = translate::priority(
            job.label(names::PRIORITY_CLASS),
            job.pod_priority_class().as_deref(),
            environment,
        );
        let workload = kinds::draft_workload(job, environment, config).and_then(|draft| {
            Ok(Workload {
                id: workload_id(namespace, &job.workload_name()),
                title: job.name().into(),
                queue: LocalQueueId {
                    namespace: namespace.into(),
                    name: draft.spec.queue_name.as_deref().unwrap_or_default().into(),
                },
                pod_sets: translate::workload::pod_sets(&draft, environment, config)?,
                ..Workload::default()
            })
        });
        let misfit = workload
            .map_or_else(Some, |workload| self.engine.never(&workload).map(|blocker| blocker.to_string()));
        priority.err().into_iter().chain(misfit).collect()
    }
}
