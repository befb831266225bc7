//! Measures whichever queueing controller serves a kubeconfig, through the Kubernetes API alone.
//!
//! It brings its own nodes and plays their kubelets. It does not clean up, so give it a control plane
//! that you will throw away. docs/performance.md defines each figure.

mod api;
mod controller;
mod fleet;
mod gang;
mod kubelet;
mod mixed;
mod objects;
mod scale;
mod speed;
mod writes;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, value_parser};
use serde::Serialize;

use crate::api::Cluster;
use crate::controller::Controller;
use crate::kubelet::Kubelet;
use crate::objects::Team;

#[derive(Parser)]
#[command(name = "cargo bench --bench cluster --", about = "End-to-end benchmark of a queueing controller")]
struct Options {
    /// A throwaway cluster with kube-scheduler, the garbage collector and the controller running
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The controller's processes on this machine, for CPU and memory
    #[arg(long, value_delimiter = ',')]
    pids: Vec<u32>,
    /// Memory is a peak since the controller started, so run `neighbours` on a cluster of its own
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "burst,latency,handover,recovery,idle,backlog"
    )]
    scenarios: Vec<Scenario>,
    /// How many gangs fit at once
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(2..))]
    slots: u32,
    /// Jobs in the burst
    #[arg(long, default_value_t = 48, value_parser = value_parser!(u32).range(1..))]
    burst: u32,
    /// Measurements behind each median
    #[arg(long, default_value_t = 9, value_parser = value_parser!(u32).range(1..))]
    samples: u32,
    /// Seconds over which pod failures are spread, so that they meet every phase of a poll
    #[arg(long, default_value_t = 60)]
    failure_spread: u64,
    /// Seconds for which nothing changes
    #[arg(long, default_value_t = 30)]
    idle: u64,
    /// Jobs that one team leaves waiting
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(1..))]
    waiting: u32,
    /// Pods of the large gang
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(2..))]
    gang: u32,
    /// Jobs of each kind in a mixed load
    #[arg(long, default_value_t = 48, value_parser = value_parser!(u32).range(1..))]
    mixed: u32,
    /// Minutes for which the soak repeats the mixed load
    #[arg(long, default_value_t = 30)]
    soak: u64,
    /// Seconds between its rounds
    #[arg(long, default_value_t = 20)]
    soak_pause: u64,
    /// Pods that belong to no job
    #[arg(long, default_value_t = 20_000)]
    foreign_pods: u32,
    /// The kubeconfigs of throwaway clusters with controllers of their own, for `fleet`
    #[arg(long, value_name = "FILES", value_delimiter = ',')]
    workers: Vec<PathBuf>,
    /// The controller's namespace, for the workers' Secrets
    #[arg(long, default_value = "default")]
    namespace: String,
    /// Jobs that wait in every worker
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    offered: u32,
    /// A shell command that stops the controller and waits for its end, for the start-up time
    #[arg(long, requires = "start_command")]
    stop_command: Option<String>,
    /// A shell command that starts the controller in the background and prints its process ids
    #[arg(long, requires = "stop_command")]
    start_command: Option<String>,
    /// Seconds after which a scenario fails
    #[arg(long, default_value_t = 2400)]
    timeout: u64,
    /// Also write the figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scenario {
    /// Throughput, and writes, CPU and memory for each job
    Burst,
    /// From submission until all pods are bound
    Latency,
    /// From one job's end until the next gang is bound
    Handover,
    /// From a pod's failure until a new gang is bound
    Recovery,
    /// Writes when nothing changes
    Idle,
    /// The cost of waiting jobs, and whether they hold up another team or the lease
    Backlog,
    /// From the leader's end until the next has bound a gang. Run it after `backlog`
    Failover,
    /// The start and the restart of a large gang
    Gang,
    /// Plain pods, RayJobs and an array in one queue
    Mixed,
    /// Memory while the mixed load is repeated
    Soak,
    /// Memory and start-up time beside pods that belong to no job
    Neighbours,
    /// Time, writes and memory for jobs that run in other clusters
    Fleet,
}

#[derive(Serialize)]
struct Figure {
    name: String,
    value: f64,
    unit: &'static str,
}

/// What every scenario works with.
struct Bench {
    options: Options,
    cluster: Cluster,
    kubelet: Kubelet,
    controller: Controller,
    /// Starts the name of every object, so that runs do not meet.
    run: String,
    figures: Vec<Figure>,
}

impl Bench {
    fn record(&mut self, name: impl Into<String>, value: f64, unit: &'static str) {
        let name = name.into();
        println!("{name:<78}{value:>11.3} {unit}");
        self.figures.push(Figure { name, value, unit });
    }

    fn record_all(&mut self, counts: Vec<(String, f64)>) {
        counts.into_iter().for_each(|(name, count)| self.record(name, count, ""));
    }

    /// A namespace with a queue that has quota for this many gangs.
    async fn team(&self, name: &str, gangs: u32) -> Result<Team> {
        Team::create(&self.cluster, &self.run, name, gangs, None).await
    }

    async fn play(&mut self, scenario: Scenario) -> Result<()> {
        match scenario {
            Scenario::Burst => speed::burst(self).await,
            Scenario::Latency => speed::latency(self).await,
            Scenario::Handover => speed::handover(self).await,
            Scenario::Recovery => speed::recovery(self).await,
            Scenario::Idle => scale::idle(self).await,
            Scenario::Backlog => scale::backlog(self).await,
            Scenario::Failover => scale::failover(self).await,
            Scenario::Gang => gang::gang(self).await,
            Scenario::Mixed => mixed::mixed(self).await,
            Scenario::Soak => mixed::soak(self).await,
            Scenario::Neighbours => scale::neighbours(self).await,
            Scenario::Fleet => fleet::fleet(self).await,
        }
    }

    async fn play_all(&mut self) -> Result<()> {
        let patience = Duration::from_secs(self.options.timeout);
        objects::create_pool(&self.cluster, &self.run, self.options.slots).await?;
        let warm_up = tokio::time::timeout(Duration::from_secs(90), speed::warm_up(self));
        warm_up.await.context("a first job did not run within 90 s; is the controller up?")??;
        for scenario in self.options.scenarios.clone() {
            let outcome = tokio::time::timeout(patience, self.play(scenario)).await;
            outcome
                .unwrap_or_else(|late| Err(late.into()))
                .with_context(|| format!("scenario {scenario:?}"))?;
            if let Some(path) = &self.options.json {
                std::fs::write(path, serde_json::to_string_pretty(&self.figures)?)?;
            }
        }
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let Some(kubeconfig) = &options.kubeconfig else {
        eprintln!("The cluster benchmark was NOT run: it needs --kubeconfig. See docs/performance.md.");
        return Ok(());
    };
    let cluster = Cluster::connect(kubeconfig).await?;
    let run = format!("bench-{:04x}", fastrand::u16(..));
    let (kubelet, kubelet_loop) = Kubelet::new(cluster.clone(), &run);
    let controller = Controller::new(options.pids.clone())?;
    let mut bench = Bench { options, cluster, kubelet, controller, run, figures: Vec::new() };
    tokio::select! {
        outcome = bench.play_all() => outcome,
        outcome = kubelet_loop => outcome.context("the stand-in kubelet failed"),
    }
}
