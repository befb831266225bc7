//! What parked classes wait for. A class cannot start while all of its gates are closed.
//!
//! A gate lets its classes out one at a time, best first, for as long as it stays open. So the end
//! of one job costs a few tries, however many workloads wait.

use std::collections::{BTreeMap, BTreeSet};

use super::Engine;
use super::choice::{Choice, Demand};
use super::order::{Item, Rank};
use super::placement::Placer;
use super::table::{ClassId, GateId, JobId, OwnerId, Table};
use super::units::Cell;
use super::view::{Lease, Tense, View};
use crate::model::Amount;

/// With more changed nodes than this, asking the gate is cheaper than asking each node.
const FEW_NODES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    /// The owner has this much headroom.
    Quota { owner: OwnerId, cell: Cell, wanted: Amount, tense: Tense, lease: Lease },
    /// The cohort could take this much and stay within its nominal quota.
    Nominal { owner: OwnerId, cell: Cell, wanted: Amount },
    /// A member of the cohort has a larger share than this.
    Share { cohort: OwnerId, above: u64 },
    /// This many pods fit.
    Room { demand: Demand, pods: u32, lease: Lease },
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

impl Gate {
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
pub struct Gates {
    waiting: Table<GateId, Gate, BTreeSet<(Rank, ClassId)>>,
    by_topic: BTreeMap<Topic, BTreeSet<GateId>>,
}

impl Gates {
    fn about(&self, topic: Topic) -> Vec<GateId> {
        self.by_topic.get(&topic).into_iter().flatten().copied().collect()
    }
}

impl Engine {
    /// A closed gate for a choice that does not fit: the most widely shared one that there is.
    pub(super) fn gate_for(&self, job: JobId, queue: OwnerId, choice: &Choice, gates: &mut Vec<Gate>) {
        let own = self.lease(job, queue, choice);
        // Shared gates know nothing of a workload's own reservation.
        let heeds = !self.reservations.is_empty() && self.reservations.of(job).is_none();
        for lease in [Lease::Exempt].into_iter().chain(heeds.then_some(own)) {
            let view = View::new(Tense::Both, lease.from(self.now));
            let short = self.ledger.shortage(queue, &choice.charge, &view).map(|short| Gate::Quota {
                owner: short.owner,
                cell: short.cell,
                wanted: short.wanted,
                tense: Tense::Both,
                lease,
            });
            let parts = self.queues[queue].parts(choice).iter();
            let room = parts.map(|part| Gate::Room { demand: part.demand.clone(), pods: part.count, lease });
            if let Some(gate) = short.into_iter().chain(room).find(|gate| !self.is_open(gate)) {
                return gates.push(gate);
            }
        }
        match self.ledger.shortage(queue, &choice.charge, &self.view(job, queue, choice)) {
            Some(short) => gates.push(Gate::Usage(short.owner)),
            None if self.ledger.is_withheld(queue, &choice.charge) => {
                // Its own reservation would let it pass, once that has room.
                gates.extend(
                    [Gate::Usage(self.ledger[queue].root)]
                        .into_iter()
                        .chain(self.reservations.of(job).map(|_| Gate::Nodes)),
                );
            }
            None => gates.push(self.gate_for_holder(job, queue, choice).unwrap_or(Gate::Nodes)),
        }
    }

    /// The seats that the holder of a reservation needs beside its own, whose changes wake it anyway.
    fn gate_for_holder(&self, job: JobId, queue: OwnerId, choice: &Choice) -> Option<Gate> {
        let seats = self.reservations.of(job)?.plan.seats.iter().flatten();
        let own: BTreeSet<_> = seats.map(|seat| seat.0).collect();
        let (lease, exempt) = (self.lease(job, queue, choice), self.counter(Lease::Exempt));
        self.queues[queue].parts(choice).iter().find_map(|part| {
            let demand = Demand { topology: None, ..part.demand.clone() };
            let seats = own.iter().map(|&node| exempt.capacity_alone(&demand, node));
            let pods = seats.fold(part.count, u32::saturating_sub);
            Some(Gate::Room { demand, pods, lease }).filter(|gate| !self.is_open(gate))
        })
    }

    pub(super) fn is_open(&self, gate: &Gate) -> bool {
        match gate {
            Gate::Quota { owner, cell, wanted, tense, lease } => {
                self.ledger.has_headroom(*owner, *cell, *wanted, &View::new(*tense, lease.from(self.now)))
            }
            Gate::Nominal { owner, cell, wanted } => !self.ledger[*owner].borrows(*cell, *wanted),
            Gate::Share { cohort, above } => self.ledger.top_share_in(*cohort) > *above,
            Gate::Room { demand, pods, lease } => self.counter(*lease).count(demand, *pods) >= *pods,
            Gate::Scarce { demand, pods } => {
                let view = View::new(Tense::Later, View::FOR_EVER);
                Placer::new(&self.room, &self.pools, &[], view).count(demand, *pods) < *pods
            }
            Gate::Usage(_) | Gate::Nodes | Gate::Taken => false,
        }
    }

    fn counter(&self, lease: Lease) -> Placer<'_> {
        Placer::new(&self.room, &self.pools, &[], View::new(Tense::Both, lease.from(self.now)))
    }

    pub(super) fn park(&mut self, class: ClassId, rank: Rank, gates: &[Gate]) {
        let mut ids: Vec<_> =
            gates.iter().map(|gate| self.gates.waiting.intern(gate, BTreeSet::new)).collect();
        ids.sort_unstable();
        ids.dedup();
        for &id in &ids {
            let waiting = &mut self.gates.waiting[id];
            waiting.insert((rank, class));
            if waiting.len() == 1 {
                self.gates.by_topic.entry(self.gates.waiting.key(id).topic()).or_default().insert(id);
            }
            self.agenda.remove(Item::Gate(id));
        }
        self.classes[class].parked = Some((rank, ids));
        self.notice_gates(class, gates);
    }

    pub(super) fn unpark(&mut self, class: ClassId) {
        let Some((rank, gates)) = self.classes[class].parked.take() else { return };
        for id in gates {
            self.gates.waiting[id].remove(&(rank, class));
            if self.gates.waiting[id].is_empty() {
                self.gates.by_topic.entry(self.gates.waiting.key(id).topic()).or_default().remove(&id);
                self.gates.waiting.remove(id);
                self.agenda.remove(Item::Gate(id));
            }
        }
    }

    /// Whether the class is awake, or has just been woken because one of its gates is open.
    pub(super) fn rouse(&mut self, class: ClassId) -> bool {
        let Some((_, gates)) = &self.classes[class].parked else { return true };
        for &id in gates {
            if !self.agenda.contains(Item::Gate(id)) {
                continue;
            }
            if self.is_open(self.gates.waiting.key(id)) {
                self.unpark(class);
                return true;
            }
            self.agenda.remove(Item::Gate(id));
        }
        false
    }

    /// Lets the best class out of a gate, if it is open.
    pub(super) fn let_one_out(&mut self, id: GateId) {
        if self.is_open(self.gates.waiting.key(id)) {
            let mut waiting = self.gates.waiting[id].iter().copied();
            let (first, next) = (waiting.next(), waiting.next());
            next.into_iter().for_each(|(rank, _)| self.agenda.add(Item::Gate(id), Some(rank)));
            first.into_iter().for_each(|(_, class)| self.wake(class));
        }
    }

    fn rattle(&mut self, id: GateId) {
        // Waking the classes of one gate may have emptied another.
        let Some(waiting) = self.gates.waiting.get(id) else { return };
        if matches!(self.gates.waiting.key(id), Gate::Usage(_) | Gate::Nodes | Gate::Taken) {
            let classes: Vec<_> = waiting.iter().map(|entry| entry.1).collect();
            classes.into_iter().for_each(|class| self.wake(class));
        } else if let Some(&(rank, _)) = waiting.first() {
            self.agenda.add(Item::Gate(id), Some(rank));
        }
    }

    /// Follows up on quota that `queue` has given back.
    pub(super) fn quota_freed(&mut self, queue: OwnerId) {
        let path: Vec<_> = self.ledger.path(queue).collect();
        // The ranks and the gates of these queues were worked out from usage that has now fallen.
        let fair = self.settings.fair_sharing.is_some();
        let shifts = |&owner: &OwnerId| {
            self.ledger[owner].parent.is_some() && (fair || self.ledger.has_guaranteed_left(owner))
        };
        let top = path.iter().copied().rfind(shifts).unwrap_or(queue);
        self.ledger.queues_under(top).into_iter().for_each(|queue| self.wake_queue(queue));
        for owner in path {
            self.gates.about(Topic::Quota(owner)).into_iter().for_each(|gate| self.rattle(gate));
        }
        // A workload that will not stop is counted again.
        self.shares_grown(queue);
    }

    fn shares_grown(&mut self, queue: OwnerId) {
        for cohort in self.ledger.path(queue).skip(1).collect::<Vec<_>>() {
            let gates = self.gates.about(Topic::Shares(cohort));
            let top = if gates.is_empty() { 0 } else { self.ledger.top_share_in(cohort) };
            for id in gates {
                if matches!(self.gates.waiting.key(id), Gate::Share { above, .. } if *above < top) {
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
        let usage = self.gates.waiting.find(&Gate::Usage(self.ledger[queue].root));
        usage.into_iter().chain(self.gates.about(Topic::Taken)).for_each(|gate| self.rattle(gate));
        self.shares_grown(queue);
    }

    pub(super) fn room_freed(&mut self) {
        let mut nodes = std::mem::take(&mut self.room.grown);
        nodes.sort_unstable();
        nodes.dedup();
        for id in self.gates.about(Topic::Room) {
            let helped = self.gates.waiting.get(id).is_some()
                && match self.gates.waiting.key(id) {
                    Gate::Room { demand, lease, .. } if nodes.len() <= FEW_NODES => {
                        nodes.iter().any(|&node| self.counter(*lease).capacity_alone(demand, node) > 0)
                    }
                    _ => true,
                };
            if helped {
                self.rattle(id);
            }
        }
        // A node that has changed may also have less room.
        self.gates.about(Topic::Taken).into_iter().for_each(|gate| self.rattle(gate));
        self.review_reservations_on(&nodes);
        self.doubt_claims_on(&nodes);
        self.due.placing = true;
    }
}
