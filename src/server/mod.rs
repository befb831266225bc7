//! The HTTPS server for the admission and conversion webhooks, the visibility API and the metrics, and its registration.
//!
//! It keeps no cache and needs no lease, so every replica serves from the moment it starts.

pub mod access;
mod admission;
pub mod certificates;
mod conversion;
mod field_owners;
pub mod https;
mod in_cluster;
mod in_use;
mod local;
mod lookups;
pub mod probes;
pub mod scrapers;
mod slim;
mod submitter;
pub mod visibility;
pub mod webhooks;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::post;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};

use self::visibility::Visibility;
use self::visibility::registration::Registration;
use crate::api::config::Config;
use crate::api::crds;
use crate::cluster::install;
use crate::history::Store;

/// Asks whether a newly submitted job could ever start. The answer is a warning for each cause.
pub struct Question {
    /// After defaulting, with its namespace and a name, but with no UID yet.
    pub job: Value,
    pub reply: oneshot::Sender<Vec<String>>,
}

pub struct Options {
    pub client: kube::Client,
    /// For the long lists of the visibility API. Without it, that API is off.
    pub lists: Option<kube::Client>,
    pub history: Option<Arc<Store>>,
    pub config: Arc<Config>,
    pub listener: TcpListener,
    /// Served on a port of their own, with the same certificate.
    pub metrics: Option<(TcpListener, Router)>,
    pub mode: Mode,
    pub questions: mpsc::Sender<Question>,
}

pub enum Mode {
    /// Outside the cluster. Without a URL, the API server is sent to the listener's own address.
    Local {
        url: Option<String>,
        take_over: bool,
    },
    InCluster {
        namespace: String,
    },
}

/// What every request needs.
struct Context {
    client: kube::Client,
    config: Arc<Config>,
    /// muster's own.
    username: String,
    questions: mpsc::Sender<Question>,
    /// The bytes that large reviews may take at once.
    review_bytes: Semaphore,
    /// Told when this replica takes the webhooks over.
    took_over: Arc<Notify>,
}

/// Returns once the CRDs are served. The server and its upkeep run on in the background.
pub async fn start(options: Options) -> anyhow::Result<Option<Registration>> {
    let Options { client, lists, history, config, listener, metrics, mode, questions } = options;
    let username = install::username(&client).await?;
    let review_bytes = Semaphore::new(admission::BYTES_AT_ONCE);
    let visibility = lists.map(|lists| Visibility::new(client.clone(), lists, history, config.clone()));
    let took_over = Arc::<Notify>::default();
    let context =
        Arc::new(Context { client, config, username, questions, review_bytes, took_over: took_over.clone() });
    // A conversion may hold a whole list.
    let router = Router::new()
        .route(webhooks::ADMISSION_PATH, post(admission::serve))
        .route(webhooks::IN_USE_PATH, post(in_use::serve))
        .route(webhooks::RELEASE_PATH, post(field_owners::serve))
        .route(crds::CONVERSION_PATH, post(conversion::serve).layer(DefaultBodyLimit::max(1 << 30)))
        .with_state(context.clone())
        .merge(visibility.clone().map(Visibility::routes).unwrap_or_default());
    let address = listener.local_addr()?;
    let server = Arc::<https::Server>::default();
    for (listener, routes) in metrics.into_iter().chain([(listener, router)]) {
        server.listen(listener, routes)?;
    }
    let local = match mode {
        Mode::Local { url, take_over } => {
            Some(local::start(context, &server, address, url, take_over).await?)
        }
        Mode::InCluster { namespace } => {
            in_cluster::start(context, server, namespace).await.map(|()| None)?
        }
    };
    let Some(visibility) = visibility else { return Ok(None) };
    Registration::start(visibility, local, took_over).await.map(Some)
}
