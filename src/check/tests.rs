use serde_json::json;

use super::*;

const KUEUE: &str = "kueue.x-k8s.io/v1beta2";

fn node(name: &str, model: &str) -> Value {
    let metadata = json!({"name": name, "labels": {"model": model}});
    json!({"kind": "Node", "metadata": metadata, "status": {"allocatable": {"nvidia.com/gpu": 8}}})
}

fn flavor(name: &str, labels: Value) -> Value {
    json!({"apiVersion": KUEUE, "kind": "ResourceFlavor", "metadata": {"name": name}, "spec": {"nodeLabels": labels}})
}

/// A ClusterQueue and its LocalQueue.
fn team(name: &str, flavor: &str, gpus: u32) -> [Value; 2] {
    let flavors = json!([{"name": flavor, "resources": [{"name": "nvidia.com/gpu", "nominalQuota": gpus}]}]);
    let groups = json!([{"coveredResources": ["nvidia.com/gpu"], "flavors": flavors}]);
    let spec = json!({"namespaceSelector": {}, "resourceGroups": groups});
    let metadata = json!({"name": "default-queue", "namespace": name});
    [
        json!({"apiVersion": KUEUE, "kind": "ClusterQueue", "metadata": {"name": name}, "spec": spec}),
        json!({"apiVersion": KUEUE, "kind": "LocalQueue", "metadata": metadata, "spec": {"clusterQueue": name}}),
    ]
}

fn job(name: &str, pods: u32, gpus: u32) -> Value {
    let container = json!({"name": "main", "image": "x", "resources": {"limits": {"nvidia.com/gpu": gpus}}});
    let template = json!({"spec": {"restartPolicy": "Never", "containers": [container]}});
    let metadata =
        json!({"name": name, "namespace": "a", "labels": {"kueue.x-k8s.io/queue-name": "default-queue"}});
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"parallelism": pods, "template": template}})
}

/// Two nodes of 8 GPUs, all of them in the quota of team `a`.
fn sound() -> Vec<Value> {
    let mut objects = vec![node("one", "h100"), node("two", "a100"), flavor("any", json!({}))];
    objects.extend(team("a", "any", 16));
    objects
}

fn found(objects: Vec<Value>) -> Vec<String> {
    let findings = check(objects, Origin::Files, &Config::default()).findings;
    findings.iter().map(|finding| format!("{} {}", finding.object, finding.message)).collect()
}

#[track_caller]
fn assert_finds(more: impl IntoIterator<Item = Value>, beginnings: &[&str]) {
    let found = found(sound().into_iter().chain(more).collect());
    assert_eq!(found.len(), beginnings.len(), "{found:#?}");
    for (finding, beginning) in found.iter().zip(beginnings) {
        assert!(finding.starts_with(beginning), "{finding}");
    }
}

#[test]
fn flavors_that_share_nodes_share_their_capacity() {
    let more = team("b", "h100", 8).into_iter().chain([flavor("h100", json!({"model": "h100"}))]);
    assert_finds(
        more,
        &["ResourceFlavor any has quota of nvidia.com/gpu that adds up to 24, with h100, above"],
    );
}

#[test]
fn a_flavor_needs_nodes_unless_it_is_quota_only() {
    let mut elastic = flavor("elastic", json!({"model": "b200"}));
    elastic["metadata"]["annotations"] = json!({"muster.dev/placement": "quota-only"});
    let more =
        team("b", "elastic", 64).into_iter().chain([elastic, flavor("typo", json!({"model": "H100"}))]);
    assert_finds(more, &["ResourceFlavor typo matches no node (nodeLabels: model=H100)"]);
}

#[test]
fn a_node_that_offers_no_gpus_for_now_still_counts() {
    let mut down = node("two", "a100");
    down["status"] = json!({"capacity": {"nvidia.com/gpu": 8}, "allocatable": {"nvidia.com/gpu": 0}});
    assert_finds([down, job("fits", 2, 8)], &[]);
}

#[test]
fn queues_dangle_at_either_end() {
    let ([unfed, _], [_, stray], [mut closed, shut_out]) =
        (team("b", "any", 0), team("c", "any", 0), team("d", "any", 0));
    closed["spec"]["namespaceSelector"].take();
    assert_finds(
        [unfed, stray, closed, shut_out].into_iter().chain(team("e", "absent", 1)),
        &[
            "ClusterQueue b is dangling: no LocalQueue",
            "ClusterQueue e is dangling",
            "LocalQueue c/default-queue is dangling: ClusterQueue \"c\" does not exist",
            "LocalQueue d/default-queue is dangling: ClusterQueue d has no namespaceSelector",
        ],
    );
}

#[test]
fn only_jobs_that_wait_for_the_impossible_are_named() {
    let mut running = job("running", 3, 8);
    running["metadata"]["uid"] = json!("1");
    assert_finds(
        [job("fits", 2, 8), job("many", 3, 8), job("wide", 1, 9), running],
        &["Job a/many can never start: It needs 24", "Job a/wide can never start: A pod needs 9"],
    );
}

#[test]
fn the_taint_of_a_device_that_the_job_asks_for_is_no_obstacle() {
    let tainted = |key: &str| {
        let mut node = node("two", "a100");
        node["spec"] = json!({"taints": [{"key": key, "value": "present", "effect": "NoSchedule"}]});
        [node, job("both", 2, 8)]
    };
    assert_finds(tainted("nvidia.com/gpu"), &[]);
    assert_finds(tainted("example.com/reserved"), &["Job a/both can never start"]);
}

#[test]
fn a_job_that_waits_for_a_fence_is_named() {
    let mut stuck = job("stuck", 1, 8);
    let waits = json!({"type": "muster.dev/Waiting", "status": "True", "reason": "Fencing", "message": "Node one is lost."});
    (stuck["metadata"]["uid"], stuck["status"]) = (json!("1"), json!({"conditions": [waits]}));
    assert_finds([stuck], &["Job a/stuck waits for a node to be fenced: Node one is lost."]);
}

#[test]
fn a_bad_object_is_named_and_hides_nothing() {
    let [mut bad, _] = team("b", "any", 0);
    bad["spec"]["queueingStrategy"] = json!("LIFO");
    assert_finds(
        [bad, json!("words"), job("wide", 1, 9)],
        &["An object (unnamed) is invalid", "ClusterQueue b is invalid: spec.queueingStrategy", "Job a/wide"],
    );
}

#[test]
fn files_without_nodes_are_checked_as_far_as_they_go() {
    let objects: Vec<_> =
        sound().split_off(2).into_iter().chain([job("wide", 1, 9), job("many", 3, 8)]).collect();
    let report = check(objects.clone(), Origin::Files, &Config::default());
    assert_eq!(report.findings.iter().map(|finding| &finding.object).collect::<Vec<_>>(), ["Job a/many"]);
    assert!(report.not_checked[0].contains("no Node"));
    assert_eq!(
        check(objects, Origin::Cluster, &Config::default()).findings[0].problem,
        Problem::FlavorWithoutNodes
    );
}

#[test]
fn a_manager_needs_no_nodes_and_an_unusable_worker_is_named() {
    let object = |kind: &str, name: &str, spec: Value| json!({"apiVersion": KUEUE, "kind": kind, "metadata": {"name": name}, "spec": spec});
    let parameters = json!({"apiGroup": "kueue.x-k8s.io", "kind": "MultiKueueConfig", "name": "all"});
    let source = |kind| json!({"clusterSource": {"kubeConfig": {"location": "east", "locationType": kind}}});
    let [mut outer, inner] = team("a", "far", 64);
    outer["spec"]["admissionChecksStrategy"] = json!({"admissionChecks": [{"name": "fleet"}]});
    let objects = vec![
        node("small", "none"),
        flavor("far", json!({"model": "h100"})),
        outer,
        inner,
        object(
            "AdmissionCheck",
            "fleet",
            json!({"controllerName": kueue::MULTIKUEUE, "parameters": parameters}),
        ),
        object("MultiKueueConfig", "all", json!({"clusters": ["east", "west", "north"]})),
        object("MultiKueueCluster", "east", source("Secret")),
        object("MultiKueueCluster", "west", source("Path")),
        job("fits", 8, 8),
        job("huge", 9, 8),
    ];
    let found = check(objects, Origin::Files, &Config::default()).findings;
    let objects = Vec::from_iter(found.iter().map(|it| &*it.object));
    assert_eq!(objects, ["MultiKueueCluster west", "MultiKueueConfig all", "Job a/huge"], "{found:?}");
}
