//! What a watch follows and what it delivers, as values. `cluster::watch` runs one.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use super::write::Kind;
use crate::model::Name;

#[derive(Clone, Debug)]
pub struct Source {
    pub kind: Kind,
    /// Empty for all.
    pub namespace: String,
    pub labels: Option<String>,
    pub fields: Option<String>,
    pub metadata_only: bool,
    /// While no CRD defines the kind, the watch is live and has no objects.
    pub optional: bool,
    /// Large objects come with references in place of their bulk.
    pub without_bulk: bool,
    /// A long list may come from the API server's cache, which is quicker and can be a moment behind.
    pub may_lag: bool,
}

impl Source {
    pub fn all(kind: Kind) -> Self {
        Self {
            kind,
            namespace: String::new(),
            labels: None,
            fields: None,
            metadata_only: false,
            optional: false,
            without_bulk: false,
            may_lag: false,
        }
    }

    /// The metadata of the objects that have this label.
    pub fn labelled(kind: Kind, label: &str) -> Self {
        Self { labels: Some(label.into()), metadata_only: true, ..Self::all(kind) }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Identity {
    pub namespace: Name,
    pub name: Name,
    pub uid: Name,
    pub resource_version: String,
}

#[derive(Debug)]
pub enum Change<T> {
    Set(Identity, T),
    Gone(Identity),
}

impl<T> Change<T> {
    pub fn map<U>(self, reduce: impl FnOnce(T) -> U) -> Change<U> {
        match self {
            Self::Set(identity, object) => Change::Set(identity, reduce(object)),
            Self::Gone(identity) => Change::Gone(identity),
        }
    }

    pub fn split(self) -> (Identity, Option<T>) {
        match self {
            Self::Set(identity, object) => (identity, Some(object)),
            Self::Gone(identity) => (identity, None),
        }
    }
}

#[derive(Debug)]
pub enum Health {
    /// Everything up to now has been delivered, and the watch is open. It is said again at each renewal.
    Live,
    /// What was delivered may be out of date. The HTTP status is 0 if there was none.
    Down { status: u16, message: String },
}

#[derive(Debug)]
pub enum News<C> {
    Change(C),
    Health(Health),
    /// Only the version has moved.
    Progress,
}

#[derive(Debug)]
pub struct Update<C> {
    /// The number that the caller gave the watch.
    pub watch: usize,
    /// Every change up to this resource version has now been delivered. Zero during a list.
    pub version: u64,
    pub news: News<C>,
}

/// Drops the bulk of an object's metadata, which muster never reads or writes back.
pub fn drop_bookkeeping(meta: &mut ObjectMeta) {
    meta.managed_fields = None;
    if let Some(annotations) = &mut meta.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
}

/// A resource version as a number. They are ordered within one kind.
pub fn version_number(version: &str) -> u64 {
    version.parse().unwrap_or(0)
}

/// Reduces a change, with the object's JSON, to what the receiver keeps.
pub type Decode<C> = fn(Change<&str>) -> serde_json::Result<C>;

impl Change<&str> {
    pub fn parse<T: serde::de::DeserializeOwned>(self) -> serde_json::Result<Change<T>> {
        Ok(match self {
            Self::Set(identity, json) => Change::Set(identity, serde_json::from_str(json)?),
            Self::Gone(identity) => Change::Gone(identity),
        })
    }
}
