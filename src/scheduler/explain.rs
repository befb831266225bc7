//! Why a workload waits: the first thing in its way, lasting causes before passing ones.

mod claims;
mod maintenance;

use std::collections::BTreeMap;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::base::{Footprint, Id, ONE, OwnerId, PoolId, Resource, Tense, View, WorkloadKey, times_in};
use super::cache::{Cache, Request, least_gpus};
use super::flavors::{Choice, Choices};
use super::nodes::{NodeInfo, Nodes};
use super::placement::{Demand, Part, Placer};
use super::quota::Short;
use crate::model::{Amount, Blocker, Cause, Name, Selector, Shortage, Tainted, Workload};

const EMPTY: View = View::exempt(Tense::Empty);
const FREE: View = View::exempt(Tense::Both);

/// Remembers what is in the way of choices on the nodes, by their serials. Many classes share each.
#[derive(Default)]
pub struct Explainer {
    /// On empty nodes. It lasts until a node changes.
    when_empty: FxHashMap<u64, Option<Blocker>>,
    /// On the nodes as they were at this version.
    now: (u64, FxHashMap<u64, Option<Blocker>>),
}

impl Explainer {
    /// Call it when a node has changed.
    pub fn forget(&mut self) {
        self.when_empty.clear();
    }

    /// Why a workload could not start even if nothing else ran and no queue or node were held.
    pub fn never(&mut self, cache: &mut Cache, workload: &Workload) -> Option<Blocker> {
        let config = cache.config();
        if let Some(closure) = config.closure(&workload.queue).filter(|why| why.cause() == Cause::Never) {
            return Some(closure);
        }
        let local = config.locals().find(&workload.queue)?;
        let queue = config.locals()[local].parent?;
        let pod_sets = cache.pod_sets_of(&workload.pod_sets);
        // No user has a name like this, so nothing that is held counts.
        let limit = cache.limit(local, &" ".into(), least_gpus(&pod_sets), None);
        if let Some(limit) = limit.filter(|limit| limit.cause() == Cause::Never) {
            return Some(Blocker::Limit(limit.into()));
        }
        let choices = cache.choices(queue, &pod_sets, u64::MAX);
        in_every_flavor(cache, queue, &choices, |choice| match self.when_empty(cache, queue, choice) {
            Some(Blocker::Room(shortage)) if shortage.closed_nodes > 0 => None,
            Some(Blocker::Maintenance(_)) => None,
            other => other,
        })
    }

    /// Without `has_turn`, another workload holds it up in a strict queue.
    pub fn explain(&mut self, cache: &mut Cache, key: WorkloadKey, has_turn: bool) -> Option<Blocker> {
        let (workload, config) = (&cache[key], cache.config());
        if let Some(obstacle) = &workload.obstacle {
            return Some((**obstacle).clone());
        }
        let Some(queue) = config.locals()[workload.local].open_to else {
            return config.closure(config.locals().key(workload.local));
        };
        if let Some(nomination) = cache.nominations().of(key) {
            return Some(Blocker::Preempting { victims: nomination.victims });
        }
        let limit = cache.limit_on(key, least_gpus(&cache[key].pod_sets));
        let has_turn = has_turn && limit.is_none();
        let choices = cache.smallest_choices(queue, key);
        let found = in_every_flavor(cache, queue, &choices, |choice| {
            let lasting = self
                .when_empty(cache, queue, choice)
                .filter(|why| matches!(why.cause(), Cause::Never | Cause::Maintenance));
            lasting.or_else(|| {
                has_turn
                    .then(|| self.at_present(cache, &Request::before_scale_up(cache, key, queue, choice)))?
            })
        });
        let found = found.or(limit.map(|limit| Blocker::Limit(limit.into())));
        found.or_else(|| (!has_turn).then(|| Blocker::Behind { queue: cache.queue(queue).name.clone() }))
    }

    pub fn could_ever_fit(&mut self, cache: &Cache, queue: OwnerId, choice: &Choice) -> bool {
        cache.ledger().shortage(queue, &choice.charge, &EMPTY).is_none()
            && self.on_empty_nodes(cache, queue, choice).is_none()
    }

    fn when_empty(&mut self, cache: &Cache, queue: OwnerId, choice: &Choice) -> Option<Blocker> {
        let Some(Short { cell, by, .. }) = cache.ledger().shortage(queue, &choice.charge, &EMPTY) else {
            return self.on_empty_nodes(cache, queue, choice).cloned();
        };
        let ((flavor, resource), needed) = (cache.units().names(cell), choice.charge.get(cell));
        Some(Blocker::AboveQuota {
            queue: cache.queue(queue).name.clone(),
            flavor,
            resource,
            needed,
            most: needed - by,
        })
    }

    fn on_empty_nodes(&mut self, cache: &Cache, queue: OwnerId, choice: &Choice) -> Option<&Blocker> {
        let parts = Some(choice.fixed_parts_in(cache.queue(queue))).filter(|parts| !parts.is_empty())?;
        let find = || no_node_for(cache, choice).or_else(|| lack_of_room(cache, parts, EMPTY, true));
        self.when_empty.entry(choice.serial).or_insert_with(find).as_ref()
    }

    fn at_present(&mut self, cache: &Cache, request: &Request) -> Option<Blocker> {
        let Request { queue, choice, parts, .. } = *request;
        if let Some(Short { cell, by, .. }) = request.in_view(View::exempt(Tense::Now)).shortage(cache) {
            let ((flavor, resource), needed) = (cache.units().names(cell), choice.charge.get(cell));
            return Some(Blocker::Quota {
                queue: cache.queue(queue).name.clone(),
                flavor,
                resource,
                needed,
                short_by: by,
            });
        }
        if !parts.is_empty() {
            if self.now.0 != cache.nodes().version() {
                self.now = (cache.nodes().version(), FxHashMap::default());
            }
            if !self.now.1.contains_key(&choice.serial) {
                let beyond_cluster = !self.could_ever_fit(cache, queue, choice);
                self.now.1.insert(choice.serial, unplaced(cache, parts, beyond_cluster));
            }
            if let Some(Some(blocker)) = self.now.1.get(&choice.serial) {
                return Some(blocker.clone());
            }
        }
        if request.in_view(FREE).shortage(cache).is_some() {
            return Some(Blocker::Nominated);
        }
        if request.is_withheld(cache) {
            return Some(Blocker::NotLent);
        }
        (!cache.reservations().is_empty() && request.fit(cache).is_none()).then_some(Blocker::Reserved)
    }
}

/// `None` if `test` finds nothing wrong with some choice.
fn in_every_flavor(
    cache: &Cache,
    queue: OwnerId,
    choices: &Choices,
    mut test: impl FnMut(&Arc<Choice>) -> Option<Blocker>,
) -> Option<Blocker> {
    const SHOWN: usize = 4;
    if let Some(resource) = choices.uncovered.clone() {
        let known = cache.queue(queue).groups.iter().flat_map(|group| group.resources.clone()).collect();
        return Some(Blocker::UnknownResource { queue: cache.queue(queue).name.clone(), resource, known });
    }
    let blockers = choices.list.iter().map(|choice| Some((choice, test(choice)?)));
    let mut blockers: Vec<_> = blockers.collect::<Option<_>>()?;
    if blockers.len() == 1 && (choices.mismatches.is_empty() || blockers[0].1.cause() != Cause::Never) {
        return blockers.pop().map(|only| only.1);
    }
    let name = |choice: &Choice| choice.flavor_names().join("+");
    let mut each: Vec<_> = blockers.into_iter().map(|(choice, blocker)| (name(choice), blocker)).collect();
    for (flavor, why) in choices.mismatches.iter().cloned() {
        if each.iter().all(|(named, _)| **named != *flavor) {
            each.push((flavor.to_string(), Blocker::FlavorUnfit { flavor, why }));
        }
    }
    each.sort_by_key(|(_, blocker)| blocker.cause() == Cause::Never);
    each.truncate(SHOWN);
    if each.len() == 1 { each.pop().map(|only| only.1) } else { Some(Blocker::Flavors(each)) }
}

/// What keeps the parts off the nodes, other than reservations.
pub fn unplaced(cache: &Cache, parts: &[Part], beyond_cluster: bool) -> Option<Blocker> {
    let lack = lack_of_room(cache, parts, FREE, beyond_cluster)?;
    Some(if fits_but_for_nominations(cache, parts) { Blocker::Nominated } else { lack })
}

fn fits_but_for_nominations(cache: &Cache, parts: &[Part]) -> bool {
    if cache.nominations().is_empty() {
        return false;
    }
    // No index has what is free now. A node can have more of that than later only by a nomination.
    let (nodes, mut roomy) = (cache.nodes(), FixedBitSet::new());
    let placer = Placer::new(nodes, parts, View::exempt(Tense::Now));
    let has_slots = parts.iter().all(|Part { demand, count, .. }| {
        let free_later = nodes.with_gpus(demand.pool, demand.pod.gpus, Tense::Later);
        let mut found = 0u32;
        for node in free_later.chain(cache.nominations().nodes()) {
            let slots = placer.capacity_alone(demand, node);
            if slots > 0 {
                roomy.grow_and_insert(node.index());
                found = found.saturating_add(slots);
            }
        }
        found >= *count
    });
    has_slots && Placer { shun: &|node| !roomy.contains(node.index()), ..placer }.place().is_some()
}

/// Whether some pod has no node at all, even among the closed ones, and no autoscaler to add one.
pub fn no_node_for(cache: &Cache, choice: &Choice) -> Option<Blocker> {
    let nodes = cache.nodes();
    choice.parts[..choice.fixed_parts].iter().find_map(|part| {
        let Demand { ref pod, pool, .. } = part.demand;
        if nodes.due_in(pool).any(|info| info.is_large_enough(pod)) {
            return None;
        }
        let is_empty = nodes.in_pool(pool).next().is_none();
        let lacks_devices =
            pod.claims().filter(|_| !is_empty).and_then(|it| claims::no_devices(nodes, pool, it));
        if lacks_devices.is_none() && nodes.in_pool(pool).any(|info| info.is_large_enough(pod)) {
            return None;
        }
        let of_any_size = || is_empty.then(|| commonest_taint(nodes, pool, &Footprint::default()))?;
        if let Some(tainted) = commonest_taint(nodes, pool, pod).or_else(of_any_size) {
            return Some(Blocker::Tainted(tainted));
        }
        if lacks_devices.is_some() {
            return lacks_devices;
        }
        if is_empty {
            let flavors = cache.config().flavors_of(choice.sets[part.sets.first()?.0].flavors.values());
            let selectors: Vec<_> =
                flavors.iter().map(|flavor| Selector::exactly(&flavor.node_labels)).collect();
            let specs = nodes.iter().filter_map(|(.., info)| info.spec.as_deref());
            let flavor_nodes = specs.filter(|node| selectors.iter().all(|s| s.matches(&node.labels))).count();
            let named = flavors.iter().find(|flavor| !flavor.node_labels.is_empty()).or(flavors.first());
            return Some(Blocker::NoNodes { flavor: named.map(|flavor| flavor.name.clone()), flavor_nodes });
        }
        let sizes = |resource| nodes.in_pool(pool).map(move |info| info.resource_of(resource).allocatable);
        let largest = |resource| sizes(resource).max().unwrap_or_default();
        let (lacking, needed) = pod.iter().find(|entry| entry.1 > largest(entry.0)).or(pod.iter().next())?;
        Some(Blocker::PodTooLarge {
            resource: name_of(cache, lacking, pod),
            needed,
            largest: largest(lacking),
        })
    })
}

fn name_of(cache: &Cache, resource: Resource, pod: &Footprint) -> Name {
    let claimed = claims::claimed_resource(cache.nodes(), pod).filter(|_| resource == Resource::DEVICE_GPUS);
    claimed.unwrap_or_else(|| cache.units().resource_name(resource))
}

/// The taint that keeps the most nodes out of a pool, of those that are large enough for the pod.
fn commonest_taint(nodes: &Nodes, pool: PoolId, pod: &Footprint) -> Option<Tainted> {
    let (filter, mut counts) = (nodes.filter(pool), BTreeMap::<_, u32>::new());
    let large = nodes.iter().filter(|(.., info)| info.is_large_enough(pod));
    for node in large.filter_map(|(.., info)| info.spec.as_deref()).filter(|node| filter.selects(node)) {
        filter.untolerated(node).into_iter().for_each(|taint| *counts.entry(taint).or_default() += 1);
    }
    let (taint, nodes) = counts.into_iter().max_by_key(|entry| entry.1)?;
    Some(Tainted { taint: taint.clone(), nodes })
}

fn lack_of_room(cache: &Cache, parts: &[Part], view: View, beyond_cluster: bool) -> Option<Blocker> {
    let placer = Placer::new(cache.nodes(), parts, view);
    if placer.place().is_some() {
        return None;
    }
    let counted = || parts.iter().map(|part| (part, placer.count(&part.demand, part.count)));
    let (part, found) = counted().find(|(part, found)| *found < part.count).or(counted().next())?;
    if let Some(due) = maintenance::in_the_way(cache.nodes(), part, &view, found) {
        return Some(due);
    }
    let hindrance = claims::hindrance(&placer, part, found);
    Some(Blocker::Room(Box::new(Shortage {
        hindrance,
        ..shortage(cache, part, &view, found, beyond_cluster)
    })))
}

fn shortage(cache: &Cache, part: &Part, view: &View, found: u32, beyond_cluster: bool) -> Shortage {
    let (nodes, Demand { pod, pool, one_per_node, topology, .. }) = (cache.nodes(), &part.demand);
    // Nodes without a free GPU add nothing to the figures of a pod that needs some.
    let infos: Vec<_> =
        nodes.with_gpus(*pool, pod.gpus.min(ONE), view.tense).map(|node| &nodes[node]).collect();
    let pieces = |resource| infos.iter().map(move |info| info.free(resource, view).max(Amount::ZERO));
    let slots = |&(resource, each): &(Resource, Amount)| {
        pieces(resource).map(|free| u64::from(times_in(free, each))).sum::<u64>().min(part.count.into())
    };
    let lacks_gpus = pod.iter().find(|entry| entry.0.is_gpu() && slots(entry) < part.count.into());
    let scarcest = lacks_gpus.or_else(|| pod.iter().filter(|entry| entry.0.is_limited()).min_by_key(slots));
    let (resource, each) = scarcest.unwrap_or((Resource::default(), ONE));
    let scraps = || pieces(resource).filter(|piece| *piece > Amount::ZERO && *piece < each);
    let takes_two = |info: &NodeInfo| times_in(info.resource_of(resource).allocatable, each) > 1;
    let spread = topology.as_ref().filter(|spread| spread.required);
    let unmarked = pod.marks().next().map(|_| pod.with_marks(&[]));
    let holds = |info: &NodeInfo, pod| info.capacity(pod, view, |_| Amount::ZERO) > 0;
    let repels =
        |info: &&&NodeInfo| unmarked.as_ref().is_some_and(|plain| holds(info, plain) && !holds(info, pod));
    Shortage {
        pods: part.count,
        found,
        resource: name_of(cache, resource, pod),
        hindrance: None,
        each,
        free: pieces(resource).sum(),
        scattered: (scraps().sum(), scraps().count() as u32),
        one_per_node: *one_per_node || !nodes.in_pool(*pool).take(64).any(takes_two),
        level: spread.and_then(|spread| spread.levels.get(spread.level?).cloned()),
        closed_nodes: nodes.closed_in(*pool),
        repelling_nodes: infos.iter().filter(repels).count() as u32,
        tainted: beyond_cluster.then(|| commonest_taint(nodes, *pool, pod)).flatten(),
        beyond_cluster,
    }
}
