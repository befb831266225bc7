//! Room for a gang that holds quota while an autoscaler adds its nodes.
//!
//! It keeps a slot for each of its pods that fits, so that no other workload takes a node that has come.
//! These slots are not stored: a new scheduler finds them again before it admits anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::base::{NodeId, Tense, View, WorkloadKey, sorted};
use super::cache::Cache;
use super::flavors::Choice;
use super::nodes::Nodes;
use super::placement::{GangSlots, Part, Placer};
use crate::model::{Name, NodeAssignment, ScaleUp, Stage};

/// What a workload that waits for room was given, if an autoscaler can add nodes for it.
pub fn choice_of(cache: &mut Cache, key: WorkloadKey) -> Option<Arc<Choice>> {
    let held = cache[key].held.as_ref().filter(|held| held.allocation.stage == Stage::Placing)?;
    let assignments = &held.allocation.admission.assignments;
    if assignments.iter().any(|one| matches!(one.node_assignment, NodeAssignment::Placed(_))) {
        return None;
    }
    let assigned = |name: &Name| assignments.iter().find(|one| one.pod_set == *name);
    let sets: Vec<_> =
        cache[key].names.iter().map(|name| assigned(name).cloned().unwrap_or_default()).collect();
    cache.choice_of(key, &sets).ok().filter(|choice| choice.scales())
}

/// Keeps slots for as many of its pods as fit. Returns whether that changed anything.
pub fn keep_room(cache: &mut Cache, key: WorkloadKey, choice: &Choice) -> bool {
    let Some(usage_id) = cache[key].held.as_ref().map(|held| held.usage_id) else { return false };
    let runs = cache.without(usage_id, |cache| most_that_fit(cache.nodes(), &choice.parts));
    let mut slots = BTreeMap::<(usize, NodeId), u32>::new();
    for (part, run) in choice.parts.iter().zip(runs) {
        let nodes = run.into_iter().flat_map(|(node, pods)| std::iter::repeat_n(node, pods as usize));
        let sets = part.sets.iter().flat_map(|&(set, pods)| std::iter::repeat_n(set, pods as usize));
        sets.zip(nodes).for_each(|slot| *slots.entry(slot).or_default() += 1);
    }
    // Slots that are as good as others stay, or each move would wake those who wait.
    let is_news = cache.sound_slots(key) != Some(slots.values().sum());
    if is_news {
        cache.keep_slots(key, &slots);
    }
    is_news
}

/// A run for each part, with as many of its pods as fit beside those of the parts before it.
fn most_that_fit(nodes: &Nodes, parts: &[Part]) -> GangSlots {
    let view = View::new(Tense::Both, View::FOR_EVER);
    let (mut fitting, mut positions, mut found) = (Vec::new(), Vec::new(), GangSlots::new());
    for (at, part) in parts.iter().enumerate() {
        let at_most = Placer::counter(nodes, view).count(&part.demand, part.count).min(part.count);
        let (mut fit, mut most) = (0, at_most);
        while fit < most {
            // The count is usually exact, so it is tried first.
            let count = if most == at_most { most } else { (fit + 1).midpoint(most) };
            let trial = [&fitting[..], &[Part { count, ..part.clone() }]].concat();
            match Placer::new(nodes, &trial, view).place() {
                Some(slots) => (fit, found) = (count, slots),
                None => most = count - 1,
            }
        }
        if fit > 0 {
            fitting.push(Part { count: fit, ..part.clone() });
            positions.push(at);
        }
    }
    let mut runs = vec![Vec::new(); parts.len()];
    positions.into_iter().zip(found).for_each(|(at, run)| runs[at] = run);
    runs
}

/// How far it has come.
pub fn progress(cache: &Cache, key: WorkloadKey, choice: &Choice) -> ScaleUp {
    let sets = sorted(choice.parts[choice.fixed_parts..].iter().flat_map(|part| part.sets.iter().copied()));
    let mut progress = ScaleUp {
        flavors: sorted(sets.iter().flat_map(|set| choice.sets[set.0].flavors.values().cloned())),
        pod_sets: sets.iter().map(|&(set, pods)| (cache[key].names[set].clone(), pods)).collect(),
        ..ScaleUp::default()
    };
    let Some(held) = &cache[key].held else { return progress };
    for &node in cache.nodes().used_by(held.usage_id) {
        let here: u32 =
            progress.pod_sets.iter().map(|set| cache.nodes().placed(held.usage_id, &set.0, node).1).sum();
        progress.found += here;
        progress.nodes += u32::from(here > 0);
    }
    progress
}
