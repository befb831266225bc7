//! An API server in memory: versions, preconditions, status, finalizers and graceful deletion.
//!
//! It uses nothing of muster's, so that `tests/e2e/api_model.rs` can hold it against the real one.

use std::collections::BTreeMap;
use std::rc::Rc;

use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};
use serde_json::{Value, json};

/// Kind, namespace and name.
pub type Key = (String, String, String);
/// An HTTP status and a message.
pub type Refusal = (u16, String);
/// Admission: may change or refuse an object, given its stored version.
pub type Admit<'a> = &'a dyn Fn(&ApiServer, &mut Value, Option<&Value>) -> Result<(), String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Create,
    DryRun,
    Patch,
    PutStatus,
    PatchStatus,
    Delete,
}

/// One stored change.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub at: DateTime<Utc>,
    pub version: u64,
    pub key: Key,
    pub before: Option<Rc<Value>>,
    pub after: Option<Rc<Value>>,
}

#[derive(Default)]
pub struct ApiServer {
    pub now: DateTime<Utc>,
    /// The latest resource version.
    pub version: u64,
    /// The changes that its owner has yet to take.
    pub changes: Vec<Change>,
    by_kind: BTreeMap<String, BTreeMap<Key, Rc<Value>>>,
}

pub fn key_of(object: &Value) -> Key {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    (text(&object["kind"]), text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

pub fn stamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

pub fn is_finished(pod: &Value) -> bool {
    matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}

fn has_finalizers(object: &Value) -> bool {
    object["metadata"]["finalizers"].as_array().is_some_and(|all| !all.is_empty())
}

fn next_generation(object: &mut Value) {
    let generation = &mut object["metadata"]["generation"];
    *generation = json!(generation.as_i64().unwrap_or(0) + 1);
}

impl ApiServer {
    pub fn get(&self, key: &Key) -> Option<&Rc<Value>> {
        self.by_kind.get(&key.0)?.get(key)
    }

    pub fn list(&self, kind: &str) -> impl Iterator<Item = &Rc<Value>> + use<'_> {
        self.by_kind.get(kind).into_iter().flat_map(BTreeMap::values)
    }

    /// Returns the object as it is now, or as it last was.
    pub fn request(
        &mut self,
        verb: Verb,
        key: &Key,
        body: &Value,
        admit: Admit,
    ) -> Result<Rc<Value>, Refusal> {
        if matches!(verb, Verb::Create | Verb::DryRun) {
            return self.create(key, body.clone(), admit, verb == Verb::DryRun);
        }
        let old = self.get(key).cloned().ok_or_else(|| (404, "not found".to_owned()))?;
        let expected = if verb == Verb::Delete { &body["preconditions"] } else { &body["metadata"] };
        let differs = |field: &str| {
            expected[field].as_str().is_some_and(|it| !it.is_empty() && old["metadata"][field] != it)
        };
        if differs("resourceVersion") || (differs("uid") && matches!(verb, Verb::Delete | Verb::PutStatus)) {
            return Err((409, "the object has been modified".into()));
        } else if differs("uid") {
            return Err((422, "metadata.uid: field is immutable".into()));
        } else if verb == Verb::Delete {
            return Ok(self.delete(key, old, body["gracePeriodSeconds"].as_i64()));
        }
        let mut new = Value::clone(&old);
        match verb {
            Verb::PutStatus => new["status"] = body["status"].clone(),
            Verb::PatchStatus => merge_status(&mut new["status"], &body["status"]),
            _ => {
                json_patch::merge(&mut new, body);
                new["metadata"]["uid"] = old["metadata"]["uid"].clone();
                if body.get("status").is_some() {
                    set(&mut new, "status", old["status"].clone());
                }
                admit(self, &mut new, Some(&old)).map_err(|why| (403, why))?;
                if new["spec"] != old["spec"] {
                    next_generation(&mut new);
                }
            }
        }
        let is_due = new["metadata"]["deletionGracePeriodSeconds"] == 0 && !has_finalizers(&new);
        Ok(match new == *old {
            _ if is_due => self.remove(key, old),
            true => old,
            false => self.store(key, new),
        })
    }

    fn create(
        &mut self,
        key: &Key,
        mut object: Value,
        admit: Admit,
        is_dry: bool,
    ) -> Result<Rc<Value>, Refusal> {
        let serial = self.version + 1;
        let generated =
            || format!("{}{serial}", object["metadata"]["generateName"].as_str().unwrap_or_default());
        let key = (key.0.clone(), key.1.clone(), if key.2.is_empty() { generated() } else { key.2.clone() });
        let status = match key.0.as_str() {
            "Pod" => json!({"phase": "Pending"}),
            "Node" => object["status"].clone(),
            _ => Value::Null,
        };
        let namespace = Some(&*key.1).filter(|namespace| !namespace.is_empty());
        object["metadata"]["name"] = key.2.as_str().into();
        set(&mut object["metadata"], "namespace", namespace.into());
        set(&mut object, "status", Value::Null);
        admit(self, &mut object, None).map_err(|why| (403, why))?;
        if self.get(&key).is_some() {
            return Err((409, "already exists".into()));
        }
        let metadata =
            json!({"uid": format!("uid-{serial}"), "generation": 1, "creationTimestamp": stamp(self.now)});
        json_patch::merge(&mut object["metadata"], &metadata);
        set(&mut object, "status", status);
        Ok(if is_dry { Rc::new(object) } else { self.store(&key, object) })
    }

    fn delete(&mut self, key: &Key, old: Rc<Value>, asked: Option<i64>) -> Rc<Value> {
        let is_pod = key.0 == "Pod";
        let grace = match is_pod && old["spec"]["nodeName"].is_string() && !is_finished(&old) {
            true => asked.or(old["spec"]["terminationGracePeriodSeconds"].as_i64()).unwrap_or(30),
            false => 0,
        };
        let mut object = old;
        let earlier = object["metadata"]["deletionGracePeriodSeconds"].as_i64();
        let grace = earlier.map_or(grace, |earlier| asked.unwrap_or(earlier).min(earlier));
        if earlier != Some(grace) && (is_pod || has_finalizers(&object)) {
            let mut new = Value::clone(&object);
            new["metadata"]["deletionTimestamp"] = stamp(self.now + TimeDelta::seconds(grace)).into();
            new["metadata"]["deletionGracePeriodSeconds"] = grace.into();
            if earlier.is_none() {
                next_generation(&mut new);
            }
            object = self.store(key, new);
        }
        if grace == 0 && !has_finalizers(&object) { self.remove(key, object) } else { object }
    }

    fn store(&mut self, key: &Key, mut object: Value) -> Rc<Value> {
        object["metadata"]["resourceVersion"] = (self.version + 1).to_string().into();
        let object = Rc::new(object);
        let before = self.by_kind.entry(key.0.clone()).or_default().insert(key.clone(), object.clone());
        self.record(key, before, Some(object.clone()));
        object
    }

    fn remove(&mut self, key: &Key, object: Rc<Value>) -> Rc<Value> {
        let before = self.by_kind.get_mut(&key.0).and_then(|objects| objects.remove(key));
        self.record(key, before, None);
        object
    }

    fn record(&mut self, key: &Key, before: Option<Rc<Value>>, after: Option<Rc<Value>>) {
        self.version += 1;
        self.changes.push(Change { at: self.now, version: self.version, key: key.clone(), before, after });
    }
}

/// Null removes the field.
fn set(object: &mut Value, field: &str, value: Value) {
    match object {
        Value::Object(fields) if value.is_null() => drop(fields.remove(field)),
        _ => object[field] = value,
    }
}

/// A strategic merge, in which conditions are matched by their type.
fn merge_status(status: &mut Value, patch: &Value) {
    if patch["$patch"] == "replace" {
        *status = patch.clone();
        return set(status, "$patch", Value::Null);
    }
    let mut conditions = status["conditions"].as_array().cloned().unwrap_or_default();
    for new in patch["conditions"].as_array().into_iter().flatten() {
        conditions.retain(|old| old["type"] != new["type"]);
        conditions.extend((new["$patch"] != "delete").then(|| new.clone()));
    }
    json_patch::merge(status, patch);
    set(status, "conditions", Some(conditions).filter(|all| !all.is_empty()).into());
}
