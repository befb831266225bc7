//! The reconciler of Kubeflow's training jobs: a pod and a Service for each replica, restart and
//! run policy, and status.
//!
//! Only `framework` knows a framework. It describes a job as a `Blueprint`, and the rest works from that.

mod blueprint;
mod census;
mod conditions;
mod framework;
mod progress;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

pub use self::conditions::show_waiting;
use crate::api::config::Config;
use crate::api::pytorchjob::{JobStatus, PyTorchJob};
use crate::jobs::Job;
use crate::model::{Name, Pod, Span, Time};

/// A job and what it owns. The effects of the last plan must show in it.
#[derive(Clone, Copy, Debug)]
pub struct Seen<'a> {
    pub job: &'a PyTorchJob,
    pub pods: &'a [&'a Pod],
    /// Pods of its present run that succeeded and have since been deleted.
    pub collected: &'a [&'a Pod],
    pub services: &'a [Name],
    pub has_autoscaler: bool,
    /// For a queued job, the most pods that each role may have, by its name in lower case.
    pub admitted: Option<&'a BTreeMap<String, u32>>,
    /// For an elastic gang, the indexes of its Workers, whatever its spec says.
    pub workers: Option<&'a BTreeSet<u32>>,
    /// The limit on ranks that outlast the master, if one is set.
    pub success_grace: Option<Span>,
    /// Its AppWrapper has its success on record, whatever has become of the pods that showed it.
    pub is_done: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The new status, if it has changed.
    pub status: Option<JobStatus>,
    /// Nothing else may be done until the status is stored.
    pub status_first: bool,
    /// A large job's come over several steps.
    pub create_pods: Vec<NewPod>,
    pub create_services: Vec<Value>,
    pub delete_pods: Vec<Name>,
    pub delete_services: Vec<Name>,
    pub apply_autoscaler: Option<Value>,
    pub delete_autoscaler: bool,
    pub delete_job: bool,
    /// The job ends now, and its pods' logs go with them.
    pub erases_logs: bool,
    pub events: Vec<Note>,
    pub wake_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewPod {
    /// In lower case.
    pub role: Name,
    pub index: u32,
    pub body: Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Whether its status says that it is suspended, which it does until all its old pods are gone.
pub fn is_suspended(job: &PyTorchJob) -> bool {
    job.status.as_ref().is_some_and(|status| conditions::holds(status, conditions::SUSPENDED))
}

/// Whether muster itself makes the job's pods.
pub fn operates(job: &Job, config: &Config) -> bool {
    config.pytorch.reconciler && job.is_ours() && job.typed::<PyTorchJob>().is_some()
}

pub fn step(seen: &Seen, config: &Config, now: Time) -> Plan {
    progress::step(&framework::blueprint(seen, config), seen, now)
}

#[cfg(test)]
mod tests;
