//! Any other kind. Its pod sets are declared, and its status is read by Kubernetes' conventions.

use serde_json::Value;

use super::{Adapter, Completion, Coupling, Inferred, Report, Traits, text};
use crate::jobs::Outcome;

const SUCCESS: [&str; 3] = ["Succeeded", "Complete", "Completed"];
const FAILURE: [&str; 2] = ["Failed", "Error"];
const STATE_FIELDS: [&str; 4] = ["/phase", "/state", "/state/phase", "/applicationState/state"];

pub struct Custom;

impl Adapter for Custom {
    fn name(&self) -> (&'static str, &'static str) {
        ("", "")
    }

    fn pod_sets(&self, _: &Value) -> Result<Vec<Inferred>, String> {
        Ok(Vec::new())
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits { coupling: Coupling::Gang, completion: Completion::Reported }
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
