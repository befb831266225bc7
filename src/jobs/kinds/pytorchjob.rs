//! A PyTorchJob: a Kubeflow training job whose operator is muster, so that nothing else validates it
//! or adds to its pods.

use serde_json::{Value, json};

use super::kubeflow::Training;
pub use super::kubeflow::{JOB_NAME, REPLICA_TYPE};
use super::{Adapter, Context, KindInfo, Origin, PodSetSpec, Report, Traits};
use crate::api::config::Config;
use crate::api::names::INIT_CONTAINER;
use crate::api::pytorchjob::{self as api, ElasticPolicy, PyTorchJobSpec, ReplicaSpec, RunPolicy};
use crate::jobs::job::{self, Object};
use crate::jobs::{items, list};
use crate::validation::pod::{self, MAX_PODS, Use};
use crate::validation::{FieldErrors, join, syntax};

pub const MASTER: &str = "Master";
pub const WORKER: &str = "Worker";
pub const CONTAINER: &str = "pytorch";

const PORT_NAME: &str = "pytorchjob-port";
const DEFAULT_PORT: u64 = 23456;

const TRAINING: Training = Training::new("PyTorchJob", "pytorchReplicaSpecs");
pub static INFO: KindInfo = KindInfo { origin: Origin::Muster, ..TRAINING.info };

pub struct PyTorchJob;

impl Adapter for PyTorchJob {
    fn info(&self) -> &KindInfo {
        &INFO
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        TRAINING.pod_sets(object)
    }

    fn traits(&self, object: &Value) -> Traits {
        TRAINING.traits(object)
    }

    fn report(&self, status: &Value) -> Report {
        TRAINING.report(status)
    }

    fn anticipate(&self, template: &mut Value, object: &Value, set: &PodSetSpec, config: &Config) {
        ensure_port(template);
        if set.name == "worker" && object["spec"][TRAINING.roles][MASTER].is_object() {
            wait_for_master(template, "", config);
        }
    }

    fn validate(&self, path: &str, object: &Value, context: Context, errors: &mut FieldErrors) {
        check(path, object, errors);
        // An AppWrapper checks the pods of all its components.
        for set in self.pod_sets(object).iter().flatten().filter(|_| !matches!(context, Context::Component)) {
            if let Some(template) = object.pointer(&set.pointer()) {
                pod::check(&set.path, template, Use::Run, errors);
            }
        }
    }

    fn validate_update(&self, job: &Value, old: &Value, errors: &mut FieldErrors) {
        errors.immutable("spec.runPolicy.managedBy", job, old, "");
        if [job, old]
            .iter()
            .all(|object| object["spec"]["runPolicy"]["schedulingPolicy"]["queue"].is_string())
        {
            errors.immutable("spec.runPolicy.schedulingPolicy.queue", job, old, "");
        }
    }

    fn priority_class(&self, object: &Value) -> Option<String> {
        TRAINING.priority_class(object)
    }

    fn parse(&self, text: &str) -> serde_json::Result<Box<dyn Object>> {
        job::parse::<api::PyTorchJob>(text)
    }
}

/// Gives the main container the rendezvous port if it has none, and returns that port.
pub fn ensure_port(template: &mut Value) -> u64 {
    let mut containers = list(template, &["spec"], "containers").iter_mut();
    let Some(main) = containers.find(|container| container["name"] == CONTAINER) else {
        return DEFAULT_PORT;
    };
    if let Some(own) = items(&main["ports"]).iter().find(|port| port["name"] == PORT_NAME) {
        return own["containerPort"].as_u64().unwrap_or(DEFAULT_PORT);
    }
    // On the host's network, the API server refuses a pod that lists a port twice.
    if !items(&main["ports"]).iter().any(|port| port["containerPort"] == DEFAULT_PORT) {
        list(main, &[], "ports").push(json!({"name": PORT_NAME, "containerPort": DEFAULT_PORT}));
    }
    DEFAULT_PORT
}

/// Adds the init container with which a worker waits until the master's name resolves.
pub fn wait_for_master(template: &mut Value, master: &str, config: &Config) {
    let Some(image) = &config.pytorch.init_container_image else { return };
    let security = security_context(&template["spec"]);
    let containers = list(template, &["spec"], "initContainers");
    if containers.iter().any(|own| own["name"] == INIT_CONTAINER) {
        return;
    }
    // The job's name is a DNS label, so it is safe in a script. The exit code of nslookup is no use:
    // in recent BusyBox it is 1 unless the name exists under every search domain.
    let script = format!(
        "left={}; until nslookup {master} | grep ^Name:; do left=$((left - 1)); [ $left -gt 0 ] || exit 1; sleep 2; done",
        config.pytorch.init_container_max_tries
    );
    containers.push(json!({
        "name": INIT_CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", script],
        "securityContext": security,
        "resources": {"requests": {"cpu": "50m", "memory": "10Mi"}, "limits": {"cpu": "100m", "memory": "20Mi"}},
    }));
}

/// Meets the `restricted` standard whenever the job's own containers do. It asks for no more than
/// they have, because a policy may refuse a user or a profile that the job did not choose.
fn security_context(pod: &Value) -> Value {
    /// `nobody`. The image's own user is root, whom a kubelet refuses under `runAsNonRoot`.
    const NOBODY: u32 = 65_534;
    let main = items(&pod["containers"]).iter().find(|container| container["name"] == CONTAINER);
    let mut context = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    for key in ["runAsNonRoot", "runAsUser", "seccompProfile"] {
        if let Some(own) = main.map(|main| &main["securityContext"][key]).filter(|own| !own.is_null()) {
            context[key] = own.clone();
        }
    }
    let effective = |key: &str| context.get(key).unwrap_or(&pod["securityContext"][key]);
    if effective("runAsNonRoot") == true && effective("runAsUser").is_null() {
        context["runAsUser"] = NOBODY.into();
    }
    context
}

/// `path` leads to the job, and is empty unless it is wrapped.
fn check(path: &str, job: &Value, errors: &mut FieldErrors) {
    let spec_path = join(path, "spec");
    let Some(spec) = errors.read_noting_unknown::<PyTorchJobSpec>(&spec_path, &job["spec"]) else { return };
    let roles_path = format!("{spec_path}.pytorchReplicaSpecs");
    if spec.pytorch_replica_specs.is_empty() {
        errors.refuse(&roles_path, "needs a Master, a Worker or both");
    }
    for (role, replica) in &spec.pytorch_replica_specs {
        if errors.require(&roles_path, syntax::one_of(role, &[MASTER, WORKER])).is_some() {
            let template = &job["spec"]["pytorchReplicaSpecs"][role]["template"];
            check_role(&format!("{roles_path}.{role}"), role, replica, template, errors);
        }
    }
    errors.require(join(path, "metadata.name"), check_name(&syntax::name_of(job), &spec));
    check_run_policy(&format!("{spec_path}.runPolicy"), &spec.run_policy, errors);
    if let Some(elastic) = &spec.elastic_policy {
        check_elastic(&format!("{spec_path}.elasticPolicy"), elastic, &spec, errors);
    }
    let is_valid = |text: &&str| {
        matches!(*text, "auto" | "cpu" | "gpu" | "xpu") || text.parse::<u32>().is_ok_and(|n| n > 0)
    };
    if let Some(text) = spec.nproc_per_node.as_deref().filter(|text| !is_valid(text)) {
        errors.refuse(
            format!("{spec_path}.nprocPerNode"),
            format!("{text:?} is not auto, cpu, gpu or a number from 1"),
        );
    }
}

/// Each pod has a Service of its own name, and that is the stricter of the two.
fn check_name(name: &str, spec: &PyTorchJobSpec) -> Result<(), String> {
    syntax::service_name(name)?;
    let elastic_most =
        spec.elastic_policy.as_ref().and_then(|elastic| elastic.max_replicas.or(elastic.min_replicas));
    let workers =
        spec.pytorch_replica_specs.get(WORKER).map(|workers| workers.replicas.max(elastic_most).unwrap_or(1));
    let suffix = workers.map_or("-master-0".to_owned(), |count| format!("-worker-{}", count.max(1) - 1));
    match 63 - suffix.len() {
        most if name.len() > most => Err(format!(
            "{name:?} has {} characters, and {most} is the most, since its pods and Services are named NAME{suffix}",
            name.len()
        )),
        _ => Ok(()),
    }
}

fn check_role(path: &str, role: &str, replica: &ReplicaSpec, template: &Value, errors: &mut FieldErrors) {
    let replicas_path = format!("{path}.replicas");
    match (role, replica.replicas) {
        (MASTER, None) => errors.refuse(replicas_path, "is required, and must be 1"),
        (MASTER, Some(count)) if count != 1 => errors.refuse(replicas_path, format!("{count} is not 1")),
        (_, count) => drop(errors.require(replicas_path, syntax::within(count.unwrap_or(1), 1, MAX_PODS))),
    }
    if let Some(policy) = replica.restart_policy.as_deref().filter(|policy| !policy.is_empty()) {
        errors.require(
            format!("{path}.restartPolicy"),
            syntax::one_of(policy, &["Always", "OnFailure", "Never", "ExitCode"]),
        );
    }

    let path = format!("{path}.template");
    if template.is_null() {
        return errors.refuse(path, "is required");
    }
    pod::check_mounts(&path, template, errors);
    let containers = template["spec"]["containers"].as_array().into_iter().flatten();
    let names: Vec<_> = containers.filter_map(|container| container["name"].as_str()).collect();
    if !names.is_empty() && !names.contains(&CONTAINER) {
        errors.refuse(
            format!("{path}.spec.containers"),
            format!("one must be named {CONTAINER}, but they are {names:?}"),
        );
    }
}

fn check_run_policy(path: &str, policy: &RunPolicy, errors: &mut FieldErrors) {
    if let Some(clean) = policy.clean_pod_policy.as_deref().filter(|clean| !clean.is_empty()) {
        errors.require(format!("{path}.cleanPodPolicy"), syntax::one_of(clean, &["None", "Running", "All"]));
    }
    if let Some(manager) = &policy.managed_by {
        let managers = ["kubeflow.org/training-operator", "kueue.x-k8s.io/multikueue"];
        errors.require(format!("{path}.managedBy"), syntax::one_of(manager, &managers));
    }
    for (field, value) in [
        ("backoffLimit", policy.backoff_limit.map(i64::from)),
        ("ttlSecondsAfterFinished", policy.ttl_seconds_after_finished.map(i64::from)),
        ("activeDeadlineSeconds", policy.active_deadline_seconds),
    ] {
        if let Some(value) = value.filter(|value| *value < 0) {
            errors.refuse(format!("{path}.{field}"), format!("{value} is negative"));
        }
    }
    let Some(scheduling) = &policy.scheduling_policy else { return };
    for (field, is_set) in [
        ("minAvailable", scheduling.min_available.is_some()),
        ("minResources", !scheduling.min_resources.is_empty()),
        ("queue", scheduling.queue.is_some()),
        ("scheduleTimeoutSeconds", scheduling.schedule_timeout_seconds.is_some()),
    ] {
        if is_set {
            errors.not_acted_on(format!("{path}.schedulingPolicy.{field}"));
        }
    }
}

fn check_elastic(path: &str, elastic: &ElasticPolicy, spec: &PyTorchJobSpec, errors: &mut FieldErrors) {
    if !spec.pytorch_replica_specs.contains_key(WORKER) {
        errors.refuse(path, "needs a Worker in pytorchReplicaSpecs");
    }
    for (field, value, least, most) in [
        ("minReplicas", elastic.min_replicas, 1, MAX_PODS),
        ("maxReplicas", elastic.max_replicas, elastic.min_replicas.unwrap_or(1), MAX_PODS),
        ("maxRestarts", elastic.max_restarts, 0, i32::MAX),
        ("nProcPerNode", elastic.n_proc_per_node, 1, i32::MAX),
        ("rdzvPort", elastic.rdzv_port, 1, 65_535),
    ] {
        errors.require(
            format!("{path}.{field}"),
            value.map_or(Ok(()), |value| syntax::within(value, least, most)),
        );
    }
    if let Some(count) = elastic.n_proc_per_node {
        let path = format!("{path}.nProcPerNode");
        match &spec.nproc_per_node {
            Some(other) => {
                errors.refuse(path, format!("{count} cannot go with spec.nprocPerNode, which is {other:?}"))
            }
            None => errors.warn(path, "is deprecated; use spec.nprocPerNode"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_init_container_is_as_restricted_as_the_job_and_is_never_root_where_root_is_refused() {
        let context = |pod: Value, main: Value| {
            let main = json!({"name": CONTAINER, "securityContext": main});
            security_context(&json!({"securityContext": pod, "containers": [main]}))
        };
        let strict = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        let own = context(Value::Null, strict.clone());
        assert!(["runAsNonRoot", "seccompProfile"].iter().all(|key| own[key] == strict[key]));
        assert_eq!([&own["runAsUser"], &context(strict.clone(), Value::Null)["runAsUser"]], [65_534; 2]);
        assert!(context(json!({"runAsUser": 1000}), strict)["runAsUser"].is_null());
        let plain = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        assert_eq!(context(Value::Null, Value::Null), plain);
    }
}
