//! One adapter for each kind that makes pods, and the registry of them all.

mod custom;
mod field;
mod info;
pub mod pod_group;
mod report;
#[cfg(test)]
mod tests;

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

pub use self::custom::{Uncounted, uncounted};
pub use self::info::{Hold, KindInfo, Origin};
pub(super) use self::info::{at, set};
pub use self::report::{Outcome, Report};
use super::draft::PodSetDraft;
use super::job::{self, Object, Untyped};
use super::references::Reference;
use super::{Job, Start, bare};
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::write::Kind;
use crate::model::Labels;
use crate::validation::FieldErrors;

/// Declares each file's module, and registers its adapters.
macro_rules! registry {
    ($($module:ident: [$($adapter:ident),+],)+) => {
        $(pub mod $module;)+
        static REGISTRY: &[&dyn Adapter] = &[$($(&$module::$adapter,)+)+];
    };
}

registry! {
    appwrapper: [AppWrapper],
    pytorchjob: [PyTorchJob],
    batch_job: [BatchJob],
    jobset: [JobSet],
    trainjob: [TrainJob],
    ray: [RayCluster, RayJob],
    kubeflow: [TF_JOB, MPI_JOB, XGBOOST_JOB, PADDLE_JOB, JAX_JOB],
    pod: [Pod],
    replicated: [Deployment, StatefulSet, REPLICA_SET, REPLICATION_CONTROLLER],
    leader_worker_set: [LeaderWorkerSet],
}

/// All that muster knows about one kind. Only the first three methods have no default.
///
/// Objects stay JSON, so that no field is dropped. No method panics, whatever shape the JSON has.
pub trait Adapter: Sync {
    fn info(&self) -> &KindInfo;

    /// An error starts with the path of its field.
    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String>;

    fn traits(&self, object: &Value) -> Traits;

    fn report(&self, _status: &Value) -> Report {
        Report::default()
    }

    fn workloads(&self, _object: &Value) -> Workloads {
        Workloads::One
    }

    /// For a kind that is held by a gate and shares its Workloads among pods: where a new pod belongs.
    fn member(&self, _pod: &Value) -> Option<Member> {
        None
    }

    /// The job, by its kind and name, whose hold applies to this one too.
    fn parent(&self, _job: &Job) -> Option<(&'static str, String)> {
        None
    }

    /// Changes the name, labels and owners that its Workload would have.
    fn identify(&self, _job: &Job, _workload: &mut ObjectMeta) {}

    /// Adds to a copy of a template what its controller will add to the pods, if scheduling reads it.
    fn anticipate(&self, _template: &mut Value, _object: &Value, _set: &PodSetSpec, _config: &Config) {}

    /// Spells out the templates that its controller would make up, so that a bare job's can be gated.
    fn complete(&self, _object: &mut Value) {}

    /// The other objects from which it takes its pod templates.
    fn references(&self, _object: &Value) -> Vec<Reference> {
        Vec::new()
    }

    /// Puts the templates that its controller will make from such an object where `pod_sets` says they are.
    fn unfold(&self, _object: &mut Value) {}

    /// Takes them out again, and has its controller make the changes that were made to them.
    fn fold(&self, _object: &mut Value) {}

    /// Gives a started job that is edited what `fold` had put in it.
    fn keep_folded(&self, _object: &mut Value, _old: &Value) {}

    /// Has its containers told of a notice.
    fn add_stop_file(&self, object: &mut Value) {
        super::stop_file::add(object);
    }

    /// Makes the object fit to run in an AppWrapper, beyond unsuspending it.
    fn wrap(&self, _object: &mut Value) {}

    /// Refuses what its own API would, where muster's webhook sees it first. `path` leads to the object.
    fn validate(&self, _path: &str, _object: &Value, _context: Context, _errors: &mut FieldErrors) {}

    fn validate_update(&self, _object: &Value, _old: &Value, _errors: &mut FieldErrors) {}

    /// The priority class that it names outside its pod templates.
    fn priority_class(&self, _object: &Value) -> Option<String> {
        None
    }

    /// The fewest pods with which a bare job may be admitted, if that can be fewer than it asks for.
    fn fewest_pods(&self, _object: &Value) -> Result<Option<u32>, String> {
        Ok(None)
    }

    /// Whether its API would refuse a change to its templates now.
    fn is_locked(&self, _object: &Value) -> bool {
        false
    }

    /// A patch of its status that unlocks its templates.
    fn unlock(&self, _job: &Job) -> Option<Value> {
        None
    }

    /// A patch of its status that counts the pods of these indexes as succeeded, if its controller has not.
    fn credit(&self, _object: &Value, _indexes: &[u32]) -> Option<Value> {
        None
    }

    /// Those that its status counts as succeeded, in the form that Kubernetes gives them.
    fn completed_indexes<'a>(&self, _status: &'a Value) -> Option<&'a str> {
        None
    }

    /// The status that a dispatched job, now at `own`, may store for that of its copy, or while it has none.
    fn mirror(&self, _own: &Value, copy: Option<Value>) -> Value {
        copy.unwrap_or_else(|| serde_json::json!({}))
    }

    /// One of its containers, as that stands in a Workload of Kueue's.
    fn as_kueue_records(&self, container: Value) -> Value {
        container
    }

    fn parse(&self, text: &str) -> serde_json::Result<Box<dyn Object>> {
        job::parse::<Untyped>(text)
    }

    /// These four are for a kind whose admission does not go into its own pod templates.
    fn drafts(&self, job: &Job, config: &Config) -> Result<Vec<PodSetDraft>, String> {
        bare::drafts(job, config)
    }

    /// By pod set, what `start` has added to the node selectors of its pods.
    fn node_selectors(&self, job: &Job) -> Vec<(String, Labels)> {
        bare::node_selectors(job)
    }

    fn start(&self, job: &Job, starts: &[Start], workload: &Workload) -> Result<Value, String> {
        bare::start(job, starts, workload)
    }

    fn stop(&self, job: &Job, workload: &Workload) -> Option<Value> {
        bare::stop(job, workload)
    }
}

impl fmt::Debug for dyn Adapter {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.info().name)
    }
}

/// A kind is the same in all of its versions.
pub fn find(group: &str, kind: &str) -> Option<&'static dyn Adapter> {
    REGISTRY.iter().copied().find(|adapter| (adapter.info().name, adapter.info().group()) == (kind, group))
}

/// `None` for a kind whose pod sets must be declared.
pub fn known(kind: &Kind) -> Option<&'static dyn Adapter> {
    find(kind.group(), &kind.name)
}

pub fn of(kind: &Kind) -> &'static dyn Adapter {
    known(kind).unwrap_or(&custom::Custom)
}

/// The kinds that muster can queue without an AppWrapper, if its configuration allows.
pub fn queueable() -> impl Iterator<Item = &'static dyn Adapter> {
    REGISTRY.iter().copied().filter(|adapter| adapter.info().hold != Hold::Never)
}

/// The kinds from which those take their pod templates.
pub fn referents() -> impl Iterator<Item = &'static KindInfo> {
    queueable().flat_map(|adapter| adapter.info().refers_to)
}

/// What to tell an admin about `integrations.frameworks`.
pub fn framework_warnings(config: &Config) -> Vec<String> {
    let Some(listed) = &config.frameworks else { return Vec::new() };
    let queued: Vec<_> = queueable().map(Adapter::info).filter(|it| it.is_queued(config)).collect();
    let unknown = listed.iter().filter(|name| queued.iter().all(|info| info.framework() != **name));
    let unlisted = queued.iter().map(|info| info.framework()).filter(|name| !listed.contains(name));
    (unknown.map(|name| format!("integrations.frameworks: muster queues {name} only inside an AppWrapper")))
        .chain(
            unlisted
                .map(|name| format!("integrations.frameworks leaves out {name}, which muster always queues")),
        )
        .collect()
}

/// Where an object that is being validated stands.
#[derive(Clone, Copy)]
pub enum Context<'a> {
    Component,
    Submitted { is_queued: bool, config: &'a Config },
}

/// How many Workloads a bare job has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Workloads {
    One,
    /// So many, each with all of its pod sets. They are admitted and evicted one by one.
    Numbered(u32),
    /// One of this name, together with other pods.
    Shared(String),
}

/// A pod's place among the Workloads of the job that made it.
pub struct Member {
    pub job: String,
    pub workload: Option<u32>,
    /// It is of the job's first pod set. Any other pod is of its last.
    pub leads: bool,
}

/// A pod template in an object, and how many pods are made from it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodSetSpec {
    /// Its name in the Workload of a bare job.
    pub name: String,
    /// Such as `spec.groups[1].template`. Empty for a Pod.
    pub path: String,
    pub replicas: u32,
    /// The most that it still needs, once some have done their work for good.
    pub remaining: Option<u32>,
    pub scaling: Scaling,
    /// Its pods are numbered from this, with no gap.
    pub first_index: Option<u32>,
    /// The field that bounds what its controller may scale it up to, and so many pods.
    pub grows_to: Option<(String, u32)>,
    /// How many of its pods come only once others are ready or done.
    pub late: u32,
    /// Its late pods may take any time to come, as when they wait for others to be done.
    pub follows_completion: bool,
    /// Its operator may make it from the template as that was before admission, so a bare job's may go unseen.
    pub may_miss_admission: bool,
    /// Declared pod sets may leave it out, as AppWrapper's own controller does.
    pub optional: bool,
    /// The labels that its controller gives the pods, which their anti-affinity may select.
    pub labels: Vec<(&'static str, String)>,
    /// For a JobSet, the pods of each of its Jobs.
    pub pods_per_job: Option<u32>,
}

impl PodSetSpec {
    pub fn pointer(&self) -> String {
        super::template::pointer(&self.path)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scaling {
    /// A change of size needs a new admission.
    #[default]
    Fixed,
    /// It may be scaled while it runs, and is held to what it was admitted with.
    Elastic,
    /// It runs with fewer pods if these fields of the spec are lowered. The first is its size.
    Partial(&'static [&'static str]),
}

/// What an object's spec says about its pods as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    pub coupling: Coupling,
    pub completion: Completion,
    /// Its controller would take a pod that exits with 0 after being told to stop for a success.
    pub counts_stopped_pods: bool,
}

impl Traits {
    pub fn new(coupling: Coupling, completion: Completion) -> Self {
        Self { coupling, completion, counts_stopped_pods: false }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coupling {
    /// Synchronous: no pod can go on without all the others.
    Gang,
    /// It goes on with as few pods as this.
    Elastic { fewest: u32 },
    /// Its own controller replaces each pod by itself.
    #[default]
    Independent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Completion {
    /// It serves until it is stopped.
    #[default]
    Never,
    /// When its status says so. Pods that are left, such as parameter servers, do no more work.
    Reported,
    /// The same, and it is bound to say so once this many pods have succeeded.
    After(u32),
    /// When every pod has succeeded. Its status may say so as soon as the first rank has.
    EveryRank,
}
