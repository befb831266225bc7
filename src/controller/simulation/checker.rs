//! The rules that muster is held to. The checker knows what each program really did, and shares no
//! code with the controller.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::api_server::{Change, is_finished};
use super::jobs::{JOBS, TEAMS, rank_of};
use super::kubelet::Process;
use super::objects::{GPU, Object};
use super::{Actor, World};
use crate::model::{Span, Time};

/// How long after a cause muster may act on it: the longest outage, a silent watch, and a grace.
const REACTION: Span = Span::seconds(200);
/// The warm-up grace, with time to act on it.
const HALF_GANG_LIMIT: Span = Span::seconds(300 + 90);

/// A cause, named in the docs, for stopping a job's healthy pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Asked,
    Crashed,
    Stalled,
    Disrupted,
    Preempted,
}

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub submitted: Option<Time>,
    /// The faults that may spend a retry or fail it.
    pub own_faults: u32,
    excused_at: Option<Time>,
    /// The ranks whose pods have shown success, since its gang was last made.
    shown: BTreeSet<u32>,
    half_since: Option<Time>,
}

#[derive(Default)]
pub struct Checker {
    pub jobs: [Record; JOBS],
    /// The UIDs of pods that lost their node.
    disrupted: BTreeSet<String>,
    /// When a node was last seen closed, or opened again.
    node_trouble: Option<Time>,
    pub writes: u64,
    pub broken: Option<String>,
}

impl Checker {
    pub fn breaks(&mut self, rule: String) {
        self.broken.get_or_insert(rule);
    }
}

impl World {
    pub(super) fn excuse(&mut self, job: usize, reason: Reason) {
        let record = &mut self.checker.jobs[job];
        record.own_faults += u32::from(reason == Reason::Stalled);
        // Independent pods go on when one of them fails.
        if self.plans[job].is_gang || matches!(reason, Reason::Asked | Reason::Preempted) {
            record.excused_at = Some(self.api.now);
        }
    }

    /// The cluster has taken this pod, or its node, away.
    pub(super) fn excuse_pod(&mut self, pod: &Value) {
        if let Some((job, _)) = rank_of(pod).filter(|_| !is_finished(pod)) {
            self.checker.disrupted.insert(pod.uid().into());
            self.excuse(job, Reason::Disrupted);
        }
    }

    pub(super) fn check(&mut self, actor: Actor, Change { key, before, after, .. }: &Change) {
        let job = key.2.rsplit_once("job-").and_then(|(_, rest)| rest.get(..1)?.parse::<usize>().ok());
        match (key.0.as_str(), job, before.as_deref(), after.as_deref()) {
            ("Node", _, Some(_), _) => self.checker.node_trouble = Some(self.api.now),
            ("Pod", Some(job), before, after) => self.check_pod(actor, job, before, after),
            ("Workload", Some(job), Some(old), Some(new))
                if new.holds("Preempted") && !old.holds("Preempted") =>
            {
                self.check_preemption(job);
            }
            (_, Some(job), _, Some(new)) if *key == self.job_key(job) => self.check_verdict(job, new),
            _ => {}
        }
        if let Some(job) = job.filter(|_| key.0 == "Pod") {
            self.check_half_gang(job);
        }
    }

    fn check_pod(&mut self, actor: Actor, job: usize, before: Option<&Value>, after: Option<&Value>) {
        let Some((pod, (_, rank))) = after.or(before).and_then(|pod| Some((pod, rank_of(pod)?))) else {
            return;
        };
        let (plan, record) = (&self.plans[job], &mut self.checker.jobs[job]);
        let was = |test: fn(&Value) -> bool| before.is_some_and(test);
        if pod.phase() == "Succeeded"
            && !was(is_finished)
            && !pod.is_terminating()
            && !pod.holds("DisruptionTarget")
        {
            record.shown.insert(rank);
        }
        if after.is_some() && !pod.is_gated() && before.is_none_or(Value::is_gated) {
            if record.shown.len() as u32 == plan.ranks {
                return self.checker.breaks(format!("finished work is run again: {}", pod.name()));
            } else if plan.is_gang || (plan.is_wrapped && record.shown.contains(&rank)) {
                record.shown.clear();
            }
            self.check_quota();
        }
        let is_healthy = self.processes.get(pod.uid()).is_some_and(|it| it.runs() && !it.was_told_to_stop);
        if actor == Actor::Muster && is_healthy && pod.is_terminating() && !was(Value::is_terminating) {
            self.check_stop(job, pod);
        }
    }

    fn check_quota(&mut self) {
        // Quota is given back for a pod that is stuck on a dead node.
        let holds = |pod: &Value| {
            let is_stuck = || pod.time("/metadata/deletionTimestamp").is_some_and(|due| due < self.api.now);
            !is_finished(pod) && !pod.is_gated() && !is_stuck()
        };
        let used = TEAMS.map(|team| {
            let pods = self.api.list("Pod").filter(|pod| pod["metadata"]["namespace"] == team && holds(pod));
            pods.map(|pod| pod.requests(GPU)).sum::<u32>()
        });
        let (quotas, is_shared) = self.quotas;
        if if is_shared {
            used[0] + used[1] > quotas[0] + quotas[1]
        } else {
            used[0] > quotas[0] || used[1] > quotas[1]
        } {
            self.checker.breaks(format!("quota is booked twice: the teams use {used:?} of {quotas:?}"));
        }
    }

    fn check_stop(&mut self, job: usize, pod: &Value) {
        let (plan, record, process) = (&self.plans[job], &self.checker.jobs[job], &self.processes[pod.uid()]);
        let since = pod.time("/metadata/creationTimestamp").unwrap_or(process.started) - REACTION;
        let is_out_of_time = plan
            .time_limit
            .zip(record.submitted)
            .is_some_and(|(limit, at)| (self.api.now - at).num_seconds() >= limit);
        // A job that loses a slot while it starts goes back to its queue whole.
        let peers = self
            .processes
            .values()
            .filter(|it| it.job == job && it.started >= process.started - Span::seconds(30));
        let is_starting = self.api.now - process.started < Span::seconds(25)
            || (plan.is_gang && (peers.count() as u32) < plan.ranks);
        let has_closed_nodes = self.checker.node_trouble.is_some_and(|at| at >= since)
            || self.machines.values().any(|machine| *machine != Default::default())
            || self.api.list("Node").any(|node| node["spec"]["unschedulable"] == true);
        let is_excused = record.excused_at.is_some_and(|at| at >= since)
            || self.checker.disrupted.contains(pod.uid())
            || is_out_of_time
            || (is_starting && has_closed_nodes);
        if !is_excused {
            self.checker.breaks(format!("a healthy pod is stopped without a cause: {}", pod.name()));
        }
    }

    fn check_preemption(&mut self, victim: usize) {
        let may_preempt = |(job, plan): (usize, &super::jobs::Plan)| {
            let is_ahead = match plan.team == self.plans[victim].team {
                true => plan.priority > self.plans[victim].priority,
                false => self.quotas.1,
            };
            is_ahead && self.checker.jobs[job].submitted.is_some()
        };
        match self.plans.iter().enumerate().any(may_preempt) {
            true => self.excuse(victim, Reason::Preempted),
            false => self.checker.breaks(format!("job-{victim} is preempted, and no job may preempt it")),
        }
    }

    fn check_verdict(&mut self, job: usize, object: &Value) {
        let (plan, record) = (&self.plans[job], &self.checker.jobs[job]);
        let mut latest: BTreeMap<u32, &Process> = BTreeMap::new();
        for process in
            self.processes.values().filter(|it| it.job == job && (plan.is_gang || it.did_its_work()))
        {
            let known = latest.entry(process.rank).or_insert(process);
            *known = if process.started > known.started { process } else { known };
        }
        let is_done = latest.values().filter(|process| process.did_its_work()).count() as u32 == plan.ranks;
        let retries = object["status"]["resettingCount"].as_u64().unwrap_or(0) as u32;
        let has_failed = object.phase() == "Failed" || object.holds("Failed");
        if (object.phase() == "Succeeded" || object.holds("Succeeded")) && !is_done {
            self.checker.breaks(format!("job-{job} has succeeded, and its work is not done"));
        } else if retries + u32::from(has_failed) > record.own_faults {
            self.checker
                .breaks(format!("job-{job} is blamed for more than its {} faults", record.own_faults));
        }
    }

    pub(super) fn check_start(&mut self, new: &Process) {
        let plan = &self.plans[new.job];
        let running = || self.processes.values().filter(|it| it.job == new.job && it.runs());
        // The rank of a gang cannot go on once one of its peers has stopped.
        let can_go_on = |old: &Process| {
            !plan.is_gang
                || running().filter(|it| it.started <= old.started + Span::seconds(30)).count() as u32
                    >= plan.ranks
        };
        if plan.writes_shared && running().any(|old| old.rank == new.rank && can_go_on(old)) {
            self.checker.breaks(format!("two copies write at once: {}", new.pod.2));
        }
    }

    pub(super) fn check_half_gangs(&mut self) {
        (0..self.plans.len()).for_each(|job| self.check_half_gang(job));
    }

    fn check_half_gang(&mut self, job: usize) {
        let (now, plan) = (self.api.now, &self.plans[job]);
        let leads_since = self.leader.as_ref().map_or(now, |leader| leader.since);
        let holds_gpus = |it: &&Process| it.job == job && it.runs() && self.is_reporting(&it.node);
        let running = self.processes.values().filter(holds_gpus).count();
        let record = &mut self.checker.jobs[job];
        let has_lasted =
            record.half_since.is_some_and(|since| now - since.max(leads_since) > HALF_GANG_LIMIT);
        let is_half = plan.is_gang && running > 0 && ((running + record.shown.len()) as u32) < plan.ranks;
        record.half_since = is_half.then(|| record.half_since.unwrap_or(now));
        if has_lasted {
            self.checker.breaks(format!("job-{job} stays half a gang"));
        }
    }

    pub(super) fn unfinished_job(&self) -> Option<String> {
        let has_ended = |job: usize| {
            let Some(object) = self.api.get(&self.job_key(job)) else {
                return self.checker.jobs[job].submitted.is_some();
            };
            let is_out_of_time = self.plans[job].time_limit.is_some()
                && self.workload_of(job).is_some_and(|it| it["spec"]["active"] == false);
            is_out_of_time
                || matches!(object.phase(), "Succeeded" | "Failed")
                || ["Succeeded", "Complete", "Failed"].iter().any(|end| object.holds(end))
        };
        let is_broken = |node: &String| !self.is_reporting(node) || self.is_tainted(node);
        let job = (0..JOBS).find(|job| !has_ended(*job)).map(|job| format!("job-{job}"));
        job.or_else(|| self.machines.keys().find(|node| is_broken(node)).cloned()).or_else(|| {
            self.timeline
                .values()
                .any(|action| matches!(action, super::Action::Strike(_)))
                .then(|| "a fault".into())
        })
    }

    pub(super) fn check_nothing_runs(&self) -> Result<(), String> {
        let pod = self.api.list("Pod").find(|pod| !is_finished(pod));
        let queue = self
            .api
            .list("ClusterQueue")
            .find(|queue| queue["status"]["reservingWorkloads"].as_u64() > Some(0));
        pod.or(queue)
            .map_or(Ok(()), |left| Err(format!("{} is still in use when every job has ended", left.name())))
    }

    pub(super) fn check_nothing_is_left(&self) -> Result<(), String> {
        let kinds = ["AppWrapper", "Job", "Pod", "PyTorchJob", "Service", "Workload"];
        let left = kinds.into_iter().flat_map(|kind| self.api.list(kind)).next();
        left.map_or(Ok(()), |left| Err(format!("{} {} is left behind", left["kind"], left.name())))
    }
}
