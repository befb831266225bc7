//! Why a workload waits: the first thing in its way, lasting causes before passing ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Scheduler;
use super::choice::{Choice, Demand, Part};
use super::gang::Gang;
use super::gpu_index;
use super::node_info::NodeInfo;
use super::placement::Placer;
use super::pools::Filter;
use super::quota::Short;
use super::table::{Id, JobId, NodeId, OwnerId};
use super::units::{ONE, Resource, times_in};
use super::view::{Tense, View};
use crate::model::{
    Amount, Blocker, Cause, Node, Selector, Shortage, Stage, Strategy, Tainted, Workload, WorkloadId,
};

const EMPTY: View = View::exempt(Tense::Empty);
const FREE: View = View::exempt(Tense::Both);

/// What has been worked out about choices, by their serials. Many classes share each.
#[derive(Default)]
pub struct Findings {
    /// What is in the way on empty nodes. It lasts until a node changes.
    when_empty: FxHashMap<u64, Option<Blocker>>,
    /// What is in the way on the nodes as they were at this version.
    now: (u64, FxHashMap<u64, Option<Blocker>>),
}

impl Findings {
    pub fn forget(&mut self) {
        self.when_empty.clear();
    }
}

impl Scheduler {
    /// What a workload waits for. `None` if it does not wait, or the next pass will start it.
    pub fn blocker(&mut self, id: &WorkloadId) -> Option<Blocker> {
        self.refresh();
        let job = self.jobs.find(id)?;
        match &self.jobs[job].held {
            Some(held) if held.holding.stage == Stage::Placing => self.place_again(job, &[], &[]).err(),
            Some(_) => None,
            None => self.explain(job),
        }
    }

    /// Why a workload could not start even if nothing else ran and no queue or node were held.
    pub fn never(&mut self, workload: &Workload) -> Option<Blocker> {
        self.refresh();
        if let Some(closure) = self.closure(&workload.queue).filter(|why| why.cause() == Cause::Never) {
            return Some(closure);
        }
        let queue = self.locals[self.locals.find(&workload.queue)?].parent?;
        let marks = self.mark(&Vec::from_iter(workload.pod_sets.iter().map(|set| set.identity.clone())));
        let gang = self.gangs.of(&workload.pod_sets, &marks, &mut self.units);
        self.in_every_flavor(queue, &gang, |scheduler, choice| match scheduler.when_empty(queue, choice) {
            Some(Blocker::Room(shortage)) if shortage.closed_nodes > 0 => None,
            other => other,
        })
    }

    pub(super) fn explain(&mut self, id: JobId) -> Option<Blocker> {
        let first =
            self.jobs[id].class.and_then(|class| self.classes[class].queue).map(|queue| self.first_in(queue));
        self.explain_as(id, first.flatten().is_none_or(|first| first == id))
    }

    /// The workload that holds up all others in a strict queue.
    pub(super) fn first_in(&self, queue: OwnerId) -> Option<JobId> {
        let entry = &self.queues[queue];
        let first = match entry.spec.strategy {
            Strategy::BestEffortFifo => return None,
            Strategy::StrictFifo if entry.spec.usage_based => {
                self.classes[*self.line_of(queue).first()?].head()?
            }
            Strategy::StrictFifo => entry.line.first()?.0,
        };
        Some(first.job).filter(|&first| self.reservations.of(first).is_none())
    }

    pub(super) fn explain_as(&mut self, id: JobId, has_turn: bool) -> Option<Blocker> {
        let job = &self.jobs[id];
        if let Some(obstacle) = &job.obstacle {
            return Some((**obstacle).clone());
        }
        let Some(queue) = self.locals[job.local].open_to else {
            return self.closure(self.locals.key(job.local));
        };
        if let Some(nomination) = self.nominations.get(&id) {
            return Some(Blocker::Preempting { victims: nomination.victims });
        }
        let gang = job.gang.clone();
        let lasting = |scheduler: &mut Self, choice: &Choice| {
            scheduler.when_empty(queue, choice).filter(|blocker| blocker.cause() == Cause::Never)
        };
        if !has_turn {
            let behind = Blocker::Behind { queue: self.queues.key(queue).clone() };
            return Some(self.in_every_flavor(queue, &gang, lasting).unwrap_or(behind));
        }
        self.in_every_flavor(queue, &gang, |scheduler, choice| {
            lasting(scheduler, choice).or_else(|| scheduler.at_present(id, queue, choice))
        })
    }

    pub(super) fn smallest_gang(&mut self, gang: &Gang) -> Gang {
        match gang.spare_pods() {
            0 => gang.clone(),
            spare => self.gangs.reduced(gang, spare, &mut self.units),
        }
    }

    /// `None` if `test` finds nothing wrong with some choice.
    fn in_every_flavor(
        &mut self,
        queue: OwnerId,
        gang: &Gang,
        mut test: impl FnMut(&mut Self, &Choice) -> Option<Blocker>,
    ) -> Option<Blocker> {
        const SHOWN: usize = 4;
        let gang = self.smallest_gang(gang);
        let route = self.route(queue, &gang);
        if let Some(resource) = route.uncovered.clone() {
            let known =
                self.queues[queue].spec.groups.iter().flat_map(|group| group.resources.clone()).collect();
            return Some(Blocker::UnknownResource { queue: self.queues.key(queue).clone(), resource, known });
        }
        let blockers = route.choices.iter().map(|choice| Some((choice, test(self, choice)?)));
        let mut blockers: Vec<(&Arc<Choice>, Blocker)> = blockers.collect::<Option<_>>()?;
        if blockers.len() == 1 && (route.mismatches.is_empty() || blockers[0].1.cause() != Cause::Never) {
            return blockers.pop().map(|only| only.1);
        }
        let name =
            |choice: &Choice| choice.flavor_names().iter().map(|name| &***name).collect::<Vec<_>>().join("+");
        let mut each: Vec<_> =
            blockers.into_iter().map(|(choice, blocker)| (name(choice), blocker)).collect();
        for (flavor, why) in route.mismatches.iter().cloned() {
            if each.iter().all(|(named, _)| **named != *flavor) {
                each.push((flavor.to_string(), Blocker::FlavorUnfit { flavor, why }));
            }
        }
        each.sort_by_key(|(_, blocker)| blocker.cause() == Cause::Never);
        each.truncate(SHOWN);
        if each.len() == 1 { each.pop().map(|only| only.1) } else { Some(Blocker::Flavors(each)) }
    }

    pub(super) fn could_ever_fit(&mut self, queue: OwnerId, choice: &Choice) -> bool {
        self.ledger.shortage(queue, &choice.charge, &EMPTY).is_none()
            && self.when_empty(queue, choice).is_none()
    }

    fn when_empty(&mut self, queue: OwnerId, choice: &Choice) -> Option<Blocker> {
        if let Some(short) = self.ledger.shortage(queue, &choice.charge, &EMPTY) {
            let (flavor, resource, needed) = self.describe(choice, &short);
            let queue = self.queues.key(queue).clone();
            return Some(Blocker::AboveQuota { queue, flavor, resource, needed, most: needed - short.by });
        }
        let parts = Some(self.queues[queue].parts(choice)).filter(|parts| !parts.is_empty())?;
        if let Some(known) = self.findings.when_empty.get(&choice.serial) {
            return known.clone();
        }
        let found = self.no_node_for(choice).or_else(|| self.lack_of_room(parts, EMPTY, true));
        self.findings.when_empty.entry(choice.serial).or_insert(found).clone()
    }

    fn describe(&self, choice: &Choice, short: &Short) -> (crate::model::Name, crate::model::Name, Amount) {
        let cell = short.cell;
        (
            self.units.flavor_name(cell.flavor),
            self.units.resource_name(cell.resource),
            choice.charge.get(cell),
        )
    }

    fn at_present(&mut self, job: JobId, queue: OwnerId, choice: &Choice) -> Option<Blocker> {
        if let Some(short) = self.ledger.shortage(queue, &choice.charge, &View::exempt(Tense::Now)) {
            let (flavor, resource, needed) = self.describe(choice, &short);
            let queue = self.queues.key(queue).clone();
            return Some(Blocker::Quota { queue, flavor, resource, needed, short_by: short.by });
        }
        if !self.queues[queue].parts(choice).is_empty() {
            if self.findings.now.0 != self.room.version {
                self.findings.now = (self.room.version, FxHashMap::default());
            }
            if !self.findings.now.1.contains_key(&choice.serial) {
                let beyond_cluster = self.when_empty(queue, choice).is_some();
                let found = self.unplaced(&choice.parts, beyond_cluster);
                self.findings.now.1.insert(choice.serial, found);
            }
            if let Some(Some(blocker)) = self.findings.now.1.get(&choice.serial) {
                return Some(blocker.clone());
            }
        }
        if self.ledger.shortage(queue, &choice.charge, &FREE).is_some() {
            return Some(Blocker::Claimed);
        }
        if self.ledger.is_withheld(queue, &choice.charge) {
            return Some(Blocker::NotLent);
        }
        let blocked = !self.reservations.is_empty()
            && self.fit(job, queue, choice, self.view(job, queue, choice)).is_none();
        blocked.then_some(Blocker::Reserved)
    }

    /// What keeps the parts off the nodes, other than reservations.
    pub(super) fn unplaced(&self, parts: &[Part], beyond_cluster: bool) -> Option<Blocker> {
        let lack = self.lack_of_room(parts, FREE, beyond_cluster)?;
        let unnominated = Placer::new(&self.room, &self.pools, parts, View::exempt(Tense::Now));
        Some(if !self.nominations.is_empty() && unnominated.place().is_some() {
            Blocker::Claimed
        } else {
            lack
        })
    }

    /// Whether some pod has no node at all, even among the closed ones.
    pub(super) fn no_node_for(&self, choice: &Choice) -> Option<Blocker> {
        choice.parts.iter().find_map(|part| {
            let node_infos = || {
                self.pools.members[part.demand.pool].ones().map(|at| &self.room.node_infos[NodeId::new(at)])
            };
            let pod = &part.demand.pod;
            let size = |node_info: &NodeInfo, resource| node_info.resource_of(resource).allocatable;
            if node_infos()
                .any(|node_info| pod.iter().all(|(resource, needed)| size(node_info, resource) >= needed))
            {
                return None;
            }
            if let Some(tainted) = self.tainted(&part.demand) {
                return Some(Blocker::Tainted(tainted));
            }
            if node_infos().next().is_none() {
                let filter = self.pools.members.key(part.demand.pool);
                let nodes =
                    || self.room.node_infos.iter().filter_map(|(.., node_info)| node_info.spec.as_deref());
                if let Some(tainted) = commonest_taint(filter, nodes()) {
                    return Some(Blocker::Tainted(tainted));
                }
                let flavors = self.config.flavors_of(choice.sets[part.sets.first()?.0].flavors.values());
                let selectors: Vec<_> =
                    flavors.iter().map(|flavor| Selector::exactly(&flavor.node_labels)).collect();
                let flavor_nodes =
                    nodes().filter(|node| selectors.iter().all(|s| s.matches(&node.labels))).count();
                let named = flavors.iter().find(|flavor| !flavor.node_labels.is_empty()).or(flavors.first());
                return Some(Blocker::NoNodes {
                    flavor: named.map(|flavor| flavor.name.clone()),
                    flavor_nodes,
                });
            }
            let largest =
                |resource| node_infos().map(|node_info| size(node_info, resource)).max().unwrap_or_default();
            let (resource, needed) =
                pod.iter().find(|entry| entry.1 > largest(entry.0)).or(pod.iter().next())?;
            Some(Blocker::PodTooLarge {
                resource: self.units.resource_name(resource),
                needed,
                largest: largest(resource),
            })
        })
    }

    /// The taint that keeps such pods off nodes that are large enough.
    fn tainted(&self, demand: &Demand) -> Option<Tainted> {
        let is_large = |node_info: &&NodeInfo| {
            demand.pod.iter().all(|(resource, each)| node_info.resource_of(resource).allocatable >= each)
        };
        let node_infos = self.room.node_infos.iter().map(|(.., node_info)| node_info).filter(is_large);
        commonest_taint(
            self.pools.members.key(demand.pool),
            node_infos.filter_map(|node_info| node_info.spec.as_deref()),
        )
    }

    fn lack_of_room(&self, parts: &[Part], view: View, beyond_cluster: bool) -> Option<Blocker> {
        let placer = Placer::new(&self.room, &self.pools, parts, view);
        if placer.place().is_some() {
            return None;
        }
        let counted = || parts.iter().map(|part| (part, placer.count(&part.demand, part.count)));
        let (part, found) = counted().find(|(part, found)| *found < part.count).or(counted().next())?;
        let tainted = beyond_cluster.then(|| self.tainted(&part.demand)).flatten();
        Some(Blocker::Room(Box::new(Shortage {
            beyond_cluster,
            tainted,
            ..self.shortage(&placer, part, found)
        })))
    }

    fn shortage(&self, placer: &Placer, part: &Part, found: u32) -> Shortage {
        let (demand, view) = (&part.demand, &placer.view);
        let (gpu_index, pool) = (self.room.gpu_index(view.tense), &self.pools.members[demand.pool]);
        // Nodes without a free GPU add nothing to the figures of a pod that needs some.
        let nodes =
            gpu_index::holding(demand.pod.gpus.min(ONE)).flat_map(|bucket| gpu_index.nodes(bucket, pool));
        let node_infos: Vec<_> = nodes.map(|node| &self.room.node_infos[node]).collect();
        let free = |node_info: &NodeInfo, resource| node_info.free(resource, view).max(Amount::ZERO);
        let slots = |&(resource, each): &(Resource, Amount)| {
            let slots =
                node_infos.iter().map(|node_info| u64::from(times_in(free(node_info, resource), each)));
            slots.sum::<u64>().min(part.count.into())
        };
        let lacks_gpus = demand.pod.iter().find(|entry| entry.0.is_gpu() && slots(entry) < part.count.into());
        let scarcest = lacks_gpus.or_else(|| demand.pod.iter().min_by_key(slots));
        let (resource, each) = scarcest.unwrap_or((Resource::Plain(Id::new(0)), ONE));
        let pieces = || node_infos.iter().map(|node_info| free(node_info, resource));
        let scraps = || pieces().filter(|piece| *piece > Amount::ZERO && *piece < each);
        let large = |node_info: &&NodeInfo| times_in(node_info.resource_of(resource).allocatable, each) > 1;
        let spread = demand.topology.as_ref().filter(|spread| spread.required);
        let unmarked = demand.pod.marks().next().map(|_| demand.pod.with_marks(&[]));
        let holds = |node_info: &NodeInfo, pod| node_info.capacity(pod, view, |_| Amount::ZERO) > 0;
        let repels = |node_info: &&&NodeInfo| {
            unmarked.as_ref().is_some_and(|pod| holds(node_info, pod) && !holds(node_info, &demand.pod))
        };
        Shortage {
            pods: part.count,
            found,
            resource: self.units.resource_name(resource),
            each,
            free: pieces().sum(),
            scattered: (scraps().sum(), scraps().count() as u32),
            one_per_node: demand.one_per_node
                || !pool
                    .ones()
                    .map(|at| &self.room.node_infos[NodeId::new(at)])
                    .take(64)
                    .any(|node_info| large(&node_info)),
            level: spread.and_then(|spread| spread.levels.get(spread.level?).cloned()),
            closed_nodes: pool.intersection_count(&self.room.closed) as u32,
            repelling_nodes: node_infos.iter().filter(repels).count() as u32,
            tainted: None,
            beyond_cluster: false,
        }
    }
}

fn commonest_taint<'a>(filter: &Filter, nodes: impl Iterator<Item = &'a Node>) -> Option<Tainted> {
    let mut counts = BTreeMap::<_, u32>::new();
    for taint in nodes.filter(|node| filter.selects(node)).filter_map(|node| filter.untolerated(node)) {
        *counts.entry(taint).or_default() += 1;
    }
    counts
        .into_iter()
        .max_by_key(|entry| entry.1)
        .map(|(taint, nodes)| Tainted { taint: taint.clone(), nodes })
}
