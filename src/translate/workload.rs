//! A Workload's pod sets, as the scheduler needs them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::constraints::{inter_pod, volumes};
use super::devices::{self, Asked};
use super::environment::{Components, Environment, Surroundings};
pub use super::pod_loss::stop_grace;
use super::template::Template;
use super::{constraints, count, quantity, requests};
use crate::api::config::Config;
use crate::api::kueue::{self, PodSetTopologyRequest, Workload};
use crate::api::{Json, names};
use crate::model::{Amount, Level, Name, PODS, PodSet, Resources, Shape, TopologyRequest};

const ELSEWHERE: &str = "its pods run in another cluster";

/// The error says why the workload's pods could not be made as things stand. It can also befall a
/// running workload, when a LimitRange or a RuntimeClass changes under it.
pub fn pod_sets(
    workload: &Workload,
    environment: &Environment,
    config: &Config,
) -> Result<Vec<PodSet>, String> {
    pod_sets_with(workload, &|_, _| None, environment, config)
}

/// The same for the Workload of a job that may make some of its claims itself.
pub fn pod_sets_with(
    workload: &Workload,
    component: Components,
    environment: &Environment,
    config: &Config,
) -> Result<Vec<PodSet>, String> {
    let namespace = workload.metadata.namespace.as_deref().unwrap_or_default();
    let declared = &workload.spec.pod_sets;
    let within = |set: &kueue::PodSet, why: String| format!("In pod set {}, {why}", set.name);

    let mut gang = Vec::new();
    for set in declared {
        let quota_part = workload.is_dispatched().then(|| quota_part(&set.template, environment));
        let text = quota_part.as_ref().unwrap_or(&set.template).text();
        let mut template = Template::parse(text).map_err(|why| within(set, why))?;
        template.spec.admit(namespace, environment).map_err(|why| within(set, why))?;
        template.metadata.0.labels.0.insert(names::POD_SET.into(), set.name.clone());
        gang.push(template);
    }
    let name = workload.metadata.name.as_deref().unwrap_or_default();
    let own_class = workload.spec.priority_class_ref.as_ref().filter(|class| !class.is_workload_class());
    let own_class = own_class.and_then(|class| environment.priority_class(&class.name));
    let class_never_preempts = own_class.is_some_and(|it| it.preemption_policy.as_deref() == Some("Never"));
    let around = Surroundings { namespace, component, environment, config };
    let reclaimable = workload.status.iter().flat_map(|status| &status.reclaimable_pods);
    let owners = workload.metadata.owner_references.iter().flatten();
    let pods: Vec<_> = owners.filter(|it| it.kind == "Pod").map(|it| it.name.as_str()).collect();
    let mut wanted = volumes::Wanted::new();
    let mut pod_set = |set: &kueue::PodSet, template: &Template| -> Result<PodSet, String> {
        let done = reclaimable.clone().find(|pods| pods.name == set.name).map_or(0, |pods| count(pods.count));
        let needed = count(set.count).saturating_sub(done);
        let min_count = set.min_count.map(|fewest| count(fewest).max(1)).filter(|fewest| *fewest < needed);
        // Its cluster may admit it with any number of pods.
        let min_count = min_count.filter(|_| !workload.is_dispatched());
        let pods = volumes::Pods { count: needed, fewest: min_count.unwrap_or(needed), names: &pods };
        let mut shape = constraints::shape(&template.spec, environment)?;
        let mut identity = inter_pod::of_template(template, &gang, (namespace, name), &shape.affinity)?;
        let awaited_volume =
            volumes::add(&template.spec, &around, (pods, &mut wanted), &mut shape, &mut identity).err();
        let Asked { needs, chargeable, awaits } =
            devices::asked(&template.spec, chargeable(template), &around);
        // Pods may hold devices from an earlier version of a template that now asks for none.
        let has_devices =
            !needs.requests.is_empty() || (awaits.is_none() && !template.spec.resource_claims.is_empty());
        let charge = charge(&chargeable, config)?;
        let mut shape = Shape {
            is_gated: workload.has_closed_gate(),
            zero_requests: zero_requests(template, &charge, config),
            charge,
            never_preempts: class_never_preempts || shape.never_preempts || workload.is_hopeless(),
            devices: has_devices.then(|| needs.into()),
            awaits: awaits.or(awaited_volume),
            topology: topology(set)?,
            gpu_type: template.metadata.labels.get(names::GPU_TYPE).cloned(),
            ..shape
        };
        if workload.is_dispatched() {
            (shape.unmodelled, shape.topology) = (Some(ELSEWHERE.into()), TopologyRequest::default());
        }
        Ok(PodSet {
            name: set.name.as_str().into(),
            count: needed,
            min_count,
            shape: Arc::new(shape),
            identity: Some(identity.into()),
        })
    };
    let sets = declared.iter().zip(&gang);
    sets.map(|(set, template)| pod_set(set, template).map_err(|why| within(set, why))).collect()
}

/// A template without what only the cluster that runs its pods need have.
fn quota_part(template: &Json, environment: &Environment) -> Json {
    let mut template = template.value();
    let class = template["spec"]["runtimeClassName"]
        .as_str()
        .filter(|it| environment.runtime_classes.contains_key(*it));
    let patch = serde_json::json!({"spec": {"volumes": null, "runtimeClassName": class}});
    json_patch::merge(&mut template, &patch);
    Json::new(&template)
}

/// Whether its pod sets may change with volumes, devices and their claims.
pub fn has_claims(workload: &Workload) -> bool {
    let names_any = |text: &str| text.contains("\"volumes\"") || text.contains("\"resourceClaims\"");
    workload.spec.pod_sets.iter().any(|set| names_any(set.template.text()))
}

fn is_excluded(resource: &str, config: &Config) -> bool {
    config.excluded_resource_prefixes.iter().any(|prefix| resource.starts_with(prefix))
}

/// What is listed among the requests, and comes to nothing.
fn zero_requests(Template { spec, .. }: &Template, charge: &Resources, config: &Config) -> Vec<Name> {
    let containers = spec.containers.iter().chain(spec.init_containers.iter());
    let listed =
        containers.map(|each| &each.resources).chain([&spec.resources]).flat_map(|all| all.requests.iter());
    let zeros = listed.filter(|(name, amount)| {
        *amount == Amount::ZERO && charge.get(name) == Amount::ZERO && !is_excluded(name, config)
    });
    BTreeSet::from_iter(zeros.map(|(name, _)| name.clone())).into_iter().collect()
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
    let mut charged: Vec<(Name, _)> = Vec::new();
    for (resource, mut amount) in requests.iter().filter(|(resource, _)| !is_excluded(resource, config)) {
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
