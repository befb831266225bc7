//! Where the kinds that muster knows keep their pod templates, and how many pods each template makes.

use serde_json::{Value, json};

use super::pytorch;
use super::template::{items, list, set_labels};

/// A pod template of a known kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Inferred {
    pub path: String,
    pub replicas: u32,
    /// The labels that its controller gives the pods, which their anti-affinity may select.
    pub labels: Vec<(&'static str, String)>,
    /// For a JobSet, the pods of each of its Jobs.
    pub pods_per_job: Option<u32>,
}

/// A RayJob's own template for the pod that submits it. AppWrapper's controller leaves it out, so
/// declared pod sets may too.
pub const RAY_SUBMITTER: &str = "template.spec.submitterPodTemplate";

/// An object's API group and kind. A kind is the same in all of its versions.
pub fn identity(object: &Value) -> (&str, &str) {
    let version = object["apiVersion"].as_str().unwrap_or_default();
    (version.split_once('/').map_or("", |(group, _)| group), object["kind"].as_str().unwrap_or_default())
}

/// `None` for a kind that muster does not know. Errors start with a path in the component.
pub fn pod_sets(object: &Value) -> Result<Option<Vec<Inferred>>, String> {
    let spec = Part { value: &object["spec"], path: "template.spec".into() };
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    let (group, kind) = identity(object);
    Ok(Some(match (group, kind) {
        ("", "Pod") => {
            vec![Inferred { path: "template".into(), replicas: 1, labels: Vec::new(), pods_per_job: None }]
        }
        ("", "PodTemplate") => Vec::new(),
        ("", "ReplicationController") | ("apps", "Deployment" | "ReplicaSet" | "StatefulSet") => {
            vec![spec.template(spec.count("replicas")?.unwrap_or(1), [])]
        }
        ("batch", "Job") => vec![
            spec.template(job_size(&spec)?, [("job-name", name), ("batch.kubernetes.io/job-name", name)]),
        ],
        ("jobset.x-k8s.io", "JobSet") => job_set(&spec, name)?,
        ("ray.io", "RayCluster") => ray_cluster(&spec, name)?,
        ("ray.io", "RayJob") => ray_job(&spec)?,
        ("kubeflow.org", _) => match replica_specs(kind) {
            Some(key) => kubeflow(&spec.field(key), name)?,
            None => return Ok(None),
        },
        ("apps", "DaemonSet") | ("batch", "CronJob") | ("workload.codeflare.dev", "AppWrapper") => {
            return Err(format!(
                "template.kind: a nested {kind} cannot be queued, because its pods cannot be counted"
            ));
        }
        _ => return Ok(None),
    }))
}

/// Whether the kind makes pods although it may hold no pod template.
pub fn hides_its_pods(object: &Value) -> bool {
    matches!(
        identity(object),
        ("trainer.kubeflow.org", "TrainJob")
            | ("sparkoperator.k8s.io", "SparkApplication")
            | ("argoproj.io", "Workflow" | "CronWorkflow")
            | ("tekton.dev", "PipelineRun" | "TaskRun")
    )
}

/// The JSON pointer of the field that keeps a known kind from running.
pub fn suspend_field(object: &Value) -> Option<&'static str> {
    match identity(object) {
        ("batch", "Job") | ("jobset.x-k8s.io", "JobSet") | ("ray.io", "RayCluster" | "RayJob") => {
            Some("/spec/suspend")
        }
        ("kubeflow.org", kind) => replica_specs(kind).map(|_| "/spec/runPolicy/suspend"),
        _ => None,
    }
}

/// Adds to a copy of a template what its controller will add to the pods, if scheduling reads it.
pub fn anticipate(template: &mut Value, object: &Value, set: &Inferred) {
    set_labels(template, set.labels.iter().map(|(key, value)| (*key, value.as_str())));
    if identity(object) == ("apps", "StatefulSet") {
        for claim in items(&object["spec"]["volumeClaimTemplates"]) {
            list(template, &["spec"], "volumes")
                .push(json!({"name": claim["metadata"]["name"], "ephemeral": {}}));
        }
    }
    let cluster = object["spec"].get("rayClusterSpec").unwrap_or(&object["spec"]);
    if set.path.ends_with("headGroupSpec.template") && cluster["enableInTreeAutoscaling"] == true {
        let usual = json!({"requests": {"cpu": "500m", "memory": "512Mi"}});
        let resources = cluster["autoscalerOptions"].get("resources").unwrap_or(&usual);
        list(template, &["spec"], "containers").push(json!({"name": "autoscaler", "resources": resources}));
    }
}

/// Some part of an object, and its path.
struct Part<'a> {
    value: &'a Value,
    path: String,
}

impl<'a> Part<'a> {
    fn field(&self, key: &str) -> Self {
        Self { value: &self.value[key], path: format!("{}.{key}", self.path) }
    }

    fn items(&self) -> impl Iterator<Item = Part<'a>> {
        let each = items(self.value).iter().enumerate();
        each.map(|(index, value)| Part { value, path: format!("{}[{index}]", self.path) })
    }

    fn count(&self, key: &str) -> Result<Option<u32>, String> {
        let value = &self.value[key];
        match value.as_u64().filter(|count| *count <= i32::MAX as u64) {
            None if !value.is_null() => Err(format!("{}.{key}: {value} is not a number of pods", self.path)),
            count => Ok(count.map(|count| count as u32)),
        }
    }

    fn template<const N: usize>(&self, replicas: u32, labels: [(&'static str, &str); N]) -> Inferred {
        let labels = labels.into_iter().filter(|(_, value)| !value.is_empty());
        let labels = labels.map(|(key, value)| (key, value.to_owned())).collect();
        Inferred { path: format!("{}.template", self.path), replicas, labels, pods_per_job: None }
    }
}

fn job_size(spec: &Part) -> Result<u32, String> {
    Ok(spec.count("parallelism")?.unwrap_or(1).min(spec.count("completions")?.unwrap_or(u32::MAX)))
}

fn job_set(spec: &Part, name: &str) -> Result<Vec<Inferred>, String> {
    let replicated = |jobs: Part| {
        let job = jobs.field("template").field("spec");
        let (size, own_name) = (job_size(&job)?, jobs.value["name"].as_str().unwrap_or_default());
        let labels =
            [("jobset.sigs.k8s.io/jobset-name", name), ("jobset.sigs.k8s.io/replicatedjob-name", own_name)];
        let replicas = size.saturating_mul(jobs.count("replicas")?.unwrap_or(1));
        Ok(Inferred { pods_per_job: Some(size), ..job.template(replicas, labels) })
    };
    spec.field("replicatedJobs").items().map(replicated).collect()
}

fn ray_cluster(spec: &Part, name: &str) -> Result<Vec<Inferred>, String> {
    let labels = |role| [("ray.io/cluster", name), ("ray.io/node-type", role)];
    let mut sets = vec![spec.field("headGroupSpec").template(1, labels("head"))];
    for group in spec.field("workerGroupSpecs").items() {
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
        let hosts = group.count("numOfHosts")?.unwrap_or(1).max(1);
        sets.push(group.template(replicas.saturating_mul(hosts), labels("worker")));
    }
    Ok(sets)
}

fn ray_job(spec: &Part) -> Result<Vec<Inferred>, String> {
    let cluster = spec.field("rayClusterSpec");
    let mut sets = if cluster.value.is_null() { Vec::new() } else { ray_cluster(&cluster, "")? };
    let submits_from_a_pod = spec.value["submissionMode"].as_str().is_none_or(|mode| mode == "K8sJobMode");
    if submits_from_a_pod && spec.value["submitterPodTemplate"].is_object() {
        sets.push(Inferred { path: RAY_SUBMITTER.into(), ..spec.template(1, []) });
    }
    Ok(sets)
}

fn replica_specs(kind: &str) -> Option<&'static str> {
    Some(match kind {
        "PyTorchJob" => "pytorchReplicaSpecs",
        "TFJob" => "tfReplicaSpecs",
        "MPIJob" => "mpiReplicaSpecs",
        "XGBoostJob" => "xgbReplicaSpecs",
        "PaddleJob" => "paddleReplicaSpecs",
        "JAXJob" => "jaxReplicaSpecs",
        _ => return None,
    })
}

/// Roles come in rank order: alphabetical, but for TensorFlow's evaluator.
fn kubeflow(roles: &Part, name: &str) -> Result<Vec<Inferred>, String> {
    let mut names: Vec<&String> =
        roles.value.as_object().into_iter().flat_map(|roles| roles.keys()).collect();
    names.sort_by_key(|role| (*role == "Evaluator", *role));
    let role = |role: &String| {
        let labels = [(pytorch::JOB_NAME, name), (pytorch::REPLICA_TYPE, &role.to_lowercase())];
        let spec = roles.field(role);
        Ok(spec.template(spec.count("replicas")?.unwrap_or(1), labels))
    };
    names.into_iter().map(role).collect()
}
