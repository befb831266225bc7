//! Carries the controller's tasks to the API server. Requests and replies get lost, and others write first.

use serde_json::{Value, json};

use super::api_server::{Key, Verb};
use super::objects::Object;
use super::{Actor, Situation, World};
use crate::api::names;
use crate::api::watch::version_number;
use crate::api::write::{self, Outcome, Target, Write};
use crate::controller::TaskResult;
use crate::lifecycle::slots;
use crate::lifecycle::task::Task;
use crate::model::Time;
use crate::operators::appwrapper::Logs;

fn key(target: &Target) -> Key {
    (target.kind.name.clone(), target.namespace.clone(), target.name.clone())
}

fn body(write: &Write) -> Value {
    serde_json::from_str(&write.text()).unwrap()
}

fn wrote(verb: write::Verb, target: Target, is_component: bool, outcome: Outcome) -> TaskResult {
    TaskResult::Wrote { verb, target, is_component, outcome }
}

/// How a task ends that gets no reply.
pub fn unanswered(task: &Task, now: Time) -> Option<TaskResult> {
    Some(match task {
        Task::Write(write) | Task::Component(write) => {
            let is_component = matches!(task, Task::Component(_));
            wrote(write.verb, write.target.clone(), is_component, Outcome::Unknown("no reply".into()))
        }
        Task::DryRun { digest, .. } => TaskResult::DryRun { digest: *digest, pod: None },
        Task::Confirm(_) => TaskResult::Exists(None),
        Task::Listen { .. } => TaskResult::Heard(Logs::UnreadableAt(now)),
        Task::Ungate { .. } | Task::Note(_) | Task::KeepLog { .. } => return None,
    })
}

impl World {
    /// Does the reading that a task begins with.
    pub(super) fn prepare(&self, task: Task) -> Result<Task, Box<TaskResult>> {
        let Task::Ungate { pod, slot, .. } = task else { return Ok(task) };
        let Some(found) = self.api.get(&key(&pod)).filter(|it| it.uid() == pod.uid && it.is_gated()) else {
            return Err(Box::new(wrote(write::Verb::Patch, pod, false, Outcome::Outdated)));
        };
        let (mut spec, version) = (found["spec"].clone(), found.text("/metadata/resourceVersion").into());
        slots::release(&mut spec, &slot);
        let spec = json!({"schedulingGates": spec["schedulingGates"], "affinity": spec["affinity"]});
        Ok(Task::Write(Target { version, ..pod }.patch(json!({"spec": spec}))))
    }

    pub(super) fn perform_unreliably(&mut self, task: Task) -> Option<TaskResult> {
        let (Task::Write(write) | Task::Component(write)) = &task else {
            return self.perform(Actor::Muster, task);
        };
        let target = key(&write.target);
        let is_untracked = |pod: &Value| pod["metadata"]["annotations"][names::UNTRACKED].is_string();
        let ends_a_removal =
            write.verb == write::Verb::Delete && self.api.get(&target).is_some_and(|it| is_untracked(it));
        if self.mishap(if ends_a_removal { 2 } else { 150 }) {
            self.met.extend(ends_a_removal.then_some(Situation::DeleteIsLost));
            return unanswered(&task, self.api.now);
        }
        if self.mishap(100) {
            self.touch(&target);
        }
        let lost = self.mishap(100).then(|| unanswered(&task, self.api.now));
        let result = self.perform(Actor::Muster, task);
        lost.unwrap_or(result)
    }

    pub(super) fn perform(&mut self, actor: Actor, task: Task) -> Option<TaskResult> {
        let is_component = matches!(task, Task::Component(_));
        Some(match task {
            Task::Write(write) | Task::Component(write) => {
                let outcome = self.write(actor, &write);
                wrote(write.verb, write.target, is_component, outcome)
            }
            Task::DryRun { digest, write } => {
                let pod = self.request(actor, Verb::DryRun, &key(&write.target), &body(&write)).ok();
                let pod = pod.and_then(|pod| serde_json::value::to_raw_value(&*pod).ok());
                TaskResult::DryRun { digest, pod }
            }
            Task::Confirm(target) => TaskResult::Exists(Some(self.api.get(&key(&target)).is_some())),
            Task::Listen { .. } => TaskResult::Heard(Logs::LineAt(self.api.now)),
            Task::Note(_) | Task::KeepLog { .. } => {
                self.checker.writes += 1;
                return None;
            }
            Task::Ungate { .. } => unreachable!("it is prepared as a write"),
        })
    }

    fn write(&mut self, actor: Actor, write @ Write { verb, target, .. }: &Write) -> Outcome {
        self.checker.writes += 1;
        let sent = match verb {
            write::Verb::Create | write::Verb::Apply => Verb::Create,
            write::Verb::Patch => Verb::Patch,
            write::Verb::PutStatus => Verb::PutStatus,
            write::Verb::PatchStatus => Verb::PatchStatus,
            write::Verb::Delete => Verb::Delete,
        };
        let key = key(target);
        match self.request(actor, sent, &key, &body(write)) {
            // Only for a pod does the reply to a delete have a version.
            Ok(_) if sent == Verb::Delete && key.0 != "Pod" && self.api.get(&key).is_none() => {
                Outcome::Stored(0)
            }
            Ok(object) => Outcome::Stored(version_number(object.text("/metadata/resourceVersion"))),
            Err((status, message)) => match Outcome::of_status(status, message, *verb) {
                Outcome::Taken { .. } => {
                    let holder =
                        self.api.get(&key).and_then(|it| it.items("/metadata/ownerReferences").first());
                    Outcome::Taken { controller: holder.map(|owner| owner.text("/uid").into()) }
                }
                outcome => outcome,
            },
        }
    }
}
