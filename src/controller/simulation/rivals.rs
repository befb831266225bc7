//! Jobs whose pods keep out of each other's pool, by required anti-affinity.

use serde_json::{Value, json};

use super::World;
use super::api_server::is_finished;
use super::jobs::rank_of;
use super::kubelet::POOL;
use super::objects::Object;
use super::setup::cluster_key;

const RIVAL: &str = "rival";

pub fn make_rival(template: &mut Value, job: usize) {
    let others = json!([
        {"key": RIVAL, "operator": "Exists"},
        {"key": RIVAL, "operator": "NotIn", "values": [job.to_string()]},
    ]);
    let term =
        json!({"topologyKey": POOL, "namespaceSelector": {}, "labelSelector": {"matchExpressions": others}});
    template["metadata"]["labels"][RIVAL] = job.to_string().into();
    template["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
}

impl World {
    /// The pods for which kube-scheduler keeps `pod` off a node.
    pub(super) fn rivals<'a>(&'a self, node: &'a str, pod: &'a Value) -> impl Iterator<Item = &'a Value> {
        let pool = |node: &str| Some(&self.api.get(&cluster_key("Node", node))?["metadata"]["labels"][POOL]);
        let rival = |pod: &Value| {
            rank_of(pod).map(|it| it.0).filter(|_| pod["metadata"]["labels"][RIVAL].is_string())
        };
        let own = rival(pod);
        let pods = self.api.list("Pod").take_while(move |_| own.is_some()).map(|it| &**it);
        pods.filter(move |it| rival(it).is_some_and(|job| Some(job) != own)).filter(move |it| {
            !is_finished(it) && pool(it.node()).is_some_and(|theirs| Some(theirs) == pool(node))
        })
    }
}
