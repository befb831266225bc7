//! What the visibility API tells a caller who may read only their own namespace: their Workloads'
//! places among everyone's, and the quota of their ClusterQueues. If it is absent or refuses, neither is shown.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use kube::Client;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use super::{Cache, Reach, Subject, Watches, now};
use crate::api::kueue::{ClusterQueue, LocalQueue};
use crate::model::Strategy;
use crate::server::visibility::line::HIGHEST_LIMIT;
use crate::server::visibility::{GROUP, PENDING, QUOTA, Summary, VERSIONS};

/// The API has no watch, and each answer costs the cluster a list of what waits.
const STALE_AFTER: Duration = Duration::from_secs(10);
/// The pause if the caller's own Workloads have changed.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Answers that are slow are dear, so a pause also lasts this many times as long as the last took.
const RESTRAINT: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Told {
    /// From 1, by the Workload's name.
    pub places: BTreeMap<String, usize>,
    /// When it answered, how long that took, and which Workloads were in line.
    asked: Option<(Instant, Duration, BTreeSet<String>)>,
}

async fn get<T: DeserializeOwned>(client: &Client, queue: &LocalQueue, subresource: &str) -> Option<T> {
    let (namespace, name) = (queue.metadata.namespace.as_ref()?, queue.metadata.name.as_ref()?);
    let path =
        format!("/apis/{GROUP}/{}/namespaces/{namespace}/localqueues/{name}/{subresource}", VERSIONS[0]);
    timeout(PATIENCE, client.request(http::Request::get(path).body(Vec::new()).ok()?)).await.ok()?.ok()
}

impl Cache {
    /// Notes how far the watches reach, and asks for what they hide.
    pub async fn complete(&mut self, client: &Client, watches: &Watches) {
        self.note_reach(watches);
        let in_line = || {
            self.workloads.values().filter(|workload| workload.ticket.competes(Strategy::StrictFifo, now()))
        };
        let line: BTreeSet<_> = in_line().map(|workload| workload.own.uid.clone()).collect();
        let is_fresh = |(at, took, before): &(Instant, Duration, _)| {
            at.elapsed() < (*took * RESTRAINT).max(if *before == line { STALE_AFTER } else { SHORTEST_PAUSE })
        };
        if self.told.asked.as_ref().is_some_and(is_fresh) || watches.outage().is_some() {
            return;
        }
        let queues = || self.local_queues.values();
        let has_a_line = |queue: &&LocalQueue| {
            matches!(self.reach, Reach::Namespace(_))
                && in_line().any(|it| it.own.queue == queue.metadata.name)
        };
        let pending = format!("{PENDING}?competing=true&limit={HIGHEST_LIMIT}");
        let lines = queues().filter(has_a_line).map(|queue| get::<Summary>(client, queue, &pending));
        let hides_quota = watches.reach(Subject::ClusterQueue) == Reach::Nowhere;
        let one_for_each: BTreeMap<_, _> =
            queues().filter(|_| hides_quota).map(|queue| (&queue.spec.cluster_queue, queue)).collect();
        let quotas = one_for_each.into_values().map(|queue| get::<ClusterQueue>(client, queue, QUOTA));
        let began = Instant::now();
        let (lines, quotas) = tokio::join!(join_all(lines), join_all(quotas));

        let items = lines.into_iter().flatten().flat_map(|summary| summary.items);
        let places = items.filter_map(|it| Some((it.metadata.name?, it.position_in_cluster_queue + 1)));
        self.told = Told { places: places.collect(), asked: Some((Instant::now(), began.elapsed(), line)) };
        if hides_quota {
            let named = |queue: ClusterQueue| Some((queue.metadata.name.as_deref()?.into(), queue));
            self.cluster_queues = quotas.into_iter().flatten().filter_map(named).collect();
        }
    }
}
