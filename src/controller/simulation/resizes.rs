//! Elastic gangs: how they are submitted, and the rules that muster keeps as it resizes them.

use serde_json::{Value, json};

use super::api_server::Change;
use super::checker::{Checker, Reason};
use super::jobs::{Plan, rank_of};
use super::ledger::LAG;
use super::notices::SAVED;
use super::objects::{OWNER_UID, Object};
use super::{Situation, World};
use crate::api::names;
use crate::model::Span;

pub const INTERVAL: Span = Span::seconds(20);
/// How long a kubelet may take to start a pod, or to report its end.
const REPORTING: Span = Span::seconds(2);

/// The pods that a Workload of one pod set is admitted with.
pub fn admitted(workload: &Value) -> u32 {
    workload["status"]["admission"]["podSetAssignments"][0]["count"].as_u64().unwrap_or(0) as u32
}

fn leaving(workload: &Value) -> Vec<u32> {
    let workers = workload.items("/status/resize/leaving").iter();
    workers.map(|worker| worker["index"].as_u64().unwrap_or(0) as u32).collect()
}

impl Plan {
    /// The same gang, with its size as its minimum. One Worker's success is its own.
    pub fn elastic(self, spare: u32) -> Self {
        Self { fewest: Some(self.width), width: self.width + spare, ranks: 1, stalls: 0, ..self }
    }

    /// What makes its PyTorchJob that of an elastic gang.
    pub fn resizing(&self) -> Value {
        let Some(fewest) = self.fewest else { return json!({}) };
        let policy = json!({"minReplicas": fewest, "maxReplicas": self.width});
        json!({"metadata": {"annotations": {names::RESIZE: "true"}}, "spec": {"elasticPolicy": policy}})
    }
}

impl World {
    pub(super) fn follow_resizes(&mut self, Change { key, before, after, .. }: &Change) {
        let (Some(old), Some(new)) = (before, after) else { return };
        let job =
            if key.0 == "Pod" { rank_of(new).map(|it| it.0) } else { self.job_with_uid(new.text(OWNER_UID)) };
        let Some(job) = job.filter(|job| self.plans[*job].fewest.is_some()) else { return };
        match &*key.0 {
            "Workload" if admitted(new) > 0 => self.check_size(job, old, new),
            "Pod" => self.follow_worker(job, new),
            _ => {}
        }
    }

    /// An elastic gang may be stopped whole if it has lost its rendezvous host, or is left with less than its minimum.
    pub(super) fn excuse_if_stranded(&mut self, job: usize) {
        let Checker { disrupted, given_up, .. } = &self.checker;
        let pods = self.pods_of(job);
        let whole = pods.iter().filter(|pod| !disrupted.contains(pod.uid()) && !given_up.contains(pod.uid()));
        let ranks: Vec<_> = whole.filter_map(|pod| Some(rank_of(pod)?.1)).collect();
        if self.plans[job].fewest.is_some_and(|fewest| !ranks.contains(&1) || (ranks.len() as u32) < fewest) {
            self.checker.jobs[job].excused_at = Some(self.api.now);
        }
    }

    /// Whether it is an elastic gang of which a rank crashed before the first had succeeded, as far as reports can tell.
    pub(super) fn crash_came_first(&self, job: usize) -> bool {
        let own = || self.processes.values().filter(|it| it.job == job && !it.was_told_to_stop);
        let crashes = || own().filter_map(|it| it.ended).filter(|(code, _)| ![0, SAVED].contains(code));
        let mut successes =
            own().filter(|it| it.did_its_work()).filter_map(|it| Some((it.started, it.ended?.1)));
        self.plans[job].fewest.is_some()
            && successes
                .all(|(from, to)| crashes().any(|(_, at)| (from - REPORTING..to + REPORTING).contains(&at)))
    }

    /// After such a notice, one Worker's success is no longer that of an elastic gang.
    pub(super) fn has_notice_as_a_gang(&self, job: usize) -> bool {
        let is_told = |pod: &Value| {
            pod["metadata"]["annotations"][names::STOP_AT].is_string()
                && !self.checker.given_up.contains(pod.uid())
        };
        self.plans[job].fewest.is_some() && self.pods_of(job).iter().any(|pod| is_told(pod))
    }

    /// Whether a new Worker joins an elastic gang whose success has yet to reach muster. It is no new run.
    pub(super) fn joins_a_fresh_success(&self, job: usize, pod: &Value) -> bool {
        let mut peers =
            self.processes.values().filter(|it| it.owner == pod.text(OWNER_UID) && it.did_its_work());
        self.plans[job].fewest.is_some()
            && peers.any(|it| it.ended.is_some_and(|(_, at)| self.api.now - at < LAG))
    }

    fn follow_worker(&mut self, job: usize, pod: &Value) {
        if self.processes.get(pod.uid()).is_some_and(|process| process.did_its_work()) {
            // The others are given a minute.
            return self.excuse(job, Reason::Asked);
        }
        let index = rank_of(pod).map_or(0, |(_, rank)| rank - 1);
        if self.workload_of(job).is_some_and(|workload| leaving(workload).contains(&index)) {
            self.checker.given_up.insert(pod.uid().into());
        }
        // Some programs exit with 0 when they have saved. Rank 0's never does, or nothing would tell that from success.
        let is_told = pod["metadata"]["annotations"][names::STOP_AT].is_string();
        if is_told && index > 0 && self.plans[job].traps_signals {
            self.tell_to_stop(pod.uid());
        }
    }

    fn check_size(&mut self, job: usize, old: &Value, new: &Value) {
        let (plan, now) = (self.plans[job].clone(), self.api.now);
        let (size, leavers) = (admitted(new), leaving(new));
        if leavers.contains(&0) {
            self.checker.breaks(format!("{} gives up its rendezvous host", plan.name));
        } else if Some(size - leavers.len() as u32) < plan.fewest || size > plan.width {
            self.checker.breaks(format!("{} is resized beyond its bounds", plan.name));
        }
        let [before, after] = [old, new].map(|workload| workload.items("/status/resize/history").last());
        if (1..size).contains(&admitted(old)) {
            self.met.insert(Situation::GangGrows);
            // A deposed leader's resize may land between the next one's decision and its write.
            let is_overtaken = after.is_some_and(|it| it["from"] != admitted(old));
            let since = before.filter(|_| !is_overtaken).and_then(|it| it.time("/at"));
            if since.is_some_and(|since| now - since < INTERVAL) {
                self.checker.breaks(format!("{} grows too soon after its last resize", plan.name));
            }
        }
        if after != before && after.is_some_and(|it| it["cause"] == "GaveWay") {
            self.met.insert(Situation::GangGivesWay);
            let mut others = self.checker.jobs.iter().enumerate().filter(|(other, _)| *other != job);
            if !others.any(|(_, it)| it.submitted.is_some() && it.ended.is_none_or(|at| at > now - LAG - LAG))
            {
                self.checker.breaks(format!("{} gives way, and no job waits", plan.name));
            }
        }
        for pod in self.pods_of(job) {
            if rank_of(&pod).is_some_and(|(_, rank)| leavers.contains(&(rank - 1))) {
                self.checker.given_up.insert(pod.uid().into());
            }
        }
        if !leavers.is_empty() {
            self.excuse_if_stranded(job);
        }
    }
}
