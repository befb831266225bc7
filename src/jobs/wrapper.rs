//! An AppWrapper as a queued job. Admission goes into `podSetInfos`, and templates never change.

use serde_json::{Value, json};

use super::draft::PodSetDraft;
use super::{Job, Outcome, Start, component, infer, pytorch, topology};
use crate::api::appwrapper::{AppWrapper, Component, Phase};
use crate::api::conditions;
use crate::api::config::Config;

pub fn set_drafts(wrapper: &AppWrapper, config: &Config) -> Result<Vec<PodSetDraft>, String> {
    let mut set_drafts = Vec::new();
    for (index, each) in wrapper.spec.components.iter().enumerate() {
        let within = |why: String| format!("spec.components[{index}].{why}");
        let object = each.template.value();
        for set in component::locate(each, &object).map_err(within)? {
            let mut template = object.pointer(&set.pointer).cloned().unwrap_or_default();
            component::prepare(&mut template, wrapper, config);
            if let Some(inferred) = &set.inferred {
                infer::anticipate(&mut template, &object, inferred);
            }
            if infer::identity(&object) == ("kubeflow.org", "PyTorchJob") {
                let has_master = object["spec"]["pytorchReplicaSpecs"][pytorch::MASTER].is_object();
                pytorch::anticipate(
                    &mut template,
                    has_master && set.path.ends_with(".Worker.template"),
                    config,
                );
            }
            let pods_per_job = set.inferred.as_ref().and_then(|inferred| inferred.pods_per_job);
            let topology = topology::request(&set.topology_annotations(&template), pods_per_job);
            set_drafts.push(PodSetDraft {
                name: pod_set_name(Job::AppWrapper(wrapper).name(), set_drafts.len()),
                count: set.replicas,
                min_count: None,
                topology: topology.map_err(|why| within(format!("{}: {why}", set.path)))?,
                template,
            });
        }
    }
    Ok(set_drafts)
}

/// `NAME-INDEX`, made into a DNS label if it is not one.
fn pod_set_name(wrapper: &str, index: usize) -> String {
    let suffix = format!("-{index}");
    wrapper.replace('.', "-").chars().take(63 - suffix.len()).chain(suffix.chars()).collect()
}

pub fn outcome(wrapper: &AppWrapper) -> Option<Outcome> {
    let conditions = wrapper.conditions();
    match wrapper.phase()? {
        Phase::Succeeded => Some(Outcome { succeeded: true, message: "The AppWrapper succeeded".into() }),
        // A failed job that is kept for debugging keeps its quota too.
        Phase::Failed if !conditions::holds(conditions, "ResourcesDeployed") => {
            let cause = conditions::find(conditions, "Unhealthy").filter(|cause| !cause.message.is_empty());
            let message = cause.map_or("The AppWrapper failed".into(), |cause| cause.message.clone());
            Some(Outcome { succeeded: false, message })
        }
        _ => None,
    }
}

pub fn start(wrapper: &AppWrapper, starts: &[Start]) -> Result<Value, String> {
    let mut components = wrapper.spec.components.clone();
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

pub fn stop(wrapper: &AppWrapper) -> Option<Value> {
    let components = &wrapper.spec.components;
    if components.iter().all(|each| each.pod_set_infos.is_empty()) {
        return (wrapper.spec.suspend != Some(true)).then(|| json!({"spec": {"suspend": true}}));
    }
    let bare = components.iter().map(|each| Component { pod_set_infos: Vec::new(), ..each.clone() });
    Some(json!({"spec": {"suspend": true, "components": bare.collect::<Vec<_>>()}}))
}
