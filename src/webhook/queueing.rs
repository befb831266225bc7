//! What keeps a job in its queue: it is born suspended, and no edit lets it out.
//!
//! A parent label on an object means that its ownership was verified when it got the label. muster
//! puts the AppWrapper's on components itself, and this module labels whatever their controllers,
//! and those of queued jobs, make.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::syntax::{annotation, label, to_label_value};
use super::{FieldErrors, fleet, footprint, gating, reapply};
use crate::api::config::Config;
use crate::api::names;
use crate::jobs::kinds::{Adapter, Hold, KindInfo, Origin, Workloads};
use crate::jobs::ownership::{self, PARENT_LABELS};
use crate::jobs::{Job, bare, templates};
use crate::model::{Amount, is_gpu};
use crate::translate::quantity;
use crate::validation::join;

/// On a Namespace: `"true"` lets no job run there outside a queue.
pub const REQUIRE_QUEUE: &str = "muster.dev/require-queue";
const USER_ID: &str = "workload.codeflare.dev/userid";

/// What is known about a request besides the object.
#[derive(Clone, Debug, Default)]
pub struct Circumstances {
    pub namespace: String,
    pub user: String,
    pub user_id: String,
    /// For a new job that a controller makes: who submitted the object that it does so for.
    pub owners_submitter: Option<String>,
    /// It is looked up only for a change to a hold.
    pub is_admin: bool,
    /// That of its queue. It is looked up only for a job that asks for a time limit anew.
    pub max_time_limit: Option<crate::model::Span>,
    pub in_managed_namespace: bool,
    /// Its queue leads to other clusters.
    pub dispatches: bool,
    /// The request applies a file.
    pub is_apply: bool,
    /// These two are for a new job that names no queue.
    pub requires_queue: bool,
    pub default_queue: Option<String>,
    /// If the requester was verified to act for a job that owns this one: the label that says so.
    pub parent: Option<(&'static str, String)>,
    /// For a new pod: the job whose Workload it is to share.
    pub maker: Option<Arc<Job>>,
    /// For a job with new dependencies: the namespace's jobs that have any.
    pub chained: Vec<super::Chained>,
}

pub fn queue_of(job: &Value) -> Option<&str> {
    label(job, names::QUEUE).filter(|name| !name.is_empty())
}

/// Whether muster gives the job a Workload of its own.
pub fn is_queued(kind: &KindInfo, job: &Value, around: &Circumstances, config: &Config) -> bool {
    let is_ours = kind.is_held(job) || (around.dispatches && kind.is_dispatched(job));
    ownership::is_queued(kind, &meta(job), is_ours, around.in_managed_namespace, config)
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
    kind: &KindInfo,
    job: &Value,
    around: &Circumstances,
    config: &Config,
) -> Option<String> {
    let is_outside = around.in_managed_namespace
        && queue_of(job).is_none()
        && !is_queued(kind, job, around, config)
        && !(kind.hold == Hold::Gate && kind.is_held(job))
        && !ownership::is_part(kind, &meta(job));
    let templates = templates("", job);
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
    let advice = match kind.is_queued(config) {
        true => format!("name one of the namespace's LocalQueues in the label {}", names::QUEUE),
        false => wrap_it(job),
    };
    (is_outside && asks_for_gpus)
        .then(|| format!("this will use GPUs outside every queue and its quota; {advice}"))
}

/// Whether the request's fate depends on who owns the job.
pub fn owner_matters(
    kind: &KindInfo,
    job: &Value,
    old: Option<&Value>,
    around: &Circumstances,
    config: &Config,
) -> bool {
    let is_held = needs_quota(job, around, config) || around.requires_queue || around.default_queue.is_some();
    let matters = match old {
        None => is_held || names_a_wrapper(job).is_some(),
        Some(old) => label(old, names::PART_OF).is_some() || is_queued(kind, old, around, config),
    };
    matters && !kind.is_wrapper() && job["metadata"]["ownerReferences"].is_array()
}

pub(super) fn needs_quota(job: &Value, around: &Circumstances, config: &Config) -> bool {
    ownership::needs_quota(&meta(job), around.in_managed_namespace, config)
}

/// The path of a parent label on the job or on one of its pod templates, and the parent that it claims.
fn parent_label(job: &Value) -> Option<(String, String)> {
    let claim = |(path, object): (String, &Value)| {
        let (key, name) = PARENT_LABELS.iter().find_map(|key| Some((*key, label(object, key)?)))?;
        let parent = if key == names::WRAPPER { "AppWrapper" } else { "job" };
        Some((join(&path, label_path(key)), format!("the {parent} {name:?}")))
    };
    [(String::new(), job)].into_iter().chain(templates("spec", &job["spec"])).find_map(claim)
}

/// The AppWrapper that an owner reference claims.
fn names_a_wrapper(job: &Value) -> Option<&Value> {
    let owners = job["metadata"]["ownerReferences"].as_array()?;
    owners.iter().find(|owner| owner["kind"] == "AppWrapper").map(|owner| &owner["name"])
}

/// Whether muster's configuration leaves out another project's kind. Nothing else would hold it.
pub fn needs_wrapper(kind: &KindInfo, config: &Config) -> bool {
    kind.origin == Origin::Operator && !kind.is_queued(config)
}

fn set_label(job: &mut Value, key: &str, value: &str) {
    json_patch::merge(job, &json!({"metadata": {"labels": {key: value}}}));
}

pub fn label_path(key: &str) -> String {
    format!("metadata.labels[{key}]")
}

pub fn create(
    kind: &KindInfo,
    job: &mut Value,
    around: &Circumstances,
    config: &Config,
    errors: &mut FieldErrors,
) {
    if let Some((key, parent)) = &around.parent {
        return set_label(job, key, parent);
    }
    // The label has its edits checked, so that its pods stay gated.
    if let Some(owner) = gating::gated_for(kind, job) {
        return set_label(job, names::PART_OF, &to_label_value(&owner));
    }
    if kind.hold == Hold::Gate && !kind.is_queued(config) {
        if let Some(queue) = queue_of(job) {
            errors.warn(label_path(names::QUEUE), format!("{queue:?} has no effect: {}", wrap_it(job)));
        }
        return;
    }
    if kind.is_wrapper() {
        set_label(job, names::WRAPPER_USER, &to_label_value(&around.user));
        set_label(job, USER_ID, &to_label_value(&around.user_id));
    }
    match (queue_of(job), &around.default_queue) {
        (None, Some(default)) => {
            let of_its_pods = queue_of(&job["spec"]["template"]).filter(|_| kind.queues_pod_by_pod);
            let queue = of_its_pods.unwrap_or(default).to_owned();
            set_label(job, names::QUEUE, &queue);
        }
        (Some(queue), _) if !around.in_managed_namespace => errors.warn(
            label_path(names::QUEUE),
            format!(
                "the job will not wait in {queue:?}, because muster queues nothing in the namespace {}",
                around.namespace
            ),
        ),
        _ => {}
    }

    fleet::create(kind, job, around, config, errors);
    let is_dispatched = around.dispatches && kind.is_dispatched(job);
    let needs_quota = needs_quota(job, around, config) || around.requires_queue;
    if needs_wrapper(kind, config) && needs_quota {
        must_be_wrapped(job, errors);
    } else if let Some(name) = names_a_wrapper(job).filter(|_| needs_quota || kind.origin == Origin::Muster) {
        errors
            .refuse("metadata.ownerReferences", format!("the AppWrapper {name} did not create this object"));
    } else if let Some((path, name)) = parent_label(job).filter(|_| needs_quota && !kind.is_wrapper()) {
        errors.refuse(path, format!("{name} did not create this object; remove the label"));
    } else if let Some((path, manager)) =
        kind.other_manager(job).filter(|_| !is_dispatched && (needs_quota || kind.origin == Origin::Muster))
    {
        errors.warn(path, format!("muster neither queues nor runs a job that is managed by {manager:?}"));
    } else if kind.hold == Hold::Gate && self::needs_quota(job, around, config) {
        gating::mark_templates(kind, job, None);
    } else if is_queued(kind, job, around, config) {
        kind.set_suspended(job, true);
    }
}

fn wrap_it(job: &Value) -> String {
    let kind = job["kind"].as_str().unwrap_or_default();
    format!("muster queues a {kind} only inside an AppWrapper: wrap it as spec.components[0].template of one")
}

fn must_be_wrapped(job: &Value, errors: &mut FieldErrors) {
    let advice = wrap_it(job);
    match label(job, names::QUEUE) {
        Some(queue) => {
            errors.refuse(label_path(names::QUEUE), format!("{queue:?}: {advice}, and put the label there"))
        }
        None => errors.refuse("kind", format!("every job in this namespace must be queued, and {advice}")),
    }
}

pub fn update(
    adapter: &dyn Adapter,
    job: &mut Value,
    old: &Value,
    around: &Circumstances,
    config: &Config,
    errors: &mut FieldErrors,
) {
    let kind = adapter.info();
    // Its parent's controller starts and stops it. One that Kueue ran gets its label here.
    if let Some((names::PART_OF, parent)) = &around.parent {
        return set_label(job, names::PART_OF, parent);
    }
    keep_label(names::PART_OF, job, old, "", errors);
    if let Some(parent) =
        label(old, names::PART_OF).filter(|_| kind.is_suspended(job) != kind.is_suspended(old))
    {
        errors.refuse(
            "spec",
            format!("a part of the queued job {parent:?} starts and stops only with that job"),
        );
    }
    if kind.hold == Hold::Gate && kind.is_queued(config) && !ownership::is_part(kind, &meta(old)) {
        if is_queued(kind, old, around, config)
            || (kind.queues_pod_by_pod && needs_quota(job, around, config))
        {
            gating::mark_templates(kind, job, Some(old));
        } else if kind.is_held(job) && !kind.is_held(old)
            || queue_of(job).is_some() && queue_of(old).is_none()
        {
            errors.refuse(
                label_path(names::QUEUE),
                format!("a {} joins a queue only when it is created", kind.name),
            );
        }
    }
    let [was_component, is_component] = [old, &*job].map(|it| ownership::is_part(kind, &meta(it)));
    let [was_queued, is_queued] = [old, &*job].map(|it| is_queued(kind, it, around, config));
    let gains_a_queue = needs_quota(job, around, config) && !needs_quota(old, around, config);
    // A component that has lost its owner may still have pods that were admitted.
    let is_orphan = !kind.is_wrapper()
        && PARENT_LABELS.iter().any(|key| label(old, key).is_some())
        && !was_queued
        && !is_queued;
    if was_component || is_orphan {
        let why = if label(old, names::PART_OF).is_some() {
            "in a part of a queued job"
        } else {
            "in an object that an AppWrapper owns"
        };
        keep_label(names::WRAPPER, job, old, why, errors);
        // Its claim to be a component was verified only if it had the label from the start.
        if gains_a_queue {
            keep_label(names::QUEUE, job, old, why, errors);
        }
        footprint::check_unchanged(job, old, why, errors);
        if !is_queued {
            return;
        }
    } else if is_component && needs_quota(job, around, config) {
        let why = "with this owner it would pass for part of an AppWrapper, and no AppWrapper created it";
        errors.refuse("metadata.ownerReferences", why);
    }
    if kind.is_wrapper() {
        keep_label(names::WRAPPER_USER, job, old, "", errors);
        keep_label(USER_ID, job, old, "", errors);
    }
    if needs_wrapper(kind, config) && gains_a_queue {
        must_be_wrapped(job, errors);
    }
    if !was_queued && !is_queued {
        return;
    }

    if let Some(name) = names_a_wrapper(job).filter(|_| names_a_wrapper(old).is_none()) {
        errors
            .refuse("metadata.ownerReferences", format!("the AppWrapper {name} did not create this object"));
    }
    if let Some((path, name)) =
        parent_label(job).filter(|new| !kind.is_wrapper() && Some(new) != parent_label(old).as_ref())
    {
        errors.refuse(path, format!("{name} did not create this object"));
    }
    for key in [names::QUEUE, names::PRIORITY_CLASS] {
        if let (Some(value), None) = (label(old, key), label(job, key)) {
            errors.refuse(label_path(key), format!("{value:?} cannot be removed"));
        }
    }
    if around.is_apply && !kind.is_wrapper() {
        bare::keep_admission(adapter, job, old);
    }
    if adapter.workloads(old) == Workloads::Numbered(0) {
        // It has no pods, or each of them queues by itself.
    } else if !kind.is_suspended(old) {
        if around.is_apply && was_queued && kind.is_suspended(job) {
            kind.set_suspended(job, false);
            errors.note(format!(
                "the job was admitted and stays unsuspended; the annotation {} stops it",
                names::HOLD
            ));
        }
        check_started(adapter, job, old, errors);
    } else if !kind.is_suspended(job) {
        kind.set_suspended(job, true);
        errors.note("the job stays suspended: muster starts a queued job when it is admitted".to_owned());
    }
}

/// What the job was admitted with stays as it is until the job has stopped.
fn check_started(adapter: &dyn Adapter, job: &mut Value, old: &Value, errors: &mut FieldErrors) {
    let (kind, is_gated) = (adapter.info(), adapter.info().hold == Hold::Gate);
    let why = if is_gated { "while it has replicas" } else { "while the job is not suspended" };
    if label(job, names::QUEUE).is_some() && (!is_gated || adapter.report(&old["status"]).is_running) {
        keep_label(names::QUEUE, job, old, why, errors);
    }
    keep_label(names::MAX_EXEC_TIME, job, old, why, errors);
    if label(old, names::PRIORITY_CLASS).is_none() {
        keep_label(names::PRIORITY_CLASS, job, old, why, errors);
    }
    let is_preemptible =
        |job| [label, annotation].iter().any(|read| read(job, names::PREEMPTIBLE) == Some("true"));
    if is_preemptible(old) && !is_preemptible(job) {
        errors.refuse(
            format!("metadata.annotations[{}]", names::PREEMPTIBLE),
            format!("\"true\" cannot be withdrawn {why}"),
        );
    }
    if !kind.is_wrapper() {
        return footprint::check_unchanged(job, old, why, errors);
    }
    reapply::keep_pod_set_infos(job, old);
}

pub(super) fn keep_label(key: &str, job: &Value, old: &Value, why: &str, errors: &mut FieldErrors) {
    let [now, then] =
        [job, old].map(|object| label(object, key).map_or("absent".into(), |value| format!("{value:?}")));
    if now != then {
        errors.refuse(
            label_path(key),
            format!("{}: it is {then}, not {now}", format!("cannot be changed {why}").trim_end()),
        );
    }
}
