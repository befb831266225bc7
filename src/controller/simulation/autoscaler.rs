//! A pool that starts with one node, its autoscaler, and the rules for the demand that muster shows it.

use serde_json::{Value, json};

use super::api_server::{Change, Key, Verb, key_of, stamp};
use super::objects::{OWNER_UID, Object, object};
use super::setup::TEAMS;
use super::{Actor, Duty, Situation, World};

const REQUEST: &str = "ProvisioningRequest";
/// What is made for a gang that waits for nodes, other than pods.
pub const DEMAND_KINDS: [&str; 2] = ["PodTemplate", REQUEST];
const MOST_NODES: usize = 5;

pub fn is_placeholder(pod: &Value) -> bool {
    pod["metadata"]["labels"]["muster.dev/placeholder"].is_string()
}

/// Makes the set-up's flavor autoscaled. The second team asks by ProvisioningRequests.
pub fn autoscale(objects: &mut Vec<Value>) {
    for object in objects.iter_mut() {
        if object["kind"] == "ResourceFlavor" {
            object["metadata"]["annotations"] =
                json!({"muster.dev/autoscale": "true", "muster.dev/autoscale-timeout": "90s"});
        } else if object["kind"] == "ClusterQueue" && object.name() == TEAMS[1] {
            object["spec"]["admissionChecksStrategy"] = json!({"admissionChecks": [{"name": "nodes"}]});
        }
    }
    let (group, kind) = ("kueue.x-k8s.io", "ProvisioningRequestConfig");
    let retries = json!({"backoffLimitCount": 99, "backoffBaseSeconds": 5, "backoffMaxSeconds": 20});
    let parameters = json!({"apiGroup": group, "kind": kind, "name": "nodes"});
    let check = json!({"controllerName": "kueue.x-k8s.io/provisioning-request", "parameters": parameters});
    let definition = "provisioningrequests.autoscaling.x-k8s.io";
    objects.extend([
        object("apiextensions.k8s.io/v1", "CustomResourceDefinition", None, definition, Value::Null),
        object(
            "kueue.x-k8s.io/v1beta2",
            kind,
            None,
            "nodes",
            json!({"provisioningClassName": "atomic", "retryStrategy": retries}),
        ),
        object("kueue.x-k8s.io/v1beta2", "AdmissionCheck", None, "nodes", check),
    ]);
}

impl World {
    pub(super) fn notify_autoscaler(&mut self, Change { key, before, after, .. }: &Change) {
        let Some(object) = after.as_deref() else { return };
        let is_refused = is_placeholder(object)
            && object.node().is_empty()
            && !object.items("/status/conditions").is_empty();
        if is_refused || (key.0 == REQUEST && before.is_none()) {
            let slowest = if self.mishap(4) { 200_000 } else { 30_000 };
            let millis =
                if self.is_autoscaler_slow && self.is_stormy { 100_000..200_000 } else { 1000..slowest };
            self.enqueue(millis, Duty::ScaleUp, key);
        }
    }

    pub(super) fn scale_up(&mut self, key: &Key) {
        let Some(asking) = self.api.get(key).cloned().filter(|it| it.node().is_empty()) else { return };
        let fails = key.0 == REQUEST && self.mishap(4);
        let pods = asking.items("/spec/podSets").iter().filter_map(|set| set["count"].as_u64()).sum::<u64>();
        for _ in 0..if fails { 0 } else { pods.max(1) } {
            if self.machines.len() < MOST_NODES {
                self.add_node(&format!("node-{}", self.machines.len()));
            }
        }
        if key.0 == REQUEST {
            let kind = if fails { "Failed" } else { "Provisioned" };
            let answer = json!({"type": kind, "status": "True", "reason": kind, "message": "", "lastTransitionTime": stamp(self.api.now)});
            self.act(Verb::PatchStatus, key, json!({"status": {"conditions": [answer]}}));
        }
    }

    /// Placeholders exist only while their Workload holds quota and is not admitted, and never outnumber its pods.
    pub(super) fn check_demand(&mut self, actor: Actor, Change { key, before, after, .. }: &Change) {
        let Some(object) = after.as_deref() else { return };
        let is_late = matches!(actor, Actor::Deposed | Actor::Cancelled);
        let workload = match key.0.as_str() {
            "Pod" if before.is_none() && is_placeholder(object) && is_late => {
                self.checker.unfenced.insert(object.uid().into());
                None
            }
            "Pod" if before.is_none() && is_placeholder(object) => {
                self.api.list("Workload").find(|it| it.uid() == object.text(OWNER_UID)).map(|it| &**it)
            }
            "Workload" if actor == Actor::Muster => Some(object),
            // The next leader may have made placeholders before this admission landed.
            "Workload" if is_late => {
                let own =
                    |pod: &&std::rc::Rc<Value>| is_placeholder(pod) && pod.text(OWNER_UID) == object.uid();
                self.checker.unfenced.extend(self.api.list("Pod").filter(own).map(|pod| pod.uid().into()));
                None
            }
            _ => None,
        };
        let Some(workload) = workload else { return };
        let is_its = |pod: &Value| {
            is_placeholder(pod)
                && pod.text(OWNER_UID) == workload.uid()
                && !pod.is_terminating()
                && !self.checker.unfenced.contains(pod.uid())
        };
        let shown = self.api.list("Pod").filter(|pod| is_its(pod)).count() as u64;
        let assignments = workload.items("/status/admission/podSetAssignments").iter();
        let reserved: u64 = assignments.filter_map(|it| it["count"].as_u64()).sum();
        let (name, has_timed_out) = (key_of(workload).2, workload["status"]["scaleUpBackoff"].is_object());
        if shown > if workload.holds("Admitted") { 0 } else { reserved } {
            self.checker
                .breaks(format!("demand exceeds what waits with quota: {name} has {shown} placeholders"));
        }
        self.met.extend(has_timed_out.then_some(Situation::NodesComeTooLate));
    }
}
