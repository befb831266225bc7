//! KubeRay's cluster, and its job, which has a cluster of its own. Ray goes on when it loses a worker.

use serde_json::{Value, json};

use super::field::{self, Field};
use super::{Adapter, Completion, Inferred, Report, Traits, text, time, unsuspend};
use crate::jobs::Outcome;
use crate::jobs::template::list;

pub struct RayCluster;
pub struct RayJob;

fn cluster_pod_sets(spec: &Field, name: &str) -> Result<Vec<Inferred>, String> {
    let labels = |role| [("ray.io/cluster", name), ("ray.io/node-type", role)];
    let mut sets = vec![spec.get("headGroupSpec").pod_set(1, labels("head"))];
    for group in spec.get("workerGroupSpecs").items() {
        let replicas = group.count("replicas")?.unwrap_or(1).max(group.count("minReplicas")?.unwrap_or(0));
        if spec.value["enableInTreeAutoscaling"] == true
            && group.count("maxReplicas")?.is_none_or(|most| most > replicas)
        {
            let advice = format!("set it to {replicas}, or turn enableInTreeAutoscaling off");
            return Err(format!(
                "{}.maxReplicas: the group could grow past what is admitted; {advice}",
                group.path
            ));
        }
        let pods = replicas.saturating_mul(group.count("numOfHosts")?.unwrap_or(1).max(1));
        let late = if group.value["suspend"] == true { pods } else { 0 };
        sets.push(Inferred { late, ..group.pod_set(pods, labels("worker")) });
    }
    Ok(sets)
}

fn add_autoscaler(template: &mut Value, cluster: &Value, set: &Inferred) {
    if set.path.ends_with("headGroupSpec.template") && cluster["enableInTreeAutoscaling"] == true {
        let usual = json!({"requests": {"cpu": "500m", "memory": "512Mi"}});
        let resources = cluster["autoscalerOptions"].get("resources").unwrap_or(&usual);
        list(template, &["spec"], "containers").push(json!({"name": "autoscaler", "resources": resources}));
    }
}

impl Adapter for RayCluster {
    fn name(&self) -> (&'static str, &'static str) {
        ("ray.io", "RayCluster")
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String> {
        cluster_pod_sets(&Field::spec(object), field::name(object))
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }

    fn anticipate(&self, template: &mut Value, object: &Value, set: &Inferred) {
        add_autoscaler(template, &object["spec"], set);
    }

    fn wrap(&self, object: &mut Value) {
        unsuspend(object, "/spec/suspend");
    }
}

impl Adapter for RayJob {
    fn name(&self) -> (&'static str, &'static str) {
        ("ray.io", "RayJob")
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String> {
        let spec = Field::spec(object);
        let cluster = spec.get("rayClusterSpec");
        let mut sets = if cluster.value.is_null() { Vec::new() } else { cluster_pod_sets(&cluster, "")? };
        let submits_from_a_pod =
            spec.value["submissionMode"].as_str().is_none_or(|mode| mode == "K8sJobMode");
        if submits_from_a_pod && spec.value["submitterPodTemplate"].is_object() {
            // It is made once the cluster is ready.
            let path = spec.get("submitterPodTemplate").path;
            sets.push(Inferred { path, replicas: 1, late: 1, optional: true, ..Inferred::default() });
        }
        Ok(sets)
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits { completion: Completion::Reported, ..Traits::default() }
    }

    fn report(&self, status: &Value) -> Report {
        let succeeded = match status["jobDeploymentStatus"].as_str() {
            Some("Complete") => status["jobStatus"] == "SUCCEEDED",
            Some("Failed" | "ValidationFailed") => false,
            _ => return Report::default(),
        };
        let outcome = Some(Outcome { succeeded, message: text(&status["message"]) });
        Report { outcome, ended_at: time(&status["endTime"]), ..Report::default() }
    }

    fn anticipate(&self, template: &mut Value, object: &Value, set: &Inferred) {
        add_autoscaler(template, &object["spec"]["rayClusterSpec"], set);
    }

    fn wrap(&self, object: &mut Value) {
        unsuspend(object, "/spec/suspend");
    }
}
