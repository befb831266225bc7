//! Defaulting and validation: what is refused at the door, and what only draws a warning.
//!
//! Everything here is a pure function of the submitted JSON and a few looked-up facts. An update is
//! refused only for faults that it adds, so an object that got in anyway can still be edited.

mod footprint;
mod gating;
mod metadata;
mod queueing;
mod queues;
mod reapply;
mod workload;

pub use crate::validation::Findings;
use crate::validation::{pod, resources, syntax};
pub use gating::member;
pub use pod::is_variable_name;
pub use queueing::{
    Circumstances, REQUIRE_QUEUE, is_queued, needs_wrapper, outside_every_queue, owner_matters, queue_of,
};
pub use reapply::is_apply;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::config::Config;
use crate::api::kueue;
use crate::jobs::kinds::{Adapter, Context, Origin, Workloads};
use crate::jobs::{Job, templates};

/// Applies the defaults to a job that is being created or updated, and checks it.
pub fn admit_job(
    adapter: &'static dyn Adapter,
    job: &mut Value,
    old: Option<&Value>,
    around: &Circumstances,
    config: &Config,
) -> Findings {
    let (kind, mut findings) = (adapter.info(), Findings::default());
    match old {
        None if kind.is_pod() && kind.is_queued(config) => {
            gating::create_pod(job, around, config, &mut findings)
        }
        Some(old) if kind.is_pod() => {
            gating::update_pod(job, old, &mut findings);
            return findings;
        }
        None => queueing::create(kind, job, around, config, &mut findings),
        Some(old) => {
            queueing::update(adapter, job, old, around, config, &mut findings);
            adapter.validate_update(job, old, &mut findings);
        }
    }
    if is_queued(kind, job, around, config) {
        workload::check_admission_gates(job, old, &mut findings);
    }
    findings.add_new(job, old, |job, findings| {
        let job = &as_stored(job, &around.namespace);
        check_job(adapter, job, is_queued(kind, job, around, config), config, findings);
    });
    findings
}

fn check_job(
    adapter: &'static dyn Adapter,
    job: &Value,
    is_queued: bool,
    config: &Config,
    findings: &mut Findings,
) {
    let kind = adapter.info();
    let is_member = kind.is_pod() && adapter.workloads(job) == Workloads::Numbered(0);
    if (!is_queued || is_member) && kind.origin != Origin::Muster {
        return;
    }
    adapter.validate("", job, Context::Submitted { is_queued, config }, findings);
    if is_queued && !kind.is_wrapper() {
        for (path, template) in templates("spec", &job["spec"]) {
            pod::check_schedulable(&path, template, findings);
        }
        if let Some(sets) = adapter.pod_sets(job).ok().filter(|_| findings.is_clean()) {
            pod::check_count("spec", sets.iter().map(|set| i64::from(set.replicas)).sum(), findings);
        }
    }
    // Whatever else would keep it from having a Workload, such as a bad topology annotation.
    if is_queued && findings.is_clean() {
        let read = Job::read(adapter, &job.to_string()).map_err(|error| error.to_string());
        if let Err(why) = read.and_then(|job| job.pod_sets(config)) {
            findings.refuse_as(why);
        }
    }
    metadata::check_job(kind, job, config, findings);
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
