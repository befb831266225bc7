//! A record, from a watch, of the most GPUs that pods ever held at once.
//!
//! It is independent of muster's own books, and sees states too brief for any poll.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{Config, Event, watcher};
use serde_json::{Value, json};

use super::api::RUNTIME;
use super::{Api, GPU, Object};

/// What an unfinished pod asks for. A terminating pod still counts.
#[derive(Clone, PartialEq)]
pub struct Holding {
    pub namespace: String,
    /// The node that it is bound to or, before that, pinned to; else empty.
    pub node: String,
    pub gpus: i64,
}

/// A pod's UID, and what it holds from now on.
type Step = Vec<(String, Option<Holding>)>;

pub struct History {
    steps: Arc<Mutex<Vec<Step>>>,
    watch: tokio::task::AbortHandle,
}

impl History {
    pub(super) fn start(api: &Api) -> Self {
        let steps = Arc::default();
        let watch = RUNTIME.spawn(record(api.client.clone(), Arc::clone(&steps))).abort_handle();
        Self { steps, watch }
    }

    /// The most GPUs that the chosen pods held together.
    pub fn peak_gpus(&self, chosen: impl Fn(&Holding) -> bool) -> i64 {
        let (mut held, mut peak) = (HashMap::new(), 0);
        for step in self.steps.lock().unwrap().iter() {
            for (uid, holding) in step {
                match holding.as_ref().filter(|holding| chosen(holding)) {
                    Some(holding) => held.insert(uid, holding.gpus),
                    None => held.remove(uid),
                };
            }
            peak = peak.max(held.values().sum());
        }
        peak
    }
}

impl Drop for History {
    fn drop(&mut self) {
        self.watch.abort();
    }
}

async fn record(client: kube::Client, steps: Arc<Mutex<Vec<Step>>>) {
    let mut events = watcher(kube::Api::<Pod>::all(client), Config::default()).boxed();
    let (mut live, mut listed) = (HashSet::new(), Step::new());
    while let Some(event) = events.next().await {
        let mut step = Step::new();
        match event {
            Ok(Event::Apply(pod)) => step.push(read(&json!(pod))),
            Ok(Event::Delete(pod)) => step.push((pod.metadata.uid.unwrap(), None)),
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(pod)) => listed.push(read(&json!(pod))),
            // A new list replaces all that was known, in one step.
            Ok(Event::InitDone) => step.extend(live.drain().map(|uid| (uid, None)).chain(listed.drain(..))),
            Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
        }
        live.extend(step.iter().map(|(uid, _)| uid.clone()));
        if !step.is_empty() {
            steps.lock().unwrap().push(step);
        }
    }
}

fn read(pod: &Value) -> (String, Option<Holding>) {
    let terms =
        "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
    let is_waiting =
        pod.items("/spec/schedulingGates").iter().any(|gate| gate["name"] == "kueue.x-k8s.io/admission");
    let node = if pod.node().is_empty() {
        pod.text(&format!("{terms}/0/matchFields/0/values/0"))
    } else {
        pod.node()
    };
    let limits = pod.items("/spec/containers").iter().filter_map(|c| c["resources"]["limits"][GPU].as_str());
    let holding = Holding {
        namespace: pod.text("/metadata/namespace").to_owned(),
        node: node.to_owned(),
        // One that waits in its queue at a gate holds nothing.
        gpus: limits.filter(|_| !is_waiting).filter_map(|count| count.parse::<i64>().ok()).sum(),
    };
    (pod.uid().to_owned(), (!["Succeeded", "Failed"].contains(&pod.phase())).then_some(holding))
}
