//! The settings that become labels and annotations of the AppWrapper. The chart has none of them.

use std::collections::BTreeMap;

use super::fields::{Fields, Rule};
use super::scalars;
use crate::api::array::Array;
use crate::api::names;
use crate::sweeps::chain::{self, Need};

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
    ("array", names::ARRAY, array),
    ("after", names::AFTER, jobs),
    ("afterAny", names::AFTER_ANY, jobs),
    ("afterFailure", names::AFTER_FAILURE, jobs),
];

pub struct Queueing {
    pub labels: BTreeMap<&'static str, String>,
    pub annotations: BTreeMap<&'static str, String>,
}

impl Queueing {
    pub fn read(fields: &mut Fields) -> Self {
        let mut read = |settings: &[Setting]| -> BTreeMap<_, _> {
            let given = settings
                .iter()
                .filter_map(|&(key, name, rule)| Some((name, one_or_several(fields, key, rule)?)));
            given.filter(|(_, value)| !value.is_empty()).collect()
        };
        Self { labels: read(LABELS), annotations: read(ANNOTATIONS) }
    }
}

fn switch(value: &str) -> Result<String, String> {
    Ok(if scalars::flag(value)? { "true".into() } else { String::new() })
}

pub fn array(value: &str) -> Result<String, String> {
    Ok(value.parse::<Array>()?.to_string())
}

/// None at all, as from a variable that is not set, would start the job at once.
pub fn jobs(value: &str) -> Result<String, String> {
    let names = Vec::from_iter(chain::parse(value, Need::Success)?.into_iter().map(|it| it.job));
    if names.is_empty() { Err("it names no job".into()) } else { Ok(names.join(",")) }
}

/// A list of jobs may be a YAML list.
fn one_or_several(fields: &mut Fields, key: &'static str, rule: Rule<String>) -> Option<String> {
    let is_list = key.starts_with("after") && fields.raw(key).is_some_and(|value| value.is_array());
    if is_list { Some(fields.scalars(key, rule).join(",")) } else { fields.optional(key, rule) }
}
