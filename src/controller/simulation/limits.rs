//! Queues that cap and order their users and have budgets, and the check that no admission gets past them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::api_server::Change;
use super::ledger::LAG;
use super::objects::{GPU, Object};
use super::setup::{TEAMS, cluster_key};
use super::{Action, Actor, STORM, World};
use crate::api::names;
use crate::model::Time;

/// As many as the largest job needs.
const CAP: i64 = 16;
const AMPLE: &str = "99999/day";
const SPENT: &str = "0/day";

#[derive(Default)]
pub struct Limits {
    pub are_set: bool,
    /// By ClusterQueue.
    spent_since: BTreeMap<String, Time>,
    /// The Workloads that a cancelled or deposed leader's write has given something.
    unfenced: BTreeSet<String>,
    stopped: BTreeSet<String>,
}

/// Two people submit the jobs by turns.
pub fn user_of(object: &Value) -> String {
    let number = object.name().strip_prefix("job-").and_then(|rest| rest.get(..2)?.parse::<usize>().ok());
    ["ada", "bob"][number.unwrap_or(0) % 2].into()
}

/// Those of the pods that it still needs.
fn gpus(workload: &Value) -> i64 {
    let count = |list: &str, name: &Value| {
        workload
            .items(list)
            .iter()
            .find(|it| it["name"] == *name)
            .and_then(|it| it["count"].as_i64())
            .unwrap_or(0)
    };
    let of_set = |set: &Value| {
        let admitted = set["count"].as_i64()?;
        let needed = count("/spec/podSets", &set["name"]) - count("/status/reclaimablePods", &set["name"]);
        (set["resourceUsage"][GPU].as_str()?.parse::<i64>().ok()? * needed.min(admitted))
            .checked_div(admitted)
    };
    let sets = workload.items("/status/admission/podSetAssignments").iter();
    sets.filter(|_| !workload.holds("Finished")).filter_map(of_set).sum()
}

impl World {
    pub(super) fn set_limits(&mut self, objects: &mut [Value]) {
        let annotations = json!({names::MAX_GPUS_PER_USER: CAP.to_string(), names::FAIR_USERS: "2m", names::GPU_HOURS: AMPLE});
        for queue in objects.iter_mut().filter(|object| object["kind"] == "ClusterQueue") {
            json_patch::merge(queue, &json!({"metadata": {"annotations": annotations}}));
        }
        for team in TEAMS {
            let from = self.random.i64(0..STORM.num_milliseconds() / 2);
            for (at, budget) in [(from, SPENT), (from + 150_000, AMPLE)] {
                let patch = json!({"metadata": {"annotations": {names::GPU_HOURS: budget}}});
                self.after(at..at + 1, Action::Undo(cluster_key("ClusterQueue", team), patch));
            }
        }
    }

    pub(super) fn check_limits(&mut self, actor: Actor, change: &Change) {
        let (limits, Some(new)) = (&mut self.limits, change.after.as_deref()) else { return };
        if change.key.0 == "ClusterQueue" {
            match new["metadata"]["annotations"][names::GPU_HOURS] == SPENT {
                true => _ = limits.spent_since.entry(new.name().into()).or_insert(change.at),
                false => _ = limits.spent_since.remove(new.name()),
            }
        }
        // A stopped job says that it needs all its pods again, a write before its admission goes.
        if !new.holds("Evicted") {
            limits.stopped.remove(new.uid());
        } else if change.before.as_deref().is_some_and(|old| gpus(old) < gpus(new)) {
            limits.stopped.insert(new.uid().into());
        }
        let admission = |it: &Value| it["status"]["admission"].clone();
        let is_given_more = |old: &Value| gpus(new) > gpus(old) && admission(old) != admission(new);
        if !limits.are_set
            || change.key.0 != "Workload"
            || !change.before.as_deref().is_some_and(is_given_more)
        {
            return;
        } else if actor != Actor::Muster {
            limits.unfenced.insert(new.uid().into());
            return;
        }
        let payer = |it: &Value| {
            (
                it.text("/status/admission/clusterQueue").to_owned(),
                it["metadata"]["annotations"][names::USER].clone(),
            )
        };
        let theirs = self
            .api
            .list("Workload")
            .filter(|it| payer(it) == payer(new) && !limits.unfenced.contains(it.uid()))
            .filter(|it| !limits.stopped.contains(it.uid()));
        let (held, (queue, user)) = (theirs.map(|it| gpus(it)).sum::<i64>(), payer(new));
        if held > CAP {
            self.checker.breaks(format!("{} takes the user {user} to {held} GPUs in {queue}", new.name()));
        } else if limits.spent_since.get(&queue).is_some_and(|since| change.at - *since > LAG) {
            self.checker.breaks(format!("{} is given GPUs in {queue}, which has no budget", new.name()));
        }
    }
}
