//! `muster list`: jobs, with their place in the queue.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::Duration;

use console::Style;
use kube::Client;
use serde_json::json;

use super::connection::{Blindness, Connection};
use super::selection;
use super::target::JobName;
use super::terminal::{self, Cell, Format, Table};
use crate::jobs::kinds::Origin;
use crate::model::{Amount, Span, Time};
use crate::view::{
    self, Branch, Cache, Gap, JobView, Kind, Level, Scope, Share, State, Subject, Watches, brief,
};

/// Changes are gathered for this long, since each batch numbers every job again.
const GATHER: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    /// Only these jobs; of an array, its members
    #[arg(value_name = "JOB")]
    jobs: Vec<JobName>,
    /// Only jobs with these labels, as in team=vision,stage!=test
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = selection::selector)]
    selector: Option<String>,
    /// Every namespace that you may read
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only jobs in this LocalQueue or ClusterQueue
    #[arg(short, long)]
    queue: Option<String>,
    /// Only jobs in these states
    #[arg(long, value_delimiter = ',', ignore_case = true, hide_possible_values = true)]
    state: Vec<State>,
    /// Then print each job again when it changes
    #[arg(short, long)]
    watch: bool,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    /// Leave out the line of column names
    #[arg(long)]
    no_headers: bool,
    #[arg(skip)]
    shows_clusters: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    args.connection.clone().run(async |client| {
        let scope = if args.all_namespaces { Scope::Widest } else { Scope::Own };
        let (watches, cache) = read_labelled(&client, scope, args.selector.as_deref()).await?;
        let namespace = client.default_namespace();
        if watches.narrowed.contains(&Subject::WRAPPER) {
            terminal::warn(&format!(
                "you are not allowed to list jobs in all namespaces; showing {namespace}"
            ));
        }
        let jobs = args.select(&cache);
        args.shows_clusters = jobs.iter().flat_map(JobView::with_members).any(|job| job.is_dispatched);
        let mut table = Table::default();
        if !args.no_headers {
            table.heading(&args.columns());
        }
        if args.watch {
            return watch(&args, &client, watches, cache, table).await;
        }
        if terminal::print_data(args.output, &json!({"items": jobs}))? {
            return Ok(ExitCode::SUCCESS);
        }
        if jobs.is_empty() {
            let place =
                if args.all_namespaces { String::new() } else { format!(" in namespace {namespace}") };
            terminal::remark(&format!("No jobs found{place}."));
            return Ok(ExitCode::SUCCESS);
        }
        let now = view::now();
        jobs.iter().for_each(|job| table.row(args.row(job, now)));
        table.print()?;
        if jobs.iter().any(|job| job.position.is_none() && job.position_in_namespace.is_some()) {
            terminal::remark("≥: jobs of other namespaces, which you may not read, can be ahead too.");
        }
        if !args.all_namespaces && !args.no_headers {
            let is_used =
                |queue: &&Branch| jobs.iter().any(|job| job.cluster_queue.as_ref() == Some(&queue.name));
            cache.tree().iter().filter(is_used).filter_map(quota).for_each(|line| terminal::remark(&line));
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// `ClusterQueue a: 12 of 8 nvidia.com/gpu in use (4 borrowed).`
fn quota(queue: &Branch) -> Option<String> {
    let part = |share: &Share| {
        let figure = |amount| view::figure(amount, &share.resource);
        let loan = (share.borrowed > Amount::ZERO).then(|| format!(" ({} borrowed)", figure(share.borrowed)));
        let (used, quota) = (figure(share.used), figure(share.quota?));
        Some(format!("{used} of {quota} {} in use{}", queue.label(share), loan.unwrap_or_default()))
    };
    let parts: Vec<_> = queue.main_shares().into_iter().filter_map(part).collect();
    (queue.level == Level::ClusterQueue && !parts.is_empty())
        .then(|| format!("ClusterQueue {}: {}.", queue.name, parts.join(", ")))
}

/// The jobs in `scope`, and all that can be read of the queues that they stand in.
pub async fn read(client: &Client, scope: Scope) -> anyhow::Result<(Watches, Cache)> {
    read_labelled(client, scope, None).await
}

async fn read_labelled(
    client: &Client,
    scope: Scope,
    labels: Option<&str>,
) -> anyhow::Result<(Watches, Cache)> {
    let (mut watches, mut cache) = (Watches::new(client), Cache::default());
    watches.add_labelled_jobs(scope, labels);
    watches.settle(|subject, change| cache.apply(subject, change)).await?;
    cache.complete(client, &watches).await;
    cache.only = (scope == Scope::Own).then(|| client.default_namespace().into());
    let gaps = watches.gaps();
    if Kind::all()
        .filter(|kind| kind.0.origin == Origin::Muster)
        .all(|kind| gaps.contains_key(&kind.subject()))
    {
        watches.require(Subject::WRAPPER)?;
    }
    for (subject, gap) in gaps {
        if matches!(gap, Gap::Forbidden(_)) && subject != Subject::ClusterQueue && !subject.is_optional() {
            terminal::warn(&format!("you are not allowed to list {subject}s, so some things are missing"));
        }
    }
    Ok((watches, cache))
}

async fn watch(
    args: &Args,
    client: &Client,
    mut watches: Watches,
    mut cache: Cache,
    mut table: Table,
) -> anyhow::Result<ExitCode> {
    let essence = |job: &JobView| {
        let members = job.array.as_ref().map(|array| array.summary());
        let place = (job.place(), job.cluster.clone());
        (job.state, place, job.gpus, job.retries, job.estimated_start, job.cause().to_owned(), members)
    };
    let mut shown: BTreeMap<String, JobView> = BTreeMap::new();
    let mut blindness = Blindness::default();
    loop {
        let (jobs, now) = (args.select(&cache), view::now());
        let mut news = Vec::new();
        for job in &jobs {
            if shown.remove(&job.uid).is_none_or(|before| essence(&before) != essence(job)) {
                news.push((job, false));
            }
        }
        news.extend(shown.values().map(|job| (job, true)));
        for (job, is_gone) in news {
            let mut data = json!(job);
            let mut row = args.row(job, now);
            if is_gone {
                data["state"] = "Gone".into();
                row.truncate(usize::from(args.all_namespaces) + 1);
                row.push("Gone".into());
            }
            if args.output == Some(Format::Yaml) {
                std::io::Write::write_all(&mut std::io::stdout(), b"---\n")?;
            }
            if !terminal::print_data(args.output, &data)? {
                table.row(row);
            }
        }
        if matches!(args.output, None | Some(Format::Wide)) {
            table.print()?;
        }
        shown = jobs.into_iter().map(|job| (job.uid.clone(), job)).collect();
        watches.gather(GATHER, |subject, change| cache.apply(subject, change)).await;
        blindness.report(&watches);
        cache.complete(client, &watches).await;
        // A job that may no longer be read is not gone.
        if !blindness.is_blind {
            shown
                .values()
                .map(|job| job.kind.subject())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .try_for_each(|subject| watches.require(subject))?;
        }
    }
}

impl Args {
    fn select(&self, cache: &Cache) -> Vec<JobView> {
        let mut jobs = cache.jobs(view::now());
        // Every Workload is read, for the positions, and stands in for a job that the labels leave out.
        jobs.retain(|job| self.selector.is_none() || job.kind != Kind::WORKLOAD);
        if !self.jobs.is_empty() {
            let is_named = |job: &JobView| self.jobs.iter().any(|name| name.is_of(job));
            let asked = jobs
                .iter()
                .flat_map(|job| job.with_members().filter(move |it| is_named(job) || is_named(it)));
            jobs = asked.cloned().collect();
        }
        jobs.retain(|job| self.queue.is_none() || self.queue == job.queue || self.queue == job.cluster_queue);
        jobs.retain(|job| self.state.is_empty() || self.state.contains(&job.state));
        jobs
    }

    fn columns(&self) -> Vec<&'static str> {
        let mut columns =
            vec!["NAME", "STATE", "QUEUE", "POSITION", "GPUS", "RETRIES", "WAIT", "START", "WHY"];
        if self.shows_clusters {
            columns.insert(3, "CLUSTER");
        }
        if self.all_namespaces {
            columns.insert(0, "NAMESPACE");
        }
        if self.output == Some(Format::Wide) {
            columns.extend(["PODS", "PRIORITY", "CLUSTERQUEUE", "USER", "AGE", "MESSAGE"]);
        }
        columns
    }

    fn row(&self, job: &JobView, now: Time) -> Vec<Cell> {
        let name = if job.kind == Kind::WRAPPER {
            job.name.clone()
        } else {
            format!("{}/{}", job.kind.word(), job.name)
        };
        let loan = job.loan().map(|_| if job.borrowing.is_some() { "Borrowing" } else { "AdmittedOnLoan" });
        let cause = job.why.as_ref().map(|why| why.cause.as_str()).or(loan);
        let members =
            job.array.as_ref().map(|array| format!("array of {}: {}", array.total, array.summary()));
        let cause = [cause, members.as_deref()]
            .into_iter()
            .flatten()
            .map(String::from)
            .reduce(|a, b| format!("{a}; {b}"));
        let mut row = Vec::from_iter(self.all_namespaces.then(|| Cell::from(&job.namespace)));
        row.extend([name.into(), state(job.state), Cell::or_dash(job.queue.as_ref())]);
        row.extend(self.shows_clusters.then(|| Cell::or_dash(job.cluster.as_ref())));
        row.extend([
            Cell::or_dash(job.place()),
            job.gpus.to_string().into(),
            job.retries.to_string().into(),
            brief(Span::seconds(job.wait_seconds)).into(),
            Cell::or_dash(job.starts_in(now).map(|start| start.replace("in ", "+"))),
            Cell::or_dash(cause),
        ]);
        if self.output == Some(Format::Wide) {
            let bounds = job.elastic.as_ref().map(|it| format!("({}:{})", it.min_pods, it.max_pods));
            row.extend([
                format!("{}{}", job.pods, bounds.unwrap_or_default()).into(),
                Cell::or_dash(job.priority),
                Cell::or_dash(job.cluster_queue.as_ref()),
                Cell::or_dash(job.user.as_ref()),
                brief(now - job.created).into(),
                Cell::or_dash(job.why.as_ref().map(|why| &why.message)),
            ]);
        }
        row
    }
}

pub fn state(state: State) -> Cell {
    let style = match state {
        State::Running | State::Starting => Style::new().green(),
        State::Waiting | State::Retrying | State::Stopping | State::Held => Style::new().yellow(),
        State::Failed | State::Stopped => Style::new().red(),
        State::Succeeded => Style::new().dim(),
    };
    Cell::styled(&format!("{state:?}"), &style)
}
