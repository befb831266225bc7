//! What is kept of a job and of its Workload. Templates are dropped as objects arrive.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use serde::Serialize;

use super::Subject;
use crate::api::appwrapper::{Attempt, Phase};
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::{names, time};
use crate::kinds;
use crate::model::{Amount, Time};
use crate::translate::{self, Environment};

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

/// A status condition of any kind of object.
#[derive(Clone, Debug, PartialEq)]
pub struct Mark {
    pub name: String,
    pub holds: bool,
    pub reason: String,
    pub message: String,
    pub since: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks(pub Vec<Mark>);

impl Marks {
    pub fn of(conditions: &[Condition]) -> Self {
        let mark = |condition: &Condition| Mark {
            name: condition.type_.clone(),
            holds: condition.status == "True",
            reason: condition.reason.clone(),
            message: condition.message.clone(),
            since: Some(time::to_model(&condition.last_transition_time)),
        };
        Self(conditions.iter().map(mark).collect())
    }

    /// Conditions of a PyTorchJob or a batch Job, in which any field may be missing.
    fn of_loose(conditions: &serde_json::Value) -> Self {
        let mark = |condition: &serde_json::Value| {
            let text = |key: &str| condition[key].as_str().unwrap_or_default().to_owned();
            Mark {
                name: text("type"),
                holds: text("status") == "True",
                reason: text("reason"),
                message: text("message"),
                since: text("lastTransitionTime").parse().ok(),
            }
        };
        Self(conditions.as_array().into_iter().flatten().map(mark).collect())
    }

    pub fn find(&self, name: &str) -> Option<&Mark> {
        self.0.iter().find(|mark| mark.name == name)
    }

    pub fn holding(&self, name: &str) -> Option<&Mark> {
        self.find(name).filter(|mark| mark.holds)
    }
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
    pub marks: Marks,
    /// Whether it succeeded, and how it ended.
    pub outcome: Option<(bool, String)>,
    pub has_running_pods: bool,
    pub phase: Option<Phase>,
    pub retries: u32,
    pub attempt: Option<u32>,
    pub attempts: Vec<Attempt>,
}

impl Submitted {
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
    pub fn of(kind: Kind, job: kinds::Job, status: &serde_json::Value, config: &Config) -> Self {
        let draft = kinds::draft_workload(job, &Environment::default(), config);
        let (pods, gpus) = draft.map(|workload| size(&workload, config)).unwrap_or_default();
        let marks = Marks::of_loose(&status["conditions"]);
        let count = |key: &str| status[key].as_u64().and_then(|n| u32::try_from(n).ok()).unwrap_or(0);
        let wrapper = if let kinds::Job::AppWrapper(wrapper) = job { wrapper.status.as_ref() } else { None };
        let (has_running_pods, retries) = match kind {
            Kind::AppWrapper => (marks.holding("PodsReady").is_some(), count("resettingCount")),
            Kind::PyTorchJob => (marks.holding("Running").is_some(), count("recreatedPods")),
            Kind::Job | Kind::Workload => (count("ready") > 0, count("failed")),
        };
        Self {
            suspended: job.is_suspended(),
            pods,
            gpus,
            marks,
            outcome: job.outcome().map(|outcome| (outcome.succeeded, outcome.message)),
            has_running_pods,
            phase: wrapper.and_then(|status| status.phase),
            retries,
            attempt: wrapper.and_then(|status| status.attempt),
            attempts: wrapper.map(|status| status.attempts.clone()).unwrap_or_default(),
            ..Self::named(kind, job.meta())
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
    pub admitted_to: Option<String>,
    pub retry_at: Option<Time>,
}

impl Ticket {
    pub fn of(workload: &Workload, config: &Config) -> Self {
        let mut own = Submitted::named(Kind::Workload, &workload.metadata);
        own.queue.clone_from(&workload.spec.queue_name);
        own.marks = Marks::of(workload.conditions());
        own.has_running_pods = true;
        own.outcome =
            own.marks.holding("Finished").map(|mark| (mark.reason == "Succeeded", mark.message.clone()));
        if own.owner.as_ref().is_none_or(|(kind, _)| Kind::parse(kind).is_none()) {
            (own.pods, own.gpus) = size(workload, config);
        }
        let requeue = workload.status.as_ref().and_then(|status| status.requeue_state.as_ref());
        Self {
            own,
            priority: workload.spec.priority.unwrap_or(0),
            active: workload.spec.active != Some(false),
            time_limit: workload.spec.maximum_execution_time_seconds,
            admitted_to: workload.admission().map(|admission| admission.cluster_queue.clone()),
            retry_at: requeue.and_then(|state| state.requeue_at.as_ref()).map(time::to_model),
        }
    }
}

/// Pods and GPUs in all.
fn size(workload: &Workload, config: &Config) -> (u32, Amount) {
    let sets = translate::workload::pod_sets(workload, &Environment::default(), config).unwrap_or_default();
    let pods = sets.iter().fold(0_u32, |pods, set| pods.saturating_add(set.count));
    (pods, sets.iter().map(|set| set.shape.requests.gpus() * set.count).sum())
}
