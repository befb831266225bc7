//! What it costs a manager to send jobs to other clusters, and what each further worker adds.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::{select_ok, try_join_all};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::Bench;
use crate::api::Cluster;
use crate::kubelet::Kubelet;
use crate::objects::{self, GANG, KUEUE, Team};
use crate::scale::LONG_QUIET;
use crate::speed::{QUIET, record_spread};
use crate::writes::Writes;

struct Worker {
    /// Of its MultiKueueCluster and its Secret.
    name: String,
    kubeconfig: String,
    cluster: Cluster,
    kubelet: Kubelet,
}

pub async fn fleet(bench: &mut Bench) -> Result<()> {
    ensure!(bench.options.workers.len() > 1, "it needs two or more --workers");
    let (mut workers, mut kubelets) = (Vec::new(), Vec::new());
    for (index, file) in bench.options.workers.iter().enumerate() {
        let cluster = Cluster::connect(file).await?;
        objects::create_pool(&cluster, &bench.run, 1).await?;
        let (kubelet, work) = Kubelet::new(cluster.clone(), &bench.run);
        workers.push(Worker {
            name: format!("{}-{index}", bench.run),
            kubeconfig: read(file)?,
            cluster,
            kubelet,
        });
        kubelets.push(work);
    }
    tokio::select! {
        outcome = measure(bench, &workers) => outcome,
        outcome = try_join_all(kubelets) => outcome.map(drop).context("a stand-in kubelet failed"),
    }
}

fn read(file: &Path) -> Result<String> {
    std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}

async fn measure(bench: &mut Bench, workers: &[Worker]) -> Result<()> {
    for (index, worker) in workers.iter().enumerate() {
        let before = memory(bench)?;
        connect(bench, worker).await?;
        record_growth(bench, &format!("Worker {}: memory for its connection", index + 1), before)?;
        dispatch(bench, &workers[..=index]).await?;
    }
    offer(bench, workers).await
}

async fn connect(bench: &Bench, worker: &Worker) -> Result<()> {
    let metadata = json!({"name": worker.name, "namespace": bench.options.namespace});
    let data = json!({"kubeconfig": worker.kubeconfig});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
    bench.cluster.create(&secret).await?;
    let source =
        json!({"clusterSource": {"kubeConfig": {"locationType": "Secret", "location": worker.name}}});
    bench.cluster.create(&object("MultiKueueCluster", &worker.name, source)).await?;
    sleep(LONG_QUIET).await;
    Ok(())
}

/// One job at a time, for which every worker has room.
async fn dispatch(bench: &mut Bench, workers: &[Worker]) -> Result<()> {
    let (name, jobs) = (format!("fleet{}", workers.len()), bench.options.samples);
    try_join_all(workers.iter().map(|it| Team::create(&it.cluster, &bench.run, &name, 1, None))).await?;
    let team = dispatching_team(bench, &name, 1, workers).await?;
    let before = writes(bench, workers).await?;
    let mut spans = Vec::new();
    for index in 0..jobs {
        sleep(QUIET).await;
        let (submitted, job) = (Instant::now(), team.job(index));
        team.submit([index]).await?;
        let gangs = workers.iter().map(|it| {
            Box::pin(async { it.kubelet.gang(&job, GANG, 1).await.map(|gang| (gang, &it.kubelet)) })
        });
        let ((gang, kubelet), _) = select_ok(gangs).await?;
        spans.push(gang.bound_at - submitted);
        sleep(Duration::from_secs(1)).await;
        kubelet.succeed(&gang).await?;
        team.until_succeeded(index + 1).await?;
    }
    let title = format!("Workers: {}", workers.len());
    record_spread(bench, &format!("{title}; submitted to all pods bound"), spans);
    record_writes(bench, &format!("{title}; writes for a job"), workers, &before, jobs).await
}

/// Jobs that hold quota in the manager and wait in the workers, which join one by one.
async fn offer(bench: &mut Bench, workers: &[Worker]) -> Result<()> {
    let jobs = bench.options.offered;
    let theirs = workers.iter().map(|it| Team::create(&it.cluster, &bench.run, "offers", 0, None));
    let theirs = try_join_all(theirs).await?;
    let team = dispatching_team(bench, "offers", jobs, &workers[..1]).await?;
    team.submit(0..jobs).await?;
    theirs[0].until_queued(jobs).await?;
    for (index, joining) in theirs.iter().enumerate().skip(1) {
        let (writes_before, memory_before) = (writes(bench, workers).await?, memory(bench)?);
        let path = format!("/apis/{KUEUE}/multikueueconfigs/{}-offers", bench.run);
        bench
            .cluster
            .write("PATCH", "multikueueconfigs", &path, &json!({"spec": members(&workers[..=index])}))
            .await?;
        joining.until_queued(jobs).await?;
        let title = format!("Worker {} is offered {jobs} jobs", index + 1);
        record_writes(bench, &format!("{title}: writes for each"), workers, &writes_before, jobs).await?;
        record_growth(bench, &format!("{title}: memory"), memory_before)?;
    }
    Ok(())
}

async fn dispatching_team(bench: &Bench, team: &str, gangs: u32, workers: &[Worker]) -> Result<Team> {
    let name = format!("{}-{team}", bench.run);
    let parameters = json!({"apiGroup": "kueue.x-k8s.io", "kind": "MultiKueueConfig", "name": name});
    let check = json!({"controllerName": "kueue.x-k8s.io/multikueue", "parameters": parameters});
    bench.cluster.create(&object("MultiKueueConfig", &name, members(workers))).await?;
    bench.cluster.create(&object("AdmissionCheck", &name, check)).await?;
    Team::create(&bench.cluster, &bench.run, team, gangs, Some(&name)).await
}

fn members(workers: &[Worker]) -> Value {
    json!({"clusters": Vec::from_iter(workers.iter().map(|it| &it.name))})
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": KUEUE, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// The manager's, and then each worker's.
async fn writes(bench: &Bench, workers: &[Worker]) -> Result<Vec<Writes>> {
    let clusters = [&bench.cluster].into_iter().chain(workers.iter().map(|it| &it.cluster));
    let settled = try_join_all(clusters.map(|it| Writes::settled(it, LONG_QUIET))).await?;
    Ok(settled.into_iter().map(|(writes, _)| writes).collect())
}

async fn record_writes(
    bench: &mut Bench,
    title: &str,
    workers: &[Worker],
    before: &[Writes],
    jobs: u32,
) -> Result<()> {
    let after = writes(bench, workers).await?;
    let each = Vec::from_iter(after.iter().zip(before).map(|(after, before)| after.since(before).each(jobs)));
    bench.record(format!("{title}, in the manager"), each[0], "");
    bench.record(format!("{title}, in all workers"), each[1..].iter().sum(), "");
    Ok(())
}

fn memory(bench: &Bench) -> Result<Option<f64>> {
    Ok(bench.controller.usage()?.map(|usage| usage.memory_mib))
}

fn record_growth(bench: &mut Bench, name: &str, before: Option<f64>) -> Result<()> {
    if let Some((before, after)) = before.zip(memory(bench)?) {
        bench.record(name, after - before, "MiB");
    }
    Ok(())
}
