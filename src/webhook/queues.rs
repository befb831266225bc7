//! What administrators configure, in v1beta2's terms.
//!
//! A reference to something that does not exist is not refused, since objects arrive in any order.
//! It shows in the queue's `Active` condition.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;

use super::{FieldErrors, pod, resources, syntax};
use crate::api::config::Config;
use crate::api::kueue::{
    AdmissionCheckSpec, ClusterQueueSpec, CohortSpec, FairSharing, FlavorQuotas, FungibilityPolicy,
    LocalQueueSpec, PROVISIONING_CONTROLLER, PreemptionPolicy, ResourceFlavorSpec, ResourceGroup,
    ResourceQuota, TopologySpec,
};
use crate::api::{Quantity, quantity};
use crate::model::{Amount, HOSTNAME};
use crate::translate;
use crate::validation::entries;

const SELECTOR_OPERATORS: [&str; 4] = ["In", "NotIn", "Exists", "DoesNotExist"];

pub fn cluster_queue(spec: &ClusterQueueSpec, config: &Config, errors: &mut FieldErrors) {
    let lacking =
        reference("spec.cohortName", &spec.cohort_name, errors).is_none().then_some("spec.cohortName");
    groups(&spec.resource_groups, Sharing { lacking, has_members: false }, errors);
    weight(&spec.fair_sharing, config.fair_sharing.is_some(), errors);
    match &spec.namespace_selector {
        Some(selector) => label_selector("spec.namespaceSelector", selector, errors),
        None => errors
            .warn("spec.namespaceSelector", "is absent, so no namespace may use this queue; {} lets in all"),
    }
    let flavors = || spec.resource_groups.iter().flat_map(|group| &group.flavors);
    let rules = spec.admission_checks_strategy.iter().flat_map(|strategy| &strategy.admission_checks);
    for (path, rule) in entries("spec.admissionChecksStrategy.admissionChecks", rules) {
        errors.require(format!("{path}.name"), syntax::object_name(&rule.name));
        for flavor in &rule.on_flavors {
            if flavors().all(|own| own.name != *flavor) {
                let problem =
                    format!("{flavor:?} is not a flavor of this queue, so the check would never apply to it");
                errors.refuse(format!("{path}.onFlavors"), problem);
            }
        }
    }
    if let Some(preemption) = &spec.preemption {
        let borrowing = preemption
            .borrow_within_cohort
            .as_ref()
            .and_then(|borrowing| borrowing.policy)
            .unwrap_or_default();
        if borrowing != PreemptionPolicy::Never
            && preemption.reclaim_within_cohort.unwrap_or_default() == PreemptionPolicy::Never
        {
            let problem = format!("{borrowing:?} needs a reclaimWithinCohort other than Never");
            errors.refuse("spec.preemption.borrowWithinCohort.policy", problem);
        }
    }
    if let Some(fungibility) = &spec.flavor_fungibility
        && let Some(preference) = fungibility.preference
        && (fungibility.when_can_borrow != Some(FungibilityPolicy::TryNextFlavor)
            || fungibility.when_can_preempt == Some(FungibilityPolicy::MayStopSearch))
    {
        let problem = format!("{preference:?} needs whenCanBorrow and whenCanPreempt to be TryNextFlavor");
        errors.refuse("spec.flavorFungibility.preference", problem);
    }
    if spec.concurrent_admission_policy.is_some() {
        errors.not_acted_on("spec.concurrentAdmissionPolicy");
    }
}

pub fn cohort(spec: &CohortSpec, config: &Config, errors: &mut FieldErrors) {
    let lacking =
        reference("spec.parentName", &spec.parent_name, errors).is_none().then_some("spec.parentName");
    groups(&spec.resource_groups, Sharing { lacking, has_members: true }, errors);
    weight(&spec.fair_sharing, config.fair_sharing.is_some(), errors);
}

pub fn local_queue(spec: &LocalQueueSpec, errors: &mut FieldErrors) {
    if reference("spec.clusterQueue", &spec.cluster_queue, errors).is_none() {
        errors.refuse("spec.clusterQueue", "is required");
    }
    weight(&spec.fair_sharing, true, errors);
}

pub fn flavor(spec: &ResourceFlavorSpec, errors: &mut FieldErrors) {
    pod::check_labels("spec.nodeLabels", &spec.node_labels, errors);
    pod::check_tolerations("spec.tolerations", &spec.tolerations, errors);
    reference("spec.topologyName", &spec.topology_name, errors);
    for (index, taint) in spec.node_taints.iter().enumerate() {
        let at = |field: &str| format!("spec.nodeTaints[{index}].{field}");
        errors.require(at("key"), syntax::qualified_name(&taint.key));
        errors.require(at("value"), syntax::label_value(taint.value.as_deref().unwrap_or_default()));
        errors.require(at("effect"), syntax::effect(&taint.effect));
    }
}

pub fn topology(spec: &TopologySpec, errors: &mut FieldErrors) {
    if spec.levels.is_empty() {
        errors.refuse("spec.levels", "there must be at least one");
    }
    let mut seen = BTreeSet::new();
    for (index, level) in spec.levels.iter().enumerate() {
        let path = format!("spec.levels[{index}].nodeLabel");
        errors.require(
            &path,
            syntax::qualified_name(&level.node_label).and(once(&level.node_label, &mut seen)),
        );
        if level.node_label == HOSTNAME && index + 1 < spec.levels.len() {
            errors.refuse(path, format!("{HOSTNAME} must be the last level"));
        }
    }
}

/// `written` is the whole spec, which may have a field that only v1beta1 knows.
pub fn admission_check(spec: &AdmissionCheckSpec, written: &Value, errors: &mut FieldErrors) {
    if spec.controller_name.is_empty() {
        errors.refuse("spec.controllerName", "is required");
    }
    if spec.controller_name == PROVISIONING_CONTROLLER {
        if !spec.parameters.as_ref().is_some_and(|it| it.is_provisioning_config()) {
            errors.warn("spec.parameters", "names no ProvisioningRequestConfig, so the check stays inactive");
        }
    } else if spec.controller_name == crate::api::kueue::MULTIKUEUE {
        if spec.parameters.as_ref().is_none_or(|it| it.kind != "MultiKueueConfig") {
            errors.warn("spec.parameters", "names no MultiKueueConfig, so the check stays inactive");
        }
    } else if spec.controller_name.starts_with("kueue.x-k8s.io/") {
        let concern = format!(
            "muster does not include {}, so something else must answer this check",
            spec.controller_name
        );
        errors.warn("spec.controllerName", concern);
    }
    if !written["retryDelayMinutes"].is_null() {
        errors.not_acted_on("spec.retryDelayMinutes");
    }
}

/// The name of another object, if one is given.
pub fn reference<'a>(path: &str, name: &'a Option<String>, errors: &mut FieldErrors) -> Option<&'a str> {
    let name = name.as_deref().filter(|name| !name.is_empty())?;
    errors.require(path, syntax::object_name(name));
    Some(name)
}

fn label_selector(path: &str, selector: &LabelSelector, errors: &mut FieldErrors) {
    errors.require(path, translate::selector(selector));
    if let Some(labels) = &selector.match_labels {
        pod::check_labels(&format!("{path}.matchLabels"), labels, errors);
    }
    for (path, test) in
        entries(format!("{path}.matchExpressions"), selector.match_expressions.iter().flatten())
    {
        errors.require(format!("{path}.key"), syntax::qualified_name(&test.key));
        errors.require(format!("{path}.operator"), syntax::one_of(&test.operator, &SELECTOR_OPERATORS));
        for (path, value) in entries(format!("{path}.values"), test.values.iter().flatten()) {
            errors.require(path, syntax::label_value(value));
        }
    }
}

fn once<'a>(name: &'a str, seen: &mut BTreeSet<&'a str>) -> Result<(), String> {
    if seen.insert(name) { Ok(()) } else { Err(format!("{name:?} is listed twice")) }
}

fn weight(sharing: &Option<FairSharing>, has_effect: bool, errors: &mut FieldErrors) {
    let Some(Quantity(weight)) = sharing.as_ref().and_then(|sharing| sharing.weight.as_ref()) else { return };
    let path = "spec.fairSharing.weight";
    if errors.require(path, quantity::parse(weight)) == Some(Amount::from_millis(1)) {
        match unrounded(weight) {
            Some(..=1e-9) => errors.refuse(path, format!("{weight} is too small; write 0, or 0.001 or more")),
            Some(..1e-3) => errors.warn(path, format!("{weight} counts as 0.001")),
            _ => {}
        }
    }
    if !has_effect && weight != "1" {
        errors.warn(path, "has no effect until fairSharing is on in muster's configuration");
    }
}

/// A quantity below 1, which as an amount is rounded up to a thousandth.
fn unrounded(quantity: &str) -> Option<f64> {
    quantity.trim().replace('m', "e-3").replace('u', "e-6").replace('n', "e-9").parse().ok()
}

/// What decides the limits that a queue or a cohort may set.
#[derive(Clone, Copy)]
struct Sharing {
    /// The field that would have to be set for there to be anyone to share with.
    lacking: Option<&'static str>,
    /// A cohort lends its members' quota too, so it may lend more than its own.
    has_members: bool,
}

fn groups(groups: &[ResourceGroup], sharing: Sharing, errors: &mut FieldErrors) {
    let (mut covered, mut flavors) = (BTreeSet::new(), BTreeSet::new());
    for (path, group) in entries("spec.resourceGroups", groups) {
        for (path, name) in entries(format!("{path}.coveredResources"), &group.covered_resources) {
            errors.require(path, syntax::qualified_name(name).and(once(name, &mut covered)));
        }
        for (path, FlavorQuotas { name, resources }) in entries(format!("{path}.flavors"), &group.flavors) {
            errors.require(format!("{path}.name"), syntax::object_name(name).and(once(name, &mut flavors)));
            quotas(&format!("{path}.resources"), resources, &group.covered_resources, sharing, errors);
        }
    }
}

fn quotas(path: &str, all: &[ResourceQuota], covered: &[String], sharing: Sharing, errors: &mut FieldErrors) {
    for name in covered.iter().filter(|name| all.iter().all(|quota| quota.name != **name)) {
        errors.refuse(path, format!("there is no quota for {name}, which coveredResources lists"));
    }
    for (path, resource @ ResourceQuota { name, .. }) in entries(path, all) {
        if !covered.contains(name) {
            errors.refuse(format!("{path}.name"), format!("{name:?} is not in coveredResources"));
        }
        quota(&path, resource, sharing, errors);
    }
}

fn quota(path: &str, quota: &ResourceQuota, sharing: Sharing, errors: &mut FieldErrors) {
    let Quantity(nominal_text) = &quota.nominal_quota;
    let nominal = resources::amount(&format!("{path}.nominalQuota"), &quota.name, nominal_text, errors);
    for (field, limit) in [("borrowingLimit", &quota.borrowing_limit), ("lendingLimit", &quota.lending_limit)]
    {
        let (path, Some(Quantity(text))) = (format!("{path}.{field}"), limit) else { continue };
        let limit = resources::amount(&path, &quota.name, text, errors);
        if let Some(lacking) = sharing.lacking {
            errors.refuse(path, format!("{text} needs a cohort to share with; set {lacking}"));
        } else if field == "lendingLimit" && !sharing.has_members && nominal.is_some() && limit > nominal {
            errors.refuse(path, format!("{text} is above nominalQuota, {nominal_text}"));
        }
    }
}
