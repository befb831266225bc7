//! Jobs that could not start even if nothing else ran, and jobs that wait for an administrator.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::{Origin, Problem, Report, Setup, namespace, title};
use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::config::Config;
use crate::api::kueue::{self, Workload};
use crate::api::names;
use crate::api::pytorchjob::PyTorchJob;
use crate::jobs::batch::BatchJob;
use crate::jobs::{self, Job};
use crate::lifecycle::job::should_queue;
use crate::lifecycle::workload::{FINISHED, holds, is_reserved};
use crate::model::{self, Effect, LocalQueueId, PodSet, Toleration};
use crate::scheduler::Scheduler;
use crate::translate::{self, Environment};
use crate::webhook::{self, Circumstances, JobKind};

/// Why a job could never start. `None` if it is not a readable job.
pub fn never(
    job: &Value,
    known: &Environment,
    config: &Config,
    scheduler: &mut Scheduler,
) -> Option<Vec<String>> {
    with_job(job, |job| {
        missing_class(job, known).into_iter().chain(misfit(job, known, config, scheduler)).collect()
    })
}

fn with_job<T>(job: &Value, work: impl FnOnce(Job) -> T) -> Option<T> {
    Some(match job["kind"].as_str()? {
        "AppWrapper" => work(Job::AppWrapper(&AppWrapper::deserialize(job).ok()?)),
        "PyTorchJob" => work(Job::PyTorch(&PyTorchJob::deserialize(job).ok()?)),
        "Job" => work(Job::Batch(&BatchJob::deserialize(job).ok()?)),
        _ => return None,
    })
}

fn missing_class(job: Job, known: &Environment) -> Option<String> {
    translate::priority(job.label(names::PRIORITY_CLASS), job.pod_priority_class().as_deref(), known).err()
}

fn misfit(job: Job, known: &Environment, config: &Config, scheduler: &mut Scheduler) -> Option<String> {
    jobs::draft_workload(job, known, config)
        .map_or_else(Some, |draft| probe(&draft, known, config, scheduler))
}

fn probe(
    workload: &Workload,
    known: &Environment,
    config: &Config,
    scheduler: &mut Scheduler,
) -> Option<String> {
    let queue = LocalQueueId {
        namespace: workload.metadata.namespace.as_deref().unwrap_or_default().into(),
        name: workload.spec.queue_name.as_deref().unwrap_or_default().into(),
    };
    translate::workload::pod_sets(workload, known, config).map_or_else(Some, |mut pod_sets| {
        pod_sets.iter_mut().for_each(tolerate_own_devices);
        scheduler.never(&model::Workload { queue, pod_sets, ..Default::default() }).map(|why| why.to_string())
    })
}

/// The API server may let a pod tolerate the taint of each extended resource that it asks for, as on GKE.
fn tolerate_own_devices(set: &mut PodSet) {
    let shape = Arc::make_mut(&mut set.shape);
    let devices =
        shape.requests.iter().filter(|(name, _)| name.contains('/') && !name.contains("kubernetes.io/"));
    shape.tolerations.extend(devices.map(|(name, _)| Toleration {
        key: Some(name.to_string()),
        value: None,
        effect: Some(Effect::NoSchedule),
    }));
}

/// The message of the condition with which the controller says that a job waits for this cause.
fn waits_for<'a>(job: &'a Value, cause: &str) -> Option<&'a str> {
    let conditions = job["status"]["conditions"].as_array().filter(|_| job["kind"] != "Workload")?;
    let waits = |c: &&Value| c["type"] == names::WAITING && c["status"] == "True" && c["reason"] == cause;
    conditions.iter().find(waits)?["message"].as_str()
}

pub fn check(setup: &Setup, origin: Origin, config: &Config, scheduler: &mut Scheduler, report: &mut Report) {
    let known = &setup.environment;
    let has_no_classes = known.priority_classes.is_empty() && known.workload_priorities.is_empty();
    let checks_classes = origin == Origin::Cluster || !has_no_classes;
    let mut has_skipped = false;
    for object in &setup.jobs {
        if let Some(why) = waits_for(object, "Fencing") {
            report.add(
                Problem::NodeNeedsFencing,
                title(object),
                format!("waits for a node to be fenced: {why}"),
            );
        }
        let is_managed = setup.namespaces.get(namespace(object)).is_none_or(|labels| {
            translate::selector(&config.managed_namespaces).is_ok_and(|selector| selector.matches(labels))
        });
        let stored = match as_stored(object, setup, is_managed, config) {
            Ok(stored) => stored,
            Err(why) => {
                report.add(Problem::Invalid, title(object), format!("is invalid: {why}"));
                continue;
            }
        };
        let of_job = with_job(&stored, |job| {
            let has_ended = job.outcome().is_some()
                || matches!(job, Job::AppWrapper(wrapper) if wrapper.phase() == Some(Phase::Failed));
            if has_ended || !job.is_suspended() || !should_queue(job, is_managed, config) {
                return None;
            }
            let missing = missing_class(job, known);
            has_skipped |= missing.is_some() && !checks_classes;
            let why = missing.filter(|_| checks_classes).or_else(|| misfit(job, known, config, scheduler));
            // Only the controller knows the pods as the cluster makes them. Files may hold the remedy.
            why.or_else(|| waits_for(object, "Never").filter(|_| origin == Origin::Cluster).map(Into::into))
        });
        if let Some(why) = of_job.unwrap_or_else(|| probe(&bare_workload(stored)?, known, config, scheduler))
        {
            report.add(Problem::JobNeverStarts, title(object), format!("can never start: {why}"));
        }
    }
    if has_skipped {
        report.not_checked.push("The files hold no priority class, so the jobs' priorities are not checked.");
    }
}

/// A job from a file that has not been applied yet, as the admission webhook would leave it.
fn as_stored(object: &Value, setup: &Setup, is_managed: bool, config: &Config) -> Result<Value, String> {
    let namespace = namespace(object);
    let mut job = webhook::as_stored(object, namespace);
    let group = job["apiVersion"].as_str().and_then(|version| version.split_once('/')).unwrap_or_default().0;
    let kind = JobKind::of(group, job["kind"].as_str().unwrap_or_default());
    let Some(kind) = kind.filter(|_| job["metadata"]["uid"].is_null()) else { return Ok(job) };
    let exists = |name: &&str| {
        setup.local_queues.iter().any(|queue| (&*queue.id.namespace, &*queue.id.name) == (namespace, name))
    };
    let configured = Some(&*config.appwrapper.default_queue_name)
        .filter(|name| kind == JobKind::AppWrapper && !name.is_empty());
    let default_queue = configured.into_iter().chain(["default"]).find(exists).or(configured);
    let around = Circumstances {
        namespace: namespace.into(),
        in_managed_namespace: is_managed,
        default_queue: default_queue.map(String::from),
        ..Circumstances::default()
    };
    webhook::admit_job(kind, &mut job, None, &around, config).refusal().map_or(Ok(job), Err)
}

/// A waiting Workload that no job speaks for.
fn bare_workload(object: Value) -> Option<Workload> {
    let workload = Workload::deserialize(kueue::convert(object, kueue::V1BETA2).ok()?).ok()?;
    let is_owned =
        workload.metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true));
    (!is_owned && !is_reserved(&workload) && !holds(&workload, FINISHED)).then_some(workload)
}
