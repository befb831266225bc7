//! The scheduler's settings, fixed for its life.

use std::collections::BTreeMap;

use super::{Amount, Name, PlacementMode, Span};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub default_placement: PlacementMode,
    /// `Some` turns fair sharing on, with these preemption strategies in order.
    pub fair_sharing: Option<Vec<FairStrategy>>,
    /// How long a workload runs before fair sharing may preempt it.
    pub fair_min_runtime: Span,
    pub usage_decay: UsageDecay,
    /// How long past its stop grace a victim is waited for before its preemptor plans again.
    pub nomination_timeout: Span,
    /// Among equals, the victim is the one that loses least. Without it, it is the newest.
    pub least_loss: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FairStrategy {
    LessThanOrEqualToFinalShare,
    LessThanInitialShare,
}

/// Usage-based fair sharing among LocalQueues.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsageDecay {
    pub half_life: Span,
    pub sampling_interval: Span,
    /// An absent resource weighs 1.
    pub weights: BTreeMap<Name, Amount>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            default_placement: PlacementMode::Nodes,
            fair_sharing: None,
            fair_min_runtime: Span::zero(),
            usage_decay: UsageDecay {
                half_life: Span::days(7),
                sampling_interval: Span::minutes(5),
                weights: BTreeMap::new(),
            },
            nomination_timeout: Span::minutes(2),
            least_loss: true,
        }
    }
}
