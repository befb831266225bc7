//! What the scheduler decides. Each decision is already in its ledgers when the caller hears of it.

use super::{Admission, Blocker, Name, Time, WorkloadId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// It now holds this: in the stage that `Stage::first` gives.
    Admit {
        workload: WorkloadId,
        admission: Admission,
        checks: Vec<Name>,
        /// It takes its queue above the nominal quota.
        borrowing: bool,
    },
    /// A workload in stage `Placing` has found room and is now `Admitted`.
    Place { workload: WorkloadId, admission: Admission },
    /// It is now `Draining`, and stays charged until `Event::Released`.
    Evict { workload: WorkloadId, why: Eviction },
    /// An elastic gang that runs now holds this, which has more pods.
    Grow { workload: WorkloadId, admission: Admission },
    /// So many more pods of an elastic gang, on these nodes, are now `Leaving`.
    Shrink { workload: WorkloadId, by: WorkloadId, pods: Vec<Option<Name>> },
    /// A waiting or `Placing` workload has its first blocker, or one of another kind.
    Wait { workload: WorkloadId, blocker: Blocker },
    /// The estimated start of a workload that has a reservation, or waits out a notice, has changed.
    Estimate { workload: WorkloadId, start: Option<Time> },
    /// Some of its unfilled slots can no longer be filled. See `Scheduler::broken_nodes`.
    Broken { workload: WorkloadId },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Eviction {
    Preempted { by: WorkloadId, reason: PreemptionReason },
    ClusterQueueStopped,
    LocalQueueStopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PreemptionReason {
    InClusterQueue,
    InCohortReclamation,
    InCohortFairSharing,
    InCohortReclaimWhileBorrowing,
    /// A preemptible workload gives reserved room back.
    Reservation,
}

/// Slots that `Scheduler::replace` must leave where they are, because pods have taken them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    pub pod_set: Name,
    pub node: Name,
    pub count: u32,
}
