//! From Kubernetes objects to the model's values, and back. Nothing here does I/O or reads a clock.

pub mod admission;
mod constraints;
pub mod devices;
mod environment;
mod fields;
mod limit_range;
pub mod limits;
pub mod manifests;
mod matching;
pub mod node;
pub mod pod;
pub mod pod_loss;
pub mod queues;
pub mod real_pods;
mod requests;
pub mod resource_quota;
pub mod status;
pub mod storage;
pub mod template;
pub mod workload;

pub use environment::*;
pub use limit_range::LimitRange;
pub use matching::{selector, toleration};
pub use resource_quota::ResourceQuota;

use crate::api::config::Config;
pub use crate::api::quantity;
use crate::model::Settings;

pub fn settings(config: &Config) -> Settings {
    Settings {
        default_placement: config.default_placement,
        fair_sharing: config.fair_sharing.clone(),
        fair_min_runtime: config.fair_min_runtime,
        usage_decay: config.admission_fair_sharing.clone(),
        nomination_timeout: config.nomination_timeout,
        least_loss: true,
    }
}

/// A count from the API, where it is signed.
pub fn count(stored: i32) -> u32 {
    stored.try_into().unwrap_or(0)
}

/// A count for the API.
pub fn stored(count: u32) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}
