//! The virtual clock, and everything that a cluster would do around the scheduler.
//!
//! At each instant, pods stop and leave first, then jobs arrive, and only then does the scheduler decide.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::Millis;
use super::scenario::{Route, Scenario};
use super::trace::{Trace, TracedJob};
use crate::model::{
    Admission, Allocation, Decision, Event, LocalQueueId, Name, NodeAssignment, Occupant, PodSet, Span,
    Stage, Time, Workload, WorkloadId, after,
};
use crate::scheduler::Scheduler;

/// Past this, jobs are taken to evict each other for ever.
const MAX_EVICTIONS_OF_A_JOB: u32 = 10_000;

/// What became of the trace.
pub struct History<'a> {
    /// One for each job, in the trace's order.
    pub(super) records: Vec<Record<'a>>,
    /// Each holds until the next. The first is at the first submission.
    pub(super) samples: Vec<Sample>,
}

pub(super) struct Record<'a> {
    pub job: &'a TracedJob,
    pub route: &'a Route,
    pub ran: Millis,
    pub evictions: u32,
    pub ending: Option<Ending>,
    state: State,
    /// Its time limit, less the time for which it has been admitted before.
    limit: Option<Millis>,
    pods: Vec<Occupant>,
}

pub(super) enum Ending {
    Finished(Millis),
    /// Stopped by its time limit.
    TimedOut(Millis),
    /// Why it cannot start.
    Never(String),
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

#[derive(Clone, Copy, PartialEq)]
enum State {
    Absent,
    Waiting,
    Starting { admitted: Millis },
    Running { admitted: Millis, since: Millis },
    Stopping,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Start,
    End,
    Leave,
}

/// A step that was planned before an eviction is void after it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Timer {
    at: Millis,
    step: Step,
    job: usize,
    evictions: u32,
}

struct World<'a> {
    scenario: &'a Scenario,
    scheduler: Scheduler,
    now: Millis,
    timers: BinaryHeap<Reverse<Timer>>,
    records: Vec<Record<'a>>,
    load: Load,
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
        world.fire_timers();
        while let Some((index, _)) = arrivals.next_if(|(_, job)| job.submitted == instant) {
            world.submit(index);
        }
        world.decide()?;
        if samples.last().is_none_or(|last| last.load != world.load) {
            samples.push(Sample { at: instant, load: world.load });
        }
        progress(world.ended);
    }
    world.give_up_on_the_rest();
    Ok(History { records: world.records, samples })
}

impl<'a> World<'a> {
    fn new(trace: &'a Trace, scenario: &'a Scenario) -> Result<Self, String> {
        let records = trace.jobs.iter().map(|job| {
            Ok(Record {
                job,
                route: scenario.route(job).map_err(|why| format!("line {}: {why}", job.line))?,
                ran: 0,
                evictions: 0,
                ending: None,
                state: State::Absent,
                limit: scenario.time_limit(job),
                pods: Vec::new(),
            })
        });
        let mut world = Self {
            scenario,
            scheduler: Scheduler::new(scenario.settings.clone()),
            now: trace.jobs.first().map_or(0, |job| job.submitted),
            timers: BinaryHeap::new(),
            records: records.collect::<Result<_, String>>()?,
            load: Load::default(),
            gangs: BTreeMap::new(),
            ended: 0,
        };
        for event in &scenario.events {
            world.tell(event.clone());
        }
        world.decide()?;
        Ok(world)
    }

    fn tell(&mut self, event: Event) {
        self.scheduler.apply(event, time(self.now));
    }

    /// The scheduler's own timers count only while something else can still happen.
    fn next_instant(&self, arrival: Option<Millis>) -> Option<Millis> {
        let planned = self.timers.peek().map(|Reverse(next)| next.at);
        let next = planned.into_iter().chain(arrival).min()?;
        let wake = self.scheduler.next_wake().filter(|_| planned.is_some());
        Some(wake.map_or(next, |wake| next.min(wake.timestamp_millis().max(self.now + 1))))
    }

    fn plan(&mut self, job: usize, step: Step, delay: Millis) {
        let evictions = self.records[job].evictions;
        self.timers.push(Reverse(Timer { at: self.now + delay, step, job, evictions }));
    }

    fn fire_timers(&mut self) {
        while self.timers.peek().is_some_and(|Reverse(next)| next.at <= self.now)
            && let Some(Reverse(Timer { step, job, evictions, .. })) = self.timers.pop()
        {
            match step {
                _ if evictions != self.records[job].evictions => {}
                Step::Start => self.start(job),
                Step::End => self.end(job),
                Step::Leave => self.leave(job),
            }
        }
    }

    fn decide(&mut self) -> Result<(), String> {
        loop {
            for decision in self.scheduler.pass(time(self.now)) {
                match decision {
                    Decision::Admit { workload, admission, .. } => {
                        self.admit(index_of(&workload), &admission)
                    }
                    Decision::Evict { workload, .. } => self.evict(index_of(&workload))?,
                    // There are no checks to wait for, and no node fails.
                    _ => {}
                }
            }
            if !self.scheduler.is_busy() {
                return Ok(());
            }
        }
    }

    fn workload(&self, index: usize, pod_set: PodSet) -> Workload {
        let Record { job, route, limit, .. } = &self.records[index];
        Workload {
            id: id_of(index),
            title: job.id.as_str().into(),
            queue: route.queue.clone(),
            priority: job.priority,
            queued_at: time(job.submitted),
            arrival: index as u64,
            pod_sets: vec![pod_set],
            time_limit: limit.map(Span::milliseconds),
            stop_grace: self.scenario.delays.stop,
            preemptible: job.preemptible,
            ..Workload::default()
        }
    }

    fn gang(&mut self, index: usize) -> Result<PodSet, String> {
        let Record { job, route, .. } = self.records[index];
        let key = (&route.queue, job.gpus);
        if !self.gangs.contains_key(&key) {
            let pod_set = route.pod_set(job.gpus);
            let never = self.scheduler.never(&self.workload(index, pod_set.clone()));
            self.gangs.insert(key, never.map_or(Ok(pod_set), |blocker| Err(blocker.to_string())));
        }
        self.gangs[&key].clone()
    }

    /// Also after an eviction, with what is left of the time limit.
    fn submit(&mut self, index: usize) {
        match self.gang(index) {
            Ok(pod_set) => {
                self.tell(Event::Workload(self.workload(index, pod_set)));
                self.enter(index, State::Waiting);
            }
            Err(why) => self.conclude(index, Ending::Never(why)),
        }
    }

    fn admit(&mut self, index: usize, admission: &Admission) {
        self.enter(index, State::Starting { admitted: self.now });
        let pods = self.pods(index, admission);
        let record = &mut self.records[index];
        record.pods = pods;
        let delay = self.scenario.delays.start.num_milliseconds();
        let until_end = (delay + record.job.duration - record.ran).min(record.limit.unwrap_or(Millis::MAX));
        if delay <= until_end {
            self.plan(index, Step::Start, delay);
        }
        self.plan(index, Step::End, until_end);
    }

    fn pods(&mut self, index: usize, admission: &Admission) -> Vec<Occupant> {
        let (Ok(pod_set), Some(NodeAssignment::Placed(placement))) =
            (self.gang(index), admission.assignments.first().map(|assignment| &assignment.node_assignment))
        else {
            return Vec::new();
        };
        let nodes = placement.iter().flat_map(|(node, count)| std::iter::repeat_n(node, *count as usize));
        let pod = |(rank, node): (usize, &Name)| Occupant {
            uid: format!("{index}-{rank}").into(),
            node: node.clone(),
            requests: pod_set.shape.requests.clone(),
            host_ports: Vec::new(),
            member_of: Some((id_of(index), pod_set.name.clone())),
            identity: None,
        };
        nodes.enumerate().map(pod).collect()
    }

    fn start(&mut self, index: usize) {
        if let State::Starting { admitted } = self.records[index].state {
            self.enter(index, State::Running { admitted, since: self.now });
            for pod in self.records[index].pods.clone() {
                self.tell(Event::Occupant(pod));
            }
        }
    }

    fn end(&mut self, index: usize) {
        self.stop(index);
        let Record { job, ran, .. } = self.records[index];
        let ending = if ran < job.duration { Ending::TimedOut(self.now) } else { Ending::Finished(self.now) };
        self.conclude(index, ending);
        if let Some(allocation) = self.scheduler.allocation(&id_of(index)) {
            let stage = Stage::Draining(time(self.now));
            self.tell(Event::Holds(id_of(index), Allocation { stage, ..allocation }));
        }
    }

    /// The job keeps the work that it has done, as if it had just saved a checkpoint.
    fn evict(&mut self, index: usize) -> Result<(), String> {
        let record = &mut self.records[index];
        if record.state == State::Stopping {
            return Ok(());
        }
        record.evictions += 1;
        if record.evictions > MAX_EVICTIONS_OF_A_JOB {
            let line = record.job.line;
            return Err(format!(
                "line {line}: gave up after the job was evicted {MAX_EVICTIONS_OF_A_JOB} times"
            ));
        }
        self.stop(index);
        Ok(())
    }

    fn stop(&mut self, index: usize) {
        let record = &mut self.records[index];
        if let State::Running { since, .. } = record.state {
            record.ran += self.now - since;
        }
        if let State::Starting { admitted } | State::Running { admitted, .. } = record.state {
            record.limit = record.limit.map(|limit| limit - (self.now - admitted));
        }
        self.enter(index, State::Stopping);
        self.plan(index, Step::Leave, self.scenario.delays.stop.num_milliseconds());
    }

    fn leave(&mut self, index: usize) {
        for pod in std::mem::take(&mut self.records[index].pods) {
            self.tell(Event::OccupantGone(pod.uid));
        }
        if self.records[index].ending.is_some() {
            self.tell(Event::WorkloadGone(id_of(index)));
            self.enter(index, State::Absent);
        } else {
            self.tell(Event::Released(id_of(index)));
            self.submit(index);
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

    /// The only place where a state changes, so that the load is always the sum of the states.
    fn enter(&mut self, index: usize, state: State) {
        let record = &mut self.records[index];
        let old = std::mem::replace(&mut record.state, state);
        for (state, sign) in [(old, -1), (state, 1)] {
            let gpus = sign * i64::from(record.job.gpus);
            match state {
                State::Waiting => {
                    self.load.waiting_gpus += gpus;
                    self.load.waiting_jobs += sign;
                }
                State::Running { .. } => self.load.running_gpus += gpus,
                _ => {}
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
