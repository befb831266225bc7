//! Jobs of every kind: what each asks for, whether it is queued, and how it is started and stopped.
//!
//! Only `kinds` knows one kind from another. Templates stay JSON throughout, and changes leave as
//! merge patches, so no field is ever lost.

pub mod bare;
pub mod component;
mod dispatch;
mod draft;
pub mod dry_run;
mod job;
pub mod kinds;
pub mod offer;
pub mod ownership;
mod program;
pub mod references;
pub mod resize;
pub mod roles;
pub mod stop_file;
mod template;
#[cfg(test)]
mod tests;
mod topology;

pub use draft::{draft_workload, same_pod_sets};
pub use job::{Job, Start, owner_reference};
pub use template::{
    PREFERRED, REQUIRED, annotations_for, cut_down, items, list, pointer, section, templates,
};
