//! Upkeep inside a cluster, where the manifests have installed the CRDs and the webhook
//! configurations. Every replica rotates the shared certificates, publishes them, and keeps the
//! webhooks' rules and selectors in step with its settings.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, bail};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;
use kube::api::entry::CommitError;

use super::certificates::{BUNDLE_KEY, Ring};
use super::https::Server;
use super::{Context, webhooks};
use crate::cluster::install;

const SECRET: &str = "muster-webhook-cert";
/// A timer and not a watch: during an upgrade, replicas with different settings would otherwise
/// undo each other's writes as fast as they could.
const INTERVAL: Duration = Duration::from_secs(20);

pub async fn start(context: Arc<Context>, server: Arc<Server>, namespace: String) -> Result<()> {
    tend(&context, &server, &namespace).await?;
    install::wait_until_served(&context.client).await?;
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let tended = tokio::time::timeout(2 * INTERVAL, tend(&context, &server, &namespace)).await;
            if let Err(error) = tended.context("the API server did not answer").flatten() {
                tracing::warn!("cannot keep the webhooks' registration current: {error:#}");
            }
        }
    });
    Ok(())
}

async fn tend(context: &Context, server: &Server, namespace: &str) -> Result<()> {
    // The manifests say how the API server reaches muster, and that is left as they have it.
    let mut target = webhooks::registered(&context.client).await?.context(
        "the ValidatingWebhookConfiguration `muster` is missing: apply muster's manifests, \
         or use `muster run --local` outside a cluster",
    )?;
    let ring = load_ring(&Api::namespaced(context.client.clone(), namespace), &hosts(&target)?).await?;
    server.serve_as(&ring.current).with_context(|| format!("the Secret {SECRET} is damaged; delete it"))?;
    target.ca_bundle = Some(ByteString(ring.bundle().into_bytes()));
    install::point_conversion(&context.client, &target).await?;
    let (mutating, validating) = webhooks::configurations(&target, &context.config, &context.username);
    install::put(&context.client, &mutating, "webhooks").await?;
    install::put(&context.client, &validating, "webhooks").await
}

fn hosts(target: &WebhookClientConfig) -> Result<Vec<String>> {
    Ok(vec![match &target.service {
        Some(service) => format!("{}.{}.svc", service.name, service.namespace),
        None => webhooks::host_and_port(target.url.as_deref().unwrap_or_default())?.0,
    }])
}

/// Writes are conditional, so of two replicas that race, the loser takes the winner's ring.
async fn load_ring(secrets: &Api<Secret>, hosts: &[String]) -> Result<Ring> {
    const TRIES: usize = 5;
    let params = PostParams { field_manager: Some(install::MANAGER.into()), ..PostParams::default() };
    for _ in 0..TRIES {
        let entry =
            secrets.entry(SECRET).await.with_context(|| format!("cannot read the Secret {SECRET}"))?;
        let data = entry.get().and_then(|secret| secret.data.as_ref());
        let stored = data.and_then(Ring::from_data);
        let ring = Ring::at(stored.as_ref(), hosts, SystemTime::now().into())?;
        let is_new = stored.as_ref() != Some(&ring);
        if !is_new && data.is_some_and(|data| data.contains_key(BUNDLE_KEY)) {
            return Ok(ring);
        }
        let mut secret = entry.or_insert(Secret::default);
        secret.get_mut().data = Some(ring.to_data());
        match secret.commit(&params).await {
            Ok(()) => {
                if is_new {
                    tracing::info!("issued a new webhook certificate");
                }
                return Ok(ring);
            }
            Err(CommitError::Save(kube::Error::Api(status))) if status.code == 409 => {}
            Err(error) => return Err(error).with_context(|| format!("cannot write the Secret {SECRET}")),
        }
    }
    bail!("something else keeps changing the Secret {SECRET}")
}
