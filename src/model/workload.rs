//! A gang that asks for quota and room, and what it holds once admitted.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{
    Blocker, Cause, Checkpoints, DeviceNeeds, Elastic, HostPort, Labels, Leaving, LocalQueueId, Name,
    NodeTerm, PodIdentity, Resources, Span, Time, Toleration, VolumeNeeds,
};

/// `NAMESPACE/NAME` of the Workload, which is all that its pods know of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkloadId(pub Name);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    pub id: WorkloadId,
    /// The name that its submitter knows it by. Messages show it only within its namespace.
    pub title: Name,
    pub queue: LocalQueueId,
    /// Its submitter. Empty if that is not known.
    pub user: Name,
    pub priority: i32,
    pub queued_at: Time,
    /// Breaks ties in `queued_at`, which has whole seconds. Lower goes first.
    pub arrival: u64,
    pub pod_sets: Vec<PodSet>,
    pub elastic: Option<Elastic>,
    /// What is left of its enforced run time, counted from its admission.
    pub time_limit: Option<Span>,
    /// How long its pods may take to stop.
    pub stop_grace: Span,
    pub checkpoints: Checkpoints,
    /// When its last attempt ended. If that is after its admission, its present run counts from then.
    pub restarted_at: Option<Time>,
    /// It may use reserved room, and is evicted when the holder can start.
    pub preemptible: bool,
    /// The worker cluster that runs it.
    pub cluster: Option<Name>,
    /// Nodes to use only when there is no other room.
    pub avoid: Vec<Name>,
    /// Something outside the scheduler, such as a back-off, that keeps it from being tried.
    pub obstacle: Option<Blocker>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodSet {
    pub name: Name,
    /// The pods still needed: the declared count less `reclaimablePods`. When it drops on a
    /// workload that holds quota, the quota and unfilled slots of the difference are returned.
    pub count: u32,
    /// The fewest pods with which it can be admitted, if it allows partial admission.
    pub min_count: Option<u32>,
    pub shape: Arc<Shape>,
    pub identity: Option<Arc<PodIdentity>>,
}

/// What each pod of a pod set needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Room on a node, without `pods`.
    pub requests: Resources,
    /// Quota: the requests after exclusions and transformations, without `pods`.
    pub charge: Resources,
    /// Resources that it requests none of in so many words. They get a flavor too.
    pub zero_requests: Vec<Name>,
    /// The only flavors that it may get, because it joins pods that have them. Empty for any.
    pub flavors: Vec<Name>,
    /// Words that the flavor of its GPUs must have in its name or its node labels.
    pub gpu_type: Option<String>,
    /// The flavors in which it asks no autoscaler for nodes, as when none came the last time.
    pub exhausted: Vec<Name>,
    /// `preemptionPolicy: Never`.
    pub never_preempts: bool,
    /// Behind a preemption gate it takes nothing from others, and asks no autoscaler for nodes.
    pub is_gated: bool,
    pub node_selector: Labels,
    /// The pod's required affinity and its volumes'. A node must match one term of every list.
    pub affinity: Vec<Vec<NodeTerm>>,
    /// Its preferred node affinity, with the weight of each term.
    pub preferences: Vec<(i32, NodeTerm)>,
    pub tolerations: Vec<Toleration>,
    pub host_ports: Vec<HostPort>,
    pub devices: Option<Arc<DeviceNeeds>>,
    pub volumes: VolumeNeeds,
    /// Its pods take the room of spare pods whose priority is below this.
    pub displaces_below: i32,
    pub topology: TopologyRequest,
    /// Why muster does not choose its nodes. The pod set is then quota-only.
    pub unmodelled: Option<String>,
    pub awaits: Option<Awaited>,
    /// Its pods are gone by then, so it may use nodes whose maintenance starts no earlier.
    pub ends_before: Option<Time>,
}

/// A claim that is missing or not ready, or that muster cannot judge. The workload waits for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Awaited {
    pub cause: Cause,
    pub message: String,
    pub advice: &'static str,
}

impl Awaited {
    pub fn of(pod_sets: &[PodSet]) -> Option<Blocker> {
        let all = pod_sets.iter().filter(|set| set.count > 0).filter_map(|set| set.shape.awaits.as_ref());
        let Self { cause, message, advice } = all.min_by_key(|it| it.cause != Cause::Never)?.clone();
        Some(Blocker::Outside { cause, message, advice: advice.into() })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TopologyRequest {
    pub level: Level,
    /// Pod sets with the same group share one domain.
    pub group: Option<Name>,
    /// Every run of this many pods stays in one domain of this level. Widest first.
    pub slices: Vec<(String, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Level {
    #[default]
    Unconstrained,
    Preferred(String),
    Required(String),
}

/// Nodes in rank order, each with its number of pods.
pub type Placement = Vec<(Name, u32)>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Admission {
    pub cluster_queue: Name,
    pub assignments: Vec<Assignment>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    pub pod_set: Name,
    pub count: u32,
    /// The flavor of each charged resource.
    pub flavors: BTreeMap<Name, Name>,
    /// The charge of all `count` pods, with `pods` if the queue covers it.
    pub usage: Resources,
    pub node_assignment: NodeAssignment,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum NodeAssignment {
    #[default]
    QuotaOnly,
    /// To be placed once the admission checks are ready, and an autoscaler has added any nodes that it lacks.
    Delayed,
    Placed(Placement),
}

/// Quota, and perhaps room, that a workload has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub admission: Admission,
    /// When its quota was reserved.
    pub since: Time,
    pub stage: Stage,
    /// The pods that an elastic gang is giving up.
    pub leaving: Vec<Leaving>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its admission checks are not all ready.
    Checking,
    /// Its checks are ready and its delayed pod sets wait for room.
    Placing,
    /// Admitted at this time, from which its time limit counts.
    Admitted(Time),
    /// Evicted or finished, with pods that may still run. They are told to stop at this time, which
    /// during a notice is yet to come.
    Draining(Time),
}

impl Stage {
    /// That of a workload whose quota has just been reserved.
    pub fn first(admission: &Admission, checks: &[Name], now: Time) -> Self {
        match admission.assignments.iter().any(|one| one.node_assignment == NodeAssignment::Delayed) {
            _ if !checks.is_empty() => Self::Checking,
            true => Self::Placing,
            false => Self::Admitted(now),
        }
    }
}
