//! muster's settings, resolved: whichever files they came from, every one has a value here.

mod document;
mod read;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::policy::Policy;
use super::{Quantity, names};
use crate::model::{Effect, FairStrategy, PlacementMode, Settings, Span, UsageDecay};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub default_placement: PlacementMode,
    /// `Some` turns fair sharing on, with these preemption strategies in order.
    pub fair_sharing: Option<Vec<FairStrategy>>,
    pub fair_min_runtime: Span,
    pub claim_timeout: Span,
    pub admission_fair_sharing: UsageDecay,
    pub manage_jobs_without_queue_name: bool,
    /// Jobs elsewhere are never queued, whatever their labels.
    pub managed_namespaces: LabelSelector,
    pub excluded_resource_prefixes: Vec<String>,
    pub transformations: Vec<Transformation>,
    /// The kinds that are queued bare. `None` is all that can be.
    pub frameworks: Option<Vec<String>>,
    /// How long a pinned pod may stay unbound.
    pub bind_deadline: Span,
    pub wait_for_pods_ready: Option<WaitForPodsReady>,
    pub appwrapper: AppWrapperConfig,
    pub faults: Faults,
    pub pytorch: PyTorchConfig,
    pub listen: Listen,
}

/// Charges quota for `outputs` for each unit of `input` that a pod requests.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transformation {
    pub input: String,
    /// Whether the input itself goes uncharged.
    pub replace: bool,
    /// A resource whose requested amount multiplies the input first.
    pub multiply_by: Option<String>,
    pub outputs: BTreeMap<String, Quantity>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WaitForPodsReady {
    pub timeout: Span,
    pub recovery_timeout: Option<Span>,
    /// Whether an evicted workload keeps its old place in the queue.
    pub requeue_by_creation: bool,
    pub backoff_limit: Option<u32>,
    pub backoff_base: Span,
    pub backoff_max: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AppWrapperConfig {
    /// Empty means none.
    pub default_queue_name: String,
    pub scheduler_name: Option<String>,
    pub user_rbac_admission_check: bool,
    /// What may be wrapped when the check is off, as `Kind.group`, or `Kind` for the core group.
    pub wrappable_kinds: Vec<String>,
    pub autopilot: Autopilot,
    pub policy: Policy,
    pub grace_maximum: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Autopilot {
    pub inject_affinities: bool,
    pub monitor_nodes: bool,
    /// For each resource, the node labels that say it is unwell.
    pub resources: BTreeMap<String, Vec<HealthLabel>>,
    pub prefer_no_schedule_weight: i32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HealthLabel {
    pub key: String,
    pub value: String,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Faults {
    /// Unset, pods are forced off a lost node only where no second copy could write.
    pub force_delete_on_lost_nodes: Option<bool>,
    /// How long ranks may run on after their master has succeeded. Unset is until they end.
    pub success_grace: Option<Span>,
    pub keep_logs: bool,
    pub log_tail_lines: u32,
    pub set_aside: SetAside,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SetAside {
    /// How many different jobs must fail first on a node. 0 is off.
    pub after_jobs: u32,
    pub within: Span,
    pub duration: Span,
    pub max_percent: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PyTorchConfig {
    pub reconciler: bool,
    /// `None` leaves the init container out.
    pub init_container_image: Option<String>,
    pub init_container_max_tries: u32,
}

/// Addresses from a Kueue file, as `HOST:PORT` or `:PORT`. Flags win over them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listen {
    pub metrics: Option<String>,
    pub health: Option<String>,
    pub webhook: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        let scheduler = Settings::default();
        let not_the_system = LabelSelectorRequirement {
            key: "kubernetes.io/metadata.name".into(),
            operator: "NotIn".into(),
            values: Some(vec!["kube-system".into()]),
        };
        Self {
            default_placement: scheduler.default_placement,
            fair_sharing: scheduler.fair_sharing,
            fair_min_runtime: scheduler.fair_min_runtime,
            claim_timeout: scheduler.claim_timeout,
            admission_fair_sharing: scheduler.usage_decay,
            manage_jobs_without_queue_name: false,
            managed_namespaces: LabelSelector {
                match_expressions: Some(vec![not_the_system]),
                match_labels: None,
            },
            excluded_resource_prefixes: Vec::new(),
            transformations: Vec::new(),
            frameworks: None,
            bind_deadline: Span::seconds(60),
            wait_for_pods_ready: None,
            appwrapper: AppWrapperConfig::default(),
            faults: Faults {
                force_delete_on_lost_nodes: None,
                success_grace: None,
                keep_logs: true,
                log_tail_lines: 100,
                set_aside: SetAside {
                    after_jobs: 3,
                    within: Span::hours(1),
                    duration: Span::hours(1),
                    max_percent: 10,
                },
            },
            pytorch: PyTorchConfig {
                reconciler: true,
                init_container_image: Some("alpine:3.23".into()),
                init_container_max_tries: 100,
            },
            listen: Listen::default(),
        }
    }
}

impl Default for WaitForPodsReady {
    fn default() -> Self {
        Self {
            timeout: Span::minutes(30),
            recovery_timeout: Some(Span::minutes(30)),
            requeue_by_creation: false,
            backoff_limit: None,
            backoff_base: Span::seconds(60),
            backoff_max: Span::hours(1),
        }
    }
}

const WRAPPABLE_KINDS: [&str; 14] = [
    "Pod",
    "Service",
    "ConfigMap",
    "Job.batch",
    "Deployment.apps",
    "StatefulSet.apps",
    "PyTorchJob.kubeflow.org",
    "TFJob.kubeflow.org",
    "MPIJob.kubeflow.org",
    "JobSet.jobset.x-k8s.io",
    "RayCluster.ray.io",
    "RayJob.ray.io",
    "PodGroup.scheduling.x-k8s.io",
    "PodGroup.scheduling.sigs.k8s.io",
];

impl Default for AppWrapperConfig {
    fn default() -> Self {
        let gpu = [
            ("WARN", Effect::PreferNoSchedule),
            ("TESTING", Effect::NoSchedule),
            ("EVICT", Effect::NoExecute),
        ]
        .map(|(value, effect)| HealthLabel {
            key: names::GPU_HEALTH.into(),
            value: value.into(),
            effect,
        });
        Self {
            default_queue_name: "default-queue".into(),
            scheduler_name: None,
            user_rbac_admission_check: true,
            wrappable_kinds: WRAPPABLE_KINDS.map(String::from).to_vec(),
            autopilot: Autopilot {
                inject_affinities: true,
                monitor_nodes: true,
                resources: [("nvidia.com/gpu".to_owned(), gpu.to_vec())].into(),
                prefer_no_schedule_weight: 50,
            },
            policy: Policy::default(),
            grace_maximum: Span::hours(24),
        }
    }
}

#[cfg(test)]
mod tests;
