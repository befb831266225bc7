//! `muster describe`: one job's facts, timeline, attempts, pods and events.

use std::io;
use std::process::ExitCode;

use kube::Client;
use serde_json::json;

use super::target::{JobName, NotFound, Target};
use super::terminal::{self, Cell, Table};
use super::why::{self, Findings};
use super::{history, list};
use crate::view::report::Section;
use crate::view::{self, Scope};

pub fn run(args: why::Args) -> anyhow::Result<ExitCode> {
    args.connection.run(async |client| {
        args.jobs.show_each(&client, args.output, async |name| show(&args, &client, name).await).await
    })
}

async fn show(args: &why::Args, client: &Client, name: &JobName) -> anyhow::Result<()> {
    let job = match Target::find(client, name).await {
        Err(error) if error.is::<NotFound>() => {
            let was_known = history::describe_deleted(client, name, args.output).await?;
            return if was_known { Ok(()) } else { Err(error) };
        }
        found => found?.job,
    };
    let mut findings = Findings::read(client, job).await?;
    let (mut data, timeline) = (json!(findings.job), findings.job.timeline());
    data["timeline"] = timeline.iter().map(|(time, text)| json!({"time": time, "event": text})).collect();
    if terminal::print_data(args.output, &data)? {
        return Ok(());
    }
    // Its queue's GPU time is a sum over the others.
    if findings.job.gpu_seconds.is_some() && findings.jobs.is_empty() {
        findings.jobs = list::read(client, Scope::Own).await?.1.jobs(view::now());
    }
    let flags = args.connection.flags();
    let (job, report, mut table) = (&findings.job, findings.report(&flags), Table::default());
    table.row(["Name:".into(), Cell::from(&job.name)]);
    table.row(["Namespace:".into(), Cell::from(&job.namespace)]);
    table.row(["State:".into(), list::state(job.state)]);
    why::print_lines(table, report.facts().into_iter().chain(report.details()))?;
    report.sections().iter().try_for_each(print_section)?;
    why::print_last_lines(&report)?;
    findings.evidence.gaps.iter().for_each(|gap| terminal::warn(gap));
    Ok(())
}

pub fn print_section(section: &Section) -> io::Result<()> {
    why::print_title(section.title)?;
    let mut table = Table::indented();
    if !section.columns.is_empty() {
        let columns = Vec::from_iter(section.columns.iter().map(|column| column.to_uppercase()));
        table.heading(&Vec::from_iter(columns.iter().map(String::as_str)));
    }
    section.rows.iter().for_each(|row| table.row(row.iter().map(Cell::from)));
    table.print()
}
