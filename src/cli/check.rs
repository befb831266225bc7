//! `muster check`: mistakes in the set-up of a cluster, or in files.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use console::Style;
use kube::Client;
use serde_json::Value;

use super::connection::Connection;
use super::files;
use super::terminal::{self, Format};
use crate::check::{Origin, check};
use crate::cluster::watch::Change;
use crate::view::{Feed, Gap, Scope, Subject, counted};

#[derive(clap::Args)]
pub struct Args {
    /// Check these manifests, or the ones in this folder, and no cluster; `-` is standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The controller's configuration, if it is not the default
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the findings as data
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let config = files::config(args.config.as_deref())?;
    let report = if args.files.is_empty() {
        let scope = if args.connection.namespace.is_some() { Scope::Own } else { Scope::Widest };
        check(args.connection.run(async |client| read(&client, scope).await)?, Origin::Cluster, &config)
    } else {
        let mut objects = Vec::new();
        for place in &args.files {
            objects.extend(files::objects(place)?.into_iter().flat_map(|(_, objects)| objects));
        }
        let report = check(objects, Origin::Files, &config);
        ensure!(report.objects + report.findings.len() > 0, "the files hold no node, queue, flavor or job");
        report
    };
    if !terminal::print_data(args.output, &report)? {
        for finding in &report.findings {
            let object = terminal::paint(&finding.object, &Style::new().bold());
            writeln!(io::stdout(), "{object} {}", terminal::plain(&finding.message))?;
        }
        report.not_checked.iter().for_each(|gap| terminal::warn(gap));
        writeln!(io::stdout(), "Found {}.", counted(report.findings.len(), "problem"))?;
    }
    Ok(if report.findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn read(client: &Client, jobs: Scope) -> Result<Vec<Value>> {
    let (mut feed, mut objects) = (Feed::new(client), BTreeMap::new());
    feed.add(&Subject::SETUP, Scope::Widest);
    feed.add(&Subject::JOBS, jobs);
    feed.settle(|subject, change| match change {
        Change::Set(id, object) => drop(objects.insert((subject, id.namespace, id.name), object)),
        Change::Gone(id) => drop(objects.remove(&(subject, id.namespace, id.name))),
    })
    .await?;
    let forbidden = feed.gaps.iter().filter(|(_, gap)| matches!(gap, Gap::Forbidden(_))).map(|gap| gap.0);
    let hidden: Vec<_> = forbidden.chain(&feed.narrowed).map(|subject| format!("{subject:?}")).collect();
    ensure!(
        hidden.is_empty(),
        "checking a cluster takes an administrator's rights, and you may not list these everywhere: {}",
        hidden.join(", ")
    );
    feed.require(Subject::ClusterQueue)?;
    let typed = objects.into_iter().map(|((subject, ..), text)| {
        let (mut object, kind): (Value, _) = (serde_json::from_str(text.get())?, subject.kind());
        // The items of a list of a built-in kind do not say what they are.
        object["apiVersion"] = (*kind.api_version).into();
        object["kind"] = (*kind.name).into();
        Ok(object)
    });
    typed.collect::<serde_json::Result<_>>().context("cannot read an object")
}
