//! What other controllers may write in a Workload's status.
//!
//! The stored admission is the record of what is charged, so it can be given and taken away but not edited.
//! muster's own writes, which move and resize admissions, do not come here.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde_json::Value;

use super::first_change;
use crate::api::conditions;
use crate::api::kueue::{
    Admission, CheckState, PodSet, PodSetAssignment, PodSetUpdate, TopologyAssignment, Workload,
    WorkloadStatus,
};
use crate::api::quantity;
use crate::lifecycle::workload::{QUOTA_RESERVED, is_reserved};
use crate::validation::{FieldErrors, entries, pod, syntax};

const LONGEST_REASON: usize = 1024;
const LONGEST_MESSAGE: usize = 32 << 10;

pub fn check_update(new: &Value, old: &Value, errors: &mut FieldErrors) {
    errors.add_new(new, Some(old), |object, errors| {
        if let Some(Workload { spec, status: Some(status), .. }) = errors.read("", object) {
            check(&status, &spec.pod_sets, errors);
        }
    });
    let read = |object: &Value| serde_json::from_value::<Workload>(object.clone()).ok();
    let (Some(new), Some(old)) = (read(new), read(old)) else { return };
    if let (Some(now), Some(then)) = (new.admission(), old.admission())
        && let Some(change) = first_change("status.admission", &terms(now), &terms(then))
    {
        change.refuse(" until the quota is given back", errors);
    }
    if is_reserved(&new) && is_reserved(&old) {
        check_nothing_is_taken_back(&new, &old, errors);
    }
    if let (Some(new), Some(old)) = (&new.status, &old.status) {
        check_verdicts_stand(new, old, errors);
    }
}

/// An admission without its placement, which may move.
fn terms(admission: &Admission) -> Value {
    let mut admission = admission.clone();
    for assignment in &mut admission.pod_set_assignments {
        (assignment.topology_assignment, assignment.delayed_topology_request) = (None, None);
    }
    serde_json::json!(admission)
}

/// The quota of reclaimable pods may have gone to another workload already.
fn check_nothing_is_taken_back(new: &Workload, old: &Workload, errors: &mut FieldErrors) {
    for before in old.reclaimable_pods() {
        let now = new.reclaimable_pods().iter().find(|pods| pods.name == before.name);
        let count = now.map_or(0, |pods| pods.count);
        if count < before.count {
            errors.refuse(
                format!("status.reclaimablePods[{}].count", before.name),
                format!("cannot fall from {} to {count} while the Workload holds quota", before.count),
            );
        }
    }
}

/// The job may have been started with what a check asked for when it became ready.
fn check_verdicts_stand(new: &WorkloadStatus, old: &WorkloadStatus, errors: &mut FieldErrors) {
    for (path, check) in entries("status.admissionChecks", &new.admission_checks) {
        let before = old.admission_checks.iter().find(|before| before.name == check.name);
        let stays_ready = |before| (before, check.state) == (CheckState::Ready, CheckState::Ready);
        if before.is_some_and(|it| stays_ready(it.state) && it.pod_set_updates != check.pod_set_updates) {
            errors.refuse(format!("{path}.podSetUpdates"), "cannot be changed while the check is Ready");
        }
    }
}

fn check(status: &WorkloadStatus, sets: &[PodSet], errors: &mut FieldErrors) {
    match &status.admission {
        Some(admission) => check_admission(admission, sets, errors),
        None if conditions::holds(&status.conditions, QUOTA_RESERVED) => {
            errors.refuse("status.admission", format!("is required while {QUOTA_RESERVED} is true"));
        }
        None => {}
    }
    for (path, condition) in entries("status.conditions", &status.conditions) {
        check_condition(&path, condition, errors);
    }
    for pods in &status.reclaimable_pods {
        let path = format!("status.reclaimablePods[{}]", pods.name);
        if let Some(set) = errors.require(format!("{path}.name"), find(sets, &pods.name)) {
            errors.require(format!("{path}.count"), syntax::within(pods.count, 0, set.count));
        }
    }
    for (path, check) in entries("status.admissionChecks", &status.admission_checks) {
        for (path, update) in entries(format!("{path}.podSetUpdates"), &check.pod_set_updates) {
            errors.require(format!("{path}.name"), find(sets, &update.name));
            check_pod_set_update(&path, update, errors);
        }
    }
}

fn check_condition(path: &str, condition: &Condition, errors: &mut FieldErrors) {
    let Condition { type_, status, reason, message, observed_generation, .. } = condition;
    errors.require(format!("{path}.type"), syntax::qualified_name(type_));
    if !["True", "False", "Unknown"].contains(&status.as_str()) {
        errors.refuse(format!("{path}.status"), format!("must be True, False or Unknown, not {status:?}"));
    }
    let is_a_word = reason.starts_with(|first: char| first.is_ascii_alphabetic())
        && !reason.ends_with([',', ':'])
        && reason.chars().all(|letter| letter.is_ascii_alphanumeric() || "_,:".contains(letter));
    if !is_a_word || reason.len() > LONGEST_REASON {
        errors.refuse(
            format!("{path}.reason"),
            format!("must be one word, such as QuotaReserved, not {reason:.80?}"),
        );
    }
    if message.len() > LONGEST_MESSAGE {
        errors.refuse(format!("{path}.message"), format!("is longer than {LONGEST_MESSAGE} bytes"));
    }
    if observed_generation.is_some_and(|generation| generation < 0) {
        errors.refuse(format!("{path}.observedGeneration"), "cannot be negative");
    }
}

fn find<'a>(sets: &'a [PodSet], name: &str) -> Result<&'a PodSet, String> {
    sets.iter().find(|set| set.name == name).ok_or_else(|| format!("there is no pod set {name:?}"))
}

fn check_pod_set_update(path: &str, update: &PodSetUpdate, errors: &mut FieldErrors) {
    pod::check_labels(&format!("{path}.labels"), &update.labels, errors);
    pod::check_annotations(&format!("{path}.annotations"), &update.annotations, errors);
    pod::check_labels(&format!("{path}.nodeSelector"), &update.node_selector, errors);
    pod::check_tolerations(&format!("{path}.tolerations"), &update.tolerations, errors);
}

fn check_admission(admission: &Admission, sets: &[PodSet], errors: &mut FieldErrors) {
    let (path, assignments) = ("status.admission.podSetAssignments", &admission.pod_set_assignments);
    errors.require("status.admission.clusterQueue", syntax::object_name(&admission.cluster_queue));
    for set in sets {
        let found = assignments.iter().filter(|assignment| assignment.name == set.name).count();
        if found != 1 {
            errors.refuse(path, format!("pod set {:?} needs one assignment, and has {found}", set.name));
        }
    }
    for (path, assignment) in entries(path, assignments) {
        errors.require(format!("{path}.name"), find(sets, &assignment.name));
        check_usage(&path, assignment, errors);
        if let Some(placement) = &assignment.topology_assignment {
            check_placement(&format!("{path}.topologyAssignment"), placement, errors);
        }
    }
}

/// Reclaiming a pod gives back its equal part of the usage.
fn check_usage(path: &str, assignment: &PodSetAssignment, errors: &mut FieldErrors) {
    let pods = assignment.count.unwrap_or(1).max(1);
    for (resource, total) in &assignment.resource_usage {
        let path = format!("{path}.resourceUsage[{resource}]");
        let amount = errors.require(&path, quantity::parse(&total.0));
        if amount.is_some_and(|amount| amount.millis() % i128::from(pods) != 0) {
            errors.refuse(path, format!("{} cannot be divided among {pods} pods", total.0));
        }
    }
}

fn check_placement(path: &str, placement: &TopologyAssignment, errors: &mut FieldErrors) {
    for (path, slice) in entries(format!("{path}.slices"), &placement.slices) {
        let (levels, given) = (placement.levels.len(), slice.values_per_level.len());
        if given != levels {
            errors
                .refuse(format!("{path}.valuesPerLevel"), format!("has {given} entries for {levels} levels"));
        }
        let covers_domains = |is_universal: bool, listed: Option<usize>| match listed {
            None if is_universal => Ok(()),
            Some(listed) if !is_universal && Ok(listed) == slice.domain_count.try_into() => Ok(()),
            _ => Err(format!("needs one universal value, or {} individual ones", slice.domain_count)),
        };
        for (path, values) in entries(format!("{path}.valuesPerLevel"), &slice.values_per_level) {
            let listed = values.individual.as_ref().map(|values| values.roots.len());
            errors.require(path, covers_domains(values.universal.is_some(), listed));
        }
        let listed = Some(slice.pod_counts.individual.len()).filter(|listed| *listed > 0);
        errors.require(
            format!("{path}.podCounts"),
            covers_domains(slice.pod_counts.universal.is_some(), listed),
        );
    }
}
