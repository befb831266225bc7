//! Where a pod set's pods may run, beyond their requests.
//!
//! A wrong pin is worse than none, so whatever the node model cannot express is named in
//! `Shape::unmodelled`, which makes the pod set quota-only.

pub mod anti_affinity;

use k8s_openapi::api::core::v1::PodAffinityTerm;

use super::environment::Environment;
use super::template::{Spec, Template, Volume};
use super::{matching, requests};
use crate::model::{HOSTNAME, Labels, Name, NodeTerm, Shape, Test};

/// A workload's pod sets, by name.
pub type Gang = [(Name, Template)];

/// The shape of one of `gang`'s pod sets, without its charge and topology. `apart_from` holds only
/// the pod sets that this one names.
pub fn shape(
    own: &Template,
    gang: &Gang,
    namespace: &str,
    environment: &Environment,
) -> Result<Shape, String> {
    let spec = &own.spec;
    let mut shape = Shape {
        requests: spec.requests(),
        node_selector: spec.node_selector.0.clone(),
        tolerations: spec.tolerations.iter().filter_map(matching::toleration).collect(),
        host_ports: requests::host_ports(&spec.containers, &spec.init_containers, *spec.host_network),
        unmodelled: beyond_the_model(spec),
        ..Shape::default()
    };
    let node_affinity = spec.affinity.node_affinity.as_ref();
    if let Some(required) =
        node_affinity.and_then(|a| a.required_during_scheduling_ignored_during_execution.as_ref())
    {
        shape
            .affinity
            .push(matching::node_terms(required).map_err(|why| format!("in the node affinity, {why}"))?);
    }
    for volume in spec.volumes.iter() {
        match reach(volume, namespace, environment) {
            Ok(terms) => shape.affinity.extend(terms),
            Err(why) => shape.unmodelled = shape.unmodelled.or(Some(why)),
        }
    }
    let anti_affinity = spec.affinity.pod_anti_affinity.iter();
    for term in
        anti_affinity.flat_map(|a| a.required_during_scheduling_ignored_during_execution.iter().flatten())
    {
        match kept_apart(term, &own.metadata.labels, gang, namespace) {
            Ok(pod_sets) => shape.apart_from.extend(pod_sets),
            Err(why) => shape.unmodelled = shape.unmodelled.or(Some(why)),
        }
    }
    Ok(shape)
}

fn beyond_the_model(spec: &Spec) -> Option<String> {
    if !matches!(&*spec.scheduler_name, "" | "default-scheduler") {
        return Some(format!("its pods are bound by the scheduler {:?}", &*spec.scheduler_name));
    }
    if !spec.resource_claims.is_empty() {
        return Some("it claims devices through dynamic resource allocation".into());
    }
    let mut spreads = spec.topology_spread_constraints.iter();
    if let Some(spread) = spreads.find(|spread| &*spread.when_unsatisfiable != "ScheduleAnyway") {
        return Some(format!("it has a DoNotSchedule spread constraint over {}", &*spread.topology_key));
    }
    let required =
        spec.affinity.pod_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()?;
    Some(format!("it has a required pod affinity over {}", required.first()?.topology_key))
}

/// The nodes that can mount a volume: `None` for all. The error is why that is not known yet.
fn reach(
    volume: &Volume,
    namespace: &str,
    environment: &Environment,
) -> Result<Option<Vec<NodeTerm>>, String> {
    if volume.ephemeral.is_some() {
        return Err(format!("its volume {:?} is provisioned for each pod", &*volume.name));
    }
    let Some(name) = volume.persistent_volume_claim.as_ref().map(|source| &source.claim_name.0) else {
        return Ok(None);
    };
    // A missing claim is no reason to wait: it may be a component that is made on admission.
    let claim = environment.claims.get(&(namespace.into(), name.clone()));
    let claim = claim.ok_or_else(|| format!("its volume claim {name:?} does not exist yet"))?;
    let bound = claim.spec.volume_name.as_ref().and_then(|volume| environment.volumes.get(volume));
    let bound = bound.ok_or_else(|| format!("its volume claim {name:?} is not bound yet"))?;
    bound.spec.node_affinity.as_ref().and_then(|a| a.required.as_ref()).map(matching::node_terms).transpose()
}

/// The pod sets that an anti-affinity term keeps off the pod's node. The error is what else it asks.
fn kept_apart(
    term: &PodAffinityTerm,
    own: &Labels,
    gang: &Gang,
    namespace: &str,
) -> Result<Vec<Name>, String> {
    let Some(selector) = &term.label_selector else {
        return Ok(Vec::new());
    };
    if term.topology_key != HOSTNAME {
        return Err(format!("it has a required pod anti-affinity over {}", term.topology_key));
    }
    let mut selector = matching::selector(selector)?;
    for key in term.match_label_keys.iter().flatten() {
        selector.0.extend(own.get(key).map(|value| (key.clone(), Test::In(vec![value.clone()]))));
    }
    let matched = gang.iter().filter(|(_, other)| selector.matches(&other.metadata.labels));
    let matched: Vec<Name> = matched.map(|(name, _)| name.clone()).collect();
    let looks_outside = term.namespace_selector.is_some()
        || term.namespaces.iter().flatten().any(|other| other != namespace)
        || term.mismatch_label_keys.as_ref().is_some_and(|keys| !keys.is_empty());
    if matched.is_empty() || looks_outside {
        return Err("it has a required pod anti-affinity against the pods of other jobs".into());
    }
    Ok(matched)
}
