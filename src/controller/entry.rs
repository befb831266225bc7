//! One Workload, and the job and pods that it stands for, reconciled as one. A job with several
//! Workloads is in several entries, so all scheduling state is kept by Workload.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use super::commit::{Awaited, Commit};
use super::packed::{Packed, Packer};
use super::reconciler::{Answered, Layouts, Memo, Meter};
use crate::api::appwrapper::AppWrapper;
use crate::api::attempt::Attempt;
use crate::api::config::Config;
use crate::api::kueue::{Admission, PodSetUpdate, ReclaimablePod, Workload, WorkloadStatus};
use crate::api::watch::Identity;
use crate::api::write::Kind;
use crate::api::{conditions, names};
use crate::jobs::kinds::Workloads;
use crate::jobs::ownership::{adapter_of, controller, is_wrapper};
use crate::jobs::{self, Job};
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::request::Waiting;
use crate::lifecycle::workload::{Assumed, FINISHED};
use crate::lifecycle::{attempts, growth};
use crate::model::{self, Allocation, Cause, Name, Pod, Span, Time, WorkloadId};
use crate::operators::appwrapper::{LiveComponent, Observed};
use crate::translate::Environment;
use crate::translate::resource_quota::PodDemand;

pub struct JobEntry {
    pub objects: Objects,
    pub state: ReconcileState,
}

/// As the watches last delivered them.
#[derive(Default)]
pub struct Objects {
    /// See `entry_id`.
    pub id: Name,
    pub namespace: Name,
    pub job: Option<Packed<Arc<Job>>>,
    /// Which of the job's Workloads this is, if it has several.
    pub index: Option<u32>,
    /// For a pod group: its name, and the pods from which `job` is put together.
    pub group: Option<(String, BTreeMap<Name, Arc<Job>>)>,
    /// The objects that an AppWrapper controls.
    pub parts: Vec<LiveComponent>,
    pub workload: Option<Packed<Box<Workload>>>,
}

/// What is known beyond the objects. A restart loses it, and nothing is done twice for that.
#[derive(Default)]
pub struct ReconcileState {
    /// The resource version with which the job was first seen.
    pub arrival: u64,
    pub assumed: Assumed,
    pub commit: Commit,
    pub attempt: AttemptState,
    /// Why the API server refused to create the Workload, or to start the job.
    pub job_refusal: Option<String>,
    /// Why it refused a placeholder or a ProvisioningRequest.
    pub demand_refusal: Option<String>,
    /// Until then a pod may run that no watch has shown, because its create or its release got no reply.
    pub pod_in_doubt_until: Option<Time>,
    /// When a placeholder last gave its node up to another job's pod.
    pub yielded_at: Option<Time>,
    /// Why the job, as it is now, could have no Workload.
    pub flaw: Option<String>,
    /// The scheduler's reason for not admitting it.
    pub waiting: Option<Waiting>,
    pub estimate: Option<Time>,
    pub synced: Option<Synced>,
    pub translation: Option<Translation>,
    /// A digest of the job's generation and labels, when the Workload was last found to match them.
    pub matched: Option<u64>,
    /// The value of the job's priority class has changed.
    pub new_priority: bool,
    pub layouts: Option<Layouts>,
    pub answered: Option<Answered>,
    pub wants_dry_run: bool,
    /// A dry run that was refused is to be made again at once.
    pub retries_dry_run: bool,
    /// The pod counts with which it was found not to fit its namespace's ResourceQuotas.
    pub capped: Option<Vec<u32>>,
    /// The nodes whose fencing it waits for.
    pub unfenced: Vec<Name>,
    /// What an event last said that it is held up by.
    pub announced: Option<Cause>,
    /// The Workload is gone, and is kept here only so that its pods stay charged until they stop.
    pub deleted_workload: Option<Identity>,
    pub meter: Meter,
    pub dispatch: Memo,
    pub history: super::history::Progress,
}

impl ReconcileState {
    /// The admission is stored, or never will be. A refusal is remembered.
    pub fn withdraw_grant(&mut self) {
        self.assumed.grant = None;
        if !matches!(self.commit, Commit::Refused { .. }) {
            self.commit = Commit::Idle;
        }
    }

    /// What reconciling can learn that the scheduler must be told.
    pub fn sync_inputs(&self) -> impl PartialEq + use<> {
        let awaited_answer = self.answered.filter(|_| self.commit.awaits() == Some(Awaited::DryRun));
        (self.flaw.clone(), self.wants_dry_run, awaited_answer)
    }

    /// The scheduler has booked another placement, which must now be stored.
    pub fn assume_move(&mut self, encoded: Result<Admission, String>) {
        match encoded {
            Ok(admission) => self.assumed.moved = Some(admission),
            Err(why) => self.assumed.evict = Some(Evict::unstorable(&why)),
        }
    }
}

/// Forgotten when an attempt begins.
#[derive(Default)]
pub struct AttemptState {
    pub observed: Observed,
    pub departed: Vec<Pod>,
    /// The nodes to which kube-scheduler would not bind an independent pod, and when that was.
    pub unbindable: Vec<(Name, Time)>,
    /// The nodes that were deleted under its slots. Such a slot keeps nobody out of its domain, so it is placed
    /// again even if the node comes back.
    pub deleted_nodes: BTreeSet<Name>,
    pub verdict_awaited_since: Option<Time>,
    /// How often in a row it has tried to have successes counted.
    pub credits: u8,
    /// The gang has been given its placement for the next attempt.
    pub replaced: bool,
    /// The UIDs of objects whose deletion was accepted with no version to wait for.
    pub deleted: BTreeSet<String>,
}

/// What the scheduler was last told.
#[derive(Default)]
pub struct Synced {
    pub workload: model::Workload,
    /// `None` also after a decision of the scheduler's own, so that what is stored is sent again.
    pub allocation: Option<Allocation>,
    /// The version of the Workload from which `allocation` was read.
    pub version: Option<String>,
    pub is_charged: bool,
}

/// The Workload's pod sets, and the generation and status that they were read from.
pub struct Translation {
    /// `None` once something that the templates refer to has changed.
    pub source: Option<TranslationSource>,
    pub pod_sets: Result<Vec<model::PodSet>, String>,
    pub stop_grace: Span,
    pub has_claims: bool,
    /// Worked out only in a namespace that has a ResourceQuota.
    pub demands: Option<Vec<PodDemand>>,
}

#[derive(PartialEq)]
pub struct TranslationSource {
    pub generation: Option<i64>,
    pub reclaimable: Vec<ReclaimablePod>,
    pub has_struck_out: bool,
    pub has_closed_gate: bool,
    pub is_dispatched: bool,
    pub is_hopeless: bool,
    /// A digest of the real pods.
    pub real_pods: u64,
    pub exhausted: Vec<Name>,
    /// What its admission checks add to its pods, and what they keep of flavors that have changed.
    pub updates: Vec<PodSetUpdate>,
}

impl Objects {
    pub fn job(&self) -> Option<&Job> {
        self.job.as_deref()
    }

    pub fn wrapper(&self) -> Option<&AppWrapper> {
        self.job()?.typed()
    }

    /// The job, or those of its components whose kinds are watched for jobs.
    pub fn all_jobs(&self) -> impl Iterator<Item = &Job> {
        self.job().into_iter().chain(self.parts.iter().filter_map(|part| part.job.as_deref()))
    }

    /// Whether a component of an earlier attempt made the pod. The garbage collector takes it.
    pub fn has_replaced_owner_of(&self, pod: &Pod) -> bool {
        let Some(owner) = &pod.owner else { return false };
        let mut parts = self.parts.iter().map(|part| &part.target);
        parts.any(|it| *it.kind.name == *owner.kind && *it.name == *owner.name && *it.uid != *owner.uid)
    }

    /// The Workload that the job would be given now.
    pub fn draft(&self, job: &Job, environment: &Environment, config: &Config) -> Result<Workload, String> {
        let mut draft = jobs::draft_workload(job, environment, config)?;
        if let Some(index) = self.index {
            draft.metadata.name = Some(job.workload_name(Some(index)));
            draft.annotations_mut().insert(names::WORKLOAD_INDEX.into(), index.to_string());
        }
        Ok(draft)
    }

    pub fn attempts(&self) -> &[Attempt] {
        match self.wrapper() {
            Some(wrapper) => wrapper.status.as_ref().map_or(&[], |status| &status.attempts),
            None => self.workload.as_deref().map_or(&[], attempts::of),
        }
    }

    /// The kind of the job, even if only its Workload is left.
    pub fn kind(&self) -> Option<Kind> {
        let of_workload = || {
            self.workload.as_ref()?.owner_references().first().map(|it| Kind::new(&it.api_version, &it.kind))
        };
        self.job().map(|job| job.info().kind()).or_else(of_workload)
    }

    pub fn workload_id(&self) -> Option<WorkloadId> {
        Some(workload_id(&self.namespace, self.workload.as_ref()?.metadata.name.as_ref()?))
    }

    /// Another Workload that it must know of: the prebuilt one that its job has yet to adopt, the one with
    /// which its job grows, or the one that it adds to.
    pub fn related(&self) -> Option<WorkloadId> {
        let name = match (self.job(), self.workload.as_deref()) {
            (Some(job), None) => job.prebuilt_workload()?.into(),
            (Some(job), Some(workload)) => job.is_elastic().then(|| growth::name(workload))?,
            (None, workload) => growth::base_of(workload?)?.clone(),
        };
        Some(workload_id(&self.namespace, &name))
    }

    /// The name of the AppWrapper, even if only its Workload is left.
    pub fn wrapper_name(&self) -> Option<&str> {
        match (self.wrapper(), &self.workload) {
            (Some(wrapper), _) => wrapper.metadata.name.as_deref(),
            (None, Some(workload)) => {
                controller(&workload.metadata).filter(|o| is_wrapper(o)).map(|o| &*o.name)
            }
            (None, None) => None,
        }
    }

    /// Packs the job and the Workload, each if it waits to run in this cluster and has never held quota.
    pub fn pack(&mut self, packer: &mut Packer) {
        let is_new = |job: &Job| {
            let status = job.typed::<AppWrapper>().and_then(|wrapper| wrapper.status.as_ref());
            job.is_suspended()
                && !job.is_dispatched()
                && *job.workloads() == Workloads::One
                && job.report().outcome.is_none()
                && status.is_none_or(|it| it.attempt.is_none() && it.attempts.is_empty())
        };
        let has_past = |it: &WorkloadStatus| {
            it.admission.is_some()
                || it.scheduling_stats.is_some()
                || it.gpu_time.is_some()
                || it.dispatch.is_some()
                || it.cluster_name.is_some()
                || !it.admission_checks.is_empty()
                || conditions::holds(&it.conditions, FINISHED)
        };
        self.job.iter_mut().filter(|_| self.group.is_none()).for_each(|job| job.pack_if(packer, is_new));
        self.workload
            .iter_mut()
            .for_each(|it| it.pack_if(packer, |it| !it.status.as_ref().is_some_and(has_past)));
    }

    /// Drops what was unpacked to read it.
    pub fn put_away(&mut self) {
        self.job.iter_mut().for_each(Packed::put_away);
        self.workload.iter_mut().for_each(Packed::put_away);
    }

    /// If so, it has no quota, checks or attempts, and a search of all entries for those should not unpack it.
    pub fn is_packed(&self) -> bool {
        self.job.as_ref().is_none_or(Packed::is_packed)
            && self.workload.as_ref().is_none_or(Packed::is_packed)
    }

    pub fn is_empty(&self) -> bool {
        self.job.is_none() && self.group.is_none() && self.workload.is_none() && self.parts.is_empty()
    }
}

pub fn workload_id(namespace: &str, name: &str) -> WorkloadId {
    WorkloadId(format!("{namespace}/{name}").into())
}

/// A job's UID, with the number of its Workload if it has several. A Workload of no job has its own UID.
pub fn entry_id(job: &str, index: Option<u32>) -> Name {
    index.map_or_else(|| job.into(), |index| format!("{job}/{index}").into())
}

pub fn group_id(namespace: &str, group: &str) -> Name {
    format!("{namespace}/group/{group}").into()
}

/// The entry of the job that a Workload stands for, if muster can queue jobs of its kind.
pub fn home_of(workload: &Workload) -> Option<Name> {
    let said = |key| workload.annotations().get(key);
    let owners = workload.owner_references();
    // One that is made by hand may have the label too, but has no finalizer.
    let is_orphan = owners.is_empty() && workload.finalizers().iter().any(|it| it == names::IN_USE);
    let is_owner = |job: &String| is_orphan || owners.iter().any(|owner| owner.uid == *job);
    let job = match (controller(&workload.metadata), workload.labels().get(names::JOB_UID)) {
        _ if growth::is_spare_slice(workload) => return None,
        (Some(owner), _) => adapter_of(owner).map(|_| &owner.uid)?,
        // Deleting a job with `--cascade=orphan` leaves only the label, and Kueue's serving kinds have no controller.
        (None, Some(job)) if is_owner(job) => job,
        (None, _) if said(names::IS_GROUP).is_none() => return None,
        (None, _) => return Some(group_id(&workload.namespace()?, &workload.name_any())),
    };
    Some(entry_id(job, said(names::WORKLOAD_INDEX).and_then(|index| index.parse().ok())))
}
