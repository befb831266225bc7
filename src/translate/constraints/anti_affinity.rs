//! Required pod anti-affinity, of real pods and of templates.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PodAffinityTerm;
use serde::Deserialize;

use crate::model::{AntiAffinityTerm, HOSTNAME, Name, PodIdentity, Test};
use crate::translate::fields::List;
use crate::translate::matching;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodAntiAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: List<PodAffinityTerm>,
}

/// A real pod's identity. Its terms over domains wider than a node are left to kube-scheduler.
pub fn identity(namespace: Name, labels: Vec<(Name, Name)>, own: &PodAntiAffinity) -> Arc<PodIdentity> {
    let mut pod = PodIdentity { namespace, labels, anti_affinity: Vec::new() };
    pod.anti_affinity = own.required.iter().filter_map(|each| term(each, &pod).ok()?).collect();
    Arc::new(pod)
}

/// `None` if it selects no pod. The error is what it asks that the node model cannot express.
fn term(term: &PodAffinityTerm, own: &PodIdentity) -> Result<Option<AntiAffinityTerm>, String> {
    let Some(selector) = &term.label_selector else { return Ok(None) };
    if term.topology_key != HOSTNAME {
        return Err(format!("it has a required pod anti-affinity over {}", term.topology_key));
    }
    let mut selector = matching::selector(selector)?;
    let tests: [fn(Vec<String>) -> Test; 2] = [Test::In, Test::NotIn];
    for (keys, test) in [&term.match_label_keys, &term.mismatch_label_keys].into_iter().zip(tests) {
        let own_value = |key: &String| Some((key.clone(), test(vec![own.label(key)?.to_string()])));
        selector.0.extend(keys.iter().flatten().filter_map(own_value));
    }
    // The API server has added those tests to a real pod already.
    selector.0.sort();
    selector.0.dedup();
    let namespace_selector = term.namespace_selector.as_ref().map(matching::selector).transpose()?;
    let mut namespaces: Vec<Name> =
        term.namespaces.iter().flatten().map(|name| name.as_str().into()).collect();
    if namespaces.is_empty() && namespace_selector.is_none() {
        namespaces.push(own.namespace.clone());
    }
    Ok(Some(AntiAffinityTerm { selector, namespaces, namespace_selector }))
}
