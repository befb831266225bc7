//! A namespace's ResourceQuotas, and what a gang takes from them.

use serde::Deserialize;

use super::fields::{OrEmpty, Quantities};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ResourceQuota {
    status: OrEmpty<Status>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Status {
    hard: Quantities,
    used: Quantities,
}
