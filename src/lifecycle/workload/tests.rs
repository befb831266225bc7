use super::*;
use crate::api::write::Verb;
use crate::lifecycle::samples::at;
use crate::model::Eviction;

struct Story {
    workload: Workload,
    job: JobState,
    has_pods: bool,
    intent: Intent,
    wake_at: Option<Time>,
}

impl Story {
    fn granted(checks: &[&str]) -> Self {
        let mut workload = Workload::default();
        workload.metadata.finalizers = Some(vec![names::IN_USE.into()]);
        let mut story = Self {
            workload,
            job: JobState::default(),
            has_pods: false,
            intent: Intent::default(),
            wake_at: None,
        };
        story.grant(checks, 0);
        story
    }

    fn grant(&mut self, checks: &[&str], second: i64) {
        self.intent.grant =
            Some(Grant { checks: checks.iter().map(|name| (*name).into()).collect(), ..Grant::default() });
        self.settle(second);
    }

    /// Stores every write that is due.
    fn settle(&mut self, second: i64) {
        for _ in 0..10 {
            let mut clock = Clock::new(at(second));
            let seen = Seen {
                workload: &self.workload,
                owner: &Owner::Job(self.job.clone()),
                has_pods: self.has_pods,
                intent: &std::mem::take(&mut self.intent),
                waiting: None,
                requests: &Vec::new,
                requires: &|_| true,
                config: &Config::default(),
            };
            let write = step(&seen, &mut clock);
            self.wake_at = clock.wake_at;
            let Some(write) = write else { return };
            let mut stored = json!(self.workload);
            match write.verb {
                Verb::PutStatus => stored["status"] = write.body["status"].clone(),
                _ => json_patch::merge(&mut stored, &write.body),
            }
            self.workload = serde_json::from_value(stored).unwrap();
        }
        panic!("it does not settle");
    }

    fn check(&mut self, state: CheckState, second: i64) {
        self.workload.status.as_mut().unwrap().admission_checks[0].state = state;
        self.settle(second);
    }
}

#[test]
fn quota_returns_only_when_the_job_has_stopped_and_its_pods_are_gone() {
    let mut story = Story::granted(&[]);
    story.intent.evict = Some(Evict::decided(&Eviction::ClusterQueueStopped, ""));
    for (stopped, has_pods) in [(false, false), (true, true), (true, false)] {
        (story.job.stopped, story.has_pods) = (stopped, has_pods);
        story.settle(5);
        assert!(!may_run(&story.workload));
        assert_eq!(is_reserved(&story.workload), has_pods || !stopped);
    }
}

#[test]
fn a_finished_workload_keeps_its_finalizer_while_a_pod_runs() {
    let mut story = Story::granted(&[]);
    story.job.outcome = Some(Outcome { succeeded: true, message: String::new() });
    for has_pods in [true, false] {
        story.has_pods = has_pods;
        story.settle(5);
        assert_eq!(stage(&story.workload), Stage::Draining(at(5)));
        assert_eq!(story.workload.metadata.finalizers.iter().flatten().count(), usize::from(has_pods));
    }
}

#[test]
fn a_time_limit_counts_every_admission_and_then_deactivates() {
    let mut story = Story::granted(&[]);
    story.workload.spec.maximum_execution_time_seconds = Some(100);
    story.intent.evict = Some(Evict::changed());
    story.job.stopped = true;
    story.settle(60);
    story.grant(&[], 1000);
    assert_eq!(story.wake_at, Some(at(1041)));
    story.settle(1041);
    assert!(!is_active(&story.workload) && !is_reserved(&story.workload));
    assert_eq!(time_left(&story.workload), Some(Span::seconds(100)), "reactivation starts afresh");
}

#[test]
fn a_check_admits_requeues_or_deactivates() {
    let mut story = Story::granted(&["budget"]);
    story.job.stopped = true;
    assert_eq!(stage(&story.workload), Stage::Checking);
    story.check(CheckState::Retry, 1);
    assert!(is_active(&story.workload) && !is_reserved(&story.workload));
    story.grant(&["budget"], 2);
    story.check(CheckState::Ready, 3);
    assert_eq!(stage(&story.workload), Stage::Admitted(at(3)));
    story.check(CheckState::Rejected, 4);
    assert!(!is_active(&story.workload) && !is_reserved(&story.workload));
}
