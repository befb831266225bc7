//! Jobs that take notice: what their programs do about it, and the rules that muster keeps.

use serde_json::{Value, json};

use super::api_server::{Change, Verb, is_finished};
use super::faults::Fault;
use super::jobs::{Plan, rank_of};
use super::ledger::LAG;
use super::objects::{OWNER_UID, Object, node_key};
use super::resizes::INTERVAL;
use super::{Action, Actor, Situation, World};
use crate::api::names;
use crate::model::{Span, Time};

/// The exit code of a program that has saved.
pub const SAVED: i32 = 75;

#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub notice: i64,
    /// Its programs save and exit when they are told.
    pub answers: bool,
    pub requeues: bool,
}

fn stop_at(pod: &Value) -> Option<Time> {
    pod["metadata"]["annotations"][names::STOP_AT].as_str()?.parse().ok()
}

impl Plan {
    pub fn annotations(&self) -> Value {
        json!({
            names::NOTICE: self.habits.map(|it| format!("{}s", it.notice)),
            names::REQUEUE_AT_LIMIT: self.habits.map(|it| it.requeues.to_string()),
            names::RESIZE_INTERVAL: self.fewest.map(|_| format!("{}s", INTERVAL.num_seconds())),
        })
    }
}

impl World {
    pub(super) fn random_habits(&mut self) -> Option<Habits> {
        (self.has_notices && self.random.u8(..4) > 0).then(|| {
            let answers = self.random.u8(..4) > 0;
            Habits { notice: self.random.i64(5..60), answers, requeues: answers && self.random.bool() }
        })
    }

    /// An autoscaler says that it is about to remove a node, and later thinks better of it.
    pub(super) fn mark_for_removal(&mut self, node: String) {
        let Some(mut taints) = self.api.get(&node_key(&node)).map(|it| it.items("/spec/taints").to_vec())
        else {
            return;
        };
        taints.push(json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}));
        let pods: Vec<_> =
            self.api.list("Pod").filter(|pod| pod.node() == node || pod.pin() == node).cloned().collect();
        for pod in pods {
            if rank_of(&pod).is_some_and(|(job, _)| self.plans[job].habits.is_some()) {
                self.excuse_pod(&pod);
            }
        }
        self.act(Verb::Patch, &node_key(&node), json!({"spec": {"taints": taints}}));
        self.after(5000..200_000, Action::Strike(Fault::Repair(node)));
    }

    pub(super) fn follow_notices(&mut self, actor: Actor, Change { key, before, after, .. }: &Change) {
        let (Some(old), Some(new)) = (before, after) else { return };
        match (&*key.0, rank_of(new)) {
            ("Pod", Some((job, _))) => self.follow_pod(actor, job, old, new),
            ("Workload", _) => {
                if let Some(job) = self.job_with_uid(new.text(OWNER_UID)) {
                    self.check_eviction(job, old, new);
                    self.check_gpu_time(job, new);
                }
            }
            _ => {}
        }
    }

    fn follow_pod(&mut self, actor: Actor, job: usize, old: &Value, new: &Value) {
        let (now, habits) = (self.api.now, self.plans[job].habits);
        let runs = self.processes.get(new.uid()).is_some_and(|it| it.runs() && !it.was_told_to_stop);
        match (stop_at(old), stop_at(new)) {
            (None, Some(end)) if habits.is_none_or(|it| end > now + Span::seconds(it.notice)) => {
                self.checker.breaks(format!("{} gets more notice than it asked for", new.name()));
            }
            (None, Some(_)) if runs && habits.is_some_and(|it| it.answers) => {
                let slowest = if self.mishap(4) { 90_000 } else { 4000 };
                self.after(0..slowest, Action::Exit(new.uid().into(), SAVED));
                // What it has saved is not done again.
                self.plans[job].seconds = (self.plans[job].seconds * 3 / 4).max(1);
                self.met.insert(Situation::NoticeIsAnswered);
            }
            (Some(end), now_said) if now_said != Some(end) => {
                self.checker.breaks(format!("the notice of {} is moved", new.name()));
            }
            (Some(end), _) if now < end && runs && actor == Actor::Muster => {
                let is_stopped = new.is_terminating() && !old.is_terminating();
                // One that had yet to start has nothing to save.
                let given = end - Span::seconds(habits.map_or(0, |it| it.notice));
                if is_stopped && self.processes[new.uid()].started < given && self.is_left_alone(job) {
                    self.checker.breaks(format!("the notice of {} is cut short", new.name()));
                }
            }
            _ => {}
        }
    }

    /// Whether nothing has of late befallen the job that could end its notice, or deny it one.
    fn is_left_alone(&self, job: usize) -> bool {
        let is_reached = |pod: &Value| {
            let is_well = |node: &Value| {
                let came_back = node.time("/status/conditions/0/lastTransitionTime");
                node.holds("Ready")
                    && came_back.is_none_or(|at| self.api.now - at > LAG)
                    && !self.is_tainted(node.name())
            };
            is_finished(pod)
                || pod.node().is_empty()
                || self.api.get(&node_key(pod.node())).is_some_and(|it| is_well(it))
        };
        let is_there = |object: &std::rc::Rc<Value>| !object.is_terminating();
        self.checker.jobs[job].ended.is_none()
            && self.job_object(job).is_some_and(is_there)
            && self.workload_of(job).is_some_and(is_there)
            && self.pods_of(job).iter().all(|pod| is_reached(pod))
            && self.checker.jobs[job].upset_at.is_none_or(|at| self.api.now - at > super::checker::REACTION)
    }

    fn check_eviction(&mut self, job: usize, old: &Value, new: &Value) {
        let (plan, now) = (&self.plans[job], self.api.now);
        let [was, is] = [old, new].map(|workload| workload.time("/status/stopAt"));
        let is_steady = || {
            let steady = self
                .processes
                .values()
                .filter(|it| it.job == job && it.runs() && now - it.started > LAG + LAG);
            plan.is_gang()
                && plan.time_limit.is_none()
                && steady.count() as u32 == plan.ranks
                && self.is_left_alone(job)
        };
        let is_preempted = new.holds("Preempted") && !old.holds("Preempted");
        if is_preempted && plan.habits.is_some() && is.is_none() && is_steady() {
            self.checker.breaks(format!("{} is preempted with no notice", plan.name));
        } else if old.holds("Evicted") && new.holds("Evicted") && new.holds("Admitted") && was != is {
            self.checker.breaks(format!("the notice of {} is moved", plan.name));
        }
    }

    fn check_gpu_time(&mut self, job: usize, workload: &Value) {
        let (plan, record) = (&self.plans[job], &workload["status"]["gpuTime"]);
        let [running, starting, restarting, lost] =
            ["running", "starting", "restarting", "lost"].map(|state| record[state].as_i64().unwrap_or(0));
        let age = self.checker.jobs[job].submitted.map_or(0, |at| (self.api.now - at).num_seconds() + 1);
        let most = age * i64::from(plan.gpus * plan.widest().max(plan.width));
        if running + starting + restarting > most || lost > running {
            self.checker.breaks(format!("{} is given GPU time that it never had: {record}", plan.name));
        }
    }
}
