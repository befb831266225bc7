//! The admission webhook: looks up what `rules` needs to know, and turns its findings into a reply.
//!
//! A lookup that fails is an HTTP error, not a verdict, so the webhook's failure policy decides.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::GroupVersionKind;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{Context, Question, access, lookups, webhooks};
use crate::api::{kueue, names};
use crate::rules::{self, Circumstances, Findings, JobKind};

/// How long a submission waits to hear whether the job could ever start.
const QUESTION_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Deserialize)]
pub struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    uid: String,
    kind: GroupVersionKind,
    #[serde(default)]
    pub namespace: String,
    pub user_info: UserInfo,
    pub object: Value,
    old_object: Option<Value>,
    #[serde(default)]
    dry_run: bool,
}

enum Verdict {
    /// Allowed unless the findings hold an error. A job comes with its defaults applied.
    Checked(Findings, Option<Value>),
    Forbidden(String),
}

pub async fn serve(
    State(context): State<Arc<Context>>,
    Json(Review { request }): Json<Review>,
) -> Result<Json<Value>, (StatusCode, String)> {
    let verdict = judge(&context, &request).await.map_err(|error| {
        tracing::warn!(
            kind = request.kind.kind,
            namespace = request.namespace,
            "cannot review a request: {error:#}"
        );
        (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    })?;
    let mut response = response(verdict, &request.object);
    response["uid"] = json!(request.uid);
    Ok(Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})))
}

fn response(verdict: Verdict, submitted: &Value) -> Value {
    let refusal = |code: u16, reason: &str, message: String| json!({"allowed": false, "status": {"code": code, "reason": reason, "message": message}});
    let (findings, defaulted) = match verdict {
        Verdict::Checked(findings, defaulted) => (findings, defaulted),
        Verdict::Forbidden(message) => return refusal(403, "Forbidden", message),
    };
    // kubectl hides the message of an `Invalid` that has no list of causes.
    let mut response =
        findings.refusal().map_or(json!({"allowed": true}), |why| refusal(403, "Forbidden", why));
    response["warnings"] = json!(findings.warnings());
    if let Some(defaulted) = defaulted.filter(|defaulted| findings.is_clean() && defaulted != submitted) {
        response["patchType"] = json!("JSONPatch");
        response["patch"] =
            json!(BASE64_STANDARD.encode(json_patch::diff(submitted, &defaulted).to_string()));
    }
    response
}

async fn judge(context: &Context, request: &Request) -> Result<Verdict> {
    let GroupVersionKind { group, kind, .. } = &request.kind;
    match JobKind::of(group, kind) {
        Some(kind) => judge_job(context, request, kind).await,
        None if group == kueue::GROUP => Ok(Verdict::Checked(
            rules::check_kueue_object(&request.object, request.old_object.as_ref()),
            None,
        )),
        None if kind == "Namespace" => Ok(Verdict::Forbidden(webhooks::PROBE_ANSWER.to_owned())),
        None => Ok(Verdict::Checked(Findings::default(), None)),
    }
}

async fn judge_job(context: &Context, request: &Request, kind: JobKind) -> Result<Verdict> {
    let (config, old) = (&*context.config, request.old_object.as_ref());
    let mut circumstances = Circumstances {
        namespace: request.namespace.clone(),
        user: request.user_info.username.clone().unwrap_or_default(),
        user_id: request.user_info.uid.clone().unwrap_or_default(),
        in_managed_namespace: lookups::is_managed_namespace(context, &request.namespace).await?,
        ..Circumstances::default()
    };
    if old.is_none() {
        if rules::queue_of(&request.object).is_none() && kind.can_queue(config) {
            circumstances.default_queue = lookups::default_queue(context, kind, &circumstances).await?;
        }
        if rules::owner_matters(kind, &request.object, &circumstances, config) {
            circumstances.wrapper = lookups::wrapper(context, request).await?;
        }
    }

    let mut job = request.object.clone();
    let mut findings = rules::admit_job(kind, &mut job, old, &circumstances, config);
    if old.is_some() || !findings.is_clean() {
        return Ok(Verdict::Checked(findings, Some(job)));
    }

    let is_queued = rules::is_queued(kind, &job, &circumstances, config);
    let (denial, causes) = tokio::join!(
        async {
            if kind == JobKind::AppWrapper {
                access::check_components(context, request).await
            } else {
                Ok(None)
            }
        },
        async {
            if is_queued { ask(context, rules::as_stored(&job, &request.namespace)).await } else { None }
        },
    );
    if let Some(denial) = denial? {
        return Ok(Verdict::Forbidden(denial));
    }
    if is_queued && request.dry_run && causes.is_none() {
        findings.note(names::UNCHECKED.to_owned());
    }
    for cause in causes.into_iter().flatten() {
        findings.note(format!("{}{}", names::NEVER, cause.trim_start_matches(names::NEVER)));
    }
    Ok(Verdict::Checked(findings, Some(job)))
}

/// `None` if the engine is busy or this replica has none. The job's own condition still tells.
async fn ask(context: &Context, job: Value) -> Option<Vec<String>> {
    let (reply, answer) = oneshot::channel();
    context.questions.try_send(Question { job, reply }).ok()?;
    tokio::time::timeout(QUESTION_TIMEOUT, answer).await.ok()?.ok()
}
