//! Every workload that the scheduler knows, and indexes of those that hold quota. The rest wait.
//!
//! A workload changes only through `Workloads::edit`, so the indexes always agree with it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use super::base::{
    Cell, Change, Charge, Column, LocalId, OwnerId, Table, Units, UsageId, WorkloadKey, demand,
};
use super::config::Config;
use super::flavors::PodSets;
use super::nodes::Outlook;
use crate::model::{
    Allocation, Amount, Assignment, Blocker, Checkpoints, Elastic, Eviction, Name, NodeAssignment, Placement,
    PodIdentity, QueueOrder, Span, Stage, StopPolicy, Time, WorkloadId, after,
};

/// A workload's place in its queue. Smaller goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub order: QueueOrder,
    pub workload: WorkloadKey,
}

#[derive(PartialEq)]
pub struct Spec {
    pub local: LocalId,
    pub user: Name,
    pub turn: Turn,
    pub pod_sets: PodSets,
    pub elastic: Option<Box<Elastic>>,
    /// Of the pod sets.
    pub names: Box<[Name]>,
    /// The same, or empty if none has one.
    pub identities: Box<[Option<Arc<PodIdentity>>]>,
    /// The longest that it can stay once admitted, the time to stop included.
    pub span: Option<Span>,
    pub stop_grace: Span,
    pub checkpoints: Checkpoints,
    pub restarted_at: Option<Time>,
    pub preemptible: bool,
    pub cluster: Option<Name>,
    pub avoid: Box<[Name]>,
    pub obstacle: Option<Box<Blocker>>,
}

pub struct Held {
    pub allocation: Allocation,
    pub queue: OwnerId,
    pub usage_id: UsageId,
    pub charge: Charge,
    pub outlook: Outlook,
    /// It needs fewer pods than it was admitted with.
    pub shrunk: bool,
}

impl Held {
    pub fn is_draining(&self) -> bool {
        matches!(self.allocation.stage, Stage::Draining(_))
    }
}

pub struct WorkloadInfo {
    pub spec: Spec,
    pub held: Option<Box<Held>>,
}

impl Deref for WorkloadInfo {
    type Target = Spec;
    fn deref(&self) -> &Spec {
        &self.spec
    }
}

impl Spec {
    pub fn priority(&self) -> i32 {
        self.turn.order.priority.0
    }

    /// The position of an assignment's pod set, and how many of its pods are still needed.
    pub fn needs(&self, assignment: &Assignment) -> (Option<usize>, u32) {
        let set = self.names.iter().position(|name| *name == assignment.pod_set);
        (set, set.map_or(assignment.count, |set| self.pod_sets.sets[set].count.min(assignment.count)))
    }
}

impl WorkloadInfo {
    /// For each pod set that has nodes: its position, how many pods it needs, and the placement.
    pub fn placements(&self) -> impl Iterator<Item = (usize, u32, &Placement)> {
        let assignments = self.held.iter().flat_map(|held| &held.allocation.admission.assignments);
        assignments.filter_map(|one| match (self.needs(one), &one.node_assignment) {
            ((Some(set), needed), NodeAssignment::Placed(placement)) => Some((set, needed, placement)),
            _ => None,
        })
    }

    /// Why it must give its quota back, if one of its queues is being drained.
    pub fn drain(&self, config: &Config) -> Option<Eviction> {
        let held = self.held.as_ref().filter(|held| !held.is_draining())?;
        if config.queues()[held.queue].spec.stop == StopPolicy::HoldAndDrain {
            return Some(Eviction::ClusterQueueStopped);
        }
        let local = config.locals()[self.local].spec.as_ref()?;
        (local.stop == StopPolicy::HoldAndDrain).then_some(Eviction::LocalQueueStopped)
    }

    /// When its pods are told to stop if it is evicted now. No notice outlasts its time limit.
    pub fn stop_time(&self, config: &Config, now: Time) -> Time {
        let Some((at, notice)) = self.running(config) else { return now };
        let limit = self.span.map_or(Time::MAX_UTC, |span| after(at, span - self.stop_grace));
        after(now, notice).min(limit).max(now)
    }

    /// How much of its run is lost if it is evicted now.
    pub fn unsaved(&self, config: &Config, now: Time) -> Span {
        let unwarned = self.running(config).filter(|(_, notice)| notice.is_zero());
        let started = unwarned.map(|(at, _)| self.restarted_at.map_or(at, |restarted| restarted.max(at)));
        started.map_or(Span::zero(), |started| self.checkpoints.unsaved(now - started))
    }

    /// When it was admitted, and the notice that it gets.
    fn running(&self, config: &Config) -> Option<(Time, Span)> {
        let held = self.held.as_ref()?;
        let Stage::Admitted(at) = held.allocation.stage else { return None };
        Some((at, self.checkpoints.notice_in(config.queues()[held.queue].spec.max_notice)))
    }

    /// Works out what it is charged, and for how long.
    pub fn appraise(&mut self, config: &Config, units: &mut Units, now: Time) {
        let Self { spec, held: Some(held) } = self else { return };
        (held.charge, held.shrunk) = Default::default();
        for assignment in &held.allocation.admission.assignments {
            let (_, needed) = spec.needs(assignment);
            held.shrunk |= needed < assignment.count;
            for (resource, flavor) in &assignment.flavors {
                let mut amount = demand(assignment.usage.get(resource));
                if needed < assignment.count {
                    amount = Amount::from_millis((amount * needed).millis() / i128::from(assignment.count));
                }
                held.charge.add(units.cell(flavor, resource), amount);
            }
        }
        held.outlook = outlook(spec, held, config, now);
    }
}

fn outlook(spec: &Spec, held: &Held, config: &Config, now: Time) -> Outlook {
    let until = match held.allocation.stage {
        Stage::Draining(since) => {
            let until = after(since, spec.stop_grace);
            // Nobody may count on a workload that will not stop.
            let overdue = now >= after(until, config.settings().nomination_timeout);
            return if overdue { Outlook::default() } else { Outlook { leaving: true, until } };
        }
        Stage::Admitted(at) => {
            let min_runtime = config.queues()[held.queue].spec.min_runtime.unwrap_or_default();
            let span = spec.span.into_iter().chain(spec.preemptible.then_some(min_runtime)).min();
            span.map(|span| after(at, span))
        }
        Stage::Checking | Stage::Placing => spec.preemptible.then_some(held.allocation.since),
    };
    Outlook { leaving: false, until: until.unwrap_or(Time::MAX_UTC) }
}

/// What is held through a queue.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub reserving: u32,
    pub admitted: u32,
    /// Reserved, and the admitted part of that.
    pub usage: BTreeMap<Cell, (Amount, Amount)>,
    /// The GPUs of each submitter who is known.
    pub users: BTreeMap<Name, Amount>,
}

impl Totals {
    fn count(&mut self, spec: &Spec, held: &Held, change: Change) {
        let of_set = |(set, pods): (Option<usize>, u32)| Some(spec.pod_sets.pods[set?].gpus * pods);
        let assignments = held.allocation.admission.assignments.iter().filter(|_| !spec.user.is_empty());
        let gpus: Amount = assignments.filter_map(|one| of_set(spec.needs(one))).sum();
        if gpus > Amount::ZERO {
            let total = self.users.entry(spec.user.clone()).or_default();
            *total += change.of(gpus);
            if *total == Amount::ZERO {
                self.users.remove(&spec.user);
            }
        }
        let admitted = matches!(held.allocation.stage, Stage::Admitted(_) | Stage::Draining(_));
        let step = if change == Change::Add { 1 } else { -1 };
        self.reserving = self.reserving.saturating_add_signed(step);
        self.admitted = self.admitted.saturating_add_signed(step * i32::from(admitted));
        for (cell, amount) in held.charge.iter() {
            let used = self.usage.entry(cell).or_default();
            used.0 += change.of(amount);
            used.1 += change.of(amount * u32::from(admitted));
            if used.0 == Amount::ZERO {
                self.usage.remove(&cell);
            }
        }
    }
}

/// Indexes of the workloads that hold quota.
#[derive(Default, PartialEq)]
pub struct Holders {
    /// By priority.
    pub by_queue: Column<OwnerId, BTreeSet<(i32, WorkloadKey)>>,
    pub queue_totals: Column<OwnerId, Totals>,
    pub local_totals: Column<LocalId, Totals>,
    /// Those that are not leaving, by when they are certain to be gone.
    pub staying: BTreeMap<(Time, WorkloadKey), UsageId>,
    /// The same in each queue, with what they are charged.
    pub ends: Column<OwnerId, BTreeMap<(Time, WorkloadKey), Charge>>,
    /// The others, by when they are certain to be gone.
    pub leaving: BTreeSet<(Time, WorkloadKey)>,
    pub preemptible: BTreeSet<WorkloadKey>,
    pub placing: BTreeSet<Turn>,
}

impl Holders {
    pub fn of(&self, queue: OwnerId) -> impl Iterator<Item = WorkloadKey> {
        self.by_queue[queue].iter().map(|entry| entry.1)
    }

    fn count(&mut self, workload: &WorkloadInfo, change: Change) {
        let (key, Some(held)) = (workload.turn.workload, &workload.held) else { return };
        change.apply(&mut self.by_queue[held.queue], (workload.priority(), key));
        self.queue_totals[held.queue].count(workload, held, change);
        self.local_totals[workload.local].count(workload, held, change);
        let end = (held.outlook.until, key);
        match change {
            _ if held.outlook.leaving => change.apply(&mut self.leaving, end),
            Change::Add => {
                self.staying.insert(end, held.usage_id);
                self.ends[held.queue].insert(end, held.charge.clone());
            }
            Change::Remove => {
                self.staying.remove(&end);
                self.ends[held.queue].remove(&end);
            }
        }
        if held.allocation.stage == Stage::Placing {
            change.apply(&mut self.placing, workload.turn);
        }
        if workload.preemptible {
            change.apply(&mut self.preemptible, key);
        }
    }
}

#[derive(Default)]
pub struct Workloads {
    all: Table<WorkloadKey, WorkloadId, WorkloadInfo>,
    holders: Holders,
}

impl Deref for Workloads {
    type Target = Table<WorkloadKey, WorkloadId, WorkloadInfo>;
    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl Workloads {
    pub fn holders(&self) -> &Holders {
        &self.holders
    }

    pub fn add(&mut self, id: &WorkloadId, spec: Spec) {
        self.all.intern(id, || WorkloadInfo { spec, held: None });
    }

    pub fn edit(&mut self, key: WorkloadKey, edit: impl FnOnce(&mut WorkloadInfo)) {
        self.holders.count(&self.all[key], Change::Remove);
        edit(&mut self.all[key]);
        self.holders.count(&self.all[key], Change::Add);
    }

    /// It must hold nothing.
    pub fn remove(&mut self, key: WorkloadKey) {
        self.all.remove(key);
    }

    /// Whether indexing them afresh gives the same.
    pub fn is_indexed(&self) -> bool {
        let mut holders = Holders::default();
        self.all.iter().for_each(|(.., workload)| holders.count(workload, Change::Add));
        holders == self.holders
    }
}
