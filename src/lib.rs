//! Batch queueing and gang scheduling for Kubernetes.
//!
//! The product is the `muster` binary, and [`main`] is all that this library promises. The hidden
//! items are public only for the benchmarks.

mod api;
mod check;
mod cli;
mod cluster;
mod controller;
mod dashboard;
mod generator;
#[doc(hidden)]
pub mod history;
mod jobs;
mod lifecycle;
mod metrics;
#[doc(hidden)]
pub mod model;
mod operators;
mod runtime;
#[cfg(feature = "sandbox")]
mod sandbox;
#[doc(hidden)]
pub mod scheduler;
mod server;
mod simulate;
mod sweeps;
mod translate;
mod validation;
mod view;
mod webhook;
mod yaml;

pub use cli::main;
#[doc(hidden)]
pub use translate::devices::compile as device_selector;
