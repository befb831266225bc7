//! Keeps the admission checks of a Workload that holds quota the same as its queue asks for.

use std::collections::BTreeMap;

use crate::api::kueue::{AdmissionCheckState, ClusterQueue, Workload};
use crate::api::time;
use crate::model::{Name, Time};

/// The checks for the flavors that a Workload was given. `None` if it has no admission, or its queue is gone.
#[derive(Default)]
pub struct RequiredChecks(pub(super) Option<Vec<String>>);

impl RequiredChecks {
    pub fn of(workload: &Workload, queues: &BTreeMap<Name, ClusterQueue>) -> Self {
        Self(workload.admission().and_then(|admission| {
            let strategy = &queues.get(&*admission.cluster_queue)?.spec.admission_checks_strategy;
            let flavors = || admission.pod_set_assignments.iter().flat_map(|set| set.flavors.values());
            let rules = strategy.iter().flat_map(|strategy| &strategy.admission_checks).filter(|rule| {
                rule.on_flavors.is_empty() || flavors().any(|flavor| rule.on_flavors.contains(flavor))
            });
            Some(rules.map(|rule| rule.name.clone()).collect())
        }))
    }

    /// Drops the checks that are no longer asked for, and adds the new ones as pending.
    pub(super) fn apply(&self, checks: &mut Vec<AdmissionCheckState>, now: Time) {
        let Some(required) = &self.0 else { return };
        checks.retain(|check| required.contains(&check.name));
        for name in required {
            if checks.iter().all(|check| check.name != *name) {
                checks.push(pending_check(name, &[], now));
            }
        }
    }
}

pub(super) fn pending_check(name: &str, earlier: &[AdmissionCheckState], now: Time) -> AdmissionCheckState {
    AdmissionCheckState {
        name: name.into(),
        last_transition_time: Some(time::from_model(now)),
        retry_count: earlier.iter().find(|check| check.name == name).and_then(|check| check.retry_count),
        ..AdmissionCheckState::default()
    }
}
