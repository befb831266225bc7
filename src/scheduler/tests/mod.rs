//! Stories and seeded properties, told through the scheduler's own interface.

mod backfill;
mod build;
mod constraints;
mod devices;
mod limits;
mod maintenance;
mod notice;
mod oracle;
mod placing;
mod preempting;
mod properties;
mod queueing;
mod random;
mod repelling;
mod resizing;
mod scaling;
mod sharing;
mod world;
