//! Why a job is in its state, from the condition that tells most.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Serialize;

use super::State;
use super::records::{JobRecord, WorkloadRecord};
use crate::api::attempt::Attempt;
use crate::api::{conditions, names};

pub const UNGATED: &str = "it has a queue label, but was made before muster's webhook, so no gate has held its pods. \
    Create it anew";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Why {
    /// A `model::Cause` while it waits, else the reason of the condition that tells most.
    pub cause: String,
    pub message: String,
    pub advice: Option<String>,
}

impl Why {
    pub(super) fn new(cause: &str, message: &str, advice: Option<&str>) -> Self {
        Self { cause: cause.into(), message: message.into(), advice: advice.map(Into::into) }
    }

    fn from(condition: &Condition) -> Self {
        let (message, advice) = condition.message.split_once(names::ADVICE).unzip();
        Self::new(&condition.reason, message.unwrap_or(&condition.message), advice)
    }

    /// What holds up pods of a job that is no longer in line. A fence also holds up a job that is stopping.
    pub(super) fn of_pods(state: State, job: &JobRecord, workload: Option<&WorkloadRecord>) -> Option<Self> {
        let applies = |condition: &&Condition| {
            let holds_up_a_stop =
                condition.reason == "Fencing" || (condition.reason == "Unreachable" && !state.is_over());
            state < State::Stopping || (holds_up_a_stop && state != State::Waiting)
        };
        // Where muster cannot write to the job's status, its Workload says it.
        let admitted = workload.filter(|workload| workload.is_admitted()).map(|workload| &workload.own);
        [job]
            .into_iter()
            .chain(admitted)
            .find_map(|it| it.holding(names::WAITING))
            .filter(applies)
            .map(Self::from)
    }

    /// Why some of a job's Workloads wait while others run.
    pub(super) fn of_replicas(all: &[&WorkloadRecord]) -> Option<Self> {
        let waiting: Vec<_> =
            all.iter().filter_map(|workload| workload.own.holding(names::WAITING)).collect();
        let why = Self::from(waiting.first().filter(|_| all.len() > 1)?);
        Some(Self {
            message: format!("{} of its {} replicas wait: {}", waiting.len(), all.len(), why.message),
            ..why
        })
    }

    /// Why the Workload for an elastic job's further pods waits.
    pub(super) fn of_growth(growth: &JobRecord) -> Option<Self> {
        let why = Self::from(growth.holding(names::WAITING)?);
        Some(Self {
            message: format!("It waits to grow, as Workload {}: {}", growth.name, why.message),
            ..why
        })
    }

    pub(super) fn missing_pods(missing: u32, total: u32) -> Self {
        Self::new(
            "ReplacementPods",
            &format!("It lacks {missing} of its {total} pods, and keeps their quota."),
            Some("Create pods of the same group and shape in their place, or cancel it."),
        )
    }

    pub(super) fn outlasting_ranks() -> Self {
        Self::new(
            "MasterDone",
            "The master has succeeded, and other ranks still run. Their quota stays charged.",
            Some(&format!(
                "If they should have ended with it, cancel the job, or submit it with the annotation {}: 60s.",
                names::SUCCESS_GRACE
            )),
        )
    }

    pub(super) fn of(state: State, job: &JobRecord, workload: Option<&WorkloadRecord>) -> Option<Self> {
        if let Some(why) = Self::of_pods(state, job, workload) {
            return Some(why);
        }
        let none = JobRecord::default();
        let queued = workload.map_or(&none, |workload| &workload.own);
        let own = job.holding(names::WAITING);
        let waiting =
            own.filter(|condition| condition.reason == "Fencing").or(queued.holding(names::WAITING)).or(own);
        let unhealthy = job.holding("Unhealthy").or(job.holding("Restarting"));
        let last_attempt = job
            .history(workload)
            .attempts
            .last()
            .map(|attempt| Self::new(&attempt.cause, &attempt.message, None));
        // An AppWrapper's condition has one reason for all failed pods. Its attempt has the cause that `describe` lists.
        let fault = job.attempts.last().filter(|attempt| job.phase.is_some() && attempt.is_fault());
        let ending = unhealthy
            .map(Self::from)
            .map(|why| Self { cause: fault.map_or(why.cause, |it| it.cause.clone()), ..why });
        match state {
            State::Running | State::Starting if job.is_ungated => {
                Some(Self::new("OutsideQuota", &format!("No queue holds it: {UNGATED}."), None))
            }
            State::Held if let Some(admin) = &job.held_by => {
                let advice = format!("Ask an admin to run `muster release {}`.", job.name);
                Some(Self::new("Held", &format!("The job is on hold, by the admin {admin}."), Some(&advice)))
            }
            State::Held => {
                let advice = format!("Run `muster release {}`.", job.name);
                Some(Self::new("Held", "The job is on hold.", Some(&advice)))
            }
            State::Waiting if let Some(group) = &job.group => {
                let advice = format!("Once they all exist, `muster why workload/{group}` says more.");
                Some(Self::new(
                    "PodGroup",
                    &format!("It is admitted together with the other pods of group {group}."),
                    Some(&advice),
                ))
            }
            State::Waiting if let (Some(name), None, None) = (&job.prebuilt, workload, own) => {
                let message = format!("It waits for the prebuilt Workload {name}.");
                Some(Self::new("PrebuiltWorkload", &message, Some("Create that Workload.")))
            }
            State::Stopped if job.is_scaled_to_zero => {
                Some(Self::new("NoReplicas", "It is scaled to 0.", None))
            }
            State::Waiting => {
                let refusal = conditions::find(&queued.conditions, "QuotaReserved")
                    .filter(|condition| condition.status != "True");
                let silence = "The controller has not queued this job yet.";
                let advice = "If this lasts, ask an administrator whether muster is running, and the pod webhooks answer.";
                Some(waiting.or(refusal).map_or(Self::new("Unseen", silence, Some(advice)), Self::from))
            }
            State::Stopping if job.deleting => {
                Some(Self::new("Cancelled", "The job is being deleted.", None))
            }
            State::Stopping | State::Stopped if workload.is_some_and(|workload| workload.is_out_of_time) => {
                let message =
                    queued.holding("Evicted").map_or("It ran out of time.", |condition| &condition.message);
                Some(Self::new(
                    "TimeLimit",
                    message,
                    Some("Submit it again with a longer --time, and resume from its checkpoint."),
                ))
            }
            State::Stopping => queued.holding("Evicted").or(waiting).map(Self::from),
            State::Stopped if workload.is_none() => {
                Some(Self::new("Suspended", "Its spec suspends it.", None))
            }
            State::Stopped => {
                let advice = "Submit it again, or ask an administrator to set spec.active on its Workload.";
                let why = queued.holding("Evicted").map(Self::from);
                let why = why.unwrap_or(Self::new("Deactivated", "Its Workload is deactivated.", None));
                Some(Self { advice: Some(advice.into()), ..why })
            }
            State::Retrying => ending.or(last_attempt),
            State::Running | State::Starting => unhealthy.map(Self::from),
            State::Failed => {
                let outcome = job.outcome.as_ref().map(|(_, message)| Self::new("Failed", message, None));
                ending.or(last_attempt).or(outcome)
            }
            State::Succeeded => None,
        }
    }

    /// The cause in plain words, to follow "because".
    pub fn headline(&self) -> Option<&'static str> {
        Some(match self.cause.as_str() {
            "Quota" => "its queue's quota is in use",
            "Capacity" => "the nodes have too little room",
            "Fragmentation" => "of fragmentation: the free room is in pieces too small for it",
            "ScalingUp" => "the autoscaler has yet to add all its nodes",
            "JobAhead" => "a job ahead of it comes first",
            "Preempting" => "it is preempting other jobs, which are still stopping",
            "Preempted" => "it was preempted",
            "Evicted" => "it was evicted",
            "Backoff" => "it is in back-off",
            "Held" => "it or its queue is held",
            "UserLimit" => "its submitter has as many GPUs as its queue gives one user",
            "Budget" => "its queue has spent its GPU-hours",
            "Checks" => "its admission checks are not ready",
            "Volume" => "a volume that it mounts is not ready",
            "ResourceQuota" => "its namespace's ResourceQuota has no room for all of its pods",
            "Fencing" => "a pod on a lost node may still be writing, and the node must be fenced first",
            "TimeLimit" => "it reached its time limit",
            "MasterDone" => "some ranks outlast its master",
            "ReplacementPods" => "some of its pods have yet to be replaced",
            "Dependency" => "a job that it runs after has not ended",
            "Maintenance" => "it would run into maintenance",
            "Unreachable" => "its cluster is unreachable",
            "PreemptionGate" => "it may not preempt, or have nodes added, yet",
            "Never" => "it can never start as things are",
            _ => return None,
        })
    }
}

/// Whose fault it was that an attempt ended. A time limit, a hold and a preemption are nobody's.
pub fn blame(attempt: &Attempt) -> Option<&'static str> {
    attempt.is_fault().then_some(if attempt.cluster_fault { "cluster" } else { "job" })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::samples::{Sample, at, condition};
    use super::super::{Cache, JobView};
    use super::*;

    fn shown(sample: Sample) -> JobView {
        let mut cache = Cache::whole();
        sample.add_to(&mut cache);
        cache.jobs(at(60)).remove(0)
    }

    #[test]
    fn an_admitted_job_that_waits_says_so_in_every_phase() {
        for (phase, cause) in [
            ("Running", "ResourceQuota"),
            ("Resetting", "Fencing"),
            ("Suspending", "Fencing"),
            ("Failed", "Fencing"),
        ] {
            let mut sample = Sample::running("lab", "stuck");
            let waits = condition(names::WAITING, cause, &format!("It waits.{}Act.", names::ADVICE));
            sample.wrapper["status"] =
                json!({"phase": phase, "conditions": [condition("Unhealthy", "Lost", ""), waits]});
            let job = shown(sample);
            assert!(job.has_pods_waiting);
            assert_eq!(job.why, Some(Why::new(cause, "It waits.", Some("Act."))), "{phase}");
        }
    }

    #[test]
    fn a_time_limit_is_named_and_is_nobodys_fault() {
        let mut sample = Sample::waiting("lab", "slow", "Held");
        sample.workload["spec"]["active"] = json!(false);
        sample.workload["status"] = json!({
            "conditions": [condition("Evicted", "Deactivated", "out of time")],
            "schedulingStats": {"evictions": [{"reason": "Deactivated", "underlyingCause": "MaximumExecutionTimeExceeded", "count": 1}]},
        });
        let attempt = |cause| json!({"number": 1, "cause": cause, "message": "", "clusterFault": true, "endedAt": at(9)});
        sample.wrapper["status"]["attempts"] = json!(["NodeLost", "Suspended", "TimeLimit"].map(attempt));
        let job = shown(sample);
        assert_eq!((job.state, job.cause()), (State::Stopped, "TimeLimit"));
        assert_eq!(Vec::from_iter(job.attempts.iter().map(blame)), [Some("cluster"), None, None]);
    }
}
