//! A process that runs the controller: its watches, which lag, and its writes, whose replies get lost.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use serde_json::{Value, json};

use super::api_server::{Key, Verb, key_of};
use super::objects::Object;
use super::{Action, Actor, World};
use crate::api::watch::{Change, Health, News, Update, version_number};
use crate::api::write::{self, Outcome, Target, Write};
use crate::control::{Batch, Controller, Effect, Ending, Input, Report, Role, Subscription};
use crate::lifecycle::appwrapper::Logs;
use crate::lifecycle::seats;
use crate::lifecycle::task::Task;
use crate::model::Time;

pub enum Signal {
    Wake(Time),
    /// A watch delivers all that it has missed.
    Deliver(usize),
    /// A request of this batch and strand reaches the API server.
    Call(u64, usize, Box<Task>),
    Reply(u64),
}

struct Watch {
    subscription: Subscription,
    /// How much of the log it has read. `None` until it has listed.
    read: Option<usize>,
    known: BTreeMap<Key, Rc<Value>>,
    is_due: bool,
}

#[derive(Default)]
struct Strand {
    stages: VecDeque<Vec<Task>>,
    unanswered: usize,
    endings: Vec<Ending>,
}

pub struct Leader {
    controller: Controller,
    pub since: Time,
    wake_at: Option<Time>,
    watches: BTreeMap<usize, Watch>,
    batches: BTreeMap<u64, (Report, Vec<Strand>)>,
}

fn key(target: &Target) -> Key {
    (target.kind.name.clone(), target.namespace.clone(), target.name.clone())
}

fn body(write: &Write) -> Value {
    serde_json::from_str(&write.text()).unwrap()
}

impl Watch {
    /// The updates that bring its receiver from what it knew of an object to `object`.
    fn follow(&mut self, key: &Key, object: Option<&Rc<Value>>) -> Vec<News<crate::control::Arrival>> {
        let Subscription { source, decode, .. } = &self.subscription;
        let is_selected =
            |it: &&Rc<Value>| source.labels.iter().all(|label| it["metadata"]["labels"][label].is_string());
        let identity = |object: &Value| serde_json::from_value(object["metadata"].clone()).unwrap();
        let object = object.filter(is_selected);
        let gone = self.known.remove(key).filter(|old| object.is_none_or(|new| new.uid() != old.uid()));
        self.known.extend(object.map(|object| (key.clone(), object.clone())));
        let set = object.map(|object| decode(Change::Set(identity(object), &object.to_string())));
        let changes = gone.map(|old| decode(Change::Gone(identity(&old)))).into_iter().chain(set);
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

    pub(super) fn notify_leader(&mut self, kind: &str) {
        let watches = self.leader.iter_mut().flat_map(|leader| &mut leader.watches);
        let idle = watches.filter(|(_, watch)| watch.subscription.source.kind.name == kind && !watch.is_due);
        for feed in idle.map(|(feed, watch)| (watch.is_due = true, *feed).1).collect::<Vec<_>>() {
            // The longest is how long a silent connection goes unnoticed.
            let slowest = if self.mishap(300) {
                21_000
            } else if self.mishap(20) {
                2000
            } else {
                30
            };
            self.after(1..slowest, Action::Leader(self.leaders, Signal::Deliver(feed)));
        }
    }

    /// Every watch ends, and lists again later.
    pub(super) fn expire_watches(&mut self) {
        let watches = self.leader.iter_mut().flat_map(|leader| &mut leader.watches);
        let feeds: Vec<usize> =
            watches.map(|(feed, watch)| ((watch.read, watch.is_due) = (None, true), *feed).1).collect();
        let down = |feed: &usize| {
            let news = News::Health(Health::Down { status: 410, message: "expired".into() });
            Input::Watch(Update { feed: *feed, version: 0, news })
        };
        self.step(feeds.iter().map(down).collect());
        feeds
            .into_iter()
            .for_each(|feed| self.after(100..8000, Action::Leader(self.leaders, Signal::Deliver(feed))));
    }

    pub(super) fn signal(&mut self, number: u32, signal: Signal) {
        let leader = self.leader.as_mut().filter(|_| number == self.leaders);
        match (signal, leader) {
            (Signal::Call(batch, strand, task), Some(_)) => self.call(batch, strand, *task),
            // What a killed leader had sent still arrives.
            (Signal::Call(.., task), None) => drop(self.perform(*task)),
            (Signal::Wake(at), Some(leader)) if leader.wake_at == Some(at) => {
                leader.wake_at = None;
                self.step(Vec::new());
            }
            (Signal::Deliver(feed), Some(_)) => self.deliver(feed),
            (Signal::Reply(batch), Some(leader)) => {
                let (mut report, strands) = leader.batches.remove(&batch).unwrap();
                report.endings = strands.into_iter().flat_map(|strand| strand.endings).collect();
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
                    let feed = subscription.feed;
                    leader.watches.insert(
                        feed,
                        Watch { subscription, read: None, known: BTreeMap::new(), is_due: true },
                    );
                    self.after(1..300, Action::Leader(number, Signal::Deliver(feed)));
                }
                Effect::Unwatch(feed) => drop(leader.watches.remove(&feed)),
                Effect::WakeAt(at) if leader.wake_at.replace(at) != Some(at) => {
                    self.at(
                        at.max(now + crate::model::Span::milliseconds(1)),
                        Action::Leader(number, Signal::Wake(at)),
                    );
                }
                Effect::WakeAt(_) | Effect::Readiness(_) => {}
                Effect::Run(Batch { key, lane, strands, .. }) => {
                    let (batch, count) = (self.planned, strands.len());
                    let strands = strands
                        .into_iter()
                        .map(|stages| Strand { stages: stages.into(), ..Strand::default() });
                    leader
                        .batches
                        .insert(batch, (Report { key, lane, endings: Vec::new() }, strands.collect()));
                    (0..count).for_each(|strand| self.send_next_stage(batch, strand));
                }
            }
        }
    }

    fn deliver(&mut self, feed: usize) {
        let Some(watch) = self.leader.as_mut().and_then(|leader| leader.watches.get_mut(&feed)) else {
            return;
        };
        let (kind, log) = (watch.subscription.source.kind.name.clone(), &self.api.log);
        let mut updates = Vec::new();
        let mut send = |version: usize, all: Vec<_>| {
            updates.extend(
                all.into_iter().map(|news| Input::Watch(Update { feed, version: version as u64, news })),
            );
        };
        match watch.read.replace(log.len()) {
            Some(read) => {
                for (at, change) in
                    log.iter().enumerate().skip(read).filter(|(_, change)| change.key.0 == kind)
                {
                    send(at + 1, watch.follow(&change.key, change.after.as_ref()));
                }
                send(log.len(), vec![News::Progress]);
            }
            None => {
                let listed = self.api.list(&kind).map(|object| key_of(object));
                for key in
                    watch.known.keys().cloned().chain(listed).collect::<std::collections::BTreeSet<_>>()
                {
                    send(0, watch.follow(&key, self.api.get(&key)));
                }
                send(log.len(), vec![News::Health(Health::Live)]);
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
        let Some((_, strands)) = self.leader.as_mut().and_then(|leader| leader.batches.get_mut(&batch))
        else {
            return;
        };
        let strand = &mut strands[at];
        strand.stages.retain(|stage| !stage.is_empty() && strand.endings.iter().all(Ending::is_success));
        let stage = strand.stages.pop_front().unwrap_or_default();
        strand.unanswered = stage.len();
        if strands.iter().all(|strand| strand.unanswered == 0 && strand.stages.iter().all(Vec::is_empty)) {
            return self.after(1..20, Action::Leader(self.leaders, Signal::Reply(batch)));
        }
        for task in stage {
            let slowest = if self.mishap(50) { 900 } else { 25 };
            self.after(1..slowest, Action::Leader(self.leaders, Signal::Call(batch, at, Box::new(task))));
        }
    }

    fn call(&mut self, batch: u64, at: usize, task: Task) {
        let ending = match task {
            Task::Write(write) if self.mishap(150) => Some(Ending::Wrote {
                verb: write.verb,
                target: write.target,
                is_component: false,
                outcome: Outcome::Unknown("it never arrived".into()),
            }),
            task => self.perform(task),
        };
        let ending = ending.map(|ending| match ending {
            Ending::Wrote { verb, target, is_component, .. } if self.mishap(100) => Ending::Wrote {
                verb,
                target,
                is_component,
                outcome: Outcome::Unknown("the reply was lost".into()),
            },
            ending => ending,
        });
        let Some((_, strands)) = self.leader.as_mut().and_then(|leader| leader.batches.get_mut(&batch))
        else {
            return;
        };
        strands[at].endings.extend(ending);
        strands[at].unanswered -= 1;
        if strands[at].unanswered == 0 {
            self.send_next_stage(batch, at);
        }
        if self.mishap(400) {
            self.kill_leader();
        }
    }

    fn perform(&mut self, task: Task) -> Option<Ending> {
        let is_component = matches!(task, Task::Component(_));
        let write = match task {
            Task::Write(write) | Task::Component(write) => write,
            Task::Ungate { pod, seat } => {
                let found =
                    self.api.get(&key(&pod)).filter(|found| found.uid() == pod.uid && found.is_gated());
                let Some(mut found) = found.map(|found| Value::clone(found)) else {
                    return Some(Ending::Wrote {
                        verb: write::Verb::Patch,
                        target: pod,
                        is_component,
                        outcome: Outcome::Outdated,
                    });
                };
                seats::release(&mut found["spec"], &seat);
                pod.patch(json!({"spec": found["spec"]}))
            }
            Task::DryRun { digest, write } => {
                let pod = self.request(Actor::Muster, Verb::DryRun, &key(&write.target), &body(&write)).ok();
                return Some(Ending::DryRun {
                    digest,
                    pod: pod.and_then(|pod| serde_json::value::to_raw_value(&*pod).ok()),
                });
            }
            Task::Confirm(target) => {
                return Some(Ending::Exists(Some(self.api.get(&key(&target)).is_some())));
            }
            Task::Listen { .. } => return Some(Ending::Heard(Logs::LineAt(self.api.now))),
            Task::Note(_) | Task::KeepLog { .. } => {
                self.checker.writes += 1;
                return None;
            }
        };
        let outcome = self.write(&write);
        Some(Ending::Wrote { verb: write.verb, target: write.target, is_component, outcome })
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
