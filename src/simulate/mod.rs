//! Replays a job log through the scheduler on a virtual clock.
//!
//! A [`Trace`] and a [`Scenario`] go into [`replay`], and a [`Summary`] comes out. Nothing here
//! reads a file or a clock, so the same input always gives the same figures.

mod figures;
mod goodput;
mod page;
mod plot;
mod scenario;
mod summary;
#[cfg(test)]
mod tests;
mod text;
mod trace;
mod training;
mod world;

pub use page::page;
pub use scenario::{Blueprint, Delays, MadeUpNodes, Policy, Scenario};
pub use summary::Summary;
pub use text::sections;
pub use trace::Trace;
pub use training::{Elasticity, Faults, Training};
pub use world::replay;

/// A span, or a point on the trace's own clock.
type Millis = i64;

const MILLIS_PER_HOUR: f64 = 3_600_000.0;
