//! A live, read-only web page of queues, jobs, GPUs and past usage.
//!
//! Watches keep a `Cache` current, and a `Snapshot` is taken of it at most once a second. Pages are
//! rendered here, from the snapshot; what no watch delivers is read while a page shows it, through a `Reader`.
//! `update.js` fetches the page every few seconds and changes what differs. It matches elements by their
//! `id`, so whatever can appear, vanish or move beside something that takes the focus needs one.

mod arrays;
mod chains;
mod clusters;
mod days;
mod depth;
mod filter;
mod frame;
mod gpus;
mod guard;
mod history;
mod job;
mod jobs;
mod memo;
mod overview;
mod palette;
mod reader;
mod snapshot;
#[cfg(test)]
mod tests;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::Html;
use axum::routing::{MethodRouter, get};
use kube::Client;
use percent_encoding::percent_decode_str;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use self::filter::Filter;
use self::frame::Page;
use self::reader::{Reader, read_or_why};
use self::snapshot::Snapshot;
use crate::view::Scope;
use crate::view::evidence::Evidence;

/// How long a request waits for the first snapshot.
const FIRST_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Site {
    latest: watch::Receiver<Option<Arc<Snapshot>>>,
    reader: Arc<Reader>,
}

/// Serves what `client` may read, until the future is dropped. `flags` go into the commands that pages suggest.
pub async fn serve(scope: Scope, client: Client, flags: String, listener: TcpListener) -> anyhow::Result<()> {
    anyhow::ensure!(listener.local_addr()?.ip().is_loopback(), "the dashboard listens on loopback only");
    let (snapshots, latest) = watch::channel(None);
    let reader = Arc::new(Reader::new(client.clone()));
    let routes = Router::new()
        .route("/", get(respond))
        .route("/{*path}", get(respond))
        .route("/style.css", asset("text/css", include_str!("style.css")))
        .route("/update.js", asset("text/javascript", include_str!("update.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
        .layer(axum::middleware::from_fn(guard::admit))
        .with_state(Site { latest, reader });
    tokio::select! {
        ended = axum::serve(listener, routes).into_future() => Ok(ended?),
        () = snapshot::observe(scope, client, flags, snapshots) => Ok(()),
    }
}

fn asset(kind: &'static str, text: &'static str) -> MethodRouter<Site> {
    get(async move || ([(header::CONTENT_TYPE, kind)], text))
}

async fn respond(State(mut site): State<Site>, uri: Uri) -> (StatusCode, Html<String>) {
    let _ = timeout(FIRST_WAIT, site.latest.wait_for(Option::is_some)).await;
    let snapshot = site.latest.borrow().clone();
    let snapshot = snapshot.unwrap_or_else(|| Arc::new(Snapshot { is_loading: true, ..Snapshot::default() }));
    let reader = Some(&*site.reader).filter(|_| snapshot.outage.is_none());
    let (status, text) = answer(&uri, &snapshot, reader).await;
    (status, Html(text))
}

async fn answer(uri: &Uri, snapshot: &Snapshot, reader: Option<&Reader>) -> (StatusCode, String) {
    let page = match Filter::parse(uri.query().unwrap_or_default()) {
        Ok(filter) => route(uri.path(), &filter, snapshot, reader).await,
        Err(why) => not_understood(uri.path(), &why),
    };
    (page.status, frame::around(uri.path(), snapshot, &page).0)
}

fn not_understood(path: &str, why: &str) -> Page {
    // A path that starts with two slashes would lead to another site.
    let plain = format!("/{}", path.trim_start_matches(['/', '\\']));
    Page::problem(
        StatusCode::BAD_REQUEST,
        "This address is not understood",
        why,
        (&plain, "The page with no filters"),
    )
}

async fn route(path: &str, filter: &Filter, snapshot: &Snapshot, reader: Option<&Reader>) -> Page {
    let parts = path.split('/').filter(|part| !part.is_empty());
    let parts = Vec::from_iter(parts.map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()));
    let parts = Vec::from_iter(parts.iter().map(String::as_str));
    let applied: &[&str] = match parts[..] {
        ["jobs"] | ["jobs", _] => &filter::OF_JOBS,
        ["gpus"] => &filter::OF_NODES,
        ["history"] => &filter::OF_HISTORY,
        ["usage"] => &filter::OF_USAGE,
        [] => &[],
        _ => &filter::OF_A_JOB,
    };
    match parts[..] {
        _ if let Some(key) = filter.stray(applied) => {
            not_understood(path, &format!("This page has no filter named {key}."))
        }
        _ if snapshot.is_blank() => Page {
            title: None,
            ..Page::new("", frame::notice("Nothing has been read from the cluster yet."))
        },
        [] => overview::page(snapshot),
        ["jobs"] => jobs::page(snapshot, filter),
        ["jobs", namespace] => {
            jobs::page(snapshot, &Filter { namespace: Some(namespace.into()), ..filter.clone() })
        }
        ["jobs", namespace, name] if let Some(member) = job::unmade(snapshot, namespace, name) => {
            job::page(snapshot, &member, filter, Some(&Evidence::default()))
        }
        ["jobs", namespace, name] => job_page(snapshot, namespace, name, filter, reader).await,
        ["history"] => match reader {
            Some(reader) => history::page(filter, &history::Records::read(reader, snapshot, filter).await),
            None => history::page(filter, &history::Records::default()),
        },
        ["usage"] => match reader {
            Some(reader) => {
                usage::page(snapshot, filter, &usage::Figures::read(reader, snapshot, filter).await)
            }
            None => usage::page(snapshot, filter, &usage::Figures::default()),
        },
        ["gpus"] => gpus::page(snapshot, filter),
        _ => {
            let text = format!("The dashboard has nothing at /{}.", parts.join("/"));
            Page::problem(StatusCode::NOT_FOUND, "Page not found", &text, ("/", "Overview"))
        }
    }
}

/// From the cluster, and else from the history.
async fn job_page(
    snapshot: &Snapshot,
    namespace: &str,
    name: &str,
    filter: &Filter,
    reader: Option<&Reader>,
) -> Page {
    match (job::find(snapshot, namespace, name, filter), reader) {
        (Some(job), Some(reader)) => job::page(snapshot, job, filter, reader.evidence(job).await.as_deref()),
        (Some(job), None) => job::page(snapshot, job, filter, None),
        (None, Some(reader)) if snapshot.namespace.as_ref().is_none_or(|shown| shown == namespace) => {
            let named = Filter::default().with("namespace", namespace).with("name", name);
            let records = reader.jobs(named.of_history(snapshot)).await;
            let mut missing = job::missing(snapshot, namespace, name);
            match read_or_why(&records) {
                Ok(records) => return history::job_page(name, filter, records).unwrap_or(missing),
                Err(why) => missing.body.0 += &why.0,
            }
            missing
        }
        (None, _) => job::missing(snapshot, namespace, name),
    }
}
