//! Jobs as the history has them, whether or not they still exist.

use maud::{Markup, html};

use super::filter::Filter;
use super::frame::{Page, notice};
use super::reader::{Answer, Reader, read_or_why};
use super::{Snapshot, job, jobs};
use crate::api::history::{self, JobRecord, Outcome};
use crate::view::{Kind, brief, past, stamp};

const PAGE: usize = 100;

/// The newest jobs that pass the exact filters, and those of any age that have the very name that is searched for.
#[derive(Default)]
pub struct Records {
    pub newest: Answer<JobRecord>,
    pub named: Answer<JobRecord>,
}

impl Records {
    pub async fn read(reader: &Reader, snapshot: &Snapshot, filter: &Filter) -> Self {
        let exact = filter.of_history(snapshot);
        let named = async {
            let name = filter.find.as_deref().filter(|_| exact.name.is_none())?.trim().rsplit('/').next()?;
            reader.jobs(history::Filter { name: Some(name.to_lowercase()), ..exact.clone() }).await
        };
        let (newest, named) = tokio::join!(reader.jobs(exact.clone()), named);
        Self { newest, named }
    }
}

pub fn page(filter: &Filter, records: &Records) -> Page {
    let list = |newest: &[JobRecord]| {
        let find = filter.find.as_deref().unwrap_or_default().to_lowercase();
        let is_wanted = |job: &&JobRecord| {
            let text = format!("{}/{} {} {}", job.namespace, job.name, job.queue, job.user).to_lowercase();
            filter.outcome.as_ref().is_none_or(|outcome| job.has_come_to(Outcome::named(outcome)))
                && find.split_whitespace().all(|word| text.contains(word))
        };
        let named = read_or_why(&records.named).unwrap_or_default().iter();
        let older = named.filter(|job| newest.iter().all(|other| other.uid != job.uid));
        let jobs = Vec::from_iter(newest.iter().chain(older).filter(is_wanted));
        let (jobs, links) = filter.paginate("/history", &jobs, PAGE);
        html! {
            @if jobs.is_empty() { (notice("No such job has been recorded.")) } @else { (table(filter, jobs)) }
            (links)
            @if newest.len() >= history::PAGE {
                (notice(&format!(
                    "Only the newest {} jobs were looked through. A user, a queue or a job's whole name reaches further back.",
                    history::PAGE
                )))
            }
        }
    };
    let body = html! {
        section #history {
            div.toolbar {
                h2 { "History" }
                (filter.controls("/history", Some("Find by namespace/name, queue or user"), &[]))
            }
            (read_or_why(&records.newest).map_or_else(|why| why, list))
        }
    };
    Page::new("History", body)
}

fn table(filter: &Filter, jobs: &[&JobRecord]) -> Markup {
    let narrower = |key, value: &str| filter.with(key, value).link("/history");
    html! {
        table.cards {
            thead { tr {
                @for title in ["Job", "Outcome", "User", "Queue", "Submitted"] { th { (title) } }
                @for title in ["Ran", "GPUs", "GPU-hours"] { th.number { (title) } }
                th.why { "Cause" }
            } }
            tbody { @for job in jobs { tr id=(job.uid) {
                td.title {
                    a.job href=(Filter::default().with("uid", &*job.uid).link(&jobs::address(&job.namespace, &job.name))) {
                        span.faint { (job.namespace) "/" } (job.name)
                    }
                }
                td { a href=(narrower("outcome", &job.state.to_string())) { (jobs::state(job.state)) } }
                td data-label="User" { @if !job.user.is_empty() { a href=(narrower("user", &job.user)) { (job.user) } } }
                td data-label="Queue" {
                    a href=(filter.with("namespace", &*job.namespace).with("queue", &*job.queue).link("/history")) { (job.queue) }
                }
                td data-label="Submitted" { time title=(stamp(job.submitted_at)) { (job.submitted_at.format("%Y-%m-%d %H:%M")) } }
                td.number data-label="Ran" { (brief(job.ran())) }
                td.number data-label="GPUs" { (job.gpus) }
                td.number data-label="GPU-hours" { (past::gpu_hours(job.gpu_seconds)) }
                td.why { @if job.state != Outcome::Succeeded { span.faint { (past::cause(job)) } } }
            } } }
        }
    }
}

/// The page of a job that is no longer in the cluster: the newest of `records`, unless the address says which.
pub fn job_page(name: &str, filter: &Filter, records: &[JobRecord]) -> Option<Page> {
    if let Some(part) = records.first().filter(|newest| newest.part_of == name && filter.uid.is_none()) {
        let parts = Vec::from_iter(records.iter().filter(|job| job.part_of == name).take(PAGE));
        let body = html! {
            h1 { span.faint { (part.namespace) "/" } (name) }
            section #record {
                h2 { "Its parts, from the history" (job::history_link(&part.namespace, name)) }
                (table(&Filter::default(), &parts))
            }
        };
        return Some(Page::new(format!("{}/{name}", part.namespace), body));
    }
    let kind = filter.kind.as_deref().and_then(Kind::parse);
    let job = records.iter().find(|job| {
        job.name == name
            && filter.uid.as_ref().is_none_or(|uid| *uid == job.uid)
            && kind.is_none_or(|kind| job.kind.eq_ignore_ascii_case(kind.0.name))
    })?;
    let body = html! {
        h1 { span.faint { (job.namespace) "/" } (job.name) " " (jobs::state(job.state)) }
        section #record {
            h2 { "From the history" (job::history_link(&job.namespace, &job.name)) }
            dl { @for (label, text) in past::facts(job) { dt { (label) } dd { (text) } } }
        }
        @if !job.attempts.is_empty() { (job::section(&past::attempts(job))) }
    };
    Some(Page::new(format!("{}/{} · {}", job.namespace, job.name, job.state), body))
}
