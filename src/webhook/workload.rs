//! Workloads that someone other than muster creates or edits, in v1beta2's terms.

mod status;

use std::collections::BTreeSet;

use serde_json::Value;

use super::pod::{self, Use};
use super::{FieldErrors, queues, resources, syntax};
use crate::api::kueue::{ADMISSION_GATED_BY, GROUP, PodSet, PodSetTopologyRequest, WorkloadSpec};
use crate::api::quantity;
use crate::validation::entries;

const LONGEST_GATE: usize = 63;

pub fn check(spec: &WorkloadSpec, errors: &mut FieldErrors) {
    if spec.pod_sets.is_empty() {
        errors.refuse("spec.podSets", "there must be at least one");
    }
    for (index, set) in spec.pod_sets.iter().enumerate() {
        check_pod_set(&format!("spec.podSets[{index}]"), set, errors);
    }
    pod::check_count("spec.podSets", spec.pod_sets.iter().map(|set| i64::from(set.count)).sum(), errors);
    if queues::reference("spec.queueName", &spec.queue_name, errors).is_none() {
        errors.warn("spec.queueName", "is absent, so this Workload waits in no queue");
    }
    if let Some(class) = &spec.priority_class_ref {
        errors.require("spec.priorityClassRef.name", syntax::object_name(&class.name));
        if spec.priority.is_none() {
            errors.refuse("spec.priority", format!("is required with the priority class {:?}", class.name));
        }
        if class.is_workload_class() != (class.group == GROUP) {
            errors.refuse(
                "spec.priorityClassRef.kind",
                format!("{} is not in the group {}", class.kind, class.group),
            );
        }
    }
}

fn check_pod_set(path: &str, set: &PodSet, errors: &mut FieldErrors) {
    errors.require(format!("{path}.name"), syntax::dns_label(&set.name));
    if let Some(fewest) = set.min_count.filter(|fewest| *fewest > set.count) {
        errors.refuse(format!("{path}.minCount"), format!("{fewest} is above count, {}", set.count));
    }
    pod::check(&format!("{path}.template"), &set.template.value(), Use::Described, errors);
    if let Some(request) = &set.topology_request {
        check_topology(&format!("{path}.topologyRequest"), request, errors);
    }
}

fn check_topology(path: &str, request: &PodSetTopologyRequest, errors: &mut FieldErrors) {
    let modes =
        [request.required.is_some(), request.preferred.is_some(), request.unconstrained == Some(true)];
    if modes.into_iter().filter(|is_set| *is_set).count() > 1 {
        errors.refuse(path, "only one of required, preferred and unconstrained may be set");
    }
    let size_path = format!("{path}.podSetSliceSize");
    match (&request.pod_set_slice_required_topology, request.pod_set_slice_size) {
        (Some(_), None | Some(..1)) => {
            errors.refuse(size_path, "must be 1 or more with podSetSliceRequiredTopology")
        }
        (None, Some(_)) => errors.refuse(size_path, "needs podSetSliceRequiredTopology"),
        _ => {}
    }
    for (field, is_set) in [
        ("podIndexLabel", request.pod_index_label.is_some()),
        ("subGroupIndexLabel", request.sub_group_index_label.is_some()),
        ("subGroupCount", request.sub_group_count.is_some()),
    ] {
        if is_set {
            errors.not_acted_on(format!("{path}.{field}"));
        }
    }
}

/// What quota was reserved for stays as it is until the quota has been given back.
pub fn check_update(workload: &Value, old: &Value, errors: &mut FieldErrors) {
    if workload["status"] != old["status"] {
        status::check_update(workload, old, errors);
    }
    if old["status"]["admission"].is_null() {
        return;
    }
    let when = " while the Workload holds quota";
    errors.immutable("spec.queueName", workload, old, when);
    errors.immutable("spec.maximumExecutionTimeSeconds", workload, old, when);
    errors.immutable("spec.priorityClassRef.kind", workload, old, when);
    // The pods keep the PriorityClass that they were made with.
    if old["spec"]["priorityClassRef"]["kind"] == "PriorityClass" {
        errors.immutable("spec.priorityClassRef.name", workload, old, when);
    }
    if let Some(change) = first_change("spec.podSets", &workload["spec"]["podSets"], &old["spec"]["podSets"])
    {
        change.refuse(when, errors);
    }
}

struct Change<'a> {
    path: String,
    new: &'a Value,
    old: &'a Value,
}

impl Change<'_> {
    fn refuse(&self, when: &str, errors: &mut FieldErrors) {
        let [new, old] = [self.new, self.old].map(Value::to_string);
        errors.refuse(&self.path, format!("cannot be changed{when}: it is {old:.80}, not {new:.80}"));
    }
}

/// Looks past what a typed client does to an object: it respells quantities, and adds or drops empty fields.
fn first_change<'a>(path: &str, new: &'a Value, old: &'a Value) -> Option<Change<'a>> {
    let amount = |value: &Value| quantity::parse(&resources::text(value)).ok();
    match (new, old) {
        _ if new == old || is_blank(new) && is_blank(old) => None,
        (Value::Object(_), Value::Object(_) | Value::Null) | (Value::Null, Value::Object(_)) => {
            let mut keys =
                [new, old].into_iter().filter_map(Value::as_object).flat_map(|fields| fields.keys());
            keys.find_map(|key| first_change(&format!("{path}.{key}"), &new[key], &old[key]))
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            entries(path, now.iter().zip(then)).find_map(|(path, (new, old))| first_change(&path, new, old))
        }
        _ if amount(new).is_some() && amount(new) == amount(old) => None,
        _ => Some(Change { path: path.into(), new, old }),
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null()
        || value == ""
        || value == false
        || value == 0
        || value.as_array().is_some_and(Vec::is_empty)
}

/// Gates are set when a job or a Workload is made, and from then on can only be removed.
pub fn check_admission_gates(object: &Value, old: Option<&Value>, errors: &mut FieldErrors) {
    let path = format!("metadata.annotations[{ADMISSION_GATED_BY}]");
    let gates = admission_gates(object);
    if let Some(had) = old.map(admission_gates) {
        let had: BTreeSet<_> = had.into_iter().collect();
        if let Some(new) = gates.iter().find(|gate| !had.contains(*gate)) {
            errors.refuse(path, format!("{new:?} cannot be added after creation; gates can only be removed"));
        }
        return;
    }
    let mut seen = BTreeSet::new();
    for gate in gates {
        let is_path_letter =
            |letter: char| letter.is_ascii_alphanumeric() || "/-._~%!$&'()*+;=:".contains(letter);
        let is_named = gate.split_once('/').is_some_and(|(domain, rest)| {
            syntax::object_name(domain).is_ok() && !rest.is_empty() && rest.chars().all(is_path_letter)
        });
        if !is_named || gate.len() > LONGEST_GATE {
            let form = format!("a name such as example.com/budget, of at most {LONGEST_GATE} characters");
            return errors.refuse(path, format!("{gate:?} is not {form}"));
        }
        if !seen.insert(gate) {
            return errors.refuse(path, format!("{gate:?} is listed twice"));
        }
    }
}

fn admission_gates(object: &Value) -> Vec<&str> {
    let list = syntax::annotation(object, ADMISSION_GATED_BY).filter(|list| !list.is_empty());
    list.into_iter().flat_map(|list| list.split(',')).map(str::trim).collect()
}
