//! Changes to a cluster, as values. Lifecycles return them and `cluster::writer` sends them.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    pub api_version: String,
    pub name: String,
}

impl Kind {
    pub fn new(api_version: &str, name: &str) -> Self {
        Self { api_version: api_version.into(), name: name.into() }
    }

    pub fn of<K: Resource<DynamicType = ()>>() -> Self {
        Self::new(&K::api_version(&()), &K::kind(&()))
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn pod() -> Self {
        Self::new("v1", "Pod")
    }

    pub fn of_object(object: &Value) -> Self {
        Self::new(
            object["apiVersion"].as_str().unwrap_or_default(),
            object["kind"].as_str().unwrap_or_default(),
        )
    }
}

/// One object, at the version on which a decision was based.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub kind: Kind,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Empty if the write holds for any version.
    pub version: String,
}

impl Target {
    pub fn new(kind: Kind, meta: &ObjectMeta) -> Self {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        Self {
            kind,
            namespace: text(&meta.namespace),
            name: text(&meta.name),
            uid: text(&meta.uid),
            version: text(&meta.resource_version),
        }
    }

    pub fn of<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        Self::new(Kind::of::<K>(), object.meta())
    }

    pub fn named(kind: Kind, namespace: &str, name: &str, uid: &str) -> Self {
        Self { kind, namespace: namespace.into(), name: name.into(), uid: uid.into(), version: String::new() }
    }

    pub fn any_version(self) -> Self {
        Self { version: String::new(), ..self }
    }

    /// Replaces the status of a custom resource. The API server takes nothing else from the body, so nothing else is sent.
    pub fn put_status(self, status: &impl Serialize) -> Write {
        let mut body = json!({
            "apiVersion": self.kind.api_version,
            "kind": self.kind.name,
            "metadata": {"name": self.name},
            "status": status,
        });
        self.guard(&mut body);
        Write { verb: Verb::PutStatus, body, target: self }
    }

    /// A JSON merge patch.
    pub fn patch(self, mut body: Value) -> Write {
        self.guard(&mut body);
        Write { verb: Verb::Patch, body, target: self }
    }

    /// A strategic merge patch of the status, for built-in kinds.
    pub fn patch_status(self, status: Value) -> Write {
        let mut body = json!({"status": status});
        self.guard(&mut body);
        Write { verb: Verb::PatchStatus, body, target: self }
    }

    pub fn delete(self) -> Write {
        let mut body = json!({"propagationPolicy": "Background", "preconditions": {"uid": self.uid}});
        if !self.version.is_empty() {
            body["preconditions"]["resourceVersion"] = self.version.as_str().into();
        }
        Write { verb: Verb::Delete, body, target: self }
    }

    pub fn force_delete(self) -> Write {
        self.delete_within(0)
    }

    /// It also shortens the grace of a pod that is stopping already.
    pub fn delete_within(self, seconds: i64) -> Write {
        let mut write = self.delete();
        write.body["gracePeriodSeconds"] = seconds.into();
        write
    }

    /// An event about this object.
    pub fn event(&self, warning: bool, reason: &str, message: &str, now: crate::model::Time) -> Write {
        let now = super::time::from_model(now);
        let stem: String = self.name.chars().take(200).collect();
        Write::create(
            if self.namespace.is_empty() { "default" } else { &self.namespace },
            json!({
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"generateName": format!("{}-", stem.trim_end_matches(['.', '-']))},
                "involvedObject": {
                    "apiVersion": self.kind.api_version,
                    "kind": self.kind.name,
                    "namespace": self.namespace,
                    "name": self.name,
                    "uid": self.uid,
                },
                "type": if warning { "Warning" } else { "Normal" },
                "reason": reason,
                "message": message.chars().take(1024).collect::<String>(),
                "source": {"component": "muster"},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }),
        )
    }

    fn guard(&self, body: &mut Value) {
        body["metadata"]["uid"] = self.uid.as_str().into();
        if !self.version.is_empty() {
            body["metadata"]["resourceVersion"] = self.version.as_str().into();
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Create,
    /// Server-side apply.
    Apply,
    PutStatus,
    Patch,
    PatchStatus,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub verb: Verb,
    pub target: Target,
    pub body: Value,
}

impl Write {
    pub fn create(namespace: &str, body: Value) -> Self {
        let name = body["metadata"]["name"].as_str().unwrap_or_default();
        Self { verb: Verb::Create, target: Target::named(Kind::of_object(&body), namespace, name, ""), body }
    }

    /// Turns its body into text, which waits for its turn in a twentieth of the memory.
    pub fn pack(&mut self) {
        self.body = Value::String(self.text().into_owned());
    }

    pub fn text(&self) -> Cow<'_, str> {
        self.body.as_str().map_or_else(|| self.body.to_string().into(), Cow::from)
    }

    pub fn apply(namespace: &str, body: Value) -> Self {
        Self { verb: Verb::Apply, ..Self::create(namespace, body) }
    }
}

/// How a write ended. Silence is not refusal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The version to wait for in the watch, or zero if the reply gave none.
    Stored(u64),
    /// The object has changed or gone since the decision. Its watch will say how.
    Outdated,
    /// A create found the name taken, by an object with this controller.
    Taken {
        controller: Option<String>,
    },
    Refused {
        status: u16,
        message: String,
    },
    /// It may have been stored.
    Unknown(String),
}

impl Outcome {
    /// From the HTTP status of a request that failed.
    pub fn of_status(status: u16, message: String, verb: Verb) -> Self {
        match status {
            409 if verb == Verb::Create => Self::Taken { controller: None },
            404 if verb != Verb::Create => Self::Outdated,
            409 => Self::Outdated,
            408 | 429 | 500.. => Self::Unknown(message),
            _ => Self::Refused { status, message },
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Stored(_) => "stored",
            Self::Outdated | Self::Taken { .. } => "conflict",
            Self::Refused { .. } => "refused",
            Self::Unknown(_) => "unknown",
        }
    }
}

/// The finalizers of `meta` with `finalizer` present or absent, if that is a change.
pub fn finalizers(meta: &ObjectMeta, finalizer: &str, present: bool) -> Option<Vec<String>> {
    let mut all = meta.finalizers.clone().unwrap_or_default();
    if all.iter().any(|name| name == finalizer) == present {
        return None;
    }
    if present {
        all.push(finalizer.into());
    } else {
        all.retain(|name| name != finalizer);
    }
    Some(all)
}

/// The write that adds or removes a finalizer, if one is needed.
pub fn set_finalizer<K: Resource<DynamicType = ()>>(
    object: &K,
    finalizer: &str,
    present: bool,
) -> Option<Write> {
    let all = finalizers(object.meta(), finalizer, present)?;
    Some(Target::of(object).patch(json!({"metadata": {"finalizers": all}})))
}
