//! The cluster-wide kinds that queues and workloads refer to by name.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Taint, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::api::record::{keyed, kind, records};

kind! {
    /// A kind of node that quota is given for.
    pub struct ResourceFlavor("kueue.x-k8s.io", "v1beta2", "resourceflavors", ClusterResourceScope) {
        pub spec: ResourceFlavorSpec,
    }
}

kind! {
    /// The node labels that tell how near nodes are to each other.
    pub struct Topology("kueue.x-k8s.io", "v1beta2", "topologies", ClusterResourceScope) {
        pub spec: TopologySpec,
    }
}

kind! {
    /// A priority for queueing and preemption that leaves the pods' own priority alone.
    #[schemars(extend("required" = ["value"]))]
    pub struct WorkloadPriorityClass("kueue.x-k8s.io", "v1beta2", "workloadpriorityclasses", ClusterResourceScope) {
        pub value: i32,
        pub description: Option<String>,
    }
}

kind! {
    /// A check by another controller that a workload must pass once it has quota.
    pub struct AdmissionCheck("kueue.x-k8s.io", "v1beta2", "admissionchecks", ClusterResourceScope) {
        pub spec: AdmissionCheckSpec,
        pub status: Option<AdmissionCheckStatus>,
    }
}

records! {
    pub struct ResourceFlavorSpec {
        /// Selects the flavor's nodes, and is added to the node selector of admitted pods.
        pub node_labels: BTreeMap<String, String>,
        /// Only pods that tolerate these may use the flavor.
        #[schemars(length(max = 8))]
        pub node_taints: Vec<Taint>,
        /// Added to admitted pods.
        #[schemars(length(max = 8))]
        pub tolerations: Vec<Toleration>,
        pub topology_name: Option<String>,
    }

    #[schemars(extend("required" = ["levels"]))]
    pub struct TopologySpec {
        /// Widest first.
        #[schemars(length(min = 1, max = 16))]
        pub levels: Vec<TopologyLevel>,
    }

    #[schemars(extend("required" = ["nodeLabel"]))]
    pub struct TopologyLevel {
        pub node_label: String,
    }

    #[schemars(extend("required" = ["controllerName"]))]
    pub struct AdmissionCheckSpec {
        pub controller_name: String,
        pub parameters: Option<AdmissionCheckParameters>,
    }

    #[schemars(extend("required" = ["apiGroup", "kind", "name"]))]
    pub struct AdmissionCheckParameters {
        pub api_group: String,
        pub kind: String,
        pub name: String,
    }

    pub struct AdmissionCheckStatus {
        #[schemars(transform = keyed(&["type"]))]
        pub conditions: Vec<Condition>,
    }
}
