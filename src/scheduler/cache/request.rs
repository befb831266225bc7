//! Whether one choice of one workload fits, and the plan that says where.

use std::sync::Arc;

use super::Cache;
use super::promises::Reservation;
use crate::model::{Admission, Assignment, NodeAssignment, Placement, Span};
use crate::scheduler::base::{NodeId, OwnerId, PlannedStay, Tense, View, WorkloadKey};
use crate::scheduler::flavors::Choice;
use crate::scheduler::nodes::Slots;
use crate::scheduler::placement::{GangSlots, Part, Placer, Run, deal};
use crate::scheduler::quota::Short;

/// Quota and slots for a whole gang.
#[derive(Clone)]
pub struct Plan {
    pub queue: OwnerId,
    pub choice: Arc<Choice>,
    /// Empty if admission checks come first, and without the parts that wait for an autoscaler.
    pub slots: GangSlots,
}

impl Plan {
    pub fn slots(&self) -> impl Iterator<Item = Slots> {
        self.choice.parts.iter().zip(&self.slots).flat_map(|(part, run)| {
            run.iter().map(|&(node, count)| Slots { node, pod: part.demand.pod.clone(), count })
        })
    }

    /// A node may come more than once.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.slots.iter().flatten().map(|slot| slot.0)
    }

    pub fn holds(&self, cache: &Cache, view: View) -> bool {
        cache.ledger.shortage(self.queue, &self.choice.charge, &view).is_none()
            && Placer::new(&cache.nodes, &self.choice.parts, view).holds(&self.slots)
    }

    pub fn admission(&self, cache: &Cache, key: WorkloadKey) -> Admission {
        let Self { queue, choice, slots } = self;
        let mut placements = vec![Placement::new(); choice.sets.len()];
        for (part, run) in choice.parts.iter().zip(slots) {
            let mut run: Run = run.iter().rev().copied().collect();
            part.sets
                .iter()
                .for_each(|&(set, count)| deal(&cache.nodes, &mut run, count, &mut placements[set]));
        }
        let delayed = slots.len() < choice.parts.len();
        let sets = choice.sets.iter().zip(&choice.pod_sets.sets).zip(&cache[key].names).zip(placements);
        let assignments = sets.map(|(((chosen, set), name), placement)| Assignment {
            pod_set: name.clone(),
            count: set.count,
            flavors: chosen.flavors.clone(),
            usage: chosen.usage.clone(),
            node_assignment: match chosen.placed && set.count > 0 {
                false => NodeAssignment::QuotaOnly,
                true if delayed => NodeAssignment::Delayed,
                true => NodeAssignment::Placed(placement),
            },
        });
        Admission { cluster_queue: cache.queue(*queue).name.clone(), assignments: assignments.collect() }
    }
}

/// A waiting workload that asks a queue for one choice of flavors.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub workload: WorkloadKey,
    pub queue: OwnerId,
    pub choice: &'a Arc<Choice>,
    /// Those of the choice's parts that need nodes before quota is reserved.
    pub parts: &'a [Part],
    pub planned_stay: PlannedStay,
    /// What counts as free. Unless it is changed, what the workload could start on now.
    pub view: View,
}

impl<'a> Request<'a> {
    pub fn new(cache: &Cache, workload: WorkloadKey, queue: OwnerId, choice: &'a Arc<Choice>) -> Self {
        Self::for_parts(cache, workload, queue, choice, choice.parts_in(cache.queue(queue)))
    }

    /// The request for no more than it must have before an autoscaler adds nodes.
    pub fn before_scale_up(
        cache: &Cache,
        workload: WorkloadKey,
        queue: OwnerId,
        choice: &'a Arc<Choice>,
    ) -> Self {
        Self::for_parts(cache, workload, queue, choice, choice.fixed_parts_in(cache.queue(queue)))
    }

    fn for_parts(
        cache: &Cache,
        workload: WorkloadKey,
        queue: OwnerId,
        choice: &'a Arc<Choice>,
        parts: &'a [Part],
    ) -> Self {
        let (info, spec) = (&cache[workload], cache.queue(queue));
        // A time limit counts from admission, and nobody knows how long the checks or the nodes take.
        let starts_at_once = parts.len() == choice.parts.len() && choice.checks(spec).next().is_none();
        let span = info.span.filter(|_| starts_at_once).unwrap_or(Span::MAX);
        let planned_stay = match info.preemptible {
            true => PlannedStay::Preemptible(spec.min_runtime.unwrap_or_default().min(span)),
            false => PlannedStay::For(span),
        };
        let own = cache.reservations.of(workload).map(|reservation| reservation.seniority);
        let view = View { own, ..View::new(Tense::Both, planned_stay.from(cache.now)) };
        Self { workload, queue, choice, parts, planned_stay, view }
    }

    pub fn in_view(&self, view: View) -> Self {
        Self { view, ..*self }
    }

    pub fn plan(&self, slots: GangSlots) -> Plan {
        Plan { queue: self.queue, choice: self.choice.clone(), slots }
    }

    /// Slots for the gang, if there is quota and room for it.
    pub fn fit(&self, cache: &Cache) -> Option<GangSlots> {
        if let Some(Reservation { plan, .. }) = cache.reservations.of(self.workload)
            && plan.choice.serial == self.choice.serial
            && plan.holds(cache, View { as_reserved: true, ..self.view })
        {
            return Some(plan.slots.clone());
        }
        self.has_quota(cache).then(|| self.find_slots(cache))?
    }

    pub fn shortage(&self, cache: &Cache) -> Option<Short> {
        cache.ledger.shortage(self.queue, &self.choice.charge, &self.view)
    }

    pub fn is_withheld(&self, cache: &Cache) -> bool {
        cache.ledger.is_withheld(self.queue, &self.choice.charge)
    }

    pub fn has_quota(&self, cache: &Cache) -> bool {
        self.shortage(cache).is_none() && !self.is_withheld(cache)
    }

    pub fn find_slots(&self, cache: &Cache) -> Option<GangSlots> {
        let (avoid, placer) = (&cache[self.workload].avoid, Placer::new(&cache.nodes, self.parts, self.view));
        let avoided = |node| avoid.contains(cache.nodes.key(node));
        Placer { avoid: if avoid.is_empty() { None } else { Some(&avoided) }, ..placer }.place()
    }
}
