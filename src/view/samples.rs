//! Objects for tests of the views, as the API server would send them.

use serde_json::{Value, json};

use super::{Cache, Reach, Subject};
use crate::api::names;
use crate::model::Time;

pub fn at(seconds: i64) -> Time {
    Time::from_timestamp(1_800_000_000 + seconds, 0).unwrap()
}

pub fn condition(name: &str, reason: &str, message: &str) -> Value {
    json!({"type": name, "status": "True", "reason": reason, "message": message, "lastTransitionTime": at(10)})
}

/// An AppWrapper of two pods with eight GPUs each in the LocalQueue `main`, and its Workload.
pub struct Sample {
    pub wrapper: Value,
    pub workload: Value,
}

impl Sample {
    fn new(namespace: &str, name: &str, own: Value, queued: Value) -> Self {
        let uid = format!("{namespace}/{name}");
        let container = json!({"name": "main", "image": "a", "resources": {"limits": {"nvidia.com/gpu": 8}}});
        let job = json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name},
            "spec": {"parallelism": 2, "template": {"spec": {"containers": [container]}}},
        });
        let owner =
            json!({"apiVersion": "v1", "kind": "AppWrapper", "name": name, "uid": uid, "controller": true});
        Self {
            wrapper: json!({
                "metadata": {
                    "namespace": namespace, "name": name, "uid": uid, "creationTimestamp": at(0),
                    "labels": {names::QUEUE: "main"},
                },
                "spec": {"components": [{"template": job}]},
                "status": own,
            }),
            workload: json!({
                "metadata": {"namespace": namespace, "name": name, "uid": format!("of {uid}"), "ownerReferences": [owner]},
                "spec": {"queueName": "main", "podSets": []},
                "status": {"conditions": [queued]},
            }),
        }
    }

    pub fn waiting(namespace: &str, name: &str, cause: &str) -> Self {
        let message = format!("Something is in the way.{}Wait.", names::ADVICE);
        Self::new(namespace, name, json!({"phase": "Suspended"}), condition(names::WAITING, cause, &message))
    }

    pub fn running(namespace: &str, name: &str) -> Self {
        let status = json!({"phase": "Running", "conditions": [condition("PodsReady", "Ready", "")]});
        let mut sample = Self::new(namespace, name, status, condition("Admitted", "Admitted", ""));
        let set = json!({"count": 2, "flavors": {"nvidia.com/gpu": "any"}, "resourceUsage": {"nvidia.com/gpu": 16}});
        sample.workload["status"]["admission"] =
            json!({"clusterQueue": "shared", "podSetAssignments": [set]});
        sample
    }

    pub fn admitted_borrowing(mut self) -> Self {
        let conditions = self.workload["status"]["conditions"].as_array_mut().unwrap();
        conditions.push(condition(names::BORROWING, "Borrowing", ""));
        self
    }

    pub fn created(self, seconds: i64) -> Self {
        self.submitted(seconds, 1)
    }

    /// Created in that second, with that resource version.
    pub fn submitted(mut self, seconds: i64, version: u32) -> Self {
        self.workload["metadata"]["annotations"]["muster.dev/submitted"] =
            json!(format!("{} {version}", at(seconds).to_rfc3339()));
        self.wrapper["metadata"]["creationTimestamp"] = json!(at(seconds));
        self
    }

    pub fn priority(mut self, priority: i32) -> Self {
        self.workload["spec"]["priority"] = json!(priority);
        self
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.wrapper["metadata"]["annotations"][key] = json!(value);
        self
    }

    pub fn add_to(self, cache: &mut Cache) {
        cache.add(Subject::WRAPPER, &self.wrapper);
        cache.add(Subject::Workload, &self.workload);
    }
}

impl Cache {
    /// As an administrator sees a cluster.
    pub fn whole() -> Self {
        Self { reach: Reach::Cluster, ..Self::default() }
    }

    fn add(&mut self, subject: Subject, object: &Value) {
        let uid = format!("{}/{}", object["metadata"]["namespace"], object["metadata"]["name"]);
        self.put(subject, &uid.into(), Some(&object.to_string()));
    }

    /// A ready node with 8 GPUs, but for `change`.
    pub fn add_node(&mut self, name: &str, change: Value) {
        let gpus = json!({"nvidia.com/gpu": "8"});
        let status = json!({"capacity": gpus, "allocatable": gpus, "conditions": [{"type": "Ready", "status": "True"}]});
        let mut node = json!({"metadata": {"name": name}, "status": status});
        json_patch::merge(&mut node, &change);
        self.add(Subject::Node, &node);
    }

    /// A bound pod with 8 GPUs, but for `change`.
    pub fn add_pod(&mut self, namespace: &str, name: &str, change: Value) {
        let container = json!({"name": "main", "resources": {"requests": {"nvidia.com/gpu": "8"}}});
        let spec = json!({"nodeName": "node", "containers": [container]});
        let mut pod = json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec});
        json_patch::merge(&mut pod, &change);
        self.add(Subject::Pod, &pod);
    }

    pub fn add_local_queue(&mut self, namespace: &str, cluster_queue: &str) {
        let queue = json!({"metadata": {"namespace": namespace, "name": "main"}, "spec": {"clusterQueue": cluster_queue}});
        self.add(Subject::LocalQueue, &queue);
    }

    pub fn add_cohort(&mut self, name: &str, parent: &str) {
        self.add(Subject::Cohort, &json!({"metadata": {"name": name}, "spec": {"parentName": parent}}));
    }

    pub fn add_cluster_queue(&mut self, name: &str, cohort: &str, gpus: u32, used: u32) {
        let flavors =
            |key: &str, n: u32| json!([{"name": "any", "resources": [{"name": "nvidia.com/gpu", key: n}]}]);
        let group = json!({"coveredResources": ["nvidia.com/gpu"], "flavors": flavors("nominalQuota", gpus)});
        let queue = json!({
            "metadata": {"name": name},
            "spec": {"cohortName": cohort, "resourceGroups": [group]},
            "status": {"flavorsReservation": flavors("total", used)},
        });
        self.add(Subject::ClusterQueue, &queue);
    }
}
