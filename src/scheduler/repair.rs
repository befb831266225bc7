//! Slots for workloads that hold quota already: after admission checks, and when a placement breaks.

use std::collections::BTreeMap;

use super::base::{NodeId, Stay, Tense, View, WorkloadKey};
use super::cache::Cache;
use super::explain::{no_node_for, unplaced};
use super::flavors::Choice;
use super::placement::{Census, Draft, Placer, Rule, RuleTest, Run, deal};
use super::workloads::WorkloadInfo;
use crate::model::{
    Allocation, Blocker, Cause, Kept, Level, Name, NodeAssignment, Placement, Stage, Time, after,
};

/// A pod set's ranks in order: runs that stay on their node, and runs that need a new one.
type Ranks = Vec<(Option<NodeId>, u32)>;

/// What a workload holds, with a new placement. Nothing is charged.
pub fn place_again(
    cache: &mut Cache,
    key: WorkloadKey,
    kept: &[Kept],
    shun: &[Name],
) -> Result<Allocation, Blocker> {
    let held = cache[key].held.as_ref().ok_or_else(holds_nothing)?;
    let (usage_id, mut allocation) = (held.usage_id, held.allocation.clone());
    let assignments = &mut allocation.admission.assignments;
    let position = |name: &Name| assignments.iter().position(|one| one.pod_set == *name);
    let positions: Vec<_> = cache[key].names.iter().map(position).collect();
    // Its pods may since have got volumes that tie each to other nodes, which only kube-scheduler follows.
    for (set, at) in cache[key].pod_sets.sets.iter().zip(&positions) {
        let topology = &set.shape.topology;
        let is_free = !matches!(topology.level, Level::Required(_)) && topology.slices.is_empty();
        if let Some(at) = at.filter(|_| set.shape.unmodelled.is_some() && is_free)
            && matches!(assignments[at].node_assignment, NodeAssignment::Placed(_))
        {
            assignments[at].node_assignment = NodeAssignment::QuotaOnly;
        }
    }
    let old: Vec<_> =
        positions.iter().map(|at| at.map(|at| assignments[at].clone()).unwrap_or_default()).collect();
    let choice = &cache.choice_of(key, &old).map_err(|why| {
        let flavor = assignments.iter().flat_map(|one| one.flavors.values()).next();
        Blocker::FlavorUnfit { flavor: flavor.cloned().unwrap_or_default(), why }
    })?;
    let old = old.into_iter().map(|set| match set.node_assignment {
        NodeAssignment::Placed(placement) => placement,
        _ => Placement::new(),
    });
    let old = old.collect();
    let search = |cache: &Cache| Move { cache, workload: &cache[key], choice, old, kept, shun }.search();
    for (set, placement) in cache.without(usage_id, search)? {
        if let Some(at) = positions[set] {
            assignments[at].node_assignment = NodeAssignment::Placed(placement);
        }
    }
    Ok(allocation)
}

pub fn holds_nothing() -> Blocker {
    let (message, advice) = ("It holds no quota.".into(), "Wait for it to be admitted again.".into());
    Blocker::Outside { cause: Cause::Evicted, message, advice }
}

/// The search for a new placement, with the workload out of the ledgers.
struct Move<'a> {
    cache: &'a Cache,
    workload: &'a WorkloadInfo,
    choice: &'a Choice,
    /// The placement of each pod set.
    old: Vec<Placement>,
    kept: &'a [Kept],
    shun: &'a [Name],
}

impl Move<'_> {
    fn search(&self) -> Result<Vec<(usize, Placement)>, Blocker> {
        let Self { cache, workload, choice, .. } = *self;
        let end = match workload.held.as_ref().map(|held| (held.allocation.stage, held.outlook.until)) {
            Some((Stage::Admitted(_), until)) => until,
            _ => workload.span.map_or(Time::MAX_UTC, |span| after(cache.now(), span)),
        };
        let stay = if workload.preemptible { Stay::Preemptible(cache.now()) } else { Stay::Until(end) };
        let nodes = cache.nodes();
        let avoided = |node| workload.avoid.contains(nodes.key(node));
        let had = |node| self.old.iter().flatten().any(|slot| slot.0 == *nodes.key(node));
        // It may stay on its own nodes even if they have been reserved since.
        for (stay, lingering) in [(stay, true), (Stay::Exempt, true), (stay, false), (Stay::Exempt, false)] {
            let reserved = |node| stay == Stay::Exempt && !nodes[node].bookings.is_empty() && !had(node);
            let shun = |node| self.shun.contains(nodes.key(node)) || reserved(node);
            let plain = Placer::new(cache.nodes(), &choice.parts, View::new(Tense::Both, stay));
            let avoid = if workload.avoid.is_empty() { None } else { Some(&avoided as _) };
            if let Some(found) = self.attempt(&Placer { shun: &shun, avoid, ..plain }, lingering) {
                return Ok(found);
            }
        }
        let lack = no_node_for(cache, choice).or_else(|| unplaced(cache, &choice.parts, false));
        Err(lack.unwrap_or_else(|| match self.kept.is_empty() && self.shun.is_empty() {
            true => Blocker::Reserved,
            false => Blocker::Outside {
                cause: Cause::Capacity,
                message: "The other nodes have no room for the pods that must move.".into(),
                advice: "Wait for running jobs to end.".into(),
            },
        }))
    }

    /// With `lingering`, slots that are still good stay where they are, as kept ones always do.
    fn attempt(&self, placer: &Placer, lingering: bool) -> Option<Vec<(usize, Placement)>> {
        let (mut draft, mut sets) = (placer.draft(), Vec::new());
        for (at, part) in self.choice.parts.iter().enumerate() {
            sets.extend(
                part.sets.iter().map(|&(set, count)| (at, set, self.keep(&mut draft, at, set, count))),
            );
        }
        if lingering {
            draft.avoiding = true;
            sets.iter_mut()
                .for_each(|(part, set, ranks)| self.linger(placer, &mut draft, *part, *set, ranks));
            draft.avoiding = false;
        }
        let slots = placer.complete(&draft)?;
        let fresh = |(run, old): (&Run, &Run)| run[old.len()..].iter().rev().copied().collect();
        let mut fresh: Vec<Run> = slots.iter().zip(&draft.slots).map(fresh).collect();
        let placements = sets.into_iter().map(|(part, set, ranks)| {
            let mut placement = Placement::new();
            for (node, count) in ranks {
                match node {
                    Some(node) => deal(placer.nodes, &mut vec![(node, count)], count, &mut placement),
                    None => deal(placer.nodes, &mut fresh[part], count, &mut placement),
                }
            }
            let run = placement.iter().filter_map(|(node, pods)| Some((placer.nodes.find(node)?, *pods)));
            placer.keeps_slices(&self.choice.parts[part].demand, &run.collect()).then_some((set, placement))
        });
        placements.collect()
    }

    /// Places the kept slots of a pod set at the ranks that they had.
    fn keep(&self, draft: &mut Draft, part: usize, set: usize, count: u32) -> Ranks {
        let (name, from) = (&self.workload.names[set], draft.slots[part].len());
        let mut kept = BTreeMap::<&Name, u32>::new();
        for slots in self.kept.iter().filter(|slots| slots.pod_set == *name) {
            let sum = kept.entry(&slots.node).or_default();
            *sum = sum.saturating_add(slots.count);
        }
        let mut left = count;
        let mut stays = |node: &Name, pods: u32| {
            let id = self.cache.nodes().find(node)?;
            let slots = kept.get_mut(node)?;
            let staying = pods.min(*slots).min(left);
            (*slots, left) = (*slots - staying, left - staying);
            (staying > 0).then_some((id, staying)).inspect(|_| draft.slots[part].push((id, staying)))
        };
        let staying: Vec<_> = self.old[set].iter().map(|(node, pods)| stays(node, *pods)).collect();
        let mut ranks = Ranks::new();
        for (stay, (_, pods)) in staying.into_iter().zip(&self.old[set]) {
            let moving = (pods - stay.map_or(0, |stay| stay.1)).min(left);
            left -= moving;
            ranks.extend([stay.map_or((None, 0), |(node, pods)| (Some(node), pods)), (None, moving)]);
        }
        ranks.push((None, left));
        draft.commit(part, from);
        ranks
    }

    fn linger(&self, placer: &Placer, draft: &mut Draft, part: usize, set: usize, ranks: &mut Ranks) {
        // A slot that was given back has not kept others out of its domain.
        let census = Census::new(placer, &draft.slots);
        let is_repelled = |node| {
            let repels = |rule: &Rule| matches!(rule.test, RuleTest::AtMost(_));
            census.as_ref().is_some_and(|census| !census.allows(part, node, repels))
        };
        // `keep` made two entries for each old slot, and the second is the one that would move.
        for ((node, _), moving) in self.old[set].iter().zip(ranks.iter_mut().skip(1).step_by(2)) {
            let Some(node) = placer.nodes.find(node) else { continue };
            if moving.1 > 0 && placer.capacity(draft, part, node) >= moving.1 && !is_repelled(node) {
                moving.0 = Some(node);
                draft.slots[part].push((node, moving.1));
                draft.commit(part, draft.slots[part].len() - 1);
            }
        }
    }
}
