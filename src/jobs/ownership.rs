//! Whether a job is queued, or is part of an AppWrapper. The webhook and the controller both ask here,
//! so a job that one of them lets run is never one that the other would have held.
//!
//! Labels and owner references can be written by anyone. They are believed because the webhook
//! verifies them on every new job that would otherwise be queued, and lets no edit combine them
//! with a queue label.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::api::config::Config;
use crate::api::names;

fn has_label(meta: &ObjectMeta, key: &str) -> bool {
    meta.labels.as_ref().is_some_and(|labels| labels.contains_key(key))
}

/// Whether an AppWrapper made it, directly or through other controllers. AppWrappers do not nest.
pub fn is_component(kind: &str, meta: &ObjectMeta) -> bool {
    let controller = meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    kind != "AppWrapper"
        && controller.is_some_and(|owner| {
            let is_wrapper =
                owner.kind == "AppWrapper" && owner.api_version.starts_with("workload.codeflare.dev/");
            is_wrapper || has_label(meta, names::WRAPPER)
        })
}

/// Whether it may run only on quota, be that its own or its AppWrapper's.
pub fn needs_quota(meta: &ObjectMeta, in_managed_namespace: bool, config: &Config) -> bool {
    in_managed_namespace && (has_label(meta, names::QUEUE) || config.manage_jobs_without_queue_name)
}

/// Whether muster queues this kind as it is, unwrapped.
pub fn can_queue(kind: &str, config: &Config) -> bool {
    matches!(kind, "AppWrapper" | "PyTorchJob") || kind == "Job" && config.queue_batch_jobs
}

/// Whether it gets a Workload of its own. `is_ours` is false if `managedBy` hands it to another controller.
pub fn is_queued(
    kind: &str,
    meta: &ObjectMeta,
    is_ours: bool,
    in_managed_namespace: bool,
    config: &Config,
) -> bool {
    is_ours
        && can_queue(kind, config)
        && needs_quota(meta, in_managed_namespace, config)
        && !is_component(kind, meta)
}
