//! The pods that belong to a job, found by each way in which they say so.

use std::collections::{BTreeSet, HashMap};

use super::entry::{Objects, workload_id};
use crate::jobs::kinds::{self, Hold, KindInfo};
use crate::model::{Name, Pod, WorkloadId};

/// A way in which a pod says whose it is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Tie {
    Wrapper(Name, Name),
    /// Its controller, or the pod itself if it is a job.
    Owner(Name),
    Workload(WorkloadId),
}

pub fn ties(pod: &Pod) -> impl Iterator<Item = Tie> + use<> {
    let owner = pod.owner.as_ref().filter(|owner| {
        let is_queued = |kind: &KindInfo| kind.hold != Hold::Gate || pod.is_queued_itself;
        kinds::queueable().any(|it| *it.info().name == *owner.kind && is_queued(it.info()))
    });
    let itself = Some(&pod.uid).filter(|_| pod.is_queued_itself);
    let owners = [owner.map(|owner| &owner.uid), itself].map(|uid| uid.cloned().map(Tie::Owner));
    let wrapper = pod.wrapper.clone().map(|name| Tie::Wrapper(pod.namespace.clone(), name));
    let workload = pod.workload.as_ref().map(|name| Tie::Workload(workload_id(&pod.namespace, name)));
    owners.into_iter().chain([wrapper, workload]).flatten()
}

/// Other pods are known only to the scheduler.
#[derive(Default)]
pub struct PodIndex {
    by_uid: HashMap<Name, Box<Pod>>,
    /// Each pod's name and UID.
    by_tie: HashMap<Tie, BTreeSet<(Name, Name)>>,
}

impl PodIndex {
    /// In order of name.
    pub fn of(&self, objects: &Objects) -> Vec<&Pod> {
        let owners =
            objects.parts.iter().filter(|part| part.job.is_some()).map(|part| Name::from(&*part.target.uid));
        let owners = owners.chain([objects.id.clone()]).map(Tie::Owner);
        let wrapper = objects.wrapper_name().map(|name| Tie::Wrapper(objects.namespace.clone(), name.into()));
        let ties = owners.chain(wrapper).chain(objects.workload_id().map(Tie::Workload));
        let mut sets: Vec<_> = ties.filter_map(|tie| self.by_tie.get(&tie)).collect();
        // Most pods have every tie of their job.
        sets.dedup();
        let mut found: Vec<_> = sets.into_iter().flatten().collect();
        found.sort();
        found.dedup();
        let mut pods: Vec<&Pod> = found.into_iter().map(|(_, uid)| &*self.by_uid[uid]).collect();
        // The label names an AppWrapper, and a deleted one may have a successor of the same name.
        if let (None, Some(workload), Some(_)) =
            (objects.wrapper(), &objects.workload, objects.wrapper_name())
        {
            pods.retain(|pod| {
                pod.wrapper.is_none() || pod.workload.as_deref() == workload.metadata.name.as_deref()
            });
        }
        // A bare job's template may have a copy of an AppWrapper's label.
        let is_a_bare_jobs =
            |pod: &Pod| pod.workload.as_ref().is_some_and(|name| !name.starts_with("appwrapper-"));
        pods.retain(|pod| {
            pod.namespace == objects.namespace && !(objects.wrapper().is_some() && is_a_bare_jobs(pod))
        });
        pods
    }

    pub fn all(&self) -> impl Iterator<Item = &Pod> {
        self.by_uid.values().map(AsRef::as_ref)
    }

    pub fn insert(&mut self, pod: Box<Pod>) {
        for tie in ties(&pod) {
            self.by_tie.entry(tie).or_default().insert((pod.name.clone(), pod.uid.clone()));
        }
        self.by_uid.insert(pod.uid.clone(), pod);
    }

    pub fn remove(&mut self, uid: &str) -> Option<Box<Pod>> {
        let pod = self.by_uid.remove(uid)?;
        let key = (pod.name.clone(), pod.uid.clone());
        for tie in ties(&pod) {
            if self.by_tie.get_mut(&tie).is_some_and(|tied| tied.remove(&key) && tied.is_empty()) {
                self.by_tie.remove(&tie);
            }
        }
        Some(pod)
    }
}
