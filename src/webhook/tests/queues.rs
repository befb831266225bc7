//! Kueue's kinds.

use super::*;

const QUOTA: &str = "/spec/resourceGroups/0/flavors/0/resources/0";

pub fn queue() -> Value {
    let flavor = json!({"name": "any", "resources": [{"name": "cpu", "nominalQuota": 8}]});
    let group = json!({"coveredResources": ["cpu"], "flavors": [flavor]});
    object(
        kueue::V1BETA2,
        "ClusterQueue",
        json!({"cohortName": "lab", "namespaceSelector": {}, "resourceGroups": [group]}),
    )
}

pub fn workload() -> Value {
    let set = json!({"name": "main", "count": 2, "template": template()});
    object(kueue::V1BETA2, "Workload", json!({"queueName": "queue", "podSets": [set]}))
}

fn kueue(kind: &str, spec: Value) -> Value {
    object(kueue::V1BETA2, kind, spec)
}

fn prioritised(kind: &str, name: &str) -> Value {
    let group = if kind == "PriorityClass" { "scheduling.k8s.io" } else { kueue::GROUP };
    let class = json!({"group": group, "kind": kind, "name": name});
    workload().with("/spec", json!({"priorityClassRef": class, "priority": 1}))
}

const ASSIGNMENT: &str = "/status/admission/podSetAssignments/0";

fn admit(workload: Value) -> Value {
    let assignment = json!({"name": "main", "count": 2, "resourceUsage": {"cpu": "1"}});
    let reserved = json!({"type": "QuotaReserved", "status": "True", "reason": "QuotaReserved", "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let admission = json!({"clusterQueue": "a", "podSetAssignments": [assignment]});
    workload.with("", json!({"status": {"admission": admission, "conditions": [reserved]}}))
}

fn placed_on(roots: &[&str]) -> Value {
    let values = json!([{"individual": {"roots": roots}}]);
    let slice = json!({"domainCount": 2, "valuesPerLevel": values, "podCounts": {"universal": 1}});
    json!({"topologyAssignment": {"levels": ["kubernetes.io/hostname"], "slices": [slice]}})
}

fn reclaimed(name: &str, count: i32) -> Value {
    admit(workload()).with("/status", json!({"reclaimablePods": [{"name": name, "count": count}]}))
}

fn checked(state: &str, update: Value) -> Value {
    let check = json!({"name": "budget", "state": state, "podSetUpdates": [update]});
    admit(workload()).with("/status", json!({"admissionChecks": [check]}))
}

#[test]
fn an_invalid_object_is_refused_with_the_fields_path() {
    let group = queue()["spec"]["resourceGroups"][0].clone();
    let selector = json!({"namespaceSelector": {"matchExpressions": [{"key": "a", "operator": "Is"}]}});
    let borrowing = json!({"preemption": {"borrowWithinCohort": {"policy": "LowerPriority"}}});
    let limited = queue().with(QUOTA, json!({"borrowingLimit": 1}));
    let levels = json!({"levels": [{"nodeLabel": "kubernetes.io/hostname"}, {"nodeLabel": "rack"}]});
    let selecting = |selector| queue().with("/spec/namespaceSelector", selector);
    let expression = |key: &str, operator: &str, value: &str| {
        selecting(json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]}))
    };
    let checks =
        json!({"admissionChecksStrategy": {"admissionChecks": [{"name": "a", "onFlavors": ["spot"]}]}});
    let pod_set = |patch| workload().with("/spec/podSets/0", patch);
    for (object, parts) in [
        (
            queue().with(QUOTA, json!({"nominalQuota": "8 cores"})),
            ["flavors[0].resources[0].nominalQuota", "8 cores"],
        ),
        (queue().with(QUOTA, json!({"nominalQuota": -1})), ["nominalQuota", "negative"]),
        (queue().with(QUOTA, json!({"lendingLimit": 9})), ["resources[0].lendingLimit", "9 is above"]),
        (queue().with(QUOTA, json!({"name": "memory"})), ["resources[0].name", "no quota for cpu"]),
        (
            queue().with("/spec", json!({"resourceGroups": [group, group]})),
            ["[1].coveredResources[0]", "[1].flavors[0].name"],
        ),
        (queue().with("/spec", selector), ["spec.namespaceSelector", "Is"]),
        (queue().with("/spec", borrowing), ["borrowWithinCohort.policy", "reclaimWithinCohort"]),
        (queue().with("/spec", json!({"fairSharing": {"weight": "-1"}})), ["spec.fairSharing.weight", "-1"]),
        (
            queue().with("/spec", json!({"fairSharing": {"weight": "1n"}})),
            ["fairSharing.weight", "too small"],
        ),
        (
            queue().with("/spec", json!({"fairSharing": {"weight": "1e-12"}})),
            ["fairSharing.weight", "too small"],
        ),
        (selecting(json!({"matchLabels": {"a b": "c"}})), ["namespaceSelector.matchLabels", "a b"]),
        (expression("a b", "In", "c"), ["matchExpressions[0].key", "a b"]),
        (expression("a", "In", "b c"), ["matchExpressions[0].values[0]", "b c"]),
        (expression("a", "Gt", "1"), ["matchExpressions[0].operator", "Gt"]),
        (queue().with("/spec", checks), ["admissionChecks[0].onFlavors", "\"spot\" is not"]),
        (pod_set(json!({"template": {"metadata": {"labels": {"a": "b c"}}}})), ["metadata.labels[a]", "b c"]),
        (
            pod_set(json!({"template": {"spec": {"resources": {"limits": {"pods": 1}}}}})),
            ["spec.resources.limits.pods", "only queues"],
        ),
        (pod_set(json!({"topologyRequest": {"podSetSliceSize": 2}})), ["podSetSliceSize", "needs"]),
        (prioritised("PriorityClass", "A B"), ["priorityClassRef.name", "A B"]),
        (queue().annotate(names::RESERVE_AFTER, "soon"), [names::RESERVE_AFTER, "soon"]),
        (limited.clone().with("/spec", json!({"cohortName": null})), ["borrowingLimit", "spec.cohortName"]),
        (kueue("Cohort", limited["spec"].clone()), ["borrowingLimit", "spec.parentName"]),
        (kueue("LocalQueue", json!({"clusterQueue": "A B"})), ["spec.clusterQueue", "A B"]),
        (
            kueue("ResourceFlavor", json!({"nodeTaints": [{"key": "a", "effect": "No"}]})),
            ["nodeTaints[0].effect", "No"],
        ),
        (
            kueue("ResourceFlavor", Value::Null).annotate(names::PLACEMENT, "quota"),
            [names::PLACEMENT, "quota-only"],
        ),
        (kueue("Topology", levels), ["spec.levels[0].nodeLabel", "last"]),
        (workload().with("/spec/podSets/0", json!({"minCount": 3})), ["spec.podSets[0].minCount", "3"]),
        (
            workload().with("/spec/podSets/0/template/spec", json!({"overhead": {"cpu": "x"}})),
            ["overhead.cpu", "\"x\""],
        ),
    ] {
        door().refuses(object, None, &parts);
    }
}

#[test]
fn a_v1beta1_object_is_answered_in_its_own_words() {
    let old = queue()
        .with("", json!({"apiVersion": kueue::V1BETA1, "spec": {"cohortName": null, "cohort": "Lab"}}));
    door().refuses(old, None, &["spec.cohort: \"Lab\""]);
}

#[test]
fn fields_that_are_only_kept_draw_a_warning() {
    let concurrent = json!({"concurrentAdmissionPolicy": {"migration": {"mode": "TryPreferredFlavors"}}});
    door().warns(queue().with("/spec", concurrent), &["spec.concurrentAdmissionPolicy", "does not act"]);
    door().warns(queue().with("/spec", json!({"fairSharing": {"weight": "5u"}})), &["5u counts as 0.001"]);
    door().warns(queue().with("/spec", json!({"fairSharing": {"weight": 2}})), &["weight", "no effect"]);
    door().warns(
        kueue("AdmissionCheck", json!({"controllerName": "a", "retryDelayMinutes": 1})),
        &["retryDelayMinutes"],
    );
}

#[test]
fn a_local_queue_cannot_move() {
    let queue = |name: &str| kueue("LocalQueue", json!({"clusterQueue": name}));
    door().refuses(queue("b"), Some(&queue("a")), &["spec.clusterQueue", "it is \"a\", not \"b\""]);
}

#[test]
fn a_workload_is_fixed_while_it_holds_quota_but_can_be_stopped() {
    let shrink = |workload: &Value| workload.clone().with("/spec/podSets/0", json!({"count": 1}));
    door().accepts(shrink(&workload()), Some(&workload()));

    let admitted = admit(workload());
    door().refuses(shrink(&admitted), Some(&admitted), &["spec.podSets", "holds quota"]);
    door().refuses(
        admitted.clone().with("/spec", json!({"queueName": "b"})),
        Some(&admitted),
        &["spec.queueName"],
    );
    door().accepts(admitted.clone().with("/spec", json!({"active": false, "priority": 5})), Some(&admitted));
}

#[test]
fn a_typed_client_may_respell_the_pod_sets_of_an_admitted_workload_but_not_edit_them() {
    let admitted = admit(workload());
    let edit = |pointer: &str, patch| admitted.clone().with(&format!("/spec/podSets/0{pointer}"), patch);
    let respelt = json!({"resources": {"limits": {"nvidia.com/gpu": "8000m"}, "requests": {}}, "args": []});
    door().accepts(edit("/template/spec/containers/0", respelt), Some(&admitted));
    door().accepts(edit("/template", json!({"metadata": {"name": ""}})), Some(&admitted));
    for (edited, path) in [
        (edit("/template/spec/containers/0", json!({"image": "other"})), "containers[0].image"),
        (edit("/template/spec/containers/0", json!({"resources": null})), "limits.nvidia.com/gpu"),
        (edit("/template/spec", json!({"tolerations": [{"operator": "Exists"}]})), "spec.tolerations"),
        (edit("", json!({"topologyRequest": {"required": "rack"}})), "topologyRequest.required"),
    ] {
        door().refuses(edited, Some(&admitted), &[path, "holds quota"]);
    }
}

#[test]
fn only_a_workload_priority_class_can_be_swapped_while_quota_is_held() {
    let pair = |kind| ["high", "low"].map(|name| admit(prioritised(kind, name)));
    let [new, old] = pair("WorkloadPriorityClass");
    door().accepts(new, Some(&old));
    let [new, old] = pair("PriorityClass");
    door().refuses(new, Some(&old), &["spec.priorityClassRef.name"]);
}

#[test]
fn a_status_must_agree_with_the_pod_sets() {
    let admitted = || admit(workload());
    let assigned = |patch| admitted().with(ASSIGNMENT, patch);
    door().accepts(assigned(placed_on(&["a", "b"])), Some(&workload()));
    for (new, parts) in [
        (admitted().with("/status", json!({"admission": null})), ["status.admission", "is required"]),
        (admitted().with("/status/admission", json!({"clusterQueue": "A"})), ["clusterQueue", "\"A\""]),
        (assigned(json!({"name": "other"})), ["\"main\" needs one assignment", "no pod set \"other\""]),
        (assigned(json!({"count": 3})), ["resourceUsage[cpu]", "among 3 pods"]),
        (assigned(placed_on(&["a"])), ["slices[0].valuesPerLevel[0]", "2 individual"]),
        (reclaimed("other", 1), ["reclaimablePods[other].name", "no pod set"]),
        (reclaimed("main", 3), ["reclaimablePods[main].count", "more than 2"]),
        (checked("Ready", json!({"name": "other"})), ["podSetUpdates[0].name", "no pod set"]),
        (checked("Ready", json!({"name": "main", "nodeSelector": {"a b": "c"}})), ["nodeSelector", "a b"]),
    ] {
        door().refuses(new, Some(&workload()), &parts);
    }
}

#[test]
fn an_admission_can_be_moved_or_removed_but_not_rewritten() {
    let old = admit(workload());
    let assigned = |patch| old.clone().with(ASSIGNMENT, patch);
    door().accepts(assigned(placed_on(&["a", "b"])), Some(&old));
    door().accepts(assigned(json!({"resourceUsage": {"cpu": "1000m"}})), Some(&old));
    door().accepts(workload(), Some(&old));
    door().refuses(
        assigned(json!({"resourceUsage": {"cpu": "2m"}})),
        Some(&old),
        &["resourceUsage.cpu", "given back"],
    );
    door().refuses(
        old.clone().with("/status/admission", json!({"clusterQueue": "b"})),
        Some(&old),
        &["clusterQueue"],
    );
}

#[test]
fn reclaimed_pods_come_back_only_with_a_new_admission() {
    let old = reclaimed("main", 1);
    door().accepts(reclaimed("main", 2), Some(&old));
    door().accepts(workload(), Some(&old));
    for new in [reclaimed("main", 0), admit(workload())] {
        door().refuses(new, Some(&old), &["reclaimablePods[main].count", "from 1 to 0"]);
    }
}

#[test]
fn a_ready_check_cannot_change_what_it_adds_to_pods() {
    let zone = |state, zone: &str| checked(state, json!({"name": "main", "nodeSelector": {"zone": zone}}));
    door().accepts(zone("Ready", "b"), Some(&zone("Pending", "a")));
    door().accepts(zone("Retry", "b"), Some(&zone("Ready", "a")));
    door().refuses(zone("Ready", "b"), Some(&zone("Ready", "a")), &["podSetUpdates", "is Ready"]);
}

#[test]
fn a_status_that_was_stored_with_a_fault_can_still_be_written() {
    let old = reclaimed("other", 1);
    door().accepts(old.clone().with("/status", json!({"requeueState": {"count": 1}})), Some(&old));
}

#[test]
fn a_cohort_may_lend_more_than_its_own_quota() {
    let groups =
        queue().with(QUOTA, json!({"nominalQuota": 3, "lendingLimit": 5}))["spec"]["resourceGroups"].take();
    let cohort = kueue("Cohort", json!({"parentName": "all", "resourceGroups": groups}));
    assert_eq!(check_kueue_object(&cohort, None, &Config::default()).refusal(), None);
}

#[test]
fn admission_gates_are_named_at_creation_and_then_only_removed() {
    let gated = |gates: &str| workload().annotate(kueue::ADMISSION_GATED_BY, gates);
    let refusal = |new: &str, old: Option<&str>| {
        let mut errors = FieldErrors::default();
        workload::check_admission_gates(&gated(new), old.map(gated).as_ref(), &mut errors);
        errors.refusal().unwrap_or_default()
    };
    for (new, old) in [("a.io/x, b.io/y", None), ("b.io/y", Some("a.io/x,b.io/y")), ("", Some("a.io/x"))] {
        assert_eq!(refusal(new, old), "");
    }
    for (new, old, expected) in [
        ("budget", None, "example.com/budget"),
        ("a.io/x,", None, "\"\" is not"),
        ("a.io/x,a.io/x", None, "twice"),
        ("a.io/x", Some(""), "only be removed"),
        ("a.io/x,b.io/y", Some("a.io/x"), "\"b.io/y\" cannot be added"),
    ] {
        assert!(refusal(new, old).contains(expected), "{new}: {}", refusal(new, old));
    }
}
