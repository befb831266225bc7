//! The clusters to which a manager dispatches, and what each has been given.

use std::collections::BTreeMap;
use std::fmt;

use kube::ResourceExt;
use serde::Serialize;

use super::{Cache, counted, whole};
use crate::api::names;
use crate::model::is_gpu;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterView {
    pub name: String,
    /// Why it gets no jobs, as far as the caller may know.
    pub inactive: Option<String>,
    /// Those that the caller may see.
    pub jobs: u32,
    pub gpus: u32,
}

impl fmt::Display for ClusterView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (jobs, gpus) = (counted(self.jobs, "job"), counted(self.gpus, "GPU"));
        write!(f, "Cluster {} has {jobs} with {gpus}", self.name)?;
        match &self.inactive {
            Some(why) => write!(f, ", and is inactive: {}.", why.trim_end_matches('.')),
            None => f.write_str("."),
        }
    }
}

impl Cache {
    /// One who may not read MultiKueueClusters learns of them from the Workloads.
    pub fn clusters(&self) -> Vec<ClusterView> {
        let mut all = BTreeMap::<String, ClusterView>::new();
        for cluster in self.workers.values() {
            all.entry(cluster.name_any()).or_default().inactive = match cluster.activity() {
                Some(activity) => (activity.status != "True").then(|| activity.message.clone()),
                None => Some("the controller has not reached it yet".into()),
            };
        }
        for workload in self.workloads.values().filter(|it| it.has_quota() && self.shows(&it.own.namespace)) {
            let Some(name) = &workload.cluster else { continue };
            let view = all.entry(name.clone()).or_default();
            let gpus = workload.usage.iter().filter(|it| is_gpu(&it.resource)).map(|it| it.used).sum();
            (view.jobs, view.gpus) = (view.jobs + 1, view.gpus.saturating_add(whole(gpus)));
            if workload.own.holding(names::WAITING).is_some_and(|it| it.reason == "Unreachable") {
                view.inactive.get_or_insert_with(|| "it is unreachable".into());
            }
        }
        all.into_iter().map(|(name, view)| ClusterView { name, ..view }).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::report::headline;
    use super::super::samples::{Sample, at, condition};
    use super::*;

    #[test]
    fn a_job_in_a_silent_cluster_says_so_and_so_does_the_cluster() {
        let (mut cache, mut sample) = (Cache::whole(), Sample::running("lab", "far"));
        let status = &mut sample.workload["status"];
        status["clusterName"] = json!("east");
        status["conditions"].as_array_mut().unwrap().push(condition(
            names::WAITING,
            "Unreachable",
            "no answer",
        ));
        sample.add_to(&mut cache);
        let job = cache.jobs(at(60)).remove(0);
        assert_eq!(headline(&job), "far was last seen in cluster east, which is unreachable.");
        let [east] = &cache.clusters()[..] else { panic!("there is one cluster") };
        assert_eq!(
            east.to_string(),
            "Cluster east has 1 job with 16 GPUs, and is inactive: it is unreachable."
        );
    }
}
