//! The map of GPUs: a square for each, by node and rack. Teams have colours, and are also named on each node.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use maud::{Markup, html};

use super::Snapshot;
use super::filter::{FREE, Filter};
use super::frame::{Page, notice};
use crate::view::{NodeGpus, counted};

const PAGE: usize = 512;
/// A node that slices its GPUs can claim thousands.
const MOST_SQUARES: usize = 64;

pub fn page(snapshot: &Snapshot, filter: &Filter) -> Page {
    let find = filter.find.as_deref().unwrap_or_default().trim().to_lowercase();
    let is_wanted = |node: &&NodeGpus| {
        (!filter.is_only(FREE) || node.free() > 0)
            && filter.node.as_ref().is_none_or(|name| **name == *node.name)
            && filter.namespace.as_ref().is_none_or(|name| node.users.keys().any(|(it, _)| **it == **name))
            && (node.name.contains(&find) || node.rack.to_lowercase().contains(&find))
    };
    let all = Vec::from_iter(snapshot.gpus.nodes.iter().filter(is_wanted));
    let (nodes, links) = filter.paginate("/gpus", &all, PAGE);
    let body = html! {
        section #gpus {
            div.toolbar {
                h2 { @if snapshot.gpus.is_partial { "GPUs" } @else { (room(&all)) } }
                (filter.controls("/gpus", Some("Find by node or rack"), &[]))
            }
            (map(snapshot, filter, nodes))
            (links)
        }
    };
    Page::new("GPUs", body)
}

/// `13 GPUs free and usable, of 64; 1 whole node`.
fn room(nodes: &[&NodeGpus]) -> String {
    let free: u64 = nodes.iter().map(|node| u64::from(node.free())).sum();
    let total: u64 = nodes.iter().map(|node| u64::from(node.total)).sum();
    format!("{} free and usable, of {total}; {}", counted(free, "GPU"), pieces(nodes.iter().copied()))
}

/// How large a pod the free GPUs can take.
pub fn pieces<'a>(nodes: impl Iterator<Item = &'a NodeGpus> + Clone) -> String {
    match nodes.clone().filter(|node| node.total > 0 && node.free() == node.total).count() {
        0 => format!("at most {} on a node", nodes.map(NodeGpus::free).max().unwrap_or(0)),
        whole => counted(whole, "whole node"),
    }
}

pub fn map(snapshot: &Snapshot, filter: &Filter, nodes: &[&NodeGpus]) -> Markup {
    let is_partial = snapshot.gpus.is_partial;
    html! {
        div #racks .racks {
            @for rack in nodes.chunk_by(|a, b| a.rack == b.rack) {
                div.rack id={ "rack-" (rack[0].rack) } {
                    @if snapshot.gpus.rack_label.is_some() {
                        h3 title=[&snapshot.gpus.rack_label] {
                            @if rack[0].rack.is_empty() { "No rack" } @else { (rack[0].rack) }
                        }
                    }
                    div.nodes { @for gpus in rack { (node(snapshot, gpus)) } }
                }
            }
        }
        @if (is_partial || nodes.is_empty()) && snapshot.outage.is_some() {
            (notice("The nodes and pods cannot all be seen now."))
        } @else if is_partial {
            (notice("Only your own pods' GPUs are shown: you are not allowed to read all nodes and pods."))
        } @else if nodes.is_empty() {
            (notice(if snapshot.gpus.nodes.is_empty() { "No node has GPUs." } else { "None of the nodes matches." }))
        } @else {
            ul #teams .legend {
                @for (team, gpus) in teams(nodes) {
                    li id={ "team-" (team) } { a href=(filter.with("namespace", team).link("/gpus")) {
                        i class=(snapshot.palette.of(team)) {} (team) " " b { (gpus) }
                    } }
                }
                li { i.free {} "free" }
                li { i.unusable {} "idle, but not usable" }
            }
        }
    }
}

/// How many GPUs each has on these nodes.
fn teams<'a>(nodes: &[&'a NodeGpus]) -> BTreeMap<&'a str, u64> {
    let mut teams = BTreeMap::new();
    for ((namespace, _), gpus) in nodes.iter().flat_map(|node| &node.users) {
        *teams.entry(&**namespace).or_default() += u64::from(*gpus);
    }
    teams
}

fn node(snapshot: &Snapshot, node: &NodeGpus) -> Markup {
    let (idle, free) = match snapshot.gpus.is_partial {
        true => (0, 0),
        false => (node.total.saturating_sub(node.used()), node.free()),
    };
    let taken = node.users.iter().flat_map(|((namespace, job), gpus)| {
        let title = format!("{namespace}/{job}: {}", counted(*gpus, "GPU"));
        repeat_n((snapshot.palette.of(namespace), Some(title)), *gpus as usize)
    });
    let rest = [("free", free), ("unusable", idle.saturating_sub(free))];
    let rest = rest.into_iter().flat_map(|(class, gpus)| repeat_n((class.to_owned(), None), gpus as usize));
    html! {
        div.node id={ "node-" (node.name) } {
            // Its jobs are a click away, and no stop for the keyboard, which has hundreds of nodes to pass.
            a.name href=(Filter::default().with("node", &*node.name).link("/jobs")) tabindex="-1" { (node.name) }
            div.squares { @for (class, title) in taken.chain(rest).take(MOST_SQUARES) { i class=(class) title=[title] {} } }
            div.users {
                @for (team, gpus) in teams(&[node]) { span { i class=(snapshot.palette.of(team)) {} (team) " " (gpus) } }
                @if free > 0 { span { (free) " free" } }
                @if let Some(why) = node.closed { span.bad { (why) } }
                @else if idle > free { span.bad { (idle - free) " unhealthy" } }
                @if let Some(window) = node.maintenance {
                    @let (words, time) = if window.start <= snapshot.now { ("until ", window.end) } else { ("maintenance at ", window.start) };
                    span.due { (words) (time.format("%Y-%m-%d %H:%M UTC")) }
                }
            }
        }
    }
}
