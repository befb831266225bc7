//! The parts of a started job's pod templates that its admission rests on.
//!
//! Replica counts are not among them: every new pod is born gated, and the controller releases no
//! more than were admitted. Whole templates are not compared, because other operators respell them.

use serde_json::{Map, Value, json};

use super::FieldErrors;
use crate::api::names;
use crate::jobs::{items, templates};

/// Refuses an edit that would let new pods ask for other resources, or slip past the gate.
pub fn check_unchanged(new: &Value, old: &Value, why: &str, errors: &mut FieldErrors) {
    let before = templates("spec", &old["spec"]);
    for (path, template) in templates("spec", &new["spec"]) {
        let Some((_, was)) = before.iter().find(|(old_path, _)| *old_path == path) else {
            errors.refuse(path, format!("a pod template cannot be added {why}"));
            continue;
        };
        for ((part, now), (_, then)) in footprint(template).into_iter().zip(footprint(was)) {
            if now != then {
                errors.refuse(
                    format!("{path}.{part}"),
                    format!("cannot be changed {why}: it is {then}, not {now}"),
                );
            }
        }
    }

    // A job that was started by another controller has no gate to hold its extra pods.
    let size = |job: &Value| job["spec"]["parallelism"].as_i64().or(job["spec"]["replicas"].as_i64());
    if size(new) > size(old).or(Some(1)) && !before.iter().all(|(_, template)| is_gated(template)) {
        let field = if new["spec"]["parallelism"].is_null() { "spec.replicas" } else { "spec.parallelism" };
        errors.refuse(field, format!("cannot be raised to {} {why}", new["spec"][&field[5..]]));
    }
}

fn is_gated(template: &Value) -> bool {
    template["metadata"]["annotations"][names::GATED_BY_PARENT].is_string()
        || template["spec"]["schedulingGates"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|gate| gate["name"] == names::GATE || gate["name"] == names::ELASTIC)
}

fn footprint(template: &Value) -> [(&'static str, Value); 10] {
    let (metadata, spec) = (&template["metadata"], &template["spec"]);
    let present = |from: &Value, keys: &[&str]| -> Value {
        keys.iter().filter_map(|key| Some((*key, from.get(key)?.clone()))).collect()
    };
    let containers = |field: &str| -> Value {
        spec[field]
            .as_array()
            .into_iter()
            .flatten()
            .map(|container| amounts(&container["resources"]))
            .collect()
    };
    let source = |claim: &Value| json!(claim["resourceClaimTemplateName"].as_str().unwrap_or_default());
    let or_empty = |value: &Value| if value.is_null() { json!({}) } else { value.clone() };
    [
        ("metadata.labels", present(&metadata["labels"], &[names::WRAPPER, names::POD_SET])),
        ("metadata.annotations", present(&metadata["annotations"], &[names::WORKLOAD])),
        ("spec.schedulingGates", if is_gated(template) { json!([names::GATE]) } else { json!([]) }),
        ("spec.containers[*].resources", containers("containers")),
        ("spec.initContainers[*].resources", containers("initContainers")),
        ("spec.resources", amounts(&spec["resources"])),
        ("spec.resourceClaims", items(&spec["resourceClaims"]).iter().map(source).collect()),
        ("spec.nodeSelector", or_empty(&spec["nodeSelector"])),
        ("spec.nodeName", json!(spec["nodeName"].as_str().unwrap_or_default())),
        ("spec.runtimeClassName", json!(spec["runtimeClassName"].as_str().unwrap_or_default())),
    ]
}

/// What is requested, in one spelling. A limit stands in for a missing request.
fn amounts(resources: &Value) -> Value {
    let written = ["limits", "requests"].into_iter().filter_map(|side| resources[side].as_object()).flatten();
    let spelt = |(name, amount): (&String, &Value)| {
        let text = super::resources::text(amount);
        (
            name.clone(),
            json!(crate::translate::quantity::parse(&text).map_or(text, |amount| amount.canonical(name))),
        )
    };
    Value::Object(written.map(spelt).collect::<Map<_, _>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_made_from_another_template_is_another_footprint() {
        let claiming = |name: &str, template: &str| {
            footprint(
                &json!({"spec": {"resourceClaims": [{"name": name, "resourceClaimTemplateName": template}]}}),
            )
        };
        assert_eq!(claiming("gpus", "one"), claiming("renamed", "one"));
        assert_ne!(claiming("gpus", "one"), claiming("gpus", "eight"));
    }
}
