//! A live, read-only web page of queues, jobs and GPUs.
//!
//! Watches keep a `Board` current, and a `Snapshot` is taken of it at most once a second. Pages are
//! rendered from the snapshot, so no request reaches the API server. They have no script: the browser
//! loads them again every few seconds.

mod depth;
mod frame;
mod gpus;
mod guard;
mod jobs;
mod overview;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use kube::Client;
use maud::Markup;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use self::depth::Depth;
use self::frame::Choices;
use crate::model::Time;
use crate::view::{self, Board, Branch, Feed, Gap, GpuMap, Job, Scope, Subject};

const GATHER: Duration = Duration::from_secs(1);
/// With no news, a snapshot is still taken this often, since it holds waits and the chart.
const QUIET: Duration = Duration::from_secs(3);
/// How long a request waits for the first snapshot.
const FIRST_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Snapshot {
    now: Time,
    /// The one namespace that is shown, if not all are.
    namespace: Option<String>,
    gaps: BTreeMap<Subject, Gap>,
    jobs: Vec<Job>,
    tree: Vec<Branch>,
    gpus: GpuMap,
    depth: Depth,
}

type Latest = watch::Receiver<Option<Arc<Snapshot>>>;
/// `None` means that there is no such page.
type Page = fn(&Snapshot, &Choices) -> Option<Markup>;

/// Serves all that `client` may read, until the future is dropped.
#[cfg(feature = "sandbox")]
pub async fn serve(client: Client, listener: TcpListener) -> anyhow::Result<()> {
    serve_in(Scope::Widest, client, listener).await
}

pub async fn serve_in(scope: Scope, client: Client, listener: TcpListener) -> anyhow::Result<()> {
    anyhow::ensure!(listener.local_addr()?.ip().is_loopback(), "the dashboard listens on loopback only");
    let (snapshots, latest) = watch::channel(None);
    let routes = Router::new()
        .route("/", page("/", overview::page))
        .route("/jobs", page("/jobs", jobs::list_page))
        .route("/job", page("/job", jobs::job_page))
        .route("/gpus", page("/gpus", gpus::page))
        .route("/style.css", asset("text/css", include_str!("style.css")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
        .layer(axum::middleware::from_fn(guard::admit))
        .with_state(latest);
    tokio::select! {
        ended = axum::serve(listener, routes).into_future() => Ok(ended?),
        () = observe(scope, client, snapshots) => Ok(()),
    }
}

fn asset(kind: &'static str, text: &'static str) -> MethodRouter<Latest> {
    get(async move || ([(header::CONTENT_TYPE, kind)], text))
}

fn page(path: &'static str, render: Page) -> MethodRouter<Latest> {
    get(async move |State(mut latest): State<Latest>, Query(choices): Query<Choices>| -> Response {
        let _ = timeout(FIRST_WAIT, latest.wait_for(Option::is_some)).await;
        let Some(snapshot) = latest.borrow().clone() else {
            let body = frame::notice("Reading the cluster…");
            return Html(frame::page(path, &Snapshot::default(), &choices, body).0).into_response();
        };
        let (status, body) = match render(&snapshot, &choices) {
            Some(body) => (StatusCode::OK, body),
            None => (StatusCode::NOT_FOUND, frame::notice("There is no such job. It may have been deleted.")),
        };
        (status, Html(frame::page(path, &snapshot, &choices, body).0)).into_response()
    })
}

async fn observe(scope: Scope, client: Client, snapshots: watch::Sender<Option<Arc<Snapshot>>>) {
    use Subject::{ClusterQueue, Cohort, LocalQueue, Node, Pod, Topology};
    let (mut feed, mut board, mut depth) = (Feed::new(&client), Board::default(), Depth::default());
    board.gpu_pods_only = true;
    feed.add(&Subject::JOBS, scope);
    feed.add(&[LocalQueue, ClusterQueue, Cohort, Topology, Node], scope);
    // A map of nodes with only one namespace's pods on it would show others' GPUs as free.
    let unfinished = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
    feed.add_where(Pod, Scope::Widest, None, Some(unfinished.into()));
    loop {
        if feed.is_settled() {
            let now = view::now();
            let jobs = board.jobs(now);
            depth.sample(&jobs, now);
            let is_confined = scope == Scope::Own || feed.narrowed.contains(&Subject::AppWrapper);
            let mut gpus = board.gpu_map();
            gpus.is_partial =
                feed.narrowed.contains(&Pod) || [Pod, Node].iter().any(|s| is_hidden(&feed, *s));
            snapshots.send_replace(Some(Arc::new(Snapshot {
                now,
                namespace: is_confined.then(|| client.default_namespace().into()),
                gaps: feed.gaps.clone(),
                jobs,
                tree: board.tree(),
                gpus,
                depth: depth.clone(),
            })));
        }
        let take = |subject, change| board.apply(subject, change);
        if snapshots.borrow().is_none() {
            feed.step(take).await;
        } else {
            let _ = timeout(QUIET, feed.gather(GATHER, take)).await;
        }
    }
}

fn is_hidden(feed: &Feed, subject: Subject) -> bool {
    matches!(feed.gaps.get(&subject), Some(Gap::Forbidden(_)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::view::samples::{Sample, at, condition};

    fn snapshot(board: &Board) -> Snapshot {
        let mut snapshot =
            Snapshot { now: at(60), jobs: board.jobs(at(60)), tree: board.tree(), ..Snapshot::default() };
        snapshot.depth.sample(&snapshot.jobs, at(60));
        snapshot
    }

    #[test]
    fn text_from_the_cluster_and_from_the_address_stays_text() {
        let hostile = "\"><script>alert(1)</script>";
        let mut board = Board::default();
        board.add_cluster_queue(hostile, hostile, 8, 0);
        board.add_local_queue("lab", hostile);
        let mut sample = Sample::waiting("lab", hostile, "Quota");
        sample.workload["status"]["conditions"] =
            json!([condition(crate::api::names::WAITING, hostile, hostile)]);
        sample.add_to(&mut board);
        let snapshot = snapshot(&board);
        let choices =
            Choices { find: Some(hostile.into()), uid: Some(format!("lab/{hostile}")), ..Choices::default() };
        for render in [overview::page as Page, jobs::list_page, jobs::job_page] {
            let page = frame::page("/", &snapshot, &choices, render(&snapshot, &choices).unwrap()).0;
            assert!(page.contains("&lt;script&gt;") && !page.contains("<script"), "{page}");
        }
    }

    #[test]
    fn a_page_of_jobs_does_not_grow_with_their_number() {
        let mut board = Board::default();
        board.add_local_queue("lab", "shared");
        (0..450)
            .for_each(|n| Sample::waiting("lab", &format!("run-{n}"), "Quota").created(n).add_to(&mut board));
        let snapshot = snapshot(&board);
        let rows = |choices| jobs::list_page(&snapshot, &choices).unwrap().0.matches("/job?").count();
        assert_eq!(rows(Choices::default()), 100);
        assert_eq!(rows(Choices { page: Some(usize::MAX), ..Choices::default() }), 50);
        assert_eq!(rows(Choices { find: Some("RUN-44".into()), ..Choices::default() }), 11);
    }
}
