//! The marks that change how a job is queued: a prebuilt Workload, workload slices, resizing, and muster's copy of what
//! the job refers to.

use serde_json::Value;

use super::FieldErrors;
use super::metadata::annotation_path;
use super::queueing::label_path;
use super::syntax::{self, annotation, label};
use crate::api::config::Config;
use crate::api::names;
use crate::jobs::kinds::{Adapter, Workloads};
use crate::jobs::resize;

/// The path and the value of the name of its prebuilt Workload.
fn prebuilt(job: &Value) -> Option<(String, &str)> {
    let said = annotation(job, names::PREBUILT).map(|it| (annotation_path(names::PREBUILT), it));
    let labelled = label(job, names::PREBUILT).map(|it| (label_path(names::PREBUILT), it));
    [said, labelled].into_iter().flatten().find(|(_, name)| !name.is_empty())
}

pub fn check(adapter: &dyn Adapter, job: &Value, config: &Config, errors: &mut FieldErrors) {
    let kind = adapter.info();
    resize::check(job, prebuilt(job).is_some(), config, errors);
    if let Some((path, name)) = prebuilt(job) {
        errors.require(&path, syntax::object_name(name));
        match adapter.workloads(job) {
            Workloads::Shared(group) if group != name => {
                errors.refuse(path, "must be the name of the pod group")
            }
            Workloads::Numbered(copies) if copies > 0 || kind.queues_pod_by_pod => {
                errors.refuse(path, format!("a {} has several Workloads, and makes them itself", kind.name))
            }
            _ => {}
        }
    }
    let path = annotation_path(names::ELASTIC);
    if label(job, names::ELASTIC).is_some() {
        errors.warn(label_path(names::ELASTIC), "muster reads this as an annotation, not as a label");
    }
    if kind.is_elastic(job) && adapter.fewest_pods(job).is_ok_and(|fewest| fewest.is_some()) {
        errors.refuse(path, "cannot go with partial admission");
    } else if annotation(job, names::ELASTIC) == Some("true") && !kind.is_elastic(job) {
        errors.warn(path, format!("has no effect, because this {} cannot change its size", kind.name));
    }
}

pub fn update(adapter: &dyn Adapter, job: &mut Value, old: &Value, errors: &mut FieldErrors) {
    let (kind, [now, then]) = (adapter.info(), [&*job, old].map(prebuilt));
    if now.as_ref().map(|it| it.1) != then.as_ref().map(|it| it.1) {
        now.or(then).into_iter().for_each(|(path, _)| errors.refuse(path, "cannot be changed"));
    }
    if kind.is_elastic(job) != kind.is_elastic(old) && !kind.is_suspended(old) {
        errors.refuse(annotation_path(names::ELASTIC), "cannot be changed while the job is not suspended");
    }
    resize::check_update(job, old, errors);
    // A file that is applied again knows nothing of these.
    if !kind.is_suspended(old) {
        adapter.keep_folded(job, old);
    }
    for reference in adapter.references(old) {
        reference.set_copy(job, reference.copy(old));
    }
}
