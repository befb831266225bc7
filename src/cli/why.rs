//! `muster why`: what a job waits for, and what would help.

use std::io::{self, Write};
use std::process::ExitCode;

use kube::Client;

use super::connection::Connection;
use super::target::{JobName, Target};
use super::terminal::{self, Format, Table};
use crate::model::{Pod, PodPhase, Span, Time};
use crate::view::{self, Job, Scope, State, Subject, brief, counted, stamp};

const MOST_NAMED: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME
    job: JobName,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.connection.run(async |client| {
        let mut target = Target::find(&client, &args.job).await?.with_pods().await?;
        let rivals = rivals(&client, &mut target.job).await?;
        let (job, now) = (&target.job, view::now());
        if !terminal::print_data(args.output, job)? {
            writeln!(io::stdout(), "{}", terminal::plain(&headline(job)))?;
            let pods = target.board.pods.values().filter(|_| job.state == State::Starting);
            let mut table = Table::indented();
            let stuck = pods.filter_map(trouble).take(MOST_NAMED).map(|trouble| ("Pod:", trouble));
            for (label, text) in details(job, now).into_iter().chain(rivals).chain(stuck) {
                table.row([label.into(), text.into()]);
            }
            table.print()?;
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// Sets a waiting job's position, and says who else is in its queue, as far as the caller may see.
pub async fn rivals(client: &Client, job: &mut Job) -> anyhow::Result<Vec<(&'static str, String)>> {
    if job.state != State::Waiting || job.cause() == "Never" {
        return Ok(Vec::new());
    }
    let (feed, board) = super::list::read(client, Scope::Widest).await?;
    let jobs = board.jobs(view::now());
    let Some(fresh) = jobs.iter().find(|other| other.uid == job.uid) else { return Ok(Vec::new()) };
    job.clone_from(fresh);
    let (Some(position), Some(queue)) = (job.position, &job.cluster_queue) else { return Ok(Vec::new()) };
    let peers = || jobs.iter().filter(|other| other.cluster_queue == job.cluster_queue);
    let place = match feed.narrowed.contains(&Subject::Workload) {
        true => format!("namespace {}", job.namespace),
        false => format!("ClusterQueue {queue}"),
    };
    let length = peers().filter(|other| other.position.is_some()).count();
    let mut lines = vec![("Position:", format!("{position} of {length} waiting in {place}"))];
    let ahead = peers().filter(|other| other.position.is_some_and(|other| other < position));
    lines.extend(name_some(job, ahead.collect()).map(|names| ("Ahead of it:", names)));
    let running = peers().filter(|other| other.state < State::Waiting);
    lines.extend(name_some(job, running.collect()).map(|names| ("Using the queue:", names)));
    Ok(lines)
}

fn name_some(job: &Job, others: Vec<&Job>) -> Option<String> {
    let name = |other: &&Job| {
        let place =
            if other.namespace == job.namespace { String::new() } else { format!("{}/", other.namespace) };
        format!("{place}{} ({})", other.name, counted(other.gpus, "GPU"))
    };
    let mut names: Vec<_> = others.iter().take(MOST_NAMED).map(name).collect();
    if others.len() > MOST_NAMED {
        names.push(format!("and {} more", others.len() - MOST_NAMED));
    }
    (!names.is_empty()).then(|| names.join(", "))
}

/// The job's state and its cause, as one sentence.
pub fn headline(job: &Job) -> String {
    let state = match job.state {
        State::Running if job.borrowing => "is running on borrowed quota, which its owner may take back",
        State::Running => "is running",
        State::Starting => "is starting",
        State::Retrying => "is about to start again after a fault",
        State::Stopping => "is stopping",
        State::Waiting => "is waiting",
        State::Held => return format!("{} is held.", job.name),
        State::Stopped => "was stopped",
        State::Failed => "has failed",
        State::Succeeded => "has succeeded",
    };
    let because = job.why.as_ref().and_then(view::Why::headline).map(|cause| format!(" because {cause}"));
    format!("{} {state}{}.", job.name, because.unwrap_or_default())
}

/// Labelled lines to follow the headline.
pub fn details(job: &Job, now: Time) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    if let Some(why) = &job.why {
        lines.push((if job.state == State::Waiting { "In the way:" } else { "Cause:" }, why.message.clone()));
        lines.extend(why.advice.clone().map(|advice| ("What would help:", advice)));
    }
    if job.state == State::Waiting {
        lines.push(("Has waited:", brief(Span::seconds(job.wait_seconds))));
        let start = job.estimated_start.or(job.retry_at).zip(job.starts_in(now));
        if job.cause() != "Never" {
            let start =
                start.map_or("not known".into(), |(time, from_now)| format!("{} ({from_now})", stamp(time)));
            lines.push(("Earliest start:", start));
        }
    }
    if matches!(job.state, State::Failed | State::Retrying) {
        lines.push(("Logs:", format!("muster logs -n {} {}", job.namespace, job.name)));
    }
    lines
}

/// Why a pod does not run yet.
fn trouble(pod: &Pod) -> Option<String> {
    let why = match (&pod.unschedulable, &pod.waiting) {
        _ if pod.phase != PodPhase::Pending => return None,
        (Some((_, why)), _) => format!("has no node: {why}"),
        (_, Some(why)) => format!("waits: {why}"),
        _ => "is pending".into(),
    };
    Some(format!("{} {why}", pod.name))
}
