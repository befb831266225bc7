//! Notice before a planned stop, requeuing at the time limit, and what is shown of GPU time.

use crate::dashboard::Dashboard;
use crate::harness::*;

const NOTICE: &str = "muster.dev/checkpoint-notice";

fn stop_at(pod: &Value) -> Option<String> {
    pod["metadata"]["annotations"]["muster.dev/stop-at"].as_str().map(String::from)
}

/// Its pods answer only when they are ordered to.
fn taking_notice(job: Value) -> Value {
    job.annotate(NOTICE, "4m").simulate("save-time", "forever")
}

/// Waits until every running pod of the job has notice, and returns when that ends.
#[track_caller]
fn told(team: &Team, job: &str) -> String {
    until(&format!("{job} has notice"), || {
        team.running(job).iter().map(stop_at).collect::<Option<Vec<_>>>()?.pop()
    })
}

/// Waits until muster, too, has seen all of the job's pods run.
#[track_caller]
fn is_on_record(team: &Team, job: &str) {
    until(&format!("the run of {job} is on record"), || {
        team.workload(job).text("/status/gpuTime/activity") == "Running"
    });
}

fn hold(team: &Team, job: &Value, held: Option<&str>) {
    team.patch(
        job.text("/kind"),
        job.name(),
        json!({"metadata": {"annotations": {"muster.dev/hold": held}}}),
    );
}

/// One of each way in which pods are made, none of which may fail.
fn unforgiving_jobs() -> [Value; 5] {
    let batch = |name| batch_job(name, 2, 1).with(json!({"spec": {"backoffLimit": 0}}));
    let torch = |name| pytorch(name, 2, 1).with(json!({"spec": {"runPolicy": {"backoffLimit": 0}}}));
    [
        wrap([torch("wrapped-torch")]).policy("retryLimit", "0").policy("retryableExitCodes", "9"),
        wrap([batch("wrapped-batch")]).policy("retryLimit", "0"),
        torch("torch").queued(),
        batch("batch").queued(),
        batch("indexed").with(json!({"spec": {"completionMode": "Indexed"}})).queued(),
    ]
    .map(taking_notice)
}

#[test]
fn every_rank_may_save_and_no_exit_after_a_notice_is_a_failure() {
    let w = World::new();
    w.nodes([8, 8]);
    let (team, jobs) = (w.team("a", 16), unforgiving_jobs());
    let started = jobs.clone().map(|job| team.start(job));
    for (job, pods) in jobs.iter().zip(&started) {
        assert_eq!(pods[1].env("MUSTER_STOP_FILE"), Some("/var/run/muster/stop-at"), "{}", job.name());
        is_on_record(&team, job.name());
        hold(&team, job, Some("true"));
        assert_eq!(told(&team, job.name()), team.workload(job.name()).text("/status/stopAt"));
        team.exit(&pods[0], 75);
    }
    keeps("the other ranks go on saving", || jobs.iter().all(|job| team.running(job.name()).len() == 1));
    for (job, pods) in jobs.iter().zip(&started) {
        team.order(&pods[1], "exit 1");
        team.is_told(job.name(), "hold");
        hold(&team, job, None);
        assert!(team.reruns(job.name(), pods).iter().all(|pod| stop_at(pod).is_none()));
        assert_eq!(team.workload(job.name()).number("/status/gpuTime/lost"), 0);
    }
    assert_eq!(team.get("Job", "batch").number("/status/failed"), 0);
}

#[test]
fn a_job_whose_ranks_all_finish_during_its_notice_has_succeeded() {
    let w = World::new();
    w.nodes([8, 8]);
    let (team, jobs) = (w.team("a", 16), unforgiving_jobs());
    jobs.iter().for_each(|job| drop(team.start(job.clone())));
    for job in &jobs {
        is_on_record(&team, job.name());
        hold(&team, job, Some("true"));
        told(&team, job.name());
        team.finish(job.name());
    }
    for job in &jobs {
        until(&format!("{} has succeeded", job.name()), || {
            team.workload(job.name()).reason("Finished") == "Succeeded"
        });
    }
}

#[test]
fn a_container_that_is_restarted_in_place_has_answered_and_spends_nothing() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let restarts = json!({"restartPolicy": "OnFailure"});
    let spec = json!({"runPolicy": {"backoffLimit": 0}, "pytorchReplicaSpecs": {"Master": restarts, "Worker": restarts}});
    let jobs = [pytorch("torch", 2, 1).with(json!({"spec": spec})), replicated("Deployment", "serve", 1, 1)];
    for (job, count) in jobs.into_iter().zip([2, 1]) {
        let job = team.create(job.queued().annotate(NOTICE, "4m").simulate("save-time", "1s"));
        let pods = team.runs(job.name(), count);
        assert!(pods[0].env("MUSTER_STOP_FILE").is_some());
        hold(&team, &job, Some("true"));
        until("it has stopped", || team.running(job.name()).is_empty());
        hold(&team, &job, None);
        team.undisturbed(job.name(), &team.reruns(job.name(), &pods));
    }
}

#[test]
fn a_new_leader_keeps_the_deadline_and_the_victim_says_what_it_lost() {
    let w = World::private(&[]);
    w.nodes([8]);
    let team = w.team_with("a", 8, |queue| preempting(queue).annotate("muster.dev/max-notice", "15s"));
    team.start(taking_notice(job("victim", 1, 8).priority("low")));
    is_on_record(&team, "victim");
    team.submit(job("urgent", 1, 8).priority("high"));
    let deadline = told(&team, "victim");
    let muster = |command| w.muster(&[command, "-n", &team.name, "victim"]).ok();
    assert_contains(muster("why"), &["preempted by urgent", "to save and exit"]);
    let estimate = until("the preemptor has an estimate", || {
        team.workload("urgent")["metadata"]["annotations"]["muster.dev/estimated-start"]
            .as_str()
            .map(String::from)
    });
    assert!(estimate > deadline);

    w.controller().end(rustix::process::Signal::TERM);
    w.controller().start();
    team.runs("urgent", 1);
    assert!(team.last_attempt("victim").text("/endedAt") >= &*deadline);
    assert_eq!(team.workload("victim").text("/status/stopAt"), deadline);
    assert_eq!((team.retries("victim"), team.peak_gpus()), (0, 8));
    assert!(team.workload("victim").number("/status/gpuTime/lost") >= 8 * 15);
    assert_contains(muster("why"), &["preempted by urgent", "of GPU time was lost"]);
    assert_contains(muster("describe"), &["Queue's GPU time:", "idle in restarts", "goodput 0%"]);
    let labels = [("name", "victim"), ("state", "lost")];
    assert!(w.controller().metric("muster_job_gpu_seconds", &labels) >= Some(120.0));
    Dashboard::start(w.command(MUSTER))
        .shows("/", &["Idle in restarts", &format!("{}/default-queue", team.name)]);
}

#[test]
fn a_long_job_runs_in_short_slots_and_resumes_until_it_is_done() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let flags = "--name long --gpus 8 --time 10s --requeue --notice 5s --retries 0 --image trainer -o json -- train.py";
    let rendered = w.muster(&["render"].into_iter().chain(flags.split(' ')).collect::<Vec<_>>()).ok();
    let long: Value = serde_json::from_str(&rendered).unwrap();
    team.start(long.queued().simulate("run-time", "12s").simulate("save-time", "1s"));
    team.start(job("other", 1, 8));
    assert_eq!(team.last_attempt("long").text("/cause"), "TimeLimit");
    team.finish("other");
    team.reaches("long", "Succeeded");
    assert_contains(team.logs("long-master-0"), &["resuming from the checkpoint"]);
}

#[test]
fn a_node_that_is_about_to_go_moves_a_gang_whole_and_of_a_sweep_only_its_pod() {
    let w = World::new();
    let [leaving, _] = w.nodes([8, 8]);
    let team = w.team("a", 16);
    let saving = |job: Value| job.annotate(NOTICE, "4m").simulate("save-time", "1s");
    let gang = team.start(saving(job("gang", 2, 5).policy("retryLimit", "0")));
    let strict = sweep("sweep", 2, 2, 2).with(json!({"spec": {"backoffLimit": 0}}));
    let mut pods = team.start(saving(strict.queued()));
    w.nodes([8]);
    is_on_record(&team, "gang");
    w.kubectl(&["taint", "node", &leaving, "ToBeDeletedByClusterAutoscaler=1:NoSchedule"]).ok();
    assert!(!nodes_of(&team.reruns("gang", &gang)).contains(&&*leaving));
    assert_contains(team.last_attempt("gang").text("/message"), &["is about to go"]);
    pods.retain(|pod| pod.node() != leaving);
    until("one pod of the sweep has moved", || {
        let now = team.running("sweep");
        now.len() == 2
            && !nodes_of(&now).contains(&&*leaving)
            && now.iter().any(|pod| pod.uid() == pods[0].uid())
    });
}

#[test]
fn with_default_settings_a_gang_does_not_wait_long_for_its_ranks_after_a_lost_node() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let plain = job("job", 2, 8).with(json!({"metadata": {"annotations": null}}));
    let pods = team.start(plain.simulate("stop-delay", "forever"));
    w.lose_node(pods[1].node());
    until("the survivor is hurried", || {
        team.get("Pod", pods[0].name()).number("/metadata/deletionGracePeriodSeconds") == 5
    });
    team.patch(
        "Pod",
        pods[0].name(),
        json!({"metadata": {"annotations": {"sandbox.muster.dev/stop-delay": null}}}),
    );
    team.reruns("job", &pods);
    assert_eq!(team.retries("job"), 0);
}

#[test]
fn bad_values_are_refused_by_name() {
    let w = World::new();
    let team = w.team("a", 8);
    for (key, value) in
        [(NOTICE, "-1m"), ("muster.dev/checkpoint-interval", "0s"), ("muster.dev/requeue-at-limit", "yes")]
    {
        for job in [job("bad", 1, 1), batch_job("bad", 1, 1).queued()] {
            assert_contains(team.refuses(job.annotate(key, value)), &[key, value]);
        }
    }
    assert_contains(
        w.refuses(w.cluster_queue("bad", &[("any", 1)]).annotate("muster.dev/max-notice", "long")),
        &["max-notice"],
    );
}

#[test]
#[ignore = "needs user namespaces"]
fn a_real_process_finds_the_deadline_in_its_stop_file() {
    let w = World::exec(std::path::Path::new("/bin"));
    w.nodes([8]);
    let team = w.team("a", 8);
    let program = "cat $MUSTER_STOP_FILE && echo empty; until [ -s $MUSTER_STOP_FILE ]; do sleep 0.1; done; \
        echo until $(cat $MUSTER_STOP_FILE); sleep 600";
    let job = batch_job("real", 1, 1)
        .queued()
        .annotate(NOTICE, "4m")
        .containers(json!({"command": ["sh", "-c", program]}));
    let pods = team.start(job.clone());
    is_on_record(&team, "real");
    until("it finds the file empty", || team.logs(pods[0].name()).starts_with("empty"));
    hold(&team, &job, Some("true"));
    let line = format!("until {}", told(&team, "real"));
    until("it reads the deadline", || team.logs(pods[0].name()).contains(&line));
}
