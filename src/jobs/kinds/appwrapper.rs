//! An AppWrapper as a queued job. Its pod sets are its components', its admission goes into
//! `podSetInfos`, and its templates never change.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::field::{number, text};
use super::report::holding;
use super::{Adapter, Context, KindInfo, Origin, Outcome, PodSetSpec, Report, Traits};
use crate::api::appwrapper::{self as api, AppWrapperSpec, Component};
use crate::api::config::Config;
use crate::api::kueue::{ADMISSION_GATED_BY, Workload};
use crate::api::names;
use crate::api::write::Kind;
use crate::jobs::component::{self, Located};
use crate::jobs::draft::PodSetDraft;
use crate::jobs::job::{self, Object};
use crate::jobs::references::{self, Reference};
use crate::jobs::{Job, Start, items, kinds, topology};
use crate::model::Labels;
use crate::validation::pod::{self, Use};
use crate::validation::{FieldErrors, syntax};

const MAX_COMPONENTS: usize = 64;
const MAX_POD_SETS: usize = 8;

pub static INFO: KindInfo = KindInfo {
    short_name: Some("aw"),
    origin: Origin::Muster,
    managed_by: Some(("spec.managedBy", names::WRAPPER_CONTROLLER)),
    pod_label: Some(names::WRAPPER),
    makes_jobs: true,
    ..KindInfo::new("workload.codeflare.dev/v1beta2", "AppWrapper")
};

pub struct AppWrapper;

fn components(job: &Job) -> &[Component] {
    job.typed::<api::AppWrapper>().map_or(&[], |wrapper| &wrapper.spec.components)
}

impl Adapter for AppWrapper {
    fn info(&self) -> &KindInfo {
        &INFO
    }

    fn pod_sets(&self, _: &Value) -> Result<Vec<PodSetSpec>, String> {
        Err("spec.components: each has its own pod sets".into())
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }

    fn report(&self, status: &Value) -> Report {
        let cause = || items(&status["conditions"]).iter().find(|it| it["type"] == "Unhealthy");
        let outcome = match status["phase"].as_str() {
            Some("Succeeded") => {
                Some(Outcome { succeeded: true, message: "The AppWrapper succeeded".into() })
            }
            Some("Failed") => {
                let message = cause().map(|it| text(&it["message"])).filter(|message| !message.is_empty());
                Some(Outcome { succeeded: false, message: message.unwrap_or("The AppWrapper failed".into()) })
            }
            _ => None,
        };
        Report {
            outcome,
            // A failed job that is kept for debugging keeps its quota too.
            is_winding_up: status["phase"] == "Failed" && holding(status, &["ResourcesDeployed"]).is_some(),
            is_running: holding(status, &["PodsReady"]).is_some(),
            retries: number(&status["resettingCount"]).unwrap_or(0),
            ..Report::default()
        }
    }

    fn validate(&self, _: &str, object: &Value, context: Context, errors: &mut FieldErrors) {
        if let Context::Submitted { config, .. } = context {
            check(object, config, errors);
        }
    }

    fn validate_update(&self, object: &Value, old: &Value, errors: &mut FieldErrors) {
        check_update(object, old, errors);
    }

    fn references(&self, object: &Value) -> Vec<Reference> {
        let of_component = |(index, component): (usize, &Value)| {
            let own = kinds::of(&Kind::of_object(&component["template"])).references(&component["template"]);
            own.into_iter().map(move |it| Reference { holder: format!("/spec/components/{index}"), ..it })
        };
        items(&object["spec"]["components"]).iter().enumerate().flat_map(of_component).collect()
    }

    fn mirror(&self, _: &Value, copy: Option<Value>) -> Value {
        copy.unwrap_or_else(|| json!({"phase": "Suspended"}))
    }

    /// Kueue keeps few of its fields, and gives those the API server's defaults.
    fn as_kueue_records(&self, container: Value) -> Value {
        let name = container["image"].as_str().unwrap_or_default().rsplit('/').next().unwrap_or_default();
        let is_latest =
            !name.contains(':') || name.split('@').next().is_some_and(|it| it.ends_with(":latest"));
        let mut kept = json!({
            "imagePullPolicy": if is_latest { "Always" } else { "IfNotPresent" },
            "terminationMessagePath": "/dev/termination-log",
            "terminationMessagePolicy": "File",
        });
        let defaulted = ["imagePullPolicy", "terminationMessagePath", "terminationMessagePolicy"];
        for key in defaulted.into_iter().chain(["name", "image", "command", "args", "securityContext"]) {
            container
                .get(key)
                .filter(|it| !it.is_null() && *it != "")
                .into_iter()
                .for_each(|it| kept[key] = it.clone());
        }
        for key in ["requests", "limits"] {
            container["resources"].get(key).into_iter().for_each(|it| kept["resources"][key] = it.clone());
        }
        kept
    }

    fn parse(&self, text: &str) -> serde_json::Result<Box<dyn Object>> {
        job::parse::<api::AppWrapper>(text)
    }

    fn drafts(&self, job: &Job, config: &Config) -> Result<Vec<PodSetDraft>, String> {
        let mut drafts = Vec::new();
        for (index, each) in components(job).iter().enumerate() {
            let within = |why: String| format!("spec.components[{index}].{why}");
            let object = component::object(each);
            for set in component::locate(&each.pod_sets, &object).map_err(within)? {
                let mut template = object.pointer(&set.pointer).cloned().unwrap_or_default();
                component::prepare(&mut template, job.name(), config);
                if let Some(spec) = &set.spec {
                    PodSetDraft::anticipate(
                        &mut template,
                        kinds::of(&Kind::of_object(&object)),
                        &object,
                        spec,
                        config,
                    );
                }
                let pods_per_job = set.spec.as_ref().and_then(|spec| spec.pods_per_job);
                let topology = topology::request(&set.topology_annotations(&template), pods_per_job);
                let draft = PodSetDraft {
                    name: pod_set_name(job.name(), drafts.len()),
                    count: set.replicas,
                    min_count: None,
                    topology: topology.map_err(|why| within(format!("{}: {why}", set.path)))?,
                    template,
                };
                drafts.push(draft.with_bounds(
                    job,
                    &object,
                    set.spec.as_ref().map_or("", |it| &it.name),
                    config,
                ));
            }
        }
        Ok(drafts)
    }

    fn node_selectors(&self, job: &Job) -> Vec<(String, Labels)> {
        let infos = components(job).iter().flat_map(|each| &each.pod_set_infos).enumerate();
        infos.map(|(at, info)| (pod_set_name(job.name(), at), info.node_selector.clone())).collect()
    }

    fn start(&self, job: &Job, starts: &[Start], _: &Workload) -> Result<Value, String> {
        let mut components = components(job).to_vec();
        let mut infos = starts.iter().map(|start| start.info.clone());
        let mut needed = 0;
        for each in &mut components {
            let sets = component::pod_sets(each)?.len();
            each.pod_set_infos = infos.by_ref().take(sets).collect();
            needed += sets;
        }
        if needed != starts.len() {
            return Err(format!("it has {needed} pod sets, but {} were admitted", starts.len()));
        }
        Ok(json!({"spec": {"suspend": false, "components": components}}))
    }

    fn stop(&self, job: &Job, _: &Workload) -> Option<Value> {
        if components(job).iter().all(|each| each.pod_set_infos.is_empty()) {
            return (!job.is_suspended()).then(|| json!({"spec": {"suspend": true}}));
        }
        let bare = components(job).iter().map(|each| Component { pod_set_infos: Vec::new(), ..each.clone() });
        Some(json!({"spec": {"suspend": true, "components": bare.collect::<Vec<_>>()}}))
    }
}

/// `NAME-INDEX`, made into a DNS label if it is not one.
fn pod_set_name(wrapper: &str, index: usize) -> String {
    let suffix = format!("-{index}");
    wrapper.replace('.', "-").chars().take(63 - suffix.len()).chain(suffix.chars()).collect()
}

fn check(wrapper: &Value, config: &Config, errors: &mut FieldErrors) {
    // Its pods carry its name as a label.
    errors.require("metadata.name", syntax::label_value(&syntax::name_of(wrapper)));
    let Some(AppWrapperSpec { components, .. }) = errors.read("spec", &wrapper["spec"]) else { return };
    if !(1..=MAX_COMPONENTS).contains(&components.len()) {
        return errors.refuse(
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
            errors.refuse(
                format!("{path}.template.metadata.name"),
                format!("an earlier component is also {name:?}"),
            );
        }
        check_identity(
            &format!("{path}.template"),
            object,
            &wrapper["metadata"]["namespace"],
            config,
            errors,
        );
        let sets = check_component(&path, component, object, errors);
        all_sets = all_sets.zip(sets).map(|(all, sets)| [all, sets].concat());
    }

    let Some(sets) = all_sets else { return };
    // The AppWrapper controller does not count a RayJob's submitter, so jobs written for it may be one over.
    let count = sets.iter().filter(|set| !set.spec.as_ref().is_some_and(|spec| spec.optional)).count();
    if sets.is_empty() {
        errors.refuse(
            "spec.components",
            "they hold no pod set; declare podSets for a kind that muster does not know",
        );
    } else if count > MAX_POD_SETS {
        errors
            .refuse("spec.components", format!("they hold {count} pod sets, and {MAX_POD_SETS} is the most"));
    }
    pod::check_count("spec.components", sets.iter().map(|set| i64::from(set.replicas)).sum(), errors);
}

fn group_and_kind(object: &Value) -> (&str, &str) {
    let [api_version, kind] = ["apiVersion", "kind"].map(|field| object[field].as_str().unwrap_or_default());
    (api_version.split_once('/').map_or("", |(group, _)| group), kind)
}

fn check_identity(path: &str, object: &Value, namespace: &Value, config: &Config, errors: &mut FieldErrors) {
    for field in ["apiVersion", "kind"] {
        if object[field].as_str().is_none_or(str::is_empty) {
            return errors.refuse(format!("{path}.{field}"), "is required");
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
        errors.refuse(format!("{path}.kind"), problem);
    }

    let path = format!("{path}.metadata");
    let name = syntax::name_of(object);
    if name.is_empty() {
        return errors.refuse(
            format!("{path}.name"),
            format!("is required, or else generateName; it is {}", object["metadata"]["name"]),
        );
    }
    let rule: fn(&str) -> Result<(), String> = match (group, kind) {
        ("", "Service") => syntax::service_name,
        ("rbac.authorization.k8s.io", _) => |_| Ok(()),
        _ => syntax::object_name,
    };
    errors.require(format!("{path}.name"), rule(&name));
    let Some(metadata) = errors.read::<ObjectMeta>(&path, &object["metadata"]) else { return };
    if let Some(other) = metadata.namespace.filter(|other| !other.is_empty() && namespace != other.as_str()) {
        errors.refuse(
            format!("{path}.namespace"),
            format!("{other:?} is not the AppWrapper's namespace, {namespace}"),
        );
    }
    if metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true)) {
        errors.refuse(
            format!("{path}.ownerReferences"),
            "a component's controller is its AppWrapper; remove this one",
        );
    }
    if metadata.annotations.is_some_and(|all| all.contains_key(ADMISSION_GATED_BY)) {
        errors.warn(
            format!("{path}.annotations"),
            format!("{ADMISSION_GATED_BY} counts only on the AppWrapper"),
        );
    }
    // A Pod's are checked with the rest of it.
    if !object["spec"]["containers"].is_array() {
        pod::check_labels(&format!("{path}.labels"), &metadata.labels.unwrap_or_default(), errors);
    }
}

/// Its pod sets, if they can be told.
fn check_component(
    path: &str,
    component: &Component,
    object: &Value,
    errors: &mut FieldErrors,
) -> Option<Vec<Located>> {
    if component.annotations.keys().any(|key| key != references::COPY) {
        errors.not_acted_on(format!("{path}.annotations"));
    }
    let adapter = kinds::known(&Kind::of_object(object));
    if let Some(adapter) = adapter {
        adapter.validate(&format!("{path}.template"), object, Context::Component, errors);
        if !adapter.references(object).is_empty() {
            return None;
        }
    }
    let sets = component::locate(&component.pod_sets, object);
    let sets = sets.map_err(|why| errors.refuse_as(format!("{path}.{why}"))).ok()?;
    for set in &sets {
        let (path, template) = (format!("{path}.{}", set.path), object.pointer(&set.pointer)?);
        pod::check_schedulable(&path, template, errors);
        pod::check(&path, template, if adapter.is_some() { Use::Run } else { Use::Completed }, errors);
    }
    Some(sets)
}

fn check_update(wrapper: &Value, old: &Value, errors: &mut FieldErrors) {
    errors.immutable("spec.managedBy", wrapper, old, "");
    let [now, then] = [wrapper, old]
        .map(|object| AppWrapperSpec::deserialize(&object["spec"]).unwrap_or_default().components);
    if now.len() != then.len() {
        return errors.refuse(
            "spec.components",
            format!("their number cannot be changed: it is {}, not {}", then.len(), now.len()),
        );
    }
    for (index, (now, then)) in now.iter().zip(&then).enumerate() {
        let path = format!("spec.components[{index}]");
        if let Some(change) = first_change(&now.template.value(), &then.template.value()) {
            errors.refuse_as(format!("{path}.template{change}; submit a new AppWrapper"));
        }
        let [now, then] = [now, then].map(|component| {
            let sets = component.pod_sets.iter();
            sets.map(|set| json!({"path": set.path, "replicas": set.replicas.unwrap_or(1)}))
                .collect::<Value>()
        });
        if let Some(change) = first_change(&now, &then) {
            errors.refuse_as(format!("{path}.podSets{change}"));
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
