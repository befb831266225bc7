//! One document of a configuration file. Settings are taken out of it by name, so that every error
//! has a name and whatever is left at the end is what muster does not honour.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::duration;
use crate::api::syntax::{self, did_you_mean};
use crate::model::Span;

pub struct Document {
    rest: Value,
    asked_for: Vec<String>,
    pub warnings: Vec<String>,
}

fn pointer(path: &str) -> String {
    format!("/{}", path.replace('.', "/"))
}

impl Document {
    pub fn new(value: Value) -> Self {
        Self { rest: value, asked_for: Vec::new(), warnings: Vec::new() }
    }

    pub fn has(&self, path: &str) -> bool {
        self.rest.pointer(&pointer(path)).is_some_and(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, path: &str) -> Result<Option<T>, String> {
        self.asked_for.push(path.to_owned());
        let value = self.rest.pointer_mut(&pointer(path)).map(Value::take).unwrap_or_default();
        let mut unknown = None;
        let mut note = |field: serde_ignored::Path| unknown = Some(field.to_string().replace("?.", ""));
        let read =
            serde_ignored::deserialize(value, &mut note).map_err(|error| format!("{path}: {error}"))?;
        unknown.map_or(Ok(read), |field| Err(format!("{path}: unknown field {field}")))
    }

    pub fn set<T: DeserializeOwned>(&mut self, path: &str, setting: &mut T) -> Result<(), String> {
        if let Some(value) = self.take(path)? {
            *setting = value;
        }
        Ok(())
    }

    /// One of a closed set of words, in any letter case.
    pub fn choice<T: Copy>(&mut self, path: &str, choices: &[(&str, T)]) -> Result<Option<T>, String> {
        self.take::<String>(path)?.map(|word| choose(path, &word, choices)).transpose()
    }

    pub fn span(&mut self, path: &str) -> Result<Option<Span>, String> {
        let span = match self.take::<Value>(path)? {
            None => return Ok(None),
            Some(Value::String(text)) => duration::parse(&text),
            // The AppWrapper operator counts in nanoseconds. A small number has surely lost its unit.
            Some(other) => match other.as_i64() {
                Some(count) if path.starts_with("appwrapper.") && count >= 1_000_000 => {
                    Ok(Span::nanoseconds(count))
                }
                _ => duration::parse(&other.to_string()),
            },
        };
        match span {
            Ok(span) if span < Span::zero() => Err(format!("{path}: {} is negative", duration::format(span))),
            Ok(span) => Ok(Some(span)),
            Err(problem) => Err(format!("{path}: {problem}")),
        }
    }

    pub fn set_span(&mut self, path: &str, setting: &mut Span) -> Result<(), String> {
        *setting = self.span(path)?.unwrap_or(*setting);
        Ok(())
    }

    pub fn set_positive_span(&mut self, path: &str, setting: &mut Span) -> Result<(), String> {
        self.set_span(path, setting)?;
        if setting.is_zero() { Err(format!("{path}: must be longer than 0s")) } else { Ok(()) }
    }

    /// A switch that muster cannot turn: only the other value deserves a warning.
    pub fn fixed(&mut self, path: &str, value: bool) -> Result<(), String> {
        if self.take(path)? == Some(!value) {
            self.warnings
                .push(format!("{path}: {} is not honoured; muster acts as if it were {value}", !value));
        }
        Ok(())
    }

    /// Every warning, including one for each setting that was never taken.
    pub fn finish(mut self) -> Result<Vec<String>, String> {
        for (key, value) in self.rest.take().as_object().into_iter().flatten() {
            self.report(key, value)?;
        }
        Ok(self.warnings)
    }

    fn report(&mut self, path: &str, value: &Value) -> Result<(), String> {
        let prefix = format!("{path}.");
        let is_section = self.asked_for.iter().any(|known| known.starts_with(&prefix));
        match value {
            Value::Null => {}
            Value::Object(fields) if is_section || !(path.contains('.') || fields.is_empty()) => {
                for (key, value) in fields {
                    self.report(&format!("{prefix}{key}"), value)?;
                }
            }
            _ if is_section => return Err(format!("{path}: expected a section of settings, found {value}")),
            _ => self.warnings.push(match did_you_mean(path, self.asked_for.iter().map(String::as_str)) {
                hint if hint.is_empty() => format!("{path} is not honoured by muster and is ignored"),
                hint => format!("{path} is not a setting and is ignored{hint}"),
            }),
        }
        Ok(())
    }
}

pub fn choose<T: Copy>(path: &str, word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    syntax::choose(word, choices).map_err(|why| format!("{path}: {why}"))
}
