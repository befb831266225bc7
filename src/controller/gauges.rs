//! Answers a scrape. Gauges are read from the caches at that moment, and only a leader has any.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use prometheus::proto::MetricFamily;

use super::Controller;
use super::entry::JobEntry;
use super::halt::Halt;
use super::setup_cache::SetupCache;
use super::work_queue::Key;
use crate::api::appwrapper::Phase;
use crate::api::time;
use crate::lifecycle::workload::{self, FINISHED};
use crate::metrics::{Labels, Metric, Registry, names};
use crate::model::{self, Account, Amount, LocalQueueId, Name, QueueReport, Span, Time};
use crate::translate::{limits, queues};

const RECENTLY: Span = Span::hours(1);

impl Controller {
    pub fn scrape(&mut self, now: Time) -> Vec<MetricFamily> {
        let mut registry = self.counters.blank();
        let leads = self.leads && self.may_write;
        let is_scheduling = leads && self.started && self.halted.is_none();
        for cause in Halt::CAUSES {
            let holds = self.halted.as_ref().is_some_and(|halt| halt.cause() == cause);
            registry.add(&names::HALTED, &[("cause", cause)], f64::from(holds));
        }
        registry.add(&names::LEADER, &[], f64::from(leads));
        registry.add(&names::SCHEDULING, &[], f64::from(is_scheduling));
        if leads && self.started {
            self.read_queues(&mut registry, now);
            self.read_jobs(&mut registry, now);
            self.read_arrays(&mut registry);
            self.read_fleet(&mut registry);
            self.read_nodes(&mut registry, now);
            registry.add(&names::HISTORY_BACKLOG, &[], self.outbox.backlog() as f64);
            registry.retain(|labels| exists(&self.setup_cache, labels));
            self.forget_series();
        }
        registry.collect().chain(self.counters.collect()).collect()
    }

    pub(super) fn forget_series(&mut self) {
        let deleted = std::mem::take(&mut self.deleted_queues);
        self.counters.retain(|labels| {
            exists(&self.setup_cache, labels)
                && queue_of(labels).is_none_or(|queue| !deleted.contains(&queue))
        });
    }

    /// A queue that is made again under its old name counts from zero.
    pub(super) fn track_series(&mut self, key: &Key) {
        if !has_queue(&self.setup_cache, key) {
            self.deleted_queues.insert(key.clone());
        } else if self.deleted_queues.contains(key) {
            self.forget_series();
        }
    }

    fn read_queues(&self, registry: &mut Registry, now: Time) {
        for (name, queue) in &self.setup_cache.cluster_queues {
            let Some(report) = self.scheduler.cluster_queue(name) else { continue };
            counts(&report, |metric, more, value| {
                registry.add(metric, &[&[("cluster_queue", &**name)], more].concat(), value)
            });
            quotas(registry, &queues::cluster_queue(queue), &report);
            let account = self.scheduler.cluster_queue_account(name);
            budget(&queue.metadata, account, now, |metric, value| {
                registry.add(metric, &[("cluster_queue", name)], value)
            });
            let backlog = self.scheduler.backlog(name);
            registry.add(
                &names::OLDEST_WAIT,
                &[("cluster_queue", name)],
                backlog.oldest.map_or(0.0, |since| (now - since).as_seconds_f64()),
            );
            for (cause, gpus) in backlog.gpus_by_cause {
                registry.add(
                    &names::WAITING_GPUS,
                    &[("cluster_queue", name), ("cause", &format!("{cause:?}"))],
                    gpus.as_f64(),
                );
            }
        }
        for (id, queue) in &self.setup_cache.local_queues {
            let account = self.scheduler.local_queue_account(id);
            budget(&queue.metadata, account, now, |metric, value| registry.add_local(metric, id, &[], value));
            let Some(report) = self.scheduler.local_queue(id) else { continue };
            counts(&report, |metric, more, value| registry.add_local(metric, id, more, value));
            for (active, holds) in [("True", report.inactive.is_none()), ("False", report.inactive.is_some())]
            {
                registry.add_local(&names::QUEUE_STATUS, id, &[("active", active)], f64::from(holds));
            }
            for usage in &report.usage {
                let labels = [("flavor", &*usage.flavor), ("resource", &*usage.resource)];
                registry.add_local(&names::RESOURCE_USAGE, id, &labels, usage.admitted.as_f64());
                registry.add_local(&names::RESOURCE_RESERVATION, id, &labels, usage.reserved.as_f64());
            }
        }
    }

    fn read_jobs(&mut self, registry: &mut Registry, now: Time) {
        for entry in self.cache.jobs.values_mut() {
            entry.state.meter.flush(&mut self.counters, now);
            entry
                .state
                .unfenced
                .iter()
                .for_each(|node| registry.add(&names::AWAITING_FENCE, &[("node", node)], 1.0));
            let objects = &entry.objects;
            if objects.is_packed() {
                continue;
            }
            if let Some(workload) =
                objects.workload.as_deref().filter(|workload| workload::holds(workload, FINISHED))
            {
                super::counters::in_both_queues(
                    registry,
                    &self.setup_cache,
                    workload,
                    &names::FINISHED,
                    &[],
                    1.0,
                );
            }
            gpu_time(registry, entry, now);
            let unfinished =
                objects.wrapper().filter(|w| !matches!(w.phase(), Some(Phase::Succeeded | Phase::Failed)));
            let attempts = unfinished
                .into_iter()
                .flat_map(|wrapper| &wrapper.status)
                .flat_map(|status| &status.attempts);
            for _ in attempts
                .filter(|attempt| attempt.is_fault() && now - time::to_model(&attempt.ended_at) < RECENTLY)
            {
                let labels = [
                    ("namespace", &*objects.namespace),
                    ("appwrapper", objects.wrapper_name().unwrap_or_default()),
                ];
                registry.add(&names::RECENT_RETRIES, &labels, 1.0);
            }
        }
    }

    fn read_nodes(&self, registry: &mut Registry, now: Time) {
        let gpus = self.scheduler.gpus();
        registry.add(&names::GPUS, &[], gpus.total.as_f64());
        registry.add(&names::FREE_GPUS, &[], gpus.free.as_f64());
        registry.add(&names::RESERVED_GPUS, &[], gpus.reserved_idle.as_f64());
        registry.add(&names::FRAGMENTED_GPUS, &[], gpus.fragmented.as_f64());
        for (namespace, gpus) in self.gpu_pods.unqueued(&self.cache, &self.scheduler) {
            registry.add(&names::UNQUEUED_GPUS, &[("namespace", namespace)], gpus);
        }
        for (node, window) in self.setup_cache.calendar.nodes() {
            registry.add(&names::MAINTENANCE, &[("node", node)], f64::from(window.start <= now));
        }
        self.suspects.aside().for_each(|node| registry.add(&names::SET_ASIDE, &[("node", node)], 1.0));
    }
}

fn budget(queue: &ObjectMeta, account: Option<&Account>, now: Time, mut add: impl FnMut(&Metric, f64)) {
    if let Some((budget, account)) = limits::limits(queue).0.budget.zip(account) {
        add(&names::BUDGET, budget.gpu_seconds as f64);
        add(&names::BUDGET_SPENT, account.spent(budget.period, now) as f64);
    }
}

fn gpu_time(registry: &mut Registry, JobEntry { objects, state }: &JobEntry, now: Time) {
    let workload = objects.workload.as_deref().filter(|workload| !workload::holds(workload, FINISHED));
    let (Some(job), Some(workload)) = (objects.job(), workload) else { return };
    let record = state.meter.gpu_time.as_ref().or_else(|| workload.status.as_ref()?.gpu_time.as_ref());
    for (state, seconds) in record.iter().flat_map(|record| record.at(now).totals()) {
        let labels = [
            ("namespace", &*objects.namespace),
            ("kind", job.info().name),
            ("name", job.name()),
            ("state", state),
        ];
        registry.add(&names::JOB_GPU_SECONDS, &labels, seconds as f64);
    }
}

fn counts(report: &QueueReport, mut add: impl FnMut(&Metric, &Labels, f64)) {
    add(&names::PENDING, &[("status", "active")], report.pending.saturating_sub(report.inadmissible).into());
    add(&names::PENDING, &[("status", "inadmissible")], report.inadmissible.into());
    add(&names::RESERVING, &[], report.reserving.into());
    add(&names::ADMITTED, &[], report.admitted.into());
    add(&names::FINISHED, &[], 0.0);
}

fn quotas(registry: &mut Registry, queue: &model::ClusterQueue, report: &QueueReport) {
    let (name, cohort) =
        (("cluster_queue", &*queue.name), ("cohort", queue.cohort.as_deref().unwrap_or_default()));
    let state = match report.inactive {
        _ if queue.terminating => "terminating",
        Some(_) => "pending",
        None => "active",
    };
    for status in ["pending", "active", "terminating"] {
        registry.add(&names::QUEUE_STATUS, &[name, ("status", status)], f64::from(status == state));
    }
    if let Some(share) = report.weighted_share {
        registry.add(&names::WEIGHTED_SHARE, &[name, cohort], share as f64);
    }
    let mut add = |metric, flavor: &Name, resource: &Name, amount: Option<Amount>| {
        registry.add(
            metric,
            &[cohort, name, ("flavor", flavor), ("resource", resource)],
            amount.map_or(f64::INFINITY, Amount::as_f64),
        );
    };
    for usage in &report.usage {
        add(&names::RESOURCE_USAGE, &usage.flavor, &usage.resource, Some(usage.admitted));
        add(&names::RESOURCE_RESERVATION, &usage.flavor, &usage.resource, Some(usage.reserved));
    }
    for flavor in queue.groups.iter().flat_map(|group| &group.flavors) {
        for quota in &flavor.quotas {
            add(&names::NOMINAL_QUOTA, &flavor.flavor, &quota.resource, Some(quota.nominal));
            add(&names::BORROWING_LIMIT, &flavor.flavor, &quota.resource, quota.borrowing_limit);
            add(&names::LENDING_LIMIT, &flavor.flavor, &quota.resource, quota.lending_limit);
        }
    }
}

/// Whether the queue or namespace that a series is about still exists.
fn exists(setup_cache: &SetupCache, labels: &Labels) -> bool {
    match labels {
        _ if let Some(queue) = queue_of(labels) => has_queue(setup_cache, &queue),
        [("namespace" | "job_namespace", namespace), ..] => setup_cache.managed.contains_key(*namespace),
        _ => true,
    }
}

fn queue_of(labels: &Labels) -> Option<Key> {
    match *labels {
        [("cluster_queue" | "preempting_cluster_queue", queue), ..] => Some(Key::ClusterQueue(queue.into())),
        [("name", name), ("namespace", namespace), ..] => {
            Some(Key::LocalQueue(LocalQueueId { namespace: namespace.into(), name: name.into() }))
        }
        _ => None,
    }
}

fn has_queue(setup_cache: &SetupCache, key: &Key) -> bool {
    match key {
        Key::ClusterQueue(name) => setup_cache.cluster_queues.contains_key(name),
        Key::LocalQueue(id) => setup_cache.local_queues.contains_key(id),
        _ => false,
    }
}
