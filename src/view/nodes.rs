//! Each node in one word, by rack.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Cache;
use super::capacity::Closure;
use crate::api::names;
use crate::model::{Name, Time, Window};

/// Where several are true, the last is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum NodeState {
    Free,
    Used,
    /// Its maintenance has been announced.
    Due,
    Maintenance,
    SetAside,
    Cordoned,
    NotReady,
}

impl NodeState {
    pub fn word(self) -> &'static str {
        match self {
            Self::Free => "free",
            Self::Used => "used",
            Self::Due => "due",
            Self::Maintenance => "maintenance",
            Self::SetAside => "set-aside",
            Self::Cordoned => "cordoned",
            Self::NotReady => "not-ready",
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeView {
    pub name: Name,
    pub rack: Option<String>,
    pub state: NodeState,
    pub gpus: u32,
    pub used_gpus: u32,
    /// Those that some new job could be given.
    pub free_gpus: u32,
    /// Unless it is over.
    pub maintenance: Option<Window>,
    /// `NAMESPACE/NAME` of those that have its GPUs.
    pub jobs: Vec<String>,
    #[serde(skip)]
    pub fault: Option<String>,
}

impl Cache {
    /// The nodes that have GPUs, and the others that are not in plain use. In order of rack, then state.
    pub fn node_views(&self, now: Time) -> Vec<NodeView> {
        let map = self.gpu_map();
        let with_gpus: BTreeMap<_, _> = map.nodes.iter().map(|node| (&node.name, node)).collect();
        let views = self.nodes.values().filter_map(|machine| {
            let (node, gpus) = (&machine.state.node, with_gpus.get(&machine.state.node.name));
            let fault = machine.state.maintenance.clone().and_then(Result::err);
            let maintenance =
                machine.state.maintenance.clone().and_then(Result::ok).filter(|it| now < it.end);
            let used_gpus = gpus.map_or(0, |it| it.used());
            let state = match (machine.closure(), maintenance) {
                (Some(Closure::NotReady), _) => NodeState::NotReady,
                (Some(Closure::Cordoned), _) => NodeState::Cordoned,
                (Some(Closure::SetAside), _) => NodeState::SetAside,
                (_, Some(window)) if window.start <= now => NodeState::Maintenance,
                (_, Some(_)) => NodeState::Due,
                _ if used_gpus > 0 => NodeState::Used,
                _ => NodeState::Free,
            };
            let users = gpus.into_iter().flat_map(|it| it.users.keys());
            (gpus.is_some() || state != NodeState::Free || fault.is_some()).then(|| NodeView {
                name: node.name.clone(),
                rack: map.rack_label.as_ref().and_then(|label| node.labels.get(label)).cloned(),
                state,
                gpus: gpus.map_or(0, |it| it.total),
                used_gpus,
                free_gpus: gpus.filter(|_| state <= NodeState::Due).map_or(0, |it| it.free()),
                maintenance,
                jobs: users.map(|(namespace, job)| format!("{namespace}/{job}")).collect(),
                fault: fault.map(|why| format!("{} is ignored: {why}", names::MAINTENANCE)),
            })
        });
        let mut views = Vec::from_iter(views);
        // Shorter names first puts rack-9 before rack-10.
        views.sort_by_cached_key(|it| {
            (
                it.rack.as_ref().map(String::len),
                it.rack.clone(),
                it.state,
                it.maintenance,
                it.name.len(),
                it.name.clone(),
            )
        });
        views
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::samples::at;
    use super::*;

    #[test]
    fn a_node_is_due_then_under_maintenance_and_then_free() {
        let (mut cache, window) = (Cache::whole(), Window { start: at(100), end: at(200) }.to_string());
        let marked = |key: &str, value: &str| json!({"metadata": {"labels": {"rack": "4"}, "annotations": {key: value}}});
        cache.add_node("due", marked(names::MAINTENANCE, &window));
        cache.add_node("typo", marked(names::MAINTENANCE, "friday"));
        cache.add_node("aside", marked(names::SET_ASIDE_UNTIL, &at(500).to_rfc3339()));
        cache.add_node("cordoned", json!({"spec": {"unschedulable": true}}));
        cache.add_node("node", json!({}));
        cache.add_pod("lab", "train", json!({}));
        let shown = |second| {
            let line = |it: &NodeView| format!("{} {} {}", it.name, it.state.word(), it.free_gpus);
            Vec::from_iter(cache.node_views(at(second)).iter().map(line))
        };
        assert_eq!(
            shown(0),
            ["node used 0", "cordoned cordoned 0", "typo free 8", "due due 8", "aside set-aside 0"]
        );
        assert_eq!([&shown(100)[3], &shown(200)[2]], ["due maintenance 0", "due free 8"]);
        assert!(cache.node_views(at(0))[2].fault.as_ref().unwrap().contains("START/END"));
    }
}
