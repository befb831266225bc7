//! Carries the controller's requests to the API server. Requests and replies get lost, and others write first.

use serde_json::Value;

use super::api_server::{Key, Verb};
use super::objects::Object;
use super::{Actor, Situation, World};
use crate::api::names;
use crate::api::watch::version_number;
use crate::api::write::{self, Outcome, Target, Write};
use crate::controller::Response;
use crate::lifecycle::request::Request;
use crate::lifecycle::slots;
use crate::model::Time;
use crate::operators::appwrapper::Logs;

fn key(target: &Target) -> Key {
    (target.kind.name.clone(), target.namespace.clone(), target.name.clone())
}

fn body(write: &Write) -> Value {
    serde_json::from_str(&write.text()).unwrap()
}

fn wrote(verb: write::Verb, target: Target, is_component: bool, outcome: Outcome) -> Response {
    Response::Wrote { verb, target, is_component, outcome }
}

/// How a request ends that gets no reply.
pub fn unanswered(request: &Request, now: Time) -> Option<Response> {
    Some(match request {
        Request::Write(write) | Request::Component(write) => {
            let is_component = matches!(request, Request::Component(_));
            wrote(write.verb, write.target.clone(), is_component, Outcome::Unknown("no reply".into()))
        }
        Request::DryRun { digest, .. } => {
            Response::DryRun { digest: *digest, pod: Err(Outcome::Unknown("no reply".into())) }
        }
        Request::Confirm(_) => Response::Exists(None),
        Request::Listen { .. } => Response::Heard(Logs::UnreadableAt(now)),
        Request::Ungate { .. } | Request::Note(_) | Request::KeepLog { .. } => return None,
    })
}

impl World {
    /// Does the reading that a request begins with.
    pub(super) fn prepare(&self, request: Request) -> Result<Request, Box<Response>> {
        let Request::Ungate { pod, slot, admission } = request else { return Ok(request) };
        let found = self.api.get(&key(&pod)).filter(|it| it.uid() == pod.uid);
        let patch =
            found.and_then(|found| slots::release_patch(Value::clone(found), &slot, admission.as_deref()));
        let (Some(found), Some(patch)) = (found, patch) else {
            return Err(Box::new(wrote(write::Verb::Patch, pod, false, Outcome::Outdated)));
        };
        let version = found.text("/metadata/resourceVersion").into();
        Ok(Request::Write(Target { version, ..pod }.patch(patch)))
    }

    pub(super) fn perform_unreliably(&mut self, request: Request) -> Option<Response> {
        let (Request::Write(write) | Request::Component(write)) = &request else {
            return self.perform(Actor::Muster, request);
        };
        let target = key(&write.target);
        let is_untracked = |pod: &Value| pod["metadata"]["annotations"][names::UNTRACKED].is_string();
        let ends_a_removal =
            write.verb == write::Verb::Delete && self.api.get(&target).is_some_and(|it| is_untracked(it));
        if self.mishap(if ends_a_removal { 2 } else { 150 }) {
            self.met.extend(ends_a_removal.then_some(Situation::DeleteIsLost));
            return unanswered(&request, self.api.now);
        }
        if self.mishap(100) {
            self.touch(&target);
        }
        let lost = self.mishap(100).then(|| unanswered(&request, self.api.now));
        let result = self.perform(Actor::Muster, request);
        lost.unwrap_or(result)
    }

    pub(super) fn perform(&mut self, actor: Actor, request: Request) -> Option<Response> {
        let is_component = matches!(request, Request::Component(_));
        Some(match request {
            Request::Write(write) | Request::Component(write) => {
                let outcome = self.write(actor, &write);
                wrote(write.verb, write.target, is_component, outcome)
            }
            Request::DryRun { digest, write } => {
                let pod = self.request(actor, Verb::DryRun, &key(&write.target), &body(&write));
                let pod = pod.map(|pod| serde_json::value::to_raw_value(&*pod).unwrap());
                let pod = pod.map_err(|(status, why)| Outcome::of_status(status, why, write.verb));
                Response::DryRun { digest, pod }
            }
            Request::Confirm(target) => Response::Exists(Some(self.api.get(&key(&target)).is_some())),
            Request::Listen { .. } => Response::Heard(Logs::LineAt(self.api.now)),
            Request::Note(_) | Request::KeepLog { .. } => {
                self.checker.writes += 1;
                return None;
            }
            Request::Ungate { .. } => unreachable!("it is prepared as a write"),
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
