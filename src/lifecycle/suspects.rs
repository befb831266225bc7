//! Nodes on which different jobs keep failing first, and when to set one aside.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::appwrapper::Attempt;
use crate::api::config::SetAside;
use crate::api::time;
use crate::model::{Name, Time};

#[derive(Debug, Default)]
pub struct Suspects {
    /// By job UID and attempt: the node that is blamed, and when.
    blames: BTreeMap<(Name, u32), (Name, Time)>,
    /// Failures before a node was last set aside or released no longer count.
    pardoned: BTreeMap<Name, Time>,
    aside: BTreeSet<Name>,
}

/// The node that may have caused an attempt to end. A job runs out of memory on any node.
pub fn blamed_node(attempt: &Attempt) -> Option<&str> {
    attempt.node.as_deref().filter(|_| !attempt.cluster_fault && attempt.cause != "OutOfMemory")
}

impl Suspects {
    /// Takes in a job's history, and returns the nodes that it blames for the first time.
    pub fn record(&mut self, job: &Name, attempts: &[Attempt]) -> Vec<Name> {
        let mut fresh = Vec::new();
        for attempt in attempts {
            let key = (job.clone(), attempt.number);
            match blamed_node(attempt).map(Name::from) {
                None => drop(self.blames.remove(&key)),
                Some(node) => {
                    if self.blames.insert(key, (node.clone(), time::to_model(&attempt.ended_at))).is_none() {
                        fresh.push(node);
                    }
                }
            }
        }
        fresh
    }

    pub fn observe(&mut self, node: &Name, is_aside: bool, now: Time) {
        let changed = if is_aside { self.aside.insert(node.clone()) } else { self.aside.remove(node) };
        if changed {
            self.pardoned.insert(node.clone(), now);
        }
    }

    pub fn aside(&self) -> impl Iterator<Item = &Name> {
        self.aside.iter()
    }

    /// How many jobs blame the node, if that is enough to set it aside and the cap allows it.
    pub fn verdict(&self, node: &str, nodes: usize, rules: &SetAside, now: Time) -> Option<usize> {
        let pardoned = self.pardoned.get(node).map_or(i64::MIN, Time::timestamp);
        let counts = |(blamed, at): &(Name, Time)| {
            **blamed == *node && now - *at <= rules.within && at.timestamp() >= pardoned
        };
        let jobs: BTreeSet<&Name> =
            self.blames.iter().filter(|(_, blame)| counts(blame)).map(|((job, _), _)| job).collect();
        // Rounded up, so that a small cluster can spare one node, though never its last.
        let cap = (nodes * rules.max_percent as usize).div_ceil(100).min(nodes.saturating_sub(1));
        let is_due = rules.after_jobs > 0 && jobs.len() >= rules.after_jobs as usize;
        (is_due && self.aside.len() < cap && !self.aside.contains(node)).then_some(jobs.len())
    }

    pub fn forget_old(&mut self, rules: &SetAside, now: Time) {
        self.blames.retain(|_, (_, at)| now - *at <= rules.within);
        self.pardoned.retain(|_, at| now - *at <= rules.within);
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::at;
    use super::*;
    use crate::api::config::Config;

    fn crash(number: u32, cause: &str, second: i64) -> Attempt {
        let attempt = serde_json::json!({
            "number": number, "cause": cause, "message": "", "clusterFault": false, "node": "bad",
            "endedAt": time::from_model(at(second)),
        });
        serde_json::from_value(attempt).unwrap()
    }

    #[test]
    fn only_recent_crashes_of_different_jobs_since_a_release_count() {
        let (mut suspects, rules) = (Suspects::default(), Config::default().faults.set_aside);
        suspects.record(&"stubborn".into(), &[1, 2, 3].map(|number| crash(number, "PodFailed", 0)));
        suspects.record(&"greedy".into(), &[crash(1, "OutOfMemory", 0)]);
        suspects.record(&"second".into(), &[crash(1, "PodFailed", 0)]);
        assert_eq!(suspects.verdict("bad", 10, &rules, at(1)), None);
        suspects.record(&"third".into(), &[crash(1, "PodFailed", 1)]);
        assert_eq!(suspects.verdict("bad", 10, &rules, at(1)), Some(3));
        assert_eq!(suspects.verdict("bad", 1, &rules, at(1)), None, "the last node stays");
        assert_eq!(suspects.verdict("bad", 10, &rules, at(7200)), None);

        suspects.observe(&"bad".into(), true, at(2));
        suspects.observe(&"bad".into(), false, at(3));
        assert_eq!(suspects.verdict("bad", 10, &rules, at(4)), None);
    }
}
