//! Lifecycles: pure functions from what is observed, and the time, to tasks and the next wake-up.

pub mod attempts;
pub mod eviction;
pub mod gang;
pub mod group;
pub mod job;
pub mod layout;
pub mod loss;
#[cfg(test)]
pub mod samples;
pub mod slots;
pub mod suspects;
pub mod task;
pub mod workload;
