use super::*;
use crate::api::write::Verb;
use crate::lifecycle::samples::at;
use crate::model::Eviction;

struct Story {
    workload: Workload,
    job: JobState,
    has_pods: bool,
    assumed: Assumed,
    required: RequiredChecks,
    checked: Vec<AdmissionCheckState>,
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
            assumed: Assumed::default(),
            required: RequiredChecks::default(),
            checked: Vec::new(),
            wake_at: None,
        };
        story.grant(checks, 0);
        story
    }

    fn grant(&mut self, checks: &[&str], second: i64) {
        self.assumed.grant =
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
                silent_nodes: &[],
                node_of: &|host| host.into(),
                assumed: &std::mem::take(&mut self.assumed),
                waiting: None,
                requests: &Vec::new,
                requires: &self.required,
                checked: &self.checked,
                route: None,
                gpu_time: None,
                is_gpu_time_due: false,
                runs: None,
                are_runs_due: false,
                is_recorded: true,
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
    story.assumed.evict = Some(Evict::decided(&Eviction::ClusterQueueStopped, ""));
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
    story.assumed.evict = Some(Evict::changed());
    story.job.stopped = true;
    story.settle(60);
    story.grant(&[], 1000);
    assert_eq!(story.wake_at, Some(at(1041)));
    story.settle(1041);
    assert!(!is_active(&story.workload) && !is_reserved(&story.workload));
    assert_eq!(time_left(&story.workload), Some(Span::seconds(100)), "reactivation starts afresh");
}

#[test]
fn only_a_planned_stop_has_notice_and_the_time_used_of_it_counts() {
    let mut story = Story::granted(&[]);
    story.workload.spec.maximum_execution_time_seconds = Some(1000);
    story.job.notice = Span::seconds(60);
    story.assumed.evict = Some(Evict::decided(&Eviction::LocalQueueStopped, ""));
    story.settle(100);
    story.job.notice = Span::seconds(5);
    story.settle(110);
    assert_eq!(eviction::notice(&story.workload), Some((at(100), at(160))), "the deadline stands");
    assert_eq!(stage(&story.workload), Stage::Draining(at(160)));
    story.job.stopped = true;
    story.settle(120);
    assert_eq!(time_left(&story.workload), Some(Span::seconds(880)));
    assert_eq!(attempts::of(&story.workload)[0].ended_at, time::from_model(at(120)));
    story.job.stopped = false;
    story.grant(&[], 200);
    story.assumed.evict = Some(Evict::displaced("NodeLost", String::new()));
    story.settle(210);
    assert_eq!((eviction::notice(&story.workload), stage(&story.workload)), (None, Stage::Draining(at(210))));
}

#[test]
fn the_notice_of_a_time_limit_ends_at_the_limit_and_leaves_time_to_work() {
    for (notice, given) in [(30, 71), (100, 51), (300, 51)] {
        let mut story = Story::granted(&[]);
        story.workload.spec.maximum_execution_time_seconds = Some(100);
        story.job.notice = Span::seconds(notice);
        story.settle(1);
        assert_eq!(story.wake_at, Some(at(given)));
        story.settle(given);
        assert_eq!(eviction::notice(&story.workload), Some((at(given), at(101))));
    }
}

#[test]
fn a_job_that_requeues_at_its_limit_goes_to_the_back_with_a_fresh_one() {
    let mut story = Story::granted(&[]);
    story.workload.spec.maximum_execution_time_seconds = Some(100);
    (story.job.notice, story.job.requeues_at_limit) = (Span::seconds(30), true);
    story.settle(71);
    story.job.stopped = true;
    story.settle(80);
    assert!(is_active(&story.workload) && !is_reserved(&story.workload));
    assert_eq!(time_left(&story.workload), Some(Span::seconds(100)));
    assert_eq!(queue_order(&story.workload, &Config::default()).queued_at, at(80));
    assert_eq!(attempts::of(&story.workload)[0].cause, "TimeLimit");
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

#[test]
fn a_check_that_has_passed_starts_its_retries_afresh() {
    let mut story = Story::granted(&["nodes"]);
    story.job.stopped = true;
    let retries = |story: &Story| story.workload.status.as_ref().unwrap().admission_checks[0].retry_count;
    story.check(CheckState::Retry, 1);
    for (state, left) in [(CheckState::Pending, Some(1)), (CheckState::Ready, None)] {
        story.grant(&["nodes"], 2);
        story.check(state, 2);
        story.assumed.evict = Some(Evict::changed());
        story.settle(2);
        assert_eq!((is_reserved(&story.workload), retries(&story)), (false, left));
    }
}

#[test]
fn a_workload_that_holds_quota_follows_its_queues_checks() {
    let mut story = Story::granted(&["old"]);
    let admission = story.workload.status.as_mut().unwrap().admission.as_mut().unwrap();
    admission.pod_set_assignments =
        serde_json::from_value(json!([{"name": "main", "flavors": {"cpu": "spot"}}])).unwrap();
    let mut asks_for = |rules: serde_json::Value| {
        let queue = json!({"metadata": {}, "spec": {"admissionChecksStrategy": {"admissionChecks": rules}}});
        let queues = [(Name::default(), serde_json::from_value(queue).unwrap())].into();
        story.required = RequiredChecks::of(&story.workload, &queues);
        story.settle(1);
        let checks = story.workload.status.iter().flat_map(|status| &status.admission_checks);
        (checks.map(|check| check.name.as_str()).collect::<Vec<_>>().join(" "), may_run(&story.workload))
    };
    let moved = json!({"name": "old", "onFlavors": ["reserved"]});
    assert_eq!(asks_for(json!([moved, {"name": "new", "onFlavors": ["spot"]}])), ("new".into(), false));
    assert_eq!(asks_for(json!([moved])), (String::new(), true));
    assert_eq!(asks_for(json!([{"name": "late"}])), ("late".into(), true), "a running job is left alone");
}

fn submitted(second: i64, version: u64) -> Workload {
    let metadata = json!({"creationTimestamp": at(second), "resourceVersion": version.to_string()});
    serde_json::from_value(json!({"metadata": metadata, "spec": {}})).unwrap()
}

fn patched(workload: &Workload, write: Write) -> Workload {
    let mut stored = json!(workload);
    json_patch::merge(&mut stored, &write.body);
    serde_json::from_value(stored).unwrap()
}

#[test]
fn jobs_of_one_second_keep_their_order_whenever_their_workloads_are_written() {
    let [third, tenth] = [(93, 500), (100, 200)].map(|(arrival, version)| {
        let (job, workload) = (submitted(1, arrival).metadata, submitted(7, version));
        let workload = patched(&workload, sync_annotations(&workload, Some(&job), arrival).unwrap());
        assert_eq!(sync_annotations(&workload, Some(&job), 999), None, "a restart changes nothing");
        queue_order(&workload, &Config::default())
    });
    assert!(third < tenth && tenth < queue_order(&submitted(2, 1), &Config::default()));
    assert_eq!((third.queued_at, third.arrival), (at(1), 93));
}

#[test]
fn a_jobs_admission_gates_reach_its_workload_and_leave_it() {
    let mut job = submitted(1, 1).metadata;
    job.annotations = Some([(crate::api::kueue::ADMISSION_GATED_BY.into(), "a.io/x".into())].into());
    let mut workload = submitted(1, 2);
    assert_eq!(gated(&workload, Some(&job)).unwrap().to_string(), "Admission is gated by: a.io/x");
    workload.metadata.annotations = Some(annotations(&job, 1));
    job.annotations = None;
    assert!(gated(&workload, Some(&job)).is_some());
    let workload = patched(&workload, sync_annotations(&workload, Some(&job), 1).unwrap());
    assert_eq!(gated(&workload, Some(&job)), None);
}

#[test]
fn a_check_that_muster_serves_admits_the_workload_with_the_write_that_stores_it() {
    let mut story = Story::granted(&["nodes"]);
    assert!(!may_run(&story.workload));
    story.checked =
        vec![AdmissionCheckState { name: "nodes".into(), state: CheckState::Ready, ..Default::default() }];
    story.settle(5);
    assert!(may_run(&story.workload));
}

#[test]
fn each_admission_of_a_bare_job_is_an_attempt_and_an_appwrapper_counts_its_own() {
    for (is_wrapped, expected) in
        [(false, vec![(1, "Suspended"), (2, "NodeLost"), (3, "PodFailed")]), (true, vec![])]
    {
        let mut story = Story::granted(&[]);
        story.job = JobState { is_wrapped, stopped: true, ..JobState::default() };
        let lost = Fault { cluster: true, ..Fault::of_job("NodeLost", "") };
        for (second, evict) in [(10, Evict::changed()), (20, Evict::for_fault(lost))] {
            story.assumed.evict = Some(evict);
            story.settle(second);
            story.grant(&[], second + 1);
        }
        story.job.outcome = Some(Outcome { succeeded: false, message: String::new() });
        story.job.failure = Some(Fault::of_job("PodFailed", ""));
        story.settle(30);
        let ended: Vec<_> = attempts::of(&story.workload).iter().map(|it| (it.number, &*it.cause)).collect();
        assert_eq!(ended, expected);
        assert!(is_wrapped || attempts::latest(&story.workload) == Some(3));
    }
}

#[test]
fn deactivating_a_workload_that_backs_off_ends_its_back_off() {
    let mut story = Story::granted(&["budget"]);
    story.job.stopped = true;
    story.check(CheckState::Retry, 1);
    story.workload.status.as_mut().unwrap().requeue_state.get_or_insert_default().count = Some(2);
    story.settle(2);
    assert!(!is_reserved(&story.workload) && story.workload.status.as_ref().unwrap().requeue_state.is_some());

    story.workload.spec.active = Some(false);
    story.settle(3);
    assert_eq!(story.workload.status.unwrap().requeue_state, None);
}

#[test]
fn quota_that_an_evicted_job_gave_back_is_not_taken_again_while_it_stops() {
    let mut story = Story::granted(&[]);
    story.job.reclaimable = vec![ReclaimablePod { name: "main".into(), count: 2 }];
    (story.has_pods, story.assumed.evict) = (true, Some(Evict::changed()));
    story.settle(1);
    (story.job.stopped, story.job.reclaimable) = (true, Vec::new());
    story.settle(2);
    assert!(is_reserved(&story.workload) && story.workload.reclaimable_pods().len() == 1);
    story.has_pods = false;
    story.settle(3);
    assert!(!is_reserved(&story.workload) && story.workload.reclaimable_pods().is_empty());
}
