//! Where a kind is served. Built-in and muster's own kinds need no discovery.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::{ApiResource, GroupVersion, Status};
use kube::{Api, Client};

use crate::api::write::Kind;

/// API versions in which every plural follows from the kind's name, and in which muster itself
/// chooses what is namespaced.
const REGULAR: [&str; 3] = ["kueue.x-k8s.io/v1beta2", "workload.codeflare.dev/v1beta2", "kubeflow.org/v1"];

#[derive(Clone)]
pub struct Paths {
    client: Client,
    plurals: Arc<Mutex<HashMap<Kind, String>>>,
}

impl Paths {
    pub fn new(client: Client) -> Self {
        Self { client, plurals: Arc::default() }
    }

    /// The path of the collection, in one namespace or, if that is empty, in all.
    pub async fn collection(&self, kind: &Kind, namespace: &str) -> kube::Result<String> {
        let plural = self.plural(kind).await?;
        let root = if kind.api_version.contains('/') { "apis" } else { "api" };
        let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        Ok(format!("/{root}/{}{scope}/{plural}", kind.api_version))
    }

    pub async fn object(&self, kind: &Kind, namespace: &str, name: &str) -> kube::Result<String> {
        let name = percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC);
        Ok(format!("{}/{name}", self.collection(kind, namespace).await?))
    }

    /// Whether neither Kubernetes nor a CRD serves the kind. A 404 for a custom kind may come from an API
    /// server that is still starting.
    pub async fn is_undefined(&self, kind: &Kind) -> kube::Result<bool> {
        let Some((group, version)) = kind.api_version.split_once('/') else { return Ok(false) };
        let name = match self.plural(kind).await {
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(true),
            plural => format!("{}.{group}", plural?),
        };
        let found = Api::<CustomResourceDefinition>::all(self.client.clone()).get_opt(&name).await?;
        Ok(found.is_none_or(|crd| !crd.spec.versions.iter().any(|it| it.served && it.name == version)))
    }

    async fn plural(&self, kind: &Kind) -> kube::Result<String> {
        let known = || self.plurals.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plural) = known().get(kind) {
            return Ok(plural.clone());
        }
        let plural = self.discover(kind).await?;
        known().insert(kind.clone(), plural.clone());
        Ok(plural)
    }

    async fn discover(&self, kind: &Kind) -> kube::Result<String> {
        let unknown = || {
            let message = format!("the cluster serves no kind {} in {}", kind.name, kind.api_version);
            kube::Error::Api(Status::failure(&message, "NotFound").with_code(404).boxed())
        };
        // A component's apiVersion is a user's text, and it goes into a path.
        let plain = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-'))
        };
        if !kind.api_version.splitn(2, '/').all(plain) || !plain(&kind.name) {
            return Err(unknown());
        }
        let version: GroupVersion = kind.api_version.parse().map_err(|_| unknown())?;
        let gvk = version.with_kind(&kind.name);
        if REGULAR.contains(&kind.api_version.as_str()) {
            return Ok(ApiResource::from_gvk(&gvk).plural);
        }
        match kube::discovery::pinned_kind(&self.client, &gvk).await {
            Ok((resource, _)) => Ok(resource.plural),
            Err(kube::Error::Discovery(_)) => Err(unknown()),
            Err(kube::Error::Api(status)) if status.code == 404 => Err(unknown()),
            Err(error) => Err(error),
        }
    }
}
