//! The benchmark's client. It counts its own writes, so that they can be told from the controller's.

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config};
use serde_json::Value;

use crate::writes::Writes;

/// How many objects are created at a time.
const IN_FLIGHT: usize = 8;

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    own: Arc<Mutex<Writes>>,
}

impl Cluster {
    pub async fn connect(path: &Path) -> Result<Self> {
        let file = Kubeconfig::read_from(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        // A silent retry would count as one of the controller's writes.
        config.default_retry = false;
        Ok(Self { client: config.try_into()?, own: Arc::default() })
    }

    pub fn own_writes(&self) -> Writes {
        self.own.lock().expect("no holder panics").clone()
    }

    /// `resource` is as the API server's metrics name it, such as `pods/status`.
    pub async fn write(&self, verb: &str, resource: &str, path: &str, body: &Value) -> kube::Result<()> {
        self.own.lock().expect("no holder panics").add(verb, resource, 1);
        let format = if verb == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(verb).uri(format!("{path}?fieldManager=muster-bench"));
        let request = request.header("content-type", format).body(body.to_string().into_bytes());
        self.client.request_text(request.map_err(kube::Error::HttpError)?).await.map(drop)
    }

    pub async fn create(&self, object: &Value) -> Result<()> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let (version, kind) = text("/apiVersion").zip(text("/kind")).context("the object has no type")?;
        let plural = resource(version, kind).plural;
        let root = if version.contains('/') { "apis" } else { "api" };
        let scope = text("/metadata/namespace").map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        let created =
            self.write("POST", &plural, &format!("/{root}/{version}{scope}/{plural}"), object).await;
        created
            .with_context(|| format!("cannot create {kind} {}", text("/metadata/name").unwrap_or_default()))
    }

    pub async fn create_all(&self, objects: impl Iterator<Item = Value>) -> Result<()> {
        let create = |object| async move { self.create(&object).await };
        stream::iter(objects).map(Ok).try_for_each_concurrent(IN_FLIGHT, create).await
    }

    /// Every version of the objects of one kind, in one namespace or in all.
    pub fn watch(
        &self,
        version: &str,
        kind: &str,
        namespace: Option<&str>,
        labels: &str,
    ) -> impl Stream<Item = Result<DynamicObject>> + Unpin + use<> {
        let (client, resource) = (self.client.clone(), resource(version, kind));
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        // After a quiet spell the watch's version is too old, and the watcher lists again.
        let has_expired =
            |error: &_| matches!(error, watcher::Error::WatchError(status) if status.code == 410);
        let objects = watcher(api, watcher::Config::default().labels(labels)).applied_objects();
        objects
            .filter(move |item| std::future::ready(!item.as_ref().is_err_and(has_expired)))
            .err_into()
            .boxed()
    }
}

fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}
