//! Jobs that could not start even if nothing else ran, that wait for an administrator, or that no queue holds.

use serde::Deserialize;
use serde_json::Value;

use super::{Origin, Problem, Report, Setup, namespace, title};
use crate::api::config::Config;
use crate::api::kueue::{self, Workload};
use crate::api::names;
use crate::api::write::Kind;
use crate::controller::feasibility::{misfit, missing_class};
use crate::jobs::{self, Job, kinds, ownership};
use crate::lifecycle::workload::{FINISHED, holds, is_reserved};
use crate::scheduler::Scheduler;
use crate::translate;
use crate::view::{UNGATED, is_ungated};
use crate::webhook::{self, Circumstances};

/// The message of the condition with which the controller says that a job waits for this cause.
fn waits_for<'a>(job: &'a Value, cause: &str) -> Option<&'a str> {
    let conditions = job["status"]["conditions"].as_array().filter(|_| job["kind"] != "Workload")?;
    let waits = |c: &&Value| c["type"] == names::WAITING && c["status"] == "True" && c["reason"] == cause;
    conditions.iter().find(waits)?["message"].as_str()
}

pub fn check(setup: &Setup, origin: Origin, config: &Config, scheduler: &mut Scheduler, report: &mut Report) {
    let known = &setup.environment;
    let has_no_classes = known.priority_classes.is_empty() && known.workload_priorities.is_empty();
    let checks_classes = origin != Origin::Files || !has_no_classes;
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
        let job = Job::of_value(&stored);
        let escapes = |job: &Job| {
            let should_be_queued = ownership::is_queued(job.info(), job.meta(), true, is_managed, config);
            should_be_queued && job.meta().uid.is_some() && job.outcome().is_none() && is_ungated(job)
        };
        if job.as_ref().is_some_and(escapes) {
            report.add(Problem::RunsOutsideQuota, title(object), format!("runs outside quota: {UNGATED}"));
        }
        let goes_elsewhere = |job: &Job| {
            job.label(names::QUEUE).is_some_and(|it| setup.leads_elsewhere(namespace(object), it))
        };
        let why = match job {
            Some(job) if goes_elsewhere(&job) && !job.is_dispatched() && job.meta().uid.is_none() => {
                Some(job.info().why_not_dispatched())
            }
            None => bare_workload(stored).and_then(|workload| misfit(&workload, known, config, scheduler)),
            Some(job)
                if job.report().outcome.is_some()
                    || !(job.is_suspended() || job.is_gated() && job.meta().uid.is_none())
                    // Only the controller gives it the pod templates that it refers to.
                    || job.has_references() && origin == Origin::Files
                    || !(job.is_queued(is_managed, config) || job.is_dispatched() && goes_elsewhere(&job)) =>
            {
                None
            }
            Some(job) => {
                let why = jobs::draft_workload(&job, known, config).map_or_else(Some, |draft| {
                    let missing = missing_class(&draft, known);
                    has_skipped |= missing.is_some() && !checks_classes;
                    missing.filter(|_| checks_classes).or_else(|| misfit(&draft, known, config, scheduler))
                });
                // Only the controller knows the pods as the cluster makes them. Files may hold the remedy.
                why.or_else(|| waits_for(object, "Never").filter(|_| origin != Origin::Files).map(Into::into))
            }
        };
        if let Some(why) = why {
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
    let adapter = kinds::known(&Kind::of_object(&job));
    let Some(adapter) = adapter.filter(|_| job["metadata"]["uid"].is_null()) else { return Ok(job) };
    let exists = |name: &&str| {
        setup.local_queues.iter().any(|queue| (&*queue.id.namespace, &*queue.id.name) == (namespace, name))
    };
    let configured = Some(&*config.appwrapper.default_queue_name)
        .filter(|name| adapter.info().is_wrapper() && !name.is_empty());
    let default_queue = configured.into_iter().chain(["default"]).find(exists).or(configured);
    let around = Circumstances {
        namespace: namespace.into(),
        in_managed_namespace: is_managed,
        dispatches: webhook::queue_of(&job)
            .or(default_queue)
            .is_some_and(|it| setup.leads_elsewhere(namespace, it)),
        default_queue: default_queue.map(String::from),
        ..Circumstances::default()
    };
    webhook::admit_job(adapter, &mut job, None, &around, config).refusal().map_or(Ok(job), Err)
}

/// A waiting Workload that no job speaks for.
fn bare_workload(object: Value) -> Option<Workload> {
    let workload = Workload::deserialize(kueue::convert(object, kueue::V1BETA2).ok()?).ok()?;
    let is_owned =
        workload.metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true));
    (!is_owned && !is_reserved(&workload) && !holds(&workload, FINISHED)).then_some(workload)
}
