//! Follows the objects of one kind, for tests that must see states too brief for any poll.

use std::time::Duration;

use futures::StreamExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::core::GroupVersion;
use kube::runtime::watcher::{Config, Event, watcher};
use serde_json::{Value, json};

use super::Api;
use super::api::{RUNTIME, lookup};

/// Dropping it ends the watch.
pub struct Watch(tokio::task::AbortHandle);

impl Api {
    /// Calls `see` with each version of each object of all namespaces, and with whether it is gone.
    /// What happens while the API server restarts can be missed.
    pub fn watch(&self, kind: &str, mut see: impl FnMut(&Value, bool) + Send + 'static) -> Watch {
        let kind: GroupVersionKind = lookup(kind).0.parse::<GroupVersion>().unwrap().with_kind(kind);
        let api = kube::Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::from_gvk(&kind));
        let follow = async move {
            let mut events = watcher(api, Config::default()).boxed();
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Apply(object) | Event::InitApply(object)) => see(&json!(object), false),
                    Ok(Event::Delete(object)) => see(&json!(object), true),
                    Ok(Event::Init | Event::InitDone) => {}
                    Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
                }
            }
        };
        Watch(RUNTIME.spawn(follow).abort_handle())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.abort();
    }
}
