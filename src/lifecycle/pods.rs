//! Reads a job's pods: what went wrong first, and whose fault it was.

use super::loss::{LossPolicy, Nodes};
use crate::jobs::kinds::pytorchjob;
use crate::model::{Amount, Container, Exit, Name, Pod, PodPhase, Time};

pub const NODE_REJECTED: &str = "NodeRejected";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fault {
    pub cause: &'static str,
    pub message: String,
    /// The cluster's, so it spends no retry.
    pub cluster: bool,
    pub pod: Option<Name>,
    pub node: Option<Name>,
    pub exit_code: Option<i32>,
    /// The log that is worth keeping, if it is not the first rank's.
    pub log: Option<Container>,
}

impl Fault {
    pub fn of_job(cause: &'static str, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), ..Self::default() }
    }

    pub fn of_cluster(cause: &'static str, message: String, pod: &Pod) -> Self {
        Self { cluster: true, ..Self::of_job(cause, message).at(pod) }
    }

    pub fn at(self, pod: &Pod) -> Self {
        Self { pod: Some(pod.name.clone()), node: pod.node.clone(), ..self }
    }
}

#[derive(Clone)]
pub struct JobPods<'a> {
    /// In order of name.
    pub all: Vec<&'a Pod>,
    /// Pods of this attempt that had started or were disrupted and are gone, as they were last seen.
    pub departed: Vec<&'a Pod>,
    pub nodes: &'a Nodes,
    pub policy: LossPolicy,
}

impl<'a> JobPods<'a> {
    pub fn only(&self, is_wanted: impl Fn(&Pod) -> bool) -> Self {
        let pick = |pods: &[&'a Pod]| pods.iter().copied().filter(|pod| is_wanted(pod)).collect();
        Self { all: pick(&self.all), departed: pick(&self.departed), ..*self }
    }

    pub fn everyone(&self) -> impl Iterator<Item = &'a Pod> {
        self.all.iter().chain(&self.departed).copied()
    }

    pub fn count(&self, phase: PodPhase) -> u32 {
        self.all.iter().filter(|pod| pod.phase == phase).count() as u32
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &'a Pod> {
        self.all.iter().copied().filter(|pod| !pod.is_finished())
    }

    /// The pods that have neither finished nor been told to stop.
    pub fn live(&self) -> impl Iterator<Item = &'a Pod> {
        self.unfinished().filter(|pod| !pod.is_terminating())
    }

    /// A pod that was evicted, preempted, drained or turned away before it had finished.
    pub fn disruption(&self) -> Option<Fault> {
        let on_cordoned_node = |pod: &Pod| self.node_of(pod).is_some_and(|node| node.cordoned);
        self.everyone().find_map(|pod| {
            let reason = match &pod.disruption {
                Some(reason) => reason,
                None if pod.told_to_stop && on_cordoned_node(pod) => "drain",
                None => return None,
            };
            let (cause, message) = match pod.node.as_ref().filter(|_| pod.rejected) {
                Some(node) => (NODE_REJECTED, format!("node {node} turned pod {} away ({reason})", pod.name)),
                None => ("Disrupted", format!("the cluster took pod {} away ({reason})", pod.name)),
            };
            Some(Fault::of_cluster(cause, message, pod))
        })
    }

    /// Whether the pod uses a resource which Autopilot calls failing on its node.
    pub fn is_on_failing_node(&self, pod: &Pod) -> bool {
        self.node_of(pod)
            .is_some_and(|node| node.failing.iter().any(|name| pod.requests.get(name) > Amount::ZERO))
    }

    pub fn failing_node(&self) -> Option<Fault> {
        let pod = self.unfinished().find(|pod| self.is_on_failing_node(pod))?;
        let message =
            format!("Autopilot's labels tell pod {} to leave node {}", pod.name, pod.node.as_ref()?);
        Some(Fault::of_cluster("AutopilotNoExecute", message, pod))
    }

    /// The rank that failed first. The others usually die because it did.
    pub fn first_failure(&self) -> Option<Fault> {
        const SIGTERM: i32 = 143;
        let failed = self.everyone().filter(|pod| pod.phase == PodPhase::Failed);
        // Exit times have whole seconds. Within one, a pod that is stopped for another's failure exits by
        // SIGTERM, a rank that loses a peer with 1, and resource versions hint at which was heard of first.
        let pod = failed.min_by_key(|pod| {
            let exit = bad_exit(pod);
            let at = exit.and_then(|exit| exit.at).unwrap_or(Time::MAX_UTC);
            let follows = [SIGTERM, 1].map(|code| exit.is_none_or(|exit| exit.code == code));
            (at, follows, pod.is_terminating(), pod.version.len(), &pod.version)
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

    /// The non-zero exits of regular containers in pods that failed by themselves, with no notice.
    pub fn exit_codes(&self) -> impl Iterator<Item = i32> {
        let failed = self
            .everyone()
            .filter(|pod| pod.phase == PodPhase::Failed && !pod.was_interrupted() && pod.stop_at.is_none());
        failed.flat_map(|pod| &pod.exits).filter(|exit| !exit.init && exit.code != 0).map(|exit| exit.code)
    }

    /// The log that says most: a container that keeps failing, else the first rank that still runs.
    pub fn first_log(&self) -> Option<Container> {
        let has_log =
            |pod: &&&Pod| (pod.started.is_some() || pod.crashed.is_some()) && !self.is_out_of_reach(pod);
        let pod =
            self.all.iter().filter(has_log).min_by_key(|pod| (pod.is_finished(), pod.crashed.is_none()))?;
        let main = pod.containers.iter().find(|name| &***name == pytorchjob::CONTAINER);
        Some(Container {
            pod: pod.name.clone(),
            name: pod.crashed.as_ref().or(main).or(pod.containers.first())?.clone(),
        })
    }
}

fn bad_exit(pod: &Pod) -> Option<&Exit> {
    pod.exits.iter().filter(|exit| exit.code != 0).min_by_key(|exit| (exit.init, exit.at))
}

#[cfg(test)]
mod tests {
    use super::super::samples::{failed, gang, healthy, running};
    use crate::model::Pod;

    #[test]
    fn the_log_of_a_rank_that_keeps_crashing_is_kept_before_the_first_ranks() {
        let nodes = healthy(&["a"]);
        let looping = Pod { started: None, crashed: Some("fetch".into()), ..running("worker", "a") };
        let log = gang(&[running("master", "a"), looping], &nodes).first_log().unwrap();
        assert_eq!((&*log.pod, &*log.name), ("worker", "fetch"));
    }

    #[test]
    fn ranks_that_die_because_a_peer_did_are_not_blamed() {
        let nodes = healthy(&["a", "b", "c"]);
        let pods = [failed("master", "a", 1, 5), failed("late", "c", 137, 6)];
        let (mut all, culprit) = (gang(&pods, &nodes), failed("culprit", "b", 139, 5));
        all.departed.push(&culprit);
        let fault = all.first_failure().unwrap();
        assert_eq!((fault.node.as_deref(), fault.exit_code, fault.cluster), (Some("b"), Some(139), false));

        let pods = [failed("stopped", "a", 143, 5), failed("culprit", "b", 1, 5)];
        assert_eq!(gang(&pods, &nodes).first_failure().unwrap().exit_code, Some(1));
    }
}
