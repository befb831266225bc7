//! The placeholder pods that exist, which are kept apart from all other pods.
//!
//! They take no room in the scheduler's ledger, where their gang has slots instead. kube-scheduler binds them
//! wherever they fit, which may be in another gang's slot, so they give way to any job's pod that waits for
//! their node.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::entry::workload_id;
use crate::api::watch::Change;
use crate::lifecycle::placeholder;
use crate::model::{Name, Pod, WorkloadId};

#[derive(Default)]
pub struct Placeholders {
    /// Each Workload's, by UID.
    by_workload: HashMap<WorkloadId, BTreeMap<Name, Box<Pod>>>,
    homes: HashMap<Name, WorkloadId>,
    /// The node of each job's pod that kube-scheduler cannot bind to it, by the pod's UID.
    stuck: HashMap<Name, Name>,
    /// The same pods by node.
    wanted: HashMap<Name, HashSet<Name>>,
}

impl Placeholders {
    /// Takes in a change to any pod. To everyone else, a placeholder is a pod that is gone.
    /// Also returns the Workloads whose placeholders must be looked at.
    pub fn sift(&mut self, change: Change<Box<Pod>>) -> (Change<Box<Pod>>, Vec<WorkloadId>) {
        let (id, new) = change.split();
        let mut affected = Vec::from_iter(self.remove(&id.uid));
        let Some(pod) = new else {
            self.set_stuck(&id.uid, None);
            return (Change::Gone(id), affected);
        };
        if let Some(home) = placeholder::owner(&pod).map(|name| workload_id(&pod.namespace, name)) {
            self.homes.insert(id.uid.clone(), home.clone());
            self.by_workload.entry(home.clone()).or_default().insert(id.uid.clone(), pod);
            affected.push(home);
            return (Change::Gone(id), affected);
        }
        let is_stuck = pod.workload.is_some() && pod.unschedulable.is_some() && pod.node.is_none();
        let node = pod.pinned_to.as_ref().filter(|_| is_stuck && !pod.is_terminating() && !pod.is_finished());
        self.set_stuck(&id.uid, node);
        if node.is_some() {
            let here =
                self.by_workload.iter().filter(|(_, all)| all.values().any(|it| it.node.as_ref() == node));
            affected.extend(here.map(|(id, _)| id.clone()));
        }
        (Change::Set(id, pod), affected)
    }

    fn remove(&mut self, uid: &Name) -> Option<WorkloadId> {
        let home = self.homes.remove(uid)?;
        if self.by_workload.get_mut(&home).is_some_and(|all| all.remove(uid).is_some() && all.is_empty()) {
            self.by_workload.remove(&home);
        }
        Some(home)
    }

    fn set_stuck(&mut self, uid: &Name, node: Option<&Name>) {
        if let Some(old) = self.stuck.remove(uid)
            && self.wanted.get_mut(&old).is_some_and(|pods| pods.remove(uid) && pods.is_empty())
        {
            self.wanted.remove(&old);
        }
        if let Some(node) = node {
            self.stuck.insert(uid.clone(), node.clone());
            self.wanted.entry(node.clone()).or_default().insert(uid.clone());
        }
    }

    /// Those of a Workload that are not being deleted.
    pub fn of(&self, workload: impl FnOnce() -> Option<WorkloadId>) -> Vec<&Pod> {
        let own =
            (!self.by_workload.is_empty()).then(workload).flatten().and_then(|id| self.by_workload.get(&id));
        own.into_iter()
            .flat_map(BTreeMap::values)
            .map(AsRef::as_ref)
            .filter(|pod| !pod.is_terminating())
            .collect()
    }

    /// Whether a job's pod waits for the node that it is on.
    pub fn is_in_the_way(&self, placeholder: &Pod) -> bool {
        placeholder.node.as_ref().is_some_and(|node| self.wanted.contains_key(node))
    }
}
