//! The record of a job's GPU time, in its Workload's status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::record::{choices, records};

choices! {
    /// What a job does with the GPUs that it holds.
    pub enum Activity { Starting, Running, Restarting }
}

records! {
    /// Totals in GPU-seconds, up to the time in `since`.
    pub struct GpuTime {
        pub running: i64,
        pub starting: i64,
        /// Idle, from the end of a run to the next start or the return of the quota.
        pub restarting: i64,
        /// The part of `running` whose work was not saved.
        pub lost: i64,
        /// What was lost with the last run of the latest admission.
        pub last_lost: i64,
        /// How long the present run had lasted, in seconds.
        pub run_seconds: i64,
        /// What it has been doing with `gpus` since then. Absent while it holds none.
        pub activity: Option<Activity>,
        pub gpus: u32,
        pub since: Option<Time>,
    }
}
