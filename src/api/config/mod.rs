//! muster's settings, resolved: whichever files they came from, every one has a value here.

mod document;
mod read;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::policy::Policy;
use super::record::or_default;
use super::{Quantity, names};
use crate::model::{Effect, FairStrategy, PlacementMode, Settings, Span, UsageDecay};

/// Declares structs whose fields have their defaults beside them.
macro_rules! sections {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident { $($(#[$field_meta:meta])* pub $field:ident: $type:ty $(= $default:expr)?,)* }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name { $($(#[$field_meta])* pub $field: $type,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: or_default!($($default)?),)* }
            }
        }
    )*};
}

sections! {
    pub struct Config {
        pub default_placement: PlacementMode = Settings::default().default_placement,
        /// `Some` turns fair sharing on, with these preemption strategies in order.
        pub fair_sharing: Option<Vec<FairStrategy>> = Settings::default().fair_sharing,
        pub fair_min_runtime: Span = Settings::default().fair_min_runtime,
        pub nomination_timeout: Span = Settings::default().nomination_timeout,
        pub admission_fair_sharing: UsageDecay = Settings::default().usage_decay,
        pub manage_jobs_without_queue_name: bool,
        /// Jobs elsewhere are never queued, whatever their labels.
        pub managed_namespaces: LabelSelector = all_but_kube_system(),
        pub excluded_resource_prefixes: Vec<String>,
        pub transformations: Vec<Transformation>,
        /// By DeviceClass.
        pub device_class_mappings: BTreeMap<String, DeviceClassMapping>,
        /// The kinds that are queued bare. `None` is all that can be.
        pub frameworks: Option<Vec<String>>,
        /// How long a pinned pod may stay unbound.
        pub bind_deadline: Span = Span::seconds(60),
        pub wait_for_pods_ready: Option<WaitForPodsReady>,
        pub appwrapper: AppWrapperConfig,
        pub autoscaling: Autoscaling,
        pub faults: Faults,
        pub history: History,
        pub multi_kueue: MultiKueue,
        pub pytorch: PyTorchConfig,
        pub listen: Listen,
    }

    /// Charges quota for `outputs` for each unit of `input` that a pod requests.
    pub struct Transformation {
        pub input: String,
        /// Whether the input itself goes uncharged.
        pub replace: bool,
        /// A resource whose requested amount multiplies the input first.
        pub multiply_by: Option<String>,
        pub outputs: BTreeMap<String, Quantity>,
    }

    pub struct DeviceClassMapping {
        /// What quota calls the devices.
        pub resource: String,
        /// It is to be charged by counters or capacity, which muster does not do.
        pub has_sources: bool,
    }

    pub struct WaitForPodsReady {
        pub timeout: Span = Span::minutes(30),
        pub recovery_timeout: Option<Span> = Some(Span::minutes(30)),
        /// Whether nothing is admitted while an admitted workload is not ready.
        pub blocks_admission: bool,
        /// Whether an evicted workload keeps its old place in the queue.
        pub requeue_by_creation: bool,
        pub backoff_limit: Option<u32>,
        pub backoff_base: Span = Span::seconds(60),
        pub backoff_max: Span = Span::hours(1),
    }

    pub struct AppWrapperConfig {
        /// Empty means none.
        pub default_queue_name: String = "default-queue".into(),
        pub scheduler_name: Option<String>,
        pub user_rbac_admission_check: bool = true,
        /// What may be wrapped when the check is off, as `Kind.group`, or `Kind` for the core group.
        pub wrappable_kinds: Vec<String> = WRAPPABLE_KINDS.map(String::from).into(),
        pub autopilot: Autopilot,
        pub policy: Policy,
        pub grace_maximum: Span = Span::hours(24),
    }

    pub struct Autopilot {
        pub inject_affinities: bool = true,
        pub monitor_nodes: bool = true,
        /// For each resource, the node labels that say it is unwell.
        pub resources: BTreeMap<String, Vec<HealthLabel>> = [("nvidia.com/gpu".into(), gpu_health())].into(),
        pub prefer_no_schedule_weight: i32 = 50,
    }

    pub struct Autoscaling {
        /// How long a gang waits for new nodes. Cluster Autoscaler gives a node as long.
        pub timeout: Span = Span::minutes(15),
        /// That of placeholder pods.
        pub image: String = "registry.k8s.io/pause:3.10".into(),
    }

    pub struct Faults {
        /// Unset, pods are forced off a lost node only where no second copy could write.
        pub force_delete_on_lost_nodes: Option<bool>,
        /// How long ranks may run on after their master has succeeded. Unset is until they end.
        pub success_grace: Option<Span>,
        pub keep_logs: bool = true,
        pub log_tail_lines: u32 = 100,
        pub set_aside: SetAside,
    }

    pub struct SetAside {
        /// How many different jobs must fail first on a node. 0 is off.
        pub after_jobs: u32 = 3,
        pub within: Span = Span::hours(1),
        pub duration: Span = Span::hours(1),
        pub max_percent: u32 = 10,
    }

    pub struct History {
        pub is_kept: bool = true,
        /// Zero is for ever. The default reaches back to the same month of last year.
        pub retention: Span = Span::days(400),
    }

    pub struct MultiKueue {
        /// muster's own, which has the kubeconfigs. No file sets it.
        pub namespace: String = super::crds::DEFAULT_NAMESPACE.into(),
        /// Tells this manager's objects in a worker from another's.
        pub origin: String = "multikueue".into(),
        pub dispatcher: Dispatcher,
        /// How many more clusters the incremental dispatcher tries at a time.
        pub step_size: usize = 3,
        /// After this, a job that has opted in leaves its unreachable cluster.
        pub worker_lost_timeout: Span = Span::minutes(15),
        /// How long a job that has ended stays in its cluster, with its logs.
        pub keep_finished: Span,
    }

    pub struct PyTorchConfig {
        pub reconciler: bool = true,
        /// `None` leaves the init container out.
        pub init_container_image: Option<String> = Some("alpine:3.23".into()),
        pub init_container_max_tries: u32 = 100,
    }

    /// Addresses from a Kueue file, as `HOST:PORT` or `:PORT`. Flags win over them.
    pub struct Listen {
        pub metrics: Option<String>,
        pub health: Option<String>,
        pub webhook: Option<String>,
    }
}

/// Who nominates the clusters to which a Workload is offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dispatcher {
    #[default]
    AllAtOnce,
    Incremental,
    External,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HealthLabel {
    pub key: String,
    pub value: String,
    pub effect: Effect,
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

fn all_but_kube_system() -> LabelSelector {
    let (key, values) = ("kubernetes.io/metadata.name".into(), Some(vec!["kube-system".into()]));
    let test = LabelSelectorRequirement { key, operator: "NotIn".into(), values };
    LabelSelector { match_expressions: Some(vec![test]), match_labels: None }
}

fn gpu_health() -> Vec<HealthLabel> {
    [("WARN", Effect::PreferNoSchedule), ("TESTING", Effect::NoSchedule), ("EVICT", Effect::NoExecute)]
        .map(|(value, effect)| HealthLabel { key: names::GPU_HEALTH.into(), value: value.into(), effect })
        .into()
}

#[cfg(test)]
mod tests;
