//! `muster wait`: returns when jobs have ended, and says how by its exit code.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use kube::Client;

use super::connection::{Blindness, Connection};
use super::selection::Selection;
use super::target::JobName;
use super::{terminal, typed};
use crate::api::watch::Change;
use crate::model::Span;
use crate::view::{self, Cache, JobView, Scope, State, Subject, Watches, report};

/// As from timeout(1).
const TIMED_OUT: u8 = 124;
const GATHER: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    jobs: Selection,
    /// Give up after this long, with the exit code 124; the jobs go on
    #[arg(long, value_name = "DURATION", value_parser = typed::span)]
    timeout: Option<Span>,
    #[command(flatten)]
    connection: Connection,
}

/// The jobs that have yet to end, and the exit code of the first that did not succeed.
#[derive(Default)]
struct Vigil {
    open: Vec<JobView>,
    failure: Option<u8>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.connection.run(async |client| {
        let (names, mut vigil) = (args.jobs.names(&client).await?, Vigil::default());
        let patience = args.timeout.and_then(|span| span.to_std().ok()).unwrap_or(Duration::MAX);
        if let Ok(outcome) = tokio::time::timeout(patience, vigil.keep(&client, &names)).await {
            return outcome.map(|()| vigil.failure.map_or(ExitCode::SUCCESS, ExitCode::from));
        }
        vigil
            .open
            .iter()
            .for_each(|job| terminal::remark(&format!("Gave up waiting: {}", report::headline(job))));
        Ok(ExitCode::from(TIMED_OUT))
    })
}

/// That of a job that is over: its program's, if that is known.
pub fn exit_code(job: &JobView) -> u8 {
    let last = job.attempts.last().and_then(|attempt| u8::try_from(attempt.exit_code?).ok());
    let mut members = job.array.iter().flat_map(|array| &array.members);
    match job.state {
        State::Succeeded => 0,
        State::Failed if let Some(member) = members.find(|it| it.state == State::Failed) => exit_code(member),
        State::Failed => last.unwrap_or(1).max(1),
        _ => 1,
    }
}

impl Vigil {
    async fn keep(&mut self, client: &Client, names: &[JobName]) -> anyhow::Result<()> {
        let (mut watches, mut cache, mut blindness) =
            (Watches::new(client), Cache::default(), Blindness::default());
        watches.add(&Subject::jobs(), Scope::Own);
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        let jobs = cache.jobs(view::now());
        self.open =
            names.iter().map(|name| name.among(&jobs, &watches, client)).collect::<anyhow::Result<_>>()?;
        loop {
            // A job that may no longer be read is not gone.
            if !blindness.is_blind {
                self.open.iter().try_for_each(|job| watches.require(job.kind.subject()))?;
            }
            self.look(&cache, !blindness.is_blind);
            if self.open.is_empty() {
                return Ok(());
            }
            let take = |subject, change| {
                // A job may be deleted as soon as it has ended.
                if matches!(&change, Change::Gone(id) if self.open.iter().any(|job| *job.uid == *id.uid)) {
                    self.look(&cache, false);
                }
                cache.apply(subject, change);
            };
            watches.gather(GATHER, take).await;
            blindness.report(&watches);
        }
    }

    fn look(&mut self, cache: &Cache, is_whole: bool) {
        let jobs = cache.jobs(view::now());
        for known in std::mem::take(&mut self.open) {
            let (code, text) = match known.again_in(&jobs) {
                Some(job) if job.state.is_over() || job.has_dead_chain() => {
                    let detail = job.why.as_ref().map(|why| format!(" {}", why.message)).unwrap_or_default();
                    (exit_code(&job), report::headline(&job) + &detail)
                }
                None if is_whole => (1, format!("{} was cancelled.", known.name)),
                open => {
                    self.open.push(open.unwrap_or(known));
                    continue;
                }
            };
            self.failure = self.failure.or((code > 0).then_some(code));
            // With nobody reading, the exit code still counts.
            let _ = writeln!(io::stdout(), "{}", terminal::plain(&text));
        }
    }
}
