//! Quantities: those that are none, and those that are probably not what was meant.

use serde_json::Value;

use super::FieldErrors;
use super::field_errors::entries;
use crate::api::quantity;
use crate::model::{Amount, PODS};

/// Reads the quantity of a resource, and warns of a likely slip in it.
pub fn amount(path: &str, resource: &str, text: &str, errors: &mut FieldErrors) -> Option<Amount> {
    let amount = errors.require(path, quantity::parse(text))?;
    let is_bytes = matches!(resource, "memory" | "ephemeral-storage");
    let digits = text.trim_end_matches(char::is_alphabetic);
    match &text[digits.len()..] {
        _ if amount == Amount::ZERO => {}
        // Kubernetes itself respells 1.1Gi in thousandths, with far more digits than a person types.
        "m" if is_bytes && digits.len() < 9 => {
            errors.warn(path, format!("{text} means thousandths of a byte; did you mean {digits}Mi?"));
        }
        "" if is_bytes && amount < Amount::from_units(1 << 20) => {
            errors.warn(path, format!("{text} means {text} bytes; add a unit such as Mi or Gi"));
        }
        "M" | "Mi" | "G" | "Gi" if resource == "cpu" => {
            errors.warn(path, format!("{text} means millions of CPUs; did you mean {digits}m or {digits}?"));
        }
        _ => {}
    }
    Some(amount)
}

/// A quantity is a string or a number.
pub fn text(quantity: &Value) -> String {
    quantity.as_str().map_or_else(|| quantity.to_string(), str::to_owned)
}

/// The entries of a map of quantities that can be read.
fn list<'a>(path: &str, list: &'a Value, errors: &mut FieldErrors) -> Vec<(&'a str, Amount)> {
    let read = |(name, value): (&'a String, &Value)| {
        Some((name.as_str(), amount(&format!("{path}.{name}"), name, &text(value), errors)?))
    };
    list.as_object().into_iter().flatten().filter_map(read).collect()
}

/// Every quantity in a pod's spec. `will_run` adds what the API server demands of a real pod.
pub fn check_pod(path: &str, spec: &Value, will_run: bool, errors: &mut FieldErrors) {
    let each = |field| entries(format!("{path}.{field}"), spec[field].as_array().into_iter().flatten());
    for (path, part) in each("initContainers").chain(each("containers")).chain([(path.into(), spec)]) {
        requirements(&format!("{path}.resources"), &part["resources"], will_run, errors);
    }
    list(&format!("{path}.overhead"), &spec["overhead"], errors);
    for (path, volume) in each("volumes") {
        let size = &volume["emptyDir"]["sizeLimit"];
        if !size.is_null() {
            amount(&format!("{path}.emptyDir.sizeLimit"), "memory", &text(size), errors);
        }
        let claim = &volume["ephemeral"]["volumeClaimTemplate"]["spec"]["resources"]["requests"];
        list(&format!("{path}.ephemeral.volumeClaimTemplate.spec.resources.requests"), claim, errors);
    }
}

fn requirements(path: &str, resources: &Value, will_run: bool, errors: &mut FieldErrors) {
    let limits = list(&format!("{path}.limits"), &resources["limits"], errors);
    let requests = list(&format!("{path}.requests"), &resources["requests"], errors);
    for side in ["limits", "requests"].into_iter().filter(|side| !resources[side][PODS].is_null()) {
        errors
            .refuse(format!("{path}.{side}.{PODS}"), "cannot be asked for; only queues and nodes count pods");
    }
    if !will_run {
        return;
    }
    let is_device = |name: &str| name.contains('/') && !name.contains("kubernetes.io/");
    for (side, amounts) in [("limits", &limits), ("requests", &requests)] {
        for (name, _) in
            amounts.iter().filter(|(name, amount)| is_device(name) && amount.millis() % 1000 != 0)
        {
            errors.refuse(
                format!("{path}.{side}.{name}"),
                format!("{} is not a whole number", text(&resources[side][name])),
            );
        }
    }
    for (name, request) in requests {
        let path = format!("{path}.requests.{name}");
        let [asked, most] = ["requests", "limits"].map(|side| text(&resources[side][name]));
        // Both lists are sorted by name, as the keys of a JSON object are.
        match limits.binary_search_by_key(&name, |(limited, _)| limited).map(|at| limits[at].1) {
            Ok(limit) if request > limit => {
                errors.refuse(path, format!("{asked} is above the limit, {most}"))
            }
            Ok(limit) if request < limit && is_device(name) => {
                errors.refuse(path, format!("{asked} must equal the limit, {most}"));
            }
            // A LimitRange may yet supply the limit.
            Err(_) if is_device(name) && resources["limits"][name].is_null() => {
                errors.warn(path, format!("Kubernetes will refuse the pod unless its limit is {asked} too"));
            }
            _ => {}
        }
    }
}
