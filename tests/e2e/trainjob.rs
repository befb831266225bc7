//! Kubeflow Trainer's job, whose pod templates are in a runtime. The tests play the operator's part.

use crate::harness::*;
use crate::kinds::stand_in::*;

const RUNTIME: &str = "trainer.kubeflow.org/v1alpha1/TrainingRuntime";

fn runtime(nodes: u32) -> Value {
    let pod = json!({"spec": {"containers": [container("node", 0)], "tolerations": [{"key": "own", "operator": "Exists"}]}});
    let labels = json!({"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"});
    let jobs =
        json!([{"name": "node", "template": {"metadata": {"labels": labels}, "spec": {"template": pod}}}]);
    of_kind(
        RUNTIME,
        "torch",
        json!({"mlPolicy": {"numNodes": nodes}, "template": {"spec": {"replicatedJobs": jobs}}}),
    )
}

fn train_job(name: &str) -> Value {
    let trainer = json!({"resourcesPerNode": {"limits": {GPU: "8"}}});
    of_kind(
        TRAIN_JOB,
        name,
        json!({"runtimeRef": {"kind": "TrainingRuntime", "name": "torch"}, "trainer": trainer}),
    )
}

/// Waits until the job is started, and makes its Job from its runtime and its patches.
fn operate(team: &Team, name: &str) -> Vec<Value> {
    let job = becomes(team, TRAIN_JOB, name, false);
    let runtime = team.get(RUNTIME, "torch")["spec"].clone();
    let mut spec = runtime["template"]["spec"]["replicatedJobs"][0]["template"]["spec"].clone();
    for patch in job.items("/spec/runtimePatches") {
        spec = spec.with(
            patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"].clone(),
        );
    }
    let nodes = runtime.number("/mlPolicy/numNodes");
    let spec = spec.with(json!({"parallelism": nodes, "completions": nodes, "completionMode": "Indexed"}));
    let child = object("Job", name, spec).pod_specs(json!({"restartPolicy": "Never"}));
    team.create(owned_by(
        child.containers(json!({"resources": job["spec"]["trainer"]["resourcesPerNode"]})),
        &job,
    ));
    report_active(team, name, 1);
    team.runs(name, nodes as usize)
}

fn report_active(team: &Team, name: &str, jobs: u32) {
    let counts =
        json!({"name": "node", "active": jobs, "ready": jobs, "failed": 0, "succeeded": 0, "suspended": 0});
    report(team, TRAIN_JOB, name, json!({"jobsStatus": [counts]}));
}

fn remove_child(w: &World, team: &Team, name: &str) {
    w.kubectl(&["delete", "job", name, "-n", &team.name]).ok();
}

#[test]
fn a_train_job_follows_its_runtime_until_it_starts_bare_or_wrapped() {
    let w = World::private(&[]);
    w.nodes([8, 8]);
    let team = w.team_with("a", 16, preempting);
    [TRAIN_JOB, RUNTIME].into_iter().for_each(|kind| install(&w, kind));
    assert!(is_suspended(&team.create(train_job("bare").queued())));
    until("it says what it lacks", || team.events("bare").join("").contains("no TrainingRuntime \"torch\""));
    team.create(runtime(3));
    until("it waits for three nodes", || team.workload("bare").number("/spec/podSets/0/count") == 3);
    team.patch(RUNTIME, "torch", json!({"spec": {"mlPolicy": {"numNodes": 2}}}));
    let pods = operate(&team, "bare");
    assert_ne!(pods[0].node(), pods[1].node());
    assert_eq!(pods[0]["spec"]["nodeSelector"]["pool"], w.name);
    assert_contains(pods[0]["spec"]["tolerations"].to_string(), &["own"]);

    let edited = team.patch(TRAIN_JOB, "bare", json!({"spec": {"runtimePatches": []}}));
    assert_eq!(edited.items("/spec/runtimePatches").len(), 1, "its admission stays");
    team.patch(RUNTIME, "torch", json!({"spec": {"mlPolicy": {"numNodes": 1}}}));
    w.controller().kill();
    w.controller().start();
    team.undisturbed("bare", &pods);
    assert!(!is_suspended(&team.get(TRAIN_JOB, "bare")) && team.usage(GPU) == "16");

    team.submit(job("urgent", 2, 8).priority("high"));
    becomes(&team, TRAIN_JOB, "bare", true);
    remove_child(&w, &team, "bare");
    report_active(&team, "bare", 0);
    team.runs("urgent", 2);
    until("it is restored", || team.get(TRAIN_JOB, "bare")["spec"]["runtimePatches"].is_null());
    team.finish("urgent");
    assert_eq!(operate(&team, "bare").len(), 1);

    team.create(wrap([train_job("wrapped")]));
    operate(&team, "wrapped");
    until("each is charged once", || team.usage(GPU) == "16");
    assert_eq!(team.list("Workload").iter().filter(|it| !it.holds("Finished")).count(), 2);
    for name in ["bare", "wrapped"] {
        team.finish(name);
        report(&team, TRAIN_JOB, name, ended("Complete"));
    }
    team.reaches("wrapped", "Succeeded");
    until("both have ended", || {
        team.workload("bare").reason("Finished") == "Succeeded" && team.usage(GPU) == "0"
    });
    assert_eq!(team.peak_gpus(), 16);
}
