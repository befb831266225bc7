//! Objects for tests of the views, as the API server would send them.

use serde_json::{Value, json};

use super::{Board, Subject};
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
        Self::new(namespace, name, status, condition("Admitted", "Admitted", ""))
    }

    pub fn created(mut self, seconds: i64) -> Self {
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

    pub fn add_to(self, board: &mut Board) {
        board.add(Subject::AppWrapper, &self.wrapper);
        board.add(Subject::Workload, &self.workload);
    }
}

impl Board {
    fn add(&mut self, subject: Subject, object: &Value) {
        self.put(subject, &object["metadata"].to_string().into(), Some(&object.to_string()));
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
