//! Laying values over a settings file: further files, and `--set` in Helm's spelling.

use serde_json::{Map, Value};

const DEEPEST: usize = 8;

/// One `path=value`.
#[derive(Debug, PartialEq)]
pub struct Override {
    path: Vec<Step>,
    value: Value,
}

#[derive(Debug, PartialEq)]
enum Step {
    Key(String),
    Index(usize),
}

/// Mappings merge key by key. Anything else in `over` replaces what is there.
pub fn merge(base: &mut Map<String, Value>, over: Map<String, Value>) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Object(inner)), Value::Object(value)) => merge(inner, value),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

/// Reads `a=1,b.c=2,d[0].e=3,f={x,y}`. A comma is part of a value if it has a backslash before it,
/// or if no `path=` follows it.
pub fn parse(text: &str) -> Result<Vec<Override>, String> {
    let mut pairs: Vec<(Vec<Step>, Vec<String>)> = Vec::new();
    for piece in split_at_commas(text) {
        let pair = piece.split_once('=').and_then(|(key, value)| Some((path(key)?, vec![value.to_owned()])));
        match (pair, pairs.last_mut()) {
            (Some(pair), None) => pairs.push(pair),
            (Some(pair), Some((_, pieces))) if !is_open_list(pieces) => pairs.push(pair),
            (_, Some((_, pieces))) => pieces.push(piece),
            (None, None) => return Err(format!("--set {text}: expected KEY=VALUE, such as numPods=4")),
        }
    }
    Ok(pairs.into_iter().map(|(path, pieces)| Override { value: value(&path, pieces), path }).collect())
}

fn split_at_commas(text: &str) -> Vec<String> {
    let mut pieces: Vec<String> = Vec::new();
    for piece in text.split(',') {
        match pieces.last_mut() {
            Some(last) if last.ends_with('\\') => {
                last.pop();
                last.extend([",", piece]);
            }
            _ => pieces.push(piece.into()),
        }
    }
    pieces
}

fn is_open_list(pieces: &[String]) -> bool {
    pieces[0].starts_with('{') && !pieces[pieces.len() - 1].ends_with('}')
}

fn path(text: &str) -> Option<Vec<Step>> {
    let mut steps = Vec::new();
    for part in text.trim().split('.') {
        let (key, index) = part.split_once('[').map_or((part, None), |(key, rest)| (key, Some(rest)));
        if key.is_empty() || !key.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
            return None;
        }
        steps.push(Step::Key(key.into()));
        if let Some(index) = index {
            steps.push(Step::Index(index.strip_suffix(']')?.parse().ok()?));
        }
    }
    (steps.len() <= DEEPEST).then_some(steps)
}

/// Values stay text, which the settings' reader takes for numbers too: `007` and `1.10` are kept.
/// A variable's or a label's `value` is text even if it reads `null` or `{a,b}`.
fn value(path: &[Step], mut pieces: Vec<String>) -> Value {
    let text = pieces.join(",");
    if matches!(path.last(), Some(Step::Key(key)) if key == "value") {
        text.into()
    } else if text == "null" {
        Value::Null
    } else if text == "{}" || text == "[]" {
        Value::Array(Vec::new())
    } else if text.starts_with('{') && text.ends_with('}') && !text.starts_with("{\"") {
        pieces[0].remove(0);
        pieces.last_mut().map(String::pop);
        pieces.into()
    } else {
        text.into()
    }
}

impl Override {
    /// The top-level key that it changes.
    pub fn key(&self) -> &str {
        match self.path.first() {
            Some(Step::Key(key)) => key,
            _ => "",
        }
    }

    pub fn apply(&self, values: &mut Map<String, Value>) -> Result<(), String> {
        let mut place = values.entry(self.key()).or_insert(Value::Null);
        for step in &self.path[1..] {
            place = match step {
                Step::Key(key) if place.is_null() || place.is_object() => &mut place[key],
                Step::Index(index) if place.is_null() || place.is_array() => {
                    let mut items = place.as_array_mut().map(std::mem::take).unwrap_or_default();
                    if *index > items.len() {
                        let (key, next) = (self.key(), items.len());
                        return Err(format!("--set {key}: index {index} leaves a gap; the next is {next}"));
                    }
                    items.resize(items.len().max(index + 1), Value::Null);
                    *place = items.into();
                    &mut place[*index]
                }
                Step::Key(key) => return Err(format!("--set {}: it has no key {key}", self.key())),
                Step::Index(_) => return Err(format!("--set {}: it is not a list", self.key())),
            };
        }
        *place = self.value.clone();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn set(text: &str) -> Result<Value, String> {
        let mut values = Map::new();
        parse(text)?.iter().try_for_each(|one| one.apply(&mut values))?;
        Ok(values.into())
    }

    #[test]
    fn helms_spellings_are_understood() {
        for (text, expected) in [
            ("a=1,b.c=007", json!({"a": "1", "b": {"c": "007"}})),
            (
                "v[0].name=x,v[0].path=/x,v[1].name=y",
                json!({"v": [{"name": "x", "path": "/x"}, {"name": "y"}]}),
            ),
            ("hosts={a,b=c},n=null", json!({"hosts": ["a", "b=c"], "n": null})),
            ("v[0].value=null,v[1].value={a,b}", json!({"v": [{"value": "null"}, {"value": "{a,b}"}]})),
            ("run=t.py --layers 1,2 --lr=3", json!({"run": "t.py --layers 1,2 --lr=3"})),
            (r"run=t.py a=1\,b=2", json!({"run": "t.py a=1,b=2"})),
            (r#"v={"a":1,"b":2}"#, json!({"v": r#"{"a":1,"b":2}"#})),
        ] {
            assert_eq!(set(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn a_path_that_leads_nowhere_is_refused() {
        for (text, expected) in [
            ("numPods", "expected KEY=VALUE"),
            ("v[999999999999]=x", "leaves a gap"),
            ("a=1,a.b=2", "has no key b"),
            ("a=1,a[0]=2", "not a list"),
        ] {
            assert!(set(text).unwrap_err().contains(expected), "{text}");
        }
    }

    #[test]
    fn no_text_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = ["a", "é", "=", ",", ".", "[", "]", "[0]", "{", "}", "\\", "null"];
        let accepted = (0..20_000).filter(|_| {
            let text: String = (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            set(&text).is_ok()
        });
        assert!(accepted.count() > 100);
    }
}
