//! Reads a hand-written mapping key by key, and collects every problem with its path.
//!
//! The keys that a reader asks for are the valid ones. Whatever is left over is reported with the
//! nearest of them, so no second list of keys has to be kept in step.

use std::cell::RefCell;
use std::fmt::Display;

use serde_json::{Map, Value};

use super::keys::suggestion;

/// Turns one scalar into a value, or says what is wrong with it.
pub type Rule<T> = fn(&str) -> Result<T, String>;

const MOST_PROBLEMS: usize = 20;

pub struct Fields<'a> {
    path: String,
    map: &'a Map<String, Value>,
    asked: Vec<&'static str>,
    problems: &'a RefCell<Vec<String>>,
}

/// Runs `reader` over a document. The error has one line for each problem.
pub fn read<T>(map: &Map<String, Value>, reader: impl FnOnce(&mut Fields) -> T) -> Result<T, String> {
    let problems = RefCell::default();
    let value = Fields { path: String::new(), map, asked: Vec::new(), problems: &problems }.run(reader);
    let mut problems = problems.into_inner();
    if problems.len() > MOST_PROBLEMS {
        let more = problems.split_off(MOST_PROBLEMS).len();
        problems.push(format!("and {more} more"));
    }
    if problems.is_empty() { Ok(value) } else { Err(problems.join("\n")) }
}

impl<'a> Fields<'a> {
    fn run<T>(mut self, reader: impl FnOnce(&mut Fields) -> T) -> T {
        let value = reader(&mut self);
        for key in self.map.keys().filter(|key| !self.asked.contains(&key.as_str())) {
            self.refuse(key, format_args!("unknown key{}", suggestion(key, &self.asked)));
        }
        value
    }

    pub fn refuse(&self, key: &str, why: impl Display) {
        self.problems.borrow_mut().push(format!("{}{key}: {why}", self.path));
    }

    /// Whether the key is written, even with no value.
    pub fn mentions(&self, key: &str) -> bool {
        self.map.contains_key(key)
    }

    /// The value as written. A key with no value counts as absent.
    pub fn raw(&mut self, key: &'static str) -> Option<&'a Value> {
        self.asked.push(key);
        self.map.get(key).filter(|value| !value.is_null())
    }

    /// An empty string counts as absent too.
    pub fn optional<T>(&mut self, key: &'static str, rule: Rule<T>) -> Option<T> {
        let value = self.raw(key).filter(|value| *value != "")?;
        self.scalar(key, value, rule)
    }

    pub fn required<T: Default>(&mut self, key: &'static str, rule: Rule<T>) -> T {
        if self.map.get(key).is_none_or(|value| value.is_null() || value == "") {
            self.refuse(key, "is required");
        }
        self.optional(key, rule).unwrap_or_default()
    }

    /// Files give only text, so quoting a value never changes its meaning. Flags also give numbers.
    pub fn scalar<T>(&self, key: &str, value: &Value, rule: Rule<T>) -> Option<T> {
        let outcome = match value {
            Value::String(text) => rule(text),
            Value::Number(_) | Value::Bool(_) => rule(&value.to_string()),
            Value::Null => Err("has no value".into()),
            Value::Array(_) => {
                Err("expected one value, not a list; quote text that starts with \"[\"".into())
            }
            Value::Object(_) => Err("expected text, not a mapping; quote text that contains \": \"".into()),
        };
        outcome.map_err(|why| self.refuse(key, why)).ok()
    }

    pub fn scalars<T>(&mut self, key: &'static str, rule: Rule<T>) -> Vec<T> {
        self.items(key).filter_map(|(key, value)| self.scalar(&key, value, rule)).collect()
    }

    pub fn mapping<T>(&mut self, key: &'static str, reader: impl FnOnce(&mut Fields) -> T) -> Option<T> {
        let value = self.raw(key).filter(|value| value.as_object().is_none_or(|map| !map.is_empty()))?;
        self.enter(key, value, reader)
    }

    pub fn mappings<T>(&mut self, key: &'static str, mut reader: impl FnMut(&mut Fields) -> T) -> Vec<T> {
        self.items(key).filter_map(|(key, value)| self.enter(&key, value, &mut reader)).collect()
    }

    fn enter<T>(&self, key: &str, value: &Value, reader: impl FnOnce(&mut Fields) -> T) -> Option<T> {
        let Some(map) = value.as_object() else {
            self.refuse(key, "expected a mapping of `key: value` lines");
            return None;
        };
        let path = format!("{}{key}.", self.path);
        Some(Fields { path, map, asked: Vec::new(), problems: self.problems }.run(reader))
    }

    /// A list's entries with their paths. A dash with nothing after it is skipped.
    fn items(&mut self, key: &'static str) -> impl Iterator<Item = (String, &'a Value)> + use<'a> {
        let items = match self.raw(key) {
            None => &[][..],
            Some(Value::Array(items)) => items,
            Some(_) => {
                self.refuse(key, "expected a list; start each entry with \"- \"");
                &[]
            }
        };
        let written = items.iter().enumerate().filter(|(_, item)| !item.is_null());
        written.map(move |(index, item)| (format!("{key}[{index}]"), item))
    }
}
