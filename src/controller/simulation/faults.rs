//! What goes wrong in the simulated cluster, and what its users and admins do to running jobs.

use serde_json::{Value, json};

use super::api_server::{Key, Verb, is_finished, key_of, stamp};
use super::checker::Reason;
use super::jobs::{JOBS, rank_of};
use super::kubelet::Machine;
use super::objects::{GPU, Object, node_key};
use super::{Action, STORM, World};
use crate::api::names;
use crate::model::{Loss, Span};

pub enum Fault {
    KillLeader,
    Elect,
    ExpireWatches,
    /// Every node turns NotReady with no taint, or Ready again.
    Heartbeats(bool),
    Cordon(String),
    Drain(String),
    Break(String, Machine),
    /// Kubernetes notices a silent node, and later evicts its pods.
    Taint(String),
    EvictTainted(String),
    Fence(String),
    RemoveNode(String),
    Repair(String),
    CollectFinishedPods,
    Hold(usize, bool),
    DeleteJob(usize),
    DeleteWorkload(usize),
}

impl World {
    pub(super) fn plan_faults(&mut self) {
        for _ in 0..self.random.u32(..16) {
            let (node, job) =
                (format!("node-{}", self.random.usize(..self.machines.len())), self.random.usize(..JOBS));
            let fault = match self.random.u8(..15) {
                0 | 1 => Fault::KillLeader,
                2 => Fault::ExpireWatches,
                3 => Fault::Heartbeats(false),
                4 => Fault::Cordon(node),
                5 | 6 => Fault::Drain(node),
                7 => Fault::Break(node, Machine::Off),
                8 => Fault::Break(node, Machine::CutOff),
                9 => Fault::Break(node, Machine::Rejecting),
                10 => Fault::RemoveNode(node),
                11 => Fault::CollectFinishedPods,
                12 => Fault::Hold(job, true),
                13 => Fault::DeleteJob(job),
                _ => Fault::DeleteWorkload(job),
            };
            self.after(0..STORM.num_milliseconds(), Action::Strike(fault));
        }
    }

    /// From now on nothing new goes wrong, and what is broken is soon repaired.
    pub(super) fn heal(&mut self) {
        self.is_stormy = false;
    }

    pub(super) fn kill_leader(&mut self) {
        // If its job is gone too, a deleted Workload is charged from memory alone.
        let is_gone = |job| self.workload_of(job).is_none() && self.api.get(&self.job_key(job)).is_none();
        let charges_from_memory = (0..JOBS).any(|job| is_gone(job) && self.has_released_pods(job));
        if !charges_from_memory && self.leader.take().is_some() {
            let slowest = if self.mishap(4) { 100_000 } else { 16_000 };
            self.after(1000..slowest, Action::Strike(Fault::Elect));
        }
    }

    pub(super) fn strike(&mut self, fault: Fault) {
        let later =
            |world: &mut Self, seconds: i64, fault| world.after(5000..seconds * 1000, Action::Strike(fault));
        match fault {
            Fault::KillLeader => self.kill_leader(),
            Fault::Elect => self.elect(),
            Fault::ExpireWatches => self.expire_watches(),
            Fault::Heartbeats(are_heard) => {
                let reporting = self.machines.keys().filter(|node| self.is_reporting(node));
                reporting
                    .cloned()
                    .collect::<Vec<_>>()
                    .iter()
                    .for_each(|node| self.set_ready(node, are_heard));
                if !are_heard {
                    later(self, 150, Fault::Heartbeats(true));
                }
            }
            Fault::Cordon(node) => {
                self.act(Verb::Patch, &node_key(&node), json!({"spec": {"unschedulable": true}}));
                later(self, 300, Fault::Repair(node));
            }
            Fault::Drain(node) => {
                self.strike(Fault::Cordon(node.clone()));
                let pods = self.pods_on(&node).into_iter().filter(|pod| !self.is_news(pod));
                pods.collect::<Vec<_>>().iter().for_each(|pod| self.evict(pod, "EvictionByEvictionAPI"));
            }
            Fault::Break(node, state) if self.machines[&node] == Machine::Up => {
                self.set_machine(&node, state);
                self.after(39_000..41_000, Action::Strike(Fault::Taint(node.clone())));
                if self.random.bool() {
                    later(self, 300, Fault::Fence(node.clone()));
                }
                later(self, 600, Fault::Repair(node));
            }
            Fault::Taint(node) if !self.is_reporting(&node) => {
                self.set_ready(&node, false);
                self.taint(&node, Loss::Unreachable);
                self.after(300_000..301_000, Action::Strike(Fault::EvictTainted(node)));
            }
            Fault::EvictTainted(node) if self.is_tainted(&node) => {
                let pods = self.pods_on(&node).into_iter().filter(|pod| !self.is_news(pod));
                pods.collect::<Vec<_>>().iter().for_each(|pod| self.evict(pod, "DeletionByTaintManager"));
            }
            Fault::Fence(node) if self.is_tainted(&node) && !self.is_reporting(&node) => {
                self.set_machine(&node, Machine::Off);
                self.taint(&node, Loss::OutOfService);
            }
            Fault::RemoveNode(node) => {
                self.set_machine(&node, Machine::Off);
                self.excuse_pods_on(&node);
                self.act(Verb::Delete, &node_key(&node), json!({}));
                self.after(100_000..300_000, Action::Strike(Fault::Repair(node)));
            }
            Fault::Repair(node) => self.repair(&node),
            Fault::CollectFinishedPods => {
                let finished = self.api.list("Pod").filter(|pod| is_finished(pod)).map(|pod| key_of(pod));
                for pod in finished.filter(|pod| !self.is_news(pod)).collect::<Vec<_>>() {
                    self.act(Verb::Delete, &pod, json!({}));
                }
            }
            // With no replica up, the webhooks refuse these.
            Fault::Hold(..) | Fault::DeleteWorkload(_) if self.leader.is_none() => later(self, 10, fault),
            Fault::Hold(job, is_held) => {
                self.excuse(job, Reason::Asked);
                let hold = json!({"metadata": {"annotations": {names::HOLD: is_held.then_some("true")}}});
                self.act(Verb::Patch, &self.job_key(job), hold);
                if is_held {
                    later(self, 120, Fault::Hold(job, false));
                }
            }
            Fault::DeleteJob(job) => self.delete_job(job),
            Fault::DeleteWorkload(job) => self.delete_workload(job),
            Fault::Break(..) | Fault::Taint(_) | Fault::EvictTainted(_) | Fault::Fence(_) => {}
        }
    }

    /// Whether a pod has finished so lately that no leader can have put that on record. Once such a
    /// pod is deleted nothing tells how it ended, so the cluster spares it.
    fn is_news(&self, pod: &Key) -> bool {
        let ended = self
            .api
            .get(pod)
            .and_then(|pod| self.processes.get(pod.uid())?.ended.filter(|_| is_finished(pod)));
        let settled = self.api.now - Span::seconds(45);
        ended.is_some_and(|(_, at)| {
            at > settled || self.leader.as_ref().is_none_or(|leader| leader.since > settled)
        })
    }

    fn delete_workload(&mut self, job: usize) {
        let Some(workload) = self.workload_of(job).map(key_of) else { return };
        self.excuse(job, Reason::Asked);
        if self.random.bool() {
            self.act(Verb::Patch, &workload, json!({"metadata": {"finalizers": null}}));
        }
        self.act(Verb::Delete, &workload, json!({}));
    }

    fn has_released_pods(&self, job: usize) -> bool {
        let mut pods = self.api.list("Pod").filter(|pod| rank_of(pod).is_some_and(|(of, _)| of == job));
        pods.any(|pod| !pod.is_gated() && !is_finished(pod))
    }

    fn evict(&mut self, key: &Key, reason: &str) {
        let Some(pod) = self.api.get(key).cloned().filter(|pod| !pod.is_terminating()) else { return };
        self.excuse_pod(&pod);
        let target = json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": stamp(self.api.now)});
        self.act(Verb::PatchStatus, key, json!({"status": {"conditions": [target]}}));
        self.act(Verb::Delete, key, json!({}));
    }

    fn set_ready(&mut self, node: &str, is_ready: bool) {
        let status = if is_ready { "True" } else { "Unknown" };
        let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": stamp(self.api.now)});
        self.act(Verb::PatchStatus, &node_key(node), json!({"status": {"conditions": [ready]}}));
    }

    pub(super) fn is_tainted(&self, node: &str) -> bool {
        self.api.get(&node_key(node)).is_some_and(|node| node.items("/spec/taints").len() > 1)
    }

    fn taint(&mut self, node: &str, loss: Loss) {
        let mut taints: Vec<Value> =
            self.api.get(&node_key(node)).map_or(Vec::new(), |it| it.items("/spec/taints").to_vec());
        taints.push(json!({"key": loss.taint(), "effect": "NoExecute", "timeAdded": stamp(self.api.now)}));
        self.excuse_pods_on(node);
        self.act(Verb::Patch, &node_key(node), json!({"spec": {"taints": taints}}));
    }

    fn excuse_pods_on(&mut self, node: &str) {
        let pods: Vec<_> = self.api.list("Pod").filter(|pod| pod.node() == node).cloned().collect();
        pods.iter().for_each(|pod| self.excuse_pod(pod));
    }

    fn repair(&mut self, node: &str) {
        if self.api.get(&node_key(node)).is_none() {
            // The pod garbage collector has removed what the old node had.
            for pod in self.pods_on(node).into_iter().filter(|pod| !self.is_news(pod)).collect::<Vec<_>>() {
                self.evict(&pod, "DeletionByPodGC");
                self.act(Verb::Delete, &pod, json!({"gracePeriodSeconds": 0}));
            }
            self.add_node(node);
        }
        let usual = json!([{"key": GPU, "value": "present", "effect": "NoSchedule"}]);
        self.set_machine(node, Machine::Up);
        self.act(Verb::Patch, &node_key(node), json!({"spec": {"unschedulable": null, "taints": usual}}));
        self.set_ready(node, true);
    }
}
