//! Which jobs are elastic gangs, and between what sizes muster resizes them.

use serde_json::Value;

use super::draft::PodSetDraft;
use super::kinds::pytorchjob::{self, MASTER, WORKER};
use super::{Job, items, topology};
use crate::api::config::Config;
use crate::api::names;
use crate::api::pytorchjob::ElasticPolicy;
use crate::validation::syntax::{self, annotation};
use crate::validation::{FieldErrors, join};

/// The least `--max-restarts` of an elastic gang. Each shrink costs every surviving torchrun one.
pub const RESTARTS: i32 = 100;

fn asks(object: &Value) -> bool {
    annotation(object, names::RESIZE) == Some("true")
}

fn policy(object: &Value) -> Option<ElasticPolicy> {
    let is_ours = object["kind"] == pytorchjob::INFO.name && pytorchjob::INFO.is_held(object);
    serde_json::from_value(object["spec"].get("elasticPolicy").filter(|_| is_ours)?.clone()).ok()
}

/// The fewest and the most Workers. torchrun's bounds count a Master too.
fn workers(object: &Value) -> Option<(u32, u32)> {
    let (policy, masters) = (policy(object)?, object["spec"]["pytorchReplicaSpecs"][MASTER].is_object());
    let workers = |nodes: i32| nodes.saturating_sub(masters.into()).max(1).unsigned_abs();
    Some((workers(policy.min_replicas?), workers(policy.max_replicas?)))
        .filter(|(fewest, most)| fewest <= most)
}

impl PodSetDraft {
    /// Gives the Workers of an elastic gang their bounds. `object` is the job, or the component, that has the role.
    pub(super) fn with_bounds(self, job: &Job, object: &Value, role: &str, config: &Config) -> Self {
        let said = job.meta().annotations.as_ref().and_then(|all| all.get(names::RESIZE));
        let is_resized = role.eq_ignore_ascii_case(WORKER)
            && (said.is_some_and(|it| it == "true") || asks(object))
            && config.pytorch.reconciler;
        match is_resized.then(|| workers(object)).flatten() {
            Some((fewest, count)) => Self { count, min_count: Some(fewest), ..self },
            None => self,
        }
    }
}

/// Refuses a queued job that asks to be resized and cannot be.
pub fn check(job: &Value, is_prebuilt: bool, config: &Config, errors: &mut FieldErrors) {
    let path = |within: &str| join(within, format!("metadata.annotations[{}]", names::RESIZE));
    let components = items(&job["spec"]["components"]).iter().enumerate();
    let mut objects: Vec<_> =
        components.map(|(at, it)| (format!("spec.components[{at}].template"), &it["template"])).collect();
    for (within, object) in &objects {
        let said = annotation(object, names::RESIZE);
        errors.require(path(within), said.map_or(Ok(()), |it| syntax::one_of(it, &["true", "false"])));
    }
    objects.insert(0, (String::new(), job));
    let Some((asker, _)) = objects.iter().find(|(_, object)| asks(object)) else { return };
    let gangs = objects.iter().filter(|(_, object)| asks(job) || asks(object));
    let gangs: Vec<_> =
        gangs.filter_map(|(within, object)| Some((within, *object, policy(object)?))).collect();
    match &gangs[..] {
        _ if !config.pytorch.reconciler => {
            errors.refuse(path(asker), "needs muster's own PyTorchJob reconciler")
        }
        _ if is_prebuilt => errors.refuse(path(asker), "cannot go with a prebuilt Workload"),
        [] => errors.refuse(path(asker), "needs a PyTorchJob with an elasticPolicy"),
        [(within, object, policy)] => check_gang(&join(within, "spec"), object, policy, errors),
        several => {
            errors.refuse(path(asker), format!("resizes one PyTorchJob, and {} ask for it", several.len()))
        }
    }
}

fn check_gang(spec: &str, object: &Value, policy: &ElasticPolicy, errors: &mut FieldErrors) {
    let path = |field: &str| format!("{spec}.elasticPolicy.{field}");
    for (field, bound) in [("minReplicas", policy.min_replicas), ("maxReplicas", policy.max_replicas)] {
        if bound.is_none() {
            errors.refuse(path(field), format!("is required with {}", names::RESIZE));
        }
    }
    let template = &object["spec"]["pytorchReplicaSpecs"][WORKER]["template"];
    let topology =
        topology::request(&topology::annotations(template), None).ok().flatten().unwrap_or_default();
    let is_sliced = topology.pod_set_slice_required_topology.is_some()
        || !topology.podset_slice_required_topology_constraints.is_empty();
    for (path, what, applies) in [
        (path("metrics"), "an autoscaler", !policy.metrics.is_empty()),
        (path("standalone"), "true", policy.standalone == Some(true)),
        (path("rdzvBackend"), "\"static\"", policy.rdzv_backend.as_deref() == Some("static")),
        (
            format!("{spec}.pytorchReplicaSpecs.Worker.template.metadata.annotations"),
            "a slice topology",
            is_sliced,
        ),
    ] {
        if applies {
            errors.refuse(path, format!("{what} cannot go with {}", names::RESIZE));
        }
    }
    if let Some(restarts) = policy.max_restarts.filter(|restarts| *restarts < RESTARTS) {
        errors.warn(
            path("maxRestarts"),
            format!("{restarts} is raised to {RESTARTS}, since each shrink costs one"),
        );
    }
}

/// The pods that run have been told its bounds, and those that join must be told the same.
pub fn check_update(job: &Value, old: &Value, errors: &mut FieldErrors) {
    if asks(old) && policy(old).is_some() && !pytorchjob::INFO.is_suspended(old) {
        for field in ["spec.elasticPolicy.minReplicas", "spec.elasticPolicy.maxReplicas"] {
            errors.immutable(field, job, old, " while muster resizes the job");
        }
    }
}
