//! `muster drain`: announces maintenance of nodes, or calls it off.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use chrono::SubsecRound;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::connection::{Connection, answered, stored};
use super::{selection, terminal, typed};
use crate::api::names;
use crate::generator::scalars;
use crate::model::{Span, Time, Window, after};
use crate::view::{self, stamp};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "NODE", value_parser = scalars::name, required_unless_present = "selector", conflicts_with = "selector")]
    nodes: Vec<String>,
    /// The nodes with these labels, as in rack=4
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = selection::selector)]
    selector: Option<String>,
    /// When the nodes are to be empty, such as "friday 08:00" in this machine's zone [default: now]
    #[arg(long, value_name = "TIME", value_parser = typed::future)]
    at: Option<Time>,
    /// How long they then stay out of use
    #[arg(long = "for", value_name = "DURATION", value_parser = typed::span, required_unless_present = "cancel")]
    length: Option<Span>,
    /// Call the maintenance off, or end it early
    #[arg(long, conflicts_with_all = ["at", "length"])]
    cancel: bool,
    /// Change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: Connection,
}

/// A node that cannot be changed does not keep the others from being changed.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let now = view::now();
    let start = args.at.unwrap_or(now).trunc_subsecs(0);
    let window = args.length.map(|length| Window { start, end: after(start, length.max(Span::seconds(1))) });
    if let Some(Window { end, .. }) = window {
        ensure!(now < end, "that maintenance would have ended already, at {}", stamp(end));
    }
    args.connection.run(async |client| {
        let (api, mut code) = (Api::<Node>::all(client), ExitCode::SUCCESS);
        let mut nodes = args.nodes.clone();
        if let Some(selector) = &args.selector {
            let found = answered(api.list_metadata(&ListParams::default().labels(selector))).await?;
            nodes = found.iter().map(ResourceExt::name_any).collect();
            ensure!(!nodes.is_empty(), "no node has the labels {selector}; write a label's whole key, as `kubectl get nodes --show-labels` does");
        }
        for name in &nodes {
            match announce(&api, name, window, args.dry_run).await.with_context(|| format!("node {name}")) {
                Ok(done) => drop(writeln!(io::stdout(), "{}", terminal::plain(&done))),
                Err(error) => code = super::report(&error),
            }
        }
        if window.is_some() && start <= now {
            terminal::remark(
                "Running jobs still get their notice; `muster nodes` shows when they have left.",
            );
        }
        Ok(code)
    })
}

async fn announce(
    api: &Api<Node>,
    name: &str,
    window: Option<Window>,
    dry_run: bool,
) -> anyhow::Result<String> {
    let before = answered(api.get_metadata(name)).await?.annotations().get(names::MAINTENANCE).cloned();
    let patch = json!({"metadata": {"annotations": {names::MAINTENANCE: window.map(|it| it.to_string())}}});
    let params =
        PatchParams { dry_run, field_manager: Some(super::FIELD_MANAGER.into()), ..PatchParams::default() };
    stored(api.patch_metadata(name, &params, &Patch::Merge(patch))).await?;
    let replaced = before.as_ref().and_then(|text| text.parse::<Window>().ok());
    let replaced = replaced.filter(|old| Some(*old) != window && view::now() < old.end);
    let what = match window {
        Some(Window { start, end }) => {
            let instead = replaced.map(|old| format!(", in place of {old}")).unwrap_or_default();
            format!("has maintenance from {} to {}{instead}", stamp(start), stamp(end))
        }
        None if before.is_some() => "no longer has maintenance".into(),
        None => "had no maintenance".into(),
    };
    Ok(format!("node/{name} {what}{}", if dry_run { " (dry run)" } else { "" }))
}
