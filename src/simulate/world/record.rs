//! One job in the replay, and the books of its time.

use std::ops::Range;

use super::{World, time};
use crate::model::{Name, Occupant, RESIZES_REMEMBERED, Span, Time, after, growth_wait};
use crate::simulate::goodput::{GpuHours, Setback};
use crate::simulate::scenario::{Route, Scenario};
use crate::simulate::trace::TracedJob;
use crate::simulate::training::{Pace, Progress};
use crate::simulate::{MILLIS_PER_HOUR, Millis};

pub struct Record<'a> {
    pub job: &'a TracedJob,
    pub route: &'a Route,
    /// The time for which it has trained or made periodic saves.
    pub ran: Millis,
    /// The same, times its GPUs.
    pub gpu_millis: f64,
    pub ending: Option<Ending>,
    pub(super) state: State,
    /// When it entered that state.
    pub(super) since: Millis,
    /// When it next moves on by itself.
    pub(super) due: Option<Millis>,
    pub(super) pace: Pace,
    pub(super) priority: i32,
    pub(super) queued_at: Millis,
    pub(super) admitted_at: Millis,
    /// When it last started or changed its size.
    pub(super) resized_at: Millis,
    pub(super) grown_at: Vec<Millis>,
    pub(super) restarted_at: Option<Millis>,
    /// Its time limit, less the time for which it has been admitted before.
    pub(super) limit: Option<Millis>,
    /// Its number of pods in the trace.
    pub(super) size: u32,
    /// The node of each pod that it is charged for.
    pub(super) nodes: Vec<Option<Name>>,
    /// Those of them that have failed.
    pub(super) lost_nodes: Vec<Name>,
    pub(super) pods: Vec<Occupant>,
    /// Training that no checkpoint has yet, in pods times milliseconds.
    pub(super) work_left: i128,
    /// The part of that which it has done, while it saves on notice.
    pub(super) unsaved: i128,
    /// What it is recovering from, until it trains again.
    pub(super) setback: Option<Setback>,
    pub(super) setbacks: u32,
    pub(super) faults_in_a_row: u32,
}

pub enum Ending {
    Finished(Millis),
    /// Stopped by its time limit.
    TimedOut(Millis),
    /// Why it cannot start.
    Never(String),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Absent,
    Waiting,
    /// Its pods start, and load its checkpoint, until then.
    Starting(Millis),
    Running,
    /// It has had notice. A save that is too slow does not complete.
    Saving {
        completes: bool,
        then: Sequel,
    },
    Stopping(Sequel),
    /// It has lost a node, which has yet to be noticed and acted on.
    Stalled,
}

/// What follows once a job's pods have stopped.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sequel {
    /// It keeps its admission, at another size.
    Resize,
    /// It waits in its old place.
    Requeue,
    /// It waits at the back, with a fresh time limit.
    NextSlot,
    End,
}

impl<'a> Record<'a> {
    pub(super) fn new(job: &'a TracedJob, scenario: &'a Scenario, is_urgent: bool) -> Result<Self, String> {
        let route = scenario.route(job)?;
        let size = route.pods_for(job.gpus);
        Ok(Self {
            job,
            route,
            ran: 0,
            gpu_millis: 0.0,
            ending: None,
            state: State::Absent,
            since: job.submitted,
            due: None,
            pace: scenario.training.pace_of(job)?,
            priority: job.priority.saturating_add(is_urgent.into()),
            queued_at: job.submitted,
            admitted_at: job.submitted,
            resized_at: job.submitted,
            grown_at: Vec::new(),
            restarted_at: None,
            limit: scenario.time_limit(job),
            size,
            nodes: Vec::new(),
            lost_nodes: Vec::new(),
            pods: Vec::new(),
            work_left: i128::from(job.duration) * i128::from(size),
            unsaved: 0,
            setback: None,
            setbacks: 0,
            faults_in_a_row: 0,
        })
    }

    /// Whether it is on its way out of its admission.
    pub(super) fn is_leaving(&self) -> bool {
        matches!(self.state, State::Saving { then, .. } | State::Stopping(then) if then != Sequel::Resize)
    }

    /// When it may grow, if it runs on as it does now.
    pub(super) fn growth_window(&self, interval: Span) -> Range<Time> {
        let settled = time(self.resized_at);
        let latest = self.grown_at.iter().rev().take(RESIZES_REMEMBERED);
        let wait = growth_wait(interval, latest.copied().map(time), settled);
        let last = |limit: Millis| after(time(self.admitted_at + limit), -wait);
        after(settled, wait)..self.limit.map_or(Time::MAX_UTC, last)
    }

    /// From its last checkpoint to its end, at its present size. Speed is in proportion to pods.
    pub(super) fn time_to_finish(&self) -> Millis {
        let training = self.work_left.unsigned_abs().div_ceil(self.nodes.len().max(1) as u128);
        self.pace.time_for(training as Millis)
    }

    /// A job of 12 GPUs on two nodes of 8 counts as 6 for each pod.
    pub(super) fn gpus_each(&self) -> f64 {
        f64::from(self.job.gpus) / f64::from(self.size)
    }

    fn gpu_hours(&self, work: i128) -> f64 {
        work as f64 * self.gpus_each() / MILLIS_PER_HOUR
    }

    /// Books the time since it entered its state.
    fn settle(&mut self, now: Millis, books: &mut GpuHours) {
        let (elapsed, pods) = (now - std::mem::replace(&mut self.since, now), self.nodes.len() as i128);
        let held = i128::from(elapsed) * pods;
        if self.state != State::Running {
            let idle = self.gpu_hours(held);
            match self.setback {
                Some(setback) => books.cost_of(setback).idle += idle,
                None => books.starting += idle,
            }
            return;
        }
        let Progress { saved, unsaved } = self.pace.progress(elapsed);
        self.ran += elapsed;
        self.gpu_millis += held as f64 * self.gpus_each();
        books.checkpoints += self.gpu_hours(held - i128::from(saved + unsaved) * pods);
        self.unsaved = i128::from(saved) * pods;
        self.keep_unsaved(books);
        self.unsaved = i128::from(unsaved) * pods;
    }

    pub(super) fn keep_unsaved(&mut self, books: &mut GpuHours) {
        let work = std::mem::take(&mut self.unsaved).min(self.work_left);
        self.work_left -= work;
        books.useful += self.gpu_hours(work);
    }

    pub(super) fn discard_unsaved(&mut self, setback: Setback, books: &mut GpuHours) {
        let work = std::mem::take(&mut self.unsaved);
        books.cost_of(setback).discarded += self.gpu_hours(work);
    }
}

impl World<'_> {
    /// The only place where a state changes, so that the load and the books are always the sum of the states.
    /// A job's `nodes` change only just after this, and never while it runs.
    pub(super) fn enter(&mut self, index: usize, state: State) {
        let record = &mut self.records[index];
        record.settle(self.now, &mut self.books);
        let old = std::mem::replace(&mut record.state, state);
        for (state, sign) in [(old, -1), (state, 1)] {
            let gpus = i64::from(record.job.gpus);
            match state {
                State::Waiting => {
                    self.load.waiting_gpus += sign * gpus;
                    self.load.waiting_jobs += sign;
                }
                State::Running => {
                    self.load.running_gpus +=
                        sign * (gpus * record.nodes.len() as i64 / i64::from(record.size));
                }
                _ => {}
            }
        }
        // Only a gang that runs may grow.
        if [old, state].contains(&State::Running) && self.elastic_range(index).is_some() {
            self.describe(index);
        }
    }
}
