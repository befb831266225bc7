//! How much larger a gang can be made with idle quota and room. Nothing is charged here.

use crate::model::{Admission, Assignment, Name, NodeAssignment};
use crate::scheduler::base::{NodeId, Stay, Tense, View, WorkloadKey};
use crate::scheduler::cache::{Cache, Plan};
use crate::scheduler::flavors::Choice;
use crate::scheduler::placement::{Part, Placer};

#[derive(Clone, Copy)]
pub struct Growth {
    pub workload: WorkloadKey,
    pub may_borrow: bool,
    /// Nobody has heard of its admission, so all of its slots may move.
    pub is_new: bool,
}

/// The admission with as many more pods as fit, if any do.
pub fn larger(cache: &mut Cache, growth: Growth) -> Option<Admission> {
    let key = growth.workload;
    let (set, assignment) = cache.elastic_set(key)?;
    let (workload, held) = (&cache[key], cache[key].held.as_ref()?);
    let most = workload.elastic.as_ref()?.most.min(workload.pod_sets.sets[set].count);
    let is_open = cache.config().locals()[workload.local].open_to == Some(held.queue);
    let most =
        most.checked_sub(assignment.count).filter(|_| is_open && held.allocation.leaving.is_empty())?;
    let until = held.outlook.until;
    let stay = if workload.preemptible { Stay::Preemptible(until) } else { Stay::Until(until) };
    let view = View::new(Tense::Both, stay);
    let (most, ()) = largest(most, |pods| has_quota(cache, growth, pods, &view).then_some(()))?;

    let (queue, usage_id, mut admission) = (held.queue, held.usage_id, held.allocation.admission.clone());
    let find = |name: &Name| admission.assignments.iter().find(|it| it.pod_set == *name).cloned();
    let mut sets: Vec<Assignment> = workload.names.iter().map(find).collect::<Option<_>>()?;
    let choice = cache.choice_of(key, &sets).ok()?;
    // An admission check has seen only the pods that it was admitted with.
    if choice.checks(cache.queue(queue)).next().is_some() {
        return None;
    }
    if growth.is_new {
        let count = sets[set].count;
        let place_all = |pods| {
            sets[set].count = count + pods;
            let choice = cache.choice_of(key, &sets).ok()?;
            let slots = cache.without(usage_id, |cache| {
                let avoid = |node| cache[key].avoid.contains(cache.nodes().key(node));
                Placer { avoid: Some(&avoid), ..Placer::new(cache.nodes(), &choice.parts, view) }.place()
            })?;
            Some(Plan { queue, choice, slots })
        };
        let (_, plan) = largest(most, place_all)?;
        return Some(plan.admission(cache, key));
    }
    let (_, added) = largest(most, |pods| place_beside(cache, key, &choice, view, pods))?;
    let grown = admission.assignments.iter_mut().find(|it| it.pod_set == sets[set].pod_set)?;
    grown.set_pods(&[grown.pod_nodes(), added].concat());
    Some(admission)
}

/// The largest number from 1 to `most` that has an answer, given that every smaller one then has.
fn largest<T>(most: u32, mut attempt: impl FnMut(u32) -> Option<T>) -> Option<(u32, T)> {
    let (mut best, mut most) = ((1, (most > 0).then(|| attempt(1))??), most);
    while best.0 < most {
        let middle = most - (most - best.0) / 2;
        match attempt(middle) {
            Some(found) => best = (middle, found),
            None => most = middle - 1,
        }
    }
    Some(best)
}

fn has_quota(cache: &Cache, Growth { workload, may_borrow, .. }: Growth, pods: u32, view: &View) -> bool {
    let (Some(gang), Some(held)) = (cache.gang(workload), &cache[workload].held) else { return false };
    let (ledger, charge) = (cache.ledger(), gang.charge(pods));
    (may_borrow || !charge.iter().any(|(cell, amount)| ledger[held.queue].borrows(cell, amount)))
        && ledger.shortage(held.queue, &charge, view).is_none()
        && !ledger.is_withheld(held.queue, &charge)
        && cache.elastic_set(workload).is_some_and(|(set, _)| {
            cache.limit_on(workload, cache[workload].pod_sets.pods[set].gpus * pods).is_none()
        })
}

/// Nodes for more pods, in the topology domain of rank 0 where the gang requires or prefers one.
fn place_beside(
    cache: &Cache,
    key: WorkloadKey,
    choice: &Choice,
    view: View,
    count: u32,
) -> Option<Vec<Option<Name>>> {
    let (set, assignment) = cache.elastic_set(key)?;
    let NodeAssignment::Placed(placement) = &assignment.node_assignment else {
        return Some(vec![None; count as usize]);
    };
    let (nodes, shunned) = (cache.nodes(), &cache[key].elastic.as_ref()?.shun);
    let part = choice.parts.iter().find(|part| part.sets.iter().any(|it| it.0 == set))?;
    let (home, spread) = (nodes.find(&placement.first()?.0)?, part.demand.topology.as_ref());
    let levels = spread.and_then(|it| it.levels.get(..=it.level?)).unwrap_or_default();
    let label = |node: NodeId, level: &String| nodes[node].spec.as_ref().and_then(|it| it.labels.get(level));
    let is_away = |node| levels.iter().any(|level| label(node, level) != label(home, level));
    let shun =
        |node| shunned.contains(nodes.key(node)) || (spread.is_some_and(|it| it.required) && is_away(node));
    let avoid = |node| is_away(node) || cache[key].avoid.contains(nodes.key(node));
    let parts = [Part { sets: vec![(set, count)], count, demand: part.demand.without_topology(), ..*part }];
    let slots = Placer { shun: &shun, avoid: Some(&avoid), ..Placer::new(nodes, &parts, view) }.place()?;
    let each =
        |&(node, pods): &(NodeId, u32)| std::iter::repeat_n(Some(nodes.key(node).clone()), pods as usize);
    Some(slots.iter().flatten().flat_map(each).collect())
}
