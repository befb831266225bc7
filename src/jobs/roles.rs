//! The ClusterRoles that follow from the registry of kinds.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::kinds::{self, KindInfo, Origin};
use crate::api::kueue;

/// One rule for each API group, on `subresource` of the kinds that are wanted.
fn rules(is_wanted: impl Fn(&KindInfo) -> bool, subresource: &str, verbs: &[&str]) -> Vec<Value> {
    rules_on(
        kinds::queueable().map(|adapter| adapter.info()).filter(|info| is_wanted(info)),
        subresource,
        verbs,
    )
}

fn rules_on(kinds: impl Iterator<Item = &'static KindInfo>, subresource: &str, verbs: &[&str]) -> Vec<Value> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for info in kinds {
        groups.entry(info.group()).or_default().push(info.plural() + subresource);
    }
    let rule = |(group, resources)| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    groups.into_iter().map(rule).collect()
}

fn role(name: &str, aggregates_to: &[&str], rules: Vec<Value>) -> Value {
    let labels: BTreeMap<_, _> = aggregates_to.iter().map(|label| (label, "true")).collect();
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": name, "labels": labels},
        "rules": rules,
    })
}

/// What a manager may do in a worker cluster. Only the first need be bound for the whole cluster, and only
/// Kueue needs the last.
pub fn of_manager() -> [Value; 3] {
    let can_go = |kind: &KindInfo| kind.managed_by.is_some();
    let on = |group: &str, resources: &[&str], verbs: &[&str]| {
        vec![json!({"apiGroups": [group], "resources": resources, "verbs": verbs})]
    };
    let with_workloads = |verbs| [on(kueue::GROUP, &["workloads"], verbs), rules(can_go, "", verbs)].concat();
    // The submitter of an AppWrapper must be allowed to create what it wraps.
    let wrapped =
        [on("", &["configmaps", "services"], &["create"]), rules(|kind| !can_go(kind), "", &["create"])]
            .concat();
    [
        role("muster-fleet-watch", &[], with_workloads(&["get", "list", "watch"])),
        role(
            "muster-fleet-dispatch",
            &[],
            [with_workloads(&["create", "patch", "delete"]), wrapped].concat(),
        ),
        role(
            "muster-fleet-kueue",
            &[],
            on(kueue::GROUP, &["workloads", "workloads/status"], &["update", "patch"]),
        ),
    ]
}

pub fn all() -> [Value; 6] {
    const USER: &str = "muster.dev/aggregate-to-user";
    const READ: &[&str] = &["get", "list", "watch"];
    let controller = [
        rules(|_| true, "", &["get", "list", "watch", "patch"]),
        rules_on(kinds::referents(), "", READ),
        // Components, and the members of arrays.
        rules(|_| true, "", &["create", "delete"]),
        // Where owner references are guarded, as on OpenShift, a child needs its owner's finalizers.
        rules(|_| true, "/finalizers", &["update"]),
        // Those that it operates, and those whose status it brings back from another cluster.
        rules(
            |kind| kind.origin == Origin::Muster || (kind.managed_by.is_some() && !kind.shows_waiting()),
            "/status",
            &["update"],
        ),
        rules(KindInfo::shows_waiting, "/status", &["patch"]),
    ];
    // Nothing makes a bare pod ask for a queue.
    let is_for_users = |kind: &KindInfo| !kind.is_pod();
    let user = [
        rules(is_for_users, "", &["create", "update", "patch", "delete", "deletecollection"]),
        rules(is_for_users, "/scale", &["get", "update", "patch"]),
    ];
    let [watch, dispatch, for_kueue] = of_manager();
    [
        role("muster-run-job-kinds", &["muster.dev/aggregate-to-controller"], controller.concat()),
        role(
            "muster-view-job-kinds",
            &[USER, "rbac.authorization.k8s.io/aggregate-to-view"],
            [rules(|_| true, "", READ), rules_on(kinds::referents(), "", READ)].concat(),
        ),
        role("muster-edit-job-kinds", &[USER, "rbac.authorization.k8s.io/aggregate-to-edit"], user.concat()),
        watch,
        dispatch,
        for_kueue,
    ]
}
