//! Whose job it is when a controller creates it, and whether a requester is an admin.

use anyhow::Result;
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde::Deserialize;

use super::admission::Request;
use super::{Context, access, lookups};
use crate::api::{kueue, names};
use crate::jobs::ownership;
use crate::webhook::Circumstances;

pub const CRON_JOB: (&str, &str) = ("batch", "CronJob");

/// The submitter of the topmost owner whose submitter muster has noted: a pod's Deployment, a Job's CronJob.
///
/// Anyone can write an owner reference. So every owner must exist, and the requester must be the first
/// owner's controller: an account of the system that may write its status.
pub async fn of_owner(
    context: &Context,
    request: &Request,
    around: &Circumstances,
) -> Result<Option<String>> {
    /// A ReplicaSet, its Deployment and an AppWrapper.
    const MAX_DEPTH: usize = 3;
    let mut child = ObjectMeta::deserialize(&request.object["metadata"])?;
    let (mut first_owner, mut submitter) = (None, None);
    let is_system = around.user.starts_with("system:")
        || request.user_info.groups.iter().flatten().any(|group| group == "system:masters");
    for _ in (0..MAX_DEPTH).take_while(|_| is_system) {
        let Some(owner) = ownership::controller(&child).cloned() else { break };
        let Some((resource, found)) = lookups::fetch(context, &request.namespace, &owner).await? else {
            break;
        };
        let is_vouched = match ownership::adapter_of(&owner).map(|adapter| adapter.info()) {
            Some(kind) if kind.is_wrapper() => true,
            Some(kind) => {
                let is_ours = kind.is_held(&found.data);
                ownership::is_queued(
                    kind,
                    &found.metadata,
                    is_ours,
                    around.in_managed_namespace,
                    &context.config,
                )
            }
            None => (&*resource.group, &*resource.kind) == CRON_JOB,
        };
        submitter = found.annotations().get(names::USER).filter(|_| is_vouched).cloned().or(submitter);
        first_owner.get_or_insert(resource);
        child = found.metadata;
    }
    let (Some(submitter), Some(owner)) = (submitter, first_owner) else { return Ok(None) };
    let write_status = ResourceAttributes {
        subresource: Some("status".into()),
        ..access::action("update", &owner.group, &owner.plural)
    };
    Ok(access::may(context, request, write_status).await?.then_some(submitter))
}

/// An admin is whoever may change ClusterQueues.
pub async fn is_admin(context: &Context, request: &Request) -> Result<bool> {
    let change_queues = access::action("update", kueue::GROUP, "clusterqueues");
    access::allows(&context.client, request.user_info.clone(), change_queues).await
}
