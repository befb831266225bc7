//! Required pod affinity and anti-affinity, and spread constraints.

use k8s_openapi::api::core::v1::{PodAffinityTerm, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::model::{
    Name, NodeTerm, PodIdentity, PodRule, PodSelector, PodTerm, Selector, SpreadConstraint, Test,
};
use crate::translate::fields::{List, Word, partial};
use crate::translate::template::{Spec, Template};
use crate::translate::{count, matching};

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

impl PodAntiAffinity {
    pub fn terms(&self, own: &PodIdentity) -> Vec<PodTerm> {
        self.required.iter().filter_map(|each| apart(each, own).ok()?).collect()
    }
}

/// The identity of the pods that one template of a workload's `gang` will make. `affinity` is their
/// own required node affinity.
pub fn of_template(
    own: &Template,
    gang: &[Template],
    (namespace, workload): (&str, &str),
    affinity: &[Vec<NodeTerm>],
) -> Result<PodIdentity, String> {
    let word = |text: &str| Word::from(text).0;
    let mut labels: Vec<_> =
        own.metadata.labels.iter().map(|(key, value)| (word(key), word(value))).collect();
    // "The same value as mine" for a label that a controller will add means the pods of this job.
    let is_unknown = |key: &&String| {
        ADDED_LABELS.iter().any(|added| key == added || (added.ends_with('/') && key.starts_with(added)))
            && !own.metadata.labels.contains_key(*key)
    };
    let compared = gang.iter().flat_map(|template| compared_keys(&template.spec));
    labels.extend(compared.filter(is_unknown).map(|key| (word(key), workload.into())));
    let mut pod = PodIdentity { namespace: word(namespace), labels, ..PodIdentity::default() };

    let ([near, far], mut terms) = (required(&own.spec), Vec::new());
    for each in far {
        terms.extend(apart(each, &pod).map_err(|why| format!("in the pod anti-affinity, {why}"))?);
    }
    terms.extend(self::near(near, &pod).map_err(|why| format!("in the pod affinity, {why}"))?);
    let all_keys: Vec<_> = spreads(&own.spec).map(|it| it.topology_key.clone()).collect();
    for each in spreads(&own.spec) {
        let term = spread(each, &pod, &all_keys, affinity);
        terms.push(term.map_err(|why| format!("in a spread constraint, {why}"))?);
    }
    pod.terms = terms;
    Ok(pod)
}

/// The terms of its affinity, and of its anti-affinity.
fn required(Spec { affinity, .. }: &Spec) -> [&[PodAffinityTerm]; 2] {
    let near =
        affinity.pod_affinity.as_ref().map(|it| &it.required_during_scheduling_ignored_during_execution);
    let far =
        affinity.pod_anti_affinity.as_ref().map(|it| &it.required_during_scheduling_ignored_during_execution);
    [near, far].map(|terms| terms.and_then(Option::as_deref).unwrap_or_default())
}

fn spreads(spec: &Spec) -> impl Iterator<Item = &TopologySpreadConstraint> {
    spec.topology_spread_constraints.iter().filter(|it| it.when_unsatisfiable != "ScheduleAnyway")
}

/// The labels whose values in other pods are compared with its own.
fn compared_keys(spec: &Spec) -> impl Iterator<Item = &String> {
    let of_terms =
        required(spec).into_iter().flatten().flat_map(|it| [&it.match_label_keys, &it.mismatch_label_keys]);
    of_terms.chain(spreads(spec).map(|it| &it.match_label_keys)).flatten().flatten()
}

fn apart(term: &PodAffinityTerm, own: &PodIdentity) -> Result<Option<PodTerm>, String> {
    let rule = PodRule::Apart(term.topology_key.clone());
    let selects_any = term.label_selector.is_some() && !term.topology_key.is_empty();
    selects_any.then(|| Ok(PodTerm { pods: vec![selected(term, own)?], rule })).transpose()
}

/// kube-scheduler looks for pods that all the terms select.
fn near(terms: &[PodAffinityTerm], own: &PodIdentity) -> Result<Option<PodTerm>, String> {
    let pods = terms.iter().map(|term| selected(term, own)).collect::<Result<Vec<_>, _>>()?;
    let rule = PodRule::Near(terms.iter().map(|term| term.topology_key.clone()).collect());
    Ok((!pods.is_empty()).then_some(PodTerm { pods, rule }))
}

fn spread(
    written: &TopologySpreadConstraint,
    own: &PodIdentity,
    all_keys: &[String],
    affinity: &[Vec<NodeTerm>],
) -> Result<PodTerm, String> {
    let labels = labels(written.label_selector.as_ref(), [&written.match_label_keys, &None], own)?;
    // Here alone, kube-scheduler counts no pod for an empty selector.
    let namespaces = Vec::from_iter((!labels.0.is_empty()).then(|| own.namespace.clone()));
    let constraint = SpreadConstraint {
        key: written.topology_key.clone(),
        max_skew: count(written.max_skew),
        min_domains: written.min_domains.map_or(1, count),
        all_keys: all_keys.to_vec(),
        node_affinity: (written.node_affinity_policy.as_deref() != Some("Ignore")).then(|| affinity.to_vec()),
        heeds_taints: written.node_taints_policy.as_deref() == Some("Honor"),
    };
    let pods = vec![PodSelector { labels, namespaces, ..PodSelector::default() }];
    Ok(PodTerm { pods, rule: PodRule::Spread(constraint.into()) })
}

fn selected(term: &PodAffinityTerm, own: &PodIdentity) -> Result<PodSelector, String> {
    if term.label_selector.is_none() {
        return Ok(PodSelector::default());
    }
    let labels =
        labels(term.label_selector.as_ref(), [&term.match_label_keys, &term.mismatch_label_keys], own)?;
    let namespace_selector = term.namespace_selector.as_ref().map(matching::selector).transpose()?;
    let mut namespaces: Vec<Name> =
        term.namespaces.iter().flatten().map(|name| name.as_str().into()).collect();
    if namespaces.is_empty() && namespace_selector.is_none() {
        namespaces.push(own.namespace.clone());
    }
    Ok(PodSelector { labels, claim: None, namespaces, namespace_selector })
}

/// The selector, with the labels that must be the same as the pod's own and those that must differ.
fn labels(
    selector: Option<&LabelSelector>,
    compared: [&Option<Vec<String>>; 2],
    own: &PodIdentity,
) -> Result<Selector, String> {
    let Some(mut selector) = selector.map(matching::selector).transpose()? else {
        return Ok(Selector::default());
    };
    let tests: [fn(Vec<String>) -> Test; 2] = [Test::In, Test::NotIn];
    for (keys, test) in compared.into_iter().zip(tests) {
        let own_value = |key: &String| Some((key.clone(), test(vec![own.label(key)?.to_string()])));
        selector.0.extend(keys.iter().flatten().filter_map(own_value));
    }
    // The API server has added those tests to a real pod already.
    selector.0.sort();
    selector.0.dedup();
    Ok(selector)
}
