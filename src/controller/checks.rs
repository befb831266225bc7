//! The seam for admission checks that muster serves itself.

use std::collections::BTreeMap;

use super::Controller;
use super::fleet::Fleet;
use super::provisioning::Provisioning;
use super::work_queue::Key;
use crate::api::kueue::{AdmissionCheck, AdmissionCheckState};
use crate::api::time;
use crate::api::write::Write;
use crate::lifecycle::provisioning::Subject;
use crate::lifecycle::workload::{self, EVICTED, FINISHED};
use crate::model::{Name, Time, WorkloadId};

/// An AdmissionCheck, and what it says of one Workload.
pub type Served<'a> = (&'a AdmissionCheck, AdmissionCheckState);

/// Whether a check can be answered. A queue that names one that cannot admits nothing.
pub enum Activity {
    Active,
    Inactive {
        reason: &'static str,
        message: String,
    },
    /// What is stored stands.
    Unknown,
}

/// Answers for the AdmissionChecks that name it as their controller.
pub trait CheckController {
    fn controller_name(&self) -> &'static str;

    fn activity(&self, check: &AdmissionCheck) -> Activity;

    /// Called whenever a Workload is reconciled. It changes the states, which are then stored, and returns its
    /// other writes. A Workload that holds no quota has no `checks`, and what was made for it can go.
    fn reconcile(&self, id: &WorkloadId, subject: &Subject, checks: &mut [Served]) -> Vec<Write>;
}

/// Every other check belongs to a controller outside muster.
#[derive(Default)]
pub struct Checks {
    pub provisioning: Provisioning,
    /// Its check decides where a job runs, and so is answered by `reconciler::dispatch`.
    pub fleet: Fleet,
}

impl Checks {
    fn controllers(&self) -> [&dyn CheckController; 1] {
        [&self.provisioning]
    }

    /// `None` if it is not served here.
    pub fn activity(&self, check: &AdmissionCheck) -> Option<Activity> {
        let serving =
            self.controllers().into_iter().find(|it| it.controller_name() == check.spec.controller_name);
        serving
            .map(|it| it.activity(check))
            .or_else(|| check.dispatches().then(|| self.fleet.activity(check)))
    }

    /// The states of the Workload's checks that are served here, and what else they ask for.
    pub fn reconcile(
        &self,
        id: &WorkloadId,
        subject: &Subject,
        all: &BTreeMap<Name, AdmissionCheck>,
        now: Time,
    ) -> (Vec<AdmissionCheckState>, Vec<Write>) {
        let workload = subject.workload;
        let is_held = workload::is_reserved(workload)
            && ![EVICTED, FINISHED].iter().any(|end| workload::holds(workload, end));
        let stored = workload.status.as_ref().filter(|_| is_held).map_or(&[][..], |it| &it.admission_checks);
        let (mut states, mut writes) = (Vec::new(), Vec::new());
        for controller in self.controllers() {
            let known = stored.iter().filter_map(|state| Some((all.get(&*state.name)?, state.clone())));
            let mut own: Vec<Served> = known
                .filter(|(check, _)| check.spec.controller_name == controller.controller_name())
                .collect();
            writes.extend(controller.reconcile(id, subject, &mut own));
            states.extend(own.into_iter().map(|(_, state)| state));
        }
        for state in &mut states {
            if stored.iter().any(|before| before.name == state.name && before.state != state.state) {
                state.last_transition_time = Some(time::from_model(now));
            }
        }
        (states, writes)
    }
}

impl Controller {
    /// Something that the served checks depend on has changed.
    pub(super) fn review_checks(&mut self) {
        self.checks.provisioning.follow_watch(self.watches.of_provisioning_requests());
        let keys: Vec<Key> = self.setup_cache.checks.keys().cloned().map(Key::Check).collect();
        keys.into_iter().for_each(|key| self.add_setup(key));
        let checked = self.cache.unpacked().filter(|(_, entry)| {
            let status = entry.objects.workload.as_ref().and_then(|workload| workload.status.as_ref());
            status.is_some_and(|status| !status.admission_checks.is_empty() || status.cluster_name.is_some())
                || entry.objects.job().is_some_and(|job| job.is_dispatched())
        });
        self.cache.touched.extend(Vec::from_iter(checked.map(|(id, _)| id.clone())));
    }
}
