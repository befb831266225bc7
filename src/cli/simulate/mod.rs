//! `muster simulate`: reads the files, replays each configuration and writes the results.

mod training;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::{Parser, ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::files;
use super::terminal::{self, Cell, Format, Table, warn};
use crate::api::duration;
use crate::model::Span;
use crate::simulate::{self, Blueprint, Delays, MadeUpNodes, Policy, Scenario, Summary, Trace};
use crate::translate;

const START_DELAY: Span = Span::seconds(10);
const STOP_DELAY: Span = Span::seconds(5);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster simulate --trace jobs.csv --nodes 64 --gpus-per-node 8 --strategy backfill --time-limit-factor 2
  muster simulate --trace jobs.csv -f today.yaml --compare '-f proposed.yaml' --report report.html
  muster simulate --trace jobs.csv --nodes 64 --preempt --urgent 0.2 --checkpoint-cost 20s --compare '--notice 5m'")]
pub struct Args {
    /// The job log: CSV with job_id, submission_time, duration and num_gpu, and optionally queue,
    /// priority, time_limit, preemptible, checkpoint_interval and notice. `-` is standard input
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// Replay a second time with these configuration options changed, and show both
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true)]
    compare: Option<String>,
    /// How to print the results
    #[arg(short, long, value_enum, default_value = "text")]
    output: Output,
    /// Also write a self-contained HTML page with plots
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Configuration")]
    configuration: Configuration,
}

#[derive(Clone, clap::Args)]
struct Configuration {
    /// A file or folder of nodes and queues, as `kubectl get -o yaml` writes them. A later object replaces an earlier one
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Make up this many nodes, which limit only GPUs
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    nodes: Option<u32>,
    /// The GPUs of each made-up node [default: 8]
    #[arg(long, value_name = "G", value_parser = value_parser!(u32).range(1..=1_000_000))]
    gpus_per_node: Option<u32>,
    /// The strategy of the one queue [default: best-effort], or of every queue in the files
    #[arg(long, value_enum, ignore_case = true)]
    strategy: Option<Strategy>,
    /// With `--strategy backfill`, how long a gang waits before it gets a reservation [default: 0s]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    reserve_after: Option<Span>,
    /// Give each job that has no time limit one of this many times its duration
    #[arg(long, value_name = "FACTOR", value_parser = parse_factor)]
    time_limit_factor: Option<f64>,
    /// The queue, among those in the files, of jobs that name none
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// The controller's configuration, for fair sharing and the pauses after faults
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// From admission until the pods run [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    start_delay: Option<Span>,
    /// From a job's end or eviction until its room is free [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    stop_delay: Option<Span>,
    /// Start and stop jobs at once
    #[arg(long, conflicts_with_all = ["start_delay", "stop_delay"])]
    no_delays: bool,
    #[command(flatten)]
    training: training::Options,
}

/// The words of `--compare`.
#[derive(Parser)]
#[command(name = "--compare", no_binary_name = true, disable_help_flag = true)]
struct Changes {
    #[command(flatten)]
    configuration: Configuration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Strategy {
    StrictFifo,
    BestEffort,
    Backfill,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Text,
    Json,
    Yaml,
}

/// The first run's fields stay at the top, so that a script reads them with or without `--compare`.
#[derive(Serialize)]
struct Results<'a> {
    #[serde(flatten)]
    first: &'a Summary,
    #[serde(skip_serializing_if = "Option::is_none")]
    compared: Option<&'a Summary>,
}

pub fn run(args: Args) -> Result<()> {
    let second = args.compare.as_deref().map(|words| args.configuration.changed_by(words)).transpose()?;
    let configurations: Vec<_> = [args.configuration].into_iter().chain(second).collect();
    let scenarios = configurations.iter().map(Configuration::scenario).collect::<Result<Vec<_>>>()?;
    let in_trace = |why: String| anyhow!("{}: {why}", files::title(&args.trace));
    let trace = Trace::parse(&files::dump(&args.trace)?).map_err(in_trace)?;
    trace.warnings.iter().for_each(|warning| warn(warning));

    let mut runs = Vec::new();
    for (configuration, scenario) in configurations.iter().zip(&scenarios) {
        let bar = progress_bar(trace.jobs.len())?;
        let history = simulate::replay(&trace, scenario, |ended| bar.set_position(ended as u64));
        bar.finish_and_clear();
        let summary = Summary::new(configuration.describe(), scenario, history.map_err(in_trace)?);
        summary.warnings.iter().for_each(|warning| warn(warning));
        runs.push(summary);
    }

    // A report that cannot be written does not cost the results, nor a closed pipe the report.
    let reported = args.report.as_deref().map_or(Ok(()), |path| write_report(path, &args.trace, &runs));
    let format = match args.output {
        Output::Text => None,
        Output::Json => Some(Format::Json),
        Output::Yaml => Some(Format::Yaml),
    };
    if !terminal::print_data(format, &Results { first: &runs[0], compared: runs.get(1) })? {
        print_tables(&runs)?;
    }
    reported
}

fn print_tables(runs: &[Summary]) -> io::Result<()> {
    for (index, (title, rows)) in simulate::sections(runs).into_iter().enumerate() {
        let gap = if index > 0 { "\n" } else { "" };
        write!(io::stdout(), "{gap}{title}{}", if title.is_empty() { "" } else { "\n" })?;
        let mut table = Table::default();
        table.heading(&rows.iter().take(1).flatten().map(String::as_str).collect::<Vec<_>>());
        rows.iter().skip(1).for_each(|row| table.row(row.iter().map(Cell::from)));
        table.print()?;
    }
    Ok(())
}

impl Configuration {
    fn changed_by(&self, words: &str) -> Result<Self> {
        let words = shlex::split(words).context("--compare has a quotation mark that is not closed")?;
        let new = Changes::try_parse_from(words).unwrap_or_else(|error| error.exit()).configuration;
        let old = self.clone();
        let strategy = new.strategy.or(old.strategy);
        let inherited_reserve = old.reserve_after.filter(|_| strategy == Some(Strategy::Backfill));
        let (new_start, new_stop) = new.delays();
        let (old_start, old_stop) = old.delays();
        Ok(Self {
            files: if new.files.is_empty() { old.files } else { new.files },
            nodes: new.nodes.or(old.nodes),
            gpus_per_node: new.gpus_per_node.or(old.gpus_per_node),
            strategy,
            reserve_after: new.reserve_after.or(inherited_reserve),
            time_limit_factor: new.time_limit_factor.or(old.time_limit_factor),
            queue: new.queue.or(old.queue),
            config: new.config.or(old.config),
            start_delay: new_start.or(old_start),
            stop_delay: new_stop.or(old_stop),
            no_delays: false,
            training: new.training.or(old.training),
        })
    }

    /// The start and stop delays that were asked for.
    fn delays(&self) -> (Option<Span>, Option<Span>) {
        let none = self.no_delays.then(Span::zero);
        (none.or(self.start_delay), none.or(self.stop_delay))
    }

    fn scenario(&self) -> Result<Scenario> {
        ensure!(self.nodes.is_some() || self.gpus_per_node.is_none(), "--gpus-per-node needs --nodes");
        let backfills = self.strategy == Some(Strategy::Backfill);
        ensure!(backfills || self.reserve_after.is_none(), "--reserve-after needs --strategy backfill");
        let mut objects = Vec::new();
        for place in &self.files {
            let known = objects.len();
            for (path, found) in files::objects(place)? {
                let events = translate::manifests::events(found);
                objects.extend(events.map_err(Error::msg).with_context(|| files::title(&path))?);
            }
            ensure!(objects.len() > known, "{} holds no node, queue, flavor or cohort", files::title(place));
        }
        let config = files::config(self.config.as_deref())?;
        let (start, stop) = self.delays();
        let blueprint = Blueprint {
            objects,
            nodes: self.nodes.map(|count| MadeUpNodes { count, gpus_each: self.gpus_per_node.unwrap_or(8) }),
            policy: self.strategy.map(|strategy| match strategy {
                Strategy::StrictFifo => Policy::StrictFifo,
                Strategy::BestEffort => Policy::BestEffort,
                Strategy::Backfill => Policy::Backfill(self.reserve_after.unwrap_or_default()),
            }),
            default_queue: self.queue.clone(),
            delays: Delays { start: start.unwrap_or(START_DELAY), stop: stop.unwrap_or(STOP_DELAY) },
            limit_factor: self.time_limit_factor,
            ..self.training.blueprint(&config)
        };
        Scenario::new(blueprint).map_err(Error::msg)
    }

    /// The options that were given, as they could be typed again.
    fn describe(&self) -> String {
        let path = |path: &PathBuf| path.display().to_string();
        let strategy = self.strategy.and_then(|strategy| strategy.to_possible_value());
        let (start, stop) = self.delays();
        let has_delays = [start, stop] != [Some(Span::zero()); 2];
        let options = [
            ("--nodes", self.nodes.map(|count| count.to_string())),
            ("--gpus-per-node", self.gpus_per_node.map(|gpus| gpus.to_string())),
            ("--strategy", strategy.map(|value| value.get_name().to_owned())),
            ("--reserve-after", self.reserve_after.map(duration::format)),
            ("--time-limit-factor", self.time_limit_factor.map(|factor| factor.to_string())),
            ("--queue", self.queue.clone()),
            ("--config", self.config.as_ref().map(path)),
            ("--start-delay", start.filter(|_| has_delays).map(duration::format)),
            ("--stop-delay", stop.filter(|_| has_delays).map(duration::format)),
        ];
        let files = self.files.iter().map(|file| ("-f", Some(path(file))));
        let given = files.chain(options).filter_map(|(option, value)| Some(format!("{option} {}", value?)));
        let given = given.chain((!has_delays).then(|| "--no-delays".into()));
        given.chain(self.training.words()).collect::<Vec<_>>().join(" ")
    }
}

fn parse_span(text: &str) -> Result<Span, String> {
    let span = duration::parse(text)?;
    (Span::zero()..=Span::days(365)).contains(&span).then_some(span).ok_or("must be from 0s to 365d".into())
}

fn parse_factor(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|factor| (1.0..=1000.0).contains(factor))
        .ok_or("must be a number from 1 to 1000")
}

fn write_report(path: &Path, trace: &Path, runs: &[Summary]) -> Result<()> {
    let is_the_trace =
        fs::canonicalize(path).is_ok_and(|path| fs::canonicalize(trace).is_ok_and(|t| t == path));
    ensure!(!is_the_trace, "the report would overwrite the trace {}", trace.display());
    let name = trace.file_name().unwrap_or_default().to_string_lossy();
    fs::write(path, simulate::page(&name, runs)).with_context(|| format!("cannot write {}", path.display()))
}

/// On standard error, and only if that is a terminal.
fn progress_bar(jobs: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("Replaying {wide_bar} {human_pos}/{human_len} jobs, {elapsed}")?;
    Ok(ProgressBar::new(jobs as u64).with_style(style))
}
