//! The seam for admission checks that muster serves itself.

use std::collections::BTreeMap;

use crate::api::kueue::{AdmissionCheck, AdmissionCheckState, Workload};
use crate::api::time;
use crate::api::write::Write;
use crate::lifecycle::request::Clock;
use crate::lifecycle::workload::{self, EVICTED, FINISHED};
use crate::model::Name;

/// Answers for the AdmissionChecks that name it as their controller.
pub trait CheckController: Send {
    fn controller_name(&self) -> &'static str;

    /// Called whenever a Workload that holds quota is reconciled. It changes `state`, which is then
    /// stored, and returns its other writes. A deadline that it asks the clock about has it called again.
    fn reconcile(
        &self,
        check: &AdmissionCheck,
        workload: &Workload,
        state: &mut AdmissionCheckState,
        clock: &mut Clock,
    ) -> Vec<Write>;
}

/// With none, every check belongs to a controller outside muster.
#[derive(Default)]
pub struct Checks(pub Vec<Box<dyn CheckController>>);

impl Checks {
    pub fn serving(&self, check: &AdmissionCheck) -> Option<&dyn CheckController> {
        self.0.iter().map(AsRef::as_ref).find(|it| it.controller_name() == check.spec.controller_name)
    }

    /// The states of the Workload's checks that are served here, and what else they ask for.
    pub fn reconcile(
        &self,
        workload: &Workload,
        all: &BTreeMap<Name, AdmissionCheck>,
        clock: &mut Clock,
    ) -> (Vec<AdmissionCheckState>, Vec<Write>) {
        let is_held = workload::is_reserved(workload)
            && ![EVICTED, FINISHED].iter().any(|end| workload::holds(workload, end));
        let (mut states, mut writes) = (Vec::new(), Vec::new());
        for stored in workload.status.iter().filter(|_| is_held).flat_map(|status| &status.admission_checks) {
            let Some(check) = all.get(&*stored.name) else { continue };
            let Some(controller) = self.serving(check) else { continue };
            let mut state = stored.clone();
            writes.extend(controller.reconcile(check, workload, &mut state, clock));
            if state.state != stored.state {
                state.last_transition_time = Some(time::from_model(clock.now));
            }
            states.push(state);
        }
        (states, writes)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::kueue::CheckState;
    use crate::lifecycle::samples::at;

    struct ReadyAt(i64);

    impl CheckController for ReadyAt {
        fn controller_name(&self) -> &'static str {
            "example.com/clock"
        }

        fn reconcile(
            &self,
            _: &AdmissionCheck,
            _: &Workload,
            state: &mut AdmissionCheckState,
            clock: &mut Clock,
        ) -> Vec<Write> {
            state.state = if clock.reached(at(self.0)) { CheckState::Ready } else { CheckState::Pending };
            Vec::new()
        }
    }

    #[test]
    fn a_served_check_answers_only_for_itself_and_may_ask_to_be_woken() {
        let check =
            |controller| serde_json::from_value(json!({"spec": {"controllerName": controller}})).unwrap();
        let all =
            [("ours".into(), check("example.com/clock")), ("theirs".into(), check("example.com/other"))]
                .into();
        let status = json!({"admission": {}, "admissionChecks": [{"name": "theirs"}, {"name": "ours"}]});
        let workload = serde_json::from_value(json!({"status": status})).unwrap();
        for (second, expected, wake_at) in
            [(0, CheckState::Pending, Some(at(9))), (9, CheckState::Ready, None)]
        {
            let mut clock = Clock::new(at(second));
            let (states, _) = Checks(vec![Box::new(ReadyAt(9))]).reconcile(&workload, &all, &mut clock);
            let states: Vec<_> = states.iter().map(|it| (&*it.name, it.state)).collect();
            assert_eq!((states, clock.wake_at), (vec![("ours", expected)], wake_at));
        }
    }
}
