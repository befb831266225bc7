//! What keeps a job in its queue: it is born suspended, and no edit lets it out.
//!
//! The AppWrapper label on an object means that its ownership was verified when it was created.
//! muster puts it on components itself, and this module puts it on their descendants.

use serde_json::{Value, json};

use super::syntax::{annotation, label, to_label_value};
use super::{Findings, JobKind, footprint};
use crate::api::config::Config;
use crate::api::names;

const USER: &str = "workload.codeflare.dev/user";
const USER_ID: &str = "workload.codeflare.dev/userid";

/// What is known about a request besides the object.
#[derive(Clone, Debug, Default)]
pub struct Circumstances {
    pub namespace: String,
    pub user: String,
    pub user_id: String,
    pub in_managed_namespace: bool,
    /// For a new job that names no queue.
    pub default_queue: Option<String>,
    /// For a new job: the AppWrapper that was verified to own it.
    pub wrapper: Option<String>,
}

pub fn queue_of(job: &Value) -> Option<&str> {
    label(job, names::QUEUE).filter(|name| !name.is_empty())
}

/// Whether muster gives the job a Workload of its own.
pub fn is_queued(kind: JobKind, job: &Value, around: &Circumstances, config: &Config) -> bool {
    kind.can_queue(config)
        && needs_quota(job, around, config)
        && other_manager(kind, job).is_none()
        && !is_wrapped(kind, job)
}

/// Whether a new job's fate depends on who owns it.
pub fn owner_matters(kind: JobKind, job: &Value, around: &Circumstances, config: &Config) -> bool {
    let is_held = needs_quota(job, around, config) || around.default_queue.is_some();
    kind != JobKind::AppWrapper
        && job["metadata"]["ownerReferences"].is_array()
        && (is_held || names_a_wrapper(job).is_some())
}

fn needs_quota(job: &Value, around: &Circumstances, config: &Config) -> bool {
    around.in_managed_namespace
        && (label(job, names::QUEUE).is_some() || config.manage_jobs_without_queue_name)
}

fn is_wrapped(kind: JobKind, job: &Value) -> bool {
    kind != JobKind::AppWrapper && wrapper_label(job).is_some()
}

/// The path and the value of the AppWrapper label, on the job or on one of its pod templates.
fn wrapper_label(job: &Value) -> Option<(String, &str)> {
    let own = label(job, names::WRAPPER).map(|name| (label_path(names::WRAPPER), name));
    own.or_else(|| {
        footprint::templates("spec", &job["spec"]).into_iter().find_map(|(path, template)| {
            Some((format!("{path}.{}", label_path(names::WRAPPER)), label(template, names::WRAPPER)?))
        })
    })
}

/// The AppWrapper that an owner reference claims.
fn names_a_wrapper(job: &Value) -> Option<&Value> {
    let owners = job["metadata"]["ownerReferences"].as_array()?;
    owners.iter().find(|owner| owner["kind"] == "AppWrapper").map(|owner| &owner["name"])
}

/// The path and the value of `managedBy`, if it hands the job to another controller.
pub fn other_manager(kind: JobKind, job: &Value) -> Option<(&'static str, &str)> {
    let (path, value, usual) = match kind {
        JobKind::AppWrapper => ("spec.managedBy", &job["spec"]["managedBy"], names::WRAPPER_CONTROLLER),
        JobKind::PyTorch => (
            "spec.runPolicy.managedBy",
            &job["spec"]["runPolicy"]["managedBy"],
            "kubeflow.org/training-operator",
        ),
        JobKind::Batch => ("spec.managedBy", &job["spec"]["managedBy"], "kubernetes.io/job-controller"),
        JobKind::MustBeWrapped | JobKind::Unqueued => return None,
    };
    Some((path, value.as_str().filter(|manager| *manager != usual)?))
}

fn is_suspended(kind: JobKind, job: &Value) -> bool {
    let holder = if kind == JobKind::PyTorch { &job["spec"]["runPolicy"] } else { &job["spec"] };
    holder["suspend"] == true
}

fn suspend(kind: JobKind, job: &mut Value) {
    let flag = json!({"suspend": true});
    json_patch::merge(
        job,
        &json!({"spec": if kind == JobKind::PyTorch { json!({"runPolicy": flag}) } else { flag }}),
    );
}

fn set_label(job: &mut Value, key: &str, value: &str) {
    json_patch::merge(job, &json!({"metadata": {"labels": {key: value}}}));
}

pub fn label_path(key: &str) -> String {
    format!("metadata.labels[{key}]")
}

pub fn create(
    kind: JobKind,
    job: &mut Value,
    around: &Circumstances,
    config: &Config,
    findings: &mut Findings,
) {
    if let Some(wrapper) = &around.wrapper {
        return set_label(job, names::WRAPPER, wrapper);
    }
    if kind == JobKind::Unqueued {
        if let Some(queue) = queue_of(job) {
            findings.warn(label_path(names::QUEUE), format!("{queue:?} has no effect: {}", wrap_it(job)));
        }
        return;
    }
    if kind == JobKind::AppWrapper {
        set_label(job, USER, &to_label_value(&around.user));
        set_label(job, USER_ID, &to_label_value(&around.user_id));
    }
    match (queue_of(job), &around.default_queue) {
        (None, Some(queue)) => set_label(job, names::QUEUE, queue),
        (Some(queue), _) if !around.in_managed_namespace => findings.warn(
            label_path(names::QUEUE),
            format!(
                "the job will not wait in {queue:?}, because muster queues nothing in the namespace {}",
                around.namespace
            ),
        ),
        _ => {}
    }

    let needs_quota = needs_quota(job, around, config);
    if kind == JobKind::MustBeWrapped && needs_quota {
        must_be_wrapped(job, findings);
    } else if let Some(name) = names_a_wrapper(job).filter(|_| needs_quota || kind.is_musters_own()) {
        findings
            .refuse("metadata.ownerReferences", format!("the AppWrapper {name} did not create this object"));
    } else if let Some((path, name)) =
        wrapper_label(job).filter(|_| needs_quota && kind != JobKind::AppWrapper)
    {
        findings
            .refuse(path, format!("the AppWrapper {name:?} did not create this object; remove the label"));
    } else if let Some((path, manager)) =
        other_manager(kind, job).filter(|_| needs_quota || kind.is_musters_own())
    {
        findings.warn(path, format!("muster neither queues nor runs a job that is managed by {manager:?}"));
    } else if is_queued(kind, job, around, config) {
        suspend(kind, job);
    }
}

fn wrap_it(job: &Value) -> String {
    let kind = job["kind"].as_str().unwrap_or_default();
    format!("muster queues a {kind} only inside an AppWrapper: wrap it as spec.components[0].template of one")
}

fn must_be_wrapped(job: &Value, findings: &mut Findings) {
    let advice = wrap_it(job);
    match label(job, names::QUEUE) {
        Some(queue) => {
            findings.refuse(label_path(names::QUEUE), format!("{queue:?}: {advice}, and put the label there"))
        }
        None => findings.refuse("kind", format!("every job in this namespace must be queued, and {advice}")),
    }
}

pub fn update(
    kind: JobKind,
    job: &mut Value,
    old: &Value,
    around: &Circumstances,
    config: &Config,
    findings: &mut Findings,
) {
    if is_wrapped(kind, old) {
        let why = "in an object that an AppWrapper owns";
        keep_label(names::WRAPPER, job, old, why, findings);
        return footprint::check_unchanged(job, old, why, findings);
    }
    if kind == JobKind::AppWrapper {
        keep_label(USER, job, old, "", findings);
        keep_label(USER_ID, job, old, "", findings);
    }
    if kind == JobKind::MustBeWrapped && needs_quota(job, around, config) && !needs_quota(old, around, config)
    {
        must_be_wrapped(job, findings);
    }
    if !is_queued(kind, old, around, config) && !is_queued(kind, job, around, config) {
        return;
    }

    if let Some(name) = names_a_wrapper(job).filter(|_| names_a_wrapper(old).is_none()) {
        findings
            .refuse("metadata.ownerReferences", format!("the AppWrapper {name} did not create this object"));
    }
    if let Some((path, name)) = wrapper_label(job).filter(|_| kind != JobKind::AppWrapper) {
        findings.refuse(path, format!("the AppWrapper {name:?} did not create this object"));
    }
    for key in [names::QUEUE, names::PRIORITY_CLASS] {
        if let (Some(value), None) = (label(old, key), label(job, key)) {
            findings.refuse(label_path(key), format!("{value:?} cannot be removed"));
        }
    }
    if !is_suspended(kind, old) {
        check_started(kind, job, old, findings);
    } else if !is_suspended(kind, job) {
        suspend(kind, job);
        findings.note("the job stays suspended: muster starts a queued job when it is admitted".to_owned());
    }
}

/// What the job was admitted with stays as it is until the job has stopped.
fn check_started(kind: JobKind, job: &mut Value, old: &Value, findings: &mut Findings) {
    let why = "while the job is not suspended";
    if label(job, names::QUEUE).is_some() {
        keep_label(names::QUEUE, job, old, why, findings);
    }
    keep_label(names::MAX_EXEC_TIME, job, old, why, findings);
    if label(old, names::PRIORITY_CLASS).is_none() {
        keep_label(names::PRIORITY_CLASS, job, old, why, findings);
    }
    let is_preemptible =
        |job| [label, annotation].iter().any(|read| read(job, names::PREEMPTIBLE) == Some("true"));
    if is_preemptible(old) && !is_preemptible(job) {
        findings.refuse(
            format!("metadata.annotations[{}]", names::PREEMPTIBLE),
            format!("\"true\" cannot be withdrawn {why}"),
        );
    }
    if kind != JobKind::AppWrapper {
        return footprint::check_unchanged(job, old, why, findings);
    }
    // Applying the original file again replaces the whole list, and would take these with it.
    let components = job.pointer_mut("/spec/components").and_then(Value::as_array_mut).into_iter().flatten();
    for (index, component) in components.filter_map(Value::as_object_mut).enumerate() {
        match old["spec"]["components"][index].get("podSetInfos") {
            Some(infos) => component.insert("podSetInfos".into(), infos.clone()),
            None => component.remove("podSetInfos"),
        };
    }
}

fn keep_label(key: &str, job: &Value, old: &Value, why: &str, findings: &mut Findings) {
    let [now, then] =
        [job, old].map(|object| label(object, key).map_or("absent".into(), |value| format!("{value:?}")));
    if now != then {
        findings.refuse(
            label_path(key),
            format!("{}: it is {then}, not {now}", format!("cannot be changed {why}").trim_end()),
        );
    }
}
