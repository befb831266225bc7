//! The settings that become labels and annotations of the AppWrapper. The chart has none of them.

use std::collections::BTreeMap;

use super::fields::{Fields, Rule};
use super::scalars;
use crate::api::names;

/// A settings key, what it is stored under, and how it is read. An empty value is not stored.
type Setting = (&'static str, &'static str, Rule<String>);

const LABELS: &[Setting] = &[
    ("timeLimit", names::MAX_EXEC_TIME, scalars::seconds),
    ("workloadPriority", names::PRIORITY_CLASS, scalars::label_value),
];

const ANNOTATIONS: &[Setting] = &[
    ("requeueAtLimit", names::REQUEUE_AT_LIMIT, switch),
    ("checkpointNotice", names::NOTICE, scalars::length),
    ("checkpointInterval", names::CHECKPOINT_INTERVAL, scalars::length),
    ("hangTimeout", names::HANG_TIMEOUT, scalars::period),
    ("preemptible", names::PREEMPTIBLE, switch),
];

pub struct Queueing {
    pub labels: BTreeMap<&'static str, String>,
    pub annotations: BTreeMap<&'static str, String>,
}

impl Queueing {
    pub fn read(fields: &mut Fields) -> Self {
        let mut read = |settings: &[Setting]| -> BTreeMap<_, _> {
            let given =
                settings.iter().filter_map(|&(key, name, rule)| Some((name, fields.optional(key, rule)?)));
            given.filter(|(_, value)| !value.is_empty()).collect()
        };
        Self { labels: read(LABELS), annotations: read(ANNOTATIONS) }
    }
}

fn switch(value: &str) -> Result<String, String> {
    Ok(if scalars::flag(value)? { "true".into() } else { String::new() })
}
