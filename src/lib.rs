//! Batch queueing and gang scheduling for Kubernetes.
//!
//! The product is the `muster` binary, and [`main`] is all that this library promises. The hidden
//! modules are public only for the benchmarks.

mod api;
mod check;
mod cli;
mod cluster;
mod control;
mod dashboard;
#[doc(hidden)]
pub mod engine;
mod generator;
mod kinds;
mod lifecycle;
mod metrics;
#[doc(hidden)]
pub mod model;
mod rules;
mod runtime;
#[cfg(feature = "sandbox")]
mod sandbox;
mod server;
mod simulate;
mod translate;
mod view;
mod yaml;

pub use cli::main;
