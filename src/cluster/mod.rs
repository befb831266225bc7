//! Talking to the API server: watches in, conditional writes out.

pub mod bulk;
pub mod client;
pub mod install;
pub mod lease;
pub mod logs;
pub mod pages;
pub mod paths;
mod pool;
mod throttle;
pub mod watch;
pub mod writer;
