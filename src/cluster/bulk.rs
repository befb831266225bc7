//! Keeps the bulk of large jobs out of memory.
//!
//! No decision reads a container's variables and arguments, or a ConfigMap's data, and they can be
//! most of a megabyte. The watches replace each such piece by a reference, which is a JSON string
//! that says where the piece is stored. Lifecycles copy references about like any other value, and
//! the writer puts the pieces back just before it sends a body.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

/// An object up to this size is kept whole, so that starting it costs no read.
const SMALL_OBJECT: usize = 16 << 10;
const SMALL_PIECE: usize = 512;
/// The ends of the names of the variables that muster looks for in a template.
const READ_VARIABLES: [&str; 5] =
    ["RANK\"", "WORLD_SIZE\"", "MASTER_ADDR\"", "MASTER_PORT\"", "MUSTER_ATTEMPT\""];
const MAX_READ_VARIABLES: usize = 32;
const LISTS: [&str; 4] = ["env", "envFrom", "args", "command"];
const MAPS: [&str; 3] = ["data", "binaryData", "stringData"];
/// Long texts under these keys are read, or are copied to the Workload.
const READ_KEYS: [&str; 6] = ["status", "affinity", "nodeSelector", "selectors", "tolerations", "volumes"];
const READ_DOMAINS: [&str; 3] = ["muster.dev/", "codeflare.dev", "kueue.x-k8s.io/"];

/// Opens every reference. It is secret, so that a job cannot name a piece of someone else's.
static OPENING: LazyLock<String> = LazyLock::new(|| {
    let mut secret = [0; 16];
    super::client::crypto().secure_random.fill(&mut secret).expect("the system has a source of randomness");
    format!("\"muster-bulk-{:032x} ", u128::from_le_bytes(secret))
});

/// Copies JSON in one pass. `replace` may give another text for a large value, and is given its key.
/// It is offered every long string, and the lists and maps under `keys`, which are not looked into.
pub fn rewrite(
    json: &RawValue,
    keys: &[&str],
    mut replace: impl FnMut(&str, &RawValue) -> Option<String>,
) -> String {
    fn first(text: &str) -> Option<&RawValue> {
        Deserialize::deserialize(&mut serde_json::Deserializer::from_str(text)).ok()
    }
    let (mut copy, mut rest) = (String::new(), json.get());
    while let Some(at) = rest.find('"')
        && let Some(string) = first(&rest[at..])
    {
        let (mut key, mut value, mut from) = ("", string, at);
        if let Some(tail) =
            rest[at + string.get().len()..].trim_start().strip_prefix(':').map(str::trim_start)
        {
            (key, from) = (string.get().trim_matches('"'), rest.len() - tail.len());
            match (tail.starts_with('"') || keys.contains(&key)).then(|| first(tail)).flatten() {
                Some(whole) => value = whole,
                None => {
                    copy.push_str(&rest[..from]);
                    rest = tail;
                    continue;
                }
            }
        }
        let other = (value.get().len() > SMALL_PIECE).then(|| replace(key, value)).flatten();
        copy.extend([&rest[..from], other.as_deref().unwrap_or(value.get())]);
        rest = &rest[from + value.get().len()..];
    }
    copy + rest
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
    let keys = [&READ_KEYS[..], &LISTS, &MAPS, &["managedFields"]].concat();
    // Each member of an array has its own ConfigMaps and Secrets, and so other names in its references.
    let keeps_references = object.get().contains(&format!("\"{}\"", crate::api::names::ARRAY));
    rewrite(object, &keys, |key, value| match value.get().as_bytes()[0] {
        b'"' => (!READ_DOMAINS.iter().any(|domain| key.contains(domain))).then(|| refer(value.get())),
        b'[' if key == "managedFields" => Some("null".into()),
        // A kind that muster does not know may keep pod templates under any key.
        _ if READ_KEYS.contains(&key) || value.get().contains("\"containers\":") => None,
        b'[' => Some(cut_list(value, keeps_references, refer)),
        _ => Some(refer(value.get())),
    })
}

/// A reference stands for a run of entries, so that others can still be added to the list.
fn cut_list(list: &RawValue, keeps_references: bool, refer: &mut dyn FnMut(&str) -> String) -> String {
    let entries: Vec<&RawValue> = serde_json::from_str(list.get()).unwrap_or_default();
    let is_read = |text: &str| READ_VARIABLES.iter().any(|name| text.contains(name));
    let mut may_keep = if is_read(list.get()) { MAX_READ_VARIABLES } else { 0 };
    let mut kept = Vec::new();
    let mut run = Vec::new();
    for entry in entries.into_iter().map(Some).chain([None]) {
        let stays =
            |text: &str| (may_keep > 0 && is_read(text)) || (keeps_references && text.contains("Ref\""));
        if let Some(entry) = entry.filter(|entry| !stays(entry.get())) {
            run.push(entry.get());
            continue;
        }
        match std::mem::take(&mut run).join(",") {
            text if text.is_empty() => {}
            text if text.len() <= SMALL_PIECE => kept.push(text),
            text => kept.push(refer(&text)),
        }
        kept.extend(entry.map(|entry| rewrite(entry, &[], |_, text| Some(refer(text.get())))));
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
    use serde_json::value::to_raw_value;
    use serde_json::{Value, json};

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
            crate::jobs::list(&mut object["spec"]["containers"][0], &[], "env").push(json!({"name": "LAST"}));
            object
        };
        assert_eq!(restored(&edited(slim(&job())), &job()), Some(edited(job())));
    }

    #[test]
    fn an_array_keeps_its_references_to_other_objects() {
        let (mut job, key) = (job(), json!({"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys"}}}));
        job["spec"]["containers"][0]["env"][5] = key.clone();
        assert!(!slim(&job).to_string().contains("keys"));
        job["metadata"]["annotations"][crate::api::names::ARRAY] = json!("0-9");
        assert_eq!(slim(&job)["spec"]["containers"][0]["env"][5], key);
        assert_eq!(restored(&slim(&job), &job), Some(job));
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
