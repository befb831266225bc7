//! Lifecycles: pure functions from observed state and the time to actions.

pub mod replicas;
