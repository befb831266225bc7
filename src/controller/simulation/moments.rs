//! Aims faults at the moments when they hurt most, which chance alone would seldom hit.

use serde_json::Value;

use super::api_server::Change;
use super::edits::Edit;
use super::faults::Fault;
use super::jobs::Kind;
use super::objects::{OWNER_UID, Object};
use super::{Action, World};

impl World {
    /// A job is disturbed as it is admitted or evicted, or ends just then.
    pub(super) fn watch_for_moments(&mut self, Change { key, before, after, .. }: &Change) {
        let (Some(old), Some(new), "Workload") = (before, after, &*key.0) else { return };
        let Some(job) = self.job_with_uid(new.text(OWNER_UID)) else { return };
        let begins = |condition| new.holds(condition) && !old.holds(condition);
        if begins("Evicted") && self.mishap(4) {
            self.hurry(job);
        } else if (begins("Admitted") || begins("Evicted")) && self.mishap(12) {
            let action = match self.random.u8(..3) {
                0 => Action::Edit(job, self.random.choice(Edit::ALL).unwrap()),
                1 => Action::Administer,
                _ => Action::Strike(self.random_fault()),
            };
            let slowest = if self.random.bool() { 100 } else { 2000 };
            self.after(0..slowest, action);
        }
    }

    /// The programs of a job end now, as they would have later.
    pub(super) fn hurry(&mut self, job: usize) {
        if self.plans[job].kind == Kind::Deployment {
            return;
        }
        let running =
            self.processes.iter().filter(|(_, it)| it.job == job && it.runs() && !it.was_told_to_stop);
        let exits: Vec<_> =
            running.map(|(uid, it)| Action::Exit(uid.clone(), it.will_crash.into())).collect();
        exits.into_iter().for_each(|exit| self.after(0..80, exit));
    }

    /// The last program of a job has done its work, and its kubelet reports that in `millis`.
    pub(super) fn at_the_finish(&mut self, job: usize, millis: i64) {
        if !self.mishap(5) {
            return;
        }
        let action = match self.random.u8(..8) {
            0 => Action::Strike(Fault::KillLeader),
            1 => Action::Strike(Fault::CollectFinishedPods),
            2 => Action::Edit(job, self.random.choice(Edit::ALL).unwrap()),
            _ => Action::Edit(job, self.random.choice(Edit::EVICTIONS).unwrap()),
        };
        self.after(millis - 100..millis + 40, action);
    }

    /// A node that is in use is drained while nobody leads.
    pub(super) fn strike_unseen(&mut self) {
        let is_running = |pod: &Value| pod.phase() == "Running";
        let nodes = self.api.list("Pod").filter(|pod| is_running(pod)).map(|pod| pod.node().to_owned());
        if let Some(node) = self.random.choice(nodes.collect::<Vec<_>>()) {
            self.after(0..3000, Action::Strike(Fault::Drain(node)));
        }
    }
}
