//! What keeps a job in its queue: it is born suspended, and no edit lets it out.
//!
//! The AppWrapper label on an object means that its ownership was verified when it was created.
//! muster puts it on components itself, and this module puts it on their descendants.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::syntax::{annotation, label, to_label_value};
use super::{Findings, JobKind, footprint, ownership, reapply};
use crate::api::config::Config;
use crate::api::names;
use crate::model::{Amount, is_gpu};
use crate::translate::quantity;

/// On a Namespace: `"true"` lets no job run there outside a queue.
pub const REQUIRE_QUEUE: &str = "muster.dev/require-queue";
const USER: &str = "workload.codeflare.dev/user";
const USER_ID: &str = "workload.codeflare.dev/userid";

/// What is known about a request besides the object.
#[derive(Clone, Debug, Default)]
pub struct Circumstances {
    pub namespace: String,
    pub user: String,
    pub user_id: String,
    pub in_managed_namespace: bool,
    /// The request applies a file.
    pub is_apply: bool,
    /// These two are for a new job that names no queue.
    pub requires_queue: bool,
    pub default_queue: Option<String>,
    /// For a new job: the AppWrapper that was verified to own it.
    pub wrapper: Option<String>,
}

pub fn queue_of(job: &Value) -> Option<&str> {
    label(job, names::QUEUE).filter(|name| !name.is_empty())
}

/// Whether muster gives the job a Workload of its own.
pub fn is_queued(kind: JobKind, job: &Value, around: &Circumstances, config: &Config) -> bool {
    let is_ours = other_manager(kind, job).is_none();
    ownership::is_queued(kind.name(), &meta(job), is_ours, around.in_managed_namespace, config)
}

/// The part of the metadata that says whose a job is.
fn meta(job: &Value) -> ObjectMeta {
    ObjectMeta {
        labels: Deserialize::deserialize(&job["metadata"]["labels"]).ok(),
        owner_references: Deserialize::deserialize(&job["metadata"]["ownerReferences"]).ok(),
        ..ObjectMeta::default()
    }
}

/// What to tell someone who submits GPU work that names no queue, if the namespace has one.
pub fn outside_every_queue(
    kind: JobKind,
    job: &Value,
    around: &Circumstances,
    config: &Config,
) -> Option<String> {
    let is_outside = around.in_managed_namespace
        && queue_of(job).is_none()
        && !is_queued(kind, job, around, config)
        && !ownership::is_component(kind.name(), &meta(job));
    let templates = footprint::templates("", job);
    let containers = templates.iter().flat_map(|(_, template)| {
        ["containers", "initContainers"]
            .into_iter()
            .filter_map(|key| template["spec"][key].as_array())
            .flatten()
    });
    let lists =
        containers.flat_map(|container| ["limits", "requests"].map(|side| &container["resources"][side]));
    let asks_for_gpus = lists.filter_map(Value::as_object).flatten().any(|(name, amount)| {
        is_gpu(name)
            && quantity::parse(&super::resources::text(amount)).is_ok_and(|amount| amount > Amount::ZERO)
    });
    let advice = match kind.can_queue(config) {
        true => format!("name one of the namespace's LocalQueues in the label {}", names::QUEUE),
        false => wrap_it(job),
    };
    (is_outside && asks_for_gpus)
        .then(|| format!("this will use GPUs outside every queue and its quota; {advice}"))
}

/// Whether a new job's fate depends on who owns it.
pub fn owner_matters(kind: JobKind, job: &Value, around: &Circumstances, config: &Config) -> bool {
    let is_held = needs_quota(job, around, config) || around.requires_queue || around.default_queue.is_some();
    kind != JobKind::AppWrapper
        && job["metadata"]["ownerReferences"].is_array()
        && (is_held || names_a_wrapper(job).is_some())
}

fn needs_quota(job: &Value, around: &Circumstances, config: &Config) -> bool {
    ownership::needs_quota(&meta(job), around.in_managed_namespace, config)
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

fn set_suspended(kind: JobKind, job: &mut Value, suspended: bool) {
    let flag = json!({"suspend": suspended});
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

    let needs_quota = needs_quota(job, around, config) || around.requires_queue;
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
        set_suspended(kind, job, true);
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
    let [was_component, is_component] =
        [old, &*job].map(|it| ownership::is_component(kind.name(), &meta(it)));
    let [was_queued, is_queued] = [old, &*job].map(|it| is_queued(kind, it, around, config));
    let gains_a_queue = needs_quota(job, around, config) && !needs_quota(old, around, config);
    // A component that has lost its owner may still have pods that were admitted.
    let is_orphan =
        kind != JobKind::AppWrapper && label(old, names::WRAPPER).is_some() && !was_queued && !is_queued;
    if was_component || is_orphan {
        let why = "in an object that an AppWrapper owns";
        keep_label(names::WRAPPER, job, old, why, findings);
        // Its claim to be a component was verified only if it had the label from the start.
        if gains_a_queue {
            keep_label(names::QUEUE, job, old, why, findings);
        }
        footprint::check_unchanged(job, old, why, findings);
        if !is_queued {
            return;
        }
    } else if is_component && needs_quota(job, around, config) {
        let why = "with this owner it would pass for part of an AppWrapper, and no AppWrapper created it";
        findings.refuse("metadata.ownerReferences", why);
    }
    if kind == JobKind::AppWrapper {
        keep_label(USER, job, old, "", findings);
        keep_label(USER_ID, job, old, "", findings);
    }
    if kind == JobKind::MustBeWrapped && gains_a_queue {
        must_be_wrapped(job, findings);
    }
    if !was_queued && !is_queued {
        return;
    }

    if let Some(name) = names_a_wrapper(job).filter(|_| names_a_wrapper(old).is_none()) {
        findings
            .refuse("metadata.ownerReferences", format!("the AppWrapper {name} did not create this object"));
    }
    if let Some((path, name)) = wrapper_label(job)
        .filter(|new| kind != JobKind::AppWrapper && Some(new) != wrapper_label(old).as_ref())
    {
        findings.refuse(path, format!("the AppWrapper {name:?} did not create this object"));
    }
    for key in [names::QUEUE, names::PRIORITY_CLASS] {
        if let (Some(value), None) = (label(old, key), label(job, key)) {
            findings.refuse(label_path(key), format!("{value:?} cannot be removed"));
        }
    }
    if around.is_apply && kind != JobKind::AppWrapper {
        reapply::keep_additions(kind, job, old);
    }
    if !is_suspended(kind, old) {
        if around.is_apply && was_queued && is_suspended(kind, job) {
            set_suspended(kind, job, false);
            findings.note(format!(
                "the job was admitted and stays unsuspended; the annotation {} stops it",
                names::HOLD
            ));
        }
        check_started(kind, job, old, findings);
    } else if !is_suspended(kind, job) {
        set_suspended(kind, job, true);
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
    reapply::keep_pod_set_infos(job, old);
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
