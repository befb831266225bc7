//! Reports a node as Ready, or as Kubernetes would report it once its kubelet had fallen silent.
//!
//! It writes only when the node's `state` annotation changes, so conditions set by hand stay.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::api::Patch;
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::watch;

use super::script::NodeState;
use super::{Kubelet, RETRY, patch_params, timestamp};

const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

pub async fn tend(kubelet: Arc<Kubelet>, mut updates: watch::Receiver<Option<Arc<Node>>>) {
    let mut reported = None;
    loop {
        let node = updates.borrow_and_update().clone();
        if let Some(node) = node {
            let is_up = NodeState::of(&node.metadata) == NodeState::Up;
            let wanted = Some((node.uid(), is_up));
            if reported != wanted {
                if report(&kubelet, &node, is_up).await.is_err() {
                    tokio::time::sleep(RETRY).await;
                    continue;
                }
                reported = wanted;
            }
        }
        if updates.changed().await.is_err() {
            return;
        }
    }
}

async fn report(kubelet: &Kubelet, node: &Node, is_up: bool) -> kube::Result<()> {
    let (api, name) = (Api::<Node>::all(kubelet.client.clone()), node.name_any());
    let (ready, reason) = if is_up { ("True", "KubeletReady") } else { ("Unknown", "NodeStatusUnknown") };
    let mut status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.port}},
        "nodeInfo": {"kubeletVersion": "sandbox", "operatingSystem": "linux"},
    });
    let conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    if !conditions.into_iter().any(|condition| condition.type_ == "Ready" && condition.status == ready) {
        status["conditions"] =
            json!([{"type": "Ready", "status": ready, "reason": reason, "lastTransitionTime": timestamp()}]);
    }
    let node = api.patch_status(&name, &patch_params(), &Patch::Strategic(json!({"status": status}))).await?;

    let (marks, others): (Vec<_>, Vec<_>) =
        node.spec.iter().flat_map(|spec| &spec.taints).flatten().partition(|taint| taint.key == UNREACHABLE);
    if marks.is_empty() != is_up {
        let mut taints: Vec<_> = others.iter().map(|taint| json!(taint)).collect();
        if !is_up {
            let mark = |effect| json!({"key": UNREACHABLE, "effect": effect, "timeAdded": timestamp()});
            taints.extend(["NoSchedule", "NoExecute"].map(mark));
        }
        let patch =
            json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": taints}});
        api.patch(&name, &patch_params(), &Patch::Merge(patch)).await?;
    }
    Ok(())
}
