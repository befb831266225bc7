//! Workloads that hold quota. The scheduler's own admissions and stored ones enter the ledgers the same
//! way, which is why a rebuilt scheduler has the same ledgers.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use super::jobs::Job;
use super::node_info::Outlook;
use super::offer::Plan;
use super::order::Turn;
use super::pass::Timer;
use super::placement::Run;
use super::room::Slots;
use super::table::{JobId, NodeId, OwnerId, UsageId};
use super::units::{Charge, demand};
use super::view::{Change, Presence};
use crate::model::{
    Admission, Amount, Assignment, Decision, Eviction, Holding, NodeAssignment, Placement, Stage, Time,
    WorkloadId, after,
};

pub struct Held {
    pub holding: Holding,
    pub queue: OwnerId,
    pub usage_id: UsageId,
    pub charge: Charge,
    pub outlook: Outlook,
    /// It needs fewer pods than it was admitted with.
    pub shrunk: bool,
    /// The nodes that the caller has heard are broken.
    pub broken: BTreeSet<NodeId>,
}

impl Held {
    pub fn is_draining(&self) -> bool {
        matches!(self.holding.stage, Stage::Draining(_))
    }

    pub fn is_admitted(&self) -> bool {
        matches!(self.holding.stage, Stage::Admitted(_) | Stage::Draining(_))
    }
}

/// Indexes of the workloads that hold quota.
#[derive(Default)]
pub struct Holders {
    /// Those that are not leaving, by when they are certain to be gone.
    pub by_end: BTreeSet<(Time, JobId)>,
    pub leaving: BTreeSet<JobId>,
    pub preemptible: BTreeSet<JobId>,
    pub placing: BTreeSet<Turn>,
}

fn file<T: Ord>(set: &mut BTreeSet<T>, value: T, change: Change) {
    match change {
        Change::Add => set.insert(value),
        Change::Remove => set.remove(&value),
    };
}

impl Job {
    /// The position of an assignment's pod set, and how many of its pods are still needed.
    pub fn needs(&self, assignment: &Assignment) -> (Option<usize>, u32) {
        let set = self.names.iter().position(|name| *name == assignment.pod_set);
        (set, set.map_or(assignment.count, |set| self.gang.sets[set].count.min(assignment.count)))
    }
}

impl Scheduler {
    pub fn holding(&self, id: &WorkloadId) -> Option<Holding> {
        Some(self.jobs[self.jobs.find(id)?].held.as_ref()?.holding.clone())
    }

    pub(super) fn admit(&mut self, job: JobId, plan: &Plan) {
        let Plan { queue, choice, .. } = plan;
        let mut checks: Vec<_> = self.queues[*queue].checks(choice).cloned().collect();
        checks.sort_unstable();
        checks.dedup();
        let stage = if checks.is_empty() { Stage::Admitted(self.now) } else { Stage::Checking };
        let admission = self.admission(job, plan);
        self.set_holding(job, Holding { admission: admission.clone(), since: self.now, stage });
        self.count_entry(job);
        self.unsent.admitted.insert(job);
        let (workload, borrowing) = (self.jobs.key(job).clone(), self.borrows(job));
        self.decisions.push(Decision::Admit { workload, admission, checks, borrowing });
    }

    fn admission(&self, job: JobId, Plan { queue, choice, slots }: &Plan) -> Admission {
        let mut placements = vec![Placement::new(); choice.sets.len()];
        for (part, run) in choice.parts.iter().zip(slots) {
            let mut run: Run = run.iter().rev().copied().collect();
            part.sets.iter().for_each(|&(set, count)| self.deal(&mut run, count, &mut placements[set]));
        }
        let delayed = slots.len() < choice.parts.len();
        let sets = choice.sets.iter().zip(&choice.gang.sets).zip(&self.jobs[job].names).zip(placements);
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
        Admission { cluster_queue: self.queues.key(*queue).clone(), assignments: assignments.collect() }
    }

    /// Moves `count` slots from the end of `reversed` to a placement.
    pub(super) fn deal(&self, reversed: &mut Run, mut count: u32, placement: &mut Placement) {
        while count > 0
            && let Some((node, pods)) = reversed.pop()
        {
            let (name, dealt) = (self.room.node_infos.key(node), pods.min(count));
            match placement.last_mut() {
                Some(last) if last.0 == *name => last.1 += dealt,
                _ => placement.push((name.clone(), dealt)),
            }
            reversed.extend((pods > dealt).then_some((node, pods - dealt)));
            count -= dealt;
        }
    }

    pub(super) fn set_holding(&mut self, job: JobId, holding: Holding) {
        match &self.jobs[job].held {
            Some(held) if held.holding == holding => return,
            Some(held) if held.holding.admission == holding.admission => {
                self.revise(job, |job| job.held.iter_mut().for_each(|held| held.holding = holding.clone()));
            }
            _ => {
                self.withdraw(job);
                self.release(job);
                self.hold(job, holding);
            }
        }
        self.due.drains |= self.drain_of(job).is_some();
    }

    fn hold(&mut self, job: JobId, holding: Holding) {
        let queue = self.queue_named(&holding.admission.cluster_queue);
        let usage_id = self.room.hold(self.jobs.key(job));
        let (charge, outlook, broken) = Default::default();
        self.jobs[job].held =
            Some(Box::new(Held { holding, queue, usage_id, charge, outlook, shrunk: false, broken }));
        self.appraise(job);
        self.count_held(job, Change::Add);
        self.open_slots(job);
        self.due.taken.insert(queue);
        let mut nodes = self.room.workload_usages[usage_id].nodes.clone();
        nodes.sort_unstable();
        self.doubt_nominations_beside(queue);
        self.doubt_nominations_on(&nodes);
        // A stored placement may be on nodes that have changed since.
        self.room.disturbed.extend(nodes);
    }

    pub(super) fn release(&mut self, job: JobId) {
        self.count_held(job, Change::Remove);
        if let Some(held) = self.jobs[job].held.take() {
            self.room.release(held.usage_id);
            self.due.freed.insert(held.queue);
            self.reservations.review_after_release(held.queue);
            self.jobs[job].told = None;
        }
    }

    pub(super) fn evict(&mut self, job: JobId, why: Eviction) {
        let stage = Stage::Draining(self.now);
        self.revise(job, |job| job.held.iter_mut().for_each(|held| held.holding.stage = stage));
        self.decisions.push(Decision::Evict { workload: self.jobs.key(job).clone(), why });
    }

    /// Changes a workload that holds quota, other than in its admission.
    pub(super) fn revise(&mut self, id: JobId, edit: impl FnOnce(&mut Job)) {
        let facts = |job: &Job| {
            let held = job.held.as_ref()?;
            Some((
                held.queue,
                held.usage_id,
                held.charge.clone(),
                held.outlook,
                job.priority(),
                job.gang.clone(),
            ))
        };
        let Some(before) = facts(&self.jobs[id]) else { return };
        self.count_held(id, Change::Remove);
        edit(&mut self.jobs[id]);
        self.appraise(id);
        self.count_held(id, Change::Add);
        if facts(&self.jobs[id]).as_ref() == Some(&before) {
            return;
        }
        let (queue, usage_id, .., gang) = before;
        self.room.grown.extend(&self.room.workload_usages[usage_id].nodes);
        self.due.freed.insert(queue);
        if gang != self.jobs[id].gang {
            self.open_slots(id);
        }
    }

    /// Works out what it is charged, and for how long.
    fn appraise(&mut self, id: JobId) {
        let job = &self.jobs[id];
        let Some(held) = &job.held else { return };
        let (mut charge, mut shrunk) = (Charge::default(), false);
        for assignment in &held.holding.admission.assignments {
            let (_, needed) = job.needs(assignment);
            shrunk |= needed < assignment.count;
            for (resource, flavor) in &assignment.flavors {
                let mut amount = demand(assignment.usage.get(resource));
                if needed < assignment.count {
                    amount = Amount::from_millis((amount * needed).millis() / i128::from(assignment.count));
                }
                charge.add(self.units.cell(flavor, resource), amount);
            }
        }
        let outlook = self.outlook(job, held);
        if outlook != held.outlook {
            self.room.set_outlook(held.usage_id, outlook);
        }
        if let Some(held) = &mut self.jobs[id].held {
            (held.charge, held.outlook, held.shrunk) = (charge, outlook, shrunk);
        }
    }

    fn outlook(&self, job: &Job, held: &Held) -> Outlook {
        let until = match held.holding.stage {
            Stage::Draining(since) => {
                let until = after(since, job.stop_grace);
                // Nobody may count on a workload that will not stop.
                let overdue = self.now >= after(until, self.settings.claim_timeout);
                return if overdue { Outlook::default() } else { Outlook { leaving: true, until } };
            }
            Stage::Admitted(at) => {
                let shield = self.queues[held.queue].spec.min_runtime.unwrap_or_default();
                let span = job.span.into_iter().chain(job.preemptible.then_some(shield)).min();
                span.map(|span| after(at, span))
            }
            Stage::Checking | Stage::Placing => job.preemptible.then_some(held.holding.since),
        };
        Outlook { leaving: false, until: until.unwrap_or(Time::MAX_UTC) }
    }

    fn count_held(&mut self, id: JobId, change: Change) {
        self.charge_quota(id, change);
        let job = &self.jobs[id];
        let Some(held) = &job.held else { return };
        let queue = &mut self.queues[held.queue];
        file(&mut queue.held, (job.priority(), id), change);
        queue.totals.count(&held.charge, held.is_admitted(), change);
        self.locals[job.local].totals.count(&held.charge, held.is_admitted(), change);
        self.changed.queues.insert(held.queue);
        self.changed.locals.insert(job.local);
        if held.outlook.leaving {
            file(&mut self.holders.leaving, id, change);
            let overdue = after(held.outlook.until, self.settings.claim_timeout);
            file(&mut self.timers, (overdue, Timer::Overdue(id)), change);
        } else {
            file(&mut self.holders.by_end, (held.outlook.until, id), change);
        }
        if held.holding.stage == Stage::Placing {
            file(&mut self.holders.placing, job.turn, change);
            self.due.placing = true;
        }
        if job.preemptible {
            if self.holders.preemptible.is_empty() {
                self.reservations.review_all();
            }
            file(&mut self.holders.preemptible, id, change);
        }
    }

    pub(super) fn charge_quota(&mut self, job: JobId, change: Change) {
        if let Some(held) = self.jobs[job].held.as_ref().filter(|_| !self.config.stale) {
            let Outlook { leaving, until } = held.outlook;
            self.ledger.change(held.queue, &held.charge, change, Presence::held(leaving), until);
        }
    }

    /// Which slots a shrunk workload keeps depends on where its pods are.
    pub(super) fn follow_pods(&mut self, workload: &WorkloadId) {
        let shrunk = |&job: &JobId| self.jobs[job].held.as_ref().is_some_and(|held| held.shrunk);
        if let Some(job) = self.jobs.find(workload).filter(shrunk) {
            self.open_slots(job);
        }
    }

    /// Keeps a slot for each pod that is needed: filled ones first, then open ones, then by rank.
    fn open_slots(&mut self, id: JobId) {
        let job = &self.jobs[id];
        let Some(held) = &job.held else { return };
        for assignment in &held.holding.admission.assignments {
            let ((Some(set), mut left), NodeAssignment::Placed(placement)) =
                (job.needs(assignment), &assignment.node_assignment)
            else {
                continue;
            };
            let (name, mut nodes) = (&assignment.pod_set, BTreeMap::<NodeId, (u32, u32)>::new());
            let order: Vec<_> = placement.iter().map(|(node, pods)| (self.room.node(node), *pods)).collect();
            for &(node, pods) in &order {
                let placed = &mut nodes.entry(node).or_default().0;
                *placed = placed.saturating_add(pods);
            }
            for round in if held.shrunk { 0..3 } else { 2..3 } {
                for &(node, _) in &order {
                    let (pods, slots) =
                        if held.shrunk { self.room.placed(held.usage_id, name, node) } else { (0, 0) };
                    let (placed, kept) = nodes.entry(node).or_default();
                    let more = [pods, slots, *placed][round].min(*placed).saturating_sub(*kept).min(left);
                    (*kept, left) = (*kept + more, left - more);
                }
            }
            for (node, (_, count)) in nodes {
                if held.shrunk && count < self.room.placed(held.usage_id, name, node).1 {
                    self.room.grown.push(node);
                }
                self.room.set_slots(
                    held.usage_id,
                    name,
                    &Slots { node, pod: job.gang.pods[set].clone(), count },
                );
            }
        }
    }
}
