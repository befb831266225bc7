//! Scenarios that time jobs on their way through. Each leaves every node free.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::TryStreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, sleep_until};

use crate::Bench;
use crate::objects::{GANG, Team};
use crate::writes::Writes;

pub const RUN_TIME: Duration = Duration::from_secs(1);
/// Longer than Kueue's batching delay.
pub const QUIET: Duration = Duration::from_secs(2);

/// One job that is not measured, so that no figure pays for cold caches.
pub async fn warm_up(bench: &Bench) -> Result<()> {
    let team = bench.team("first", 1).await?;
    team.submit([0]).await?;
    run(bench, &team, 0).await?;
    team.until_succeeded(1).await
}

/// Lets a job run for its time once it is bound, and gives the time when it was bound.
pub async fn run(bench: &Bench, team: &Team, index: u32) -> Result<Instant> {
    run_gang(bench, &team.job(index), GANG).await
}

pub async fn run_gang(bench: &Bench, job: &str, pods: u32) -> Result<Instant> {
    let gang = bench.kubelet.gang(job, pods, 1).await?;
    sleep(RUN_TIME).await;
    bench.kubelet.succeed(&gang).await?;
    Ok(gang.bound_at)
}

pub async fn burst(bench: &mut Bench) -> Result<()> {
    let jobs = bench.options.burst;
    let team = bench.team("burst", bench.options.slots).await?;
    let (writes_before, _) = Writes::settled(&bench.cluster, QUIET).await?;
    let usage_before = bench.controller.usage()?;

    let began = Instant::now();
    let runs = try_join_all((0..jobs).map(|index| run(bench, &team, index)));
    tokio::try_join!(team.submit(0..jobs), runs, team.until_succeeded(jobs))?;
    let seconds = began.elapsed().as_secs_f64();

    let (writes, _) = Writes::settled(&bench.cluster, QUIET).await?;
    bench.record(format!("Burst of {jobs} jobs"), seconds, "s");
    bench.record("Burst throughput", f64::from(jobs) / seconds, "jobs/s");
    if let Some((before, after)) = usage_before.zip(bench.controller.usage()?) {
        bench.record("CPU for a job", (after.cpu_seconds - before.cpu_seconds) / f64::from(jobs), "s");
        bench.record("Peak memory in the burst", after.peak_memory_mib, "MiB");
    }
    bench.record_all(writes.since(&writes_before).figures("Writes for a job", jobs));
    Ok(())
}

pub async fn latency(bench: &mut Bench) -> Result<()> {
    let team = bench.team("latency", 1).await?;
    let mut spans = Vec::new();
    for index in 0..bench.options.samples {
        // Whatever the last job set off has ended by then.
        sleep(QUIET).await;
        let submitted = Instant::now();
        team.submit([index]).await?;
        let gang = bench.kubelet.gang(&team.job(index), GANG, 1).await?;
        spans.push(gang.bound_at - submitted);
        bench.kubelet.succeed(&gang).await?;
        team.until_succeeded(index + 1).await?;
    }
    record_spread(bench, "Submitted to all pods bound", spans);
    Ok(())
}

pub async fn handover(bench: &mut Bench) -> Result<()> {
    let jobs = bench.options.samples + 1;
    let team = bench.team("handover", 1).await?;
    team.submit(0..jobs).await?;
    let names: Vec<_> = (0..jobs).map(|index| team.job(index)).collect();
    let mut gangs: FuturesUnordered<_> = names.iter().map(|name| bench.kubelet.gang(name, GANG, 1)).collect();
    let (mut spans, mut ended) = (Vec::new(), None);
    while let Some(gang) = gangs.try_next().await? {
        spans.extend(ended.map(|ended| gang.bound_at - ended));
        sleep(QUIET).await;
        ended = Some(bench.kubelet.succeed(&gang).await?);
    }
    drop(gangs);
    team.until_succeeded(jobs).await?;
    record_spread(bench, "One job ends to the next gang bound", spans);
    Ok(())
}

pub async fn recovery(bench: &mut Bench) -> Result<()> {
    let jobs = bench.options.samples.min(bench.options.slots);
    let team = bench.team("recovery", jobs).await?;
    team.submit(0..jobs).await?;
    team.until_ready(jobs).await?;
    sleep(QUIET).await;

    let (began, gap) = (Instant::now(), Duration::from_secs(bench.options.failure_spread) / jobs);
    let fail_one = async |index: u32| {
        let (kubelet, job) = (&bench.kubelet, team.job(index));
        let first = kubelet.gang(&job, GANG, 1).await?;
        sleep_until((began + gap * index).into()).await;
        let failed = kubelet.fail(&first).await?;
        let second = kubelet.gang(&job, GANG, 2).await?;
        anyhow::Ok((second.bound_at - failed, second))
    };
    let (spans, gangs): (Vec<_>, Vec<_>) = try_join_all((0..jobs).map(fail_one)).await?.into_iter().unzip();
    try_join_all(gangs.iter().map(|gang| bench.kubelet.succeed(gang))).await?;
    team.until_succeeded(jobs).await?;
    record_spread(bench, "Pod fails to new gang bound", spans);
    Ok(())
}

pub fn record_spread(bench: &mut Bench, name: &str, mut spans: Vec<Duration>) {
    spans.sort();
    bench.record(format!("{name}, median"), spans[spans.len() / 2].as_secs_f64(), "s");
    bench.record(format!("{name}, longest"), spans[spans.len() - 1].as_secs_f64(), "s");
}
