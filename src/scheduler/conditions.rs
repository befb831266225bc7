//! What parked classes wait for. A class cannot start while none of its wake conditions holds.
//!
//! A condition wakes its classes one at a time, best first, for as long as it holds. So the end
//! of one job costs a few tries, however many workloads wait.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use super::choice::{Choice, Demand};
use super::order::{Item, Rank};
use super::placement::Placer;
use super::table::{ClassId, ConditionId, JobId, OwnerId, Table};
use super::units::Cell;
use super::view::{PlannedStay, Tense, View};
use crate::model::Amount;

/// With more changed nodes than this, asking the condition is cheaper than asking each node.
const FEW_NODES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum WakeCondition {
    /// The owner has this much headroom.
    Quota { owner: OwnerId, cell: Cell, wanted: Amount, tense: Tense, planned_stay: PlannedStay },
    /// The cohort could take this much and stay within its nominal quota.
    Nominal { owner: OwnerId, cell: Cell, wanted: Amount },
    /// A member of the cohort has a larger share than this.
    Share { cohort: OwnerId, above: u64 },
    /// This many pods fit.
    Room { demand: Demand, pods: u32, planned_stay: PlannedStay },
    /// Fewer pods than this will fit once the workloads that are leaving have left.
    Scarce { demand: Demand, pods: u32 },
    /// Usage has changed at or below the owner. Nothing more exact is known.
    Usage(OwnerId),
    /// Some node has more room. Nothing more exact is known.
    Nodes,
    /// Someone has taken quota or room, perhaps what was coming free.
    Taken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Quota(OwnerId),
    Shares(OwnerId),
    Room,
    Taken,
}

impl WakeCondition {
    fn topic(&self) -> Topic {
        match self {
            Self::Quota { owner, .. } | Self::Nominal { owner, .. } | Self::Usage(owner) => {
                Topic::Quota(*owner)
            }
            Self::Share { cohort, .. } => Topic::Shares(*cohort),
            Self::Room { .. } | Self::Nodes => Topic::Room,
            Self::Scarce { .. } | Self::Taken => Topic::Taken,
        }
    }
}

#[derive(Default)]
pub struct WakeConditions {
    waiting: Table<ConditionId, WakeCondition, BTreeSet<(Rank, ClassId)>>,
    by_topic: BTreeMap<Topic, BTreeSet<ConditionId>>,
}

impl WakeConditions {
    fn about(&self, topic: Topic) -> Vec<ConditionId> {
        self.by_topic.get(&topic).into_iter().flatten().copied().collect()
    }
}

impl Scheduler {
    /// An unmet condition for a choice that does not fit: the most widely shared one that there is.
    pub(super) fn condition_for(
        &self,
        job: JobId,
        queue: OwnerId,
        choice: &Choice,
        conditions: &mut Vec<WakeCondition>,
    ) {
        let own = self.planned_stay(job, queue, choice);
        // Shared conditions know nothing of a workload's own reservation.
        let heeds = !self.reservations.is_empty() && self.reservations.of(job).is_none();
        for planned_stay in [PlannedStay::Exempt].into_iter().chain(heeds.then_some(own)) {
            let view = View::new(Tense::Both, planned_stay.from(self.now));
            let short =
                self.ledger.shortage(queue, &choice.charge, &view).map(|short| WakeCondition::Quota {
                    owner: short.owner,
                    cell: short.cell,
                    wanted: short.wanted,
                    tense: Tense::Both,
                    planned_stay,
                });
            let parts = self.queues[queue].parts(choice).iter();
            let room = parts.map(|part| WakeCondition::Room {
                demand: part.demand.clone(),
                pods: part.count,
                planned_stay,
            });
            if let Some(condition) = short.into_iter().chain(room).find(|condition| !self.is_open(condition))
            {
                return conditions.push(condition);
            }
        }
        match self.ledger.shortage(queue, &choice.charge, &self.view(job, queue, choice)) {
            Some(short) => conditions.push(WakeCondition::Usage(short.owner)),
            None if self.ledger.is_withheld(queue, &choice.charge) => {
                // Its own reservation would let it pass, once that has room.
                conditions.extend(
                    [WakeCondition::Usage(self.ledger[queue].root)]
                        .into_iter()
                        .chain(self.reservations.of(job).map(|_| WakeCondition::Nodes)),
                );
            }
            None => {
                conditions.push(self.condition_for_holder(job, queue, choice).unwrap_or(WakeCondition::Nodes))
            }
        }
    }

    /// The slots that the holder of a reservation needs beside its own, whose changes wake it anyway.
    fn condition_for_holder(&self, job: JobId, queue: OwnerId, choice: &Choice) -> Option<WakeCondition> {
        let slots = self.reservations.of(job)?.plan.slots.iter().flatten();
        let own: BTreeSet<_> = slots.map(|slot| slot.0).collect();
        let (planned_stay, exempt) =
            (self.planned_stay(job, queue, choice), self.counter(PlannedStay::Exempt));
        self.queues[queue].parts(choice).iter().find_map(|part| {
            let demand = Demand { topology: None, ..part.demand.clone() };
            let slots = own.iter().map(|&node| exempt.capacity_alone(&demand, node));
            let pods = slots.fold(part.count, u32::saturating_sub);
            Some(WakeCondition::Room { demand, pods, planned_stay })
                .filter(|condition| !self.is_open(condition))
        })
    }

    pub(super) fn is_open(&self, condition: &WakeCondition) -> bool {
        match condition {
            WakeCondition::Quota { owner, cell, wanted, tense, planned_stay } => self.ledger.has_headroom(
                *owner,
                *cell,
                *wanted,
                &View::new(*tense, planned_stay.from(self.now)),
            ),
            WakeCondition::Nominal { owner, cell, wanted } => !self.ledger[*owner].borrows(*cell, *wanted),
            WakeCondition::Share { cohort, above } => self.ledger.top_share_in(*cohort) > *above,
            WakeCondition::Room { demand, pods, planned_stay } => {
                self.counter(*planned_stay).count(demand, *pods) >= *pods
            }
            WakeCondition::Scarce { demand, pods } => {
                let view = View::new(Tense::Later, View::FOR_EVER);
                Placer::new(&self.room, &self.pools, &[], view).count(demand, *pods) < *pods
            }
            WakeCondition::Usage(_) | WakeCondition::Nodes | WakeCondition::Taken => false,
        }
    }

    fn counter(&self, planned_stay: PlannedStay) -> Placer<'_> {
        Placer::new(&self.room, &self.pools, &[], View::new(Tense::Both, planned_stay.from(self.now)))
    }

    pub(super) fn park(&mut self, class: ClassId, rank: Rank, conditions: &[WakeCondition]) {
        let mut ids: Vec<_> = conditions
            .iter()
            .map(|condition| self.conditions.waiting.intern(condition, BTreeSet::new))
            .collect();
        ids.sort_unstable();
        ids.dedup();
        for &id in &ids {
            let waiting = &mut self.conditions.waiting[id];
            waiting.insert((rank, class));
            if waiting.len() == 1 {
                self.conditions
                    .by_topic
                    .entry(self.conditions.waiting.key(id).topic())
                    .or_default()
                    .insert(id);
            }
            self.work_queue.remove(Item::WakeCondition(id));
        }
        self.classes[class].parked = Some((rank, ids));
        self.notice_conditions(class, conditions);
    }

    pub(super) fn unpark(&mut self, class: ClassId) {
        let Some((rank, conditions)) = self.classes[class].parked.take() else { return };
        for id in conditions {
            self.conditions.waiting[id].remove(&(rank, class));
            if self.conditions.waiting[id].is_empty() {
                self.conditions
                    .by_topic
                    .entry(self.conditions.waiting.key(id).topic())
                    .or_default()
                    .remove(&id);
                self.conditions.waiting.remove(id);
                self.work_queue.remove(Item::WakeCondition(id));
            }
        }
    }

    /// Whether the class is awake, or has just been woken because one of its conditions holds.
    pub(super) fn rouse(&mut self, class: ClassId) -> bool {
        let Some((_, conditions)) = &self.classes[class].parked else { return true };
        for &id in conditions {
            if !self.work_queue.contains(Item::WakeCondition(id)) {
                continue;
            }
            if self.is_open(self.conditions.waiting.key(id)) {
                self.unpark(class);
                return true;
            }
            self.work_queue.remove(Item::WakeCondition(id));
        }
        false
    }

    /// Wakes the best class that waits for a condition, if it holds.
    pub(super) fn let_one_out(&mut self, id: ConditionId) {
        if self.is_open(self.conditions.waiting.key(id)) {
            let mut waiting = self.conditions.waiting[id].iter().copied();
            let (first, next) = (waiting.next(), waiting.next());
            next.into_iter().for_each(|(rank, _)| self.work_queue.add(Item::WakeCondition(id), Some(rank)));
            first.into_iter().for_each(|(_, class)| self.wake(class));
        }
    }

    fn rattle(&mut self, id: ConditionId) {
        // Waking the classes of one condition may have emptied another.
        let Some(waiting) = self.conditions.waiting.get(id) else { return };
        if matches!(
            self.conditions.waiting.key(id),
            WakeCondition::Usage(_) | WakeCondition::Nodes | WakeCondition::Taken
        ) {
            let classes: Vec<_> = waiting.iter().map(|entry| entry.1).collect();
            classes.into_iter().for_each(|class| self.wake(class));
        } else if let Some(&(rank, _)) = waiting.first() {
            self.work_queue.add(Item::WakeCondition(id), Some(rank));
        }
    }

    /// Follows up on quota that `queue` has given back.
    pub(super) fn quota_freed(&mut self, queue: OwnerId) {
        let path: Vec<_> = self.ledger.path(queue).collect();
        // The ranks and the conditions of these queues were worked out from usage that has now fallen.
        let fair = self.settings.fair_sharing.is_some();
        let shifts = |&owner: &OwnerId| {
            self.ledger[owner].parent.is_some() && (fair || self.ledger.has_guaranteed_left(owner))
        };
        let top = path.iter().copied().rfind(shifts).unwrap_or(queue);
        self.ledger.queues_under(top).into_iter().for_each(|queue| self.wake_queue(queue));
        for owner in path {
            self.conditions
                .about(Topic::Quota(owner))
                .into_iter()
                .for_each(|condition| self.rattle(condition));
        }
        // A workload that will not stop is counted again.
        self.shares_grown(queue);
    }

    fn shares_grown(&mut self, queue: OwnerId) {
        for cohort in self.ledger.path(queue).skip(1).collect::<Vec<_>>() {
            let conditions = self.conditions.about(Topic::Shares(cohort));
            let top = if conditions.is_empty() { 0 } else { self.ledger.top_share_in(cohort) };
            for id in conditions {
                if matches!(self.conditions.waiting.key(id), WakeCondition::Share { above, .. } if *above < top)
                {
                    self.rattle(id);
                }
            }
        }
    }

    /// Follows up on admissions to `queue`, which others may now be able to preempt.
    pub(super) fn quota_taken(&mut self, queue: OwnerId) {
        if self.queues[queue].spec.preemption.within_queue != crate::model::Victims::Never {
            self.wake_queue(queue);
        }
        let usage = self.conditions.waiting.find(&WakeCondition::Usage(self.ledger[queue].root));
        usage
            .into_iter()
            .chain(self.conditions.about(Topic::Taken))
            .for_each(|condition| self.rattle(condition));
        self.shares_grown(queue);
    }

    pub(super) fn room_freed(&mut self) {
        let mut nodes = std::mem::take(&mut self.room.grown);
        nodes.sort_unstable();
        nodes.dedup();
        for id in self.conditions.about(Topic::Room) {
            let helped = self.conditions.waiting.get(id).is_some()
                && match self.conditions.waiting.key(id) {
                    WakeCondition::Room { demand, planned_stay, .. } if nodes.len() <= FEW_NODES => {
                        nodes.iter().any(|&node| self.counter(*planned_stay).capacity_alone(demand, node) > 0)
                    }
                    _ => true,
                };
            if helped {
                self.rattle(id);
            }
        }
        // A node that has changed may also have less room.
        self.conditions.about(Topic::Taken).into_iter().for_each(|condition| self.rattle(condition));
        self.review_reservations_on(&nodes);
        self.doubt_nominations_on(&nodes);
        self.due.placing = true;
    }
}
