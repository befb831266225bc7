//! The scheduler alone, on one core. Times are the thread's CPU time, so that other work on the
//! machine disturbs them less. Words after `--` choose the rows whose names contain them.

mod cluster;

use std::collections::BTreeSet;
use std::time::Duration;

use cluster::{Jobs, Policy, Size};
use muster::model::{Decision, Event, Span, Stage, Time, Workload, WorkloadId};
use muster::scheduler::Scheduler;
use rustix::time::{ClockId, clock_gettime};

const SMALL: Size = Size { nodes: 50, queues: 10, waiting: 1_000 };
const MEDIUM: Size = Size { nodes: 500, queues: 100, waiting: 10_000 };
const LARGE: Size = Size { nodes: 5_000, queues: 1_000, waiting: 100_000 };
/// Jobs that end in each run. As many end first, unmeasured, so that the cluster is well mixed.
const ENDINGS: usize = 5_000;

fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = cpu_time();
    work();
    cpu_time() - start
}

fn millis(time: Duration) -> String {
    format!("{:.3} ms", time.as_secs_f64() * 1e3)
}

struct Run {
    scheduler: Scheduler,
    now: Time,
    jobs: Jobs,
    random: fastrand::Rng,
    /// Running jobs, by when they end.
    ends: BTreeSet<(Time, WorkloadId, Time)>,
    victims: Vec<WorkloadId>,
    admissions: usize,
    evictions: usize,
}

impl Run {
    /// Tells a scheduler of the cluster and its backlog, and decides nothing yet.
    fn new(size: Size, policy: Policy) -> Self {
        let (scheduler, now, random) =
            (Scheduler::new(policy.settings()), Time::UNIX_EPOCH, fastrand::Rng::with_seed(2));
        let (ends, victims, admissions, evictions) = Default::default();
        let mut run =
            Self { scheduler, now, jobs: Jobs::new(size), random, ends, victims, admissions, evictions };
        cluster::objects(size, policy).into_iter().for_each(|event| run.scheduler.apply(event, now));
        (0..size.waiting).for_each(|_| run.submit());
        run
    }

    fn submit(&mut self) {
        self.scheduler.apply(Event::Workload(self.jobs.next(self.now)), self.now);
    }

    fn pass(&mut self) {
        for decision in self.scheduler.pass(self.now) {
            match decision {
                Decision::Admit { workload, .. } => {
                    self.admissions += 1;
                    self.ends.insert((
                        self.now + Span::seconds(self.random.i64(60..3600)),
                        workload,
                        self.now,
                    ));
                }
                Decision::Evict { workload, .. } => {
                    self.evictions += 1;
                    self.victims.push(workload);
                }
                _ => {}
            }
        }
    }

    fn settle(&mut self) {
        self.pass();
        while self.scheduler.is_busy() {
            self.pass();
        }
    }

    /// Ends the next job and submits another. Returns the time from the end until the scheduler rests.
    fn turn_over(&mut self) -> Duration {
        while let Some(victim) = self.victims.pop() {
            self.scheduler.apply(Event::Released(victim), self.now);
            self.settle();
        }
        let job = loop {
            let (end, job, start) = self.ends.pop_first().expect("something always runs");
            if self
                .scheduler
                .allocation(&job)
                .is_some_and(|allocation| allocation.stage == Stage::Admitted(start))
            {
                self.now = self.now.max(end);
                break job;
            }
        };
        self.settle();
        let time = timed(|| {
            self.scheduler.apply(Event::WorkloadGone(job), self.now);
            self.settle();
        });
        self.submit();
        self.settle();
        time
    }
}

/// Fills the empty cluster, and then rebuilds a second scheduler from what the first holds.
fn burst(size: Size) -> String {
    let mut run = Run::new(size, Policy::Plain);
    let (start, mut last_admission) = (cpu_time(), Duration::ZERO);
    while run.scheduler.is_busy() {
        let before = run.admissions;
        run.pass();
        if run.admissions > before {
            last_admission = cpu_time();
        }
    }
    let rate = run.admissions as f64 / (last_admission - start).as_secs_f64();
    let memory = peak_memory().unwrap_or_else(|| "unknown".into());
    let held = run
        .ends
        .iter()
        .filter_map(|(_, job, _)| Some(Event::Holds(job.clone(), run.scheduler.allocation(job)?)));
    let held: Vec<_> = held.collect();
    let rebuild = timed(|| {
        let mut again = Run::new(size, Policy::Plain);
        held.into_iter().for_each(|event| again.scheduler.apply(event, again.now));
        again.settle();
        assert_eq!(again.admissions, 0);
    });
    format!(
        "{} admissions, {rate:.0} a second; peak memory {memory}; rebuilt in {}",
        run.admissions,
        millis(rebuild)
    )
}

fn steady(size: Size, policy: Policy) -> String {
    // With fair sharing, an end takes far longer to decide.
    let endings = if policy == Policy::FairSharing { ENDINGS / 10 } else { ENDINGS };
    let mut run = Run::new(size, policy);
    run.settle();
    // The backlog is `waiting` jobs beside those that run.
    (0..run.admissions).for_each(|_| run.submit());
    for _ in 0..endings {
        run.turn_over();
    }
    (run.admissions, run.evictions) = (0, 0);
    let start = cpu_time();
    let mut times: Vec<_> = (0..endings).map(|_| run.turn_over()).collect();
    let cycle = millis((cpu_time() - start) / endings as u32);
    times.sort_unstable();
    assert_eq!(run.scheduler.audit(), Ok(()));
    let [median, p99] = [50, 99].map(|percent| millis(times[endings * percent / 100]));
    let gpus = run.scheduler.gpus();
    let busy = 100.0 * (1.0 - gpus.free.as_f64() / gpus.total.as_f64());
    let Run { admissions, evictions, .. } = run;
    format!(
        "median {median}, p99 {p99}; {cycle} a job in all; {admissions} admitted, {evictions} evicted, {busy:.0}% busy"
    )
}

/// Admits one large gang time after time, once the cluster has had these changes.
fn giant(changes: Vec<Event>, gang: impl Fn(usize) -> Workload) -> String {
    let mut run = Run::new(Size { queues: 1, waiting: 0, ..LARGE }, Policy::Plain);
    changes.into_iter().for_each(|event| run.scheduler.apply(event, run.now));
    run.settle();
    let mut times: [_; 21] = std::array::from_fn(|round| {
        run.scheduler.apply(Event::WorkloadGone(cluster::giant().id), run.now);
        run.settle();
        timed(|| {
            run.scheduler.apply(Event::Workload(gang(round)), run.now);
            run.settle();
        })
    });
    assert_eq!(run.admissions, times.len());
    times.sort_unstable();
    format!("median {}, longest {}", millis(times[10]), millis(times[20]))
}

fn peak_memory() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(format!("{} MiB", line.split_whitespace().next()?.parse::<u64>().ok()? / 1024))
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let row = |name: String, measure: &dyn Fn() -> String| {
        if words.iter().all(|word| name.contains(word)) {
            println!("{name:<30} {}", measure());
        }
    };
    let sizes = [("small", SMALL), ("medium", MEDIUM), ("large", LARGE)];
    for (name, size) in sizes {
        row(format!("burst, {name}"), &|| burst(size));
    }
    row("giant gang".into(), &|| giant(Vec::new(), |_| cluster::giant()));
    row("giant gang, devices".into(), &|| {
        giant(cluster::as_devices(LARGE.nodes), cluster::giant_with_devices)
    });
    let policies = [
        ("plain", Policy::Plain),
        ("preemption", Policy::Preemption),
        ("fair sharing", Policy::FairSharing),
        ("backfill", Policy::Backfill),
    ];
    for (title, policy) in policies {
        for (name, size) in sizes.into_iter().chain([("tenth waiting", Size { waiting: 10_000, ..LARGE })]) {
            row(format!("{title}, {name}"), &|| steady(size, policy));
        }
    }
}
