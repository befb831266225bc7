//! Where a pod set's pods may run, beyond their requests.

pub mod inter_pod;
pub mod volumes;

use super::environment::Environment;
use super::template::Spec;
use super::{matching, requests};
use crate::model::Shape;

/// The shape of a pod set, as far as its pod spec alone tells.
pub fn shape(spec: &Spec, environment: &Environment) -> Result<Shape, String> {
    let is_foreign = !matches!(&*spec.scheduler_name, "" | "default-scheduler");
    let class = environment.priority_class(&spec.priority_class_name);
    let policy = class.and_then(|class| class.preemption_policy.as_deref());
    let never_preempts = &*spec.preemption_policy == "Never" || policy == Some("Never");
    let mut shape = Shape {
        requests: spec.requests(),
        node_selector: spec.node_selector.0.clone(),
        tolerations: spec.tolerations.iter().filter_map(matching::toleration).collect(),
        host_ports: requests::host_ports(&spec.containers, &spec.init_containers, *spec.host_network),
        never_preempts,
        displaces_below: if never_preempts { i32::MIN } else { class.map_or(0, |class| class.value.min(0)) },
        unmodelled: is_foreign
            .then(|| format!("its pods are bound by the scheduler {:?}", &*spec.scheduler_name)),
        ..Shape::default()
    };
    let Some(affinity) = &spec.affinity.node_affinity else { return Ok(shape) };
    let within = |why| format!("in the node affinity, {why}");
    if let Some(required) = &affinity.required_during_scheduling_ignored_during_execution {
        shape.affinity.push(matching::node_terms(required).map_err(within)?);
    }
    for preferred in affinity.preferred_during_scheduling_ignored_during_execution.iter().flatten() {
        let term = matching::node_term(&preferred.preference).map_err(within)?;
        shape.preferences.extend(term.map(|term| (preferred.weight, term)));
    }
    Ok(shape)
}
