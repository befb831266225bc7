//! What a job log does not say: how jobs save, restart and resize, and what goes wrong.

use super::Millis;
use super::trace::TracedJob;
use crate::model::{Checkpoints, Span};

#[derive(Clone, Copy, Debug, Default)]
pub struct Training {
    /// Of jobs that have none of their own.
    pub checkpoints: Checkpoints,
    /// How long a save holds training up.
    pub save_time: Span,
    /// From when the pods run again until training goes on.
    pub restart_time: Span,
    pub requeues_at_limit: bool,
    pub elasticity: Option<Elasticity>,
}

/// The sizes at which a job of several pods can run, as multiples of its size in the trace.
#[derive(Clone, Copy, Debug)]
pub struct Elasticity {
    pub least: f64,
    pub most: f64,
    pub interval: Span,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The mean time between two failures of one node.
    pub node_mtbf: Option<Span>,
    pub repair_time: Span,
    /// From a lost node's taint until its gangs are placed again.
    pub lost_node_delay: Span,
    /// The mean time between two crashes of the programs on one full node.
    pub crash_mtbf: Option<Span>,
    /// `None` is the controller's back-off.
    pub retry_pause: Option<Span>,
}

impl Training {
    pub(super) fn pace_of(&self, job: &TracedJob) -> Result<Pace, String> {
        let own = |millis: Option<Millis>| millis.map(Span::milliseconds);
        let checkpoints = Checkpoints {
            notice: own(job.notice).or(self.checkpoints.notice),
            interval: own(job.checkpoint_interval).or(self.checkpoints.interval).filter(|it| !it.is_zero()),
        };
        if checkpoints.interval.is_some_and(|interval| interval <= self.save_time) {
            return Err("the checkpoint interval must be longer than --checkpoint-cost".into());
        }
        Ok(Pace { checkpoints, save_time: self.save_time.num_milliseconds() })
    }
}

impl Elasticity {
    /// The fewest and the most pods of a job that has so many in the trace, if it is elastic.
    pub(super) fn range(&self, pods: u32) -> Option<(u32, u32)> {
        let times = |factor: f64| f64::from(pods) * factor;
        let (least, most) = (times(self.least).ceil() as u32, times(self.most) as u32);
        (pods > 1 && least < most).then_some((least, most))
    }
}

/// One job's rhythm: each interval is training, and then a save.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub checkpoints: Checkpoints,
    pub save_time: Millis,
}

/// The training that a run has done, in time.
#[derive(Debug, PartialEq)]
pub(super) struct Progress {
    pub saved: Millis,
    pub unsaved: Millis,
}

impl Pace {
    pub fn progress(&self, ran: Millis) -> Progress {
        let Some(interval) = self.interval() else { return Progress { saved: 0, unsaved: ran } };
        let stretch = interval - self.save_time;
        let since_save = self.checkpoints.unsaved(Span::milliseconds(ran)).num_milliseconds();
        Progress { saved: ran / interval * stretch, unsaved: since_save.min(stretch) }
    }

    /// How long a run must be to train for this long. A job's last save is part of its duration.
    pub fn time_for(&self, training: Millis) -> Millis {
        let saves = self.interval().map_or(0, |interval| (training - 1).max(0) / (interval - self.save_time));
        training.saturating_add(saves.saturating_mul(self.save_time))
    }

    fn interval(&self) -> Option<Millis> {
        self.checkpoints.interval.map(|interval| interval.num_milliseconds())
    }
}
