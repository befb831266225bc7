//! The admission webhook: looks up what `webhook` needs to know, and turns its errors into a reply.
//!
//! A lookup that fails is an HTTP error, not a verdict, so the webhook's failure policy decides.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::State;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::GroupVersionKind;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{SemaphorePermit, oneshot};

use super::{Context, Question, access, lookups, slim, submitter, webhooks};
use crate::api::{kueue, names};
use crate::jobs::kinds::{self, Adapter, Hold, KindInfo};
use crate::validation::syntax::annotation;
use crate::webhook::{self, Circumstances, FieldErrors};

/// How long a submission waits to hear whether the job could ever start.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(1);
/// A dry run is made to hear just that.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(5);

/// A review holds an object twice.
const MAX_REVIEW: usize = 16 << 20;
/// Smaller reviews never wait for others.
const LARGE_REVIEW: usize = 128 << 10;
pub const BYTES_AT_ONCE: usize = 4 << 20;
/// The API server has given up by then.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Review<R> {
    pub request: R,
}

pub type Reply = Result<Json<Value>, (StatusCode, String)>;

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
    #[serde(default)]
    options: Value,
}

#[derive(Default)]
struct Verdict {
    errors: FieldErrors,
    /// A job with its defaults applied.
    defaulted: Option<Value>,
}

pub async fn serve(State(context): State<Arc<Context>>, body: Body) -> Reply {
    let (request, _held) =
        read::<Request>(&context, body, |bytes| slim::read(serde_json::from_slice(bytes)?)).await?;
    let Verdict { errors, defaulted } = judge(&context, &request).await.map_err(|error| {
        tracing::warn!(
            kind = request.kind.kind,
            namespace = request.namespace,
            "cannot review a request: {error:#}"
        );
        (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    })?;
    let patch = defaulted.map(|defaulted| json_patch::diff(&request.object, &defaulted).0);
    Ok(reply(&request.uid, &errors, &patch.unwrap_or_default()))
}

/// A large review waits for its share of `BYTES_AT_ONCE`, and has it until the permit is dropped.
pub async fn read<R>(
    context: &Context,
    body: Body,
    parse: fn(&[u8]) -> serde_json::Result<Review<R>>,
) -> Result<(R, SemaphorePermit<'_>), (StatusCode, String)> {
    let size = body.size_hint().exact().map_or(MAX_REVIEW, |bytes| bytes as usize).min(BYTES_AT_ONCE);
    let read = async {
        let held =
            context.review_bytes.acquire_many(if size < LARGE_REVIEW { 0 } else { size as u32 }).await?;
        let bytes = tokio::time::timeout(READ_TIMEOUT, to_bytes(body, MAX_REVIEW)).await??;
        anyhow::Ok((parse(&bytes)?.request, held))
    };
    read.await.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
}

/// Allows the request, with the patch, unless the errors hold an error.
pub fn reply(uid: &str, errors: &FieldErrors, patch: &[impl Serialize]) -> Json<Value> {
    let mut response = json!({"uid": uid, "allowed": errors.is_clean(), "warnings": errors.warnings()});
    if let Some(message) = errors.refusal() {
        // kubectl hides the message of an `Invalid` that has no list of causes.
        response["status"] = json!({"code": 403, "reason": "Forbidden", "message": message});
    } else if !patch.is_empty() {
        response["patchType"] = json!("JSONPatch");
        response["patch"] = json!(BASE64_STANDARD.encode(json!(patch).to_string()));
    }
    Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

async fn judge(context: &Context, request: &Request) -> Result<Verdict> {
    let GroupVersionKind { group, kind, .. } = &request.kind;
    let mut verdict = Verdict::default();
    match kinds::find(group, kind) {
        Some(adapter) => return judge_job(context, request, adapter).await,
        None if group == kueue::GROUP => {
            verdict.errors =
                webhook::check_kueue_object(&request.object, request.old_object.as_ref(), &context.config);
            verdict.defaulted =
                (kind == "Workload").then(|| with_submitter(request, request.old_object.as_ref()));
        }
        None if (group.as_str(), kind.as_str()) == submitter::CRON_JOB => {
            let vouched = request.old_object.as_ref().filter(|old| annotation(old, names::USER).is_some());
            verdict.defaulted = Some(with_submitter(request, vouched));
        }
        None if kind == "Namespace" => verdict.errors.refuse_as(webhooks::PROBE_ANSWER.to_owned()),
        None => {}
    }
    Ok(verdict)
}

fn with_submitter(request: &Request, vouched: Option<&Value>) -> Value {
    let mut object = request.object.clone();
    webhook::stamp(&mut object, vouched, request.user_info.username.as_deref());
    object
}

async fn judge_job(context: &Context, request: &Request, adapter: &'static dyn Adapter) -> Result<Verdict> {
    let (kind, config, old) = (adapter.info(), &*context.config, request.old_object.as_ref());
    let circumstances = circumstances(context, request, kind).await?;
    let mut job = request.object.clone();
    let mut errors = webhook::admit_job(adapter, &mut job, old, &circumstances, config);
    if !errors.is_clean() {
        return Ok(Verdict { errors, defaulted: None });
    }
    // An AppWrapper's components cannot change, so they are checked once.
    if kind.is_wrapper() && old.is_none() {
        access::check_components(context, request, &mut errors).await?;
    }

    if old.is_none()
        && let Some(warning) = webhook::outside_every_queue(kind, &job, &circumstances, config)
        && lookups::has_queue(context, &request.namespace).await
    {
        errors.note(warning);
    }

    let moves = |old: &Value| {
        let labels = |job: &Value| {
            [names::QUEUE, names::PRIORITY_CLASS].map(|key| job["metadata"]["labels"][key].clone())
        };
        labels(old) != labels(&job)
    };
    // A controller that makes a pod would not show the warning to anyone.
    let is_read = !kind.is_pod() || (old.is_none() && job["metadata"]["ownerReferences"].is_null());
    if errors.is_clean()
        && is_read
        && old.is_none_or(moves)
        && webhook::is_queued(kind, &job, &circumstances, config)
    {
        // A manager knows its own quota, and nothing of its workers' nodes.
        match ask(context, request, &job).await.filter(|all| !(all.is_empty() && circumstances.dispatches)) {
            Some(causes) => {
                for cause in causes {
                    errors.note(format!("{}{}", names::NEVER, cause.trim_start_matches(names::NEVER)));
                }
            }
            None if request.dry_run => errors.note(names::UNCHECKED.to_owned()),
            None => {}
        }
    }
    Ok(Verdict { errors, defaulted: Some(job) })
}

async fn circumstances(context: &Context, request: &Request, kind: &KindInfo) -> Result<Circumstances> {
    let mut found = Circumstances {
        namespace: request.namespace.clone(),
        user: request.user_info.username.clone().unwrap_or_default(),
        user_id: request.user_info.uid.clone().unwrap_or_default(),
        in_managed_namespace: lookups::is_managed_namespace(context, &request.namespace).await?,
        is_apply: webhook::is_apply(
            &request.object,
            request.options["fieldManager"].as_str().unwrap_or_default(),
        ),
        ..Circumstances::default()
    };
    let (job, old) = (&request.object, request.old_object.as_ref());
    if old.is_none()
        && webhook::queue_of(job).is_none()
        && !kind.is_pod()
        && (kind.hold != Hold::Gate || kind.is_queued(&context.config))
    {
        found.requires_queue = lookups::requires_queue(context, kind, &found).await?;
        if kind.is_queued(&context.config) {
            found.default_queue = lookups::default_queue(context, kind, &found).await?;
        }
    }
    if webhook::has_new_dependencies(job, old) {
        found.chained = lookups::chained(context, &request.namespace).await?;
    }
    if kind.is_pod() {
        if let Some((adapter, member)) = webhook::member(job).filter(|_| old.is_none()) {
            found.maker =
                lookups::job(context, adapter, &request.namespace, &member.job).await?.map(Arc::new);
        }
    } else if webhook::owner_matters(kind, job, old, &found, &context.config) {
        found.parent = lookups::parent(context, request, &found).await?;
    }
    let asks_for_a_queue = webhook::queue_of(job).is_some()
        || found.default_queue.is_some()
        || context.config.manage_jobs_without_queue_name;
    if old.is_none() && asks_for_a_queue && found.parent.is_none() && found.maker.is_none() {
        found.owners_submitter = submitter::of_owner(context, request, &found).await?;
    }
    let asks =
        |job: &Value| [names::QUEUE, names::MAX_EXEC_TIME].map(|key| job["metadata"]["labels"][key].clone());
    let is_timed_anew = asks(job)[1].is_string() && old.is_none_or(|old| asks(old) != asks(job));
    if let Some(queue) = webhook::queue_of(job).or(found.default_queue.as_deref()).filter(|_| is_timed_anew) {
        found.max_time_limit = lookups::max_time_limit(context, &request.namespace, queue).await?;
    }
    found.dispatches = match (old, webhook::queue_of(job).or(found.default_queue.as_deref())) {
        (Some(old), _) if kind.is_dispatched(old) => !lookups::fleet_checks(context).await?.is_empty(),
        (Some(old), Some(queue)) if webhook::queue_of(job) != webhook::queue_of(old) => {
            lookups::dispatches(context, &request.namespace, queue).await?
        }
        // A controller that makes a pod would not show the warning to anyone.
        (None, Some(queue)) if !kind.is_pod() || job["metadata"]["ownerReferences"].is_null() => {
            lookups::dispatches(context, &request.namespace, queue).await?
        }
        _ => false,
    };
    found.is_admin = webhook::changes_hold(job, old) && submitter::is_admin(context, request).await?;
    Ok(found)
}

/// `None` if the scheduler is busy or not yet started. The job's own condition still tells.
async fn ask(context: &Context, request: &Request, job: &Value) -> Option<Vec<String>> {
    let (reply, answer) = oneshot::channel();
    context.questions.try_send(Question { job: webhook::as_stored(job, &request.namespace), reply }).ok()?;
    let patience = if request.dry_run { DRY_RUN_TIMEOUT } else { QUESTION_TIMEOUT };
    tokio::time::timeout(patience, answer).await.ok()?.ok()
}
