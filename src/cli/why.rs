//! `muster why`: what a job waits for, and what would help.

use std::io::{self, Write};

use kube::Client;

use super::connection::Connection;
use super::target::{JobName, Target};
use super::terminal::{self, Format, Table};
use crate::model::{Pod, PodPhase, Span, Time};
use crate::view::{self, JobView, Reach, Scope, State, Subject, brief, counted, listed, stamp};

const MOST_NAMED: usize = 5;

// `describe` takes the same.
#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME
    pub job: JobName,
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
    #[command(flatten)]
    pub connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.connection.run(async |client| {
        let mut target = Target::find(&client, &args.job).await?.with_pods().await?;
        let surroundings = surroundings(&client, &mut target).await?;
        let (job, now) = (&target.job, view::now());
        if !terminal::print_data(args.output, job)? {
            writeln!(io::stdout(), "{}", terminal::plain(&headline(job)))?;
            let pods = target.cache.pods.values().filter(|_| job.state == State::Starting);
            let mut table = Table::indented();
            let stuck = pods.filter_map(trouble).take(MOST_NAMED).map(|trouble| ("Pod:", trouble));
            for (label, text) in details(job, now).into_iter().chain(surroundings).chain(stuck) {
                table.row([label.into(), text.into()]);
            }
            table.print()?;
        }
        Ok(())
    })
}

/// Sets a job's position or loan, and says what else bears on its wait, as far as the caller may see.
pub async fn surroundings(
    client: &Client,
    target: &mut Target,
) -> anyhow::Result<Vec<(&'static str, String)>> {
    let job = &mut target.job;
    if job.state > State::Waiting {
        return Ok(Vec::new());
    }
    let scope = if job.state == State::Waiting { Scope::Widest } else { Scope::Own };
    let (mut watches, mut cache) = super::list::read(client, scope).await?;
    let jobs = cache.jobs(view::now());
    if let Some(fresh) = jobs.iter().find(|other| other.uid == job.uid) {
        job.clone_from(fresh);
    }
    let mut lines = neighbours(job, &jobs, &cache.reach);
    if job.cause() == "MasterDone" {
        let ranks = super::logs::in_rank_order(&target.cache).into_iter().filter(|pod| !pod.is_finished());
        lines.push(("Still running:", listed(&ranks.map(|pod| &pod.name).collect::<Vec<_>>())));
    }
    if matches!(
        job.cause(),
        "Quota" | "Capacity" | "Fragmentation" | "JobAhead" | "ScalingUp" | "Backoff" | "Never"
    ) {
        watches.add(&[Subject::Node, Subject::ResourceFlavor], Scope::Widest);
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        let closed = cache.closed(job.cluster_queue.as_deref());
        lines.extend(closed.iter().map(|closed| ("Out of use:", closed.sentence())));
    }
    Ok(lines)
}

fn neighbours(job: &JobView, jobs: &[JobView], reach: &Reach) -> Vec<(&'static str, String)> {
    let (Some(own), Some(queue)) = (job.position_in_namespace, &job.cluster_queue) else { return Vec::new() };
    let peers = || jobs.iter().filter(|other| other.cluster_queue == job.cluster_queue);
    let mut line: Vec<_> = peers().filter(|other| other.position_in_namespace.is_some()).collect();
    line.sort_by_key(|other| other.position.or(other.position_in_namespace));
    let position = match job.position {
        Some(position) if *reach != Reach::Cluster => format!("{position} in ClusterQueue {queue}"),
        Some(position) => {
            let length = line.iter().filter_map(|other| other.position).max().unwrap_or(position);
            format!("{position} of {length} waiting in ClusterQueue {queue}")
        }
        None => format!(
            "not known, as you may not read other namespaces' jobs in ClusterQueue {queue}; behind {} of namespace {}",
            counted(own - 1, "job"),
            job.namespace
        ),
    };
    let names = |others: Vec<&JobView>| {
        let name = |other: &JobView| {
            let place = if other.namespace == job.namespace {
                String::new()
            } else {
                format!("{}/", other.namespace)
            };
            format!("{place}{} ({})", other.name, counted(other.gpus, "GPU"))
        };
        let is_partial = *reach != Reach::Cluster && !others.is_empty();
        listed(&others.into_iter().map(name).collect::<Vec<_>>())
            + if is_partial { "; other namespaces' are hidden" } else { "" }
    };
    let mut lines = vec![
        ("Position:", position),
        ("Ahead of it:", names(line.into_iter().take_while(|other| other.uid != job.uid).collect())),
        ("Using the queue:", names(peers().filter(|other| other.state < State::Waiting).collect())),
    ];
    lines.retain(|(_, text)| !text.is_empty());
    lines
}

/// The job's state and its cause, as one sentence.
pub fn headline(job: &JobView) -> String {
    let state = match job.state {
        State::Running if job.has_pods_waiting => "is running, but some of its pods wait",
        State::Starting | State::Retrying if job.has_pods_waiting => "has its quota, but waits",
        _ if job.has_pods_waiting => "cannot finish stopping",
        State::Running if job.why.as_ref().is_some_and(|why| why.headline().is_some()) => "is still running",
        State::Running if job.borrowing == Some(true) => {
            "is running on borrowed quota, which its owner may take back"
        }
        State::Running if job.loan().is_some() => {
            "is running, and was admitted on borrowed quota, which its owner may take back"
        }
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
pub fn details(job: &JobView, now: Time) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    if let Some(why) = &job.why {
        lines.push((
            if job.state == State::Waiting || job.has_pods_waiting { "In the way:" } else { "Cause:" },
            why.message.clone(),
        ));
        lines.extend(why.advice.clone().map(|advice| ("What would help:", advice)));
    }
    if let Some(stop_at) = job.stop_at {
        let text =
            format!("its pods have until {} (in {}) to save and exit", stamp(stop_at), brief(stop_at - now));
        lines.push(("Notice:", text));
    }
    if let Some(preemption) = &job.preemption {
        let is_said = job.why.as_ref().is_some_and(|why| why.message == preemption.message);
        lines.extend((!is_said).then(|| ("Last stop:", preemption.message.clone())));
        lines.extend(preemption.loss().map(|loss| ("Its cost:", loss)));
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
    if matches!(job.state, State::Failed | State::Retrying | State::Stopped) {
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
