//! The first page: totals, the queue tree, depth over time, and the start of the map and of the jobs.

use maud::{Markup, html};

use super::frame::{Choices, notice};
use super::{Snapshot, gpus, jobs};
use crate::model::{Amount, Span};
use crate::view::{Branch, GpuSeconds, Level, Share, State, Subject, Unqueued, brief, counted, figure};

const MOST_BRANCHES: usize = 500;
const MOST_NODES: usize = 64;
const MOST_RUNNING: usize = 15;
const MOST_UNQUEUED: usize = 10;
const MOST_JOBS: usize = 40;

pub fn page(snapshot: &Snapshot, choices: &Choices) -> Option<Markup> {
    let (all_jobs, nodes) = (&snapshot.jobs, &snapshot.gpus.nodes);
    // Running jobs come first, and must leave room for those that wait.
    let (running, rest) = all_jobs.split_at(all_jobs.partition_point(|job| job.state == State::Running));
    let running = running.iter().take(MOST_RUNNING.max(MOST_JOBS.saturating_sub(rest.len())));
    let some_jobs: Vec<_> = running.chain(rest).take(MOST_JOBS).collect();
    Some(html! {
        (tiles(snapshot))
        (unusable(snapshot))
        div.pair {
            section { h2 { "Queues" } (tree(snapshot)) }
            section { h2 { "Queue depth" } (snapshot.depth.chart()) }
        }
        section {
            h2 { "GPUs" @if nodes.len() > MOST_NODES { a href=(choices.fresh().link("/gpus")) { "All " (nodes.len()) " nodes →" } } }
            (gpus::map(snapshot, &nodes[..nodes.len().min(MOST_NODES)]))
        }
        section {
            h2 { "Jobs" @if all_jobs.len() > MOST_JOBS { a href=(choices.fresh().link("/jobs")) { "All " (all_jobs.len()) " jobs →" } } }
            (jobs::table(snapshot, choices, &some_jobs))
        }
        (gpu_time(snapshot))
    })
}

fn tiles(snapshot: &Snapshot) -> Markup {
    let borrowers = snapshot.jobs.iter().filter(|job| job.loan().is_some()).count();
    let is_current = snapshot.jobs.iter().all(|job| job.loan().is_none() || job.borrowing.is_some());
    let closed: u64 = snapshot.closed.iter().map(|closed| closed.gpus).sum();
    let strays =
        snapshot.jobs.iter().filter(|job| job.state == State::Waiting && job.cluster_queue.is_none()).count();
    let waiting = || snapshot.jobs.iter().filter(|job| job.state == State::Waiting);
    let wanted =
        waiting().filter(|job| job.cause() != "Never").fold(0_i64, |sum, job| sum.saturating_add(job.gpus));
    let longest = waiting().max_by_key(|job| job.wait_seconds);
    let nodes = &snapshot.gpus.nodes;
    let used: u64 = nodes.iter().map(|node| u64::from(node.used())).sum();
    let total: u64 = nodes.iter().map(|node| u64::from(node.total)).sum();
    let tiles = [
        (
            "GPUs in use",
            used.to_string(),
            match snapshot.gpus.is_partial {
                true => "by the pods that you can see".into(),
                false if closed > 0 => {
                    format!("of {total}; {closed} unavailable")
                }
                false => format!("of {total} on {}", counted(nodes.len(), "node")),
            },
        ),
        (
            "Running",
            snapshot.admitted.to_string(),
            format!("{borrowers} {}on borrowed quota", if is_current { "" } else { "admitted " }),
        ),
        (
            "Waiting",
            waiting().count().to_string(),
            match strays {
                0 => format!("for {}", counted(wanted, "GPU")),
                _ => format!("for {}; {strays} in no known queue", counted(wanted, "GPU")),
            },
        ),
        (
            "Longest wait",
            longest.map_or("–".into(), |job| brief(Span::seconds(job.wait_seconds))),
            longest.map(|job| job.name.clone()).unwrap_or_default(),
        ),
    ];
    html! {
        div.tiles {
            @for (title, figure, detail) in tiles { section { h2 { (title) } b { (figure) } span.faint { (detail) } } }
        }
    }
}

fn gpu_time(snapshot: &Snapshot) -> Markup {
    let sums = GpuSeconds::by_queue(&snapshot.jobs);
    html! {
        @if !sums.is_empty() {
            section {
                h2 { "GPU time" }
                table {
                    thead { tr { th { "Queue" } @for title in GpuSeconds::TITLES { th.number { (title) } } th.number { "Goodput" } } }
                    tbody { @for (queue, sum) in sums.iter().take(MOST_BRANCHES) { tr {
                        td { (queue) }
                        @for figure in sum.figures() { td.number { (figure) } }
                        td.number { (sum.goodput().unwrap_or_default()) }
                    } } }
                }
                (notice("Of the jobs that still exist. What was lost is the part of running that was not saved."))
            }
        }
    }
}

/// What quota promises and the queues cannot use.
fn unusable(snapshot: &Snapshot) -> Markup {
    let (closed, unqueued) = (&snapshot.closed, &snapshot.unqueued);
    html! {
        @if !closed.is_empty() || !unqueued.is_empty() {
            section {
                h2 { "Capacity that the queues cannot use" }
                @for closed in closed { p { (closed.sentence()) } }
                @for job in unqueued.iter().take(MOST_UNQUEUED) { p { (job.sentence()) } }
                @if unqueued.len() > MOST_UNQUEUED {
                    (notice(&format!("`muster queues -o yaml` lists the other {}.", unqueued.len() - MOST_UNQUEUED)))
                }
                @if !unqueued.is_empty() { (notice(Unqueued::ADVICE)) }
            }
        }
    }
}

fn tree(snapshot: &Snapshot) -> Markup {
    let tree = &snapshot.tree;
    html! {
        @if tree.is_empty() {
            (notice(if snapshot.knows(Subject::LocalQueue) { "There are no queues." } else { "The queues cannot be seen now." }))
        } @else {
            table.queues {
                thead { tr { th { "Name" } th.number { "Running" } th.number { "Waiting" } th { "Use and quota" } } }
                tbody { @for branch in tree.iter().take(MOST_BRANCHES) { (row(branch)) } }
            }
        }
        @if tree.len() > MOST_BRANCHES { (notice(&format!("`muster queues` shows the other {}.", tree.len() - MOST_BRANCHES))) }
        @if snapshot.is_forbidden(Subject::ClusterQueue) && tree.first().is_some_and(|root| root.level == Level::LocalQueue) {
            (notice("Quota and cohorts are not shown: you are not allowed to read ClusterQueues."))
        } @else if snapshot.namespace.is_some() && tree.iter().any(|branch| branch.namespace.is_none()) {
            (notice("ClusterQueues and cohorts count the jobs of every namespace."))
        }
    }
}

fn row(branch: &Branch) -> Markup {
    html! {
        tr.local[branch.level == Level::LocalQueue && !branch.path.is_empty()] {
            td {
                @for _ in branch.path.iter().take(12) { span.indent {} }
                span.name { (branch.title()) }
                @if branch.level == Level::Cohort { span.tag { "cohort" } }
                @if let Some(why) = &branch.inactive { span.tag.bad title=(why) { "inactive" } }
            }
            td.number { (branch.running) }
            td.number { (branch.waiting) }
            td { @for share in branch.main_shares() { (bar(branch, share)) } }
        }
    }
}

fn bar(branch: &Branch, share: &Share) -> Markup {
    let figure = |amount| figure(amount, &share.resource);
    let percent = |fraction: f64| format!("{:.1}%", fraction * 100.0);
    html! {
        div.share {
            @if let Some((own, borrowed)) = share.fractions() {
                svg.bar { rect.own width=(percent(own)) {} rect.borrowed x=(percent(own)) width=(percent(borrowed)) {} }
            } @else { span {} }
            span {
                b { (figure(share.used)) }
                @if let Some(quota) = share.quota { " / " (figure(quota)) }
                " " span.faint { (branch.label(share)) }
                @if share.borrowed > Amount::ZERO { span.tag.warm { (figure(share.borrowed)) " borrowed" } }
            }
        }
    }
}
