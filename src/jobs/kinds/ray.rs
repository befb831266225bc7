//! KubeRay's cluster, and its job, which has a cluster of its own. Ray goes on when it loses a worker.

use serde_json::{Value, json};

use super::field::{self, Field, number, text, time};
use super::{Adapter, Completion, Context, Coupling, KindInfo, Outcome, PodSetSpec, Report, Traits};
use crate::api::config::Config;
use crate::jobs::{list, section};
use crate::validation::FieldErrors;

const CLUSTER_LABEL: &str = "ray.io/cluster";
const MANAGED_BY: Option<(&str, &str)> = Some(("spec.managedBy", "ray.io/kuberay-operator"));
const HEAD: &str = "head";

pub struct RayCluster;
pub struct RayJob;

fn cluster_pod_sets(spec: &Field, name: &str) -> Result<Vec<PodSetSpec>, String> {
    let labels = |role| [(CLUSTER_LABEL, name), ("ray.io/node-type", role)];
    let mut sets = vec![spec.get("headGroupSpec").pod_set(HEAD, 1, &labels("head"))];
    for group in spec.get("workerGroupSpecs").items() {
        let (fewest, most) = (group.count("minReplicas")?.unwrap_or(0), group.count("maxReplicas")?);
        let replicas = group.count("replicas")?.unwrap_or(1).max(fewest).min(most.unwrap_or(u32::MAX));
        let hosts = group.count("numOfHosts")?.unwrap_or(1).max(1);
        // A RayJob's autoscaler changes the cluster that the job has made, and not the job.
        let is_autoscaled = spec.value["enableInTreeAutoscaling"] == true;
        let certain = match is_autoscaled {
            _ if group.value["suspend"] == true => 0,
            true => fewest.min(replicas),
            false => replicas,
        };
        sets.push(PodSetSpec {
            late: (replicas - certain).saturating_mul(hosts),
            grows_to: is_autoscaled
                .then(|| (group.get("maxReplicas").path, most.unwrap_or(u32::MAX).saturating_mul(hosts))),
            follows_completion: certain < replicas,
            ..group.pod_set(
                &text(&group.value["groupName"]),
                replicas.saturating_mul(hosts),
                &labels("worker"),
            )
        });
    }
    Ok(sets)
}

/// KubeRay's own containers in the head pod.
fn add_sidecars(template: &mut Value, cluster: &Value, set: &PodSetSpec, submits: bool) {
    if !set.path.ends_with("headGroupSpec.template") {
        return;
    }
    let containers = list(template, &["spec"], "containers");
    if cluster["enableInTreeAutoscaling"] == true {
        let usual = json!({"requests": {"cpu": "500m", "memory": "512Mi"}});
        let resources = cluster["autoscalerOptions"].get("resources").unwrap_or(&usual);
        containers.push(json!({"name": "autoscaler", "resources": resources}));
    }
    containers.extend(submits.then(|| submitter(cluster)));
}

fn submitter(cluster: &Value) -> Value {
    json!({
        "name": "ray-job-submitter",
        "image": cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["image"],
        "resources": {"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
    })
}

impl Adapter for RayCluster {
    fn info(&self) -> &KindInfo {
        &const {
            KindInfo {
                managed_by: MANAGED_BY,
                pod_label: Some(CLUSTER_LABEL),
                // With a fault-tolerant GCS, a Job cleans up after it.
                makes_jobs: true,
                is_elastic: true,
                ..KindInfo::new("ray.io/v1", "RayCluster")
            }
        }
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        cluster_pod_sets(&Field::spec(object), field::name(object))
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }

    fn report(&self, status: &Value) -> Report {
        Report { is_running: status["state"] == "ready", ..Report::default() }
    }

    fn anticipate(&self, template: &mut Value, object: &Value, set: &PodSetSpec, _: &Config) {
        add_sidecars(template, &object["spec"], set, false);
    }
}

fn submits_from_a_pod(spec: &Value) -> bool {
    spec["submissionMode"].as_str().is_none_or(|mode| mode == "K8sJobMode")
}

impl Adapter for RayJob {
    fn info(&self) -> &KindInfo {
        &const {
            KindInfo {
                managed_by: MANAGED_BY,
                makes_jobs: true,
                is_elastic: true,
                own_pods: Some("spec.rayClusterSpec"),
                ..KindInfo::new("ray.io/v1", "RayJob")
            }
        }
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        let spec = Field::spec(object);
        let cluster = spec.get("rayClusterSpec");
        let mut sets = if cluster.value.is_null() { Vec::new() } else { cluster_pod_sets(&cluster, "")? };
        if submits_from_a_pod(spec.value) && spec.value["submitterPodTemplate"].is_object() {
            // It is made once the cluster is ready.
            let (name, path) = ("submitter".into(), spec.get("submitterPodTemplate").path);
            sets.push(PodSetSpec {
                name,
                path,
                replicas: 1,
                late: 1,
                optional: true,
                ..PodSetSpec::default()
            });
        }
        Ok(sets)
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::new(Coupling::Independent, Completion::Reported)
    }

    fn report(&self, status: &Value) -> Report {
        let state = status["jobDeploymentStatus"].as_str().unwrap_or_default();
        let outcome = matches!(state, "Complete" | "Failed" | "ValidationFailed").then(|| Outcome {
            succeeded: state == "Complete" && status["jobStatus"] == "SUCCEEDED",
            message: text(&status["message"]),
        });
        Report {
            ended_at: time(&status["endTime"]).filter(|_| outcome.is_some()),
            outcome,
            is_running: state == "Running",
            retries: number(&status["failed"]).unwrap_or(0),
            ..Report::default()
        }
    }

    fn anticipate(&self, template: &mut Value, object: &Value, set: &PodSetSpec, _: &Config) {
        let spec = &object["spec"];
        add_sidecars(template, &spec["rayClusterSpec"], set, spec["submissionMode"] == "SidecarMode");
    }

    fn complete(&self, object: &mut Value) {
        let spec = &object["spec"];
        if submits_from_a_pod(spec) && spec["submitterPodTemplate"].is_null() {
            let pod = json!({"spec": {"restartPolicy": "Never", "containers": [submitter(&spec["rayClusterSpec"])]}});
            section(object, &["spec"]).insert("submitterPodTemplate".into(), pod);
        }
    }

    fn validate(&self, _: &str, object: &Value, context: Context, errors: &mut FieldErrors) {
        let (Context::Submitted { is_queued: true, .. }, spec) = (context, &object["spec"]) else { return };
        if spec["clusterSelector"].as_object().is_some_and(|selector| !selector.is_empty()) {
            errors.refuse("spec.clusterSelector", "cannot go with rayClusterSpec in a queued RayJob");
        } else if spec["shutdownAfterJobFinishes"] != true {
            let why = "must be true in a queued RayJob, or its cluster would outlive its quota";
            errors.refuse("spec.shutdownAfterJobFinishes", why);
        }
    }
}
