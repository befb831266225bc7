//! Scenarios that measure what jobs and pods cost by being there.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use kube::ResourceExt;
use tokio::time::sleep;

use crate::api::Cluster;
use crate::controller::{self, Controller};
use crate::objects::{GANG, Team};
use crate::speed::{self, QUIET};
use crate::writes::Writes;
use crate::{Bench, objects};

/// Reading the API server's metrics costs it CPU, so a long wait reads them less often.
pub const LONG_QUIET: Duration = Duration::from_secs(6);

/// One job runs and two wait.
pub async fn idle(bench: &mut Bench) -> Result<()> {
    let team = bench.team("idle", 1).await?;
    team.submit([0]).await?;
    team.until_ready(1).await?;
    team.submit(1..3).await?;
    let (before, _) = Writes::settled(&bench.cluster, LONG_QUIET).await?;
    sleep(Duration::from_secs(bench.options.idle)).await;
    let writes = Writes::so_far(&bench.cluster).await?.since(&before);
    bench.record_all(writes.figures(&format!("Writes in {} s when nothing changes", bench.options.idle), 1));
    futures::future::try_join_all((0..3).map(|index| speed::run(bench, &team, index))).await?;
    team.until_succeeded(3).await
}

/// One job holds the busy team's whole quota, and still does afterwards.
pub async fn backlog(bench: &mut Bench) -> Result<()> {
    let jobs = bench.options.waiting;
    let (busy, other) = (bench.team("busy", 1).await?, bench.team("other", 1).await?);
    busy.submit([0]).await?;
    busy.until_ready(1).await?;
    let (before, _) = Writes::settled(&bench.cluster, QUIET).await?;

    let began = Instant::now();
    let flood = async {
        // The other team comes when the controller is furthest behind, and submissions still arrive.
        let most = jobs - jobs / 10;
        busy.submit(1..=most).await?;
        let single = async {
            let submitted = Instant::now();
            other.submit([0]).await?;
            Ok(bench.kubelet.gang(&other.job(0), GANG, 1).await?.bound_at - submitted)
        };
        let rest = async { busy.submit(most + 1..=jobs).await.map(|()| began.elapsed()) };
        let (single, submitting) = tokio::try_join!(single, rest)?;
        anyhow::Ok((single, submitting, Writes::settled(&bench.cluster, LONG_QUIET).await?))
    };
    let mut longest_gap = None;
    let (single, submitting, (after, last_write)) = tokio::select! {
        outcome = flood => outcome?,
        outcome = watch_leases(&bench.cluster, &mut longest_gap) => return outcome.context("the lease watch ended"),
    };
    let usage = bench.controller.usage()?;
    // A controller that ignored the jobs would have the best figures.
    let queued = tokio::time::timeout(Duration::from_secs(120), busy.until_queued(jobs + 1));
    queued.await.context("writes stopped before every job had a Workload and said why it waits")??;

    let name = format!("{jobs} jobs waiting");
    bench.record(format!("{name}: time to submit"), submitting.as_secs_f64(), "s");
    bench.record(format!("{name}: time until writes stop"), (last_write - began).as_secs_f64(), "s");
    bench.record(format!("{name}: another team's job, submitted to bound"), single.as_secs_f64(), "s");
    match longest_gap {
        Some(gap) => {
            bench.record(format!("{name}: longest time between lease renewals"), gap.as_secs_f64(), "s")
        }
        None => {
            eprintln!("No lease outside the kube-* namespaces was renewed, so the lease is not measured.")
        }
    }
    if let Some(usage) = usage {
        bench.record(format!("{name}: memory"), usage.memory_mib, "MiB");
        bench.record(format!("{name}: peak memory"), usage.peak_memory_mib, "MiB");
    }
    bench.record_all(after.since(&before).figures(&format!("{name}: writes for each"), jobs));
    Ok(())
}

/// Keeps the longest time between two versions of any lease that is not Kubernetes' own.
async fn watch_leases(cluster: &Cluster, longest_gap: &mut Option<Duration>) -> Result<()> {
    let mut versions = cluster.watch("coordination.k8s.io/v1", "Lease", None, "");
    let mut renewed = HashMap::new();
    while let Some(lease) = versions.try_next().await? {
        if lease.namespace().is_some_and(|namespace| !namespace.starts_with("kube-")) {
            let earlier = renewed.insert(lease.uid(), Instant::now());
            *longest_gap = (*longest_gap).max(earlier.map(|earlier| earlier.elapsed()));
        }
    }
    anyhow::bail!("the API server closed it")
}

pub async fn neighbours(bench: &mut Bench) -> Result<()> {
    let pods = bench.options.foreign_pods;
    let name = format!("Beside {pods} foreign pods");
    let team = bench.team("neighbour", 1).await?;
    objects::create_foreign_pods(&bench.cluster, &bench.run, pods).await?;
    sleep(QUIET).await;
    if let Some(usage) = bench.controller.usage()? {
        bench.record(format!("{name}: memory"), usage.memory_mib, "MiB");
    }

    if bench.options.stop_command.is_none() {
        eprintln!("--stop-command and --start-command were not given, so start-up is not measured.");
        return Ok(());
    }
    restart(bench, &team, &name).await
}

/// The new process has nothing cached, and neither has a standby of the jobs.
pub async fn failover(bench: &mut Bench) -> Result<()> {
    let team = bench.team(&format!("next{}", bench.figures.len()), 1).await?;
    let (before, _) = Writes::settled(&bench.cluster, QUIET).await?;
    restart(bench, &team, "A new leader").await?;
    let (after, _) = Writes::settled(&bench.cluster, LONG_QUIET).await?;
    bench.record_all(after.since(&before).figures("A new leader: writes, with those for that job", 1));
    Ok(())
}

async fn restart(bench: &mut Bench, team: &Team, name: &str) -> Result<()> {
    let commands = bench.options.stop_command.as_ref().zip(bench.options.start_command.as_ref());
    let (stop, start) = commands.context("it needs --stop-command and --start-command")?;
    controller::shell(stop).await?;
    let began = Instant::now();
    bench.controller = Controller::start(start).await?;
    // Submissions are refused until the webhooks are back.
    while let Err(refusal) = team.submit([0]).await {
        if began.elapsed() > Duration::from_secs(120) {
            return Err(refusal);
        }
        sleep(Duration::from_millis(100)).await;
    }
    let bound_at = speed::run(bench, team, 0).await?;
    bench.record(format!("{name}: start-up to a first gang bound"), (bound_at - began).as_secs_f64(), "s");
    if let Some(usage) = bench.controller.usage()? {
        bench.record(format!("{name}: peak memory since start-up"), usage.peak_memory_mib, "MiB");
    }
    Ok(())
}
