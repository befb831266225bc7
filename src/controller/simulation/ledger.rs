//! The checker's own account of quota and room.

use serde_json::Value;

use super::World;
use super::api_server::is_finished;
use super::autoscaler::is_placeholder;
use super::jobs::rank_of;
use super::kubelet::ROOM;
use super::objects::{GPU, Object, node_key};
use super::setup::{TEAMS, cluster_key};
use crate::model::{Span, Time};

/// How old the knowledge behind a write can be: a silent watch, and a request that is held up.
pub const LAG: Span = Span::seconds(21 + 14);

/// The GPU quota of each ClusterQueue from some time on, and whether they lend to each other.
pub struct Quotas {
    since: Time,
    gpus: [u32; 2],
    pub are_shared: bool,
}

impl World {
    pub(super) fn note_quotas(&mut self) {
        let queues = TEAMS.map(|team| self.api.get(&cluster_key("ClusterQueue", team)));
        let nominal = "/spec/resourceGroups/0/flavors/0/resources/0/nominalQuota";
        self.checker.quotas.push(Quotas {
            since: self.api.now,
            gpus: queues.map(|queue| queue.and_then(|it| it.pointer(nominal)?.as_u64()).unwrap_or(0) as u32),
            are_shared: queues.iter().all(|queue| queue.is_some_and(|it| it["spec"]["cohortName"] == "lab")),
        });
    }

    /// The quotas that were in force at some time from `since` to `until`.
    pub(super) fn quotas_between(&self, since: Time, until: Time) -> impl Iterator<Item = &Quotas> {
        let all = &self.checker.quotas;
        let first = all.iter().rposition(|quotas| quotas.since <= since).unwrap_or(0);
        all[first..].iter().take_while(move |quotas| quotas.since <= until)
    }

    /// The queue that a pod is charged to, and when its job was admitted.
    fn charge(&self, pod: &Value) -> Option<(usize, Time)> {
        // Quota is given back for a pod that is stuck on a dead node.
        let is_stuck = || pod.time("/metadata/deletionTimestamp").is_some_and(|due| due < self.api.now);
        if is_finished(pod) || is_stuck() || self.checker.unfenced.contains(pod.uid()) {
            return None;
        }
        // A leader that finds neither a job nor its Workload cannot charge its pods.
        let vanished = self.checker.jobs[rank_of(pod)?.0].vanished;
        let is_forgotten = vanished.zip(self.leader.as_ref()).is_some_and(|(at, it)| at < it.since + LAG);
        self.checker.charges.get(pod.uid()).copied().filter(|_| !is_forgotten)
    }

    /// Lowering a quota evicts nobody, so a queue is held to the quota of its latest admission.
    pub(super) fn check_quota(&mut self, queue: usize) {
        let charges: Vec<_> =
            self.api.list("Pod").filter_map(|pod| Some((self.charge(pod)?, pod.requests(GPU)))).collect();
        let admissions = charges.iter().filter(|((of, _), _)| *of == queue).map(|((_, at), _)| *at);
        let Some(latest) = admissions.max() else { return };
        let used = [0, 1].map(|queue| {
            let earlier = charges.iter().filter(|((of, at), _)| *of == queue && *at <= latest);
            earlier.map(|(_, gpus)| gpus).sum::<u32>()
        });
        let fits = |Quotas { gpus, are_shared, .. }: &Quotas| match are_shared {
            true => used[0] + used[1] <= gpus[0] + gpus[1],
            false => used[queue] <= gpus[queue],
        };
        if !self.quotas_between(latest - LAG, latest).any(fits) {
            let quotas = self.quotas_between(latest, latest).last().map(|quotas| quotas.gpus);
            self.checker.breaks(format!("quota is booked twice: the queues use {used:?} of {quotas:?}"));
        }
    }

    /// Whether its job was admitted before its node was made again, and this leader may not have seen that gone.
    /// A slot on a deleted node is in no pool.
    fn is_older_than_its_node(&self, pod: &Value) -> bool {
        let made = self.api.get(&node_key(pod.pin())).and_then(|it| it.time("/metadata/creationTimestamp"));
        self.checker.charges.get(pod.uid()).is_some_and(|(_, admitted)| Some(*admitted) < made)
            && self.leader.as_ref().is_none_or(|leader| Some(leader.since + LAG) > made)
    }

    /// A pinned pod does not fit its node. Only what muster could not know of may be in its way.
    pub(super) fn check_room(&mut self, pod: &Value) {
        let since = pod.time("/metadata/creationTimestamp").map(|created| created - LAG);
        let is_known = |other: &Value| match other.pin() {
            "" if is_placeholder(other) => false,
            "" => rank_of(other).is_none() && other.time("/metadata/creationTimestamp") < since,
            _ => !self.checker.unfenced.contains(other.uid()),
        };
        let neighbours = self.api.list("Pod").filter(|it| it.node() == pod.pin() && !is_finished(it));
        let known: Vec<&Value> = neighbours.map(|it| &**it).filter(|it| is_known(it)).chain([pod]).collect();
        let mut limits =
            ROOM.iter().filter(|(resource, _)| *resource == GPU || !self.checker.cannot_know_pods);
        if is_known(pod)
            && limits.any(|(name, all)| known.iter().map(|it| it.requests(name)).sum::<u32>() > *all)
        {
            let (name, node) = (pod.name(), pod.pin());
            self.checker.breaks(format!("room is booked twice: {name} is pinned to {node}, which is full"));
        } else if is_known(pod)
            && self.rivals(pod.pin(), pod).any(|it| is_known(it) && !self.is_older_than_its_node(it))
            && !self.is_older_than_its_node(pod)
        {
            self.checker.breaks(format!("{} is pinned to the pool of a pod that repels it", pod.name()));
        }
    }
}
