//! GPUs that are used outside every queue.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::cache::Cache;
use crate::api::watch::Change;
use crate::lifecycle::workload;
use crate::model::{Amount, Name, Pod};
use crate::scheduler::Scheduler;

/// The namespace and the GPUs of every pod that holds some, by UID. The store has only the pods of jobs.
#[derive(Default)]
pub struct GpuPods(HashMap<Name, (Name, Amount)>);

impl GpuPods {
    pub fn observe(&mut self, change: &Change<Box<Pod>>) {
        match change {
            Change::Set(id, pod)
                if pod.node.is_some() && !pod.is_finished() && pod.requests.gpus() > Amount::ZERO =>
            {
                self.0.insert(id.uid.clone(), (pod.namespace.clone(), pod.requests.gpus()))
            }
            Change::Set(id, _) | Change::Gone(id) => self.0.remove(&id.uid),
        };
    }

    /// By namespace, those of the pods that belong to no Workload with quota.
    pub fn unqueued<'a>(&'a self, cache: &Cache, scheduler: &'a Scheduler) -> BTreeMap<&'a Name, f64> {
        let jobs = cache.unpacked().map(|(_, entry)| &entry.objects);
        let charged = jobs.filter(|objects| objects.workload.as_deref().is_some_and(workload::is_reserved));
        let queued: HashSet<&Name> =
            charged.flat_map(|objects| cache.pods.of(objects)).map(|pod| &pod.uid).collect();
        let mut sums = BTreeMap::new();
        let requested = self.0.iter().map(|(uid, (namespace, gpus))| (uid, namespace, *gpus));
        let claimed = scheduler.claimed_gpus().filter(|(uid, ..)| !self.0.contains_key(*uid));
        for (_, namespace, gpus) in requested.chain(claimed).filter(|(uid, ..)| !queued.contains(uid)) {
            *sums.entry(namespace).or_default() += gpus.as_f64();
        }
        sums
    }
}
