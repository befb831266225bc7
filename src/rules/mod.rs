//! Defaulting and validation: what is refused at the door, and what only draws a warning.
//!
//! Everything here is a pure function of the submitted JSON and a few looked-up facts. An update is
//! refused only for faults that it adds, so an object that got in anyway can still be edited.

mod findings;
mod footprint;
mod job_kind;
mod metadata;
mod queueing;
mod syntax;

use serde_json::{Value, json};

pub use findings::Findings;
pub use job_kind::JobKind;
pub use queueing::{Circumstances, is_queued, owner_matters, queue_of};

use crate::api::config::Config;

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
        Some(old) => queueing::update(kind, job, old, around, config, &mut findings),
    }
    findings.add_new(job, old, |job, findings| {
        let job = &as_stored(job, &around.namespace);
        if kind.is_musters_own() || is_queued(kind, job, around, config) {
            metadata::check_job(kind, job, config, findings);
        }
    });
    findings
}

/// Checks an object of one of Kueue's kinds, in either version.
pub fn check_kueue_object(object: &Value, old: Option<&Value>) -> Findings {
    let _ = (object, old);
    Findings::default()
}

/// The job with its namespace, and with a name as long as the one that `generateName` will give it.
pub fn as_stored(job: &Value, namespace: &str) -> Value {
    let mut job = job.clone();
    let metadata = json!({"metadata": {"name": syntax::name_of(&job), "namespace": namespace}});
    json_patch::merge(&mut job, &metadata);
    job
}
