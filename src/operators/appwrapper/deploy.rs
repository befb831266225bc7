//! Creating an AppWrapper's components, and telling which object is which component.

use serde_json::json;

use super::status::{DEPLOYED, Draft, is_component_done};
use super::{LiveComponent, Permit, Refusal, Seen, health, retry};
use crate::api::appwrapper::{AppWrapper, ComponentPodSet, ComponentStatus, Phase};
use crate::api::write::{Target, Write};
use crate::jobs::component;
use crate::lifecycle::layout::Layout;
use crate::lifecycle::pods::Fault;
use crate::lifecycle::request::{Clock, Request, SETTLING, Sequence};
use crate::model::after;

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
            ..ComponentStatus::default()
        }
    }

    /// The name of the object, once it is known.
    pub fn name_in<'a>(&'a self, wrapper: &'a AppWrapper, index: usize) -> &'a str {
        let recorded = wrapper.status.as_ref().and_then(|status| status.component_status.get(index));
        recorded.filter(|_| self.name.is_empty()).map_or(&self.name, |status| &status.name)
    }

    /// The object that is component `index` of the AppWrapper.
    pub fn find<'a>(
        &self,
        wrapper: &AppWrapper,
        index: usize,
        parts: &'a [LiveComponent],
    ) -> Option<&'a LiveComponent> {
        let name = self.name_in(wrapper, index);
        let mut of_its_kind = parts.iter().filter(|part| part.target.kind == self.kind);
        of_its_kind
            .find(|part| if name.is_empty() { part.index == Some(index) } else { part.target.name == name })
    }
}

pub fn resume(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Sequence {
    let found = |index: usize| seen.layout[index].find(seen.wrapper, index, seen.parts);
    let missing: Vec<usize> = (0..seen.layout.len()).filter(|index| found(*index).is_none()).collect();
    let Some(&next) = missing.first() else {
        // One write can say both that it runs and that its pods are ready, if those are quick.
        if seen.permit == Permit::Run && health::is_untroubled(seen) {
            if health::is_ready(seen, clock) {
                draft.ready();
            } else if !clock.reached(after(draft.since(DEPLOYED), SETTLING)) {
                return Vec::new();
            }
        }
        for (index, layout) in seen.layout.iter().enumerate() {
            found(index).into_iter().for_each(|part| draft.component_created(index, layout, &part.target));
        }
        draft.status.phase = Some(Phase::Running);
        return Vec::new();
    };
    let attempt = draft.status.attempt.unwrap_or(1);
    let built: Result<Vec<_>, _> =
        missing.iter().map(|index| component::build(seen.wrapper, *index, attempt, seen.config)).collect();
    let refusal = match &built {
        Err(message) => Some(Refusal { message: message.clone(), fatal: true }),
        Ok(_) => seen.observed.component_refusal.clone(),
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
    objects.map(|object| vec![Request::Component(Write::create(namespace, object))]).collect()
}

/// The components that are not there, but for those that have done their work.
pub fn missing<'a>(seen: &Seen<'a>) -> impl Iterator<Item = (usize, Option<&'a LiveComponent>)> {
    let found = seen
        .layout
        .iter()
        .enumerate()
        .map(|(index, layout)| (index, layout.find(seen.wrapper, index, seen.parts)));
    found.filter(|(index, part)| {
        part.is_none_or(|part| part.deleting) && !is_component_done(seen.wrapper, *index)
    })
}

/// A component that someone has replaced has lost its label and its owner, and its watch no longer
/// shows it. This gives them back, or finds that it is really gone.
pub fn reclaim(seen: &Seen) -> Sequence {
    let requests = |index: usize| {
        let status = seen.wrapper.status.as_ref().filter(|status| status.phase == Some(Phase::Running))?;
        let (layout, namespace) = (&seen.layout[index], seen.wrapper.metadata.namespace.as_deref()?);
        let uid = status.component_status.get(index)?.uid.as_deref().unwrap_or_default();
        let target = Target::named(layout.kind.clone(), namespace, layout.name_in(seen.wrapper, index), uid);
        let built = component::build(seen.wrapper, index, status.attempt.unwrap_or(1), seen.config).ok()?;
        let [labels, owners] = ["labels", "ownerReferences"].map(|field| &built["metadata"][field]);
        let marks = json!({"metadata": {"labels": labels, "ownerReferences": owners}});
        Some([Request::Component(target.clone().patch(marks)), Request::Confirm(target)])
    };
    let unseen = missing(seen).filter(|(_, part)| part.is_none() && !seen.observed.missing);
    vec![unseen.filter_map(|(index, _)| requests(index)).flatten().collect()]
}
