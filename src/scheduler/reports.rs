//! Figures for status and metrics. What depends on the configuration is as of the last pass.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use super::Scheduler;
use super::queues::{Local, Totals};
use super::quota::{WEIGHTLESS, WHOLE_SHARE};
use super::table::{JobId, LocalId, OwnerId};
use super::units::Cell;
use crate::model::{
    Amount, Backlog, Blocker, Cause, GpuReport, LocalQueueId, Name, QueueReport, ResourceGroup, Usage,
    WorkloadId,
};

/// The queues and cohorts whose reports may have changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changed {
    pub cluster_queues: Vec<Name>,
    pub local_queues: Vec<LocalQueueId>,
    pub cohorts: Vec<Name>,
}

#[derive(Default)]
pub struct Touched {
    pub queues: BTreeSet<OwnerId>,
    pub locals: BTreeSet<LocalId>,
    pub everything: bool,
}

impl Scheduler {
    pub fn take_changed(&mut self) -> Changed {
        self.refresh();
        let Touched { mut queues, mut locals, everything } = take(&mut self.changed);
        if everything {
            (queues, locals) =
                (self.queues.ids().into_iter().collect(), self.locals.ids().into_iter().collect());
        }
        locals.retain(|&local| self.locals[local].spec.is_some());
        queues.extend(locals.iter().filter_map(|&local| self.locals[local].parent));
        queues.retain(|&queue| self.queues[queue].exists);
        let above: BTreeSet<_> = queues.iter().flat_map(|&queue| self.ledger.path(queue).skip(1)).collect();
        let cohorts = self.ledger.cohorts.iter().filter(|(_, id)| everything || above.contains(id));
        Changed {
            cluster_queues: queues.iter().map(|&queue| self.queues.key(queue).clone()).collect(),
            local_queues: locals.iter().map(|&local| self.locals.key(local).clone()).collect(),
            cohorts: cohorts.map(|(name, _)| name.clone()).collect(),
        }
    }

    pub fn cluster_queue(&self, name: &str) -> Option<QueueReport> {
        let id = self.queues.find(name).filter(|&id| self.queues[id].exists)?;
        let queue = &self.queues[id];
        let locals = || queue.locals.iter().map(|&local| &self.locals[local]);
        Some(QueueReport {
            inactive: queue.inactive.clone(),
            pending: locals().map(|local| local.pending).sum(),
            inadmissible: locals().map(|local| local.inadmissible).sum(),
            weighted_share: self.weighted_share(id),
            ..self.report(&queue.totals, &queue.spec.groups)
        })
    }

    pub fn local_queue(&self, id: &LocalQueueId) -> Option<QueueReport> {
        let local @ Local { pending, inadmissible, .. } = &self.locals[self.locals.find(id)?];
        let name = &local.spec.as_ref()?.cluster_queue;
        let parent = local.parent.map(|parent| &self.queues[parent]);
        let inactive = match parent.map(|parent| &parent.inactive) {
            _ if local.spec.as_ref()?.stop != Default::default() => Some(("Stopped", "it is stopped".into())),
            None => Some(("ClusterQueueDoesNotExist", format!("ClusterQueue \"{name}\" does not exist"))),
            Some(Some((_, why))) => {
                Some(("ClusterQueueIsInactive", format!("ClusterQueue {name} is inactive: {why}")))
            }
            Some(None) => None,
        };
        let mut report = self.report(&local.totals, parent.map_or(&[], |parent| &parent.spec.groups));
        report.usage.iter_mut().for_each(|usage| usage.nominal = Amount::ZERO);
        let consumed = parent.filter(|parent| parent.spec.usage_based).map(|_| local.past.report());
        Some(QueueReport { inactive, pending: *pending, inadmissible: *inadmissible, consumed, ..report })
    }

    /// The sums over its queues. The nominal quota is its own and what its members lend.
    pub fn cohort(&self, name: &str) -> Option<QueueReport> {
        if let inactive @ Some(_) = self.flaw_of(name) {
            return Some(QueueReport { inactive, ..QueueReport::default() });
        }
        let id = *self.ledger.cohorts.get(name)?;
        let (mut totals, mut pending, mut inadmissible) = (Totals::default(), 0, 0);
        for queue in self.ledger.queues_under(id).into_iter().filter_map(|queue| self.queues.get(queue)) {
            totals.reserving += queue.totals.reserving;
            totals.admitted += queue.totals.admitted;
            for (cell, used) in &queue.totals.usage {
                let sum = totals.usage.entry(*cell).or_default();
                *sum = (sum.0 + used.0, sum.1 + used.1);
            }
            pending += queue.locals.iter().map(|&local| self.locals[local].pending).sum::<u32>();
            inadmissible += queue.locals.iter().map(|&local| self.locals[local].inadmissible).sum::<u32>();
        }
        let owner = &self.ledger[id];
        let accounts =
            owner.accounts.iter().filter(|a| a.subtree > Amount::ZERO || totals.usage.contains_key(&a.cell));
        let mut usage: Vec<_> =
            accounts.map(|account| self.usage(account.cell, &totals.usage, account.subtree)).collect();
        usage.sort_by(|a, b| (&a.flavor, &a.resource).cmp(&(&b.flavor, &b.resource)));
        let (weighted_share, Totals { reserving, admitted, .. }) = (self.weighted_share(id), totals);
        Some(QueueReport {
            inactive: None,
            pending,
            inadmissible,
            reserving,
            admitted,
            usage,
            weighted_share,
            consumed: None,
        })
    }

    fn report(&self, totals: &Totals, groups: &[ResourceGroup]) -> QueueReport {
        let mut unlisted: Vec<_> =
            totals.usage.keys().map(|&cell| self.usage(cell, &totals.usage, Amount::ZERO)).collect();
        let mut usage = Vec::new();
        for quotas in groups.iter().flat_map(|group| &group.flavors) {
            for quota in &quotas.quotas {
                let at = unlisted
                    .iter()
                    .position(|used| used.flavor == quotas.flavor && used.resource == quota.resource);
                let used = at.map(|at| unlisted.swap_remove(at)).unwrap_or_default();
                usage.push(Usage {
                    flavor: quotas.flavor.clone(),
                    resource: quota.resource.clone(),
                    nominal: quota.nominal,
                    ..used
                });
            }
        }
        unlisted.sort_by(|a, b| (&a.flavor, &a.resource).cmp(&(&b.flavor, &b.resource)));
        usage.extend(unlisted);
        QueueReport {
            reserving: totals.reserving,
            admitted: totals.admitted,
            usage,
            ..QueueReport::default()
        }
    }

    fn usage(&self, cell: Cell, used: &BTreeMap<Cell, (Amount, Amount)>, nominal: Amount) -> Usage {
        let (reserved, admitted) = used.get(&cell).copied().unwrap_or_default();
        let (flavor, resource) =
            (self.units.flavor_name(cell.flavor), self.units.resource_name(cell.resource));
        Usage { flavor, resource, reserved, admitted, nominal }
    }

    fn weighted_share(&self, owner: OwnerId) -> Option<i64> {
        let known = self.settings.fair_sharing.is_some() && !self.config.stale;
        known.then(|| match self.ledger.share(owner) {
            WEIGHTLESS.. => i64::MAX,
            share => share.div_ceil(WHOLE_SHARE / 1000) as i64,
        })
    }

    /// Whether its queue is above its nominal quota of something that the workload holds.
    pub fn is_borrowing(&self, id: &WorkloadId) -> bool {
        self.jobs.find(id).is_some_and(|job| self.borrows(job))
    }

    pub(super) fn borrows(&self, job: JobId) -> bool {
        let Some(held) = &self.jobs[job].held else { return false };
        let Some(owner) = self.ledger.get(held.queue).filter(|owner| owner.parent.is_some()) else {
            return false;
        };
        held.charge
            .iter()
            .any(|(cell, _)| owner.account(cell).is_none_or(|account| account.now > account.subtree))
    }

    pub fn backlog(&self, cluster_queue: &str) -> Backlog {
        let mut backlog = Backlog::default();
        let locals = self.queues.find(cluster_queue).into_iter().flat_map(|queue| &self.queues[queue].locals);
        let classes = locals.flat_map(|&local| &self.locals[local].classes);
        for turn in classes.flat_map(|&class| &self.classes[class].members) {
            let job = &self.jobs[turn.job];
            backlog.oldest = Some(backlog.oldest.map_or(turn.queued_at, |oldest| oldest.min(turn.queued_at)));
            if let Some(kind) = job.told {
                *backlog.gpus_by_cause.entry(kind.cause).or_default() += job.gang.gpus;
            }
        }
        backlog
    }

    pub fn gpus(&self) -> GpuReport {
        let lacks_room =
            |blocker: &Blocker| matches!(blocker.cause(), Cause::Capacity | Cause::Fragmentation);
        let waiting = self.classes.iter().filter(|(_, _, class)| {
            let first = class.head().and_then(|head| self.jobs[head.job].told);
            class.notice.blocker.as_deref().is_some_and(lacks_room)
                || first.is_some_and(|kind| matches!(kind.cause, Cause::Capacity | Cause::Fragmentation))
        });
        let pods =
            waiting.flat_map(|(_, scheduling_key, _)| scheduling_key.gang.pods.iter().map(|pod| pod.gpus));
        let smallest = pods.filter(|gpus| *gpus > Amount::ZERO).min().unwrap_or_default();
        let mut report = GpuReport::default();
        for (.., node_info) in self.room.node_infos.iter().filter(|(.., node_info)| node_info.open) {
            let resources = || node_info.resources.iter().filter(|resources| resources.resource.is_gpu());
            let free: Amount = resources().map(|resources| resources.now.max(Amount::ZERO)).sum();
            report.total += resources().map(|resources| resources.allocatable).sum();
            report.free += free;
            report.reserved_idle +=
                free.min(node_info.bookings.iter().map(|kept| kept.slot.gpus * kept.slots).sum());
            report.fragmented += if free < smallest { free } else { Amount::ZERO };
        }
        report
    }
}
