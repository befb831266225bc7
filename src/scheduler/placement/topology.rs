//! Placement under a topology request: the tightest domain that holds the pods, and as few
//! domains as will do at each level below it. Ranks follow the order of the domains.

use std::cmp::Reverse;
use std::ops::Range;

use super::{Demand, Draft, Placer, Run, Spread};
use crate::model::Amount;
use crate::scheduler::base::times_in;
use crate::scheduler::nodes::{Layout, buckets_holding, pods_in_bucket};

/// A run of positions in a layout.
type Domain = Range<usize>;

/// With more free nodes than this, domains are put in order by their free GPUs alone.
const MOST_SURVEYED: usize = 256;

/// How many pods of one part fit on each node of a domain.
struct Survey<'a> {
    layout: &'a Layout,
    slices: &'a [(usize, u32)],
    /// The position of the domain's first node.
    offset: usize,
    /// The pods that fit before each position.
    sums: Vec<u64>,
    liking: &'a dyn Fn(&Domain) -> i64,
}

impl Survey<'_> {
    /// The size of the slices that domains of this level are given whole.
    fn step(&self, level: usize) -> u64 {
        self.slices.iter().filter(|slice| slice.0 >= level).map(|slice| slice.1).max().map_or(1, u64::from)
    }

    /// The pods that fit in a run whose children are domains of level `below`.
    fn pods(&self, run: &Domain, below: usize) -> u64 {
        let plain = self.sums[run.end - self.offset] - self.sums[run.start - self.offset];
        if plain == 0 || self.step(below) == 1 {
            return plain;
        }
        self.children(run, below).map(|(_, pods)| pods).sum()
    }

    fn children(&self, run: &Domain, level: usize) -> impl Iterator<Item = (Domain, u64)> {
        let step = self.step(level);
        self.layout.within(level, run).map(move |child| {
            let pods = self.pods(&child, level + 1) / step * step;
            (child, pods)
        })
    }

    /// The roomiest children are filled, and the rest goes to the tightest that holds it.
    fn fill(&self, run: &Domain, below: usize, mut left: u64, slots: &mut Run) {
        if run.len() == 1 {
            return slots.push((self.layout.order[run.start], u32::try_from(left).unwrap_or(u32::MAX)));
        }
        let mut children: Vec<_> = self.children(run, below).filter(|child| child.1 > 0).collect();
        children.sort_by_cached_key(|child| Reverse((child.1, (self.liking)(&child.0))));
        let mut shares = Vec::new();
        for (at, (child, pods)) in children.iter().enumerate() {
            if *pods >= left {
                let tightest =
                    children[at..].iter().filter(|other| other.1 >= left).min_by_key(|other| other.1);
                shares.push((tightest.map_or(child, |other| &other.0), left));
                break;
            }
            shares.push((child, *pods));
            left -= pods;
        }
        shares.sort_by_key(|share| share.0.start);
        shares.into_iter().for_each(|(child, pods)| self.fill(child, below + 1, pods, slots));
    }
}

impl Placer<'_> {
    /// Places parts that share one domain of `spread`'s level.
    pub(super) fn arrange(&self, start: &Draft, parts: &[usize], spread: &Spread) -> Option<Draft> {
        let mut start = start.clone();
        [true, false].into_iter().filter(|avoiding| !avoiding || self.avoid.is_some()).find_map(|avoiding| {
            start.avoiding = avoiding;
            let draft = self.arrange_anywhere(&start, parts, spread)?;
            Some(Draft { avoiding: false, ..draft })
        })
    }

    fn arrange_anywhere(&self, start: &Draft, parts: &[usize], spread: &Spread) -> Option<Draft> {
        let layout = self.nodes.layout(&spread.levels)?;
        let main = *parts.iter().max_by_key(|&&part| self.missing(start, part))?;
        let wanted = u64::from(self.missing(start, main));
        let placed = parts.iter().flat_map(|&part| &start.slots[part]);
        let placed: Vec<_> = placed.map(|slot| layout.position(slot.0)).collect();
        let widest = if spread.required { spread.level.unwrap_or(0) } else { 0 };
        let free = self.survey_roughly(start, main, layout, spread.level);
        if free.iter().sum::<u64>() < wanted {
            return None;
        }
        let narrowest = spread.level.map_or(&[][..], |level| &layout.domains[level]);
        let free = narrowest.iter().map(|domain| domain.start).zip(free).filter(|(_, pods)| *pods > 0);
        let free = Vec::from_iter(free);
        let arrange_in = |domain: &Domain| self.arrange_in(start, parts, layout, domain);
        for level in spread.level.into_iter().flat_map(|narrowest| (widest..=narrowest).rev()) {
            let holds_placed = |run: &Domain| placed.iter().all(|at| at.is_some_and(|at| run.contains(&at)));
            let mut domains = sum_by_domain(&free, &layout.domains[level]);
            domains.retain(|(run, pods)| *pods >= wanted && holds_placed(run));
            domains.sort_by_cached_key(|domain| (domain.1, Reverse(self.liking(main, layout, domain.0))));
            if let Some(draft) = domains.iter().find_map(|(run, _)| arrange_in(run)) {
                return Some(draft);
            }
        }
        (!spread.required).then(|| arrange_in(&(0..layout.order.len())))?
    }

    fn liking(&self, part: usize, layout: &Layout, domain: &Domain) -> i64 {
        self.nodes.liking(self.parts[part].demand.pool, layout.order[domain.clone()].iter().copied())
    }

    /// The most pods of a part that each domain of a level may hold. Without a level, all nodes are one domain.
    fn survey_roughly(&self, draft: &Draft, part: usize, layout: &Layout, level: Option<usize>) -> Vec<u64> {
        let (demand, gpu_index) = (&self.parts[part].demand, self.nodes.gpu_index(self.view.tense));
        let (pool, gpus) = (self.nodes.pool(demand.pool), demand.pod.gpus);
        let by_gpus = gpus > Amount::ZERO
            && self.nodes.with_gpus(demand.pool, gpus, self.view.tense).nth(MOST_SURVEYED).is_some();
        let pods_on = |node| match gpu_index.gpus_of(node).filter(|_| by_gpus) {
            Some(free) => times_in(free, gpus),
            None => self.capacity(draft, part, node),
        };
        let mut sums = vec![0; level.map_or(1, |level| layout.domains[level].len())];
        let mut add = |node, pods: u32| {
            let domain =
                level.map_or_else(|| layout.position(node).map(|_| 0), |it| layout.domain_of(node, it));
            domain.into_iter().for_each(|domain| sums[domain] += u64::from(pods));
        };
        for bucket in buckets_holding(gpus).filter(|&bucket| gpu_index.has_nodes(bucket)) {
            let nodes = gpu_index.nodes(bucket, pool);
            match pods_in_bucket(bucket, gpus).filter(|_| by_gpus) {
                Some(pods) => nodes.for_each(|node| add(node, pods)),
                None => nodes.for_each(|node| add(node, pods_on(node))),
            }
        }
        sums
    }

    fn arrange_in(&self, start: &Draft, parts: &[usize], layout: &Layout, domain: &Domain) -> Option<Draft> {
        let mut draft = start.clone();
        for &part in parts {
            let (from, missing) = (draft.slots[part].len(), u64::from(self.missing(&draft, part)));
            if missing == 0 {
                continue;
            }
            let slices = self.parts[part].demand.topology.as_ref().map_or(&[][..], |spread| &spread.slices);
            let mut sums = vec![0; domain.len() + 1];
            for (at, &node) in layout.order[domain.clone()].iter().enumerate() {
                sums[at + 1] = sums[at] + u64::from(self.capacity(&draft, part, node));
            }
            let liking = &|domain: &Domain| self.liking(part, layout, domain);
            let survey = Survey { layout, slices, offset: domain.start, sums, liking };
            // Levels above the domain do not divide it.
            let divides =
                |&level: &usize| layout.within(level, domain).next().is_some_and(|it| it.end <= domain.end);
            let below = (0..layout.domains.len()).find(divides).unwrap_or(layout.domains.len());
            // A last slice that is not full is planned as if it were.
            let planned = missing.next_multiple_of(survey.step(0));
            if survey.pods(domain, below) < planned {
                return None;
            }
            let mut run = Run::new();
            survey.fill(domain, below, planned, &mut run);
            let mut left = missing;
            for (node, pods) in run {
                let pods = u64::from(pods).min(left);
                left -= pods;
                if pods > 0 {
                    draft.slots[part].push((node, pods as u32));
                }
            }
            if self.parts.len() > 1 {
                draft.commit(part, from);
            }
        }
        if parts.iter().all(|&part| start.slots[part].is_empty()) {
            self.join_ranks(&mut draft, parts, layout);
        }
        Some(draft)
    }

    /// Makes each part's ranks begin in the domains where those of the part before it end.
    fn join_ranks(&self, draft: &mut Draft, parts: &[usize], layout: &Layout) {
        let mut parts = parts.to_vec();
        parts.sort_by_key(|&part| self.parts[part].sets.first().map(|set| set.0));
        let domains = |node| (0..layout.domains.len()).map(move |level| layout.domain_of(node, level));
        for pair in parts.windows(2) {
            let is_sliced = self.parts[pair[1]].demand.is_sliced();
            if let Some(&(last, _)) = draft.slots[pair[0]].last().filter(|_| !is_sliced) {
                let shared = |node| domains(node).zip(domains(last)).take_while(|(a, b)| a == b).count();
                draft.slots[pair[1]].sort_by_cached_key(|slot| Reverse(shared(slot.0)));
            }
        }
    }

    pub(super) fn count_in_one_domain(&self, demand: &Demand, spread: &Spread, enough: u32) -> u32 {
        let (Some(layout), Some(level)) = (self.nodes.layout(&spread.levels), spread.level) else { return 0 };
        let (mut found, mut most) = (vec![0u32; layout.domains[level].len()], 0);
        for node in self.nodes.with_gpus(demand.pool, demand.pod.gpus, self.view.tense) {
            let Some(domain) = layout.domain_of(node, level) else { continue };
            found[domain] = found[domain].saturating_add(self.capacity_alone(demand, node));
            most = most.max(found[domain]);
            if most >= enough {
                break;
            }
        }
        most
    }

    /// Whether every slice of a run, in rank order, lies in one domain of its level.
    pub fn keeps_slices(&self, demand: &Demand, run: &Run) -> bool {
        let Some(spread) = &demand.topology else { return true };
        let Some(layout) = self.nodes.layout(&spread.levels) else { return true };
        spread.slices.iter().all(|&(level, size)| {
            let domain = |node| layout.domain_of(node, level);
            let mut rank = 0u64;
            run.windows(2).all(|pair| {
                rank += u64::from(pair[0].1);
                rank.is_multiple_of(size.into()) || domain(pair[0].0) == domain(pair[1].0)
            })
        })
    }
}

/// The domains that have any of these slots, which are in order, and how many.
fn sum_by_domain<'a>(mut slots: &[(usize, u64)], mut domains: &'a [Domain]) -> Vec<(&'a Domain, u64)> {
    let mut sums = Vec::new();
    while let Some(&(first, _)) = slots.first() {
        if domains[0].end <= first {
            domains = &domains[domains.partition_point(|domain| domain.end <= first)..];
        }
        let domain = &domains[0];
        domains = &domains[1..];
        let inside;
        (inside, slots) = slots.split_at(slots.iter().take_while(|slot| slot.0 < domain.end).count());
        sums.push((domain, inside.iter().map(|slot| slot.1).sum()));
    }
    sums
}
