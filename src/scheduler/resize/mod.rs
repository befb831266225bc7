//! Resizes elastic gangs. They grow last of all, into what nobody else can use, and their spare pods
//! go before any workload is evicted.

mod grow;
mod shrink;

pub use self::grow::{Growth, larger};
pub use self::shrink::find_targets;
