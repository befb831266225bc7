//! A manager's worker clusters, and the checks and queues that lead to them.

use std::collections::BTreeMap;

use super::{Origin, Problem, Report, Setup};
use crate::api::conditions;
use crate::api::kueue::{AdmissionCheck, MultiKueueCluster, MultiKueueConfig};
use crate::model::{ClusterQueue, Name};

#[derive(Default)]
pub struct Fleet {
    /// Only those that dispatch.
    pub checks: BTreeMap<Name, AdmissionCheck>,
    pub configs: BTreeMap<Name, MultiKueueConfig>,
    pub clusters: BTreeMap<Name, MultiKueueCluster>,
}

impl Setup {
    /// Whether its jobs run in other clusters.
    pub(super) fn dispatches(&self, queue: &ClusterQueue) -> bool {
        queue.checks.iter().any(|rule| self.fleet.checks.contains_key(&rule.check))
    }

    pub(super) fn leads_elsewhere(&self, namespace: &str, queue: &str) -> bool {
        let local =
            self.local_queues.iter().find(|it| (&*it.id.namespace, &*it.id.name) == (namespace, queue));
        local.and_then(|it| self.cluster_queues.get(&it.cluster_queue)).is_some_and(|it| self.dispatches(it))
    }
}

pub fn check(setup: &Setup, origin: Origin, report: &mut Report) {
    let Fleet { checks, configs, clusters } = &setup.fleet;
    let mut add =
        |kind: &str, name: &Name, why| report.add(Problem::WorkerUnusable, format!("{kind} {name}"), why);
    for (name, cluster) in clusters {
        let stored = cluster.activity().filter(|it| it.status != "True").map(|it| it.message.clone());
        let is_unseen = origin != Origin::Files && cluster.activity().is_none();
        let unseen = is_unseen.then(|| "the controller has not reached it yet".into());
        if let Some(why) = cluster.secret().err().or(stored).or(unseen) {
            add("MultiKueueCluster", name, format!("is inactive: {}.", why.trim_end_matches('.')));
        }
    }
    for (name, config) in configs.iter().filter(|_| origin != Origin::Files || !clusters.is_empty()) {
        for missing in config.spec.clusters.iter().filter(|it| !clusters.contains_key(it.as_str())) {
            add(
                "MultiKueueConfig",
                name,
                format!("names MultiKueueCluster {missing:?}, which does not exist."),
            );
        }
    }
    for (name, check) in checks {
        let stored = check.status.as_ref().and_then(|it| conditions::find(&it.conditions, "Active"));
        let why = match (check.fleet(), stored) {
            (_, Some(stored)) if stored.reason == "BadConfig" => stored.message.clone(),
            (None, _) => "spec.parameters must name a MultiKueueConfig".into(),
            (Some(config), _) if !configs.is_empty() && !configs.contains_key(config) => {
                format!("MultiKueueConfig {config:?} does not exist")
            }
            _ => continue,
        };
        add("AdmissionCheck", name, format!("is inactive: {why}."));
    }
    for (name, queue) in &setup.cluster_queues {
        let rules: Vec<_> = queue.checks.iter().filter(|rule| checks.contains_key(&rule.check)).collect();
        let flavors = || queue.groups.iter().flat_map(|group| &group.flavors);
        match rules[..] {
            [_, _, ..] => {
                add("ClusterQueue", name, "has several MultiKueue checks, so its jobs are rejected.".into())
            }
            [only]
                if !only.on_flavors.is_empty()
                    && flavors().any(|it| !only.on_flavors.contains(&it.flavor)) =>
            {
                add(
                    "ClusterQueue",
                    name,
                    "has a MultiKueue check on only some flavors; it must be on all.".into(),
                );
            }
            _ => {}
        }
    }
}
