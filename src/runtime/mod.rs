//! Runs the controller: gives it the time and what the watches deliver, and carries out its effects.

mod requests;
mod workers;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use kube::Client;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{AbortHandle, JoinSet};

use self::workers::Workers;
use crate::api::config::Config;
use crate::api::history::Receipt;
use crate::api::watch::Update;
use crate::cluster::lease::Leadership;
use crate::cluster::watch::Watch;
use crate::cluster::writer::Writer;
use crate::controller::{Controller, Effect, Input, Readiness, Report, Role, Subscription, WatchEvent};
use crate::history::Recorder;
use crate::model::Time;
use crate::server::Question;
use crate::server::probes::Scrape;

/// How many updates one step takes in.
const STRIDE: usize = 256;

/// The controller's lines to the rest of the process.
pub struct Lines {
    pub questions: mpsc::Receiver<Question>,
    pub scrapes: mpsc::Receiver<Scrape>,
    pub readiness: watch::Sender<Readiness>,
    /// `None` if no history is kept.
    pub recorder: Option<Recorder>,
}

/// Stands by until `elected`, then leads until `stop`. It returns with no write in flight.
pub async fn run(
    client: Client,
    config: Arc<Config>,
    mut lines: Lines,
    mut elected: oneshot::Receiver<Leadership>,
    mut stop: oneshot::Receiver<()>,
) {
    let mut leadership = elected.try_recv().ok();
    if leadership.is_none() {
        let until_elected = async {
            tokio::select! {
                won = elected => leadership = won.ok(),
                _ = &mut stop => {}
            }
        };
        Runtime::new(client.clone(), config.clone(), None).serve(&mut lines, until_elected).await;
    }
    // A leader decides only from lists that were begun after it won.
    if leadership.is_some() {
        Runtime::new(client, config, leadership).serve(&mut lines, stop).await;
    }
}

fn now() -> Time {
    SystemTime::now().into()
}

struct Runtime {
    controller: Controller,
    writer: Writer,
    sender: mpsc::Sender<Update<WatchEvent>>,
    updates: mpsc::Receiver<Update<WatchEvent>>,
    /// Dropping it ends the watches.
    requests: JoinSet<()>,
    watches: HashMap<usize, AbortHandle>,
    batches: JoinSet<Report>,
    receipts: JoinSet<Receipt>,
    workers: Workers,
    wake_at: Option<Time>,
}

impl Runtime {
    fn new(client: Client, config: Arc<Config>, leadership: Option<Leadership>) -> Self {
        let role = match &leadership {
            None => Role::Standby,
            Some(leadership) if leadership.is_elected() => Role::Leader,
            Some(_) => Role::Standalone,
        };
        let (sender, updates) = mpsc::channel(2 * STRIDE);
        Self {
            controller: Controller::new(config, role, now()),
            writer: Writer::new(client, leadership.unwrap_or_else(Leadership::unlimited)),
            sender,
            updates,
            requests: JoinSet::new(),
            watches: HashMap::new(),
            batches: JoinSet::new(),
            receipts: JoinSet::new(),
            workers: Workers::new(),
            wake_at: None,
        }
    }

    async fn serve(mut self, lines: &mut Lines, stop: impl Future) {
        let mut stop = pin!(stop);
        self.step(None, lines);
        loop {
            tokio::select! {
                _ = &mut stop => break,
                Some(update) = self.updates.recv() => self.step(Some(Input::Watch(update)), lines),
                Some(input) = self.workers.inputs.recv() => self.step(Some(input), lines),
                Some(report) = self.batches.join_next() => {
                    self.step(Some(Input::Done(report.expect("a batch panicked"))), lines);
                }
                Some(receipt) = self.receipts.join_next() => {
                    self.step(Some(Input::Recorded(receipt.unwrap_or(Receipt::Failed))), lines);
                }
                Some(Question { job, reply }) = lines.questions.recv() => {
                    self.step(None, lines);
                    // A question that is dropped counts as unanswered.
                    drop(self.controller.never_starts(&job).map(|causes| reply.send(causes)));
                }
                Some(scrape) = lines.scrapes.recv() => {
                    self.step(None, lines);
                    drop(scrape.send(self.controller.scrape(now())));
                }
                () = sleep_until(self.wake_at) => self.step(None, lines),
            }
        }
        drop(self.workers);
        while self.batches.join_next().await.is_some() {}
    }

    /// Takes in `first`, and whatever else is ready.
    fn step(&mut self, first: Option<Input>, lines: &Lines) {
        let updates = std::iter::from_fn(|| self.updates.try_recv().ok()).take(STRIDE).map(Input::Watch);
        let updates = updates.chain(std::iter::from_fn(|| self.workers.inputs.try_recv().ok()).take(STRIDE));
        let reports = std::iter::from_fn(|| self.batches.try_join_next());
        let reports = reports.map(|report| Input::Done(report.expect("a batch panicked")));
        let inputs =
            first.into_iter().chain(updates).chain(reports).chain([Input::MayWrite(self.writer.may_write())]);
        let began = Instant::now();
        let effects = self.controller.step(inputs, now());
        self.controller.note_duration(began.elapsed());
        self.wake_at = None;
        for effect in effects {
            match effect {
                Effect::Run(batch) => drop(self.batches.spawn(requests::send(batch, self.writer.clone()))),
                Effect::Record(entries) => {
                    if let Some(recorder) = lines.recorder.clone() {
                        self.receipts.spawn(recorder.record(entries));
                    }
                }
                Effect::Watch(subscription) => self.watch(subscription),
                Effect::Unwatch(watch) => {
                    self.watches.remove(&watch).into_iter().for_each(|request| request.abort())
                }
                Effect::Worker(number, effect) => self.workers.carry_out(number, effect, &self.writer),
                Effect::Readiness(readiness) => drop(lines.readiness.send_replace(readiness)),
                Effect::WakeAt(time) => self.wake_at = Some(time),
            }
        }
    }

    fn watch(&mut self, Subscription { watch, source, decode }: Subscription) {
        while self.requests.try_join_next().is_some() {}
        let (client, paths, updates) =
            (self.writer.client.clone(), self.writer.paths.clone(), self.sender.clone());
        self.watches.insert(
            watch,
            self.requests.spawn(Watch { client, paths, source, watch, decode, updates }.run()),
        );
    }
}

async fn sleep_until(time: Option<Time>) {
    let Some(time) = time else { return std::future::pending().await };
    match (time - now()).to_std() {
        Ok(left) => tokio::time::sleep(left.min(Duration::from_secs(60))).await,
        // The watches and the batches share this thread.
        Err(_) => tokio::task::yield_now().await,
    }
}
