//! The figures of one replay. Their field names are the JSON output.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use super::goodput::GpuHours;
use super::scenario::Scenario;
use super::world::{Counts, Ending, History, Load, Record, Sample};
use super::{MILLIS_PER_HOUR, Millis};

#[derive(Serialize)]
pub struct Summary {
    /// The options that set this run apart.
    pub configuration: String,
    pub gpus: u64,
    /// All jobs of the trace, those that never start included.
    pub jobs: usize,
    pub gpu_hours: f64,
    #[serde(flatten)]
    pub waits: Waits,
    /// From the first submission to the last end.
    pub makespan_seconds: Seconds,
    /// The share of all GPUs that ran jobs, over the makespan.
    pub utilisation: f64,
    /// The same over the times when some job was queued, which is when an idle GPU is a loss.
    pub utilisation_while_jobs_wait: Option<f64>,
    /// The share of the GPU time that jobs held which was training that they kept.
    pub goodput: Option<f64>,
    pub gpu_hours_lost: f64,
    pub gpu_hours_held: GpuHours,
    #[serde(flatten)]
    pub counts: Counts,
    pub timed_out: usize,
    pub by_queue: Vec<Group>,
    pub by_size: Vec<Group>,
    pub never_started: Vec<Stranded>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub(super) samples: Vec<Sample>,
    /// Ascending.
    #[serde(skip)]
    pub(super) all_waits: Vec<Millis>,
}

/// A job's wait is all the time from its submission to its end in which it did not run.
#[derive(Serialize)]
pub struct Waits {
    pub total_wait_seconds: Seconds,
    pub mean_wait_seconds: Seconds,
    pub median_wait_seconds: Seconds,
    pub p95_wait_seconds: Seconds,
    pub max_wait_seconds: Seconds,
}

/// The jobs of one queue or size that started.
#[derive(Serialize)]
pub struct Group {
    pub name: String,
    pub jobs: usize,
    pub gpu_hours: f64,
    /// Its part of the whole cluster's utilisation.
    pub utilisation: f64,
    #[serde(flatten)]
    pub waits: Waits,
}

#[derive(Serialize)]
pub struct Stranded {
    pub line: u64,
    pub job_id: String,
    pub num_gpu: u32,
    pub reason: String,
}

/// Held in milliseconds, and written without a fraction where it has none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seconds(pub(super) i128);

impl Seconds {
    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }
}

impl Serialize for Seconds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match i64::try_from(self.0 / 1000) {
            Ok(whole) if self.0 % 1000 == 0 => serializer.serialize_i64(whole),
            _ => serializer.serialize_f64(self.as_f64()),
        }
    }
}

impl Summary {
    pub fn new(configuration: String, scenario: &Scenario, history: History<'_>) -> Self {
        let History { records, samples, books, counts } = history;
        let started: Vec<_> = records.iter().filter(|record| end_of(record).is_some()).collect();
        let first = samples.first().map_or(0, |sample| sample.at);
        let makespan = started.iter().filter_map(|record| end_of(record)).max().unwrap_or(first) - first;
        let capacity = (scenario.gpus as f64 * makespan as f64 / MILLIS_PER_HOUR).max(f64::MIN_POSITIVE);
        let all = Group::new(String::new(), &started, capacity);

        let by_queue = grouped(&records, |record| scenario.queue_name(record.job, record.route));
        let by_size = grouped(&records, |record| size_class(record.job.gpus));
        let group = |name: String, members: &[&Record<'_>]| {
            Some(Group::new(name, members, capacity)).filter(|group| group.jobs > 0)
        };
        let never_started: Vec<_> = records.iter().filter_map(Stranded::of).collect();
        Self {
            configuration,
            gpus: scenario.gpus,
            jobs: records.len(),
            gpu_hours: all.gpu_hours,
            waits: all.waits,
            makespan_seconds: Seconds(makespan.into()),
            utilisation: all.utilisation,
            utilisation_while_jobs_wait: running_while_jobs_wait(&samples)
                .map(|gpus| gpus / scenario.gpus as f64),
            goodput: books.goodput(),
            gpu_hours_lost: books.lost(),
            gpu_hours_held: books,
            counts,
            timed_out: records
                .iter()
                .filter(|record| matches!(record.ending, Some(Ending::TimedOut(_))))
                .count(),
            by_queue: by_queue
                .iter()
                .filter_map(|(name, members)| group((*name).to_owned(), members))
                .collect(),
            by_size: by_size.values().filter_map(|members| group(size_range(members), members)).collect(),
            warnings: warnings(scenario, &records, &never_started),
            never_started,
            all_waits: sorted_waits(&started),
            samples,
        }
    }

    /// The mean of some part of the load in each of `steps` equal parts of the first `span`.
    pub(super) fn timeline(&self, span: Millis, steps: usize, part: impl Fn(Load) -> i64) -> Vec<f64> {
        let first = self.samples.first().map_or(0, |sample| sample.at);
        let step_of = |sample: &Sample| (sample.at - first) as f64 / span.max(1) as f64 * steps as f64;
        let mut means = vec![0.0; steps];
        for (sample, next) in self.samples.iter().zip(self.samples.iter().skip(1)) {
            let (from, to) = (step_of(sample), step_of(next));
            for (step, mean) in means.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize) {
                *mean += part(sample.load) as f64 * (to.min(step as f64 + 1.0) - from.max(step as f64));
            }
        }
        means
    }
}

impl Group {
    fn new(name: String, members: &[&Record<'_>], capacity_gpu_hours: f64) -> Self {
        let waits = sorted_waits(members);
        let gpu_hours = members.iter().fold(0.0, |sum, record| sum + record.gpu_millis) / MILLIS_PER_HOUR;
        let total: i128 = waits.iter().copied().map(i128::from).sum();
        Self {
            name,
            jobs: waits.len(),
            gpu_hours,
            utilisation: gpu_hours / capacity_gpu_hours,
            waits: Waits {
                total_wait_seconds: Seconds(total),
                mean_wait_seconds: Seconds(total / waits.len().max(1) as i128),
                median_wait_seconds: percentile(&waits, 50),
                p95_wait_seconds: percentile(&waits, 95),
                max_wait_seconds: percentile(&waits, 100),
            },
        }
    }
}

impl Stranded {
    fn of(record: &Record<'_>) -> Option<Self> {
        let Some(Ending::Never(reason)) = &record.ending else { return None };
        let job = record.job;
        Some(Self { line: job.line, job_id: job.id.clone(), num_gpu: job.gpus, reason: reason.clone() })
    }
}

fn end_of(record: &Record<'_>) -> Option<Millis> {
    match record.ending {
        Some(Ending::Finished(at) | Ending::TimedOut(at)) => Some(at),
        _ => None,
    }
}

fn sorted_waits(records: &[&Record<'_>]) -> Vec<Millis> {
    let wait = |record: &&Record<'_>| Some(end_of(record)? - record.job.submitted - record.ran);
    let mut waits: Vec<_> = records.iter().filter_map(wait).collect();
    waits.sort_unstable();
    waits
}

/// By nearest rank.
fn percentile(sorted: &[Millis], percent: usize) -> Seconds {
    let rank = (sorted.len() * percent).div_ceil(100);
    Seconds(sorted.get(rank.saturating_sub(1)).copied().unwrap_or(0).into())
}

fn grouped<'a, 'r, K: Ord>(
    records: &'a [Record<'r>],
    key: impl Fn(&'a Record<'r>) -> K,
) -> BTreeMap<K, Vec<&'a Record<'r>>> {
    let mut groups: BTreeMap<K, Vec<_>> = BTreeMap::new();
    for record in records {
        groups.entry(key(record)).or_default().push(record);
    }
    groups
}

/// 0, 1, 2, 3 to 4, 5 to 8 and so on.
fn size_class(gpus: u32) -> u32 {
    if gpus == 0 { 0 } else { gpus.next_power_of_two() }
}

fn size_range(members: &[&Record<'_>]) -> String {
    let sizes = || members.iter().map(|record| record.job.gpus);
    match (sizes().min().unwrap_or(0), sizes().max().unwrap_or(0)) {
        (least, most) if least == most => least.to_string(),
        (least, most) => format!("{least}-{most}"),
    }
}

/// The mean number of running GPUs over the times when some job was queued.
fn running_while_jobs_wait(samples: &[Sample]) -> Option<f64> {
    let (mut work, mut span) = (0.0, 0.0);
    for (sample, next) in samples.iter().zip(samples.iter().skip(1)) {
        if sample.load.waiting_jobs > 0 {
            let length = (next.at - sample.at) as f64;
            work += sample.load.running_gpus as f64 * length;
            span += length;
        }
    }
    (span > 0.0).then(|| work / span)
}

fn warnings(scenario: &Scenario, records: &[Record<'_>], never_started: &[Stranded]) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(Stranded { line, reason, .. }) = never_started.first() {
        warnings.push(format!(
            "{} of {} jobs can never start and are left out of the waits; the first is on line {line}: {reason}",
            never_started.len(),
            records.len()
        ));
    }
    let may_backfill =
        |record: &Record<'_>| record.job.preemptible || scenario.time_limit(record.job).is_some();
    if scenario.reserves && !records.iter().any(may_backfill) {
        let advice = "add a time_limit column, or give --time-limit-factor";
        warnings.push(format!("no job has a time limit, so none can use reserved room; {advice}"));
    }
    warnings
}
