//! The AppWrapper: any objects, queued, started, retried and removed as one.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodSchedulingGate, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::Json;
use super::array::ArrayStatus;
use super::attempt::Attempt;
use super::record::{choices, keyed, kind, records};

kind! {
    /// Objects that are queued, started, retried and removed together.
    pub struct AppWrapper("workload.codeflare.dev", "v1beta2", "appwrappers", NamespaceResourceScope) {
        pub spec: AppWrapperSpec,
        pub status: Option<AppWrapperStatus>,
    }
}

choices! {
    /// `Unknown` stands for any other text that someone stored. muster never writes it.
    pub enum Phase {
        Suspended, Resuming, Running, Resetting, Suspending, Succeeded, Failed, Terminating,
        #[serde(other)]
        Unknown,
    }
}

records! {
    #[schemars(extend("required" = ["components"]))]
    pub struct AppWrapperSpec {
        /// Created in this order.
        pub components: Vec<Component>,
        pub suspend: Option<bool>,
        pub managed_by: Option<String>,
    }

    #[schemars(extend("required" = ["template"]))]
    pub struct Component {
        pub annotations: BTreeMap<String, String>,
        /// Where the template's pod templates are. Inferred for the kinds that muster knows.
        pub pod_sets: Vec<ComponentPodSet>,
        /// What admission adds to each pod set.
        pub pod_set_infos: Vec<PodSetInfo>,
        /// The object to create.
        pub template: Json,
    }

    #[schemars(extend("required" = ["path"]))]
    pub struct ComponentPodSet {
        /// Such as template.spec.template.
        pub path: String,
        /// Absent means 1.
        pub replicas: Option<i32>,
        pub annotations: BTreeMap<String, String>,
    }

    pub struct PodSetInfo {
        pub annotations: BTreeMap<String, String>,
        pub labels: BTreeMap<String, String>,
        pub node_selector: BTreeMap<String, String>,
        pub tolerations: Vec<Toleration>,
        pub scheduling_gates: Vec<PodSchedulingGate>,
    }

    pub struct AppWrapperStatus {
        #[schemars(with = "Option<String>")]
        pub phase: Option<Phase>,
        /// The retries spent so far, less those earned back.
        pub resetting_count: Option<i32>,
        /// What counts towards earning a retry back, besides the time for which PodsReady has been true.
        pub healthy_seconds: Option<i64>,
        #[schemars(transform = keyed(&["type"]))]
        pub conditions: Vec<Condition>,
        pub component_status: Vec<ComponentStatus>,
        /// The current attempt, from 1. Pods see it as MUSTER_ATTEMPT.
        pub attempt: Option<u32>,
        /// The last ten attempts that ended.
        pub attempts: Vec<Attempt>,
        pub array: Option<ArrayStatus>,
    }

    pub struct ComponentStatus {
        pub name: String,
        pub kind: String,
        pub api_version: String,
        pub uid: Option<String>,
        /// How many of its pods had succeeded when the attempt ended.
        pub succeeded_pods: Option<u32>,
        pub pod_sets: Vec<ComponentPodSet>,
        #[schemars(transform = keyed(&["type"]))]
        pub conditions: Vec<Condition>,
    }
}

impl AppWrapper {
    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    pub fn phase(&self) -> Option<Phase> {
        self.status.as_ref()?.phase
    }
}
