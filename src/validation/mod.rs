//! What every kind's validation is made of: field errors, and Kubernetes' rules for names and pods.

mod field_errors;
pub mod pod;
pub mod resources;
pub mod syntax;

pub use field_errors::{FieldErrors, entries, join};
