//! Pod templates, checked as they are submitted rather than after their wait in the queue.
//!
//! These are the faults that people make, not all that the API server knows. The rest show when
//! the pod is created.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec, Toleration};
use serde_json::{Value, json};

use super::field_errors::{entries, join};
use super::{FieldErrors, resources, syntax};

/// How much is known of what will be done with a template.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Pods are made from it much as it stands.
    Run,
    /// A controller that muster does not know may fill in what is missing.
    Completed,
    /// It only describes pods, as in a Workload.
    Described,
}

/// The ends of the paths of fields that Kubernetes gained after 1.34, whose types are read here.
const NEWER: [&str; 9] = [
    "spec.workloadRef",
    "spec.schedulingGroup",
    "spec.evictionResponders",
    "].bindMountOptions",
    ".defaultUser",
    ".podCertificate.userAnnotations",
    ".emptyDir.mode",
    ".grpc.mode",
    ".httpGet.protocol",
];

/// `template` is a pod template or a Pod.
pub fn check(path: &str, template: &Value, purpose: Use, errors: &mut FieldErrors) {
    let spec_path = join(path, "spec");
    resources::check_pod(&spec_path, &template["spec"], purpose != Use::Described, errors);
    let pod = (template["kind"] == "Pod")
        .then(|| json!({"metadata": template["metadata"], "spec": template["spec"]}));
    let Some((typed, unknown)) = errors.read_all::<PodTemplateSpec>(path, pod.as_ref().unwrap_or(template))
    else {
        return;
    };
    for field in unknown {
        if NEWER.iter().any(|end| field.ends_with(end))
            || field.contains(".volumes[") && field.ends_with(".user")
        {
            errors.warn(field, "needs a Kubernetes newer than 1.34");
        } else if purpose == Use::Described {
            errors.warn(field, "a pod has no such field");
        } else {
            errors.refuse(field, "a pod has no such field; check its spelling and its indentation");
        }
    }
    let metadata = typed.metadata.unwrap_or_default();
    check_labels(&join(path, "metadata.labels"), &metadata.labels.unwrap_or_default(), errors);
    check_annotations(&join(path, "metadata.annotations"), &metadata.annotations.unwrap_or_default(), errors);
    if purpose == Use::Described {
        return;
    }

    let spec = typed.spec.unwrap_or_default();
    check_placement(&spec_path, &spec, errors);
    if purpose == Use::Run {
        check_containers(&spec_path, &spec, errors);
    }
}

/// Decisions read these fields, so unlike a job's other bulk they stay in memory while it waits.
const MOST_PLACEMENT_BYTES: usize = 64 << 10;

pub fn check_schedulable(path: &str, template: &Value, errors: &mut FieldErrors) {
    let spec = &template["spec"];
    let containers = ["initContainers", "containers"].into_iter().filter_map(|list| spec[list].as_array());
    let mounts = containers.flatten().map(|container| &container["volumeMounts"]);
    let fields = ["volumes", "tolerations", "affinity", "nodeSelector"].map(|field| &spec[field]);
    let bytes: usize = fields.into_iter().chain(mounts).map(|field| field.to_string().len()).sum();
    if bytes > MOST_PLACEMENT_BYTES {
        let (has, most) = (bytes.div_ceil(1024), MOST_PLACEMENT_BYTES >> 10);
        let what = "its volumes, mounts, tolerations, affinity and node selector";
        errors.refuse(join(path, "spec"), format!("{what} take {has} KiB, and {most} KiB is the most"));
    }
    // A pod that names its node would skip the gate, and the API server refuses the two together.
    if let Some(node) = template["spec"]["nodeName"].as_str().filter(|node| !node.is_empty()) {
        let advice = "a queued pod cannot skip the scheduler; use nodeSelector with kubernetes.io/hostname";
        errors.refuse(join(path, "spec.nodeName"), format!("{node:?}: {advice}"));
    }
}

/// The most pods of one job.
pub const MAX_PODS: i32 = 100_000;

pub fn check_count(path: &str, pods: i64, errors: &mut FieldErrors) {
    if pods > MAX_PODS.into() {
        errors.refuse(path, format!("{pods} pods are more than the {MAX_PODS} that one job may have"));
    }
}

/// Reads the spec of a built-in kind but for its pod template, which must have one of these restart policies.
pub fn read_around_template<T: serde::de::DeserializeOwned>(
    path: &str,
    object: &Value,
    restart_policies: &[&str],
    errors: &mut FieldErrors,
) -> Option<T> {
    let mut spec = object["spec"].clone();
    json_patch::merge(&mut spec, &json!({"template": null}));
    let read = errors.read_noting_unknown(&format!("{path}.spec"), &spec);
    let policy = object["spec"]["template"]["spec"]["restartPolicy"].as_str().unwrap_or("Always");
    let path = format!("{path}.spec.template.spec.restartPolicy");
    errors.require(path, syntax::one_of(policy, restart_policies));
    read
}

pub fn check_labels(path: &str, labels: &BTreeMap<String, String>, errors: &mut FieldErrors) {
    for (key, value) in labels {
        errors.require(format!("{path}[{key}]"), syntax::qualified_name(key).and(syntax::label_value(value)));
    }
}

pub fn check_annotations(path: &str, annotations: &BTreeMap<String, String>, errors: &mut FieldErrors) {
    for key in annotations.keys() {
        errors.require(path, syntax::qualified_name(&key.to_lowercase()));
    }
}

const OPERATORS: [&str; 6] = ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"];

pub fn check_tolerations(path: &str, tolerations: &[Toleration], errors: &mut FieldErrors) {
    for (index, toleration) in tolerations.iter().enumerate() {
        let at = |field: &str| format!("{path}[{index}].{field}");
        let [key, operator, value, effect] =
            [&toleration.key, &toleration.operator, &toleration.value, &toleration.effect]
                .map(|field| field.as_deref().unwrap_or_default());
        if !key.is_empty() {
            errors.require(at("key"), syntax::qualified_name(key));
        }
        match operator {
            "Exists" if !value.is_empty() => {
                errors.refuse(at("value"), format!("{value:?} cannot go with Exists"))
            }
            "" | "Equal" if key.is_empty() => {
                errors.refuse(at("operator"), "must be Exists when there is no key")
            }
            "" => {}
            _ => drop(
                errors.require(at("operator"), syntax::one_of(operator, &["Equal", "Exists", "Lt", "Gt"])),
            ),
        }
        if !effect.is_empty() {
            errors.require(at("effect"), syntax::effect(effect));
        }
        if let Some(seconds) = toleration.toleration_seconds.filter(|_| effect != "NoExecute") {
            errors.refuse(at("tolerationSeconds"), format!("{seconds} needs the effect NoExecute"));
        }
    }
}

fn check_placement(path: &str, spec: &PodSpec, errors: &mut FieldErrors) {
    if let Some(selector) = &spec.node_selector {
        check_labels(&format!("{path}.nodeSelector"), selector, errors);
    }
    check_tolerations(
        &format!("{path}.tolerations"),
        spec.tolerations.as_deref().unwrap_or_default(),
        errors,
    );
    let required = spec.affinity.as_ref().and_then(|affinity| {
        affinity.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
    });
    let at = format!("{path}.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution");
    let terms = required.iter().flat_map(|selector| &selector.node_selector_terms);
    for (path, term) in entries(format!("{at}.nodeSelectorTerms"), terms) {
        for (path, test) in
            entries(format!("{path}.matchExpressions"), term.match_expressions.iter().flatten())
        {
            errors.require(format!("{path}.operator"), syntax::one_of(&test.operator, &OPERATORS));
        }
    }
}

fn check_containers(path: &str, spec: &PodSpec, errors: &mut FieldErrors) {
    if spec.containers.is_empty() {
        errors.refuse(format!("{path}.containers"), "there must be at least one");
    }
    let mut volumes = BTreeSet::new();
    for (index, volume) in spec.volumes.iter().flatten().enumerate() {
        errors.require(format!("{path}.volumes[{index}].name"), unique_name(&volume.name, &mut volumes));
    }
    let mut names = BTreeSet::new();
    let init = entries(format!("{path}.initContainers"), spec.init_containers.iter().flatten());
    for (path, container) in init.chain(entries(format!("{path}.containers"), &spec.containers)) {
        errors.require(format!("{path}.name"), unique_name(&container.name, &mut names));
        check_container(&path, container, errors);
    }
}

fn unique_name<'a>(name: &'a str, taken: &mut BTreeSet<&'a str>) -> Result<(), String> {
    if taken.insert(name) { syntax::dns_label(name) } else { Err(format!("{name:?} is used twice")) }
}

fn check_container(path: &str, container: &Container, errors: &mut FieldErrors) {
    match container.image.as_deref().unwrap_or_default() {
        "" => errors.refuse(format!("{path}.image"), "is required"),
        image if image.trim() != image => {
            errors.refuse(format!("{path}.image"), format!("{image:?} has spaces around it"))
        }
        _ => {}
    }
    if let Some(policy) = container.image_pull_policy.as_deref().filter(|policy| !policy.is_empty()) {
        errors.require(
            format!("{path}.imagePullPolicy"),
            syntax::one_of(policy, &["Always", "IfNotPresent", "Never"]),
        );
    }
    for (path, port) in entries(format!("{path}.ports"), container.ports.iter().flatten()) {
        errors.require(format!("{path}.containerPort"), syntax::within(port.container_port, 1, 65_535));
    }
    let variables = container.env.iter().flatten().map(|variable| &variable.name).enumerate();
    for (index, name) in variables.filter(|(_, name)| !is_variable_name(name)) {
        errors.refuse(format!("{path}.env[{index}].name"), format!("{name:?} cannot name a variable"));
    }
}

pub fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && !name.contains('=')
}

/// Only a warning, because another admission webhook may add the volume.
pub fn check_mounts(path: &str, template: &Value, errors: &mut FieldErrors) {
    let items = |list| Value::as_array(list).into_iter().flatten();
    let volumes: BTreeSet<_> =
        items(&template["spec"]["volumes"]).filter_map(|volume| volume["name"].as_str()).collect();
    for (index, container) in items(&template["spec"]["containers"]).enumerate() {
        for (at, mount) in items(&container["volumeMounts"]).enumerate() {
            if let Some(name) = mount["name"].as_str().filter(|name| !volumes.contains(name)) {
                let path = join(path, format!("spec.containers[{index}].volumeMounts[{at}].name"));
                errors.warn(path, format!("the pod has no volume {name:?}, so Kubernetes will refuse it"));
            }
        }
    }
}
