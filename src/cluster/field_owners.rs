//! Leaves the spec of a job to whoever applies it.
//!
//! Starting and stopping a job changes fields that its file may also set: `suspend`, tolerations, the
//! list of components. The API server then takes muster for their manager, and refuses the next
//! server-side apply of the unchanged file. So muster gives those fields up again, and the webhook
//! keeps the apply from undoing the admission.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::install::MANAGER;
use crate::api::write::Kind;

/// An entry of `metadata.managedFields`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    manager: String,
    operation: String,
    subresource: String,
    fields_v1: Fields,
}

#[derive(Default, Deserialize)]
struct Fields {
    #[serde(rename = "f:spec")]
    spec: Option<IgnoredAny>,
}

/// The JSON patch that gives up muster's part of the spec, if the job is applied and muster has one.
pub fn release(kind: &Kind, entries: &[Entry]) -> Option<Value> {
    let is_job = matches!(kind.name.as_str(), "AppWrapper" | "PyTorchJob" | "Job");
    let of_object = || entries.iter().filter(|entry| entry.subresource.is_empty());
    // An applier that has lost its every field has no entry left.
    let is_applied = of_object().any(|entry| entry.operation == "Apply")
        || of_object().all(|entry| entry.manager == MANAGER);
    let own = entries.iter().position(|entry| entry.manager == MANAGER && entry.fields_v1.spec.is_some());
    let entry = format!("/metadata/managedFields/{}", own.filter(|_| is_job && is_applied)?);
    Some(json!([
        {"op": "test", "path": format!("{entry}/manager"), "value": MANAGER},
        {"op": "remove", "path": format!("{entry}/fieldsV1/f:spec")},
    ]))
}
