//! Kubernetes' own Job.

use serde_json::Value;

use super::field::{self, Field};
use super::{
    Adapter, Completion, Coupling, Inferred, Report, Traits, number, outlive_the_verdict, unsuspend,
};

pub struct Job;

/// The pods that a Job with this spec has at once.
pub fn size(spec: &Field) -> Result<u32, String> {
    Ok(spec.count("parallelism")?.unwrap_or(1).min(spec.count("completions")?.unwrap_or(u32::MAX)))
}

/// Whether all of a Job's pods run together, and one's failure is counted against them all.
pub fn runs_as_one(spec: &Value) -> bool {
    let parallelism = number(&spec["parallelism"]).unwrap_or(1);
    number(&spec["completions"]).is_none_or(|completions| completions <= parallelism)
        && spec["backoffLimitPerIndex"].is_null()
}

impl Adapter for Job {
    fn name(&self) -> (&'static str, &'static str) {
        ("batch", "Job")
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String> {
        let (spec, name) = (Field::spec(object), field::name(object));
        Ok(vec![spec.pod_set(size(&spec)?, [("job-name", name), ("batch.kubernetes.io/job-name", name)])])
    }

    /// Pods can work together only if each has an index, and a DNS name by which the others find it.
    fn traits(&self, object: &Value) -> Traits {
        let spec = &object["spec"];
        let is_gang = spec["completionMode"] == "Indexed"
            && spec["template"]["spec"]["subdomain"].is_string()
            && runs_as_one(spec);
        let lone = number(&spec["parallelism"]).is_none_or(|pods| pods == 1).then_some(1);
        let needed = number(&spec["completions"]).or(lone).filter(|_| spec["successPolicy"].is_null());
        Traits {
            coupling: if is_gang { Coupling::Gang } else { Coupling::Independent },
            completion: needed.map_or(Completion::Reported, Completion::After),
        }
    }

    fn report(&self, status: &Value) -> Report {
        Report {
            succeeded_pods: Some(number(&status["succeeded"]).unwrap_or(0)),
            ..Report::from_conditions(
                status,
                &["Complete", "SuccessCriteriaMet"],
                &["Failed", "FailureTarget"],
            )
        }
    }

    fn wrap(&self, object: &mut Value) {
        unsuspend(object, "/spec/suspend");
        outlive_the_verdict(object, "/spec/ttlSecondsAfterFinished");
    }
}
