//! The controller: a step function. What the watches have delivered and the time go in, and requests
//! come out. It has no client and reads no clock.
//!
//! One step sees one state. Requests run beside the steps in batches, and what they change comes back
//! through the watches.

mod arrays;
mod batch;
mod cache;
mod chains;
mod checks;
mod claims;
mod commit;
mod counters;
mod decisions;
mod deleted;
mod dependents;
mod entry;
pub mod feasibility;
mod fleet;
mod gauges;
mod halt;
mod history;
mod ingest;
mod packed;
mod placeholders;
mod pod_index;
mod predecessors;
mod provisioning;
mod reconciler;
mod referents;
mod results;
mod setup;
mod setup_cache;
#[cfg(test)]
mod simulation;
mod unqueued;
mod watches;
mod work_queue;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use self::arrays::Arrays;
pub use self::batch::{Batch, Report, Response};
use self::cache::Cache;
use self::checks::Checks;
pub use self::fleet::{WorkerEffect, WorkerInput};
use self::halt::Halt;
pub use self::halt::Readiness;
use self::history::Outbox;
use self::ingest::AffectedJobs;
use self::predecessors::Predecessors;
use self::setup::Pace;
use self::setup_cache::SetupCache;
use self::unqueued::GpuPods;
use self::watches::Watches;
pub use self::watches::{Subscription, WatchEvent};
use self::work_queue::{Key, WorkQueue};
use crate::api::config::Config;
use crate::api::history::{Entry, Receipt};
use crate::api::watch::{Change, Identity, Update};
use crate::jobs::{self, Job};
use crate::lifecycle::chains::Chains;
use crate::lifecycle::request::Request;
use crate::lifecycle::suspects::Suspects;
use crate::metrics::{Registry, names};
use crate::model::{Decision, Span, Time, after};
use crate::scheduler::Scheduler;
use crate::translate;

/// How many keys one step reconciles.
const STRIDE: usize = 256;
/// How long the first lists may take before that counts as a halt.
const START_GRACE: Span = Span::seconds(30);
const REFRESH_EVERY: Span = Span::seconds(15);
const SWEEP_EVERY: Span = Span::seconds(60);

pub enum Input {
    Watch(Update<WatchEvent>),
    Done(Report),
    /// The answer to the last `Effect::Record`.
    Recorded(Receipt),
    /// Whether the lease has been renewed lately. Until it is told, it has.
    MayWrite(bool),
    /// From the connection of this number to a worker cluster.
    Worker(u32, WorkerInput),
}

pub enum Effect {
    Run(Batch),
    /// News for the history. No more comes until it is answered.
    Record(Vec<Entry>),
    Watch(Subscription),
    Unwatch(usize),
    Worker(u32, WorkerEffect),
    Readiness(Readiness),
    /// When to step again if nothing arrives. It replaces the time that an earlier step gave.
    WakeAt(Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It follows the set-up, to answer the webhooks, and decides nothing.
    Standby,
    Leader,
    /// It decides, with no election.
    Standalone,
}

pub struct Controller {
    config: Arc<Config>,
    leads: bool,
    may_write: bool,
    /// It has had a whole view of the cluster. What arrives from now on has just happened.
    started: bool,
    watches: Watches,
    scheduler: Scheduler,
    setup_cache: SetupCache,
    cache: Cache,
    arrays: Arrays,
    chains: Chains,
    checks: Checks,
    affected: AffectedJobs,
    work_queue: WorkQueue,
    outbox: Outbox,
    pace: Pace,
    counters: Registry,
    /// Deleted queues that `counters` may still have series of.
    deleted_queues: HashSet<Key>,
    suspects: Suspects,
    predecessors: Predecessors,
    gpu_pods: GpuPods,
    /// The halt that was last reported.
    halted: Option<Halt>,
    /// Pods that went before the first lists were complete. They stay in the cache until their jobs are known.
    early_departures: Vec<Identity>,
    /// Set until the first lists are complete.
    starting_until: Option<Time>,
    /// The result of the last step's scheduling cycle, if that tried any workload.
    cycle: Option<&'static str>,
    refresh_at: Time,
    sweep_at: Time,
}

impl Controller {
    pub fn new(config: Arc<Config>, role: Role, now: Time) -> Self {
        let leads = role != Role::Standby;
        let mut watches = Watches::default();
        watches.follow_setup();
        if leads {
            watches.follow_jobs(&config);
        }
        let mut counters = Registry::new(if role == Role::Leader { "leader" } else { "standalone" });
        Halt::CAUSES.iter().for_each(|cause| counters.add(&names::HALTS, &[("cause", cause)], 0.0));
        Receipt::ALL
            .iter()
            .for_each(|it| counters.add(&names::HISTORY_WRITES, &[("outcome", it.label())], 0.0));
        Self {
            scheduler: Scheduler::new(translate::settings(&config)),
            config,
            leads,
            may_write: true,
            started: false,
            watches,
            setup_cache: SetupCache::default(),
            cache: Cache::default(),
            arrays: Arrays::default(),
            chains: Chains::default(),
            checks: Checks::default(),
            affected: AffectedJobs::default(),
            work_queue: WorkQueue::default(),
            outbox: Outbox::default(),
            cycle: None,
            pace: Pace::default(),
            counters,
            deleted_queues: HashSet::new(),
            suspects: Suspects::default(),
            predecessors: Predecessors::default(),
            gpu_pods: GpuPods::default(),
            halted: None,
            early_departures: Vec::new(),
            starting_until: Some(after(now, START_GRACE)),
            refresh_at: after(now, REFRESH_EVERY),
            sweep_at: after(now, SWEEP_EVERY),
        }
    }

    pub fn step(&mut self, inputs: impl IntoIterator<Item = Input>, now: Time) -> Vec<Effect> {
        for input in inputs {
            match input {
                Input::Watch(update) => self.ingest(update, now),
                Input::Done(report) => self.ended(report, now),
                Input::Recorded(receipt) => self.take_receipt(receipt, now),
                Input::MayWrite(may_write) => self.may_write = may_write,
                Input::Worker(connection, input) => self.hear_worker(connection, input, now),
            }
        }
        let halt = self.halt(now);
        let mut effects = Vec::from_iter(self.report(halt.as_ref(), now).map(Effect::Readiness));
        let wake_at = match halt {
            None if self.leads => self.decide(&mut effects, now),
            halt => {
                self.work_queue.extend_expectations(now);
                halt.and_then(|halt| halt.check_at(now))
            }
        };
        effects.append(&mut self.watches.effects);
        effects.append(&mut self.checks.fleet.effects);
        effects.extend(wake_at.map(Effect::WakeAt));
        effects
    }

    /// How long the last step took, which only the metrics are told.
    pub fn note_duration(&mut self, took: Duration) {
        if let Some(result) = self.cycle.take() {
            self.counters.add(&names::ATTEMPTS, &[("result", result)], 1.0);
            self.counters.add(&names::ATTEMPT_TIME, &[("result", result)], took.as_secs_f64());
        }
    }

    /// Why a job that is being submitted could never start. `None` if that cannot be told now.
    pub fn never_starts(&mut self, job: &Value) -> Option<Vec<String>> {
        let job = Job::of_value(job).filter(|_| self.watches.blindness(false).is_none())?;
        let job = match job.has_references() {
            true if !self.leads => return None,
            true => Job::of_value(&self.setup_cache.referents.copy_into(&job, &self.watches))?,
            false => job,
        };
        let (known, config) = (&self.setup_cache.environment, &self.config);
        Some(jobs::draft_workload(&job, known, config).map_or_else(
            |flaw| vec![flaw],
            |draft| {
                let misfit = feasibility::misfit(&draft, known, config, &mut self.scheduler);
                let misfit = feasibility::missing_claim(&draft, &job, known, config).or(misfit);
                feasibility::missing_class(&draft, known).into_iter().chain(misfit).collect()
            },
        ))
    }

    /// Decides what can be decided, and returns when to do so again if nothing arrives.
    fn decide(&mut self, effects: &mut Vec<Effect>, now: Time) -> Option<Time> {
        self.work_queue.settle(|watch, version| self.watches.has_reached(watch, version), now);
        while let Some(key) = self.work_queue.pop_due(now) {
            match key {
                Key::JobEntry(id) => drop(self.cache.touched.insert(id)),
                setup => self.add_setup(setup),
            }
        }
        self.enqueue_affected(now);
        self.follow_calendar(now);
        if !self.started {
            std::mem::take(&mut self.early_departures)
                .into_iter()
                .for_each(|id| self.cache.pod(Change::Gone(id), now));
            self.recover_charges(now);
        }
        while let Some(id) = self.next_touched(now) {
            self.sync(&id, now);
        }
        if !std::mem::replace(&mut self.started, true) {
            tracing::info!(jobs = self.cache.jobs.len(), nodes = self.setup_cache.nodes.len(), "scheduling");
        }
        self.chores(now);
        self.pass(now);
        self.note_changed_queues(now);
        let has_more =
            self.reconcile_some(effects, now) || self.scheduler.is_busy() || !self.cache.touched.is_empty();
        let reopening = self.setup_cache.calendar.next_end();
        let resend_at = self.send_history(effects, now);
        let timers = [
            reopening,
            resend_at,
            self.serve_workers(effects, now),
            self.work_queue.next_wake(),
            self.scheduler.next_wake(),
            Some(self.refresh_at),
        ];
        if has_more { Some(now) } else { timers.into_iter().flatten().min() }
    }

    fn pass(&mut self, now: Time) {
        self.block_admission();
        let decisions = self.scheduler.pass(now);
        let admitted = decisions.iter().any(|decision| matches!(decision, Decision::Admit { .. }));
        if admitted || decisions.iter().any(|decision| matches!(decision, Decision::Wait { .. })) {
            self.cycle = Some(if admitted { "success" } else { "inadmissible" });
        }
        self.decided(decisions, now);
        self.block_admission();
    }

    /// `waitForPodsReady.blockAdmission`: one job at a time, and none while another is not ready.
    fn block_admission(&mut self) {
        if self.config.wait_for_pods_ready.as_ref().is_some_and(|it| it.blocks_admission) {
            self.scheduler.limit_admissions(self.cache.unready.is_empty().into());
        }
    }

    fn chores(&mut self, now: Time) {
        if now >= self.sweep_at {
            self.sweep_at = after(now, SWEEP_EVERY);
            self.scheduler.sweep();
            self.cache.forget_unused(now);
            self.forget_series();
            self.suspects.forget_old(&self.config.faults.set_aside, now);
        }
        if now >= self.refresh_at {
            self.refresh_at = after(now, REFRESH_EVERY);
            self.refresh_reasons();
        }
    }

    /// Says whether it stopped before the work queue did.
    fn reconcile_some(&mut self, effects: &mut Vec<Effect>, now: Time) -> bool {
        for _ in 0..STRIDE {
            let Some((key, lane)) = self.work_queue.next() else { return false };
            let (namespace, mut sequences) = match &key {
                Key::JobEntry(id) => self.reconcile_job(id, now),
                setup => (Default::default(), vec![self.reconcile_setup(setup, now)]),
            };
            sequences.retain(|stages| stages.iter().any(|stage| !stage.is_empty()));
            if sequences.is_empty() {
                self.work_queue.rest(&key);
                if let Key::JobEntry(id) = &key {
                    self.cache.pack(id);
                }
                continue;
            }
            self.work_queue.start(&key, lane, &namespace);
            // At once, because one step makes many batches before any of them is sent.
            for request in sequences.iter_mut().flatten().flatten() {
                if let Request::Write(write) | Request::Component(write) | Request::DryRun { write, .. } =
                    request
                {
                    write.pack();
                }
            }
            let log_lines = self.config.faults.log_tail_lines;
            effects.push(Effect::Run(Batch { key, lane, namespace, sequences, log_lines }));
        }
        true
    }
}
