//! Writing muster's CRDs and webhook configurations into a cluster.
//!
//! Every function here reads first and writes only what differs, so replicas can run them at the
//! same time, and as often as they like.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use k8s_openapi::ClusterResourceScope;
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition,
};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::crds;

/// The field manager of muster's own writes.
pub const MANAGER: &str = "muster";

/// The name that the API server knows this client by.
pub async fn username(client: &Client) -> Result<String> {
    let reviews = Api::<SelfSubjectReview>::all(client.clone());
    let review = reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let status = review.context("cannot ask the API server who muster is")?.status;
    status.and_then(|status| status.user_info?.username).context("the API server gave muster no user name")
}

/// Those of muster's CRDs that something else has installed.
pub async fn foreign_crds(client: &Client) -> Result<Vec<String>> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    let names: Vec<_> = crds::all().iter().map(ResourceExt::name_any).collect();
    let found = try_join_all(names.iter().map(|name| api.get_metadata_opt(name))).await;
    let installed = found.context("cannot read the cluster's CRDs")?.into_iter().flatten();
    Ok(installed
        .filter(|crd| !crd.annotations().contains_key(crds::MARK))
        .map(|crd| crd.name_any())
        .collect())
}

/// Creates or updates every CRD but the `spared`. Conversion goes to the server that `webhook` leads to.
pub async fn install_crds(client: &Client, webhook: &WebhookClientConfig, spared: &[String]) -> Result<()> {
    let install = |mut crd: CustomResourceDefinition| async move {
        crd.spec.conversion = conversion(&crd, webhook).or(crd.spec.conversion);
        put(client, &crd, "spec").await
    };
    let wanted = crds::all().into_iter().filter(|crd| !spared.contains(&crd.name_any()));
    try_join_all(wanted.map(install)).await.map(drop)
}

/// Sends the installed CRDs' conversion to the server that `webhook` leads to, and changes nothing else.
pub async fn point_conversion(client: &Client, webhook: &WebhookClientConfig) -> Result<()> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    for crd in crds::all() {
        let (name, Some(wanted)) = (crd.name_any(), conversion(&crd, webhook)) else { continue };
        let installed = api.get(&name).await.with_context(|| format!("cannot read the CRD {name}"))?;
        if installed.spec.conversion.as_ref() != Some(&wanted) {
            let patch = json!([{"op": "add", "path": "/spec/conversion", "value": wanted}]);
            let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
            let patched = api.patch(&name, &params, &Patch::<()>::Json(serde_json::from_value(patch)?)).await;
            patched.with_context(|| format!("cannot update the CRD {name}"))?;
        }
    }
    Ok(())
}

/// `None` for a kind whose versions need no webhook.
fn conversion(
    crd: &CustomResourceDefinition,
    webhook: &WebhookClientConfig,
) -> Option<CustomResourceConversion> {
    let mut conversion = crd.spec.conversion.clone()?;
    // The two API groups each have their own copy of this type.
    let client_config = serde_json::from_value(json!(at_path(webhook, crds::CONVERSION_PATH))).ok();
    conversion.webhook.as_mut()?.client_config = client_config;
    Some(conversion)
}

/// The same server as `webhook`, at another path.
pub fn at_path(webhook: &WebhookClientConfig, path: &str) -> WebhookClientConfig {
    let mut webhook = webhook.clone();
    if let Some(service) = &mut webhook.service {
        service.path = Some(path.to_owned());
    }
    if let Some(url) = &mut webhook.url {
        let authority = url.trim_start_matches("https://").split('/').next().unwrap_or_default();
        *url = format!("https://{authority}{path}");
    }
    webhook
}

/// A CRD that is not installed is not waited for: it may be optional, and the watches say if it is not.
pub async fn wait_until_served(client: &Client) -> Result<()> {
    const PATIENCE: Duration = Duration::from_secs(60);
    let api = &Api::<CustomResourceDefinition>::all(client.clone());
    let wait = |name: String| async move {
        let deadline = tokio::time::Instant::now() + PATIENCE;
        loop {
            let crd = api.get_opt(&name).await.with_context(|| format!("cannot read the CRD {name}"))?;
            let Some(crd) = crd else { return Ok(()) };
            let conditions = crd.status.and_then(|status| status.conditions).unwrap_or_default();
            if conditions
                .iter()
                .any(|condition| condition.type_ == "Established" && condition.status == "True")
            {
                return Ok(());
            }
            if tokio::time::Instant::now() > deadline {
                let causes: Vec<_> =
                    conditions.into_iter().filter_map(|condition| condition.message).collect();
                bail!("the API server does not serve {name}: {}", causes.join("; "));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    try_join_all(crds::all().iter().map(ResourceExt::name_any).map(wait)).await.map(drop)
}

/// Creates `wanted`, or gives the object of that name its annotations and the whole of one field.
pub async fn put<K>(client: &Client, wanted: &K, field: &str) -> Result<()>
where
    K: Resource<Scope = ClusterResourceScope, DynamicType = ()>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned,
{
    const TRIES: usize = 10;
    let (api, name) = (Api::<K>::all(client.clone()), wanted.name_any());
    let failed = || format!("cannot write the {} {name}", K::kind(&()));
    let params = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
    for _ in 0..TRIES {
        let written = match api.get_opt(&name).await.with_context(failed)? {
            None => api.create(&params, wanted).await,
            Some(mut installed) => {
                let before = json!(installed);
                for (key, value) in wanted.annotations().clone() {
                    installed.annotations_mut().insert(key, value);
                }
                let mut after: Value = json!(installed);
                after[field] = json!(wanted)[field].take();
                if after == before {
                    return Ok(());
                }
                api.replace(&name, &params, &serde_json::from_value(after)?).await
            }
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            other => return other.map(drop).with_context(failed),
        }
    }
    bail!("{}: something else keeps changing it", failed())
}
