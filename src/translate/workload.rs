//! A Workload's pod sets, as the engine needs them.

use std::sync::Arc;

use serde::Deserialize;

use super::environment::Environment;
use super::template::Template;
use super::{constraints, count, quantity, requests};
use crate::api::config::Config;
use crate::api::kueue::{self, PodSetTopologyRequest, Workload};
use crate::api::names;
use crate::model::{Amount, Level, Name, PODS, PodSet, Resources, Shape, Span, TopologyRequest};

/// The error says why the workload's pods could not be made as things stand. It can also befall a
/// running workload, when a LimitRange or a RuntimeClass changes under it.
pub fn pod_sets(
    workload: &Workload,
    environment: &Environment,
    config: &Config,
) -> Result<Vec<PodSet>, String> {
    let namespace = workload.metadata.namespace.as_deref().unwrap_or_default();
    let declared = &workload.spec.pod_sets;
    let within = |set: &kueue::PodSet, why: String| format!("In pod set {}, {why}", set.name);

    let mut gang = Vec::new();
    for set in declared {
        let mut template = Template::parse(set.template.text()).map_err(|why| within(set, why))?;
        template.spec.admit(namespace, environment).map_err(|why| within(set, why))?;
        template.metadata.0.labels.0.insert(names::POD_SET.into(), set.name.clone());
        gang.push((Name::from(set.name.as_str()), template));
    }
    let mut shapes = Vec::new();
    for (set, (_, template)) in declared.iter().zip(&gang) {
        let shape = constraints::shape(template, &gang, namespace, environment).and_then(|shape| {
            Ok(Shape { charge: charge(&chargeable(template), config)?, topology: topology(set)?, ..shape })
        });
        shapes.push(shape.map_err(|why| within(set, why))?);
    }
    make_mutual(&mut shapes, &gang);

    let reclaimable = workload.status.iter().flat_map(|status| &status.reclaimable_pods);
    let pod_set = |((set, (name, _)), shape): ((&kueue::PodSet, (Name, Template)), Shape)| {
        let done = reclaimable.clone().find(|pods| pods.name == set.name).map_or(0, |pods| count(pods.count));
        let needed = count(set.count).saturating_sub(done);
        let min_count = set.min_count.map(|fewest| count(fewest).max(1)).filter(|fewest| *fewest < needed);
        PodSet { name, count: needed, min_count, shape: Arc::new(shape) }
    };
    Ok(declared.iter().zip(gang).zip(shapes).map(pod_set).collect())
}

/// The longest termination grace of its pods.
pub fn stop_grace(workload: &Workload) -> Span {
    #[derive(Deserialize)]
    struct Template {
        spec: Spec,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Spec {
        termination_grace_period_seconds: Option<i64>,
    }
    let grace =
        |set: &kueue::PodSet| set.template.parse::<Template>().ok()?.spec.termination_grace_period_seconds;
    let longest = workload.spec.pod_sets.iter().map(|set| grace(set).unwrap_or(30)).max();
    Span::seconds(longest.unwrap_or(0).clamp(0, i32::MAX.into()))
}

/// kube-scheduler keeps two pods apart if either asks for it.
fn make_mutual(shapes: &mut [Shape], gang: &constraints::Gang) {
    let asked: Vec<Vec<Name>> =
        shapes.iter_mut().map(|shape| std::mem::take(&mut shape.apart_from)).collect();
    for (one, shape) in shapes.iter_mut().enumerate() {
        let is_apart =
            |other: &usize| asked[one].contains(&gang[*other].0) || asked[*other].contains(&gang[one].0);
        shape.apart_from = (0..gang.len()).filter(is_apart).map(|other| gang[other].0.clone()).collect();
    }
}

/// The init container that muster adds to workers takes room but no quota, as under Kueue. Otherwise a
/// queue that covers only GPUs could run no job with workers.
fn chargeable(template: &Template) -> Resources {
    let is_small = |(resource, amount): (&Name, Amount)| match &**resource {
        "cpu" => amount <= Amount::from_millis(50),
        "memory" => amount <= Amount::from_units(10 << 20),
        _ => false,
    };
    let mut spec = template.spec.clone();
    spec.init_containers.0.retain(|container| {
        &*container.name != names::INIT_CONTAINER
            || container.is_sidecar()
            || !container.resources.requests.iter().all(is_small)
    });
    spec.requests()
}

/// The quota that one pod takes.
fn charge(requests: &Resources, config: &Config) -> Result<Resources, String> {
    let excluded = |resource: &str| config.excluded_resource_prefixes.iter().any(|p| resource.starts_with(p));
    let mut charged: Vec<(Name, _)> = Vec::new();
    for (resource, mut amount) in requests.iter().filter(|(resource, _)| !excluded(resource)) {
        if &**resource == PODS {
            return Err("a container requests `pods`, which only queues and nodes count".into());
        }
        let rule = config.transformations.iter().find(|rule| *rule.input == **resource);
        if rule.is_none_or(|rule| !rule.replace) {
            charged.push((resource.clone(), amount));
        }
        let Some(rule) = rule else { continue };
        if let Some(factor) = requests.iter().find(|(name, _)| rule.multiply_by.as_deref() == Some(&***name))
        {
            amount = quantity::product(amount, factor.1);
        }
        let outputs = quantity::parse_all(&rule.outputs)?;
        charged
            .extend(outputs.iter().map(|(output, each)| (output.clone(), quantity::product(amount, each))));
    }
    Ok(requests::rounded(charged.into_iter().collect()))
}

fn topology(set: &kueue::PodSet) -> Result<TopologyRequest, String> {
    let Some(request) = &set.topology_request else {
        return Ok(TopologyRequest::default());
    };
    let level = match (&request.required, &request.preferred) {
        (Some(label), _) => Level::Required(label.clone()),
        (None, Some(label)) => Level::Preferred(label.clone()),
        (None, None) => Level::Unconstrained,
    };
    Ok(TopologyRequest {
        level,
        group: request.pod_set_group_name.as_deref().map(Name::from),
        slices: slices(request)?,
    })
}

fn slices(request: &PodSetTopologyRequest) -> Result<Vec<(String, u32)>, String> {
    let single = request.pod_set_slice_required_topology.iter();
    let layers = request.podset_slice_required_topology_constraints.iter();
    let mut slices: Vec<_> = layers.map(|layer| (layer.topology.clone(), count(layer.size))).collect();
    if slices.is_empty() {
        slices.extend(single.map(|level| (level.clone(), request.pod_set_slice_size.map_or(0, count))));
    }
    match slices.iter().find(|(_, size)| *size == 0) {
        Some((level, _)) => Err(format!("the slices within {level} need a size of at least 1")),
        None => Ok(slices),
    }
}

#[cfg(test)]
mod tests;
