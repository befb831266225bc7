//! Arrays and chains.

use super::*;
use crate::jobs::kinds::appwrapper;

fn array(components: impl IntoIterator<Item = Value>, indexes: &str) -> Value {
    wrap(components).annotate(names::ARRAY, indexes)
}

#[test]
fn an_array_is_a_queued_appwrapper_whose_members_can_be_told_apart() {
    door().accepts(array([pytorch()], "0-99%10"), None);
    door().refuses(array([pytorch()], "9-1"), None, &[names::ARRAY, "backwards"]);
    door().refuses(queued(batch()).annotate(names::ARRAY, "0-9"), None, &["wrap the job"]);
    door().refuses(array([batch()], "0-9").label(names::QUEUE, Value::Null), None, &["needs a queue"]);
    door().refuses(array([object("v1", "Service", json!({})), batch()], "0-9"), None, &["their own Service"]);
    let named = |indexes| array([batch()], indexes).with("/metadata", json!({"name": "a".repeat(55)}));
    door().accepts(named("0-9"), None);
    door().refuses(named("0,99999"), None, &["in member 99999", "63"]);
}

#[test]
fn only_an_arrays_width_can_be_changed() {
    let old = door().accepts(array([batch()], "0-9%2"), None);
    door().accepts(old.clone().annotate(names::ARRAY, "0-4,5-9%7"), Some(&old));
    for indexes in [json!("0-19%2"), Value::Null] {
        door().refuses(old.clone().annotate(names::ARRAY, indexes), Some(&old), &["after %"]);
    }
    door().refuses(old.clone(), Some(&old.annotate(names::ARRAY, Value::Null)), &["after %"]);
}

#[test]
fn only_a_job_that_a_queue_can_suspend_waits_for_others() {
    let stored = door().accepts(queued(batch()).annotate(names::AFTER, "a, job/b"), None);
    assert_eq!(stored["metadata"]["labels"][names::CHAINED], "true");
    door().refuses(
        queued(batch()).annotate(names::AFTER_ANY, "team/a"),
        None,
        &[names::AFTER_ANY, "namespace"],
    );
    door().refuses(pytorch().annotate(names::AFTER, "a"), None, &["only a queued job"]);
    let deployment = object("apps/v1", "Deployment", json!({"template": template()}));
    door().refuses(queued(deployment).annotate(names::AFTER, "a"), None, &["inside an AppWrapper"]);
}

#[test]
fn a_cycle_is_refused_and_named() {
    let other = |name: &str, entries: &[(&str, &str)]| Chained {
        kind: &appwrapper::INFO,
        name: name.into(),
        annotations: entries.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
    };
    let mut door = door();
    door.around.chained = vec![
        other("b", &[(names::AFTER_ANY, "sweep-3")]),
        other("sweep", &[(names::ARRAY, "0-9"), (names::AFTER, "job")]),
        other("done", &[(names::AFTER, "job"), (names::AFTER_SEEN, "job=Succeeded")]),
    ];
    let after = |jobs| queued(batch()).annotate(names::AFTER, jobs);
    door.refuses(after("job"), None, &["job after job"]);
    door.refuses(after("a,b"), None, &["job after b after sweep after job"]);
    let old = door.accepts(after("done, appwrapper/job"), None);
    door.refuses(old.clone().annotate(names::AFTER, "sweep"), Some(&old), &["cycle"]);
}
