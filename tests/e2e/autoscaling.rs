//! Autoscaled pools, against the sandbox's stand-in for Cluster Autoscaler, and the provisioning check, whose
//! requests the tests answer themselves.

use crate::harness::*;

const AUTOSCALE: &str = "muster.dev/autoscale";
const REQUEST: &str = "autoscaling.x-k8s.io/v1/ProvisioningRequest";
const CONSUMES: &str = "autoscaling.x-k8s.io/consume-provisioning-request";
const JOB_NAME: &str = "training.kubeflow.org/job-name";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

fn placeholders(team: &Team) -> Vec<Value> {
    team.list("Pod").into_iter().filter(|pod| pod.name().starts_with("muster-placeholder-")).collect()
}

/// Waits for so many placeholders that an autoscaler would act on.
#[track_caller]
fn asks_for(team: &Team, count: usize) {
    until(&format!("{count} placeholders are unschedulable"), || {
        placeholders(team).iter().filter(|pod| pod.reason("PodScheduled") == "Unschedulable").count() == count
    });
}

#[track_caller]
fn says(team: &Team, job: &str, text: &str) {
    until(&format!("{job} says {text:?}"), || team.workload(job).message(WAITING).contains(text));
}

/// Has the stand-in autoscaler add nodes of 8 GPUs to a pool.
fn node_group(w: &World, pool: &str, most: u32) {
    let room = json!({"cpu": "64", "memory": "512Gi", "pods": "110", GPU: "8"});
    let labels = json!({"world": w.name, "pool": pool});
    let node = json!({"metadata": {"labels": labels}, "status": {"capacity": room, "allocatable": room}});
    let data = json!({"node": node.to_string(), "max-size": most.to_string(), "boot-time": "1s", "unneeded-time": "10m"});
    let group = json!({"kind": "ConfigMap", "metadata": {"name": pool}, "data": data});
    w.in_namespace("kube-system").create(group.label("sandbox.muster.dev/node-group", pool));
}

#[test]
fn a_pool_grows_from_zero_for_gangs_within_their_quota_and_shrinks_after_them() {
    let w = World::new();
    w.create(w.flavor(&w.name).annotate(AUTOSCALE, "true"));
    let team = w.team("a", 24);
    team.create(object("ResourceQuota", "cap", json!({"hard": {format!("requests.{GPU}"): "24"}})));
    until("the ResourceQuota is counted", || !team.get("ResourceQuota", "cap")["status"]["used"].is_null());
    team.submit(job("wrapped", 2, 8));
    team.submit(
        batch_job("bare", 2, 4)
            .queued()
            .templates(json!({"metadata": {"annotations": {SAFE_TO_EVICT: "true"}}})),
    );
    team.submit(job("beyond", 1, 8));
    asks_for(&team, 4);
    node_group(&w, &w.name, 9);

    for (job, is_safe) in [("wrapped", "false"), ("bare", "true")] {
        for pod in team.runs(job, 2) {
            let marks = &pod["metadata"]["annotations"];
            assert_eq!([&marks[SAFE_TO_EVICT], &marks["karpenter.sh/do-not-disrupt"]], [is_safe, "true"]);
        }
    }
    let nodes = || w.list("Node").iter().filter(|node| node["metadata"]["labels"]["pool"] == *w.name).count();
    assert_eq!((placeholders(&team).len(), team.peak_gpus()), (0, 24));
    assert!(nodes() >= 3);
    team.delete("AppWrapper", "beyond");
    ["wrapped", "bare"].into_iter().for_each(|job| team.finish(job));
    w.in_namespace("kube-system").patch("ConfigMap", &w.name, json!({"data": {"unneeded-time": "1s"}}));
    until("the pool is empty again", || nodes() == 0);
}

#[test]
fn a_gang_keeps_its_new_nodes_across_a_restart_and_lets_go_when_it_is_held() {
    let w = World::private(&[]);
    let (first, second) = (w.team("a", 24), w.team("b", 8));
    first.submit(job("gang", 3, 8));
    first.is_told("gang", "No node matches");
    w.in_namespace("kube-system")
        .create(json!({"kind": "ConfigMap", "metadata": {"name": "cluster-autoscaler-status"}}));
    asks_for(&first, 3);
    let made: Vec<Value> = placeholders(&first).iter().map(|pod| pod.uid().into()).collect();

    w.controller().kill();
    w.nodes([8, 8]);
    asks_for(&first, 1);
    w.controller().start();
    w.webhooks_answer();
    second.submit(pod("small", 8).queued());
    says(&first, "gang", "2 of 3 nodes have come");
    until("its queue counts it as waiting", || {
        let tree: Value = serde_json::from_str(&w.muster(&["queues", "-o", "json"]).ok()).unwrap();
        tree.items("/items").iter().any(|queue| queue["name"] == *first.name && queue["waiting"] == 1)
    });
    asks_for(&second, 1);
    assert!(placeholders(&first).iter().map(Object::uid).eq(made.iter().map(|uid| uid.text(""))));
    assert!(first.pods("gang").is_empty());

    // The other's placeholder takes any room that is free for a moment, and must give it up again.
    w.nodes([8]);
    first.runs("gang", 3);
    asks_for(&second, 1);
    second.patch("Pod", "small", json!({}).annotate("muster.dev/hold", "true"));
    until("its demand is withdrawn", || {
        placeholders(&second).is_empty() && !second.workload("small").holds("QuotaReserved")
    });
}

#[test]
fn pods_that_must_share_a_node_get_a_new_one_although_the_first_would_fit_in_a_gap() {
    let w = World::new();
    w.create(w.flavor(&w.name).annotate(AUTOSCALE, "true"));
    let (team, [gap]) = (w.team("a", 8), w.nodes([4]));
    let term =
        json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {JOB_NAME: "job"}}});
    // Each container gets the most that it may have.
    team.create(object(
        "LimitRange",
        "most",
        json!({"limits": [{"type": "Container", "max": {"cpu": "4"}}]}),
    ));
    team.submit(job("job", 4, 2).pod_specs(json!({"affinity": {"podAffinity": {REQUIRED: [term]}}})));
    asks_for(&team, 1);
    assert_eq!(placeholders(&team).len(), 1);
    node_group(&w, &w.name, 9);
    assert!(team.runs("job", 4).iter().all(|pod| pod.node() != gap));
}

#[test]
fn the_placeholders_of_a_gang_that_wants_a_rack_to_itself_fill_that_rack() {
    let w = World::new();
    w.create(w.flavor(&w.name).annotate(AUTOSCALE, "true"));
    let team = w.team("a", 24);
    let add_node = || w.node_with(8, json!({}).label("rack", &w.name));
    let term =
        |keys: &str| json!({REQUIRED: [{"topologyKey": "rack", "labelSelector": {}, keys: [JOB_NAME]}]});
    let affinity =
        json!({"podAffinity": term("matchLabelKeys"), "podAntiAffinity": term("mismatchLabelKeys")});
    (0..2).for_each(|_| _ = add_node());
    team.submit(job("job", 3, 8).pod_specs(json!({"affinity": affinity})));
    until("two have nodes", || placeholders(&team).iter().filter(|pod| !pod.node().is_empty()).count() == 2);
    asks_for(&team, 1);
    add_node();
    team.runs("job", 3);
}

#[test]
fn a_gang_whose_nodes_do_not_come_tries_its_next_flavor_and_then_backs_off() {
    let w = World::new();
    let (spot, dear) = (w.named("spot"), w.named("dear"));
    assert_contains(w.refuses(w.flavor(&spot).annotate(AUTOSCALE, "yes")), &[AUTOSCALE]);
    for pool in [&spot, &dear] {
        w.create(w.flavor(pool).annotate(AUTOSCALE, "true").annotate("muster.dev/autoscale-timeout", "3s"));
    }
    let team = w.team_of(w.cluster_queue("a", &[(&spot, 16), (&dear, 16)]));
    team.submit(pytorch("job", 2, 8).queued());
    team.is_told("job", &format!("did not add its nodes in time in flavor {dear}, {spot}"));
    assert_eq!((placeholders(&team).len(), team.workload("job").reason(WAITING)), (0, "Backoff"));
    (0..2).for_each(|_| _ = w.node_with(8, json!({}).label("pool", &spot)));
    team.runs("job", 2);
}

#[test]
fn a_provisioning_request_is_retried_steers_the_gang_and_can_be_revoked() {
    let w = World::new();
    let config = object(
        "ProvisioningRequestConfig",
        &w.name,
        json!({
            "provisioningClassName": "atomic.example.com",
            "retryStrategy": {"backoffBaseSeconds": 1},
            "podSetMergePolicy": "IdenticalPodTemplates",
            "podSetUpdates": {"nodeSelector": [{"key": "block", "valueFromProvisioningClassDetail": "Block"}]},
        }),
    );
    let misnamed = config.clone().with(json!({"spec": {"provisioningClassName": "Not a name"}}));
    assert_contains(w.refuses(misnamed), &["spec.provisioningClassName"]);
    w.create(config.with(json!({"apiVersion": "kueue.x-k8s.io/v1beta1"})));
    let parameters =
        json!({"apiGroup": "kueue.x-k8s.io", "kind": "ProvisioningRequestConfig", "name": w.name});
    let spec = json!({"controllerName": "kueue.x-k8s.io/provisioning-request", "parameters": parameters});
    w.create(object("AdmissionCheck", &w.name, spec));
    let checks = json!({"spec": {"admissionChecksStrategy": {"admissionChecks": [{"name": w.name}]}}});
    let team = w.team_with("a", 16, |queue| queue.with(checks));
    let workload = team.submit(job("job", 2, 8).annotate("provreq.kueue.x-k8s.io/hours", "2"));
    until("the check lacks its CRD", || {
        w.get("AdmissionCheck", &w.name).reason("Active") == "NoProvisioningRequests"
    });
    w.define("autoscaling.x-k8s.io", "v1", "ProvisioningRequest");

    let name = |attempt: u32| format!("{}-{}-{attempt}", workload.name(), w.name);
    let answer = |attempt: u32, condition: &str| {
        until("the request is made", || team.exists(REQUEST, &name(attempt)));
        let condition = json!({"type": condition, "status": "True", "reason": "Said", "message": "so it is", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let status = json!({"conditions": [condition], "provisioningClassDetails": {"Block": "7"}});
        team.patch(REQUEST, &name(attempt), json!({"status": status}))
    };
    let request = answer(1, "Accepted");
    assert_eq!((request.number("/spec/podSets/0/count"), request.text("/spec/parameters/hours")), (2, "2"));
    says(&team, "job", "is accepted");
    answer(1, "Failed");
    w.nodes([8, 8]);
    let provisioned = [(); 2].map(|()| w.node_with(8, json!({}).label("block", "7")));
    answer(2, "Provisioned");
    for pod in team.runs("job", 2) {
        assert!(provisioned.iter().any(|node| node == pod.node()));
        assert_eq!(pod["metadata"]["annotations"][CONSUMES], *name(2));
    }
    assert_eq!([team.list(REQUEST).len(), team.list("PodTemplate").len()], [1, 1]);

    answer(2, "CapacityRevoked");
    until("it is stopped, and nothing is left", || {
        team.workload("job")["spec"]["active"] == false
            && ["Pod", "PodTemplate", REQUEST].iter().all(|kind| team.list(kind).is_empty())
    });
}
