//! Kubeflow's training jobs, which all have a pod template for each role and the same status.

use serde_json::Value;

use super::field::{self, Field};
use super::{
    Adapter, Completion, Coupling, Inferred, Report, Traits, number, outlive_the_verdict, unsuspend,
};
use crate::jobs::pytorch::{JOB_NAME, REPLICA_TYPE};

/// The kind, and the field of its spec that has the roles.
pub struct Training(pub &'static str, pub &'static str);

impl Adapter for Training {
    fn name(&self) -> (&'static str, &'static str) {
        ("kubeflow.org", self.0)
    }

    /// Roles come in rank order: alphabetical, but for TensorFlow's evaluator.
    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String> {
        let roles = Field::spec(object).get(self.1);
        let mut names: Vec<&String> =
            roles.value.as_object().into_iter().flat_map(|all| all.keys()).collect();
        names.sort_by_key(|role| (*role == "Evaluator", *role));
        let launches_late = object["spec"]["launcherCreationPolicy"] == "WaitForWorkersReady";
        let role = |role: &String| {
            let labels = [(JOB_NAME, field::name(object)), (REPLICA_TYPE, &role.to_lowercase())];
            let spec = roles.get(role);
            let replicas = spec.count("replicas")?.unwrap_or(1);
            let late = if launches_late && role == "Launcher" { replicas } else { 0 };
            Ok(Inferred { late, ..spec.pod_set(replicas, labels) })
        };
        names.into_iter().map(role).collect()
    }

    fn traits(&self, object: &Value) -> Traits {
        let spec = &object["spec"];
        let has = |role: &str| spec[self.1][role].is_object() && spec[self.1][role]["replicas"] != 0;
        let (coupling, completion) = if let Some(policy) = spec.get("elasticPolicy").filter(|p| p.is_object())
        {
            let fewest =
                number(&policy["minReplicas"]).or(number(&policy["maxReplicas"])).unwrap_or(u32::MAX);
            let completion = if has("Master") { Completion::Reported } else { Completion::After(1) };
            (Coupling::Elastic { fewest }, completion)
        } else if has("PS") {
            (Coupling::Independent, Completion::Reported)
        } else if has("Launcher") {
            // Its workers only wait for the launcher's commands.
            (Coupling::Gang, Completion::Reported)
        } else {
            (Coupling::Gang, Completion::EveryRank)
        };
        Traits { coupling, completion }
    }

    fn report(&self, status: &Value) -> Report {
        let roles = status["replicaStatuses"].as_object().into_iter().flat_map(|roles| roles.values());
        Report {
            succeeded_pods: Some(
                roles.filter_map(|role| number(&role["succeeded"])).fold(0, u32::saturating_add),
            ),
            ..Report::from_conditions(status, &["Succeeded"], &["Failed"])
        }
    }

    fn wrap(&self, object: &mut Value) {
        unsuspend(object, "/spec/runPolicy/suspend");
        outlive_the_verdict(object, "/spec/runPolicy/ttlSecondsAfterFinished");
    }
}
