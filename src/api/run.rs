//! A Workload's note of an attempt, which stays in its status until the history has it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::record::records;

records! {
    /// One attempt, for as long as it held its admission.
    pub struct Run {
        pub number: u32,
        /// Which of an AppWrapper's attempts it is.
        pub attempt: Option<u32>,
        pub queue: String,
        pub cluster_queue: String,
        pub flavor: String,
        /// The worker cluster in which it ran, if it was dispatched.
        pub cluster: Option<String>,
        /// The most that it held at once.
        pub gpus: u32,
        pub pods: u32,
        pub started_at: Option<Time>,
        /// Set once its size has changed: it has held this many GPUs since resizedAt.
        pub gpus_now: Option<u32>,
        pub resized_at: Option<Time>,
        /// Up to resizedAt, or else to its end.
        pub gpu_seconds: Option<i64>,
        /// Absent while it runs.
        pub end: Option<RunEnd>,
    }

    pub struct RunEnd {
        pub at: Option<Time>,
        pub outcome: String,
        pub cause: String,
        pub message: String,
        pub exit_code: Option<i32>,
        pub nodes: Vec<String>,
    }
}
