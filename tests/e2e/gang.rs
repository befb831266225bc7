//! The main job: queue by priority and quota, release whole gangs, hold them to their nodes, retry.

use crate::harness::*;

#[test]
fn a_wrapped_pytorch_job_runs_to_success() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let pods = team.start(job("train", 3, 8));
    let ranks: Vec<_> = pods.iter().map(|pod| (pod.name(), pod.env("RANK").unwrap())).collect();
    assert_eq!(ranks, [("train-master-0", "0"), ("train-worker-0", "1"), ("train-worker-1", "2")]);
    for pod in &pods {
        assert_eq!((pod.env("MASTER_ADDR"), pod.env("WORLD_SIZE")), (Some("train-master-0"), Some("3")));
        until("it has a headless Service", || {
            team.get("Service", pod.name()).text("/spec/clusterIP") == "None"
        });
    }
    team.gains("AppWrapper", "train", "PodsReady");
    until("the queue reports its use", || team.usage(GPU) == "24" && team.cluster_queue().holds("Active"));

    team.finish("train");
    team.reaches("train", "Succeeded");
    team.gains("PyTorchJob", "train", "Succeeded");
    until("the quota is back", || team.workload("train").holds("Finished") && team.usage(GPU) == "0");
    team.delete("AppWrapper", "train");
    until("nothing is left", || {
        ["AppWrapper", "PyTorchJob", "Workload", "Pod", "Service"]
            .iter()
            .all(|kind| team.list(kind).is_empty())
    });
}

#[test]
fn jobs_start_by_priority_and_then_by_age() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    let class = w.named("urgent");
    w.create(object("WorkloadPriorityClass", &class, Value::Null).with(json!({"value": 100})));
    team.start(job("running", 1, 8));
    team.submit(job("low", 1, 8).priority("low"));
    team.submit(job("z-older", 1, 8));
    next_second();
    team.submit(job("a-younger", 1, 8));
    team.submit(job("high", 1, 8).priority("high"));
    team.submit(job("urgent", 1, 8).priority("low").label("kueue.x-k8s.io/priority-class", &class));
    until("five wait", || team.get("LocalQueue", "default-queue").number("/status/pendingWorkloads") == 5);

    for pair in ["running", "urgent", "high", "z-older", "a-younger", "low"].windows(2) {
        team.finish(pair[0]);
        team.runs(pair[1], 1);
    }
    assert_eq!(team.peak_gpus(), 8);
}

#[test]
fn a_gang_with_quota_but_no_room_makes_no_pod_and_holds_nothing() {
    let w = World::new();
    w.nodes([8, 6, 6]);
    w.node_with(8, json!({"spec": {"unschedulable": true}}));
    w.node_with(8, json!({"spec": {"taints": [{"key": "repair", "effect": "NoSchedule"}]}}));
    let team = w.team("a", 16);
    team.submit(job("wide", 2, 8));
    team.is_told("wide", GPU);
    assert_contains(team.gains("AppWrapper", "wide", WAITING).message(WAITING), &["GPU"]);
    team.waits(&["wide"]);

    team.start(job("small", 4, 4));
    w.nodes([8]);
    team.finish("small");
    team.runs("wide", 2);
}

#[test]
fn two_gangs_that_want_the_same_nodes_run_one_after_the_other() {
    let w = World::new();
    let teams = [w.team("a", 24), w.team("b", 24)];
    teams.iter().for_each(|team| _ = team.submit(job("big", 3, 8)));
    w.nodes([8, 8, 8, 8]);
    let first = until("one gang runs", || teams.iter().position(|team| team.running("big").len() == 3));
    teams[1 - first].waits(&["big"]);
    teams[first].finish("big");
    teams[1 - first].runs("big", 3);
    assert_eq!(w.peak_gpus(), 24);
}

#[test]
fn pods_are_bound_where_the_workload_placed_them() {
    let w = World::new();
    // Left to itself, kube-scheduler would spread the small pods, and the large one would fit nowhere.
    let [large, small] = w.nodes([8, 4]);
    let team = w.team("a", 12);
    let master = json!({"containers": [container("pytorch", 8)]});
    let pods = team.start(wrap([
        pytorch("mixed", 3, 2).with_at("/spec/pytorchReplicaSpecs/Master/template/spec", master)
    ]));
    assert_eq!(nodes_of(&pods), [&large, &small, &small]);
    let workload = team.workload("mixed");
    for (set, node) in workload.items("/status/admission/podSetAssignments").iter().zip([large, small]) {
        assert_contains(set["topologyAssignment"].to_string(), &[&node]);
    }
}

#[test]
fn a_placement_that_a_foreign_pod_breaks_is_repaired() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    // A gate of the user's own keeps the pod unbound while its room is taken.
    let workload =
        team.submit(job("train", 1, 8).pod_specs(json!({"schedulingGates": [{"name": "example.com/wait"}]})));
    let placed = || {
        let assignment = team.get("Workload", workload.name())["status"]["admission"].to_string();
        ["node-1", "node-2"].map(|node| w.named(node)).into_iter().find(|node| assignment.contains(node))
    };
    let stolen = until("it is placed", placed);
    until("its pod exists", || team.exists("Pod", "train-master-0"));
    team.create(pod("thief", 1).pod_specs(json!({"nodeName": stolen})));
    until("it is placed elsewhere", || placed().is_some_and(|node| node != stolen));

    until("its own gate is lifted", || {
        let gates = json!({"spec": {"schedulingGates": null}});
        team.try_patch("Pod", "train-master-0", gates).is_ok()
    });
    assert_ne!(team.runs("train", 1)[0].node(), stolen);
    assert_eq!(team.retries("train"), 0);
}

#[test]
fn quota_returns_when_the_pods_are_gone_and_not_before() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    team.start(job("leaving", 1, 8));
    team.submit(job("next", 1, 8));
    w.hold_terminating(true);
    team.delete("AppWrapper", "leaving");
    until("its pod is terminating", || team.pods("leaving")[0].is_deleted());
    team.waits(&["next"]);
    assert!(team.exists("AppWrapper", "leaving"));
    w.hold_terminating(false);
    team.runs("next", 1);
    assert_eq!(team.peak_gpus(), 8);
}

#[test]
fn a_failed_pod_restarts_its_gang_on_the_same_quota_up_to_the_limit() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let first = team.start(job("flaky", 2, 8).policy("retryLimit", "1"));
    team.submit(job("next", 2, 8).priority("high"));
    team.exit(&first[1], 1);
    let second = team.reruns("flaky", &first);
    assert_eq!((team.retries("flaky"), team.pods("next").len()), (1, 0));
    team.exit(&second[0], 1);
    team.reaches("flaky", "Failed");
    team.runs("next", 2);
    assert_eq!(team.peak_gpus(), 16);
}

#[test]
fn a_wrapper_without_a_queue_label_joins_the_default_queue() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("plain", 1, 8).with(json!({"metadata": {"labels": null}})));
    assert_eq!(team.workload("plain").text("/spec/queueName"), "default-queue");
}

#[test]
fn a_flavor_with_no_nodes_names_the_setting_for_autoscaling_and_on_quota_alone_makes_its_pods() {
    let w = World::new();
    let team = w.team("a", 16);
    team.submit(job("early", 2, 8));
    team.is_told("early", "muster.dev/autoscale");
    w.patch("ResourceFlavor", &w.name, json!({}).annotate("muster.dev/placement", "quota-only"));
    until("an autoscaler would see its pods", || {
        team.pods("early").iter().filter(|pod| pod.reason("PodScheduled") == "Unschedulable").count() == 2
    });
    w.nodes([8, 8]);
    team.runs("early", 2);
}

#[test]
fn a_queues_metrics_follow_it_and_go_with_it() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("running", 1, 8));
    team.submit(job("one", 1, 8));
    team.submit(job("two", 1, 8));
    let metric = |name, more: &[(&str, &str)]| {
        w.controller().metric(name, &[&[("cluster_queue", &*team.name)], more].concat())
    };
    until("two wait", || metric("kueue_pending_workloads", &[]) == Some(2.0));
    until("one runs", || metric("kueue_admitted_active_workloads", &[]) == Some(1.0));
    until("its GPUs are counted", || {
        metric("kueue_cluster_queue_resource_usage", &[("resource", GPU)]) == Some(8.0)
    });
    assert_eq!(metric("kueue_cluster_queue_nominal_quota", &[("resource", GPU)]), Some(8.0));
    assert_eq!(metric("kueue_admission_wait_time_seconds_count", &[]), Some(1.0));

    ["one", "two", "running"].iter().for_each(|job| team.delete("AppWrapper", job));
    team.delete("LocalQueue", "default-queue");
    w.delete("ClusterQueue", &team.name);
    until("its series are gone", || {
        !w.controller().metrics().contains(&format!("cluster_queue=\"{}\"", team.name))
    });
}

#[test]
fn a_killed_controller_neither_admits_too_much_nor_restarts_a_job() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(job("running", 2, 8));
    team.submit(job("waiting", 2, 8).priority("high"));
    w.controller().kill();
    w.controller().start();
    team.waits(&["waiting"]);
    team.undisturbed("running", &pods);

    w.controller().kill();
    team.finish("running");
    w.controller().start();
    team.reaches("running", "Succeeded");
    team.runs("waiting", 2);
    assert_eq!((team.peak_gpus(), team.retries("running")), (16, 0));
    assert!(w.controller().end(Signal::TERM).success());
}
