//! Leaves the spec of a job to whoever applies it.
//!
//! Starting and stopping a job changes fields that its file may also set: `suspend`, tolerations, the
//! list of components. The API server would take muster for their manager, and refuse the next
//! server-side apply of the unchanged file. This webhook gives those fields up within the same write,
//! and `webhook::reapply` keeps the apply from undoing the admission.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::Context;
use super::admission::{Reply, read, reply};
use crate::cluster::install::MANAGER;
use crate::webhook::FieldErrors;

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

pub async fn serve(State(context): State<Arc<Context>>, body: Body) -> Reply {
    let (request, _held) = read::<Request>(&context, body, |bytes| serde_json::from_slice(bytes)).await?;
    let entries = request.object.metadata.managed_fields.iter().enumerate();
    let patch: Vec<_> = entries
        .filter(|(_, entry)| entry.manager == MANAGER && entry.fields_v1.spec.is_some())
        .map(|(at, _)| json!({"op": "remove", "path": format!("/metadata/managedFields/{at}/fieldsV1/f:spec")}))
        .collect();
    Ok(reply(&request.uid, &FieldErrors::default(), &patch))
}
