//! The controller: one loop that takes in what the watches deliver, tells the engine, and turns its
//! decisions and the lifecycles' into writes.
//!
//! Only this loop touches the engine and the store, so nothing is locked and a turn sees one state.
//! Writes run beside it in batches, and their effects come back through the watches.

mod agenda;
mod batch;
mod books;
mod catalog;
mod decisions;
mod endings;
mod family;
mod feeds;
mod gauges;
mod halt;
mod ingest;
mod look;
mod placement;
mod questions;
mod queueing;
mod rivals;
mod setup;
mod store;
mod tally;
mod torch;
mod unqueued;
mod unwrapped;
mod wrapped;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use kube::Client;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use self::agenda::{Agenda, Key};
use self::batch::{Batch, Report};
use self::catalog::Catalog;
use self::feeds::{Arrival, Feeds};
use self::halt::Halt;
use self::ingest::Ripples;
use self::rivals::Rivals;
use self::setup::Pace;
use self::store::Store;
use self::unqueued::GpuPods;
use crate::api::config::Config;
use crate::cluster::lease::Tenure;
use crate::cluster::watch::{News, Update};
use crate::cluster::writer::Writer;
use crate::engine::Engine;
use crate::lifecycle::suspects::Suspects;
use crate::metrics::{Sheet, names};
use crate::model::{Decision, Span, Time, after};
use crate::server::Question;
use crate::server::probes::{Readiness, Scrape};
use crate::translate;

/// How many updates are taken in, and how many keys looked at, before the other gets its turn.
const STRIDE: usize = 256;
/// How long the first lists may take before that counts as a halt.
const START_GRACE: Span = Span::seconds(30);
const REFRESH_EVERY: Span = Span::seconds(15);
const SWEEP_EVERY: Span = Span::seconds(60);

/// The controller's lines to the rest of the process.
pub struct Lines {
    pub questions: mpsc::Receiver<Question>,
    pub scrapes: mpsc::Receiver<Scrape>,
    pub readiness: watch::Sender<Readiness>,
}

/// Stands by until `elected`, then leads until `stop`. It returns with no write in flight.
pub async fn run(
    client: Client,
    config: Arc<Config>,
    mut lines: Lines,
    mut elected: oneshot::Receiver<Tenure>,
    mut stop: oneshot::Receiver<()>,
) {
    let mut tenure = elected.try_recv().ok();
    if tenure.is_none() {
        let standby = Controller::new(client.clone(), config.clone(), None);
        let until_elected = async {
            tokio::select! {
                won = elected => tenure = won.ok(),
                _ = &mut stop => {}
            }
        };
        standby.serve(&mut lines, until_elected).await;
    }
    // A leader decides only from lists that were begun after it won.
    if tenure.is_some() {
        Controller::new(client, config, tenure).serve(&mut lines, stop).await;
    }
}

fn now() -> Time {
    SystemTime::now().into()
}

struct Controller {
    config: Arc<Config>,
    writer: Writer,
    leads: bool,
    /// It has had a whole view of the cluster. What arrives from now on has just happened.
    started: bool,
    feeds: Feeds,
    updates: mpsc::Receiver<Update<Arrival>>,
    engine: Engine,
    catalog: Catalog,
    store: Store,
    ripples: Ripples,
    agenda: Agenda,
    batches: JoinSet<Report>,
    pace: Pace,
    counters: Sheet,
    suspects: Suspects,
    rivals: Rivals,
    gpu_pods: GpuPods,
    /// The halt that was last reported.
    halted: Option<Halt>,
    /// Set until the first lists are complete.
    starting_until: Option<Time>,
    refresh_at: Time,
    sweep_at: Time,
}

impl Controller {
    fn new(client: Client, config: Arc<Config>, tenure: Option<Tenure>) -> Self {
        let leads = tenure.is_some();
        let role = if tenure.as_ref().is_some_and(Tenure::is_elected) { "leader" } else { "standalone" };
        let writer = Writer::new(client, tenure.unwrap_or_else(Tenure::unlimited));
        let (mut feeds, updates) = Feeds::new(writer.clone());
        feeds.follow_setup();
        if leads {
            feeds.follow_jobs(&config);
        }
        let mut counters = Sheet::new(role);
        Halt::CAUSES.iter().for_each(|cause| counters.add(&names::HALTS, &[("cause", cause)], 0.0));
        Self {
            engine: Engine::new(translate::settings(&config)),
            config,
            writer,
            leads,
            started: false,
            feeds,
            updates,
            catalog: Catalog::default(),
            store: Store::default(),
            ripples: Ripples::default(),
            agenda: Agenda::default(),
            batches: JoinSet::new(),
            pace: Pace::default(),
            counters,
            suspects: Suspects::default(),
            rivals: Rivals::default(),
            gpu_pods: GpuPods::default(),
            halted: None,
            starting_until: Some(after(now(), START_GRACE)),
            refresh_at: after(now(), REFRESH_EVERY),
            sweep_at: after(now(), SWEEP_EVERY),
        }
    }

    async fn serve(mut self, lines: &mut Lines, stop: impl Future) {
        let mut stop = pin!(stop);
        loop {
            let halt = self.halt(now());
            self.report(halt.as_ref(), &lines.readiness, now());
            let wake_at = match halt {
                None if self.leads => self.turn(now()),
                halt => {
                    self.agenda.extend_deliveries(now());
                    halt.and_then(|halt| halt.check_at(now()))
                }
            };
            tokio::select! {
                _ = &mut stop => break,
                Some(update) = self.updates.recv() => self.receive(update, now()),
                Some(report) = self.batches.join_next() => self.ended(report.expect("a batch panicked"), now()),
                Some(question) = lines.questions.recv() => {
                    self.catch_up();
                    self.answer(question);
                }
                Some(scrape) = lines.scrapes.recv() => drop(scrape.send(self.scrape(now()))),
                () = sleep_until(wake_at) => {}
            }
            self.catch_up();
        }
        while self.batches.join_next().await.is_some() {}
    }

    fn receive(&mut self, update: Update<Arrival>, now: Time) {
        if let News::Change(Arrival::Pod(change)) = &update.news {
            self.gpu_pods.observe(change);
        }
        self.ingest(update, now);
    }

    fn catch_up(&mut self) {
        let now = now();
        for _ in 0..STRIDE {
            let Ok(update) = self.updates.try_recv() else { break };
            self.receive(update, now);
        }
        while let Some(report) = self.batches.try_join_next() {
            self.ended(report.expect("a batch panicked"), now);
        }
    }

    /// Decides what can be decided, and returns when to do so again if nothing arrives.
    fn turn(&mut self, now: Time) -> Option<Time> {
        self.agenda.settle(|feed, version| self.feeds.has_reached(feed, version), now);
        while let Some(key) = self.agenda.pop_due(now) {
            match key {
                Key::Family(id) => drop(self.store.touched.insert(id)),
                setup => self.add_setup(setup),
            }
        }
        self.spread_ripples();
        while let Some(id) = self.store.touched.pop_first() {
            self.book(&id, now);
        }
        if !std::mem::replace(&mut self.started, true) {
            tracing::info!(jobs = self.store.families.len(), nodes = self.catalog.nodes.len(), "scheduling");
        }
        self.chores(now);
        self.pass(now);
        self.note_changed_queues(now);
        let has_more = self.visit_some(now) || self.engine.is_busy() || !self.store.touched.is_empty();
        let timers = [self.agenda.next_wake(), self.engine.next_wake(), Some(self.refresh_at)];
        if has_more { Some(now) } else { timers.into_iter().flatten().min() }
    }

    fn pass(&mut self, now: Time) {
        let began = Instant::now();
        let decisions = self.engine.pass(now);
        let admitted = decisions.iter().any(|decision| matches!(decision, Decision::Admit { .. }));
        if admitted || decisions.iter().any(|decision| matches!(decision, Decision::Wait { .. })) {
            let result = [("result", if admitted { "success" } else { "inadmissible" })];
            self.counters.add(&names::ATTEMPTS, &result, 1.0);
            self.counters.add(&names::ATTEMPT_TIME, &result, began.elapsed().as_secs_f64());
        }
        self.decided(decisions, now);
    }

    /// Tells the log, the counter and the probe when a halt begins or ends.
    fn report(&mut self, halt: Option<&Halt>, readiness: &watch::Sender<Readiness>, now: Time) {
        if matches!(halt, Some(Halt::Blind(_))) && self.starting_until.is_some_and(|until| now < until) {
            return;
        }
        self.starting_until = None;
        let new = halt.map_or(Readiness::Ready, |halt| Readiness::Halted(halt.to_string()));
        let is_reworded = readiness.send_replace(new.clone()) != new;
        let is_new = halt.map(Halt::cause) != self.halted.as_ref().map(Halt::cause);
        match halt {
            Some(halt) if is_new || (is_reworded && !matches!(halt, Halt::Blind(_))) => {
                tracing::error!("{halt}; nothing is decided until that is over");
                self.counters.add(&names::HALTS, &[("cause", halt.cause())], f64::from(is_new));
            }
            None if is_new => tracing::info!("the halt is over"),
            _ => {}
        }
        self.halted = halt.cloned();
    }

    fn chores(&mut self, now: Time) {
        if now >= self.sweep_at {
            self.sweep_at = after(now, SWEEP_EVERY);
            self.engine.sweep();
            self.store.shapes.forget_unused();
            self.forget_series();
            self.suspects.forget_old(&self.config.faults.set_aside, now);
        }
        if now >= self.refresh_at {
            self.refresh_at = after(now, REFRESH_EVERY);
            self.refresh_reasons();
        }
    }

    /// Says whether it stopped before the agenda did.
    fn visit_some(&mut self, now: Time) -> bool {
        for _ in 0..STRIDE {
            let Some((key, lane)) = self.agenda.next() else { return false };
            let (namespace, mut strands) = match &key {
                Key::Family(id) => self.visit_family(id, now),
                setup => (Default::default(), vec![self.visit_setup(setup, now)]),
            };
            strands.retain(|stages| stages.iter().any(|stage| !stage.is_empty()));
            if strands.is_empty() {
                self.agenda.rest(&key);
                continue;
            }
            self.agenda.start(&key, lane, &namespace);
            let batch = Batch { key, lane, namespace, strands, log_lines: self.config.faults.log_tail_lines };
            self.batches.spawn(batch.run(self.writer.clone()));
        }
        true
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
