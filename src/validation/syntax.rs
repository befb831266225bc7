//! The parts of a submitted object that name it, and the rules that those must follow.

use serde_json::Value;

pub use crate::api::syntax::*;

/// The object's name, or one of the length and kind that the API server will generate for it.
pub fn name_of(object: &Value) -> String {
    let given = |field: &str| object["metadata"][field].as_str().filter(|text| !text.is_empty());
    match (given("name"), given("generateName")) {
        (Some(name), _) => name.to_owned(),
        (None, Some(prefix)) => format!("{prefix:.58}xxxxx"),
        (None, None) => String::new(),
    }
}

pub fn label<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["labels"][key].as_str()
}

pub fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}
