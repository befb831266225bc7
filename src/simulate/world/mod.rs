//! The virtual clock, and everything that a cluster would do around the scheduler.
//!
//! At each instant, pods stop and leave first, then faults strike and jobs arrive, and only then does the
//! scheduler decide. A job has at most one timer, for the end of its present state.

mod faults;
mod record;
mod stops;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};

use serde::Serialize;

use self::faults::Strikes;
use self::record::State;
pub(super) use self::record::{Ending, Record};
use super::Millis;
use super::goodput::GpuHours;
use super::scenario::{POD_SET, Scenario};
use super::trace::{Trace, TracedJob};
use crate::model::{Decision, Elastic, Event, LocalQueueId, PodSet, Span, Time, Workload, WorkloadId, after};
use crate::scheduler::Scheduler;

/// Past this, a job is taken to be interrupted for ever.
const MOST_SETBACKS: u32 = 10_000;

/// What became of the trace.
pub struct History<'a> {
    /// One for each job, in the trace's order.
    pub(super) records: Vec<Record<'a>>,
    /// Each holds until the next. The first is at the first submission.
    pub(super) samples: Vec<Sample>,
    pub(super) books: GpuHours,
    pub(super) counts: Counts,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub preemptions: u64,
    pub shrinks: u64,
    pub growths: u64,
    pub node_failures: u64,
    pub crashes: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Load {
    pub running_gpus: i64,
    pub waiting_gpus: i64,
    pub waiting_jobs: i64,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub at: Millis,
    pub load: Load,
}

struct World<'a> {
    scenario: &'a Scenario,
    scheduler: Scheduler,
    now: Millis,
    /// One that is not its job's `due` is void.
    timers: BinaryHeap<Reverse<(Millis, usize)>>,
    records: Vec<Record<'a>>,
    admitted: BTreeSet<usize>,
    node_failures: Strikes,
    crashes: Strikes,
    /// When each failed node is back, earliest first.
    repairs: VecDeque<(Millis, usize)>,
    load: Load,
    books: GpuHours,
    counts: Counts,
    /// With the job that has had them.
    most_setbacks: (u32, usize),
    /// By queue and number of GPUs: the gang, or why it could never start.
    gangs: BTreeMap<(&'a LocalQueueId, u32), Result<PodSet, String>>,
    ended: usize,
}

/// Runs every job to its end. `progress` hears how many have ended so far.
pub fn replay<'a>(
    trace: &'a Trace,
    scenario: &'a Scenario,
    mut progress: impl FnMut(usize),
) -> Result<History<'a>, String> {
    let mut world = World::new(trace, scenario)?;
    let mut arrivals = trace.jobs.iter().enumerate().peekable();
    let mut samples: Vec<Sample> = Vec::new();
    while let Some(instant) = world.next_instant(arrivals.peek().map(|(_, job)| job.submitted)) {
        world.now = instant;
        world.fire_timers()?;
        world.strike();
        while let Some((index, _)) = arrivals.next_if(|(_, job)| job.submitted == instant) {
            world.submit(index);
        }
        world.decide();
        if samples.last().is_none_or(|last| last.load != world.load) {
            samples.push(Sample { at: instant, load: world.load });
        }
        progress(world.ended);
    }
    world.give_up_on_the_rest();
    Ok(History { records: world.records, samples, books: world.books, counts: world.counts })
}

impl<'a> World<'a> {
    fn new(trace: &'a Trace, scenario: &'a Scenario) -> Result<Self, String> {
        let now = trace.jobs.first().map_or(0, |job| job.submitted);
        let mut random = fastrand::Rng::with_seed(scenario.seed);
        let [node_failures, crashes] = [scenario.faults.node_mtbf, scenario.faults.crash_mtbf]
            .map(|mtbf| Strikes::new(random.u64(..), mtbf, scenario.nodes.len(), now));
        let record = |job: &'a TracedJob| {
            let is_urgent = random.f64() < scenario.urgent_share;
            Record::new(job, scenario, is_urgent).map_err(|why| format!("line {}: {why}", job.line))
        };
        let mut world = Self {
            scenario,
            scheduler: Scheduler::new(scenario.settings.clone()).without_notices(),
            now,
            timers: BinaryHeap::new(),
            records: trace.jobs.iter().map(record).collect::<Result<_, _>>()?,
            admitted: BTreeSet::new(),
            node_failures,
            crashes,
            repairs: VecDeque::new(),
            load: Load::default(),
            books: GpuHours::default(),
            counts: Counts::default(),
            most_setbacks: (0, 0),
            gangs: BTreeMap::new(),
            ended: 0,
        };
        for event in &scenario.events {
            world.tell(event.clone());
        }
        world.decide();
        Ok(world)
    }

    fn tell(&mut self, event: Event) {
        self.scheduler.apply(event, time(self.now));
    }

    /// Faults, and the scheduler's own timers, count only while some job has a timer.
    fn next_instant(&mut self, arrival: Option<Millis>) -> Option<Millis> {
        let planned = self.next_timer().map(|(at, _)| at);
        let repair = self.repairs.front().map(|(at, _)| *at);
        let next = planned.into_iter().chain(arrival).chain(repair).min()?;
        let wake = self.scheduler.next_wake().map(|wake| wake.timestamp_millis());
        let others = [wake, self.node_failures.next, self.crashes.next].into_iter().flatten();
        Some(others.filter(|_| planned.is_some()).map(|at| at.max(self.now + 1)).fold(next, Millis::min))
    }

    fn next_timer(&mut self) -> Option<(Millis, usize)> {
        loop {
            let &Reverse((at, job)) = self.timers.peek()?;
            if self.records[job].due == Some(at) {
                return Some((at, job));
            }
            self.timers.pop();
        }
    }

    fn plan(&mut self, job: usize, at: Millis) {
        self.records[job].due = Some(at);
        self.timers.push(Reverse((at, job)));
    }

    fn fire_timers(&mut self) -> Result<(), String> {
        while let Some((_, job)) = self.next_timer().filter(|(at, _)| *at <= self.now) {
            self.records[job].due = None;
            self.advance(job);
        }
        let (setbacks, job) = self.most_setbacks;
        if setbacks > MOST_SETBACKS {
            let line = self.records[job].job.line;
            return Err(format!("line {line}: gave up after the job was interrupted {MOST_SETBACKS} times"));
        }
        Ok(())
    }

    fn decide(&mut self) {
        loop {
            for decision in self.scheduler.pass(time(self.now)) {
                match decision {
                    Decision::Admit { workload, admission, .. } => {
                        self.admit(index_of(&workload), &admission)
                    }
                    Decision::Evict { workload, .. } => self.evict(index_of(&workload)),
                    Decision::Grow { workload, admission } => self.grow(index_of(&workload), &admission),
                    Decision::Shrink { workload, .. } => self.shrink(index_of(&workload)),
                    // There are no checks to wait for, and a gang on a failed node is already stalled.
                    _ => {}
                }
            }
            if !self.scheduler.is_busy() {
                return;
            }
        }
    }

    fn elastic_range(&self, index: usize) -> Option<(u32, u32)> {
        self.scenario.training.elasticity?.range(self.records[index].size)
    }

    fn workload(&self, index: usize, pod_set: PodSet) -> Workload {
        let record = &self.records[index];
        let elastic =
            self.elastic_range(index).zip(self.scenario.training.elasticity).map(|((_, most), it)| {
                let grows = (record.state == State::Running).then(|| record.growth_window(it.interval));
                Elastic { pod_set: POD_SET.into(), most, grows, ..Elastic::default() }
            });
        Workload {
            id: id_of(index),
            title: record.job.id.as_str().into(),
            queue: record.route.queue.clone(),
            user: record.job.user.as_str().into(),
            priority: record.priority,
            queued_at: time(record.queued_at),
            arrival: index as u64,
            pod_sets: vec![pod_set],
            elastic,
            time_limit: record.limit.map(Span::milliseconds),
            stop_grace: self.scenario.delays.stop,
            checkpoints: record.pace.checkpoints,
            restarted_at: record.restarted_at.map(time),
            preemptible: record.job.preemptible,
            ..Workload::default()
        }
    }

    fn gang(&mut self, index: usize) -> Result<PodSet, String> {
        let Record { job, route, .. } = self.records[index];
        let key = (&route.queue, job.gpus);
        if !self.gangs.contains_key(&key) {
            let mut pod_set = route.pod_set(job.gpus);
            if let Some((least, most)) = self.elastic_range(index) {
                (pod_set.min_count, pod_set.count) = (Some(least), most);
            }
            let never = self.scheduler.never(&self.workload(index, pod_set.clone()));
            self.gangs.insert(key, never.map_or(Ok(pod_set), |blocker| Err(blocker.to_string())));
        }
        self.gangs[&key].clone()
    }

    /// Also after an eviction, with what is left of the time limit.
    fn submit(&mut self, index: usize) {
        match self.gang(index) {
            Ok(_) => {
                self.enter(index, State::Waiting);
                self.describe(index);
            }
            Err(why) => self.conclude(index, Ending::Never(why)),
        }
    }

    /// Tells the scheduler of a job as it is now.
    fn describe(&mut self, index: usize) {
        if let Ok(pod_set) = self.gang(index) {
            self.tell(Event::Workload(self.workload(index, pod_set)));
        }
    }

    fn conclude(&mut self, index: usize, ending: Ending) {
        self.records[index].ending = Some(ending);
        self.ended += 1;
    }

    /// Nothing runs and nothing more arrives, so whatever still waits would wait for ever.
    fn give_up_on_the_rest(&mut self) {
        for index in 0..self.records.len() {
            if self.records[index].ending.is_none() {
                let blocker = self.scheduler.blocker(&id_of(index));
                let why =
                    blocker.map_or("it still waited on the empty cluster".into(), |why| why.to_string());
                self.conclude(index, Ending::Never(why));
            }
        }
    }
}

fn time(millis: Millis) -> Time {
    after(Time::UNIX_EPOCH, Span::milliseconds(millis))
}

/// Traces repeat their own ids, so a workload goes by its job's position.
fn id_of(index: usize) -> WorkloadId {
    WorkloadId(index.to_string().into())
}

fn index_of(id: &WorkloadId) -> usize {
    id.0.parse().expect("the scheduler knows only the workloads that id_of named")
}
