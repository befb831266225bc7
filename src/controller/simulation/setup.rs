//! The simulated cluster's set-up, and what its admins do to it. They undo each change in the end.

use serde_json::{Value, json};

use super::admission::MESH;
use super::api_server::{Key, Verb, key_of};
use super::checker::Reason;
use super::kubelet::POOL;
use super::objects::{GPU, Object, object};
use super::{Action, World};
use crate::api::names;

/// Each has a namespace and a ClusterQueue of its name, and a LocalQueue for each ClusterQueue.
pub const TEAMS: [&str; 2] = ["red", "blue"];
/// The namespace of the gated kinds. It has no ResourceQuota, which their waiting pods would use up for good.
pub const APPS: &str = "apps";
pub const LEVELS: i32 = 3;

pub fn kueue(kind: &str, namespace: Option<&str>, name: &str, spec: Value) -> Value {
    object("kueue.x-k8s.io/v1beta2", kind, namespace, name, spec)
}

fn namespace(name: &str, has_mesh: bool) -> Value {
    let mut namespace = object("v1", "Namespace", None, name, Value::Null);
    namespace["metadata"]["labels"] = json!({MESH: has_mesh.to_string()});
    namespace
}

fn local_queues(namespace: &str) -> [Value; 2] {
    TEAMS.map(|queue| {
        kueue("LocalQueue", Some(namespace), queue, json!({"clusterQueue": queue, "stopPolicy": "None"}))
    })
}

pub fn resource_groups(gpus: u32) -> Value {
    let resources = json!([{"name": GPU, "nominalQuota": gpus}, {"name": "cpu", "nominalQuota": 999}]);
    json!([{"coveredResources": [GPU, "cpu"], "flavors": [{"name": "gpus", "resources": resources}]}])
}

fn resource_quota(team: &str, gpus: u32) -> Value {
    object("v1", "ResourceQuota", Some(team), "cap", json!({"hard": {format!("requests.{GPU}"): gpus}}))
}

pub fn cluster_key(kind: &str, name: &str) -> Key {
    (kind.into(), String::new(), name.into())
}

impl World {
    pub(super) fn set_up(&mut self) {
        let nodes = if self.is_autoscaled { 1 } else { self.random.u32(4..7) };
        (0..nodes).for_each(|number| self.add_node(&format!("node-{number}")));
        let mut objects = vec![kueue("ResourceFlavor", None, "gpus", json!({}))];
        for value in 0..LEVELS {
            let mut class = kueue("WorkloadPriorityClass", None, &format!("level-{value}"), Value::Null);
            class["value"] = value.into();
            objects.push(class);
        }
        let cohort = self.random.bool().then_some("lab");
        for team in TEAMS {
            let namespace = namespace(team, self.random.bool());
            let spec = json!({
                "cohortName": cohort, "namespaceSelector": {}, "stopPolicy": "None",
                "queueingStrategy": if self.random.u8(..5) == 0 { "StrictFIFO" } else { "BestEffortFIFO" },
                "preemption": {"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": cohort.map(|_| "Any")},
                "resourceGroups": resource_groups(self.random.u32(16..=24)),
            });
            let mut queue = kueue("ClusterQueue", None, team, spec);
            if self.random.u8(..5) == 0 {
                queue["metadata"]["annotations"] = json!({names::RESERVE_AFTER: "20s"});
            }
            objects.extend([namespace, queue]);
            objects.extend(local_queues(team));
            objects.extend((self.random.u8(..4) == 0).then(|| resource_quota(team, 16)));
        }
        if self.has_gated_kinds {
            objects.push(namespace(APPS, self.random.bool()));
            objects.extend(local_queues(APPS));
        }
        if self.is_autoscaled {
            super::autoscaler::autoscale(&mut objects);
        }
        if self.limits.are_set {
            self.set_limits(&mut objects);
        }
        self.set_up = objects.iter().map(|object| (key_of(object), object.clone())).collect();
        objects.into_iter().for_each(|object| self.create(object));
    }

    pub(super) fn administer(&mut self) {
        let (team, level) = (self.random.usize(..TEAMS.len()), self.random.i32(0..LEVELS));
        let queue = cluster_key("ClusterQueue", TEAMS[team]);
        let local_queue = ("LocalQueue".into(), TEAMS[team].into(), TEAMS[team].into());
        let flavor = cluster_key("ResourceFlavor", "gpus");
        let class = cluster_key("WorkloadPriorityClass", &format!("level-{level}"));
        match self.random.u8(..12) {
            0 | 1 => {
                let groups = resource_groups(self.random.u32(..32));
                self.change(queue, json!({"spec": {"resourceGroups": groups}}));
            }
            2 => {
                let cohort = self.random.bool().then_some("lab");
                self.change(queue, json!({"spec": {"cohortName": cohort}}));
            }
            3 => {
                let key = if self.random.bool() { queue } else { local_queue };
                self.change(key, json!({"spec": {"stopPolicy": "Hold"}}));
            }
            4 => self.drain_queue(team),
            5 => self.change(flavor, json!({"spec": {"nodeLabels": {POOL: "even"}}})),
            6 => {
                let value = self.random.i32(-1..=LEVELS);
                self.checker.reprice(level, value);
                self.change(class, json!({"value": value}));
            }
            7 => {
                let labels = json!({MESH: self.random.bool().to_string()});
                self.change(cluster_key("Namespace", TEAMS[team]), json!({"metadata": {"labels": labels}}));
            }
            8 => {
                let quota = resource_quota(TEAMS[team], self.random.u32(..24));
                self.act(Verb::Create, &key_of(&quota), quota.clone());
                self.change(key_of(&quota), quota);
            }
            _ => {
                let quota = key_of(&resource_quota(TEAMS[team], 0));
                let key = self.random.choice([queue, local_queue, flavor, class, quota]).unwrap();
                self.delete(&key);
                self.after(1000..120_000, Action::Restore(key));
            }
        }
    }

    pub(super) fn drain_queue(&mut self, team: usize) {
        let namespace = if self.random.bool() { "" } else { TEAMS[team] };
        let kind = if namespace.is_empty() { "ClusterQueue" } else { "LocalQueue" };
        let key = (kind.into(), namespace.into(), TEAMS[team].into());
        self.change(key, json!({"spec": {"stopPolicy": "HoldAndDrain"}}));
        for job in 0..self.plans.len() {
            if self.checker.jobs[job].queues[team] {
                self.excuse(job, Reason::Asked);
            }
        }
    }

    fn change(&mut self, key: Key, patch: Value) {
        self.act(Verb::Patch, &key, patch);
        let slowest = if self.random.bool() { 3000 } else { 150_000 };
        self.after(10..slowest, Action::Restore(key));
    }

    /// Applies the set-up's version of an object again.
    pub(super) fn restore(&mut self, key: Key) {
        match (self.set_up.get(&key).cloned(), self.api.get(&key).map(|it| it.is_terminating())) {
            (None, _) => self.act(Verb::Delete, &key, json!({})),
            (Some(object), None) => self.create(object),
            (Some(mut object), Some(false)) => {
                let mut patch = json!({"cohortName": null, "nodeLabels": null});
                patch
                    .as_object_mut()
                    .unwrap()
                    .extend(object["spec"].as_object().cloned().unwrap_or_default());
                object["spec"] = if object["spec"].is_null() { Value::Null } else { patch };
                self.act(Verb::Patch, &key, object);
            }
            (Some(_), Some(true)) => {
                // muster keeps a flavor for as long as a queue names it.
                if key.0 == "ResourceFlavor" {
                    self.strip_finalizers(&key);
                }
                self.after(1000..20_000, Action::Restore(key));
            }
        }
    }
}
