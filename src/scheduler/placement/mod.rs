//! Finds a node for every pod of a gang, or for none. It reads the ledgers and changes nothing.
//!
//! Packing keeps whole nodes free first and uses few nodes second. For pods of one shape it finds
//! a placement whenever there is one. For mixed shapes it is a heuristic. Among nodes that pack alike, those
//! that the pods prefer come first.

mod constrained;
mod rules;
mod topology;

use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use self::rules::{Census, Rule, RuleTest};
use crate::model::{Amount, Placement};
use crate::scheduler::base::{Footprint, Id, NodeId, PoolId, Stay, View};
use crate::scheduler::nodes::{
    Layout, Levels, NO_GPUS, Nodes, Seeker, buckets_holding, partly_used_buckets, untouched_buckets,
};

/// A set of pod sets, by position. Kueue allows 18 pod sets.
pub type SetMask = u64;

/// Pods that are alike in all that placement looks at, perhaps from several pod sets.
#[derive(Clone, Debug)]
pub struct Part {
    /// Pod sets and their counts, in rank order.
    pub sets: Vec<(usize, u32)>,
    pub count: u32,
    pub mask: SetMask,
    pub apart: SetMask,
    pub group: Option<usize>,
    pub demand: Demand,
}

/// What decides how many pods of a part fit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Demand {
    pub pod: Arc<Footprint>,
    pub pool: PoolId,
    pub one_per_node: bool,
    /// It takes the room of spare pods whose priority is below this.
    pub displaces_below: i32,
    pub topology: Option<Spread>,
    /// Counts of slots leave these out, and so are upper bounds.
    pub rules: Arc<[Rule]>,
}

/// A topology request, with levels as depths in the flavor's topology.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub levels: Levels,
    pub level: Option<usize>,
    pub required: bool,
    /// Each run of this many pods stays in one domain of this level. Widest first.
    pub slices: Vec<(usize, u32)>,
}

impl Demand {
    pub fn without_topology(&self) -> Self {
        Self { topology: None, ..self.clone() }
    }

    /// Its own, and those of its rules.
    pub fn pools(&self) -> impl Iterator<Item = PoolId> {
        let of_rule =
            |rule: &Rule| if let RuleTest::Even { among, .. } = rule.test { Some(among) } else { None };
        self.rules.iter().filter_map(of_rule).chain([self.pool])
    }

    /// The level of which one domain must hold all its pods, if there is one.
    pub fn required_level<'a>(&self, nodes: &'a Nodes) -> Option<(&'a Layout, usize)> {
        let spread = self.topology.as_ref().filter(|spread| spread.required)?;
        nodes.layout(&spread.levels).zip(spread.level)
    }

    pub fn is_sliced(&self) -> bool {
        self.topology.as_ref().is_some_and(|spread| !spread.slices.is_empty())
    }
}

/// Nodes in rank order, each with its number of pods.
pub type Run = Vec<(NodeId, u32)>;
/// A run for each part.
pub type GangSlots = Vec<Run>;

#[derive(Clone, Copy)]
pub struct Placer<'a> {
    pub nodes: &'a Nodes,
    pub parts: &'a [Part],
    pub view: View,
    /// Nodes that it must not use.
    pub shun: &'a dyn Fn(NodeId) -> bool,
    /// Nodes to use only when the others do not suffice.
    pub avoid: Option<&'a dyn Fn(NodeId) -> bool>,
    /// Whether the room of spare pods counts as free.
    pub displaces: bool,
}

/// A placement under way.
#[derive(Clone)]
pub struct Draft {
    pub slots: GangSlots,
    taken: FxHashMap<NodeId, Vec<(usize, u32)>>,
    /// Whether avoided nodes are out of bounds for now.
    pub avoiding: bool,
}

impl Draft {
    /// Makes later searches see the slots of `part`, from `from` on.
    pub fn commit(&mut self, part: usize, from: usize) {
        for &(node, count) in &self.slots[part][from..] {
            self.taken.entry(node).or_default().push((part, count));
        }
    }
}

impl<'a> Placer<'a> {
    pub fn new(nodes: &'a Nodes, parts: &'a [Part], view: View) -> Self {
        Self { nodes, parts, view, shun: &|_| false, avoid: None, displaces: true }
    }

    /// One that only counts.
    pub fn counter(nodes: &'a Nodes, view: View) -> Self {
        Self::new(nodes, &[], view)
    }

    pub fn draft(&self) -> Draft {
        Draft { slots: vec![Vec::new(); self.parts.len()], taken: FxHashMap::default(), avoiding: false }
    }

    pub fn place(&self) -> Option<GangSlots> {
        self.complete(&self.draft())
    }

    /// Places the pods that `start` has not. The new slots follow the old in each run.
    pub fn complete(&self, start: &Draft) -> Option<GangSlots> {
        // A spare pod takes its time to stop, so room that is free already comes first.
        let gently =
            (self.displaces && self.nodes.has_spares()).then_some(Self { displaces: false, ..*self });
        gently.iter().chain([self]).find_map(|placer| placer.in_some_order(start))
    }

    fn in_some_order(&self, start: &Draft) -> Option<GangSlots> {
        let mut order: Vec<usize> = (0..self.parts.len()).collect();
        let mut slots = self.in_order(start, &order);
        let could_fit = |&part: &usize| {
            let missing = self.missing(start, part);
            self.count(&self.parts[part].demand, missing) >= missing
        };
        if slots.is_none() && order.len() > 1 && order.iter().all(could_fit) {
            // The largest pods may have taken the only nodes that others can use.
            order.sort_by_cached_key(|&part| {
                self.count(&self.parts[part].demand, u32::MAX) / self.parts[part].count
            });
            slots = self.in_order(start, &order).or_else(|| {
                order.reverse();
                self.in_order(start, &order)
            });
        }
        slots
    }

    fn has_rules(&self) -> bool {
        self.parts.iter().any(|part| !part.demand.rules.is_empty())
    }

    fn in_order(&self, start: &Draft, order: &[usize]) -> Option<GangSlots> {
        if self.has_rules() {
            return self.in_order_by_rules(start, order);
        }
        let mut draft = start.clone();
        let mut rest = order.to_vec();
        while let Some(&first) = rest.first() {
            let group = self.parts[first].group;
            let together: Vec<usize>;
            (together, rest) =
                rest.iter().partition(|&&p| p == first || (group.is_some() && self.parts[p].group == group));
            let spreads = together.iter().filter_map(|&part| self.parts[part].demand.topology.as_ref());
            let spreads = spreads.filter(|spread| spread.level.is_some() || !spread.slices.is_empty());
            match spreads.max_by_key(|spread| (spread.required, spread.level)) {
                Some(spread) => draft = self.arrange(&draft, &together, spread)?,
                None => together.iter().try_for_each(|&part| self.pack(&mut draft, part))?,
            }
        }
        Some(draft.slots)
    }

    fn missing(&self, draft: &Draft, part: usize) -> u32 {
        self.parts[part].count.saturating_sub(draft.slots[part].iter().map(|slot| slot.1).sum())
    }

    /// Whether these exact slots fit.
    pub fn holds(&self, slots: &GangSlots) -> bool {
        let mut draft = self.draft();
        let has_room = slots.iter().enumerate().all(|(part, run)| {
            let fits = run.iter().all(|&(node, count)| self.capacity(&draft, part, node) >= count);
            if fits && part + 1 < slots.len() {
                draft.slots[part].clone_from(run);
                draft.commit(part, 0);
            }
            fits
        });
        has_room && (!self.has_rules() || self.binds(&self.draft().slots, slots))
    }

    /// How many more pods of `part` the node takes.
    pub fn capacity(&self, draft: &Draft, part: usize, node: NodeId) -> u32 {
        let Part { demand, apart, .. } = &self.parts[part];
        if (self.shun)(node) || (draft.avoiding && self.avoid.is_some_and(|avoid| avoid(node))) {
            return 0;
        }
        let Some(taken) = draft.taken.get(&node) else { return self.capacity_alone(demand, node) };
        let keeps_off = taken.iter().any(|&(other, _)| self.parts[other].mask & apart != 0);
        if keeps_off { 0 } else { self.capacity_beside(demand, node, taken) }
    }

    pub fn capacity_alone(&self, demand: &Demand, node: NodeId) -> u32 {
        let is_planning = matches!(self.view, View { stay: Stay::Planning, own: None, .. });
        let has_gpus = !(is_planning && self.nodes.unreserved_gpus(node) < demand.pod.gpus)
            && self.nodes.gpu_index(self.view.tense).gpus_of(node) >= Some(demand.pod.gpus);
        if has_gpus { self.capacity_beside(demand, node, &[]) } else { 0 }
    }

    fn capacity_beside(&self, demand: &Demand, node: NodeId, taken: &[(usize, u32)]) -> u32 {
        if !self.nodes.pool(demand.pool).contains(node.index()) {
            return 0;
        }
        let displaces_below = if self.displaces { demand.displaces_below } else { i32::MIN };
        let seeker = Seeker { pod: &demand.pod, pool: demand.pool, displaces_below, view: &self.view };
        let beside = taken.iter().map(|&(other, pods)| (&*self.parts[other].demand.pod, pods));
        let pods = self.nodes.capacity(node, seeker, beside);
        if demand.one_per_node { pods.min(1) } else { pods }
    }

    /// How many such pods fit, within one domain if that is required. It stops counting at `enough`.
    pub fn count(&self, demand: &Demand, enough: u32) -> u32 {
        if let Some(spread) = demand.topology.as_ref().filter(|spread| spread.required) {
            return self.count_in_one_domain(demand, spread, enough);
        }
        let mut found = 0u32;
        for node in self.nodes.with_gpus(demand.pool, demand.pod.gpus, self.view.tense) {
            found = found.saturating_add(self.capacity_alone(demand, node));
            if found >= enough {
                break;
            }
        }
        found
    }

    fn pack(&self, draft: &mut Draft, part: usize) -> Option<()> {
        let first = draft.slots[part].len();
        for avoiding in [true, false] {
            let (from, missing) = (draft.slots[part].len(), self.missing(draft, part));
            if missing == 0 || (avoiding && self.avoid.is_none()) {
                continue;
            }
            draft.avoiding = avoiding;
            let run = self.pick(draft, part, missing);
            draft.slots[part].extend(run);
            if avoiding || self.parts.len() > 1 {
                draft.commit(part, from);
            }
        }
        draft.avoiding = false;
        let levels = self.parts[part].demand.topology.as_ref().map(|spread| &spread.levels);
        if let Some(layout) = levels.and_then(|levels| self.nodes.layout(levels)) {
            draft.slots[part][first..].sort_by_key(|slot| layout.position(slot.0));
        }
        (self.missing(draft, part) == 0).then_some(())
    }

    /// Slots for `wanted` pods, or for as many as fit.
    fn pick(&self, draft: &Draft, part: usize, wanted: u32) -> Run {
        let gpus = self.parts[part].demand.pod.gpus;
        let (partly_used, untouched) = (partly_used_buckets(gpus), untouched_buckets(gpus));
        if gpus == Amount::ZERO {
            // Work without GPUs goes where it strands the fewest.
            let one = self.in_buckets(draft, part, NO_GPUS).find(|(.., pods)| *pods >= wanted);
            let many = || self.fill(draft, part, wanted, buckets_holding(gpus)).0;
            return one.map_or_else(many, |(_, node, _)| vec![(node, wanted)]);
        }
        let (mut run, mut last_bucket) = self.fill(draft, part, wanted, partly_used.clone().rev());
        if last_bucket.is_none() {
            (run, last_bucket) = self.fill(draft, part, wanted, untouched.rev().chain(partly_used.rev()));
        }
        // The roomiest nodes came first. What was left for the last goes on the tightest that holds it.
        if let (Some(last), Some(last_bucket)) = (run.last_mut(), last_bucket) {
            let tighter = buckets_holding(gpus * last.1).take_while(|&bucket| bucket < last_bucket);
            if let Some((_, node, _)) =
                self.in_buckets(draft, part, tighter).find(|(.., pods)| *pods >= last.1)
            {
                last.0 = node;
            }
        }
        run
    }

    /// Fills nodes in order. Returns the bucket of the last one too, if all pods have a slot.
    fn fill(
        &self,
        draft: &Draft,
        part: usize,
        wanted: u32,
        order: impl Iterator<Item = usize>,
    ) -> (Run, Option<usize>) {
        let (mut run, mut left) = (Run::new(), wanted);
        for (bucket, node, pods) in self.in_buckets(draft, part, order) {
            run.push((node, pods.min(left)));
            left -= pods.min(left);
            if left == 0 {
                return (run, Some(bucket));
            }
        }
        (run, None)
    }

    fn in_buckets(
        &self,
        draft: &Draft,
        part: usize,
        order: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = (usize, NodeId, u32)> {
        let (gpu_index, tiers) =
            (self.nodes.gpu_index(self.view.tense), self.nodes.tiers(self.parts[part].demand.pool));
        let order = order.filter(|&bucket| gpu_index.has_nodes(bucket));
        let order = order.flat_map(move |bucket| tiers.clone().map(move |tier| (bucket, tier)));
        let nodes = order
            .flat_map(move |(bucket, tier)| gpu_index.nodes(bucket, tier).map(move |node| (bucket, node)));
        let slots = nodes.map(move |(bucket, node)| (bucket, node, self.capacity(draft, part, node)));
        slots.filter(|found| found.2 > 0)
    }
}

/// Moves `count` slots from the end of `reversed` to a placement.
pub fn deal(nodes: &Nodes, reversed: &mut Run, mut count: u32, placement: &mut Placement) {
    while count > 0
        && let Some((node, pods)) = reversed.pop()
    {
        let (name, dealt) = (nodes.key(node), pods.min(count));
        match placement.last_mut() {
            Some(last) if last.0 == *name => last.1 += dealt,
            _ => placement.push((name.clone(), dealt)),
        }
        reversed.extend((pods > dealt).then_some((node, pods - dealt)));
        count -= dealt;
    }
}
