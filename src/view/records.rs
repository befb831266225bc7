//! What is kept of a job and of its Workload. Templates are dropped as objects arrive.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use serde::Serialize;

use super::{Share, Subject};
use crate::api::appwrapper::{Attempt, Phase};
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::{conditions, names, time};
use crate::jobs;
use crate::lifecycle::workload::queue_order;
use crate::model::{Amount, QueueOrder, Time};
use crate::translate::{self, Environment, quantity};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Kind {
    #[default]
    AppWrapper,
    PyTorchJob,
    Job,
    /// A Workload that belongs to none of the others.
    Workload,
}

impl Kind {
    pub fn subject(self) -> Subject {
        Subject::JOBS[self as usize]
    }

    /// kubectl's names for the kind.
    pub fn parse(text: &str) -> Option<Self> {
        match text.split('.').next()?.to_lowercase().trim_end_matches('s') {
            "appwrapper" | "aw" => Some(Self::AppWrapper),
            "pytorchjob" => Some(Self::PyTorchJob),
            "job" => Some(Self::Job),
            "workload" | "kwl" => Some(Self::Workload),
            _ => None,
        }
    }

    pub fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The label that names the job on its pods.
    pub fn pod_label(self) -> Option<&'static str> {
        match self {
            Self::AppWrapper => Some(names::WRAPPER),
            Self::PyTorchJob => Some("training.kubeflow.org/job-name"),
            Self::Job => Some("batch.kubernetes.io/job-name"),
            Self::Workload => None,
        }
    }
}

/// The conditions of a job of any kind. A batch Job's may lack a reason, a message or a time.
fn conditions_in(status: &serde_json::Value, created: Time) -> Vec<Condition> {
    let read = |condition: &serde_json::Value| {
        let text = |key: &str| condition[key].as_str().unwrap_or_default().to_owned();
        Condition {
            type_: text("type"),
            status: text("status"),
            reason: text("reason"),
            message: text("message"),
            last_transition_time: time::from_model(text("lastTransitionTime").parse().unwrap_or(created)),
            observed_generation: None,
        }
    };
    status["conditions"].as_array().into_iter().flatten().map(read).collect()
}

/// What a user submitted.
#[derive(Clone, Debug, Default)]
pub struct Submitted {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The kind and UID of its controlling owner.
    pub owner: Option<(String, String)>,
    pub created: Time,
    pub deleting: bool,
    pub user: Option<String>,
    pub queue: Option<String>,
    pub held: bool,
    pub estimated_start: Option<Time>,
    pub suspended: bool,
    pub pods: u32,
    pub gpus: Amount,
    pub conditions: Vec<Condition>,
    /// Whether it succeeded, and how it ended.
    pub outcome: Option<(bool, String)>,
    pub has_running_pods: bool,
    pub phase: Option<Phase>,
    pub retries: u32,
    pub attempt: Option<u32>,
    pub attempts: Vec<Attempt>,
}

impl Submitted {
    /// The condition of this type, if it is true.
    pub fn holding(&self, type_: &str) -> Option<&Condition> {
        conditions::find(&self.conditions, type_).filter(|condition| condition.status == "True")
    }

    /// Since when the condition has been true.
    pub fn since(&self, type_: &str) -> Option<Time> {
        self.holding(type_).map(|condition| time::to_model(&condition.last_transition_time))
    }

    /// All that can be said of an object whose spec cannot be read.
    pub fn named(kind: Kind, meta: &ObjectMeta) -> Self {
        let label = |key: &str| meta.labels.as_ref()?.get(key).cloned();
        let annotation = |key: &str| meta.annotations.as_ref()?.get(key);
        let owner = meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        Self {
            kind,
            namespace: meta.namespace.clone().unwrap_or_default(),
            name: meta.name.clone().unwrap_or_default(),
            uid: meta.uid.clone().unwrap_or_default(),
            owner: owner.map(|owner| (owner.kind.clone(), owner.uid.clone())),
            created: meta.creation_timestamp.as_ref().map(time::to_model).unwrap_or_default(),
            deleting: meta.deletion_timestamp.is_some(),
            user: label("workload.codeflare.dev/user"),
            queue: label(names::QUEUE),
            held: annotation(names::HOLD).is_some_and(|value| value == "true"),
            estimated_start: annotation(names::ESTIMATED_START).and_then(|time| time.parse().ok()),
            ..Self::default()
        }
    }

    /// `status` is the object's own, as JSON.
    pub fn of(kind: Kind, job: jobs::Job, status: &serde_json::Value, config: &Config) -> Self {
        let draft = jobs::draft_workload(job, &Environment::default(), config);
        let (pods, gpus) = draft.map(|workload| size(&workload, config)).unwrap_or_default();
        let named = Self::named(kind, job.meta());
        let conditions = conditions_in(status, named.created);
        let count = |key: &str| status[key].as_u64().and_then(|n| u32::try_from(n).ok()).unwrap_or(0);
        let wrapper = if let jobs::Job::AppWrapper(wrapper) = job { wrapper.status.as_ref() } else { None };
        let (has_running_pods, retries) = match kind {
            Kind::AppWrapper => (conditions::holds(&conditions, "PodsReady"), count("resettingCount")),
            Kind::PyTorchJob => (conditions::holds(&conditions, "Running"), count("recreatedPods")),
            Kind::Job | Kind::Workload => (count("ready") > 0, count("failed")),
        };
        Self {
            suspended: job.is_suspended(),
            pods,
            gpus,
            conditions,
            outcome: job.outcome().map(|outcome| (outcome.succeeded, outcome.message)),
            has_running_pods,
            phase: wrapper.and_then(|status| status.phase),
            retries,
            attempt: wrapper.and_then(|status| status.attempt),
            attempts: wrapper.map(|status| status.attempts.clone()).unwrap_or_default(),
            ..named
        }
    }
}

/// A Workload: a job's place in its queue.
#[derive(Clone, Debug, Default)]
pub struct Ticket {
    /// The Workload as a job in its own right.
    pub own: Submitted,
    pub priority: i32,
    pub active: bool,
    pub time_limit: Option<i32>,
    pub is_out_of_time: bool,
    pub admitted_to: Option<String>,
    pub retry_at: Option<Time>,
    pub order: QueueOrder,
    /// The quota that it holds.
    pub usage: Vec<Share>,
}

impl Ticket {
    pub fn of(workload: &Workload, config: &Config) -> Self {
        let mut own = Submitted::named(Kind::Workload, &workload.metadata);
        own.queue.clone_from(&workload.spec.queue_name);
        own.conditions = workload.conditions().to_vec();
        own.has_running_pods = true;
        own.outcome = own.holding("Finished").map(|mark| (mark.reason == "Succeeded", mark.message.clone()));
        if own.owner.as_ref().is_none_or(|(kind, _)| Kind::parse(kind).is_none()) {
            (own.pods, own.gpus) = size(workload, config);
        }
        let requeue = workload.status.as_ref().and_then(|status| status.requeue_state.as_ref());
        let stats = workload.status.iter().flat_map(|status| &status.scheduling_stats);
        let timed_out = stats
            .flat_map(|stats| &stats.evictions)
            .any(|e| e.underlying_cause == "MaximumExecutionTimeExceeded");
        Self {
            is_out_of_time: timed_out && workload.spec.active == Some(false),
            own,
            priority: workload.spec.priority.unwrap_or(0),
            active: workload.spec.active != Some(false),
            time_limit: workload.spec.maximum_execution_time_seconds,
            admitted_to: workload.admission().map(|admission| admission.cluster_queue.clone()),
            retry_at: requeue.and_then(|state| state.requeue_at.as_ref()).map(time::to_model),
            order: queue_order(workload, config),
            usage: usage(workload),
        }
    }

    pub fn has_quota(&self) -> bool {
        self.admitted_to.is_some() && self.own.outcome.is_none()
    }

    pub fn reserved_at(&self) -> Option<Time> {
        self.own.since("QuotaReserved")
    }

    /// Whether its queue counts it as running.
    pub fn is_admitted(&self) -> bool {
        self.has_quota() && self.own.holding("Admitted").is_some()
    }

    /// Whether it competes for its turn.
    pub fn is_in_line(&self, now: Time) -> bool {
        let cause = self.own.holding(names::WAITING).map_or("", |mark| &mark.reason);
        let is_over = self.own.outcome.is_some() || self.own.deleting || !self.active;
        let is_kept_out =
            matches!(cause, "Never" | "Held" | "ResourceQuota") || self.retry_at.is_some_and(|at| at > now);
        self.admitted_to.is_none() && !is_over && !is_kept_out
    }
}

/// What the admission grants, less the part of pods that are no longer needed.
fn usage(workload: &Workload) -> Vec<Share> {
    let mut usage = Vec::new();
    for set in workload.admission().into_iter().flat_map(|admission| &admission.pod_set_assignments) {
        let spare =
            workload.status.iter().flat_map(|status| &status.reclaimable_pods).find(|p| p.name == set.name);
        let count = i128::from(set.count.unwrap_or(1).max(1));
        let needed = (count - i128::from(spare.map_or(0, |pods| pods.count))).max(0);
        for (resource, total) in &set.resource_usage {
            let total = quantity::parse(&total.0).unwrap_or_default();
            usage.push(Share {
                flavor: set.flavors.get(resource).cloned().unwrap_or_default(),
                resource: resource.clone(),
                used: Amount::from_millis(total.millis().saturating_mul(needed) / count),
                ..Share::default()
            });
        }
    }
    usage
}

/// Pods and GPUs in all.
fn size(workload: &Workload, config: &Config) -> (u32, Amount) {
    let sets = translate::workload::pod_sets(workload, &Environment::default(), config).unwrap_or_default();
    let pods = sets.iter().fold(0_u32, |pods, set| pods.saturating_add(set.count));
    (pods, sets.iter().map(|set| set.shape.requests.gpus() * set.count).sum())
}
