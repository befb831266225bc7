//! Kinds that cannot be suspended, whose pods wait at a gate.

use crate::harness::*;

const GATE: &str = "kueue.x-k8s.io/admission";
const LWS: &str = "leaderworkerset.x-k8s.io/v1/LeaderWorkerSet";

fn lone(name: &str, gpus: u32) -> Value {
    pod(name, gpus).queued().label("app", name)
}

fn member(group: &str, name: &str, of: u32, gpus: u32) -> Value {
    let member = lone(name, gpus).label("app", group).label("kueue.x-k8s.io/pod-group-name", group);
    member.annotate("kueue.x-k8s.io/pod-group-total-count", &of.to_string())
}

#[track_caller]
fn stays_off_nodes(team: &Team, job: &str, pods: usize) {
    until("its pods exist", || team.pods(job).len() == pods);
    keeps("none has a node", || team.pods(job).iter().all(|pod| pod.node().is_empty()));
}

fn muster(w: &World, team: &Team, words: &[&str]) -> String {
    w.muster(&[words, &["-n", &team.name]].concat()).ok()
}

#[test]
fn a_pod_waits_its_turn_cannot_be_let_out_and_is_deleted_by_a_preemption() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team_with("a", 8, preempting);
    team.start(job("first", 1, 8));
    team.submit(lone("notebook", 8).label("kueue.x-k8s.io/podset", "main"));
    stays_off_nodes(&team, "notebook", 1);
    assert_contains(muster(&w, &team, &["why", "pod/notebook"]), &["quota"]);
    for (edit, part) in [
        (json!({"spec": {"schedulingGates": null}}), GATE),
        (json!({"metadata": {"labels": {"kueue.x-k8s.io/managed": null}}}), "managed"),
    ] {
        assert_contains(team.try_patch("Pod", "notebook", edit).refusal(), &[part]);
    }
    team.finish("first");
    assert_eq!(team.runs("notebook", 1)[0]["spec"]["nodeSelector"]["pool"], w.name);
    team.start(job("urgent", 1, 8).priority("high"));
    until("it is gone, with its Workload", || {
        !team.exists("Pod", "notebook") && team.workload("notebook").is_null()
    });
    assert_contains(team.events("notebook").join(""), &["preempted by urgent"]);
    assert_eq!(team.peak_gpus(), 8);
}

#[test]
fn a_pod_group_starts_whole_takes_a_replacement_and_ends_with_its_last_pod() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 24);
    team.create(member("gang", "leader", 3, 4));
    team.create(member("gang", "one", 3, 8));
    until("it says what it lacks", || team.events("leader").join("").contains("of the 3 pods"));
    assert_contains(muster(&w, &team, &["why", "leader"]), &["other pods of group gang"]);
    team.create(member("gang", "two", 3, 8));
    stays_off_nodes(&team, "gang", 3);
    w.nodes([4]);
    let pods = team.runs("gang", 3);
    assert_eq!(team.get("Workload", "gang").items("/spec/podSets").len(), 2);

    team.exit(&pods[1], 1);
    team.runs("gang", 2);
    let spare = team.create(member("gang", "spare", 3, 8));
    team.runs("gang", 3);
    until("it owns the Workload too", || {
        team.get("Workload", "gang")["metadata"].to_string().contains(spare.uid())
    });
    team.create(member("gang", "surplus", 3, 8));
    keeps("a fourth stays at its gate", || team.get("Pod", "surplus").node().is_empty());
    team.finish("gang");
    assert_eq!(team.gains("Workload", "gang", "Finished").reason("Finished"), "Succeeded");
    until("that one is deleted", || !team.exists("Pod", "surplus"));
    keeps("its pods stay, with their logs", || team.pods("gang").len() == 4);

    ["x", "y"].into_iter().for_each(|name| _ = team.create(member("gang", name, 2, 8)));
    team.runs("gang", 2);
    muster(&w, &team, &["cancel", "workload/gang"]);
    until("its quota is free", || team.running("gang").is_empty() && team.usage(GPU) == "0");
    assert_eq!(team.peak_gpus(), 20);
}

#[test]
fn a_deployment_scales_and_rolls_within_quota_and_can_be_held() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let strategy = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 2}});
    team.create(
        replicated("Deployment", "serve", 3, 8).queued().with(json!({"spec": {"strategy": strategy}})),
    );
    team.undisturbed("serve", &team.runs("serve", 2));
    assert_contains(muster(&w, &team, &["why", "serve"]), &["1 of its 3 replicas wait"]);
    let listed = muster(&w, &team, &["list", "--no-headers"]);
    assert!(listed.starts_with("deployment/serve") && listed.lines().count() == 1, "{listed}");

    team.patch("Deployment", "serve", json!({"spec": {"replicas": 2}}));
    until("the waiting pod is gone", || team.pods("serve").len() == 2);
    let old = team.runs("serve", 2);
    team.patch(
        "Deployment",
        "serve",
        json!({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}}),
    );
    let new = team.reruns("serve", &old);

    muster(&w, &team, &["hold", "serve"]);
    team.start(job("train", 2, 8));
    team.finish("train");
    stays_off_nodes(&team, "serve", 2);
    muster(&w, &team, &["release", "serve"]);
    team.reruns("serve", &new);
    assert_eq!(team.peak_gpus(), 16);
}

#[test]
fn a_stateful_set_is_admitted_whole_comes_back_after_a_preemption_and_frees_its_quota_at_zero() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team_with("a", 16, preempting);
    team.start(job("first", 1, 8));
    team.submit(replicated("StatefulSet", "shards", 2, 8).queued());
    stays_off_nodes(&team, "shards", 1);
    team.finish("first");
    let old = team.runs("shards", 2);
    let scale =
        |replicas: u32| team.try_patch("StatefulSet", "shards", json!({"spec": {"replicas": replicas}}));
    assert_contains(scale(3).refusal(), &["spec.replicas"]);

    team.start(job("urgent", 1, 8).priority("high"));
    assert!(team.running("shards").is_empty());
    assert_contains(team.workload("shards").text("/status/attempts/0/message"), &["preempted by urgent"]);
    team.finish("urgent");
    let again = team.reruns("shards", &old);

    scale(0).object();
    team.start(job("last", 2, 8));
    assert_contains(muster(&w, &team, &["why", "shards"]), &["scaled to 0"]);
    team.finish("last");
    scale(2).object();
    team.reruns("shards", &again);
    assert_eq!(team.peak_gpus(), 16);
}

/// Makes a replica's two pods, as the operator's StatefulSets would.
fn make_replica(team: &Team, replica: u32) {
    let templates = &team.get(LWS, "model")["spec"]["leaderWorkerTemplate"];
    for (worker, template) in ["leaderTemplate", "workerTemplate"].into_iter().enumerate() {
        let labels = [
            ("name", "model".into()),
            ("group-index", replica.to_string()),
            ("worker-index", worker.to_string()),
        ];
        let pod = object("Pod", &format!("model-{replica}-{worker}"), Value::Null)
            .with(templates[template].clone());
        let pod = pod.label("app", &format!("replica-{replica}"));
        team.create(
            labels.iter().fold(pod, |pod, (key, value)| {
                pod.label(&format!("leaderworkerset.sigs.k8s.io/{key}"), value)
            }),
        );
    }
}

#[test]
fn each_replica_of_a_leader_worker_set_has_its_own_workload_and_other_pods_need_no_muster() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    crate::kinds::stand_in::install(&w, LWS);
    let template = json!({"spec": {"containers": [container("main", 4)]}});
    let replica = json!({"size": 2, "leaderTemplate": template, "workerTemplate": template});
    let spec = json!({"replicas": 3, "leaderWorkerTemplate": replica});
    team.create(custom("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "model", spec).queued());
    let admitted = || {
        let all =
            team.list("Workload").into_iter().filter(|it| it.holds("Admitted") && !it.holds("Finished"));
        let index =
            |it: Value| it["metadata"]["annotations"]["kueue.x-k8s.io/component-workload-index"].clone();
        all.map(index).collect::<Vec<_>>()
    };
    until("two of three are admitted", || team.list("Workload").len() == 3 && admitted().len() == 2);
    (0..3).for_each(|replica| make_replica(&team, replica));
    let name = |index: &Value| format!("replica-{}", index.as_str().unwrap());
    let running: Vec<_> = admitted().iter().map(|index| (name(index), team.runs(&name(index), 2))).collect();
    assert_contains(muster(&w, &team, &["why", "lws/model"]), &["1 of its 3 replicas wait"]);

    w.controller().kill();
    team.create(pod("unrelated", 0));
    assert_eq!(team.try_create(lone("asks", 0)).code, 500);
    w.controller().start();
    running.iter().for_each(|(replica, pods)| team.undisturbed(replica, pods));

    team.patch(LWS, "model", json!({"spec": {"replicas": 1}}));
    for pod in (1..3).flat_map(|replica| team.pods(&format!("replica-{replica}"))) {
        team.delete("Pod", pod.name());
    }
    until("only the first is charged", || admitted() == ["0"] && team.usage(GPU) == "8");
    team.runs("replica-0", 2);
    assert_eq!(team.peak_gpus(), 16);
}

#[test]
fn pods_that_have_just_succeeded_are_kept() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    (0..24).for_each(|at| _ = team.create(lone(&format!("short-{at}"), 0).simulate("run-time", "1s")));
    until("they have ended", || team.list("Workload").iter().filter(|it| it.holds("Finished")).count() == 24);
    keeps("none is deleted", || team.list("Pod").iter().filter(|pod| !pod.is_deleted()).count() == 24);
}

#[test]
fn a_pod_group_remembers_its_successes_and_takes_a_stopped_pod_for_none() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    ["a", "b"].into_iter().for_each(|name| _ = team.create(member("pair", name, 2, 8)));
    let pods = team.runs("pair", 2);
    team.create(member("pair", "surplus", 2, 8));
    team.exit(&pods[0], 0);
    until("its quota is back", || team.usage(GPU) == "8");
    keeps("no pod takes its slot", || team.get("Pod", "surplus").node().is_empty());
    team.delete("Pod", "a");

    w.hold_terminating(true);
    team.delete("Pod", "b");
    team.exit(&pods[1], 0);
    w.hold_terminating(false);
    let replacement = team.reruns("pair", &pods[1..]);
    assert!(!team.get("Workload", "pair").holds("Finished"));
    team.exit(&replacement[0], 0);
    assert_eq!(team.gains("Workload", "pair", "Finished").reason("Finished"), "Succeeded");
}
