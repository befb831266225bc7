//! What the benchmark creates: nodes, queues, jobs and other people's pods.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, bail};
use futures::TryStreamExt;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::api::Cluster;

/// The pods of a job. Each takes a whole node.
pub const GANG: u32 = 4;
pub const JOB_LABEL: &str = "bench.muster.dev/job";
pub const RUN_LABEL: &str = "bench.muster.dev/run";
const GPUS_PER_POD: u32 = 8;
const FOREIGN_PODS_PER_NODE: u32 = 100;
pub const KUEUE: &str = "kueue.x-k8s.io/v1beta2";
const WRAPPER: &str = "workload.codeflare.dev/v1beta2";

/// Nodes for so many gangs, and the flavor that selects them.
pub async fn create_pool(cluster: &Cluster, run: &str, gangs: u32) -> Result<()> {
    grow_pool(cluster, run, 0..gangs).await?;
    let spec = json!({"nodeLabels": {RUN_LABEL: format!("{run}-gpu")}});
    cluster
        .create(
            &json!({"apiVersion": KUEUE, "kind": "ResourceFlavor", "metadata": {"name": run}, "spec": spec}),
        )
        .await
}

pub async fn grow_pool(cluster: &Cluster, run: &str, gangs: Range<u32>) -> Result<()> {
    create_nodes(cluster, &format!("{run}-gpu"), gangs.start * GANG..gangs.end * GANG, GPUS_PER_POD).await
}

async fn create_nodes(cluster: &Cluster, pool: &str, numbers: Range<u32>, gpus: u32) -> Result<()> {
    let room = json!({"cpu": "96", "memory": "1Ti", "pods": "110", "nvidia.com/gpu": gpus.to_string()});
    for name in numbers.map(|index| format!("{pool}-{index}")) {
        let node = json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, RUN_LABEL: pool}},
            "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        cluster.create(&node).await?;
        // The API server may taint a new node as not ready, and nothing here would take that off.
        cluster
            .write("PATCH", "nodes", &format!("/api/v1/nodes/{name}"), &json!({"spec": {"taints": null}}))
            .await?;
    }
    Ok(())
}

async fn create_namespace(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await
}

/// Pods like a web service's, bound to nodes of their own.
pub async fn create_foreign_pods(cluster: &Cluster, run: &str, count: u32) -> Result<()> {
    let name = format!("{run}-web");
    create_nodes(cluster, &name, 0..count.div_ceil(FOREIGN_PODS_PER_NODE), 0).await?;
    create_namespace(cluster, &name).await?;
    let pod = |index: u32| {
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": format!("web-{index}"), "namespace": name, "labels": {"app": "web", "tier": "front"}},
            "spec": {
                "nodeName": format!("{name}-{}", index / FOREIGN_PODS_PER_NODE),
                "containers": [{
                    "name": "web", "image": "example.com/web:1", "ports": [{"containerPort": 8080}], "env": settings(),
                    "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
                    "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
                }],
            },
        })
    };
    cluster.create_all((0..count).map(pod)).await
}

fn settings() -> Vec<Value> {
    (0..6).map(|index| json!({"name": format!("SETTING_{index}"), "value": "an ordinary value"})).collect()
}

/// A namespace, a LocalQueue and a ClusterQueue, all of one name.
pub struct Team {
    cluster: Cluster,
    run: String,
    pub name: String,
}

impl Team {
    /// Returns once the controller has called the queue active.
    pub async fn create(
        cluster: &Cluster,
        run: &str,
        team: &str,
        gangs: u32,
        check: Option<&str>,
    ) -> Result<Self> {
        let name = format!("{run}-{team}");
        let quota = [
            ("cpu", 1_000_000),
            ("memory", 1_u64 << 50),
            ("nvidia.com/gpu", (gangs * GANG * GPUS_PER_POD).into()),
        ];
        let group = json!({
            "coveredResources": quota.map(|(resource, _)| resource),
            "flavors": [{"name": run, "resources": quota.map(|(name, most)| json!({"name": name, "nominalQuota": most.to_string()}))}],
        });
        create_namespace(cluster, &name).await?;
        let checks = check.map(|name| json!({"admissionChecks": [{"name": name}]}));
        let spec =
            json!({"namespaceSelector": {}, "resourceGroups": [group], "admissionChecksStrategy": checks});
        cluster.create(&json!({"apiVersion": KUEUE, "kind": "ClusterQueue", "metadata": {"name": name}, "spec": spec})).await?;
        let (metadata, spec) = (json!({"name": name, "namespace": name}), json!({"clusterQueue": name}));
        cluster
            .create(&json!({"apiVersion": KUEUE, "kind": "LocalQueue", "metadata": metadata, "spec": spec}))
            .await?;
        let team = Self { cluster: cluster.clone(), run: run.into(), name };
        team.until(KUEUE, "LocalQueue", 1, |status| holds(status, "Active")).await?;
        Ok(team)
    }

    /// The name of its nth job. No two teams have a job of the same name.
    pub fn job(&self, index: u32) -> String {
        format!("{}-{index}", self.name)
    }

    pub async fn submit(&self, indexes: impl IntoIterator<Item = u32>) -> Result<()> {
        self.cluster.create_all(indexes.into_iter().map(|index| self.wrapper(&self.job(index), GANG))).await
    }

    pub async fn until_succeeded(&self, jobs: u32) -> Result<()> {
        self.until(WRAPPER, "AppWrapper", jobs, |status| status["phase"] == "Succeeded").await
    }

    pub async fn until_ready(&self, jobs: u32) -> Result<()> {
        self.until(WRAPPER, "AppWrapper", jobs, |status| holds(status, "PodsReady")).await
    }

    pub async fn until_array_succeeded(&self) -> Result<()> {
        let is_done = |status: &Value| status["phase"] == "Succeeded" && status["array"].is_object();
        self.until(WRAPPER, "AppWrapper", 1, is_done).await
    }

    /// Until so many jobs have a Workload, and say on that or on themselves why they wait.
    pub async fn until_queued(&self, jobs: u32) -> Result<()> {
        self.until(KUEUE, "Workload", jobs, |_| true).await?;
        let is_told = |status: &Value| condition(status, "QuotaReserved").is_some();
        tokio::select! {
            outcome = self.until(KUEUE, "Workload", jobs, is_told) => outcome,
            outcome = self.until(WRAPPER, "AppWrapper", jobs, is_told) => outcome,
        }
    }

    async fn until(
        &self,
        version: &str,
        kind: &str,
        count: u32,
        wanted: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        let mut versions = self.cluster.watch(version, kind, Some(&self.name), "");
        let mut found = HashSet::new();
        while found.len() < count as usize {
            let Some(object) = versions.try_next().await? else { bail!("the watch of {kind} ended") };
            let status = &object.data["status"];
            if status["phase"] == "Failed" {
                bail!("{kind} {} failed: {status}", object.name_any());
            } else if wanted(status) {
                found.insert(object.name_any());
            }
        }
        Ok(())
    }

    /// An object in its queue.
    pub fn queued(&self, api_version: &str, kind: &str, name: &str) -> Value {
        let labels = json!({"kueue.x-k8s.io/queue-name": self.name});
        let metadata = json!({"name": name, "namespace": self.name, "labels": labels});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
    }

    /// Of a pod that takes a whole node.
    pub fn template(&self, job: &str) -> Value {
        let room = json!({"cpu": "8", "memory": "64Gi", "nvidia.com/gpu": GPUS_PER_POD});
        let script = "torchrun --nnodes=${WORLD_SIZE} --node_rank=${RANK} --nproc_per_node=8 train.py";
        json!({
            "metadata": {"labels": {RUN_LABEL: self.run, JOB_LABEL: job}},
            "spec": {
                "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
                "containers": [{
                    "name": "pytorch", "image": "example.com/train:1", "command": ["sh", "-c", script], "env": settings(),
                    "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
                    "resources": {"requests": room, "limits": room},
                }],
            },
        })
    }

    /// An AppWrapper around a PyTorchJob, which restarts with no grace or pause.
    pub fn wrapper(&self, job: &str, pods: u32) -> Value {
        let role = |replicas: u32| json!({"replicas": replicas, "restartPolicy": "Never", "template": self.template(job)});
        let mut wrapper = self.queued(WRAPPER, "AppWrapper", job);
        wrapper["metadata"]["annotations"] = json!({
            "workload.codeflare.dev.appwrapper/failureGracePeriodDuration": "0s",
            "workload.codeflare.dev.appwrapper/retryPausePeriodDuration": "0s",
        });
        wrapper["spec"] = json!({"components": [{"template": {
            "apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": job},
            "spec": {"pytorchReplicaSpecs": {"Master": role(1), "Worker": role(pods - 1)}},
        }}]});
        wrapper
    }
}

fn condition<'a>(status: &'a Value, kind: &str) -> Option<&'a Value> {
    status["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind)
}

fn holds(status: &Value, kind: &str) -> bool {
    condition(status, kind).is_some_and(|condition| condition["status"] == "True")
}
