//! The order of a queue. The scheduler admits by it, and positions are shown by it.

use std::cmp::Reverse;

use super::{Amount, Name, Time, UsageDecay};

/// Smaller goes first; fields compare from the top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueOrder {
    pub priority: Reverse<i32>,
    pub queued_at: Time,
    /// Breaks ties in `queued_at`, which has whole seconds.
    pub arrival: u64,
}

impl UsageDecay {
    /// What comes before `QueueOrder` in a usage-based queue: the weighted past usage of the
    /// workload's LocalQueue, as a number that is only good for comparing.
    pub fn score<'a>(&self, consumed: impl Iterator<Item = (&'a Name, f64)>, weight: Option<Amount>) -> u64 {
        let weighted =
            consumed.map(|(name, units)| units * self.weights.get(name).map_or(1.0, |w| w.as_f64()));
        let weight = weight.map_or(1.0, Amount::as_f64);
        let score = if weight > 0.0 { weighted.sum::<f64>() / weight } else { f64::INFINITY };
        // The bits of floats that are not negative are in the same order as their values.
        if score > 0.0 { score.to_bits() } else { 0 }
    }
}
