//! Flavors and quota against the nodes. Closed nodes count, since they are expected back.

use std::collections::BTreeMap;

use fixedbitset::FixedBitSet;

use super::{Problem, Report, Setup};
use crate::api::config::Config;
use crate::model::{
    Amount, ClusterQueue, Flavor, Name, PlacementMode, Resources, Selector, autoscales, is_gpu,
};
use crate::view::figure;

struct Pool<'a> {
    nodes: FixedBitSet,
    flavor: &'a str,
    quota: Resources,
}

pub fn check(setup: &Setup, default: PlacementMode, config: &Config, report: &mut Report) {
    let mut nodes: Vec<_> = setup.nodes.values().cloned().collect();
    for node in &mut nodes {
        node.allocatable.raise_to(&setup.slices.resources_on(
            &node.name,
            &setup.environment.device_classes,
            config,
        ));
    }
    let (mut quotas, mut pools) = (quotas(setup), Vec::new());
    let is_fixed =
        |it: &&Flavor| it.placement.unwrap_or(default) == PlacementMode::Nodes && !autoscales([*it], false);
    let users = |flavor: &Flavor| {
        let has = |queue: &&ClusterQueue| {
            queue.groups.iter().flat_map(|it| &it.flavors).any(|it| it.flavor == flavor.name)
        };
        Vec::from_iter(setup.cluster_queues.values().filter(has).map(|queue| setup.dispatches(queue)))
    };
    let is_here = |it: &&Flavor| users(it).into_iter().reduce(|a, b| a && b) != Some(true);
    for flavor in setup.flavors.values().filter(is_fixed).filter(is_here) {
        let selector = Selector::exactly(&flavor.node_labels);
        let members: FixedBitSet =
            (0..nodes.len()).filter(|&at| selector.matches(&nodes[at].labels)).collect();
        if members.is_clear() {
            let labels: Vec<_> =
                flavor.node_labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let message = format!(
                "matches no node (nodeLabels: {}). Correct the labels or, for a pool that scales from zero, \
                 annotate it with muster.dev/autoscale: \"true\".",
                if labels.is_empty() { "none".into() } else { labels.join(", ") }
            );
            report.add(Problem::FlavorWithoutNodes, format!("ResourceFlavor {}", flavor.name), message);
        } else if let Some(quota) = quotas.remove(&flavor.name) {
            pools.push(Pool { nodes: members, flavor: &flavor.name, quota });
        }
    }
    let mut anywhere = Resources::default();
    nodes.iter().for_each(|node| anywhere.raise_to(&node.allocatable));
    for (at, pool) in pools.iter().enumerate() {
        if pools[..at].iter().any(|earlier| earlier.nodes == pool.nodes) {
            continue;
        }
        // Flavors whose nodes are all among these draw on the same capacity.
        let sharing: Vec<_> = pools.iter().filter(|other| other.nodes.is_subset(&pool.nodes)).collect();
        let (mut quota, mut capacity) = (Resources::default(), Resources::default());
        sharing.iter().for_each(|other| quota.add(&other.quota));
        pool.nodes.ones().for_each(|node| capacity.add(&nodes[node].allocatable));
        // What no node has at all is a made-up unit, such as the output of a transformation.
        let is_real = |resource| is_gpu(resource) || anywhere.get(resource) > Amount::ZERO;
        for (resource, total) in quota.iter().filter(|(r, total)| is_real(r) && *total > capacity.get(r)) {
            let others = sharing.iter().filter(|other| other.quota.get(resource) > Amount::ZERO);
            let others: Vec<_> =
                others.map(|other| other.flavor).filter(|name| *name != pool.flavor).collect();
            let shared =
                if others.is_empty() { String::new() } else { format!(", with {}", others.join(", ")) };
            let message = format!(
                "has quota of {resource} that adds up to {}{shared}, above its nodes' capacity of {}. \
                 Jobs within their quota may have to wait for nodes.",
                figure(total, resource),
                figure(capacity.get(resource), resource),
            );
            report.add(Problem::QuotaAboveCapacity, format!("ResourceFlavor {}", pool.flavor), message);
        }
    }
}

/// The nominal quota of all queues and cohorts, by flavor.
fn quotas(setup: &Setup) -> BTreeMap<&Name, Resources> {
    let of_queues =
        setup.cluster_queues.values().filter(|it| !setup.dispatches(it)).flat_map(|queue| &queue.groups);
    let groups = of_queues.chain(setup.cohorts.values().flat_map(|cohort| &cohort.groups));
    let mut sums: BTreeMap<_, Resources> = BTreeMap::new();
    for each in groups.flat_map(|group| &group.flavors) {
        let nominal = each.quotas.iter().map(|quota| (&*quota.resource, quota.nominal));
        sums.entry(&each.flavor).or_default().add(&nominal.collect());
    }
    sums
}
