//! Whether a requester may do something. muster creates an AppWrapper's components with its own
//! rights, so this is all that keeps a submitter from borrowing them.

use anyhow::{Context as _, Result};
use futures::future::try_join_all;
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::authorization::v1::{
    NonResourceAttributes, ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
    SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::Value;

use super::admission::Request;
use super::{Context, lookups};
use crate::webhook::FieldErrors;

const RBAC: &str = "rbac.authorization.k8s.io";

/// Refuses each component that the requester may not wrap, and warns of each that muster could not create.
pub(super) async fn check_components(
    context: &Context,
    request: &Request,
    errors: &mut FieldErrors,
) -> Result<()> {
    let components = request.object["spec"]["components"].as_array().into_iter().flatten();
    let checks = components.map(|component| check(context, request, &component["template"]));
    for (index, verdict) in try_join_all(checks).await?.into_iter().enumerate() {
        let path = format!("spec.components[{index}].template");
        // An administrator may yet remove an obstacle while the job waits.
        if let Some(obstacle) = errors.require(&path, verdict).flatten() {
            errors.warn(path, format!("{obstacle}; unless that changes, the job will fail when it starts"));
        }
    }
    Ok(())
}

/// Why a component is refused, or else what keeps muster from creating it, if anything does.
type Verdict = Result<Option<String>, String>;

async fn check(context: &Context, request: &Request, template: &Value) -> Result<Verdict> {
    let [api_version, kind] =
        ["apiVersion", "kind"].map(|field| template[field].as_str().unwrap_or_default());
    let served = lookups::resource(context, api_version, kind).await?;
    if served.as_ref().is_some_and(|served| !served.namespaced) {
        return Ok(Err(format!("a {kind} belongs to no namespace, so it cannot be wrapped")));
    }
    let unknown = served.is_none().then(|| format!("the cluster has no {kind} in {api_version}"));
    // A kind that is not installed yet could turn out to be anything in its group.
    let create =
        action("create", lookups::group(api_version), served.as_ref().map_or("*", |served| &served.plural));

    if context.config.appwrapper.user_rbac_admission_check {
        for need in [create.clone()].into_iter().chain(granting(&create, template)) {
            if !may(context, request, need.clone()).await? {
                let user = request.user_info.username.as_deref().unwrap_or_default();
                let hint = unknown.map(|unknown| format!(" ({unknown})")).unwrap_or_default();
                return Ok(Err(format!("user {user:?} may not {}{hint}", describe(need, request))));
            }
        }
    }
    let is_unusual = served.is_some_and(|served| !served.is_usual);
    if is_unusual && !muster_may(context, request, create.clone()).await? {
        return Ok(Ok(Some(format!("muster may not {}", describe(create, request)))));
    }
    Ok(Ok(unknown))
}

/// RBAC checks that a writer holds what it grants, and here the writer would be muster.
fn granting(create: &ResourceAttributes, template: &Value) -> Option<ResourceAttributes> {
    match (create.group.as_deref()?, template["kind"].as_str()?) {
        (RBAC, "Role") => Some(action("escalate", RBAC, "roles")),
        (RBAC, "RoleBinding") => {
            let role = &template["roleRef"];
            let roles = if role["kind"] == "ClusterRole" { "clusterroles" } else { "roles" };
            Some(ResourceAttributes {
                name: role["name"].as_str().map(Into::into),
                ..action("bind", RBAC, roles)
            })
        }
        _ => None,
    }
}

fn describe(action: ResourceAttributes, request: &Request) -> String {
    let [verb, resource] = [action.verb, action.resource].map(Option::unwrap_or_default);
    format!("{verb} {resource} in the namespace {}", request.namespace)
}

async fn muster_may(context: &Context, request: &Request, action: ResourceAttributes) -> Result<bool> {
    let action = ResourceAttributes { namespace: Some(request.namespace.clone()), ..action };
    let spec =
        SelfSubjectAccessReviewSpec { resource_attributes: Some(action), non_resource_attributes: None };
    let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
    let answer = Api::all(context.client.clone()).create(&PostParams::default(), &review).await;
    Ok(answer.context("cannot check muster's own rights")?.status.is_some_and(|status| status.allowed))
}

pub fn action(verb: &str, group: &str, plural: &str) -> ResourceAttributes {
    ResourceAttributes {
        verb: Some(verb.into()),
        group: Some(group.into()),
        resource: Some(plural.into()),
        ..ResourceAttributes::default()
    }
}

/// Whether the requester may do this in the request's namespace.
pub(super) async fn may(context: &Context, request: &Request, action: ResourceAttributes) -> Result<bool> {
    let action = ResourceAttributes { namespace: Some(request.namespace.clone()), ..action };
    allows(&context.client, request.user_info.clone(), action).await
}

pub async fn allows(client: &Client, user: UserInfo, action: ResourceAttributes) -> Result<bool> {
    let action = SubjectAccessReviewSpec { resource_attributes: Some(action), ..Default::default() };
    review(client, user, action).await
}

/// For an address that is no resource's.
pub(super) async fn allows_get(client: &Client, user: UserInfo, path: &str) -> Result<bool> {
    let get = NonResourceAttributes { verb: Some("get".into()), path: Some(path.into()) };
    let action = SubjectAccessReviewSpec { non_resource_attributes: Some(get), ..Default::default() };
    review(client, user, action).await
}

async fn review(client: &Client, user: UserInfo, action: SubjectAccessReviewSpec) -> Result<bool> {
    // The API server lets this group do everything before it asks any authorizer.
    if user.groups.iter().flatten().any(|group| group == "system:masters") {
        return Ok(true);
    }
    let spec = SubjectAccessReviewSpec {
        user: user.username,
        uid: user.uid,
        groups: user.groups,
        extra: user.extra,
        ..action
    };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await;
    Ok(answer.context("cannot check the requester's rights")?.status.is_some_and(|status| status.allowed))
}
