//! The jobs that a job runs after, those that run after it, and theirs in turn.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use super::filter::Filter;
use super::frame::notice;
use super::{Snapshot, jobs};
use crate::view::{Dependency, JobView};

const MOST_JOBS: usize = 100;

/// Links to what it runs after. One that has been deleted still has its name.
pub fn after(job: &JobView) -> Markup {
    html! {
        @for it in &job.after {
            @let kind = it.job.split_once('/').map(|(kind, _)| kind);
            a.tag.warm[!it.is_met] title=(it.sentence())
                href=(Filter::default().with("kind", kind).link(&jobs::address(&job.namespace, it.name()))) {
                "after " @if it.needs != "success" { (it.needs) " of " } (it.job) @if it.is_met { " ✓" }
            }
            " "
        }
    }
}

/// The namespace and name of every job that another runs after.
pub fn awaited(snapshot: &Snapshot) -> BTreeSet<(&str, &str)> {
    snapshot
        .jobs
        .iter()
        .flat_map(|job| job.after.iter().map(|it| (job.namespace.as_str(), it.name())))
        .collect()
}

pub fn section(snapshot: &Snapshot, job: &JobView) -> Markup {
    let (chain, is_whole) = chain(snapshot, job);
    html! {
        @if chain.len() > 1 || !job.after.is_empty() {
            section #chain {
                h2 { "Its chain, in order" }
                (jobs::table(snapshot, &Filter::default(), &chain))
                @if !is_whole { (notice(&format!("These are the {MOST_JOBS} jobs nearest to it."))) }
            }
        }
    }
}

/// Each job comes after those that it waits for. Also says whether these are all.
fn chain<'a>(snapshot: &'a Snapshot, job: &'a JobView) -> (Vec<&'a JobView>, bool) {
    let all =
        snapshot.jobs.iter().filter(|other| other.namespace == job.namespace).flat_map(JobView::with_members);
    let (mut named, mut followers) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for other in all {
        named.entry(other.name.as_str()).or_default().push(other);
        other.after.iter().for_each(|it| followers.entry(it.name()).or_default().push(other));
    }
    let (mut found, mut seen, mut next) = (vec![job], BTreeSet::from([&job.uid]), 0);
    while next < found.len() && found.len() <= MOST_JOBS {
        let here = found[next];
        let before = here
            .after
            .iter()
            .flat_map(|it| named.get(it.name()).into_iter().flatten().filter(move |other| means(it, other)));
        let later =
            followers.get(here.name.as_str()).into_iter().flatten().filter(|other| follows(other, here));
        found.extend(before.chain(later).copied().filter(|other| seen.insert(&other.uid)));
        next += 1;
    }
    let is_whole = found.len() <= MOST_JOBS;
    found.truncate(MOST_JOBS);
    found.sort_by_key(|it| (it.created, &it.name));
    let mut ordered = Vec::new();
    while !found.is_empty() {
        // The webhook refuses a cycle, and may have been away.
        let first = found.iter().position(|it| !found.iter().any(|other| follows(it, other))).unwrap_or(0);
        ordered.push(found.remove(first));
    }
    (ordered, is_whole)
}

fn means(dependency: &Dependency, job: &JobView) -> bool {
    dependency.name() == job.name
        && dependency.job.split_once('/').is_none_or(|(kind, _)| job.kind.0.is_called(kind))
}

fn follows(job: &JobView, other: &JobView) -> bool {
    job.after.iter().any(|it| means(it, other))
}
