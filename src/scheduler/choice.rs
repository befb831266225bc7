//! One way to admit a gang: a flavor for every request, and what follows from that.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Scheduler;
use super::gang::{Gang, Set, SetMask, bit};
use super::pools::{Filter, Levels};
use super::table::PoolId;
use super::units::{Charge, Footprint};
use crate::model::{Amount, Flavor, Level, Mismatch, Name, PODS, PlacementMode, Resources, Shape};

/// The flavor of each resource of one pod set.
pub type Flavors = BTreeMap<Name, Name>;

#[derive(Debug)]
pub struct Choice {
    /// Names it in caches.
    pub serial: u64,
    pub gang: Gang,
    pub sets: Vec<Chosen>,
    pub charge: Charge,
    /// What needs nodes, hardest first.
    pub parts: Vec<Part>,
}

#[derive(Debug)]
pub struct Chosen {
    pub flavors: Flavors,
    pub usage: Resources,
    pub placed: bool,
}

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
    pub topology: Option<Spread>,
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
    pub fn is_sliced(&self) -> bool {
        self.topology.as_ref().is_some_and(|spread| !spread.slices.is_empty())
    }
}

impl Spread {
    pub fn constrains(&self) -> bool {
        self.level.is_some() || !self.slices.is_empty()
    }
}

impl Choice {
    pub fn flavor_names(&self) -> Vec<&Name> {
        let mut names: Vec<_> = self.sets.iter().flat_map(|set| set.flavors.values()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}

impl Scheduler {
    /// `placed` overrides the flavors' modes, for an admission that is already stored.
    pub(super) fn choose(
        &mut self,
        gang: &Gang,
        flavors: Vec<Flavors>,
        placed: impl Fn(usize) -> Option<bool>,
    ) -> Result<Arc<Choice>, Mismatch> {
        let (mut sets, mut charge, mut parts) = (Vec::new(), Charge::default(), Vec::<Part>::new());
        for (at, (set, flavors)) in gang.sets.iter().zip(flavors).enumerate() {
            let mut usage = set.shape.charge.times(set.count);
            if let Some((pods, _)) = flavors.get_key_value(PODS) {
                usage.set(pods, Amount::from_units(set.count.into()));
            }
            for (resource, flavor) in &flavors {
                charge.add(self.units.cell(flavor, resource), usage.get(resource));
            }
            let specs = self.config.flavors_of(flavors.values());
            let placed = placed(at).unwrap_or_else(|| self.places(&set.shape, &specs));
            let topology = self.spread(&set.shape, &specs, placed)?;
            if placed && set.count > 0 {
                let pool = self.pools.intern(Filter::new(&set.shape, &specs), &self.room);
                topology.iter().for_each(|spread| self.pools.add_layout(&spread.levels, &self.room));
                let one_per_node = set.apart & bit(at) != 0;
                add_part(
                    &mut parts,
                    at,
                    set,
                    Demand { pod: gang.pods[at].clone(), pool, one_per_node, topology },
                );
            }
            sets.push(Chosen { flavors, usage, placed });
        }
        parts.sort_by_cached_key(|part| {
            let pod = &part.demand.pod;
            std::cmp::Reverse((pod.gpus, pod.iter().map(|(_, amount)| amount).max(), part.count))
        });
        Ok(Arc::new(Choice { serial: self.routes.next_serial(), gang: gang.clone(), sets, charge, parts }))
    }

    fn places(&self, shape: &Shape, flavors: &[&Flavor]) -> bool {
        let by_nodes =
            |mode: Option<_>| mode.unwrap_or(self.settings.default_placement) == PlacementMode::Nodes;
        let modes_agree = flavors.iter().all(|flavor| by_nodes(flavor.placement));
        shape.unmodelled.is_none() && if flavors.is_empty() { by_nodes(None) } else { modes_agree }
    }

    /// A preference that cannot be met is dropped. A requirement never is.
    fn spread(&self, shape: &Shape, flavors: &[&Flavor], placed: bool) -> Result<Option<Spread>, Mismatch> {
        let request = &shape.topology;
        let required = matches!(request.level, Level::Required(_));
        if !placed && (required || !request.slices.is_empty()) {
            return Err(shape.unmodelled.clone().map_or(Mismatch::QuotaOnly, Mismatch::Unmodelled));
        }
        let levels = flavors.iter().find_map(|flavor| self.config.topologies.get(flavor.topology.as_ref()?));
        let depth = |label: &String| {
            let depth = levels.and_then(|levels| levels.iter().position(|level| level == label));
            depth.ok_or_else(|| Mismatch::NoLevel(label.clone()))
        };
        let level = match &request.level {
            Level::Required(label) => Some(depth(label)?),
            Level::Preferred(label) => depth(label).ok(),
            Level::Unconstrained => None,
        };
        let slices = request.slices.iter().map(|(label, size)| Ok((depth(label)?, (*size).max(1))));
        let slices = slices.collect::<Result<_, _>>()?;
        Ok(levels.map(|levels| Spread { levels: levels.clone(), level, required, slices }))
    }
}

/// A master and its workers are placed as one run of pods wherever that asks for no more.
fn add_part(parts: &mut Vec<Part>, at: usize, set: &Set, demand: Demand) {
    let may_merge =
        demand.topology.as_ref().is_none_or(|t| t.slices.is_empty() && (!t.required || set.group.is_some()));
    let twin = parts.iter_mut().find(|part| {
        may_merge && part.demand == demand && part.group == set.group && part.apart == set.apart
    });
    match twin {
        Some(part) => {
            part.sets.push((at, set.count));
            part.count = part.count.saturating_add(set.count);
            part.mask |= bit(at);
        }
        None => {
            let Set { count, apart, group, .. } = *set;
            parts.push(Part { sets: vec![(at, count)], count, mask: bit(at), apart, group, demand });
        }
    }
}
