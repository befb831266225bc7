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

#[test]
fn an_invalid_object_is_refused_with_the_fields_path() {
    let group = queue()["spec"]["resourceGroups"][0].clone();
    let selector = json!({"namespaceSelector": {"matchExpressions": [{"key": "a", "operator": "Is"}]}});
    let borrowing = json!({"preemption": {"borrowWithinCohort": {"policy": "LowerPriority"}}});
    let limited = queue().with(QUOTA, json!({"borrowingLimit": 1}));
    let levels = json!({"levels": [{"nodeLabel": "kubernetes.io/hostname"}, {"nodeLabel": "rack"}]});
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
    door().warns(queue().with("/spec", json!({"fairSharing": {"weight": 2}})), &["weight", "no effect"]);
    door().warns(
        workload().with("/spec", json!({"preemptionGates": [{"name": "a"}]})),
        &["spec.preemptionGates"],
    );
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

    let admitted = workload().with("", json!({"status": {"admission": {"clusterQueue": "a"}}}));
    door().refuses(shrink(&admitted), Some(&admitted), &["spec.podSets", "holds quota"]);
    door().refuses(
        admitted.clone().with("/spec", json!({"queueName": "b"})),
        Some(&admitted),
        &["spec.queueName"],
    );
    door().accepts(admitted.clone().with("/spec", json!({"active": false, "priority": 5})), Some(&admitted));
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
