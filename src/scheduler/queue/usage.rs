//! The decayed past usage of LocalQueues, which orders them in a usage-based ClusterQueue.

use std::collections::BTreeMap;

use super::{Queues, Timer};
use crate::model::{Amount, Name, Resources, Span, Time, after};
use crate::scheduler::base::{Cell, LocalId, OwnerId, WorkloadKey};
use crate::scheduler::cache::Cache;
use crate::scheduler::config::Config;

#[derive(Default)]
pub(super) struct PastUsage {
    /// A sample adds far less than a thousandth of a unit, so these are not amounts.
    consumed: BTreeMap<Name, f64>,
    at: Time,
    /// Orders LocalQueues, lightest first.
    score: u64,
}

impl PastUsage {
    fn add(&mut self, cache: &Cache, usage: impl Iterator<Item = (Cell, Amount)>, weight: f64) {
        for (cell, amount) in usage {
            *self.consumed.entry(cache.units().resource_name(cell.resource)).or_default() +=
                weight * amount.as_f64();
        }
    }

    fn rescore(&mut self, config: &Config, id: LocalId) {
        let weight = config.locals()[id].spec.as_ref().and_then(|spec| spec.weight);
        let consumed = self.consumed.iter().map(|(name, units)| (name, *units));
        self.score = config.settings().usage_decay.score(consumed, weight);
    }
}

fn sampling_interval(config: &Config) -> Span {
    config.settings().usage_decay.sampling_interval.max(Span::seconds(1))
}

/// The weight of a sample that stands for `span`.
fn weight_of(config: &Config, span: Span) -> f64 {
    let half_life = config.settings().usage_decay.half_life.as_seconds_f64();
    if half_life > 0.0 { 1.0 - 0.5f64.powf(span.as_seconds_f64().max(0.0) / half_life) } else { 1.0 }
}

fn sampled_locals(config: &Config) -> impl Iterator<Item = (OwnerId, LocalId)> {
    let queues = config.queues().iter().filter(|(.., queue)| queue.spec.usage_based);
    queues.flat_map(|(id, _, queue)| queue.locals.iter().map(move |&local| (id, local)))
}

impl Queues {
    pub fn restore_usage(&mut self, id: LocalId, (consumed, at): (Resources, Time)) {
        let consumed =
            consumed.iter().map(|(name, amount)| (name.clone(), amount.as_f64().max(0.0))).collect();
        self.past.insert(id, PastUsage { consumed, at, score: 0 });
    }

    pub fn forget_unused_usage(&mut self, config: &Config) {
        self.past.retain(|&id, _| config.locals().get(id).is_some());
    }

    pub fn consumed(&self, id: LocalId) -> Option<(Resources, Time)> {
        let (past, amount) =
            (self.past.get(&id)?, |units: f64| Amount::from_millis((units * 1e3).round() as i128));
        Some((past.consumed.iter().map(|(name, units)| (name.clone(), amount(*units))).collect(), past.at))
    }

    pub(super) fn score_of(&self, id: LocalId) -> u64 {
        self.past.get(&id).map_or(0, |past| past.score)
    }

    pub fn schedule_sampling(&mut self, cache: &Cache) {
        let config = cache.config();
        if sampled_locals(config).next().is_some() && self.timers.iter().all(|timer| timer.1 != Timer::Sample)
        {
            self.set_timer(after(cache.now(), sampling_interval(config)), Timer::Sample);
        }
        sampled_locals(config).for_each(|(_, id)| self.past.entry(id).or_default().rescore(config, id));
    }

    pub fn sample_usage(&mut self, cache: &Cache) {
        for (queue, id) in sampled_locals(cache.config()) {
            let (past, usage) = (self.past.entry(id).or_default(), &cache.holders().local_totals[id].usage);
            let weight =
                weight_of(cache.config(), cache.now() - std::mem::replace(&mut past.at, cache.now()));
            if !(past.consumed.is_empty() && usage.is_empty()) {
                past.consumed.values_mut().for_each(|units| *units *= 1.0 - weight);
                past.add(cache, usage.iter().map(|(cell, (_, admitted))| (*cell, *admitted)), weight);
                self.touched.insert(id);
                self.wake_queue(queue);
            }
        }
        self.schedule_sampling(cache);
    }

    /// Counts an admission at once, or one LocalQueue could take everything between two samples.
    pub fn count_admission(&mut self, cache: &Cache, key: WorkloadKey) {
        if let Some(held) = cache[key].held.as_ref().filter(|held| cache.queue(held.queue).usage_based) {
            let (config, past) = (cache.config(), self.past.entry(cache[key].local).or_default());
            past.add(cache, held.charge.iter(), weight_of(config, sampling_interval(config)));
            past.rescore(config, cache[key].local);
        }
    }
}
