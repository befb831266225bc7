//! Sends writes, each with a deadline and only while this replica leads, and says how each ended.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Client;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::bulk::{self, Reference};
use super::lease::Leadership;
use super::paths::Paths;
use super::throttle::Throttle;
use crate::api::watch::version_number;
use crate::api::write::{Outcome, Target, Verb, Write};

/// Admission webhooks may take 30 s, and the API server gives up after 34.
const WRITE_DEADLINE: Duration = Duration::from_secs(36);
/// Of a read.
const DEADLINE: Duration = Duration::from_secs(10);
/// How many jobs' bulk is kept, so that a gang's pods cost one read.
const BULK_KEPT: usize = 8;
const JSON: &str = "application/json";
/// Objects are learnt from watches alone, so the API server need not send one back.
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

#[derive(Clone)]
pub struct Writer {
    pub client: Client,
    pub paths: Paths,
    /// For the cluster whose objects have the bulk.
    home: Client,
    field_manager: &'static str,
    leadership: Leadership,
    throttle: Arc<Throttle>,
    /// The pieces of the objects last read, by digest.
    bulk: Arc<Mutex<VecDeque<HashMap<String, String>>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    metadata: ReplyMeta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ReplyMeta {
    uid: String,
    resource_version: String,
    owner_references: Vec<OwnerReference>,
}

fn failure(error: kube::Error, verb: Verb) -> Outcome {
    match error {
        kube::Error::Api(status) => Outcome::of_status(status.code, status.message, verb),
        other => Outcome::Unknown(other.to_string()),
    }
}

impl Writer {
    pub fn new(client: Client, leadership: Leadership) -> Self {
        Self {
            paths: Paths::new(client.clone()),
            home: client.clone(),
            field_manager: "muster",
            client,
            leadership,
            throttle: Arc::default(),
            bulk: Arc::default(),
        }
    }

    /// A writer to a worker cluster, whose webhooks must not take it for their own controller.
    pub fn for_worker(&self, client: Client) -> Self {
        let (home, field_manager) = (self.home.clone(), "muster-fleet");
        Self { home, field_manager, ..Self::new(client, self.leadership.clone()) }
    }

    pub fn may_write(&self) -> bool {
        self.leadership.holds()
    }

    pub async fn send(&self, write: &Write) -> Outcome {
        let outcome = match self.request::<Reply>(write, "", METADATA).await {
            Ok(reply) => Outcome::Stored(version_number(&reply.metadata.resource_version)),
            Err(Outcome::Taken { .. }) => Box::pin(self.holder_of(&write.target)).await,
            Err(outcome) => outcome,
        };
        let Target { kind, namespace, name, .. } = &write.target;
        match &outcome {
            Outcome::Refused { message, .. } | Outcome::Unknown(message) => {
                tracing::warn!(verb = ?write.verb, kind = kind.name, namespace, name, "write failed: {message}");
            }
            _ => tracing::debug!(verb = ?write.verb, kind = kind.name, namespace, name, ?outcome, "wrote"),
        }
        outcome
    }

    /// The object as the API server would store it, without its bulk. Nothing is stored.
    pub async fn dry_run(&self, write: &Write) -> Result<Box<RawValue>, Outcome> {
        let object: Box<RawValue> = self.request(write, "&dryRun=All", JSON).await?;
        RawValue::from_string(bulk::cut(&object, "")).map_err(|error| Outcome::Unknown(error.to_string()))
    }

    /// Reads an object that may be large, and returns it without its bulk.
    pub async fn read<T: DeserializeOwned>(&self, target: &Target) -> Result<T, Outcome> {
        /// The size is not known beforehand. With this, 32 reads run at once in a namespace.
        const ASSUMED_BYTES: usize = 256 << 10;
        let read = async || {
            let path = self.path(target).await?;
            let slim = bulk::cut(&self.get::<Box<RawValue>>(&path, JSON).await?, &path);
            serde_json::from_str(&slim).map_err(|error| Outcome::Unknown(error.to_string()))
        };
        self.throttle.run(&target.namespace, ASSUMED_BYTES, read).await
    }

    /// Asks the API server, not a cache. `None` if it does not answer.
    pub async fn exists(&self, target: &Target) -> Option<bool> {
        match self.metadata(target).await {
            Ok(found) => Some(target.uid.is_empty() || found.metadata.uid == target.uid),
            Err(Outcome::Outdated) => Some(false),
            _ => None,
        }
    }

    async fn metadata(&self, target: &Target) -> Result<Reply, Outcome> {
        let read = async || self.get::<Reply>(&self.path(target).await?, METADATA).await;
        self.throttle.run(&target.namespace, 0, read).await
    }

    async fn holder_of(&self, target: &Target) -> Outcome {
        match self.metadata(target).await {
            Ok(reply) => {
                let controller =
                    reply.metadata.owner_references.into_iter().find(|owner| owner.controller == Some(true));
                Outcome::Taken { controller: controller.map(|owner| owner.uid) }
            }
            Err(outcome) => outcome,
        }
    }

    async fn path(&self, target: &Target) -> Result<String, Outcome> {
        let path = self.paths.object(&target.kind, &target.namespace, &target.name);
        within(DEADLINE, Verb::Patch, path).await
    }

    async fn request<T: DeserializeOwned>(
        &self,
        write: &Write,
        options: &str,
        accept: &str,
    ) -> Result<T, Outcome> {
        let (method, tail, content_type) = match write.verb {
            Verb::Create => (Method::POST, "?", JSON),
            Verb::Apply => (Method::PATCH, "?force=true&", "application/apply-patch+yaml"),
            Verb::PutStatus => (Method::PUT, "/status?", JSON),
            Verb::Patch => (Method::PATCH, "?", "application/merge-patch+json"),
            Verb::PatchStatus => (Method::PATCH, "/status?", "application/strategic-merge-patch+json"),
            Verb::Delete => (Method::DELETE, "", JSON),
        };
        let tail = if tail.is_empty() {
            String::new()
        } else {
            format!("{tail}fieldManager={}", self.field_manager)
        };
        let (Target { kind, namespace, .. }, text) = (&write.target, write.text());
        let parts = bulk::parts(&text);
        let bytes =
            parts.iter().map(|(plain, piece)| plain.len() + piece.as_ref().map_or(0, |it| it.bytes)).sum();
        let send = async || {
            let path = match write.verb {
                Verb::Create => within(DEADLINE, write.verb, self.paths.collection(kind, namespace)).await?,
                _ => self.path(&write.target).await?,
            };
            let mut body = String::with_capacity(bytes);
            for (plain, reference) in &parts {
                body.push_str(plain);
                if let Some(reference) = reference {
                    self.restore(reference, &mut body).await?;
                }
            }
            self.while_leading(
                write.verb,
                self.call(method, path + &tail + options, content_type, accept, body),
            )
            .await
        };
        self.throttle.run(namespace, bytes, send).await
    }

    /// Appends a piece of bulk. If its object no longer has it, the decision is outdated.
    async fn restore(&self, reference: &Reference<'_>, body: &mut String) -> Result<(), Outcome> {
        let mut kept = self.bulk.lock().await;
        if !kept.iter().any(|pieces| pieces.contains_key(reference.digest)) {
            let home = Self { client: self.home.clone(), ..self.clone() };
            let object: Box<RawValue> = home.get(reference.path, JSON).await?;
            kept.truncate(BULK_KEPT - 1);
            kept.push_front(bulk::pieces(&object));
        }
        body.push_str(kept.iter().find_map(|pieces| pieces.get(reference.digest)).ok_or(Outcome::Outdated)?);
        Ok(())
    }

    /// A write may take as long as its webhooks do, provided that the lease is renewed meanwhile.
    async fn while_leading<T>(
        &self,
        verb: Verb,
        write: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Outcome> {
        if self.may_write() {
            tokio::select! {
                ended = within(WRITE_DEADLINE, verb, write) => return ended,
                () = self.leadership.runs_out() => {}
            }
        }
        Err(Outcome::Unknown("this replica no longer leads".into()))
    }

    async fn get<T: DeserializeOwned>(&self, path: &str, accept: &str) -> Result<T, Outcome> {
        let read = self.call(Method::GET, path.to_owned(), JSON, accept, String::new());
        within(DEADLINE, Verb::Patch, read).await.map_err(|outcome| match outcome {
            // It says nothing of the write for which it was read.
            Outcome::Refused { message, .. } => Outcome::Unknown(message),
            other => other,
        })
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: String,
        content_type: &str,
        accept: &str,
        body: String,
    ) -> kube::Result<T> {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(http::header::CONTENT_TYPE, content_type)
            .header(http::header::ACCEPT, accept)
            .body(body.into_bytes())
            .map_err(kube::Error::HttpError)?;
        self.client.request(request).await
    }
}

async fn within<T>(
    deadline: Duration,
    verb: Verb,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Outcome> {
    match timeout(deadline, request).await {
        Ok(ended) => ended.map_err(|error| failure(error, verb)),
        Err(_) => Err(Outcome::Unknown("no reply in time".into())),
    }
}
