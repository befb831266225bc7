//! Real nodes, reduced to what placement and fault handling read.

use k8s_openapi::api::core::v1::Taint;

use super::fields::{Conditions, List, OrEmpty, Quantities, Word, partial};
use super::matching;
use crate::api::time;
use crate::model::{Labels, Loss, Name, Node, Time, Window};

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeState {
    /// Closed for as long as it has a `set_aside_until`, even one in the past.
    pub node: Node,
    pub uid: Name,
    pub version: Name,
    pub not_ready_since: Option<Time>,
    /// The taint with which Kubernetes evicts the node's pods as lost, and when it was added.
    pub lost: Option<(Loss, Time)>,
    /// An admin or the cloud says that the machine is off.
    pub fenced: bool,
    pub cordoned: bool,
    pub set_aside_until: Option<Time>,
    /// It may be over, so whoever knows the time passes it on to `node`.
    pub maintenance: Option<Result<Window, String>>,
}

partial! {
    pub struct RawNode {
        metadata: Metadata,
        spec: OrEmpty<Spec>,
        status: OrEmpty<Status>,
    }

    struct Metadata {
        name: Word,
        uid: Name,
        resource_version: Name,
        creation_timestamp: OrEmpty<Time>,
        labels: OrEmpty<Labels>,
        annotations: OrEmpty<Annotations>,
    }

    struct Annotations {
        #[serde(rename = "muster.dev/set-aside-until")]
        set_aside_until: Word,
        #[serde(rename = "muster.dev/maintenance")]
        maintenance: Word,
    }

    struct Spec {
        unschedulable: bool,
        taints: List<Taint>,
    }

    struct Status {
        allocatable: Quantities,
        conditions: Conditions,
    }
}

impl From<RawNode> for NodeState {
    fn from(RawNode { metadata, spec, status }: RawNode) -> Self {
        let not_ready_since = match status.conditions.find("Ready") {
            Some(ready) if ready.holds() => None,
            ready => Some(ready.and_then(|c| c.last_transition_time).unwrap_or(*metadata.creation_timestamp)),
        };
        let set_aside_until = metadata.annotations.set_aside_until.parse().ok();
        let lost = Loss::ALL.into_iter().find_map(|loss| {
            let taint =
                spec.taints.iter().find(|taint| taint.key == loss.taint() && taint.effect == "NoExecute")?;
            let added = taint.time_added.as_ref().map(time::to_model);
            Some((loss, added.or(not_ready_since).unwrap_or(*metadata.creation_timestamp)))
        });
        let fences = [Loss::OutOfService.taint(), SHUTDOWN];
        Self {
            lost,
            fenced: spec.taints.iter().any(|taint| fences.contains(&taint.key.as_str())),
            node: Node {
                name: metadata.name.0,
                labels: metadata.labels.0,
                taints: spec.taints.iter().filter_map(matching::taint).collect(),
                allocatable: status.allocatable.resources(),
                open: not_ready_since.is_none() && !spec.unschedulable && set_aside_until.is_none(),
                maintenance: None,
            },
            maintenance: Some(metadata.annotations.maintenance.trim())
                .filter(|it| !it.is_empty())
                .map(str::parse),
            uid: metadata.uid,
            version: metadata.resource_version,
            not_ready_since,
            cordoned: spec.unschedulable,
            set_aside_until,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::names;
    use crate::model::Amount;

    const NOON: &str = "2026-01-01T12:00:00Z";

    fn node(change: Value) -> NodeState {
        let mut object = json!({
            "metadata": {"name": "a"},
            "status": {"allocatable": {"cpu": "7500m"}, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        json_patch::merge(&mut object, &change);
        serde_json::from_value::<RawNode>(object).unwrap().into()
    }

    #[test]
    fn a_ready_node_is_open() {
        let node = node(json!({})).node;
        assert!(node.open);
        assert_eq!(node.allocatable.get("cpu"), Amount::from_millis(7500));
    }

    #[test]
    fn cordons_faults_and_setting_aside_close_a_node() {
        let cordoned = node(json!({"spec": {"unschedulable": true}}));
        assert!(cordoned.cordoned && !cordoned.node.open);
        let unknown = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": NOON});
        let lost = node(json!({"status": {"conditions": [unknown]}}));
        assert_eq!((lost.not_ready_since, lost.node.open), (NOON.parse().ok(), false));
        let aside = node(json!({"metadata": {"annotations": {names::SET_ASIDE_UNTIL: NOON}}}));
        assert_eq!((aside.set_aside_until, aside.node.open), (NOON.parse().ok(), false));
        assert!(!node(json!({"status": {"conditions": null}})).node.open);
    }
}
