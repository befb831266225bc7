//! Defaulting and validation: what is refused at the door, and what only draws a warning.
//!
//! Everything here is a pure function of the submitted JSON and a few looked-up facts. An update is
//! refused only for faults that it adds, so an object that got in anyway can still be edited.

mod appwrapper;
mod footprint;
mod job_kind;
mod metadata;
mod pytorchjob;
mod queueing;
mod queues;
mod reapply;
mod workload;

pub use crate::validation::Findings;
use crate::validation::{pod, resources, syntax};
pub use job_kind::JobKind;
pub use pod::is_variable_name;
pub use queueing::{Circumstances, REQUIRE_QUEUE, is_queued, outside_every_queue, owner_matters, queue_of};
pub use reapply::is_apply;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
pub use syntax::did_you_mean;

use crate::api::config::Config;
use crate::api::kueue;
use crate::jobs::Job;
use crate::jobs::ownership;

/// The most pods of one job.
const MAX_PODS: i32 = 100_000;

/// Applies the defaults to a job that is being created or updated, and checks it.
pub fn admit_job(
    kind: JobKind,
    job: &mut Value,
    old: Option<&Value>,
    around: &Circumstances,
    config: &Config,
) -> Findings {
    let mut findings = Findings::default();
    match old {
        None => queueing::create(kind, job, around, config, &mut findings),
        Some(old) => {
            queueing::update(kind, job, old, around, config, &mut findings);
            match kind {
                JobKind::AppWrapper => appwrapper::check_update(job, old, &mut findings),
                JobKind::PyTorch => pytorchjob::check_update(job, old, &mut findings),
                _ => {}
            }
        }
    }
    if is_queued(kind, job, around, config) {
        workload::check_admission_gates(job, old, &mut findings);
    }
    findings.add_new(job, old, |job, findings| {
        let job = &as_stored(job, &around.namespace);
        check_job(kind, job, is_queued(kind, job, around, config), config, findings);
    });
    findings
}

fn check_job(kind: JobKind, job: &Value, is_queued: bool, config: &Config, findings: &mut Findings) {
    match kind {
        JobKind::AppWrapper => appwrapper::check(job, config, findings),
        JobKind::PyTorch => pytorchjob::check("", job, findings),
        // The API server goes on to validate a batch Job itself.
        JobKind::Batch if is_queued => {
            resources::check_pod("spec.template.spec", &job["spec"]["template"]["spec"], false, findings);
            check_size("spec.parallelism", job["spec"]["parallelism"].as_i64().unwrap_or(1), findings);
        }
        _ => return,
    }
    if is_queued && kind != JobKind::AppWrapper {
        for (path, template) in footprint::templates("spec", &job["spec"]) {
            pod::check_schedulable(&path, template, findings);
        }
    }
    // Whatever else would keep it from having a Workload, such as a bad topology annotation.
    if is_queued
        && findings.is_clean()
        && let Some(Err(why)) = pod_sets(kind, job, config, findings)
    {
        findings.refuse_as(why);
    }
    metadata::check_job(kind, job, config, findings);
}

fn pod_sets(
    kind: JobKind,
    job: &Value,
    config: &Config,
    findings: &mut Findings,
) -> Option<Result<Vec<kueue::PodSet>, String>> {
    Some(match kind {
        JobKind::AppWrapper => Job::AppWrapper(&findings.read("", job)?).pod_sets(config),
        JobKind::PyTorch => Job::PyTorch(&findings.read("", job)?).pod_sets(config),
        _ => Job::Batch(&findings.read("", job)?).pod_sets(config),
    })
}

fn check_size(path: &str, pods: i64, findings: &mut Findings) {
    if pods > MAX_PODS.into() {
        findings.refuse(path, format!("{pods} pods are more than the {MAX_PODS} that one job may have"));
    }
}

/// Checks an object of one of Kueue's kinds, in either version.
pub fn check_kueue_object(object: &Value, old: Option<&Value>, config: &Config) -> Findings {
    let mut findings = Findings::default();
    let mut current =
        |object: &Value| findings.require("apiVersion", kueue::convert(object.clone(), kueue::V1BETA2));
    let (Some(new), old) = (current(object), old.and_then(current)) else { return findings };
    if let Some(old) = &old {
        match new["kind"].as_str().unwrap_or_default() {
            "AdmissionCheck" => findings.immutable("spec.controllerName", &new, old, ""),
            "LocalQueue" => findings.immutable("spec.clusterQueue", &new, old, ""),
            "Topology" => findings.immutable("spec.levels", &new, old, ""),
            "Workload" => workload::check_update(&new, old, &mut findings),
            _ => {}
        }
    }
    if new["kind"] == "Workload" {
        workload::check_admission_gates(&new, old.as_ref(), &mut findings);
    }
    findings.add_new(&new, old.as_ref(), |object, findings| {
        metadata::check_own(object, findings);
        check_kueue_spec(object, config, findings);
    });
    if object["apiVersion"] == kueue::V1BETA1 {
        findings.reword(|text| text.replace("spec.cohortName", "spec.cohort"));
    }
    findings
}

fn check_kueue_spec(object: &Value, config: &Config, findings: &mut Findings) -> Option<()> {
    fn spec<T: DeserializeOwned + Default>(object: &Value, findings: &mut Findings) -> Option<T> {
        findings.read::<Option<T>>("spec", &object["spec"]).map(Option::unwrap_or_default)
    }
    match object["kind"].as_str()? {
        "AdmissionCheck" => queues::admission_check(&spec(object, findings)?, &object["spec"], findings),
        "ClusterQueue" => queues::cluster_queue(&spec(object, findings)?, config, findings),
        "Cohort" => queues::cohort(&spec(object, findings)?, config, findings),
        "LocalQueue" => queues::local_queue(&spec(object, findings)?, findings),
        "ResourceFlavor" => queues::flavor(&spec(object, findings)?, findings),
        "Topology" => queues::topology(&spec(object, findings)?, findings),
        "Workload" => workload::check(&spec(object, findings)?, findings),
        _ => {}
    }
    Some(())
}

/// The job with its namespace, and with a name as long as the one that `generateName` will give it.
pub fn as_stored(job: &Value, namespace: &str) -> Value {
    let mut job = job.clone();
    let metadata = json!({"metadata": {"name": syntax::name_of(&job), "namespace": namespace}});
    json_patch::merge(&mut job, &metadata);
    job
}

#[cfg(test)]
mod tests;
