//! Where the GPU time that jobs held has gone. The field names are the JSON output.

use serde::Serialize;

/// In GPU-hours. Every moment from a job's admission until its room is free is in exactly one field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct GpuHours {
    /// Training that was kept.
    pub useful: f64,
    /// The periodic saves.
    pub checkpoints: f64,
    /// Each job's first start and last stop.
    pub starting: f64,
    /// Evictions and shrinks.
    pub preemption: Cost,
    pub faults: Cost,
    pub time_limits: Cost,
    pub growth: Cost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Cost {
    /// Training that was thrown away.
    pub discarded: f64,
    /// Saving on notice, stopping, pausing and starting again.
    pub idle: f64,
}

/// Why a run ended before its job had.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Setback {
    Preemption,
    Fault,
    TimeLimit,
    Growth,
}

impl GpuHours {
    pub(super) fn cost_of(&mut self, setback: Setback) -> &mut Cost {
        match setback {
            Setback::Preemption => &mut self.preemption,
            Setback::Fault => &mut self.faults,
            Setback::TimeLimit => &mut self.time_limits,
            Setback::Growth => &mut self.growth,
        }
    }

    /// All that is not useful, by name.
    pub(super) fn losses(&self) -> [(&'static str, Cost); 6] {
        let idle = |idle| Cost { idle, discarded: 0.0 };
        [
            ("Preemption", self.preemption),
            ("Faults", self.faults),
            ("Time limits", self.time_limits),
            ("Growth", self.growth),
            ("Checkpoints", idle(self.checkpoints)),
            ("Starting", idle(self.starting)),
        ]
    }

    pub(super) fn lost(&self) -> f64 {
        self.losses().iter().map(|(_, cost)| cost.total()).sum()
    }

    /// The useful share, if any GPU was held.
    pub(super) fn goodput(&self) -> Option<f64> {
        Some(self.useful + self.lost()).filter(|held| *held > 0.0).map(|held| self.useful / held)
    }
}

impl Cost {
    pub(super) fn total(self) -> f64 {
        self.discarded + self.idle
    }
}
