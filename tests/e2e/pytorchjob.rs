//! PyTorchJobs with no queue, as on a cluster that ran only the training operator.

use crate::harness::*;

fn unqueued() -> (World, Team) {
    let w = World::new();
    w.nodes([8]);
    let team = w.namespace("a");
    (w, team)
}

fn restarting(policy: &str, pods: u32) -> Value {
    let roles = json!({"Master": {"restartPolicy": policy}, "Worker": {"restartPolicy": policy}});
    pytorch("job", pods, 0).with_at("/spec/pytorchReplicaSpecs", roles)
}

fn run_policy(policy: Value) -> Value {
    json!({"spec": {"runPolicy": policy}})
}

fn workers_only(workers: u32) -> Value {
    pytorch("job", workers + 1, 0).with_at("/spec/pytorchReplicaSpecs", json!({"Master": null}))
}

#[test]
fn a_job_runs_with_its_own_port_and_process_count() {
    let (w, team) = unqueued();
    let ports =
        json!({"ports": [{"name": "pytorchjob-port", "containerPort": 4321}, {"containerPort": 6006}]});
    let stored =
        team.create(pytorch("job", 2, 0).containers(ports).with(json!({"spec": {"nprocPerNode": "4"}})));
    assert!(stored["spec"]["runPolicy"].is_object());
    let pods = team.runs("job", 2);
    let variables = ["MASTER_PORT", "WORLD_SIZE", "RANK", "PET_NNODES", "PET_NPROC_PER_NODE"];
    assert_eq!(variables.map(|name| pods[1].env(name).unwrap()), ["4321", "8", "1", "2", "4"]);
    assert_contains(pods[1].text("/spec/initContainers/0/command/2"), &["job-master-0"]);
    until("its Service has both ports", || {
        team.get("Service", "job-master-0").items("/spec/ports").len() == 2
    });
    until("both roles are active", || {
        team.get("PyTorchJob", "job").number("/status/replicaStatuses/Worker/active") == 1
    });

    team.exit(&pods[0], 0);
    team.runs("job", 1);
    team.undisturbed("job", &pods[1..]);
    team.exit(&pods[1], 0);
    team.gains("PyTorchJob", "job", "Succeeded");
    assert_contains(w.kubectl(&["get", "pytorchjobs", "-n", &team.name]).ok(), &["Succeeded"]);
    assert!(team.list("Workload").is_empty());
}

#[test]
fn workers_alone_meet_at_worker_0_and_all_must_succeed() {
    let (_w, team) = unqueued();
    team.create(workers_only(2));
    let pods = team.runs("job", 2);
    assert_eq!(
        ["RANK", "WORLD_SIZE", "MASTER_ADDR"].map(|name| pods[1].env(name).unwrap()),
        ["1", "2", "job-worker-0"]
    );
    assert_eq!(pods[0]["metadata"]["labels"]["training.kubeflow.org/job-role"], "master");
    team.exit(&pods[0], 0);
    until("one has succeeded", || {
        team.get("PyTorchJob", "job").number("/status/replicaStatuses/Worker/succeeded") == 1
    });
    assert!(!team.get("PyTorchJob", "job").holds("Succeeded"));
    team.exit(&pods[1], 0);
    team.gains("PyTorchJob", "job", "Succeeded");
}

#[test]
fn a_signal_restarts_the_pod_and_a_plain_exit_code_fails_the_job_until_its_ttl() {
    let (_w, team) = unqueued();
    team.create(restarting("ExitCode", 2).with(run_policy(json!({"ttlSecondsAfterFinished": 4}))));
    let pods = team.runs("job", 2);
    team.exit(&pods[1], 137);
    let again = until("the worker is made again", || {
        team.running("job").get(1).filter(|new| new.uid() != pods[1].uid()).cloned()
    });
    assert_eq!(team.running("job")[0].uid(), pods[0].uid());
    team.exit(&again, 2);
    assert_contains(team.gains("PyTorchJob", "job", "Failed").message("Failed"), &["job-worker-0", "code 2"]);
    until("the job and its pods are gone", || {
        !team.exists("PyTorchJob", "job") && team.pods("job").is_empty()
    });
}

#[test]
fn a_backoff_limit_counts_recreated_pods_and_container_restarts() {
    let (_w, team) = unqueued();
    let job = restarting("ExitCode", 2)
        .with_at("/spec/pytorchReplicaSpecs/Master", json!({"restartPolicy": "OnFailure"}));
    team.create(job.with(run_policy(json!({"backoffLimit": 2}))));
    let pods = team.runs("job", 2);
    team.exit(&pods[0], 1);
    until("the master restarts in place", || {
        team.pods("job")[0].number("/status/containerStatuses/0/restartCount") == 1
    });
    team.exit(&pods[1], 137);
    let again = until("the worker is made again", || {
        team.running("job").get(1).filter(|new| new.uid() != pods[1].uid()).cloned()
    });
    team.gains("PyTorchJob", "job", "Running");
    team.exit(&again, 137);
    assert_contains(team.gains("PyTorchJob", "job", "Failed").message("Failed"), &["backoff limit of 2"]);
    until("its pods and Services are gone", || {
        team.pods("job").is_empty() && team.list("Service").is_empty()
    });
}

#[test]
fn a_deadline_fires_on_its_own() {
    let (_w, team) = unqueued();
    team.create(pytorch("job", 1, 0).with(run_policy(json!({"activeDeadlineSeconds": 4}))));
    assert_contains(team.gains("PyTorchJob", "job", "Failed").message("Failed"), &["deadline"]);
    until("its pod is gone", || team.pods("job").is_empty());
}

#[test]
fn the_clean_pod_policy_running_keeps_only_finished_pods() {
    let (_w, team) = unqueued();
    team.create(pytorch("job", 3, 0).with(run_policy(json!({"cleanPodPolicy": "Running"}))));
    team.exit(&team.runs("job", 3)[0], 0);
    until("only the master is left", || {
        ["Pod", "Service"].iter().all(|kind| team.list(kind).iter().map(Object::name).eq(["job-master-0"]))
    });
}

#[test]
fn resuming_while_the_old_pods_still_stop_does_not_fail_the_job() {
    let (w, team) = unqueued();
    team.create(pytorch("job", 2, 0));
    let pods = team.runs("job", 2);
    w.hold_terminating(true);
    team.patch("PyTorchJob", "job", run_policy(json!({"suspend": true})));
    until("they are told to stop", || {
        team.pods("job").iter().all(Object::is_deleted) && team.list("Service").is_empty()
    });
    team.patch("PyTorchJob", "job", run_policy(json!({"suspend": false})));
    keeps("it has not failed", || !team.get("PyTorchJob", "job").holds("Failed"));
    w.hold_terminating(false);
    team.reruns("job", &pods);
    assert_eq!(team.gains("PyTorchJob", "job", "Running").reason("Suspended"), "PyTorchJobResumed");
}

#[test]
fn an_elastic_job_has_an_autoscaler_and_follows_its_scale() {
    let (_w, team) = unqueued();
    let target = json!({"type": "Utilization", "averageUtilization": 80});
    let metrics = json!([{"type": "Resource", "resource": {"name": "cpu", "target": target}}]);
    team.create(
        workers_only(2).with(
            json!({"spec": {"elasticPolicy": {"minReplicas": 1, "maxReplicas": 4, "metrics": metrics}}}),
        ),
    );
    assert_eq!(team.runs("job", 2)[0].env("PET_NNODES"), Some("1:4"));
    let most = || team.get("HorizontalPodAutoscaler", "job").number("/spec/maxReplicas");
    until("it has an autoscaler", || most() == 4);
    team.patch("PyTorchJob", "job", json!({"spec": {"elasticPolicy": {"maxReplicas": 3}}}));
    until("the autoscaler follows", || most() == 3);

    for replicas in [3, 1] {
        team.patch("PyTorchJob", "job/scale", json!({"spec": {"replicas": replicas}}));
        team.runs("job", replicas);
        until("the scale shows it", || team.get("PyTorchJob", "job/scale")["status"]["replicas"] == replicas);
    }
    assert!(team.get("PyTorchJob", "job").holds("Running"));
    team.patch("PyTorchJob", "job", run_policy(json!({"suspend": true})));
    until("the autoscaler is gone", || !team.exists("HorizontalPodAutoscaler", "job"));
}

#[test]
fn a_job_says_why_its_pods_are_refused_and_runs_once_they_are_not() {
    let (_w, team) = unqueued();
    team.create(object("ResourceQuota", "none", json!({"hard": {"pods": "0"}})));
    until("the quota is in force", || team.get("ResourceQuota", "none")["status"]["used"].is_object());
    team.create(pytorch("job", 1, 0));
    until("it is told", || team.get("PyTorchJob", "job").message(WAITING).contains("exceeded quota"));
    until("an event says so", || team.events("job").iter().any(|event| event.contains("FailedCreatePod")));
    team.delete("ResourceQuota", "none");
    team.runs("job", 1);
}

#[test]
fn a_job_that_another_controller_manages_is_left_alone() {
    let (_w, team) = unqueued();
    team.create(pytorch("job", 1, 0).with(run_policy(json!({"managedBy": "kueue.x-k8s.io/multikueue"}))));
    team.waits(&["job"]);
    assert!(team.get("PyTorchJob", "job")["status"].is_null());
}

#[test]
fn the_init_image_can_be_changed_or_turned_off() {
    let w = World::without_controller();
    w.nodes([8]);
    let team = w.namespace("a");
    for (name, image) in [("mirrored", "mirror/busybox:1"), ("bare", "")] {
        let controller = w.add_controller(&["--pytorch-init-container-image", image]);
        team.create(pytorch(name, 2, 0));
        assert_eq!(team.runs(name, 2)[1].text("/spec/initContainers/0/image"), image);
        controller.kill();
    }
}
