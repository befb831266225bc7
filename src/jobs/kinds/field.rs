//! A part of an object that knows its path, for reading pod sets and naming what is wrong with them.

use serde_json::Value;

use super::PodSetSpec;
use crate::jobs::items;
use crate::model::Time;

pub struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub fn time(value: &Value) -> Option<Time> {
    value.as_str()?.parse().ok()
}

pub fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

impl<'a> Field<'a> {
    pub fn spec(object: &'a Value) -> Self {
        Self { value: &object["spec"], path: "spec".into() }
    }

    pub fn get(&self, key: &str) -> Self {
        Self { value: &self.value[key], path: format!("{}.{key}", self.path) }
    }

    pub fn items(&self) -> impl Iterator<Item = Field<'a>> {
        let each = items(self.value).iter().enumerate();
        each.map(|(index, value)| Field { value, path: format!("{}[{index}]", self.path) })
    }

    pub fn count(&self, key: &str) -> Result<Option<u32>, String> {
        let value = &self.value[key];
        match value.as_u64().filter(|count| *count <= i32::MAX as u64) {
            None if !value.is_null() => Err(format!("{}.{key}: {value} is not a number of pods", self.path)),
            count => Ok(count.map(|count| count as u32)),
        }
    }

    /// The pod set whose template is this field's `template`.
    pub fn pod_set(&self, name: &str, replicas: u32, labels: &[(&'static str, &str)]) -> PodSetSpec {
        let labels = labels.iter().filter(|(_, value)| !value.is_empty());
        PodSetSpec {
            name: name.to_lowercase(),
            path: format!("{}.template", self.path),
            replicas,
            labels: labels.map(|(key, value)| (*key, (*value).to_owned())).collect(),
            ..PodSetSpec::default()
        }
    }
}
