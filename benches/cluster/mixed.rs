//! Plain pods, RayJobs and an array in one queue: once, or round after round to see that memory stays flat.
//!
//! The benchmark plays KubeRay, against a CRD with no schema.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{TryStreamExt, future};
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::Bench;
use crate::objects::{GANG, Team};
use crate::speed::{QUIET, RUN_TIME, run_gang};
use crate::writes::Writes;

const RAY: &str = "ray.io/v1";
/// The soak reports its memory this often.
const REPORT_SECONDS: u64 = 300;

pub async fn mixed(bench: &mut Bench) -> Result<()> {
    let (each, team) = (bench.options.mixed, prepare(bench, "mixed").await?);
    let (writes_before, _) = Writes::settled(&bench.cluster, QUIET).await?;
    let (usage_before, began) = (bench.controller.usage()?, Instant::now());
    round(bench, &team, 0).await?;
    let name = format!("{each} each of pods, RayJobs and array members");
    bench.record(format!("{name}: all succeed"), began.elapsed().as_secs_f64(), "s");
    let (writes, _) = Writes::settled(&bench.cluster, QUIET).await?;
    if let Some((before, after)) = usage_before.zip(bench.controller.usage()?) {
        let cpu = (after.cpu_seconds - before.cpu_seconds) / f64::from(3 * each);
        bench.record(format!("{name}: CPU for a job"), cpu, "s");
        bench.record(format!("{name}: peak memory"), after.peak_memory_mib, "MiB");
    }
    bench.record_all(writes.since(&writes_before).figures(&format!("{name}: writes for a job"), 3 * each));
    Ok(())
}

pub async fn soak(bench: &mut Bench) -> Result<()> {
    let (team, began) = (prepare(bench, "soak").await?, Instant::now());
    let mut samples = Vec::new();
    while began.elapsed() < Duration::from_secs(60 * bench.options.soak) {
        round(bench, &team, samples.len() as u32).await?;
        for kind in
            ["apis/workload.codeflare.dev/v1beta2/appwrappers", "apis/ray.io/v1/rayjobs", "api/v1/pods"]
        {
            let (root, plural) = kind.rsplit_once('/').context("a path has a slash")?;
            let path = format!("/{root}/namespaces/{}/{plural}", team.name);
            bench.cluster.write("DELETE", plural, &path, &json!({})).await?;
        }
        sleep(Duration::from_secs(bench.options.soak_pause)).await;
        let usage = bench.controller.usage()?.context("the soak needs --pids")?;
        samples.push((began.elapsed(), usage.memory_mib));
    }
    bench.record("Soak: jobs", samples.len() as f64 * f64::from(3 * bench.options.mixed), "");
    for window in samples.chunk_by(|a, b| a.0.as_secs() / REPORT_SECONDS == b.0.as_secs() / REPORT_SECONDS) {
        let (at, memory) = window[window.len() - 1];
        bench.record(format!("Soak: memory after {} minutes", (at.as_secs() + 30) / 60), memory, "MiB");
    }
    Ok(())
}

async fn prepare(bench: &Bench, team: &str) -> Result<Team> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "rayjobs.ray.io"},
        "spec": {"group": "ray.io", "scope": "Namespaced", "names": {"kind": "RayJob", "plural": "rayjobs"}, "versions": [version]},
    });
    match bench.cluster.create(&definition).await {
        Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 409) => {
        }
        other => other?,
    }
    sleep(QUIET).await;
    bench.team(team, bench.options.slots).await
}

async fn round(bench: &Bench, team: &Team, number: u32) -> Result<()> {
    let (stem, each) = (team.job(number), bench.options.mixed);
    let names = |kind: &str| (0..each).map(|index| format!("{stem}-{kind}-{index}")).collect::<Vec<_>>();
    let (pods, rays, members) = (names("pod"), names("ray"), names("array"));
    let mut array = team.wrapper(&format!("{stem}-array"), GANG);
    array["metadata"]["annotations"]["muster.dev/array"] = format!("0-{}", each - 1).into();
    let singles = pods.iter().zip(&rays).flat_map(|(pod, ray)| [queued_pod(team, pod), ray_job(team, ray)]);
    tokio::try_join!(
        bench.cluster.create_all([array].into_iter().chain(singles)),
        try_join_all(pods.iter().map(|pod| run_gang(bench, pod, 1))),
        try_join_all(members.iter().map(|member| run_gang(bench, member, GANG))),
        play_kuberay(bench, team, &rays),
        team.until_array_succeeded(),
    )?;
    Ok(())
}

fn queued_pod(team: &Team, name: &str) -> Value {
    let mut pod = team.template(name);
    pod["spec"]["restartPolicy"] = "Never".into();
    json_patch::merge(&mut pod, &team.queued("v1", "Pod", name));
    pod
}

fn ray_job(team: &Team, name: &str) -> Value {
    let workers = json!({"groupName": "workers", "replicas": 1, "template": team.template(name)});
    let cluster = json!({"headGroupSpec": {"template": team.template(name)}, "workerGroupSpecs": [workers]});
    let mut job = team.queued(RAY, "RayJob", name);
    job["spec"] =
        json!({"submissionMode": "HTTPMode", "shutdownAfterJobFinishes": true, "rayClusterSpec": cluster});
    job
}

/// Makes the pods of each job once it is started. When they have run, it ends the job and deletes them.
async fn play_kuberay(bench: &Bench, team: &Team, names: &[String]) -> Result<()> {
    let mut waiting: Vec<_> = names.iter().collect();
    let started = bench.cluster.watch(RAY, "RayJob", Some(&team.name), "").try_filter(move |job| {
        let at =
            waiting.iter().position(|name| **name == job.name_any() && job.data["spec"]["suspend"] == false);
        future::ready(at.map(|at| waiting.swap_remove(at)).is_some())
    });
    let operate = async |job: kube::api::DynamicObject| {
        let (name, spec) = (job.name_any(), &job.data["spec"]["rayClusterSpec"]);
        let owner =
            json!({"apiVersion": RAY, "kind": "RayJob", "name": name, "uid": job.uid(), "controller": true});
        let groups = [("head", &spec["headGroupSpec"]), ("worker", &spec["workerGroupSpecs"][0])];
        let pods = groups.map(|(role, group)| {
            let metadata =
                json!({"name": format!("{name}-{role}"), "namespace": team.name, "ownerReferences": [owner]});
            let mut pod = group["template"].clone();
            json_patch::merge(&mut pod, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}));
            pod
        });
        bench.cluster.create_all(pods.into_iter()).await?;
        let gang = bench.kubelet.gang(&name, 2, 1).await?;
        sleep(RUN_TIME).await;
        let path = format!("/apis/{RAY}/namespaces/{}/rayjobs/{name}/status", team.name);
        let status = json!({"status": {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}});
        bench.cluster.write("PATCH", "rayjobs/status", &path, &status).await?;
        bench.kubelet.remove(&gang).await
    };
    futures::StreamExt::take(started, names.len()).try_for_each_concurrent(None, operate).await
}
