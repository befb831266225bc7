//! `muster run --local`: installing the CRDs and registering the webhooks by URL.
//!
//! A registration has one URL, and the certificate to trust there. Of several local replicas the
//! newest holds it, and the others wait to take it over when that one dies.

use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail};
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{ValidatingWebhookConfiguration, WebhookClientConfig};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::certificates::Identity;
use super::https::{HANDSHAKE_TIMEOUT, Server};
use super::visibility::registration;
use super::{Context, webhooks};
use crate::cluster::install;
use crate::model::Span;

/// The key never leaves this process, so the certificate may last as long as the process might.
const CERTIFICATE_LIFETIME: Span = Span::days(3650);
/// How long the API server may take to notice a registration.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_secs(1);

/// Returns this replica's certificate.
pub async fn start(
    context: Arc<Context>,
    server: &Server,
    address: SocketAddr,
    url: Option<String>,
    take_over: bool,
) -> Result<ByteString> {
    let client = &context.client;
    let url = own_url(url.as_deref(), address)?;
    let identity = Identity::lasting(
        CERTIFICATE_LIFETIME,
        &[webhooks::host_and_port(&url)?.0, registration::local_host()],
        SystemTime::now().into(),
    )?;
    server.serve_as(&identity)?;
    let certificate = ByteString(identity.certificate.into_bytes());
    let own =
        WebhookClientConfig { url: Some(url.clone()), ca_bundle: Some(certificate.clone()), service: None };

    if let Ok(cluster) = kube::Config::infer().await {
        tracing::info!("about to install CRDs and webhooks in the cluster at {}", cluster.cluster_url);
    }
    if !take_over {
        refuse_to_trespass(&context).await?;
    }
    if let Some(cause) = try_out(client, &own).await? {
        let port = address.port();
        bail!(
            "the API server cannot reach muster's webhooks at {url}, so the registration was undone and nothing \
             else was changed. If the API server runs in a container or a VM, give --webhook-url an address of \
             this machine that it can reach, such as https://host.minikube.internal:{port} for Minikube or \
             https://host.docker.internal:{port} for kind, and listen there with --webhook-bind-address :{port}. \
             The cause: {cause:#}"
        );
    }
    register(&context, &own).await?;
    install::wait_until_served(client).await?;
    probe(client, webhooks::NAME).await?;
    tracing::info!("the API server reaches the webhooks at {url}");
    tokio::spawn(stand_by(context, own));
    Ok(certificate)
}

/// A URL that was given without a port takes the listener's.
fn own_url(given: Option<&str>, mut address: SocketAddr) -> Result<String> {
    let Some(given) = given else {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        return Ok(format!("https://{address}"));
    };
    let uri = given.trim().parse::<http::Uri>().ok();
    let usable =
        uri.filter(|uri| matches!(uri.scheme_str(), None | Some("https")) && matches!(uri.path(), "" | "/"));
    match usable.as_ref().and_then(http::Uri::authority) {
        Some(authority) => {
            Ok(format!("https://{}:{}", authority.host(), authority.port_u16().unwrap_or(address.port())))
        }
        None => bail!("--webhook-url: {given:?} is not of the form https://HOST:PORT"),
    }
}

async fn refuse_to_trespass(context: &Context) -> Result<()> {
    let client = &context.client;
    let mut foreign = install::foreign_crds(client).await?;
    foreign.retain(|name| is_needed(context, name));
    if !foreign.is_empty() {
        bail!(
            "this cluster has CRDs that muster did not install: {}. Stop the controllers that own them, then pass \
             --take-over-crds to replace the definitions and keep their objects",
            foreign.join(", ")
        );
    }
    let registered = webhooks::registered(client).await?.unwrap_or_default();
    if let (Some(service), Some(_)) = (registered.service, registered.ca_bundle) {
        bail!(
            "muster already runs inside this cluster, in the namespace {}. Stop it, then pass --take-over-crds",
            service.namespace
        );
    }
    Ok(())
}

/// Whether muster needs its own definition of a CRD. A training operator that stays keeps its own.
fn is_needed(context: &Context, crd: &str) -> bool {
    context.config.pytorch.reconciler || crd != "pytorchjobs.kubeflow.org"
}

/// Registers a webhook that matches nothing but a probe, sees the probe arrive, and removes it again.
/// Returns why the probe did not arrive, if it did not.
async fn try_out(client: &Client, own: &WebhookClientConfig) -> Result<Option<anyhow::Error>> {
    let name = format!("muster-probe-{:08x}", fastrand::u32(..));
    let trial = ValidatingWebhookConfiguration {
        metadata: ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() },
        webhooks: Some(vec![webhooks::probe(own, &name)]),
    };
    install::put(client, &trial, "webhooks").await?;
    let outcome = probe(client, &name).await;
    Api::<ValidatingWebhookConfiguration>::all(client.clone())
        .delete(&name, &DeleteParams::default())
        .await?;
    Ok(outcome.err())
}

/// Has the API server call the probe webhook of that name, by the dry run of a Namespace.
async fn probe(client: &Client, name: &str) -> Result<()> {
    /// An earlier registration may answer for a moment, so one failed call proves nothing.
    const FAILING_FOR: Duration = Duration::from_secs(3);
    let labels = Some([(webhooks::PROBE_LABEL.to_owned(), name.to_owned())].into());
    let metadata =
        ObjectMeta { generate_name: Some("muster-probe-".into()), labels, ..ObjectMeta::default() };
    let namespace = Namespace { metadata, ..Namespace::default() };
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let mut deadline = Instant::now() + PATIENCE;
    loop {
        let error = match Api::all(client.clone()).create(&dry_run, &namespace).await {
            Err(kube::Error::Api(status)) if status.message.contains(webhooks::PROBE_ANSWER) => return Ok(()),
            Ok(_) => anyhow!("the API server does not call admission webhooks"),
            Err(error) => {
                deadline = deadline.min(Instant::now() + FAILING_FOR);
                if let kube::Error::Api(status) = error { anyhow!(status.message) } else { error.into() }
            }
        };
        if Instant::now() > deadline {
            return Err(error);
        }
        sleep(Duration::from_millis(20)).await;
    }
}

/// The probe's configuration goes last, so that its answer vouches for the rest.
async fn register(context: &Context, own: &WebhookClientConfig) -> Result<()> {
    let (mutating, mut validating) = webhooks::configurations(own, &context.config, &context.username);
    validating.webhooks.get_or_insert_default().push(webhooks::probe(own, webhooks::NAME));
    let mut spared = install::foreign_crds(&context.client).await?;
    spared.retain(|name| !is_needed(context, name));
    install::install_crds(&context.client, own, &spared).await?;
    install::put(&context.client, &mutating, "webhooks").await?;
    install::put(&context.client, &validating, "webhooks").await
}

/// Follows the registration, and takes it back whenever the replica that holds it is gone.
async fn stand_by(context: Arc<Context>, own: WebhookClientConfig) {
    let only_ours =
        watcher::Config::default().timeout(30).fields(&format!("metadata.name={}", webhooks::NAME));
    let api = Api::<ValidatingWebhookConfiguration>::all(context.client.clone());
    let mut changes = pin!(watcher(api, only_ours).default_backoff().applied_objects());
    let mut holder: Option<String> = None;
    loop {
        let outlive = async {
            match &holder {
                Some(url) => outlive(&context, &own, url).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Some(change) = changes.next() => if let Ok(configuration) = change {
                let other = webhooks::target(configuration).filter(|to| to.ca_bundle != own.ca_bundle);
                // The watch may show this replica's registration before the reply does.
                if other.is_none() && holder.is_some() {
                    context.took_over.notify_one();
                }
                holder = other.and_then(|to| to.url);
            },
            () = outlive => holder = None,
        }
    }
}

/// Returns once the replica at `url` has died and this one is registered in its place.
async fn outlive(context: &Context, own: &WebhookClientConfig, url: &str) {
    loop {
        while stays_connected(url).await {}
        // The API server may reach an address that this machine cannot, so it has the last word.
        if timeout(PAUSE, probe(&context.client, webhooks::NAME)).await.is_ok_and(|reached| reached.is_ok()) {
            sleep(PAUSE * 5).await;
            continue;
        }
        match register(context, own).await {
            Ok(()) => {
                context.took_over.notify_one();
                return tracing::info!("took over the webhooks from {url}, which no longer answers");
            }
            Err(error) => tracing::warn!("cannot take over the webhooks from {url}: {error:#}"),
        }
        sleep(PAUSE).await;
    }
}

/// Holds a silent connection. A healthy replica ends it after `HANDSHAKE_TIMEOUT`; a dying one ends
/// it early, and a frozen one never does.
async fn stays_connected(url: &str) -> bool {
    let started = Instant::now();
    let hold = async {
        let mut stream = TcpStream::connect(webhooks::host_and_port(url).ok()?).await.ok()?;
        stream.read(&mut [0]).await.ok()
    };
    timeout(HANDSHAKE_TIMEOUT + PAUSE * 2, hold).await.is_ok()
        && started.elapsed() > HANDSHAKE_TIMEOUT - PAUSE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_url_is_loopback_unless_one_is_given() {
        let url = |given| own_url(given, "0.0.0.0:9443".parse().unwrap()).ok();
        assert_eq!(url(None).unwrap(), "https://127.0.0.1:9443");
        assert_eq!(url(Some("https://laptop:1/")).unwrap(), "https://laptop:1");
        assert_eq!(url(Some("laptop")).unwrap(), "https://laptop:9443");
        for wrong in ["http://laptop:1", "https://laptop/hooks", "", "a b"] {
            assert_eq!(url(Some(wrong)), None, "{wrong}");
        }
    }
}
