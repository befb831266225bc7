//! `muster history`: jobs that have run or ended, deleted or not. It also describes one that is gone.

use chrono::SecondsFormat;
use console::Style;
use kube::Client;

use super::connection::Connection;
use super::sheet::{self, Output};
use super::target::JobName;
use super::terminal::{self, Cell, Format, Table};
use super::{describe, typed, why};
use crate::api::history::{AttemptRecord, Filter, JobRecord, Outcome, PAGE};
use crate::model::Time;
use crate::view::history::{self, Unread};
use crate::view::past::{self, gpu_hours};
use crate::view::{self, brief, stamp};

/// The jobs in a table, unless it is asked for a number or a time.
const SCREENFUL: usize = 50;
const CSV_COLUMNS: [&str; 25] = [
    "name",
    "namespace",
    "kind",
    "user",
    "local_queue",
    "queue",
    "flavor",
    "priority",
    "state",
    "cause",
    "exit_code",
    "submitted_at",
    "started_at",
    "ended_at",
    "run_seconds",
    "time_limit_seconds",
    "pods",
    "gpus",
    "gpu_seconds",
    "attempt",
    "nodes",
    "image",
    "command",
    "message",
    "cluster",
];

#[derive(clap::Args)]
pub struct Args {
    /// Only jobs of this name, or the parts of this array or Deployment
    name: Option<String>,
    /// Every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    narrowing: Narrowing,
    /// Only jobs in these states, such as failed,timedout
    #[arg(long, value_delimiter = ',', ignore_case = true, hide_possible_values = true)]
    state: Vec<Outcome>,
    /// A row for each attempt
    #[arg(long)]
    attempts: bool,
    /// Only the newest so many jobs [default: 50 in a table without --since, and otherwise all]
    #[arg(long, value_name = "COUNT", value_parser = typed::number(1..=u32::MAX))]
    limit: Option<u32>,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Output>,
    /// Leave out the line of column names
    #[arg(long)]
    no_headers: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct Narrowing {
    /// Only this submitter's jobs
    #[arg(short = 'u', long = "user", value_name = "USER")]
    submitter: Option<String>,
    /// Only jobs in this LocalQueue or ClusterQueue
    #[arg(short, long)]
    queue: Option<String>,
    /// From this time, such as 2025-01-01, yesterday or 7d
    #[arg(long, value_name = "TIME", value_parser = typed::past)]
    since: Option<Time>,
    /// Up to this time. A date alone means its start
    #[arg(long, value_name = "TIME", value_parser = typed::past)]
    until: Option<Time>,
}

impl Narrowing {
    pub fn filter(&self, namespace: Option<&str>) -> anyhow::Result<Filter> {
        if let Some((since, until)) = self.since.zip(self.until) {
            anyhow::ensure!(
                since < until,
                "--since, {}, is not before --until, {}",
                stamp(since),
                stamp(until)
            );
        }
        let Self { submitter, queue, since, until } = self;
        let namespace = namespace.map(String::from);
        Ok(Filter {
            namespace,
            name: None,
            user: submitter.clone(),
            queue: queue.clone(),
            since: *since,
            until: *until,
        })
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.connection.run(async |client| {
        let namespace = client.default_namespace();
        let mut filter = args.narrowing.filter(Some(namespace).filter(|_| !args.all_namespaces))?;
        filter.name.clone_from(&args.name);
        let is_table = matches!(args.output, None | Some(Output::Wide));
        let is_cut = args.limit.is_none() && is_table && filter.since.is_none();
        let mut left = args.limit.map_or(if is_cut { SCREENFUL } else { usize::MAX }, |limit| limit as usize);
        let (mut jobs, mut next) = (Vec::new(), None);
        let mut columns = (!args.no_headers).then(|| CSV_COLUMNS.map(String::from).to_vec());
        loop {
            let most = if args.state.is_empty() { left.min(PAGE) } else { PAGE };
            let mut page = match history::page(&client, &filter, most, next.take()).await {
                Err(Unread::Forbidden(_)) if filter.namespace.is_none() => {
                    terminal::warn(&format!(
                        "you are not allowed to read all namespaces; showing {namespace}"
                    ));
                    filter.namespace = Some(namespace.into());
                    continue;
                }
                page => page?,
            };
            page.items.retain(|job| args.wants(job));
            page.items.truncate(left);
            (left, next) = (left - page.items.len(), page.next);
            match args.output {
                Some(Output::Csv) => {
                    let rows = page.items.iter().flat_map(|job| args.parts(job)).map(|job| csv_row(&job));
                    sheet::print(columns.take().into_iter().chain(rows))?;
                }
                _ => jobs.extend(page.items),
            }
            if next.is_none() || left == 0 {
                break;
            }
        }
        if args.output == Some(Output::Csv)
            || terminal::print_data(args.output.and_then(Output::format), &jobs)?
        {
            return Ok(());
        }
        if jobs.is_empty() {
            let place = filter.namespace.map(|name| format!(" of namespace {name}")).unwrap_or_default();
            terminal::remark(&format!("No such jobs are in the history{place}."));
            return Ok(());
        }
        args.table(&jobs).print()?;
        if is_cut && next.is_some() {
            terminal::remark(&format!("These are the newest {SCREENFUL}; --since or --limit shows more."));
        }
        Ok(())
    })
}

impl Args {
    fn wants(&self, job: &JobRecord) -> bool {
        let is_met = |state: &Outcome| match self.attempts {
            true => job.attempts.iter().any(|attempt| attempt.outcome == *state),
            false => job.has_come_to(*state),
        };
        self.state.is_empty() || self.state.iter().any(is_met)
    }

    /// The job, or with `--attempts` a job for each of them.
    fn parts(&self, job: &JobRecord) -> Vec<JobRecord> {
        let alone = |attempt: &AttemptRecord| JobRecord {
            state: attempt.outcome,
            cause: attempt.cause.clone(),
            message: attempt.message.clone(),
            gpus: attempt.gpus,
            pods: attempt.pods,
            gpu_seconds: attempt.gpu_seconds,
            updated_at: attempt.ended_at,
            attempts: vec![attempt.clone()],
            ..job.clone()
        };
        let wanted =
            job.attempts.iter().filter(|it| self.state.is_empty() || self.state.contains(&it.outcome));
        if self.attempts { wanted.map(alone).collect() } else { vec![job.clone()] }
    }

    fn table(&self, jobs: &[JobRecord]) -> Table {
        let usual =
            ["NAME", "USER", "QUEUE", "STATE", "STARTED", "RAN", "GPUS", "GPU-HOURS", "ATTEMPT", "CAUSE"];
        let wide = ["KIND", "FLAVOR", "NODES", "IMAGE", "COMMAND"];
        let columns = [&["NAMESPACE"][..], &usual, &wide].concat();
        let shown = usize::from(!self.all_namespaces)..if self.output == Some(Output::Wide) {
            columns.len()
        } else {
            1 + usual.len()
        };
        let has_clusters = jobs.iter().flat_map(|job| &job.attempts).any(|it| !it.cluster.is_empty());
        let mut table = Table::default();
        if !self.no_headers {
            table.heading(&[&columns[shown.clone()], has_clusters.then_some("CLUSTER").as_slice()].concat());
        }
        for job in jobs.iter().rev().flat_map(|job| self.parts(job)) {
            let last = job.attempts.last();
            let cells = [
                Cell::from(&job.namespace),
                Cell::from(&job.name),
                or_dash(&job.user),
                or_dash(&job.queue),
                state(job.state),
                Cell::or_dash(job.started_at().map(stamp)),
                Cell::or_dash(last.map(|_| brief(job.ran()))),
                job.gpus.to_string().into(),
                gpu_hours(job.gpu_seconds).into(),
                Cell::or_dash(last.map(|last| last.number)),
                or_dash(&job.cause),
                Cell::from(&job.kind),
                or_dash(last.map_or("", |last| &last.flavor)),
                or_dash(&last.map(|last| view::listed(&last.nodes)).unwrap_or_default()),
                or_dash(&job.image),
                or_dash(&job.command),
            ];
            let cluster = has_clusters.then(|| or_dash(last.map_or("", |last| &last.cluster)));
            table.row(cells.into_iter().take(shown.end).skip(shown.start).chain(cluster));
        }
        table
    }
}

pub fn or_dash(text: &str) -> Cell {
    Cell::or_dash(Some(text).filter(|text| !text.is_empty()))
}

fn state(outcome: Outcome) -> Cell {
    let style = match outcome {
        Outcome::Running | Outcome::Succeeded => Style::new().green(),
        Outcome::Failed | Outcome::TimedOut | Outcome::NodeFailure => Style::new().red(),
        _ => Style::new(),
    };
    Cell::styled(&outcome.to_string(), &style)
}

/// In the order of `CSV_COLUMNS`.
fn csv_row(job: &JobRecord) -> Vec<String> {
    fn or_blank(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    let time = |time: Time| time.to_rfc3339_opts(SecondsFormat::Secs, true);
    let (none, last) = (AttemptRecord::default(), job.attempts.last());
    let AttemptRecord { cluster_queue, flavor, exit_code, nodes, cluster, .. } = last.unwrap_or(&none);
    let names = [&job.name, &job.namespace, &job.kind, &job.user, &job.queue, cluster_queue, flavor];
    let mut row: Vec<String> = names.map(|name| sheet::text(name)).into();
    row.extend([
        job.priority.to_string(),
        job.state.to_string(),
        sheet::text(&job.cause),
        or_blank(*exit_code),
    ]);
    let times = [Some(job.submitted_at), job.started_at(), job.state.is_over().then_some(job.updated_at)];
    row.extend(times.map(|at| or_blank(at.map(time))));
    row.extend([job.ran().num_seconds().to_string(), or_blank(job.time_limit_seconds)]);
    row.extend([job.pods.to_string(), job.gpus.to_string(), job.gpu_seconds.to_string()]);
    row.push(or_blank(last.map(|last| last.number)));
    row.extend(
        [&nodes.join(" "), &job.image, &job.command, &job.message, cluster].map(|text| sheet::text(text)),
    );
    row
}

/// Describes the latest job of that name in the history, and says whether there was one.
pub async fn describe_deleted(
    client: &Client,
    wanted: &JobName,
    output: Option<Format>,
) -> anyhow::Result<bool> {
    let namespace = Some(client.default_namespace().to_owned());
    let filter = Filter { namespace, name: Some(wanted.name.clone()), ..Filter::default() };
    let mut jobs = history::jobs(client, &filter, SCREENFUL).await.unwrap_or_else(|unread| {
        terminal::warn(&unread.to_string());
        Vec::new()
    });
    if jobs.first().is_some_and(|newest| newest.name != wanted.name) {
        jobs.retain(|job| job.name != wanted.name);
        if !terminal::print_data(output, &jobs)? {
            let (name, namespace) = (&wanted.name, client.default_namespace());
            terminal::remark(&format!(
                "{name} is deleted. These are its newest parts; `muster history {name} -n {namespace}` has more."
            ));
            describe::print_section(&past::parts(&jobs))?;
        }
        return Ok(true);
    }
    jobs.retain(|job| {
        job.name == wanted.name && wanted.kind.is_none_or(|kind| job.kind.eq_ignore_ascii_case(kind.0.name))
    });
    let Some(job) = jobs.first() else { return Ok(false) };
    if terminal::print_data(output, job)? {
        return Ok(true);
    }
    let mut table = Table::default();
    table.row(["Name:".into(), Cell::from(&job.name)]);
    table.row(["State:".into(), Cell::join([state(job.state), ", and deleted".into()])]);
    why::print_lines(table, past::facts(job))?;
    if !job.attempts.is_empty() {
        describe::print_section(&past::attempts(job))?;
    }
    if jobs.len() > 1 {
        let (name, namespace) = (&job.name, &job.namespace);
        terminal::remark(&format!(
            "Earlier jobs had this name: `muster history {name} -n {namespace}` shows them."
        ));
    }
    Ok(true)
}
