//! The kinds of job that the webhook sees, and what muster does with each.

use super::ownership;
use crate::api::config::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobKind {
    AppWrapper,
    PyTorch,
    Batch,
    /// Queued only inside an AppWrapper, and refused where it would otherwise escape a queue.
    MustBeWrapped,
    /// Queued inside an AppWrapper, and outside one only told that its queue label does nothing.
    Unqueued,
}

pub struct Hooked {
    pub group: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    pub role: JobKind,
}

const fn hooked(group: &'static str, kind: &'static str, plural: &'static str, role: JobKind) -> Hooked {
    Hooked { group, kind, plural, role }
}

impl JobKind {
    pub const HOOKED: &[Hooked] = &[
        hooked("workload.codeflare.dev", "AppWrapper", "appwrappers", Self::AppWrapper),
        hooked("kubeflow.org", "PyTorchJob", "pytorchjobs", Self::PyTorch),
        hooked("batch", "Job", "jobs", Self::Batch),
        hooked("ray.io", "RayCluster", "rayclusters", Self::MustBeWrapped),
        hooked("ray.io", "RayJob", "rayjobs", Self::MustBeWrapped),
        hooked("jobset.x-k8s.io", "JobSet", "jobsets", Self::MustBeWrapped),
        hooked("kubeflow.org", "TFJob", "tfjobs", Self::MustBeWrapped),
        hooked("kubeflow.org", "MPIJob", "mpijobs", Self::MustBeWrapped),
        hooked("kubeflow.org", "XGBoostJob", "xgboostjobs", Self::MustBeWrapped),
        hooked("kubeflow.org", "PaddleJob", "paddlejobs", Self::MustBeWrapped),
        hooked("kubeflow.org", "JAXJob", "jaxjobs", Self::MustBeWrapped),
        hooked("apps", "Deployment", "deployments", Self::Unqueued),
        hooked("apps", "StatefulSet", "statefulsets", Self::Unqueued),
    ];

    pub fn of(group: &str, kind: &str) -> Option<Self> {
        Self::HOOKED
            .iter()
            .find(|hooked| (hooked.group, hooked.kind) == (group, kind))
            .map(|hooked| hooked.role)
    }

    /// Whether muster queues it as it is, unwrapped.
    pub fn can_queue(self, config: &Config) -> bool {
        ownership::can_queue(self.name(), config)
    }

    /// Empty for those that stand for several kinds.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::AppWrapper => "AppWrapper",
            Self::PyTorch => "PyTorchJob",
            Self::Batch => "Job",
            Self::MustBeWrapped | Self::Unqueued => "",
        }
    }

    /// Whether muster defines its CRD, so that nothing else validates it.
    pub fn is_musters_own(self) -> bool {
        matches!(self, Self::AppWrapper | Self::PyTorch)
    }
}
