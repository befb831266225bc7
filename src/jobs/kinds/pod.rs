//! A Pod. Bare, it is held by a scheduling gate, which cannot be put back: an eviction deletes it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use super::field::text;
use super::{
    Adapter, Completion, Context, Coupling, Hold, KindInfo, Origin, Outcome, PodSetSpec, Report, Traits,
    Workloads, pod_group, replicated,
};
use crate::api::names;
use crate::jobs::{Job, ownership};
use crate::validation::syntax::{self, annotation};
use crate::validation::{FieldErrors, pod};

pub static INFO: KindInfo = KindInfo {
    short_name: Some("po"),
    origin: Origin::Kubernetes,
    hold: Hold::Gate,
    ..KindInfo::new("v1", "Pod")
};

pub struct Pod;

impl Adapter for Pod {
    fn info(&self) -> &KindInfo {
        &INFO
    }

    fn pod_sets(&self, _: &Value) -> Result<Vec<PodSetSpec>, String> {
        Ok(vec![PodSetSpec { name: "main".into(), replicas: 1, ..PodSetSpec::default() }])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::new(Coupling::Gang, Completion::After(1))
    }

    fn report(&self, status: &Value) -> Report {
        let outcome = matches!(status["phase"].as_str(), Some("Succeeded" | "Failed")).then(|| Outcome {
            succeeded: status["phase"] == "Succeeded",
            message: text(&status["message"]),
        });
        Report { outcome, is_running: status["phase"] == "Running", ..Report::default() }
    }

    fn workloads(&self, pod: &Value) -> Workloads {
        let parent = annotation(pod, names::GATED_BY_PARENT);
        match pod_group::name_of(pod) {
            _ if parent.is_some_and(|parent| parent != replicated::DEPLOYMENT.framework()) => {
                Workloads::Numbered(0)
            }
            Some(group) => Workloads::Shared(group.into()),
            None => Workloads::One,
        }
    }

    /// A Deployment names its ReplicaSets after itself and a hash.
    fn parent(&self, job: &Job) -> Option<(&'static str, String)> {
        job.meta().annotations.as_ref()?.get(names::GATED_BY_PARENT)?;
        let name = ownership::controller(job.meta())?.name.strip_suffix(job.label("pod-template-hash")?)?;
        Some((replicated::DEPLOYMENT.name, name.strip_suffix('-')?.into()))
    }

    fn identify(&self, job: &Job, workload: &mut ObjectMeta) {
        let parent = self.parent(job).map(|(_, name)| (names::PART_OF.into(), syntax::to_label_value(&name)));
        workload.labels.get_or_insert_default().extend(parent);
    }

    fn validate(&self, path: &str, object: &Value, context: Context, errors: &mut FieldErrors) {
        match context {
            Context::Component => pod::check_mounts(path, object, errors),
            Context::Submitted { .. } => {
                pod::check_schedulable("", object, errors);
                pod_group::check_member(object, errors);
            }
        }
    }
}
