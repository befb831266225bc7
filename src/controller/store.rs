//! Jobs, Workloads and what they own, filed by job as the watches deliver them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;

use super::job_entry::{self, AttemptState, JobEntry, Objects, ReconcileState, workload_id};
use super::reconciler::{DryRuns, Promises};
use super::watches::Outline;
use crate::api::appwrapper::AppWrapper;
use crate::api::kueue::Workload;
use crate::api::pytorchjob::PyTorchJob;
use crate::api::watch::{Change, Identity, version_number};
use crate::api::write::{Kind, Target};
use crate::jobs::batch::BatchJob;
use crate::jobs::{component, kinds};
use crate::model::{Name, Pod, PodPhase, Shape, Time, WorkloadId};
use crate::operators::appwrapper::Part;

/// Enough for the largest gang, and a bound for a Deployment that replaces pods for months.
const MOST_DEPARTED: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Section {
    Torch,
    Batch,
    Part,
    Workload,
}

/// A way in which a pod says whose it is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Tie {
    Wrapper(Name, Name),
    Owner(Name),
    Workload(WorkloadId),
}

fn ties(pod: &Pod) -> impl Iterator<Item = Tie> + use<> {
    let owner = pod.owner.as_ref().filter(|owner| matches!(&*owner.kind, "PyTorchJob" | "Job"));
    let wrapper = pod.wrapper.clone().map(|name| Tie::Wrapper(pod.namespace.clone(), name));
    let workload = pod.workload.as_ref().map(|name| Tie::Workload(workload_id(&pod.namespace, name)));
    [wrapper, owner.map(|owner| Tie::Owner(owner.uid.clone())), workload].into_iter().flatten()
}

/// The pods that belong to a job. Others are known only to the scheduler.
#[derive(Default)]
pub struct Pods {
    by_uid: HashMap<Name, Box<Pod>>,
    by_tie: HashMap<Tie, BTreeSet<Name>>,
}

impl Pods {
    /// In order of name.
    pub fn of(&self, objects: &Objects) -> Vec<&Pod> {
        let owners = objects.torch_jobs.keys().chain([&objects.id]).cloned().map(Tie::Owner);
        let wrapper = objects.wrapper_name().map(|name| Tie::Wrapper(objects.namespace.clone(), name.into()));
        let ties = owners.chain(wrapper).chain(objects.workload_id().map(Tie::Workload));
        let uids = ties.filter_map(|tie| self.by_tie.get(&tie)).flatten();
        let mut pods: Vec<&Pod> = uids.map(|uid| &*self.by_uid[uid]).collect();
        // The label names an AppWrapper, and a deleted one may have a successor of the same name.
        if let (None, Some(workload), Some(_)) = (&objects.wrapper, &objects.workload, objects.wrapper_name())
        {
            pods.retain(|pod| {
                pod.wrapper.is_none() || pod.workload.as_deref() == workload.metadata.name.as_deref()
            });
        }
        // A bare job's template may have a copy of an AppWrapper's label.
        let is_a_bare_jobs =
            |pod: &Pod| pod.workload.as_ref().is_some_and(|name| !name.starts_with("appwrapper-"));
        pods.retain(|pod| {
            pod.namespace == objects.namespace && !(objects.wrapper.is_some() && is_a_bare_jobs(pod))
        });
        pods.sort_unstable_by_key(|pod| &pod.name);
        pods.dedup_by_key(|pod| &pod.uid);
        pods
    }

    fn insert(&mut self, pod: Box<Pod>) {
        for tie in ties(&pod) {
            self.by_tie.entry(tie).or_default().insert(pod.uid.clone());
        }
        self.by_uid.insert(pod.uid.clone(), pod);
    }

    fn remove(&mut self, uid: &str) -> Option<Box<Pod>> {
        let pod = self.by_uid.remove(uid)?;
        for tie in ties(&pod) {
            if self.by_tie.get_mut(&tie).is_some_and(|tied| tied.remove(uid) && tied.is_empty()) {
                self.by_tie.remove(&tie);
            }
        }
        Some(pod)
    }
}

/// The Services or the autoscalers that PyTorchJobs control.
#[derive(Default)]
pub struct Dependents {
    /// By namespace and name: its UID, and its job's.
    by_name: HashMap<(Name, Name), (Name, Name)>,
    by_job: HashMap<Name, BTreeSet<Name>>,
}

impl Dependents {
    pub fn of(&self, job: &str) -> Vec<Name> {
        self.by_job.get(job).into_iter().flatten().cloned().collect()
    }

    /// Its UID, and its job's.
    pub fn get(&self, namespace: &Name, name: &str) -> Option<&(Name, Name)> {
        self.by_name.get(&(namespace.clone(), name.into()))
    }

    /// Returns the jobs that gain or lose one.
    fn apply(&mut self, change: Change<Outline>) -> [Option<Name>; 2] {
        let (id, outline) = change.split();
        let key = (id.namespace, id.name);
        let before = self.by_name.remove(&key).map(|(_, job)| job);
        if let Some(job) = &before
            && self.by_job.get_mut(job).is_some_and(|names| names.remove(&key.1) && names.is_empty())
        {
            self.by_job.remove(job);
        }
        let owner = outline
            .as_ref()
            .and_then(|outline| job_entry::controller_among(&outline.metadata.owner_references));
        let after =
            owner.filter(|owner| owner.kind == "PyTorchJob").map(|owner| Name::from(owner.uid.as_str()));
        if let Some(job) = &after {
            self.by_job.entry(job.clone()).or_default().insert(key.1.clone());
            self.by_name.insert(key, (id.uid, job.clone()));
        }
        [before, after]
    }
}

/// One copy of each pod shape, since most jobs in a long queue are alike.
#[derive(Default)]
pub struct Shapes(HashSet<Arc<Shape>>);

impl Shapes {
    pub fn share(&mut self, shape: &mut Arc<Shape>) {
        match self.0.get(shape) {
            Some(known) => *shape = known.clone(),
            None => drop(self.0.insert(shape.clone())),
        }
    }

    pub fn forget_unused(&mut self) {
        self.0.retain(|shape| Arc::strong_count(shape) > 1);
    }
}

#[derive(Default)]
pub struct Store {
    pub jobs: HashMap<Name, Box<JobEntry>>,
    pub pods: Pods,
    pub services: Dependents,
    pub autoscalers: Dependents,
    pub by_workload: HashMap<WorkloadId, Name>,
    by_wrapper: HashMap<(Name, Name), Name>,
    /// The entry of each object, by its UID.
    homes: HashMap<(Section, Name), Name>,
    /// The jobs that have changed since the scheduler was last told.
    pub touched: BTreeSet<Name>,
    pub shapes: Shapes,
    pub dry_runs: DryRuns,
    pub promises: Promises,
    /// The resource version of the job or Workload that is being filed.
    arriving: u64,
}

/// A wrapped job lives with its AppWrapper, and any other has an entry of its own.
fn home_of(meta: &ObjectMeta, id: &Identity) -> Name {
    let wrapper = job_entry::controller(meta).filter(|owner| job_entry::is_wrapper(owner));
    wrapper.map_or_else(|| id.uid.clone(), |owner| owner.uid.as_str().into())
}

impl Store {
    fn open(&mut self, id: &Name, namespace: &Name) -> &mut JobEntry {
        self.touched.insert(id.clone());
        self.jobs.entry(id.clone()).or_insert_with(|| {
            Box::new(JobEntry {
                objects: Objects { id: id.clone(), namespace: namespace.clone(), ..Objects::default() },
                state: ReconcileState { arrival: self.arriving, ..ReconcileState::default() },
            })
        })
    }

    /// Moves an object to its entry, or out of the store, and returns its last version.
    fn file<T>(
        &mut self,
        section: Section,
        id: &Identity,
        new: Option<(Name, T)>,
        place: fn(&mut Objects) -> &mut BTreeMap<Name, T>,
    ) -> Option<T> {
        let old_home = self.homes.remove(&(section, id.uid.clone()));
        let old =
            old_home.and_then(|home| place(&mut self.open(&home, &id.namespace).objects).remove(&id.uid));
        if let Some((home, object)) = new.filter(|(home, _)| self.is_in(home, &id.namespace)) {
            place(&mut self.open(&home, &id.namespace).objects).insert(id.uid.clone(), object);
            self.homes.insert((section, id.uid.clone()), home);
        }
        old
    }

    fn unpack<K: Resource>(&mut self, change: Change<Box<K>>) -> (Identity, Option<Box<K>>) {
        let (id, new) = change.split();
        let version = new.as_ref().and_then(|new| new.meta().resource_version.as_deref());
        self.arriving = version.map_or(self.arriving, version_number);
        (id, new)
    }

    /// An owner reference never reaches into another namespace.
    fn is_in(&self, job_entry: &str, namespace: &Name) -> bool {
        self.jobs.get(job_entry).is_none_or(|job_entry| job_entry.objects.namespace == *namespace)
    }

    pub fn wrapper(&mut self, change: Change<Box<AppWrapper>>) {
        let (id, new) = self.unpack(change);
        let key = (id.namespace.clone(), id.name);
        match new {
            Some(_) => self.by_wrapper.insert(key, id.uid.clone()),
            None => self.by_wrapper.remove(&key),
        };
        let JobEntry { objects, state } = self.open(&id.uid, &id.namespace);
        let attempt = |wrapper: &Option<Box<AppWrapper>>| wrapper.as_ref()?.status.as_ref()?.attempt;
        if attempt(&objects.wrapper) != attempt(&new) {
            state.attempt = AttemptState::default();
        }
        objects.namespace = id.namespace;
        objects.wrapper = new;
    }

    pub fn wrapper_of(&self, uid: &str) -> Option<&AppWrapper> {
        self.jobs.get(uid)?.objects.wrapper.as_deref()
    }

    pub fn torch_job(&mut self, change: Change<Box<PyTorchJob>>) {
        let (id, new) = self.unpack(change);
        self.file(Section::Torch, &id, new.map(|job| (home_of(&job.metadata, &id), job)), |all| {
            &mut all.torch_jobs
        });
    }

    pub fn torch_job_of(&self, uid: &Name) -> Option<&PyTorchJob> {
        Some(self.jobs.get(self.homes.get(&(Section::Torch, uid.clone()))?)?.objects.torch_jobs.get(uid)?)
    }

    pub fn batch_job(&mut self, change: Change<Box<BatchJob>>) {
        let (id, new) = self.unpack(change);
        self.file(Section::Batch, &id, new.map(|job| (home_of(&job.metadata, &id), job)), |all| {
            &mut all.batch_jobs
        });
    }

    pub fn part(&mut self, kind: &Kind, change: Change<Outline>) {
        let (id, new) = change.split();
        let new = new.and_then(|Outline { metadata, status }| {
            let owner = job_entry::controller_among(&metadata.owner_references)
                .filter(|owner| job_entry::is_wrapper(owner))?;
            let part = Part {
                target: Target::named(kind.clone(), &id.namespace, &id.name, &id.uid),
                index: metadata.labels.get(component::INDEX).and_then(|index| index.parse().ok()),
                deleting: metadata.deletion_timestamp.is_some(),
                report: kinds::of(kind).report(&status),
                replicas: None,
            };
            Some((owner.uid.as_str().into(), Box::new(part)))
        });
        self.file(Section::Part, &id, new, |all| &mut all.parts);
    }

    pub fn workload(&mut self, change: Change<Box<Workload>>) {
        let (id, new) = self.unpack(change);
        let key = workload_id(&id.namespace, &id.name);
        // A Workload stays with the entry it joined, so that what it holds is never charged twice.
        let old_home = self.homes.remove(&(Section::Workload, id.uid.clone()));
        let Some(new) = new else {
            self.by_workload.remove(&key);
            return old_home.iter().for_each(|home| self.open(home, &id.namespace).objects.workload = None);
        };
        let is_free = |job: &&str| {
            self.is_in(job, &id.namespace)
                && self.jobs.get(*job).is_none_or(|job_entry| job_entry.objects.workload.is_none())
        };
        let home = old_home
            .or_else(|| job_entry::job_of(&new).filter(is_free).map(Name::from))
            .unwrap_or(id.uid.clone());
        self.open(&home, &id.namespace).objects.workload = Some(new);
        self.by_workload.insert(key, home.clone());
        self.homes.insert((Section::Workload, id.uid), home);
    }

    pub fn entry_of(&mut self, workload: &WorkloadId) -> Option<&mut JobEntry> {
        Some(self.jobs.get_mut(self.by_workload.get(workload)?)?)
    }

    pub fn service(&mut self, change: Change<Outline>) {
        let jobs = self.services.apply(change);
        self.touch_torch_jobs(jobs);
    }

    pub fn autoscaler(&mut self, change: Change<Outline>) {
        let jobs = self.autoscalers.apply(change);
        self.touch_torch_jobs(jobs);
    }

    fn touch_torch_jobs(&mut self, jobs: [Option<Name>; 2]) {
        let homes = jobs.into_iter().flatten().filter_map(|job| self.homes.get(&(Section::Torch, job)));
        self.touched.extend(homes.cloned());
    }

    pub fn pod(&mut self, change: Change<Box<Pod>>, now: Time) {
        let (id, mut new) = change.split();
        if let Some(old) = self.pods.remove(&id.uid) {
            new.iter_mut().for_each(|new| new.follow(&old));
            let has_a_story = old.phase != PodPhase::Pending || old.disruption.is_some();
            for id in self.entries_of(&old) {
                let departed = self.jobs.get_mut(&id).map(|job_entry| &mut job_entry.state.attempt.departed);
                if let Some(departed) =
                    departed.filter(|all| new.is_none() && has_a_story && all.len() < MOST_DEPARTED)
                {
                    let told_to_stop = old.told_to_stop || !old.is_finished();
                    departed.push(Pod { deleted_by: Some(now), told_to_stop, ..(*old).clone() });
                }
                self.touched.insert(id);
            }
        }
        if let Some(new) = new.filter(|pod| ties(pod).next().is_some()) {
            self.touched.extend(self.entries_of(&new));
            self.pods.insert(new);
        }
    }

    pub fn touch_pods_on(&mut self, nodes: &BTreeSet<Name>) {
        let here = self
            .pods
            .by_uid
            .values()
            .filter(|pod| pod.node.as_ref().is_some_and(|node| nodes.contains(node)));
        let jobs: Vec<Name> = here.flat_map(|pod| self.entries_of(pod)).collect();
        self.touched.extend(jobs);
    }

    fn entries_of(&self, pod: &Pod) -> BTreeSet<Name> {
        let homes = ties(pod).filter_map(|tie| match tie {
            Tie::Wrapper(namespace, name) => self.by_wrapper.get(&(namespace, name)),
            Tie::Workload(id) => self.by_workload.get(&id),
            Tie::Owner(uid) => {
                let own = self.jobs.get_key_value(&uid).map(|(id, _)| id);
                self.homes.get(&(Section::Torch, uid)).or(own)
            }
        });
        homes.cloned().collect()
    }
}
