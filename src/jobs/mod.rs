//! The kinds of job that muster queues: what each asks for, and how it is started and stopped.
//!
//! Templates stay JSON throughout, and changes leave as merge patches, so no field is ever lost.

pub mod batch;
pub mod component;
mod draft;
pub mod dry_run;
mod infer;
pub mod kinds;
pub mod ownership;
pub mod pytorch;
mod template;
mod topology;
mod unwrapped;
mod wrapper;

pub use draft::{draft_workload, same_pod_sets};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde_json::{Value, json};
use sha1::{Digest, Sha1};
pub use template::{list, section};

use self::batch::BatchJob;
use self::kinds::Report;
use crate::api::appwrapper::{AppWrapper, Component, PodSetInfo};
use crate::api::config::Config;
use crate::api::kueue::{PodSet, ReclaimablePod, Workload};
use crate::api::pytorchjob::PyTorchJob;
use crate::api::write::Kind;
use crate::api::{Json, names};

#[derive(Clone, Copy, Debug)]
pub enum Job<'a> {
    AppWrapper(&'a AppWrapper),
    PyTorch(&'a PyTorchJob),
    Batch(&'a BatchJob),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub succeeded: bool,
    pub message: String,
}

/// What admission gives one pod set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Start {
    pub count: u32,
    pub info: PodSetInfo,
}

impl<'a> Job<'a> {
    pub fn meta(&self) -> &'a ObjectMeta {
        match self {
            Self::AppWrapper(job) => &job.metadata,
            Self::PyTorch(job) => &job.metadata,
            Self::Batch(job) => &job.metadata,
        }
    }

    pub fn name(&self) -> &'a str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&'a str> {
        self.meta().labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&'a str> {
        self.meta().annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn api_version(&self) -> &'static str {
        match self {
            Self::AppWrapper(_) => "workload.codeflare.dev/v1beta2",
            Self::PyTorch(_) => "kubeflow.org/v1",
            Self::Batch(_) => "batch/v1",
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::AppWrapper(_) => "AppWrapper",
            Self::PyTorch(_) => "PyTorchJob",
            Self::Batch(_) => "Job",
        }
    }

    pub fn is_suspended(&self) -> bool {
        Some(true)
            == match self {
                Self::AppWrapper(job) => job.spec.suspend,
                Self::PyTorch(job) => job.spec.run_policy.suspend,
                Self::Batch(job) => job.spec.suspend,
            }
    }

    /// False if its `managedBy` hands it to some other controller.
    pub fn is_ours(&self) -> bool {
        let (manager, usual) = match self {
            Self::AppWrapper(job) => (&job.spec.managed_by, names::WRAPPER_CONTROLLER),
            Self::PyTorch(job) => (&job.spec.run_policy.managed_by, "kubeflow.org/training-operator"),
            Self::Batch(job) => (&job.spec.managed_by, "kubernetes.io/job-controller"),
        };
        manager.as_ref().is_none_or(|manager| manager == usual)
    }

    /// The reference with which the job controls an object.
    pub fn as_owner(&self) -> OwnerReference {
        OwnerReference {
            api_version: self.api_version().into(),
            kind: self.kind().into(),
            name: self.name().into(),
            uid: self.meta().uid.clone().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }

    /// The name that Kueue gives it too, so that an existing Workload is found again.
    pub fn workload_name(&self) -> String {
        let group = self.api_version().split('/').next().unwrap_or_default();
        let uid = self.meta().uid.as_deref().unwrap_or_default();
        let hash = Sha1::digest([self.kind(), group, self.name(), uid].join("\n"));
        let prefix: String =
            format!("{}-{}", self.kind().to_lowercase(), self.name()).chars().take(247).collect();
        format!("{}-{:02x}{:02x}{:x}", prefix.trim_end_matches('.'), hash[0], hash[1], hash[2] >> 4)
    }

    /// Its pods as they will really be, cut down to what scheduling reads. `start` does not change them.
    pub fn pod_sets(&self, config: &Config) -> Result<Vec<PodSet>, String> {
        draft::pod_sets(self.set_drafts(config)?)
    }

    fn set_drafts(&self, config: &Config) -> Result<Vec<draft::PodSetDraft>, String> {
        match self {
            Self::AppWrapper(job) => wrapper::set_drafts(job, config),
            Self::PyTorch(_) | Self::Batch(_) => unwrapped::set_drafts(*self, config),
        }
    }

    /// A bare job, as much of it as its adapter reads.
    pub fn as_component(&self) -> Option<Component> {
        let spec = match self {
            Self::AppWrapper(_) => return None,
            Self::PyTorch(job) => json!(job.spec),
            Self::Batch(job) => json!(job.spec),
        };
        let object = json!({"apiVersion": self.api_version(), "kind": self.kind(), "spec": spec});
        Some(Component { template: Json::new(&object), ..Component::default() })
    }

    pub fn report(&self) -> Report {
        let status = match self {
            Self::AppWrapper(_) => return Report::default(),
            Self::PyTorch(job) => json!(job.status),
            Self::Batch(job) => json!(job.status),
        };
        kinds::of(&Kind::new(self.api_version(), self.kind())).report(&status)
    }

    pub fn pod_priority_class(&self) -> Option<String> {
        let of_template = |template: &Value| {
            template["spec"]["priorityClassName"].as_str().filter(|name| !name.is_empty()).map(String::from)
        };
        match self {
            Self::AppWrapper(job) => job.spec.components.iter().find_map(|each| {
                let object = each.template.value();
                component::locate(each, &object)
                    .ok()?
                    .iter()
                    .find_map(|set| of_template(object.pointer(&set.pointer)?))
            }),
            Self::PyTorch(job) => {
                let policy = job.spec.run_policy.scheduling_policy.as_ref();
                let named =
                    policy.and_then(|policy| policy.priority_class.clone()).filter(|name| !name.is_empty());
                named.or_else(|| {
                    job.spec.pytorch_replica_specs.values().find_map(|r| of_template(&r.template.value()))
                })
            }
            Self::Batch(job) => of_template(&job.spec.template.value()),
        }
    }

    /// How it ended, once it has. Its pods may still be running.
    pub fn outcome(&self) -> Option<Outcome> {
        match self {
            Self::AppWrapper(job) => wrapper::outcome(job),
            Self::PyTorch(job) => pytorch::outcome(job),
            Self::Batch(job) => job.outcome(),
        }
    }

    /// Pods that it will not need again. Only a batch Job has any: the others may restart every pod.
    pub fn reclaimable(&self) -> Vec<ReclaimablePod> {
        match self {
            Self::Batch(job) => job.reclaimable(unwrapped::declared_count(*self)).into_iter().collect(),
            Self::AppWrapper(_) | Self::PyTorch(_) => Vec::new(),
        }
    }

    /// Whether a running batch Job has been edited to run more pods at once than it was admitted with.
    /// After a partial admission that may not show in `pod_sets`.
    pub fn outgrows(&self, workload: &Workload) -> bool {
        let (Self::Batch(job), Some(admission)) = (self, workload.admission()) else {
            return false;
        };
        let admitted = admission.pod_set_assignments.first().and_then(|assignment| assignment.count);
        !self.is_suspended()
            && admitted.is_some_and(|admitted| job.running_at_most() > crate::translate::count(admitted))
    }

    /// A merge patch of its STATUS that must be stored before `start` or `stop` can go on. The API
    /// server lets a batch Job's template change only while it has no start time.
    pub fn unlock(&self) -> Option<Value> {
        let Self::Batch(job) = self else { return None };
        let locked = self.is_suspended() && job.status.start_time.is_some() && self.outcome().is_none();
        locked.then(|| json!({"status": {"startTime": null}}))
    }

    /// The merge patch that unsuspends it, given one `Start` for each of its pod sets.
    pub fn start(&self, starts: &[Start], workload: &Workload) -> Result<Value, String> {
        match self {
            Self::AppWrapper(job) => wrapper::start(job, starts),
            Self::PyTorch(_) | Self::Batch(_) => unwrapped::start(*self, starts, workload),
        }
    }

    /// The next merge patch that suspends it and takes back what `start` added. `None` when that is
    /// done, or waits for `unlock`. The Workload is read only if Kueue started the job.
    pub fn stop(&self, workload: &Workload) -> Option<Value> {
        match self {
            Self::AppWrapper(job) => wrapper::stop(job),
            Self::PyTorch(_) | Self::Batch(_) => unwrapped::stop(*self, workload),
        }
    }
}

#[cfg(test)]
mod tests;
