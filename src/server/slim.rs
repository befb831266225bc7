//! Reads a large object in little memory. As a tree, 30,000 variables take 20 MB for each copy.
//!
//! A long list of well-formed variables or arguments is replaced by one entry that has its digest.
//! The webhook finds nothing in either, and still sees whether an edit changes it. No patch reaches into
//! such a list.

use k8s_openapi::api::core::v1::EnvVar;
use serde::de::DeserializeOwned;
use serde_json::json;
use serde_json::value::RawValue;

use crate::cluster::bulk;
use crate::webhook;

/// Any list of this many variables is long enough for `bulk::rewrite`, however it is spelt.
const LONG_LIST: usize = 64;

pub fn read<T: DeserializeOwned>(json: &RawValue) -> serde_json::Result<T> {
    if !bulk::is_large(json) {
        return serde_json::from_str(json.get());
    }
    serde_json::from_str(&bulk::rewrite(
        json,
        &["fieldsV1", "env", "args", "command"],
        |key, value| match key {
            "fieldsV1" if value.get().starts_with('{') => Some("{}".into()),
            "env" => {
                digest(value, variable).map(|digest| json!([{"name": "DIGEST", "value": digest}]).to_string())
            }
            "args" | "command" => {
                digest(value, |text| serde_json::from_str(text).ok()).map(|it| json!([it]).to_string())
            }
            _ => None,
        },
    ))
}

/// `spell` gives each entry in one spelling, or `None` for one that the webhook must see.
fn digest(list: &RawValue, spell: fn(&str) -> Option<String>) -> Option<String> {
    let entries: Vec<&RawValue> =
        serde_json::from_str(list.get()).ok().filter(|all: &Vec<_>| all.len() >= LONG_LIST)?;
    let spelt: Option<Vec<String>> = entries.iter().map(|entry| spell(entry.get())).collect();
    Some(bulk::digest(spelt?.join("\0").as_bytes()))
}

fn variable(text: &str) -> Option<String> {
    let mut is_known = true;
    let variable: EnvVar =
        serde_ignored::deserialize(&mut serde_json::Deserializer::from_str(text), |_| is_known = false)
            .ok()?;
    serde_json::to_string(&variable).ok().filter(|_| is_known && webhook::is_variable_name(&variable.name))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn ending_in(last: Value) -> Value {
        let env: Value =
            (0..2000).map(|n| json!({"name": format!("V{n}"), "value": "1"})).chain([last]).collect();
        read::<Value>(&serde_json::value::to_raw_value(&json!({"env": env})).unwrap()).unwrap()["env"].take()
    }

    #[test]
    fn a_long_list_shrinks_and_an_edit_of_it_still_shows() {
        let [a, b] = ["a", "b"].map(|value| ending_in(json!({"name": "LAST", "value": value})));
        assert!(a.as_array().unwrap().len() == 1 && a != b);
        assert_eq!(a, ending_in(json!({"name": "LAST", "value": "a", "valueFrom": null})));
    }

    #[test]
    fn a_list_with_a_fault_stays_whole_for_the_webhook() {
        for last in
            [json!({"name": "A=B"}), json!({"name": "A", "value": 1}), json!({"name": "A", "valeu": "1"})]
        {
            assert_eq!(ending_in(last.clone())[2000], last);
        }
    }
}
