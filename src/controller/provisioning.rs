//! Serves the provisioning check: its settings, and the requests and templates that have been made.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use super::checks::{Activity, CheckController, Served};
use super::entry::workload_id;
use super::watches::State;
use crate::api::kueue::{
    self, AdmissionCheck, ProvisioningRequestConfig, ProvisioningRequestConfigSpec as Settings,
};
use crate::api::names;
use crate::api::provisioning_request::{CRD, ProvisioningRequest};
use crate::api::watch::{Change, Identity};
use crate::api::write::Write;
use crate::jobs::ownership;
use crate::lifecycle::provisioning::{Made, Step, Subject};
use crate::model::{Name, WorkloadId};

#[derive(Debug, Deserialize)]
pub struct PodTemplate {
    pub metadata: ObjectMeta,
}

#[derive(Debug)]
pub enum ProvisioningEvent {
    Config(Change<ProvisioningRequestConfig>),
    Request(Change<ProvisioningRequest>),
    Template(Change<PodTemplate>),
}

pub struct Provisioning {
    /// Of the watch on requests.
    watch: State,
    configs: BTreeMap<Name, Settings>,
    made: HashMap<WorkloadId, Made>,
    /// The Workload of each request and template, by its UID.
    homes: HashMap<Name, WorkloadId>,
}

impl Default for Provisioning {
    fn default() -> Self {
        Self { watch: State::Absent, configs: BTreeMap::new(), made: HashMap::new(), homes: HashMap::new() }
    }
}

impl Provisioning {
    /// Returns the Workload whose object has changed.
    pub fn observe(&mut self, event: ProvisioningEvent) -> Option<WorkloadId> {
        match event {
            ProvisioningEvent::Config(change) => {
                match change.split() {
                    (id, Some(config)) => self.configs.insert(id.name, config.spec),
                    (id, None) => self.configs.remove(&id.name),
                };
                None
            }
            ProvisioningEvent::Request(change) => {
                let (id, new) = change.split();
                let new = new.and_then(|it| Some((workload_of(&it.metadata)?, it)));
                self.file(id, new, |made| &mut made.requests)
            }
            ProvisioningEvent::Template(change) => {
                let (id, new) = change.split();
                let new = new.and_then(|it| Some((workload_of(&it.metadata)?, it.metadata)));
                self.file(id, new, |made| &mut made.templates)
            }
        }
    }

    fn file<T>(
        &mut self,
        id: Identity,
        new: Option<(WorkloadId, T)>,
        shelf: impl Fn(&mut Made) -> &mut BTreeMap<Name, T>,
    ) -> Option<WorkloadId> {
        let old_home = self.homes.remove(&id.uid);
        if let Some((home, made)) = old_home.as_ref().and_then(|home| Some((home, self.made.get_mut(home)?)))
        {
            shelf(made).remove(&id.name);
            if made.requests.is_empty() && made.templates.is_empty() {
                self.made.remove(home);
            }
        }
        let Some((home, object)) = new else { return old_home };
        shelf(self.made.entry(home.clone()).or_default()).insert(id.name, object);
        self.homes.insert(id.uid, home.clone());
        Some(home)
    }

    pub fn follow_watch(&mut self, state: State) {
        self.watch = state;
    }

    /// Their CRD has gone, and they with it.
    pub fn forget_requests(&mut self) {
        let requests =
            self.made.values_mut().flat_map(|made| std::mem::take(&mut made.requests).into_values());
        for uid in requests.filter_map(|request| request.metadata.uid) {
            self.homes.remove(&*uid);
        }
    }

    fn settings(&self, check: &AdmissionCheck) -> Result<&Settings, (&'static str, String)> {
        let named = check.spec.parameters.as_ref().filter(|it| it.is_provisioning_config());
        let named = named
            .ok_or(("BadParametersRef", "spec.parameters must name a ProvisioningRequestConfig".into()))?;
        let settings = self.configs.get(&*named.name).ok_or_else(|| {
            ("BadParametersRef", format!("ProvisioningRequestConfig {:?} does not exist", named.name))
        })?;
        match &self.watch {
            State::Absent => Err(("NoProvisioningRequests", format!("the CRD {CRD} is not installed"))),
            State::Refused { status: 404, .. } => Err((
                "NoProvisioningRequests",
                format!("the CRD {CRD} does not serve v1, which Cluster Autoscaler has from 1.31"),
            )),
            State::Refused { message, .. } => {
                Err(("NoProvisioningRequests", format!("ProvisioningRequests cannot be watched: {message}")))
            }
            State::Starting | State::Live | State::Down => Ok(settings),
        }
    }

    /// Whether requests may exist that it does not know.
    fn is_blind(&self) -> bool {
        matches!(self.watch, State::Starting | State::Down)
    }
}

/// A template that its request has taken over still names the Workload.
fn workload_of(object: &ObjectMeta) -> Option<WorkloadId> {
    object.labels.as_ref()?.get(names::MANAGED)?;
    let owner = ownership::controller(object)?;
    let name = match &*owner.kind {
        "Workload" => &owner.name,
        _ => object.annotations.as_ref()?.get(names::WORKLOAD)?,
    };
    Some(workload_id(object.namespace.as_ref()?, name))
}

impl CheckController for Provisioning {
    fn controller_name(&self) -> &'static str {
        kueue::PROVISIONING_CONTROLLER
    }

    fn activity(&self, check: &AdmissionCheck) -> Activity {
        match self.settings(check) {
            Err((reason, message)) => Activity::Inactive { reason, message },
            Ok(_) if self.is_blind() => Activity::Unknown,
            Ok(_) => Activity::Active,
        }
    }

    fn reconcile(&self, id: &WorkloadId, subject: &Subject, checks: &mut [Served]) -> Vec<Write> {
        // Behind a preemption gate it has no nodes added.
        let is_new = !self.made.contains_key(id);
        if self.is_blind() || (is_new && subject.workload.has_closed_gate()) {
            return Vec::new();
        }
        let nothing = Made::default();
        let mut step = Step::new(subject, self.made.get(id).unwrap_or(&nothing));
        for (check, state) in checks {
            step.answer(state, self.settings(check).map_err(|(_, message)| message));
        }
        step.finish()
    }
}
