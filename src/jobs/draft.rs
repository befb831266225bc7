//! The Workload for a job, and whether an existing one still describes it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use super::Job;
use super::kinds::{Adapter, PodSetSpec};
use super::{offer, owner_reference, template};
use crate::api::config::Config;
use crate::api::kueue::{PodSet, PodSetTopologyRequest, PriorityClassRef, Workload, WorkloadSpec};
use crate::api::{Json, names};
use crate::model::LocalQueueId;
use crate::translate::template::Template;
use crate::translate::{self, Environment, stored};
use crate::validation::syntax;

/// Kueue's limit, which the Workload's schema enforces.
const MOST_POD_SETS: usize = 18;

/// A pod set whose template is still whole.
pub struct PodSetDraft {
    pub name: String,
    pub count: u32,
    pub min_count: Option<u32>,
    pub template: Value,
    pub topology: Option<PodSetTopologyRequest>,
}

impl PodSetDraft {
    /// Adds to a copy of a template what its controller will add to the pods, if scheduling reads it.
    pub fn anticipate(
        template: &mut Value,
        adapter: &dyn Adapter,
        object: &Value,
        set: &PodSetSpec,
        config: &Config,
    ) {
        template::set_labels(template, set.labels.iter().map(|(key, value)| (*key, value.as_str())));
        adapter.anticipate(template, object, set, config);
    }
}

pub fn pod_sets(drafts: Vec<PodSetDraft>) -> Result<Vec<PodSet>, String> {
    if !(1..=MOST_POD_SETS).contains(&drafts.len()) {
        return Err(format!("it has {} pod sets, and a job needs 1 to {MOST_POD_SETS}", drafts.len()));
    }
    for (at, draft) in drafts.iter().enumerate() {
        if drafts[..at].iter().any(|earlier| earlier.name == draft.name) {
            return Err(format!("two of its pod sets are named {:?}", draft.name));
        }
        syntax::dns_label(&draft.name).map_err(|why| format!("the name of a pod set: {why}"))?;
    }
    let pod_set = |draft: PodSetDraft| PodSet {
        name: draft.name,
        template: Json::new(&template::cut_down(&draft.template)),
        count: stored(draft.count),
        min_count: draft.min_count.map(stored),
        topology_request: draft.topology,
    };
    Ok(drafts.into_iter().map(pod_set).collect())
}

/// If the job's priority class does not exist, the Workload refers to it and has no priority.
pub fn draft_workload(job: &Job, environment: &Environment, config: &Config) -> Result<Workload, String> {
    let workload_class = job.label(names::PRIORITY_CLASS).filter(|name| !name.is_empty());
    let drafts = job.drafts(config)?;
    let of_pods =
        drafts.iter().map(|set| set.template["spec"]["priorityClassName"].as_str().map(String::from));
    let pod_class = [job.adapter.priority_class(&job.value())]
        .into_iter()
        .chain(of_pods)
        .flatten()
        .find(|name| !name.is_empty());
    let (priority, priority_class_ref) =
        match translate::priority(workload_class, pod_class.as_deref(), environment) {
            Ok((priority, class)) => (Some(priority), class),
            Err(_) => {
                let missing = workload_class.map(PriorityClassRef::workload_class);
                (None, missing.or(pod_class.as_deref().map(PriorityClassRef::pod_class)))
            }
        };
    let time_limit = job.label(names::MAX_EXEC_TIME).map(|text| {
        let seconds = text.parse().ok().filter(|seconds| *seconds > 0);
        seconds.ok_or_else(|| {
            format!("label {} is {text:?}, not a positive number of seconds", names::MAX_EXEC_TIME)
        })
    });
    let queue = LocalQueueId {
        namespace: job.meta().namespace.as_deref().unwrap_or_default().into(),
        name: job.label(names::QUEUE).unwrap_or_default().into(),
    };
    let default_limit =
        environment.time_limits.of(&queue).default.and_then(|it| it.num_seconds().try_into().ok());
    let owner = owner_reference(job.info().kind(), job.meta());
    let mut metadata = ObjectMeta {
        name: Some(job.workload_name(None)),
        namespace: job.meta().namespace.clone(),
        labels: Some([(names::JOB_UID.into(), owner.uid.clone())].into()),
        annotations: job.is_dispatched().then(|| [(names::DISPATCHED.into(), "true".into())].into()),
        finalizers: Some(vec![names::IN_USE.into()]),
        owner_references: Some(vec![owner]),
        ..ObjectMeta::default()
    };
    job.adapter.identify(job, &mut metadata);
    Ok(Workload {
        metadata,
        spec: WorkloadSpec {
            pod_sets: pod_sets(drafts)?,
            queue_name: job.label(names::QUEUE).filter(|name| !name.is_empty()).map(String::from),
            priority_class_ref,
            priority,
            active: Some(true),
            maximum_execution_time_seconds: time_limit.transpose()?.or(default_limit),
            ..WorkloadSpec::default()
        },
        status: None,
    })
}

/// Whether two lists of pod sets take the same quota: the same names, counts, requests and claims.
///
/// Where Kueue wrote one of them, what Kueue did not record is left out of the comparison, so that
/// a job that it started can be adopted.
pub fn same_pod_sets(a: &[PodSet], b: &[PodSet]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_pod_set(a, b))
}

fn same_pod_set(a: &PodSet, b: &PodSet) -> bool {
    if a.name != b.name {
        return false;
    }
    if a.count == b.count && a.template.text() == b.template.text() {
        return true;
    }
    let mut templates = [a, b].map(|set| set.template.value());
    // muster stores no images.
    let is_kueues = templates.each_ref().map(|it| it["spec"]["containers"][0]["image"].is_string());
    let from_kueue = is_kueues.contains(&true);
    // Kueue leaves no trace on a partly admitted Job of the size that it asked for.
    let admits = |whole: &PodSet, part: &PodSet| {
        whole.min_count.is_some_and(|fewest| (fewest..=whole.count).contains(&part.count))
    };
    let is_partly_admitted = (is_kueues[0] && admits(a, b)) || (is_kueues[1] && admits(b, a));
    // Of an AppWrapper's pods, Kueue records neither the runtime class nor which init containers are sidecars.
    let gpus = |template: &Value| Some(Template::parse(&template.to_string()).ok()?.spec.requests().gpus());
    for (at, other) in [(0, 1), (1, 0)].into_iter().filter(|(at, _)| is_kueues[*at]) {
        let mut whole = templates[at].clone();
        offer::restore(&mut whole, &templates[other]);
        if gpus(&whole) == gpus(&templates[at]) {
            templates[at] = whole;
        }
    }
    let needs = |template: &Value| {
        let mut spec = Template::parse(&template.to_string()).ok()?.spec;
        if from_kueue {
            spec.init_containers.0.retain(|container| &*container.name != names::INIT_CONTAINER);
            spec.overhead = Default::default();
        }
        let claims =
            Vec::from_iter(spec.resource_claims.iter().map(|it| it.resource_claim_template_name.clone()));
        Some((spec.requests(), claims, spec.runtime_class_name))
    };
    (a.count == b.count || is_partly_admitted) && needs(&templates[0]) == needs(&templates[1])
}
