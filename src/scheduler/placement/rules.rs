//! Pod affinity, anti-affinity and spread over domains wider than a node, as counts of marked pods.
//!
//! kube-scheduler binds a gang's pods in any order, and tries a pod again when another has been bound.
//! So a placement is good if its pods can come one after another, and the end state keeps every spread.
//! Where a pod does not fit as things are, kube-scheduler judges its node as if the spare pods there were gone.

use super::{GangSlots, Part, Placer};
use crate::model::{Amount, Name};
use crate::scheduler::base::{Id, NodeId, PoolId, Resource, Tense};
use crate::scheduler::nodes::{Layout, Levels, Seeker};

/// A test of the pods with a mark, in a pod's domain of one topology key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    pub mark: Resource,
    pub key: Levels,
    pub test: RuleTest,
    /// What a user calls it.
    pub title: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RuleTest {
    /// There are no more than so many before it comes.
    AtMost(u32),
    /// There is one, or it is the first anywhere and has the mark itself.
    Some,
    /// With it, there are at most `skew` more than in the emptiest domain of the nodes `among`. If those
    /// have fewer than `domains`, the emptiest has none.
    Even { skew: u32, domains: u32, among: PoolId },
}

impl Part {
    pub fn has(&self, mark: Resource) -> bool {
        self.demand.pod.get(mark) > Amount::ZERO
    }

    /// The rule by which each of its pods limits where the next may go, over the widest domains.
    fn limits_itself(&self, rule: &Rule) -> bool {
        rule.test != RuleTest::Some && self.has(rule.mark)
    }
}

#[derive(Clone)]
struct Tally<'a> {
    rule: &'a Rule,
    layout: &'a Layout,
    /// For each domain, the pods that are sure to be there and those that may be. `None` if it has no node that counts.
    domains: Vec<Option<(u32, u32)>>,
    total: u32,
    /// The fewest that any domain is sure to have, and how many domains have no more.
    floor: (u32, usize),
    /// It is about pods of other jobs, in a view that shows none.
    is_assumed: bool,
}

impl<'a> Tally<'a> {
    fn new(placer: &Placer<'a>, part: &Part, rule: &'a Rule) -> Option<Self> {
        let layout = placer.nodes.layout(&rule.key)?;
        let is_assumed = rule.test == RuleTest::Some
            && placer.view.tense == Tense::Empty
            && !placer.parts.iter().any(|part| part.has(rule.mark));
        let mut tally = Self { rule, layout, domains: Vec::new(), total: 0, floor: (0, 0), is_assumed };
        // One pod of a gang may evict the spare pod that another counts on.
        let doubts_spares = placer.size() > 1 && !(rule.test == RuleTest::Some && part.has(rule.mark));
        let marked = |node: NodeId| {
            let (sure, most) = placer.nodes[node].marked(rule.mark, &placer.view);
            (
                sure.saturating_sub(if doubts_spares { placer.evictable(part, node, rule.mark) } else { 0 }),
                most,
            )
        };
        for domain in &layout.domains[0] {
            let nodes = layout.order[domain.clone()].iter().filter(|&&node| tally.counts(placer, node));
            let pods = nodes.map(|&node| marked(node));
            let pods = pods.reduce(|a, b| (a.0.saturating_add(b.0), a.1.saturating_add(b.1)));
            tally.total = tally.total.saturating_add(pods.map_or(0, |pods| pods.1));
            tally.domains.push(pods);
        }
        tally.find_floor();
        Some(tally)
    }

    fn counts(&self, placer: &Placer, node: NodeId) -> bool {
        let RuleTest::Even { among, .. } = self.rule.test else { return true };
        placer.nodes.pool(among).contains(node.index())
    }

    fn find_floor(&mut self) {
        let RuleTest::Even { domains, .. } = self.rule.test else { return };
        let sure = || self.domains.iter().flatten().map(|pods| pods.0);
        self.floor = match sure().min().filter(|_| sure().count() >= domains as usize) {
            Some(fewest) => (fewest, sure().filter(|pods| *pods == fewest).count()),
            None => (0, usize::MAX),
        };
    }

    fn at(&self, node: NodeId) -> Option<(u32, u32)> {
        self.domains[self.layout.domain_of(node, 0)?]
    }

    fn add(&mut self, node: NodeId) {
        let Some((sure, most)) = self.layout.domain_of(node, 0).and_then(|at| self.domains[at].as_mut())
        else {
            return;
        };
        let was_emptiest = *sure == self.floor.0 && self.floor.1 > 0;
        (*sure, *most, self.total) =
            (sure.saturating_add(1), most.saturating_add(1), self.total.saturating_add(1));
        self.floor.1 -= usize::from(was_emptiest);
        if was_emptiest && self.floor.1 == 0 {
            self.find_floor();
        }
    }

    /// `own` is 1 for a pod that has the mark and is not counted yet. `gone` of the node's pods are left out.
    fn passes(&self, node: NodeId, own: u32, gone: u32, is_first: impl FnOnce() -> bool) -> bool {
        let pods = self.at(node).map(|(sure, most)| (sure.saturating_sub(gone), most.saturating_sub(gone)));
        match (self.rule.test, pods) {
            (RuleTest::AtMost(most), pods) => pods.is_none_or(|pods| pods.1 <= most),
            (_, None) => false,
            (RuleTest::Some, Some((sure, _))) => sure > 0 || self.is_assumed || (own > 0 && is_first()),
            (RuleTest::Even { skew, .. }, Some((_, most))) => {
                most.saturating_add(own).saturating_sub(self.floor.0) <= skew
            }
        }
    }
}

/// The tallies of each part's rules, as a placement goes on.
#[derive(Clone)]
pub struct Census<'a> {
    placer: &'a Placer<'a>,
    parts: Vec<Vec<Tally<'a>>>,
}

impl<'a> Census<'a> {
    pub fn new(placer: &'a Placer<'a>, placed: &GangSlots) -> Option<Self> {
        let tallies =
            |part: &'a Part| part.demand.rules.iter().map(|rule| Tally::new(placer, part, rule)).collect();
        let mut census = Self { placer, parts: placer.parts.iter().map(tallies).collect::<Option<_>>()? };
        placed.iter().enumerate().for_each(|(part, run)| census.add_run(part, run));
        Some(census)
    }

    /// Counts one more pod.
    pub fn add(&mut self, part: usize, node: NodeId) {
        let (placer, tallies) = (self.placer, self.parts.iter_mut().flatten());
        for tally in tallies.filter(|it| placer.parts[part].has(it.rule.mark) && it.counts(placer, node)) {
            tally.add(node);
        }
    }

    pub fn add_run(&mut self, part: usize, run: &[(NodeId, u32)]) {
        run.iter().for_each(|&(node, pods)| (0..pods).for_each(|_| self.add(part, node)));
    }

    /// Whether one more pod of a part may go on a node, by those of its rules that `heeds`.
    pub fn allows(&self, part: usize, node: NodeId, heeds: impl Fn(&Rule) -> bool) -> bool {
        let (placer, own) = (self.placer, &self.placer.parts[part]);
        let passes = |evicts: bool| {
            self.parts[part].iter().filter(|tally| heeds(tally.rule)).all(|tally| {
                let mark = tally.rule.mark;
                let gone = if evicts { placer.evictable(own, node, mark) } else { 0 };
                let is_first = || !self.has_more_than(part, mark, if placer.size() == 1 { gone } else { 0 });
                tally.passes(node, own.has(mark).into(), gone, is_first)
            })
        };
        passes(true) || (placer.may_evict(node) && passes(false) && placer.fits_beside_spares(own, node))
    }

    /// Whether more pods with the mark are in the domains that the part's rules know.
    pub fn has_more_than(&self, part: usize, mark: Resource, pods: u32) -> bool {
        self.parts[part].iter().any(|tally| tally.rule.mark == mark && tally.total > pods)
    }

    /// Of the rules by which each pod of a part limits where the next may go, the one with the fewest domains.
    pub fn widest_limit(&self, part: usize) -> Option<(&'a Rule, &'a Layout)> {
        let limits = self.parts[part].iter().filter(|it| self.placer.parts[part].limits_itself(it.rule));
        limits.min_by_key(|tally| tally.domains.len()).map(|tally| (tally.rule, tally.layout))
    }

    /// Whether kube-scheduler binds these runs, one for each part, beside what has been counted.
    pub fn binds(mut self, runs: &[&[(NodeId, u32)]]) -> bool {
        let is_spread = |rule: &Rule| matches!(rule.test, RuleTest::Even { .. });
        let mut rest =
            self.placer.followers_last((0..runs.len()).filter(|&at| !runs[at].is_empty()).collect());
        let mut founded = Vec::new();
        while !rest.is_empty() {
            let can_begin = |&part: &usize| self.allows(part, runs[part][0].0, |rule| !is_spread(rule));
            let Some(part) = rest.iter().position(can_begin).map(|at| rest.remove(at)) else { return false };
            let tallies = self.parts[part].iter().enumerate();
            let first = tallies.filter(|(_, it)| it.rule.test == RuleTest::Some && it.total == 0);
            founded.extend(first.map(|(at, _)| (part, at)));
            for node in runs[part].iter().flat_map(|&(node, pods)| std::iter::repeat_n(node, pods as usize)) {
                if !self.allows(part, node, |rule| !is_spread(rule)) {
                    return false;
                }
                self.add(part, node);
            }
        }
        // Any other pod with the mark may be bound first, and its domain is then the only one.
        let is_alone = |(part, at): (usize, usize)| {
            self.parts[part][at].domains.iter().flatten().filter(|pods| pods.1 > 0).count() <= 1
        };
        let is_even = |(at, run): (usize, &&[(NodeId, u32)])| {
            self.parts[at].iter().filter(|tally| is_spread(tally.rule)).all(|tally| {
                let gone = |node| self.placer.evictable(&self.placer.parts[at], node, tally.rule.mark);
                run.iter().all(|slot| tally.passes(slot.0, 0, gone(slot.0), || false))
            })
        };
        founded.into_iter().all(is_alone) && runs.iter().enumerate().all(is_even)
    }
}

impl Placer<'_> {
    fn size(&self) -> u32 {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.count))
    }

    pub(super) fn may_evict(&self, node: NodeId) -> bool {
        self.displaces && self.view.tense != Tense::Empty && !self.nodes[node].spares.is_empty()
    }

    /// The spare pods with a mark that a pod of the part could have evicted from a node.
    fn evictable(&self, part: &Part, node: NodeId, mark: Resource) -> u32 {
        if self.may_evict(node) { self.nodes.spares_with(node, mark, part.demand.displaces_below) } else { 0 }
    }

    /// Whether the node takes as much of the gang with its spare pods as without them.
    fn fits_beside_spares(&self, Part { demand, .. }: &Part, node: NodeId) -> bool {
        let holds = |displaces_below| {
            let seeker = Seeker { pod: &demand.pod, pool: demand.pool, displaces_below, view: &self.view };
            self.nodes.capacity(node, seeker, [].into_iter()).min(self.size())
        };
        holds(i32::MIN) == holds(demand.displaces_below)
    }

    /// Puts the parts that depend on other pods after those that do not.
    pub(super) fn followers_last(&self, mut parts: Vec<usize>) -> Vec<usize> {
        parts.sort_by_key(|&at| {
            let part = &self.parts[at];
            let need = |rule: &Rule| match rule.test {
                RuleTest::AtMost(0) => 0,
                _ if part.has(rule.mark) => 1,
                _ => 2,
            };
            part.demand.rules.iter().map(need).max().unwrap_or(0)
        });
        parts
    }
}
