//! What a Workload carries for its job: when it was submitted, and the gates on its admission.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Map, json};

use super::order::{self, SUBMITTED};
use super::{FINISHED, holds, is_reserved};
use crate::api::kueue::{ADMISSION_GATED_BY, Workload};
use crate::api::write::{Target, Write};
use crate::model::{Blocker, Cause};

fn annotation<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a String> {
    object.annotations.as_ref()?.get(key).filter(|value| !value.is_empty())
}

fn gates(object: &ObjectMeta) -> Option<&String> {
    annotation(object, ADMISSION_GATED_BY)
}

/// The annotations of a job's Workload.
pub fn annotations(job: &ObjectMeta, arrival: u64) -> BTreeMap<String, String> {
    let gates = gates(job).map(|gates| (ADMISSION_GATED_BY.into(), gates.clone()));
    gates.into_iter().chain([(SUBMITTED.into(), order::submitted(job, arrival))]).collect()
}

/// The write that brings a waiting Workload's annotations up to date. One with no job stands for itself.
pub fn sync_annotations(workload: &Workload, job: Option<&ObjectMeta>, arrival: u64) -> Option<Write> {
    if is_reserved(workload) || holds(workload, FINISHED) || workload.metadata.deletion_timestamp.is_some() {
        return None;
    }
    let wanted = annotations(job.unwrap_or(&workload.metadata), order::arrival(workload).unwrap_or(arrival));
    let changes: Map<_, _> = [ADMISSION_GATED_BY, SUBMITTED]
        .into_iter()
        .filter(|key| annotation(&workload.metadata, key) != wanted.get(*key))
        .map(|key| (key.into(), json!(wanted.get(key))))
        .collect();
    (!changes.is_empty()).then(|| Target::of(workload).patch(json!({"metadata": {"annotations": changes}})))
}

/// What keeps it out of its queue while it, or its job, has admission gates.
pub fn gated(workload: &Workload, job: Option<&ObjectMeta>) -> Option<Blocker> {
    let gates = job.and_then(gates).or(gates(&workload.metadata))?;
    Some(Blocker::Outside {
        cause: Cause::Held,
        message: format!("Admission is gated by: {gates}"),
        advice: format!("those controllers take their names out of the annotation {ADMISSION_GATED_BY}."),
    })
}
