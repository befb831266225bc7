//! What a check has found. Every entry starts with the path of its field.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_ignored::Path;
use serde_json::Value;

/// One fault often repeats in every replica; a short message is read, a long one is not.
const MAX_SHOWN: usize = 5;
const MAX_LENGTH: usize = 400;

#[derive(Debug, Default)]
pub struct FieldErrors {
    errors: Vec<String>,
    warnings: Vec<String>,
}

impl FieldErrors {
    pub fn refuse(&mut self, path: impl Display, problem: impl Display) {
        self.refuse_as(format!("{path}: {problem}"));
    }

    /// For a message that has its path already.
    pub fn refuse_as(&mut self, message: String) {
        self.errors.push(shorten(message));
    }

    pub fn warn(&mut self, path: impl Display, concern: impl Display) {
        self.note(shorten(format!("{path}: {concern}")));
    }

    /// A warning about the whole object. The API server drops one that has control characters.
    pub fn note(&mut self, warning: String) {
        self.warnings.push(warning.replace(char::is_control, " "));
    }

    /// For a field of the upstream API that muster stores and nothing more.
    pub fn not_acted_on(&mut self, path: impl Display) {
        self.warn(path, "kept, but muster does not act on it");
    }

    /// Refuses with the error, if there is one.
    pub fn require<T>(&mut self, path: impl Display, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|problem| self.refuse(path, problem)).ok()
    }

    /// Reads a value as a type, or refuses the field that does not fit. `path` may be empty.
    pub fn read<T: DeserializeOwned>(&mut self, path: &str, value: &Value) -> Option<T> {
        serde_path_to_error::deserialize(value)
            .map_err(|error| self.refuse(join(path, error.path()), error.inner()))
            .ok()
    }

    /// As `read`, with the paths of the fields that the type does not have.
    pub fn read_all<T: DeserializeOwned>(&mut self, path: &str, value: &Value) -> Option<(T, Vec<String>)> {
        let mut unknown = Vec::new();
        let read = serde_ignored::deserialize(value, |field| unknown.push(spell(path, &field)));
        // Only a value that has failed pays for tracking the path.
        read.ok().or_else(|| self.read(path, value)).map(|read| (read, unknown))
    }

    /// As `read`, for an object from which the API server will drop what it does not know.
    pub fn read_noting_unknown<T: DeserializeOwned>(&mut self, path: &str, value: &Value) -> Option<T> {
        if value.is_null() {
            self.refuse(path, "is required");
            return None;
        }
        let (read, unknown) = self.read_all(path, value)?;
        for field in unknown {
            self.warn(
                field,
                "there is no such field, so it will be dropped; check its spelling and its indentation",
            );
        }
        Some(read)
    }

    /// Refuses a change to the field at a dotted path.
    pub fn immutable(&mut self, path: &str, new: &Value, old: &Value, when: &str) {
        let [new, old] = [new, old].map(|object| path.split('.').fold(object, |value, key| &value[key]));
        if new != old {
            self.refuse(
                path,
                format!(
                    "cannot be changed{when}: it is {:.80}, not {:.80}",
                    old.to_string(),
                    new.to_string()
                ),
            );
        }
    }

    /// Runs a check, and keeps of its errors only those that the old object did not have.
    pub fn add_new(&mut self, new: &Value, old: Option<&Value>, check: impl Fn(&Value, &mut Self)) {
        let mut found = Self::default();
        check(new, &mut found);
        if let Some(old) = old.filter(|_| !found.is_clean()) {
            let mut known = Self::default();
            check(old, &mut known);
            known.errors.sort_unstable();
            found.errors.retain(|error| known.errors.binary_search(error).is_err());
        }
        self.errors.append(&mut found.errors);
        self.warnings.append(&mut found.warnings);
    }

    /// Rewrites every entry.
    pub fn reword(&mut self, reword: impl Fn(&str) -> String) {
        self.errors.iter_mut().chain(&mut self.warnings).for_each(|entry| *entry = reword(entry));
    }

    pub fn is_clean(&self) -> bool {
        self.errors.is_empty()
    }

    pub fn refusal(&self) -> Option<String> {
        let shown = self.errors[..self.errors.len().min(MAX_SHOWN)].join("; ");
        match self.errors.len() {
            0 => None,
            1..=MAX_SHOWN => Some(shown),
            count => Some(format!("{shown}; and {} more", count - MAX_SHOWN)),
        }
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

/// `path.rest`, where either may be empty.
pub fn join(path: &str, rest: impl Display) -> String {
    format!("{path}.{rest}").trim_matches('.').to_owned()
}

/// The entries of the list at `path`, each with its own path.
pub fn entries<T>(
    path: impl Display,
    list: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = (String, T)> {
    list.into_iter().enumerate().map(move |(index, entry)| (format!("{path}[{index}]"), entry))
}

fn spell(root: &str, field: &Path<'_>) -> String {
    match field {
        Path::Root => root.to_owned(),
        Path::Seq { parent, index } => format!("{}[{index}]", spell(root, parent)),
        Path::Map { parent, key } => join(&spell(root, parent), key),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => {
            spell(root, parent)
        }
    }
}

/// Cuts out the middle, where a user's long value is, and keeps the path and the advice.
fn shorten(text: String) -> String {
    if text.len() <= MAX_LENGTH {
        return text;
    }
    let (head, tail) = (
        text.floor_char_boundary(MAX_LENGTH * 5 / 8),
        text.ceil_char_boundary(text.len() - MAX_LENGTH * 3 / 8),
    );
    format!("{}...{}", &text[..head], &text[tail..])
}
