//! Carries out the tasks of one look at one key, and reports how each ended.

use futures::future::join_all;
use kube::api::DynamicObject;
use serde_json::json;
use serde_json::value::RawValue;

use super::agenda::{Key, Lane};
use super::now;
use crate::api::write::{Target, Verb};
use crate::cluster::logs;
use crate::cluster::watch::version_number;
use crate::cluster::writer::{self, Outcome, Writer};
use crate::lifecycle::appwrapper::{HISTORY, Logs};
use crate::lifecycle::seats::{self, Seat};
use crate::lifecycle::task::{Stages, Task};
use crate::model::Name;

pub struct Batch {
    pub key: Key,
    pub lane: Lane,
    pub namespace: Name,
    /// Each runs by itself, whatever becomes of the others.
    pub strands: Vec<Stages>,
    pub log_lines: u32,
}

pub enum Ending {
    Wrote {
        verb: Verb,
        target: Target,
        is_component: bool,
        outcome: Outcome,
    },
    /// Whether a component exists, if the API server answered.
    Exists(Option<bool>),
    Heard(Logs),
    /// The pod as it would be stored, without its bulk. `None` if it was refused, or nothing answered.
    DryRun {
        digest: u64,
        pod: Option<Box<RawValue>>,
    },
}

pub struct Report {
    pub key: Key,
    pub lane: Lane,
    pub endings: Vec<Ending>,
}

impl Ending {
    pub fn is_success(&self) -> bool {
        match self {
            Self::Wrote { verb: Verb::Delete, target, outcome: Outcome::Outdated, .. } => {
                target.version.is_empty()
            }
            // A write that changed nothing would be repeated at once, and for ever.
            Self::Wrote { verb, target, outcome: Outcome::Stored(version), .. } => {
                *verb == Verb::Delete || *version != version_number(&target.version)
            }
            Self::Wrote { .. } => false,
            Self::Exists(exists) => *exists == Some(false),
            Self::Heard(_) | Self::DryRun { .. } => true,
        }
    }
}

impl Batch {
    pub fn run(mut self, writer: Writer) -> impl Future<Output = Report> {
        let mut strands = std::mem::take(&mut self.strands);
        // At once, because one turn of the loop makes many batches before any of them is polled.
        for task in strands.iter_mut().flatten().flatten() {
            if let Task::Write(write) | Task::Component(write) | Task::DryRun { write, .. } = task {
                writer::pack(write);
            }
        }
        async move {
            let endings = join_all(strands.into_iter().map(|stages| self.strand(stages, &writer))).await;
            Report { key: self.key, lane: self.lane, endings: endings.into_iter().flatten().collect() }
        }
    }

    async fn strand(&self, stages: Stages, writer: &Writer) -> Vec<Ending> {
        let mut endings = Vec::new();
        for stage in stages {
            endings.extend(
                join_all(stage.into_iter().map(|task| self.task(task, writer))).await.into_iter().flatten(),
            );
            if !endings.iter().all(Ending::is_success) {
                break;
            }
        }
        endings
    }

    async fn task(&self, task: Task, writer: &Writer) -> Option<Ending> {
        let is_component = matches!(task, Task::Component(_));
        match task {
            Task::Write(write) | Task::Component(write) => {
                let outcome = writer.send(&write).await;
                Some(Ending::Wrote { verb: write.verb, target: write.target, is_component, outcome })
            }
            Task::Ungate { pod, seat } => {
                let outcome = Box::pin(ungate(writer, &pod, &seat)).await;
                Some(Ending::Wrote { verb: Verb::Patch, target: pod, is_component, outcome })
            }
            Task::DryRun { digest, write } => {
                let failed = |outcome: &Outcome| tracing::debug!(namespace = %self.namespace, ?outcome, "a dry run failed");
                Some(Ending::DryRun {
                    digest,
                    pod: Box::pin(writer.dry_run(&write)).await.inspect_err(failed).ok(),
                })
            }
            Task::Note(write) => {
                writer.send(&write).await;
                None
            }
            Task::KeepLog { wrapper, container, attempt } => {
                let expired = attempt.saturating_sub(HISTORY);
                Box::pin(logs::keep_tail(writer, &wrapper, &container, self.log_lines, attempt, expired))
                    .await;
                None
            }
            Task::Confirm(target) => Some(Ending::Exists(writer.exists(&target).await)),
            Task::Listen { containers, since } => Some(Ending::Heard(
                match Box::pin(logs::line_after(writer, &self.namespace, containers, since)).await {
                    Ok(Some(at)) => Logs::LineAt(at.min(now())),
                    Ok(None) => Logs::Silent,
                    Err(error) => {
                        tracing::warn!(namespace = %self.namespace, %error, "cannot tell whether a job hangs");
                        Logs::UnreadableAt(now())
                    }
                },
            )),
        }
    }
}

/// The store keeps no pod's affinity, so the pod is read, and patched at the version read.
async fn ungate(writer: &Writer, target: &Target, seat: &Seat) -> Outcome {
    let mut pod = match writer.read::<DynamicObject>(target).await {
        Ok(pod) if pod.metadata.uid.as_ref() == Some(&target.uid) => pod,
        Ok(_) => return Outcome::Outdated,
        Err(outcome) => return outcome,
    };
    let spec = &mut pod.data["spec"];
    if spec["schedulingGates"].as_array().is_none_or(Vec::is_empty) {
        return Outcome::Outdated;
    }
    seats::release(spec, seat);
    let patch = json!({"spec": {"schedulingGates": spec["schedulingGates"], "affinity": spec["affinity"]}});
    let write = Target::new(target.kind.clone(), &pod.metadata).patch(patch);
    drop(pod);
    writer.send(&write).await
}
