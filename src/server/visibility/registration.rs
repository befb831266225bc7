//! The two APIServices, which exist only while they work.
//!
//! One that does not answer stalls the deletion of every namespace, so no manifest ships them. muster
//! registers them at the address of its webhooks, and withdraws them if the API server cannot get
//! through, or when the last replica stops. They belong to the webhook configuration, so the garbage
//! collector removes them when muster is uninstalled.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::{GROUP, VERSIONS, Visibility};
use crate::cluster::install::MANAGER;
use crate::server::webhooks;

/// An APIService cannot have a URL, so `--local` gives its host to a Service of type ExternalName.
const LOCAL_SERVICE: (&str, &str) = ("muster-visibility", "kube-system");
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const INTERVAL: Duration = Duration::from_secs(20);
/// Long enough for a new pod to join its Service.
const PATIENCE_IN_CLUSTER: Duration = Duration::from_secs(30);
const PATIENCE_LOCAL: Duration = Duration::from_secs(10);
/// Each further try stalls namespaces for a moment, so they come ever more rarely.
const FIRST_REST: Duration = Duration::from_secs(60);
const LONGEST_REST: Duration = Duration::from_secs(86_400);
const REPLY_DEADLINE: Duration = Duration::from_secs(3);

/// The name that the API server expects in the certificate of a local replica.
pub fn local_host() -> String {
    format!("{}.{}.svc", LOCAL_SERVICE.0, LOCAL_SERVICE.1)
}

/// Keeps the APIServices registered.
pub struct Registration {
    registrar: Arc<Registrar>,
    upkeep: JoinHandle<()>,
    _watchdog: Option<Child>,
}

struct Registrar {
    api: Arc<Visibility>,
    /// The certificate of a local replica, by which it knows what is its own.
    local: Option<ByteString>,
}

impl Registration {
    /// A local replica has made its first try when this returns. `moved` tells of new webhooks.
    pub async fn start(api: Arc<Visibility>, local: Option<ByteString>, moved: Arc<Notify>) -> Result<Self> {
        let watchdog = match &local {
            Some(own) => {
                Some(watchdog(own).await.context("cannot start a process to clean up after this one")?)
            }
            None => None,
        };
        let registrar = Arc::new(Registrar { api, local });
        let (tried, first_try) = tokio::sync::oneshot::channel();
        let upkeep = tokio::spawn(registrar.clone().keep(moved, tried));
        if registrar.local.is_some() {
            let _ = first_try.await;
        }
        Ok(Self { registrar, upkeep, _watchdog: watchdog })
    }

    /// Withdraws the API, unless another replica serves it.
    pub async fn end(self) {
        let Registrar { api, local } = &*self.registrar;
        self.upkeep.abort();
        api.is_closing.store(true, Ordering::Relaxed);
        let leave = async {
            // The API server may try an open connection to this replica first.
            if local.is_none() && answers_within(&api.client, Duration::from_secs(1)).await.is_ok() {
                return Ok(());
            }
            withdraw(&api.client, local.as_ref()).await
        };
        if let Err(error) = timeout(2 * REPLY_DEADLINE, leave).await.context("no answer").flatten() {
            tracing::warn!("cannot withdraw the visibility API: {error:#}");
        }
    }
}

/// Starts a process that withdraws the API when its input ends, which even `kill -9` brings about.
async fn watchdog(own: &ByteString) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("withdraw-visibility").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    // In a group of its own, it outlives a terminal that closes.
    let mut child = command.process_group(0).spawn()?;
    child.stdin.as_mut().context("it has no input")?.write_all(&own.0).await?;
    Ok(child)
}

impl Registrar {
    async fn keep(self: Arc<Self>, moved: Arc<Notify>, tried: tokio::sync::oneshot::Sender<()>) {
        let (mut tried, mut rest, mut said) = (Some(tried), FIRST_REST, String::new());
        loop {
            let tended = timeout(3 * PATIENCE_IN_CLUSTER, self.tend()).await;
            let (pause, news) = match tended.context("the API server did not answer").flatten() {
                Ok(None) => {
                    rest = FIRST_REST;
                    (INTERVAL, String::new())
                }
                Ok(Some(why)) => {
                    let pause = rest;
                    rest = (rest * 4).min(LONGEST_REST);
                    (
                        pause,
                        format!(
                            "withdrew it for {} min, as it does not answer: {why:#}",
                            pause.as_secs() / 60
                        ),
                    )
                }
                Err(error) => (INTERVAL, format!("{error:#}")),
            };
            if !news.is_empty() && news != said {
                tracing::warn!("the visibility API: {news}");
            }
            said = news;
            drop(tried.take());
            let _ = timeout(pause, moved.notified()).await;
        }
    }

    /// Returns why the API had to be withdrawn, if it had.
    async fn tend(&self) -> Result<Option<anyhow::Error>> {
        let client = &self.api.client;
        let Some(route) = self.route().await? else { return Ok(None) };
        ensure!(self.api.front_proxy.is_set_up().await?, "the API server is not set up for aggregated APIs");
        for version in VERSIONS {
            register(client, &route, version).await?;
        }
        let patience = if self.local.is_some() { PATIENCE_LOCAL } else { PATIENCE_IN_CLUSTER };
        let Err(why) = answers_within(client, patience).await else { return Ok(None) };
        withdraw(client, self.local.as_ref()).await?;
        Ok(Some(why))
    }

    /// `None` if muster is being uninstalled, or the webhooks lead to another process.
    async fn route(&self) -> Result<Option<Route>> {
        let found = Api::<ValidatingWebhookConfiguration>::all(self.api.client.clone());
        let Some(found) = found.get_opt(webhooks::NAME).await? else { return Ok(None) };
        let owner = json!(found.owner_ref(&()));
        let target = webhooks::target(found).unwrap_or_default();
        let (service, external_name) = match (target.service, target.url) {
            (Some(to), _) if self.local.is_none() && target.ca_bundle.is_some() => {
                (json!({"name": to.name, "namespace": to.namespace, "port": to.port}), None)
            }
            (_, Some(url)) if self.local.is_some() && target.ca_bundle == self.local => {
                let (host, port) = webhooks::host_and_port(&url)?;
                (json!({"name": LOCAL_SERVICE.0, "namespace": LOCAL_SERVICE.1, "port": port}), Some(host))
            }
            _ => return Ok(None),
        };
        Ok(Some(Route { owner, service, external_name, ca_bundle: target.ca_bundle }))
    }
}

struct Route {
    owner: Value,
    service: Value,
    external_name: Option<String>,
    ca_bundle: Option<ByteString>,
}

async fn register(client: &Client, route: &Route, version: &str) -> Result<()> {
    let (all, name) = (Api::<APIService>::all(client.clone()), format!("{version}.{GROUP}"));
    let metadata =
        |name: &str| json!({"name": name, "labels": {MANAGED_BY: MANAGER}, "ownerReferences": [route.owner]});
    // Far below the priority of CRDs, so that `kubectl get localqueues` never means this group.
    let spec = json!({
        "group": GROUP, "groupPriorityMinimum": 100, "version": version, "versionPriority": 100,
        "service": route.service, "caBundle": route.ca_bundle,
    });
    match all.get_opt(&name).await? {
        Some(found) if !is_musters(&found) => {
            ensure!(
                outage(&found).is_some(),
                "another server has the APIService {name}, and keeps it while it answers"
            );
            delete(&all, &found).await?;
        }
        Some(found)
            if json!(found.spec) == spec && json!(found.owner_references()) == json!([route.owner]) =>
        {
            return Ok(());
        }
        _ => {}
    }
    // Unlike a create, an apply has the name in its path, so RBAC can limit it to these two.
    let apply = PatchParams::apply(MANAGER).force();
    if let Some(host) = &route.external_name {
        let (name, namespace) = LOCAL_SERVICE;
        let spec = json!({"type": "ExternalName", "externalName": host});
        let service =
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(name), "spec": spec});
        Api::<Service>::namespaced(client.clone(), namespace)
            .patch(name, &apply, &Patch::Apply(service))
            .await?;
    }
    let object = json!({
        "apiVersion": APIService::api_version(&()), "kind": "APIService", "metadata": metadata(&name), "spec": spec,
    });
    all.patch(&name, &apply, &Patch::Apply(object)).await?;
    Ok(())
}

fn is_musters(service: &APIService) -> bool {
    service.labels().get(MANAGED_BY).is_some_and(|manager| manager == MANAGER)
}

/// Why the API server holds an APIService to be unavailable, if it does.
pub fn outage(service: &APIService) -> Option<&str> {
    let conditions = service.status.as_ref()?.conditions.as_ref()?;
    let down = conditions.iter().find(|it| it.type_ == "Available" && it.status == "False")?;
    Some(down.message.as_deref().unwrap_or_default())
}

/// Asks as a client would. The API server's own check of availability does not verify the certificate.
async fn answers_within(client: &Client, patience: Duration) -> Result<()> {
    let answers = async || {
        for version in VERSIONS {
            match client.list_api_group_resources(&format!("{GROUP}/{version}")).await {
                Err(kube::Error::Api(status)) => bail!("{}", status.message),
                answer => answer?,
            };
        }
        Ok(())
    };
    let deadline = Instant::now() + patience;
    loop {
        match timeout(REPLY_DEADLINE, answers()).await.context("no answer").flatten() {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(200)).await,
            outcome => return outcome,
        }
    }
}

/// Deletes muster's APIServices, or with `only` those that trust just that certificate.
pub async fn withdraw(client: &Client, only: Option<&ByteString>) -> Result<()> {
    let all = Api::<APIService>::all(client.clone());
    let is_own = |found: &APIService| {
        let trusted = found.spec.as_ref().and_then(|spec| spec.ca_bundle.as_ref());
        is_musters(found) && (only.is_none() || only == trusted)
    };
    for version in VERSIONS {
        while let Some(found) = all.get_opt(&format!("{version}.{GROUP}")).await?.filter(is_own)
            && found.metadata.deletion_timestamp.is_none()
        {
            delete(&all, &found).await?;
        }
    }
    Ok(())
}

/// Does nothing if it has changed since it was read.
async fn delete(all: &Api<APIService>, found: &APIService) -> kube::Result<()> {
    let unchanged = Preconditions { uid: found.uid(), resource_version: found.resource_version() };
    match all.delete(&found.name_any(), &DeleteParams::default().preconditions(unchanged)).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        outcome => outcome.map(drop),
    }
}
