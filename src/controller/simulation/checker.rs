//! The rules that muster is held to. The checker knows what each program really did, and shares no
//! code with the controller.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::admission::MESH;
use super::api_server::{Change, is_finished};
use super::autoscaler::{DEMAND_KINDS, is_placeholder};
use super::jobs::{Kind, Plan, rank_of};
use super::kubelet::Process;
use super::ledger::{LAG, Quotas};
use super::objects::{OWNER_UID, Object};
use super::resizes::admitted;
use super::setup::TEAMS;
use super::{Action, Actor, Situation, World};
use crate::api::names;
use crate::model::{Span, Time};

/// How long after a cause muster may act on it: the longest outage, a silent watch, and a grace.
pub const REACTION: Span = Span::seconds(200);
/// The warm-up grace, with time to act on it.
const HALF_GANG_LIMIT: Span = Span::seconds(300 + 90);
/// How long a leader may take to put a pod's end on record, with a lease that lapses meanwhile.
const RECORDING: Span = Span::seconds(70);

/// A cause, named in the docs, for stopping a job's healthy pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Asked,
    Crashed,
    Stalled,
    /// Someone has changed or deleted what the job had made, or has had its pods refused.
    Tampered,
    Disrupted,
    Preempted,
}

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub submitted: Option<Time>,
    pub ended: Option<Time>,
    /// When the job and its Workload were both gone.
    pub vanished: Option<Time>,
    /// The ClusterQueues, priority classes and priorities that it has ever been given.
    pub queues: [bool; 2],
    pub levels: Vec<i32>,
    pub priorities: Vec<i32>,
    /// The queue and time of its latest admission, and whether a deposed leader made that. A Deployment has
    /// one under the UID of each pod, and any other job one under "".
    admissions: BTreeMap<String, (usize, Time, bool)>,
    /// The faults that may spend a retry or fail it.
    own_faults: u32,
    pub excused_at: Option<Time>,
    /// When something last happened to it that was not planned.
    pub upset_at: Option<Time>,
    /// The ranks whose pods have shown success, since its gang was last made.
    shown: BTreeSet<u32>,
    /// The ranks whose latest pods have succeeded.
    done: BTreeSet<u32>,
    /// When a pod was last deleted whose success may not have been on record.
    collected_at: Option<Time>,
    /// When its Workload was evicted, until it is admitted again.
    evicted_at: Option<Time>,
    half_since: Option<Time>,
    /// When a pod of it that has a sidecar was last bound.
    sidecar_at: Option<Time>,
}

impl Record {
    pub fn new(plan: &Plan) -> Self {
        Self { queues: [plan.team == 0, plan.team == 1], levels: vec![plan.level], ..Self::default() }
    }

    pub fn start_over(&mut self) {
        self.shown.clear();
    }
}

#[derive(Default)]
pub struct Checker {
    pub jobs: Vec<Record>,
    pub quotas: Vec<Quotas>,
    /// By the UID of each released pod: its queue, and when it was admitted there.
    pub charges: BTreeMap<String, (usize, Time)>,
    /// The values that priority classes have had besides their levels.
    prices: Vec<(i32, i32)>,
    /// The UIDs of pods that lost their node.
    pub disrupted: BTreeSet<String>,
    /// Those of pods that an elastic gang has given up. How they end means nothing.
    pub given_up: BTreeSet<String>,
    /// Those of pods that a write started after its leader had given up on it, or that a user forced out.
    pub unfenced: BTreeSet<String>,
    /// The UIDs of Jobs that such a write made. Their pods may wait at the gate of a job that has ended.
    late_components: BTreeSet<String>,
    /// When a slot can last have broken.
    slot_trouble: Option<Time>,
    /// A dry run got no answer, or the cluster has since come to make other pods.
    pub cannot_know_pods: bool,
    /// The namespaces whose ResourceQuota an admin has changed.
    new_caps: BTreeSet<String>,
    /// Each Service that is missing or idle, and since when.
    pub services_wrong_since: BTreeMap<String, Time>,
    pub writes: u64,
    pub broken: Option<String>,
}

impl Checker {
    pub fn breaks(&mut self, rule: String) {
        self.broken.get_or_insert(rule);
    }

    pub fn reprice(&mut self, level: i32, value: i32) {
        self.prices.push((level, value));
    }

    fn priorities_of(&self, job: usize) -> impl Iterator<Item = i32> {
        let Record { levels, priorities, .. } = &self.jobs[job];
        let repriced = self.prices.iter().filter(|(level, _)| levels.contains(level)).map(|(_, value)| value);
        levels.iter().chain(priorities).chain(repriced).copied()
    }
}

fn has_succeeded(job: &Value) -> bool {
    job.phase() == "Succeeded" || job.holds("Succeeded")
}

fn has_failed(job: &Value) -> bool {
    job.phase() == "Failed" || job.holds("Failed")
}

fn has_ended(job: &Value) -> bool {
    has_succeeded(job) || has_failed(job) || job.holds("Complete")
}

fn latest_of_each_rank<'a>(all: impl Iterator<Item = &'a Process>) -> impl Iterator<Item = &'a Process> {
    let mut latest = BTreeMap::new();
    for process in all {
        let known = latest.entry(process.rank).or_insert(process);
        *known = if process.started > known.started { process } else { known };
    }
    latest.into_values()
}

impl World {
    pub(super) fn excuse(&mut self, job: usize, reason: Reason) {
        let record = &mut self.checker.jobs[job];
        record.own_faults +=
            u32::from(matches!(reason, Reason::Crashed | Reason::Stalled | Reason::Tampered));
        if !matches!(reason, Reason::Asked | Reason::Preempted) {
            record.upset_at = Some(self.api.now);
        }
        // Independent pods go on when one of them fails.
        let is_coupled =
            self.plans[job].is_gang() || (self.plans[job].fewest.is_some() && reason != Reason::Disrupted);
        if is_coupled || matches!(reason, Reason::Asked | Reason::Tampered | Reason::Preempted) {
            record.excused_at = Some(self.api.now);
        }
    }

    /// The cluster has taken this pod, or its node, away.
    pub(super) fn excuse_pod(&mut self, pod: &Value) {
        if let Some((job, _)) = rank_of(pod).filter(|_| !is_finished(pod)) {
            self.checker.disrupted.insert(pod.uid().into());
            self.excuse(job, Reason::Disrupted);
            self.excuse_if_stranded(job);
            // An AppWrapper is tried again whole if one of its pods has not started within the warm-up grace.
            if self.plans[job].is_wrapped && pod.phase() == "Pending" {
                self.checker.jobs[job].excused_at = Some(self.api.now);
            }
        }
    }

    /// The leader is gone, or has missed some of the pods' changes. Nothing tells how a pod ended that
    /// was deleted just before.
    pub(super) fn excuse_collected_pods(&mut self) {
        for (record, plan) in self.checker.jobs.iter_mut().zip(&self.plans) {
            if record.collected_at.is_some_and(|at| self.api.now - at < RECORDING) {
                record.shown.clear();
                // The gang seems to lack a rank.
                record.excused_at = plan.is_gang().then_some(self.api.now).or(record.excused_at);
            }
        }
    }

    /// A ResourceQuota has refused a pod. muster must foresee that, unless the quota or its use surprised it.
    pub(super) fn excuse_refusal(&mut self, namespace: &str, pod: &Value) {
        if self.checker.new_caps.contains(namespace) || !self.checker.unfenced.is_empty() {
            self.checker.cannot_know_pods = true;
            rank_of(pod).into_iter().for_each(|(job, _)| self.excuse(job, Reason::Tampered));
        }
    }

    pub(super) fn check(&mut self, actor: Actor, Change { key, before, after, .. }: &Change) {
        let (before, after) = (before.as_deref(), after.as_deref());
        let Some(object) = after.or(before) else { return };
        let is_set_up = self.plans.is_empty();
        let differs = |part: fn(&Value) -> &Value| before.map(part) != after.map(part);
        match key.0.as_str() {
            "Pod" if is_placeholder(object) => {}
            "Pod" => self.check_pod(actor, before, after),
            "ClusterQueue" if differs(|queue| &queue["spec"]) => self.note_quotas(),
            _ if is_set_up => {}
            "Node" => self.checker.slot_trouble = Some(self.api.now),
            "ResourceFlavor" if differs(|it| &it["spec"]) => self.checker.slot_trouble = Some(self.api.now),
            "Namespace" => self.checker.cannot_know_pods |= differs(|it| &it["metadata"]["labels"][MESH]),
            "ResourceQuota" if differs(|it| &it["spec"]) => drop(self.checker.new_caps.insert(key.1.clone())),
            kind => {
                let uid = if kind == "Workload" { object.text(OWNER_UID) } else { object.uid() };
                match (self.job_with_uid(uid), before, after) {
                    (Some(job), _, None) => self.note_deletion(job),
                    (Some(job), Some(old), Some(new)) if kind == "Workload" => {
                        self.check_workload(actor, job, old, new);
                    }
                    (Some(job), Some(old), Some(new)) => self.check_verdict(job, old, new),
                    (None, None, Some(new)) if kind == "Job" => self.note_component(actor, new),
                    _ => {}
                }
            }
        }
    }

    /// A wrapped Job that is made again has none of the completions of the last.
    fn note_component(&mut self, actor: Actor, component: &Value) {
        let Some(job) = self.job_with_uid(component.text(OWNER_UID)) else { return };
        if matches!(actor, Actor::Deposed | Actor::Cancelled) {
            self.checker.late_components.insert(component.uid().into());
        } else if !self.shows_success(job) {
            self.checker.jobs[job].start_over();
        }
    }

    fn note_deletion(&mut self, job: usize) {
        if self.job_object(job).is_none() {
            self.checker.jobs[job].ended.get_or_insert(self.api.now);
            self.checker.jobs[job].vanished = self.workload_of(job).is_none().then_some(self.api.now);
        }
    }

    /// What has an admission of its own: the pod with this UID, or its whole job.
    fn unit<'a>(&self, job: usize, pod: &'a str) -> &'a str {
        if self.plans[job].kind == Kind::Deployment { pod } else { "" }
    }

    fn check_workload(&mut self, actor: Actor, job: usize, old: &Value, new: &Value) {
        let [was, is] = [old, new].map(|workload| &workload["status"]["admission"]);
        let unit = self.unit(job, new.text(OWNER_UID));
        if actor == Actor::Deposed && was != is {
            self.checker.slot_trouble = Some(self.api.now);
            self.checker.jobs[job]
                .admissions
                .get_mut(unit)
                .into_iter()
                .for_each(|(.., is_late)| *is_late = true);
        }
        if let Some(queue) = TEAMS.iter().position(|team| was.is_null() && is["clusterQueue"] == *team) {
            self.checker.jobs[job]
                .admissions
                .insert(unit.into(), (queue, self.api.now, actor == Actor::Deposed));
        }
        if (1..admitted(new)).contains(&admitted(old)) && self.plans[job].fewest.is_some() {
            // It grows into the quota of now.
            self.checker.jobs[job].admissions.values_mut().for_each(|(_, at, _)| *at = self.api.now);
        }
        if new.holds("Evicted") != old.holds("Evicted") && unit.is_empty() {
            self.checker.jobs[job].evicted_at = new.holds("Evicted").then_some(self.api.now);
        }
        if new.holds("Preempted") && !old.holds("Preempted") {
            self.check_preemption(job, unit);
        }
        let is_due = new["spec"]["active"] == false || new.is_terminating();
        if is_due && self.shows_success(job) && self.checker.jobs[job].ended.is_none() {
            self.met.insert(Situation::EvictionMeetsSuccess);
        }
    }

    fn check_pod(&mut self, actor: Actor, before: Option<&Value>, after: Option<&Value>) {
        let Some(pod) = after.or(before) else { return };
        let Some((job, rank)) = rank_of(pod) else {
            return self.checker.slot_trouble = Some(self.api.now);
        };
        let is_given_up = self.checker.given_up.contains(pod.uid());
        let was = |test: fn(&Value) -> bool| before.is_some_and(test);
        let is_spared = !pod.is_terminating() && !pod.holds("DisruptionTarget") && !is_given_up;
        let has_worked = pod.phase() == "Succeeded" && !was(is_finished) && is_spared;
        // A deposed leader's Worker may start alone, after its elastic gang has failed.
        let is_stray = self.plans[job].fewest.is_some() && self.checker.unfenced.contains(pod.uid());
        // Whether its PyTorchJob was right to fail is a rule of its own.
        let is_too_late = || {
            self.api
                .get(&self.plans[job].inner_key())
                .is_some_and(|it| it.uid() == pod.text(OWNER_UID) && has_failed(it))
        };
        let has_worked = has_worked
            && !is_stray
            && !is_too_late()
            && !self.is_orphan(pod)
            && !self.has_notice_as_a_gang(job);
        let (now, record) = (self.api.now, &mut self.checker.jobs[job]);
        if has_worked {
            record.shown.insert(rank);
            record.done.insert(rank);
        }
        if pod.items("/spec/containers").len() > 1
            && !pod.node().is_empty()
            && was(|old| old.node().is_empty())
        {
            record.sidecar_at = Some(now);
        }
        if after.is_none() && (actor == Actor::Others || self.leader.is_none()) {
            self.note_collection(job, pod);
        }
        if after.is_some() && !pod.is_gated() && before.is_none_or(Value::is_gated) {
            self.check_release(actor, job, rank, pod);
        }
        // Its removal began before it started, and a leader that finds it running sends the delete again.
        let is_untracked = |pod: &Value| pod["metadata"]["annotations"][names::UNTRACKED] == "true";
        if pod.phase() == "Pending" && is_untracked(pod) && !was(is_untracked) {
            self.checker.disrupted.insert(pod.uid().into());
        }
        let is_healthy = self.processes.get(pod.uid()).is_some_and(|it| it.runs() && !it.was_told_to_stop);
        if actor != Actor::Others && is_healthy && pod.is_terminating() && !was(Value::is_terminating) {
            self.check_stop(job, pod);
        }
        if !pod.node().is_empty() && pod.pin().is_empty() {
            self.checker.slot_trouble = Some(now);
        }
        self.check_half_gang(job);
    }

    pub(super) fn note_collection(&mut self, job: usize, pod: &Value) {
        let Some(process) = self.processes.get(pod.uid()) else { return };
        let settled = self.api.now - RECORDING;
        let is_news = process.ended.is_some_and(|(_, at)| at > settled)
            || self.leader.as_ref().is_none_or(|leader| leader.since > settled);
        if process.did_its_work() && is_news {
            self.checker.jobs[job].collected_at = Some(self.api.now);
        }
        if self.leader.is_none() {
            self.excuse_collected_pods();
            let is_drained =
                self.plans[job].is_wrapped && self.plans[job].is_gang() && pod.holds("DisruptionTarget");
            self.met.extend(is_drained.then_some(Situation::NoLeaderSeesADrain));
        }
    }

    /// A pod may now be bound.
    fn check_release(&mut self, actor: Actor, job: usize, rank: u32, pod: &Value) {
        let unit = self.unit(job, pod.uid());
        let workload = match unit {
            "" => self.workload_of(job),
            _ => self.api.list("Workload").find(|it| it.text(OWNER_UID) == unit),
        };
        let is_unadmitted = workload.is_some_and(|it| it["status"]["admission"].is_null());
        let (is_in_doubt, only_joins) = (self.crash_came_first(job), self.joins_a_fresh_success(job, pod));
        let (plan, record) = (&self.plans[job], &mut self.checker.jobs[job]);
        let is_late = matches!(actor, Actor::Deposed | Actor::Cancelled);
        let is_rerun = record.shown.len() as u32 >= plan.ranks && !is_in_doubt && !only_joins;
        if (plan.kind == Kind::PyTorchJob && !only_joins) || (plan.is_wrapped && record.shown.contains(&rank))
        {
            record.shown.clear();
        }
        record.done.remove(&rank);
        match record.admissions.get(unit).copied().filter(|_| !is_unadmitted) {
            _ if is_late => self.excuse(job, Reason::Disrupted),
            _ if is_rerun => {
                return self.checker.breaks(format!("finished work is run again: {}", pod.name()));
            }
            None => return self.checker.breaks(format!("a pod starts with no admission: {}", pod.name())),
            Some((queue, at, false)) => {
                self.checker.charges.insert(pod.uid().into(), (queue, at));
                return self.check_quota(queue);
            }
            Some((.., true)) => {}
        }
        self.checker.unfenced.insert(pod.uid().into());
        self.checker.slot_trouble = Some(self.api.now);
    }

    fn check_stop(&mut self, job: usize, pod: &Value) {
        let (plan, record, process) = (&self.plans[job], &self.checker.jobs[job], &self.processes[pod.uid()]);
        let since = pod.time("/metadata/creationTimestamp").unwrap_or(process.started) - REACTION;
        // Its notice comes out of its time.
        let notice = plan.habits.map_or(0, |it| it.notice);
        let is_out_of_time = plan
            .time_limit
            .zip(record.submitted)
            .is_some_and(|(limit, at)| (self.api.now - at).num_seconds() >= limit - notice);
        // A job that loses a slot while it starts goes back to its queue whole.
        let peers = self
            .processes
            .values()
            .filter(|it| it.job == job && it.started >= process.started - Span::seconds(30));
        let decided = record.evicted_at.filter(|at| *at >= since).unwrap_or(self.api.now);
        let is_starting = decided - process.started < LAG
            || (plan.kind == Kind::PyTorchJob && (peers.count() as u32) < plan.fewest.unwrap_or(plan.ranks));
        let may_lose_a_slot = self.checker.slot_trouble.is_some_and(|at| at >= since)
            || self.checker.cannot_know_pods
            || self.machines.values().any(|machine| *machine != Default::default())
            || self.api.list("Node").any(|node| node["spec"]["unschedulable"] == true);
        // So does one whose new pod crowds its node, with a sidecar that no dry run showed.
        let has_outgrown =
            self.checker.cannot_know_pods && record.sidecar_at.is_some_and(|at| self.api.now - at < REACTION);
        let is_excused = record.excused_at.is_some_and(|at| at >= since)
            || self.checker.disrupted.contains(pod.uid())
            || self.checker.given_up.contains(pod.uid())
            || self.checker.unfenced.contains(pod.uid())
            || is_out_of_time
            || has_outgrown
            || (is_starting && may_lose_a_slot);
        if !is_excused {
            self.checker.breaks(format!("a healthy pod is stopped without a cause: {}", pod.name()));
        }
    }

    fn check_preemption(&mut self, victim: usize, unit: &str) {
        let (checker, since) = (&self.checker, self.api.now - LAG - LAG);
        let Some((queue, ..)) = checker.jobs[victim].admissions.get(unit).copied() else { return };
        let are_shared = self.quotas_between(since, self.api.now).any(|quotas| quotas.are_shared);
        let may_preempt = |(job, record): (usize, &Record)| {
            let is_ahead = checker.priorities_of(job).max() > checker.priorities_of(victim).min();
            ((job != victim || !unit.is_empty())
                && record.submitted.is_some()
                && record.ended.is_none_or(|at| at > since))
                && ((record.queues[queue] && is_ahead) || (record.queues[1 - queue] && are_shared))
        };
        if checker.jobs.iter().enumerate().any(may_preempt) {
            return self.excuse(victim, Reason::Preempted);
        }
        self.checker.breaks(format!("{} is preempted, and no job may preempt it", self.plans[victim].name));
    }

    fn check_verdict(&mut self, job: usize, old: &Value, new: &Value) {
        if has_ended(new) {
            self.checker.jobs[job].ended.get_or_insert(self.api.now);
        }
        let (Plan { name, .. }, faults) = (&self.plans[job], self.checker.jobs[job].own_faults);
        let retries = new["status"]["resettingCount"].as_u64().unwrap_or(0) as u32;
        if has_succeeded(new) && !has_succeeded(old) && !self.is_work_done(job) {
            self.checker.breaks(format!("{name} has succeeded, and its work is not done"));
        } else if (has_succeeded(old) && !has_succeeded(new)) || (has_failed(old) && !has_failed(new)) {
            // An AppWrapper that is deleted shows that instead.
            if !new.is_terminating() {
                self.checker.breaks(format!("{name} has lost its verdict"));
            }
        } else if retries + u32::from(has_failed(new)) > faults {
            self.checker.breaks(format!("{name} is blamed for more than its {faults} faults"));
        }
    }

    pub(super) fn is_work_done(&self, job: usize) -> bool {
        let plan = &self.plans[job];
        let counts = |(uid, it): &(&String, &Process)| {
            it.job == job && (it.did_its_work() || (plan.is_gang() && !self.checker.unfenced.contains(*uid)))
        };
        let own = || self.processes.iter().filter(counts).map(|(_, it)| it);
        // A rank may be made again after its gang has done the work.
        own().any(|last| {
            let gang = latest_of_each_rank(own().filter(|it| it.started <= last.started));
            gang.filter(|it| it.did_its_work()).count() as u32 >= plan.ranks
        })
    }

    /// Whether the pods of all its ranks have shown success.
    fn shows_success(&self, job: usize) -> bool {
        self.checker.jobs[job].shown.len() as u32 >= self.plans[job].ranks
    }

    pub(super) fn check_start(&mut self, uid: &str, new: &Process) {
        let (plan, unfenced) = (&self.plans[new.job], &self.checker.unfenced);
        let running = || self.processes.iter().filter(|(_, it)| it.job == new.job && it.runs());
        // The rank of a gang cannot go on once one of its peers has stopped.
        let can_go_on = |old: &Process| {
            let own = self.processes.values().filter(|it| it.job == new.job);
            let peers = latest_of_each_rank(own.filter(|it| it.started <= old.started + Span::seconds(30)));
            plan.kind != Kind::PyTorchJob
                || peers.filter(|it| it.runs()).count() as u32 >= plan.fewest.unwrap_or(plan.ranks)
        };
        let mut twins = running().filter(|(uid, old)| old.rank == new.rank && !unfenced.contains(*uid));
        if plan.writes_shared && !unfenced.contains(uid) && twins.any(|(_, old)| can_go_on(old)) {
            self.checker.breaks(format!("two copies write at once: {}", new.pod.2));
        }
    }

    pub(super) fn check_half_gangs(&mut self) {
        (0..self.plans.len()).for_each(|job| self.check_half_gang(job));
    }

    fn check_half_gang(&mut self, job: usize) {
        let (now, plan) = (self.api.now, &self.plans[job]);
        if !plan.is_gang() || plan.ranks == 1 {
            return;
        }
        let leads_since = self.leader.as_ref().map_or(now, |leader| leader.since);
        let holds_gpus = |it: &&Process| it.job == job && it.runs() && self.is_reporting(&it.node);
        let running = self.processes.values().filter(holds_gpus).count();
        let record = &mut self.checker.jobs[job];
        let has_lasted =
            record.half_since.is_some_and(|since| now - since.max(leads_since) > HALF_GANG_LIMIT);
        let is_half = running > 0 && ((running + record.done.len()) as u32) < plan.ranks;
        record.half_since = is_half.then(|| record.half_since.unwrap_or(now));
        if has_lasted {
            self.checker.breaks(format!("{} stays half a gang", plan.name));
        }
    }

    /// A job that has yet to end, or trouble that is not over.
    pub(super) fn unfinished(&self) -> Option<String> {
        let is_out_of_time = |job: usize| {
            self.plans[job].time_limit.is_some()
                && self.workload_of(job).is_some_and(|it| it["spec"]["active"] == false)
        };
        let job = (0..self.plans.len()).find(|job| {
            self.checker.jobs[*job].ended.is_none() && !is_out_of_time(*job) && !self.waits_in_vain(*job)
        });
        let is_broken = |node: &&String| !self.is_reporting(node) || self.is_tainted(node);
        let is_trouble = |action: &Action| {
            !matches!(action, Action::Leader(..) | Action::Sync(..) | Action::Exit(..) | Action::Retire(_))
        };
        job.map(|job| self.plans[job].name.clone())
            .or_else(|| self.machines.keys().find(is_broken).cloned())
            .or_else(|| self.timeline.values().any(is_trouble).then(|| "a fault".into()))
    }

    pub(super) fn check_nothing_runs(&self) -> Result<(), String> {
        let is_stray =
            |pod: &Value| pod.is_gated() && self.checker.late_components.contains(pod.text(OWNER_UID));
        let pod = self.api.list("Pod").find(|pod| !is_finished(pod) && !is_stray(pod));
        let queue = self
            .api
            .list("ClusterQueue")
            .find(|queue| queue["status"]["reservingWorkloads"].as_u64() > Some(0));
        pod.or(queue)
            .map_or(Ok(()), |left| Err(format!("{} is still in use when every job has ended", left.name())))
    }

    pub(super) fn check_nothing_is_left(&self) -> Result<(), String> {
        let kinds = ["AppWrapper", "Job", "Pod", "PyTorchJob", "ReplicaSet", "Service", "Workload"];
        let left = kinds.into_iter().chain(DEMAND_KINDS).flat_map(|kind| self.api.list(kind)).next();
        left.map_or(Ok(()), |left| Err(format!("{} {} is left behind", left["kind"], left.name())))
    }
}
