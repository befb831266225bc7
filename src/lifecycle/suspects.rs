//! Evidence against nodes, and when there is enough to set one aside.
//!
//! A job's failure counts against a node only once the same job has done well without that node, so
//! no number of faulty jobs takes a healthy node away from others.

use std::collections::{BTreeMap, BTreeSet};

use super::pods::NODE_REJECTED;
use super::request::{Clock, STEADY_RUN};
use crate::api::attempt::Attempt;
use crate::api::config::SetAside;
use crate::api::time;
use crate::model::{Name, Pod, Span, Time};

/// The shortest run that clears a job.
const SHORTEST_PROOF: Span = Span::minutes(1);

/// Against a node, by a job. Each job counts once, but each time that a kubelet turned it away counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Evidence {
    pub node: Name,
    job: Name,
    rejected_at: Option<Time>,
}

#[derive(Debug, Default)]
pub struct Suspects {
    /// With the time of each fault.
    evidence: BTreeMap<Evidence, Time>,
    /// Faults before a node was last set aside or released no longer count.
    pardoned: BTreeMap<Name, Time>,
    aside: BTreeSet<Name>,
}

/// The node that may have caused an attempt to end. A job runs out of memory on any node.
pub fn node_to_avoid(attempt: &Attempt) -> Option<&str> {
    let is_suspect =
        if attempt.cluster_fault { attempt.cause == NODE_REJECTED } else { attempt.cause != "OutOfMemory" };
    attempt.node.as_deref().filter(|_| is_suspect)
}

/// How well a job's present attempt is going.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    WholeSince(Time),
    Succeeded,
}

/// The nodes that earlier attempts failed on, and that the present one shows to have been at fault.
pub fn cleared(
    job: &Name,
    attempts: &[Attempt],
    progress: Progress,
    pods: &[&Pod],
    clock: &mut Clock,
) -> Vec<(Evidence, Time)> {
    let evidence = |attempt: &Attempt| {
        let node = node_to_avoid(attempt).filter(|_| !attempt.cluster_fault)?;
        let ended = time::to_model(&attempt.ended_at);
        let lasted =
            attempt.started_at.as_ref().map_or(STEADY_RUN, |started| ended - time::to_model(started));
        let is_elsewhere = !pods.is_empty() && pods.iter().all(|pod| pod.node.as_deref() != Some(node));
        let does_well = match progress {
            Progress::WholeSince(since) => {
                is_elsewhere && clock.elapsed(since, (lasted * 2).max(SHORTEST_PROOF))
            }
            Progress::Succeeded => is_elsewhere,
        };
        does_well.then(|| (Evidence { node: node.into(), job: job.clone(), rejected_at: None }, ended))
    };
    attempts.iter().filter_map(evidence).collect()
}

/// A kubelet that cannot hand out the devices for which muster found room on its node is at fault.
pub fn rejection(job: &Name, pod: &Pod) -> Option<(Evidence, Time)> {
    let is_rejected = pod.disruption.as_deref() == Some("UnexpectedAdmissionError");
    let node = pod.node.clone().filter(|_| is_rejected && pod.pinned_to == pod.node)?;
    Some((Evidence { node, job: job.clone(), rejected_at: Some(pod.created) }, pod.created))
}

impl Suspects {
    /// Says whether it is new.
    pub fn record(&mut self, evidence: Evidence, at: Time) -> bool {
        self.evidence.insert(evidence, at).is_none()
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

    /// How many faults count against the node, if that is enough to set it aside and the cap allows it.
    pub fn verdict(&self, node: &str, nodes: usize, rules: &SetAside, now: Time) -> Option<usize> {
        let pardoned = self.pardoned.get(node).map_or(i64::MIN, Time::timestamp);
        let counts = |(evidence, at): &(&Evidence, &Time)| {
            *evidence.node == *node && now - **at <= rules.within && at.timestamp() >= pardoned
        };
        let faults = self.evidence.iter().filter(counts).count();
        // Rounded up, so that a small cluster can spare one node, though never its last.
        let cap = (nodes * rules.max_percent as usize).div_ceil(100).min(nodes.saturating_sub(1));
        let is_due = rules.after_jobs > 0 && faults >= rules.after_jobs as usize;
        (is_due && self.aside.len() < cap && !self.aside.contains(node)).then_some(faults)
    }

    pub fn forget_old(&mut self, rules: &SetAside, now: Time) {
        self.evidence.retain(|_, at| now - *at <= rules.within);
        self.pardoned.retain(|_, at| now - *at <= rules.within);
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::{at, running};
    use super::*;
    use crate::api::config::Config;

    /// An attempt that ended on the node `bad` at second 0.
    fn crash(cause: &str, lasted: i64) -> Attempt {
        let attempt = serde_json::json!({
            "number": 1, "cause": cause, "message": "", "clusterFault": false, "node": "bad",
            "startedAt": time::from_model(at(-lasted)), "endedAt": time::from_model(at(0)),
        });
        serde_json::from_value(attempt).unwrap()
    }

    #[test]
    fn a_job_is_cleared_by_doing_better_on_another_node() {
        let is_cleared = |attempt, node, progress, second| {
            let pods = [&running("rank", node)];
            !cleared(&"job".into(), &[attempt], progress, &pods, &mut Clock::new(at(second))).is_empty()
        };
        let whole = Progress::WholeSince(at(0));
        assert!(!is_cleared(crash("PodFailed", 90), "good", whole, 100), "it may be about to fail as it did");
        assert!(is_cleared(crash("PodFailed", 90), "good", whole, 200));
        assert!(!is_cleared(crash("PodFailed", 900), "good", whole, 900));
        assert!(is_cleared(crash("PodFailed", 90), "good", Progress::Succeeded, 1));
        assert!(!is_cleared(crash("PodFailed", 90), "bad", Progress::Succeeded, 200));
        assert!(!is_cleared(crash("OutOfMemory", 90), "good", Progress::Succeeded, 200));
    }

    #[test]
    fn only_recent_faults_of_different_jobs_since_a_release_count() {
        let (mut suspects, rules) = (Suspects::default(), Config::default().faults.set_aside);
        let blame = |suspects: &mut Suspects, job: &str| {
            suspects.record(Evidence { node: "bad".into(), job: job.into(), rejected_at: None }, at(0))
        };
        let fresh = ["stubborn", "stubborn", "second"].map(|job| blame(&mut suspects, job));
        assert_eq!((fresh, suspects.verdict("bad", 10, &rules, at(1))), ([true, false, true], None));
        blame(&mut suspects, "third");
        assert_eq!(suspects.verdict("bad", 10, &rules, at(1)), Some(3));
        assert_eq!(suspects.verdict("bad", 1, &rules, at(1)), None, "the last node stays");
        assert_eq!(suspects.verdict("bad", 10, &rules, at(7200)), None);

        suspects.observe(&"bad".into(), true, at(2));
        suspects.observe(&"bad".into(), false, at(3));
        assert_eq!(suspects.verdict("bad", 10, &rules, at(4)), None);
    }
}
