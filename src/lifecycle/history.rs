//! What the history is told of a job. It is read off the stored Workload, so any leader tells the same.

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::runs::{self, Facts};
use super::workload::{self, FINISHED};
use crate::api::history::{AttemptRecord, Entry, JobRecord, Outcome};
use crate::api::kueue::Workload;
use crate::api::run::{Run, RunEnd};
use crate::api::write::{Target, Write};
use crate::api::{conditions, names, time};
use crate::jobs::{Job, ownership};
use crate::model::Time;
use crate::sweeps::array;
use crate::translate::count;

const LONGEST_NAME: usize = 256;
const LONGEST_MESSAGE: usize = 512;
/// The bits of a revision that say how far its Workload has come. The rest say when that was made.
const STAGE_BITS: u32 = 24;

/// How far a Workload has come. The history hears of each change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stage {
    /// The number of its last run that has ended.
    pub closed: u32,
    pub is_open: bool,
    pub is_over: bool,
    /// It may be over before this is seen, and only this says for certain how it ended.
    is_finished: bool,
}

impl Stage {
    pub fn of(workload: &Workload, has_lost_its_job: bool) -> Self {
        let is_left = has_lost_its_job || workload.metadata.deletion_timestamp.is_some();
        let last = runs::of(workload).last();
        let is_open = runs::open(workload).is_some();
        let stage = Self {
            closed: last.map_or(0, |last| last.number.saturating_sub(is_open.into())),
            is_open,
            is_over: false,
            is_finished: workload::holds(workload, FINISHED),
        };
        match stage.is_finished || (is_left && !workload::is_reserved(workload)) {
            true => stage.ended(),
            false => stage,
        }
    }

    pub fn ended(self) -> Self {
        Self {
            closed: self.closed.saturating_add(self.is_open.into()),
            is_open: false,
            is_over: true,
            ..self
        }
    }

    fn revision(self, workload: &Workload) -> i64 {
        let half = 1 << (STAGE_BITS - 1);
        let steps = (2 * i64::from(self.closed) + i64::from(self.is_open || self.is_finished)).min(half - 1);
        let made =
            workload.metadata.creation_timestamp.as_ref().map_or(0, |at| time::to_model(at).timestamp());
        (made << STAGE_BITS) + steps + if self.is_over { half } else { 0 }
    }
}

/// Who submitted it. Empty if that was before muster noted submitters.
pub fn submitter<'a>(workload: &'a Workload, job: Option<&'a Job>) -> &'a str {
    let of_job = || job?.meta().annotations.as_ref()?.get(names::USER).map(String::as_str);
    let of_wrapper = || job.filter(|job| job.info().is_wrapper())?.label(names::WRAPPER_USER);
    workload
        .annotations()
        .get(names::USER)
        .map(String::as_str)
        .or_else(of_job)
        .or_else(of_wrapper)
        .unwrap_or("")
}

/// Whether muster made it from a job, as opposed to someone else, or a release that kept no history.
pub fn is_drafted(workload: &Workload) -> bool {
    workload.annotations().contains_key(names::IMAGE)
}

/// What a job's Workload carries for the time when the job is gone.
pub fn annotations(job: &Job) -> impl Iterator<Item = (String, String)> {
    let user = job.meta().annotations.as_ref().and_then(|all| all.get(names::USER)).cloned();
    let (image, command) = job.program();
    let all = [(names::USER, user), (names::IMAGE, Some(image)), (names::COMMAND, Some(command))];
    all.into_iter().filter_map(|(key, value)| Some((key.into(), value?)))
}

/// The write that is due if a job has been given something else to run while it waits.
pub fn follow_program(job: &Job, workload: &Workload) -> Option<Write> {
    let may_change = is_drafted(workload) && !workload::is_reserved(workload) && !job.info().is_pod();
    let (image, command) = may_change.then(|| job.program())?;
    let stored = [names::IMAGE, names::COMMAND].map(|key| workload.annotations().get(key));
    let patch = json!({"metadata": {"annotations": {names::IMAGE: image, names::COMMAND: command}}});
    (stored != [Some(&image), Some(&command)]).then(|| Target::of(workload).patch(patch))
}

/// With the runs after `facts.recorded`.
pub fn entry(workload: &Workload, job: Option<&Job>, stage: Stage, facts: &Facts, now: Time) -> Entry {
    let now = time::to_model(&time::from_model(now));
    let finished =
        conditions::since(workload.conditions(), FINISHED).filter(|_| workload::holds(workload, FINISHED));
    let mut all = runs::of(workload).to_vec();
    if let Some(open) = all.last_mut().filter(|run| run.end.is_none() && stage.is_over) {
        *open = runs::cut_short(open, workload, facts, finished.unwrap_or(now));
    }
    let last_end = all.last().and_then(|last| last.end.as_ref());
    let (kind, name) = title(workload, job);
    let (state, cause, message) = match last_end.filter(|_| kind == Pod::KIND && stage.is_over) {
        // A pod has one attempt, and whatever ends that ends the pod.
        Some(end) => (Outcome::named(&end.outcome), end.cause.clone(), end.message.clone()),
        None => state(workload, stage, last_end, facts),
    };
    let ended_at = last_end.and_then(|end| end.at.as_ref()).map(time::to_model);
    let updated_at = match state {
        Outcome::Running => None,
        Outcome::Cancelled => finished,
        _ => ended_at.or(finished),
    };
    let said = |key: &str| workload.annotations().get(key).cloned().unwrap_or_default();
    let (image, command) = match job {
        Some(job) if !is_drafted(workload) => job.program(),
        _ => (said(names::IMAGE), said(names::COMMAND)),
    };
    let meta = job.map_or(&workload.metadata, Job::meta);
    let (gpus, pods) = all.last().map_or_else(|| asked(workload), |last| (last.gpus, last.pods));
    let news = all.iter().filter(|run| run.number > facts.recorded);
    let job = JobRecord {
        name,
        namespace: workload.namespace().unwrap_or_default(),
        part_of: cut(part_of(workload, job), LONGEST_NAME),
        uid: identity(workload),
        kind,
        user: cut(submitter(workload, job), LONGEST_NAME),
        queue: workload.spec.queue_name.clone().unwrap_or_default(),
        priority: workload.spec.priority.unwrap_or(0),
        image,
        command,
        gpus,
        pods,
        time_limit_seconds: workload.spec.maximum_execution_time_seconds.map(count),
        submitted_at: meta.creation_timestamp.as_ref().map_or(now, time::to_model),
        updated_at: updated_at.unwrap_or(now),
        state,
        cause,
        message: cut(&message, LONGEST_MESSAGE),
        gpu_seconds: 0,
        attempts: news.map(|run| attempt(run, workload, facts, now)).collect(),
    };
    Entry { revision: stage.revision(workload), job }
}

fn cut(text: &str, most: usize) -> String {
    text.chars().take(most).collect()
}

/// A job keeps it when its Workload is made again.
fn identity(workload: &Workload) -> String {
    let job = workload.labels().get(names::JOB_UID).filter(|_| is_drafted(workload));
    match (job, workload.annotations().get(names::WORKLOAD_INDEX)) {
        (Some(job), Some(index)) => format!("{job}/{index}"),
        (Some(job), None) => job.clone(),
        (None, _) => workload.uid().unwrap_or_default(),
    }
}

fn part_of<'a>(workload: &'a Workload, job: Option<&'a Job>) -> &'a str {
    let array = job.and_then(|job| array::membership(job.meta())).map(|(array, _)| &array.name);
    array.or(workload.labels().get(names::PART_OF)).map_or("", String::as_str)
}

fn title(workload: &Workload, job: Option<&Job>) -> (String, String) {
    let owner = ownership::controller(&workload.metadata).or(workload.owner_references().first());
    match (job, owner) {
        (Some(job), _) if !workload.annotations().contains_key(names::IS_GROUP) => {
            (job.info().name.into(), job.name().into())
        }
        (None, Some(owner)) if !workload.annotations().contains_key(names::IS_GROUP) => {
            (cut(&owner.kind, LONGEST_NAME), cut(&owner.name, LONGEST_NAME))
        }
        _ => ("Workload".into(), workload.name_any()),
    }
}

/// The GPUs and the pods of a job that never ran.
fn asked(workload: &Workload) -> (u32, u32) {
    let gpus = |set: &crate::api::kueue::PodSet| {
        let template = crate::translate::template::Template::parse(set.template.text());
        template.map_or(0.0, |it| it.spec.requests().gpus().as_f64() * f64::from(set.count))
    };
    let sets = &workload.spec.pod_sets;
    let pods = sets.iter().map(|set| count(set.count)).fold(0, u32::saturating_add);
    (sets.iter().map(gpus).sum::<f64>().ceil() as u32, pods)
}

/// With its cause and its message.
fn state(
    workload: &Workload,
    stage: Stage,
    last: Option<&RunEnd>,
    facts: &Facts,
) -> (Outcome, String, String) {
    let like = |outcome, end: Option<&RunEnd>| {
        let (cause, message) = end.map(|end| (end.cause.clone(), end.message.clone())).unwrap_or_default();
        (outcome, cause, message)
    };
    let finished = conditions::find(workload.conditions(), FINISHED).filter(|it| it.status == "True");
    let reported = facts.report.and_then(|report| report.outcome.as_ref()).filter(|_| stage.is_over);
    let verdict = match (finished.map(|it| (Outcome::named(&it.reason), &it.message)), reported) {
        (Some(said @ (Outcome::Succeeded | Outcome::Failed, _)), _) => Some(said),
        (_, Some(it)) => Some((if it.succeeded { Outcome::Succeeded } else { Outcome::Failed }, &it.message)),
        _ => None,
    };
    match (verdict, last.map(|end| Outcome::named(&end.outcome))) {
        _ if stage.is_open => like(Outcome::Running, None),
        (Some((Outcome::Succeeded, _)), _) | (None, Some(Outcome::Succeeded)) => {
            like(Outcome::Succeeded, None)
        }
        (Some(_), Some(Outcome::Failed)) => like(Outcome::Failed, last),
        (Some((_, message)), _) => (Outcome::Failed, "Failed".into(), message.clone()),
        (None, Some(Outcome::TimedOut)) if !workload::is_active(workload) => like(Outcome::TimedOut, last),
        _ if stage.is_over => like(Outcome::Cancelled, Some(&runs::cancelled())),
        _ => like(Outcome::Pending, last),
    }
}

fn attempt(run: &Run, workload: &Workload, facts: &Facts, now: Time) -> AttemptRecord {
    let (gpu_seconds, ended_at) = run.counted_to(now);
    let running = || RunEnd {
        outcome: Outcome::Running.to_string(),
        nodes: runs::nodes(workload, facts),
        ..RunEnd::default()
    };
    let end = run.end.clone().unwrap_or_else(running);
    AttemptRecord {
        workload: workload.uid().unwrap_or_default(),
        number: run.number,
        queue: cut(&run.queue, LONGEST_NAME),
        cluster_queue: cut(&run.cluster_queue, LONGEST_NAME),
        flavor: cut(&run.flavor, LONGEST_NAME),
        cluster: cut(run.cluster.as_deref().unwrap_or_default(), LONGEST_NAME),
        gpus: run.gpus,
        pods: run.pods,
        nodes: end.nodes,
        started_at: run.started_at.as_ref().map_or(ended_at, time::to_model),
        ended_at,
        gpu_seconds,
        outcome: Outcome::named(&end.outcome),
        cause: end.cause,
        message: end.message,
        exit_code: end.exit_code,
    }
}
