//! What-ifs. A trial lifts workloads out of *later*, and puts them back when it is dropped.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::Deref;

use rustc_hash::FxHashMap;

use super::Cache;
use super::gangs::Gang;
use super::request::Plan;
use crate::model::{Amount, Time};
use crate::scheduler::base::{
    Change, Charge, Id, NodeId, OwnerId, Presence, Resource, UsageId, View, WorkloadKey, sorted, times_in,
};
use crate::scheduler::nodes::Outlook;
use crate::scheduler::placement::{Demand, Part, Placer};

/// Which ledgers a workload is lifted out of.
#[derive(Clone, Copy)]
pub struct Ledgers {
    pub quota: bool,
    pub room: bool,
}

impl Ledgers {
    pub const BOTH: Self = Self { quota: true, room: true };
    pub const QUOTA: Self = Self { quota: true, room: false };
    pub const ROOM: Self = Self { quota: false, room: true };
}

pub struct Trial<'a> {
    pub(super) cache: &'a mut Cache,
    lifted: Vec<(WorkloadKey, Ledgers)>,
    /// Quota that has been lifted in one sum for each queue.
    sums: Vec<(OwnerId, Charge)>,
    /// The elastic gangs of which single pods have been lifted, as they were before.
    gangs: BTreeMap<WorkloadKey, Gang>,
    gauges: Vec<Gauge>,
}

/// How many pods of a part fit, kept up to date so that hopeless placements are not tried.
struct Gauge {
    demand: Demand,
    view: View,
    missing: i64,
}

impl Deref for Trial<'_> {
    type Target = Cache;
    fn deref(&self) -> &Cache {
        self.cache
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        while let Some((key, ledgers)) = self.lifted.pop() {
            self.count_later(key, ledgers, Change::Add);
        }
        for (queue, sum) in &self.sums {
            self.cache.ledger.change_ended(*queue, sum, Change::Add);
        }
        std::mem::take(&mut self.gangs).into_iter().for_each(|(key, was)| self.cache.restore_gang(key, was));
        self.cache.ledger.end_what_if();
    }
}

impl Trial<'_> {
    /// Starts counting slots for the parts that have too few. Call it before lifting anything.
    pub fn watch(&mut self, parts: &[Part], view: View) {
        for part in parts {
            let demand = part.demand.without_topology();
            let found = Placer::counter(&self.nodes, view).count(&demand, part.count);
            if found < part.count {
                self.gauges.push(Gauge { demand, view, missing: i64::from(part.count - found) });
            }
        }
    }

    /// Whether each watched part has enough slots, taken alone.
    pub fn may_have_room(&self) -> bool {
        self.gauges.iter().all(|gauge| gauge.missing <= 0)
    }

    /// False only if lifting all of these would leave a watched part short of slots. It goes by the part's
    /// first resource, its GPUs if it has any, and costs far less than the lifting.
    pub fn may_gain_room(&self, keys: impl Iterator<Item = WorkloadKey> + Clone) -> bool {
        self.gauges.iter().all(|Gauge { demand, view, missing }| {
            let Some((resource, each)) = demand.pod.iter().next() else { return true };
            let mut freed = Vec::with_capacity(2 * keys.size_hint().1.unwrap_or(0));
            keys.clone().for_each(|key| self.list_use(key, resource, &mut freed));
            freed.retain(|(node, _)| self.nodes.pool(demand.pool).contains(node.index()));
            freed.sort_unstable_by_key(|entry| entry.0);
            let gains = freed.chunk_by(|a, b| a.0 == b.0).map(|here| {
                let (node, freed) = (here[0].0, here.iter().map(|entry| entry.1).sum::<Amount>());
                match times_in(self.nodes[node].resource_of(resource).later + freed, each) {
                    0 => 0,
                    most => {
                        most.saturating_sub(Placer::counter(&self.nodes, *view).capacity_alone(demand, node))
                    }
                }
            });
            gains.map(i64::from).sum::<i64>() >= *missing
        })
    }

    /// The same for a part that must fit within one domain.
    pub fn may_gain_domain(&self, part: &Part, view: View, keys: impl Iterator<Item = WorkloadKey>) -> bool {
        let (demand, counter) = (&part.demand, Placer::counter(&self.nodes, view));
        let Some((layout, level)) = demand.required_level(&self.nodes) else { return true };
        let Some((resource, each)) = demand.pod.iter().next() else { return true };
        let mut uses = Vec::new();
        keys.for_each(|key| self.list_use(key, resource, &mut uses));
        let mut freed = FxHashMap::<NodeId, Amount>::default();
        uses.into_iter().for_each(|(node, amount)| *freed.entry(node).or_default() += amount);
        let slots = |node: &NodeId| match freed.get(node) {
            Some(&freed) => times_in(self.nodes[*node].resource_of(resource).later + freed, each),
            None => counter.capacity_alone(demand, *node),
        };
        let suffices = |domain: usize| {
            let nodes = &layout.order[layout.domains[level][domain].clone()];
            nodes.iter().map(slots).fold(0, u32::saturating_add) >= part.count
        };
        sorted(freed.keys().filter_map(|&node| layout.domain_of(node, level))).into_iter().any(suffices)
            || counter.count(demand, part.count) >= part.count
    }

    /// Adds how much of a resource a workload uses or is promised on each of its nodes.
    fn list_use(&self, key: WorkloadKey, resource: Resource, uses: &mut Vec<(NodeId, Amount)>) {
        let Some(held) = &self[key].held else {
            let slots = self.promise_to(key).into_iter().flat_map(Plan::slots);
            return uses.extend(slots.map(|slots| (slots.node, slots.pod.get(resource) * slots.count)));
        };
        uses.extend(self.nodes.used_by(held.usage_id).iter().map(|&node| {
            let sets = self.nodes[node].sets.iter().filter(|set| set.usage_id() == Some(held.usage_id));
            (node, sets.map(|set| set.charge(resource)).sum())
        }));
    }

    /// The workload must not be leaving, or lifted already from the same ledgers.
    pub fn lift(&mut self, key: WorkloadKey, ledgers: Ledgers) {
        self.lifted.push((key, ledgers));
        self.shift(key, ledgers, Change::Remove);
    }

    /// Lifts the quota of the workloads in a queue's cohort tree that are certain to be gone within these times.
    /// Call it for the earliest times first, and lift no other quota in the same trial.
    pub fn lift_ending(&mut self, queue: OwnerId, after: Option<Time>, until: Time) {
        let from = after.map_or(Unbounded, |after| Excluded((after, WorkloadKey::LAST)));
        for queue in self.ledger.queues_under(self.ledger[queue].root) {
            let mut sum = Charge::default();
            for (&(_, key), charge) in
                self.holders().ends[queue].range((from, Included((until, WorkloadKey::LAST))))
            {
                sum.add_all(charge);
                if let Some(gang) = self.gang(key) {
                    sum.subtract(&gang.charge(gang.leaving.len() as u32));
                }
            }
            self.cache.ledger.change_ended(queue, &sum, Change::Remove);
            self.sums.push((queue, sum));
        }
    }

    pub fn put_back(&mut self, key: WorkloadKey) {
        if let Some(at) = self.lifted.iter().rposition(|entry| entry.0 == key) {
            let (_, ledgers) = self.lifted.remove(at);
            self.shift(key, ledgers, Change::Add);
        }
    }

    /// Lifts a spare pod of an elastic gang that is not lifted itself.
    pub fn lift_pod(&mut self, key: WorkloadKey, node: Option<NodeId>) {
        let Some(gang) = self.cache.gang(key) else { return };
        self.gangs.entry(key).or_insert_with(|| gang.clone());
        self.cache.shift_pod(key, node, Change::Remove);
    }

    pub fn put_back_pod(&mut self, key: WorkloadKey, node: Option<NodeId>) {
        self.cache.shift_pod(key, node, Change::Add);
    }

    /// Runs a search that makes trials of its own, and leaves the ledgers as it finds them.
    pub fn nested<T>(&mut self, search: impl FnOnce(&mut Cache) -> T) -> T {
        search(self.cache)
    }

    fn shift(&mut self, key: WorkloadKey, ledgers: Ledgers, change: Change) {
        self.read_gauges(key, ledgers, 1);
        self.count_later(key, ledgers, change);
        self.read_gauges(key, ledgers, -1);
    }

    fn read_gauges(&mut self, key: WorkloadKey, ledgers: Ledgers, sign: i64) {
        for Gauge { demand, view, missing } in self.gauges.iter_mut().filter(|_| ledgers.room) {
            let (placer, nodes) = (Placer::counter(&self.cache.nodes, *view), self.cache.nodes_of(key));
            let slots = nodes.iter().map(|&node| i64::from(placer.capacity_alone(demand, node)));
            *missing += sign * slots.sum::<i64>();
        }
    }

    fn count_later(&mut self, key: WorkloadKey, ledgers: Ledgers, change: Change) {
        let (cache, leaving) = (&mut *self.cache, change == Change::Remove);
        let Some(held) = &cache.workloads[key].held else {
            cache.count_nomination(key, ledgers, change);
            return cache.suspend_reservation(key, leaving);
        };
        if ledgers.quota {
            cache.ledger.change(held.queue, &held.charge, change, Presence::LATER, held.outlook.until);
        }
        if ledgers.room {
            cache.nodes.set_outlook(held.usage_id, Outlook { leaving, ..held.outlook });
        }
        cache.exclude_leaving(key, ledgers, change);
    }
}

impl Cache {
    pub fn trial(&mut self) -> Trial<'_> {
        self.ledger.begin_what_if();
        Trial {
            cache: self,
            lifted: Vec::new(),
            sums: Vec::new(),
            gangs: BTreeMap::new(),
            gauges: Vec::new(),
        }
    }

    /// The quota, and perhaps the nodes, of a plan as they will be at `time`, or else in the end.
    pub fn trial_at(&mut self, plan: &Plan, time: Option<Time>, ledgers: Ledgers) -> Trial<'_> {
        let on_nodes = if ledgers.room { self.ends_on(plan) } else { Vec::new() };
        let (mut trial, time) = (self.trial(), time.unwrap_or(Time::MAX_UTC));
        trial.lift_ending(plan.queue, None, time);
        for (_, key) in on_nodes.into_iter().filter(|(end, _)| *end <= time) {
            trial.lift(key, Ledgers::ROOM);
        }
        trial
    }

    /// Looks at the nodes as they would be without a workload's slots and pods, now as well as later.
    pub fn without<T>(&mut self, usage_id: UsageId, look: impl FnOnce(&Self) -> T) -> T {
        self.nodes.count_workload(usage_id, Change::Remove);
        let seen = look(self);
        self.nodes.count_workload(usage_id, Change::Add);
        seen
    }

    /// No more such pods than this fit on a node later, whichever workloads of a cohort tree are lifted. It goes
    /// by their first resource.
    pub fn most_slots_without_tree(&self, root: OwnerId, demand: &Demand, node: NodeId) -> u32 {
        let Some((resource, each)) = demand.pod.iter().next() else { return u32::MAX };
        let in_tree = |queue| self.ledger.get(queue).is_some_and(|owner| owner.root == root);
        let (info, mut free) = (&self.nodes[node], Amount::ZERO);
        for set in info.sets.iter().filter(|set| !set.outlook.leaving) {
            if set.usage_id().and_then(|id| self.nodes.holder(id)).is_some_and(|(_, queue)| in_tree(queue)) {
                free += set.charge(resource);
            }
        }
        for plan in self.nominations.plans().filter(|plan| in_tree(plan.queue)) {
            free += plan.slots().filter(|it| it.node == node).map(|it| it.pod.get(resource) * it.count).sum();
        }
        times_in(info.resource_of(resource).later + free, each)
    }

    /// The nodes that a workload is on, or is promised.
    pub fn nodes_of(&self, key: WorkloadKey) -> Cow<'_, [NodeId]> {
        match &self[key].held {
            Some(held) => self.nodes.used_by(held.usage_id).into(),
            None => sorted(self.promise_to(key).into_iter().flat_map(Plan::nodes)).into(),
        }
    }

    /// When the workloads in a queue's cohort tree that are not leaving are certain to be gone, by queue and in order.
    pub fn ends_in_tree(&self, queue: OwnerId) -> impl Iterator<Item = impl Iterator<Item = Time>> {
        let queues = self.ledger.queues_under(self.ledger[queue].root);
        queues.into_iter().map(|queue| self.holders().ends[queue].keys().map(|(end, _)| *end))
    }

    /// The workloads on a plan's nodes that are not leaving, in the order in which they are certain to be gone.
    pub fn ends_on(&self, plan: &Plan) -> Vec<(Time, WorkloadKey)> {
        let sets = plan.nodes().flat_map(|node| &self.nodes[node].sets);
        sorted(sets.filter_map(|set| self.end_of(self.holder_of(set)?.0)))
    }

    fn end_of(&self, key: WorkloadKey) -> Option<(Time, WorkloadKey)> {
        let Outlook { leaving, until } = self[key].held.as_ref()?.outlook;
        (!leaving).then_some((until, key))
    }
}
