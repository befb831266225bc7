//! The table of jobs.

use std::collections::BTreeMap;

use maud::{Markup, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::filter::{Filter, GROUPS};
use super::frame::{Page, notice};
use super::{Snapshot, arrays, chains};
use crate::model::Span;
use crate::view::{JobView, Kind, State, brief};

const PAGE: usize = 100;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

pub fn page(snapshot: &Snapshot, filter: &Filter) -> Page {
    let in_any_state = filter.with("state", None);
    let all = in_any_state.jobs(snapshot);
    let mut counts = BTreeMap::<State, usize>::new();
    in_any_state.select(snapshot, true).iter().for_each(|job| *counts.entry(job.state).or_default() += 1);
    let mut tabs = vec![(None, all.len())];
    tabs.extend(counts.into_iter().map(|(state, count)| (Some(format!("{state:?}")), count)));
    if tabs.iter().all(|(state, _)| *state != filter.state) {
        tabs.push((filter.state.clone(), 0));
    }
    let jobs = filter.jobs(snapshot);
    let (jobs, links) = filter.paginate("/jobs", &jobs, PAGE);
    let body = html! {
        section #jobs {
            div.toolbar {
                nav.filters aria-label="States" {
                    @for (state, count) in tabs {
                        @let name = state.as_deref().unwrap_or("All");
                        a id={ "state-" (name) } aria-current=[(state == filter.state).then_some("true")]
                          href=(filter.with("state", state.as_deref()).link("/jobs")) { (name) " " b { (count) } }
                    }
                }
                nav #groups .filters aria-label="Groups" {
                    @for group in GROUPS.into_iter().filter(|_| filter.group.is_none()) {
                        @let narrower = filter.with("group", group);
                        @let count = narrower.jobs(snapshot).len();
                        @if count > 0 { a id=(group) href=(narrower.link("/jobs")) { "In " (group) " " b { (count) } } }
                    }
                }
                (filter.controls("/jobs", Some("Find by namespace/name, queue or user"), &["state"]))
            }
            (table(snapshot, filter, jobs))
            (links)
        }
    };
    Page::new(filter.state.as_ref().map_or("Jobs".into(), |state| format!("{state} jobs")), body)
}

/// The page of the job of that name, which outlasts the job.
pub fn address(namespace: &str, name: &str) -> String {
    format!("/jobs/{}/{}", utf8_percent_encode(namespace, ESCAPED), utf8_percent_encode(name, ESCAPED))
}

/// Jobs of different kinds can share a name.
pub fn link(job: &JobView) -> String {
    let kind = (job.kind != Kind::WRAPPER).then(|| job.kind.word());
    Filter { kind, ..Filter::default() }.link(&address(&job.namespace, &job.name))
}

/// A queue or a cause in it narrows `filter` further.
pub fn table(snapshot: &Snapshot, filter: &Filter, jobs: &[&JobView]) -> Markup {
    if jobs.is_empty() {
        return notice(match snapshot.jobs.is_empty() {
            false => "None of the jobs matches.",
            true if snapshot.knows_jobs() => "There are no jobs.",
            true => "The jobs cannot all be seen now.",
        });
    }
    html! {
        table.cards {
            thead { tr {
                th { "Job" } th { "State" } th { "Queue" }
                @for title in ["Position", "GPUs", "Retries", "Wait"] { th.number { (title) } }
                th.why { "Why" }
            } }
            tbody { @for job in jobs { (row(snapshot, filter, job)) } }
        }
        @if jobs.iter().any(|job| job.position.is_none() && job.position_in_namespace.is_some()) {
            (notice("≥: jobs of other namespaces, which are hidden from you, can be ahead too."))
        }
    }
}

fn row(snapshot: &Snapshot, filter: &Filter, job: &JobView) -> Markup {
    let in_queue = filter.with("namespace", &*job.namespace).with("queue", job.queue.as_deref());
    html! {
        tr id=(job.uid) {
            td.title {
                a.job href=(link(job)) {
                    @if snapshot.namespace.is_none() { span.faint { (job.namespace) "/" } }
                    (job.name)
                }
            }
            td { (state(job.state)) }
            td data-label="Queue" { @if let Some(queue) = &job.queue { a href=(in_queue.link("/jobs")) { (queue) } } }
            td.number data-label="Position" { @if let Some(place) = job.place() { (place) } }
            td.number data-label="GPUs" { (job.gpus) }
            td.number data-label="Retries" { @if job.retries > 0 { (job.retries) } }
            td.number data-label="Wait" { (brief(Span::seconds(job.wait_seconds))) }
            td.why {
                @if let Some(array) = &job.array { (arrays::progress(array)) }
                (chains::after(job))
                @if let Some(why) = &job.why {
                    a href=(filter.with("cause", &*why.cause).link("/jobs")) { b { (why.cause) } }
                    " " span.faint { (why.message) }
                } @else if let Some(last) = job.attempts.last() {
                    span.faint { "Attempt " (last.number) " ended: " (last.message) }
                }
                @if let Some(cluster) = &job.cluster { span.tag { "cluster " (cluster) } }
                @if let Some(it) = &job.elastic { span.tag { "elastic " (it.min_pods) ":" (it.max_pods) } }
                @if let Some(loan) = job.loan() { span.tag.warm[job.borrowing.is_some()] { (loan) } }
                @if let Some(start) = job.starts_in(snapshot.now) { span.tag { "starts " (start) } }
            }
        }
    }
}

pub fn state(state: impl std::fmt::Debug) -> Markup {
    let name = format!("{state:?}");
    html! { span class={ "state " (name.to_lowercase()) } { (name) } }
}
