//! Creates an object, and keeps the API server's warnings, which kube's own `create` drops.

use anyhow::bail;
use kube::api::{ApiResource, DynamicObject, PostParams};
use kube::core::{GroupVersion, Request, Status};
use kube::{Client, Resource};
use serde_json::Value;

use super::connection::{answered, stored};

pub struct Reply {
    /// The object as stored.
    pub outcome: Result<Value, Box<Status>>,
    pub warnings: Vec<String>,
}

/// In the object's own namespace, or else the client's.
pub async fn post(client: &Client, object: &Value, dry_run: bool) -> anyhow::Result<Reply> {
    let [version, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap_or_default());
    let resource = ApiResource::from_gvk(&version.parse::<GroupVersion>()?.with_kind(kind));
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or(client.default_namespace());
    // It becomes part of a URL.
    crate::api::syntax::dns_label(namespace).map_err(|why| anyhow::anyhow!("the namespace {why}"))?;
    let params = PostParams { dry_run, field_manager: Some(super::FIELD_MANAGER.into()) };
    let path = DynamicObject::url_path(&resource, Some(namespace));
    let request = Request::new(path).create(&params, serde_json::to_vec(object)?)?;
    let exchange = async {
        let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
        Ok((head, body.collect_bytes().await?))
    };
    let (head, body) = if dry_run { answered(exchange).await? } else { stored(exchange).await? };
    let outcome = match serde_json::from_slice::<Status>(&body) {
        _ if head.status.is_success() => Ok(serde_json::from_slice(&body)?),
        Ok(status) => Err(status.into()),
        Err(_) if head.status == 404 => bail!("this cluster has no {kind} kind; is muster installed there?"),
        Err(_) => bail!("the API server answered {}", head.status),
    };
    let warnings = head.headers.get_all(http::header::WARNING).into_iter();
    Ok(Reply { outcome, warnings: warnings.map(|value| warning_text(value.as_bytes())).collect() })
}

/// The job as stored, and the warnings.
pub async fn create(client: &Client, job: &Value, dry_run: bool) -> anyhow::Result<(Value, Vec<String>)> {
    let Reply { outcome, warnings } = post(client, job, dry_run).await?;
    match outcome {
        Ok(stored) => Ok((stored, warnings)),
        Err(status) if status.is_already_exists() => {
            bail!("{}; `muster cancel` removes it, and --name gives this job another name", status.message)
        }
        Err(status) => bail!("{}", status.message),
    }
}

/// The text of a header such as `299 - "it is \"odd\""`.
fn warning_text(header: &[u8]) -> String {
    let header = String::from_utf8_lossy(header);
    let quoted = header.splitn(3, ' ').last().unwrap_or_default();
    serde_json::from_str(quoted).unwrap_or(quoted.into())
}
