//! Lists and watches one kind, for ever.
//!
//! kube's watcher hides three things that the controller needs: whether the watch is connected, how
//! far it has read, and which single object failed to decode. A relist is turned into updates and
//! removals, and a name that returns with a new UID into a removal and an update.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use futures::{AsyncBufReadExt, TryStreamExt};
use kube::Client;
use kube::api::{ListParams, WatchParams};
use kube::core::Request;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::paths::Paths;
use crate::api::write::Kind;
use crate::model::Name;

/// Bounds the memory that a list takes, whatever the size of the cluster.
const PAGE: u32 = 250;
const WATCH_SECONDS: u32 = 290;
/// Ends a watch whose connection has died without a word.
const WATCH_DEADLINE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);
const LIST_DEADLINE: Duration = Duration::from_secs(70);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Source {
    pub kind: Kind,
    /// Empty for all.
    pub namespace: String,
    pub labels: Option<String>,
    pub fields: Option<String>,
    pub metadata_only: bool,
}

impl Source {
    pub fn all(kind: Kind) -> Self {
        Self { kind, namespace: String::new(), labels: None, fields: None, metadata_only: false }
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
    resource_version: String,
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
    /// Everything has been listed and the watch is open.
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
    pub feed: usize,
    /// Every change up to this resource version has now been delivered. Zero during a list.
    pub version: u64,
    pub news: News<C>,
}

/// A resource version as a number. They are ordered within one kind.
pub fn version_number(version: &str) -> u64 {
    version.parse().unwrap_or(0)
}

pub struct Watch<T, C> {
    pub client: Client,
    pub paths: Paths,
    pub source: Source,
    pub feed: usize,
    /// Reduces a change to what the receiver keeps.
    pub reduce: fn(Change<T>) -> C,
    pub updates: mpsc::Sender<Update<C>>,
}

#[derive(Deserialize)]
struct Head {
    metadata: Identity,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct Line<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// The UID last delivered for each namespace and name.
type Known = HashMap<(Name, Name), Name>;

impl<T: DeserializeOwned, C> Watch<T, C> {
    /// Returns when the receiver is dropped.
    pub async fn run(self) {
        let mut known = Known::new();
        let mut version = None;
        let mut pause = FIRST_RETRY;
        while !self.updates.is_closed() {
            let began = tokio::time::Instant::now();
            let ended = self.follow(&mut known, &mut version).await;
            if began.elapsed() > LONGEST_RETRY {
                pause = FIRST_RETRY;
            }
            let (status, message) = match ended {
                Ok(()) => (0, "the watch ended".to_owned()),
                Err(error) => match error.downcast::<kube::Error>() {
                    Ok(kube::Error::Api(status)) => (status.code, status.message),
                    Ok(other) => (0, other.to_string()),
                    Err(other) => (0, other.to_string()),
                },
            };
            // 410: the version has expired. 504: this API server has not reached it.
            if matches!(status, 410 | 504) {
                version = None;
            }
            if began.elapsed() < Duration::from_secs(WATCH_SECONDS.into()) {
                self.send(0, News::Health(Health::Down { status, message })).await;
                sleep(pause).await;
                pause = (pause * 2).min(LONGEST_RETRY);
            }
        }
    }

    async fn follow(&self, known: &mut Known, version: &mut Option<String>) -> anyhow::Result<()> {
        let collection =
            Request::new(self.paths.collection(&self.source.kind, &self.source.namespace).await?);
        let version = match version {
            Some(version) => version,
            None => version.insert(self.list(&collection, known).await?),
        };
        timeout(WATCH_DEADLINE, self.watch(&collection, known, version)).await?
    }

    async fn list(&self, collection: &Request, known: &mut Known) -> anyhow::Result<String> {
        let mut params = ListParams {
            label_selector: self.source.labels.clone(),
            field_selector: self.source.fields.clone(),
            limit: Some(PAGE),
            ..ListParams::default()
        };
        let mut unseen = known.clone();
        loop {
            let request = match self.source.metadata_only {
                true => collection.list_metadata(&params)?,
                false => collection.list(&params)?,
            };
            let text = timeout(LIST_DEADLINE, self.client.request_text(request)).await??;
            let page: Page = serde_json::from_str(&text)?;
            for object in page.items.unwrap_or_default() {
                let Head { metadata: identity } = serde_json::from_str(object.get())?;
                unseen.remove(&(identity.namespace.clone(), identity.name.clone()));
                self.set(known, identity, object, 0).await;
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                for ((namespace, name), uid) in unseen {
                    self.remove(known, Identity { namespace, name, uid, ..Identity::default() }, 0).await;
                }
                return Ok(page.metadata.resource_version.unwrap_or_default());
            }
        }
    }

    async fn watch(
        &self,
        collection: &Request,
        known: &mut Known,
        version: &mut String,
    ) -> anyhow::Result<()> {
        let params = WatchParams {
            label_selector: self.source.labels.clone(),
            field_selector: self.source.fields.clone(),
            timeout: Some(WATCH_SECONDS),
            ..WatchParams::default()
        };
        let request = match self.source.metadata_only {
            true => collection.watch_metadata(&params, version)?,
            false => collection.watch(&params, version)?,
        };
        let mut lines = pin!(self.client.request_stream(request).await?.lines());
        self.send(version_number(version), News::Health(Health::Live)).await;
        while let Some(text) = lines.try_next().await? {
            let line: Line = serde_json::from_str(&text)?;
            if line.r#type == "ERROR" {
                return Err(kube::Error::Api(serde_json::from_str(line.object.get())?).into());
            }
            let Head { metadata: identity } = serde_json::from_str(line.object.get())?;
            version.clone_from(&identity.resource_version);
            let reached = version_number(version);
            match line.r#type {
                "BOOKMARK" => self.send(reached, News::Progress).await,
                "DELETED" => self.remove(known, identity, reached).await,
                _ => self.set(known, identity, line.object, reached).await,
            }
        }
        Ok(())
    }

    async fn set(&self, known: &mut Known, identity: Identity, object: &RawValue, version: u64) {
        let previous =
            known.insert((identity.namespace.clone(), identity.name.clone()), identity.uid.clone());
        if let Some(uid) = previous.filter(|uid| *uid != identity.uid) {
            self.send(0, News::Change((self.reduce)(Change::Gone(Identity { uid, ..identity.clone() }))))
                .await;
        }
        let news = match serde_json::from_str(object.get())
            .map(|object| (self.reduce)(Change::Set(identity.clone(), object)))
        {
            Ok(change) => News::Change(change),
            Err(error) => {
                let (kind, namespace, name) = (&self.source.kind.name, &identity.namespace, &identity.name);
                tracing::error!(kind, %namespace, %name, %error, "cannot read an object; its last readable version stands");
                News::Progress
            }
        };
        self.send(version, news).await;
    }

    async fn remove(&self, known: &mut Known, identity: Identity, version: u64) {
        known.remove(&(identity.namespace.clone(), identity.name.clone()));
        self.send(version, News::Change((self.reduce)(Change::Gone(identity)))).await;
    }

    async fn send(&self, version: u64, news: News<C>) {
        // `run` notices a closed channel.
        let _ = self.updates.send(Update { feed: self.feed, version, news }).await;
    }
}
