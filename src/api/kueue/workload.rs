//! The Workload: what a job asks for, and how far it has come.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{Admission, AdmissionCheckState, Dispatch};
use crate::api::attempt::Attempt;
use crate::api::gpu_time::GpuTime;
use crate::api::record::{choices, keyed, kind, records};
use crate::api::resize::ResizeStatus;
use crate::api::run::Run;
use crate::api::{Json, Quantity};

kind! {
    /// A gang of pods that waits for quota, or holds it.
    pub struct Workload("kueue.x-k8s.io", "v1beta2", "workloads", NamespaceResourceScope) {
        pub spec: WorkloadSpec,
        pub status: Option<WorkloadStatus>,
    }
}

choices! {
    pub enum GatePosition { Closed, Open }
}

records! {
    pub struct WorkloadSpec {
        #[schemars(length(min = 1, max = 18), transform = keyed(&["name"]))]
        pub pod_sets: Vec<PodSet>,
        /// The LocalQueue.
        pub queue_name: Option<String>,
        pub priority_class_ref: Option<PriorityClassRef>,
        pub priority: Option<i32>,
        /// False stops the workload and keeps it out of its queue.
        #[schemars(extend("default" = true))]
        pub active: Option<bool>,
        #[schemars(range(min = 1))]
        pub maximum_execution_time_seconds: Option<i32>,
        /// Until all are open, it preempts nothing and has no nodes added.
        pub preemption_gates: Vec<PreemptionGate>,
    }

    pub struct PodSet {
        #[schemars(extend("default" = "main"))]
        pub name: String = "main".to_owned(),
        pub template: Json,
        #[schemars(range(min = 0), extend("default" = 1))]
        pub count: i32 = 1,
        /// The fewest pods that are worth admitting.
        #[schemars(range(min = 1))]
        pub min_count: Option<i32>,
        pub topology_request: Option<PodSetTopologyRequest>,
    }

    pub struct PodSetTopologyRequest {
        pub required: Option<String>,
        pub preferred: Option<String>,
        pub unconstrained: Option<bool>,
        pub pod_index_label: Option<String>,
        pub sub_group_index_label: Option<String>,
        pub sub_group_count: Option<i32>,
        pub pod_set_group_name: Option<String>,
        pub pod_set_slice_required_topology: Option<String>,
        pub pod_set_slice_size: Option<i32>,
        #[schemars(length(max = 3))]
        pub podset_slice_required_topology_constraints: Vec<SliceConstraint>,
    }

    #[schemars(extend("required" = ["topology", "size"]))]
    pub struct SliceConstraint {
        pub topology: String,
        #[schemars(range(min = 1))]
        pub size: i32,
    }

    #[schemars(extend("required" = ["group", "kind", "name"]))]
    pub struct PriorityClassRef {
        #[schemars(extend("enum" = ["kueue.x-k8s.io", "scheduling.k8s.io"]))]
        pub group: String,
        #[schemars(extend("enum" = ["WorkloadPriorityClass", "PriorityClass"]))]
        pub kind: String,
        pub name: String,
    }

    pub struct PreemptionGate {
        pub name: String,
    }

    pub struct WorkloadStatus {
        #[schemars(transform = keyed(&["type"]))]
        pub conditions: Vec<Condition>,
        pub admission: Option<Admission>,
        #[schemars(transform = keyed(&["name"]))]
        pub admission_checks: Vec<AdmissionCheckState>,
        pub requeue_state: Option<RequeueState>,
        /// Set when an autoscaler has not added its nodes in time, until it is admitted.
        pub scale_up_backoff: Option<ScaleUpBackoff>,
        #[schemars(transform = keyed(&["name"]))]
        pub reclaimable_pods: Vec<ReclaimablePod>,
        pub resource_requests: Vec<PodSetRequest>,
        pub accumulated_past_execution_time_seconds: Option<i32>,
        pub scheduling_stats: Option<SchedulingStats>,
        pub unhealthy_nodes: Vec<UnhealthyNode>,
        pub cluster_name: Option<String>,
        pub nominated_cluster_names: Vec<String>,
        pub dispatch: Option<Dispatch>,
        pub preemption_gates: Vec<PreemptionGateState>,
        /// The last ten attempts that ended, of a job that is not an AppWrapper.
        pub attempts: Vec<Attempt>,
        /// The Workers and the resizes of an elastic gang.
        pub resize: Option<ResizeStatus>,
        /// When the notice of its latest eviction ends, or ended.
        pub stop_at: Option<Time>,
        pub gpu_time: Option<GpuTime>,
        /// Its latest attempt, and earlier ones that the history does not have yet.
        pub runs: Vec<Run>,
    }

    pub struct ScaleUpBackoff {
        /// The flavors in which it asks for no nodes until retryAt.
        pub flavors: Vec<String>,
        pub retry_at: Option<Time>,
        /// The timeouts in a row.
        pub count: i32,
    }

    pub struct RequeueState {
        #[schemars(range(min = 0))]
        pub count: Option<i32>,
        pub requeue_at: Option<Time>,
    }

    #[schemars(extend("required" = ["name", "count"]))]
    pub struct ReclaimablePod {
        pub name: String,
        #[schemars(range(min = 0))]
        pub count: i32,
    }

    pub struct PodSetRequest {
        pub name: String,
        // Kept as text: every waiting job has these, and nothing reads them.
        #[schemars(with = "BTreeMap<String, Quantity>")]
        pub resources: Json,
    }

    pub struct SchedulingStats {
        pub evictions: Vec<EvictionCount>,
    }

    pub struct EvictionCount {
        pub reason: String,
        pub underlying_cause: String,
        pub count: i32,
    }

    pub struct UnhealthyNode {
        pub name: String,
    }

    pub struct PreemptionGateState {
        pub name: String,
        pub position: GatePosition,
        pub last_transition_time: Option<Time>,
    }
}

impl PriorityClassRef {
    pub fn workload_class(name: &str) -> Self {
        Self { group: super::GROUP.into(), kind: "WorkloadPriorityClass".into(), name: name.into() }
    }

    pub fn pod_class(name: &str) -> Self {
        Self { group: "scheduling.k8s.io".into(), kind: "PriorityClass".into(), name: name.into() }
    }

    pub fn is_workload_class(&self) -> bool {
        self.kind == "WorkloadPriorityClass"
    }
}

impl Workload {
    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    pub fn reclaimable_pods(&self) -> &[ReclaimablePod] {
        self.status.as_ref().map_or(&[], |status| &status.reclaimable_pods)
    }

    pub fn admission(&self) -> Option<&Admission> {
        self.status.as_ref()?.admission.as_ref()
    }
}
