//! The pods of one job object, bare or a component, judged by what its adapter says about them.

use std::collections::{BTreeMap, BTreeSet};

use super::pods::{Fault, JobPods};
use super::request::Clock;
use crate::api::duration;
use crate::api::policy::Policy;
use crate::jobs::kinds::{Completion, Coupling, Report, Traits};
use crate::model::{Pod, PodPhase, Span, Time};

/// The workers of an elastic job end within moments of the first.
const ELASTIC_GRACE: Span = Span::seconds(60);
/// How long after a pod was disrupted its job's failure is put down to that.
pub const AFTERMATH: Span = Span::minutes(2);
/// The longest that an eviction waits for a job's controller to say what its pods show.
pub const VERDICT_WAIT: Span = Span::seconds(10);
/// A container that keeps being restarted counts as running once it has lasted this long.
const STEADY_START: Span = Span::seconds(60);

pub struct Group<'a> {
    pub traits: Traits,
    /// The most pods that it has at once, and how many of those come at its start.
    pub size: u32,
    pub early: u32,
    /// How many should run once the early ones are ready.
    pub due: u32,
    pub report: Report,
    /// Its success is on record, whatever has become of the object and its pods.
    pub is_done: bool,
    pub pods: JobPods<'a>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Open,
    /// With the number of ranks that were given no time to finish.
    Succeeded {
        stragglers: u32,
    },
    Failed(String),
}

/// Too few pods run for the job to do its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    pub started: u32,
    pub expected: u32,
    /// The pods that have yet to start, with independent ones that are being replaced.
    pub pending: u32,
}

impl Shortfall {
    pub fn lacks_pods(self) -> bool {
        self.started + self.pending < self.expected
    }

    pub fn grace(&self, policy: &Policy) -> Span {
        if self.lacks_pods() { policy.admission_grace } else { policy.warmup_grace }
    }
}

impl<'a> Group<'a> {
    /// Pods whose job is not known.
    pub fn unknown(pods: JobPods<'a>) -> Self {
        Self {
            traits: Traits::default(),
            size: 0,
            early: 0,
            due: 0,
            report: Report::default(),
            is_done: false,
            pods,
        }
    }

    pub fn is_gang(&self) -> bool {
        self.traits.coupling == Coupling::Gang
    }

    fn seen_to_succeed(&self) -> u32 {
        let pods = self.pods.everyone().filter(|pod| pod.has_succeeded());
        let ranks: BTreeSet<_> = pods.map(Pod::rank).collect();
        ranks.len() as u32
    }

    pub fn succeeded(&self) -> u32 {
        self.seen_to_succeed().max(self.report.succeeded_pods.unwrap_or(0))
    }

    /// Whether the pods leave no doubt of what the status is about to say.
    fn shows_success(&self) -> bool {
        // One rank's success is an elastic job's, but after a notice it may only have saved.
        let may_have_saved = || {
            matches!(self.traits.coupling, Coupling::Elastic { .. })
                && self.pods.everyone().all(|pod| pod.stop_at.is_some() || !pod.has_succeeded())
        };
        let needed = match self.traits.completion {
            Completion::After(_) if may_have_saved() && self.unreplaced().next().is_some() => return false,
            Completion::After(_) if may_have_saved() => self.size,
            Completion::After(pods) => pods,
            Completion::EveryRank => self.size,
            Completion::Reported
                if self.report.is_mute && self.pods.all.iter().all(|pod| pod.has_succeeded()) =>
            {
                self.size
            }
            Completion::Reported | Completion::Never => return false,
        };
        self.seen_to_succeed() >= needed.max(1)
    }

    /// The pods that failed or were interrupted, and whose place no other has taken.
    pub fn unreplaced(&self) -> impl Iterator<Item = &'a Pod> {
        let is_broken = |pod: &Pod| pod.phase == PodPhase::Failed || pod.was_interrupted();
        let mut newest = BTreeMap::new();
        for pod in self.pods.everyone().filter(|pod| !is_broken(pod)) {
            let created = newest.entry((&pod.pod_set, &pod.role, pod.index)).or_insert(pod.created);
            *created = pod.created.max(*created);
        }
        self.pods.everyone().filter(move |pod| {
            let successor = newest.get(&(&pod.pod_set, &pod.role, pod.index));
            is_broken(pod) && !successor.is_some_and(|created| pod.index.is_some() || *created > pod.created)
        })
    }

    /// `grace` is the user's limit on ranks that outlast the first. With `is_stopping`, pods that the
    /// job's success does not depend on are not waited for.
    pub fn verdict(&self, grace: Option<Span>, is_stopping: bool, clock: &mut Clock) -> Verdict {
        let needs_all = self.traits.completion == Completion::EveryRank;
        match &self.report.outcome {
            _ if self.is_done => return Verdict::Succeeded { stragglers: 0 },
            Some(outcome) if !outcome.succeeded => return Verdict::Failed(outcome.message.clone()),
            _ if self.shows_success() => {}
            None => return Verdict::Open,
            Some(_) => {
                let voids = |pod: &&Pod| match self.traits.coupling {
                    Coupling::Elastic { .. } => false,
                    _ if needs_all => pod.disruption.is_some() || !pod.told_to_stop,
                    // An operator stops the pods that are left once its job has succeeded.
                    _ if self.traits.completion == Completion::Reported => {
                        pod.disruption.is_some() && pod.phase == PodPhase::Succeeded
                    }
                    _ => pod.phase == PodPhase::Succeeded,
                };
                if let Some(pod) = self.unreplaced().find(voids) {
                    return Verdict::Failed(format!("pod {} did not finish its work", pod.name));
                }
            }
        }
        let grace = match self.traits.coupling {
            _ if needs_all => grace,
            _ if is_stopping => Some(Span::zero()),
            Coupling::Elastic { .. } => grace.or(Some(ELASTIC_GRACE)),
            Coupling::Gang | Coupling::Independent => Some(Span::zero()),
        };
        let is_over = |grace: Span| {
            grace.is_zero() || self.report.ended_at.is_some_and(|ended| clock.elapsed(ended, grace))
        };
        if self.pods.live().next().is_some() && !grace.is_some_and(is_over) {
            return Verdict::Open;
        }
        let cut_short = self.pods.live().chain(self.unreplaced()).filter(|_| needs_all);
        Verdict::Succeeded { stragglers: cut_short.count() as u32 }
    }

    /// Whether a rank has failed that the others cannot do without.
    pub fn is_harmed(&self, clock: &mut Clock) -> bool {
        self.pods.count(PodPhase::Failed) > 0
            && self.unreplaced().any(|pod| pod.phase == PodPhase::Failed)
            && self.shortfall(true, clock).is_some()
    }

    /// What the cluster did that ends the whole group, or that explains why it `has_failed`.
    pub fn cluster_fault(&self, has_failed: bool, clock: &mut Clock) -> Option<Fault> {
        let gang = &self.pods;
        if self.is_gang() {
            let is_dead = has_failed || self.is_harmed(clock);
            return gang
                .disruption()
                .or_else(|| if is_dead { gang.silent_node() } else { gang.lost_node(clock) });
        }
        // An elastic gang's failed pod is deleted as soon as a leader sees it.
        let is_elastic = matches!(self.traits.coupling, Coupling::Elastic { .. });
        let is_recent = |pod: &Pod| {
            (is_elastic && pod.phase == PodPhase::Failed && !pod.is_terminating())
                || clock.now - last_seen(pod).unwrap_or(clock.now) < AFTERMATH
        };
        has_failed.then(|| gang.only(is_recent).disruption().or_else(|| gang.silent_node()))?
    }

    /// `has_started` says that it has been whole before in this attempt.
    pub fn shortfall(&self, has_started: bool, clock: &mut Clock) -> Option<Shortfall> {
        let is_independent = self.traits.coupling == Coupling::Independent;
        let runs =
            |pod: &&Pod| pod.phase == PodPhase::Running && (is_independent || !crash_loops(pod, clock));
        let running = self.pods.live().filter(runs).count() as u32;
        let pending = self.pods.live().count() as u32 - running;
        let tolerated = if is_independent { self.pods.count(PodPhase::Failed) } else { 0 };
        let started = running.saturating_add(self.succeeded()).saturating_add(tolerated);
        let are_only_early =
            || running == self.early && started == running && self.pods.live().all(|pod| pod.ready);
        let expected = match (self.traits.coupling, has_started) {
            (Coupling::Gang, true) if self.due > self.early && are_only_early() => self.due,
            // Pods that succeeded may have been collected, so only those on record are missed.
            (Coupling::Gang, true) if self.report.succeeded_pods.is_none() => {
                started + pending + self.unreplaced().count() as u32
            }
            (Coupling::Gang, _) => self.early.max(self.size.min(started.saturating_add(pending))),
            (_, false) => self.early,
            (Coupling::Elastic { fewest }, true) => fewest.min(self.size),
            (Coupling::Independent, true) => 0,
        };
        let made = if self.is_gang() { 0 } else { self.pods.everyone().count() as u32 };
        let pending = pending.max(made.saturating_sub(started));
        (started < expected).then_some(Shortfall { started, expected, pending })
    }

    /// What ends an attempt that has had this shortfall `since`, once that is too long. `refusal` is the
    /// API server's of its pods.
    pub fn overdue(
        &self,
        shortfall: Shortfall,
        since: Time,
        policy: &Policy,
        refusal: Option<&str>,
        clock: &mut Clock,
    ) -> Option<Fault> {
        let grace = shortfall.grace(policy);
        let own = || self.slow_start(shortfall, grace, refusal);
        clock.elapsed(since, grace).then(|| self.cluster_fault(true, clock).unwrap_or_else(own))
    }

    fn slow_start(&self, shortfall: Shortfall, grace: Span, refusal: Option<&str>) -> Fault {
        let Shortfall { started, expected, .. } = shortfall;
        let message = format!("{started} of {expected} pods started within {}", duration::format(grace));
        if let Some(refusal) = refusal {
            return Fault::of_job(
                "PodsRefused",
                format!("{message}; the API server refuses them: {refusal}"),
            );
        }
        let pending =
            || self.pods.live().filter(|pod| pod.phase == PodPhase::Pending || pod.waiting.is_some());
        let Some(pod) = pending().next() else { return Fault::of_job("NeverStarted", message) };
        let why = pod.unschedulable.as_ref().map(|(_, why)| why.as_str()).or(pod.waiting.as_deref());
        let message = format!("{message}; pod {}: {}", pod.name, why.unwrap_or("Pending"));
        let fault = Fault::of_job("NeverStarted", message).at(pod);
        // A node is suspect only if the pods on all the others did start.
        let is_suspect = started > 0 && pending().all(|other| other.node == pod.node);
        Fault { node: fault.node.filter(|_| is_suspect), ..fault }
    }
}

/// When a pod that has finished or is being deleted was last of any use.
pub fn last_seen(pod: &Pod) -> Option<Time> {
    pod.ended().or(pod.deleted_by).or(pod.is_finished().then_some(pod.created))
}

fn crash_loops(pod: &Pod, clock: &mut Clock) -> bool {
    pod.waiting.as_deref() == Some("CrashLoopBackOff")
        || (pod.restarts >= 3 && !pod.started.is_some_and(|started| clock.elapsed(started, STEADY_START)))
}

#[cfg(test)]
mod tests {
    use super::super::samples::{at, failed, healthy, ranks, running, succeeded};
    use super::*;
    use crate::jobs::kinds::Outcome;

    const SUCCESS: Verdict = Verdict::Succeeded { stragglers: 0 };

    fn reporting_success(mut group: Group) -> Group {
        group.report.outcome = Some(Outcome { succeeded: true, message: String::new() });
        group.report.ended_at = Some(at(0));
        group
    }

    fn verdict(group: &Group, grace: Option<i64>) -> Verdict {
        group.verdict(grace.map(Span::seconds), false, &mut Clock::new(at(1000)))
    }

    #[test]
    fn a_status_that_follows_the_first_rank_is_no_success_until_the_others_agree() {
        let nodes = healthy(&["a", "b"]);
        let with_worker = |worker: Pod, grace| {
            let pods = [succeeded("master", "a"), worker];
            verdict(&reporting_success(ranks(2, &pods, &nodes)), grace)
        };
        assert_eq!(with_worker(running("worker", "b"), None), Verdict::Open);
        assert_eq!(with_worker(running("worker", "b"), Some(60)), Verdict::Succeeded { stragglers: 1 });
        assert_eq!(with_worker(succeeded("worker", "b"), None), SUCCESS);
        assert!(matches!(with_worker(failed("worker", "b", 1, 5), None), Verdict::Failed(_)));
        let drained = Pod { disruption: Some("drain".into()), ..succeeded("worker", "b") };
        assert!(matches!(with_worker(drained, None), Verdict::Failed(_)));
    }

    #[test]
    fn pods_show_success_before_the_status_does_unless_they_were_told_to_stop() {
        let nodes = healthy(&["a", "b"]);
        let mut pods = [succeeded("master", "a"), succeeded("worker", "b")];
        assert_eq!(verdict(&ranks(2, &pods, &nodes), None), SUCCESS);
        pods[1].told_to_stop = true;
        assert_eq!(verdict(&ranks(2, &pods, &nodes), None), Verdict::Open);
    }

    #[test]
    fn after_a_notice_an_elastic_job_succeeds_only_with_all_its_ranks() {
        let nodes = healthy(&["a", "b"]);
        let told = |pod| Pod { stop_at: Some(at(400)), ..pod };
        let with = |pods: [Pod; 2]| {
            let mut group = ranks(2, &pods, &nodes);
            group.traits = Traits::new(Coupling::Elastic { fewest: 1 }, Completion::After(1));
            verdict(&group, None)
        };
        let (done, saved) = (succeeded("one", "a"), failed("two", "b", 75, 5));
        assert_eq!(with([done.clone(), saved.clone()]), SUCCESS);
        assert_eq!(with([told(done.clone()), told(saved)]), Verdict::Open);
        assert_eq!(with([told(done), told(succeeded("two", "b"))]), SUCCESS);
    }

    #[test]
    fn a_kind_that_reports_is_not_judged_by_counting_its_pods() {
        let nodes = healthy(&["a"]);
        let (done, server) = ([succeeded("first", "a")], [running("server", "a")]);
        let reporting = |pods| {
            let mut group = ranks(1, pods, &nodes);
            group.traits.completion = Completion::Reported;
            group
        };
        assert_eq!(verdict(&reporting(&done), None), Verdict::Open);
        assert_eq!(verdict(&reporting_success(reporting(&server)), None), SUCCESS);
    }

    #[test]
    fn what_befalls_one_independent_pod_is_no_fault_of_the_rest() {
        let (nodes, mut clock) = (healthy(&["a", "b"]), Clock::new(at(10)));
        let pods =
            [running("one", "a"), Pod { disruption: Some("drain".into()), ..failed("two", "b", 143, 5) }];
        let mut group = ranks(2, &pods, &nodes);
        assert!(group.is_harmed(&mut clock) && group.cluster_fault(false, &mut clock).is_some());
        group.traits.coupling = Coupling::Independent;
        assert!(!group.is_harmed(&mut clock) && group.cluster_fault(false, &mut clock).is_none());
        assert!(group.cluster_fault(true, &mut clock).is_some(), "but it explains the job's failure");
        assert!(group.cluster_fault(true, &mut Clock::new(at(1000))).is_none());
    }

    #[test]
    fn an_independent_pod_that_is_taken_away_as_it_starts_has_time_to_be_replaced() {
        let nodes = healthy(&["a"]);
        let pods = [Pod { phase: PodPhase::Pending, deleted_by: Some(at(30)), ..running("one", "a") }];
        let mut group = ranks(1, &pods, &nodes);
        group.traits.coupling = Coupling::Independent;
        assert!(!group.shortfall(false, &mut Clock::new(at(0))).unwrap().lacks_pods());
    }

    #[test]
    fn a_late_pod_is_missed_only_once_those_that_it_waits_for_are_ready() {
        let nodes = healthy(&["a"]);
        let expected = |ready| {
            let pods = [Pod { ready, ..running("worker", "a") }];
            let group = Group { early: 1, ..ranks(2, &pods, &nodes) };
            group.shortfall(true, &mut Clock::new(at(0))).map(|shortfall| shortfall.expected)
        };
        assert_eq!([expected(false), expected(true)], [None, Some(2)]);
    }

    #[test]
    fn a_rank_that_keeps_crashing_does_not_count_as_running() {
        let nodes = healthy(&["a", "b"]);
        let pods =
            [running("master", "a"), Pod { restarts: 5, started: Some(at(0)), ..running("worker", "b") }];
        let started =
            |second| ranks(2, &pods, &nodes).shortfall(true, &mut Clock::new(at(second))).map(|s| s.started);
        assert_eq!([started(10), started(100)], [Some(1), None]);
    }
}
