//! A part of an object that knows its path, for reading pod sets and naming what is wrong with them.

use serde_json::Value;

use super::Inferred;
use crate::jobs::template::items;

pub struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

impl<'a> Field<'a> {
    pub fn spec(object: &'a Value) -> Self {
        Self { value: &object["spec"], path: "template.spec".into() }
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
    pub fn pod_set<const N: usize>(&self, replicas: u32, labels: [(&'static str, &str); N]) -> Inferred {
        let labels = labels.into_iter().filter(|(_, value)| !value.is_empty());
        let labels = labels.map(|(key, value)| (key, value.to_owned())).collect();
        Inferred { path: format!("{}.template", self.path), replicas, labels, ..Inferred::default() }
    }
}
