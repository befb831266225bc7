//! Required pod anti-affinity, of real pods and of templates.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PodAffinityTerm;

use crate::model::{AntiAffinityTerm, HOSTNAME, Name, PodIdentity, Test};
use crate::translate::fields::{List, Word, partial};
use crate::translate::matching;
use crate::translate::template::Template;

/// Labels, or their prefixes, that controllers add to pods, so that a template does not tell their values.
const ADDED_LABELS: [&str; 13] = [
    "job-name",
    "controller-uid",
    "controller-revision-hash",
    "pod-template-hash",
    "apps.kubernetes.io/",
    "batch.kubernetes.io/",
    "statefulset.kubernetes.io/",
    "jobset.sigs.k8s.io/",
    "leaderworkerset.sigs.k8s.io/",
    "kueue.x-k8s.io/",
    "ray.io/",
    "training.kubeflow.org/",
    "workload.codeflare.dev/",
];

partial! {
    pub struct PodAntiAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: List<PodAffinityTerm>,
    }
}

/// A real pod's identity. Its terms over domains wider than a node are left to kube-scheduler.
pub fn identity(namespace: Name, labels: Vec<(Name, Name)>, own: &PodAntiAffinity) -> Arc<PodIdentity> {
    let mut pod = PodIdentity { namespace, labels, anti_affinity: Vec::new() };
    pod.anti_affinity = own.required.iter().filter_map(|each| term(each, &pod).ok()?).collect();
    Arc::new(pod)
}

/// The identity of the pods that one template of a workload's `gang` will make, and what its
/// anti-affinity asks that the node model cannot express.
pub fn of_template(
    own: &Template,
    gang: &[Template],
    namespace: &str,
    workload: &str,
) -> (Arc<PodIdentity>, Option<String>) {
    let is_unknown = |key: &&String| {
        ADDED_LABELS.iter().any(|added| key == added || (added.ends_with('/') && key.starts_with(added)))
            && !own.metadata.labels.contains_key(*key)
    };
    let word = |text: &str| Word::from(text).0;
    let mut labels: Vec<_> =
        own.metadata.labels.iter().map(|(key, value)| (word(key), word(value))).collect();
    // "The same value as mine" for such a label means the pods of this job.
    let shared = gang.iter().flat_map(required).flat_map(|term| term.match_label_keys.iter().flatten());
    labels.extend(shared.filter(is_unknown).map(|key| (word(key), workload.into())));
    let mut pod = PodIdentity { namespace: word(namespace), labels, anti_affinity: Vec::new() };
    let mut unmodelled = None;
    for each in required(own) {
        let modelled = term(each, &pod).and_then(|term| {
            let tested = term.iter().flat_map(|term| &term.selector.0).map(|test| &test.0);
            let tested =
                tested.filter(|key| !each.match_label_keys.iter().flatten().any(|shared| shared == *key));
            match tested.chain(each.mismatch_label_keys.iter().flatten()).find(is_unknown) {
                Some(key) => {
                    Err(format!("its pod anti-affinity tests the label {key}, which a controller sets"))
                }
                None => Ok(term),
            }
        });
        match modelled {
            Ok(term) => pod.anti_affinity.extend(term),
            Err(why) => unmodelled = unmodelled.or(Some(why)),
        }
    }
    (Arc::new(pod), unmodelled)
}

fn required(template: &Template) -> impl Iterator<Item = &PodAffinityTerm> {
    let own = template.spec.affinity.pod_anti_affinity.iter();
    own.flat_map(|own| own.required_during_scheduling_ignored_during_execution.iter().flatten())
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
