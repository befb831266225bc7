//! The manager's connections to its workers.

use std::collections::{BTreeMap, VecDeque};

use super::super::Actor;
use super::super::api_server::Change;
use super::super::requests::unanswered;
use super::super::watches::Watch;
use super::{Event, Fleet, Situation, WORKERS};
use crate::api::write::Verb;
use crate::controller::{Batch, Input, Report, Response, WorkerEffect, WorkerInput};
use crate::lifecycle::request::Request;

/// The number of a leader, and that of one of its connections.
pub type LineId = (u32, u32);

pub struct Line {
    worker: usize,
    watches: BTreeMap<usize, Watch>,
}

pub enum Traffic {
    Deliver(usize),
    /// A watch's silence is noticed.
    End(usize),
    /// The first of a batch's remaining requests arrives.
    Call(Report, VecDeque<Request>),
    /// A request arrives that was given up on.
    Straggle(Box<Request>),
    Done(Report),
}

impl Fleet {
    fn send(&mut self, id: LineId, slowest: i64, traffic: Traffic) {
        let slowest = if self.manager.mishap(40) { slowest.max(8000) } else { slowest };
        self.after(1..slowest, Event::Traffic(id, traffic));
    }

    fn is_heard(&self, (leader, _): LineId) -> bool {
        self.manager.leader.is_some() && leader == self.manager.leaders
    }

    fn tell(&mut self, id: LineId, input: WorkerInput) {
        if self.is_heard(id) {
            self.manager.step(vec![Input::Worker(id.1, input)]);
        }
    }

    fn tell_of_watch(&mut self, id: LineId, input: Input) {
        let Input::Watch(update) = input else { unreachable!("a watch has only updates") };
        self.tell(id, WorkerInput::Watch(update));
    }

    pub(super) fn carry_out(&mut self, id: LineId, effect: WorkerEffect) {
        match effect {
            WorkerEffect::Connect(credentials) => {
                let worker = WORKERS.iter().position(|name| credentials.server.ends_with(name)).unwrap();
                self.lines.insert(id, Line { worker, watches: BTreeMap::new() });
            }
            WorkerEffect::Disconnect => self.lines.get_mut(&id).into_iter().for_each(|it| it.watches.clear()),
            WorkerEffect::Watch(subscription) => {
                let number = subscription.watch;
                self.lines.get_mut(&id).unwrap().watches.insert(number, Watch::new(subscription));
                self.send(id, 300, Traffic::Deliver(number));
            }
            WorkerEffect::Run(Batch { key, lane, sequences, .. }) => {
                let requests = sequences.into_iter().flatten().flatten().collect();
                self.send(id, 50, Traffic::Call(Report { key, lane, results: Vec::new() }, requests));
            }
        }
    }

    pub(super) fn announce(&mut self, worker: usize, change: &Change) {
        let leader = self.manager.leaders;
        let lines = self.lines.iter_mut().filter(|(id, line)| id.0 == leader && line.worker == worker);
        let watches = lines.flat_map(|(id, line)| line.watches.iter_mut().map(move |watch| (*id, watch)));
        let idle: Vec<_> =
            watches.filter_map(|(id, (number, it))| it.note(change).then_some((id, *number))).collect();
        idle.into_iter().for_each(|(id, number)| self.send(id, 50, Traffic::Deliver(number)));
    }

    pub(super) fn cut_off(&mut self, worker: usize) {
        self.is_cut_off[worker] = true;
        let lines = self.lines.iter().filter(|(_, line)| line.worker == worker);
        let silent: Vec<_> =
            lines.flat_map(|(id, line)| line.watches.keys().map(move |it| (*id, *it))).collect();
        silent.into_iter().for_each(|(id, number)| self.send(id, 21_000, Traffic::End(number)));
    }

    pub(super) fn pass(&mut self, id: LineId, traffic: Traffic) {
        let (is_heard, line) = (self.is_heard(id), self.lines.get_mut(&id).unwrap());
        let (worker, is_cut_off) = (&mut self.workers[line.worker], self.is_cut_off[line.worker]);
        match traffic {
            Traffic::Deliver(number) | Traffic::End(number)
                if !is_heard || !line.watches.contains_key(&number) => {}
            Traffic::Deliver(number) if is_cut_off => self.send(id, 21_000, Traffic::End(number)),
            Traffic::Deliver(number) => {
                let inputs = line.watches.get_mut(&number).unwrap().drain(&worker.api, false);
                inputs.into_iter().for_each(|input| self.tell_of_watch(id, input));
            }
            Traffic::End(number) => {
                let watch = line.watches.get_mut(&number).unwrap();
                let input = watch.end();
                if self.random.bool() {
                    watch.expire();
                }
                self.tell_of_watch(id, input);
                self.send(id, 10_000, Traffic::Deliver(number));
            }
            Traffic::Straggle(request) => drop(worker.perform(Actor::Others, *request)),
            Traffic::Done(report) => self.tell(id, WorkerInput::Done(report)),
            Traffic::Call(mut report, mut requests) => {
                let request = requests.pop_front().unwrap();
                let creates = matches!(&request, Request::Write(write) if write.verb == Verb::Create);
                if is_cut_off || self.manager.mishap(40) {
                    report.results.extend(unanswered(&request, worker.api.now));
                    if self.random.bool() {
                        self.send(id, 45_000, Traffic::Straggle(request.into()));
                    }
                    return self.send(id, 30_000, Traffic::Done(report));
                }
                report.results.extend(worker.perform(Actor::Others, request));
                if creates && is_heard && self.manager.mishap(15) {
                    self.met.insert(Situation::ManagerDiesInMidDispatch);
                    self.manager.kill_leader();
                }
                let goes_on = self.is_heard(id)
                    && !requests.is_empty()
                    && report.results.iter().all(Response::is_success);
                self.send(
                    id,
                    50,
                    if goes_on { Traffic::Call(report, requests) } else { Traffic::Done(report) },
                );
            }
        }
    }
}
