//! How large an elastic gang is, may be, and has been.

use serde::Serialize;

use super::{Why, counted};
use crate::api::kueue::Workload;
use crate::api::resize::Resize;
use crate::lifecycle::resize;
use crate::translate::count;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ElasticView {
    pub min_pods: u32,
    pub max_pods: u32,
    /// The pods that it is giving up.
    pub leaving_pods: u32,
    pub resizes: Vec<Resize>,
}

impl ElasticView {
    pub fn of(workload: &Workload) -> Option<Self> {
        let set = resize::pod_set(workload)?;
        let max_pods = workload.spec.pod_sets.iter().map(|set| count(set.count)).fold(0, u32::saturating_add);
        let status = workload.status.as_ref().and_then(|status| status.resize.clone()).unwrap_or_default();
        Some(Self {
            min_pods: max_pods - count(set.count).saturating_sub(count(set.min_count?)),
            max_pods,
            leaving_pods: status.leaving.len() as u32,
            resizes: status.history,
        })
    }

    /// Why a gang that runs with so many pods has no more.
    pub(super) fn why(&self, pods: u32) -> Option<Why> {
        let last = self.resizes.last().filter(|last| last.to + self.leaving_pods == pods);
        let last = last.map(|last| format!(" Its last resize: {}.", last.sentence())).unwrap_or_default();
        if self.leaving_pods > 0 {
            let message = format!(
                "It is giving up {}, and the others run on.{last}",
                counted(self.leaving_pods, "pod")
            );
            return Some(Why::new("Shrinking", &message, None));
        }
        let message = format!("It runs with {pods} of at most {} pods.{last}", self.max_pods);
        let advice = "Wait: it grows into quota and room that no waiting job can use.";
        (pods < self.max_pods).then(|| Why::new("BelowMaximum", &message, Some(advice)))
    }
}
