//! The Services or the autoscalers that PyTorchJobs control.

use std::collections::{BTreeSet, HashMap};

use super::watches::Outline;
use crate::api::watch::Change;
use crate::jobs::kinds::pytorchjob;
use crate::model::Name;

#[derive(Default)]
pub struct Dependents {
    /// By namespace and name: its UID, and its job's.
    by_name: HashMap<(Name, Name), (Name, Name)>,
    by_job: HashMap<Name, BTreeSet<Name>>,
}

impl Dependents {
    pub fn of(&self, job: &str) -> Vec<Name> {
        self.by_job.get(job).into_iter().flatten().cloned().collect()
    }

    /// Its UID, and its job's.
    pub fn get(&self, namespace: &Name, name: &str) -> Option<&(Name, Name)> {
        self.by_name.get(&(namespace.clone(), name.into()))
    }

    /// Returns the jobs that gain or lose one.
    pub fn apply(&mut self, change: Change<Outline>) -> [Option<Name>; 2] {
        let (id, outline) = change.split();
        let key = (id.namespace, id.name);
        let before = self.by_name.remove(&key).map(|(_, job)| job);
        if let Some(job) = &before
            && self.by_job.get_mut(job).is_some_and(|names| names.remove(&key.1) && names.is_empty())
        {
            self.by_job.remove(job);
        }
        let owner = outline.as_ref().and_then(|outline| outline.metadata.controller());
        let after = owner
            .filter(|owner| owner.kind == pytorchjob::INFO.name)
            .map(|owner| Name::from(owner.uid.as_str()));
        if let Some(job) = &after {
            self.by_job.entry(job.clone()).or_default().insert(key.1.clone());
            self.by_name.insert(key, (id.uid, job.clone()));
        }
        [before, after]
    }
}
