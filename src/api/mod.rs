//! The Kubernetes APIs that muster serves, and its configuration.
//!
//! The types are for reading, and for writing objects that muster makes itself. They drop fields
//! that they do not know, so a user's object is only ever patched, never written back from one.

pub mod appwrapper;
pub mod array;
pub mod attempt;
pub mod conditions;
pub mod config;
pub mod crds;
pub mod date;
pub mod duration;
pub mod gpu_time;
pub mod history;
pub mod indexes;
mod json;
pub mod kubeconfig;
pub mod kueue;
pub mod names;
pub mod policy;
pub mod provisioning_request;
pub mod pytorchjob;
pub mod quantity;
mod record;
pub mod resize;
pub mod run;
pub mod size;
pub mod syntax;
pub mod time;
pub mod watch;
pub mod write;

pub use json::Json;
pub use quantity::Quantity;
