//! The jobs of a queue that leads to other clusters, and the objects that say which those are.

use serde_json::Value;

use super::metadata::annotation_path;
use super::queueing::{label_path, needs_quota};
use super::syntax::{self, annotation};
use super::{Circumstances, FieldErrors};
use crate::api::config::Config;
use crate::api::kueue::{MULTIKUEUE, MultiKueueCluster, MultiKueueConfigSpec, QuotaManagement};
use crate::api::names;
use crate::jobs::items;
use crate::jobs::kinds::{Adapter, KindInfo};
use crate::validation::entries;

/// Keeps this cluster's operator from running a new job that is to go to another.
pub fn create(
    kind: &KindInfo,
    job: &mut Value,
    around: &Circumstances,
    config: &Config,
    errors: &mut FieldErrors,
) {
    if !around.dispatches || !needs_quota(job, around, config) || !kind.is_queued(config) {
        return;
    }
    if kind.managed_by.is_none() {
        errors.warn(
            label_path(names::QUEUE),
            format!("the job will be rejected: {}", kind.why_not_dispatched()),
        );
    } else if kind.is_held(job) {
        kind.set_manager(job, Some(MULTIKUEUE));
    }
    let parts = items(&job["spec"]["components"]).iter().map(|it| &it["template"]);
    let is_resized = parts.chain([&*job]).any(|it| annotation(it, names::RESIZE) == Some("true"));
    if is_resized && kind.is_dispatched(job) {
        errors.refuse(annotation_path(names::RESIZE), "an elastic gang cannot go to another cluster");
    }
}

pub fn update(
    adapter: &dyn Adapter,
    job: &mut Value,
    old: &Value,
    around: &Circumstances,
    errors: &mut FieldErrors,
) {
    let kind = adapter.info();
    if !around.dispatches {
        return;
    } else if !kind.is_dispatched(old) {
        let why = format!("that queue leads to other clusters, and {}", kind.why_not_dispatched());
        return errors.refuse(label_path(names::QUEUE), why);
    }
    // A file that replaces the job knows nothing of its `managedBy`.
    if kind.other_manager(job).is_none() {
        kind.set_manager(job, Some(MULTIKUEUE));
    }
    let sizes =
        |job: &Value| Vec::from_iter(adapter.pod_sets(job).into_iter().flatten().map(|set| set.replicas));
    if !kind.is_suspended(old) && sizes(job) != sizes(old) {
        let why = "its size cannot change while it runs in another cluster, where its finished work would be run again";
        errors.refuse("spec", why);
    }
}

pub fn config(spec: &MultiKueueConfigSpec, errors: &mut FieldErrors) {
    for (at, (path, name)) in entries("spec.clusters", &spec.clusters).enumerate() {
        errors.require(&path, syntax::object_name(name));
        if spec.clusters[..at].contains(name) {
            errors.refuse(path, format!("{name:?} is listed twice"));
        }
    }
    if spec.quota_management == Some(QuotaManagement::Automated) {
        errors.not_acted_on("spec.quotaManagement");
    }
}

pub fn cluster(cluster: &MultiKueueCluster, errors: &mut FieldErrors) {
    let source = &cluster.spec.cluster_source;
    if source.kube_config.is_some() == source.cluster_profile_ref.is_some() {
        errors.refuse("spec.clusterSource", "needs exactly one of kubeConfig and clusterProfileRef");
    } else if let Err(why) = cluster.secret() {
        errors.warn("spec.clusterSource", format!("the cluster stays inactive: {why}"));
    }
}
