//! Replays a job log through the scheduler on a virtual clock.
//!
//! A [`Trace`] and a [`Scenario`] go into [`replay`], and a [`Summary`] comes out. Nothing here
//! reads a file or a clock, so the same input always gives the same figures.

mod page;
mod plot;
mod scenario;
mod summary;
#[cfg(test)]
mod tests;
mod text;
mod trace;
mod world;

pub use page::page;
pub use scenario::{Blueprint, Delays, MadeUpNodes, Policy, Scenario};
pub use summary::Summary;
pub use text::sections;
pub use trace::Trace;
pub use world::replay;

/// A span, or a point on the trace's own clock.
type Millis = i64;
