//! Whether a job is queued, or is part of another. The webhook and the controller both ask here, so a
//! job that one of them lets run is never one that the other would have held.
//!
//! Labels and owner references can be written by anyone. They are believed because the webhook
//! verifies them on every new job that would otherwise be queued, and lets no edit combine them
//! with a queue label.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::Job;
use super::kinds::{self, Adapter, KindInfo, appwrapper};
use crate::api::config::Config;
use crate::api::names;
use crate::api::write::Kind;

/// The labels that say of which job an object is a part.
pub const PARENT_LABELS: [&str; 2] = [names::WRAPPER, names::PART_OF];

fn has_label(meta: &ObjectMeta, key: &str) -> bool {
    meta.labels.as_ref().is_some_and(|labels| labels.contains_key(key))
}

pub fn controller(meta: &ObjectMeta) -> Option<&OwnerReference> {
    meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
}

pub fn adapter_of(owner: &OwnerReference) -> Option<&'static dyn Adapter> {
    kinds::known(&Kind::new(&owner.api_version, &owner.kind))
}

pub fn is_wrapper(owner: &OwnerReference) -> bool {
    adapter_of(owner).is_some_and(|adapter| adapter.info().is_wrapper())
}

impl KindInfo {
    pub fn is_wrapper(&self) -> bool {
        *self == appwrapper::INFO
    }
}

/// Whether an AppWrapper or a queued job made it, directly or through other controllers. AppWrappers
/// do not nest.
pub fn is_part(kind: &KindInfo, meta: &ObjectMeta) -> bool {
    let is_labelled = || PARENT_LABELS.iter().any(|key| has_label(meta, key));
    !kind.is_wrapper() && controller(meta).is_some_and(|owner| is_wrapper(owner) || is_labelled())
}

/// Whether it may run only on quota, be that its own or its parent's.
pub fn needs_quota(meta: &ObjectMeta, in_managed_namespace: bool, config: &Config) -> bool {
    in_managed_namespace && (has_label(meta, names::QUEUE) || config.manage_jobs_without_queue_name)
}

/// Whether it gets a Workload of its own. `is_ours` is false if `managedBy` hands it to another controller.
pub fn is_queued(
    kind: &KindInfo,
    meta: &ObjectMeta,
    is_ours: bool,
    in_managed_namespace: bool,
    config: &Config,
) -> bool {
    is_ours
        && needs_quota(meta, in_managed_namespace, config)
        && kind.is_queued(config)
        && !is_part(kind, meta)
}

impl Job {
    pub fn is_queued(&self, in_managed_namespace: bool, config: &Config) -> bool {
        is_queued(self.info(), self.meta(), self.is_ours(), in_managed_namespace, config)
    }
}
