//! Creating an AppWrapper's components, and telling which object is which component.

use super::status::{DEPLOYED, Draft};
use super::{Part, Permit, Refusal, Seen, retry};
use crate::api::appwrapper::{AppWrapper, ComponentPodSet, ComponentStatus, Phase};
use crate::api::write::{Kind, Write};
use crate::kinds::component::{self, Located};
use crate::lifecycle::gang::Fault;
use crate::lifecycle::task::{Clock, Stages, Task};

/// What is read once from a component's template, which never changes.
#[derive(Clone, Debug)]
pub struct Layout {
    pub kind: Kind,
    /// Empty with `generateName`.
    pub name: String,
    pub pod_sets: Vec<Located>,
}

pub fn layout(wrapper: &AppWrapper) -> Vec<Layout> {
    let components = wrapper.spec.components.iter().map(|component| {
        let template = component.template.value();
        Layout {
            kind: Kind::of_object(&template),
            name: template["metadata"]["name"].as_str().unwrap_or_default().into(),
            // Building such a component fails with the same reason.
            pod_sets: component::pod_sets(component).unwrap_or_default(),
        }
    });
    components.collect()
}

impl Layout {
    pub fn status(&self) -> ComponentStatus {
        let pod_sets = self.pod_sets.iter().map(|located| ComponentPodSet {
            path: located.path.clone(),
            replicas: i32::try_from(located.replicas).ok(),
            ..ComponentPodSet::default()
        });
        ComponentStatus {
            name: self.name.clone(),
            kind: self.kind.name.clone(),
            api_version: self.kind.api_version.clone(),
            pod_sets: pod_sets.collect(),
            conditions: Vec::new(),
        }
    }

    pub fn replicas(&self) -> u32 {
        self.pod_sets.iter().fold(0, |sum, located| sum.saturating_add(located.replicas))
    }

    /// The name of the object, once it is known.
    pub fn name_in<'a>(&'a self, wrapper: &'a AppWrapper, index: usize) -> &'a str {
        let recorded = wrapper.status.as_ref().and_then(|status| status.component_status.get(index));
        recorded.filter(|_| self.name.is_empty()).map_or(&self.name, |status| &status.name)
    }

    /// The object that is component `index` of the AppWrapper.
    pub fn find<'a>(&self, wrapper: &AppWrapper, index: usize, parts: &'a [Part]) -> Option<&'a Part> {
        let name = self.name_in(wrapper, index);
        let mut of_its_kind = parts.iter().filter(|part| part.target.kind == self.kind);
        of_its_kind
            .find(|part| if name.is_empty() { part.index == Some(index) } else { part.target.name == name })
    }
}

pub fn resume(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Stages {
    let found = |index: usize| seen.layout[index].find(seen.wrapper, index, seen.parts);
    let missing: Vec<usize> = (0..seen.layout.len()).filter(|index| found(*index).is_none()).collect();
    let Some(&next) = missing.first() else {
        for (index, layout) in seen.layout.iter().enumerate() {
            draft.component_created(index, layout, found(index).map_or("", |part| &part.target.name));
        }
        draft.status.phase = Some(Phase::Running);
        return Vec::new();
    };
    let attempt = draft.status.attempt.unwrap_or(1);
    let built: Result<Vec<_>, _> =
        missing.iter().map(|index| component::build(seen.wrapper, *index, attempt, seen.config)).collect();
    let refusal = match &built {
        Err(message) => Some(Refusal { message: message.clone(), fatal: true }),
        Ok(_) => seen.findings.component_refusal.clone(),
    };
    if let Some(Refusal { message, fatal }) = refusal {
        draft.component_refused(next, &message);
        let fault = Fault::of_job("CreateFailed", format!("a component cannot be created: {message}"));
        if fatal {
            draft.fail(seen, fault.cause, &fault, "trying again cannot help");
            return Vec::new();
        }
        if clock.elapsed(draft.since(DEPLOYED), seen.policy.admission_grace) {
            retry(seen, draft, fault.cause, &fault);
            return Vec::new();
        }
    }
    let namespace = seen.wrapper.metadata.namespace.as_deref().unwrap_or_default();
    let objects = built.into_iter().flatten().filter(|_| seen.permit == Permit::Run);
    objects.map(|object| vec![Task::Component(Write::create(namespace, object))]).collect()
}
