//! One adapter for each kind that makes pods: which pods it makes, how they depend on each other,
//! and how its status says that it has ended.

mod custom;
mod field;
mod job;
mod jobset;
mod kubeflow;
mod pod;
mod ray;
mod replicated;
#[cfg(test)]
mod tests;

use serde_json::Value;

use super::Outcome;
use super::template::items;
use crate::api::write::Kind;
use crate::model::Time;

const REGISTRY: [&dyn Adapter; 15] = [
    &pod::Pod,
    &replicated::Replicated("", "ReplicationController"),
    &replicated::Replicated("apps", "ReplicaSet"),
    &replicated::Deployment,
    &replicated::StatefulSet,
    &job::Job,
    &jobset::JobSet,
    &ray::RayCluster,
    &ray::RayJob,
    &kubeflow::Training("PyTorchJob", "pytorchReplicaSpecs"),
    &kubeflow::Training("TFJob", "tfReplicaSpecs"),
    &kubeflow::Training("MPIJob", "mpiReplicaSpecs"),
    &kubeflow::Training("XGBoostJob", "xgbReplicaSpecs"),
    &kubeflow::Training("PaddleJob", "paddleReplicaSpecs"),
    &kubeflow::Training("JAXJob", "jaxReplicaSpecs"),
];

/// Objects stay JSON, so that no field is dropped. No method panics, whatever shape the JSON has.
pub trait Adapter: Sync {
    /// Its API group and kind. A kind is the same in all of its versions.
    fn name(&self) -> (&'static str, &'static str);

    /// Errors start with a path in the AppWrapper's component.
    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String>;

    fn traits(&self, object: &Value) -> Traits;

    fn report(&self, _status: &Value) -> Report {
        Report::default()
    }

    /// Adds to a copy of a template what its controller will add to the pods, if scheduling reads it.
    fn anticipate(&self, _template: &mut Value, _object: &Value, _set: &Inferred) {}

    /// Makes the object fit to run in an AppWrapper.
    fn wrap(&self, _object: &mut Value) {}
}

/// `None` for a kind whose pod sets must be declared.
pub fn known(kind: &Kind) -> Option<&'static dyn Adapter> {
    REGISTRY.into_iter().find(|adapter| adapter.name() == (kind.group(), &kind.name))
}

pub fn of(kind: &Kind) -> &'static dyn Adapter {
    known(kind).unwrap_or(&custom::Custom)
}

/// A pod template of a known kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inferred {
    pub path: String,
    pub replicas: u32,
    /// How many of those come only once others are ready or done.
    pub late: u32,
    /// Its late pods wait for others to be done, which may take any time.
    pub follows_completion: bool,
    /// Declared pod sets may leave it out, as AppWrapper's own controller does.
    pub optional: bool,
    /// The labels that its controller gives the pods, which their anti-affinity may select.
    pub labels: Vec<(&'static str, String)>,
    /// For a JobSet, the pods of each of its Jobs.
    pub pods_per_job: Option<u32>,
}

/// What an object's spec says about its pods as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    pub coupling: Coupling,
    pub completion: Completion,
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

/// What an object's status says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub outcome: Option<Outcome>,
    pub ended_at: Option<Time>,
    /// Its pods that have succeeded, collected ones included, if it counts them.
    pub succeeded_pods: Option<u32>,
    /// The kind has no status in which it could ever say how it ended.
    pub is_mute: bool,
}

impl Report {
    /// From the first true condition among those that stand for success and for failure.
    fn from_conditions(status: &Value, success: &[&str], failure: &[&str]) -> Self {
        let mut holding = items(&status["conditions"]).iter().filter(|each| each["status"] == "True");
        let found = holding.find_map(|condition| {
            let kind = condition["type"].as_str()?;
            (success.contains(&kind) || failure.contains(&kind)).then(|| Self {
                outcome: Some(Outcome {
                    succeeded: success.contains(&kind),
                    message: text(&condition["message"]),
                }),
                ended_at: time(&status["completionTime"]).or(time(&condition["lastTransitionTime"])),
                ..Self::default()
            })
        });
        found.unwrap_or_default()
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn time(value: &Value) -> Option<Time> {
    value.as_str()?.parse().ok()
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

/// Clears the field that keeps an object from running.
fn unsuspend(object: &mut Value, pointer: &str) {
    if let Some(suspend) = object.pointer_mut(pointer) {
        *suspend = false.into();
    }
}

/// An object that deleted itself before its outcome was read would look as if someone had deleted it.
fn outlive_the_verdict(object: &mut Value, ttl_pointer: &str) {
    const SHORTEST_TTL: u32 = 600;
    if let Some(ttl) =
        object.pointer_mut(ttl_pointer).filter(|ttl| number(ttl).is_some_and(|s| s < SHORTEST_TTL))
    {
        *ttl = SHORTEST_TTL.into();
    }
}
