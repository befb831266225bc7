//! What the scheduler is told. Events about different objects may come in any order, and repeating
//! one changes nothing.

use super::{
    Allocation, ClusterQueue, Cohort, DeviceClaim, Flavor, Labels, LocalQueue, LocalQueueId, Name, Node,
    NodeDevice, Occupant, Topology, Workload, WorkloadId,
};

#[derive(Clone, Debug)]
pub enum Event {
    Node(Node),
    NodeGone(Name),
    /// All the devices of a node.
    Devices(Name, Vec<NodeDevice>),
    /// What the ResourceClaim with this UID has been given, if anything.
    DeviceClaim(Name, Option<DeviceClaim>),
    /// How many volumes each CSI driver can attach to a node.
    AttachLimits(Name, Vec<(Name, u32)>),
    /// The CSI driver of the volume that a claim, by `claim_key`, is bound to.
    Volume(Name, Option<Name>),
    Occupant(Occupant),
    /// The pod with this UID has finished or is gone.
    OccupantGone(Name),
    Namespace(Name, Labels),
    NamespaceGone(Name),
    Flavor(Flavor),
    FlavorGone(Name),
    /// Whether the cluster has a node autoscaler.
    Autoscaler(bool),
    Topology(Topology),
    TopologyGone(Name),
    /// An admission check, and whether it is active.
    Check(Name, bool),
    CheckGone(Name),
    Cohort(Cohort),
    CohortGone(Name),
    ClusterQueue(ClusterQueue),
    ClusterQueueGone(Name),
    LocalQueue(LocalQueue),
    LocalQueueGone(LocalQueueId),
    /// A new workload, which waits, or a changed one, which keeps whatever it holds.
    Workload(Workload),
    /// What a known workload holds, as stored. It is charged even if it does not fit.
    Holds(WorkloadId, Allocation),
    /// It gives back its quota and slots and waits again. Its pods stay charged to their nodes.
    Released(WorkloadId),
    WorkloadGone(WorkloadId),
}
