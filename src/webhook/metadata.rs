//! The labels and annotations that muster reads.

use std::collections::BTreeMap;

use serde_json::Value;

use super::FieldErrors;
use super::queueing::label_path;
use super::syntax::{self, did_you_mean, label};
use crate::api::array::{Array, Indexes};
use crate::api::config::Config;
use crate::api::policy::{self, Policy};
use crate::api::{duration, names};
use crate::jobs::kinds::{self, KindInfo};
use crate::jobs::templates;
use crate::model::Span;
use crate::translate::limits;

/// Stands for a Workload, and for every kind in the registry.
const JOBS: &[&str] = &["jobs"];
const QUEUES: &[&str] = &["ClusterQueue", "LocalQueue"];

const TOPOLOGY_PREFIX: &str = "kueue.x-k8s.io/podset-";

type Check = fn(&str) -> Result<(), String>;

/// Each of muster's annotations, the kinds that it means something on, and what it may be.
const OWN: &[(&str, &[&str], Check)] = &[
    (names::PLACEMENT, &["ResourceFlavor"], |value| syntax::one_of(value, &["nodes", "quota-only"])),
    (names::AUTOSCALE, &["ResourceFlavor"], |value| syntax::one_of(value, &["true", "false"])),
    (names::AUTOSCALE_TIMEOUT, &["ResourceFlavor"], |value| match duration::parse(value)? > Span::zero() {
        true => Ok(()),
        false => Err(format!("{value:?} must be longer than 0s")),
    }),
    (names::RESERVE_AFTER, &["ClusterQueue"], span),
    (names::MIN_RUNTIME, &["ClusterQueue"], span),
    (names::MAX_NOTICE, &["ClusterQueue"], span),
    (names::MAX_GPUS_PER_USER, QUEUES, |value| limits::gpus(value).map(drop)),
    (names::FAIR_USERS, QUEUES, |value| limits::half_life(value).map(drop)),
    (names::GPU_HOURS, QUEUES, |value| limits::budget(value).map(drop)),
    (names::DEFAULT_TIME_LIMIT, QUEUES, |value| limits::time_limit(value).map(drop)),
    (names::MAX_TIME_LIMIT, QUEUES, |value| limits::time_limit(value).map(drop)),
    (names::NOTICE, JOBS, span),
    (names::CHECKPOINT_INTERVAL, JOBS, period),
    (names::REQUEUE_AT_LIMIT, JOBS, |value| syntax::one_of(value, &["true", "false"])),
    (names::PREEMPTIBLE, JOBS, |value| syntax::one_of(value, &["true", "false"])),
    (names::HOLD, JOBS, |value| syntax::one_of(value, &["true", "false"])),
    (names::MOVE_IF_UNREACHABLE, JOBS, |value| {
        if ["true", "false"].contains(&value) { Ok(()) } else { period(value) }
    }),
    (names::LOST, &["MultiKueueCluster"], |value| syntax::one_of(value, &["true", "false"])),
    (names::HELD_BY, JOBS, |_| Ok(())),
    (names::USER, JOBS, |_| Ok(())),
    (names::RESIZE, JOBS, |value| syntax::one_of(value, &["true", "false"])),
    (names::RESIZE_INTERVAL, &["AppWrapper", "PyTorchJob"], span),
    (names::HANG_TIMEOUT, &["AppWrapper"], span),
    (names::KEEP_ALIVE, &["AppWrapper"], period),
    (names::HEARTBEAT, &["AppWrapper"], |_| Ok(())),
    ("muster.dev/success-grace-period", JOBS, span),
    (names::ARRAY, &["AppWrapper"], |value| value.parse::<Array>().map(drop)),
    (names::ARRAY_DONE, &["AppWrapper"], |value| value.parse::<Indexes>().map(drop)),
    (names::ARRAY_SKIP, &["AppWrapper"], |value| value.parse::<Indexes>().map(drop)),
    // These are checked together.
    (names::AFTER, JOBS, |_| Ok(())),
    (names::AFTER_ANY, JOBS, |_| Ok(())),
    (names::AFTER_FAILURE, JOBS, |_| Ok(())),
    (names::AFTER_SEEN, JOBS, |_| Ok(())),
    (names::ESTIMATED_START, JOBS, |_| Ok(())),
];

/// The fault-tolerance annotations that apply to a job that is not wrapped, too.
const FOR_BARE_JOBS: [&str; 4] = [
    "admissionGracePeriodDuration",
    "failureGracePeriodDuration",
    "forcefulDeletionGracePeriodDuration",
    "warmupGracePeriodDuration",
];

fn span(value: &str) -> Result<(), String> {
    if duration::parse(value)? < Span::zero() { Err(format!("{value:?} is negative")) } else { Ok(()) }
}

fn period(value: &str) -> Result<(), String> {
    if duration::parse(value)? > Span::zero() { Ok(()) } else { Err(format!("{value:?} is not above zero")) }
}

fn entries<'a>(object: &'a Value, field: &str) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
    let entries = object["metadata"][field].as_object().into_iter().flatten();
    entries.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
}

pub(super) fn annotation_path(key: &str) -> String {
    format!("metadata.annotations[{key}]")
}

/// Checks the `muster.dev` annotations of an object of any kind.
pub fn check_own(object: &Value, errors: &mut FieldErrors) {
    let kind = object["kind"].as_str().unwrap_or_default();
    let is_job = kind == "Workload" || kinds::queueable().any(|adapter| adapter.info().name == kind);
    for (key, value) in entries(object, "annotations") {
        let Some(name) = key.strip_prefix("muster.dev/") else { continue };
        match OWN.iter().find(|(known, ..)| *known == key) {
            Some((_, kinds, check)) if kinds.contains(&kind) || (is_job && *kinds == JOBS) => {
                errors.require(annotation_path(key), check(value));
            }
            Some((_, kinds, _)) => {
                errors.warn(annotation_path(key), format!("has an effect only on: {}", kinds.join(", ")))
            }
            None => {
                let hint =
                    did_you_mean(name, OWN.iter().map(|(known, ..)| known.trim_start_matches("muster.dev/")));
                if !hint.is_empty() {
                    errors.warn(annotation_path(key), format!("muster does not know it{hint}"));
                }
            }
        }
    }
    for (key, _) in entries(object, "labels").filter(|(key, _)| OWN.iter().any(|(known, ..)| known == key)) {
        errors.warn(label_path(key), "muster reads this as an annotation, not as a label");
    }
}

pub fn check_job(kind: &KindInfo, job: &Value, config: &Config, errors: &mut FieldErrors) {
    check_own(job, errors);
    check_misplaced(job, errors);
    for key in [names::QUEUE, names::PRIORITY_CLASS] {
        if let Some(name) = label(job, key) {
            errors.require(label_path(key), syntax::object_name(name));
        }
    }
    if let Some(seconds) =
        label(job, names::MAX_EXEC_TIME).filter(|text| !text.parse::<i32>().is_ok_and(|n| n > 0))
    {
        errors.refuse(
            label_path(names::MAX_EXEC_TIME),
            format!("{seconds:?} is not a whole number of seconds from 1 to {}", i32::MAX),
        );
    }
    if syntax::annotation(job, names::REQUEUE_AT_LIMIT) == Some("true")
        && label(job, names::MAX_EXEC_TIME).is_none()
    {
        let concern = format!(
            "has no effect without a time limit: the label {}, or its queue's default",
            names::MAX_EXEC_TIME
        );
        errors.warn(annotation_path(names::REQUEUE_AT_LIMIT), concern);
    }
    for (key, value) in entries(job, "annotations") {
        if [names::QUEUE, names::PRIORITY_CLASS, names::MAX_EXEC_TIME].contains(&key)
            && label(job, key).is_none()
        {
            errors.warn(annotation_path(key), "muster reads this as a label, not as an annotation");
        } else if key.starts_with(TOPOLOGY_PREFIX) {
            errors.warn(annotation_path(key), "has an effect only on a pod template");
        } else if kind.is_wrapper() || FOR_BARE_JOBS.contains(&key.trim_start_matches(names::POLICY_PREFIX)) {
            check_policy(key, value, config, errors);
        } else if key.starts_with(names::POLICY_PREFIX) {
            errors.warn(annotation_path(key), "has an effect only on: AppWrapper");
        }
    }
}

/// Labels that are read on the job alone, but were put on one of its components or pod templates.
fn check_misplaced(job: &Value, errors: &mut FieldErrors) {
    let components = job["spec"]["components"].as_array().into_iter().flatten().enumerate();
    let components = components
        .map(|(index, component)| (format!("spec.components[{index}].template"), &component["template"]));
    // A wrapped Pod is both.
    let parts: BTreeMap<_, _> = components.chain(templates("spec", &job["spec"])).collect();
    let kind = job["kind"].as_str().unwrap_or_default();
    for (path, part) in parts {
        for key in [names::QUEUE, names::PRIORITY_CLASS, names::MAX_EXEC_TIME] {
            if let Some(value) = label(part, key).filter(|value| label(job, key) != Some(value)) {
                let concern = format!("{value:?} has no effect here; put the label on the {kind} itself");
                errors.warn(format!("{path}.{}", label_path(key)), concern);
            }
        }
    }
}

fn check_policy(key: &str, value: &str, config: &Config, errors: &mut FieldErrors) {
    let Some(name) = key.strip_prefix(names::POLICY_PREFIX) else { return };
    let path = annotation_path(key);
    if !policy::KEYS.contains(&name) {
        return errors.warn(path, format!("muster does not know it{}", did_you_mean(name, policy::KEYS)));
    }
    errors.require(&path, Policy::default().set(key, value, config));
    let most = if name == "successTTLDuration" {
        config.appwrapper.policy.success_ttl
    } else {
        config.appwrapper.grace_maximum
    };
    if name.ends_with("Duration") && duration::parse(value).is_ok_and(|span| span > most) {
        errors.warn(path, format!("{value} is cut to this cluster's maximum, {}", duration::format(most)));
    }
}
