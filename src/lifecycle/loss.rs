//! Pods on nodes that are out of reach: when they count as lost, and when they may be forced out.
//!
//! A node that is only cut off may still run its pods. They are forced out, which lets their
//! replacements start, only if they cannot go on or cannot write.

use std::collections::{BTreeMap, BTreeSet};

use super::group::Group;
use super::pods::{Fault, JobPods};
use super::request::{Clock, Waiting, pod_target};
use crate::api::config::Config;
use crate::api::policy::Policy;
use crate::api::write::Write;
use crate::jobs::kinds::Coupling;
use crate::model::{Cause, Loss, Name, Pod, PodPhase, Span, Time, Window, after};

/// How long past its termination grace a pod on a dead node keeps its job's quota.
const ABANDON_AFTER: Span = Span::seconds(30);
/// How long a pod on a lost node is given to stop, where forcing it out is safe. Its kubelet cannot hear.
pub const LOST_POD_GRACE: Span = Span::seconds(5);
/// The termination grace that the API server gives a pod which has none, in seconds.
const DEFAULT_GRACE: i64 = 30;
/// The toleration that the API server gives a pod which has none.
const DEFAULT_TOLERATION: Span = Span::seconds(300);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeHealth {
    pub not_ready_since: Option<Time>,
    pub lost: Option<(Loss, Time)>,
    pub fenced: bool,
    pub cordoned: bool,
    /// Resources whose users Autopilot's labels tell to leave.
    pub failing: Vec<Name>,
    /// See `notice::omens`.
    pub omens: Vec<(Name, Time)>,
    /// Unless it is over.
    pub maintenance: Option<Window>,
}

pub type Nodes = BTreeMap<Name, NodeHealth>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LossPolicy {
    /// How long a lost node is put up with.
    pub grace: Span,
    /// The most that a pod on it is given to stop. `None` if pods are not forced off lost nodes.
    pub stop_within: Option<Span>,
    pub forces_unfenced: bool,
    /// The job's templates have tolerations for lost nodes, so none is the API server's default.
    pub has_own_tolerations: bool,
}

impl LossPolicy {
    pub fn new(policy: &Policy, config: &Config, has_own_tolerations: bool) -> Self {
        let forces = config.faults.force_delete_on_lost_nodes != Some(false);
        Self {
            grace: policy.node_grace,
            stop_within: forces.then_some(policy.forceful_deletion_grace),
            forces_unfenced: policy.forces_unfenced,
            has_own_tolerations,
        }
    }
}

impl<'a> JobPods<'a> {
    pub fn node_of(&self, pod: &Pod) -> Option<&'a NodeHealth> {
        self.nodes.get(pod.node.as_ref()?)
    }

    fn is_node_deleted(&self, pod: &Pod) -> bool {
        // Otherwise the node may be so new that its watch has not delivered it.
        pod.node.is_some()
            && self.node_of(pod).is_none()
            && (pod.pinned_to.is_some() || pod.phase != PodPhase::Pending)
    }

    /// Since when no kubelet has reported on the pod. On a deleted node, that is for ever.
    fn out_of_reach_since(&self, pod: &Pod) -> Option<Time> {
        match self.node_of(pod) {
            Some(node) => node.not_ready_since.or(node.lost.map(|(_, since)| since)),
            None => self.is_node_deleted(pod).then_some(Time::UNIX_EPOCH),
        }
    }

    pub fn is_out_of_reach(&self, pod: &Pod) -> bool {
        self.out_of_reach_since(pod).is_some()
    }

    fn is_fenced(&self, pod: &Pod) -> bool {
        self.node_of(pod).is_some_and(|node| node.fenced)
    }

    /// Whether Kubernetes calls the pod's node lost, and neither the grace nor a toleration covers that.
    pub fn is_lost(&self, pod: &Pod, clock: &mut Clock) -> bool {
        let Some((loss, since)) = self.node_of(pod).and_then(|node| node.lost) else {
            return self.is_node_deleted(pod);
        };
        let is_written = |span: &Span| *span != DEFAULT_TOLERATION || self.policy.has_own_tolerations;
        let grace = if self.is_fenced(pod) { Span::zero() } else { self.policy.grace };
        let tolerated = pod.tolerates[loss as usize].filter(|span| is_written(span) && !pod.is_terminating());
        clock.elapsed(since, tolerated.map_or(grace, |span| span.max(grace)))
    }

    pub fn lost_node(&self, clock: &mut Clock) -> Option<Fault> {
        self.node_fault(self.unfinished().find(|pod| self.is_lost(pod, clock))?)
    }

    /// A node that is out of reach, however briefly. That stops nothing, but explains a rank's death.
    pub fn silent_node(&self) -> Option<Fault> {
        self.node_fault(self.unfinished().find(|pod| self.is_out_of_reach(pod))?)
    }

    fn node_fault(&self, pod: &Pod) -> Option<Fault> {
        let state = if self.is_node_deleted(pod) { "was deleted" } else { "is not Ready" };
        let message = format!("node {}, under pod {}, {state}", pod.node.as_ref()?, pod.name);
        Some(Fault::of_cluster("NodeLost", message, pod))
    }

    /// Whether a pod is stuck terminating on a dead node for so long that its quota is given back.
    pub fn is_abandoned(&self, pod: &Pod, clock: &mut Clock) -> bool {
        self.is_out_of_reach(pod) && pod.deleted_by.is_some_and(|due| clock.elapsed(due, ABANDON_AFTER))
    }
}

impl<'a> Group<'a> {
    /// The pods that must not be forced out, because they may still run and write.
    pub fn unfenced(&self) -> Vec<&'a Pod> {
        let gang = &self.pods;
        let may_run =
            |pod: &&Pod| gang.is_out_of_reach(pod) && !gang.is_fenced(pod) && !gang.is_node_deleted(pod);
        let mut cut_off: Vec<&Pod> = gang.unfinished().filter(may_run).collect();
        if gang.policy.forces_unfenced || !cut_off.iter().any(|pod| pod.writes_shared) {
            return Vec::new();
        }
        let needs_peers = match self.traits.coupling {
            Coupling::Gang => true,
            // Too few to meet again by themselves. A pod that writes nothing may have been forced out uncounted.
            Coupling::Elastic { fewest } => {
                (cut_off.len() as u32) < fewest
                    && !self.has_reachable_pods()
                    && gang.everyone().all(|pod| pod.writes_shared)
            }
            Coupling::Independent => false,
        };
        if !needs_peers {
            cut_off.retain(|pod| pod.writes_shared);
            return cut_off;
        }
        // A gang's pods are held together, so that a rank which is gone is one that has stopped.
        let is_one_gone =
            self.report.succeeded_pods.is_some() && self.early > cut_off.len() as u32 + self.succeeded();
        // A pod whose successor has been told to stop is unreplaced again, and that successor may run on.
        let may_run: BTreeSet<_> = cut_off.iter().map(|pod| pod.rank()).collect();
        let has_lost_a_peer = is_one_gone || self.unreplaced().any(|pod| !may_run.contains(&pod.rank()));
        if has_lost_a_peer && !self.has_reachable_pods() { Vec::new() } else { cut_off }
    }

    fn has_reachable_pods(&self) -> bool {
        self.pods.unfinished().any(|pod| !self.pods.is_out_of_reach(pod))
    }

    /// Whether it is a gang, or an elastic one that is being stopped whole.
    fn stops_together(&self) -> bool {
        match self.traits.coupling {
            Coupling::Gang => true,
            Coupling::Elastic { .. } => self.pods.live().all(|pod| self.pods.is_out_of_reach(pod)),
            Coupling::Independent => false,
        }
    }

    /// The nodes that must be fenced before the job can go on.
    pub fn awaited_fences(&self, clock: &mut Clock) -> BTreeSet<Name> {
        // The other ranks may yet be seen to stop.
        if self.stops_together() && self.has_reachable_pods() {
            return BTreeSet::new();
        }
        let mut is_overdue =
            |pod: &Pod| pod.deleted_by.is_some_and(|due| self.pods.is_lost(pod, clock) || clock.reached(due));
        let pods = self.unfenced().into_iter().filter(|pod| pod.writes_shared && is_overdue(pod));
        pods.filter_map(|pod| pod.node.clone()).collect()
    }

    /// Forces out the terminating pods that no kubelet will confirm, once they have had their grace.
    pub fn force_out(&self, clock: &mut Clock) -> Vec<Write> {
        let (gang, Some(stop_within)) = (&self.pods, self.pods.policy.stop_within) else { return Vec::new() };
        let unfenced: BTreeSet<&Name> = self.unfenced().into_iter().map(|pod| &pod.uid).collect();
        let overdue = gang.all.iter().filter(|pod| {
            let (Some(deleted_by), Some(grace @ 1..), Some(since)) =
                (pod.deleted_by, pod.deletion_grace, gang.out_of_reach_since(pod))
            else {
                return false;
            };
            let is_lost = gang.node_of(pod).is_none_or(|node| node.lost.is_some());
            let stop_within = if is_lost && !gang.policy.forces_unfenced {
                stop_within.min(LOST_POD_GRACE)
            } else {
                stop_within
            };
            let asked = Span::try_seconds(grace).and_then(|grace| deleted_by.checked_sub_signed(grace));
            let due = asked.map_or(deleted_by, |asked| after(asked, stop_within).min(deleted_by));
            !unfenced.contains(&pod.uid)
                && (gang.is_fenced(pod) || (clock.elapsed(since, gang.policy.grace) && clock.reached(due)))
        });
        overdue.map(|pod| pod_target(pod).force_delete()).collect()
    }

    /// Shortens the default grace of the ranks whose peer is lost. They may be stuck in a collective, deaf to SIGTERM.
    pub fn hurry_survivors(&self, clock: &mut Clock) -> Vec<Write> {
        let gang = &self.pods;
        let is_slow = |pod: &&Pod| pod.deletion_grace == Some(DEFAULT_GRACE) && !gang.is_out_of_reach(pod);
        let mut slow: Vec<&Pod> = gang.unfinished().filter(is_slow).collect();
        if !slow.is_empty() && (!self.stops_together() || gang.lost_node(clock).is_none()) {
            slow.clear();
        }
        slow.into_iter().map(|pod| pod_target(pod).delete_within(LOST_POD_GRACE.num_seconds())).collect()
    }

    /// Forces out the pods that their kubelet has not stopped long after their own grace has passed.
    pub fn force_out_hung(&self, clock: &mut Clock) -> Vec<Write> {
        let mut is_hung = |pod: &&Pod| {
            let times =
                pod.deleted_by.zip(self.pods.policy.stop_within).filter(|_| pod.deletion_grace > Some(0));
            !self.pods.is_out_of_reach(pod) && times.is_some_and(|(due, grace)| clock.elapsed(due, grace))
        };
        self.pods.unfinished().filter(&mut is_hung).map(|pod| pod_target(pod).force_delete()).collect()
    }
}

/// Why a job waits for these nodes, and the command that ends the wait.
pub fn fence_needed(nodes: &[Name]) -> Option<Waiting> {
    let node = nodes.first()?;
    let what = format!(
        "a pod on node {node} is out of reach and may still be writing to a shared volume, so it is not replaced"
    );
    let advice = format!(
        "once the machine is surely off, an admin runs `kubectl taint node {} {}=nodeshutdown:NoExecute`.",
        nodes.iter().take(20).map(|node| &**node).collect::<Vec<_>>().join(" "),
        Loss::OutOfService.taint()
    );
    Some(Waiting::new(Cause::Fencing, &what, &advice))
}

#[cfg(test)]
mod tests {
    use super::super::samples::{at, gang, healthy, ranks, running};
    use super::*;

    fn lose(nodes: &mut Nodes, name: &str) {
        let lost = Some((Loss::Unreachable, at(0)));
        nodes.insert(name.into(), NodeHealth { not_ready_since: Some(at(0)), lost, ..NodeHealth::default() });
    }

    fn stopping(name: &str, node: &str) -> Pod {
        Pod {
            deleted_by: Some(at(130)),
            deletion_grace: Some(30),
            writes_shared: true,
            ..running(name, node)
        }
    }

    fn forced(group: &Group) -> usize {
        group.force_out(&mut Clock::new(at(200))).len()
    }

    #[test]
    fn a_node_is_lost_only_once_it_is_tainted_and_no_written_toleration_covers_it() {
        let mut nodes = healthy(&["a"]);
        let lost_at = |nodes: &Nodes, seconds: Span, written: bool| {
            let pods = [Pod { tolerates: [None, Some(seconds), None], ..running("rank", "a") }];
            let (mut gang, mut clock) = (gang(&pods, nodes), Clock::new(at(1)));
            gang.policy.has_own_tolerations = written;
            assert_eq!(gang.lost_node(&mut clock), None);
            clock.wake_at
        };
        nodes.get_mut("a").unwrap().not_ready_since = Some(at(0));
        assert_eq!(lost_at(&nodes, DEFAULT_TOLERATION, false), None);
        lose(&mut nodes, "a");
        assert_eq!(lost_at(&nodes, DEFAULT_TOLERATION, false), Some(at(16)));
        assert_eq!(lost_at(&nodes, DEFAULT_TOLERATION, true), Some(at(301)));
        assert_eq!(lost_at(&nodes, Span::MAX, true), Some(Time::MAX_UTC));
    }

    #[test]
    fn a_pod_on_a_lost_node_is_forced_out_at_the_earlier_of_two_graces() {
        let mut nodes = healthy(&["a"]);
        let pods = [Pod { writes_shared: false, ..stopping("rank", "a") }];
        let due = |nodes: &Nodes, sooner| {
            let (mut group, mut clock) = (ranks(1, &pods, nodes), Clock::new(at(100)));
            group.pods.policy.stop_within = Some(Span::seconds(sooner));
            group.pods.policy.forces_unfenced = true;
            assert_eq!(group.force_out(&mut clock), []);
            clock.wake_at
        };
        assert_eq!(due(&nodes, 5), None, "a healthy node's kubelet is waited for");
        lose(&mut nodes, "a");
        assert_eq!((due(&nodes, 5), due(&nodes, 600)), (Some(at(105)), Some(at(130))));
    }

    #[test]
    fn by_default_a_gang_is_off_a_lost_node_well_within_half_a_minute() {
        let mut nodes = healthy(&["b"]);
        lose(&mut nodes, "a");
        let (pods, mut clock) = ([running("rank", "a"), running("peer", "b")], Clock::new(at(0)));
        assert_eq!(gang(&pods, &nodes).lost_node(&mut clock), None);
        let deleted = clock.wake_at.unwrap();
        let left = [Pod { deleted_by: Some(deleted + Span::seconds(30)), ..stopping("rank", "a") }];
        let forced = |second| ranks(2, &left, &nodes).force_out(&mut Clock::new(at(second))).len();
        assert_eq!((forced(20), forced(21)), (0, 1));

        let hurried = |grace| {
            let pods = [stopping("rank", "a"), Pod { deletion_grace: Some(grace), ..stopping("peer", "b") }];
            let writes = ranks(2, &pods, &nodes).hurry_survivors(&mut Clock::new(at(16)));
            Vec::from_iter(
                writes.into_iter().map(|it| (it.target.name, it.body["gracePeriodSeconds"].as_i64())),
            )
        };
        assert_eq!([hurried(30), hurried(300)], [vec![("peer".into(), Some(5))], vec![]]);
    }

    #[test]
    fn a_pod_that_may_still_write_waits_for_a_fence_or_an_opt_in() {
        let (mut nodes, pods) = (Nodes::new(), [stopping("rank", "a")]);
        assert_eq!(forced(&ranks(1, &pods, &nodes)), 1, "its node was deleted");
        lose(&mut nodes, "a");
        let mut group = ranks(1, &pods, &nodes);
        assert_eq!(
            (forced(&group), group.awaited_fences(&mut Clock::new(at(200)))),
            (0, ["a".into()].into())
        );
        group.pods.policy.forces_unfenced = true;
        assert_eq!(forced(&group), 1);
        nodes.get_mut("a").unwrap().fenced = true;
        assert_eq!(forced(&ranks(1, &pods, &nodes)), 1);
    }

    #[test]
    fn a_rank_that_was_replaced_is_no_lost_peer() {
        let mut nodes = Nodes::new();
        lose(&mut nodes, "a");
        let rank = |name, index| Pod { index: Some(index), told_to_stop: true, ..stopping(name, "a") };
        let (pods, replaced) = ([rank("first", 0), rank("second", 1)], rank("earlier", 1));
        let mut group = ranks(2, &pods, &nodes);
        group.pods.departed.push(&replaced);
        assert_eq!(forced(&group), 0);
    }

    #[test]
    fn a_rank_cannot_go_on_once_a_peer_was_seen_to_stop() {
        let mut nodes = healthy(&["b"]);
        lose(&mut nodes, "a");
        let pods = [stopping("cut-off", "a"), stopping("peer", "b")];
        assert_eq!(forced(&ranks(2, &pods, &nodes)), 0, "the peer still runs");
        assert_eq!(forced(&ranks(2, &pods[..1], &nodes)), 1);

        let mut straggler = ranks(2, &pods[..1], &nodes);
        straggler.report.succeeded_pods = Some(1);
        assert_eq!(forced(&straggler), 0, "the peer had finished");

        let mut elastic = ranks(2, &pods[..1], &nodes);
        elastic.traits.coupling = Coupling::Elastic { fewest: 1 };
        assert_eq!(forced(&elastic), 0, "it can go on alone");
        elastic.traits.coupling = Coupling::Elastic { fewest: 2 };
        assert_eq!(forced(&elastic), 1);
        let with_peer = Group { traits: elastic.traits, ..ranks(3, &pods, &nodes) };
        assert_eq!(forced(&with_peer), 0, "it may still train with the peer");
        let together = [stopping("writer", "a"), Pod { writes_shared: false, ..stopping("peer", "a") }];
        assert_eq!(forced(&ranks(2, &together, &nodes)), 0, "forcing the peer out would not stop it");
    }
}
