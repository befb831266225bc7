//! Reads a gang's pods and nodes: what went wrong first, and whose fault it was.

use std::collections::BTreeMap;

use super::task::{Clock, pod_target};
use crate::api::write::Write;
use crate::model::{Amount, Container, Exit, Loss, Name, Pod, PodPhase, Span, Time, after};

/// How long past its termination grace a pod on a dead node keeps its job's quota.
const ABANDON_AFTER: Span = Span::seconds(30);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeHealth {
    pub not_ready_since: Option<Time>,
    pub lost: Option<(Loss, Time)>,
    pub fenced: bool,
    pub cordoned: bool,
    /// Resources whose users Autopilot's labels tell to leave.
    pub failing: Vec<Name>,
}

pub type Nodes = BTreeMap<Name, NodeHealth>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fault {
    pub cause: &'static str,
    pub message: String,
    /// The cluster's, so it spends no retry.
    pub cluster: bool,
    pub pod: Option<Name>,
    pub node: Option<Name>,
    pub exit_code: Option<i32>,
    /// The log that is worth keeping.
    pub log: Option<Container>,
}

impl Fault {
    pub fn of_job(cause: &'static str, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), ..Self::default() }
    }

    fn of_cluster(cause: &'static str, message: String, pod: &Pod) -> Self {
        Self { cluster: true, ..Self::of_job(cause, message).at(pod) }
    }

    pub fn at(self, pod: &Pod) -> Self {
        Self { pod: Some(pod.name.clone()), node: pod.node.clone(), ..self }
    }
}

pub struct Gang<'a> {
    pub pods: &'a [&'a Pod],
    /// Pods of this attempt that were bound and are gone, as they were last seen.
    pub departed: &'a [Pod],
    pub nodes: &'a Nodes,
}

impl<'a> Gang<'a> {
    fn everyone(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.pods.iter().copied().chain(self.departed)
    }

    pub fn count(&self, phase: PodPhase) -> u32 {
        self.pods.iter().filter(|pod| pod.phase == phase).count() as u32
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.pods.iter().copied().filter(|pod| !pod.is_finished())
    }

    /// Since when the pod's node has been out of reach. A deleted node has been so for ever.
    fn cut_off_since(&self, pod: &Pod) -> Option<Time> {
        match self.nodes.get(pod.node.as_ref()?) {
            Some(health) => health.not_ready_since,
            // Otherwise the node may be so new that its watch has not delivered it.
            None => (pod.pinned_to.is_some() || pod.phase != PodPhase::Pending).then_some(Time::UNIX_EPOCH),
        }
    }

    fn is_lost(&self, pod: &Pod, grace: Span, clock: &mut Clock) -> bool {
        self.cut_off_since(pod).is_some_and(|since| clock.elapsed(since, grace))
    }

    /// A node under an unfinished pod that is deleted, or has not been Ready for `grace`.
    pub fn lost_node(&self, grace: Span, clock: &mut Clock) -> Option<Fault> {
        let pod = self.unfinished().find(|pod| self.is_lost(pod, grace, clock))?;
        let node = pod.node.as_ref()?;
        let state = if self.nodes.contains_key(node) { "is not Ready" } else { "was deleted" };
        Some(Fault::of_cluster("NodeLost", format!("node {node}, under pod {}, {state}", pod.name), pod))
    }

    /// A pod that was evicted, preempted or drained. One that then exits with 0 has not succeeded.
    pub fn disruption(&self) -> Option<Fault> {
        let on_cordoned_node = |pod: &Pod| {
            pod.node.as_ref().and_then(|node| self.nodes.get(node)).is_some_and(|node| node.cordoned)
        };
        self.everyone().find_map(|pod| {
            let reason = match &pod.disruption {
                Some(reason) => reason,
                None if pod.is_terminating() && !pod.is_finished() && on_cordoned_node(pod) => "drain",
                None => return None,
            };
            Some(Fault::of_cluster(
                "Disrupted",
                format!("the cluster took pod {} away ({reason})", pod.name),
                pod,
            ))
        })
    }

    /// The unfinished pods that use a resource which Autopilot calls failing on their node.
    pub fn on_failing_nodes(&self) -> impl Iterator<Item = &'a Pod> {
        self.unfinished().filter(|pod| {
            let health = pod.node.as_ref().and_then(|node| self.nodes.get(node));
            health
                .is_some_and(|health| health.failing.iter().any(|name| pod.requests.get(name) > Amount::ZERO))
        })
    }

    pub fn failing_node(&self) -> Option<Fault> {
        let pod = self.on_failing_nodes().next()?;
        let message =
            format!("Autopilot's labels tell pod {} to leave node {}", pod.name, pod.node.as_ref()?);
        Some(Fault::of_cluster("AutopilotNoExecute", message, pod))
    }

    /// The rank that failed first. The others usually die because it did.
    pub fn first_failure(&self) -> Option<Fault> {
        let failed = self.everyone().filter(|pod| pod.phase == PodPhase::Failed);
        // Exit times have whole seconds. Within one, a rank that loses a peer exits with 1, and
        // resource versions tell which the API server heard of first.
        let pod = failed.min_by_key(|pod| {
            let exit = bad_exit(pod);
            let at = exit.and_then(|exit| exit.at).unwrap_or(Time::MAX_UTC);
            (at, exit.is_none_or(|exit| exit.code == 1), pod.version.len(), &pod.version)
        })?;
        let Some(exit) = bad_exit(pod) else {
            return Some(Fault::of_job("PodFailed", format!("pod {} failed", pod.name)).at(pod));
        };
        let (cause, how) = match &*exit.reason {
            "OOMKilled" => ("OutOfMemory", "ran out of memory and exited"),
            _ => ("PodFailed", "exited"),
        };
        let message =
            format!("container {} of pod {} {how} with code {}", exit.container, pod.name, exit.code);
        let log = Container { pod: pod.name.clone(), name: exit.container.clone() };
        Some(Fault { exit_code: Some(exit.code), log: Some(log), ..Fault::of_job(cause, message).at(pod) })
    }

    /// The non-zero exits of regular containers in failed pods.
    pub fn exit_codes(&self) -> impl Iterator<Item = i32> {
        let failed = self.everyone().filter(|pod| pod.phase == PodPhase::Failed);
        failed.flat_map(|pod| &pod.exits).filter(|exit| !exit.init && exit.code != 0).map(|exit| exit.code)
    }

    /// Forces out terminating pods whose node is lost, once their own grace or `sooner` has passed.
    pub fn force_out(&self, node_grace: Span, sooner: Span, clock: &mut Clock) -> Vec<Write> {
        let overdue = self.pods.iter().filter(|pod| {
            let (Some(deleted_by), Some(grace @ 1..)) = (pod.deleted_by, pod.deletion_grace) else {
                return false;
            };
            let asked = Span::try_seconds(grace).and_then(|grace| deleted_by.checked_sub_signed(grace));
            let due = asked.map_or(deleted_by, |asked| after(asked, sooner).min(deleted_by));
            self.is_lost(pod, node_grace, clock) && clock.reached(due)
        });
        overdue.map(|pod| pod_target(pod).force_delete()).collect()
    }

    /// Whether a pod is stuck terminating on a dead node for so long that its quota is given back.
    pub fn is_abandoned(&self, pod: &Pod, clock: &mut Clock) -> bool {
        self.cut_off_since(pod).is_some()
            && pod.deleted_by.is_some_and(|due| clock.elapsed(due, ABANDON_AFTER))
    }
}

fn bad_exit(pod: &Pod) -> Option<&Exit> {
    pod.exits.iter().filter(|exit| exit.code != 0).min_by_key(|exit| (exit.init, exit.at))
}

#[cfg(test)]
mod tests {
    use super::super::samples::{at, failed, healthy, running};
    use super::*;

    #[test]
    fn ranks_that_die_because_a_peer_did_are_not_blamed() {
        let nodes = healthy(&["a", "b", "c"]);
        let (follower, late) = (failed("master", "a", 1, 5), failed("late", "c", 137, 6));
        let departed = [failed("culprit", "b", 139, 5)];
        let fault =
            Gang { pods: &[&follower, &late], departed: &departed, nodes: &nodes }.first_failure().unwrap();
        assert_eq!((fault.node.as_deref(), fault.exit_code, fault.cluster), (Some("b"), Some(139), false));
    }

    #[test]
    fn a_pod_on_a_lost_node_is_forced_out_at_the_earlier_of_two_graces() {
        let mut nodes = healthy(&["a"]);
        let pod = Pod { deleted_by: Some(at(130)), deletion_grace: Some(30), ..running("rank", "a") };
        let due = |nodes: &Nodes, sooner| {
            let mut clock = Clock::new(at(100));
            let gang = Gang { pods: &[&pod], departed: &[], nodes };
            assert_eq!(gang.force_out(Span::seconds(60), Span::seconds(sooner), &mut clock), []);
            clock.wake_at
        };
        assert_eq!(due(&nodes, 5), None, "a healthy node's kubelet is waited for");
        nodes.get_mut("a").unwrap().not_ready_since = Some(at(0));
        assert_eq!((due(&nodes, 5), due(&nodes, 600)), (Some(at(105)), Some(at(130))));
    }
}
