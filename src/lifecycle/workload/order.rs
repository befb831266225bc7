//! When a Workload was submitted, which gives its place in its queue.
//!
//! Creation times have whole seconds. The resource version with which a job was first seen orders
//! those of one second, and is stored with the time, so the Workload alone tells its place.

use std::cmp::Reverse;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::time;
use crate::lifecycle::eviction;
use crate::model::{QueueOrder, Time};

/// On a Workload: its job's creation time and first resource version, with a space between.
pub const SUBMITTED: &str = "muster.dev/submitted";

pub(super) fn submitted(job: &ObjectMeta, arrival: u64) -> String {
    format!("{} {arrival}", created(job).to_rfc3339_opts(chrono::SecondsFormat::Secs, true))
}

fn created(object: &ObjectMeta) -> Time {
    object.creation_timestamp.as_ref().map(time::to_model).unwrap_or_default()
}

fn stored(workload: &Workload) -> Option<(Time, u64)> {
    let (time, arrival) = workload.metadata.annotations.as_ref()?.get(SUBMITTED)?.split_once(' ')?;
    Some((time.parse().ok()?, arrival.parse().ok()?))
}

pub fn arrival(workload: &Workload) -> Option<u64> {
    stored(workload).map(|(_, arrival)| arrival)
}

/// Until the controller has annotated it, the Workload's own time and version stand in.
pub fn queue_order(workload: &Workload, config: &Config) -> QueueOrder {
    let version = || workload.metadata.resource_version.as_ref()?.parse().ok();
    let (created, arrival) =
        stored(workload).unwrap_or_else(|| (created(&workload.metadata), version().unwrap_or(0)));
    QueueOrder {
        priority: Reverse(workload.spec.priority.unwrap_or(0)),
        queued_at: eviction::requeued_at(workload, config).unwrap_or(created),
        arrival,
    }
}
