//! The objects from which jobs take their pod templates, such as Kubeflow Trainer's runtimes.

use std::collections::BTreeMap;

use serde_json::Value;

use super::watches::Watches;
use crate::api::watch::Identity;
use crate::api::write::Kind;
use crate::jobs::{Job, references};
use crate::model::Name;

/// By kind, namespace and name: what is copied of each into the jobs that refer to it.
#[derive(Default)]
pub struct Referents(BTreeMap<(Kind, Name, Name), String>);

impl Referents {
    /// Says whether that changed anything.
    pub fn set(&mut self, kind: Kind, id: &Identity, object: Option<Value>) -> bool {
        let (key, new) =
            ((kind, id.namespace.clone(), id.name.clone()), object.as_ref().map(references::excerpt));
        let old = self.0.remove(&key);
        self.0.extend(new.clone().map(|new| (key, new)));
        old != new
    }

    pub fn forget_kind(&mut self, kind: &Kind) {
        self.0.retain(|key, _| key.0 != *kind);
    }

    /// The job with the copies that it should have. A started job keeps those that it was admitted with.
    pub fn copy_into(&self, job: &Job, watches: &Watches) -> Value {
        let mut object = job.value();
        for reference in job.adapter.references(&object) {
            let kind = reference.kind.kind();
            let is_settled = !job.is_suspended() && reference.copy(&object).is_some();
            if !is_settled && watches.sees(&kind) == Some(true) {
                let namespace = job.meta().namespace.as_deref().filter(|_| reference.is_namespaced);
                let key = (kind, namespace.unwrap_or_default().into(), reference.name.as_str().into());
                reference.set_copy(&mut object, self.0.get(&key).map(String::as_str));
            }
        }
        object
    }
}
