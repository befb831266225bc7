//! What administrators configure: flavors, cohorts and queues.

use super::{Account, Amount, Labels, Limits, Name, Resources, Selector, Span, Taint, Time, Toleration};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PlacementMode {
    /// Admit only when every pod has a node.
    #[default]
    Nodes,
    QuotaOnly,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flavor {
    pub name: Name,
    pub node_labels: Labels,
    pub node_taints: Vec<Taint>,
    pub tolerations: Vec<Toleration>,
    pub topology: Option<Name>,
    /// Overrides the default mode.
    pub placement: Option<PlacementMode>,
    /// Whether an autoscaler adds its nodes. `None` is if the cluster has one.
    pub autoscale: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    pub name: Name,
    /// Node labels, widest first.
    pub levels: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub resource: Name,
    pub nominal: Amount,
    pub borrowing_limit: Option<Amount>,
    pub lending_limit: Option<Amount>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FlavorQuotas {
    pub flavor: Name,
    pub quotas: Vec<Quota>,
}

/// A pod set takes all of a group's resources from one of its flavors.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourceGroup {
    pub resources: Vec<Name>,
    pub flavors: Vec<FlavorQuotas>,
}

/// The most cohorts on the way from a queue to its root, the root included.
pub const MAX_COHORT_DEPTH: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cohort {
    pub name: Name,
    pub parent: Option<Name>,
    pub groups: Vec<ResourceGroup>,
    pub weight: Amount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    StrictFifo,
    #[default]
    BestEffortFifo,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StopPolicy {
    #[default]
    None,
    Hold,
    HoldAndDrain,
}

/// Whom a waiting workload may preempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Victims {
    #[default]
    Never,
    LowerPriority,
    LowerOrNewerEqualPriority,
    Any,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Preemption {
    pub within_queue: Victims,
    pub reclaim: Victims,
    pub while_borrowing: Victims,
    /// `borrowWithinCohort.maxPriorityThreshold`.
    pub max_victim_priority: Option<i32>,
}

/// `flavorFungibility`. The default is Kueue's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fungibility {
    /// `whenCanBorrow: TryNextFlavor`.
    pub try_next_before_borrowing: bool,
    /// `whenCanPreempt: MayStopSearch`.
    pub preempt_before_trying_next: bool,
    /// `preference: PreemptionOverBorrowing`.
    pub prefer_preemption: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CheckRule {
    pub check: Name,
    /// Empty means every flavor.
    pub on_flavors: Vec<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterQueue {
    pub name: Name,
    pub cohort: Option<Name>,
    pub groups: Vec<ResourceGroup>,
    pub strategy: Strategy,
    /// `None` admits no namespace.
    pub namespaces: Option<Selector>,
    pub preemption: Preemption,
    pub fungibility: Fungibility,
    pub stop: StopPolicy,
    /// Being deleted: it admits nothing and evicts nobody.
    pub terminating: bool,
    /// The fair sharing weight. `None` is 1.
    pub weight: Option<Amount>,
    /// Order its LocalQueues by their past usage.
    pub usage_based: bool,
    pub checks: Vec<CheckRule>,
    pub reserve_after: Option<Span>,
    pub min_runtime: Option<Span>,
    /// `None` is `DEFAULT_MAX_NOTICE`.
    pub max_notice: Option<Span>,
    pub limits: Limits,
    /// As last stored. Read only when the scheduler first hears of the queue.
    pub account: Account,
    /// Why its stored form makes no sense. Such a queue is inactive.
    pub invalid: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LocalQueueId {
    pub namespace: Name,
    pub name: Name,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalQueue {
    pub id: LocalQueueId,
    pub cluster_queue: Name,
    pub stop: StopPolicy,
    /// `None` is 1.
    pub weight: Option<Amount>,
    /// Past usage as last stored, and when. Read only when the scheduler first hears of the queue.
    pub consumed: Option<(Resources, Time)>,
    /// Read only then, too.
    pub account: Account,
    pub limits: Limits,
}
