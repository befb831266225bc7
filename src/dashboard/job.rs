//! The page of one job: its `Report`, with links.

use axum::http::StatusCode;
use maud::{Markup, html};

use super::filter::Filter;
use super::frame::{self, Page, notice};
use super::{Snapshot, arrays, chains, gpus, jobs};
use crate::view::evidence::Evidence;
use crate::view::report::{self, Report, Section};
use crate::view::{JobView, Kind};

const MOST_AHEAD: usize = 10;
const MOST_ROWS: usize = 200;
const MOST_NODES: usize = 64;

/// Without a kind, an AppWrapper comes before others of its name.
pub fn find<'a>(snapshot: &'a Snapshot, namespace: &str, name: &str, filter: &Filter) -> Option<&'a JobView> {
    let kind = filter.kind.as_deref().and_then(Kind::parse);
    let named = snapshot.jobs.iter().filter(|job| job.namespace == namespace);
    let named = named.flat_map(JobView::with_members).filter(|job| job.name == name);
    named
        .filter(|job| filter.uid.as_ref().is_none_or(|uid| *uid == job.uid))
        .filter(|job| kind.is_none_or(|kind| kind == job.kind))
        .min_by_key(|job| job.kind != Kind::WRAPPER)
}

/// A member of an array whose turn has not come.
pub fn unmade(snapshot: &Snapshot, namespace: &str, name: &str) -> Option<JobView> {
    let (array, index) = name.rsplit_once('-')?;
    let member = find(snapshot, namespace, array, &Filter::default())?.member(index.parse().ok()?)?;
    (member.name == name && !member.exists() && !member.state.is_over()).then_some(member)
}

pub fn missing(snapshot: &Snapshot, namespace: &str, name: &str) -> Page {
    let (status, text) = match &snapshot.namespace {
        _ if !snapshot.knows_jobs() => {
            (StatusCode::SERVICE_UNAVAILABLE, "It cannot be looked up now.".into())
        }
        Some(shown) if shown != namespace => {
            (StatusCode::NOT_FOUND, format!("This dashboard shows only namespace {shown}."))
        }
        _ => (StatusCode::NOT_FOUND, "There is no such job. It may have been deleted.".into()),
    };
    let alike = Filter::default().with("find", name).link("/jobs");
    Page::problem(status, &format!("{namespace}/{name}"), &text, (&alike, "Jobs with a similar name"))
}

/// `evidence` is `None` until it has been read.
pub fn page(snapshot: &Snapshot, job: &JobView, chosen: &Filter, evidence: Option<&Evidence>) -> Page {
    let (is_read, none) = (evidence.is_some(), Evidence::default());
    let closed = job.cluster_queue.as_ref().and_then(|queue| snapshot.closed_by_queue.get(queue));
    let report = Report {
        job,
        jobs: &snapshot.jobs,
        reach: &snapshot.reach,
        closed: closed.unwrap_or(&snapshot.closed),
        evidence: evidence.unwrap_or(&none),
        flags: &snapshot.flags,
        now: snapshot.now,
    };
    let (ahead, filter) = (report.ahead(), Filter::default());
    let line = filter.with("clusterQueue", job.cluster_queue.as_deref()).with("state", "Waiting");
    let nodes = Vec::from_iter(snapshot.gpus.nodes.iter().filter(|node| node.runs(job)).take(MOST_NODES));
    let mut commands = vec![("Follow its log", report.pasteable("`muster logs -f`"))];
    commands.extend((!job.state.is_over()).then(|| ("Cancel it", report.pasteable("`muster cancel`"))));
    let body = html! {
        h1 {
            a.faint href=(filter.with("namespace", &*job.namespace).link("/jobs")) { (job.namespace) "/" }
            (job.name) " " (jobs::state(job.state))
            @if let Some(it) = &job.member_of {
                " " a.tag href=(jobs::address(&job.namespace, &it.array)) { "member " (it.index) " of " (it.array) }
            }
        }
        div #summary .pair {
            section #why { h2 { (report::headline(job)) } (frame::lines(&[report.details(), commands].concat())) }
            section #facts { h2 { "Facts" (history_link(&job.namespace, &job.name)) } (frame::lines(&report.facts())) }
        }
        @if let Some(tail) = report.last_lines() {
            section #last-lines { h2 { (tail.title) } pre { (tail.lines.join("\n")) } }
        }
        (arrays::members(snapshot, job, chosen))
        (chains::section(snapshot, job))
        @if !ahead.is_empty() {
            section #ahead {
                h2 { "Ahead of it" a href=(line.link("/jobs")) { "The whole line →" } }
                (jobs::table(snapshot, &filter, &ahead[..ahead.len().min(MOST_AHEAD)]))
            }
        }
        // The members have been shown, with links.
        @for it in report.sections().iter().filter(|it| it.title != "Members") { (section(it)) }
        @if !nodes.is_empty() { section #nodes { h2 { "Its nodes" } (gpus::map(snapshot, &filter, &nodes)) } }
        @if !is_read { (notice("Its pods, events and log have not been read yet.")) }
        @for gap in &report.evidence.gaps { (notice(&format!("The dashboard {gap}"))) }
    };
    Page::new(format!("{}/{} · {:?}", job.namespace, job.name, job.state), body)
}

pub fn history_link(namespace: &str, name: &str) -> Markup {
    let named = Filter::default().with("namespace", namespace).with("name", name);
    html! { a href=(named.link("/history")) { "Jobs of this name →" } }
}

pub fn section(Section { title, columns, rows }: &Section) -> Markup {
    html! {
        section id=(title.to_lowercase()) {
            h2 { (title) }
            table.cards.prose[columns.is_empty()] {
                @if !columns.is_empty() { thead { tr { @for column in *columns { th { (column) } } } } }
                tbody { @for row in rows.iter().take(MOST_ROWS) { tr {
                    @for (at, cell) in row.iter().enumerate() { td data-label=[columns.get(at)] { @if columns.is_empty() { (cell) } @else { span.text { (cell) } } } }
                } } }
            }
            @if rows.len() > MOST_ROWS { (notice(&format!("And {} more.", rows.len() - MOST_ROWS))) }
        }
    }
}
