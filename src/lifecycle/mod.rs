//! Lifecycles: pure functions from what is observed, and the time, to requests and the next wake-up.

pub mod array;
pub mod attempts;
pub mod chains;
pub mod dispatch;
pub mod eviction;
pub mod gpu_time;
pub mod group;
pub mod growth;
pub mod history;
pub mod job;
pub mod layout;
pub mod loss;
pub mod maintenance;
pub mod notice;
pub mod placeholder;
pub mod pods;
pub mod provisioning;
pub mod request;
pub mod resize;
pub mod runs;
#[cfg(test)]
pub mod samples;
pub mod scale_up;
pub mod slots;
pub mod suspects;
pub mod tracking;
pub mod workload;
