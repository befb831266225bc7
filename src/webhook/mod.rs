//! Defaulting and validation: what is refused at the door, and what only draws a warning.
//!
//! Everything here is a pure function of the submitted JSON and a few looked-up facts. An update is
//! refused only for faults that it adds, so an object that got in anyway can still be edited.

mod arrays;
mod chains;
mod fleet;
mod footprint;
mod gating;
mod metadata;
mod notice;
mod options;
mod provisioning;
mod queueing;
mod queues;
mod reapply;
mod submitter;
mod workload;

pub use crate::validation::FieldErrors;
use crate::validation::{pod, resources, syntax};
pub use chains::{Chained, has_new_dependencies};
pub use gating::member;
pub use pod::is_variable_name;
pub use queueing::{
    Circumstances, REQUIRE_QUEUE, is_queued, needs_wrapper, outside_every_queue, owner_matters, queue_of,
};
pub use reapply::is_apply;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
pub use submitter::{changes_hold, stamp};

use crate::api::config::Config;
use crate::api::{kueue, names};
use crate::jobs::kinds::{Adapter, Context, KindInfo, Origin, Workloads};
use crate::jobs::{Job, templates};
use crate::translate::limits;

/// Applies the defaults to a job that is being created or updated, and checks it.
pub fn admit_job(
    adapter: &'static dyn Adapter,
    job: &mut Value,
    old: Option<&Value>,
    around: &Circumstances,
    config: &Config,
) -> FieldErrors {
    let (kind, mut errors) = (adapter.info(), FieldErrors::default());
    match old {
        None if kind.is_pod() && kind.is_queued(config) => {
            gating::create_pod(job, around, config, &mut errors);
            fleet::create(kind, job, around, config, &mut errors);
        }
        Some(old) if kind.is_pod() => {
            gating::update_pod(job, old, &mut errors);
            note_people(kind, job, Some(old), around, config, &mut errors);
            return errors;
        }
        None => queueing::create(kind, job, around, config, &mut errors),
        Some(old) => {
            fleet::update(adapter, job, old, around, &mut errors);
            queueing::update(adapter, job, old, around, config, &mut errors);
            adapter.validate_update(job, old, &mut errors);
            arrays::check_update(job, old, &mut errors);
        }
    }
    note_people(kind, job, old, around, config, &mut errors);
    if is_queued(kind, job, around, config) {
        if !kind.is_wrapper() {
            notice::provide(adapter, job, old, &mut errors);
        }
        check_time_limit(job, around, &mut errors);
        workload::check_admission_gates(job, old, &mut errors);
        old.into_iter().for_each(|old| options::update(adapter, job, old, &mut errors));
    }
    let can_wait = is_queued(kind, job, around, config);
    chains::admit(kind, job, old, can_wait, &around.chained, &mut errors);
    errors.add_new(job, old, |job, errors| {
        let job = &as_stored(job, &around.namespace);
        check_job(adapter, job, is_queued(kind, job, around, config), config, errors);
    });
    errors
}

/// muster sees every change to a job from when it is queued, and every change to an AppWrapper.
fn note_people(
    kind: &KindInfo,
    job: &mut Value,
    old: Option<&Value>,
    around: &Circumstances,
    config: &Config,
    errors: &mut FieldErrors,
) {
    let is_seen = |job: &Value| kind.is_wrapper() || is_queued(kind, job, around, config);
    let old = old.filter(|old| is_seen(old));
    let is_member = around.maker.is_some();
    let user =
        Some(around.owners_submitter.as_ref().unwrap_or(&around.user)).filter(|_| is_seen(job) && !is_member);
    stamp(job, old, user.map(String::as_str).filter(|user| !user.is_empty()));
    submitter::guard_hold(job, old, around, errors);
}

fn check_time_limit(job: &Value, around: &Circumstances, errors: &mut FieldErrors) {
    let asked = syntax::label(job, names::MAX_EXEC_TIME).and_then(|seconds| seconds.parse().ok());
    let queue = queue_of(job).unwrap_or_default();
    if let Some(why) = asked.and_then(|asked| limits::too_long(asked, around.max_time_limit, queue)) {
        errors.refuse(queueing::label_path(names::MAX_EXEC_TIME), why);
    }
}

fn check_job(
    adapter: &'static dyn Adapter,
    job: &Value,
    is_queued: bool,
    config: &Config,
    errors: &mut FieldErrors,
) {
    let kind = adapter.info();
    let is_member = kind.is_pod() && adapter.workloads(job) == Workloads::Numbered(0);
    if (!is_queued || is_member) && kind.origin != Origin::Muster {
        return;
    }
    adapter.validate("", job, Context::Submitted { is_queued, config }, errors);
    if is_queued && !kind.is_wrapper() {
        for (path, template) in templates("spec", &job["spec"]) {
            pod::check_schedulable(&path, template, errors);
        }
        if let Some(sets) = adapter.pod_sets(job).ok().filter(|_| errors.is_clean()) {
            pod::check_count("spec", sets.iter().map(|set| i64::from(set.replicas)).sum(), errors);
        }
    }
    if is_queued {
        options::check(adapter, job, config, errors);
        provisioning::job(job, errors);
    }
    // Whatever else would keep it from having a Workload, such as a bad topology annotation.
    if is_queued && errors.is_clean() && adapter.references(job).is_empty() {
        let read = Job::read(adapter, &job.to_string()).map_err(|error| error.to_string());
        if let Err(why) = read.and_then(|job| job.pod_sets(config)) {
            errors.refuse_as(why);
        }
    }
    metadata::check_job(kind, job, config, errors);
    arrays::check(adapter, job, is_queued, config, errors);
}

/// Checks an object of one of Kueue's kinds, in either version.
pub fn check_kueue_object(object: &Value, old: Option<&Value>, config: &Config) -> FieldErrors {
    let mut errors = FieldErrors::default();
    let mut current =
        |object: &Value| errors.require("apiVersion", kueue::convert(object.clone(), kueue::V1BETA2));
    let (Some(new), old) = (current(object), old.and_then(current)) else { return errors };
    if let Some(old) = &old {
        match new["kind"].as_str().unwrap_or_default() {
            "AdmissionCheck" => errors.immutable("spec.controllerName", &new, old, ""),
            "LocalQueue" => errors.immutable("spec.clusterQueue", &new, old, ""),
            "Topology" => errors.immutable("spec.levels", &new, old, ""),
            "Workload" => workload::check_update(&new, old, &mut errors),
            _ => {}
        }
    }
    // A write of the status leaves the rest as it was, and should not repeat its warnings.
    if new["kind"] == "Workload"
        && old.as_ref().is_some_and(|old| old["status"] != new["status"] && old["spec"] == new["spec"])
    {
        return errors;
    }
    if new["kind"] == "Workload" {
        workload::check_admission_gates(&new, old.as_ref(), &mut errors);
    }
    errors.add_new(&new, old.as_ref(), |object, errors| {
        metadata::check_own(object, errors);
        check_kueue_spec(object, config, errors);
    });
    if object["apiVersion"] == kueue::V1BETA1 {
        errors.reword(|text| text.replace("spec.cohortName", "spec.cohort"));
    }
    errors
}

fn check_kueue_spec(object: &Value, config: &Config, errors: &mut FieldErrors) -> Option<()> {
    fn spec<T: DeserializeOwned + Default>(object: &Value, errors: &mut FieldErrors) -> Option<T> {
        errors.read::<Option<T>>("spec", &object["spec"]).map(Option::unwrap_or_default)
    }
    match object["kind"].as_str()? {
        "AdmissionCheck" => queues::admission_check(&spec(object, errors)?, &object["spec"], errors),
        "ClusterQueue" => queues::cluster_queue(&spec(object, errors)?, config, errors),
        "Cohort" => queues::cohort(&spec(object, errors)?, config, errors),
        "LocalQueue" => queues::local_queue(&spec(object, errors)?, errors),
        "MultiKueueCluster" => fleet::cluster(
            &kueue::MultiKueueCluster { spec: spec(object, errors)?, ..Default::default() },
            errors,
        ),
        "MultiKueueConfig" => fleet::config(&spec(object, errors)?, errors),
        "ProvisioningRequestConfig" => provisioning::config(&spec(object, errors)?, errors),
        "ResourceFlavor" => queues::flavor(&spec(object, errors)?, errors),
        "Topology" => queues::topology(&spec(object, errors)?, errors),
        "Workload" => workload::check(&spec(object, errors)?, errors),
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
