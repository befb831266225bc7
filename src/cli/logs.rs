//! `muster logs`: what every rank has written, and the kept tails of earlier attempts.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::pin::pin;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use console::Style;
use futures::stream::FuturesUnordered;
use futures::{AsyncBufReadExt, AsyncReadExt, StreamExt};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::LogParams;
use kube::{Api, Client};

use super::connection::{Blindness, Connection, answered};
use super::elsewhere;
use super::selection::Selection;
use super::target::{JobName, Target};
use super::terminal::{self, paint, plain};
use crate::model::{Pod, PodPhase};
use crate::view::{Cache, JobView, evidence, report};

/// A longer line is printed in pieces.
const LONGEST_LINE: u64 = 64 << 10;
/// How long ranks that outlive their job may go quiet before they are no longer followed.
const LINGER: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    jobs: Selection,
    /// Keep printing, through retries, until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Only this attempt
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    attempt: Option<u32>,
    /// Only the kept tails of earlier attempts
    #[arg(short, long, conflicts_with_all = ["follow", "attempt"])]
    previous: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args, Default)]
pub struct Choice {
    /// Only this pod: 0 is the master, 1 the first worker
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// The container [default: pytorch, or else the first]
    #[arg(short, long)]
    container: Option<String>,
    /// Only the last lines of each log
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// Begin each line with its time
    #[arg(long)]
    timestamps: bool,
    /// Lines of several jobs are printed, so each must name its own.
    #[arg(skip)]
    is_mixed: bool,
}

/// Several jobs are followed side by side, and otherwise printed in turn.
pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    args.connection.clone().run(async |client| {
        let (names, mut code) = (args.jobs.names(&client).await?, ExitCode::SUCCESS);
        args.choice.is_mixed = names.len() > 1;
        let each = futures::stream::iter(&names).map(|name| show(&args, &client, name));
        let mut each = pin!(each.buffer_unordered(if args.follow { names.len() } else { 1 }));
        while let Some(outcome) = each.next().await {
            match outcome {
                Err(error) if error.is::<io::Error>() => return Err(error),
                Err(error) => code = super::report(&error),
                Ok(own) if own != ExitCode::SUCCESS => code = own,
                Ok(_) => {}
            }
        }
        Ok(code)
    })
}

async fn show(args: &Args, client: &Client, name: &JobName) -> anyhow::Result<ExitCode> {
    let mut target = Target::find(client, name).await?.with_pods().await?;
    if args.follow && target.job.is_dispatched && target.job.array.is_none() {
        elsewhere::follow(&args.connection, &mut target, &args.choice, |_| {}).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let (client, mut target) = elsewhere::reach(&args.connection, client, target, "logs").await?;
    let (client, job) = (&client, &target.job);
    if let Some(member) = job.with_members().skip(1).find(|it| it.cluster.is_some()) {
        bail!("the members of {} run in other clusters; name one, as in {}", job.name, member.name);
    }
    for member in job.with_members().skip(1).filter(|it| !it.attempts.is_empty()) {
        for (number, tail) in answered(evidence::kept_tails(client, member)).await? {
            print_tail(member, number, &tail, &args.choice, &job.name)?;
        }
    }
    if job.array.is_some() && args.previous {
        return Ok(ExitCode::SUCCESS);
    }
    let pods = args.choice.pods(&target.cache);
    let tails = answered(evidence::kept_tails(client, job)).await.context("the logs of earlier attempts");
    let current = job.attempt.unwrap_or(1);
    let wants_current = !args.previous && args.attempt.is_none_or(|n| n == current);
    let mut tails = match tails {
        Err(error) if wants_current => {
            if pods.is_empty() || !job.attempts.is_empty() {
                terminal::warn(&super::describe_error(&error));
            }
            BTreeMap::new()
        }
        tails => tails?,
    };
    // A pod that is still there has the whole of the log whose tail was kept.
    let is_live = |number: &u32| wants_current && !pods.is_empty() && *number == current;
    tails.retain(|number, _| args.attempt.is_none_or(|n| n == *number) && !is_live(number));
    if args.choice.rank.is_some() && wants_current {
        tails.clear();
    }
    ensure!(wants_current || !tails.is_empty(), "no log of such an attempt of {} was kept", job.name);
    for (number, tail) in &tails {
        print_tail(job, *number, tail, &args.choice, &job.name)?;
    }
    if !wants_current {
        return Ok(ExitCode::SUCCESS);
    }
    target.require_pods()?;
    if args.follow {
        follow(client, &mut target, &args.choice, |_| {}).await?;
        return Ok(ExitCode::SUCCESS);
    }
    if pods.is_empty() {
        if let Some(rank) = args.choice.rank.filter(|_| !target.cache.pods.is_empty()) {
            bail!("{} has no started pod of rank {rank}", job.name);
        }
        terminal::remark(&format!("{} It has no started pods.", report::headline(job)));
    }
    let mut code = ExitCode::SUCCESS;
    for (index, pod) in pods.into_iter().enumerate() {
        let params = args.choice.params(pod, false);
        if let Err(error) =
            print_log(client, pod, args.choice.prefix(&job.name), index, params, &Cell::default()).await?
        {
            code = super::report(&error);
        }
    }
    Ok(code)
}

/// Prints every pod's log as it grows, and calls `on_change`, until the job ends or is deleted.
pub async fn follow(
    client: &Client,
    target: &mut Target,
    choice: &Choice,
    mut on_change: impl FnMut(&JobView),
) -> anyhow::Result<()> {
    let name = target.job.name.clone();
    let (mut followed, mut blindness) = (BTreeSet::new(), Blindness::default());
    let mut bookmarks: BTreeMap<_, Rc<Cell<Bookmark>>> = BTreeMap::new();
    let mut streams = FuturesUnordered::new();
    let complain =
        |outcome: anyhow::Result<()>| outcome.unwrap_or_else(|e| terminal::warn(&super::describe_error(&e)));
    loop {
        // The logs' connections went the way of the watches'.
        if blindness.report(&target.watches) {
            streams.clear();
            followed.clear();
        }
        on_change(&target.job);
        for (index, pod) in choice.pods(&target.cache).into_iter().enumerate() {
            if followed.insert((pod.uid.clone(), pod.restarts)) {
                let (pod, params, name) = (pod.clone(), choice.params(pod, true), choice.prefix(&name));
                let bookmark = bookmarks.entry((pod.uid.clone(), pod.restarts)).or_default().clone();
                streams.push(async move { print_log(client, &pod, name, index, params, &bookmark).await });
            }
        }
        if (target.is_gone || target.job.state.is_over() || target.job.has_dead_chain())
            && !blindness.is_blind
        {
            break;
        }
        tokio::select! {
            changed = target.changed() => changed?,
            Some(ended) = streams.next() => complain(ended?),
        }
    }
    // The logs of finished pods end by themselves, however long they take to print.
    let is_finite = target.cache.pods.values().all(Pod::is_finished);
    let patience = if is_finite { Duration::MAX } else { LINGER };
    while let Ok(Some(ended)) = tokio::time::timeout(patience, streams.next()).await {
        complain(ended?);
    }
    Ok(())
}

/// The master first, then by role and index.
pub fn in_rank_order(cache: &Cache) -> Vec<&Pod> {
    let mut pods: Vec<_> = cache.pods.values().collect();
    pods.sort_by(|one, other| evidence::rank_order(one, other));
    pods
}

/// Each pod with its rank: 0 is the master, 1 the first worker.
pub fn ranked(cache: &Cache) -> Vec<(u32, &Pod)> {
    let pods = in_rank_order(cache);
    let masters = u32::from(pods.iter().any(|pod| pod.role.as_deref() == Some("master")));
    let rank = |place: u32, pod: &Pod| match (pod.role.as_deref(), pod.index) {
        (Some("worker"), Some(index)) => index.saturating_add(masters),
        (_, index) => index.unwrap_or(place),
    };
    (0..).zip(pods).map(|(place, pod)| (rank(place, pod), pod)).collect()
}

/// The container in which a pod's program runs.
pub fn main_container(pod: &Pod) -> Option<String> {
    pod.containers
        .iter()
        .find(|name| &***name == "pytorch")
        .or(pod.containers.first())
        .map(ToString::to_string)
}

impl Choice {
    /// What is left out of the pods' names.
    fn prefix<'a>(&self, job: &'a str) -> &'a str {
        if self.is_mixed { "" } else { job }
    }

    /// The chosen pods that have a log.
    fn pods<'a>(&self, cache: &'a Cache) -> Vec<&'a Pod> {
        let chosen =
            ranked(cache).into_iter().filter(|(rank, _)| self.rank.is_none_or(|wanted| wanted == *rank));
        // An init container has a log while its pod is still pending.
        chosen
            .map(|(_, pod)| pod)
            .filter(|pod| pod.phase != PodPhase::Pending || self.container.is_some())
            .collect()
    }

    fn params(&self, pod: &Pod, follow: bool) -> LogParams {
        LogParams {
            container: self.container.clone().or_else(|| main_container(pod)),
            follow,
            tail_lines: self.tail.map(Into::into),
            timestamps: self.timestamps,
            ..LogParams::default()
        }
    }
}

/// How far a log has been printed: the time of the last line, and how many lines had that time.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Bookmark(Option<Timestamp>, usize);

/// Prints what follows the bookmark. The outer error is a failure to print; the inner one concerns this pod alone.
async fn print_log(
    client: &Client,
    pod: &Pod,
    job: &str,
    colour: usize,
    mut params: LogParams,
    bookmark: &Cell<Bookmark>,
) -> io::Result<anyhow::Result<()>> {
    let label = label(&pod.name, job, "", colour);
    let failed = |error: anyhow::Error| Ok(Err(error.context(format!("the log of {}", pod.name))));
    let shows_times = std::mem::replace(&mut params.timestamps, true);
    if let Bookmark(Some(time), _) = bookmark.get() {
        // The request has whole seconds.
        (params.since_time, params.tail_lines) = (time.checked_sub(SignedDuration::from_secs(1)).ok(), None);
    }
    let pods = Api::<core::Pod>::default_namespaced(client.clone());
    let mut log = pin!(match answered(pods.log_stream(&pod.name, &params)).await {
        Ok(log) => log,
        Err(error) => return failed(error),
    });
    let (mut line, mut read, mut is_new) = (Vec::new(), Bookmark::default(), bookmark.get().0.is_none());
    loop {
        let starts_line = line.last().is_none_or(|last| *last == b'\n');
        line.clear();
        let mut piece = log.as_mut().take(LONGEST_LINE);
        let next = piece.read_until(b'\n', &mut line);
        // A running pod may have nothing to say for hours.
        let may_wait = params.follow && !pod.is_finished();
        match if may_wait { next.await.map_err(Into::into) } else { answered(next).await } {
            Ok(0) => return Ok(Ok(())),
            Ok(_) => {}
            Err(error) => return failed(error),
        }
        let stamped = split_time(&line).filter(|_| starts_line);
        if let Some((time, _)) = stamped {
            read = Bookmark(Some(time), if read.0 == Some(time) { read.1 + 1 } else { 1 });
            is_new |= read > bookmark.get();
        }
        if is_new {
            bookmark.set(read);
            print_line(&label, stamped.filter(|_| !shows_times).map_or(&line, |(_, text)| text))?;
        }
    }
}

fn split_time(line: &[u8]) -> Option<(Timestamp, &[u8])> {
    let space = line.iter().position(|byte| *byte == b' ')?;
    Some((str::from_utf8(&line[..space]).ok()?.parse().ok()?, &line[space + 1..]))
}

fn label(pod: &str, job: &str, more: &str, colour: usize) -> String {
    let short = pod.strip_prefix(job).and_then(|rest| rest.strip_prefix('-')).unwrap_or(pod);
    paint(&format!("[{short}{more}]"), &Style::new().color256([6, 2, 5, 3, 4][colour % 5]))
}

fn print_line(label: &str, line: &[u8]) -> io::Result<()> {
    writeln!(io::stdout(), "{label} {}", plain(evidence::last_drawing(&String::from_utf8_lossy(line))))
}

fn print_tail(job: &JobView, number: u32, tail: &[u8], choice: &Choice, asked_for: &str) -> io::Result<()> {
    let unnamed = format!("{}-kept log", job.name);
    let pod = job
        .attempts
        .iter()
        .find(|attempt| attempt.number == number)
        .and_then(|attempt| attempt.pod.as_deref());
    let label = label(pod.unwrap_or(&unnamed), choice.prefix(asked_for), &format!(", attempt {number}"), 3);
    let lines: Vec<_> = tail.split_inclusive(|byte| *byte == b'\n').collect();
    let first = choice.tail.map_or(0, |most| lines.len().saturating_sub(most as usize));
    lines[first..].iter().try_for_each(|line| print_line(&label, line))
}
