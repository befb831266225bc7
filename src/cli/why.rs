//! `muster why`: what a job waits for, and what would help.

use std::io::{self, Write};
use std::process::ExitCode;

use console::Style;
use kube::Client;

use super::connection::Connection;
use super::selection::Selection;
use super::target::{JobName, Target};
use super::terminal::{self, Format, Table};
use crate::view::evidence::Evidence;
use crate::view::report::{self, Line, Report};
use crate::view::{self, Closed, JobView, Reach, Scope, State, Subject};

// `describe` takes the same.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub jobs: Selection,
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
    #[command(flatten)]
    pub connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.connection.run(async |client| {
        args.jobs.show_each(&client, args.output, async |name| show(&args, &client, name).await).await
    })
}

async fn show(args: &Args, client: &Client, name: &JobName) -> anyhow::Result<()> {
    let job = Target::find(client, name).await?.job;
    let findings = Findings::read(client, job).await?;
    let flags = args.connection.flags();
    let (job, report) = (&findings.job, findings.report(&flags));
    if !terminal::print_data(args.output, job)? {
        writeln!(io::stdout(), "{}", terminal::plain(&report::headline(job)))?;
        print_lines(Table::indented(), report.details())?;
        if matches!(job.state, State::Failed | State::Retrying) {
            print_last_lines(&report)?;
        }
    }
    Ok(())
}

/// A job, and what else bears on it as far as the caller may see.
pub struct Findings {
    pub job: JobView,
    pub jobs: Vec<JobView>,
    pub evidence: Evidence,
    reach: Reach,
    closed: Vec<Closed>,
}

impl Findings {
    pub async fn read(client: &Client, mut job: JobView) -> anyhow::Result<Self> {
        let (mut jobs, mut reach, mut closed) = (Vec::new(), Reach::Nowhere, Vec::new());
        if job.state <= State::Waiting {
            let scope = if job.state == State::Waiting { Scope::Widest } else { Scope::Own };
            let (mut watches, mut cache) = super::list::read(client, scope).await?;
            (jobs, reach) = (cache.jobs(view::now()), cache.reach.clone());
            // This one has its position, or its loan.
            job = job.again_in(&jobs).unwrap_or(job);
            if report::lacks_nodes(&job) {
                watches.add(&[Subject::Node, Subject::ResourceFlavor], Scope::Widest);
                watches.settle(|subject, change| cache.apply(subject, change)).await?;
                closed = cache.closed(job.cluster_queue.as_deref());
            }
        }
        Ok(Self { evidence: Evidence::read(client, &job).await, job, jobs, reach, closed })
    }

    pub fn report<'a>(&'a self, flags: &'a str) -> Report<'a> {
        let Self { job, jobs, evidence, reach, closed } = self;
        Report { job, jobs, reach, closed, evidence, flags, now: view::now() }
    }
}

pub fn print_lines(mut table: Table, lines: impl IntoIterator<Item = Line>) -> io::Result<()> {
    for (label, text) in lines {
        // A line that is all one command needs no marks around it.
        let command = text.strip_prefix('`').and_then(|rest| rest.strip_suffix('`'));
        table.row([
            format!("{label}:").into(),
            command.filter(|it| !it.contains('`')).unwrap_or(&text).into(),
        ]);
    }
    table.print()
}

pub fn print_title(title: &str) -> io::Result<()> {
    writeln!(io::stdout(), "\n{}:", terminal::paint(title, &Style::new().bold()))
}

pub fn print_last_lines(report: &Report) -> io::Result<()> {
    let Some(tail) = report.last_lines() else { return Ok(()) };
    print_title(&tail.title)?;
    tail.lines.iter().try_for_each(|line| writeln!(io::stdout(), "  {}", terminal::plain(line)))
}
