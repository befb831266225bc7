//! The table of jobs, and the page of one job.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::Snapshot;
use super::frame::{Choices, notice};
use crate::api::time::to_model;
use crate::model::Span;
use crate::view::{JobView, State, Subject, blame, brief, stamp};

const PAGE: usize = 100;

pub fn list_page(snapshot: &Snapshot, choices: &Choices) -> Option<Markup> {
    let wanted = choices.find.as_deref().unwrap_or_default().trim().to_lowercase();
    let mut jobs: Vec<_> = snapshot.jobs.iter().filter(|job| mentions(job, &wanted)).collect();
    let mut counts = BTreeMap::<State, usize>::new();
    jobs.iter().for_each(|job| *counts.entry(job.state).or_default() += 1);
    let states = counts.into_iter().map(|(state, count)| (Some(format!("{state:?}")), count));
    let filters: Vec<_> = [(None, jobs.len())].into_iter().chain(states).collect();
    jobs.retain(|job| choices.state.as_ref().is_none_or(|state| *state == format!("{:?}", job.state)));
    let (jobs, links) = choices.paginate("/jobs", &jobs, PAGE);
    Some(html! {
        section {
            nav.filters {
                @for (state, count) in filters {
                    a aria-current=[(state == choices.state).then_some("true")]
                      href=(Choices { state: state.clone(), page: None, ..choices.clone() }.link("/jobs")) {
                        (state.as_deref().unwrap_or("All")) " " b { (count) }
                    }
                }
                (search(choices))
            }
            (table(snapshot, choices, jobs))
            (links)
        }
    })
}

fn mentions(job: &JobView, wanted: &str) -> bool {
    let words = [
        Some(&job.name),
        Some(&job.namespace),
        job.queue.as_ref(),
        job.cluster_queue.as_ref(),
        job.user.as_ref(),
    ];
    words.into_iter().flatten().any(|word| word.to_lowercase().contains(wanted))
}

/// A link that looks like the search box, and opens the real one on a page that does not reload.
fn search(choices: &Choices) -> Markup {
    let hint = "Find by name, namespace, queue or user";
    let here = choices.link("/jobs");
    html! {
        @if choices.typing == Some(true) {
            form action="/jobs" {
                input.search type="search" name="find" value=[&choices.find] placeholder=(hint) aria-label=(hint) autofocus;
            }
        } @else {
            a.search href={ (here) @if here.contains('?') { "&" } @else { "?" } "typing=true" } {
                (choices.find.as_deref().filter(|text| !text.is_empty()).unwrap_or(hint))
            }
        }
    }
}

pub fn table(snapshot: &Snapshot, choices: &Choices, jobs: &[&JobView]) -> Markup {
    if jobs.is_empty() {
        return notice(match snapshot.jobs.is_empty() {
            false => "None of the jobs matches.",
            true if Subject::jobs().into_iter().all(|it| it.is_optional() || snapshot.knows(it)) => {
                "There are no jobs."
            }
            true => "The jobs cannot all be seen now.",
        });
    }
    html! {
        table {
            thead { tr {
                th { "Job" } th { "State" } th { "Queue" }
                @for title in ["Position", "GPUs", "Retries", "Wait"] { th.number { (title) } }
                th.why { "Why" }
            } }
            tbody { @for job in jobs { tr {
                td {
                    a href=(Choices { uid: Some(job.uid.clone()), ..choices.fresh() }.link("/job")) {
                        @if snapshot.namespace.is_none() { span.faint { (job.namespace) "/" } }
                        (job.name)
                    }
                }
                td { (state(job)) }
                td { (job.queue.as_deref().unwrap_or_default()) }
                td.number { @if let Some(place) = job.place() { (place) } }
                td.number { (job.gpus) }
                td.number { @if job.retries > 0 { (job.retries) } }
                td.number { (brief(Span::seconds(job.wait_seconds))) }
                td.why {
                    @if let Some(why) = &job.why {
                        b { (why.cause) } " " span.faint { (why.message) }
                    } @else if let Some(last) = job.attempts.last() {
                        span.faint { "Attempt " (last.number) " ended: " (last.message) }
                    }
                    @if let Some(it) = &job.elastic { span.tag { "elastic " (it.min_pods) ":" (it.max_pods) } }
                    @if let Some(loan) = job.loan() { span.tag.warm[job.borrowing.is_some()] { (loan) } }
                    @if let Some(start) = job.starts_in(snapshot.now) { span.tag { "starts " (start) } }
                }
            } } }
        }
        @if jobs.iter().any(|job| job.position.is_none() && job.position_in_namespace.is_some()) {
            (notice("≥: jobs of other namespaces, which are hidden from you, can be ahead too."))
        }
    }
}

fn state(job: &JobView) -> Markup {
    let name = format!("{:?}", job.state);
    html! { span class={ "state " (name.to_lowercase()) } { (name) } }
}

pub fn job_page(snapshot: &Snapshot, choices: &Choices) -> Option<Markup> {
    let job = snapshot.jobs.iter().find(|job| Some(&job.uid) == choices.uid.as_ref())?;
    let is_here = |(namespace, name): &(crate::model::Name, crate::model::Name)| {
        **namespace == job.namespace && **name == job.name
    };
    let nodes: Vec<_> = snapshot
        .gpus
        .nodes
        .iter()
        .filter(|node| node.users.keys().any(is_here))
        .map(|node| &*node.name)
        .collect();
    let facts = [
        ("Kind", Some(format!("{:?}", job.kind))),
        ("Size", Some(job.size())),
        ("Queue", job.queue.clone()),
        ("ClusterQueue", job.cluster_queue.clone()),
        ("Position", job.place()),
        ("Quota", job.loan()),
        ("Priority", job.priority.map(|priority| priority.to_string())),
        ("Wait", Some(brief(Span::seconds(job.wait_seconds)))),
        ("Earliest start", job.estimated_start.or(job.retry_at).map(stamp)),
        ("Time limit", job.time_limit_seconds.map(|seconds| brief(Span::seconds(seconds.into())))),
        ("Notice ends", job.stop_at.map(stamp)),
        ("Last stop", job.preemption.as_ref().map(|preemption| preemption.message.clone())),
        ("Its cost", job.preemption.as_ref().and_then(|preemption| preemption.loss())),
        ("GPU time", job.gpu_seconds.map(|seconds| seconds.to_string())),
        ("Attempt", job.attempt.map(|attempt| attempt.to_string())),
        ("Nodes", (!nodes.is_empty()).then(|| nodes.join(", "))),
    ];
    Some(html! {
        h1 { span.faint { (job.namespace) "/" } (job.name) " " (state(job)) }
        @if let Some(why) = &job.why {
            section {
                h2 { "Why: " (why.cause) }
                p { (why.message) }
                @if let Some(advice) = &why.advice { p { b { "What would help: " } (advice) } }
            }
        }
        div.pair {
            section { h2 { "Timeline" } dl { @for (time, text) in job.timeline() { dt { (stamp(time)) } dd { (text) } } } }
            section { h2 { "Facts" } dl { @for (name, value) in facts { @if let Some(value) = value { dt { (name) } dd { (value) } } } } }
        }
        @if !job.attempts.is_empty() { section { h2 { "Attempts that have ended" } (attempts(job)) } }
    })
}

fn attempts(job: &JobView) -> Markup {
    html! {
        table {
            thead { tr { @for title in ["Number", "Ended", "Cause", "Whose fault", "Pod", "Node", "Exit code"] { th { (title) } } } }
            tbody { @for attempt in &job.attempts { tr {
                td { (attempt.number) }
                td { (stamp(to_model(&attempt.ended_at))) }
                td { (attempt.cause) }
                td { @if let Some(whose) = blame(attempt) { "the " (whose) "'s" } @else { "nobody's" } }
                td { (attempt.pod.as_deref().unwrap_or_default()) }
                td { (attempt.node.as_deref().unwrap_or_default()) }
                td { @if let Some(code) = attempt.exit_code { (code) } }
            } } }
        }
    }
}
