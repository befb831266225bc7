//! Keeping a job's GPU time: what it is doing now, and what is lost when a run ends.
//!
//! The record changes only when the job's activity or size does. Whoever reads it adds the time since.

use super::request::Clock;
use crate::api::gpu_time::{Activity, GpuTime};
use crate::api::time;
use crate::model::{Span, Time};

/// A first start is stored this much later, so that a short job costs no write.
const STORE_AFTER: Span = Span::seconds(3);

impl GpuTime {
    pub fn since(&self) -> Option<Time> {
        self.since.as_ref().map(time::to_model)
    }

    /// The totals up to `now`. Time never runs backwards for them.
    pub fn at(&self, now: Time) -> Self {
        let mut totals = self.clone();
        let (Some(activity), Some(since)) = (self.activity, self.since()) else { return totals };
        let seconds = (now.timestamp() - since.timestamp()).max(0);
        let total = match activity {
            Activity::Starting => &mut totals.starting,
            Activity::Restarting => &mut totals.restarting,
            Activity::Running => {
                totals.run_seconds = totals.run_seconds.saturating_add(seconds);
                &mut totals.running
            }
        };
        *total = total.saturating_add(seconds.saturating_mul(self.gpus.into()));
        Self { since: Some(time::from_model(now.max(since))), ..totals }
    }

    /// From `at` on, the job does this with so many GPUs.
    pub fn switch(&mut self, activity: Activity, gpus: u32, at: Time) {
        if self.activity.is_none() {
            (self.since, self.last_lost) = (Some(time::from_model(at)), 0);
        }
        if (self.activity, self.gpus) != (Some(activity), gpus) {
            *self = Self { activity: Some(activity), gpus, ..self.at(at) };
        }
    }

    /// Ends the present run, if there is one, and returns the GPU-seconds that are lost with it.
    /// `unsaved` tells how much of a run is. Call it after `switch`.
    pub fn end_run(&mut self, unsaved: impl FnOnce(Span) -> Span) -> i64 {
        let Some(ran) =
            Span::try_seconds(std::mem::take(&mut self.run_seconds)).filter(|ran| *ran > Span::zero())
        else {
            return 0;
        };
        // A job that has grown had fewer GPUs for part of its run.
        let most = self.running.saturating_sub(self.lost).max(0);
        self.last_lost = unsaved(ran).num_seconds().saturating_mul(self.gpus.into()).clamp(0, most);
        self.lost = self.lost.saturating_add(self.last_lost);
        self.last_lost
    }

    /// The record of a job that gives up its GPUs now.
    pub fn closed(&self, now: Time) -> Self {
        Self { activity: None, gpus: 0, since: None, run_seconds: 0, ..self.at(now) }
    }

    /// Whether it is worth a write of its own.
    pub fn is_due(&self, stored: Option<&Self>, clock: &mut Clock) -> bool {
        let is_first_start = self.running == 0 && self.activity != Some(Activity::Restarting);
        stored != Some(self)
            && (!is_first_start || self.since().is_some_and(|since| clock.elapsed(since, STORE_AFTER)))
    }

    /// Each total by its name in metrics.
    pub fn totals(&self) -> [(&'static str, i64); 4] {
        [
            (Activity::Running.label(), self.running),
            (Activity::Starting.label(), self.starting),
            (Activity::Restarting.label(), self.restarting),
            (LOST, self.lost),
        ]
    }
}

pub const LOST: &str = "lost";

impl Activity {
    pub fn label(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Restarting => "restarting",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Activity::*;
    use super::*;
    use crate::lifecycle::samples::at;
    use crate::model::Checkpoints;

    #[test]
    fn a_crash_loses_the_time_since_the_last_checkpoint_once() {
        let checkpoints = Checkpoints { interval: Some(Span::seconds(100)), notice: None };
        let mut record = GpuTime::default();
        for (activity, second) in [(Starting, 0), (Running, 10), (Restarting, 240)] {
            record.switch(activity, 8, at(second));
        }
        assert_eq!([(); 2].map(|()| record.end_run(|ran| checkpoints.unsaved(ran))), [240, 0]);
        let mut record = record.closed(at(245));
        assert_eq!((record.totals().map(|total| total.1), record.last_lost), ([1840, 80, 40, 240], 240));
        record.switch(Starting, 8, at(9000));
        assert_eq!((record.at(at(9001)).starting, record.last_lost), (88, 0), "waiting counts for nothing");
    }

    #[test]
    fn every_gpu_second_that_is_held_is_counted_once_and_no_more_is_lost_than_ran() {
        for seed in 0..200 {
            let (mut random, mut record) = (fastrand::Rng::with_seed(seed), GpuTime::default());
            let (mut now, mut held) = (0, 0);
            for _ in 0..50 {
                let (mut gpus, lasts) = (random.u32(1..64), random.i64(0..500));
                match random.choice([Some(Starting), Some(Running), Some(Restarting), None]).flatten() {
                    Some(activity) => record.switch(activity, gpus, at(now)),
                    None => (record, gpus) = (record.closed(at(now)), 0),
                }
                if record.activity == Some(Restarting) {
                    record.end_run(|ran| ran);
                }
                (now, held) = (now + lasts, held + lasts * i64::from(gpus));
                let GpuTime { running, starting, restarting, lost, .. } = record.at(at(now));
                assert_eq!(running + starting + restarting, held, "seed {seed}");
                assert!(lost <= running, "seed {seed}");
            }
        }
    }
}
