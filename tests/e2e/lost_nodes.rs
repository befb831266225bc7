//! A node is lost only when Kubernetes says so, and two copies of a rank never write at once.

use crate::harness::*;

/// Pods that mount a shared volume and stop quickly.
fn writing(job: Value) -> Value {
    let volumes = json!([{"name": "out", "nfs": {"server": "files.example.com", "path": "/runs"}}]);
    job.pod_specs(json!({"volumes": volumes, "terminationGracePeriodSeconds": 1}))
        .containers(json!({"volumeMounts": [{"name": "out", "mountPath": "/out"}]}))
        .policy("failureGracePeriodDuration", "0s")
}

#[test]
fn nodes_that_are_not_ready_and_have_no_taint_lose_nothing() {
    let w = World::new();
    let nodes = w.nodes([8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(job("job", 2, 8));
    for node in nodes {
        let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
        w.patch("Node", &format!("{node}/status"), silent);
    }
    team.undisturbed("job", &pods);
}

#[test]
fn a_pod_that_cannot_be_replaced_while_heartbeats_are_out_costs_no_other() {
    let w = World::new();
    let [node] = w.nodes([8]);
    let team = w.team("a", 8);
    let pods = team.start(sweep("sweep", 2, 2, 4).queued());
    let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    w.patch("Node", &format!("{node}/status"), silent);
    let forced = json!({"gracePeriodSeconds": 0});
    team.send("DELETE", &team.path("Pod", pods[0].name()), &forced).object();
    assert_eq!(team.gains("Job", "sweep", WAITING).reason(WAITING), "Capacity");
    team.undisturbed("sweep", &pods[1..]);
}

#[test]
fn a_toleration_that_the_user_wrote_is_honoured() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    let patient = json!({"key": "node.kubernetes.io/unreachable", "operator": "Exists", "tolerationSeconds": 300, "effect": "NoExecute"});
    let pods = team.start(job("job", 1, 8).pod_specs(json!({"tolerations": [patient]})));
    w.isolate_node(pods[0].node());
    until("the node is tainted", || !w.get("Node", pods[0].node()).items("/spec/taints").is_empty());
    team.undisturbed("job", &pods);
}

#[test]
fn a_pod_that_may_still_write_is_replaced_only_once_its_node_is_fenced() {
    let w = World::new();
    let [node] = w.nodes([8]);
    let team = w.team("a", 8);
    let jobs = [job("wrapped", 1, 1), pytorch("torch", 1, 1).queued(), batch_job("batch", 1, 1).queued()];
    let started = jobs.clone().map(|job| team.start(writing(job)));
    w.nodes([8]);
    w.isolate_node(&node);
    for job in &jobs {
        until(&format!("{} waits for a fence", job.name()), || {
            team.get(job.text("/kind"), job.name())
                .message(WAITING)
                .contains(&format!("kubectl taint node {node}"))
                && team.events(job.name()).iter().any(|event| event.starts_with("FencingNeeded"))
        });
    }
    keeps("no second copy is bound", || team.list("Pod").iter().all(|pod| [&node, ""].contains(&pod.node())));

    w.kubectl(&["taint", "node", &node, "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"]).ok();
    for (job, pods) in jobs.iter().zip(started) {
        team.reruns(job.name(), &pods);
    }
    assert_eq!(team.get("Job", "batch").number("/status/failed"), 0);
}

#[test]
fn a_gang_whose_other_ranks_have_stopped_needs_no_fence() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(writing(job("job", 2, 8)));
    w.isolate_node(pods[1].node());
    team.reruns("job", &pods);
}
