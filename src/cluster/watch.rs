//! Lists and watches one kind, for ever.
//!
//! kube's watcher hides three things that the controller needs: whether the watch is connected, how
//! far it has read, and which single object failed to decode. A relist is turned into updates and
//! removals, and a name that returns with a new UID into a removal and an update.
//!
//! A watch is short and is then renewed, because its punctual end is the only proof that a quiet
//! connection works. So a live watch sends an update at least every 15 s.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::time::Duration;

use futures::{AsyncBufReadExt, TryStreamExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::Client;
use kube::api::{ListParams, WatchParams};
use kube::core::Request;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::bulk;
use super::pages::{Listing, Page};
use super::paths::Paths;
use super::pool::SilenceLimit;
use crate::api::watch::{Change, Decode, Health, Identity, News, Source, Update, version_number};
use crate::model::Name;

/// Spread out, so that of many watches one is always about to prove the connections.
const WATCH_SECONDS: RangeInclusive<u32> = 10..=15;
/// How late a watch may end before its connection counts as dead.
const OVERDUE: Duration = Duration::from_secs(6);
const LOOKUP_DEADLINE: Duration = Duration::from_secs(15);
/// A resumed watch sends what it missed at once, so a pause this long means that it has.
const CAUGHT_UP: Duration = Duration::from_millis(500);
/// Of objects.
const LONG_LIST: i64 = 1000;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(3);

pub struct Watch<C> {
    pub client: Client,
    pub paths: Paths,
    pub source: Source,
    pub watch: usize,
    pub decode: Decode<C>,
    pub updates: mpsc::Sender<Update<C>>,
}

#[derive(Deserialize)]
struct Head {
    metadata: Identity,
}

#[derive(Deserialize)]
struct Line<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// The UID last delivered for each namespace and name.
type Known = HashMap<(Name, Name), Name>;

/// How far a watch has come.
#[derive(Default)]
struct Cursor {
    known: Known,
    /// `None` until it has listed.
    version: Option<String>,
    /// It has missed nothing since it listed, or last caught up.
    is_current: bool,
}

impl<C> Watch<C> {
    /// Returns when the receiver is dropped.
    pub async fn run(self) {
        let mut cursor = Cursor::default();
        let mut pause = FIRST_RETRY;
        while !self.updates.is_closed() {
            let began = Instant::now();
            let Err(error) = self.follow(&mut cursor).await else {
                pause = FIRST_RETRY;
                continue;
            };
            if began.elapsed() > LONGEST_RETRY {
                pause = FIRST_RETRY;
            }
            let (status, message) = match error.downcast_ref::<kube::Error>() {
                Some(kube::Error::Api(status)) => (status.code, status.message.clone()),
                _ => (0, error.root_cause().to_string()),
            };
            cursor.is_current = false;
            // 404: the kind has gone. 410: the version has expired. 504: this API server has not reached it.
            if matches!(status, 404 | 410 | 504) {
                cursor.version = None;
            }
            let health = if status == 404 && self.is_undefined().await {
                self.remove_all(cursor.known.clone(), &mut cursor.known).await;
                Health::Live
            } else {
                Health::Down { status, message }
            };
            self.send(0, News::Health(health)).await;
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_RETRY);
        }
    }

    async fn is_undefined(&self) -> bool {
        self.source.optional
            && matches!(
                timeout(LOOKUP_DEADLINE, self.paths.is_undefined(&self.source.kind)).await,
                Ok(Ok(true))
            )
    }

    /// Succeeds if the watch lasted its time.
    async fn follow(&self, cursor: &mut Cursor) -> anyhow::Result<()> {
        let path = self.paths.collection(&self.source.kind, &self.source.namespace);
        let collection = Request::new(timeout(LOOKUP_DEADLINE, path).await??);
        let (version, present) = match &mut cursor.version {
            Some(version) if cursor.is_current => (version, 0),
            Some(version) => {
                let present = self.peek(&collection).await?.resource_version;
                (version, version_number(&present.unwrap_or_default()))
            }
            unlisted => (unlisted.insert(self.list(&collection, &mut cursor.known).await?), 0),
        };
        let (seconds, began) = (fastrand::u32(WATCH_SECONDS), Instant::now());
        cursor.is_current = self.watch(&collection, &mut cursor.known, version, present, seconds).await?;
        anyhow::ensure!(began.elapsed().as_secs() + 1 >= seconds.into(), "the watch ended early");
        Ok(())
    }

    /// The version and length that a list would have now.
    async fn peek(&self, collection: &Request) -> anyhow::Result<ListMeta> {
        let field_selector = self.source.fields.clone();
        let params = ListParams { field_selector, limit: Some(1), ..ListParams::default() };
        let mut page = Page::default();
        let text = self.client.request_text(collection.list_metadata(&params)?);
        page.push(timeout(LOOKUP_DEADLINE, text).await??.as_bytes());
        Ok(page.finish()?)
    }

    async fn list(&self, collection: &Request, known: &mut Known) -> anyhow::Result<String> {
        let (label_selector, field_selector) = (self.source.labels.clone(), self.source.fields.clone());
        let mut params = ListParams { label_selector, field_selector, ..ListParams::default() };
        if self.source.may_lag && self.peek(collection).await?.remaining_item_count > Some(LONG_LIST) {
            params = params.match_any();
        }
        let mut listing = Listing::new(&self.client, collection.clone(), params, self.source.metadata_only);
        let mut unseen = known.clone();
        while let Some(item) = listing.next().await? {
            let object: &RawValue = serde_json::from_slice(&item)?;
            let Head { metadata: identity } = serde_json::from_str(object.get())?;
            unseen.remove(&(identity.namespace.clone(), identity.name.clone()));
            self.set(known, identity, object, 0).await?;
        }
        self.remove_all(unseen, known).await;
        Ok(listing.version.unwrap_or_default())
    }

    /// It is live only once it has caught up with the `present` version. Says whether it has.
    async fn watch(
        &self,
        collection: &Request,
        known: &mut Known,
        version: &mut String,
        present: u64,
        seconds: u32,
    ) -> anyhow::Result<bool> {
        let params = WatchParams {
            label_selector: self.source.labels.clone(),
            field_selector: self.source.fields.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let mut request = match self.source.metadata_only {
            true => collection.watch_metadata(&params, version)?,
            false => collection.watch(&params, version)?,
        };
        request.extensions_mut().insert(SilenceLimit(Duration::from_secs(seconds.into()) + OVERDUE));
        let mut lines = pin!(self.client.request_stream(request).await?.lines());
        let mut is_live = false;
        loop {
            let is_behind = !is_live && version_number(version) < present;
            let missed = if is_behind { timeout(CAUGHT_UP, lines.try_next()).await.ok() } else { None };
            if missed.is_none() && !std::mem::replace(&mut is_live, true) {
                self.send(version_number(version), News::Health(Health::Live)).await;
            }
            let next = match missed {
                Some(next) => next,
                None => lines.try_next().await,
            };
            let Some(text) = next? else { return Ok(is_live) };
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
                _ => self.set(known, identity, line.object, reached).await?,
            }
        }
    }

    async fn set(
        &self,
        known: &mut Known,
        identity: Identity,
        object: &RawValue,
        version: u64,
    ) -> kube::Result<()> {
        let mut slim = None;
        if self.source.without_bulk && bulk::is_large(object) {
            let path = self.paths.object(&self.source.kind, &identity.namespace, &identity.name).await?;
            slim = Some(bulk::cut(object, &path));
        }
        let previous =
            known.insert((identity.namespace.clone(), identity.name.clone()), identity.uid.clone());
        if let Some(uid) = previous.filter(|uid| *uid != identity.uid) {
            self.deliver(Change::Gone(Identity { uid, ..identity.clone() }), 0).await;
        }
        self.deliver(Change::Set(identity, slim.as_deref().unwrap_or(object.get())), version).await;
        Ok(())
    }

    async fn deliver(&self, change: Change<&str>, version: u64) {
        let (Change::Set(identity, _) | Change::Gone(identity)) = &change;
        let (kind, namespace, name) =
            (&self.source.kind.name, identity.namespace.clone(), identity.name.clone());
        let news = (self.decode)(change).map(News::Change).unwrap_or_else(|error| {
            tracing::error!(kind, %namespace, %name, %error, "cannot read an object; its last readable version stands");
            News::Progress
        });
        self.send(version, news).await;
    }

    async fn remove_all(&self, gone: Known, known: &mut Known) {
        for ((namespace, name), uid) in gone {
            self.remove(known, Identity { namespace, name, uid, ..Identity::default() }, 0).await;
        }
    }

    async fn remove(&self, known: &mut Known, identity: Identity, version: u64) {
        known.remove(&(identity.namespace.clone(), identity.name.clone()));
        self.deliver(Change::Gone(identity), version).await;
    }

    async fn send(&self, version: u64, news: News<C>) {
        // `run` notices a closed channel.
        let _ = self.updates.send(Update { watch: self.watch, version, news }).await;
    }
}
