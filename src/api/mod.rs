//! The Kubernetes APIs that muster serves.

pub mod names;
