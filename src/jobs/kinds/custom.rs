//! Any other kind. Its pod sets are declared, and its status is read by Kubernetes' conventions.

use serde_json::Value;

use super::field::text;
use super::{Adapter, Completion, Coupling, Hold, KindInfo, Outcome, PodSetSpec, Report, Traits};
use crate::api::write::Kind;

const SUCCESS: [&str; 3] = ["Succeeded", "Complete", "Completed"];
const FAILURE: [&str; 2] = ["Failed", "Error"];
const STATE_FIELDS: [&str; 4] = ["/phase", "/state", "/state/phase", "/applicationState/state"];

/// What is known of the pods of a kind that has no adapter, or holds other jobs.
pub enum Uncounted {
    /// It has a pod template, and makes no pods.
    MakesNone,
    /// Their number is not bounded.
    Unbounded,
    /// It makes pods although it may hold no pod template.
    Hidden,
}

pub fn uncounted(kind: &Kind) -> Option<Uncounted> {
    match (kind.group(), kind.name.as_str()) {
        ("", "PodTemplate") => Some(Uncounted::MakesNone),
        ("apps", "DaemonSet") | ("batch", "CronJob") | ("workload.codeflare.dev", "AppWrapper") => {
            Some(Uncounted::Unbounded)
        }
        ("sparkoperator.k8s.io", "SparkApplication")
        | ("argoproj.io", "Workflow" | "CronWorkflow")
        | ("tekton.dev", "PipelineRun" | "TaskRun") => Some(Uncounted::Hidden),
        _ => None,
    }
}

pub struct Custom;

impl Adapter for Custom {
    fn info(&self) -> &KindInfo {
        &const { KindInfo { hold: Hold::Never, ..KindInfo::new("", "") } }
    }

    fn pod_sets(&self, _: &Value) -> Result<Vec<PodSetSpec>, String> {
        Ok(Vec::new())
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::new(Coupling::Gang, Completion::Reported)
    }

    fn report(&self, status: &Value) -> Report {
        let state = STATE_FIELDS.iter().find_map(|field| status.pointer(field)?.as_str());
        let is_among =
            |names: &[&str]| names.iter().any(|name| state.is_some_and(|s| s.eq_ignore_ascii_case(name)));
        let by_state = (is_among(&SUCCESS) || is_among(&FAILURE))
            .then(|| Outcome { succeeded: is_among(&SUCCESS), message: text(&status["message"]) });
        let report = Report::from_conditions(status, &SUCCESS, &FAILURE[..1]);
        Report {
            outcome: report.outcome.or(by_state),
            is_mute: state.is_none() && status["conditions"].is_null(),
            ..report
        }
    }
}
