//! What the scheduler is told. Events about different objects may come in any order, and repeating
//! one changes nothing.

use super::{
    Allocation, ClusterQueue, Cohort, Flavor, Labels, LocalQueue, LocalQueueId, Name, Node, Occupant,
    Topology, Workload, WorkloadId,
};

#[derive(Clone, Debug)]
pub enum Event {
    Node(Node),
    NodeGone(Name),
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
