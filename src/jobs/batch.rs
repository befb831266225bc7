//! Kubernetes' own Job, with only the fields that queueing reads.

use k8s_openapi::api::batch::v1::JobStatus;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::{Job, Outcome};
use crate::api::kueue::ReclaimablePod;
use crate::api::{Json, indexes};
use crate::translate::{count, stored};

pub const POD_SET: &str = "main";
/// The fewest pods with which a Job may be admitted.
pub const MIN_PARALLELISM: &str = "kueue.x-k8s.io/job-min-parallelism";
/// `"true"` lowers `completions` along with `parallelism`.
pub const COMPLETIONS_FOLLOW: &str = "kueue.x-k8s.io/job-completions-equal-parallelism";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct BatchJob {
    pub metadata: ObjectMeta,
    pub spec: BatchJobSpec,
    pub status: JobStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BatchJobSpec {
    pub parallelism: Option<i32>,
    pub completions: Option<i32>,
    pub completion_mode: Option<String>,
    pub backoff_limit_per_index: Option<i32>,
    pub pod_replacement_policy: Option<String>,
    pub success_policy: Option<Json>,
    pub suspend: Option<bool>,
    pub managed_by: Option<String>,
    pub template: Json,
}

impl BatchJob {
    pub(super) fn parallelism(&self) -> u32 {
        self.spec.parallelism.map_or(1, count)
    }

    /// Whether its controller would take a pod that exits with 0 after being told to stop for a success.
    pub fn counts_stopped_pods(&self) -> bool {
        self.spec.pod_replacement_policy.as_deref() == Some("Failed")
    }

    /// Completions that have succeeded, or whose index has failed for good.
    fn settled(&self) -> u32 {
        let failed = self.status.failed_indexes.as_deref().map_or(0, indexes::count);
        self.status.succeeded.map_or(0, count).saturating_add(failed)
    }

    fn remaining(&self) -> u32 {
        self.spec.completions.map_or(self.parallelism(), count).saturating_sub(self.settled())
    }

    /// The most pods that it can have at once from now on.
    pub(super) fn running_at_most(&self) -> u32 {
        self.parallelism().min(self.remaining())
    }

    /// Only an indexed Job may change its completions, and only together with its parallelism.
    pub(super) fn completions_follow(&self) -> bool {
        Job::Batch(self).annotation(COMPLETIONS_FOLLOW).is_some_and(|text| text.eq_ignore_ascii_case("true"))
            && self.spec.completion_mode.as_deref() == Some("Indexed")
            && self.spec.completions == self.spec.parallelism
    }

    pub(super) fn min_count(&self, pods: u32) -> Result<Option<u32>, String> {
        let Some(text) = Job::Batch(self).annotation(MIN_PARALLELISM) else {
            return Ok(None);
        };
        let fewest = text.trim().parse::<u32>().ok().filter(|fewest| *fewest > 0);
        let fewest = fewest
            .ok_or_else(|| format!("annotation {MIN_PARALLELISM} is {text:?}, not a number of pods"))?;
        Ok(Some(fewest.min(pods)).filter(|fewest| *fewest > 0))
    }

    pub(super) fn outcome(&self) -> Option<Outcome> {
        let mut holding =
            self.status.conditions.iter().flatten().filter(|condition| condition.status == "True");
        let end = holding.find(|condition| matches!(condition.type_.as_str(), "Complete" | "Failed"))?;
        Some(Outcome { succeeded: end.type_ == "Complete", message: end.message.clone().unwrap_or_default() })
    }

    /// The last pod is not worth a write: the Job is about to finish.
    pub fn reclaimable(&self, declared: u32) -> Option<ReclaimablePod> {
        let spare = if self.settled() > 0 { declared.saturating_sub(self.remaining().max(1)) } else { 0 };
        (spare > 0).then(|| ReclaimablePod { name: POD_SET.into(), count: stored(spare) })
    }
}

impl k8s_openapi::Resource for BatchJob {
    const API_VERSION: &'static str = "batch/v1";
    const GROUP: &'static str = "batch";
    const KIND: &'static str = "Job";
    const VERSION: &'static str = "v1";
    const URL_PATH_SEGMENT: &'static str = "jobs";
    type Scope = k8s_openapi::NamespaceResourceScope;
}

impl k8s_openapi::Metadata for BatchJob {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
