//! What goes wrong in the simulated cluster.

use serde_json::{Value, json};

use super::api_server::{Key, Verb, is_finished, key_of, stamp};
use super::jobs::rank_of;
use super::kubelet::Machine;
use super::objects::{GPU, Object, node_key, object};
use super::{Action, STORM, World};
use crate::model::Loss;

pub enum Fault {
    KillLeader,
    Elect,
    StopRenewals,
    ExpireWatches,
    SilenceWatches,
    /// Every node turns NotReady with no taint, or Ready again.
    Heartbeats(bool),
    Cordon(String),
    MarkForRemoval(String),
    /// Maintenance is announced, and later the node must be empty.
    Maintain,
    Inspect(String),
    CancelArray,
    Drain(String),
    Break(String, Machine),
    /// Kubernetes notices a silent node, and later evicts its pods.
    Taint(String),
    EvictTainted(String),
    Fence(String),
    RemoveNode(String),
    Repair(String),
    CollectFinishedPods,
    /// A pod that is none of muster's is bound to the node, if there is room.
    Intrude(String),
}

impl World {
    pub(super) fn plan_faults(&mut self) {
        let storm = 0..STORM.num_milliseconds();
        for _ in 0..self.random.u32(..16) {
            let fault = self.random_fault();
            self.after(storm.clone(), Action::Strike(fault));
        }
        (0..self.random.u32(..10)).for_each(|_| self.after(storm.clone(), Action::EditSomeJob));
        (0..self.random.u32(..6)).for_each(|_| self.after(storm.clone(), Action::Administer));
    }

    pub(super) fn random_fault(&mut self) -> Fault {
        let node = format!("node-{}", self.random.usize(..self.machines.len()));
        match self.random.u8(..16) {
            0 | 1 => Fault::KillLeader,
            2 => Fault::StopRenewals,
            3 => Fault::ExpireWatches,
            4 => Fault::SilenceWatches,
            5 => Fault::Heartbeats(false),
            6 | 8 if self.has_notices && self.random.bool() => Fault::MarkForRemoval(node),
            6 => Fault::Cordon(node),
            7 | 8 => Fault::Drain(node),
            9 => Fault::Break(node, Machine::Off),
            10 | 11 => Fault::Break(node, Machine::CutOff),
            12 => Fault::Break(node, Machine::Rejecting),
            13 => Fault::RemoveNode(node),
            14 => Fault::CollectFinishedPods,
            _ => Fault::Intrude(node),
        }
    }

    pub(super) fn strike(&mut self, fault: Fault) {
        let later =
            |world: &mut Self, seconds: i64, fault| world.after(5000..seconds * 1000, Action::Strike(fault));
        match fault {
            Fault::KillLeader => self.kill_leader(),
            Fault::Elect => self.elect(),
            Fault::StopRenewals => self.stop_renewals(),
            Fault::ExpireWatches => self.expire_watches(),
            Fault::SilenceWatches => self.silence_watches(),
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
            Fault::MarkForRemoval(node) => self.mark_for_removal(node),
            Fault::Maintain => self.announce_maintenance(),
            Fault::Inspect(node) => self.inspect(&node),
            Fault::CancelArray => self.cancel_array(),
            Fault::Drain(node) => {
                self.strike(Fault::Cordon(node.clone()));
                self.pods_on(&node).iter().for_each(|pod| self.evict(pod, "EvictionByEvictionAPI"));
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
                self.pods_on(&node).iter().for_each(|pod| self.evict(pod, "DeletionByTaintManager"));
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
                for pod in finished.collect::<Vec<_>>() {
                    self.act(Verb::Delete, &pod, json!({}));
                }
            }
            Fault::Intrude(node) => self.intrude(&node),
            Fault::Break(..) | Fault::Taint(_) | Fault::EvictTainted(_) | Fault::Fence(_) => {}
        }
    }

    fn intrude(&mut self, node: &str) {
        let limits = json!({GPU: self.random.u32(1..=8).to_string()});
        let spec =
            json!({"nodeName": node, "containers": [{"name": "main", "resources": {"limits": limits}}]});
        let pod = object("v1", "Pod", Some("other"), &format!("intruder-{}", self.api.version), spec);
        if self.is_reporting(node) && self.has_room(node, &pod) {
            self.after(5000..300_000, Action::Restore(key_of(&pod)));
            self.create(pod);
        }
    }

    fn evict(&mut self, key: &Key, reason: &str) {
        let Some(pod) = self.api.get(key).cloned().filter(|pod| !pod.is_terminating()) else { return };
        self.excuse_pod(&pod);
        if let Some((job, _)) = rank_of(&pod).filter(|_| self.mishap(8)) {
            self.hurry(job);
        }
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
            for pod in self.pods_on(node) {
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
