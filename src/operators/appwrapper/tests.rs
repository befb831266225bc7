use serde_json::json;

use super::*;
use crate::api::write::{Kind, Verb};
use crate::jobs::kinds::{Coupling, Outcome};
use crate::lifecycle::loss::Nodes;
use crate::lifecycle::samples::{at, failed, healthy, ranks, running, succeeded};
use crate::model::{Pod, Span};

/// An admitted AppWrapper around a PyTorchJob of two pods, and what is observed of it.
struct Story {
    wrapper: AppWrapper,
    policy: Policy,
    permit: Permit,
    coupling: Coupling,
    parts: Vec<LiveComponent>,
    pods: Vec<Pod>,
    nodes: Nodes,
    observed: Observed,
    wake_at: Option<Time>,
}

impl Story {
    fn running() -> Self {
        let role = json!({"replicas": 1, "template": {"spec": {"containers": [{"name": "pytorch"}]}}});
        let job = json!({
            "apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "train"},
            "spec": {"pytorchReplicaSpecs": {"Master": role, "Worker": role}},
        });
        let metadata =
            json!({"name": "train", "namespace": "team", "finalizers": [names::WRAPPER_FINALIZER]});
        let mut story = Self {
            wrapper: serde_json::from_value(
                json!({"metadata": metadata, "spec": {"components": [{"template": job}]}}),
            )
            .unwrap(),
            policy: Policy::default(),
            permit: Permit::Run,
            coupling: Coupling::Gang,
            parts: Vec::new(),
            pods: Vec::new(),
            nodes: healthy(&["a", "b"]),
            observed: Observed::default(),
            wake_at: None,
        };
        story.deploy(0);
        story
    }

    /// Takes one step, stores its status, and returns its other requests.
    fn step(&mut self, second: i64) -> Vec<Request> {
        let mut clock = Clock::new(at(second));
        let mut group = ranks(2, &self.pods, &self.nodes);
        group.traits.coupling = self.coupling;
        group.report = self.parts.first().map_or(group.report, |part| part.report.clone());
        let seen = Seen {
            wrapper: &self.wrapper,
            policy: &self.policy,
            config: &Config::default(),
            permit: self.permit,
            queued: true,
            waiting: None,
            stall: None,
            eviction: None,
            layout: &[Layout::of_component(&self.wrapper.spec.components[0])],
            parts: &self.parts,
            pods: &group.pods,
            groups: std::slice::from_ref(&group),
            observed: &self.observed,
        };
        let mut requests: Vec<Request> =
            step(&seen, &mut clock).into_iter().chain(reclaim(&seen)).flatten().collect();
        self.wake_at = clock.wake_at;
        requests.retain(|request| match request {
            Request::Write(write) if write.verb == Verb::PutStatus => {
                self.wrapper.status = serde_json::from_value(write.body["status"].clone()).unwrap();
                false
            }
            _ => true,
        });
        requests
    }

    fn phase_at(&mut self, second: i64) -> Phase {
        self.step(second);
        self.wrapper.phase().unwrap()
    }

    fn deploy(&mut self, second: i64) {
        assert_eq!(self.phase_at(second), Phase::Resuming);
        assert!(matches!(&self.step(second)[..], [Request::Component(write)] if write.verb == Verb::Create));
        let target = Target::named(Kind::new("kubeflow.org/v1", "PyTorchJob"), "team", "train", "job");
        self.parts = vec![LiveComponent {
            target,
            index: Some(0),
            deleting: false,
            report: Report::default(),
            job: None,
        }];
        self.pods = vec![running("master", "a"), running("worker", "b")];
        assert_eq!([self.phase_at(second), self.phase_at(second)], [Phase::Running; 2]);
    }

    fn end_job(&mut self, succeeded: bool, second: i64) {
        let outcome = Some(Outcome { succeeded, message: String::new() });
        self.parts[0].report = Report { outcome, ended_at: Some(at(second)), ..Report::default() };
    }

    fn clear_away(&mut self) {
        (self.parts, self.pods) = (Vec::new(), Vec::new());
    }

    /// Fails the job, starts it again as soon as it may, and returns the pause.
    fn crash(&mut self, second: i64) -> i64 {
        self.end_job(false, second);
        assert_eq!(self.phase_at(second), Phase::Resetting);
        self.clear_away();
        let before = self.wrapper.clone();
        self.step(second);
        self.wrapper = before;
        let again = self.wake_at.map_or(second, |wake| (wake - at(0)).num_seconds());
        self.deploy(again);
        (again - second - 1).max(0)
    }

    fn retries(&self) -> i32 {
        self.wrapper.status.as_ref().unwrap().resetting_count.unwrap_or(0)
    }
}

#[test]
fn pods_that_are_soon_ready_are_reported_in_the_write_that_says_running() {
    let resuming = |pods| {
        let mut story = Story::running();
        let parts = std::mem::take(&mut story.parts);
        (story.wrapper.status, story.pods) = (None, Vec::new());
        assert_eq!(story.phase_at(10), Phase::Resuming);
        (story.parts, story.pods) = (parts, pods);
        story
    };
    let is_ready = |story: &Story| conditions::holds(story.wrapper.conditions(), PODS_READY);
    let mut quick = resuming(vec![running("master", "a"), running("worker", "b")]);
    assert!(quick.phase_at(10) == Phase::Running && is_ready(&quick));

    let mut slow = resuming(vec![running("master", "a")]);
    assert_eq!((slow.phase_at(10), slow.wake_at), (Phase::Resuming, Some(at(12))));
    assert!(slow.phase_at(12) == Phase::Running && !is_ready(&slow));
    let mut troubled = resuming(vec![running("master", "a"), failed("worker", "b", 1, 10)]);
    assert_eq!(troubled.phase_at(10), Phase::Running);
}

#[test]
fn a_failed_pod_gets_its_grace_and_the_retry_its_pause_counted_from_stored_times() {
    let mut story = Story::running();
    story.policy.retry_pause = Some(Span::seconds(90));
    story.pods[1] = failed("worker", "b", 1, 10);
    assert_eq!((story.phase_at(10), story.wake_at), (Phase::Running, Some(at(71))));
    assert!(matches!(story.step(71)[..], [Request::KeepLog { attempt: 1, .. }, Request::Note(_)]));
    assert_eq!((story.step(71).len(), story.retries()), (3, 1), "the job and both pods are deleted");
    story.clear_away();
    assert_eq!((story.phase_at(72), story.wake_at), (Phase::Resetting, Some(at(101))));
    story.deploy(101);
}

#[test]
fn only_faults_in_quick_succession_back_off() {
    let mut story = Story::running();
    story.policy.retry_limit = 20;
    let pauses = [100, 200, 300, 400, 500, 600, 700, 5000, 5100].map(|second| story.crash(second));
    assert_eq!(pauses, [0, 10, 20, 40, 80, 90, 90, 0, 10]);
}

#[test]
fn each_healthy_day_earns_a_retry_back_even_in_short_slots() {
    const DAY: i64 = 86_400;
    let mut story = Story::running();
    [1000, 2000, 3000].into_iter().for_each(|second| assert_eq!(story.crash(second), 0));
    assert_eq!(
        (story.retries(), story.phase_at(3001), story.wake_at),
        (3, Phase::Running, Some(at(3000 + DAY)))
    );
    story.step(3000 + DAY);
    story.step(3000 + DAY + 1);
    assert_eq!(story.retries(), 2);

    story.permit = Permit::Stop;
    story.step(3000 + DAY + DAY / 2);
    story.clear_away();
    story.step(3000 + DAY + DAY / 2);
    story.permit = Permit::Run;
    story.deploy(5 * DAY);
    assert_eq!((story.phase_at(5 * DAY), story.wake_at), (Phase::Running, Some(at(5 * DAY + DAY / 2))));
    story.crash(30 * DAY);
    assert_eq!(story.retries(), 1, "none is saved up");
}

#[test]
fn during_a_notice_no_exit_is_a_fault_and_only_every_ranks_success_is_one() {
    for (worker, phase) in
        [(failed("worker", "b", 75, 5), Phase::Running), (succeeded("worker", "b"), Phase::Succeeded)]
    {
        let mut story = Story::running();
        story.permit = Permit::Notice;
        story.pods = vec![succeeded("master", "a"), worker];
        assert_eq!((story.phase_at(5), story.phase_at(500), story.retries()), (phase, phase, 0));
    }
}

#[test]
fn the_last_retry_fails_the_job_and_the_history_stays_bounded() {
    let mut story = Story::running();
    story.policy = Policy { retry_limit: 12, retry_pause: Some(Span::zero()), ..Policy::default() };
    for _ in 0..12 {
        story.end_job(false, 0);
        assert_eq!(story.phase_at(0), Phase::Resetting);
        story.clear_away();
        story.deploy(0);
    }
    story.end_job(false, 0);
    assert_eq!(story.phase_at(0), Phase::Failed);
    let attempts = &story.wrapper.status.as_ref().unwrap().attempts;
    assert_eq!(
        attempts.iter().map(|attempt| attempt.number).collect::<Vec<_>>(),
        (4..=13).collect::<Vec<_>>()
    );
}

#[test]
fn a_crash_that_turns_out_to_be_a_lost_node_is_refunded() {
    let mut story = Story::running();
    story.pods[0] = failed("master", "a", 1, 10);
    story.end_job(false, 10);
    assert_eq!((story.phase_at(10), story.retries()), (Phase::Resetting, 1));
    story.nodes.get_mut("b").unwrap().not_ready_since = Some(at(50));
    story.step(50);
    assert_eq!(story.retries(), 0);
    story.clear_away();
    story.deploy(51);
}

#[test]
fn the_clusters_faults_are_free_but_back_off_when_they_repeat() {
    let mut story = Story::running();
    for _ in 0..2 {
        story.pods[0].disruption = Some("EvictionByEvictionAPI".into());
        assert_eq!(story.phase_at(0), Phase::Resetting);
        story.clear_away();
        story.deploy(0);
    }
    story.pods[0].disruption = Some("PreemptionByScheduler".into());
    story.step(0);
    story.clear_away();
    assert_eq!((story.phase_at(0), story.wake_at, story.retries()), (Phase::Resetting, Some(at(11)), 0));
}

#[test]
fn a_master_that_exits_cleanly_when_evicted_has_not_succeeded() {
    let mut story = Story::running();
    story.pods[0] = Pod { disruption: Some("drain".into()), ..succeeded("master", "a") };
    story.end_job(true, 5);
    assert_eq!(story.phase_at(500), Phase::Resetting);
}

#[test]
fn a_component_that_the_cache_lacks_is_looked_for_before_the_job_fails() {
    let mut story = Story::running();
    story.parts.clear();
    assert!(matches!(story.step(1)[..], [Request::Component(_), Request::Confirm(_)]));
    story.observed.missing = true;
    assert_eq!(story.phase_at(1), Phase::Failed);
}

#[test]
fn a_pod_that_muster_moves_late_in_the_warm_up_has_time_to_be_made_again() {
    let mut story = Story::running();
    let all = &mut story.wrapper.status.as_mut().unwrap().conditions;
    conditions::set(all, PODS_READY, false, "Resuming", "", at(0));
    story.pods.pop();
    story.observed.removed_at = Some(at(100));
    assert_eq!([story.phase_at(100), story.phase_at(161)], [Phase::Running, Phase::Resetting]);
}

#[test]
fn only_logs_that_were_read_and_are_silent_are_a_hang() {
    let mut story = Story::running();
    story.policy.hang_timeout = Some(Span::minutes(20));
    assert!(story.step(1200).is_empty());
    assert!(matches!(story.step(1201)[..], [Request::Listen { .. }]));
    story.observed.logs = Some(Logs::UnreadableAt(at(1201)));
    assert_eq!((story.phase_at(1202), story.wake_at), (Phase::Running, Some(at(1231))));
    story.observed.logs = Some(Logs::Silent);
    assert_eq!((story.phase_at(1231), story.retries()), (Phase::Resetting, 1));
}

#[test]
fn an_evicted_job_spends_no_retry_and_is_suspended_only_once_its_pods_are_gone() {
    let mut story = Story::running();
    story.permit = Permit::Stop;
    assert_eq!([story.phase_at(1), story.phase_at(2)], [Phase::Suspending; 2]);
    story.clear_away();
    assert_eq!((story.phase_at(3), story.retries()), (Phase::Suspended, 0));
}

#[test]
fn a_component_that_cannot_be_seen_does_not_hide_a_failed_pod() {
    let mut story = Story::running();
    story.parts.clear();
    story.pods[1] = failed("worker", "b", 1, 10);
    assert_eq!([story.phase_at(10), story.phase_at(71)], [Phase::Running, Phase::Resetting]);
}

#[test]
fn success_beats_an_eviction_until_the_pods_are_told_to_stop() {
    for (steps_before, told_to_stop, phase) in
        [(0, false, Phase::Succeeded), (1, false, Phase::Succeeded), (1, true, Phase::Suspending)]
    {
        let mut story = Story::running();
        story.permit = Permit::Stop;
        (0..steps_before).for_each(|_| drop(story.step(1)));
        story.pods = vec![succeeded("master", "a"), Pod { told_to_stop, ..succeeded("worker", "b") }];
        assert_eq!(story.phase_at(2), phase);
        assert_eq!(story.wrapper.status.unwrap().attempts.is_empty(), phase == Phase::Succeeded);
    }
}

#[test]
fn an_evicted_job_whose_last_pod_has_succeeded_is_given_time_to_say_so() {
    let evicted = || {
        let mut story = Story::running();
        story.permit = Permit::Stop;
        story.step(100);
        story.parts[0].target.version = "7".into();
        story.pods = vec![succeeded("worker", "b")];
        assert_eq!((story.step(101), story.wake_at), (vec![], Some(at(111))));
        story
    };
    let mut story = evicted();
    story.end_job(true, 102);
    assert_eq!(story.phase_at(102), Phase::Succeeded);
    assert!(matches!(&evicted().step(111)[..], [Request::Component(delete)] if delete.target.version == "7"));
}

#[test]
fn a_pod_that_may_still_write_outlasts_the_forceful_deletion_grace() {
    let mut story = Story::running();
    story.permit = Permit::Stop;
    story.step(0);
    story.parts.clear();
    story.nodes.values_mut().for_each(|node| node.not_ready_since = Some(at(0)));
    for pod in &mut story.pods {
        (pod.deleted_by, pod.deletion_grace, pod.writes_shared) = (Some(at(30)), Some(30), true);
    }
    assert_eq!(story.step(3600), []);
    story.nodes.values_mut().for_each(|node| node.fenced = true);
    assert_eq!(story.step(3600).len(), 2);
}

#[test]
fn a_lost_node_that_comes_back_with_the_work_done_ends_the_retry() {
    let mut story = Story::running();
    story.nodes = healthy(&["a"]);
    assert_eq!(story.phase_at(10), Phase::Resetting);
    (story.nodes, story.pods) =
        (healthy(&["a", "b"]), vec![succeeded("master", "a"), succeeded("worker", "b")]);
    assert_eq!(story.phase_at(11), Phase::Succeeded);
    assert_eq!(story.wrapper.status.unwrap().attempts, []);
}

#[test]
fn a_retry_for_a_lost_node_first_stops_one_pod_as_it_was_seen() {
    let mut story = Story::running();
    story.nodes = healthy(&["a"]);
    assert_eq!(story.phase_at(10), Phase::Resetting);
    let as_seen = crate::lifecycle::request::pod_as_seen(&story.pods[0]).delete();
    assert!(matches!(&story.step(10)[..], [Request::Write(first), _, ..] if *first == as_seen));
}

#[test]
fn an_elastic_gang_is_not_blamed_for_pods_that_its_nodes_rejected() {
    let mut story = Story::running();
    story.coupling = Coupling::Elastic { fewest: 2 };
    story.pods[1] =
        Pod { disruption: Some("UnexpectedAdmissionError".into()), ..failed("worker", "b", 1, 5) };
    assert_eq!([story.phase_at(5), story.phase_at(700)], [Phase::Running, Phase::Resetting]);
    assert!(story.wrapper.status.unwrap().attempts[0].cluster_fault);
}
