//! The first page: totals, the queue tree, depth over time, and the start of the map and of the jobs.

use maud::{Markup, html};

use super::filter::{ADMITTED, BORROWING, FREE, Filter};
use super::frame::{Page, notice};
use super::{Snapshot, clusters, gpus, jobs, usage};
use crate::model::{Amount, Span};
use crate::view::{
    Branch, GpuSeconds, Level, NodeGpus, Reach, Share, State, Subject, Unqueued, brief, counted, figure,
};

const MOST_BRANCHES: usize = 500;
const MOST_NODES: usize = 64;
const MOST_RUNNING: usize = 15;
const MOST_UNQUEUED: usize = 10;
const MOST_JOBS: usize = 40;

pub fn page(snapshot: &Snapshot) -> Page {
    let (all_jobs, nodes, all) = (&snapshot.jobs, &snapshot.gpus.nodes, Filter::default());
    // Running jobs come first, and must leave room for those that wait.
    let (running, rest) = all_jobs.split_at(all_jobs.partition_point(|job| job.state == State::Running));
    let running = running.iter().take(MOST_RUNNING.max(MOST_JOBS.saturating_sub(rest.len())));
    let some_jobs: Vec<_> = running.chain(rest).take(MOST_JOBS).collect();
    let body = html! {
        (tiles(snapshot))
        (unusable(snapshot))
        div #summary .pair {
            section #queues { h2 { "Queues" } (tree(snapshot)) }
            section #depth { h2 { "Queue depth" } (snapshot.depth.chart(&snapshot.palette)) }
        }
        (clusters::section(snapshot))
        section #gpus {
            h2 { "GPUs" @if nodes.len() > MOST_NODES { a href="/gpus" { "All " (nodes.len()) " nodes →" } } }
            (gpus::map(snapshot, &all, &Vec::from_iter(nodes.iter().take(MOST_NODES))))
        }
        section #jobs {
            h2 { "Jobs" @if all_jobs.len() > MOST_JOBS { a href="/jobs" { "All " (all_jobs.len()) " jobs →" } } }
            (jobs::table(snapshot, &all, &some_jobs))
        }
        (gpu_time(snapshot))
    };
    Page { title: None, ..Page::new("", body) }
}

/// Each count of jobs is that of the list to which it links.
fn tiles(snapshot: &Snapshot) -> Markup {
    let all = Filter::default();
    let (admitted, in_line) = (all.with("only", ADMITTED), all.with("state", "Waiting"));
    let (borrowers, waiting) = (all.with("only", BORROWING).jobs(snapshot), in_line.jobs(snapshot));
    let is_current = borrowers.iter().all(|job| job.borrowing.is_some());
    let loans = format!("{} {}on borrowed quota", borrowers.len(), if is_current { "" } else { "admitted " });
    let hopeful = waiting.iter().filter(|job| job.cause() != "Never");
    let wanted = counted(hopeful.fold(0_i64, |sum, job| sum.saturating_add(job.gpus)), "GPU");
    let demand = match waiting.iter().filter(|job| job.cluster_queue.is_none()).count() {
        0 => format!("for {wanted}"),
        strays => format!("for {wanted}; {strays} in no known queue"),
    };
    let longest = waiting.iter().max_by_key(|job| job.wait_seconds);
    html! {
        div #tiles .tiles {
            (gpu_tiles(snapshot))
            (tile("Running", &admitted.link("/jobs"), admitted.jobs(snapshot).len(), &loans))
            (tile("Waiting", &in_line.link("/jobs"), waiting.len(), &demand))
            @match longest {
                Some(job) => (tile("Longest wait", &jobs::link(job), brief(Span::seconds(job.wait_seconds)), &job.name)),
                None => (tile("Longest wait", &in_line.link("/jobs"), "–", "")),
            }
        }
    }
}

fn gpu_tiles(snapshot: &Snapshot) -> Markup {
    let nodes = &snapshot.gpus.nodes;
    let sum = |of: fn(&NodeGpus) -> u32| nodes.iter().map(|node| u64::from(of(node))).sum::<u64>();
    let (used, total) = (sum(NodeGpus::used), sum(|node| node.total));
    let whole =
        match sum(
            |node| if node.closed.is_some() { node.total } else { node.total.saturating_sub(node.offered) },
        ) {
            _ if snapshot.gpus.is_partial => "by the pods that you can see".into(),
            0 => format!("of {total} on {}", counted(nodes.len(), "node")),
            closed => format!("of {total}; {closed} unavailable"),
        };
    let free = Filter::default().with("only", FREE).link("/gpus");
    html! {
        (tile("GPUs in use", "/gpus", used, &whole))
        @if !snapshot.gpus.is_partial {
            (tile("Free and usable", &free, sum(NodeGpus::free), &format!("of {total}; {}", gpus::pieces(nodes.iter()))))
        }
    }
}

fn tile(title: &str, to: &str, figure: impl maud::Render, detail: &str) -> Markup {
    html! {
        a.tile id=(title.to_lowercase().replace(' ', "-")) href=(to) {
            h2 { (title) } b { (figure) } span.faint { (detail) }
        }
    }
}

fn gpu_time(snapshot: &Snapshot) -> Markup {
    let sums = GpuSeconds::by_queue(&snapshot.jobs);
    html! {
        @if !sums.is_empty() {
            section #gpu-time {
                h2 { "GPU time" }
                table.cards {
                    thead { tr { th { "Queue" } @for title in GpuSeconds::TITLES { th.number { (title) } } th.number { "Goodput" } } }
                    tbody { @for (queue, sum) in sums.iter().take(MOST_BRANCHES) { tr {
                        td.title { span.text { (queue) } }
                        @for (title, figure) in GpuSeconds::TITLES.iter().zip(sum.figures()) {
                            td.number data-label=(title) { (figure) }
                        }
                        td.number data-label="Goodput" { (sum.goodput().unwrap_or_default()) }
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
            section #unusable {
                h2 { "Capacity that the queues cannot use" }
                @for closed in closed { p { (closed.sentence()) } }
                @for job in unqueued.iter().take(MOST_UNQUEUED) { p { (job.sentence()) } }
                @if unqueued.len() > MOST_UNQUEUED {
                    (notice(&format!("`{} -o yaml` lists the other {}.", queues_command(snapshot), unqueued.len() - MOST_UNQUEUED)))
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
            table.queues.cards {
                thead { tr { th { "Name" } th.number { "Running" } th.number { "Waiting" } th { "Use and quota" } } }
                tbody { @for branch in tree.iter().take(MOST_BRANCHES) { (row(snapshot, branch)) } }
            }
        }
        @if tree.len() > MOST_BRANCHES { (notice(&format!("`{}` shows the other {}.", queues_command(snapshot), tree.len() - MOST_BRANCHES))) }
        @if snapshot.is_forbidden(Subject::ClusterQueue) && tree.first().is_some_and(|root| root.level == Level::LocalQueue) {
            (notice("Quota and cohorts are not shown: you are not allowed to read ClusterQueues."))
        } @else if snapshot.namespace.is_some() && tree.iter().any(|branch| branch.namespace.is_none()) {
            (notice("ClusterQueues and cohorts count the jobs of every namespace."))
        }
    }
}

fn queues_command(snapshot: &Snapshot) -> String {
    let place = snapshot.namespace.as_ref().map(|namespace| format!(" -n {namespace}"));
    format!("muster queues{}{}", place.unwrap_or_default(), snapshot.flags)
}

fn row(snapshot: &Snapshot, branch: &Branch) -> Markup {
    let key = match branch.level {
        Level::Cohort => "cohort",
        Level::ClusterQueue => "clusterQueue",
        Level::LocalQueue => "queue",
    };
    let its = Filter::default().with(key, &*branch.name).with("namespace", branch.namespace.as_deref());
    // A count that takes in hidden jobs has no list.
    let is_listed =
        branch.namespace.is_some() || (snapshot.namespace.is_none() && snapshot.reach == Reach::Cluster);
    let mut budgets = snapshot.budgets.iter().filter(|_| branch.level != Level::Cohort);
    let budget = budgets.find(|it| it.queue == branch.name && it.namespace == branch.namespace);
    let counts = [
        ("Running", branch.running, its.with("only", ADMITTED)),
        ("Waiting", branch.waiting, its.with("state", "Waiting")),
    ];
    html! {
        tr.local[branch.level == Level::LocalQueue && !branch.path.is_empty()] id={ (key) "-" (branch.title()) } {
            td.title {
                @for _ in branch.path.iter().take(12) { span.indent {} }
                a.name href=(its.link("/jobs")) { (branch.title()) }
                @if branch.level == Level::Cohort { span.tag { "cohort" } }
                @if let Some(why) = &branch.inactive { span.tag.bad title=(why) { "inactive" } }
            }
            @for (title, count, filter) in counts {
                td.number data-label=(title) {
                    @if is_listed && count > 0 { a href=(filter.link("/jobs")) { (count) } } @else { (count) }
                }
            }
            td.shares {
                @for share in branch.main_shares() { (bar(branch, share)) }
                @if let Some(budget) = budget { a.plain href={ "/usage#budget-" (branch.title()) } { (usage::tag(budget)) } }
            }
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
