//! What goes into a ProvisioningRequest, checked before the autoscaler's CRD would refuse it.

use serde_json::Value;

use super::metadata::annotation_path;
use super::{FieldErrors, syntax};
use crate::api::kueue::{LONGEST_PARAMETER, PARAMETER_PREFIX, ProvisioningRequestConfigSpec};
use crate::validation::entries;

pub fn config(spec: &ProvisioningRequestConfigSpec, errors: &mut FieldErrors) {
    errors.require("spec.provisioningClassName", syntax::object_name(&spec.provisioning_class_name));
    for (name, value) in &spec.parameters {
        errors.require(format!("spec.parameters[{name}]"), parameter(value));
    }
    for (path, resource) in entries("spec.managedResources", &spec.managed_resources) {
        errors.require(path, syntax::qualified_name(resource));
    }
    let retries = spec.retry_strategy.clone().unwrap_or_default();
    for (field, value) in [
        ("backoffLimitCount", retries.backoff_limit_count),
        ("backoffBaseSeconds", retries.backoff_base_seconds),
        ("backoffMaxSeconds", retries.backoff_max_seconds),
    ] {
        errors.require(format!("spec.retryStrategy.{field}"), syntax::within(value, 0, i32::MAX));
    }
    let selectors = spec.pod_set_updates.iter().flat_map(|updates| &updates.node_selector);
    for (path, selector) in entries("spec.podSetUpdates.nodeSelector", selectors) {
        errors.require(format!("{path}.key"), syntax::qualified_name(&selector.key));
        if selector.value_from_provisioning_class_detail.is_empty() {
            errors.refuse(format!("{path}.valueFromProvisioningClassDetail"), "is required");
        }
    }
}

pub fn job(job: &Value, errors: &mut FieldErrors) {
    let annotations = job["metadata"]["annotations"].as_object().into_iter().flatten();
    for (key, value) in annotations.filter(|(key, _)| key.starts_with(PARAMETER_PREFIX)) {
        errors.require(annotation_path(key), parameter(value.as_str().unwrap_or_default()));
    }
}

fn parameter(value: &str) -> Result<(), String> {
    match value.chars().count() {
        ..=LONGEST_PARAMETER => Ok(()),
        length => Err(format!("has {length} characters, and a parameter may have {LONGEST_PARAMETER}")),
    }
}
