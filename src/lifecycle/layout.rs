//! What is read once from the spec of a bare job, or from the template of a component.

use crate::api::appwrapper::Component;
use crate::api::write::Kind;
use crate::jobs::Job;
use crate::jobs::component::{self, Located};
use crate::jobs::kinds::{self, Completion, Traits};

#[derive(Clone, Debug)]
pub struct Layout {
    pub kind: Kind,
    /// Empty with `generateName`.
    pub name: String,
    pub pod_sets: Vec<Located>,
    pub traits: Traits,
}

impl Layout {
    pub fn of_component(component: &Component) -> Self {
        let object = component::object(component);
        let kind = Kind::of_object(&object);
        // Building such a component fails with the same reason.
        let pod_sets = component::locate(&component.pod_sets, &object).unwrap_or_default();
        let adapter = if pod_sets.is_empty() { kinds::known(&kind) } else { Some(kinds::of(&kind)) };
        Self {
            name: object["metadata"]["name"].as_str().unwrap_or_default().into(),
            traits: adapter.map(|adapter| adapter.traits(&object)).unwrap_or_default(),
            kind,
            pod_sets,
        }
    }

    pub fn of_job(job: &Job) -> Self {
        let object = job.value();
        let mut sets = job.adapter.pod_sets(&object).unwrap_or_default();
        for set in sets.iter_mut().filter(|set| set.may_miss_admission) {
            (set.late, set.follows_completion) = (set.replicas, true);
        }
        let pod_sets = sets.into_iter().map(Located::from).collect();
        Self {
            kind: job.info().kind(),
            name: job.name().into(),
            traits: job.adapter.traits(&object),
            pod_sets,
        }
    }

    /// False for an object, such as a ConfigMap, that neither runs pods nor ends.
    pub fn does_work(&self) -> bool {
        !self.pod_sets.is_empty() || self.traits.completion != Completion::Never
    }

    pub fn replicas(&self) -> u32 {
        self.pod_sets.iter().map(|set| set.replicas).fold(0, u32::saturating_add)
    }

    /// The pods that should run once the early ones are ready.
    pub fn due_replicas(&self) -> u32 {
        if self.pod_sets.iter().any(Located::follows_completion) {
            self.early_replicas()
        } else {
            self.replicas()
        }
    }

    pub fn early_replicas(&self) -> u32 {
        self.pod_sets.iter().map(Located::early_replicas).fold(0, u32::saturating_add)
    }
}

/// Which of these has the pod set. An AppWrapper's pod sets are numbered, at the end of their names.
pub fn position(layout: &[Layout], pod_set: Option<&str>) -> Option<usize> {
    let owners = || layout.iter().enumerate().flat_map(|(at, each)| each.pod_sets.iter().map(move |_| at));
    let number = pod_set.and_then(|name| name.rsplit('-').next()?.parse().ok());
    number.and_then(|number| owners().nth(number)).or_else(|| owners().next())
}
