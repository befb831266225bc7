//! The ProvisioningRequest for a gang, and the PodTemplates that it refers to, named as Kueue names them.

use serde_json::{Value, json};
use sha1::{Digest, Sha1};

use super::{STAMP, Subject};
use crate::api::kueue::{PARAMETER_PREFIX, PodSetMergePolicy, ProvisioningRequestConfigSpec as Settings};
use crate::api::names;
use crate::api::provisioning_request::{RequestSpec, RequestedPods, TemplateRef};
use crate::jobs::{items, list, section};
use crate::lifecycle::{job, placeholder};
use crate::translate::{real_pods, stored};

const CONTAINERS: [&str; 2] = ["containers", "initContainers"];

/// One pod set, or several that are asked for as one.
pub struct Pods {
    pub pod_sets: Vec<String>,
    count: u32,
    template: Value,
}

pub fn request_name(subject: &Subject, check: &str, attempt: i32) -> String {
    shortened(format!("{}-{check}-{attempt}", subject.name()))
}

fn shortened(name: String) -> String {
    const LONGEST_STEM: usize = 247;
    let Some(stem) = name.get(..LONGEST_STEM).filter(|stem| stem.len() < name.len()) else { return name };
    let digest: String = Sha1::digest(&name).iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{}-{}", stem.trim_end_matches('.'), &digest[..5])
}

/// The pods that use a managed resource, as admission will have made them.
pub fn needed(subject: &Subject, settings: &Settings) -> Vec<Pods> {
    let (workload, mut all) = (real_pods::of(subject.workload), Vec::<Pods>::new());
    for (set, start) in workload.spec.pod_sets.iter().zip(job::starts(&workload, subject.flavors)) {
        let mut template = set.template.value();
        complete(&mut template, subject.image);
        let selector = start.info.node_selector.iter().map(|(key, value)| (key.clone(), json!(value)));
        section(&mut template, &["spec", "nodeSelector"]).extend(selector);
        list(&mut template, &["spec"], "tolerations")
            .extend(start.info.tolerations.iter().map(|it| json!(it)));

        // Devices that are claimed are in no container's requests, but have a flavor.
        let assignments = workload.admission().into_iter().flat_map(|it| &it.pod_set_assignments);
        let uses = |resource: &String| {
            let mut containers = CONTAINERS.iter().flat_map(|key| items(&template["spec"][key]));
            containers.any(|it| !it["resources"]["requests"][resource].is_null())
                || assignments.clone().any(|it| it.name == set.name && it.flavors.contains_key(resource))
        };
        let managed = &settings.managed_resources;
        if start.count == 0 || !(managed.is_empty() || managed.iter().any(uses)) {
            continue;
        }
        let likeness =
            |template: &Value| settings.pod_set_merge_policy.map(|policy| likeness(template, policy));
        let own = likeness(&template);
        match all.iter_mut().find(|other| own.is_some() && likeness(&other.template) == own) {
            Some(twin) => {
                twin.pod_sets.push(set.name.clone());
                twin.count = twin.count.saturating_add(start.count);
            }
            None => all.push(Pods { pod_sets: vec![set.name.clone()], count: start.count, template }),
        }
    }
    all
}

/// The API server defaults requests only in pods, and takes no template without images, which muster does not keep.
fn complete(template: &mut Value, image: &str) {
    for key in CONTAINERS {
        for container in list(template, &["spec"], key) {
            section(container, &[]).entry("image").or_insert(image.into());
            for (resource, limit) in container["resources"]["limits"].as_object().cloned().unwrap_or_default()
            {
                section(container, &["resources", "requests"]).entry(resource).or_insert(limit);
            }
        }
    }
}

/// What pod sets must have in common to be merged. What their operator adds to one role does not count.
fn likeness(template: &Value, policy: PodSetMergePolicy) -> Value {
    let mut spec = template["spec"].clone();
    list(&mut spec, &[], "initContainers").retain(|container| container["name"] != names::INIT_CONTAINER);
    if policy == PodSetMergePolicy::IdenticalPodTemplates {
        return spec;
    }
    let requests =
        |key: &str| items(&spec[key]).iter().map(|it| it["resources"]["requests"].clone()).collect::<Value>();
    let fields = ["resources", "nodeSelector", "tolerations", "affinity", "resourceClaims"];
    json!([CONTAINERS.map(requests), fields.map(|field| &spec[field])])
}

impl Pods {
    pub fn template_name(&self, request: &str) -> String {
        shortened(format!("ppt-{request}-{}", self.pod_sets[0]))
    }

    pub fn template(&self, subject: &Subject, request: &str) -> Value {
        let metadata = metadata(subject, &self.template_name(request));
        json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": self.template})
    }
}

pub fn request(subject: &Subject, settings: &Settings, name: &str, pods: &[Pods]) -> Value {
    let requested = |pods: &Pods| RequestedPods {
        pod_template_ref: TemplateRef { name: pods.template_name(name) },
        count: stored(pods.count),
    };
    let spec = RequestSpec {
        provisioning_class_name: settings.provisioning_class_name.clone(),
        parameters: parameters(subject, settings),
        pod_sets: pods.iter().map(requested).collect(),
    };
    let metadata = metadata(subject, name);
    json!({"apiVersion": "autoscaling.x-k8s.io/v1", "kind": "ProvisioningRequest", "metadata": metadata, "spec": spec})
}

/// Those of the settings, and above them the job's.
pub fn parameters(subject: &Subject, settings: &Settings) -> std::collections::BTreeMap<String, String> {
    let annotations =
        [&subject.workload.metadata].into_iter().chain(subject.job).flat_map(|it| &it.annotations);
    let own = annotations
        .flatten()
        .filter_map(|(key, value)| Some((key.strip_prefix(PARAMETER_PREFIX)?.into(), value.clone())));
    settings.parameters.clone().into_iter().chain(own).collect()
}

fn metadata(subject: &Subject, name: &str) -> Value {
    json!({
        "name": name,
        "labels": {names::MANAGED: "true"},
        "annotations": {names::WORKLOAD: subject.name(), STAMP: subject.stamp()},
        "ownerReferences": [placeholder::owned_by(subject.workload)],
    })
}
