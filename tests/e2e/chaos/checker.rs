//! The simulation's verdict rules, applied to what watches saw of a real run.
//!
//! A sandbox pod exits with 0 only when it has run its whole time, so its phase tells whether it did its work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::harness::*;

/// How long after a cause a pod may still be made, and then be stopped for it: a new leader's wait, and some lag.
const REACTION: Duration = Duration::from_secs(25);
/// How long a leader may take to put a pod's success on record.
const RECORDING: Duration = Duration::from_secs(3);
/// `bindDeadline`, less some lag.
const SLOW_BINDING: Duration = Duration::from_secs(55);

/// What a job asks for.
#[derive(Default)]
pub struct Plan {
    pub ranks: usize,
    /// Independent pods go on when one of them fails.
    pub is_gang: bool,
    /// How many of its own faults it survives.
    pub retries: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Strike {
    Crash,
    Eviction,
}

#[derive(Default)]
struct JobRecord {
    plan: Plan,
    /// In the order of their creation.
    pods: Vec<PodRecord>,
    /// Every node that it was ever placed on.
    nodes: BTreeSet<String>,
    preempted: Vec<Instant>,
    has_finished: bool,
}

struct PodRecord {
    uid: String,
    name: String,
    rank: String,
    created: Instant,
    /// When it was first seen pinned, and so free to start.
    released: Option<Instant>,
    is_slow_to_bind: bool,
    is_running: bool,
    is_gone: bool,
    did_its_work: bool,
    /// When it showed success, if nothing had told it to stop.
    succeeded: Option<Instant>,
    /// When it failed with nothing having told it to stop.
    died: Option<Instant>,
    /// When it was deleted while it ran.
    stopped: Option<Instant>,
    struck: Option<(Strike, Instant)>,
}

struct Outage {
    node: String,
    from: Instant,
    until: Instant,
}

#[derive(Default)]
pub struct Checker {
    jobs: BTreeMap<String, JobRecord>,
    outages: Vec<Outage>,
    /// The last version of each pod that runs, by UID.
    pub running: BTreeMap<String, Value>,
}

impl Checker {
    pub fn expect(&mut self, job: &str, plan: Plan) {
        self.jobs.insert(job.into(), JobRecord { plan, ..JobRecord::default() });
    }

    pub fn unfinished(&self) -> usize {
        self.jobs.values().filter(|job| !job.has_finished).count()
    }

    pub fn preempted(&self) -> usize {
        self.jobs.values().filter(|job| !job.preempted.is_empty()).count()
    }

    pub fn note_strike(&mut self, pod: &Value, strike: Strike) {
        let record = self.record_of(pod);
        // A crash that was ordered stays the job's own fault.
        if !matches!(record.struck, Some((Strike::Crash, _))) {
            record.struck = Some((strike, Instant::now()));
        }
    }

    /// The node has just come back.
    pub fn note_outage(&mut self, node: &str, from: Instant) {
        self.outages.push(Outage { node: node.into(), from, until: Instant::now() });
    }

    /// A leader has just taken over. Nothing tells it of a success whose pod was deleted before that was on record.
    pub fn note_new_leader(&mut self, old_one_last_wrote: Instant) {
        for pod in self.jobs.values_mut().flat_map(|job| &mut job.pods).filter(|pod| pod.is_gone) {
            pod.succeeded.take_if(|at| *at + RECORDING > old_one_last_wrote);
        }
    }

    pub fn see_pod(&mut self, pod: &Value, is_gone: bool) {
        let (now, record) = (Instant::now(), self.record_of(pod));
        if pod.items("/spec/schedulingGates").is_empty() {
            let released = *record.released.get_or_insert(now);
            record.is_slow_to_bind |= pod.node().is_empty() && now - released > SLOW_BINDING;
        }
        let is_deleted = is_gone || pod.is_deleted();
        let is_told_to_stop = is_deleted || pod.holds("DisruptionTarget");
        match pod.phase() {
            "Running" if is_deleted && record.is_running => record.stopped = Some(now),
            "Succeeded" if !is_told_to_stop => _ = record.succeeded.get_or_insert(now),
            "Failed" if !is_told_to_stop => _ = record.died.get_or_insert(now),
            _ => {}
        }
        record.is_gone = is_gone;
        record.did_its_work |= pod.phase() == "Succeeded";
        record.is_running = pod.phase() == "Running" && !is_deleted;
        match record.is_running {
            true => self.running.insert(pod.uid().into(), pod.clone()),
            false => self.running.remove(pod.uid()),
        };
    }

    pub fn see_workload(&mut self, workload: &Value) {
        let Some(job) = self.jobs.get_mut(workload.text("/metadata/ownerReferences/0/name")) else { return };
        job.has_finished |= workload.holds("Finished");
        job.preempted.extend(workload.holds("Preempted").then(Instant::now));
        for assignment in workload.items("/status/admission/podSetAssignments") {
            for slice in assignment.items("/topologyAssignment/slices") {
                let hosts = &slice["valuesPerLevel"][0];
                let [prefix, suffix] = ["/individual/prefix", "/individual/suffix"].map(|at| hosts.text(at));
                let roots = hosts.items("/individual/roots").iter();
                job.nodes.extend(roots.map(|root| format!("{prefix}{}{suffix}", root.text(""))));
                job.nodes.extend(hosts["universal"].as_str().map(String::from));
            }
        }
    }

    fn record_of(&mut self, pod: &Value) -> &mut PodRecord {
        let label = |key: &str| pod["metadata"]["labels"][key].as_str();
        let job = label("training.kubeflow.org/job-name").or(label("batch.kubernetes.io/job-name"));
        let pods = &mut self.jobs.get_mut(job.unwrap()).unwrap().pods;
        let at = pods.iter().position(|known| known.uid == pod.uid()).unwrap_or_else(|| {
            pods.push(PodRecord {
                uid: pod.uid().into(),
                name: pod.name().into(),
                rank: label("batch.kubernetes.io/job-completion-index").unwrap_or(pod.name()).into(),
                created: Instant::now(),
                released: None,
                is_slow_to_bind: false,
                is_running: false,
                is_gone: false,
                did_its_work: false,
                succeeded: None,
                died: None,
                stopped: None,
                struck: None,
            });
            pods.len() - 1
        });
        &mut pods[at]
    }

    /// The rules that a job broke, given its last version.
    pub fn judge(&self, object: &Value) -> Vec<String> {
        let job = &self.jobs[object.name()];
        let untrue = job.untrue_verdict(object).map(|why| format!("{} {why}", object.name()));
        let rerun = job.rerun().map(|pod| format!("finished work is run again: {}", pod.name));
        let stopped =
            job.pods.iter().filter(|pod| pod.stopped.is_some_and(|at| !self.has_cause(job, pod, at)));
        let stopped = stopped.map(|pod| format!("a healthy pod is stopped without a cause: {}", pod.name));
        untrue.into_iter().chain(rerun).chain(stopped).collect()
    }

    /// The causes are those of docs/fault-tolerance.md that this run can bring about.
    fn has_cause(&self, job: &JobRecord, pod: &PodRecord, stopped: Instant) -> bool {
        let bears =
            |from: Instant, until: Instant| from <= stopped + REACTION && pod.created <= until + REACTION;
        let mut peers = job.pods.iter().filter(|peer| job.plan.is_gang || peer.uid == pod.uid);
        let is_at_fault = |peer: &PodRecord| {
            peer.struck.map(|(_, at)| at).into_iter().chain(peer.died).any(|at| bears(at, at))
        };
        peers.any(is_at_fault)
            || job.preempted.iter().any(|at| bears(*at, *at))
            || self.outages.iter().any(|it| job.nodes.contains(&it.node) && bears(it.from, it.until))
            || job.pods.iter().any(|peer| peer.is_slow_to_bind)
    }
}

impl JobRecord {
    fn untrue_verdict(&self, object: &Value) -> Option<String> {
        // A pod that died with its node's power, and was reported only when the node was back, counts too.
        let is_own = |pod: &&PodRecord| pod.died.is_some() || matches!(pod.struck, Some((Strike::Crash, _)));
        let faults = self.pods.iter().filter(is_own).count();
        let spent = object.number("/status/resettingCount") as usize;
        match succeeded(object) {
            Some(true) if !self.is_done() => Some("has succeeded, and its work is not done".into()),
            Some(false) if faults <= self.plan.retries => {
                Some(format!("has failed of {faults} faults, with {} retries", self.plan.retries))
            }
            _ => (spent > faults).then(|| format!("has spent {spent} retries on {faults} faults")),
        }
    }

    /// Of a gang, only the last pod of each rank counts.
    fn is_done(&self) -> bool {
        let counted = self.pods.iter().filter(|pod| self.plan.is_gang || pod.did_its_work);
        let latest: BTreeMap<_, _> = counted.map(|pod| (&pod.rank, pod.did_its_work)).collect();
        latest.values().filter(|did_its_work| **did_its_work).count() == self.plan.ranks
    }

    /// A pod that was let start when every rank had shown success. A gang's new pod begins the count again.
    fn rerun(&self) -> Option<&PodRecord> {
        let mut starts: Vec<_> = self.pods.iter().filter_map(|pod| Some((pod.released?, pod))).collect();
        starts.sort_by_key(|(at, _)| *at);
        let mut since = None;
        for (start, pod) in starts {
            // A finished pod that is evicted before a leader has seen it leaves no trace.
            let shown = self.pods.iter().filter(|pod| {
                pod.struck.is_none() && pod.succeeded.is_some_and(|at| since <= Some(at) && at < start)
            });
            if shown.map(|pod| &pod.rank).collect::<BTreeSet<_>>().len() == self.plan.ranks {
                return Some(pod);
            }
            since = self.plan.is_gang.then_some(start);
        }
        None
    }
}

/// `None` until the job has ended.
pub fn succeeded(job: &Value) -> Option<bool> {
    if job.phase() == "Succeeded" || job.holds("Succeeded") || job.holds("Complete") {
        return Some(true);
    }
    (job.phase() == "Failed" || job.holds("Failed")).then_some(false)
}

#[test]
fn each_rule_can_be_broken() {
    // Each step is a pod's UID, which starts with its rank, and its state.
    let broken = |steps: &str, job: Value| {
        let mut checker = Checker::default();
        checker.expect("job", Plan { ranks: 2, is_gang: true, retries: 0 });
        for (uid, state) in steps.split(' ').map(|step| step.split_once(':').unwrap()) {
            let phase = if state == "Deleted" { "Running" } else { state };
            let pod = pod(&uid[..1], 1).label("training.kubeflow.org/job-name", "job");
            let pod = pod.with(json!({"metadata": {"uid": uid}, "status": {"phase": phase}}));
            checker.see_pod(&pod, state == "Deleted");
        }
        checker.judge(&json!({"metadata": {"name": "job"}, "status": job})).join("; ")
    };
    let (success, failure) = (json!({"phase": "Succeeded"}), json!({"phase": "Failed"}));
    let whole = "0a:Running 1a:Running 0a:Succeeded 1a:Succeeded";
    assert_eq!(broken(whole, success.clone()), "");
    assert_eq!(broken("0a:Running 1a:Failed 0a:Deleted", failure.clone()), "");
    assert_contains(broken("0a:Running 1a:Running 0a:Succeeded", success), &["its work is not done"]);
    assert_contains(broken(whole, failure), &["has failed of 0 faults"]);
    assert_contains(broken("0a:Failed", json!({"resettingCount": 2})), &["2 retries on 1 faults"]);
    assert_contains(broken(&format!("{whole} 0b:Pending"), json!({})), &["run again"]);
    assert_contains(broken("0a:Running 0a:Deleted", json!({})), &["without a cause"]);
}
