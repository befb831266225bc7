//! What the simulated API server's admission does: muster's webhooks, a mesh's, and ResourceQuotas.

use serde_json::{Value, json};

use super::api_server::{ApiServer, is_finished, key_of};
use super::jobs::RANK;
use super::objects::{GPU, Object};
use crate::api::config::Config;
use crate::api::names;
use crate::jobs::{kinds, list};
use crate::model::Loss;
use crate::webhook::{self, Circumstances};

/// On a namespace whose pods get a sidecar.
pub const MESH: &str = "mesh";

pub fn admit(
    api: &ApiServer,
    object: &mut Value,
    old: Option<&Value>,
    config: &Config,
) -> Result<(), String> {
    // The webhooks are not called for a change of finalizers alone.
    let seen = ["/spec", "/metadata/labels", "/metadata/annotations"];
    if old.is_some_and(|old| seen.iter().all(|part| old.pointer(part) == object.pointer(part))) {
        return Ok(());
    }
    let (kind, namespace, _) = key_of(object);
    let group = object.text("/apiVersion").split_once('/').unwrap_or_default().0;
    let is_pod = kind == "Pod";
    let labels = &object["metadata"]["labels"];
    let asks = if old.is_some() { labels[names::MANAGED].is_string() } else { labels[RANK].is_string() };
    let observed = match (kinds::find(group, &kind), kind.as_str()) {
        (Some(kind), _) if !is_pod || asks => {
            let namespace = namespace.clone();
            let around = Circumstances {
                namespace,
                user: super::limits::user_of(object),
                in_managed_namespace: true,
                dispatches: api.list("MultiKueueConfig").next().is_some(),
                ..Circumstances::default()
            };
            webhook::admit_job(kind, object, old, &around, config)
        }
        (None, "Workload" | "ClusterQueue" | "LocalQueue" | "ResourceFlavor") => {
            webhook::check_kueue_object(object, old, config)
        }
        _ => Default::default(),
    };
    observed.refusal().map_or(Ok(()), Err)?;
    if is_pod && old.is_none() { admit_pod(api, object, &namespace) } else { Ok(()) }
}

fn admit_pod(api: &ApiServer, pod: &mut Value, namespace: &str) -> Result<(), String> {
    for loss in [Loss::Unreachable, Loss::NotReady] {
        let usual = json!({"key": loss.taint(), "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
        list(pod, &["spec"], "tolerations").push(usual);
    }
    list(pod, &["spec"], "tolerations")
        .push(json!({"key": GPU, "operator": "Exists", "effect": "NoSchedule"}));
    let marks = api.get(&("Namespace".into(), String::new(), namespace.into()));
    if marks.is_some_and(|it| it["metadata"]["labels"][MESH] == "true") {
        list(pod, &["spec"], "containers")
            .push(json!({"name": "proxy", "resources": {"limits": {"cpu": "1"}}}));
    }
    for container in list(pod, &["spec"], "containers") {
        container["resources"]["requests"] = container["resources"]["limits"].clone();
    }
    let quota = api.get(&("ResourceQuota".into(), namespace.into(), "cap".into()));
    let hard = quota.and_then(|quota| quota["spec"]["hard"][format!("requests.{GPU}")].as_u64());
    match hard.is_some_and(|hard| u64::from(gpus_in(api, namespace) + pod.requests(GPU)) > hard) {
        true => Err("exceeded quota: cap".into()),
        false => Ok(()),
    }
}

/// What a ResourceQuota counts. It lets go of a pod whose termination grace has passed.
pub fn gpus_in(api: &ApiServer, namespace: &str) -> u32 {
    let is_counted = |pod: &Value| {
        pod["metadata"]["namespace"] == namespace
            && !is_finished(pod)
            && pod.time("/metadata/deletionTimestamp").is_none_or(|due| api.now <= due)
    };
    api.list("Pod").filter(|pod| is_counted(pod)).map(|pod| pod.requests(GPU)).sum()
}
