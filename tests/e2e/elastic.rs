//! Jobs whose admission follows their size as they run.

use crate::harness::*;
use crate::kinds::stand_in::*;

/// Pods that wait for the job to grow are at their gate, with no node.
fn peak_released(w: &World) -> i64 {
    w.history.peak_gpus(|pod| pod.namespace.starts_with(&w.name) && !pod.node.is_empty())
}

#[track_caller]
fn still_run(team: &Team, pods: &[Value]) {
    let all = team.list("Pod");
    let runs = |old: &Value| {
        all.iter().any(|it| it.uid() == old.uid() && it.phase() == "Running" && !it.is_deleted())
    };
    assert!(pods.iter().all(runs));
}

#[test]
fn an_elastic_job_grows_in_its_turn_and_gives_quota_back_as_its_pods_stop() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8, 8]);
    let team = w.team_with("a", 24, preempting);
    let elastic = batch_job("job", 1, 8).queued().annotate("kueue.x-k8s.io/elastic-job", "true");
    let first = team.start(elastic.with(json!({"spec": {"completions": 100}})));
    let scale = |pods: u32| team.patch("Job", "job", json!({"spec": {"parallelism": pods}}));
    team.start(job("other", 1, 8));
    scale(3);
    until("it says why it is not larger", || {
        team.get("Job", "job").message(WAITING).contains("waits to grow by 2 pods")
    });
    w.controller().kill();
    w.controller().start();
    team.undisturbed("job", &first);

    team.finish("other");
    team.runs("job", 3);
    still_run(&team, &first);
    until("one Workload has it all", || {
        let open: Vec<_> = team.list("Workload").into_iter().filter(|it| !it.holds("Finished")).collect();
        open.len() == 1 && open[0].number("/status/admission/podSetAssignments/0/count") == 3
    });

    w.hold_terminating(true);
    scale(1);
    let left = team.runs("job", 1);
    team.submit(job("next", 2, 8));
    team.waits(&["next"]);
    w.hold_terminating(false);
    team.runs("next", 2);
    still_run(&team, &left);

    // It is preempted whole, and then waits at the size that it has asked for.
    scale(2);
    until("it has asked", || team.list("Workload").iter().any(|it| it.name().ends_with("-growth")));
    team.start(job("urgent", 3, 8).priority("high"));
    team.delete("AppWrapper", "next");
    team.finish("urgent");
    team.runs("job", 2);
    until("nothing else is charged", || team.usage(GPU) == "16");
    assert_eq!(peak_released(&w), 24);
}

#[test]
fn a_ray_job_follows_its_autoscaler_within_its_flavor() {
    const RAY_JOB: &str = "ray.io/v1/RayJob";
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    w.create(w.flavor(&w.name));
    let spare = w.named("spare");
    w.create(object("ResourceFlavor", &spare, json!({})));
    let team = w.team_of(w.cluster_queue("a", &[(&w.name, 16), (&spare, 16)]));
    install(&w, RAY_JOB);
    let group = json!({"groupName": "gpu", "replicas": 1, "minReplicas": 0, "template": template(8)});
    let cluster = json!({"enableInTreeAutoscaling": true, "headGroupSpec": {"template": template(0)}, "workerGroupSpecs": [group]});
    let spec =
        json!({"shutdownAfterJobFinishes": true, "submissionMode": "HTTPMode", "rayClusterSpec": cluster});
    team.create(of_kind(RAY_JOB, "ray", spec).queued());
    let ray = becomes(&team, RAY_JOB, "ray", false);
    let [head, worker] =
        ["headGroupSpec", "workerGroupSpecs/0"].map(|it| format!("/spec/rayClusterSpec/{it}/template"));
    make_pods(&team, &ray, 0, &[&head, &worker]);
    let first = team.runs("ray", 2);
    until("one worker is charged", || team.usage(GPU) == "8");

    make_pods(&team, &ray, 2, &[&worker]);
    let grown = team.runs("ray", 3);
    make_pods(&team, &ray, 3, &[&worker]);
    team.undisturbed("ray", &grown);
    ["ray-3", "ray-2"].into_iter().for_each(|pod| team.delete("Pod", pod));
    until("it has shrunk", || team.usage(GPU) == "8" && team.list("Workload").len() == 1);
    team.undisturbed("ray", &first);
    assert_eq!(peak_released(&w), 16);
}

#[test]
fn quota_that_an_elastic_job_gave_back_must_be_asked_for_again() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(sweep("sweep", 2, 2, 8).queued().annotate("kueue.x-k8s.io/elastic-job", "true"));
    team.exit(&pods[0], 0);
    team.start(job("other", 1, 8));
    team.patch("Job", "sweep", json!({"spec": {"parallelism": 3, "completions": 3}}));
    until("it waits", || team.get("Job", "sweep").message(WAITING).contains("waits to grow by 1 pod"));
    team.undisturbed("sweep", &pods[1..]);
    team.finish("other");
    team.runs("sweep", 2);
    assert_eq!(peak_released(&w), 16);
}

#[test]
fn a_stateful_sets_pod_that_restarts_keeps_its_slot_from_one_that_waits_to_grow() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let set = replicated("StatefulSet", "set", 2, 8).queued().annotate("kueue.x-k8s.io/elastic-job", "true");
    let first = team.start(set);
    team.patch("StatefulSet", "set", json!({"spec": {"replicas": 3}}));
    until("it waits", || team.workload("set").message(WAITING).contains("waits to grow by 1 pod"));
    team.delete("Pod", "set-0");
    until("it is back", || {
        team.running("set").iter().any(|it| it.name() == "set-0" && it.uid() != first[0].uid())
    });
    assert_eq!((team.get("Pod", "set-2").node(), peak_released(&w)), ("", 16));
}
