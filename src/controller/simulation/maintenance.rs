//! Maintenance: nothing starts that would run into it, and its node is cleared.

use serde_json::{Value, json};

use super::api_server::{Change, Verb};
use super::checker::REACTION;
use super::faults::Fault;
use super::jobs::rank_of;
use super::ledger::LAG;
use super::objects::{Object, node_key};
use super::{Action, Actor, STORM, Situation, World};
use crate::api::names;
use crate::model::{Span, Time};

impl World {
    pub(super) fn plan_maintenance(&mut self) {
        for _ in 0..3 {
            self.after(0..STORM.num_milliseconds(), Action::Strike(Fault::Maintain));
        }
    }

    /// Of a node that is in use, if any is.
    pub(super) fn announce_maintenance(&mut self) {
        let used =
            self.api.list("Pod").filter(|pod| pod.phase() == "Running").map(|pod| pod.node().to_owned());
        let node = self.random.choice(Vec::from_iter(used)).unwrap_or("node-0".into());
        let start = self.api.now + Span::seconds(self.random.i64(0..120));
        let window = format!(
            "{}/{}",
            start.to_rfc3339(),
            (start + Span::seconds(self.random.i64(30..500))).to_rfc3339()
        );
        let here = self.api.list("Pod").filter(|pod| pod.node() == node || pod.pin() == node);
        here.cloned().collect::<Vec<_>>().iter().for_each(|pod| self.excuse_pod(pod));
        self.announced.insert(node.clone(), self.api.now);
        self.act(
            Verb::Patch,
            &node_key(&node),
            json!({"metadata": {"annotations": {names::MAINTENANCE: window}}}),
        );
        self.at(start + REACTION, Action::Strike(Fault::Inspect(node)));
    }

    /// The start of a node's maintenance, unless that is over.
    fn maintenance_of(&self, node: &str) -> Option<Time> {
        let text = self.api.get(&node_key(node))?["metadata"]["annotations"][names::MAINTENANCE].as_str()?;
        let (start, end) = text.split_once('/')?;
        start.parse().ok().filter(|_| end.parse().is_ok_and(|end: Time| self.api.now < end))
    }

    pub(super) fn follow_maintenance(&mut self, actor: Actor, Change { key, before, after, .. }: &Change) {
        let Some(pod) = after.as_deref().filter(|_| key.0 == "Pod") else { return };
        let node = if pod.node().is_empty() { pod.pin() } else { pod.node() };
        let (Some((job, _)), Some(start)) = (rank_of(pod), self.maintenance_of(node)) else { return };
        let (now, is_known) = (self.api.now, self.api.now - self.announced[node] > LAG + LAG);
        let is_released = !pod.is_gated() && before.as_deref().is_none_or(Value::is_gated);
        let name = &pod["metadata"]["annotations"][names::WORKLOAD];
        let workload = self.api.list("Workload").find(|it| name == it.name());
        let conditions = workload.into_iter().flat_map(|it| it.items("/status/conditions"));
        let admitted =
            conditions.filter(|it| it["type"] == "Admitted").find_map(|it| it.time("/lastTransitionTime"));
        // A job keeps the nodes that it had, until it has to move.
        let came_first = admitted.is_some_and(|at| at - self.announced[node] <= LAG + LAG);
        let may_end_before = (self.plans[job].time_limit.is_some() || came_first) && now < start;
        if is_released && actor == Actor::Muster && is_known && !may_end_before {
            self.checker
                .breaks(format!("{} starts on {node}, and would run into its maintenance", pod.name()));
        } else if (is_released && !may_end_before) || pod.pin().is_empty() || !is_known {
            self.excuse_pod(pod);
        }
        let is_stopped = pod.is_terminating() && actor == Actor::Muster && now + REACTION / 2 > start;
        self.met.extend(is_stopped.then_some(Situation::NodeIsCleared));
    }

    pub(super) fn inspect(&mut self, node: &str) {
        let is_due = |since: Time| self.api.now - since >= REACTION;
        let is_led = self.leader.as_ref().is_some_and(|leader| is_due(leader.since));
        if !(is_led && self.maintenance_of(node).is_some_and(is_due) && self.is_reporting(node)) {
            return;
        }
        let stays = |pod: &Value| {
            pod.pin() == node
                && pod.phase() == "Running"
                && !pod.is_terminating()
                && !self.checker.unfenced.contains(pod.uid())
        };
        let left = self
            .api
            .list("Pod")
            .find(|pod| rank_of(pod).is_some() && stays(pod))
            .map(|pod| pod.name().to_owned());
        left.into_iter()
            .for_each(|pod| self.checker.breaks(format!("{pod} still runs on {node}, in its maintenance")));
    }
}
