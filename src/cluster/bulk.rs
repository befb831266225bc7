//! Keeps the bulk of large jobs out of memory.
//!
//! No decision reads a container's variables and arguments, or a ConfigMap's data, and they can be
//! most of a megabyte. The watches replace each such piece by a reference, which is a JSON string
//! that says where the piece is stored. Lifecycles copy references about like any other value, and
//! the writer puts the pieces back just before it sends a body.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use serde_json::json;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

/// An object up to this size is kept whole, so that starting it costs no read.
const SMALL_OBJECT: usize = 16 << 10;
const SMALL_PIECE: usize = 512;
const MAX_DEPTH: usize = 32;
/// The ends of the names of the variables that muster looks for in a template.
const READ_VARIABLES: [&str; 5] =
    ["RANK\"", "WORLD_SIZE\"", "MASTER_ADDR\"", "MASTER_PORT\"", "MUSTER_ATTEMPT\""];
const MAX_READ_VARIABLES: usize = 32;
/// Long texts under these keys are read, or are copied to the Workload.
const READ_KEYS: [&str; 5] = ["status", "affinity", "nodeSelector", "tolerations", "volumes"];
const READ_DOMAINS: [&str; 3] = ["muster.dev/", "codeflare.dev", "kueue.x-k8s.io/"];

/// Opens every reference. It is secret, so that a job cannot name a piece of someone else's.
static OPENING: LazyLock<String> = LazyLock::new(|| {
    let mut secret = [0; 16];
    super::client::crypto().secure_random.fill(&mut secret).expect("the system has a source of randomness");
    format!("\"muster-bulk-{:032x} ", u128::from_le_bytes(secret))
});

/// Copies JSON, but for the large values to which `replace` gives another text, given their key.
pub fn rewrite(json: &RawValue, replace: &mut dyn FnMut(&str, &RawValue) -> Option<String>) -> String {
    let mut copy = String::new();
    rewrite_into(&mut copy, "", json, 0, replace);
    copy
}

fn rewrite_into(
    copy: &mut String,
    key: &str,
    json: &RawValue,
    depth: usize,
    replace: &mut dyn FnMut(&str, &RawValue) -> Option<String>,
) {
    let text = json.get();
    if text.len() <= SMALL_PIECE || depth > MAX_DEPTH {
        copy.push_str(text);
    } else if let Some(other) = replace(key, json) {
        copy.push_str(&other);
    } else if let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text) {
        copy.push('{');
        for (index, (key, value)) in fields.into_iter().enumerate() {
            copy.push_str(&format!("{}{}:", if index > 0 { "," } else { "" }, json!(key)));
            rewrite_into(copy, &key, value, depth + 1, replace);
        }
        copy.push('}');
    } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        copy.push('[');
        for (index, item) in items.into_iter().enumerate() {
            copy.push_str(if index > 0 { "," } else { "" });
            rewrite_into(copy, "", item, depth + 1, replace);
        }
        copy.push(']');
    } else {
        copy.push_str(text);
    }
}

pub fn digest(piece: &[u8]) -> String {
    Sha256::digest(piece)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn is_large(object: &RawValue) -> bool {
    object.get().len() > SMALL_OBJECT
}

/// The object that is served at `path`, with references in place of its bulk.
pub fn cut(object: &RawValue, path: &str) -> String {
    each_piece(object, &mut |piece| {
        format!("{}{} {} {path}\"", *OPENING, piece.len(), digest(piece.as_bytes()))
    })
}

/// What `cut` takes out of an object, by digest.
pub fn pieces(object: &RawValue) -> HashMap<String, String> {
    let mut pieces = HashMap::new();
    each_piece(object, &mut |piece| {
        pieces.insert(digest(piece.as_bytes()), piece.to_owned());
        String::new()
    });
    pieces
}

fn each_piece(object: &RawValue, refer: &mut dyn FnMut(&str) -> String) -> String {
    rewrite(object, &mut |key, value| {
        let text = value.get();
        match (key, text.as_bytes()[0]) {
            ("managedFields", _) => Some("null".into()),
            _ if READ_KEYS.contains(&key) || READ_DOMAINS.iter().any(|domain| key.contains(domain)) => {
                Some(text.into())
            }
            ("env" | "envFrom" | "args" | "command", b'[') => Some(cut_list(value, refer)),
            ("data" | "binaryData" | "stringData", b'{') | (_, b'"') => Some(refer(text)),
            _ => None,
        }
    })
}

/// A reference stands for a run of entries, so that others can still be added to the list.
fn cut_list(list: &RawValue, refer: &mut dyn FnMut(&str) -> String) -> String {
    let entries: Vec<&RawValue> = serde_json::from_str(list.get()).unwrap_or_default();
    let is_read = |text: &str| READ_VARIABLES.iter().any(|name| text.contains(name));
    let mut may_keep = if is_read(list.get()) { MAX_READ_VARIABLES } else { 0 };
    let mut kept = Vec::new();
    let mut run = Vec::new();
    for entry in entries.into_iter().map(Some).chain([None]) {
        if let Some(entry) = entry.filter(|entry| may_keep == 0 || !is_read(entry.get())) {
            run.push(entry.get());
            continue;
        }
        match std::mem::take(&mut run).join(",") {
            text if text.is_empty() => {}
            text if text.len() <= SMALL_PIECE => kept.push(text),
            text => kept.push(refer(&text)),
        }
        let mut long_text =
            |_: &str, value: &RawValue| value.get().starts_with('"').then(|| refer(value.get()));
        kept.extend(entry.map(|entry| rewrite(entry, &mut long_text)));
        may_keep = may_keep.saturating_sub(1);
    }
    format!("[{}]", kept.join(","))
}

#[derive(Debug)]
pub struct Reference<'a> {
    pub bytes: usize,
    pub digest: &'a str,
    /// Of the object that holds the piece.
    pub path: &'a str,
}

/// A body as plain texts, each followed by a reference but for the last.
pub fn parts(body: &str) -> Vec<(&str, Option<Reference<'_>>)> {
    fn read(text: &str) -> Option<(Reference<'_>, &str)> {
        let (reference, rest) = text.split_once('"')?;
        let (bytes, reference) = reference.split_once(' ')?;
        let (digest, path) = reference.split_once(' ')?;
        Some((Reference { bytes: bytes.parse().ok()?, digest, path }, rest))
    }
    let (mut parts, mut rest) = (Vec::new(), body);
    while let Some((plain, tail)) = rest.split_once(OPENING.as_str())
        && let Some((reference, tail)) = read(tail)
    {
        parts.push((plain, Some(reference)));
        rest = tail;
    }
    parts.push((rest, None));
    parts
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use serde_json::value::to_raw_value;

    use super::*;

    fn variables(range: std::ops::Range<u32>) -> impl Iterator<Item = Value> {
        range.map(|n| json!({"name": format!("V{n}"), "value": "a \"quoted\" é"}))
    }

    fn job() -> Value {
        let rank = json!({"name": "RANK", "value": "7".repeat(9000)});
        let env: Value = variables(0..3000).chain([rank]).chain(variables(3000..6000)).collect();
        let container = json!({"name": "main", "env": env, "args": vec!["--flag"; 5000]});
        let data: Value = (0..2000).map(|n| (format!("key{n}"), "text")).collect();
        json!({
            "metadata": {"annotations": {"note": "n".repeat(50_000), "muster.dev/started-with": "s".repeat(600)}},
            "spec": {"containers": [container], "settings": {"data": data}},
            "status": {"message": "m".repeat(600)},
        })
    }

    fn slim(object: &Value) -> Value {
        serde_json::from_str(&cut(&to_raw_value(object).unwrap(), "/jobs/a")).unwrap()
    }

    fn restored(body: &Value, stored: &Value) -> Option<Value> {
        let (pieces, body) = (pieces(&to_raw_value(stored).unwrap()), body.to_string());
        let mut whole = String::new();
        for (plain, reference) in parts(&body) {
            whole += plain;
            if let Some(reference) = reference {
                whole += pieces.get(reference.digest)?;
            }
        }
        Some(serde_json::from_str(&whole).unwrap())
    }

    #[test]
    fn what_decisions_read_stays_and_little_else() {
        let (job, slim) = (job(), slim(&job()));
        assert!(slim.to_string().len() < 2500, "{slim}");
        assert_eq!(slim["spec"]["containers"][0]["env"][1]["name"], "RANK");
        for pointer in
            ["/status", "/metadata/annotations/muster.dev~1started-with", "/spec/containers/0/name"]
        {
            assert_eq!(slim.pointer(pointer), job.pointer(pointer));
        }
    }

    #[test]
    fn an_edited_copy_gets_its_bulk_back_in_place() {
        let edited = |mut object: Value| {
            crate::kinds::list(&mut object["spec"]["containers"][0], &[], "env")
                .push(json!({"name": "LAST"}));
            object
        };
        assert_eq!(restored(&edited(slim(&job())), &job()), Some(edited(job())));
    }

    #[test]
    fn a_piece_that_has_changed_since_is_not_found() {
        let mut changed = job();
        changed["spec"]["containers"][0]["env"][5]["value"] = json!("other");
        assert_eq!(restored(&slim(&job()), &changed), None);
    }

    #[test]
    fn a_text_that_looks_like_a_reference_is_text() {
        let forged = json!([format!("muster-bulk-{:032x} 9 00 /api/v1/namespaces/other/secrets/a", 0)]);
        assert_eq!(parts(&forged.to_string()).len(), 1);
    }
}
