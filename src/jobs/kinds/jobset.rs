//! A JobSet: groups of Jobs, whose pods can find each other by name.

use serde_json::Value;

use super::field::{self, Field, number};
use super::{Adapter, Completion, Coupling, KindInfo, PodSetSpec, Report, Traits, batch_job};
use crate::jobs::items;

pub const NAME_LABEL: &str = "jobset.sigs.k8s.io/jobset-name";

pub struct JobSet;

impl Adapter for JobSet {
    fn info(&self) -> &KindInfo {
        &const {
            KindInfo {
                short_name: Some("js"),
                managed_by: Some(("spec.managedBy", "jobset.sigs.k8s.io/jobset-controller")),
                pod_label: Some(NAME_LABEL),
                makes_jobs: true,
                ttl: Some("spec.ttlSecondsAfterFinished"),
                ..KindInfo::new("jobset.x-k8s.io/v1alpha2", "JobSet")
            }
        }
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        let is_ordered = object["spec"]["startupPolicy"]["startupPolicyOrder"] == "InOrder";
        // A restart makes every Job again, those that had succeeded included.
        let may_restart = object["spec"]["failurePolicy"].is_object();
        let replicated = |(at, jobs): (usize, Field)| {
            let (spec, name) =
                (jobs.get("template").get("spec"), jobs.value["name"].as_str().unwrap_or_default());
            let labels = [(NAME_LABEL, field::name(object)), ("jobset.sigs.k8s.io/replicatedjob-name", name)];
            let (size, count) = (batch_job::size(&spec)?, jobs.count("replicas")?.unwrap_or(1));
            let replicas = size.saturating_mul(count);
            let depends_on = items(&jobs.value["dependsOn"]);
            let status =
                items(&object["status"]["replicatedJobsStatus"]).iter().find(|it| it["name"] == name);
            let succeeded =
                status.and_then(|it| number(&it["succeeded"])).filter(|jobs| *jobs > 0 && !may_restart);
            Ok(PodSetSpec {
                remaining: succeeded.map(|jobs| size.saturating_mul(count.saturating_sub(jobs))),
                late: if (is_ordered && at > 0) || !depends_on.is_empty() { replicas } else { 0 },
                follows_completion: depends_on.iter().any(|it| it["status"] != "Ready"),
                pods_per_job: Some(size),
                ..spec.pod_set(name, replicas, &labels)
            })
        };
        Field::spec(object).get("replicatedJobs").items().enumerate().map(replicated).collect()
    }

    fn traits(&self, object: &Value) -> Traits {
        let all = items(&object["spec"]["replicatedJobs"]);
        let pods: u64 = self.pod_sets(object).into_iter().flatten().map(|set| u64::from(set.replicas)).sum();
        let is_gang = pods > 1 && all.iter().all(|jobs| batch_job::runs_as_one(&jobs["template"]["spec"]));
        Traits::new(if is_gang { Coupling::Gang } else { Coupling::Independent }, Completion::Reported)
    }

    fn report(&self, status: &Value) -> Report {
        Report {
            is_running: items(&status["replicatedJobsStatus"])
                .iter()
                .any(|jobs| number(&jobs["ready"]) > Some(0)),
            retries: number(&status["restarts"]).unwrap_or(0),
            ..Report::from_conditions(status, &["Completed"], &["Failed"])
        }
    }
}
