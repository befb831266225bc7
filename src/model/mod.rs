//! The words that the scheduler, the lifecycles and the simulator share.
//!
//! Everything here is a plain value: parsed once, exact, and free of Kubernetes types.

mod affinity;
mod amount;
mod blocker;
mod checkpoints;
mod decision;
mod device;
mod elastic;
mod event;
mod fate;
mod limits;
mod maintenance;
mod node;
mod order;
mod pod;
mod queue;
mod report;
mod resources;
mod scale_up;
mod selector;
mod settings;
mod slots;
mod volume;
mod workload;

pub use affinity::*;
pub use amount::*;
pub use blocker::*;
pub use checkpoints::*;
pub use decision::*;
pub use device::*;
pub use elastic::*;
pub use event::*;
pub use fate::*;
pub use limits::*;
pub use maintenance::*;
pub use node::*;
pub use order::*;
pub use pod::*;
pub use queue::*;
pub use report::*;
pub use resources::*;
pub use scale_up::*;
pub use selector::*;
pub use settings::*;
pub use slots::*;
pub use volume::*;
pub use workload::*;

/// A name that is cheap to clone.
pub type Name = std::sync::Arc<str>;
pub type Labels = std::collections::BTreeMap<String, String>;
pub type Time = chrono::DateTime<chrono::Utc>;
pub type Span = chrono::TimeDelta;

/// `time + span`, stopping at the end of time: spans come from users.
pub fn after(time: Time, span: Span) -> Time {
    time.checked_add_signed(span).unwrap_or(Time::MAX_UTC)
}
