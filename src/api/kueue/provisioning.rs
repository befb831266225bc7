//! The settings of an admission check that asks Cluster Autoscaler for a gang's nodes.

use std::collections::BTreeMap;

use crate::api::record::{choices, keyed, kind, records};

/// The `controllerName` of such a check.
pub const PROVISIONING_CONTROLLER: &str = "kueue.x-k8s.io/provisioning-request";
/// Precedes the name of each annotation of a job that becomes a parameter of its requests.
pub const PARAMETER_PREFIX: &str = "provreq.kueue.x-k8s.io/";
/// The longest value of a parameter.
pub const LONGEST_PARAMETER: usize = 255;

kind! {
    /// How the ProvisioningRequests of an admission check are made and retried.
    pub struct ProvisioningRequestConfig("kueue.x-k8s.io", "v1beta2", "provisioningrequestconfigs", ClusterResourceScope) {
        pub spec: ProvisioningRequestConfigSpec,
    }
}

choices! {
    pub enum PodSetMergePolicy { IdenticalPodTemplates, IdenticalWorkloadSchedulingRequirements }
}

records! {
    #[schemars(extend("required" = ["provisioningClassName"]))]
    pub struct ProvisioningRequestConfigSpec {
        pub provisioning_class_name: String,
        #[schemars(extend("maxProperties" = 100))]
        pub parameters: BTreeMap<String, String>,
        /// Only the pod sets that use one of these are provisioned. Empty means all.
        #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "set"))]
        pub managed_resources: Vec<String>,
        #[schemars(extend("default" = {"backoffLimitCount": 3, "backoffBaseSeconds": 60, "backoffMaxSeconds": 1800}))]
        pub retry_strategy: Option<RetryStrategy>,
        pub pod_set_updates: Option<ProvisionedUpdates>,
        /// Which pod sets are asked for as one.
        pub pod_set_merge_policy: Option<PodSetMergePolicy>,
    }

    pub struct RetryStrategy {
        /// After this many retries the workload is deactivated.
        #[schemars(extend("default" = 3))]
        pub backoff_limit_count: i32 = 3,
        /// The first pause. Each later one is twice as long.
        #[schemars(extend("default" = 60))]
        pub backoff_base_seconds: i32 = 60,
        #[schemars(extend("default" = 1800))]
        pub backoff_max_seconds: i32 = 1800,
    }

    /// What steers the pods to the nodes that were provisioned.
    pub struct ProvisionedUpdates {
        #[schemars(length(max = 8), transform = keyed(&["key"]))]
        pub node_selector: Vec<DetailSelector>,
    }

    #[schemars(extend("required" = ["key", "valueFromProvisioningClassDetail"]))]
    pub struct DetailSelector {
        /// A node label.
        pub key: String,
        /// The entry of the request's provisioningClassDetails that has the label's value.
        pub value_from_provisioning_class_detail: String,
    }
}

impl super::AdmissionCheckParameters {
    pub fn is_provisioning_config(&self) -> bool {
        self.api_group == super::GROUP && self.kind == "ProvisioningRequestConfig"
    }
}
