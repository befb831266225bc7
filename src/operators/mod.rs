//! The two kinds whose operator muster is. Each is a pure function from what is observed to requests.

pub mod appwrapper;
pub mod pytorch;
