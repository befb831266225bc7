//! The Services or the autoscalers that have been made for PyTorchJobs.
//!
//! A wrapped job's Services are controlled by its AppWrapper, so that they outlast an attempt.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::watches::Outline;
use crate::api::watch::Change;
use crate::api::write::{Kind, Target, Write};
use crate::jobs::kinds::pytorchjob::{self, JOB_NAME};
use crate::jobs::{component, ownership};
use crate::model::Name;

#[derive(Default)]
pub struct Dependents {
    /// By namespace and name: its UID, and its owner.
    by_name: HashMap<(Name, Name), (Name, Name)>,
    /// By its controller's UID or else `orphanage`, and then by name: the name of the job that it serves.
    by_owner: HashMap<Name, BTreeMap<Name, Name>>,
}

fn orphanage(namespace: &str, job: &str) -> Name {
    format!("{namespace}/{job}").into()
}

impl Dependents {
    /// The name of each that this owner controls, and that of its job.
    pub fn of(&self, owner: &str) -> impl Iterator<Item = (&Name, &Name)> + use<'_> {
        self.by_owner.get(owner).into_iter().flatten()
    }

    /// Those that were made for a job of this name, and have no owner.
    pub fn orphans(&self, namespace: &str, job: &str) -> impl Iterator<Item = (&Name, &Name)> + use<'_> {
        self.of(&orphanage(namespace, job))
    }

    /// The write that deletes the one of this name, if there is one.
    pub fn delete(&self, kind: Kind, namespace: &Name, name: &str) -> Option<Write> {
        let (uid, _) = self.by_name.get(&(namespace.clone(), name.into()))?;
        Some(Target::named(kind, namespace, name, uid).delete())
    }

    /// Returns the owners that gain or lose one.
    pub fn apply(&mut self, change: Change<Outline>) -> [Option<Name>; 2] {
        let (id, outline) = change.split();
        let key = (id.namespace, id.name);
        let before = self.by_name.remove(&key).map(|(_, owner)| owner);
        if let Some(owner) = &before
            && self.by_owner.get_mut(owner).is_some_and(|all| all.remove(&key.1).is_some() && all.is_empty())
        {
            self.by_owner.remove(owner);
        }
        let Some(Outline { metadata, .. }) = outline else { return [before, None] };
        let job = metadata.labels.get(JOB_NAME).map(String::as_str);
        let is_component = metadata.labels.contains_key(component::INDEX);
        let uid = |owner: &OwnerReference| Name::from(owner.uid.as_str());
        let (owner, job) = match (metadata.controller(), job) {
            (Some(owner), _) if owner.kind == pytorchjob::INFO.name => (uid(owner), owner.name.as_str()),
            (Some(owner), Some(job)) if ownership::is_wrapper(owner) && !is_component => (uid(owner), job),
            (None, Some(job)) if metadata.owner_references.is_empty() => (orphanage(&key.0, job), job),
            _ => return [before, None],
        };
        self.by_owner.entry(owner.clone()).or_default().insert(key.1.clone(), job.into());
        self.by_name.insert(key, (id.uid, owner.clone()));
        [before, Some(owner)]
    }
}
