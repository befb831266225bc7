//! What is kept of a job and of its Workload. Templates are dropped as objects arrive.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use serde::{Deserialize, Serialize};

use super::{ArrayView, Dependency, ElasticView, Membership, Share, Subject};
use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::attempt::Attempt;
use crate::api::config::Config;
use crate::api::gpu_time::GpuTime;
use crate::api::kueue::Workload;
use crate::api::{conditions, names, time};
use crate::jobs::kinds::{self, Adapter, Hold, KindInfo, Origin, Workloads, appwrapper};
use crate::jobs::{self, Job, ownership};
use crate::lifecycle::{attempts, eviction, resize};
use crate::model::{Amount, Pod, Time, is_gpu};
use crate::server::visibility::line::Ticket;
use crate::translate::pod::RawPod;
use crate::translate::{self, Environment, quantity};

/// A kind in the registry, or a Workload that belongs to none of those.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind(pub &'static KindInfo);

impl Kind {
    pub const WRAPPER: Self = Self(&appwrapper::INFO);
    pub const WORKLOAD: Self = Self(&KindInfo {
        short_name: Some("kwl"),
        origin: Origin::Muster,
        hold: Hold::Never,
        ..KindInfo::new("kueue.x-k8s.io/v1beta2", "Workload")
    });

    pub fn all() -> impl Iterator<Item = Self> {
        let jobs = kinds::queueable().map(Adapter::info);
        jobs.map(Self).chain([Self::WORKLOAD])
    }

    pub fn subject(self) -> Subject {
        if self == Self::WORKLOAD { Subject::Workload } else { Subject::Job(self) }
    }

    /// kubectl's names for the kind.
    pub fn parse(text: &str) -> Option<Self> {
        Self::all().find(|kind| kind.0.is_called(text))
    }

    pub fn word(self) -> String {
        self.0.word()
    }
}

impl Default for Kind {
    fn default() -> Self {
        Self::WRAPPER
    }
}

impl fmt::Debug for Kind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0.name)
    }
}

impl Serialize for Kind {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.0.name)
    }
}

/// Whether it has a queue label, and pods that no gate has ever held. A pod is judged with its owner.
pub fn is_ungated(job: &Job) -> bool {
    job.info().hold == Hold::Gate && !job.info().is_held(&job.value()) && !is_a_jobs_pod(job)
}

pub fn is_a_jobs_pod(job: &Job) -> bool {
    let owner = ownership::controller(job.meta()).filter(|_| job.info().is_pod());
    owner.and_then(ownership::adapter_of).is_some()
}

/// What a user submitted.
#[derive(Clone, Debug, Default)]
pub struct JobRecord {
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
    /// The admin who holds it.
    pub held_by: Option<String>,
    pub estimated_start: Option<Time>,
    pub suspended: bool,
    pub is_scaled_to_zero: bool,
    pub is_ungated: bool,
    /// It is to run in another cluster.
    pub is_dispatched: bool,
    /// For a pod that waits with others: their group.
    pub group: Option<String>,
    /// The name of the Workload that someone else makes for it.
    pub prebuilt: Option<String>,
    /// The name that muster gives its Workload, if it has just one.
    pub workload: Option<String>,
    pub pods: u32,
    pub gpus: Amount,
    pub conditions: Vec<Condition>,
    /// Whether it succeeded, and how it ended.
    pub outcome: Option<(bool, String)>,
    pub has_running_pods: bool,
    /// For a Workload: the job, queued pod by pod, that made its pod.
    pub part_of: Option<String>,
    pub array: Option<Box<ArrayView>>,
    pub member_of: Option<Membership>,
    pub after: Vec<Dependency>,
    pub phase: Option<Phase>,
    pub retries: u32,
    pub attempt: Option<u32>,
    pub attempts: Vec<Attempt>,
}

impl JobRecord {
    /// The condition of this type, if it is true.
    pub fn holding(&self, type_: &str) -> Option<&Condition> {
        conditions::find(&self.conditions, type_).filter(|condition| condition.status == "True")
    }

    /// Since when the condition has been true.
    pub fn since(&self, type_: &str) -> Option<Time> {
        self.holding(type_).map(|condition| time::to_model(&condition.last_transition_time))
    }

    /// The record that has its attempts.
    pub fn history<'a>(&'a self, workload: Option<&'a WorkloadRecord>) -> &'a Self {
        workload.filter(|_| self.kind != Kind::WRAPPER).map_or(self, |workload| &workload.own)
    }

    /// All that can be said of an object whose spec cannot be read.
    pub fn named(kind: Kind, meta: &ObjectMeta) -> Self {
        let label = |key: &str| meta.labels.as_ref()?.get(key).cloned();
        let annotation = |key: &str| meta.annotations.as_ref()?.get(key);
        // Kueue's Workloads of serving kinds have no controller.
        let sole = meta
            .owner_references
            .iter()
            .flatten()
            .find(|owner| Some(&owner.uid) == label(names::JOB_UID).as_ref());
        let owner = ownership::controller(meta).or(sole);
        Self {
            kind,
            namespace: meta.namespace.clone().unwrap_or_default(),
            name: meta.name.clone().unwrap_or_default(),
            uid: meta.uid.clone().unwrap_or_default(),
            owner: owner.map(|owner| (owner.kind.clone(), owner.uid.clone())),
            created: meta.creation_timestamp.as_ref().map(time::to_model).unwrap_or_default(),
            deleting: meta.deletion_timestamp.is_some(),
            user: meta
                .annotations
                .as_ref()
                .and_then(|all| all.get(names::USER).cloned())
                .or(label(names::WRAPPER_USER)),
            queue: label(names::QUEUE),
            part_of: label(names::PART_OF),
            held: annotation(names::HOLD).is_some_and(|value| value == "true"),
            held_by: annotation(names::HELD_BY).map(|admin| admin.to_string()),
            estimated_start: annotation(names::ESTIMATED_START).and_then(|time| time.parse().ok()),
            ..Self::default()
        }
    }

    pub fn of(job: &Job, config: &Config) -> Self {
        let (pods, gpus) = match job.info().is_pod() {
            // One that has a node could no longer be queued, and so has no draft.
            true => (
                1,
                RawPod::deserialize(job.value())
                    .map(|pod| Pod::from(pod).requests.gpus())
                    .unwrap_or_default(),
            ),
            false => {
                let draft = jobs::draft_workload(job, &Environment::default(), config);
                draft.map(|workload| size(&workload, config)).unwrap_or_default()
            }
        };
        let copies = match job.workloads() {
            _ if job.info().queues_pod_by_pod => job.pods().unwrap_or(1),
            Workloads::Numbered(copies) => *copies,
            Workloads::One | Workloads::Shared(_) => 1,
        };
        let (pods, gpus) = (pods.saturating_mul(copies), gpus * copies);
        let wrapper = job.typed::<AppWrapper>().and_then(|wrapper| wrapper.status.as_ref());
        let (named, is_ungated) = (Self::named(Kind(job.info()), job.meta()), is_ungated(job));
        Self {
            is_ungated,
            is_dispatched: job.is_dispatched(),
            prebuilt: job.prebuilt_workload().map(Into::into),
            workload: (*job.workloads() == Workloads::One && !job.is_elastic())
                .then(|| job.workload_name(None)),
            queue: named.queue.clone().filter(|_| !is_ungated),
            suspended: job.is_suspended(),
            is_scaled_to_zero: copies == 0,
            group: match job.workloads() {
                Workloads::Shared(group) if !is_ungated => Some(group.clone()),
                _ => None,
            },
            pods,
            gpus,
            conditions: job.conditions(),
            outcome: job.outcome().map(|outcome| (outcome.succeeded, outcome.message.clone())),
            has_running_pods: job.report().is_running,
            array: job.typed().and_then(ArrayView::of).map(Box::new),
            member_of: job.typed().and_then(Membership::of),
            after: Dependency::all(job.meta().annotations.as_ref()),
            phase: wrapper.and_then(|status| status.phase),
            retries: job.report().retries,
            attempt: wrapper.and_then(|status| status.attempt),
            attempts: wrapper.map(|status| status.attempts.clone()).unwrap_or_default(),
            ..named
        }
    }
}

/// A pod of a group.
pub struct Member {
    pub namespace: String,
    pub group: String,
    pub is_alive: bool,
    pub is_running: bool,
}

impl Member {
    pub fn of(pod: &Job) -> Option<Self> {
        let Workloads::Shared(group) = pod.workloads() else { return None };
        let is_alive = pod.outcome().is_none() && !pod.is_deleted();
        let is_running = is_alive && pod.report().is_running;
        Some(Self { namespace: pod.meta().namespace.clone()?, group: group.clone(), is_alive, is_running })
    }
}

/// A Workload: a job's place in its queue.
#[derive(Clone, Debug, Default)]
pub struct WorkloadRecord {
    /// The Workload as a job in its own right.
    pub own: JobRecord,
    pub priority: i32,
    pub active: bool,
    pub time_limit: Option<i32>,
    pub is_out_of_time: bool,
    pub admitted_to: Option<String>,
    pub ticket: Ticket,
    pub user: String,
    /// The quota that it holds.
    pub usage: Vec<Share>,
    pub elastic: Option<Box<ElasticView>>,
    pub gpu_time: Option<GpuTime>,
    /// When its notice ends.
    pub stop_at: Option<Time>,
    /// The cluster that was chosen for it, and that one's address.
    pub cluster: Option<String>,
    pub server: Option<String>,
}

impl WorkloadRecord {
    pub fn of(workload: &Workload, config: &Config) -> Self {
        let mut own = JobRecord::named(Kind::WORKLOAD, &workload.metadata);
        own.queue.clone_from(&workload.spec.queue_name);
        own.conditions = workload.conditions().to_vec();
        own.has_running_pods = true;
        own.outcome = own.holding("Finished").map(|mark| (mark.reason == "Succeeded", mark.message.clone()));
        (own.attempt, own.attempts) = (attempts::latest(workload), attempts::of(workload).to_vec());
        // Thousands may wait, and those that are shown as their jobs need not be measured.
        let owner = own.owner.as_ref().and_then(|(kind, _)| Kind::parse(kind));
        if workload.admission().is_some() || owner.is_none_or(|kind| kind.subject().is_optional()) {
            (own.pods, own.gpus) = size(workload, config);
        }
        if own.gpus == Amount::ZERO && translate::workload::has_claims(workload) {
            own.gpus = charged_gpus(workload);
        }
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
            ticket: Ticket::of(workload, config),
            user: crate::lifecycle::history::submitter(workload, None).into(),
            usage: usage(workload),
            elastic: ElasticView::of(workload).map(Box::new),
            gpu_time: workload.status.as_ref().and_then(|status| status.gpu_time.clone()),
            stop_at: eviction::notice(workload).map(|(_, stop_at)| stop_at),
            cluster: workload.cluster().map(Into::into),
            server: workload.dispatch().and_then(|it| it.server.clone()),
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

/// As the controller counts them, which alone knows what a pod's claims come to.
fn charged_gpus(workload: &Workload) -> Amount {
    let granted = usage(workload).into_iter().filter(|it| is_gpu(&it.resource)).map(|it| it.used);
    let requests = workload.status.iter().flat_map(|status| &status.resource_requests);
    let asked = requests.filter_map(|set| quantity::parse_all(&set.resources.parse().ok()?).ok());
    granted.sum::<Amount>().max(asked.map(|all| all.gpus()).sum())
}

/// Pods and GPUs in all, as far as they are admitted if they are. An elastic gang waits for its fewest.
fn size(workload: &Workload, config: &Config) -> (u32, Amount) {
    let sets = translate::workload::pod_sets(workload, &Environment::default(), config).unwrap_or_default();
    let assignments = || workload.admission().into_iter().flat_map(|it| &it.pod_set_assignments);
    let sets = sets.iter().zip(&workload.spec.pod_sets);
    sets.fold((0_u32, Amount::ZERO), |(pods, gpus), (set, declared)| {
        let count = match assignments().find(|it| it.name == declared.name).and_then(|it| it.count) {
            Some(grown) if grown > declared.count => translate::count(grown),
            None if resize::pod_set(workload).is_some() => set.min_count.unwrap_or(set.count),
            admitted => set.count.min(admitted.map_or(u32::MAX, translate::count)),
        };
        (pods.saturating_add(count), gpus + set.shape.requests.gpus() * count)
    })
}
