//! What administrators configure, in the model's terms.
//!
//! Validation normally keeps nonsense out. If some is stored anyway, a ClusterQueue becomes
//! inactive with the reason, and a cohort has no quota of its own.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{limits, matching, quantity};
use crate::api::config::Config;
use crate::api::kueue::{self, AdmissionMode, FungibilityPolicy, FungibilityPreference, PreemptionPolicy};
use crate::api::{Quantity, conditions, duration, names, time};
use crate::model::{
    Amount, CheckRule, ClusterQueue, Cohort, Event, Flavor, FlavorQuotas, Fungibility, LocalQueue,
    LocalQueueId, Name, PlacementMode, Preemption, Quota, ResourceGroup, Span, StopPolicy, Strategy,
    Topology, Victims,
};

pub fn flavor(flavor: &kueue::ResourceFlavor) -> Flavor {
    Flavor {
        name: name(&flavor.metadata),
        node_labels: flavor.spec.node_labels.clone(),
        node_taints: flavor.spec.node_taints.iter().filter_map(matching::taint).collect(),
        tolerations: flavor.spec.tolerations.iter().filter_map(matching::toleration).collect(),
        topology: reference(&flavor.spec.topology_name),
        placement: match annotation(&flavor.metadata, names::PLACEMENT) {
            Some("nodes") => Some(PlacementMode::Nodes),
            Some("quota-only") => Some(PlacementMode::QuotaOnly),
            _ => None,
        },
        autoscale: annotation(&flavor.metadata, names::AUTOSCALE).and_then(|text| text.parse().ok()),
    }
}

pub fn autoscale_timeout(flavor: &kueue::ResourceFlavor) -> Option<Span> {
    span(&flavor.metadata, names::AUTOSCALE_TIMEOUT).ok()?.filter(|timeout| !timeout.is_zero())
}

pub fn topology(topology: &kueue::Topology) -> Topology {
    let levels = topology.spec.levels.iter().map(|level| level.node_label.clone()).collect();
    Topology { name: name(&topology.metadata), levels }
}

pub fn check(check: &kueue::AdmissionCheck) -> Event {
    let active = check.status.as_ref().is_some_and(|status| conditions::holds(&status.conditions, "Active"));
    Event::Check(name(&check.metadata), active)
}

pub fn cohort(cohort: &kueue::Cohort) -> Cohort {
    Cohort {
        name: name(&cohort.metadata),
        parent: reference(&cohort.spec.parent_name),
        groups: groups(&cohort.spec.resource_groups).unwrap_or_default(),
        weight: weight(&cohort.spec.fair_sharing).ok().flatten().unwrap_or(Amount::from_units(1)),
    }
}

pub fn cluster_queue(queue: &kueue::ClusterQueue) -> ClusterQueue {
    let (metadata, spec) = (&queue.metadata, &queue.spec);
    let (limits, mut invalid) = limits::limits(metadata);
    let namespaces = spec.namespace_selector.as_ref().map(matching::selector).transpose();
    let rules = spec.admission_checks_strategy.iter().flat_map(|strategy| &strategy.admission_checks);
    let scope = spec.admission_scope.as_ref().map(|scope| scope.admission_mode);
    ClusterQueue {
        name: name(metadata),
        cohort: reference(&spec.cohort_name),
        groups: or_note(groups(&spec.resource_groups), &mut invalid),
        strategy: match spec.queueing_strategy.unwrap_or_default() {
            kueue::QueueingStrategy::StrictFIFO => Strategy::StrictFifo,
            kueue::QueueingStrategy::BestEffortFIFO => Strategy::BestEffortFifo,
        },
        namespaces: or_note(namespaces.map_err(|why| format!("spec.namespaceSelector: {why}")), &mut invalid),
        preemption: spec.preemption.as_ref().map(preemption).unwrap_or_default(),
        fungibility: spec.flavor_fungibility.as_ref().map(fungibility).unwrap_or_default(),
        stop: stop(spec.stop_policy),
        terminating: metadata.deletion_timestamp.is_some(),
        weight: or_note(weight(&spec.fair_sharing), &mut invalid),
        usage_based: scope == Some(AdmissionMode::UsageBasedAdmissionFairSharing),
        checks: rules
            .map(|rule| CheckRule { check: rule.name.as_str().into(), on_flavors: list(&rule.on_flavors) })
            .collect(),
        reserve_after: or_note(span(metadata, names::RESERVE_AFTER), &mut invalid),
        min_runtime: or_note(span(metadata, names::MIN_RUNTIME), &mut invalid),
        max_notice: or_note(max_notice(queue), &mut invalid),
        limits,
        account: limits::account(queue.status.as_ref()),
        invalid,
    }
}

pub fn max_notice(queue: &kueue::ClusterQueue) -> Result<Option<Span>, String> {
    span(&queue.metadata, names::MAX_NOTICE)
}

pub fn local_queue(queue: &kueue::LocalQueue) -> LocalQueue {
    let consumed = || {
        let past = queue.status.as_ref()?.fair_sharing.as_ref()?.admission_fair_sharing_status.as_ref()?;
        Some((
            quantity::parse_all(&past.consumed_resources).ok()?,
            time::to_model(past.last_update.as_ref()?),
        ))
    };
    LocalQueue {
        id: LocalQueueId {
            namespace: reference(&queue.metadata.namespace).unwrap_or_default(),
            name: name(&queue.metadata),
        },
        cluster_queue: reference(&queue.spec.cluster_queue).unwrap_or_default(),
        stop: stop(queue.spec.stop_policy),
        weight: weight(&queue.spec.fair_sharing).ok().flatten(),
        consumed: consumed(),
        account: limits::account(queue.status.as_ref()),
        limits: limits::limits(&queue.metadata).0,
    }
}

/// What orders the LocalQueues of a usage-based ClusterQueue, lightest first, as of the stored status.
pub fn past_usage(queue: &kueue::LocalQueue, config: &Config) -> u64 {
    let LocalQueue { consumed, weight, .. } = local_queue(queue);
    let consumed = consumed.iter().flat_map(|(consumed, _)| consumed.iter());
    config.admission_fair_sharing.score(consumed.map(|(name, amount)| (name, amount.as_f64())), weight)
}

/// The value, or its default once the first error has been kept.
fn or_note<T: Default>(result: Result<T, String>, first_error: &mut Option<String>) -> T {
    result.unwrap_or_else(|why| {
        first_error.get_or_insert(why);
        T::default()
    })
}

fn name(metadata: &ObjectMeta) -> Name {
    reference(&metadata.name).unwrap_or_default()
}

fn reference(name: &Option<String>) -> Option<Name> {
    name.as_deref().filter(|name| !name.is_empty()).map(Name::from)
}

fn list(names: &[String]) -> Vec<Name> {
    names.iter().map(|name| name.as_str().into()).collect()
}

fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    Some(metadata.annotations.as_ref()?.get(key)?.trim())
}

fn span(metadata: &ObjectMeta, key: &str) -> Result<Option<Span>, String> {
    let span = annotation(metadata, key).map(duration::parse).transpose();
    Ok(span.map_err(|why| format!("annotation {key}: {why}"))?.map(|span| span.max(Span::zero())))
}

fn optional(quantity: Option<&Quantity>) -> Result<Option<Amount>, String> {
    quantity.map(|Quantity(text)| quantity::parse(text)).transpose()
}

fn weight(sharing: &Option<kueue::FairSharing>) -> Result<Option<Amount>, String> {
    let weight = sharing.as_ref().and_then(|sharing| sharing.weight.as_ref());
    optional(weight).map_err(|why| format!("spec.fairSharing.weight: {why}"))
}

fn groups(stored: &[kueue::ResourceGroup]) -> Result<Vec<ResourceGroup>, String> {
    let (mut resources_seen, mut flavors_seen) = (BTreeSet::new(), BTreeSet::new());
    let mut groups = Vec::new();
    for (index, group) in stored.iter().enumerate() {
        let within = |why: String| format!("spec.resourceGroups[{index}]: {why}");
        let twice = group.covered_resources.iter().find(|resource| !resources_seen.insert(*resource));
        let mut flavors = group.flavors.iter().map(|flavor| &flavor.name);
        if let Some(name) = twice.or_else(|| flavors.find(|flavor| !flavors_seen.insert(*flavor))) {
            return Err(within(format!("{name} is listed more than once")));
        }
        let flavors =
            group.flavors.iter().map(|flavor| quotas(flavor, &group.covered_resources).map_err(within));
        groups.push(ResourceGroup {
            resources: list(&group.covered_resources),
            flavors: flavors.collect::<Result<_, _>>()?,
        });
    }
    Ok(groups)
}

/// One quota for each covered resource, in their order.
fn quotas(flavor: &kueue::FlavorQuotas, covered: &[String]) -> Result<FlavorQuotas, String> {
    let quota = |resource: &String| {
        let stored = flavor.resources.iter().find(|quota| quota.name == *resource);
        let stored = stored.ok_or_else(|| format!("flavor {} has no quota for {resource}", flavor.name))?;
        Ok(Quota {
            resource: resource.as_str().into(),
            nominal: quantity::parse(&stored.nominal_quota.0)?,
            borrowing_limit: optional(stored.borrowing_limit.as_ref())?,
            lending_limit: optional(stored.lending_limit.as_ref())?,
        })
    };
    Ok(FlavorQuotas {
        flavor: flavor.name.as_str().into(),
        quotas: covered.iter().map(quota).collect::<Result<_, String>>()?,
    })
}

fn preemption(stored: &kueue::ClusterQueuePreemption) -> Preemption {
    let victims = |policy: Option<PreemptionPolicy>| match policy.unwrap_or_default() {
        PreemptionPolicy::Never => Victims::Never,
        PreemptionPolicy::LowerPriority => Victims::LowerPriority,
        PreemptionPolicy::LowerOrNewerEqualPriority => Victims::LowerOrNewerEqualPriority,
        PreemptionPolicy::Any => Victims::Any,
    };
    let borrowing = stored.borrow_within_cohort.as_ref();
    Preemption {
        within_queue: victims(stored.within_cluster_queue),
        reclaim: victims(stored.reclaim_within_cohort),
        while_borrowing: victims(borrowing.and_then(|borrowing| borrowing.policy)),
        max_victim_priority: borrowing.and_then(|borrowing| borrowing.max_priority_threshold),
    }
}

fn fungibility(stored: &kueue::FlavorFungibility) -> Fungibility {
    Fungibility {
        try_next_before_borrowing: stored.when_can_borrow == Some(FungibilityPolicy::TryNextFlavor),
        preempt_before_trying_next: stored.when_can_preempt == Some(FungibilityPolicy::MayStopSearch),
        prefer_preemption: stored.preference == Some(FungibilityPreference::PreemptionOverBorrowing),
    }
}

fn stop(policy: Option<kueue::StopPolicy>) -> StopPolicy {
    match policy.unwrap_or_default() {
        kueue::StopPolicy::None => StopPolicy::None,
        kueue::StopPolicy::Hold => StopPolicy::Hold,
        kueue::StopPolicy::HoldAndDrain => StopPolicy::HoldAndDrain,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn queue(annotations: Value, resources: Value) -> ClusterQueue {
        let group =
            json!({"coveredResources": ["cpu"], "flavors": [{"name": "any", "resources": resources}]});
        let object = json!({"metadata": {"annotations": annotations}, "spec": {"resourceGroups": [group]}});
        cluster_queue(&serde_json::from_value(object).unwrap())
    }

    #[test]
    fn a_plain_queue_has_kueues_defaults() {
        let queue = queue(json!({names::RESERVE_AFTER: "1h"}), json!([{"name": "cpu", "nominalQuota": 8}]));
        assert_eq!(queue.groups[0].flavors[0].quotas[0].nominal, Amount::from_units(8));
        let expected = ClusterQueue {
            groups: queue.groups.clone(),
            reserve_after: Some(Span::hours(1)),
            ..Default::default()
        };
        assert_eq!(queue, expected);
    }

    #[test]
    fn stored_nonsense_is_named() {
        let cpus = |quota| json!([{"name": "cpu", "nominalQuota": quota}]);
        assert!(
            queue(json!({}), cpus("8 cores")).invalid.unwrap().contains("resourceGroups[0]: \"8 cores\"")
        );
        assert!(queue(json!({}), json!([])).invalid.unwrap().contains("no quota for cpu"));
        assert!(
            queue(json!({names::MIN_RUNTIME: "soon"}), cpus("8"))
                .invalid
                .unwrap()
                .contains(names::MIN_RUNTIME)
        );
    }
}
