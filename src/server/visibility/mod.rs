//! Kueue's visibility API, which the API server reaches as an aggregated API on the webhooks' port.
//!
//! No request is answered unless the API server has sent it, and none about a queue unless RBAC allows it.

mod front_proxy;
mod history;
pub mod line;
mod reader;
pub mod registration;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use axum::extract::{ConnectInfo, Path, RawQuery, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::front_proxy::{FrontProxy, TRUSTED_FOR};
use self::line::{Paging, PendingWorkload};
use self::reader::Reader;
use super::access;
use super::https::Peer;
use crate::api::config::Config;
use crate::api::kueue::{ClusterQueue, LocalQueue};
use crate::history::Store;
use crate::model::LocalQueueId;
use crate::translate::queues;
use crate::validation::syntax;

pub const GROUP: &str = "visibility.kueue.x-k8s.io";
/// The preferred one first. Their replies are alike.
pub const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
pub const PENDING: &str = "pendingworkloads";
/// muster's own subresource of a LocalQueue: the quota and use of the ClusterQueue that it leads to.
pub const QUOTA: &str = "quota";
const SUMMARY: &str = "PendingWorkloadsSummary";
/// The API server waits for 60 s.
const DEADLINE: Duration = Duration::from_secs(50);

pub struct Visibility {
    client: Client,
    front_proxy: FrontProxy,
    reader: Reader,
    history: Option<Arc<Store>>,
    is_closing: AtomicBool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    api_version: String,
    kind: String,
    metadata: Value,
    pub items: Vec<PendingWorkload>,
}

/// The parts of a request's path.
#[derive(Deserialize)]
struct Address {
    version: String,
    namespace: Option<String>,
    name: String,
}

struct Refusal(StatusCode, String);

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("{:#}", error.into()))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(code, message) = self;
        let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
        let status = json!({
            "apiVersion": "v1", "kind": "Status", "metadata": {},
            "status": "Failure", "code": code.as_u16(), "reason": reason, "message": message,
        });
        (code, Json(status)).into_response()
    }
}

impl Visibility {
    /// `lists` is for requests that may take long.
    pub fn new(client: Client, lists: Client, history: Option<Arc<Store>>, config: Arc<Config>) -> Arc<Self> {
        let (front_proxy, reader) = (FrontProxy::new(client.clone()), Reader::spawn(lists, config));
        Arc::new(Self { client, front_proxy, reader, history, is_closing: AtomicBool::new(false) })
    }

    /// The API server's request for `/apis` gets a 404, on which it asks for each version.
    pub fn routes(self: Arc<Self>) -> Router {
        let root = format!("/apis/{GROUP}/{{version}}");
        let local_queue = format!("{root}/namespaces/{{namespace}}/localqueues/{{name}}");
        let info = json!({"title": GROUP, "version": VERSIONS[0]});
        let guard = |age| axum::middleware::from_fn_with_state((self.clone(), age), authenticate);
        // These hold no secret. If they waited for a slow API server, it would take the API to be dead.
        let discovery = Router::new()
            .route("/openapi/v2", get(Json(json!({"swagger": "2.0", "info": info, "paths": {}}))))
            .route("/openapi/v3", get(Json(json!({"paths": {}}))))
            .route(&root, get(resources))
            .route_layer(guard(Duration::MAX));
        Router::new()
            .route(&format!("{root}/clusterqueues/{{name}}/{PENDING}"), get(pending))
            .route(&format!("{local_queue}/{PENDING}"), get(pending))
            .route(&format!("{local_queue}/{QUOTA}"), get(quota))
            .merge(history::routes(&root))
            .route_layer(guard(TRUSTED_FOR))
            .merge(discovery)
            .fallback(async || not_found("such resource"))
            .with_state(self)
    }

    async fn authorize(&self, user: UserInfo, address: &Address, subresource: &str) -> Result<(), Refusal> {
        let Address { version, namespace, name } = address;
        let plural = if namespace.is_some() { "localqueues" } else { "clusterqueues" };
        let action = ResourceAttributes {
            version: Some(version.clone()),
            namespace: namespace.clone(),
            name: Some(name.clone()),
            subresource: Some(subresource.into()),
            ..access::action("get", GROUP, plural)
        };
        let refusal =
            format!("user {:?} may not get {plural}/{subresource}", user.username.as_deref().unwrap_or(""));
        if !access::allows(&self.client, user, action).await? {
            return Err(Refusal(StatusCode::FORBIDDEN, refusal));
        }
        // The names go into the paths of requests that are made with muster's rights.
        let are_names = namespace.iter().chain([name]).all(|name| syntax::object_name(name).is_ok());
        if are_names && VERSIONS.contains(&&**version) { Ok(()) } else { Err(not_found("such resource")) }
    }

    /// The LocalQueue that is addressed, if one is, and the ClusterQueue, which a LocalQueue may lack.
    async fn queues(
        &self,
        address: &Address,
    ) -> Result<(Option<LocalQueueId>, Option<ClusterQueue>), Refusal> {
        let (name, cluster_queues) = (&address.name, Api::all(self.client.clone()));
        let Some(namespace) = &address.namespace else {
            let found = cluster_queues.get_opt(name).await?;
            return Ok((None, Some(found.ok_or_else(|| not_found(&format!("ClusterQueue {name}")))?)));
        };
        let found = Api::<LocalQueue>::namespaced(self.client.clone(), namespace).get_opt(name).await?;
        let local = queues::local_queue(&found.ok_or_else(|| not_found(&format!("LocalQueue {name}")))?);
        let found = match &*local.cluster_queue {
            "" => None,
            name => cluster_queues.get_opt(name).await?,
        };
        Ok((Some(local.id), found))
    }
}

fn not_found(what: &str) -> Refusal {
    Refusal(StatusCode::NOT_FOUND, format!("there is no {what}"))
}

async fn authenticate(
    State((api, trusted_for)): State<(Arc<Visibility>, Duration)>,
    ConnectInfo(Peer(chain)): ConnectInfo<Peer>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    if api.is_closing.load(Ordering::Relaxed) {
        let refusal = Refusal(StatusCode::SERVICE_UNAVAILABLE, "this replica of muster is stopping".into());
        return Ok(([(header::CONNECTION, "close")], refusal).into_response());
    }
    let answer = async move {
        let stranger = || Refusal(StatusCode::UNAUTHORIZED, "only the API server may ask".into());
        let user =
            api.front_proxy.user(&chain, request.headers(), trusted_for).await?.ok_or_else(stranger)?;
        request.extensions_mut().insert(user);
        Ok(next.run(request).await)
    };
    tokio::time::timeout(DEADLINE, answer).await?
}

/// As in Kueue, the queues themselves have no verbs, and so not the kinds of the real ones.
async fn resources(Path(version): Path<String>) -> Result<Json<Value>, Refusal> {
    let resource = |name: &str, kind: &str, verbs: &[&str]| {
        let namespaced = name.starts_with("local");
        json!({"name": name, "singularName": "", "namespaced": namespaced, "kind": kind, "verbs": verbs})
    };
    let resources = [
        resource("clusterqueues", SUMMARY, &[]),
        resource(&format!("clusterqueues/{PENDING}"), SUMMARY, &["get"]),
        resource("localqueues", SUMMARY, &[]),
        resource(&format!("localqueues/{PENDING}"), SUMMARY, &["get"]),
        resource(&format!("localqueues/{QUOTA}"), "Quota", &["get"]),
    ];
    let list = json!({
        "apiVersion": "v1", "kind": "APIResourceList",
        "groupVersion": format!("{GROUP}/{version}"), "resources": resources,
    });
    if VERSIONS.contains(&&*version) { Ok(Json(list)) } else { Err(not_found("such version")) }
}

async fn pending(
    State(api): State<Arc<Visibility>>,
    Extension(user): Extension<UserInfo>,
    Path(address): Path<Address>,
    RawQuery(query): RawQuery,
) -> Result<Json<Summary>, Refusal> {
    api.authorize(user, &address, PENDING).await?;
    let paging: Paging = serde_urlencoded::from_str(&query.unwrap_or_default())
        .map_err(|why| Refusal(StatusCode::BAD_REQUEST, format!("cannot read the query: {why}")))?;
    let items = match api.queues(&address).await? {
        (only, Some(queue)) => {
            let (queue, waiting) = (queues::cluster_queue(&queue), api.reader.waiting().await?);
            waiting.page(&queue, only.as_ref(), &paging, SystemTime::now().into()).collect()
        }
        (_, None) => Vec::new(),
    };
    let api_version = format!("{GROUP}/{}", address.version);
    Ok(Json(Summary { api_version, kind: SUMMARY.into(), metadata: json!({}), items }))
}

/// Its fields are a ClusterQueue's.
async fn quota(
    State(api): State<Arc<Visibility>>,
    Extension(user): Extension<UserInfo>,
    Path(address): Path<Address>,
) -> Result<Json<Value>, Refusal> {
    api.authorize(user, &address, QUOTA).await?;
    let mut queue =
        api.queues(&address).await?.1.ok_or_else(|| not_found("ClusterQueue behind this LocalQueue"))?;
    // Its users may be other teams'.
    queue
        .status
        .iter_mut()
        .flat_map(|status| &mut status.gpu_account)
        .for_each(|account| account.users.clear());
    let mut limits = queue.metadata.annotations.unwrap_or_default();
    limits.retain(|key, _| key == crate::api::names::GPU_HOURS);
    Ok(Json(json!({
        "apiVersion": format!("{GROUP}/{}", address.version),
        "kind": "Quota",
        "metadata": {"name": queue.metadata.name, "annotations": limits},
        "spec": {"queueingStrategy": queue.spec.queueing_strategy, "resourceGroups": queue.spec.resource_groups},
        "status": queue.status,
    })))
}
