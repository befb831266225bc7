//! Flavor assignment: the choices that pod sets have under a queue's resource groups, best first.
//!
//! Queues with the same groups and flavors share the answer.

mod pod_sets;
mod rules;
mod words;

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use self::pod_sets::{PodSetInfo, bit};
pub use self::pod_sets::{PodSets, PodSetsCache};
use crate::model::{
    Amount, CheckRule, ClusterQueue, Flavor, Level, Mismatch, Name, PODS, PlacementMode, ResourceGroup,
    Resources, Shape, autoscales,
};
use crate::scheduler::base::{
    Charge, Column, GroupsId, OwnerId, PoolId, Resource, Table, TermId, Units, sorted,
};
use crate::scheduler::config::Config;
use crate::scheduler::nodes::{Filter, Nodes, Terms};
use crate::scheduler::placement::{Demand, Part, SetMask, Spread};

/// Combinations of flavors beyond this many are tried only where all pod sets agree.
const MOST_COMBINATIONS: usize = 128;

/// A queue's resource groups without the amounts: the resources and the flavors of each.
type Groups = Arc<[(Vec<Name>, Vec<Name>)]>;

/// The flavor of each resource of one pod set.
pub type Flavors = BTreeMap<Name, Name>;

#[derive(Debug)]
pub struct Choice {
    /// Names it in caches.
    pub serial: u64,
    pub pod_sets: PodSets,
    pub sets: Vec<Chosen>,
    pub charge: Charge,
    /// What needs nodes, hardest first, except that those for which an autoscaler adds nodes come last.
    pub parts: Vec<Part>,
    /// How many of the parts must make do with the nodes that there are.
    pub fixed_parts: usize,
    /// It asks no autoscaler for a flavor's nodes, because none came the last time.
    is_exhausted: bool,
}

#[derive(Debug)]
pub struct Chosen {
    pub flavors: Flavors,
    pub usage: Resources,
    pub placed: bool,
}

impl Choice {
    pub fn flavor_names(&self) -> Vec<Name> {
        sorted(self.sets.iter().flat_map(|set| set.flavors.values().cloned()))
    }

    pub fn pools(&self) -> impl Iterator<Item = PoolId> {
        self.parts.iter().flat_map(|part| part.demand.pools())
    }

    /// The admission checks that apply to it in a queue.
    pub fn checks<'a>(&self, queue: &'a ClusterQueue) -> impl Iterator<Item = &'a Name> {
        let used = |flavor: &Name| self.sets.iter().any(|set| set.flavors.values().any(|f| f == flavor));
        let applies = move |rule: &&CheckRule| rule.on_flavors.is_empty() || rule.on_flavors.iter().any(used);
        queue.checks.iter().filter(applies).map(|rule| &rule.check)
    }

    /// What is given nodes as a queue reserves quota: nothing, if admission checks come first.
    pub fn parts_in(&self, queue: &ClusterQueue) -> &[Part] {
        if self.checks(queue).next().is_some() && !self.is_exhausted { &[] } else { &self.parts }
    }

    /// Those of them that cannot wait for an autoscaler.
    pub fn fixed_parts_in(&self, queue: &ClusterQueue) -> &[Part] {
        self.parts_in(queue).get(..self.fixed_parts).unwrap_or_default()
    }

    /// Whether an autoscaler can add nodes for some of its pods.
    pub fn scales(&self) -> bool {
        self.fixed_parts < self.parts.len()
    }
}

#[derive(Default)]
pub struct FlavorAssigner {
    groups: Table<GroupsId, Groups, ()>,
    by_queue: Column<OwnerId, Option<GroupsId>>,
    known: FxHashMap<(GroupsId, PodSets), Arc<Choices>>,
}

#[derive(Default)]
pub struct Choices {
    pub list: Vec<Arc<Choice>>,
    /// A requested resource that no group covers.
    pub uncovered: Option<Name>,
    /// Flavors that were ruled out.
    pub mismatches: Vec<(Name, Mismatch)>,
}

/// One pod set's need of one resource group.
struct Ask<'a> {
    set: usize,
    group: usize,
    eligible: Vec<&'a Name>,
}

impl FlavorAssigner {
    pub fn set_queue(&mut self, id: OwnerId, queue: &ClusterQueue) {
        let flavors = |group: &ResourceGroup| group.flavors.iter().map(|f| f.flavor.clone()).collect();
        let groups = queue.groups.iter().map(|group| (group.resources.clone(), flavors(group))).collect();
        self.by_queue[id] = Some(self.groups.intern(&groups, || ()));
    }

    pub fn forget_choices(&mut self) {
        self.known.clear();
    }

    /// Forgets the choices of the pod sets that have the mark of a term that `is_gone`.
    pub fn forget_rules(&mut self, is_gone: impl Fn(TermId) -> bool) {
        let is_stale =
            |mark: &Resource| matches!(*mark, Resource::Owns(id) | Resource::Matches(id) if is_gone(id));
        self.known.retain(|(_, pod_sets), _| !pod_sets.sets.iter().flat_map(|set| &set.marks).any(is_stale));
    }

    pub fn forget_flavor(&mut self, flavor: &Name) {
        self.known.retain(|(id, _), _| self.groups.key(*id).iter().all(|group| !group.1.contains(flavor)));
    }

    /// Keeps only the choices of these pod sets, in the queues that there are. Returns their pools.
    pub fn retain(&mut self, used: &FxHashSet<&PodSets>, config: &Config) -> FxHashSet<PoolId> {
        let groups: FxHashSet<_> = config.queues().iter().filter_map(|(id, ..)| self.by_queue[id]).collect();
        self.known.retain(|(id, pod_sets), _| groups.contains(id) && used.contains(pod_sets));
        self.groups.retain(|id, _| groups.contains(&id));
        self.known.values().flat_map(|choices| &choices.list).flat_map(|choice| choice.pools()).collect()
    }

    pub fn choices(&mut self, queue: OwnerId, pod_sets: PodSets, chooser: &mut Chooser) -> Arc<Choices> {
        let Some(groups) = self.by_queue[queue] else { return Arc::default() };
        let key = (groups, pod_sets);
        if let Some(choices) = self.known.get(&key) {
            return choices.clone();
        }
        let choices = Arc::new(chooser.enumerate(self.groups.key(groups), &key.1));
        self.known.entry(key).or_insert(choices).clone()
    }
}

/// What choices are made from. Making one may teach it a new resource or pool of nodes.
pub struct Chooser<'a> {
    pub config: &'a Config,
    pub units: &'a mut Units,
    pub nodes: &'a mut Nodes,
    pub terms: &'a Terms,
    /// That of the last choice.
    pub serial: &'a mut u64,
}

impl Chooser<'_> {
    /// `placed` overrides the flavors' modes, for an admission that is already stored.
    pub fn choose(
        &mut self,
        pod_sets: &PodSets,
        flavors: Vec<Flavors>,
        placed: impl Fn(usize) -> Option<bool>,
    ) -> Result<Arc<Choice>, Mismatch> {
        let (mut sets, mut charge, mut parts) = (Vec::new(), Charge::default(), Vec::<Part>::new());
        for (at, (set, flavors)) in pod_sets.sets.iter().zip(flavors).enumerate() {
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
                let (rules, displaces_below) = (self.rules(set, &specs), set.shape.displaces_below);
                let layouts = topology.iter().map(|it| &it.levels).chain(rules.iter().map(|rule| &rule.key));
                let pool =
                    self.nodes.pool_for(Filter::for_placing(&set.shape, &specs, layouts.cloned().collect()));
                let (pod, one_per_node) = (pod_sets.pods[at].clone(), set.apart & bit(at) != 0);
                add_part(
                    &mut parts,
                    at,
                    set,
                    Demand { pod, pool, one_per_node, displaces_below, topology, rules },
                );
            }
            sets.push(Chosen { flavors, usage, placed });
        }
        let (scaling, is_exhausted) = self.scaling(pod_sets, &sets);
        parts.sort_by_cached_key(|part| {
            let pod = &part.demand.pod;
            let size = (pod.gpus, pod.iter().map(|(_, amount)| amount).max(), part.count);
            (part.mask & scaling != 0, std::cmp::Reverse(size))
        });
        let fixed_parts = parts.partition_point(|part| part.mask & scaling == 0);
        *self.serial += 1;
        let (serial, pod_sets) = (*self.serial, pod_sets.clone());
        Ok(Arc::new(Choice { serial, pod_sets, sets, charge, parts, fixed_parts, is_exhausted }))
    }

    /// The pod sets for which an autoscaler adds nodes, and whether it has failed to for another.
    fn scaling(&self, pod_sets: &PodSets, chosen: &[Chosen]) -> (SetMask, bool) {
        let (mut scaling, mut flavorless, mut is_exhausted) = (0, 0, false);
        for (at, (set, Chosen { flavors, placed, .. })) in pod_sets.sets.iter().zip(chosen).enumerate() {
            if flavors.is_empty() {
                flavorless |= bit(at);
            } else if *placed
                && set.count > 0
                && autoscales(self.config.flavors_of(flavors.values()), self.config.has_autoscaler())
                && !set.shape.names_its_nodes()
            {
                match set.shape.is_gated || flavors.values().all(|it| set.shape.exhausted.contains(it)) {
                    true => is_exhausted = true,
                    false => scaling |= bit(at),
                }
            }
        }
        // Pods that request nothing have no flavor to say, and go with the others.
        (if scaling == 0 { 0 } else { scaling | flavorless }, is_exhausted)
    }

    fn places(&self, shape: &Shape, flavors: &[&Flavor]) -> bool {
        let default = self.config.settings().default_placement;
        let modes = flavors.iter().map(|flavor| flavor.placement.unwrap_or(default));
        let mut modes = modes.chain(flavors.is_empty().then_some(default));
        shape.unmodelled.is_none() && modes.all(|mode| mode == PlacementMode::Nodes)
    }

    /// A preference that cannot be met is dropped. A requirement never is.
    fn spread(&self, shape: &Shape, flavors: &[&Flavor], placed: bool) -> Result<Option<Spread>, Mismatch> {
        let request = &shape.topology;
        let required = matches!(request.level, Level::Required(_));
        if !placed && (required || !request.slices.is_empty()) {
            return Err(shape.unmodelled.clone().map_or(Mismatch::QuotaOnly, Mismatch::Unmodelled));
        }
        let levels = flavors.iter().find_map(|flavor| self.config.levels_of(flavor));
        let depth = |label: &String| {
            let depth = levels.and_then(|levels| words::depth_of(levels, label));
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

    fn enumerate(&mut self, groups: &Groups, pod_sets: &PodSets) -> Choices {
        let mut choices = Choices::default();
        let sets = &pod_sets.sets;
        let requested = sets.iter().filter(|set| set.count > 0).flat_map(|set| set.shape.charge.iter());
        let covered = |resource: &Name| groups.iter().any(|(resources, _)| resources.contains(resource));
        if let uncovered @ Some(_) = requested.map(|entry| entry.0).find(|name| !covered(name)).cloned() {
            return Choices { uncovered, ..choices };
        }
        let asks = self.asks(groups, sets, &mut choices);
        for picks in combinations(&asks, sets) {
            let mut flavors = vec![Flavors::new(); sets.len()];
            for (ask, flavor) in asks.iter().zip(&picks) {
                let wanted = groups[ask.group].0.iter().filter(|resource| wants(&sets[ask.set], resource));
                flavors[ask.set].extend(wanted.map(|resource| (resource.clone(), (*flavor).clone())));
            }
            let clash = flavors.iter().any(|set| labels_clash(&self.config.flavors_of(set.values())));
            let choice =
                if clash { Err(Mismatch::NothingInCommon) } else { self.choose(pod_sets, flavors, |_| None) };
            match choice {
                Ok(choice) => choices.list.push(choice),
                Err(why) => {
                    choices.mismatches.push((picks.last().map_or("(none)".into(), |&f| f.clone()), why))
                }
            }
        }
        if choices.list.is_empty() && choices.mismatches.is_empty() {
            let flavor = groups.iter().flat_map(|(_, flavors)| flavors).next();
            choices.mismatches.push((flavor.map_or("(none)".into(), Name::clone), Mismatch::NothingInCommon));
        }
        choices
    }

    fn asks<'a>(&self, groups: &'a Groups, sets: &[PodSetInfo], choices: &mut Choices) -> Vec<Ask<'a>> {
        let mut asks = Vec::new();
        for (at, set) in sets.iter().enumerate() {
            for (group, (resources, flavors)) in groups.iter().enumerate() {
                if !resources.iter().any(|resource| wants(set, resource)) {
                    continue;
                }
                let mut eligible = Vec::new();
                let has_gpus =
                    resources.iter().any(|resource| crate::model::is_gpu(resource) && wants(set, resource));
                let other_gpu = |flavor: &Flavor| words::other_gpu(&set.shape, flavor).filter(|_| has_gpus);
                for name in flavors {
                    let flavor = self.config.flavors_of([name]).pop();
                    match flavor.and_then(|it| mismatch(&set.shape, it).or_else(|| other_gpu(it))) {
                        Some(why) => choices.mismatches.push((name.clone(), why)),
                        None => eligible.push(name),
                    }
                }
                asks.push(Ask { set: at, group, eligible });
            }
        }
        asks
    }
}

fn wants(set: &PodSetInfo, resource: &str) -> bool {
    resource == PODS
        || set.shape.charge.get(resource) > Amount::ZERO
        || set.shape.zero_requests.iter().any(|name| **name == *resource)
}

/// Only the labels that the flavor sets are compared. The rest is for the nodes to answer.
fn mismatch(shape: &Shape, flavor: &Flavor) -> Option<Mismatch> {
    if !shape.flavors.is_empty() && !shape.flavors.contains(&flavor.name) {
        return Some(Mismatch::NothingInCommon);
    }
    let tolerations = || shape.tolerations.iter().chain(&flavor.tolerations);
    if let Some(taint) = flavor.node_taints.iter().find(|taint| taint.repels(tolerations())) {
        return Some(Mismatch::Taint(taint.clone()));
    }
    let label = |key: &String| flavor.node_labels.get(key);
    let selected =
        shape.node_selector.iter().all(|(key, value)| label(key).is_none_or(|theirs| theirs == value));
    let allowed = shape.affinity.iter().all(|terms| {
        terms.iter().any(|term| {
            term.labels.0.iter().all(|(key, test)| label(key).is_none_or(|v| test.passes(Some(v))))
        })
    });
    (!selected || !allowed).then_some(Mismatch::Labels)
}

fn labels_clash(flavors: &[&Flavor]) -> bool {
    let labels = || flavors.iter().flat_map(|flavor| &flavor.node_labels);
    labels().any(|(key, value)| labels().any(|(other, theirs)| key == other && value != theirs))
}

/// Flavors in the queue's order, earlier pod sets first. Pod sets of one topology group always
/// share a flavor, and those of one shape are split between flavors only as a last resort.
fn combinations<'a>(asks: &[Ask<'a>], sets: &[PodSetInfo]) -> Vec<Vec<&'a Name>> {
    let grouped = |a: usize, b: usize| sets[a].group.is_some() && sets[a].group == sets[b].group;
    let mut all = extend(asks, |a, b| grouped(a, b) || sets[a].shape == sets[b].shape);
    for picks in extend(asks, |_, _| true).into_iter().chain(extend(asks, grouped)) {
        if !all.contains(&picks) {
            all.push(picks);
        }
    }
    all
}

/// The first combinations in which `tied` pod sets take the same flavor of each group.
fn extend<'a>(asks: &[Ask<'a>], tied: impl Fn(usize, usize) -> bool) -> Vec<Vec<&'a Name>> {
    let mut partial: Vec<Vec<&Name>> = vec![Vec::new()];
    for ask in asks {
        let ties = |other: &Ask| other.group == ask.group && tied(other.set, ask.set);
        let open_to_all =
            |flavor: &&&Name| asks.iter().all(|other| !ties(other) || other.eligible.contains(flavor));
        let open: Vec<&Name> = ask.eligible.iter().filter(open_to_all).copied().collect();
        let longer = partial.iter().flat_map(|picks| {
            let agrees =
                |flavor: &&&Name| asks.iter().zip(picks).all(|(other, pick)| !ties(other) || pick == *flavor);
            Vec::from_iter(open.iter().filter(agrees).map(|&flavor| [picks.as_slice(), &[flavor]].concat()))
        });
        partial = longer.take(MOST_COMBINATIONS).collect();
    }
    partial
}

/// A master and its workers are placed as one run of pods wherever that asks for no more.
fn add_part(parts: &mut Vec<Part>, at: usize, set: &PodSetInfo, demand: Demand) {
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
            let PodSetInfo { count, apart, group, .. } = *set;
            parts.push(Part { sets: vec![(at, count)], count, mask: bit(at), apart, group, demand });
        }
    }
}
