//! What the lifecycles need to know about a pod. Watches reduce pods to this as they arrive.

use std::sync::Arc;

use super::{HostPort, Name, PodIdentity, Resources, Span, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub uid: Name,
    pub namespace: Name,
    pub name: Name,
    pub version: Name,
    pub created: Time,
    /// `deletionTimestamp`: when the pod's termination grace ends.
    pub deleted_by: Option<Time>,
    /// `deletionGracePeriodSeconds`.
    pub deletion_grace: Option<i64>,
    /// The controlling owner.
    pub owner: Option<Owner>,
    /// The AppWrapper that its label names.
    pub wrapper: Option<Name>,
    /// The Workload that its annotation names.
    pub workload: Option<Name>,
    /// It was born at the admission gate.
    pub is_queued_itself: bool,
    /// The pod set that its label names.
    pub pod_set: Option<Name>,
    /// The `replica-type` label.
    pub role: Option<Name>,
    /// The replica, completion or StatefulSet index.
    pub index: Option<u32>,
    pub identity: Arc<PodIdentity>,
    pub gates: Vec<Name>,
    /// The one node that its required affinity names by `metadata.name`.
    pub pinned_to: Option<Name>,
    pub node: Option<Name>,
    pub nominated_node: Option<Name>,
    /// As kube-scheduler counts them, without `pods`.
    pub requests: Resources,
    pub host_ports: Vec<HostPort>,
    pub has_device_claims: bool,
    pub priority: i32,
    pub phase: PodPhase,
    pub ready: bool,
    /// When the first regular container started.
    pub started: Option<Time>,
    /// Since when and why kube-scheduler calls it `Unschedulable`.
    pub unschedulable: Option<(Time, String)>,
    /// The reason of a true `DisruptionTarget`, or the `status.reason` with which a kubelet
    /// turned the pod away or shut it down for no fault of the pod's.
    pub disruption: Option<Name>,
    /// Its deletion was asked for before it had finished.
    pub told_to_stop: bool,
    /// Its kubelet would not admit it.
    pub rejected: bool,
    /// It mounts a volume for writing that another node could mount too.
    pub writes_shared: bool,
    /// How long it tolerates each `Loss`. `None` is not at all, and `Span::MAX` for ever.
    pub tolerates: [Option<Span>; 3],
    /// The other NoExecute taints that it tolerates only for a time, by key. An empty key is any.
    pub tolerates_briefly: Vec<(Name, Span)>,
    /// When its notice ends, if it has been given one.
    pub stop_at: Option<Time>,
    pub finalizers: Vec<Name>,
    /// muster has taken it out of its job's count, in order to give it notice or to delete it.
    pub is_untracked: bool,
    /// A container that has failed, and waits to be started again.
    pub crashed: Option<Name>,
    /// Restarts of all containers, init containers included.
    pub restarts: u32,
    /// Containers whose current state is terminated.
    pub exits: Vec<Exit>,
    /// The first reason, such as `ImagePullBackOff`, for which a container waits.
    pub waiting: Option<Name>,
    /// The regular containers' names. Empty for a pod that belongs to no job.
    pub containers: Vec<Name>,
}

/// A way in which Kubernetes says that a node is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    OutOfService,
    Unreachable,
    NotReady,
}

impl Loss {
    /// The most certain comes first.
    pub const ALL: [Self; 3] = [Self::OutOfService, Self::Unreachable, Self::NotReady];

    /// The key of its NoExecute taint.
    pub fn taint(self) -> &'static str {
        match self {
            Self::OutOfService => "node.kubernetes.io/out-of-service",
            Self::Unreachable => "node.kubernetes.io/unreachable",
            Self::NotReady => "node.kubernetes.io/not-ready",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub kind: Name,
    pub name: Name,
    pub uid: Name,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PodPhase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exit {
    pub container: Name,
    /// An init container or a sidecar.
    pub init: bool,
    pub code: i32,
    pub reason: Name,
    pub at: Option<Time>,
}

impl Pod {
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    pub fn is_terminating(&self) -> bool {
        self.deleted_by.is_some()
    }

    /// It was deleted, or taken away by the cluster, before it had finished.
    pub fn was_interrupted(&self) -> bool {
        self.told_to_stop || self.disruption.is_some()
    }

    /// A pod that exits with 0 because it was told to stop has not done its work.
    pub fn has_succeeded(&self) -> bool {
        self.phase == PodPhase::Succeeded && !self.was_interrupted()
    }

    /// What it has in common with the pods that replace it. One with no index stands alone.
    pub fn rank(&self) -> impl Ord + use<'_> {
        (&self.pod_set, &self.role, self.index.ok_or(&self.uid))
    }

    /// When the last of its containers ended.
    pub fn ended(&self) -> Option<Time> {
        self.exits.iter().filter(|exit| !exit.init || exit.code != 0).filter_map(|exit| exit.at).max()
    }

    /// Takes over what only the order of its versions tells: nothing that is done to a finished pod
    /// changes how it ended, and a deletion's last step hides that it began earlier.
    pub fn follow(&mut self, earlier: &Self) {
        if earlier.is_finished() {
            (self.told_to_stop, self.disruption) = (earlier.told_to_stop, earlier.disruption.clone());
        } else if earlier.told_to_stop {
            self.told_to_stop = true;
            self.disruption = self.disruption.take().or_else(|| earlier.disruption.clone());
        }
    }
}

/// One container of a pod, whose log can be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub pod: Name,
    pub name: Name,
}
