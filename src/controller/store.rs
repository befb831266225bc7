//! Jobs, Workloads and what they own, filed by job as the watches deliver them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::job_entry::{self, AttemptState, JobEntry, Objects, ReconcileState, workload_id};
use super::reconciler::{DryRuns, Promises};
use super::watches::Outline;
use crate::api::kueue::Workload;
use crate::api::watch::{Change, Identity, version_number};
use crate::api::write::{Kind, Target};
use crate::jobs::kinds::{self, Hold, pytorchjob};
use crate::jobs::{Job, component, ownership};
use crate::model::{Name, Pod, PodPhase, Shape, Time, WorkloadId};
use crate::operators::appwrapper::Part;

/// Enough for the largest gang, and a bound for a Deployment that replaces pods for months.
const MOST_DEPARTED: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Section {
    /// A component, from the watch of its kind's jobs.
    Job,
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
    let owner = pod.owner.as_ref().filter(|owner| {
        kinds::queueable()
            .any(|it| *it.info().name == *owner.kind && matches!(it.info().hold, Hold::Suspend(_)))
    });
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
        let owners =
            objects.parts.iter().filter(|part| part.job.is_some()).map(|part| Name::from(&*part.target.uid));
        let owners = owners.chain([objects.id.clone()]).map(Tie::Owner);
        let wrapper = objects.wrapper_name().map(|name| Tie::Wrapper(objects.namespace.clone(), name.into()));
        let ties = owners.chain(wrapper).chain(objects.workload_id().map(Tie::Workload));
        let uids = ties.filter_map(|tie| self.by_tie.get(&tie)).flatten();
        let mut pods: Vec<&Pod> = uids.map(|uid| &*self.by_uid[uid]).collect();
        // The label names an AppWrapper, and a deleted one may have a successor of the same name.
        if let (None, Some(workload), Some(_)) =
            (objects.wrapper(), &objects.workload, objects.wrapper_name())
        {
            pods.retain(|pod| {
                pod.wrapper.is_none() || pod.workload.as_deref() == workload.metadata.name.as_deref()
            });
        }
        // A bare job's template may have a copy of an AppWrapper's label.
        let is_a_bare_jobs =
            |pod: &Pod| pod.workload.as_ref().is_some_and(|name| !name.starts_with("appwrapper-"));
        pods.retain(|pod| {
            pod.namespace == objects.namespace && !(objects.wrapper().is_some() && is_a_bare_jobs(pod))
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
        let owner = outline.as_ref().and_then(|outline| outline.metadata.controller());
        let after = owner
            .filter(|owner| owner.kind == pytorchjob::INFO.name)
            .map(|owner| Name::from(owner.uid.as_str()));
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

    /// The entry of a job, or of the AppWrapper whose component it is.
    fn home_of(&self, uid: Name) -> Option<&Name> {
        let own = self.jobs.get_key_value(&uid).map(|(id, _)| id);
        self.homes.get(&(Section::Job, uid)).or(own)
    }

    /// Moves a component to the entry of its AppWrapper, or out of the store.
    fn file_part(&mut self, section: Section, id: &Identity, new: Option<(Name, Part)>) {
        if let Some(home) = self.homes.remove(&(section, id.uid.clone())) {
            let is_it =
                |part: &Part| *part.target.uid == *id.uid && part.job.is_some() == (section == Section::Job);
            self.open(&home, &id.namespace).objects.parts.retain(|part| !is_it(part));
        }
        if let Some((home, part)) = new.filter(|(home, _)| self.is_in(home, &id.namespace)) {
            self.open(&home, &id.namespace).objects.parts.push(part);
            self.homes.insert((section, id.uid.clone()), home);
        }
    }

    fn unpack<T>(&mut self, change: Change<T>) -> (Identity, Option<T>) {
        let (id, new) = change.split();
        if new.is_some() && !id.resource_version.is_empty() {
            self.arriving = version_number(&id.resource_version);
        }
        (id, new)
    }

    /// An owner reference never reaches into another namespace.
    fn is_in(&self, job_entry: &str, namespace: &Name) -> bool {
        self.jobs.get(job_entry).is_none_or(|job_entry| job_entry.objects.namespace == *namespace)
    }

    /// A component lives with its AppWrapper, and any other job has an entry of its own.
    pub fn job(&mut self, change: Change<Arc<Job>>) {
        let (id, mut new) = self.unpack(change);
        let wrapper = new.as_ref().filter(|job| !job.info().is_wrapper()).and_then(|job| {
            ownership::controller(job.meta())
                .filter(|owner| ownership::is_wrapper(owner))
                .map(|it| Name::from(&*it.uid))
        });
        let part = wrapper.and_then(|wrapper| {
            let job = new.take()?;
            let index = job.label(component::INDEX).and_then(|index| index.parse().ok());
            let (target, deleting, report) = (job.target(), job.is_deleted(), job.report().clone());
            Some((wrapper, Part { target, index, deleting, report, job: Some(job) }))
        });
        self.file_part(Section::Job, &id, part);
        if new.is_none() && !self.jobs.contains_key(&id.uid) {
            return;
        }
        let JobEntry { objects, state } = self.open(&id.uid, &id.namespace);
        let attempt = |objects: &Objects| objects.wrapper().map(|wrapper| wrapper.status.as_ref()?.attempt);
        let before = attempt(objects);
        (objects.namespace, objects.job) = (id.namespace.clone(), new);
        let after = attempt(objects);
        if before.flatten() != after.flatten() {
            state.attempt = AttemptState::default();
        }
        if after.is_some() {
            self.by_wrapper.insert((id.namespace, id.name), id.uid);
        } else if before.is_some() {
            self.by_wrapper.remove(&(id.namespace, id.name));
        }
    }

    pub fn job_by_uid(&self, uid: &Name) -> Option<&Job> {
        let objects = &self.jobs.get(self.home_of(uid.clone())?)?.objects;
        objects.all_jobs().find(|job| job.meta().uid.as_deref() == Some(uid))
    }

    /// Its CRD has gone, and every object with it.
    pub fn forget_kind(&mut self, kind: &Kind) {
        let all = self.jobs.values().flat_map(|entry| entry.objects.all_jobs()).map(Job::target);
        for Target { namespace, name, uid, .. } in all.filter(|job| job.kind == *kind).collect::<Vec<_>>() {
            let [namespace, name, uid] = [namespace, name, uid].map(Name::from);
            self.job(Change::Gone(Identity { namespace, name, uid, ..Identity::default() }));
        }
    }

    pub fn part(&mut self, kind: &Kind, change: Change<Outline>) {
        let (id, new) = change.split();
        let new = new.and_then(|Outline { metadata, status }| {
            let owner = metadata.controller().filter(|owner| ownership::is_wrapper(owner))?;
            let part = Part {
                target: Target::named(kind.clone(), &id.namespace, &id.name, &id.uid),
                index: metadata.labels.get(component::INDEX).and_then(|index| index.parse().ok()),
                deleting: metadata.deletion_timestamp.is_some(),
                report: kinds::of(kind).report(&status),
                job: None,
            };
            Some((owner.uid.as_str().into(), part))
        });
        self.file_part(Section::Part, &id, new);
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
        self.touch_owners(jobs);
    }

    pub fn autoscaler(&mut self, change: Change<Outline>) {
        let jobs = self.autoscalers.apply(change);
        self.touch_owners(jobs);
    }

    fn touch_owners(&mut self, jobs: [Option<Name>; 2]) {
        let homes: Vec<Name> =
            jobs.into_iter().flatten().filter_map(|job| self.home_of(job).cloned()).collect();
        self.touched.extend(homes);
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
            Tie::Owner(uid) => self.home_of(uid),
        });
        homes.cloned().collect()
    }
}
