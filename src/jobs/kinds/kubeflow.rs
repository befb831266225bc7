//! Kubeflow's training jobs, which all have a pod template for each role and the same status.

use serde_json::Value;

use super::field::{self, Field, number};
use super::report::holding;
use super::{Adapter, Completion, Context, Coupling, Hold, KindInfo, PodSetSpec, Report, Scaling, Traits};
use crate::validation::FieldErrors;

pub const JOB_NAME: &str = "training.kubeflow.org/job-name";
pub const REPLICA_TYPE: &str = "training.kubeflow.org/replica-type";

pub static TF_JOB: Training = Training::new("TFJob", "tfReplicaSpecs");
pub static XGBOOST_JOB: Training = Training::new("XGBoostJob", "xgbReplicaSpecs");
pub static PADDLE_JOB: Training = Training::new("PaddleJob", "paddleReplicaSpecs");
pub static JAX_JOB: Training = Training::new("JAXJob", "jaxReplicaSpecs");
/// The MPI operator's. The training operator has an older kind of the same name.
pub static MPI_JOB: Training = Training {
    info: KindInfo {
        api_version: "kubeflow.org/v2beta1",
        managed_by: Some(("spec.runPolicy.managedBy", "kubeflow.org/mpi-operator")),
        makes_jobs: true,
        ..Training::new("MPIJob", "").info
    },
    roles: "mpiReplicaSpecs",
};

pub struct Training {
    pub info: KindInfo,
    /// The field of its spec that has the roles.
    pub roles: &'static str,
}

impl Training {
    pub const fn new(kind: &'static str, roles: &'static str) -> Self {
        let info = KindInfo {
            hold: Hold::Suspend("spec.runPolicy.suspend"),
            managed_by: Some(("spec.runPolicy.managedBy", "kubeflow.org/training-operator")),
            pod_label: Some(JOB_NAME),
            ttl: Some("spec.runPolicy.ttlSecondsAfterFinished"),
            ..KindInfo::new("kubeflow.org/v1", kind)
        };
        Self { info, roles }
    }
}

impl Adapter for Training {
    fn info(&self) -> &KindInfo {
        &self.info
    }

    /// Roles come in rank order: alphabetical, but for TensorFlow's evaluator.
    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        let roles = Field::spec(object).get(self.roles);
        let mut names: Vec<&String> =
            roles.value.as_object().into_iter().flat_map(|all| all.keys()).collect();
        names.sort_by_key(|role| (*role == "Evaluator", *role));
        let launches_late = object["spec"]["launcherCreationPolicy"] == "WaitForWorkersReady";
        let is_elastic = object["spec"]["elasticPolicy"].is_object();
        let role = |role: &String| {
            let labels = [(JOB_NAME, field::name(object)), (REPLICA_TYPE, &role.to_lowercase())];
            let spec = roles.get(role);
            let is_mpi_worker = role == "Worker" && object["apiVersion"] == MPI_JOB.info.api_version;
            let replicas = spec.count("replicas")?.unwrap_or((!is_mpi_worker).into());
            Ok(PodSetSpec {
                late: if launches_late && role == "Launcher" { replicas } else { 0 },
                // Before 0.8, the MPI operator makes the launcher's Job while the job still waits.
                may_miss_admission: role == "Launcher",
                // An MPI launcher may count as the first worker.
                first_index: (!is_mpi_worker).then_some(0),
                scaling: if is_elastic && role == "Worker" { Scaling::Elastic } else { Scaling::Fixed },
                ..spec.pod_set(role, replicas, &labels)
            })
        };
        names.into_iter().map(role).collect()
    }

    fn traits(&self, object: &Value) -> Traits {
        let spec = &object["spec"];
        let has = |role: &str| spec[self.roles][role].is_object() && spec[self.roles][role]["replicas"] != 0;
        if let Some(policy) = spec.get("elasticPolicy").filter(|policy| policy.is_object()) {
            let fewest =
                number(&policy["minReplicas"]).or(number(&policy["maxReplicas"])).unwrap_or(u32::MAX);
            let completion = if has("Master") { Completion::Reported } else { Completion::After(1) };
            Traits::new(Coupling::Elastic { fewest }, completion)
        } else if has("PS") {
            Traits::new(Coupling::Independent, Completion::Reported)
        } else if has("Launcher") {
            // Its workers only wait for the launcher's commands.
            Traits::new(Coupling::Gang, Completion::Reported)
        } else {
            Traits::new(Coupling::Gang, Completion::EveryRank)
        }
    }

    fn report(&self, status: &Value) -> Report {
        let roles = &status["replicaStatuses"];
        let succeeded =
            roles.as_object().into_iter().flatten().filter_map(|(_, role)| number(&role["succeeded"]));
        let has = |role: &str, state: &str| number(&roles[role][state]) > Some(0);
        Report {
            succeeded_pods: Some(succeeded.fold(0, u32::saturating_add)),
            is_running: holding(status, &["Running"]).is_some(),
            retries: number(&status["recreatedPods"]).unwrap_or(0),
            has_stragglers: has("Master", "succeeded") && has("Worker", "active"),
            ..Report::from_conditions(status, &["Succeeded"], &["Failed"])
        }
    }

    fn validate(&self, _: &str, object: &Value, context: Context, errors: &mut FieldErrors) {
        let (wanted, given) = (self.info.api_version, &object["apiVersion"]);
        if matches!(context, Context::Submitted { is_queued: true, .. }) && given != wanted {
            errors.refuse("apiVersion", format!("{given} is queued only inside an AppWrapper; use {wanted}"));
        }
    }

    fn priority_class(&self, object: &Value) -> Option<String> {
        object["spec"]["runPolicy"]["schedulingPolicy"]["priorityClass"].as_str().map(String::from)
    }
}
