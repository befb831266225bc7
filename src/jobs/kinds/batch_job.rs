//! Kubernetes' own Job.

use std::collections::BTreeSet;

use k8s_openapi::api::batch::v1::JobSpec;
use serde_json::{Value, json};

use super::field::{self, Field, number};
use super::report::holding;
use super::{Adapter, Completion, Context, Coupling, KindInfo, Origin, PodSetSpec, Report, Scaling, Traits};
use crate::api::indexes;
use crate::jobs::Job;
use crate::validation::pod;
use crate::validation::syntax::{self, annotation};
use crate::validation::{FieldErrors, resources};

/// The fewest pods with which a Job may be admitted.
const MIN_PARALLELISM: &str = "kueue.x-k8s.io/job-min-parallelism";
/// `"true"` lowers `completions` along with `parallelism`.
const COMPLETIONS_FOLLOW: &str = "kueue.x-k8s.io/job-completions-equal-parallelism";
const NAME_LABEL: &str = "batch.kubernetes.io/job-name";

pub struct BatchJob;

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

/// The completions that have neither succeeded nor failed for good, once any has.
fn remaining(job: &Value) -> Option<u32> {
    let (spec, status) = (&job["spec"], &job["status"]);
    let wanted = number(&spec["completions"]).or(number(&spec["parallelism"])).unwrap_or(1);
    // Just after a scale-down, the status still has indexes that the job no longer does.
    let count = |field: &str| status[field].as_str().map(|text| indexes::count_below(text, wanted));
    let succeeded = count("completedIndexes").or(number(&status["succeeded"])).unwrap_or(0);
    let settled = succeeded.saturating_add(count("failedIndexes").unwrap_or(0));
    // The last pod is not worth a write: the Job is about to finish.
    (settled > 0).then(|| wanted.saturating_sub(settled).max(1))
}

impl Adapter for BatchJob {
    fn info(&self) -> &KindInfo {
        &const {
            KindInfo {
                origin: Origin::Kubernetes,
                managed_by: Some(("spec.managedBy", "kubernetes.io/job-controller")),
                pod_label: Some(NAME_LABEL),
                ttl: Some("spec.ttlSecondsAfterFinished"),
                ..KindInfo::new("batch/v1", "Job")
            }
        }
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        let (spec, name) = (Field::spec(object), field::name(object));
        // Only an indexed Job may change its completions, and only together with its parallelism.
        let follow = annotation(object, COMPLETIONS_FOLLOW).is_some_and(|it| it.eq_ignore_ascii_case("true"))
            && spec.value["completionMode"] == "Indexed"
            && spec.value["completions"] == spec.value["parallelism"];
        Ok(vec![PodSetSpec {
            remaining: remaining(object),
            scaling: Scaling::Partial(if follow {
                &["parallelism", "completions"]
            } else {
                &["parallelism"]
            }),
            ..spec.pod_set("main", size(&spec)?, &[("job-name", name), (NAME_LABEL, name)])
        }])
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
            counts_stopped_pods: spec["podReplacementPolicy"] == "Failed"
                || spec["podFailurePolicy"].is_object(),
        }
    }

    fn report(&self, status: &Value) -> Report {
        let count = |field: &str| number(&status[field]).unwrap_or(0);
        Report {
            is_winding_up: holding(status, &["Complete", "Failed"]).is_none(),
            succeeded_pods: Some(count("succeeded")),
            is_running: count("ready") > 0,
            retries: count("failed"),
            ..Report::from_conditions(
                status,
                &["Complete", "SuccessCriteriaMet"],
                &["Failed", "FailureTarget"],
            )
        }
    }

    fn validate(&self, path: &str, object: &Value, context: Context, errors: &mut FieldErrors) {
        match context {
            Context::Component => {
                let name = syntax::name_of(object);
                errors.require(format!("{path}.metadata.name"), syntax::label_value(&name));
                pod::read_around_template::<JobSpec>(path, object, &["Never", "OnFailure"], errors);
                pod::check_mounts(&format!("{path}.spec.template"), &object["spec"]["template"], errors);
            }
            // The API server goes on to validate it.
            Context::Submitted { is_queued: true, .. } => {
                let spec = &object["spec"];
                resources::check_pod("spec.template.spec", &spec["template"]["spec"], false, errors);
                pod::check_count("spec.parallelism", spec["parallelism"].as_i64().unwrap_or(1), errors);
            }
            Context::Submitted { .. } => {}
        }
    }

    fn fewest_pods(&self, object: &Value) -> Result<Option<u32>, String> {
        let read = |text: &str| {
            let fewest = text.trim().parse::<u32>().ok().filter(|fewest| *fewest > 0);
            fewest.ok_or_else(|| format!("annotation {MIN_PARALLELISM} is {text:?}, not a number of pods"))
        };
        annotation(object, MIN_PARALLELISM).map(read).transpose()
    }

    /// On a suspension its controller stops tracking the pods that it believes to run, and so misses a
    /// success at that moment.
    fn credit(&self, object: &Value, indexes: &[u32]) -> Option<Value> {
        let spec = &object["spec"];
        let end = number(&spec["completions"]).filter(|_| spec["completionMode"] == "Indexed")?;
        let counted = indexes::parse(object["status"]["completedIndexes"].as_str().unwrap_or_default());
        let mut all: BTreeSet<u32> = counted.flatten().take_while(|index| *index < end).collect();
        let before = all.len();
        all.extend(indexes.iter().filter(|index| **index < end));
        let all = Vec::from_iter(all);
        (all.len() > before)
            .then(|| json!({"completedIndexes": indexes::format(&all), "succeeded": all.len()}))
    }

    fn completed_indexes<'a>(&self, status: &'a Value) -> Option<&'a str> {
        status["completedIndexes"].as_str().filter(|it| !it.is_empty())
    }

    /// The API server lets no count fall and no start move, whatever a copy in another cluster says.
    fn mirror(&self, own: &Value, copy: Option<Value>) -> Value {
        let started = Some(&own["startTime"]).filter(|it| it.is_string() && copy.is_some());
        let mut status = copy.filter(Value::is_object).unwrap_or_else(|| json!({}));
        started.into_iter().for_each(|started| status["startTime"] = started.clone());
        for count in ["succeeded", "failed"] {
            if number(&own[count]) > number(&status[count]) {
                status[count] = own[count].clone();
            }
        }
        // Its next copy is told of them. No index may be both completed and failed.
        if let Some(known) =
            self.completed_indexes(own).filter(|_| status["failedIndexes"].as_str().is_none_or(str::is_empty))
        {
            let both = [known, self.completed_indexes(&status).unwrap_or_default()];
            let all: BTreeSet<u32> = both.into_iter().flat_map(indexes::parse).flatten().collect();
            status["completedIndexes"] = indexes::format(&Vec::from_iter(all)).into();
        }
        status
    }

    /// The API server judges a change to the template by the Job as it was before the patch.
    fn is_locked(&self, object: &Value) -> bool {
        object["spec"]["suspend"] != true || !object["status"]["startTime"].is_null()
    }

    /// A Job whose last pods are counted after that cannot be stored as finished until it has a start again.
    fn unlock(&self, job: &Job) -> Option<Value> {
        let is_open = job.is_suspended() && job.outcome().is_none();
        match (is_open.then(|| self.is_locked(&job.value()))?, job.report().outcome.is_some()) {
            (true, false) => Some(json!({"startTime": null})),
            (false, true) => Some(json!({"startTime": job.meta().creation_timestamp})),
            _ => None,
        }
    }
}
