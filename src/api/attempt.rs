//! The record of a job's attempts. An AppWrapper has it in its status, and any other job in its Workload's.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An attempt that has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub number: u32,
    pub cause: String,
    pub message: String,
    /// True if the cluster was at fault, so that no retry was spent.
    pub cluster_fault: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// When an AppWrapper was given the quota that it ran on. Attempts of one admission share it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admitted_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    pub ended_at: Time,
}

impl Attempt {
    /// The job was preempted, held or otherwise sent back to its queue.
    pub const SUSPENDED: &str = "Suspended";
    pub const TIME_LIMIT: &str = "TimeLimit";

    /// Whether something went wrong, as opposed to the job being stopped on purpose.
    pub fn is_fault(&self) -> bool {
        ![Self::SUSPENDED, Self::TIME_LIMIT].contains(&self.cause.as_str())
    }
}

/// The Secret that holds the log tails of a job's attempts.
pub fn log_secret(name: &str) -> String {
    format!("{name}-muster-logs")
}
