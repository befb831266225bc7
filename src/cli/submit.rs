//! `muster submit`: creates the job, and may follow it to its end.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, bail};
use kube::Client;
use serde_json::Value;

use super::connection::Connection;
use super::creation::create;
use super::job_flags::JobFlags;
use super::logs;
use super::target::{JobName, Target};
use super::terminal::{self, Format};
use crate::api::names;
use crate::sweeps::chain;
use crate::view::{JobView, Kind};

#[derive(clap::Args)]
pub struct Args {
    /// Follow the job and its logs, and exit as it did
    #[arg(short, long, conflicts_with = "dry_run")]
    wait: bool,
    /// Create nothing: ask the cluster whether the job could ever start, and fail if not
    #[arg(long)]
    dry_run: bool,
    /// Print the AppWrapper as json or yaml
    #[arg(short, long, value_name = "FORMAT", hide_possible_values = true)]
    output: Option<Format>,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let wrapper = args.job.render(args.connection.namespace.as_deref())?;
    let mut connection = args.connection;
    connection.namespace = wrapper["metadata"]["namespace"].as_str().map(Into::into);
    let name = wrapper["metadata"]["name"].as_str().unwrap_or_default();
    connection.run(async |client| {
        check_dependencies(&client, &wrapper).await?;
        let (stored, warnings) = create(&client, &wrapper, args.dry_run).await?;
        let is_never = warnings.iter().any(|warning| warning.starts_with(names::NEVER));
        let is_unchecked = warnings.iter().any(|warning| warning == names::UNCHECKED);
        let verdict = match args.dry_run {
            false => "submitted",
            true if is_never => "could never start as things are (dry run)",
            true if is_unchecked => "is valid, but whether it could fit is not known (dry run)",
            true => "could fit: its queue and the nodes are large enough (dry run)",
        };
        let verdict = format!("appwrapper/{name} {verdict}");
        if terminal::print_data(args.output, &stored)? {
            terminal::remark(&verdict);
        } else {
            writeln!(io::stdout(), "{verdict}")?;
        }
        warnings.iter().for_each(|warning| terminal::warn(warning));
        if args.wait {
            return wait(&connection, &client, name).await;
        }
        Ok(if args.dry_run && is_never { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    })
}

/// In a file, a job may come before those that it runs after. On a command line, that is a slip.
pub async fn check_dependencies(client: &Client, wrapper: &Value) -> anyhow::Result<()> {
    let annotations = serde_json::from_value(wrapper["metadata"]["annotations"].clone()).ok();
    let all = chain::dependencies(annotations.as_ref()).map_err(anyhow::Error::msg)?;
    for each in all.iter().filter(|it| wrapper["metadata"]["name"] != it.name()) {
        let found = Target::find(client, &each.job.parse().map_err(anyhow::Error::msg)?).await;
        found.with_context(|| format!("it cannot run after {}", each.job))?;
    }
    Ok(())
}

async fn wait(connection: &Connection, client: &Client, name: &str) -> anyhow::Result<ExitCode> {
    let name = JobName { kind: Some(Kind::WRAPPER), name: name.into() };
    let mut target = Target::find(client, &name).await?.with_pods().await?;
    let mut last = None;
    let tell = |job: &JobView| {
        let news = Some((job.state, job.cause().to_owned()));
        if job.cause() != "Unseen" && last != news {
            let detail = job.why.as_ref().map(|why| format!(" {}", why.message)).unwrap_or_default();
            terminal::remark(&format!("{}{detail}", crate::view::report::headline(job)));
            last = news;
        }
    };
    // Passed on as it is, a closed pipe would look like the job's success.
    let followed = match target.job.is_dispatched && target.job.array.is_none() {
        true => super::elsewhere::follow(connection, &mut target, &logs::Choice::default(), tell).await,
        false => logs::follow(client, &mut target, &logs::Choice::default(), tell).await,
    };
    if let Err(error) = followed {
        bail!("stopped following {}, which goes on: {error}", name.name);
    }
    let job = &target.job;
    anyhow::ensure!(job.state.is_over() || job.has_dead_chain(), "{} was cancelled", job.name);
    Ok(super::wait::exit_code(job).into())
}
