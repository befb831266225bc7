//! A process that runs the controller: its watches, which lag, and its writes, whose replies get lost.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use serde_json::{Value, json};

use super::api_server::{self, Key, Verb, key_of};
use super::objects::Object;
use super::{Action, Actor, World};
use crate::api::watch::{Change, Health, Identity, News, Update, version_number};
use crate::api::write::{self, Outcome, Target, Write};
use crate::controller::{Batch, Controller, Effect, Input, Report, Role, Subscription, TaskResult};
use crate::lifecycle::slots;
use crate::lifecycle::task::Task;
use crate::model::Time;
use crate::operators::appwrapper::Logs;

pub enum Signal {
    Wake(Time),
    /// A watch delivers all that it has missed.
    Deliver(usize),
    /// A request of this batch and sequence reaches the API server.
    Call(u64, usize, Box<Task>),
    Reply(u64),
}

struct Watch {
    subscription: Subscription,
    /// The changes that it has yet to deliver. `None` until it has listed.
    missed: Option<Vec<api_server::Change>>,
    known: BTreeMap<Key, Identity>,
    is_due: bool,
}

#[derive(Default)]
struct Sequence {
    stages: VecDeque<Vec<Task>>,
    unanswered: usize,
    results: Vec<TaskResult>,
}

pub struct Leader {
    controller: Controller,
    pub since: Time,
    wake_at: Option<Time>,
    watches: BTreeMap<usize, Watch>,
    batches: BTreeMap<u64, (Report, Vec<Sequence>)>,
}

fn key(target: &Target) -> Key {
    (target.kind.name.clone(), target.namespace.clone(), target.name.clone())
}

fn body(write: &Write) -> Value {
    serde_json::from_str(&write.text()).unwrap()
}

fn identity(object: &Value) -> Identity {
    Identity {
        namespace: object.text("/metadata/namespace").into(),
        name: object.name().into(),
        uid: object.uid().into(),
        resource_version: object.text("/metadata/resourceVersion").into(),
    }
}

impl Watch {
    /// The updates that bring its receiver from what it knew of an object to `object`.
    fn follow(&mut self, key: &Key, object: Option<&Rc<Value>>) -> Vec<News<crate::controller::WatchEvent>> {
        let Subscription { source, decode, .. } = &self.subscription;
        let is_selected =
            |it: &&Rc<Value>| source.labels.iter().all(|label| it["metadata"]["labels"][label].is_string());
        let new = object.filter(is_selected).map(|object| (identity(object), object));
        let old = match &new {
            Some((identity, _)) => self.known.insert(key.clone(), identity.clone()),
            None => self.known.remove(key),
        };
        let gone = old.filter(|old| new.as_ref().is_none_or(|(new, _)| new.uid != old.uid));
        let set = new
            .map(|(identity, object)| decode(Change::Set(identity, &serde_json::to_string(object).unwrap())));
        let changes = gone.map(|old| decode(Change::Gone(old))).into_iter().chain(set);
        changes.map(|change| News::Change(change.unwrap())).collect()
    }
}

impl World {
    pub(super) fn elect(&mut self) {
        self.leaders += 1;
        let controller = Controller::new(self.config.clone(), Role::Leader, self.api.now);
        let (watches, batches) = Default::default();
        self.leader = Some(Leader { controller, since: self.api.now, wake_at: None, watches, batches });
        self.step(Vec::new());
    }

    pub(super) fn notify_leader(&mut self, change: &api_server::Change) {
        let mut idle = Vec::new();
        for (watch_id, watch) in self.leader.iter_mut().flat_map(|leader| &mut leader.watches) {
            if watch.subscription.source.kind.name == change.key.0 {
                watch.missed.iter_mut().for_each(|missed| missed.push(change.clone()));
                idle.extend((!std::mem::replace(&mut watch.is_due, true)).then_some(*watch_id));
            }
        }
        for watch_id in idle {
            // The longest is how long a silent connection goes unnoticed.
            let slowest = if self.mishap(300) {
                21_000
            } else if self.mishap(20) {
                2000
            } else {
                30
            };
            self.after(1..slowest, Action::Leader(self.leaders, Signal::Deliver(watch_id)));
        }
    }

    /// Every watch ends, and lists again later.
    pub(super) fn expire_watches(&mut self) {
        let watches = self.leader.iter_mut().flat_map(|leader| &mut leader.watches);
        let watch_ids: Vec<usize> = watches
            .map(|(watch_id, watch)| ((watch.missed, watch.is_due) = (None, true), *watch_id).1)
            .collect();
        let down = |watch_id: &usize| {
            let news = News::Health(Health::Down { status: 410, message: "expired".into() });
            Input::Watch(Update { watch: *watch_id, version: 0, news })
        };
        self.step(watch_ids.iter().map(down).collect());
        watch_ids.into_iter().for_each(|watch_id| {
            self.after(100..8000, Action::Leader(self.leaders, Signal::Deliver(watch_id)))
        });
    }

    pub(super) fn signal(&mut self, number: u32, signal: Signal) {
        let leader = self.leader.as_mut().filter(|_| number == self.leaders);
        match (signal, leader) {
            (Signal::Call(batch, sequence, task), Some(_)) => self.call(batch, sequence, *task),
            // What a killed leader had sent still arrives.
            (Signal::Call(.., task), None) => drop(self.perform(*task)),
            (Signal::Wake(at), Some(leader)) if leader.wake_at == Some(at) => {
                leader.wake_at = None;
                self.step(Vec::new());
            }
            (Signal::Deliver(watch_id), Some(_)) => self.deliver(watch_id),
            (Signal::Reply(batch), Some(leader)) => {
                let (mut report, sequences) = leader.batches.remove(&batch).unwrap();
                report.results = sequences.into_iter().flat_map(|sequence| sequence.results).collect();
                self.step(vec![Input::Done(report)]);
            }
            _ => {}
        }
    }

    fn step(&mut self, inputs: Vec<Input>) {
        let (now, number) = (self.api.now, self.leaders);
        let effects = self.leader.as_mut().map(|leader| leader.controller.step(inputs, now));
        for effect in effects.into_iter().flatten() {
            let Some(leader) = &mut self.leader else { return };
            match effect {
                Effect::Watch(subscription) => {
                    let watch_id = subscription.watch;
                    leader.watches.insert(
                        watch_id,
                        Watch { subscription, missed: None, known: BTreeMap::new(), is_due: true },
                    );
                    self.after(1..300, Action::Leader(number, Signal::Deliver(watch_id)));
                }
                Effect::Unwatch(watch_id) => drop(leader.watches.remove(&watch_id)),
                Effect::WakeAt(at) if leader.wake_at.replace(at) != Some(at) => {
                    self.at(
                        at.max(now + crate::model::Span::milliseconds(1)),
                        Action::Leader(number, Signal::Wake(at)),
                    );
                }
                Effect::WakeAt(_) | Effect::Readiness(_) => {}
                Effect::Run(Batch { key, lane, sequences, .. }) => {
                    let (batch, count) = (self.planned, sequences.len());
                    let sequences = sequences
                        .into_iter()
                        .map(|stages| Sequence { stages: stages.into(), ..Sequence::default() });
                    leader
                        .batches
                        .insert(batch, (Report { key, lane, results: Vec::new() }, sequences.collect()));
                    (0..count).for_each(|sequence| self.send_next_stage(batch, sequence));
                }
            }
        }
    }

    fn deliver(&mut self, watch_id: usize) {
        let Some(watch) = self.leader.as_mut().and_then(|leader| leader.watches.get_mut(&watch_id)) else {
            return;
        };
        let mut updates = Vec::new();
        let mut send = |version: u64, all: Vec<_>| {
            updates
                .extend(all.into_iter().map(|news| Input::Watch(Update { watch: watch_id, version, news })));
        };
        match watch.missed.replace(Vec::new()) {
            Some(missed) => {
                for change in missed {
                    send(change.version, watch.follow(&change.key, change.after.as_ref()));
                }
            }
            None => {
                let listed = self.api.list(&watch.subscription.source.kind.name).map(|object| key_of(object));
                for key in
                    watch.known.keys().cloned().chain(listed).collect::<std::collections::BTreeSet<_>>()
                {
                    send(0, watch.follow(&key, self.api.get(&key)));
                }
                send(self.api.version, vec![News::Health(Health::Live)]);
            }
        }
        watch.is_due = false;
        // The controller may take a turn between any two of them.
        while !updates.is_empty() {
            let rest = updates.split_off(self.random.usize(1..=updates.len()));
            self.step(std::mem::replace(&mut updates, rest));
        }
    }

    fn send_next_stage(&mut self, batch: u64, at: usize) {
        let Some((_, sequences)) = self.leader.as_mut().and_then(|leader| leader.batches.get_mut(&batch))
        else {
            return;
        };
        let sequence = &mut sequences[at];
        sequence
            .stages
            .retain(|stage| !stage.is_empty() && sequence.results.iter().all(TaskResult::is_success));
        let stage = sequence.stages.pop_front().unwrap_or_default();
        sequence.unanswered = stage.len();
        if sequences
            .iter()
            .all(|sequence| sequence.unanswered == 0 && sequence.stages.iter().all(Vec::is_empty))
        {
            return self.after(1..20, Action::Leader(self.leaders, Signal::Reply(batch)));
        }
        for task in stage {
            let slowest = if self.mishap(50) { 900 } else { 25 };
            self.after(1..slowest, Action::Leader(self.leaders, Signal::Call(batch, at, Box::new(task))));
        }
    }

    fn call(&mut self, batch: u64, at: usize, task: Task) {
        let result = match task {
            Task::Write(write) if self.mishap(150) => Some(TaskResult::Wrote {
                verb: write.verb,
                target: write.target,
                is_component: false,
                outcome: Outcome::Unknown("it never arrived".into()),
            }),
            task => self.perform(task),
        };
        let result = result.map(|result| match result {
            TaskResult::Wrote { verb, target, is_component, .. } if self.mishap(100) => TaskResult::Wrote {
                verb,
                target,
                is_component,
                outcome: Outcome::Unknown("the reply was lost".into()),
            },
            result => result,
        });
        let Some((_, sequences)) = self.leader.as_mut().and_then(|leader| leader.batches.get_mut(&batch))
        else {
            return;
        };
        sequences[at].results.extend(result);
        sequences[at].unanswered -= 1;
        if sequences[at].unanswered == 0 {
            self.send_next_stage(batch, at);
        }
        if self.mishap(400) {
            self.kill_leader();
        }
    }

    fn perform(&mut self, task: Task) -> Option<TaskResult> {
        let is_component = matches!(task, Task::Component(_));
        let write = match task {
            Task::Write(write) | Task::Component(write) => write,
            Task::Ungate { pod, slot, .. } => {
                let found =
                    self.api.get(&key(&pod)).filter(|found| found.uid() == pod.uid && found.is_gated());
                let Some(mut found) = found.map(|found| Value::clone(found)) else {
                    return Some(TaskResult::Wrote {
                        verb: write::Verb::Patch,
                        target: pod,
                        is_component,
                        outcome: Outcome::Outdated,
                    });
                };
                slots::release(&mut found["spec"], &slot);
                pod.patch(json!({"spec": found["spec"]}))
            }
            Task::DryRun { digest, write } => {
                let pod = self.request(Actor::Muster, Verb::DryRun, &key(&write.target), &body(&write)).ok();
                return Some(TaskResult::DryRun {
                    digest,
                    pod: pod.and_then(|pod| serde_json::value::to_raw_value(&*pod).ok()),
                });
            }
            Task::Confirm(target) => {
                return Some(TaskResult::Exists(Some(self.api.get(&key(&target)).is_some())));
            }
            Task::Listen { .. } => return Some(TaskResult::Heard(Logs::LineAt(self.api.now))),
            Task::Note(_) | Task::KeepLog { .. } => {
                self.checker.writes += 1;
                return None;
            }
        };
        let outcome = self.write(&write);
        Some(TaskResult::Wrote { verb: write.verb, target: write.target, is_component, outcome })
    }

    fn write(&mut self, write @ Write { verb, target, .. }: &Write) -> Outcome {
        self.checker.writes += 1;
        let sent = match verb {
            write::Verb::Create | write::Verb::Apply => Verb::Create,
            write::Verb::Patch => Verb::Patch,
            write::Verb::PutStatus => Verb::PutStatus,
            write::Verb::PatchStatus => Verb::PatchStatus,
            write::Verb::Delete => Verb::Delete,
        };
        let key = key(target);
        match self.request(Actor::Muster, sent, &key, &body(write)) {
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
