//! What the scheduler reports about queues and GPUs, for status and metrics.

use std::collections::BTreeMap;

use super::{Amount, Cause, Name, Resources, Time};

/// The state of a ClusterQueue, a LocalQueue or a cohort.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueReport {
    /// The reason and message of `Active=False`.
    pub inactive: Option<(&'static str, String)>,
    pub pending: u32,
    /// The pending workloads that were tried and did not fit.
    pub inadmissible: u32,
    pub reserving: u32,
    pub admitted: u32,
    /// Every flavor and resource with quota, in the order of the spec, then any other with usage.
    pub usage: Vec<Usage>,
    /// With fair sharing, in thousandths.
    pub weighted_share: Option<i64>,
    /// A LocalQueue's decayed past usage, and when it was sampled.
    pub consumed: Option<(Resources, Time)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub flavor: Name,
    pub resource: Name,
    pub reserved: Amount,
    pub admitted: Amount,
    /// The nominal quota that both are measured against. Zero for a LocalQueue.
    pub nominal: Amount,
}

/// Who waits in one ClusterQueue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub oldest: Option<Time>,
    pub gpus_by_cause: BTreeMap<Cause, Amount>,
}

/// The GPUs of open nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuReport {
    pub total: Amount,
    pub free: Amount,
    /// Free, and kept for a reservation.
    pub reserved_idle: Amount,
    /// Free, on nodes with too few for a pod of any gang that waits for room.
    pub fragmented: Amount,
}
