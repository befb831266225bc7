//! Talking to the API server: watches in, conditional writes out.

pub mod client;
pub mod install;
pub mod lease;
pub mod logs;
pub mod paths;
pub mod watch;
pub mod writer;
