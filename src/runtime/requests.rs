//! Sends the requests of a batch, and reports how each ended.

use futures::future::join_all;
use kube::api::DynamicObject;

use super::now;
use crate::api::appwrapper::PodSetInfo;
use crate::api::write::{Outcome, Target, Verb};
use crate::cluster::logs;
use crate::cluster::writer::Writer;
use crate::controller::{Batch, Report, Response};
use crate::lifecycle::attempts::HISTORY;
use crate::lifecycle::request::{Request, Sequence};
use crate::lifecycle::slots::{self, Slot};
use crate::operators::appwrapper::Logs;

pub async fn send(mut batch: Batch, writer: Writer) -> Report {
    let (sequences, sender) = (std::mem::take(&mut batch.sequences), Sender(batch));
    let results = join_all(sequences.into_iter().map(|stages| sender.sequence(stages, &writer))).await;
    Report { key: sender.0.key, lane: sender.0.lane, results: results.into_iter().flatten().collect() }
}

struct Sender(Batch);

impl Sender {
    async fn sequence(&self, stages: Sequence, writer: &Writer) -> Vec<Response> {
        let mut results = Vec::new();
        for stage in stages {
            results.extend(
                join_all(stage.into_iter().map(|request| self.request(request, writer)))
                    .await
                    .into_iter()
                    .flatten(),
            );
            if !results.iter().all(Response::is_success) {
                break;
            }
        }
        results
    }

    async fn request(&self, request: Request, writer: &Writer) -> Option<Response> {
        let is_component = matches!(request, Request::Component(_));
        match request {
            Request::Write(write) | Request::Component(write) => {
                let outcome = writer.send(&write).await;
                Some(Response::Wrote { verb: write.verb, target: write.target, is_component, outcome })
            }
            Request::Ungate { pod, slot, admission } => {
                let outcome = Box::pin(ungate(writer, &pod, &slot, admission.as_deref())).await;
                Some(Response::Wrote { verb: Verb::Patch, target: pod, is_component, outcome })
            }
            Request::DryRun { digest, write } => {
                let failed = |outcome: &Outcome| tracing::debug!(namespace = %self.0.namespace, ?outcome, "a dry run failed");
                Some(Response::DryRun {
                    digest,
                    pod: Box::pin(writer.dry_run(&write)).await.inspect_err(failed),
                })
            }
            Request::Note(write) => {
                writer.send(&write).await;
                None
            }
            Request::KeepLog { job, container, attempt } => {
                let expired = attempt.saturating_sub(HISTORY);
                Box::pin(logs::keep_tail(writer, &job, &container, self.0.log_lines, attempt, expired)).await;
                None
            }
            Request::Confirm(target) => Some(Response::Exists(writer.exists(&target).await)),
            Request::Listen { containers, since } => Some(Response::Heard(
                match Box::pin(logs::line_after(writer, &self.0.namespace, containers, since)).await {
                    Ok(Some(at)) => Logs::LineAt(at.min(now())),
                    Ok(None) => Logs::Silent,
                    Err(error) => {
                        tracing::warn!(namespace = %self.0.namespace, %error, "cannot tell whether a job hangs");
                        Logs::UnreadableAt(now())
                    }
                },
            )),
        }
    }
}

/// The store keeps no pod's affinity, so the pod is read, and patched at the version read.
async fn ungate(writer: &Writer, target: &Target, slot: &Slot, admission: Option<&PodSetInfo>) -> Outcome {
    let pod = match writer.read::<DynamicObject>(target).await {
        Ok(pod) if pod.metadata.uid.as_ref() == Some(&target.uid) => pod,
        Ok(_) => return Outcome::Outdated,
        Err(outcome) => return outcome,
    };
    let mut stored = pod.data;
    stored["metadata"] = serde_json::json!({"annotations": pod.metadata.annotations});
    let Some(patch) = slots::release_patch(stored, slot, admission) else { return Outcome::Outdated };
    writer.send(&Target::new(target.kind.clone(), &pod.metadata).patch(patch)).await
}
