//! The cluster as one caller may see it, for the command line and the dashboard.
//!
//! Everything is read with the caller's own credentials, so nothing can show that they could not get
//! with kubectl. `watches.rs`, `visibility.rs` and `evidence.rs` do the reading; the rest is pure.

mod arrays;
pub mod budgets;
mod cache;
mod capacity;
mod chains;
mod commands;
mod devices;
mod elastic;
pub mod evidence;
mod fleet;
mod gpu_time;
mod gpus;
pub mod history;
mod jobs;
mod link;
mod nodes;
pub mod past;
mod records;
pub mod report;
#[cfg(test)]
pub mod samples;
mod standing;
mod timeline;
mod tree;
mod visibility;
mod watches;
mod why;

pub use crate::model::counted;
pub use arrays::{ArrayView, Membership};
pub use cache::Cache;
pub use capacity::{Closed, Unqueued};
pub use chains::Dependency;
pub use elastic::ElasticView;
pub use fleet::ClusterView;
pub use gpu_time::GpuSeconds;
pub use gpus::{GpuMap, NodeGpus};
pub use jobs::{JobView, State};
pub use link::Gap;
pub use nodes::{NodeState, NodeView};
pub use records::{Kind, is_ungated};
pub use tree::{Branch, Level, Share};
pub use watches::{Outage, Reach, Scope, Subject, Watches};
pub use why::{UNGATED, Why, blame};

use crate::model::{Amount, Span, Time};

const MOST_LISTED: usize = 5;

pub fn now() -> Time {
    std::time::SystemTime::now().into()
}

/// A span in its two largest units: `45s`, `3m20s`, `2h5m`, `3d4h`.
pub fn brief(span: Span) -> String {
    let seconds = span.num_seconds().max(0);
    let grain = match seconds {
        ..3600 => 1,
        3600..86_400 => 60,
        _ => 3600,
    };
    crate::api::duration::format(Span::seconds(seconds - seconds % grain))
}

pub fn stamp(time: Time) -> String {
    time.format("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// An amount for people: `2000` rather than `2k`, `1.5` rather than `1500m`.
pub fn figure(amount: Amount, resource: &str) -> String {
    let is_bytes = ["memory", "storage", "hugepages"].iter().any(|word| resource.contains(word));
    let units = [("Ti", 40), ("Gi", 30), ("Mi", 20)].map(|(unit, power)| (unit, 2_f64.powi(power)));
    match units.into_iter().find(|(_, size)| is_bytes && amount.as_f64() >= *size) {
        Some((unit, size)) => format!("{}{unit}", (amount.as_f64() / size * 10.0).round() / 10.0),
        None => amount.as_f64().to_string(),
    }
}

/// `a, b, c, d, e, and 3 more`.
pub fn listed(names: &[impl AsRef<str>]) -> String {
    let more = (names.len() > MOST_LISTED).then(|| format!("and {} more", names.len() - MOST_LISTED));
    let first = names.iter().take(MOST_LISTED).map(AsRef::as_ref);
    first.chain(more.as_deref()).collect::<Vec<_>>().join(", ")
}

fn whole(gpus: Amount) -> u32 {
    u32::try_from(gpus.millis() / 1000).unwrap_or(u32::MAX)
}
