//! AppWrappers, and the objects inside them.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::{DeploymentSpec, StatefulSetSpec};
use k8s_openapi::api::batch::v1::JobSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};

use super::pod::{self, Use};
use super::{Findings, JobKind, pytorchjob, syntax};
use crate::api::appwrapper::{AppWrapperSpec, Component};
use crate::api::config::Config;
use crate::api::kueue::ADMISSION_GATED_BY;
use crate::jobs::component::{self, Located};
use crate::translate;

const MAX_COMPONENTS: usize = 64;
const MAX_POD_SETS: usize = 8;

pub fn check(wrapper: &Value, config: &Config, findings: &mut Findings) {
    // Its pods carry its name as a label.
    findings.require("metadata.name", syntax::label_value(&syntax::name_of(wrapper)));
    let Some(AppWrapperSpec { components, .. }) = findings.read("spec", &wrapper["spec"]) else { return };
    if !(1..=MAX_COMPONENTS).contains(&components.len()) {
        return findings.refuse(
            "spec.components",
            format!("there are {}; 1 to {MAX_COMPONENTS} are allowed", components.len()),
        );
    }

    let (mut all_sets, mut identities) = (Some(Vec::new()), BTreeSet::new());
    for (index, component) in components.iter().enumerate() {
        let path = format!("spec.components[{index}]");
        let object = &wrapper["spec"]["components"][index]["template"];
        if let Some(name) = object["metadata"]["name"].as_str()
            && !identities.insert((group_and_kind(object), name))
        {
            findings.refuse(
                format!("{path}.template.metadata.name"),
                format!("an earlier component is also {name:?}"),
            );
        }
        check_identity(
            &format!("{path}.template"),
            object,
            &wrapper["metadata"]["namespace"],
            config,
            findings,
        );
        let sets = check_component(&path, component, object, findings);
        all_sets = all_sets.zip(sets).map(|(all, sets)| [all, sets].concat());
    }

    let Some(sets) = all_sets else { return };
    // The AppWrapper controller does not count a RayJob's submitter, so jobs written for it may be one over.
    let count = sets.iter().filter(|set| !set.path.ends_with(".submitterPodTemplate")).count();
    if sets.is_empty() {
        findings.refuse(
            "spec.components",
            "they hold no pod set; declare podSets for a kind that muster does not know",
        );
    } else if count > MAX_POD_SETS {
        findings
            .refuse("spec.components", format!("they hold {count} pod sets, and {MAX_POD_SETS} is the most"));
    }
    super::check_size("spec.components", sets.iter().map(|set| i64::from(set.replicas)).sum(), findings);
}

fn group_and_kind(object: &Value) -> (&str, &str) {
    let [api_version, kind] = ["apiVersion", "kind"].map(|field| object[field].as_str().unwrap_or_default());
    (api_version.split_once('/').map_or("", |(group, _)| group), kind)
}

fn check_identity(path: &str, object: &Value, namespace: &Value, config: &Config, findings: &mut Findings) {
    for field in ["apiVersion", "kind"] {
        if object[field].as_str().is_none_or(str::is_empty) {
            return findings.refuse(format!("{path}.{field}"), "is required");
        }
    }
    let (group, kind) = group_and_kind(object);
    let (qualified, allowed) = (format!("{kind}.{group}"), &config.appwrapper.wrappable_kinds);
    let qualified = qualified.trim_end_matches('.');
    if !config.appwrapper.user_rbac_admission_check
        && !allowed.iter().any(|listed| listed.eq_ignore_ascii_case(qualified))
    {
        let problem =
            format!("{qualified} may not be wrapped in this cluster; these may: {}", allowed.join(", "));
        findings.refuse(format!("{path}.kind"), problem);
    }

    let path = format!("{path}.metadata");
    let name = syntax::name_of(object);
    if name.is_empty() {
        return findings.refuse(
            format!("{path}.name"),
            format!("is required, or else generateName; it is {}", object["metadata"]["name"]),
        );
    }
    let rule: fn(&str) -> Result<(), String> = match (group, kind) {
        ("", "Service") => syntax::service_name,
        ("apps", "StatefulSet") => syntax::dns_label,
        ("batch", "Job") => |name| syntax::object_name(name).and(syntax::label_value(name)),
        ("rbac.authorization.k8s.io", _) | ("kubeflow.org", "PyTorchJob") => |_| Ok(()),
        _ => syntax::object_name,
    };
    findings.require(format!("{path}.name"), rule(&name));
    let Some(metadata) = findings.read::<ObjectMeta>(&path, &object["metadata"]) else { return };
    if let Some(other) = metadata.namespace.filter(|other| !other.is_empty() && namespace != other.as_str()) {
        findings.refuse(
            format!("{path}.namespace"),
            format!("{other:?} is not the AppWrapper's namespace, {namespace}"),
        );
    }
    if metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true)) {
        findings.refuse(
            format!("{path}.ownerReferences"),
            "a component's controller is its AppWrapper; remove this one",
        );
    }
    if metadata.annotations.is_some_and(|all| all.contains_key(ADMISSION_GATED_BY)) {
        findings.warn(
            format!("{path}.annotations"),
            format!("{ADMISSION_GATED_BY} counts only on the AppWrapper"),
        );
    }
    if kind != "Pod" {
        pod::check_labels(&format!("{path}.labels"), &metadata.labels.unwrap_or_default(), findings);
    }
}

/// Its pod sets, if they can be told.
fn check_component(
    path: &str,
    component: &Component,
    object: &Value,
    findings: &mut Findings,
) -> Option<Vec<Located>> {
    if !component.annotations.is_empty() {
        findings.not_acted_on(format!("{path}.annotations"));
    }
    let (group, kind) = group_and_kind(object);
    let role = JobKind::of(group, kind);
    let object_path = format!("{path}.template");
    match role {
        Some(JobKind::PyTorch) => pytorchjob::check(&object_path, object, findings),
        Some(JobKind::Batch | JobKind::Unqueued) => check_built_in(&object_path, object, findings),
        _ => {}
    }

    let sets =
        component::pod_sets(component).map_err(|why| findings.refuse_as(format!("{path}.{why}"))).ok()?;
    let is_known = role.is_some() || (group, kind) == ("", "Pod");
    for set in &sets {
        let (path, template) = (format!("{path}.{}", set.path), object.pointer(&set.pointer)?);
        pod::check_schedulable(&path, template, findings);
        if role != Some(JobKind::PyTorch) {
            pod::check(&path, template, if is_known { Use::Run } else { Use::Completed }, findings);
        }
        if matches!(kind, "Pod" | "Job" | "Deployment") {
            pod::check_mounts(&path, template, findings);
        }
    }
    Some(sets)
}

/// A Job, a Deployment or a StatefulSet, apart from its pod template.
fn check_built_in(path: &str, object: &Value, findings: &mut Findings) {
    let path = format!("{path}.spec");
    let template = &object["spec"]["template"];
    let mut spec = object["spec"].clone();
    json_patch::merge(&mut spec, &json!({"template": null}));
    let restart_policy = template["spec"]["restartPolicy"].as_str().unwrap_or("Always");
    let restart_path = format!("{path}.template.spec.restartPolicy");
    let selector: Option<LabelSelector> = match object["kind"].as_str() {
        Some("Job") => {
            findings.read_noting_unknown::<JobSpec>(&path, &spec);
            findings.require(restart_path, syntax::one_of(restart_policy, &["Never", "OnFailure"]));
            return;
        }
        Some("Deployment") => {
            findings.read_noting_unknown::<DeploymentSpec>(&path, &spec).map(|spec| spec.selector)
        }
        _ => findings.read_noting_unknown::<StatefulSetSpec>(&path, &spec).map(|spec| spec.selector),
    };
    findings.require(restart_path, syntax::one_of(restart_policy, &["Always"]));

    let path = format!("{path}.selector");
    let Some(selector) =
        selector.and_then(|selector| findings.require(&path, translate::selector(&selector)))
    else {
        return;
    };
    let labels = Deserialize::deserialize(&template["metadata"]["labels"]).unwrap_or_default();
    if selector.0.is_empty() || !selector.matches(&labels) {
        findings.refuse(path, format!("{} does not select the pod template's labels", spec["selector"]));
    }
}

pub fn check_update(wrapper: &Value, old: &Value, findings: &mut Findings) {
    findings.immutable("spec.managedBy", wrapper, old, "");
    let [now, then] = [wrapper, old]
        .map(|object| AppWrapperSpec::deserialize(&object["spec"]).unwrap_or_default().components);
    if now.len() != then.len() {
        return findings.refuse(
            "spec.components",
            format!("their number cannot be changed: it is {}, not {}", then.len(), now.len()),
        );
    }
    for (index, (now, then)) in now.iter().zip(&then).enumerate() {
        let path = format!("spec.components[{index}]");
        if let Some(change) = first_change(&now.template.value(), &then.template.value()) {
            findings.refuse_as(format!("{path}.template{change}; submit a new AppWrapper"));
        }
        let [now, then] = [now, then].map(|component| {
            let sets = component.pod_sets.iter();
            sets.map(|set| json!({"path": set.path, "replicas": set.replicas.unwrap_or(1)}))
                .collect::<Value>()
        });
        if let Some(change) = first_change(&now, &then) {
            findings.refuse_as(format!("{path}.podSets{change}"));
        }
    }
}

/// The rest of the path to the first difference, and what it is. A `null` is as good as no field.
fn first_change(now: &Value, then: &Value) -> Option<String> {
    match (now, then) {
        (Value::Object(new), Value::Object(old)) => {
            let added = new.keys().filter(|key| !old.contains_key(*key));
            old.keys()
                .chain(added)
                .find_map(|key| Some(format!(".{key}{}", first_change(&now[key], &then[key])?)))
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => (0..new.len())
            .find_map(|index| Some(format!("[{index}]{}", first_change(&new[index], &old[index])?))),
        _ => (now != then).then(|| {
            format!(": cannot be changed: it is {:.80}, not {:.80}", then.to_string(), now.to_string())
        }),
    }
}
