//! A process that runs the controller: its lease, which it may lose, its steps and its batches.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::faults::Fault;
use super::requests::unanswered;
use super::watches::Watch;
use super::{Action, Actor, Situation, World};
use crate::api::history::{Entry, Receipt};
use crate::controller::{Batch, Controller, Effect, Input, Report, Response, Role};
use crate::lifecycle::request::Request;
use crate::model::{Span, Time};

/// How long after it may no longer begin a write a leader cancels those in flight.
const LAST_WRITES: Span = Span::seconds(4);

/// A batch, and one of its sequences.
type Place = (u64, usize);

pub enum Signal {
    Wake(Time),
    /// A watch delivers what it has missed.
    Deliver(usize),
    Disconnect(Vec<usize>),
    /// A request reaches the API server. One with no place has been given up on.
    Call(Option<Place>, Box<Request>),
    Answer(Place, Option<Response>),
    Report(u64),
    /// Entries reach the history, which may fail to say so.
    Record(Vec<Entry>),
    Recorded(Receipt),
    /// It has not renewed its lease in time, or has at last.
    MayWrite(bool),
    /// A standby takes its lease.
    Depose,
}

#[derive(Default)]
struct Sequence {
    stages: VecDeque<Vec<Request>>,
    unanswered: usize,
    results: Vec<Response>,
}

pub struct Leader {
    pub controller: Controller,
    pub since: Time,
    wake_at: Option<Time>,
    /// While its renewals fail: the time from which it begins no write.
    lapses_at: Option<Time>,
    pub watches: BTreeMap<usize, Watch>,
    batches: BTreeMap<u64, (Report, Vec<Sequence>)>,
}

impl World {
    pub(super) fn elect(&mut self) {
        self.leaders += 1;
        let (since, (watches, batches)) = (self.api.now, Default::default());
        let mut controller = Controller::new(self.config.clone(), Role::Leader, since);
        controller.cache.packs_above = self.packs_jobs.then_some(0);
        self.leader = Some(Leader { controller, since, wake_at: None, lapses_at: None, watches, batches });
        self.step(Vec::new());
    }

    pub(super) fn kill_leader(&mut self) {
        let Some(leader) = self.leader.take() else { return };
        self.excuse_collected_pods();
        // Only a leader with nothing in flight releases its lease.
        let soonest = if leader.batches.is_empty() { 1000 } else { 13_000 };
        let slowest = if self.mishap(4) { 100_000 } else { 16_000 };
        self.after(soonest..slowest, Action::Strike(Fault::Elect));
        if self.mishap(4) {
            self.strike_unseen();
        }
    }

    /// Its last renewal was up to 2 s ago. Either a standby takes over, or it renews in the end.
    pub(super) fn stop_renewals(&mut self) {
        let Some(leader) = self.leader.as_mut().filter(|leader| leader.lapses_at.is_none()) else { return };
        let left = self.random.i64(8000..10_000);
        leader.lapses_at = Some(self.api.now + Span::milliseconds(left));
        self.tell_leader(left..left + 1, Signal::MayWrite(false));
        match self.random.u8(..3) {
            0 => self.tell_leader(left + 4000..left + 20_000, Signal::MayWrite(true)),
            _ => self.tell_leader(left + 5000..left + 6000, Signal::Depose),
        }
    }

    pub(super) fn tell_leader(&mut self, millis: Range<i64>, signal: Signal) {
        self.after(millis, Action::Leader(self.leaders, signal));
    }

    pub(super) fn signal(&mut self, number: u32, signal: Signal) {
        let is_deposed = number < self.leaders;
        match (signal, self.leader.as_mut().filter(|_| !is_deposed)) {
            (Signal::Call(Some(place), request), Some(_)) => self.call(place, *request),
            // What a killed leader was about to send may or may not have left it.
            (Signal::Call(Some(_), _), None) if self.random.bool() => {}
            (Signal::Call(_, request), _) if is_deposed => {
                let version = self.api.version;
                self.perform(Actor::Deposed, *request);
                self.met.extend((self.api.version > version).then_some(Situation::TwoLeadersWrite));
            }
            (Signal::Call(None, request), _) => drop(self.perform(Actor::Cancelled, *request)),
            (Signal::Call(Some(_), request), None) => drop(self.perform(Actor::Muster, *request)),
            (Signal::Record(entries), _) => self.record(number, entries),
            (Signal::Recorded(receipt), Some(_)) => self.step(vec![Input::Recorded(receipt)]),
            (Signal::Wake(at), Some(leader)) if leader.wake_at == Some(at) => self.step(Vec::new()),
            (Signal::Deliver(watch), Some(_)) => self.deliver(watch),
            (Signal::Disconnect(watches), Some(_)) => self.disconnect(watches),
            (Signal::Answer(place, result), Some(_)) => self.answer(place, result),
            (Signal::Report(batch), Some(leader)) => {
                let (mut report, sequences) = leader.batches.remove(&batch).unwrap();
                report.results = sequences.into_iter().flat_map(|sequence| sequence.results).collect();
                self.step(vec![Input::Done(report)]);
            }
            (Signal::MayWrite(may_write), Some(leader)) => {
                leader.lapses_at.take_if(|_| may_write);
                self.step(vec![Input::MayWrite(may_write)]);
            }
            (Signal::Depose, Some(_)) => self.elect(),
            _ => {}
        }
    }

    pub(super) fn step(&mut self, inputs: Vec<Input>) {
        let Some(leader) = &mut self.leader else { return };
        let (now, earlier) = (self.api.now, leader.wake_at.take());
        for effect in leader.controller.step(inputs, now) {
            let Some(leader) = &mut self.leader else { return };
            match effect {
                Effect::Watch(subscription) => {
                    let number = subscription.watch;
                    leader.watches.insert(number, Watch::new(subscription));
                    self.tell_leader(1..300, Signal::Deliver(number));
                }
                Effect::Unwatch(number) => drop(leader.watches.remove(&number)),
                Effect::WakeAt(at) => {
                    let at = at.max(now + Span::milliseconds(1));
                    leader.wake_at = Some(at);
                    if earlier != Some(at) {
                        self.at(at, Action::Leader(self.leaders, Signal::Wake(at)));
                    }
                }
                Effect::Readiness(_) => {}
                Effect::Worker(connection, effect) => {
                    let member = self.member.as_mut().expect("only a manager has workers");
                    member.effects.push(((self.leaders, connection), effect));
                }
                Effect::Record(entries) => self.send_records(entries),
                Effect::Run(Batch { key, lane, sequences, .. }) => {
                    let (batch, count) = (self.planned, sequences.len());
                    let sequences = sequences
                        .into_iter()
                        .map(|stages| Sequence { stages: stages.into(), ..Sequence::default() });
                    let report = Report { key, lane, results: Vec::new() };
                    leader.batches.insert(batch, (report, sequences.collect()));
                    (0..count).for_each(|sequence| self.send_next_stage((batch, sequence)));
                }
            }
        }
    }

    fn sequences(&mut self, batch: u64) -> &mut [Sequence] {
        &mut self.leader.as_mut().unwrap().batches.get_mut(&batch).unwrap().1
    }

    fn send_next_stage(&mut self, place @ (batch, at): Place) {
        let sequences = self.sequences(batch);
        let sequence = &mut sequences[at];
        let may_go_on = sequence.results.iter().all(Response::is_success);
        sequence.stages.retain(|stage| may_go_on && !stage.is_empty());
        let stage = sequence.stages.pop_front().unwrap_or_default();
        sequence.unanswered = stage.len();
        if sequences.iter().all(|it| it.unanswered == 0 && it.stages.iter().all(Vec::is_empty)) {
            return self.tell_leader(1..20, Signal::Report(batch));
        }
        stage.into_iter().for_each(|request| self.send(place, request));
    }

    fn send(&mut self, place: Place, request: Request) {
        let request = match self.prepare(request) {
            Ok(request) => Box::new(request),
            Err(result) => return self.tell_leader(1..25, Signal::Answer(place, Some(*result))),
        };
        if self.mishap(300) {
            self.stop_renewals();
        }
        let (now, lapses_at) = (self.api.now, self.leader.as_ref().and_then(|leader| leader.lapses_at));
        // It is held up by a frozen process or a busy API server, or by a slow webhook.
        let slowest = if lapses_at.is_some() && self.random.u8(..3) > 0 {
            45_000
        } else if self.mishap(400) {
            12_000
        } else if self.mishap(50) {
            900
        } else {
            25
        };
        let arrives = now + Span::milliseconds(self.random.i64(1..slowest));
        let Some(lapses_at) = lapses_at.filter(|at| now >= *at || arrives >= *at + LAST_WRITES) else {
            return self.at(arrives, Action::Leader(self.leaders, Signal::Call(Some(place), request)));
        };
        self.checker.cannot_know_pods |= matches!(*request, Request::DryRun { .. });
        let (answer, is_begun) = (Signal::Answer(place, unanswered(&request, now)), now < lapses_at);
        self.at(if is_begun { lapses_at + LAST_WRITES } else { now }, Action::Leader(self.leaders, answer));
        if is_begun {
            self.at(arrives, Action::Leader(self.leaders, Signal::Call(None, request)));
        }
    }

    fn call(&mut self, place: Place, request: Request) {
        let result = self.perform_unreliably(request);
        self.answer(place, result);
        if self.mishap(400) {
            self.kill_leader();
        }
    }

    fn answer(&mut self, place @ (batch, at): Place, result: Option<Response>) {
        let sequence = &mut self.sequences(batch)[at];
        sequence.results.extend(result);
        sequence.unanswered -= 1;
        if sequence.unanswered == 0 {
            self.send_next_stage(place);
        }
    }
}
