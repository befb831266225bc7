//! `muster nodes`: what each rack's nodes are doing.

use anyhow::Context;
use console::Style;
use serde_json::json;

use super::connection::Connection;
use super::selection;
use super::terminal::{self, Cell, Format, Table};
use crate::view::{self, Cache, NodeState, NodeView, Reach, Scope, Subject, Watches, listed, stamp};

#[derive(clap::Args)]
pub struct Args {
    /// Only the nodes with these labels, as in rack=4
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = selection::selector)]
    selector: Option<String>,
    /// `wide` has a line for each node, with its jobs
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (cache, sees_all_pods) = args.connection.run(async |client| {
        let (mut watches, mut cache) = (Watches::new(&client), Cache::default());
        cache.gpu_pods_only = true;
        watches.add_where(Subject::Node, Scope::Widest, args.selector.clone(), None);
        watches.add(&[Subject::Topology], Scope::Widest);
        watches.add(&Subject::DEVICES, Scope::Widest);
        watches.add_unfinished_pods(Scope::Widest);
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        watches
            .require(Subject::Node)
            .context("this takes the right to list nodes, which the role muster-admin has")?;
        Ok((cache, watches.reach(Subject::Pod) == Reach::Cluster))
    })?;
    let nodes = cache.node_views(view::now());
    if !sees_all_pods {
        terminal::warn("you may not read every namespace's pods, so what looks free may not be");
    }
    for node in &nodes {
        node.fault.iter().for_each(|why| terminal::warn(&format!("node {}: {why}", node.name)));
    }
    if terminal::print_data(args.output, &json!({"items": nodes}))? {
        return Ok(());
    } else if nodes.is_empty() {
        terminal::remark("No nodes with GPUs found. For those of a fleet's worker, give its --context.");
        return Ok(());
    }
    let (mut table, is_wide) = (Table::default(), args.output == Some(Format::Wide));
    let [third, last] = if is_wide { ["NODE", "JOBS"] } else { ["NODES", "NAMES"] };
    table.heading(&["RACK", "STATE", third, "GPUS", "USED", "FREE", "MAINTENANCE", last]);
    let kind = |node: &NodeView| (node.rack.clone(), node.state, node.maintenance);
    for alike in nodes.chunk_by(|a, b| !is_wide && kind(a) == kind(b)) {
        let (first, sum) =
            (&alike[0], |part: fn(&NodeView) -> u32| alike.iter().map(part).sum::<u32>().to_string());
        let (third, last) = match is_wide {
            true => (first.name.to_string(), listed(&first.jobs)),
            false => (alike.len().to_string(), listed(&Vec::from_iter(alike.iter().map(|node| &*node.name)))),
        };
        table.row([
            Cell::or_dash(first.rack.as_ref()),
            state(first.state),
            third.into(),
            sum(|node| node.gpus).into(),
            sum(|node| node.used_gpus).into(),
            sum(|node| node.free_gpus).into(),
            Cell::or_dash(
                first
                    .maintenance
                    .map(|it| format!("{} for {}", stamp(it.start), view::brief(it.end - it.start))),
            ),
            last.into(),
        ]);
    }
    Ok(table.print()?)
}

fn state(state: NodeState) -> Cell {
    let style = match state {
        NodeState::Free => Style::new().green(),
        NodeState::Used => Style::new(),
        NodeState::Due => Style::new().yellow(),
        _ => Style::new().red(),
    };
    Cell::styled(state.word(), &style)
}
