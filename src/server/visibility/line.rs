//! Who waits in a ClusterQueue, and in what order, from stored Workloads and LocalQueues alone.

use std::collections::HashMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time as Stamp};
use serde::{Deserialize, Serialize};

use crate::api::config::Config;
use crate::api::kueue::{LocalQueue, Workload};
use crate::api::{conditions, names, time};
use crate::lifecycle::history;
use crate::lifecycle::workload::{self, FINISHED, QUOTA_RESERVED, queue_order};
use crate::model::{ClusterQueue, LocalQueueId, QueueOrder, StopPolicy, Strategy, Time, deal_by_score};
use crate::translate::limits::UserOrder;
use crate::translate::queues;

const DEFAULT_LIMIT: i64 = 1000;
pub const HIGHEST_LIMIT: i64 = 100_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Stage {
    /// It has quota, or wants none.
    #[default]
    Out,
    /// By its own hold or gate, or by its queue's.
    Held,
    /// It waits, but not for its turn.
    Hindered,
    /// It can never start, and in a strict queue keeps those behind it waiting.
    Unfit,
    Queued,
}

/// What a Workload says of its place in line.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket {
    pub order: QueueOrder,
    /// When its back-off ends.
    pub retry_at: Option<Time>,
    stage: Stage,
}

impl Ticket {
    pub fn of(workload: &Workload, config: &Config) -> Self {
        let reason = |name, status| {
            let found = conditions::find(workload.conditions(), name).filter(|it| it.status == status);
            found.map_or("", |condition| &condition.reason)
        };
        let is_out = workload.admission().is_some()
            || workload.metadata.deletion_timestamp.is_some()
            || workload::holds(workload, FINISHED)
            || !workload::is_active(workload)
            || workload::gated(workload, None).is_some()
            || reason(QUOTA_RESERVED, "False") == "OnHold";
        let stage = match reason(names::WAITING, "True") {
            _ if is_out => Stage::Out,
            "Held" => Stage::Held,
            "Never" => Stage::Unfit,
            "Budget" | "Dependency" | "ResourceQuota" | "UserLimit" => Stage::Hindered,
            _ => Stage::Queued,
        };
        let requeue = workload.status.as_ref().and_then(|status| status.requeue_state.as_ref());
        let retry_at = requeue.and_then(|state| state.requeue_at.as_ref()).map(time::to_model);
        Self { order: queue_order(workload, config), retry_at, stage }
    }

    /// Whether the scheduler would try it in its turn.
    pub fn competes(&self, strategy: Strategy, now: Time) -> bool {
        let blocks = self.stage == Stage::Unfit && strategy == Strategy::StrictFifo;
        (self.stage == Stage::Queued || blocks) && self.retry_at.is_none_or(|at| at <= now)
    }

    /// Kueue also lists those that cannot be tried, and those of a ClusterQueue that is stopped.
    fn is_pending(&self, queue: &ClusterQueue) -> bool {
        self.stage != Stage::Held || queue.stop != StopPolicy::None
    }
}

struct Waiter {
    queue: LocalQueueId,
    name: String,
    user: String,
    created: Option<Stamp>,
    owners: Vec<OwnerReference>,
    ticket: Ticket,
}

struct Route {
    cluster_queue: crate::model::Name,
    past_usage: u64,
    users: UserOrder,
}

/// Every Workload that waits, and the LocalQueues that are not stopped.
#[derive(Default)]
pub struct Waiting {
    waiters: Vec<Waiter>,
    routes: HashMap<LocalQueueId, Route>,
}

/// The query of a request.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Paging {
    offset: i64,
    limit: Option<i64>,
    /// muster's own: count only the Workloads that the scheduler would try.
    competing: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PendingWorkload {
    pub metadata: ObjectMeta,
    priority: i32,
    local_queue_name: String,
    pub position_in_cluster_queue: usize,
    position_in_local_queue: usize,
}

impl Waiting {
    pub fn add_workload(&mut self, workload: Workload, config: &Config) {
        let user = history::submitter(&workload, None).to_owned();
        let (ticket, meta) = (Ticket::of(&workload, config), workload.metadata);
        let Some(queue) = workload.spec.queue_name.filter(|_| ticket.stage != Stage::Out) else { return };
        let plain = |owner| OwnerReference { controller: None, block_owner_deletion: None, ..owner };
        self.waiters.push(Waiter {
            queue: LocalQueueId { namespace: meta.namespace.unwrap_or_default().into(), name: queue.into() },
            name: meta.name.unwrap_or_default(),
            user,
            created: meta.creation_timestamp,
            owners: meta.owner_references.iter().flatten().cloned().map(plain).collect(),
            ticket,
        });
    }

    pub fn add_local_queue(&mut self, stored: &LocalQueue, config: &Config) {
        let (queue, past_usage) = (queues::local_queue(stored), queues::past_usage(stored, config));
        if queue.stop == StopPolicy::None {
            let users = UserOrder::of(&stored.metadata, stored.status.as_ref());
            self.routes.insert(queue.id, Route { cluster_queue: queue.cluster_queue, past_usage, users });
        }
    }

    /// One page of the line of `queue`, or of the part of it that came through `only`.
    pub fn page<'a>(
        &'a self,
        queue: &ClusterQueue,
        only: Option<&'a LocalQueueId>,
        paging: &Paging,
        now: Time,
    ) -> impl Iterator<Item = PendingWorkload> + use<'a> {
        let is_counted = |waiter: &&Waiter| match paging.competing {
            true => waiter.ticket.competes(queue.strategy, now),
            false => waiter.ticket.is_pending(queue),
        };
        let with_usage = |waiter: &'a Waiter| {
            let route = self.routes.get(&waiter.queue).filter(|route| route.cluster_queue == queue.name)?;
            Some((if queue.usage_based { route.past_usage } else { 0 }, waiter))
        };
        let mut line: Vec<_> = self.waiters.iter().filter(is_counted).filter_map(with_usage).collect();
        line.sort_by_key(|(past_usage, waiter)| (*past_usage, waiter.ticket.order));
        let shared = UserOrder::shared(queue);
        deal_by_score(&mut line, |(past_usage, waiter)| {
            let order = shared.or(&self.routes.get(&waiter.queue)?.users);
            let group =
                ((!order.is_shared).then_some(&waiter.queue), past_usage, waiter.ticket.order.priority);
            Some((group, order.score(&waiter.user)?))
        });
        let mut lengths = HashMap::new();
        let numbered = line.into_iter().enumerate().map(move |(position, (_, waiter))| {
            (waiter, position, *lengths.entry(&waiter.queue).and_modify(|length| *length += 1).or_insert(0))
        });
        let count = |number: i64| usize::try_from(number).unwrap_or(0);
        numbered
            .filter(move |(waiter, ..)| only.is_none_or(|only| *only == waiter.queue))
            .skip(count(paging.offset))
            .take(count(paging.limit.unwrap_or(DEFAULT_LIMIT).min(HIGHEST_LIMIT)))
            .map(|(waiter, position_in_cluster_queue, position_in_local_queue)| PendingWorkload {
                metadata: ObjectMeta {
                    name: Some(waiter.name.clone()),
                    namespace: Some(waiter.queue.namespace.to_string()),
                    creation_timestamp: waiter.created.clone(),
                    owner_references: Some(waiter.owners.clone()).filter(|owners| !owners.is_empty()),
                    ..ObjectMeta::default()
                },
                priority: waiter.ticket.order.priority.0,
                local_queue_name: waiter.queue.name.to_string(),
                position_in_cluster_queue,
                position_in_local_queue,
            })
    }
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;

    const NOW: Time = Time::UNIX_EPOCH;

    fn patched<T: DeserializeOwned>(mut object: Value, patch: Value) -> T {
        json_patch::merge(&mut object, &patch);
        serde_json::from_str(&object.to_string()).unwrap()
    }

    fn marked(kind: &str, reason: &str) -> Value {
        let mark = json!({"type": kind, "status": "True", "reason": reason, "message": "", "lastTransitionTime": NOW});
        json!({"status": {"conditions": [mark]}})
    }

    fn shared(spec: Value) -> ClusterQueue {
        queues::cluster_queue(&patched(json!({"metadata": {"name": "shared"}}), json!({"spec": spec})))
    }

    impl Waiting {
        fn team(mut self, namespace: &str, patch: Value) -> Self {
            let metadata = json!({"name": "main", "namespace": namespace});
            let queue = patched(json!({"metadata": metadata, "spec": {"clusterQueue": "shared"}}), patch);
            self.add_local_queue(&queue, &Config::default());
            self
        }

        /// Each is younger than the last. Its namespace is its name's first letter.
        fn with(mut self, name: &str, patch: Value) -> Self {
            let version = self.waiters.len().to_string();
            let metadata = json!({"name": name, "namespace": name[..1], "resourceVersion": version});
            let workload = json!({"metadata": metadata, "spec": {"podSets": [], "queueName": "main"}});
            self.add_workload(patched(workload, patch), &Config::default());
            self
        }

        fn shown(&self, queue: &ClusterQueue, only: Option<&str>, query: &str) -> String {
            let only =
                only.map(|namespace| LocalQueueId { namespace: namespace.into(), name: "main".into() });
            let page = self.page(queue, only.as_ref(), &serde_urlencoded::from_str(query).unwrap(), NOW);
            let word = |it: PendingWorkload| {
                let name = it.metadata.name.unwrap();
                format!("{name}:{}:{}", it.position_in_cluster_queue, it.position_in_local_queue)
            };
            page.map(word).collect::<Vec<_>>().join(" ")
        }
    }

    fn two_teams() -> Waiting {
        Waiting::default().team("a", json!({})).team("b", json!({}))
    }

    #[test]
    fn positions_go_by_priority_then_age_and_ignore_paging() {
        let waiting = (two_teams().team("c", json!({"spec": {"clusterQueue": "other"}})))
            .with("a1", json!({}))
            .with("c1", json!({}))
            .with("b1", json!({}))
            .with("a2", json!({"spec": {"priority": 5}}))
            .with("a3", json!({}));
        for (only, query, expected) in [
            (None, "", "a2:0:0 a1:1:1 b1:2:0 a3:3:2"),
            (None, "offset=1&limit=2", "a1:1:1 b1:2:0"),
            (Some("a"), "offset=2", "a3:3:2"),
            (Some("b"), "offset=-1", "b1:2:0"),
            (None, "limit=-1", ""),
            (None, "offset=9223372036854775807", ""),
        ] {
            assert_eq!(waiting.shown(&shared(json!({})), only, query), expected, "{query}");
        }
    }

    #[test]
    fn those_that_cannot_be_tried_are_listed_and_those_that_want_no_quota_are_not() {
        let waiting = (two_teams().team("c", json!({"spec": {"stopPolicy": "Hold"}})))
            .with("a-huge", marked(names::WAITING, "Never"))
            .with("a-resting", json!({"status": {"requeueState": {"requeueAt": "2030-01-01T00:00:00Z"}}}))
            .with("a-held", marked(names::WAITING, "Held"))
            .with("a-done", marked(FINISHED, "Failed"))
            .with("a-inactive", json!({"spec": {"active": false}}))
            .with("c-stopped", json!({}))
            .with("b-next", marked(names::WAITING, "Quota"));
        let (open, stopped) = (shared(json!({})), shared(json!({"stopPolicy": "Hold"})));
        assert_eq!(waiting.shown(&open, None, ""), "a-huge:0:0 a-resting:1:1 b-next:2:0");
        assert_eq!(waiting.shown(&open, None, "competing=true"), "b-next:0:0");
        let strict = shared(json!({"queueingStrategy": "StrictFIFO"}));
        assert_eq!(waiting.shown(&strict, None, "competing=true"), "a-huge:0:0 b-next:1:0");
        assert_eq!(waiting.shown(&stopped, None, "offset=2"), "a-held:2:2 b-next:3:0");
    }

    #[test]
    fn past_usage_comes_before_priority_only_in_a_usage_based_queue() {
        let past = json!({"consumedResources": {"cpu": "9"}, "lastUpdate": NOW});
        let waiting = two_teams()
            .team("a", json!({"status": {"fairSharing": {"admissionFairSharingStatus": past}}}))
            .with("a1", json!({"spec": {"priority": 5}}))
            .with("b1", json!({}));
        let by_usage = shared(json!({"admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"}}));
        assert_eq!(waiting.shown(&by_usage, None, ""), "b1:0:0 a1:1:0");
        assert_eq!(waiting.shown(&shared(json!({})), None, ""), "a1:0:0 b1:1:0");
    }
}
