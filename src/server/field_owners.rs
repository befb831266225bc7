//! Leaves the spec of a job to whoever applies it.
//!
//! Starting and stopping a job changes fields that its file may also set: `suspend`, tolerations, the
//! list of components. The API server would take muster for their manager, and refuse the next
//! server-side apply of the unchanged file. This webhook gives those fields up within the same write,
//! and `webhook::reapply` keeps the apply from undoing the admission.

use axum::Json;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::cluster::install::MANAGER;

#[derive(Deserialize)]
pub struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    object: Object,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    #[serde(default)]
    managed_fields: Vec<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    manager: String,
    fields_v1: Fields,
}

#[derive(Default, Deserialize)]
struct Fields {
    #[serde(rename = "f:spec")]
    spec: Option<IgnoredAny>,
}

pub async fn serve(Json(Review { request }): Json<Review>) -> Json<Value> {
    let entries = request.object.metadata.managed_fields.iter().enumerate();
    let patch: Value = entries
        .filter(|(_, entry)| entry.manager == MANAGER && entry.fields_v1.spec.is_some())
        .map(|(at, _)| json!({"op": "remove", "path": format!("/metadata/managedFields/{at}/fieldsV1/f:spec")}))
        .collect();
    let patch = BASE64_STANDARD.encode(patch.to_string());
    let response = json!({"uid": request.uid, "allowed": true, "patchType": "JSONPatch", "patch": patch});
    Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}
