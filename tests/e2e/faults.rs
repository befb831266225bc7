//! Faults of pods and nodes: whose they are, what they cost, and what is kept of them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use crate::harness::*;

const SET_ASIDE: &str = "muster.dev/set-aside-until";

#[test]
fn a_crash_is_recorded_with_its_log_and_the_retry_avoids_its_node() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(job("train", 2, 8));
    team.gains("AppWrapper", "train", "PodsReady");
    let worker = &pods[1];
    team.order(worker, "log token=hunter2 CUDA error");
    until("the line is logged", || team.logs(worker.name()).contains("CUDA error"));
    team.order(worker, "exit 134");

    let again = team.reruns("train", &pods);
    assert!(!nodes_of(&again).contains(&worker.node()));
    assert_eq!((pods[0].env("MUSTER_ATTEMPT"), again[0].env("MUSTER_ATTEMPT")), (Some("1"), Some("2")));
    let attempt = team.last_attempt("train");
    let expected = json!({"cause": "PodFailed", "pod": worker.name(), "node": worker.node(), "exitCode": 134, "clusterFault": false});
    assert_eq!(attempt.clone().with(expected), attempt);

    let (wrapper, secret) = (team.wrapper("train"), team.get("Secret", "train-muster-logs"));
    assert_contains(
        String::from_utf8(STANDARD.decode(secret.text("/data/attempt-1.log")).unwrap()).unwrap(),
        &["CUDA error"],
    );
    assert_eq!(secret.text("/metadata/ownerReferences/0/uid"), wrapper.uid());
    assert!(!wrapper.to_string().contains("hunter2"));

    let metric = |name, labels: &[_]| w.controller().metric(name, labels).unwrap_or(0.0);
    assert_eq!(metric("muster_retries_total", &[("namespace", &*team.name), ("cause", "PodFailed")]), 1.0);
    until("the recovery is timed", || {
        metric("muster_recovery_seconds_count", &[("namespace", &*team.name)]) == 1.0
    });
    for state in ["running", "starting", "restarting"] {
        assert!(
            metric("muster_gpu_seconds_total", &[("cluster_queue", &*team.name), ("state", state)]) > 0.0
        );
    }
}

#[test]
fn the_clusters_faults_spend_no_retry_and_skip_the_pause() {
    let w = World::new();
    w.nodes([8, 8, 8, 8, 8]);
    let team = w.team("a", 16);
    let unforgiving = |name| {
        let grace = json!({"terminationGracePeriodSeconds": 1});
        job(name, 2, 8).policy("retryLimit", "0").policy("retryPausePeriodDuration", "1d").pod_specs(grace)
    };
    let unwell = json!({"metadata": {"labels": {"autopilot.ibm.com/gpuhealth": "EVICT"}}});
    type Strike<'a> = &'a dyn Fn(&Value);
    let faults: [(&str, &str, Strike); 4] = [
        ("drained", "Disrupted", &|pod| assert!(w.evict(pod).is_ok())),
        ("powerless", "NodeLost", &|pod| w.lose_node(pod.node())),
        ("unwell", "AutopilotNoExecute", &|pod| _ = w.patch("Node", pod.node(), unwell.clone())),
        ("removed", "NodeLost", &|pod| w.delete("Node", pod.node())),
    ];
    for (name, cause, strike) in faults {
        let pods = team.start(unforgiving(name));
        strike(&pods[1]);
        team.reruns(name, &pods);
        let attempt = team.last_attempt(name);
        assert_eq!(
            (attempt.text("/cause"), &attempt["clusterFault"], team.retries(name)),
            (cause, &json!(true), 0)
        );
        team.delete("AppWrapper", name);
    }
}

#[test]
fn a_node_that_returns_within_the_grace_costs_nothing() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(job("train", 2, 8).policy("failureGracePeriodDuration", "1h"));
    w.isolate_node(pods[0].node());
    until("the node is not Ready", || !w.get("Node", pods[0].node()).holds("Ready"));
    team.undisturbed("train", &pods);
    w.revive_node(pods[0].node());
    team.undisturbed("train", &pods);
}

#[test]
fn a_gang_with_no_room_to_restart_gives_everything_back_and_keeps_its_place() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(job("first", 2, 8).policy("forcefulDeletionGracePeriodDuration", "1s"));
    next_second();
    team.submit(job("second", 2, 8));
    w.lose_node(pods[1].node());
    team.reaches("first", "Suspended");
    until("its quota is back", || team.usage(GPU) == "0");
    assert_eq!(team.workload("first").reason("Evicted"), "NodeFailures");

    w.nodes([8]);
    team.reruns("first", &pods);
    team.waits(&["second"]);
    assert_eq!(team.retries("first"), 0);
}

#[test]
fn exit_code_lists_decide_what_is_retried() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let terminal = team.start(job("terminal", 1, 1).policy("terminalExitCodes", "3, 42"));
    let retryable = team.start(job("retryable", 1, 1).policy("retryableExitCodes", "7, 8"));
    team.exit(&terminal[0], 42);
    team.exit(&retryable[0], 8);
    team.exit(&team.reruns("retryable", &retryable)[0], 9);
    assert_contains(
        team.reaches("terminal", "Failed").message("Unhealthy"),
        &["exit code 42 is not retried"],
    );
    assert_contains(
        team.reaches("retryable", "Failed").message("Unhealthy"),
        &["exit code 9 is not retried"],
    );
    assert_eq!((team.retries("terminal"), team.retries("retryable")), (0, 1));
}

#[test]
fn pods_that_never_start_or_are_refused_spend_retries() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let hasty = |name| job(name, 1, 1).policy("retryLimit", "1").policy("admissionGracePeriodDuration", "3s");
    team.submit(hasty("slow").policy("warmupGracePeriodDuration", "2s").simulate("start-delay", "forever"));
    w.patch("Namespace", &team.name, json!({}).label("pod-security.kubernetes.io/enforce", "baseline"));
    team.submit(hasty("refused").pod_specs(json!({"hostPID": true})));
    for (name, cause) in [("slow", "NeverStarted"), ("refused", "PodsRefused")] {
        team.reaches(name, "Failed");
        assert_eq!((team.last_attempt(name).text("/cause"), team.retries(name)), (cause, 1));
    }
    assert_contains(team.last_attempt("refused").text("/message"), &["hostPID"]);
    until("the quota is back", || team.usage(GPU) == "0");
}

#[test]
fn a_silent_gang_is_reset_but_not_one_that_logs_or_cannot_be_heard() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let watched = |name| {
        job(name, 2, 4).annotate("muster.dev/hang-timeout", "8s").policy("failureGracePeriodDuration", "1h")
    };
    let talking = team.start(watched("talking").simulate("log-every", "1s"));
    let unheard = team.start(watched("unheard").simulate("log-every", "1s"));
    w.isolate_node(unheard[0].node());
    let silent = team.start(watched("silent"));
    team.reruns("silent", &silent);
    assert_eq!(team.wrapper("silent").text("/status/attempts/0/cause"), "Hang");
    team.undisturbed("talking", &talking);
    team.undisturbed("unheard", &unheard);
}

#[test]
fn a_time_limit_stops_the_job_and_frees_its_quota() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.submit(job("limited", 1, 8).label("kueue.x-k8s.io/max-exec-time-seconds", "3"));
    team.start(job("next", 1, 8));
    let attempt = team.last_attempt("limited");
    assert_eq!((attempt.text("/cause"), &attempt["clusterFault"]), ("TimeLimit", &json!(false)));
    assert_eq!(team.workload("limited")["spec"]["active"], false);
    assert_contains(team.gains("AppWrapper", "limited", WAITING).message(WAITING), &["time limit of 3s"]);
}

#[test]
fn a_job_that_is_stopped_keeps_the_end_of_its_log_wrapped_or_bare() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    for job in [job("wrapped", 2, 1), pytorch("torch", 2, 1).queued(), batch_job("batch", 1, 1).queued()] {
        let first = &team.start(job.clone())[0];
        team.order(first, "log step 7");
        until("the line is logged", || team.logs(first.name()).contains("step 7"));
        team.patch(job.text("/kind"), job.name(), json!({}).annotate("muster.dev/hold", "true"));
        until("its pods are gone", || team.pods(job.name()).is_empty());
        let kept = team.get("Secret", &format!("{}-muster-logs", job.name()));
        assert_contains(
            String::from_utf8(STANDARD.decode(kept.text("/data/attempt-1.log")).unwrap()).unwrap(),
            &["step 7"],
        );
    }
}

#[test]
fn a_failed_job_is_kept_for_debugging_and_a_successful_one_until_its_ttl() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let kept = team.start(
        job("kept", 2, 2).policy("retryLimit", "0").policy("deletionOnFailureGracePeriodDuration", "1h"),
    );
    team.start(job("done", 1, 1).policy("successTTLDuration", "2s"));
    team.exit(&kept[1], 1);
    team.finish("done");
    team.reaches("kept", "Failed");
    until("the finished job's parts are gone", || {
        !team.exists("PyTorchJob", "done") && team.pods("done").is_empty()
    });
    assert_eq!(team.wrapper("done").phase(), "Succeeded");
    until("only the failed job is charged", || team.usage(GPU) == "4");
    team.undisturbed("kept", &kept[..1]);
}

#[test]
fn a_worker_that_hangs_after_success_is_stopped_and_logs_can_be_left_unkept() {
    let w = World::configured("faults: {successGracePeriod: 2s, keepLogs: false}");
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(job("train", 2, 8));
    team.exit(&pods[1], 1);
    team.exit(&team.reruns("train", &pods)[0], 0);
    assert_contains(
        team.reaches("train", "Succeeded").message("QuotaReserved"),
        &["1 of its ranks", "stopped"],
    );
    team.start(job("next", 2, 8));
    assert_eq!(team.peak_gpus(), 16);
    assert!(!team.exists("Secret", "train-muster-logs"));
}

#[test]
fn a_node_is_set_aside_only_once_the_jobs_that_failed_on_it_do_well_elsewhere() {
    let w = World::configured("faults: {setAside: {afterJobs: 2}}");
    let [bad, worse, good] = w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let is_aside = |node| w.get("Node", node)["metadata"]["annotations"][SET_ASIDE].is_string();
    let set_cordons = |open: &str| {
        for node in [&bad, &worse, &good] {
            w.patch("Node", node, json!({"spec": {"unschedulable": node != open}}));
        }
    };
    let crash_on = |node: &str, name: &str, then: u8| {
        set_cordons(node);
        let first = team.start(job(name, 1, 1).policy("retryLimit", "1"));
        set_cordons(&good);
        team.exit(&first[0], 139);
        team.exit(&team.reruns(name, &first)[0], then);
        team.reaches(name, if then == 0 { "Succeeded" } else { "Failed" });
    };
    crash_on(&bad, "typo", 139);
    crash_on(&bad, "one", 0);
    keeps("a job that fails everywhere proves nothing", || !is_aside(&bad));
    crash_on(&bad, "two", 0);
    until("the node is set aside", || {
        is_aside(&bad) && w.events(&bad).iter().any(|event| event.starts_with("SetAside"))
    });
    until("a metric says so", || {
        w.controller().metric("muster_node_set_aside", &[("node", &bad)]) == Some(1.0)
    });

    crash_on(&worse, "three", 0);
    crash_on(&worse, "four", 0);
    set_cordons(&bad);
    team.submit(job("patient", 1, 1));
    team.waits(&["patient"]);
    assert!(!is_aside(&worse), "the cap allows one node of three");
    w.kubectl(&["annotate", "node", &bad, &format!("{SET_ASIDE}-")]).ok();
    team.runs("patient", 1);
}

#[test]
fn an_unwrapped_job_whose_ranks_are_not_all_ready_backs_off_and_is_given_up() {
    let w = World::configured(
        "waitForPodsReady: {enable: true, timeout: 3s, requeuingStrategy: {backoffLimitCount: 1, backoffBaseSeconds: 3}}",
    );
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let never = json!({"metadata": {"annotations": {"sandbox.muster.dev/start-delay": "forever"}}});
    team.submit(pytorch("train", 2, 8).queued().with_at("/spec/pytorchReplicaSpecs/Worker/template", never));
    until("it backs off", || team.workload("train").reason(WAITING) == "Backoff");
    assert_eq!(team.workload("train").reason("Evicted"), "PodsReadyTimeout");
    until("it is deactivated", || team.workload("train")["spec"]["active"] == false);
    until("its pods are gone", || team.pods("train").is_empty());
}

#[test]
fn a_namespace_with_running_and_waiting_jobs_can_be_deleted() {
    let w = World::new();
    w.nodes([8, 8]);
    let (doomed, other) = (w.team("doomed", 16), w.team("other", 16));
    doomed.start(job("wrapped", 1, 8));
    doomed.start(pytorch("bare", 1, 8).queued());
    doomed.submit(job("waiting", 1, 8));
    other.submit(job("next", 2, 8));
    w.delete("Namespace", &doomed.name);
    within(180, "the namespace is gone", || !w.exists("Namespace", &doomed.name));
    other.runs("next", 2);
}
