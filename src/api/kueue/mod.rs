//! Kueue's kinds, in the stored version, v1beta2. v1beta1 exists only as a conversion on JSON.

mod account;
mod admission;
mod classes;
mod convert;
mod multikueue;
mod provisioning;
mod queues;
mod workload;

pub use account::*;
pub use admission::*;
pub use classes::*;
pub use convert::*;
pub use multikueue::*;
pub use provisioning::*;
pub use queues::*;
pub use workload::*;

pub const GROUP: &str = "kueue.x-k8s.io";
pub const V1BETA1: &str = "kueue.x-k8s.io/v1beta1";
pub const V1BETA2: &str = "kueue.x-k8s.io/v1beta2";

/// On a job and its Workload: controllers, separated by commas, that must each let it be admitted.
pub const ADMISSION_GATED_BY: &str = "kueue.x-k8s.io/admission-gated-by";
