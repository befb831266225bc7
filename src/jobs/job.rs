//! One version of a job of any kind, and what its adapter reads off it.

use std::any::Any;
use std::fmt::Debug;
use std::sync::OnceLock;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta, OwnerReference};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha1::{Digest, Sha1};

use super::draft::{self, PodSetDraft};
use super::kinds::{self, Adapter, Hold, KindInfo, Outcome, Report, Scaling, Workloads};
use super::section;
use crate::api::appwrapper::PodSetInfo;
use crate::api::config::Config;
use crate::api::kueue::{PodSet, ReclaimablePod, Workload};
use crate::api::write::{Kind, Target};
use crate::api::{Json, conditions, names, time};
use crate::translate::{count, stored};

/// The form in which a job is kept.
pub trait Object: Any + Debug + Send + Sync {
    fn meta(&self) -> &ObjectMeta;
    fn to_value(&self) -> serde_json::Result<Value>;
    fn to_text(&self) -> serde_json::Result<String>;
}

/// A job of a kind that has another project's operator.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Untyped {
    metadata: ObjectMeta,
    spec: Json,
    status: Json,
}

/// The types in which a job can be kept.
pub trait HasMeta: Any + Clone + Debug + Send + Sync + Serialize + DeserializeOwned {
    fn meta(&self) -> &ObjectMeta;
    fn meta_mut(&mut self) -> &mut ObjectMeta;
}

macro_rules! has_meta {
    ($($object:ty),*) => {$(
        impl HasMeta for $object {
            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    )*};
}
has_meta!(Untyped, crate::api::appwrapper::AppWrapper, crate::api::pytorchjob::PyTorchJob);

impl<T: HasMeta> Object for T {
    fn meta(&self) -> &ObjectMeta {
        HasMeta::meta(self)
    }

    fn to_value(&self) -> serde_json::Result<Value> {
        serde_json::to_value(self)
    }

    fn to_text(&self) -> serde_json::Result<String> {
        serde_json::to_string(self)
    }
}

pub fn parse<T: HasMeta>(text: &str) -> serde_json::Result<Box<dyn Object>> {
    let mut object: T = serde_json::from_str(text)?;
    crate::api::watch::drop_bookkeeping(object.meta_mut());
    // Parsing leaves spare capacity in every list, and a copy has none.
    Ok(Box::new(object.clone()))
}

#[derive(Debug)]
pub struct Job {
    pub adapter: &'static dyn Adapter,
    object: Box<dyn Object>,
    is_suspended: bool,
    is_ours: bool,
    is_dispatched: bool,
    is_elastic: bool,
    has_references: bool,
    workloads: Workloads,
    report: Report,
    pods: Option<u32>,
    /// Whether `unlock` and `stop` have been found to have nothing to do. A waiting job is asked often.
    is_unlocked: OnceLock<()>,
    is_stopped: OnceLock<()>,
    /// The pod sets that have done some of their work, and the most pods that each still needs.
    remaining: Vec<(String, u32)>,
}

/// What admission gives one pod set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Start {
    pub count: u32,
    pub info: PodSetInfo,
}

/// The reference with which an object controls another.
pub fn owner_reference(kind: Kind, meta: &ObjectMeta) -> OwnerReference {
    OwnerReference {
        api_version: kind.api_version,
        kind: kind.name,
        name: meta.name.clone().unwrap_or_default(),
        uid: meta.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    }
}

impl Job {
    pub fn read(adapter: &'static dyn Adapter, text: &str) -> serde_json::Result<Self> {
        let object = adapter.parse(text)?;
        let (value, info) = (object.to_value()?, adapter.info());
        let (sets, workloads) = (adapter.pod_sets(&value).ok(), adapter.workloads(&value));
        let remaining = sets.iter().flatten().filter_map(|set| Some((set.name.clone(), set.remaining?)));
        Ok(Self {
            adapter,
            object,
            is_suspended: info.is_suspended(&value),
            is_ours: info.is_held(&value),
            is_dispatched: info.is_dispatched(&value),
            is_elastic: info.is_elastic(&value) && workloads == Workloads::One && !info.is_dispatched(&value),
            has_references: !adapter.references(&value).is_empty(),
            workloads,
            report: adapter.report(&value["status"]),
            pods: sets.as_ref().map(|sets| sets.iter().map(|set| set.replicas).fold(0, u32::saturating_add)),
            remaining: remaining.collect(),
            is_unlocked: OnceLock::new(),
            is_stopped: OnceLock::new(),
        })
    }

    /// `None` unless it is a readable object of a kind in the registry.
    pub fn of_value(object: &Value) -> Option<Self> {
        Self::read(kinds::known(&Kind::of_object(object))?, &object.to_string()).ok()
    }

    /// The job as its operator reads it, if muster is the operator of its kind.
    pub fn typed<T: Object>(&self) -> Option<&T> {
        (&*self.object as &dyn Any).downcast_ref()
    }

    /// What `read` makes the same job of.
    pub fn text(&self) -> serde_json::Result<String> {
        self.object.to_text()
    }

    pub fn value(&self) -> Value {
        let mut value = self.object.to_value().unwrap_or_default();
        // The items of a list have neither.
        section(&mut value, &[]).extend([
            ("apiVersion".into(), self.info().api_version.into()),
            ("kind".into(), self.info().name.into()),
        ]);
        value
    }

    pub fn info(&self) -> &'static KindInfo {
        self.adapter.info()
    }

    pub fn meta(&self) -> &ObjectMeta {
        self.object.meta()
    }

    pub fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.meta().labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn target(&self) -> Target {
        Target::new(self.info().kind(), self.meta())
    }

    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// False if its `managedBy` hands it to some other controller, or its pods were not gated.
    pub fn is_ours(&self) -> bool {
        self.is_ours
    }

    /// Its report, unless it is a pod that is being deleted, whose phase says only how it took being told to stop.
    pub fn own_report(&self) -> Option<&Report> {
        (!(self.is_gated() && self.is_deleted())).then_some(&self.report)
    }

    /// Whether it is to run in another cluster. Admission then changes nothing in it but `suspend`.
    pub fn is_dispatched(&self) -> bool {
        self.is_dispatched
    }

    /// Whether it is held by gates on its pods. It is then never suspended, and is stopped by deleting them.
    pub fn is_gated(&self) -> bool {
        self.info().hold == Hold::Gate
    }

    /// Whether its admission follows its size as it runs.
    pub fn is_elastic(&self) -> bool {
        self.is_elastic
    }

    /// Whether it takes pod templates from other objects.
    pub fn has_references(&self) -> bool {
        self.has_references
    }

    /// The name of the Workload that someone else makes for it.
    pub fn prebuilt_workload(&self) -> Option<&str> {
        let said = self.meta().annotations.as_ref().and_then(|all| all.get(names::PREBUILT));
        let name = said.map(String::as_str).filter(|it| !it.is_empty()).or(self.label(names::PREBUILT));
        name.filter(|name| !name.is_empty() && self.workloads == Workloads::One)
    }

    pub fn workloads(&self) -> &Workloads {
        &self.workloads
    }

    /// The object of this kind and name that it makes as it starts.
    pub fn component(&self, kind: &str, name: &str) -> Option<Value> {
        let components = &self.typed::<crate::api::appwrapper::AppWrapper>()?.spec.components;
        let likely = components.iter().filter(|it| it.template.text().contains(kind));
        likely.map(|it| it.template.value()).find(|it| it["kind"] == kind && it["metadata"]["name"] == name)
    }

    pub fn is_deleted(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    /// How it ended, once its quota may go with its last pod.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.report.outcome.as_ref().filter(|_| !self.report.is_winding_up)
    }

    /// The most pods that it has at once, as it is scaled now.
    pub fn pods(&self) -> Option<u32> {
        self.pods
    }

    pub fn conditions(&self) -> Vec<Condition> {
        let created = self.meta().creation_timestamp.as_ref().map(time::to_model).unwrap_or_default();
        conditions::read(&self.value()["status"], created)
    }

    /// The name that Kueue gives it too, so that an existing Workload is found again.
    pub fn workload_name(&self, index: Option<u32>) -> String {
        if let Some(name) = self.prebuilt_workload() {
            return name.into();
        }
        let name = index.map_or_else(|| self.name().into(), |index| format!("{}-{index}", self.name()));
        let (info, uid) = (self.info(), self.meta().uid.as_deref().unwrap_or_default());
        let hash = Sha1::digest([info.name, info.group(), &name, uid].join("\n"));
        let prefix: String = format!("{}-{name}", info.word()).chars().take(247).collect();
        format!("{}-{:02x}{:02x}{:x}", prefix.trim_end_matches('.'), hash[0], hash[1], hash[2] >> 4)
    }

    /// Its pods as they will really be, cut down to what scheduling reads. `start` does not change them.
    pub fn pod_sets(&self, config: &Config) -> Result<Vec<PodSet>, String> {
        draft::pod_sets(self.drafts(config)?)
    }

    pub(super) fn drafts(&self, config: &Config) -> Result<Vec<PodSetDraft>, String> {
        self.adapter.drafts(self, config)
    }

    /// How many of the `declared` pods of one of its pod sets it will not need again.
    pub fn spare(&self, pod_set: &str, declared: u32) -> u32 {
        let remaining = self.remaining.iter().find(|(name, _)| name == pod_set);
        remaining.map_or(0, |(_, remaining)| declared.saturating_sub(*remaining))
    }

    pub fn reclaimable(&self, workload: &Workload) -> Vec<ReclaimablePod> {
        let spare = |set: &PodSet| ReclaimablePod {
            name: set.name.clone(),
            count: stored(self.spare(&set.name, count(set.count))),
        };
        let sets = workload.spec.pod_sets.iter().filter(|_| !self.remaining.is_empty());
        sets.map(spare).filter(|pods| pods.count > 0).collect()
    }

    /// Whether it has been edited to run more pods at once than it was admitted with. After a partial
    /// admission that may not show in `pod_sets`.
    pub fn outgrows(&self, workload: &Workload) -> bool {
        let Some(admission) = workload.admission().filter(|_| !self.is_suspended && !self.is_elastic) else {
            return false;
        };
        let sets = self.adapter.pod_sets(&self.value()).unwrap_or_default();
        sets.iter().zip(&admission.pod_set_assignments).any(|(set, admitted)| {
            let most = set.replicas.min(set.remaining.unwrap_or(u32::MAX));
            matches!(set.scaling, Scaling::Partial(_))
                && admitted.count.is_some_and(|pods| most > count(pods))
        })
    }

    /// Whether an edit can make a started job need more than it was admitted with.
    pub fn can_outgrow(&self) -> bool {
        let sets = self.adapter.pod_sets(&self.value());
        // A pod that is resized in place is not worth deleting.
        !self.info().is_pod() && sets.is_ok_and(|sets| sets.iter().all(|set| set.scaling != Scaling::Elastic))
    }

    /// A patch of its status that must be stored before `start` or `stop` can go on.
    pub fn unlock(&self) -> Option<Value> {
        until_none(&self.is_unlocked, || (!self.is_dispatched).then(|| self.adapter.unlock(self))?)
    }

    /// The merge patch that unsuspends it, given one `Start` for each of its pod sets.
    pub fn start(&self, starts: &[Start], workload: &Workload) -> Result<Value, String> {
        if self.is_dispatched {
            return Ok(self.suspension(false));
        }
        self.adapter.start(self, starts, workload)
    }

    /// The next merge patch that suspends it and takes back what `start` added. `None` when that is
    /// done, or waits for `unlock`. The Workload is read only if Kueue started the job.
    pub fn stop(&self, workload: &Workload) -> Option<Value> {
        if self.is_dispatched {
            return (!self.is_suspended).then(|| self.suspension(true));
        }
        until_none(&self.is_stopped, || (!self.is_gated()).then(|| self.adapter.stop(self, workload))?)
    }

    /// The merge patch that sets its `suspend` and nothing else. It is empty for a kind that has none.
    pub fn suspension(&self, is_suspended: bool) -> Value {
        let mut patch = serde_json::json!({});
        self.info().set_suspended(&mut patch, is_suspended);
        patch
    }
}

fn until_none(was_none: &OnceLock<()>, patch: impl FnOnce() -> Option<Value>) -> Option<Value> {
    let patch = was_none.get().is_none().then(patch)?;
    if patch.is_none() {
        was_none.get_or_init(|| ());
    }
    patch
}
