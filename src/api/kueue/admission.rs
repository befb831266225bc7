//! What a Workload was given: flavors, nodes, and the verdicts of its admission checks.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::api::Quantity;
use crate::api::record::{choices, records};

choices! {
    pub enum DelayedTopologyRequest { Pending, Ready }
    pub enum CheckState { Pending, Ready, Retry, Rejected }
}

records! {
    pub struct Admission {
        pub cluster_queue: String,
        pub pod_set_assignments: Vec<PodSetAssignment>,
    }

    pub struct PodSetAssignment {
        #[schemars(extend("default" = "main"))]
        pub name: String = "main".to_owned(),
        /// The flavor of each resource.
        pub flavors: BTreeMap<String, String>,
        /// For all of the set's pods together.
        pub resource_usage: BTreeMap<String, Quantity>,
        #[schemars(range(min = 0))]
        pub count: Option<i32>,
        pub topology_assignment: Option<TopologyAssignment>,
        pub delayed_topology_request: Option<DelayedTopologyRequest>,
    }

    /// How many pods go to each domain, in rank order.
    pub struct TopologyAssignment {
        pub levels: Vec<String>,
        pub slices: Vec<TopologyAssignmentSlice>,
    }

    pub struct TopologyAssignmentSlice {
        pub domain_count: i32,
        pub values_per_level: Vec<LevelValues>,
        pub pod_counts: PodCounts,
    }

    /// One value for every domain of the slice, or a value for each.
    pub struct LevelValues {
        pub universal: Option<String>,
        pub individual: Option<IndividualValues>,
    }

    /// Each value is the prefix, a root and the suffix.
    pub struct IndividualValues {
        pub prefix: Option<String>,
        pub roots: Vec<String>,
        pub suffix: Option<String>,
    }

    /// One count for every domain of the slice, or a count for each.
    pub struct PodCounts {
        pub universal: Option<i32>,
        pub individual: Vec<i32>,
    }

    #[schemars(extend("required" = ["name", "state"]))]
    pub struct AdmissionCheckState {
        pub name: String,
        pub state: CheckState,
        pub last_transition_time: Option<Time>,
        pub message: String,
        #[schemars(range(min = 0))]
        pub requeue_after_seconds: Option<i32>,
        #[schemars(range(min = 0))]
        pub retry_count: Option<i32>,
        pub pod_set_updates: Vec<PodSetUpdate>,
    }

    /// What an admission check adds to a pod set's pods.
    pub struct PodSetUpdate {
        pub name: String,
        pub labels: BTreeMap<String, String>,
        pub annotations: BTreeMap<String, String>,
        pub node_selector: BTreeMap<String, String>,
        pub tolerations: Vec<Toleration>,
    }
}
