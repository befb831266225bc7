//! A job has succeeded only if its work is done, and work that is done is not done again.

use crate::harness::*;

#[test]
fn a_worker_that_fails_after_its_master_fails_the_job_wrapped_or_bare() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let wrapped = team.start(job("wrapped", 2, 2).policy("retryLimit", "0"));
    let bare = team.start(pytorch("bare", 2, 2).queued());
    for pods in [&wrapped, &bare] {
        team.exit(&pods[0], 0);
    }
    team.runs("wrapped", 1);
    team.undisturbed("wrapped", &wrapped[1..]);
    assert!(!team.get("PyTorchJob", "bare").holds("Succeeded"));
    for pods in [&wrapped, &bare] {
        team.exit(&pods[1], 1);
    }
    team.reaches("wrapped", "Failed");
    team.gains("PyTorchJob", "bare", "Failed");
}

#[test]
fn a_job_can_ask_for_ranks_that_outlast_its_master_to_be_stopped() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let pods = team.start(pytorch("job", 2, 4).queued().annotate("muster.dev/success-grace-period", "1s"));
    team.exit(&pods[0], 0);
    assert_contains(team.gains("PyTorchJob", "job", "Succeeded").message("Succeeded"), &["stopped"]);
    team.start(job("next", 1, 8));
}

#[test]
fn the_ranks_of_a_failed_bare_job_do_not_hold_their_gpus_for_ever() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let pods = team.start(pytorch("job", 2, 4).queued().policy("failureGracePeriodDuration", "1s"));
    team.exit(&pods[1], 1);
    team.start(job("next", 1, 8));
    assert_eq!(team.peak_gpus(), 8);
}

/// No operator of these kinds runs here, so the test makes their pods and writes their status.
#[test]
fn other_operators_jobs_end_when_their_status_says_so() {
    let w = World::private(&[]);
    w.nodes([8]);
    let team = w.team("a", 8);
    let role = json!({"replicas": 1, "template": {"spec": pod("any", 1)["spec"]}});
    let holds = |condition| json!({"conditions": [{"type": condition, "status": "True"}]});
    let jobs = json!({"replicatedJobs": [{"name": "a", "template": {"spec": role.clone().with(json!({"completions": 3}))}}]});
    let ray = json!({"rayClusterSpec": {"headGroupSpec": role}, "submitterPodTemplate": role["template"]});
    let cases = [
        (
            "jobset.x-k8s.io/v1alpha2",
            "JobSet",
            jobs,
            vec!["replicatedJobs/0/template/spec"],
            holds("Completed"),
        ),
        (
            "kubeflow.org/v2beta1",
            "MPIJob",
            json!({"mpiReplicaSpecs": {"Launcher": role, "Worker": role}}),
            vec!["mpiReplicaSpecs/Launcher", "mpiReplicaSpecs/Worker"],
            holds("Succeeded"),
        ),
        (
            "kubeflow.org/v1",
            "TFJob",
            json!({"tfReplicaSpecs": {"Chief": role, "PS": role}}),
            vec!["tfReplicaSpecs/Chief", "tfReplicaSpecs/PS"],
            holds("Succeeded"),
        ),
        (
            "ray.io/v1",
            "RayJob",
            ray,
            vec!["rayClusterSpec/headGroupSpec"],
            json!({"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}),
        ),
    ];
    for (version, kind, spec, roles, _) in &cases {
        let ((group, served), name) = (version.split_once('/').unwrap(), kind.to_lowercase());
        w.define(group, served, kind);
        team.submit(wrap([custom(version, kind, &name, spec.clone())]));
        let made = until("it is made", || team.list(&format!("{version}/{kind}")).pop());
        for (at, role) in roles.iter().enumerate() {
            let template = made.pointer(&format!("/spec/{role}/template")).unwrap().clone();
            team.create(template.with(json!({"kind": "Pod", "metadata": {"name": format!("{name}-{at}")}})));
        }
        team.gains("AppWrapper", &name, "PodsReady");
    }
    team.exit(&team.runs("jobset", 1)[0], 0);
    keeps("one completion of three is not the end", || team.wrapper("jobset").phase() == "Running");
    for (version, kind, _, _, status) in cases {
        team.patch(&format!("{version}/{kind}"), &kind.to_lowercase(), json!({"status": status}));
        assert_eq!(team.reaches(&kind.to_lowercase(), "Succeeded").number("/status/attempt"), 1);
    }
    until("their servers are stopped and their quota is back", || team.usage(GPU) == "0");
}

#[test]
fn work_that_was_done_while_muster_was_down_beats_preemption_and_the_time_limit() {
    let w = World::private(&[]);
    w.nodes([8]);
    let team = w.team_with("a", 8, preempting);
    let jobs = [job("wrapped", 2, 1), pytorch("torch", 2, 1).queued(), wrap([batch_job("batch", 2, 1)])];
    let names = jobs.clone().map(|job| job.name().to_owned());
    for job in jobs {
        team.start(job.priority("low"));
    }
    team.start(job("limited", 1, 1).priority("low").label("kueue.x-k8s.io/max-exec-time-seconds", "8"));
    team.submit(job("high", 1, 9).priority("high"));
    w.controller().kill();
    names.iter().map(String::as_str).chain(["limited"]).for_each(|name| team.finish(name));
    let more = json!({"op": "replace", "path": format!("{GPU_QUOTA}/nominalQuota"), "value": "9"});
    keeps_for(8, "the time limit passes", || team.wrapper("limited").phase() == "Running");
    w.nodes([9]);
    w.controller().start();
    w.kubectl(&["patch", "clusterqueue", &team.name, "--type=json", "-p", &json!([more]).to_string()]).ok();
    team.runs("high", 1);
    for name in ["wrapped", "batch", "limited"] {
        assert_eq!(team.reaches(name, "Succeeded").items("/status/attempts"), &[] as &[Value]);
    }
    team.gains("PyTorchJob", "torch", "Succeeded");
    assert_eq!(team.workload("limited")["spec"]["active"], true);
}

#[test]
fn pods_that_exit_cleanly_because_they_are_preempted_run_again() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team_with("a", 8, preempting);
    let wrapped = team.start(job("wrapped", 2, 2).priority("low"));
    let bare = team.start(pytorch("bare", 2, 2).queued().priority("low"));
    w.hold_terminating(true);
    team.submit(job("high", 1, 8).priority("high"));
    until("all are told to stop", || team.list("Pod").iter().all(Object::is_deleted));
    for pod in wrapped.iter().chain(&bare) {
        team.patch("Pod", &format!("{}/status", pod.name()), json!({"status": {"phase": "Succeeded"}}));
    }
    w.hold_terminating(false);
    team.runs("high", 1);
    team.finish("high");
    team.reruns("wrapped", &wrapped);
    team.reruns("bare", &bare);
}

#[test]
fn a_component_that_is_replaced_is_taken_back_and_the_job_is_still_retried() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let settings = object("ConfigMap", "settings", Value::Null);
    let pods = team.start(wrap([settings.clone(), pytorch("job", 1, 8)]));
    team.reaches("job", "Running");
    team.send("PUT", &team.path("ConfigMap", "settings"), &settings).object();
    until("it is the job's again", || {
        team.get("ConfigMap", "settings").items("/metadata/ownerReferences").len() == 1
    });
    team.exit(&pods[0], 1);
    team.reruns("job", &pods);
}

#[test]
fn a_workload_whose_finalizer_is_removed_stays_charged_until_its_pods_have_stopped() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    team.start(job("old", 1, 8));
    team.submit(job("next", 1, 8).priority("high"));
    w.hold_terminating(true);
    let workload = team.workload("old");
    team.patch("Workload", workload.name(), json!({"metadata": {"finalizers": null}}));
    team.delete("Workload", workload.name());
    team.waits(&["next"]);
    w.hold_terminating(false);
    team.runs("next", 1);
    until("the old job is queued again", || !team.workload("old").is_null());
    assert_eq!(team.peak_gpus(), 8);
}
