//! GPU time for people: a job's, a queue's, and what a preemption cost.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::JobView;
use super::records::WorkloadRecord;
use crate::api::gpu_time::Activity;
use crate::model::Time;

/// GPU-seconds. What is lost is a part of what ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct GpuSeconds {
    pub running: i64,
    pub starting: i64,
    pub restarting: i64,
    pub lost: i64,
}

impl GpuSeconds {
    pub const TITLES: [&str; 4] = ["Running", "Starting", "Idle in restarts", "Lost"];

    /// `None` if they have never held a GPU.
    pub(super) fn of(workloads: &[&WorkloadRecord], now: Time) -> Option<Self> {
        let records = workloads.iter().filter_map(|workload| Some(workload.gpu_time.as_ref()?.at(now)));
        let each = records.map(|it| Self {
            running: it.running,
            starting: it.starting,
            restarting: it.restarting,
            lost: it.lost,
        });
        each.reduce(Self::plus)
    }

    /// The sums over the jobs that still exist, by `NAMESPACE/QUEUE`.
    pub fn by_queue(jobs: &[JobView]) -> BTreeMap<String, Self> {
        let mut sums = BTreeMap::<String, Self>::new();
        for (queue, own) in jobs.iter().filter_map(|job| job.local_queue().zip(job.gpu_seconds)) {
            let sum = sums.entry(queue).or_default();
            *sum = sum.plus(own);
        }
        sums
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            running: self.running.saturating_add(other.running),
            starting: self.starting.saturating_add(other.starting),
            restarting: self.restarting.saturating_add(other.restarting),
            lost: self.lost.saturating_add(other.lost),
        }
    }

    /// In the order of `TITLES`.
    pub fn figures(self) -> [String; 4] {
        [self.running, self.starting, self.restarting, self.lost].map(figure)
    }

    /// The share of all the time whose work was kept, as `97%`.
    pub fn goodput(self) -> Option<String> {
        let held = self.running as f64 + self.starting as f64 + self.restarting as f64;
        let kept = self.running as f64 - self.lost as f64;
        (held > 0.0).then(|| format!("{}%", (100.0 * kept / held).floor()))
    }
}

impl fmt::Display for GpuSeconds {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [running, starting, restarting, lost] = self.figures();
        write!(out, "{running} running, {starting} starting, {restarting} idle in restarts, {lost} lost")?;
        self.goodput().map_or(Ok(()), |goodput| write!(out, "; goodput {goodput}"))
    }
}

/// `45s`, `3.5m`, `1200h`. GPU time is not counted in days.
fn figure(seconds: i64) -> String {
    let (size, unit) = match seconds {
        ..60 => (1.0, "s"),
        60..3600 => (60.0, "m"),
        _ => (3600.0, "h"),
    };
    format!("{}{unit}", (seconds as f64 / size * 10.0).round() / 10.0)
}

/// The preemption that a job has yet to come back from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preemption {
    /// Who took its place, and by what right.
    pub message: String,
    /// Not known until it has stopped.
    pub lost_gpu_seconds: Option<i64>,
}

impl Preemption {
    pub(super) fn of(workload: &WorkloadRecord) -> Option<Self> {
        let message =
            workload.own.holding("Preempted").filter(|_| workload.own.outcome.is_none())?.message.clone();
        let record = workload.gpu_time.clone().unwrap_or_default();
        let has_stopped = record.activity != Some(Activity::Running);
        Some(Self { message, lost_gpu_seconds: has_stopped.then_some(record.last_lost) })
    }

    pub fn loss(&self) -> Option<String> {
        Some(match self.lost_gpu_seconds? {
            0 => "no GPU time was lost".into(),
            lost => format!("{} of GPU time was lost, since its start or its last checkpoint", figure(lost)),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::Cache;
    use super::super::samples::{Sample, at, condition};
    use super::*;

    #[test]
    fn a_running_jobs_time_is_brought_up_to_date_and_a_victim_says_what_it_lost() {
        let (mut cache, mut running) = (Cache::whole(), Sample::running("lab", "urgent"));
        running.workload["status"]["gpuTime"] =
            json!({"starting": 80, "activity": "Running", "gpus": 16, "since": at(0)});
        let mut victim = Sample::waiting("lab", "victim", "Quota");
        victim.workload["status"] = json!({
            "conditions": [condition("Preempted", "InClusterQueue", "preempted by urgent")],
            "gpuTime": {"running": 7200, "restarting": 30, "lost": 1800, "lastLost": 90},
        });
        [running, victim].into_iter().for_each(|sample| sample.add_to(&mut cache));
        let jobs = cache.jobs(at(450));
        let sums = Vec::from_iter(GpuSeconds::by_queue(&jobs).values().map(GpuSeconds::to_string));
        assert_eq!(sums, ["4h running, 1.3m starting, 30s idle in restarts, 30m lost; goodput 86%"]);
        let preemption = jobs[1].preemption.as_ref().unwrap();
        assert_eq!((&*preemption.message, preemption.lost_gpu_seconds), ("preempted by urgent", Some(90)));
    }
}
