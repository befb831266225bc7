//! A namespace and its jobs. A job is named by its AppWrapper, PyTorchJob or batch Job.

use std::ops::Deref;
use std::sync::Arc;

use super::*;

pub struct Team {
    /// Of the namespace, and of its ClusterQueue.
    pub name: String,
    api: Api,
    cluster: Arc<Cluster>,
}

impl Deref for Team {
    type Target = Api;
    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Team {
    pub fn new(cluster: &Arc<Cluster>, name: String) -> Self {
        Self { api: cluster.in_namespace(&name), name, cluster: cluster.clone() }
    }

    /// Creates a job and waits until it has a Workload, which it returns.
    #[track_caller]
    pub fn submit(&self, job: Value) -> Value {
        let job = self.create(job);
        until(&format!("{} has a Workload", job.name()), || {
            Some(self.workload(job.name())).filter(|w| !w.is_null())
        })
    }

    /// Creates a job and waits until all its pods run.
    #[track_caller]
    pub fn start(&self, job: Value) -> Vec<Value> {
        let pods = self
            .submit(job.clone())
            .items("/spec/podSets")
            .iter()
            .map(|set| set.number("/count"))
            .sum::<i64>();
        self.runs(job.name(), pods as usize)
    }

    #[track_caller]
    pub fn wrapper(&self, job: &str) -> Value {
        self.get("AppWrapper", job)
    }

    /// The job's Workload, or `null`.
    #[track_caller]
    pub fn workload(&self, job: &str) -> Value {
        let is_its = |workload: &Value| workload.text("/metadata/ownerReferences/0/name") == job;
        self.list("Workload").into_iter().find(is_its).unwrap_or_default()
    }

    #[track_caller]
    pub fn cluster_queue(&self) -> Value {
        self.get("ClusterQueue", &self.name)
    }

    /// What the ClusterQueue reports as its use of `resource` in its first flavor.
    #[track_caller]
    pub fn usage(&self, resource: &str) -> String {
        let queue = self.cluster_queue();
        let used =
            queue.items("/status/flavorsUsage/0/resources").iter().find(|used| used["name"] == resource);
        used.map_or("", |used| used.text("/total")).to_owned()
    }

    /// The retries that an AppWrapper has spent.
    #[track_caller]
    pub fn retries(&self, job: &str) -> i64 {
        self.wrapper(job).number("/status/resettingCount")
    }

    #[track_caller]
    pub fn last_attempt(&self, job: &str) -> Value {
        self.wrapper(job).items("/status/attempts").last().cloned().unwrap_or_default()
    }

    /// All the job's pods, by name: the master comes first.
    #[track_caller]
    pub fn pods(&self, job: &str) -> Vec<Value> {
        let keys = [WRAPPER, "training.kubeflow.org/job-name", "batch.kubernetes.io/job-name", "app"];
        self.list("Pod")
            .into_iter()
            .filter(|pod| keys.iter().any(|key| pod["metadata"]["labels"][key] == job))
            .collect()
    }

    #[track_caller]
    pub fn running(&self, job: &str) -> Vec<Value> {
        self.pods(job).into_iter().filter(|pod| pod.phase() == "Running" && !pod.is_deleted()).collect()
    }

    /// Waits for exactly `count` running pods.
    #[track_caller]
    pub fn runs(&self, job: &str, count: usize) -> Vec<Value> {
        until(&format!("{job} has {count} running pods"), || {
            Some(self.running(job)).filter(|pods| pods.len() == count)
        })
    }

    /// Waits until as many new pods run as there were `old` ones.
    #[track_caller]
    pub fn reruns(&self, job: &str, old: &[Value]) -> Vec<Value> {
        until(&format!("{job} has {} new running pods", old.len()), || {
            let mut pods = self.running(job);
            pods.retain(|pod| old.iter().all(|old| old.uid() != pod.uid()));
            (pods.len() == old.len()).then_some(pods)
        })
    }

    /// Waits until an AppWrapper is in `phase`, and returns it.
    #[track_caller]
    pub fn reaches(&self, job: &str, phase: &str) -> Value {
        until(&format!("{job} is {phase}"), || {
            Some(self.wrapper(job)).filter(|wrapper| wrapper.phase() == phase)
        })
    }

    /// Waits until an object's `condition` is true, and returns the object.
    #[track_caller]
    pub fn gains(&self, kind: &str, name: &str, condition: &str) -> Value {
        until(&format!("{kind} {name} is {condition}"), || {
            Some(self.get(kind, name)).filter(|it| it.holds(condition))
        })
    }

    /// Waits until the job's Workload has no quota and a message with `text`, and returns the message.
    #[track_caller]
    pub fn is_told(&self, job: &str, text: &str) -> String {
        until(&format!("{job} waits and is told {text:?}"), || {
            let workload = self.workload(job);
            let message = workload.message("QuotaReserved");
            (!workload.holds("QuotaReserved") && message.contains(text)).then(|| message.to_owned())
        })
    }

    /// Checks that these jobs stay without pods for a while.
    #[track_caller]
    pub fn waits(&self, jobs: &[&str]) {
        keeps(&format!("{jobs:?} have no pods"), || jobs.iter().all(|job| self.pods(job).is_empty()));
    }

    /// Checks that the job runs on with these very pods for a while.
    #[track_caller]
    pub fn undisturbed(&self, job: &str, pods: &[Value]) {
        keeps(&format!("{job} keeps its pods"), || {
            self.running(job).iter().map(Object::uid).eq(pods.iter().map(Object::uid))
        });
    }

    /// Makes the job's running pods succeed, the master last.
    #[track_caller]
    pub fn finish(&self, job: &str) {
        self.running(job).iter().rev().for_each(|pod| _ = self.order(pod, "exit 0"));
    }

    /// The most GPUs that its pods, terminating ones included, ever held at once.
    pub fn peak_gpus(&self) -> i64 {
        self.cluster.history.peak_gpus(|pod| pod.namespace == self.name)
    }
}
