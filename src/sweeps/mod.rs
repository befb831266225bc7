//! Arrays and chains, as they are written on jobs, and jobs that are submitted again.

pub mod array;
pub mod chain;
pub mod resubmit;
