//! The decayed past usage of LocalQueues, which orders them in a usage-based ClusterQueue.

use std::collections::BTreeMap;

use super::Scheduler;
use super::pass::Timer;
use super::table::{JobId, LocalId};
use crate::model::{Amount, Name, Resources, Span, Time, after};

#[derive(Default)]
pub struct Past {
    /// A sample adds far less than a thousandth of a unit, so these are not amounts.
    consumed: BTreeMap<Name, f64>,
    at: Time,
    /// Orders LocalQueues, lightest first.
    pub score: u64,
}

impl Past {
    pub fn new(stored: Option<(Resources, Time)>, now: Time) -> Self {
        let (consumed, at) = stored.unwrap_or((Resources::default(), now));
        let consumed =
            consumed.iter().map(|(name, amount)| (name.clone(), amount.as_f64().max(0.0))).collect();
        Self { consumed, at, score: 0 }
    }

    pub fn report(&self) -> (Resources, Time) {
        let amounts = self
            .consumed
            .iter()
            .map(|(name, units)| (name.clone(), Amount::from_millis((units * 1e3).round() as i128)));
        (amounts.collect(), self.at)
    }
}

impl Scheduler {
    fn sampling_interval(&self) -> Span {
        self.settings.usage_decay.sampling_interval.max(Span::seconds(1))
    }

    /// The weight of a sample that stands for `span`.
    fn weight_of(&self, span: Span) -> f64 {
        let half_life = self.settings.usage_decay.half_life.as_seconds_f64();
        if half_life > 0.0 { 1.0 - 0.5f64.powf(span.as_seconds_f64().max(0.0) / half_life) } else { 1.0 }
    }

    fn sampled_locals(&self) -> Vec<LocalId> {
        let queues = self.queues.iter().filter(|(.., queue)| queue.spec.usage_based);
        queues.flat_map(|(.., queue)| queue.locals.iter().copied()).collect()
    }

    pub(super) fn schedule_sampling(&mut self) {
        let locals = self.sampled_locals();
        if !locals.is_empty() && self.timers.iter().all(|timer| timer.1 != Timer::Sample) {
            self.timers.insert((after(self.now, self.sampling_interval()), Timer::Sample));
        }
        locals.into_iter().for_each(|local| self.score(local));
    }

    pub(super) fn sample_usage(&mut self) {
        for id in self.sampled_locals() {
            let weight = self.weight_of(self.now - self.locals[id].past.at);
            let local = &mut self.locals[id];
            if local.past.consumed.is_empty() && local.totals.usage.is_empty() {
                local.past.at = self.now;
                continue;
            }
            local.past.consumed.values_mut().for_each(|units| *units *= 1.0 - weight);
            for (cell, (_, admitted)) in &local.totals.usage {
                *local.past.consumed.entry(self.units.resource_name(cell.resource)).or_default() +=
                    weight * admitted.as_f64();
            }
            local.past.at = self.now;
            self.changed.locals.insert(id);
            local.parent.into_iter().for_each(|queue| self.wake_queue(queue));
        }
        self.schedule_sampling();
    }

    /// Counts an admission at once, or one LocalQueue could take everything between two samples.
    pub(super) fn count_entry(&mut self, job: JobId) {
        let job = &self.jobs[job];
        let Some(held) = job.held.as_ref().filter(|held| self.queues[held.queue].spec.usage_based) else {
            return;
        };
        let weight = self.weight_of(self.sampling_interval());
        for (cell, amount) in held.charge.iter() {
            let consumed = &mut self.locals[job.local].past.consumed;
            *consumed.entry(self.units.resource_name(cell.resource)).or_default() += weight * amount.as_f64();
        }
        self.score(job.local);
    }

    fn score(&mut self, id: LocalId) {
        let local = &mut self.locals[id];
        let consumed = local.past.consumed.iter().map(|(name, units)| (name, *units));
        local.past.score =
            self.settings.usage_decay.score(consumed, local.spec.as_ref().and_then(|spec| spec.weight));
    }
}
