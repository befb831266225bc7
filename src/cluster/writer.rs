//! Sends writes, each with a deadline and only while this replica leads, and says how each ended.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Client;
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::lease::Tenure;
use super::paths::Paths;
use super::watch::version_number;
use crate::api::write::{Target, Verb, Write};

/// With the renew deadline, this stays below the lease's duration.
pub const DEADLINE: Duration = Duration::from_secs(4);
/// The client speaks HTTP/1.1, so each request in flight takes a connection.
const CONNECTIONS: usize = 32;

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
    pub fn name(&self) -> &'static str {
        match self {
            Self::Stored(_) => "stored",
            Self::Outdated | Self::Taken { .. } => "conflict",
            Self::Refused { .. } => "refused",
            Self::Unknown(_) => "unknown",
        }
    }
}

#[derive(Clone)]
pub struct Writer {
    pub client: Client,
    pub paths: Paths,
    tenure: Tenure,
    connections: Arc<Semaphore>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    metadata: ReplyMeta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ReplyMeta {
    resource_version: String,
    owner_references: Vec<OwnerReference>,
}

impl Writer {
    pub fn new(client: Client, tenure: Tenure) -> Self {
        Self {
            paths: Paths::new(client.clone()),
            client,
            tenure,
            connections: Arc::new(Semaphore::new(CONNECTIONS)),
        }
    }

    pub fn may_write(&self) -> bool {
        self.tenure.holds()
    }

    pub async fn send(&self, write: &Write) -> Outcome {
        let _connection = self.connections.acquire().await;
        if !self.may_write() {
            return Outcome::Unknown("this replica no longer leads".into());
        }
        let outcome = match timeout(DEADLINE, self.request(write)).await {
            Ok(Ok(reply)) => Outcome::Stored(version_number(&reply.metadata.resource_version)),
            Ok(Err(kube::Error::Api(status))) => match (status.code, write.verb) {
                (409, Verb::Create) => self.holder_of(&write.target).await,
                (404, verb) if verb != Verb::Create => Outcome::Outdated,
                (409, _) => Outcome::Outdated,
                (408 | 429 | 500.., _) => Outcome::Unknown(status.message),
                (code, _) => Outcome::Refused { status: code, message: status.message },
            },
            Ok(Err(error)) => Outcome::Unknown(error.to_string()),
            Err(_) => Outcome::Unknown("no reply in time".into()),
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

    /// Runs a read when a connection is free.
    pub async fn in_turn<F: Future>(&self, read: impl FnOnce() -> F) -> F::Output {
        let _connection = self.connections.acquire().await;
        read().await
    }

    /// Asks the API server, not a cache. `None` if it does not answer.
    pub async fn exists(&self, target: &Target) -> Option<bool> {
        match self.holder_of(target).await {
            Outcome::Taken { .. } => Some(true),
            Outcome::Outdated => Some(false),
            _ => None,
        }
    }

    async fn holder_of(&self, target: &Target) -> Outcome {
        let read =
            async { self.call(Method::GET, self.path(target).await?, "application/json", Vec::new()).await };
        match timeout(DEADLINE, read).await {
            Ok(Ok(reply)) => {
                let controller =
                    reply.metadata.owner_references.into_iter().find(|owner| owner.controller == Some(true));
                Outcome::Taken { controller: controller.map(|owner| owner.uid) }
            }
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => Outcome::Outdated,
            Ok(Err(error)) => Outcome::Unknown(error.to_string()),
            Err(_) => Outcome::Unknown("no reply in time".into()),
        }
    }

    async fn path(&self, target: &Target) -> kube::Result<String> {
        let name = percent_encoding::utf8_percent_encode(&target.name, percent_encoding::NON_ALPHANUMERIC);
        Ok(format!("{}/{name}", self.paths.collection(&target.kind, &target.namespace).await?))
    }

    async fn request(&self, write: &Write) -> kube::Result<Reply> {
        let (method, tail, content_type) = match write.verb {
            Verb::Create => (Method::POST, "?fieldManager=muster", "application/json"),
            Verb::Apply => (Method::PATCH, "?fieldManager=muster&force=true", "application/apply-patch+yaml"),
            Verb::PutStatus => (Method::PUT, "/status?fieldManager=muster", "application/json"),
            Verb::Patch => (Method::PATCH, "?fieldManager=muster", "application/merge-patch+json"),
            Verb::PatchStatus => {
                (Method::PATCH, "/status?fieldManager=muster", "application/strategic-merge-patch+json")
            }
            Verb::Delete => (Method::DELETE, "", "application/json"),
        };
        let path = match write.verb {
            Verb::Create => self.paths.collection(&write.target.kind, &write.target.namespace).await?,
            _ => self.path(&write.target).await?,
        };
        let body = serde_json::to_vec(&write.body).map_err(kube::Error::SerdeError)?;
        self.call(method, path + tail, content_type, body).await
    }

    async fn call(
        &self,
        method: Method,
        path: String,
        content_type: &str,
        body: Vec<u8>,
    ) -> kube::Result<Reply> {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(http::header::CONTENT_TYPE, content_type)
            // Objects are learnt from watches alone, so the API server need not send one back.
            .header(
                http::header::ACCEPT,
                "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json",
            )
            .body(body)
            .map_err(kube::Error::HttpError)?;
        self.client.request(request).await
    }
}
