//! The map of GPUs: a square for each, coloured by namespace, by node and rack.

use std::collections::BTreeSet;
use std::iter::repeat_n;

use maud::{Markup, html};

use super::Snapshot;
use super::frame::{Choices, notice};
use crate::view::{NodeGpus, counted};

const PAGE: usize = 512;
const HUES: usize = 8;
/// A node that slices its GPUs can claim thousands.
const MOST_SQUARES: usize = 64;

pub fn page(snapshot: &Snapshot, choices: &Choices) -> Option<Markup> {
    let (nodes, links) = choices.paginate("/gpus", &snapshot.gpus.nodes, PAGE);
    Some(html! { section { h2 { "GPUs" } (map(snapshot, nodes)) (links) } })
}

pub fn map(snapshot: &Snapshot, nodes: &[NodeGpus]) -> Markup {
    let is_partial = snapshot.gpus.is_partial;
    let in_use = || nodes.iter().flat_map(|node| node.users.keys()).map(|(namespace, _)| &**namespace);
    // Teams that run nothing count too, so that a team keeps its colour.
    let teams = snapshot.tree.iter().filter_map(|branch| branch.namespace.as_deref()).chain(in_use());
    let teams = Vec::from_iter(teams.collect::<BTreeSet<_>>());
    let hue = |namespace: &str| format!("hue{}", teams.binary_search(&namespace).unwrap_or(0) % HUES);
    html! {
        div.racks {
            @for rack in nodes.chunk_by(|a, b| a.rack == b.rack) {
                div.rack {
                    @if snapshot.gpus.rack_label.is_some() {
                        h3 title=[&snapshot.gpus.rack_label] {
                            @if rack[0].rack.is_empty() { "No rack" } @else { (rack[0].rack) }
                        }
                    }
                    div.nodes { @for gpus in rack { (node(gpus, is_partial, &hue)) } }
                }
            }
        }
        @if (is_partial || nodes.is_empty()) && snapshot.outage.is_some() {
            (notice("The nodes and pods cannot all be seen now."))
        } @else if is_partial {
            (notice("Only your own pods' GPUs are shown: you are not allowed to read all nodes and pods."))
        } @else if nodes.is_empty() {
            (notice("No node has GPUs."))
        } @else {
            ul.legend {
                @for namespace in in_use().collect::<BTreeSet<_>>() { li { i class=(hue(namespace)) {} (namespace) } }
                li { i {} "free" }
            }
        }
    }
}

fn node(node: &NodeGpus, is_partial: bool, hue: &impl Fn(&str) -> String) -> Markup {
    let taken = node.users.iter().flat_map(|(job, gpus)| repeat_n(Some((job, *gpus)), *gpus as usize));
    let idle = if is_partial { 0 } else { node.total.saturating_sub(node.used()) };
    let free = idle.min(node.offered.saturating_sub(node.used()));
    html! {
        div.node.closed[node.closed.is_some()] {
            div.caption {
                span title=(node.name) { (node.name) }
                span.faint { @if let Some(why) = node.closed { (why) } @else if free > 0 { (free) " free" } @else if idle > 0 { (idle) " unhealthy" } }
            }
            div.squares {
                @for square in taken.chain(repeat_n(None, idle as usize)).take(MOST_SQUARES) {
                    @if let Some(((namespace, job), gpus)) = square {
                        i class=(hue(namespace)) title={ (namespace) "/" (job) ": " (counted(gpus, "GPU")) } {}
                    } @else { i {} }
                }
            }
        }
    }
}
