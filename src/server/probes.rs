//! `/healthz` and `/readyz`, in plain HTTP, and the route of `/metrics`.

use std::time::Duration;

use axum::Router;
use axum::extract::RawQuery;
use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus::proto::MetricFamily;
use prometheus::{TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

pub use crate::controller::Readiness;

/// Asks the controller for its metrics.
pub type Scrape = oneshot::Sender<Vec<MetricFamily>>;

pub const METRICS_PATH: &str = "/metrics";
const SCRAPE_DEADLINE: Duration = Duration::from_secs(8);

/// The pod's own probe asks for `/readyz?exclude=scheduling`. A pod that is not ready gets no webhook
/// calls, and the lists that would end a halt may need its conversion webhook.
pub fn serve_health(listener: TcpListener, readiness: watch::Receiver<Readiness>) {
    let readyz = async move |RawQuery(query): RawQuery| match &*readiness.borrow() {
        Readiness::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting".to_owned()),
        Readiness::Halted(why) if query.as_deref() != Some("exclude=scheduling") => {
            (StatusCode::SERVICE_UNAVAILABLE, why.clone())
        }
        _ => (StatusCode::OK, "ok".to_owned()),
    };
    let router = Router::new().route("/healthz", get(async || "ok")).route("/readyz", get(readyz));
    tokio::spawn(axum::serve(listener, router).into_future());
}

/// Answers anyone.
pub fn metrics(scrapes: mpsc::Sender<Scrape>) -> Router {
    let metrics = async move || {
        let text = timeout(SCRAPE_DEADLINE, scrape(&scrapes)).await.ok().flatten();
        let unanswered = (StatusCode::SERVICE_UNAVAILABLE, "the controller did not answer");
        text.map(|text| ([(header::CONTENT_TYPE, TEXT_FORMAT)], text)).ok_or(unanswered)
    };
    Router::new().route(METRICS_PATH, get(metrics))
}

async fn scrape(scrapes: &mpsc::Sender<Scrape>) -> Option<String> {
    let (scrape, families) = oneshot::channel();
    scrapes.send(scrape).await.ok()?;
    TextEncoder.encode_to_string(&families.await.ok()?).ok()
}
