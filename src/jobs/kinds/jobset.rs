//! A JobSet: groups of Jobs, whose pods can find each other by name.

use serde_json::Value;

use super::field::{self, Field};
use super::{Adapter, Completion, Coupling, Inferred, Report, Traits, job, outlive_the_verdict, unsuspend};
use crate::jobs::template::items;

pub struct JobSet;

impl Adapter for JobSet {
    fn name(&self) -> (&'static str, &'static str) {
        ("jobset.x-k8s.io", "JobSet")
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String> {
        let is_ordered = object["spec"]["startupPolicy"]["startupPolicyOrder"] == "InOrder";
        let replicated = |(at, jobs): (usize, Field)| {
            let spec = jobs.get("template").get("spec");
            let labels = [
                ("jobset.sigs.k8s.io/jobset-name", field::name(object)),
                ("jobset.sigs.k8s.io/replicatedjob-name", jobs.value["name"].as_str().unwrap_or_default()),
            ];
            let size = job::size(&spec)?;
            let replicas = size.saturating_mul(jobs.count("replicas")?.unwrap_or(1));
            let is_late = (is_ordered && at > 0) || !items(&jobs.value["dependsOn"]).is_empty();
            let late = if is_late { replicas } else { 0 };
            let follows_completion = items(&jobs.value["dependsOn"]).iter().any(|it| it["status"] != "Ready");
            Ok(Inferred {
                late,
                follows_completion,
                pods_per_job: Some(size),
                ..spec.pod_set(replicas, labels)
            })
        };
        Field::spec(object).get("replicatedJobs").items().enumerate().map(replicated).collect()
    }

    fn traits(&self, object: &Value) -> Traits {
        let all = items(&object["spec"]["replicatedJobs"]);
        let pods: u64 = self.pod_sets(object).into_iter().flatten().map(|set| u64::from(set.replicas)).sum();
        let is_gang = pods > 1 && all.iter().all(|jobs| job::runs_as_one(&jobs["template"]["spec"]));
        Traits {
            coupling: if is_gang { Coupling::Gang } else { Coupling::Independent },
            completion: Completion::Reported,
        }
    }

    fn report(&self, status: &Value) -> Report {
        Report::from_conditions(status, &["Completed"], &["Failed"])
    }

    fn wrap(&self, object: &mut Value) {
        unsuspend(object, "/spec/suspend");
        outlive_the_verdict(object, "/spec/ttlSecondsAfterFinished");
    }
}
