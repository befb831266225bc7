//! Gives a ClusterQueue, a ResourceFlavor or a Topology its finalizer as it is created.
//!
//! The controller would add it a moment later, and so fail an update that follows the creation at once.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::json;

use super::Context;
use super::admission::{Reply, read, reply};
use crate::api::{names, write};
use crate::webhook::FieldErrors;

#[derive(Deserialize)]
struct Request {
    uid: String,
    object: Object,
}

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
}

pub async fn serve(State(context): State<Arc<Context>>, body: Body) -> Reply {
    let (request, _held) = read::<Request>(&context, body, |bytes| serde_json::from_slice(bytes)).await?;
    let finalizers = write::finalizers(&request.object.metadata, names::IN_USE, true);
    let patch = finalizers.map(|all| json!({"op": "add", "path": "/metadata/finalizers", "value": all}));
    Ok(reply(&request.uid, &FieldErrors::default(), patch.as_slice()))
}
