//! A live, read-only web page of queues, jobs and GPUs.
//!
//! Watches keep a `Cache` current, and a `Snapshot` is taken of it at most once a second. Pages are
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
use crate::view::{
    self, Branch, Cache, Closed, Gap, GpuMap, JobView, Outage, Reach, Scope, Subject, Unqueued, Watches,
};

const GATHER: Duration = Duration::from_secs(1);
/// With no news, a snapshot is still taken this often, since it holds waits and the chart.
const QUIET: Duration = Duration::from_secs(3);
/// How long a request waits for the first snapshot.
const FIRST_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Snapshot {
    /// The present, or in an outage the time that the data is from.
    now: Time,
    /// Set until the cluster has been read for the first time.
    is_loading: bool,
    /// With the time at which it was last seen to last.
    outage: Option<(Outage, Time)>,
    /// The one namespace that is shown, if not all are.
    namespace: Option<String>,
    gaps: BTreeMap<Subject, Gap>,
    jobs: Vec<JobView>,
    tree: Vec<Branch>,
    gpus: GpuMap,
    depth: Depth,
    admitted: usize,
    closed: Vec<Closed>,
    unqueued: Vec<Unqueued>,
}

impl Snapshot {
    fn of(cache: &Cache, outage: Option<Outage>, now: Time) -> Self {
        let as_of = outage.as_ref().and_then(|outage| outage.as_of).unwrap_or(now);
        let jobs = cache.jobs(as_of);
        Self {
            now: as_of,
            outage: outage.map(|outage| (outage, now)),
            namespace: cache.only.clone(),
            tree: cache.tree_counting(&jobs),
            gpus: cache.gpu_map(),
            admitted: cache.admitted(),
            closed: cache.closed(None),
            unqueued: cache.unqueued(),
            jobs,
            ..Self::default()
        }
    }

    /// Whether there is nothing to show, not even something old.
    fn is_blank(&self) -> bool {
        self.is_loading || self.outage.as_ref().is_some_and(|(outage, _)| outage.as_of.is_none())
    }

    /// Whether the lack of an object of this kind shows that there is none.
    fn knows(&self, subject: Subject) -> bool {
        self.outage.is_none()
            && !matches!(self.gaps.get(&subject), Some(Gap::Forbidden(_) | Gap::Unreachable(_)))
    }

    fn is_forbidden(&self, subject: Subject) -> bool {
        matches!(self.gaps.get(&subject), Some(Gap::Forbidden(_)))
    }
}

type Latest = watch::Receiver<Option<Arc<Snapshot>>>;
/// `None` means that there is no such page.
type Page = fn(&Snapshot, &Choices) -> Option<Markup>;

/// Serves what `client` may read, until the future is dropped.
pub async fn serve(scope: Scope, client: Client, listener: TcpListener) -> anyhow::Result<()> {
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
        let snapshot = latest.borrow().clone();
        let snapshot =
            snapshot.unwrap_or_else(|| Arc::new(Snapshot { is_loading: true, ..Snapshot::default() }));
        let (status, page) = answer(path, render, &snapshot, &choices);
        (status, Html(page)).into_response()
    })
}

fn answer(path: &str, render: Page, snapshot: &Snapshot, choices: &Choices) -> (StatusCode, String) {
    let (status, body) = match (!snapshot.is_blank()).then(|| render(snapshot, choices)) {
        None => (StatusCode::OK, frame::notice("Nothing has been read from the cluster yet.")),
        Some(Some(body)) => (StatusCode::OK, body),
        Some(None) if Subject::jobs().into_iter().all(|it| it.is_optional() || snapshot.knows(it)) => {
            let place = snapshot.namespace.as_ref().map(|name| format!(" in namespace {name}"));
            let text =
                format!("There is no such job{}. It may have been deleted.", place.unwrap_or_default());
            (StatusCode::NOT_FOUND, frame::notice(&text))
        }
        Some(None) => (StatusCode::SERVICE_UNAVAILABLE, frame::notice("This job cannot be looked up now.")),
    };
    (status, frame::page(path, snapshot, choices, body).0)
}

async fn observe(scope: Scope, client: Client, snapshots: watch::Sender<Option<Arc<Snapshot>>>) {
    use Subject::{Cohort, Node, Pod, Topology};
    let (mut watches, mut cache, mut depth) = (Watches::new(&client), Cache::default(), Depth::default());
    cache.gpu_pods_only = true;
    watches.add_jobs(scope);
    watches.add(&[Cohort, Topology, Node], scope);
    // A map of nodes with only one namespace's pods on it would show others' GPUs as free.
    watches.add_unfinished_pods(Scope::Widest);
    loop {
        let outage = watches.outage();
        if watches.is_settled() || outage.is_some() {
            let is_confined = scope == Scope::Own || watches.narrowed.contains(&Subject::WRAPPER);
            cache.only = is_confined.then(|| client.default_namespace().into());
            cache.complete(&client, &watches).await;
            let mut snapshot = Snapshot { gaps: watches.gaps(), ..Snapshot::of(&cache, outage, view::now()) };
            if snapshot.outage.is_none() {
                depth.sample(&snapshot.jobs, snapshot.now);
            }
            snapshot.depth = depth.clone();
            snapshot.gpus.is_partial =
                [Pod, Node].iter().any(|subject| watches.reach(*subject) != Reach::Cluster);
            snapshots.send_replace(Some(Arc::new(snapshot)));
        } else {
            snapshots.send_if_modified(|snapshot| snapshot.take().is_some());
        }
        let take = |subject, change| cache.apply(subject, change);
        if snapshots.borrow().is_none() {
            let _ = timeout(QUIET, watches.step(take)).await;
        } else {
            let _ = timeout(QUIET, watches.gather(GATHER, take)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::view::samples::{Sample, at, condition};

    fn snapshot(cache: &Cache) -> Snapshot {
        let mut snapshot = Snapshot::of(cache, None, at(60));
        snapshot.depth.sample(&snapshot.jobs, at(60));
        snapshot
    }

    #[test]
    fn text_from_the_cluster_and_from_the_address_stays_text() {
        let hostile = "\"><script>alert(1)</script>";
        let mut cache = Cache::default();
        cache.add_cluster_queue(hostile, hostile, 8, 0);
        cache.add_local_queue("lab", hostile);
        let mut sample = Sample::waiting("lab", hostile, "Quota");
        sample.workload["status"]["conditions"] =
            json!([condition(crate::api::names::WAITING, hostile, hostile)]);
        sample.add_to(&mut cache);
        let snapshot = snapshot(&cache);
        let choices =
            Choices { find: Some(hostile.into()), uid: Some(format!("lab/{hostile}")), ..Choices::default() };
        for render in [overview::page as Page, jobs::list_page, jobs::job_page] {
            let page = frame::page("/", &snapshot, &choices, render(&snapshot, &choices).unwrap()).0;
            assert!(page.contains("&lt;script&gt;") && !page.contains("<script"), "{page}");
        }
    }

    #[test]
    fn in_an_outage_every_page_gives_its_age_and_denies_nothing() {
        for as_of in [Some(at(0)), None] {
            let outage = Outage { why: "refused".into(), as_of };
            let mut snapshot = Snapshot::of(&Cache::whole(), Some(outage), at(660));
            let all = Subject::jobs().into_iter().chain(Subject::SETUP);
            snapshot.gaps = all.map(|subject| (subject, Gap::Unreachable("refused".into()))).collect();
            snapshot.gpus.is_partial = as_of.is_none();
            for render in [overview::page as Page, jobs::list_page, jobs::job_page, gpus::page] {
                let (_, page) = answer("/", render, &snapshot, &Choices::default());
                assert!(page.contains("not answering") && page.contains("http-equiv=\"refresh\""), "{page}");
                assert_eq!(page.contains("11m old"), as_of.is_some());
                for claim in [
                    "live",
                    "not allowed",
                    "no job",
                    "no such",
                    "deleted",
                    "no queues",
                    "no node",
                    "0 running",
                ] {
                    assert!(!page.to_lowercase().contains(claim), "{claim} is in {page}");
                }
            }
        }
    }

    #[test]
    fn the_running_tile_is_the_sum_of_the_queues() {
        let mut cache = Cache::whole();
        cache.add_cluster_queue("shared", "", 64, 32);
        cache.add_local_queue("lab", "shared");
        Sample::running("lab", "queued").add_to(&mut cache);
        let mut kept = Sample::running("lab", "kept-for-debugging");
        kept.wrapper["status"]["phase"] = json!("Failed");
        kept.add_to(&mut cache);
        for name in ["outside", "outside-too"] {
            let mut outside = Sample::running("lab", name);
            outside.wrapper["metadata"]["labels"].take();
            outside.workload.take();
            outside.add_to(&mut cache);
        }
        let snapshot = snapshot(&cache);
        assert_eq!(Vec::from_iter(snapshot.tree.iter().map(|branch| branch.running)), [2, 2]);
        assert!(overview::page(&snapshot, &Choices::default()).unwrap().0.contains("Running</h2><b>2</b>"));
    }

    #[test]
    fn a_page_of_jobs_does_not_grow_with_their_number() {
        let mut cache = Cache::default();
        cache.add_local_queue("lab", "shared");
        (0..450)
            .for_each(|n| Sample::waiting("lab", &format!("run-{n}"), "Quota").created(n).add_to(&mut cache));
        let snapshot = snapshot(&cache);
        let rows = |choices| jobs::list_page(&snapshot, &choices).unwrap().0.matches("/job?").count();
        assert_eq!(rows(Choices::default()), 100);
        assert_eq!(rows(Choices { page: Some(usize::MAX), ..Choices::default() }), 50);
        assert_eq!(rows(Choices { find: Some("RUN-44".into()), ..Choices::default() }), 11);
    }
}
