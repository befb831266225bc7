//! The kinds that hold quota or lead to it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};

use crate::api::Quantity;
use crate::api::record::{choices, keyed, kind, records};

kind! {
    /// A pool of quota, and the rules for queueing, borrowing and preempting in it.
    pub struct ClusterQueue("kueue.x-k8s.io", "v1beta2", "clusterqueues", ClusterResourceScope) {
        pub spec: ClusterQueueSpec,
        pub status: Option<QueueStatus>,
    }
}

kind! {
    /// A namespace's way into a ClusterQueue.
    pub struct LocalQueue("kueue.x-k8s.io", "v1beta2", "localqueues", NamespaceResourceScope) {
        pub spec: LocalQueueSpec,
        pub status: Option<QueueStatus>,
    }
}

kind! {
    /// A group of ClusterQueues and cohorts that lend each other unused quota.
    pub struct Cohort("kueue.x-k8s.io", "v1beta2", "cohorts", ClusterResourceScope) {
        pub spec: CohortSpec,
        pub status: Option<CohortStatus>,
    }
}

choices! {
    pub enum QueueingStrategy { BestEffortFIFO, StrictFIFO }
    pub enum StopPolicy { None, Hold, HoldAndDrain }
    pub enum FungibilityPolicy { MayStopSearch, TryNextFlavor }
    pub enum FungibilityPreference { BorrowingOverPreemption, PreemptionOverBorrowing }
    pub enum PreemptionPolicy { Never, LowerPriority, LowerOrNewerEqualPriority, Any }
    pub enum AdmissionMode { NoAdmissionFairSharing, UsageBasedAdmissionFairSharing }
    pub enum MigrationMode { TryPreferredFlavors, RetainFirstAdmission }
}

records! {
    pub struct ClusterQueueSpec {
        #[schemars(length(max = 16))]
        pub resource_groups: Vec<ResourceGroup>,
        pub cohort_name: Option<String>,
        #[schemars(extend("default" = "BestEffortFIFO"))]
        pub queueing_strategy: Option<QueueingStrategy>,
        /// The namespaces that may use this queue. Absent means none, and {} means all.
        pub namespace_selector: Option<LabelSelector>,
        #[schemars(extend("default" = {}))]
        pub flavor_fungibility: Option<FlavorFungibility>,
        #[schemars(extend("default" = {}))]
        pub preemption: Option<ClusterQueuePreemption>,
        pub admission_checks_strategy: Option<AdmissionChecksStrategy>,
        /// Hold admits nothing new. HoldAndDrain also evicts what is running.
        #[schemars(extend("default" = "None"))]
        pub stop_policy: Option<StopPolicy>,
        pub fair_sharing: Option<FairSharing>,
        pub admission_scope: Option<AdmissionScope>,
        /// Kept, but not acted on.
        pub concurrent_admission_policy: Option<ConcurrentAdmissionPolicy>,
    }

    /// A pod set takes all of a group's resources from one flavor, the first that fits.
    #[schemars(extend("required" = ["coveredResources", "flavors"]))]
    pub struct ResourceGroup {
        #[schemars(length(min = 1, max = 64))]
        pub covered_resources: Vec<String>,
        #[schemars(length(min = 1, max = 64), transform = keyed(&["name"]))]
        pub flavors: Vec<FlavorQuotas>,
    }

    #[schemars(extend("required" = ["name", "resources"]))]
    pub struct FlavorQuotas {
        pub name: String,
        #[schemars(length(min = 1, max = 64), transform = keyed(&["name"]))]
        pub resources: Vec<ResourceQuota>,
    }

    #[schemars(extend("required" = ["name", "nominalQuota"]))]
    pub struct ResourceQuota {
        pub name: String,
        pub nominal_quota: Quantity,
        /// The most that may be used beyond the nominal quota. Absent means no limit.
        pub borrowing_limit: Option<Quantity>,
        /// The most of the nominal quota that others may use. Absent means all of it.
        pub lending_limit: Option<Quantity>,
    }

    pub struct FlavorFungibility {
        #[schemars(extend("default" = "MayStopSearch"))]
        pub when_can_borrow: Option<FungibilityPolicy>,
        #[schemars(extend("default" = "TryNextFlavor"))]
        pub when_can_preempt: Option<FungibilityPolicy>,
        pub preference: Option<FungibilityPreference>,
    }

    pub struct ClusterQueuePreemption {
        /// Whom to preempt among the borrowers of this queue's quota.
        #[schemars(extend("default" = "Never", "enum" = ["Never", "LowerPriority", "Any"]))]
        pub reclaim_within_cohort: Option<PreemptionPolicy>,
        #[schemars(extend("default" = {}))]
        pub borrow_within_cohort: Option<BorrowWithinCohort>,
        /// Whom to preempt in this queue.
        #[schemars(extend("default" = "Never", "enum" = ["Never", "LowerPriority", "LowerOrNewerEqualPriority"]))]
        pub within_cluster_queue: Option<PreemptionPolicy>,
    }

    /// Whom a workload may preempt in other queues while it borrows.
    pub struct BorrowWithinCohort {
        #[schemars(extend("default" = "Never", "enum" = ["Never", "LowerPriority"]))]
        pub policy: Option<PreemptionPolicy>,
        pub max_priority_threshold: Option<i32>,
    }

    #[schemars(extend("required" = ["admissionChecks"]))]
    pub struct AdmissionChecksStrategy {
        #[schemars(length(min = 1, max = 64), transform = keyed(&["name"]))]
        pub admission_checks: Vec<AdmissionCheckStrategyRule>,
    }

    #[schemars(extend("required" = ["name"]))]
    pub struct AdmissionCheckStrategyRule {
        pub name: String,
        /// Absent means every flavor.
        #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "set"))]
        pub on_flavors: Vec<String>,
    }

    pub struct FairSharing {
        #[schemars(extend("default" = 1))]
        pub weight: Option<Quantity>,
    }

    #[schemars(extend("required" = ["admissionMode"]))]
    pub struct AdmissionScope {
        pub admission_mode: AdmissionMode,
    }

    #[schemars(extend("required" = ["migration"]))]
    pub struct ConcurrentAdmissionPolicy {
        pub migration: Migration,
    }

    #[schemars(extend("required" = ["mode"]))]
    pub struct Migration {
        pub mode: MigrationMode,
        pub constraints: Option<MigrationConstraints>,
    }

    pub struct MigrationConstraints {
        pub last_acceptable_flavor_name: Option<String>,
    }

    pub struct QueueStatus {
        #[schemars(transform = keyed(&["type"]))]
        pub conditions: Vec<Condition>,
        pub flavors_reservation: Vec<FlavorUsage>,
        pub flavors_usage: Vec<FlavorUsage>,
        pub pending_workloads: Option<i32>,
        pub reserving_workloads: Option<i32>,
        pub admitted_workloads: Option<i32>,
        pub gpu_account: Option<super::GpuAccount>,
        pub fair_sharing: Option<FairSharingStatus>,
    }

    pub struct FlavorUsage {
        pub name: String,
        pub resources: Vec<ResourceUsage>,
    }

    pub struct ResourceUsage {
        pub name: String,
        pub total: Option<Quantity>,
        /// Only for ClusterQueues.
        pub borrowed: Option<Quantity>,
    }

    pub struct FairSharingStatus {
        pub weighted_share: i64,
        /// Only for LocalQueues.
        pub admission_fair_sharing_status: Option<AdmissionFairSharingStatus>,
    }

    pub struct AdmissionFairSharingStatus {
        pub consumed_resources: BTreeMap<String, Quantity>,
        pub last_update: Option<Time>,
    }

    pub struct LocalQueueSpec {
        /// Cannot be changed.
        pub cluster_queue: Option<String>,
        /// Hold admits nothing new. HoldAndDrain also evicts what is running.
        #[schemars(extend("default" = "None"))]
        pub stop_policy: Option<StopPolicy>,
        pub fair_sharing: Option<FairSharing>,
    }

    pub struct CohortSpec {
        pub parent_name: Option<String>,
        #[schemars(length(max = 16))]
        pub resource_groups: Vec<ResourceGroup>,
        pub fair_sharing: Option<FairSharing>,
    }

    pub struct CohortStatus {
        pub fair_sharing: Option<FairSharingStatus>,
    }
}
