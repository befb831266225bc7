//! A gang starts as the cluster will really make it, starts whole, and does not stay half started.

use std::time::Duration;

use crate::harness::*;

fn cap(team: &Team, gpus: u32) {
    team.create(object(
        "ResourceQuota",
        "cap",
        json!({"hard": {format!("requests.{GPU}"): gpus.to_string()}}),
    ));
    until("it is counted", || team.get("ResourceQuota", "cap")["status"]["used"].is_object());
}

#[test]
fn a_toleration_that_the_api_server_adds_opens_tainted_gpu_nodes() {
    let w = World::new();
    w.node_with(8, json!({"spec": {"taints": [{"key": GPU, "value": "present", "effect": "NoSchedule"}]}}));
    let team = w.team("a", 8);
    team.start(job("wrapped", 2, 2));
    team.start(batch_job("bare", 1, 2).queued());
}

#[test]
fn a_gang_that_a_resource_quota_would_halve_waits_whole_and_says_why() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 32);
    cap(&team, 24);
    team.create(pytorch("first", 2, 8).queued());
    team.runs("first", 2);
    team.submit(job("second", 2, 8).policy("retryLimit", "0"));
    team.submit(job("huge", 4, 8));
    team.is_told("second", "ResourceQuota cap");
    assert_contains(team.gains("AppWrapper", "huge", WAITING).message(WAITING), &["make the job smaller"]);
    team.waits(&["second", "huge"]);
    team.finish("first");
    team.runs("second", 2);
}

#[test]
fn a_job_may_still_preempt_the_jobs_that_fill_its_resource_quota() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team_with("a", 8, preempting);
    cap(&team, 8);
    team.start(job("low", 1, 8).priority("low"));
    team.start(job("high", 1, 8).priority("high"));
}

#[test]
fn a_node_whose_kubelet_turns_pods_away_is_left_by_every_kind() {
    for job in
        [job("job", 1, 8), pytorch("job", 1, 8).queued(), wrap([replicated("Deployment", "job", 1, 8)])]
    {
        let w = World::new();
        w.nodes([8, 8]);
        let team = w.team("a", 8);
        w.hold_pending(true);
        team.submit(job);
        let pod = until("it is bound", || team.pods("job").pop().filter(|pod| !pod.node().is_empty()));
        let rejected = json!({"status": {"phase": "Failed", "reason": "UnexpectedAdmissionError"}});
        team.patch("Pod", &format!("{}/status", pod.name()), rejected);
        until("it has another node", || {
            team.pods("job").iter().any(|other| !["", pod.node()].contains(&other.node()))
        });
    }
}

#[test]
fn a_bare_gang_that_is_only_partly_running_gives_its_gpus_back() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let never = json!({"metadata": {"annotations": {"sandbox.muster.dev/start-delay": "forever"}}});
    let half = pytorch("half", 2, 8).queued().with_at("/spec/pytorchReplicaSpecs/Worker/template", never);
    team.submit(half.policy("warmupGracePeriodDuration", "2s"));
    team.runs("half", 1);
    team.start(job("next", 2, 8));
    assert_contains(team.workload("half").message("Evicted"), &["1 of 2 pods started within 2s"]);
}

#[test]
fn a_large_job_whose_pods_are_refused_asks_for_only_a_few() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    w.patch("Namespace", &team.name, json!({}).label("pod-security.kubernetes.io/enforce", "baseline"));
    team.submit(pytorch("job", 100, 0).queued().pod_specs(json!({"hostPID": true})));
    until("it says why", || team.get("PyTorchJob", "job").message(WAITING).contains("hostPID"));
    let is_its = |write: &&Value| {
        write.text("/objectRef/namespace") == team.name && write.text("/objectRef/resource") == "pods"
    };
    keeps("it does not ask for them all", || w.writes().iter().filter(is_its).count() < 50);
    team.submit(job("wrapped", 2, 1).pod_specs(json!({"hostPID": true})));
    for job in ["job", "wrapped"] {
        let why = || w.muster(&["why", "-n", &team.name, job]).stdout;
        until("`why` gives the refusal", || why().contains("hostPID"));
    }
    assert_eq!(team.retries("wrapped"), 0);
}

#[test]
fn an_injected_sidecar_is_placed_and_charged() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let sidecar = json!({"name": "proxy", "image": "proxy:1", "resources": {"requests": {"cpu": "100m"}}});
    mutate_pods(
        &w,
        &team,
        Duration::ZERO,
        json!([{"op": "add", "path": "/spec/containers/-", "value": sidecar}]),
    );
    let pods = team.start(job("job", 2, 1).containers(json!({"resources": {"requests": {"cpu": "32"}}})));
    assert_ne!(pods[0].node(), pods[1].node());
    until("the sidecars are charged", || team.usage("cpu") == "64200m");
    assert_eq!(team.retries("job"), 0);
}

#[test]
fn behind_a_slow_pod_webhook_jobs_start_and_keep_their_turn() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    mutate_pods(&w, &team, Duration::from_secs(5), json!([]));
    team.start(job("known", 1, 4));
    team.finish("known");
    until("its quota is back", || team.usage(GPU) == "0");

    team.create(job("first", 1, 8).priority("high"));
    keeps_for(2, "no pod is made yet", || team.pods("first").is_empty());
    team.submit(job("second", 1, 4));
    team.runs("first", 1);
    team.waits(&["second"]);
}
