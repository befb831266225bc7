//! What every kind's validation is made of: field errors, and Kubernetes' rules for names and pods.

mod findings;
pub mod pod;
pub mod resources;
pub mod syntax;

pub use findings::{Findings, entries, join};
