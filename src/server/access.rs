//! Whether a requester may do something. muster creates an AppWrapper's components with its own
//! rights, so this is all that keeps a submitter from borrowing them.

use anyhow::{Context as _, Result};
use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::Api;
use kube::api::PostParams;
use serde_json::Value;

use super::admission::Request;
use super::{Context, lookups};

const RBAC: &str = "rbac.authorization.k8s.io";

/// Why the requester may not wrap one of the components, if there is such a one.
pub async fn check_components(context: &Context, request: &Request) -> Result<Option<String>> {
    let components = request.object["spec"]["components"].as_array().into_iter().flatten();
    let denials =
        try_join_all(components.map(|component| check(context, request, &component["template"]))).await?;
    let mut numbered = denials.into_iter().enumerate();
    Ok(numbered.find_map(|(index, denial)| Some(format!("spec.components[{index}].template: {}", denial?))))
}

async fn check(context: &Context, request: &Request, template: &Value) -> Result<Option<String>> {
    let [api_version, kind] =
        ["apiVersion", "kind"].map(|field| template[field].as_str().unwrap_or_default());
    let served = lookups::resource(context, api_version, kind).await?;
    if served.as_ref().is_some_and(|served| !served.namespaced) {
        return Ok(Some(format!("a {kind} belongs to no namespace, so it cannot be wrapped")));
    }
    if !context.config.appwrapper.user_rbac_admission_check {
        return Ok(None);
    }

    // A kind that is not installed yet could turn out to be anything in its group.
    let plural = served.as_ref().map_or("*", |served| &served.plural);
    let group = lookups::group(api_version);
    let mut needs = vec![action("create", group, plural)];
    // RBAC checks that a writer holds what it grants, and here the writer would be muster.
    match (group, kind) {
        (RBAC, "Role") => needs.push(action("escalate", RBAC, "roles")),
        (RBAC, "RoleBinding") => {
            let role = &template["roleRef"];
            let roles = if role["kind"] == "ClusterRole" { "clusterroles" } else { "roles" };
            needs.push(ResourceAttributes {
                name: role["name"].as_str().map(Into::into),
                ..action("bind", RBAC, roles)
            });
        }
        _ => {}
    }
    for need in needs {
        let [verb, resource] = [&need.verb, &need.resource].map(|word| word.clone().unwrap_or_default());
        if !may(context, request, need).await? {
            let user = request.user_info.username.as_deref().unwrap_or_default();
            let hint = if served.is_none() {
                format!(" (the cluster has no {kind} in {api_version})")
            } else {
                String::new()
            };
            let namespace = &request.namespace;
            return Ok(Some(format!(
                "user {user:?} may not {verb} {resource} in the namespace {namespace}{hint}"
            )));
        }
    }
    Ok(None)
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
pub async fn may(context: &Context, request: &Request, action: ResourceAttributes) -> Result<bool> {
    let user = request.user_info.clone();
    // The API server lets this group do everything before it asks any authorizer.
    if user.groups.iter().flatten().any(|group| group == "system:masters") {
        return Ok(true);
    }
    let spec = SubjectAccessReviewSpec {
        user: user.username,
        uid: user.uid,
        groups: user.groups,
        extra: user.extra,
        resource_attributes: Some(ResourceAttributes {
            namespace: Some(request.namespace.clone()),
            ..action
        }),
        non_resource_attributes: None,
    };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let answer = Api::all(context.client.clone()).create(&PostParams::default(), &review).await;
    Ok(answer.context("cannot check the submitter's rights")?.status.is_some_and(|status| status.allowed))
}
