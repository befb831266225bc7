//! Kubeflow's PyTorchJob. Its defaults are applied where it is read, and never stored.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};

use super::record::{kind, records};
use super::{Json, Quantity};

kind! {
    /// A distributed PyTorch training job.
    pub struct PyTorchJob("kubeflow.org", "v1", "pytorchjobs", NamespaceResourceScope) {
        pub spec: PyTorchJobSpec,
        pub status: Option<JobStatus>,
    }
}

records! {
    #[schemars(extend("required" = ["pytorchReplicaSpecs"]))]
    pub struct PyTorchJobSpec {
        /// The keys are Master and Worker.
        pub pytorch_replica_specs: BTreeMap<String, ReplicaSpec>,
        // Kubeflow's SDK cannot read a job without it, so it is always stored.
        #[schemars(extend("default" = {}))]
        pub run_policy: RunPolicy,
        pub elastic_policy: Option<ElasticPolicy>,
        /// A number, auto, cpu or gpu. Absent means auto.
        pub nproc_per_node: Option<String>,
    }

    pub struct ReplicaSpec {
        /// Absent means 1.
        pub replicas: Option<i32>,
        /// Always, OnFailure, Never or ExitCode. Absent means OnFailure.
        pub restart_policy: Option<String>,
        pub template: Json,
    }

    pub struct RunPolicy {
        /// The pods to delete when the job ends: None, Running or All. Absent means None.
        pub clean_pod_policy: Option<String>,
        pub ttl_seconds_after_finished: Option<i32>,
        pub active_deadline_seconds: Option<i64>,
        /// How many container restarts and recreated pods are allowed. Absent means no limit.
        pub backoff_limit: Option<i32>,
        pub scheduling_policy: Option<SchedulingPolicy>,
        #[schemars(extend("default" = false))]
        pub suspend: Option<bool>,
        pub managed_by: Option<String>,
    }

    /// Only priorityClass is acted on.
    pub struct SchedulingPolicy {
        pub min_available: Option<i32>,
        pub queue: Option<String>,
        pub min_resources: BTreeMap<String, Quantity>,
        pub priority_class: Option<String>,
        pub schedule_timeout_seconds: Option<i32>,
    }

    pub struct ElasticPolicy {
        pub min_replicas: Option<i32>,
        pub max_replicas: Option<i32>,
        pub rdzv_backend: Option<String>,
        pub rdzv_port: Option<i32>,
        pub rdzv_host: Option<String>,
        pub rdzv_id: Option<String>,
        pub rdzv_conf: Vec<RdzvConf>,
        pub standalone: Option<bool>,
        /// Deprecated in favour of spec.nprocPerNode.
        pub n_proc_per_node: Option<i32>,
        pub max_restarts: Option<i32>,
        /// The metrics of a HorizontalPodAutoscaler for the workers.
        pub metrics: Vec<Json>,
    }

    pub struct RdzvConf {
        pub key: Option<String>,
        pub value: Option<String>,
    }

    pub struct JobStatus {
        pub conditions: Vec<JobCondition>,
        pub replica_statuses: BTreeMap<String, ReplicaStatus>,
        pub start_time: Option<Time>,
        pub completion_time: Option<Time>,
        pub last_reconcile_time: Option<Time>,
        /// How many failed pods were made again. They count against backoffLimit.
        pub recreated_pods: Option<u32>,
        /// The container restarts of those pods, which count too.
        pub past_restarts: Option<u32>,
        /// The UIDs of pods that are being removed: failed and counted, or scaled away.
        pub counted_pods: Vec<String>,
        /// How many times in a row pods have failed soon after they were made again.
        pub failures_in_a_row: Option<u32>,
        /// No pod is made again before this time.
        pub retry_time: Option<Time>,
        /// It failed by its deadline or its backoffLimit, so every pod is deleted whatever cleanPodPolicy says.
        pub cut_short: Option<bool>,
        /// The generation for which the autoscaler was last applied.
        pub autoscaler_generation: Option<i64>,
    }

    #[schemars(extend("required" = ["type", "status"]))]
    pub struct JobCondition {
        #[serde(rename = "type")]
        pub type_: String,
        pub status: String,
        pub reason: Option<String>,
        pub message: Option<String>,
        pub last_update_time: Option<Time>,
        pub last_transition_time: Option<Time>,
    }

    pub struct ReplicaStatus {
        pub active: Option<i32>,
        pub succeeded: Option<i32>,
        pub failed: Option<i32>,
        /// The replicas that have succeeded, such as 0-3,7. Their pods are not made again.
        pub completed_indexes: Option<String>,
        pub label_selector: Option<LabelSelector>,
        pub selector: Option<String>,
    }
}
