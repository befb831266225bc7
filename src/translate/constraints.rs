//! Where a pod set's pods may run, beyond their requests.
//!
//! A wrong pin is worse than none, so whatever the node model cannot express is named in
//! `Shape::unmodelled`, which makes the pod set quota-only.

pub mod anti_affinity;

use super::environment::Environment;
use super::template::{Spec, Volume};
use super::{matching, requests};
use crate::model::{NodeTerm, Shape};

/// The shape of a pod set, as far as its pod spec alone tells.
pub fn shape(spec: &Spec, namespace: &str, environment: &Environment) -> Result<Shape, String> {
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
