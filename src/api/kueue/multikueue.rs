//! The clusters to which a manager dispatches jobs.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{AdmissionCheck, ClusterQueue, GatePosition, Workload};
use crate::api::record::{choices, keyed, kind, records};
use crate::api::{conditions, names};

/// The `controllerName` of the admission check, the `managedBy` of its jobs, and the gate on their copies.
pub const MULTIKUEUE: &str = "kueue.x-k8s.io/multikueue";
/// A Workload's condition: it would preempt, or have nodes added, if its preemption gates were open.
pub const BLOCKED_ON_GATES: &str = "BlockedOnPreemptionGates";

kind! {
    /// The clusters among which an admission check chooses.
    pub struct MultiKueueConfig("kueue.x-k8s.io", "v1beta2", "multikueueconfigs", ClusterResourceScope) {
        pub spec: MultiKueueConfigSpec,
    }
}

kind! {
    /// A worker cluster, and how to reach it.
    pub struct MultiKueueCluster("kueue.x-k8s.io", "v1beta2", "multikueueclusters", ClusterResourceScope) {
        pub spec: MultiKueueClusterSpec,
        pub status: Option<MultiKueueClusterStatus>,
    }
}

choices! {
    pub enum LocationType { Secret, Path }
    pub enum QuotaManagement { Manual, Automated }
}

records! {
    #[schemars(extend("required" = ["clusters"]))]
    pub struct MultiKueueConfigSpec {
        /// The names of MultiKueueClusters, the preferred ones first.
        #[schemars(length(min = 1, max = 20))]
        pub clusters: Vec<String>,
        /// Kept, but not acted on.
        pub quota_management: Option<QuotaManagement>,
    }

    pub struct MultiKueueClusterSpec {
        pub cluster_source: ClusterSource,
    }

    pub struct ClusterSource {
        pub kube_config: Option<KubeConfigSource>,
        /// Not supported.
        pub cluster_profile_ref: Option<ClusterProfileRef>,
    }

    #[schemars(extend("required" = ["location"]))]
    pub struct KubeConfigSource {
        /// The name of a Secret in muster's namespace, which has the key kubeconfig.
        #[schemars(length(min = 1, max = 256))]
        pub location: String,
        /// Only Secret is supported.
        #[schemars(extend("default" = "Secret"))]
        pub location_type: LocationType,
    }

    #[schemars(extend("required" = ["name"]))]
    pub struct ClusterProfileRef {
        pub name: String,
    }

    pub struct MultiKueueClusterStatus {
        #[schemars(transform = keyed(&["type"]))]
        pub conditions: Vec<Condition>,
    }

    /// What a manager must remember of a Workload, besides its clusters.
    pub struct Dispatch {
        /// Copies that were made in an earlier round are stale.
        pub round: u32,
        /// The address at which the chosen cluster was seen to have it.
        pub server: Option<String>,
        /// The one cluster in which it may preempt, or have nodes added.
        pub favoured: Option<String>,
        /// When that was granted, or last withdrawn.
        pub favoured_at: Option<Time>,
        /// The cluster from which it was withdrawn.
        pub passed_over: Option<String>,
        /// No cluster could ever have run it, as things were. Until one admits it, it preempts nobody.
        pub is_hopeless: bool,
        /// The clusters that admitted it and would not take its job.
        pub refused_by: Vec<String>,
    }
}

impl MultiKueueCluster {
    /// The name of the Secret that has its kubeconfig.
    pub fn secret(&self) -> Result<&str, String> {
        let source = self.spec.cluster_source.kube_config.as_ref();
        let source = source.ok_or("it has no kubeConfig, and a ClusterProfile is not supported")?;
        if source.location_type == LocationType::Path {
            return Err("muster reads no kubeconfig from a file; put it in a Secret".into());
        }
        crate::api::syntax::object_name(&source.location)
            .map_err(|_| "its location is not the name of a Secret in muster's namespace")?;
        Ok(&source.location)
    }

    /// Whether an admin has declared that nothing runs there any more.
    pub fn is_lost(&self) -> bool {
        self.metadata.annotations.as_ref().and_then(|all| all.get(names::LOST)).is_some_and(|it| it == "true")
    }

    pub fn activity(&self) -> Option<&Condition> {
        conditions::find(&self.status.as_ref()?.conditions, "Active")
    }

    pub fn is_active(&self) -> bool {
        self.activity().is_some_and(|it| it.status == "True")
    }
}

impl AdmissionCheck {
    pub fn dispatches(&self) -> bool {
        self.spec.controller_name == MULTIKUEUE
    }

    /// The name of its MultiKueueConfig.
    pub fn fleet(&self) -> Option<&str> {
        let named = self.spec.parameters.as_ref().filter(|_| self.dispatches())?;
        (named.api_group == super::GROUP && named.kind == "MultiKueueConfig").then_some(&named.name)
    }
}

impl ClusterQueue {
    /// The names of the checks that apply to its workloads whatever their flavors.
    pub fn common_checks(&self) -> impl Iterator<Item = &str> {
        let flavors = || self.spec.resource_groups.iter().flat_map(|group| &group.flavors);
        let rules = self.spec.admission_checks_strategy.iter().flat_map(|it| &it.admission_checks);
        rules
            .filter(move |it| {
                it.on_flavors.is_empty() || flavors().all(|one| it.on_flavors.contains(&one.name))
            })
            .map(|rule| rule.name.as_str())
    }
}

impl Workload {
    /// Whether its job is to run in another cluster.
    pub fn is_dispatched(&self) -> bool {
        self.metadata.annotations.as_ref().is_some_and(|all| all.contains_key(names::DISPATCHED))
    }

    pub fn is_hopeless(&self) -> bool {
        self.dispatch().is_some_and(|it| it.is_hopeless)
    }

    /// The cluster that was chosen for it.
    pub fn cluster(&self) -> Option<&str> {
        self.status.as_ref()?.cluster_name.as_deref()
    }

    /// The clusters to which it is offered.
    pub fn nominated_clusters(&self) -> &[String] {
        self.status.as_ref().map_or(&[], |status| &status.nominated_cluster_names)
    }

    pub fn dispatch(&self) -> Option<&Dispatch> {
        self.status.as_ref()?.dispatch.as_ref()
    }

    /// Whether it must make do with the quota and the nodes that are free.
    pub fn has_closed_gate(&self) -> bool {
        let states = || self.status.iter().flat_map(|status| &status.preemption_gates);
        let is_open =
            |name: &String| states().any(|it| it.name == *name && it.position == GatePosition::Open);
        self.spec.preemption_gates.iter().any(|gate| !is_open(&gate.name))
    }
}
