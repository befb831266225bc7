//! YAML, read and written by way of JSON values, as kubectl does it.

use serde::de::{DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_saphyr::{NonFiniteFloatPolicy, Spanned};

/// The most values that aliases may expand to, which stops a small file from filling memory.
const MAX_REPLAYED: usize = 2_000_000;

/// The documents of a file, without the empty ones.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    let mut documents: Vec<Value> = read(text, NonFiniteFloatPolicy::Reject)?;
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

/// Like `documents`, but every scalar is the text that was typed: `1e-4`, `1.10`, `no`, `010`.
///
/// `null` and `~` still take a key's value away. In a list, or under a key named `value`, there is
/// no default to take away, so they are text too.
pub fn as_typed(text: &str) -> Result<Vec<Value>, String> {
    let text = text.trim_start_matches('\u{feff}');
    let documents: Vec<Spanned<Node>> = read(text, NonFiniteFloatPolicy::AsString)?;
    Ok(documents.into_iter().map(|node| typed(node, text, false)).filter(|value| !value.is_null()).collect())
}

fn read<T: DeserializeOwned>(text: &str, infinities: NonFiniteFloatPolicy) -> Result<Vec<T>, String> {
    // A dump of a large cluster is far past the default budget, and costs only what its size does.
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        non_finite_float_policy: infinities,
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
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| mistake(&error, text))
}

/// What is wrong, for someone who knows the file and not the parser.
fn mistake(error: &serde_saphyr::Error, text: &str) -> String {
    use serde_saphyr::Error;

    // Text pasted from a web page has these, and no editor shows them.
    let has_odd_space =
        |line: &str| line.contains(":\u{a0}") || line.trim_start_matches(' ').starts_with('\u{a0}');
    if let Some(at) = text.lines().position(has_odd_space) {
        return format!("line {} has a no-break space, so type its spaces again", at + 1);
    }
    let number = error.location().map_or(1, |at| at.line() as usize).clamp(1, text.lines().count().max(1));
    let line = text.lines().nth(number - 1).unwrap_or_default();
    let said = error.to_string().to_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| said.contains(word));
    let why = match error {
        Error::DuplicateMappingKey { key: Some(key), .. } => &format!("{key:.60} is given twice"),
        Error::DuplicateMappingKey { .. } => "a key is given twice",
        Error::UnknownAnchor { .. } => "a value starts with \"*\" and names no anchor; put it in quotes",
        Error::NonFiniteFloat { .. } => "a number is too large; if it is text, put it in quotes",
        _ if has(&["budget", "limit"]) => "it is nested too deeply, or its aliases expand too far",
        _ if line.trim_start_matches(' ').starts_with('\t') => "it is indented with a tab; use spaces",
        _ if has(&["escape"]) => "in double quotes a backslash starts an escape; use single quotes",
        _ if has(&["quote"]) => "a quotation mark here or above is not closed, or text follows it",
        _ if has(&["bracket", "flow"]) => {
            "a bracket here or above is not closed; put text that starts with one in quotes"
        }
        _ => {
            "this is not valid YAML; check the indentation here and above, put a space after each key's colon, \
             and quote text that contains \": \" or starts with a symbol"
        }
    };
    format!("line {number}: {why}")
}

/// A value whose parts know where in the file they were written.
enum Node {
    Null,
    Text(String),
    /// A number or a boolean, to YAML.
    Converted,
    List(Vec<Spanned<Node>>),
    Mapping(Vec<(String, Spanned<Node>)>),
}

fn typed(node: Spanned<Node>, file: &str, null_is_text: bool) -> Value {
    let span = node.defined.span();
    let written = || {
        let (start, length) = (span.byte_offset()? as usize, span.byte_len()? as usize);
        file.get(start..start + length).filter(|written| !written.is_empty())
    };
    match node.value {
        Node::Null if !null_is_text => Value::Null,
        Node::Null => written().filter(|word| *word == "~" || word.eq_ignore_ascii_case("null")).into(),
        // The reader respells infinities, such as `1e999` or a commit named `12e4567`.
        Node::Text(text) if ["-.inf", ".inf", ".nan"].contains(&text.as_str()) => {
            written().filter(|word| !word.contains(['"', '\'', '\n'])).unwrap_or(&text).into()
        }
        Node::Text(text) => text.into(),
        Node::Converted => written().map(|word| word.trim_matches(['"', '\''])).into(),
        Node::List(items) => items.into_iter().map(|item| typed(item, file, true)).collect(),
        Node::Mapping(entries) => {
            let entry = |(key, node): (String, _)| (key.clone(), typed(node, file, key == "value"));
            entries.into_iter().map(entry).collect()
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("text, a list or a mapping")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Text(text.into()))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Node, E> {
        Ok(Node::Converted)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Node, E> {
        Ok(Node::Converted)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Node, E> {
        Ok(Node::Converted)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Node, E> {
        Ok(Node::Converted)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Mapping)
    }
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
    fn scalars_can_be_kept_as_typed() {
        let words = "1e-4 1.10 no On TRUE 010 0x1F 0o7 +1 -0 1. .5 1_000 12e4567 .NaN null ~ 123456789012345678901234567890123456789012";
        for word in words.split(' ') {
            let text = format!(
                "\u{feff}# é\r\na: &a {{value: {word}}}\r\nb: {{<<: *a}}\r\nc:\r\n- &c {word} # µ\r\n- *c\r\n"
            );
            let expected = json!({"a": {"value": word}, "b": {"value": word}, "c": [word, word]});
            assert_eq!(as_typed(&text).unwrap(), [expected]);
        }
        let read = as_typed("a: null\nb:\nvalue:\nc:\n-\n- '.inf'\n- !!int '07'\n---\n").unwrap();
        assert_eq!(read, [json!({"a": null, "b": null, "value": null, "c": [null, ".inf", "07"]})]);
    }

    #[test]
    fn a_no_break_space_is_named() {
        assert!(documents("a:\u{a0}1\nb: 2\n").unwrap_err().contains("line 1 has a no-break space"));
    }

    #[test]
    fn a_mistake_is_told_with_its_line_and_its_cure() {
        for (text, expected) in [
            ("a: 1\na: 2\n", "line 2: a is given twice"),
            ("a:\n\t- b\n", "line 2: it is indented with a tab"),
            ("a: 1\nb: echo c: d\n", "line 2: this is not valid YAML"),
            ("a: *.py\n", "put it in quotes"),
            ("a: \"C:\\data\"\n", "use single quotes"),
            ("a: 'b\nc: d\n", "quotation mark"),
            ("a: [b\nc: d\n", "line "),
        ] {
            assert!(as_typed(text).unwrap_err().contains(expected), "{text:?}: {:?}", as_typed(text));
        }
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
