//! `muster check`: mistakes in the set-up of a cluster, or in files.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use console::Style;
use kube::Client;
use serde_json::{Value, json};

use super::connection::Connection;
use super::files;
use super::terminal::{self, Format};
use crate::api::config::Config;
use crate::api::watch::Change;
use crate::check::{Origin, Report, check, installation};
use crate::view::{Cache, Gap, Scope, Subject, Watches, counted};

#[derive(clap::Args)]
pub struct Args {
    /// Check these manifests, or the ones in this folder; `-` is standard input. Only for jobs with no queue beside them is the cluster asked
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
    let (report, cache) = if args.files.is_empty() {
        let scope = if args.connection.namespace.is_some() { Scope::Own } else { Scope::Widest };
        args.connection.run(async |client| of_cluster(&client, scope, &config).await)?
    } else {
        let mut objects = Vec::new();
        for place in &args.files {
            objects.extend(files::objects(place)?.into_iter().flat_map(|(_, objects)| objects));
        }
        let cache = Cache::of_dump(&objects);
        let lone_jobs = super::check_jobs::lone(&objects);
        let mut report = check(objects, Origin::Files, &config);
        ensure!(report.objects + report.findings.len() > 0, "the files hold no node, queue, flavor or job");
        if !lone_jobs.is_empty() {
            super::check_jobs::ask(&args.connection, lone_jobs, &mut report);
        }
        (report, cache)
    };
    let (closed, unqueued) = (cache.closed(None), cache.unqueued());
    let mut data = json!(report);
    (data["closedNodes"], data["unqueued"]) = (json!(closed), json!(unqueued));
    if !terminal::print_data(args.output, &data)? {
        for finding in &report.findings {
            let object = terminal::paint(&finding.object, &Style::new().bold());
            writeln!(io::stdout(), "{object} {}", terminal::plain(&finding.message))?;
        }
        super::queues::print_capacity(&closed, &unqueued)?;
        report.not_checked.iter().for_each(|gap| terminal::warn(gap));
        writeln!(io::stdout(), "Found {}.", counted(report.findings.len(), "problem"))?;
    }
    Ok(if report.findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The cache has the nodes and pods.
async fn of_cluster(client: &Client, jobs: Scope, config: &Config) -> Result<(Report, Cache)> {
    let (mut watches, mut cache, mut objects) = (Watches::new(client), Cache::default(), BTreeMap::new());
    cache.gpu_pods_only = true;
    watches.add(&Subject::SETUP, Scope::Widest);
    watches.add(&Subject::jobs(), jobs);
    watches.add_unfinished_pods(jobs);
    watches
        .settle(|subject, change| {
            if matches!(subject, Subject::Node | Subject::Pod | Subject::Workload)
                || Subject::DEVICES.contains(&subject)
            {
                cache.take_in(subject, &change);
            }
            match change {
                _ if matches!(subject, Subject::Pod | Subject::ResourceClaim) => {}
                Change::Set(id, object) => drop(objects.insert((subject, id.namespace, id.name), object)),
                Change::Gone(id) => drop(objects.remove(&(subject, id.namespace, id.name))),
            }
        })
        .await?;
    cache.note_reach(&watches);
    let forbidden =
        watches.gaps().into_iter().filter(|(_, gap)| matches!(gap, Gap::Forbidden(_))).map(|gap| gap.0);
    let (pods, hidden): (Vec<_>, Vec<_>) = forbidden
        .chain(watches.narrowed.clone())
        .filter(|subject| !subject.is_optional())
        .partition(|subject| *subject == Subject::Pod);
    let hidden = Vec::from_iter(std::collections::BTreeSet::from_iter(hidden.iter().map(Subject::to_string)));
    ensure!(
        hidden.is_empty(),
        "checking a cluster takes an administrator's rights, and you may not list these everywhere: {}",
        hidden.join(", ")
    );
    watches.require(Subject::ClusterQueue)?;
    let typed = objects.into_iter().map(|((subject, ..), text)| {
        let (mut object, kind): (Value, _) = (serde_json::from_str(text.get())?, subject.kind());
        // The items of a list of a built-in kind do not say what they are.
        object["apiVersion"] = (*kind.api_version).into();
        object["kind"] = (*kind.name).into();
        Ok(object)
    });
    let objects = typed.collect::<serde_json::Result<_>>().context("cannot read an object")?;
    let origin =
        if installation::has_autoscaler(client).await { Origin::AutoscaledCluster } else { Origin::Cluster };
    let mut report = check(objects, origin, config);
    report.findings.extend(installation::check(client, &watches, config).await);
    if !pods.is_empty() {
        report.not_checked.push("You may not list all pods, so GPU jobs outside every queue may be missed.");
    }
    Ok((report, cache))
}
