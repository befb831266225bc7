//! Every rank has a Service, which outlasts a retry and is not kept by a job that waits.

use std::collections::BTreeMap;

use serde_json::Value;

use super::api_server::{Change, key_of};
use super::objects::{OWNER_UID, Object};
use super::{Actor, Situation, World};
use crate::api::names;
use crate::model::Span;

/// Longer than a silent watch goes unnoticed.
const LIMIT: Span = Span::seconds(60);

impl World {
    fn wrapper_of(&self, service: &Value) -> Option<&Value> {
        self.api.list("AppWrapper").find(|it| it.uid() == service.text(OWNER_UID)).map(|it| &**it)
    }

    pub(super) fn follow_services(&mut self, actor: Actor, Change { key, before, after, .. }: &Change) {
        match (key.0.as_str(), before, after) {
            ("Service", Some(gone), None)
                if actor == Actor::Muster
                    && self
                        .wrapper_of(gone)
                        .is_some_and(|it| it.phase() == "Resetting" && !it.is_terminating()) =>
            {
                self.checker.breaks(format!("the Service {} is deleted for a retry", key.2));
            }
            ("Pod", None, Some(_)) if !key.2.ends_with("-0") => {
                let service = self.api.get(&("Service".into(), key.1.clone(), key.2.clone()));
                let wrapper = service.and_then(|it| self.wrapper_of(it));
                let is_reused = wrapper.is_some_and(|it| it["status"]["attempt"].as_u64() > Some(1));
                self.met.extend(is_reused.then_some(Situation::ServiceIsKept));
            }
            _ => {}
        }
    }

    /// Once the storm is over.
    pub(super) fn check_services(&mut self) {
        let has_none = |pod: &Value| {
            let (_, namespace, name) = key_of(pod);
            pod.text("/metadata/ownerReferences/0/kind") == "PyTorchJob"
                && pod.phase() == "Running"
                && !pod.is_terminating()
                && self.api.get(&("Service".into(), namespace, name)).is_none()
        };
        let waits_in_line = |wrapper: &Value| {
            let is_it = |it: &Value| it["type"] == names::WAITING && it["reason"] == "Quota";
            wrapper.phase() == "Suspended" && wrapper.items("/status/conditions").iter().any(is_it)
        };
        let unserved = self.api.list("Pod").filter(|pod| has_none(pod)).map(|it| (it, "has no Service"));
        let idle = self.api.list("Service").filter(|it| self.wrapper_of(it).is_some_and(waits_in_line));
        let wrongs = unserved.chain(idle.map(|it| (it, "keeps its Service while it waits")));
        let since = |wrong: String| {
            let since = self.checker.services_wrong_since.get(&wrong).copied().unwrap_or(self.api.now);
            (wrong, since)
        };
        let wrongs: BTreeMap<_, _> =
            wrongs.map(|(it, what)| since(format!("{} ({}) {what}", it.name(), it.uid()))).collect();
        let leads_since = self.leader.as_ref().map_or(self.api.now, |leader| leader.since);
        let lasting = wrongs.iter().find(|(_, since)| self.api.now - leads_since.max(**since) > LIMIT);
        lasting.into_iter().for_each(|(wrong, _)| self.checker.breaks(wrong.clone()));
        self.checker.services_wrong_since = wrongs;
    }
}
