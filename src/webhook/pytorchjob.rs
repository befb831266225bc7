//! PyTorchJobs, on their own or inside an AppWrapper.

use serde_json::Value;

use super::pod::{self, Use};
use super::{Findings, MAX_PODS, syntax};
use crate::api::pytorchjob::{ElasticPolicy, PyTorchJobSpec, ReplicaSpec, RunPolicy};
use crate::jobs::pytorch::{CONTAINER, MASTER, WORKER};
use crate::validation::join;

/// `path` leads to the job, and is empty unless it is wrapped.
pub fn check(path: &str, job: &Value, findings: &mut Findings) {
    let spec_path = join(path, "spec");
    let Some(spec) = findings.read_noting_unknown::<PyTorchJobSpec>(&spec_path, &job["spec"]) else { return };
    let roles_path = format!("{spec_path}.pytorchReplicaSpecs");
    if spec.pytorch_replica_specs.is_empty() {
        findings.refuse(&roles_path, "needs a Master, a Worker or both");
    }
    for (role, replica) in &spec.pytorch_replica_specs {
        if findings.require(&roles_path, syntax::one_of(role, &[MASTER, WORKER])).is_some() {
            let template = &job["spec"]["pytorchReplicaSpecs"][role]["template"];
            check_role(&format!("{roles_path}.{role}"), role, replica, template, findings);
        }
    }
    findings.require(join(path, "metadata.name"), check_name(&syntax::name_of(job), &spec));
    check_run_policy(&format!("{spec_path}.runPolicy"), &spec.run_policy, findings);
    if let Some(elastic) = &spec.elastic_policy {
        check_elastic(&format!("{spec_path}.elasticPolicy"), elastic, &spec, findings);
    }
    let is_valid = |text: &&str| {
        matches!(*text, "auto" | "cpu" | "gpu" | "xpu") || text.parse::<u32>().is_ok_and(|n| n > 0)
    };
    if let Some(text) = spec.nproc_per_node.as_deref().filter(|text| !is_valid(text)) {
        findings.refuse(
            format!("{spec_path}.nprocPerNode"),
            format!("{text:?} is not auto, cpu, gpu or a number from 1"),
        );
    }
}

pub fn check_update(job: &Value, old: &Value, findings: &mut Findings) {
    findings.immutable("spec.runPolicy.managedBy", job, old, "");
    if [job, old].iter().all(|object| object["spec"]["runPolicy"]["schedulingPolicy"]["queue"].is_string()) {
        findings.immutable("spec.runPolicy.schedulingPolicy.queue", job, old, "");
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

fn check_role(path: &str, role: &str, replica: &ReplicaSpec, template: &Value, findings: &mut Findings) {
    let replicas_path = format!("{path}.replicas");
    match (role, replica.replicas) {
        (MASTER, None) => findings.refuse(replicas_path, "is required, and must be 1"),
        (MASTER, Some(count)) if count != 1 => findings.refuse(replicas_path, format!("{count} is not 1")),
        (_, count) => drop(findings.require(replicas_path, syntax::within(count.unwrap_or(1), 1, MAX_PODS))),
    }
    if let Some(policy) = replica.restart_policy.as_deref().filter(|policy| !policy.is_empty()) {
        findings.require(
            format!("{path}.restartPolicy"),
            syntax::one_of(policy, &["Always", "OnFailure", "Never", "ExitCode"]),
        );
    }

    let path = format!("{path}.template");
    if template.is_null() {
        return findings.refuse(path, "is required");
    }
    pod::check(&path, template, Use::Run, findings);
    pod::check_mounts(&path, template, findings);
    let containers = template["spec"]["containers"].as_array().into_iter().flatten();
    let names: Vec<_> = containers.filter_map(|container| container["name"].as_str()).collect();
    if !names.is_empty() && !names.contains(&CONTAINER) {
        findings.refuse(
            format!("{path}.spec.containers"),
            format!("one must be named {CONTAINER}, but they are {names:?}"),
        );
    }
}

fn check_run_policy(path: &str, policy: &RunPolicy, findings: &mut Findings) {
    if let Some(clean) = policy.clean_pod_policy.as_deref().filter(|clean| !clean.is_empty()) {
        findings
            .require(format!("{path}.cleanPodPolicy"), syntax::one_of(clean, &["None", "Running", "All"]));
    }
    if let Some(manager) = &policy.managed_by {
        let managers = ["kubeflow.org/training-operator", "kueue.x-k8s.io/multikueue"];
        findings.require(format!("{path}.managedBy"), syntax::one_of(manager, &managers));
    }
    for (field, value) in [
        ("backoffLimit", policy.backoff_limit.map(i64::from)),
        ("ttlSecondsAfterFinished", policy.ttl_seconds_after_finished.map(i64::from)),
        ("activeDeadlineSeconds", policy.active_deadline_seconds),
    ] {
        if let Some(value) = value.filter(|value| *value < 0) {
            findings.refuse(format!("{path}.{field}"), format!("{value} is negative"));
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
            findings.not_acted_on(format!("{path}.schedulingPolicy.{field}"));
        }
    }
}

fn check_elastic(path: &str, elastic: &ElasticPolicy, spec: &PyTorchJobSpec, findings: &mut Findings) {
    if !spec.pytorch_replica_specs.contains_key(WORKER) {
        findings.refuse(path, "needs a Worker in pytorchReplicaSpecs");
    }
    for (field, value, least, most) in [
        ("minReplicas", elastic.min_replicas, 1, MAX_PODS),
        ("maxReplicas", elastic.max_replicas, elastic.min_replicas.unwrap_or(1), MAX_PODS),
        ("maxRestarts", elastic.max_restarts, 0, i32::MAX),
        ("nProcPerNode", elastic.n_proc_per_node, 1, i32::MAX),
        ("rdzvPort", elastic.rdzv_port, 1, 65_535),
    ] {
        findings.require(
            format!("{path}.{field}"),
            value.map_or(Ok(()), |value| syntax::within(value, least, most)),
        );
    }
    if let Some(count) = elastic.n_proc_per_node {
        let path = format!("{path}.nProcPerNode");
        match &spec.nproc_per_node {
            Some(other) => {
                findings.refuse(path, format!("{count} cannot go with spec.nprocPerNode, which is {other:?}"))
            }
            None => findings.warn(path, "is deprecated; use spec.nprocPerNode"),
        }
    }
}
