//! Keeps the admission of a running elastic job at the job's size.

use serde_json::json;

use super::Reconciler;
use crate::api::kueue::{PodSet, ReclaimablePod, Workload};
use crate::api::write::{Target, Write};
use crate::jobs::Job;
use crate::jobs::kinds::PodSetSpec;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::request::Waiting;
use crate::lifecycle::{growth, slots, workload};
use crate::model::{Admission, NodeAssignment, Pod, counted};
use crate::translate::admission::{from_api, to_api};
use crate::translate::{count, stored};

fn unreclaimed(workload: &Workload, set: &PodSet) -> u32 {
    let reclaimed = workload.reclaimable_pods().iter().find(|it| it.name == set.name);
    count(set.count).saturating_sub(reclaimed.map_or(0, |it| count(it.count)))
}

/// A running elastic job gives quota back through its admission alone, since raising its size would undo
/// `reclaimablePods` with no admission. Those that it came with stay until the admission allows for them.
pub(super) fn reclaimable(workload: &Workload) -> Vec<ReclaimablePod> {
    let held = workload.admission().into_iter().flat_map(|it| &it.pod_set_assignments);
    let mut sets = workload.spec.pod_sets.iter().zip(held);
    match sets.any(|(set, held)| held.count.map_or(0, count) > unreclaimed(workload, set)) {
        true => workload.reclaimable_pods().to_vec(),
        false => Vec::new(),
    }
}

impl<'a> Reconciler<'a> {
    /// The Workload of a running elastic job and what it holds, unless a change to that is on its way.
    fn resizable(&self, job: &Job) -> Option<(&'a Workload, Admission)> {
        let runs = job.is_elastic()
            && !job.is_suspended()
            && job.outcome().is_none()
            && self.state.assumed.is_empty();
        let workload = self.workload().filter(|it| runs && workload::may_run(it))?;
        Some((workload, self.state.synced.as_ref()?.allocation.as_ref()?.admission.clone()))
    }

    fn pods_of(&self, set: &PodSet) -> impl Iterator<Item = &'a Pod> {
        self.pods.unfinished().filter(|pod| pod.pod_set.as_deref() == Some(&set.name))
    }

    fn spec_of(&self, pod_set: &str) -> Option<&'a PodSetSpec> {
        let mut specs = self.layout.iter().flat_map(|it| &it.pod_sets).filter_map(|it| it.spec.as_ref());
        specs.find(|spec| spec.name == pod_set)
    }

    /// Whether its number is beyond what is admitted. It must not take the slot of a pod that restarts.
    pub(super) fn awaits_growth(&self, pod: &Pod) -> bool {
        let is_beyond = || {
            let (pod_set, admission) = (pod.pod_set.as_deref()?, self.workload()?.admission()?);
            let held = admission.pod_set_assignments.iter().find(|it| it.name == pod_set)?.count?;
            Some(pod.index?.checked_sub(self.spec_of(pod_set)?.first_index?)? >= count(held))
        };
        self.objects.job().is_some_and(Job::is_elastic) && is_beyond() == Some(true)
    }

    /// What its spec says, or more if its controller has made more, as under a RayJob's autoscaler.
    fn size_of(&self, set: &PodSet) -> u32 {
        let declared = self.spec_of(&set.name).map_or(count(set.count), |spec| spec.replicas);
        declared.max(self.pods_of(set).filter(|pod| !pod.is_terminating()).count() as u32)
    }

    /// Returns why it cannot grow yet.
    pub(super) fn resize(&mut self, job: &Job) -> Option<Waiting> {
        let (workload, held) = self.resizable(job)?;
        let growth = self.related.map(|it| &it.workload).filter(|it| growth::base_of(it).is_some());
        let (mut shrunk, mut extra) = (held.clone(), Vec::new());
        for set in &workload.spec.pod_sets {
            let assignment = shrunk.assignments.iter_mut().find(|it| *it.pod_set == *set.name)?;
            let released: Vec<_> = self.pods_of(set).filter(|pod| !slots::is_gated(pod)).collect();
            // A job that Kueue started has no gate to hold further pods.
            if released.iter().filter(|pod| !pod.is_terminating()).count() > assignment.count as usize {
                self.evict(Evict::changed());
                return None;
            }
            let size = self.size_of(set);
            let wanted = size - job.spare(&set.name, size);
            extra.push(wanted.saturating_sub(assignment.count));
            // A pod that is stopping stays charged.
            let needed = wanted.max(released.len() as u32).min(unreclaimed(workload, set));
            let nodes = released.iter().filter_map(|pod| pod.node.as_ref().or(pod.pinned_to.as_ref()));
            growth::shrink(assignment, needed, nodes);
        }
        let queue = self.setup_cache.cluster_queue_of(&self.queue_of(workload));
        let grows =
            shrunk == held && extra.iter().any(|pods| *pods > 0) && queue == Some(&held.cluster_queue);
        let draft =
            grows.then(|| growth::draft(workload, &extra, |set, level| self.domain(&held, set, level)));
        match (growth, draft) {
            // It deletes itself.
            (Some(growth), _) if !growth::extends(growth, workload) => {}
            (Some(growth), Some(draft)) => return self.follow_growth(workload, &held, growth, &draft),
            (Some(growth), None) => self.send([Target::of(growth).delete()]),
            (None, Some(draft)) => self.send([Write::create(&self.objects.namespace, json!(draft))]),
            (None, None) if shrunk != held => self.store(&shrunk),
            (None, None) => {}
        }
        None
    }

    /// Where the pod set's pods are, or those that must be with them, at one level of the topology.
    fn domain(&self, held: &Admission, set: &PodSet, level: &str) -> Option<String> {
        let group = |set: &PodSet| set.topology_request.as_ref()?.pod_set_group_name.clone();
        let is_with_it =
            |it: &&PodSet| it.name == set.name || (group(set).is_some() && group(it) == group(set));
        self.workload()?.spec.pod_sets.iter().filter(is_with_it).find_map(|set| {
            match &held.assignments.iter().find(|it| *it.pod_set == *set.name)?.node_assignment {
                NodeAssignment::Placed(nodes) => {
                    self.scheduler.labels_of(&nodes.first()?.0)?.get(level).cloned()
                }
                _ => None,
            }
        })
    }

    fn follow_growth(
        &mut self,
        base: &Workload,
        held: &Admission,
        growth: &Workload,
        draft: &Workload,
    ) -> Option<Waiting> {
        let is_wanted = |set: &PodSet| {
            draft.spec.pod_sets.iter().any(|it| (&it.name, &it.template) == (&set.name, &set.template))
        };
        let admission =
            growth.admission().and_then(|it| from_api(it, |host| self.setup_cache.node_of(host)).ok());
        let has_ended = [workload::EVICTED, workload::FINISHED].iter().any(|it| workload::holds(growth, it));
        match admission {
            _ if has_ended && workload::is_active(growth) => self.send([Target::of(growth).delete()]),
            Some(_) if !growth.spec.pod_sets.iter().all(is_wanted) => {
                self.send([Target::of(growth).delete()])
            }
            Some(admission) if workload::may_run(growth) && self.declare_size(base).is_none() => {
                self.store(&growth::merged(held, &admission));
            }
            None if (&growth.spec.pod_sets, growth.spec.priority)
                != (&draft.spec.pod_sets, draft.spec.priority) =>
            {
                let spec = &draft.spec;
                let spec = json!({"podSets": spec.pod_sets, "priority": spec.priority, "priorityClassRef": spec.priority_class_ref});
                self.send([Target::of(growth).patch(json!({"spec": spec}))]);
            }
            _ => {}
        }
        let (why, pods) = (self.related?.waiting.as_ref()?, draft.spec.pod_sets.iter().map(|set| set.count));
        let what =
            format!("it runs, and waits to grow by {}: {}", counted(count(pods.sum()), "pod"), why.obstacle);
        Some(Waiting::new(why.cause, &what, &why.advice))
    }

    fn store(&mut self, admission: &Admission) {
        self.state.assume_move(to_api(admission, |node| self.setup_cache.hostname_of(node)));
    }

    /// The write that gives the Workload's spec the job's size. It frees nothing: the admission goes first.
    fn declare_size(&self, workload: &Workload) -> Option<Write> {
        let mut sets = workload.spec.pod_sets.clone();
        for (set, held) in sets.iter_mut().zip(&workload.admission()?.pod_set_assignments) {
            set.count = stored(self.size_of(set)).max(held.count.unwrap_or(0).min(set.count));
        }
        (sets != workload.spec.pod_sets)
            .then(|| Target::of(workload).patch(json!({"spec": {"podSets": sets}})))
    }

    pub(super) fn sync_size(&self, job: &Job) -> Option<Write> {
        self.declare_size(self.resizable(job)?.0)
    }

    /// Whether this is a further Workload of an elastic job, and has no more to do for it.
    pub(super) fn is_spent_growth(&self) -> bool {
        let Some(workload) = self.workload().filter(|_| self.objects.job.is_none()) else { return false };
        match growth::base_of(workload) {
            Some(_) => !self.related.is_some_and(|base| growth::extends(workload, &base.workload)),
            None => growth::is_spare_slice(workload),
        }
    }
}
