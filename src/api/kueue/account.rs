//! A queue's GPU time, in its status. Budgets and the order of users go on from it after a restart.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::api::record::records;

records! {
    /// GPU-seconds up to the time in `since`, in the day, the week and the month of that time, in UTC.
    pub struct GpuAccount {
        pub day: i64,
        pub week: i64,
        pub month: i64,
        /// What it has held since then.
        pub gpus: u32,
        pub since: Option<Time>,
        /// Only with the annotation muster.dev/fair-users.
        pub users: Vec<UserAccount>,
    }

    pub struct UserAccount {
        pub name: String,
        /// Up to the time in `since`, and faded until then.
        pub gpu_seconds: i64,
        pub gpus: u32,
        pub since: Option<Time>,
    }
}
