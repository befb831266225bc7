//! Cases that Kueue accepts or refuses, and status that it writes.

use serde_json::json;

use crate::harness::*;
use crate::quota::direct;

#[test]
fn another_controller_cannot_rewrite_an_admission() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let pods = team.start(job("train", 1, 8));
    let status = format!("{}/status", team.workload("train").name());
    let moved = json!({"status": {"admission": {"clusterQueue": "other"}}});
    let refusal = team.try_patch("Workload", &status, moved).refusal();
    assert_contains(refusal, &["status.admission.clusterQueue", "cannot be changed"]);
    assert_eq!(team.running("train")[0].uid(), pods[0].uid());
}

#[test]
fn another_controller_cannot_write_a_false_or_malformed_status() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.create(direct("first", 2, 4));
    team.gains("Workload", "first", "Admitted");
    team.create(direct("huge", 4, 4));
    let write =
        |name: &str, status| team.try_patch("Workload", &format!("{name}/status"), json!({"status": status}));
    let reserved = json!({"type": "QuotaReserved", "status": "True", "reason": "Mine", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    assert_contains(
        write("huge", json!({"conditions": [&reserved]})).refusal(),
        &["status.admission", "is required"],
    );
    for (field, value) in [
        ("status", "Maybe"),
        ("reason", "two words"),
        ("type", "a b"),
        ("lastTransitionTime", "9999-12-31T23:59:59Z"),
    ] {
        let odd = reserved.clone().with(json!({"type": "Seen"})).with(json!({field: value}));
        assert_contains(write("huge", json!({"conditions": [odd]})).refusal(), &[field]);
    }
    assert_contains(
        write("first", json!({"requeueState": {"count": 99_999_999_999_i64}})).refusal(),
        &["requeueState.count"],
    );
    team.patch(
        "Workload",
        "first/status",
        json!({"status": {"reclaimablePods": [{"name": "main", "count": 1}]}}),
    );
    assert_contains(write("first", json!({"reclaimablePods": null})).refusal(), &["cannot fall from 1 to 0"]);
}

#[test]
fn a_condition_names_the_generation_that_it_follows_from() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("train", 1, 8));
    let running = team.workload("train");
    let stopped = team.patch("Workload", running.name(), json!({"spec": {"active": false}}));
    let evicted = team.gains("Workload", running.name(), "Evicted");
    for (workload, condition, cause) in [(&running, "Admitted", &running), (&evicted, "Evicted", &stopped)] {
        assert_eq!(workload.condition(condition)["observedGeneration"], cause["metadata"]["generation"]);
    }
}

#[test]
fn a_flavor_and_a_queue_are_created_with_their_finalizer() {
    let w = World::new();
    for object in [w.flavor(&w.name), w.cluster_queue("a", &[(&w.name, 8)])] {
        assert_eq!(w.create(object)["metadata"]["finalizers"], json!(["kueue.x-k8s.io/resource-in-use"]));
    }
}

#[test]
fn a_queue_that_is_made_again_counts_from_zero() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let labels = [("name", "default-queue"), ("namespace", &*team.name)];
    let admitted = || w.cluster.controller().metric("kueue_local_queue_admitted_workloads_total", &labels);
    team.start(job("first", 1, 1));
    assert_eq!(admitted(), Some(1.0));

    let spec = team.get("LocalQueue", "default-queue")["spec"].take();
    team.delete("LocalQueue", "default-queue");
    team.create(object("LocalQueue", "default-queue", spec));
    team.start(job("second", 1, 1));
    assert_eq!(admitted(), Some(1.0));
}

#[test]
fn a_workload_lists_a_node_that_is_not_ready_until_it_recovers() {
    let w = World::new();
    let [node, _] = w.nodes([8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(job("train", 2, 8).policy("failureGracePeriodDuration", "1h"));
    let unhealthy = || team.workload("train")["status"]["unhealthyNodes"].take();
    w.isolate_node(&node);
    until("the node is listed", || unhealthy() == json!([{"name": node}]));
    w.revive_node(&node);
    until("the list is empty", || unhealthy().is_null());
    team.undisturbed("train", &pods);
}
