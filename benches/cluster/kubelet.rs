//! Plays the kubelets of the benchmark's nodes, and notes when each pod was bound.
//!
//! A bound pod runs at once and stops at once when it is deleted. It ends only when a scenario says so.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};

use crate::api::Cluster;
use crate::objects::{JOB_LABEL, RUN_LABEL};

/// Requests at once, each of which takes a connection.
const IN_FLIGHT: usize = 64;

#[derive(Clone)]
struct BoundPod {
    path: String,
    uid: String,
    bound_at: Instant,
    has_started: bool,
}

/// By job, in the order of binding, and so one attempt after another.
type Pods = HashMap<String, Vec<BoundPod>>;

/// The pods of one attempt of a job, all of which have started.
pub struct Gang {
    pods: Vec<BoundPod>,
    /// When the benchmark saw the first of them bound, and the last.
    pub began_at: Instant,
    pub bound_at: Instant,
}

pub struct Kubelet {
    cluster: Cluster,
    pods: watch::Receiver<Pods>,
}

impl Kubelet {
    /// The future does the kubelets' work, and ends only if that fails.
    pub fn new(cluster: Cluster, run: &str) -> (Self, impl Future<Output = Result<()>> + use<>) {
        let (sender, pods) = watch::channel(Pods::new());
        let versions = cluster.watch("v1", "Pod", None, &format!("{RUN_LABEL}={run}"));
        let kubelet = Self { cluster: cluster.clone(), pods };
        let work = async move {
            let mut removed = HashSet::new();
            let (cluster, turns) = (&cluster, &Semaphore::new(IN_FLIGHT));
            let tend = |pod: DynamicObject| {
                let bound = BoundPod::of(&pod);
                let is_new = bound.as_ref().is_some_and(|bound| note(&sender, &pod, bound));
                // With no grace left, the API server is already removing it.
                let must_go =
                    pod.metadata.deletion_grace_period_seconds > Some(0) && removed.insert(pod.uid());
                async move {
                    let Some(bound) = bound.filter(|_| must_go || is_new) else { return Ok(()) };
                    let _turn = turns.acquire().await?;
                    if must_go { remove(cluster, bound).await } else { start(cluster, bound, pod).await }
                }
            };
            versions.try_for_each_concurrent(None, tend).await
        };
        (kubelet, work)
    }

    /// Waits for an attempt of a job, counted from 1.
    pub async fn gang(&self, job: &str, size: u32, attempt: usize) -> Result<Gang> {
        let find = |pods: &Pods| {
            let pods = pods.get(job)?.chunks_exact(size as usize).nth(attempt - 1)?;
            let (began_at, bound_at) = (pods.first()?.bound_at, pods.last()?.bound_at);
            pods.iter().all(|pod| pod.has_started).then(|| Gang { pods: pods.to_vec(), began_at, bound_at })
        };
        let mut pods = self.pods.clone();
        loop {
            if let Some(gang) = find(&pods.borrow_and_update()) {
                return Ok(gang);
            }
            pods.changed().await?;
        }
    }

    /// Every pod exits with code 0. Gives the time when the API server had stored that.
    pub async fn succeed(&self, gang: &Gang) -> Result<Instant> {
        let exits = stream::iter(&gang.pods).map(Ok);
        exits.try_for_each_concurrent(IN_FLIGHT, |pod| exit(&self.cluster, pod, 0)).await?;
        Ok(Instant::now())
    }

    pub async fn remove(&self, gang: &Gang) -> Result<()> {
        try_join_all(gang.pods.iter().map(|pod| remove(&self.cluster, pod.clone()))).await.map(drop)
    }

    /// One worker exits with code 1.
    pub async fn fail(&self, gang: &Gang) -> Result<Instant> {
        let worker = gang.pods.iter().filter(|pod| pod.path.ends_with("-worker-0"));
        try_join_all(worker.map(|pod| exit(&self.cluster, pod, 1))).await?;
        Ok(Instant::now())
    }
}

impl BoundPod {
    fn of(pod: &DynamicObject) -> Option<Self> {
        pod.data["spec"].get("nodeName")?;
        Some(Self {
            path: format!("/api/v1/namespaces/{}/pods/{}", pod.namespace()?, pod.name_any()),
            uid: pod.uid()?,
            bound_at: Instant::now(),
            has_started: pod.data["status"]["phase"] != "Pending",
        })
    }
}

/// Whether the pod is new.
fn note(sender: &watch::Sender<Pods>, pod: &DynamicObject, bound: &BoundPod) -> bool {
    // The members of an array share a template.
    let [own, shared] = ["training.kubeflow.org/job-name", JOB_LABEL].map(|key| pod.labels().get(key));
    let job = own.or(shared).cloned().unwrap_or_default();
    let mut is_new = false;
    sender.send_modify(|pods| {
        let pods = pods.entry(job).or_default();
        match pods.iter_mut().find(|known| known.uid == bound.uid) {
            Some(known) => known.has_started = bound.has_started,
            None => {
                pods.push(bound.clone());
                is_new = true;
            }
        }
    });
    is_new
}

async fn start(cluster: &Cluster, pod: BoundPod, object: DynamicObject) -> Result<()> {
    let init = object.data["spec"]["initContainers"].as_array().into_iter().flatten();
    let done = |spec: &Value| container(spec["name"].as_str().unwrap_or_default(), terminated(0));
    let status = json!({
        "phase": "Running",
        "startTime": now(),
        "conditions": conditions("True"),
        "initContainerStatuses": init.map(done).collect::<Vec<_>>(),
        "containerStatuses": [container("pytorch", json!({"running": {"startedAt": now()}}))],
    });
    report(cluster, &pod, status).await
}

async fn exit(cluster: &Cluster, pod: &BoundPod, code: i32) -> Result<()> {
    let status = json!({
        "phase": if code == 0 { "Succeeded" } else { "Failed" },
        "conditions": conditions("False"),
        "containerStatuses": [container("pytorch", terminated(code))],
    });
    report(cluster, pod, status).await
}

async fn report(cluster: &Cluster, pod: &BoundPod, status: Value) -> Result<()> {
    let patch = json!({"metadata": {"uid": pod.uid}, "status": status});
    unless_gone(cluster.write("PATCH", "pods/status", &format!("{}/status", pod.path), &patch).await)
}

async fn remove(cluster: &Cluster, pod: BoundPod) -> Result<()> {
    let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}});
    unless_gone(cluster.write("DELETE", "pods", &pod.path, &options).await)
}

fn unless_gone(outcome: kube::Result<()>) -> Result<()> {
    match outcome {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        other => Ok(other?),
    }
}

fn conditions(ready: &str) -> Value {
    let all =
        [("PodScheduled", "True"), ("Initialized", "True"), ("ContainersReady", ready), ("Ready", ready)];
    all.map(|(kind, status)| json!({"type": kind, "status": status, "lastTransitionTime": now()})).into()
}

fn container(name: &str, state: Value) -> Value {
    let ready = state.get("running").is_some();
    json!({"name": name, "image": "stand-in", "imageID": "", "ready": ready, "restartCount": 0, "state": state})
}

fn terminated(code: i32) -> Value {
    let reason = if code == 0 { "Completed" } else { "Error" };
    json!({"terminated": {"exitCode": code, "reason": reason, "finishedAt": now()}})
}

fn now() -> String {
    Timestamp::now().strftime("%FT%TZ").to_string()
}
