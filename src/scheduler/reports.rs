//! Figures for status and metrics. What depends on the configuration is as of the last pass.

use std::collections::BTreeSet;
use std::mem::take;

use super::Scheduler;
use super::base::{LocalId, OwnerId};
use super::cache::Touched;
use super::quota::Owner;
use super::workloads::{Totals, Turn};
use crate::model::{
    Amount, Backlog, Cause, FlavorQuotas, GpuReport, LocalQueue, LocalQueueId, Name, QueueReport, Quota,
    ResourceGroup, Stage, StopPolicy, Usage, WorkloadId,
};

/// The queues and cohorts whose reports may have changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changed {
    pub cluster_queues: Vec<Name>,
    pub local_queues: Vec<LocalQueueId>,
    pub cohorts: Vec<Name>,
}

impl Scheduler {
    pub fn take_changed(&mut self) -> Changed {
        self.refresh();
        let Touched { mut queues, mut locals, everything } = take(&mut self.cache.due().reports);
        let (config, ledger) = (self.cache.config(), self.cache.ledger());
        locals.extend(self.queues.take_touched());
        if everything {
            queues.extend(config.queues().ids());
            locals.extend(config.locals().ids());
        }
        locals.retain(|&local| config.locals().get(local).is_some_and(|local| local.spec.is_some()));
        queues.extend(locals.iter().filter_map(|&local| config.locals()[local].parent));
        queues.retain(|&queue| config.queues().get(queue).is_some_and(|queue| queue.exists));
        let above: BTreeSet<_> = queues.iter().flat_map(|&queue| ledger.path(queue).skip(1)).collect();
        let cohorts = ledger.cohorts().iter().filter(|(_, id)| everything || above.contains(id));
        Changed {
            cluster_queues: queues.iter().map(|&queue| config.queues().key(queue).clone()).collect(),
            local_queues: locals.iter().map(|&local| config.locals().key(local).clone()).collect(),
            cohorts: cohorts.map(|(name, _)| name.clone()).collect(),
        }
    }

    pub fn cluster_queue(&self, name: &str) -> Option<QueueReport> {
        let id = self.cache.config().queues().find(name)?;
        let queue = Some(&self.cache.config().queues()[id]).filter(|queue| queue.exists)?;
        let mut report = self.report_on(id, &[id]);
        list_quotas(&mut report, &queue.spec.groups);
        Some(QueueReport { inactive: queue.inactive.clone(), ..report })
    }

    pub fn local_queue(&self, id: &LocalQueueId) -> Option<QueueReport> {
        let (config, mut report) = (self.cache.config(), QueueReport::default());
        let id = config.locals().find(id)?;
        let LocalQueue { cluster_queue: name, stop, .. } = config.locals()[id].spec.as_ref()?;
        let parent = config.locals()[id].parent.map(|parent| &config.queues()[parent]);
        report.inactive = match parent.map(|parent| &parent.inactive) {
            _ if *stop != StopPolicy::None => Some(("Stopped", "it is stopped".into())),
            None => Some(("ClusterQueueDoesNotExist", format!("ClusterQueue \"{name}\" does not exist"))),
            Some(Some((_, why))) => {
                Some(("ClusterQueueIsInactive", format!("ClusterQueue {name} is inactive: {why}")))
            }
            Some(None) => None,
        };
        self.add_up(&mut report, &[id], &self.cache.holders().local_totals[id]);
        list_quotas(&mut report, parent.map_or(&[], |parent| &parent.spec.groups));
        report.usage.iter_mut().for_each(|usage| usage.nominal = Amount::ZERO);
        let consumed = parent.filter(|parent| parent.spec.usage_based).and_then(|_| self.queues.consumed(id));
        Some(QueueReport { consumed, ..report })
    }

    /// The sums over its queues. The nominal quota is its own and what its members lend.
    pub fn cohort(&self, name: &str) -> Option<QueueReport> {
        if let inactive @ Some(_) = self.cache.config().flaw_of(name) {
            return Some(QueueReport { inactive, ..QueueReport::default() });
        }
        let (ledger, units) = (self.cache.ledger(), self.cache.units());
        let id = *ledger.cohorts().get(name)?;
        let mut report = self.report_on(id, &ledger.queues_under(id));
        for account in ledger[id].accounts.iter().filter(|account| account.subtree > Amount::ZERO) {
            entry(&mut report.usage, units.names(account.cell)).nominal = account.subtree;
        }
        Some(report)
    }

    fn report_on(&self, owner: OwnerId, queues: &[OwnerId]) -> QueueReport {
        let (cache, mut report) = (&self.cache, QueueReport::default());
        for (id, queue) in queues.iter().filter_map(|&id| Some((id, cache.config().queues().get(id)?))) {
            self.add_up(&mut report, &queue.locals, &cache.holders().queue_totals[id]);
        }
        let has_share = cache.is_fair_sharing() && !cache.config().is_stale();
        QueueReport { weighted_share: has_share.then(|| cache.ledger().weighted_share(owner)), ..report }
    }

    fn add_up(&self, report: &mut QueueReport, locals: &[LocalId], totals: &Totals) {
        for pending in locals.iter().map(|&local| self.queues.pending(local)) {
            report.pending += pending.count;
            report.inadmissible += pending.inadmissible;
        }
        report.reserving += totals.reserving;
        report.admitted += totals.admitted;
        for (&cell, &(reserved, admitted)) in &totals.usage {
            let usage = entry(&mut report.usage, self.cache.units().names(cell));
            (usage.reserved, usage.admitted) = (usage.reserved + reserved, usage.admitted + admitted);
        }
    }

    /// Whether its queue is above its nominal quota of something that the workload holds.
    pub fn is_borrowing(&self, id: &WorkloadId) -> bool {
        let Some(held) = self.find(id).and_then(|key| self.cache[key].held.as_ref()) else { return false };
        let is_over = |owner: &Owner, cell| owner.account(cell).is_none_or(|own| own.now > own.subtree);
        let owner = self.cache.ledger().get(held.queue).filter(|owner| owner.parent.is_some());
        owner.is_some_and(|owner| held.charge.iter().any(|(cell, _)| is_over(owner, cell)))
    }

    pub fn backlog(&self, cluster_queue: &str) -> Backlog {
        let (mut backlog, known) = (Backlog::default(), self.cache.config().queues());
        let locals = known.find(cluster_queue).into_iter().flat_map(|queue| &known[queue].locals);
        let classes = locals.flat_map(|&local| &self.queues.pending(local).classes);
        for &Turn { order, workload } in
            classes.flat_map(|&class| self.queues.classes()[class].members.keys())
        {
            let is_ready = self.queues.cause_told(workload) != Some(Cause::Dependency);
            backlog.oldest = backlog.oldest.into_iter().chain(is_ready.then_some(order.queued_at)).min();
            if let Some(cause) = self.queues.cause_told(workload) {
                *backlog.gpus_by_cause.entry(cause).or_default() += self.cache[workload].pod_sets.gpus;
            }
        }
        // Those that have quota and have not started wait too.
        for key in known.find(cluster_queue).into_iter().flat_map(|queue| self.cache.holders().of(queue)) {
            let workload = &self.cache[key];
            let cause = match workload.held.as_ref().map(|held| held.allocation.stage) {
                Some(Stage::Checking) => Cause::Checks,
                Some(Stage::Placing) => self.queues.cause_told(key).unwrap_or(Cause::Capacity),
                _ => continue,
            };
            backlog.oldest = backlog.oldest.into_iter().chain([workload.turn.order.queued_at]).min();
            *backlog.gpus_by_cause.entry(cause).or_default() += workload.pod_sets.gpus;
        }
        backlog
    }

    /// The pods that have GPUs through claims: the UID, the namespace and how many.
    pub fn claimed_gpus(&self) -> impl Iterator<Item = (&Name, &Name, Amount)> {
        self.cache.nodes().claimed_gpus()
    }

    pub fn gpus_claimed_by(&self, pod: &Name) -> Amount {
        self.cache.nodes().gpus_claimed_by(pod).unwrap_or_default()
    }

    pub fn gpus(&self) -> GpuReport {
        let waiting = self.queues.classes().iter().filter(|(.., class)| self.queues.lacks_room(class));
        let pods = waiting.flat_map(|(_, alike, _)| alike.pod_sets.pods.iter().map(|pod| pod.gpus));
        let smallest = pods.filter(|gpus| *gpus > Amount::ZERO).min().unwrap_or_default();
        let mut report = GpuReport::default();
        for (.., info) in self.cache.nodes().iter().filter(|(.., info)| info.open) {
            let free: Amount = info.gpu_resources().map(|entry| entry.now.max(Amount::ZERO)).sum();
            report.total += info.gpu_resources().map(|entry| entry.allocatable).sum();
            report.free += free;
            report.reserved_idle += free.min(info.bookings.iter().map(|it| it.slot.gpus * it.slots).sum());
            report.fragmented += if free < smallest { free } else { Amount::ZERO };
        }
        report
    }
}

/// Finds or adds a flavor's resource in a list that is sorted by their names.
fn entry(usage: &mut Vec<Usage>, (flavor, resource): (Name, Name)) -> &mut Usage {
    let found = usage.binary_search_by_key(&(&flavor, &resource), |used| (&used.flavor, &used.resource));
    let at = found.unwrap_or_else(|at| {
        usage.insert(at, Usage { flavor, resource, ..Usage::default() });
        at
    });
    &mut usage[at]
}

/// Puts the usage of every quota first, in the order of the groups.
fn list_quotas(report: &mut QueueReport, groups: &[ResourceGroup]) {
    let mut unlisted = take(&mut report.usage);
    for FlavorQuotas { flavor, quotas } in groups.iter().flat_map(|group| &group.flavors) {
        for Quota { resource, nominal, .. } in quotas {
            let at = unlisted.iter().position(|used| used.flavor == *flavor && used.resource == *resource);
            let used = at.map(|at| unlisted.remove(at)).unwrap_or_default();
            let (flavor, resource) = (flavor.clone(), resource.clone());
            report.usage.push(Usage { flavor, resource, nominal: *nominal, ..used });
        }
    }
    report.usage.extend(unlisted);
}
