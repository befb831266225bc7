//! Edits to a pod template held as JSON. None of them panics, whatever shape the JSON has.

use serde_json::{Map, Value, json};

use crate::api::appwrapper::PodSetInfo;
use crate::api::config::Autopilot;
use crate::api::names;
use crate::model::{Amount, Effect, Labels};
use crate::translate::quantity;
use crate::validation::join;

pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
pub const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

/// The object at `path`, made if something else or nothing is there.
pub fn section<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Map<String, Value> {
    match (value, path) {
        (Value::Object(fields), []) => fields,
        (Value::Object(fields), [key, rest @ ..]) => section(fields.entry(*key).or_insert(Value::Null), rest),
        (other, _) => {
            *other = json!({});
            section(other, path)
        }
    }
}

/// The list under `key` of the object at `path`, made if need be.
pub fn list<'a>(value: &'a mut Value, path: &[&str], key: &str) -> &'a mut Vec<Value> {
    as_list(section(value, path).entry(key).or_insert(Value::Null))
}

fn as_list(value: &mut Value) -> &mut Vec<Value> {
    match value {
        Value::Array(items) => items,
        other => {
            *other = json!([]);
            as_list(other)
        }
    }
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The JSON pointer for a path such as `spec.groups[1].template`.
pub fn pointer(path: &str) -> String {
    let steps = path.split(['.', '[']).filter(|step| !step.is_empty());
    steps
        .map(|step| format!("/{}", step.trim_end_matches(']').replace('~', "~0").replace('/', "~1")))
        .collect()
}

/// Every pod template in an object, with its path. A Pod is its own, at the path given.
pub fn templates<'a>(path: &str, value: &'a Value) -> Vec<(String, &'a Value)> {
    let nests = |value: &Value| value.is_object() || value.is_array();
    match value {
        Value::Object(_) if value["spec"]["containers"].is_array() => vec![(path.to_owned(), value)],
        Value::Object(fields) => {
            let nested = fields.iter().filter(|(_, field)| nests(field));
            nested.flat_map(|(key, field)| templates(&join(path, key), field)).collect()
        }
        Value::Array(items) => {
            let nested = items.iter().enumerate().filter(|(_, item)| nests(item));
            nested.flat_map(|(index, item)| templates(&format!("{path}[{index}]"), item)).collect()
        }
        _ => Vec::new(),
    }
}

pub fn set_labels<'a>(object: &mut Value, labels: impl IntoIterator<Item = (&'a str, &'a str)>) {
    let all = section(object, &["metadata", "labels"]);
    all.extend(labels.into_iter().map(|(key, value)| (key.into(), value.into())));
}

/// Those of admission's annotations that a pod or a template gets. It may say itself whether its node can go.
pub fn annotations_for(pod: &Value, info: &PodSetInfo) -> Labels {
    let is_overruled = |key: &str| {
        names::KEEP_NODE.iter().any(|mark| mark.0 == key) && pod["metadata"]["annotations"][key].is_string()
    };
    let mut annotations = info.annotations.clone();
    annotations.retain(|key, _| !is_overruled(key));
    annotations
}

/// Adds what admission asks for, and returns the part that was not there already.
pub fn merge(template: &mut Value, info: &PodSetInfo) -> Result<PodSetInfo, String> {
    let annotations = annotations_for(template, info);
    let mut added = PodSetInfo {
        labels: merge_map(template, ["metadata", "labels"], &info.labels)?,
        annotations: merge_map(template, ["metadata", "annotations"], &annotations)?,
        node_selector: merge_map(template, ["spec", "nodeSelector"], &info.node_selector)?,
        ..PodSetInfo::default()
    };
    added
        .tolerations
        .extend(info.tolerations.iter().filter(|new| push_new(template, "tolerations", json!(new))).cloned());
    let gates = info.scheduling_gates.iter().filter(|new| push_new(template, "schedulingGates", json!(new)));
    added.scheduling_gates.extend(gates.cloned());
    Ok(added)
}

/// Takes out what `merge` added, where it is still there.
pub fn unmerge(template: &mut Value, added: &PodSetInfo) {
    for (pointer, entries) in [
        ("/metadata/labels", &added.labels),
        ("/metadata/annotations", &added.annotations),
        ("/spec/nodeSelector", &added.node_selector),
    ] {
        remove_from(template, pointer, |key, value| entries.get(key).is_some_and(|ours| value == ours));
    }
    for (pointer, entries) in [
        ("/spec/tolerations", json!(added.tolerations)),
        ("/spec/schedulingGates", json!(added.scheduling_gates)),
    ] {
        remove_from(template, pointer, |_, item| items(&entries).iter().any(|ours| same_entry(ours, item)));
    }
}

/// Removes entries from the map or list at `pointer`, and then whatever that leaves empty.
pub fn remove_from(object: &mut Value, pointer: &str, unwanted: impl Fn(&str, &Value) -> bool) {
    let mut emptied = match object.pointer_mut(pointer) {
        Some(Value::Object(fields)) if !fields.is_empty() => {
            fields.retain(|key, value| !unwanted(key, value));
            fields.is_empty()
        }
        Some(Value::Array(items)) if !items.is_empty() => {
            items.retain(|item| !unwanted("", item));
            items.is_empty()
        }
        _ => false,
    };
    let mut rest = pointer;
    while emptied
        && let Some((parent, key)) = rest.rsplit_once('/')
        && let Some(Value::Object(fields)) = object.pointer_mut(parent)
    {
        fields.remove(key);
        (emptied, rest) = (fields.is_empty(), parent);
    }
}

fn merge_map(template: &mut Value, path: [&str; 2], entries: &Labels) -> Result<Labels, String> {
    let mut added = Labels::new();
    for (key, value) in entries {
        match section(template, &path).insert(key.clone(), json!(value)) {
            None | Some(Value::Null) => drop(added.insert(key.clone(), value.clone())),
            Some(own) if own == *value => {}
            Some(own) => {
                return Err(format!(
                    "{} has {key}: {own}, but its admission needs {value:?}",
                    path.join(".")
                ));
            }
        }
    }
    Ok(added)
}

fn push_new(template: &mut Value, key: &str, entry: Value) -> bool {
    let present = list(template, &["spec"], key);
    let is_new = !present.iter().any(|own| same_entry(own, &entry));
    present.extend(is_new.then_some(entry));
    is_new
}

/// The API server drops empty strings when it stores a built-in kind.
fn same_entry(a: &Value, b: &Value) -> bool {
    let within = |a: &Value, b: &Value| {
        a.as_object().into_iter().flatten().all(|(key, value)| value == "" || b[key] == *value)
    };
    within(a, b) && within(b, a)
}

/// Keeps pods off the nodes where a resource that they request is unwell.
pub fn shun_unhealthy_nodes(template: &mut Value, autopilot: &Autopilot) {
    for (resource, labels) in &autopilot.resources {
        if !autopilot.inject_affinities || !requests(template, resource) {
            continue;
        }
        let not_in = |soft: bool| {
            let mut values = std::collections::BTreeMap::<&str, Vec<&str>>::new();
            for label in labels.iter().filter(|label| (label.effect == Effect::PreferNoSchedule) == soft) {
                values.entry(&label.key).or_default().push(&label.value);
            }
            let tests = values
                .into_iter()
                .map(|(key, values)| json!({"key": key, "operator": "NotIn", "values": values}));
            Some(tests.collect::<Vec<_>>()).filter(|tests| !tests.is_empty())
        };
        if let Some(tests) = not_in(false) {
            let terms = list(template, &["spec", "affinity", "nodeAffinity", REQUIRED], "nodeSelectorTerms");
            terms.resize(terms.len().max(1), json!({}));
            terms.iter_mut().for_each(|term| list(term, &[], "matchExpressions").extend(tests.clone()));
        }
        if let Some(tests) = not_in(true) {
            let term = json!({"weight": autopilot.prefer_no_schedule_weight, "preference": {"matchExpressions": tests}});
            list(template, &["spec", "affinity", "nodeAffinity"], PREFERRED).push(term);
        }
    }
}

fn requests(template: &Value, resource: &str) -> bool {
    let containers =
        ["containers", "initContainers"].into_iter().flat_map(|key| items(&template["spec"][key]));
    let mut amounts =
        containers.flat_map(|each| ["requests", "limits"].map(|list| &each["resources"][list][resource]));
    amounts.any(|amount| match amount {
        Value::String(text) => quantity::parse(text).is_ok_and(|amount| amount > Amount::ZERO),
        other => other.as_f64().is_some_and(|amount| amount > 0.0),
    })
}

/// Only what queueing and placement read. Every waiting job keeps a copy of this in its Workload.
pub fn cut_down(template: &Value) -> Value {
    let own = &template["spec"];
    let mut spec = pick(
        own,
        &[
            "activeDeadlineSeconds",
            "hostNetwork",
            "nodeName",
            "nodeSelector",
            "overhead",
            "preemptionPolicy",
            "priorityClassName",
            "resourceClaims",
            "resources",
            "runtimeClassName",
            "schedulerName",
            "terminationGracePeriodSeconds",
            "tolerations",
            "topologySpreadConstraints",
        ],
    );
    for key in ["containers", "initContainers"] {
        let containers = items(&own[key]).iter().map(|container| {
            let on_host = own["hostNetwork"] == true
                || items(&container["ports"]).iter().any(|port| !port["hostPort"].is_null());
            let kept = ["name", "resources", "restartPolicy", "ports"];
            pick(container, &kept[..if on_host { 4 } else { 3 }])
        });
        spec[key] = containers.collect();
    }
    let claims = items(&own["volumes"])
        .iter()
        .filter(|v| v["persistentVolumeClaim"].is_object() || v["ephemeral"].is_object());
    spec["volumes"] = claims.cloned().collect();
    for kind in ["nodeAffinity", "podAffinity", "podAntiAffinity"] {
        if let Some(required) = own["affinity"][kind].get(REQUIRED).filter(|required| !required.is_null()) {
            spec["affinity"][kind][REQUIRED] = required.clone();
        }
    }
    if let preferred @ [_, ..] = items(&own["affinity"]["nodeAffinity"][PREFERRED]) {
        spec["affinity"]["nodeAffinity"][PREFERRED] = preferred.into();
    }
    section(&mut spec, &[]).retain(|_, value| *value != json!([]) && *value != json!({}));
    let mut cut = json!({"spec": spec});
    // Another job's anti-affinity may select them.
    if template["metadata"]["labels"].is_object() {
        cut["metadata"] = pick(&template["metadata"], &["labels"]);
    }
    drop_nulls(&mut cut);
    cut
}

fn pick(object: &Value, keys: &[&str]) -> Value {
    Value::Object(keys.iter().filter_map(|key| Some(((*key).to_owned(), object.get(key)?.clone()))).collect())
}

/// A merge patch loses nulls on its way, which must not make a started job look edited.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The merge patch that turns `old` into `new`, and mentions nothing else.
pub fn difference(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return new.clone();
    };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    let changed =
        changed.map(|(key, value)| (key.clone(), difference(old.get(key).unwrap_or(&Value::Null), value)));
    Value::Object(removed.chain(changed).collect())
}
