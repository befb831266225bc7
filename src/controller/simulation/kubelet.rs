//! Machines, kube-scheduler and the kubelets. They know what each pod's program really did.

use serde_json::{Value, json};

use super::api_server::{Key, Verb, is_finished, key_of, stamp};
use super::checker::Reason;
use super::jobs::{Kind, rank_of};
use super::notices::SAVED;
use super::objects::{GPU, OWNER_UID, Object};
use super::{Action, Duty, World};
use crate::model::Time;

/// A label of each node: "even" or "odd".
pub const POOL: &str = "pool";
pub const ROOM: [(&str, u32); 2] = [(GPU, 8), ("cpu", 64)];
/// The exit code of a program that was killed with its machine.
const KILLED: i32 = 137;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Machine {
    #[default]
    Up,
    /// Its kubelet turns new pods away.
    Rejecting,
    /// Its programs run on, and its kubelet reports nothing.
    CutOff,
    Off,
}

#[derive(Clone, Debug)]
pub struct Process {
    pub pod: Key,
    /// The UID of what made its pod.
    pub owner: String,
    pub job: usize,
    pub rank: u32,
    pub node: String,
    pub started: Time,
    /// It hangs before its container starts.
    pub is_stalled: bool,
    pub will_crash: bool,
    pub was_told_to_stop: bool,
    pub ended: Option<(i32, Time)>,
}

impl Process {
    pub fn runs(&self) -> bool {
        !self.is_stalled && self.ended.is_none()
    }

    pub fn did_its_work(&self) -> bool {
        !self.was_told_to_stop && matches!(self.ended, Some((0, _)))
    }
}

impl World {
    pub(super) fn add_node(&mut self, name: &str) {
        self.machines.insert(name.into(), Machine::Up);
        let allocatable =
            json!({GPU: ROOM[0].1.to_string(), "cpu": ROOM[1].1.to_string(), "memory": "1Ti", "pods": "110"});
        let pool = if name.ends_with(['0', '2', '4']) { "even" } else { "odd" };
        let labels = json!({"kubernetes.io/hostname": name, POOL: pool});
        self.create(json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
            "spec": {"taints": [{"key": GPU, "value": "present", "effect": "NoSchedule"}]},
            "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]},
        }));
    }

    pub(super) fn is_reporting(&self, node: &str) -> bool {
        matches!(self.machines.get(node), Some(Machine::Up | Machine::Rejecting))
    }

    pub(super) fn pods_on(&self, node: &str) -> Vec<Key> {
        self.api.list("Pod").filter(|pod| pod.node() == node).map(|pod| key_of(pod)).collect()
    }

    pub(super) fn set_machine(&mut self, node: &str, state: Machine) {
        self.machines.insert(node.into(), state);
        let here = self.processes.iter().filter(|(_, it)| it.node == node && it.ended.is_none());
        for (uid, pod) in here.map(|(uid, it)| (uid.clone(), it.pod.clone())).collect::<Vec<_>>() {
            let is_forgotten = self.api.get(&pod).is_none_or(|pod| pod.uid() != uid);
            if state == Machine::Off || (is_forgotten && self.is_reporting(node)) {
                self.exit(&uid, KILLED);
            }
        }
        self.pods_on(node).into_iter().for_each(|pod| self.enqueue(10..2000, Duty::RunPod, &pod));
        self.check_half_gangs();
    }

    /// Whether kube-scheduler or a kubelet has anything to do for the pod as it now is.
    pub(super) fn needs_attention(&self, pod: &Value) -> bool {
        pod.is_terminating() || (pod.phase() == "Pending" && !pod.is_gated())
    }

    pub(super) fn sync_pod(&mut self, key: &Key) {
        let Some(pod) = self.api.get(key).cloned() else { return };
        if pod.node().is_empty() {
            return self.schedule(key, &pod);
        } else if !self.is_reporting(pod.node()) {
            return;
        }
        match self.processes.get(pod.uid()).map(|process| process.ended) {
            Some(Some(exit)) if !is_finished(&pod) => self.report_exit(key, &pod, exit),
            Some(None) if pod.is_terminating() => self.tell_to_stop(pod.uid()),
            Some(None) => {}
            _ if pod.is_terminating() => self.act(Verb::Delete, key, json!({"gracePeriodSeconds": 0})),
            None if !is_finished(&pod) => self.start(key, &pod),
            _ => {}
        }
    }

    pub(super) fn has_room(&self, node: &str, pod: &Value) -> bool {
        let neighbours = self.api.list("Pod").filter(|other| other.node() == node && !is_finished(other));
        let pods: Vec<&Value> = neighbours.map(|other| &**other).chain([pod]).collect();
        ROOM.iter().all(|(resource, all)| pods.iter().map(|it| it.requests(resource)).sum::<u32>() <= *all)
    }

    fn schedule(&mut self, key: &Key, pod: &Value) {
        if pod.is_gated() || pod.is_terminating() {
            return;
        }
        let (pin, pool) = (pod.pin(), &pod["spec"]["nodeSelector"][POOL]);
        let is_open = |node: &Value| {
            (pin.is_empty() || pin == node.name())
                && (pool.is_null() || *pool == node["metadata"]["labels"][POOL])
                && node["spec"]["unschedulable"] != true
                && node.items("/spec/taints").len() == 1
                && self.rivals(node.name(), pod).next().is_none()
        };
        let found = self.api.list("Node").find(|it| is_open(it) && self.has_room(it.name(), pod)).cloned();
        if let Some(node) = found {
            return self.act(Verb::Patch, key, json!({"spec": {"nodeName": node.name()}}));
        } else if !pin.is_empty() {
            self.check_room(pod);
        } else if let Some((job, _)) = rank_of(pod) {
            // A job that is admitted on quota alone may not find room.
            self.excuse(job, Reason::Tampered);
        }
        if pod.items("/status/conditions").is_empty() {
            let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "lastTransitionTime": stamp(self.api.now)});
            self.act(Verb::PatchStatus, key, json!({"status": {"conditions": [refusal]}}));
        } else {
            self.after(1000..10_000, Action::Sync(Duty::RunPod, key.clone()));
        }
    }

    fn start(&mut self, key: &Key, pod: &Value) {
        let Some((job, rank)) = rank_of(pod) else { return };
        if self.machines[pod.node()] == Machine::Rejecting {
            self.excuse_pod(pod);
            let status = json!({"phase": "Failed", "reason": "UnexpectedAdmissionError"});
            return self.act(Verb::PatchStatus, key, json!({"status": status}));
        }
        let (now, plan) = (self.api.now, &mut self.plans[job]);
        let spend = |left: &mut u32, wanted: bool| {
            left.checked_sub(1).filter(|_| wanted).map(|rest| *left = rest).is_some()
        };
        let is_stalled = spend(&mut plan.stalls, rank > 0);
        let crashes = spend(&mut plan.crashes, !is_stalled && self.random.bool());
        let (millis, kind) = (plan.seconds * 1000, plan.kind);
        let process = Process {
            pod: key.clone(),
            owner: pod.text(OWNER_UID).into(),
            job,
            rank,
            node: pod.node().into(),
            started: now,
            is_stalled,
            will_crash: crashes,
            was_told_to_stop: false,
            ended: None,
        };
        self.check_start(pod.uid(), &process);
        self.processes.insert(pod.uid().into(), process);
        if is_stalled {
            return self.excuse(job, Reason::Stalled);
        }
        // Some ranks outlast the first by far, and a crash can come at the very end.
        let extra = if rank > 0 && self.random.u8(..5) == 0 { 90_000 } else { 3000 };
        let earliest = if crashes && self.random.bool() { 0 } else { millis };
        let uid = pod.uid().into();
        let end =
            if kind == Kind::Deployment { Action::Retire(uid) } else { Action::Exit(uid, crashes.into()) };
        self.after(earliest..millis + extra, end);
        let running = json!({"name": "pytorch", "state": {"running": {"startedAt": stamp(now)}}});
        let conditions =
            json!([{"type": "PodScheduled", "status": "True"}, {"type": "Ready", "status": "True"}]);
        let status = json!({"phase": "Running", "conditions": conditions, "containerStatuses": [running]});
        self.act(Verb::PatchStatus, key, json!({"status": status}));
    }

    pub(super) fn tell_to_stop(&mut self, uid: &str) {
        let Some(process) =
            self.processes.get_mut(uid).filter(|it| !it.was_told_to_stop && it.ended.is_none())
        else {
            return;
        };
        process.was_told_to_stop = true;
        let code = if self.plans[process.job].traps_signals && !process.is_stalled { 0 } else { 143 };
        let slowest = if self.mishap(5) { 29_000 } else { 1500 };
        self.after(0..slowest, Action::Exit(uid.into(), code));
    }

    pub(super) fn exit(&mut self, uid: &str, code: i32) {
        let Some(process) = self.processes.get_mut(uid).filter(|process| process.ended.is_none()) else {
            return;
        };
        process.ended = Some((code, self.api.now));
        let (job, pod) = (process.job, process.pod.clone());
        let has_worked = process.did_its_work();
        if ![0, SAVED].contains(&code) && !process.was_told_to_stop {
            self.excuse(job, Reason::Crashed);
        }
        let slowest = if self.random.bool() { 40 } else { 1000 };
        let millis = self.random.i64(1..slowest);
        self.after(millis..millis + 1, Action::Sync(Duty::RunPod, pod));
        if has_worked && !self.processes.values().any(|other| other.job == job && other.runs()) {
            self.at_the_finish(job, millis);
        }
    }

    fn report_exit(&mut self, key: &Key, pod: &Value, (code, at): (i32, Time)) {
        let started = stamp(self.processes[pod.uid()].started);
        let ended = json!({"name": "pytorch", "state": {"terminated": {"exitCode": code, "startedAt": started, "finishedAt": stamp(at)}}});
        let phase = if code == 0 { "Succeeded" } else { "Failed" };
        let status = json!({"phase": phase, "conditions": [{"type": "Ready", "status": "False"}], "containerStatuses": [ended]});
        self.act(Verb::PatchStatus, key, json!({"status": status}));
    }
}
