//! Placement of a gang that has rules about other pods.
//!
//! Parts that must be near each other are placed together, in one region after another, tightest first.
//! Within a region the usual packing applies, unless each pod changes where the next may go.

use std::collections::VecDeque;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::rules::{Census, Rule, RuleTest};
use super::{Draft, GangSlots, Placer, Run};
use crate::scheduler::base::{Id, NodeId, connected};
use crate::scheduler::nodes::{Layout, buckets_holding};

/// How many regions with enough room are tried for one group of parts.
const MOST_REGIONS: u32 = 256;

/// Ways to narrow a region, in the order in which they are tried: to one domain of a level, or not at all.
type Narrowing<'a> = Vec<Option<(&'a Layout, usize)>>;

/// A node, and how many pods of each part of the group it takes.
type Room = (NodeId, Vec<u32>);

struct Search<'a> {
    placer: &'a Placer<'a>,
    group: &'a [usize],
    start: &'a Draft,
    census: Census<'a>,
    tries: u32,
}

impl Placer<'_> {
    pub(super) fn in_order_by_rules(&self, start: &Draft, order: &[usize]) -> Option<GangSlots> {
        let seeks = |a: usize, b: usize| {
            self.parts[a]
                .demand
                .rules
                .iter()
                .any(|it| it.test == RuleTest::Some && self.parts[b].has(it.mark))
        };
        let tied = |a: usize, b: usize| {
            seeks(a, b)
                || seeks(b, a)
                || self.parts[a].group.is_some_and(|it| Some(it) == self.parts[b].group)
        };
        let mut draft = start.clone();
        for group in connected(self.followers_last(order.to_vec()), tied) {
            let group = self.followers_last(group);
            let avoiding = [true, false].into_iter().filter(|avoiding| !avoiding || self.avoid.is_some());
            let drafts = avoiding.map(|avoiding| Draft { avoiding, ..draft.clone() });
            draft = { drafts }.find_map(|start| self.place_group(&start, &group))?;
        }
        self.binds(&start.slots, &draft.slots).then_some(draft.slots)
    }

    /// Whether kube-scheduler binds the slots that `all` has beyond those of `placed`.
    pub(super) fn binds(&self, placed: &GangSlots, all: &GangSlots) -> bool {
        let added: Vec<_> = all.iter().zip(placed).map(|(all, placed)| &all[placed.len()..]).collect();
        Census::new(self, placed).is_some_and(|census| census.binds(&added))
    }

    fn place_group(&self, start: &Draft, group: &[usize]) -> Option<Draft> {
        let census = Census::new(self, &start.slots)?;
        let mut search = Search { placer: self, group, start, census, tries: MOST_REGIONS };
        let (rooms, narrowings) = (search.survey(), search.narrowings()?);
        search.within(&Vec::from_iter(&rooms), &narrowings)
    }
}

impl<'a> Search<'a> {
    /// Whether what a rule allows depends on where the group's own pods go.
    fn is_open(&self, rule: &Rule) -> bool {
        !matches!(rule.test, RuleTest::AtMost(_))
            && self.group.iter().any(|&it| self.placer.parts[it].has(rule.mark))
    }

    fn survey(&self) -> Vec<Room> {
        let (placer, mut rooms) = (self.placer, FxHashMap::<NodeId, Vec<u32>>::default());
        for (at, &part) in self.group.iter().enumerate() {
            let found =
                placer.in_buckets(self.start, part, buckets_holding(placer.parts[part].demand.pod.gpus));
            for (_, node, pods) in
                found.filter(|it| self.census.allows(part, it.1, |rule| !self.is_open(rule)))
            {
                rooms.entry(node).or_insert_with(|| vec![0; self.group.len()])[at] = pods;
            }
        }
        rooms.into_iter().collect()
    }

    fn narrowings(&self) -> Option<Vec<Narrowing<'a>>> {
        let (placer, mut all, mut keys) = (self.placer, Vec::new(), Vec::new());
        let spreads = self.group.iter().filter_map(|&part| placer.parts[part].demand.topology.as_ref());
        if let Some(spread) = spreads.max_by_key(|spread| (spread.required, spread.level))
            && let Some(level) = spread.level
        {
            let layout = placer.nodes.layout(&spread.levels)?;
            let widening = (0..=level).rev().map(|level| Some((layout, level))).chain([None]);
            all.push(widening.take(if spread.required { 1 } else { usize::MAX }).collect());
        }
        for &part in self.group {
            for rule in placer.parts[part].demand.rules.iter() {
                if rule.test == RuleTest::Some && self.is_open(rule) && !keys.contains(&&rule.key) {
                    keys.push(&rule.key);
                    let domain = Some((placer.nodes.layout(&rule.key)?, 0));
                    let has_company = self.census.has_more_than(part, rule.mark, 0);
                    all.push(if has_company { vec![None, domain] } else { vec![domain, None] });
                }
            }
        }
        Some(all)
    }

    fn within(&mut self, region: &[&Room], narrowings: &[Narrowing]) -> Option<Draft> {
        let Some((ways, rest)) = narrowings.split_first() else {
            self.tries = self.tries.checked_sub(1)?;
            return self.slack(region).and_then(|_| self.fill(region));
        };
        ways.iter().find_map(|way| match *way {
            None => self.within(region, rest),
            Some((layout, level)) => {
                self.domains(region, layout, level).iter().find_map(|domain| self.within(domain, rest))
            }
        })
    }

    /// How many more pods a region takes than the group has left, if it takes those of each part.
    fn slack(&self, region: &[&Room]) -> Option<u64> {
        let spare = |(at, &part): (usize, &usize)| {
            let pods: u64 = region.iter().map(|room| u64::from(room.1[at])).sum();
            pods.checked_sub(self.placer.missing(self.start, part).into())
        };
        self.group.iter().enumerate().map(spare).sum()
    }

    /// Those that have enough room and all the slots that the group has already.
    fn domains<'r>(&self, region: &[&'r Room], layout: &Layout, level: usize) -> Vec<Vec<&'r Room>> {
        let mut domains = FxHashMap::<usize, Vec<&Room>>::default();
        for &room in region {
            layout
                .domain_of(room.0, level)
                .into_iter()
                .for_each(|at| domains.entry(at).or_default().push(room));
        }
        let placed = || self.group.iter().flat_map(|&part| &self.start.slots[part]);
        let pool = self.placer.parts[self.group[0]].demand.pool;
        let ranked = domains.into_iter().filter_map(|(at, rooms)| {
            let liking = self.placer.nodes.liking(pool, rooms.iter().map(|room| room.0));
            let rank = (self.slack(&rooms)?, std::cmp::Reverse(liking), at);
            placed().all(|slot| layout.domain_of(slot.0, level) == Some(at)).then_some((rank, rooms))
        });
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_unstable_by_key(|domain| domain.0);
        ranked.into_iter().map(|domain| domain.1).collect()
    }

    fn fill(&self, region: &[&Room]) -> Option<Draft> {
        let region: FixedBitSet = region.iter().map(|room| room.0.index()).collect();
        let (mut draft, mut census) = (Draft { avoiding: false, ..self.start.clone() }, self.census.clone());
        let mut rest = self.group.to_vec();
        while !rest.is_empty() {
            // A part may have to wait for the one that it must be near.
            let placed =
                |(at, &part): (usize, &usize)| Some((at, self.run_of(part, &draft, &census, &region)?));
            let (at, run) = rest.iter().enumerate().find_map(placed)?;
            let part = rest.remove(at);
            let from = draft.slots[part].len();
            census.add_run(part, &run);
            draft.slots[part].extend(run);
            draft.commit(part, from);
        }
        let added = draft.slots.iter().zip(&self.start.slots).map(|(all, old)| &all[old.len()..]);
        self.census.clone().binds(&Vec::from_iter(added)).then_some(draft)
    }

    fn run_of(&self, part: usize, draft: &Draft, census: &Census<'a>, region: &FixedBitSet) -> Option<Run> {
        let (demand, limit) = (&self.placer.parts[part].demand, census.widest_limit(part));
        let shun = |node: NodeId| {
            !region.contains(node.index()) || (limit.is_none() && !census.allows(part, node, |_| true))
        };
        let placer = Placer { shun: &shun, avoid: None, ..*self.placer };
        let from = draft.slots[part].len();
        let arranged = demand.topology.as_ref().filter(|spread| spread.level.is_some() || demand.is_sliced());
        match (limit, arranged) {
            (Some(limit), _) => placer.one_by_one(draft, part, census.clone(), limit),
            (None, Some(spread)) => Some(placer.arrange(draft, &[part], spread)?.slots[part].split_off(from)),
            (None, None) => {
                let mut draft = draft.clone();
                placer.pack(&mut draft, part).map(|()| draft.slots[part].split_off(from))
            }
        }
    }
}

impl Placer<'_> {
    /// Goes round the domains of `rule`, and fills the tightest nodes of each as far as the rules allow.
    fn one_by_one(
        &self,
        draft: &Draft,
        part: usize,
        mut census: Census,
        (rule, layout): (&Rule, &Layout),
    ) -> Option<Run> {
        let demand = &self.parts[part].demand;
        let (mut lines, mut positions) = (Vec::<(VecDeque<_>, bool)>::new(), FxHashMap::default());
        for (_, node, pods) in self.in_buckets(draft, part, buckets_holding(demand.pod.gpus)) {
            let at = *positions.entry(layout.domain_of(node, 0)).or_insert(lines.len());
            lines.resize_with(lines.len().max(at + 1), Default::default);
            lines[at].0.push_back((node, pods));
            lines[at].1 |= self.may_evict(node);
        }
        let (mut left, mut counts) = (self.missing(draft, part), FxHashMap::<NodeId, u32>::default());
        while left > 0 {
            let before = left;
            for (line, has_spares) in &mut lines {
                // The rule says the same of a domain's nodes, but for their spare pods.
                while left > 0
                    && line.front().is_some_and(|it| {
                        *has_spares || census.allows(part, it.0, |it| std::ptr::eq(it, rule))
                    })
                    && let Some(at) = line.iter().position(|it| census.allows(part, it.0, |_| true))
                {
                    line.rotate_left(at);
                    let (node, pods) = line.pop_front()?;
                    if pods > 1 {
                        line.push_front((node, pods - 1));
                    }
                    census.add(part, node);
                    *counts.entry(node).or_default() += 1;
                    left -= 1;
                }
            }
            lines.retain(|line| !line.0.is_empty());
            if left == before {
                return None;
            }
        }
        let by_topology = demand.topology.as_ref().and_then(|spread| self.nodes.layout(&spread.levels));
        let mut run: Run = counts.into_iter().collect();
        run.sort_by_key(|&(node, _)| (by_topology.map(|it| it.position(node)), layout.position(node), node));
        self.keeps_slices(demand, &run).then_some(run)
    }
}
