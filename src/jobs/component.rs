//! One component of an AppWrapper: the pods that it makes, and the object to create for it.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::kinds::{self, PodSetSpec, Uncounted, Workloads};
use super::template::{self, items, list, section};
use super::{owner_reference, references, templates, topology};
use crate::api::appwrapper::{AppWrapper, Component, ComponentPodSet};
use crate::api::config::Config;
use crate::api::names;
use crate::api::write::Kind;
use crate::model::Labels;
use crate::translate::pod::PODS_PER_JOB;
use crate::validation::join;
use crate::validation::pod::MAX_PODS;

/// On a created component: its index in the AppWrapper.
pub const INDEX: &str = "muster.dev/component";
/// On a created component: the attempt that it belongs to.
pub const ATTEMPT: &str = "muster.dev/attempt";

/// A pod template in a component.
#[derive(Clone, Debug, PartialEq)]
pub struct Located {
    pub path: String,
    /// The JSON pointer in the component's template. Empty for a Pod.
    pub pointer: String,
    pub replicas: u32,
    /// Those of the declared pod set.
    pub annotations: Labels,
    /// What its kind's adapter says of it.
    pub spec: Option<PodSetSpec>,
}

/// Its pod sets: inferred, or declared and checked. Errors start with a path in the component.
pub fn pod_sets(component: &Component) -> Result<Vec<Located>, String> {
    locate(&component.pod_sets, &object(component))
}

/// Its template, with the pod templates that it takes from another object.
pub fn object(component: &Component) -> Value {
    let mut object = component.template.value();
    let adapter = kinds::of(&Kind::of_object(&object));
    for reference in adapter.references(&object) {
        reference.set_copy(&mut object, component.annotations.get(references::COPY).map(String::as_str));
    }
    adapter.unfold(&mut object);
    object
}

/// `object` is the component's.
pub fn locate(declared: &[ComponentPodSet], object: &Value) -> Result<Vec<Located>, String> {
    let (kind, mut sets) = (Kind::of_object(object), Vec::<Located>::new());
    // No path leads to a template that is in another object.
    let declared = if kinds::of(&kind).info().refers_to.is_empty() { declared } else { &[] };
    for (index, declared) in declared.iter().enumerate() {
        let set = declared_set(declared, object).map_err(|why| format!("podSets[{index}].{why}"))?;
        if sets.iter().any(|earlier| earlier.pointer == set.pointer) {
            return Err(format!("podSets[{index}].path: {:?} is declared twice", set.path));
        }
        sets.push(set);
    }
    match (kinds::uncounted(&kind), kinds::known(&kind)) {
        (Some(Uncounted::MakesNone), _) => reconcile(sets, Vec::new(), object),
        (Some(Uncounted::Unbounded), _) => Err(format!(
            "template.kind: a nested {} cannot be queued, because its pods cannot be counted",
            kind.name
        )),
        (Some(Uncounted::Hidden), _) if sets.is_empty() => {
            Err(format!("podSets: a {} makes pods, so its pod sets must be declared", kind.name))
        }
        (_, Some(adapter)) => {
            let mut inferred = adapter.pod_sets(object).map_err(|why| format!("template.{why}"))?;
            // Wrapped, the Workloads that it would have are all one.
            if let Workloads::Numbered(copies @ 1..) = adapter.workloads(object) {
                for set in &mut inferred {
                    (set.replicas, set.late) =
                        (set.replicas.saturating_mul(copies), set.late.saturating_mul(copies));
                }
            }
            inferred.iter_mut().try_for_each(make_largest)?;
            reconcile(sets, inferred, object)
        }
        (_, None) => {
            let is_declared = |path: &str| sets.iter().any(|set| set.pointer == template::pointer(path));
            match templates("", object)
                .into_iter()
                .find(|(path, it)| is_pod_template(it) && !is_declared(path))
            {
                Some((path, _)) => {
                    let path = join("template", path);
                    Err(format!("podSets: the {}'s pod template at {path} is not declared", kind.name))
                }
                None => Ok(sets),
            }
        }
    }
}

/// An AppWrapper cannot grow, so it is admitted with all that a pod set may be scaled up to.
fn make_largest(set: &mut PodSetSpec) -> Result<(), String> {
    match set.grows_to.take().filter(|(_, most)| *most > set.replicas) {
        Some((path, most)) if most > MAX_PODS.unsigned_abs() => {
            return Err(format!(
                "template.{path}: is required in an AppWrapper, since that many are admitted"
            ));
        }
        Some((_, most)) => {
            (set.late, set.replicas, set.follows_completion) = (set.late + most - set.replicas, most, true)
        }
        None => {}
    }
    Ok(())
}

fn declared_set(declared: &ComponentPodSet, object: &Value) -> Result<Located, String> {
    let (path, replicas) = (declared.path.clone(), declared.replicas.unwrap_or(1));
    Ok(Located {
        pointer: pointer(&path, object)
            .ok_or_else(|| format!("path: {path:?} does not lead to a pod template"))?,
        replicas: replicas.try_into().map_err(|_| format!("replicas: {replicas} is not a number of pods"))?,
        annotations: declared.annotations.clone(),
        spec: None,
        path,
    })
}

/// The pointer for a path such as `template.spec.groups[1].template`, if a pod template is there.
fn pointer(path: &str, object: &Value) -> Option<String> {
    let rest = path.strip_prefix("template").filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
    let pointer = template::pointer(rest);
    is_pod_template(object.pointer(&pointer)?).then_some(pointer)
}

fn is_pod_template(value: &Value) -> bool {
    items(&value["spec"]["containers"]).iter().any(Value::is_object)
}

/// Declared pod sets keep their order, which `podSetInfos` follows, and must agree with the template.
fn reconcile(
    mut sets: Vec<Located>,
    inferred: Vec<PodSetSpec>,
    object: &Value,
) -> Result<Vec<Located>, String> {
    let (any_declared, kind) = (!sets.is_empty(), Kind::of_object(object).name);
    for found in inferred {
        let (path, replicas) = (join("template", &found.path), found.replicas);
        let pointer = pointer(&path, object)
            .ok_or_else(|| format!("{path}.spec.containers: there must be at least one"))?;
        match sets.iter_mut().enumerate().find(|(_, set)| set.pointer == pointer) {
            Some((_, set)) if set.replicas == replicas => set.spec = Some(found),
            Some((index, set)) => {
                return Err(format!(
                    "podSets[{index}].replicas: {} declared, but the {kind} makes {replicas}",
                    set.replicas
                ));
            }
            None if any_declared && !found.optional => {
                return Err(format!("podSets: the {kind}'s pods at {path} are not declared"));
            }
            None => sets.push(found.into()),
        }
    }
    match sets.iter().position(|set| set.spec.is_none()) {
        Some(index) => {
            Err(format!("podSets[{index}].path: the {kind} makes no pods from {:?}", sets[index].path))
        }
        None => Ok(sets),
    }
}

/// What an AppWrapper does to each of its pod templates, whatever its admission.
pub(super) fn prepare(pod: &mut Value, wrapper: &str, config: &Config) {
    template::set_labels(pod, [(names::WRAPPER, wrapper)]);
    if let Some(scheduler) = config.appwrapper.scheduler_name.as_deref().filter(|name| !name.is_empty())
        && pod["spec"]["schedulerName"].as_str().is_none_or(str::is_empty)
    {
        section(pod, &["spec"]).insert("schedulerName".into(), scheduler.into());
    }
    template::shun_unhealthy_nodes(pod, &config.appwrapper.autopilot);
}

/// The object to create. An error means that it can never be made.
pub fn build(wrapper: &AppWrapper, index: usize, attempt: u32, config: &Config) -> Result<Value, String> {
    let within = |why: String| format!("spec.components[{index}].{why}");
    let component =
        wrapper.spec.components.get(index).ok_or_else(|| format!("there is no component {index}"))?;
    let mut object = object(component);
    let attempt = attempt.to_string();
    let earlier =
        wrapper.spec.components[..index].iter().map(|each| pod_sets(each).map_or(0, |sets| sets.len()));
    let first_pod_set: usize = if component.pod_set_infos.is_empty() { earlier.sum() } else { 0 };
    for (at, set) in locate(&component.pod_sets, &object).map_err(within)?.iter().enumerate() {
        let Some(pod) = object.pointer_mut(&set.pointer) else { continue };
        match component.pod_set_infos.get(at) {
            Some(info) => {
                drop(template::merge(pod, info).map_err(|why| within(format!("{}.{why}", set.path)))?)
            }
            // Queued or not, a pod says by this label which component it belongs to.
            None => template::set_labels(pod, [(names::POD_SET, (first_pod_set + at).to_string().as_str())]),
        }
        prepare(pod, &wrapper.name_any(), config);
        if let Some(pods) = set.spec.as_ref().and_then(|spec| spec.pods_per_job) {
            section(pod, &["metadata", "annotations"]).insert(PODS_PER_JOB.into(), pods.to_string().into());
        }
        for container in list(pod, &["spec"], "containers") {
            let env = list(container, &[], "env");
            env.retain(|variable| variable["name"] != "MUSTER_ATTEMPT");
            env.push(json!({"name": "MUSTER_ATTEMPT", "value": attempt}));
        }
    }
    if wrapper.annotations().contains_key(names::NOTICE) {
        kinds::of(&Kind::of_object(&object)).add_stop_file(&mut object);
    }
    adopt(&mut object, wrapper).map_err(within)?;
    template::set_labels(&mut object, [(INDEX, index.to_string().as_str()), (ATTEMPT, &attempt)]);
    Ok(object)
}

/// Makes the object the AppWrapper's. It is queued as part of that, and never by itself.
fn adopt(object: &mut Value, wrapper: &AppWrapper) -> Result<(), String> {
    let owner = owner_reference(Kind::of::<AppWrapper>(), &wrapper.metadata);
    let namespace = wrapper.metadata.namespace.as_deref().unwrap_or_default();
    let metadata = section(object, &["metadata"]);
    let named = metadata.insert("namespace".into(), namespace.into());
    if let Some(other) = named.filter(|named| !named.is_null() && named != "" && named != namespace) {
        return Err(format!("template.metadata.namespace: {other} is not the AppWrapper's namespace"));
    }
    metadata.retain(|key, _| !matches!(key.as_str(), "resourceVersion" | "uid"));
    list(object, &["metadata"], "ownerReferences").push(json!(owner));
    template::set_labels(object, [(names::WRAPPER, &*owner.name)]);
    template::remove_from(object, "/metadata/labels", |key, _| key == names::QUEUE);
    let adapter = kinds::of(&Kind::of_object(object));
    adapter.fold(object);
    adapter.info().release(object);
    adapter.wrap(object);
    Ok(())
}

impl From<PodSetSpec> for Located {
    fn from(spec: PodSetSpec) -> Self {
        let (path, pointer) = (join("template", &spec.path), spec.pointer());
        Self { path, pointer, replicas: spec.replicas, annotations: Labels::new(), spec: Some(spec) }
    }
}

impl Located {
    pub fn follows_completion(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.follows_completion)
    }

    /// The pods that come as soon as the object is made.
    pub fn early_replicas(&self) -> u32 {
        self.replicas - self.spec.as_ref().map_or(0, |spec| spec.late)
    }

    /// The annotations that ask for a topology: the declared pod set's, else the template's.
    pub(super) fn topology_annotations(&self, template: &Value) -> Labels {
        let mut declared = self.annotations.clone();
        declared.retain(|key, _| topology::is_request(key));
        if declared.is_empty() { topology::annotations(template) } else { declared }
    }
}
