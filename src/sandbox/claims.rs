//! Gives a volume to each claim that names no storage class, so that its pods can be scheduled.

use futures::StreamExt;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use kube::{Client, ResourceExt};
use serde_json::json;

use super::changes::{Change, changes};

pub async fn provision(client: Client) {
    let mut claims = std::pin::pin!(changes::<PersistentVolumeClaim>(&client, ""));
    while let Some(change) = claims.next().await {
        let Change::Seen(claim) = change else { continue };
        let wants_one = |spec: &&PersistentVolumeClaimSpec| {
            spec.storage_class_name.is_none() && spec.volume_name.is_none()
        };
        let Some(spec) = claim.spec.as_ref().filter(wants_one) else { continue };
        let name = format!("claim-{}", claim.uid().unwrap_or_default());
        let volume = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name},
            "spec": {
                "accessModes": spec.access_modes,
                "capacity": spec.resources.as_ref().map(|resources| &resources.requests),
                "claimRef": {"namespace": claim.namespace(), "name": claim.name_any(), "uid": claim.uid()},
                // Never opened: under `--exec`, a claim's folder follows from the claim's name.
                "hostPath": {"path": format!("/muster-sandbox/{name}")},
            },
        });
        // It exists already, or the API server is away and the claim will be listed again.
        let _ = super::objects::create(&client, [volume]).await;
    }
}
