//! YAML, read and written by way of JSON values, as kubectl does it.

use serde::Serialize;
use serde_json::Value;

/// The most values that aliases may expand to, which stops a small file from filling memory.
const MAX_REPLAYED: usize = 2_000_000;

/// The documents of a file, without the empty ones.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    // A dump of a large cluster is far past the default budget, and costs only what its size does.
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        emit_comments: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_REPLAYED },
        budget: serde_saphyr::budget! {
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_aliases: MAX_REPLAYED,
            max_merge_keys: MAX_REPLAYED,
            max_total_scalar_bytes: 1 << 30,
            enforce_alias_anchor_ratio: false,
        },
    };
    let mut documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            // Text pasted from a web page has these, and no editor shows them.
            match text.lines().position(|line| {
                line.contains(":\u{a0}") || line.trim_start_matches(' ').starts_with('\u{a0}')
            }) {
                Some(at) => {
                    format!("{error}; line {} has a no-break space, so type its spaces again", at + 1)
                }
                None => error.to_string(),
            }
        })?;
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

/// One document, with its keys in alphabetical order.
pub fn to_string(value: &impl Serialize) -> String {
    let value = serde_json::to_value(value).expect("muster's types have string keys");
    serde_saphyr::to_string(&value).expect("every JSON value has a YAML form")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn scalars_mean_what_they_mean_to_kubectl() {
        let read = documents("[0644, yes, off, 1_000, 12:30, '8', 16Gi, ~]").unwrap();
        assert_eq!(read, [json!([420, true, false, 1000, "12:30", "8", "16Gi", null])]);
    }

    #[test]
    fn a_no_break_space_is_named() {
        assert!(documents("a:\u{a0}1\nb: 2\n").unwrap_err().contains("line 1 has a no-break space"));
    }

    #[test]
    fn a_windows_file_with_empty_documents_reads_like_a_clean_one() {
        let read =
            documents("\u{feff}---\r\na: |\r\n  x\r\n  z\r\n---\r\n# nothing\r\n---\r\nb: 2\r\n").unwrap();
        assert_eq!(read, [json!({"a": "x\nz\n"}), json!({"b": 2})]);
    }

    #[test]
    fn anchors_are_merged_and_repeated_keys_are_refused() {
        assert_eq!(documents("a: &a {p: 1}\nb: {<<: *a, q: 2}").unwrap()[0]["b"], json!({"p": 1, "q": 2}));
        assert!(documents("a: 1\na: 2").unwrap_err().contains("line 2"));
    }

    #[test]
    fn strings_that_look_like_something_else_stay_strings() {
        let value = json!({"on": ["yes", "n", "0644", "1e3", "1_000", "null", "", " a", "a: b", "x\n  z\n", "#"], "e": {}});
        assert_eq!(documents(&to_string(&value)).unwrap(), [value]);
    }
}
