//! Jobs, Workloads and what they own, filed by job as the watches deliver them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::dependents::Dependents;
use super::entry::{self, AttemptState, JobEntry, Objects, ReconcileState, entry_id, group_id, workload_id};
use super::packed::{Packed, Packer};
use super::placeholders::Placeholders;
use super::pod_index::{PodIndex, Tie, ties};
use super::reconciler::{DryRuns, Promises};
use super::watches::Outline;
use crate::api::kueue::Workload;
use crate::api::names;
use crate::api::watch::{Change, Identity, version_number};
use crate::api::write::{Kind, Target};
use crate::jobs::kinds::{self, Workloads, pod_group};
use crate::jobs::{Job, component, ownership};
use crate::lifecycle::job::is_flagged;
use crate::lifecycle::request::Waiting;
use crate::model::{Name, Pod, PodPhase, Shape, Time, WorkloadId};
use crate::operators::appwrapper::LiveComponent;
use crate::sweeps::array;

/// Enough for the largest gang, and a bound for a Deployment that replaces pods for months.
const MOST_DEPARTED: usize = 10_000;
/// With fewer entries, packing would cost time and save little.
pub const DEEP_BACKLOG: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Section {
    /// A component, from the watch of its kind's jobs.
    Job,
    Component,
    Workload,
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
}

/// The Workload of another entry, and why it waits.
pub struct Related {
    pub workload: Workload,
    pub waiting: Option<Waiting>,
}

#[derive(Default)]
pub struct Cache {
    pub jobs: HashMap<Name, Box<JobEntry>>,
    pub pods: PodIndex,
    pub placeholders: Placeholders,
    pub services: Dependents,
    pub autoscalers: Dependents,
    pub by_workload: HashMap<WorkloadId, Name>,
    by_wrapper: HashMap<(Name, Name), Name>,
    /// The entry of each object, by its UID.
    homes: HashMap<(Section, Name), Name>,
    /// The jobs that have changed since the scheduler was last told.
    pub touched: BTreeSet<Name>,
    /// The jobs that do not have exactly one Workload of their own.
    spread: HashMap<Name, Arc<Job>>,
    /// By namespace, kind and name: the jobs of no Workload whose hold applies to what they make.
    held_parents: HashSet<(Name, &'static str, String)>,
    /// The entries to touch when a Workload next changes, because it is related to them.
    followers: HashMap<WorkloadId, BTreeSet<Name>>,
    /// The entries that keep all others from being admitted, under `waitForPodsReady.blockAdmission`.
    pub unready: HashSet<Name>,
    pub shapes: Shapes,
    pub dry_runs: DryRuns,
    pub promises: Promises,
    /// In place of `DEEP_BACKLOG`.
    pub packs_above: Option<usize>,
    packer: Packer,
    /// The resource version of the job or Workload that is being filed.
    arriving: u64,
}

impl Cache {
    pub fn forget_unused(&mut self, now: Time) {
        self.dry_runs.forget_old(now);
        self.jobs.values_mut().for_each(|entry| entry.objects.put_away());
        self.shapes.0.retain(|shape| Arc::strong_count(shape) > 1);
        self.followers.retain(|_, entries| entries.iter().any(|id| self.jobs.contains_key(id)));
    }

    /// Call it when an entry is not about to be read again.
    pub fn pack(&mut self, id: &Name) {
        if self.jobs.len() > self.packs_above.unwrap_or(DEEP_BACKLOG) {
            self.jobs.get_mut(id).into_iter().for_each(|entry| entry.objects.pack(&mut self.packer));
        }
    }

    /// Packs what has just been filed under this UID.
    pub fn pack_arrival(&mut self, uid: &Name) {
        let home = self.homes.get(&(Section::Workload, uid.clone())).unwrap_or(uid).clone();
        self.pack(&home);
    }

    /// Among them are all that hold quota, or have held any.
    pub fn unpacked(&self) -> impl Iterator<Item = (&Name, &JobEntry)> {
        self.jobs.iter().map(|(id, entry)| (id, &**entry)).filter(|(_, entry)| !entry.objects.is_packed())
    }

    /// What an entry's `Objects::related` names. The entry is touched when that next changes.
    pub fn related(&mut self, id: &Name) -> Option<Related> {
        let other = self.jobs.get(id)?.objects.related()?;
        self.followers.entry(other.clone()).or_default().insert(id.clone());
        let JobEntry { objects, state } = self.entry_of(&other)?;
        Some(Related { workload: objects.workload.as_deref()?.clone(), waiting: state.waiting.clone() })
    }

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

    /// Moves a component to the entry of its AppWrapper, or out of the cache.
    fn file_part(&mut self, section: Section, id: &Identity, new: Option<(Name, LiveComponent)>) {
        if let Some(home) = self.homes.remove(&(section, id.uid.clone())) {
            let is_it = |part: &LiveComponent| {
                *part.target.uid == *id.uid && part.job.is_some() == (section == Section::Job)
            };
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
    fn is_in(&self, entry: &str, namespace: &Name) -> bool {
        self.jobs.get(entry).is_none_or(|entry| entry.objects.namespace == *namespace)
    }

    /// A component lives with its AppWrapper, and any other job has an entry of its own.
    pub fn job(&mut self, change: Change<Arc<Job>>) {
        let (id, mut new) = self.unpack(change);
        // The watches of gated kinds miss most components, so those come from another.
        let wrapper =
            new.as_ref().filter(|job| !job.info().is_wrapper() && !job.is_gated()).and_then(|job| {
                ownership::controller(job.meta())
                    .filter(|owner| ownership::is_wrapper(owner))
                    .map(|it| Name::from(&*it.uid))
            });
        let part = wrapper.and_then(|wrapper| {
            let job = new.take()?;
            let index = job.label(component::INDEX).and_then(|index| index.parse().ok());
            let (target, deleting, report) = (job.target(), job.is_deleted(), job.report().clone());
            Some((wrapper, LiveComponent { target, index, deleting, report, job: Some(job) }))
        });
        self.file_part(Section::Job, &id, part);
        let several = new.take_if(|job| *job.workloads() != Workloads::One);
        // A pod that shares its job's Workload is known as a pod alone.
        let several =
            several.filter(|job| !job.info().is_pod() || matches!(job.workloads(), Workloads::Shared(_)));
        self.spread(&id, several);
        if new.is_none() && !self.jobs.contains_key(&id.uid) {
            return;
        }
        let JobEntry { objects, state } = self.open(&id.uid, &id.namespace);
        let attempt = |objects: &Objects| objects.wrapper().map(|wrapper| wrapper.status.as_ref()?.attempt);
        let before = attempt(objects);
        (objects.namespace, objects.job) = (id.namespace.clone(), new.map(Packed::from));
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

    /// Files a job in the entry of each of its Workloads, and takes it out of the others.
    fn spread(&mut self, id: &Identity, new: Option<Arc<Job>>) {
        let asks = |job: &Job| {
            let meta = job.meta();
            (
                meta.generation,
                meta.labels.clone(),
                meta.annotations.clone(),
                job.is_deleted(),
                job.workloads().clone(),
            )
        };
        let old = self.spread.remove(&id.uid);
        self.spread.extend(new.clone().map(|job| (id.uid.clone(), job)));
        let numbered = |job: &Option<Arc<Job>>| match job.as_ref().map(|job| job.workloads()) {
            Some(Workloads::Numbered(count)) => *count,
            _ => 0,
        };
        // A new status is no news to any one of many Workloads.
        if old.as_deref().map(asks) != new.as_deref().map(asks) {
            for index in 0..numbered(&old).max(numbered(&new)) {
                let job = new.clone().filter(|_| index < numbered(&new));
                let objects = &mut self.open(&entry_id(&id.uid, Some(index)), &id.namespace).objects;
                (objects.job, objects.index) = (job.map(Packed::from), Some(index));
            }
            self.note_hold(id, old.as_deref(), new.as_deref());
        }
        for (job, stays) in [(old, false), (new, true)] {
            let Some((Workloads::Shared(name), job)) = job.as_ref().map(|job| (job.workloads(), job)) else {
                continue;
            };
            let objects = &mut self.open(&group_id(&id.namespace, name), &id.namespace).objects;
            let (_, pods) = objects.group.get_or_insert_with(|| (name.clone(), Default::default()));
            if stays {
                pods.insert(id.uid.clone(), job.clone())
            } else {
                pods.remove(&id.uid)
            };
        }
    }

    fn note_hold(&mut self, id: &Identity, old: Option<&Job>, new: Option<&Job>) {
        let Some(job) = new.or(old).filter(|job| !job.info().is_pod()) else { return };
        let key = (id.namespace.clone(), job.info().name, job.name().to_owned());
        let is_held = new.is_some_and(|job| is_flagged(job.meta().annotations.as_ref(), names::HOLD));
        let has_changed =
            if is_held { self.held_parents.insert(key) } else { self.held_parents.remove(&key) };
        if has_changed {
            let near = self.jobs.iter().filter(|(_, entry)| entry.objects.namespace == id.namespace);
            self.touched.extend(near.map(|(id, _)| id.clone()));
        }
    }

    /// Whether the job in this entry is on hold, by its own annotation, its parent's or its array's.
    pub fn is_held(&self, objects: &Objects) -> bool {
        let Some(job) = objects.job() else { return false };
        let parent = job.adapter.parent(job).map(|(kind, name)| (objects.namespace.clone(), kind, name));
        let array = array::membership(job.meta()).and_then(|(it, _)| self.jobs.get(&*it.uid)?.objects.job());
        [job].into_iter().chain(array).any(|it| is_flagged(it.meta().annotations.as_ref(), names::HOLD))
            || parent.is_some_and(|it| self.held_parents.contains(&it))
    }

    /// Puts the job of a pod group together again.
    pub fn assemble(&mut self, id: &Name) {
        let Some(objects) = self.jobs.get_mut(id).map(|entry| &mut entry.objects) else { return };
        if let Some((name, pods)) = &objects.group {
            let pods = pods.values().map(AsRef::as_ref).collect();
            objects.job =
                pod_group::assemble(name, pods, objects.workload.as_deref()).map(|job| Arc::new(job).into());
            objects.group.take_if(|(_, pods)| pods.is_empty());
        }
    }

    pub fn job_by_uid(&self, uid: &Name) -> Option<&Job> {
        let objects = &self.jobs.get(self.home_of(uid.clone())?)?.objects;
        objects.all_jobs().find(|job| job.meta().uid.as_deref() == Some(uid))
    }

    /// Its CRD has gone, and every object with it.
    pub fn forget_kind(&mut self, kind: &Kind) {
        let all = self.jobs.values().flat_map(|entry| entry.objects.all_jobs());
        let all = all.chain(self.spread.values().map(AsRef::as_ref)).map(Job::target);
        for Target { namespace, name, uid, .. } in all.filter(|job| job.kind == *kind).collect::<Vec<_>>() {
            let [namespace, name, uid] = [namespace, name, uid].map(Name::from);
            self.job(Change::Gone(Identity { namespace, name, uid, ..Identity::default() }));
        }
    }

    pub fn part(&mut self, kind: &Kind, change: Change<Outline>) {
        let (id, new) = change.split();
        let new = new.and_then(|Outline { metadata, status }| {
            let owner = metadata.controller().filter(|owner| ownership::is_wrapper(owner))?;
            let part = LiveComponent {
                target: Target::named(kind.clone(), &id.namespace, &id.name, &id.uid),
                index: metadata.labels.get(component::INDEX).and_then(|index| index.parse().ok()),
                deleting: metadata.deletion_timestamp.is_some(),
                report: kinds::of(kind).report(&status),
                job: None,
            };
            Some((owner.uid.as_str().into(), part))
        });
        self.file_part(Section::Component, &id, new);
    }

    pub fn workload(&mut self, change: Change<Box<Workload>>) {
        let (id, new) = self.unpack(change);
        let key = workload_id(&id.namespace, &id.name);
        self.touched.extend(self.followers.remove(&key).into_iter().flatten());
        // A Workload stays with the entry it joined, so that what it holds is never charged twice.
        let old_home = self.homes.remove(&(Section::Workload, id.uid.clone()));
        let Some(new) = new else {
            self.by_workload.remove(&key);
            return old_home.iter().for_each(|home| self.open(home, &id.namespace).objects.workload = None);
        };
        let is_free = |job: &Name| {
            self.is_in(job, &id.namespace)
                && self.jobs.get(job).is_none_or(|entry| entry.objects.workload.is_none())
        };
        let home = old_home.or_else(|| entry::home_of(&new).filter(is_free)).unwrap_or(id.uid.clone());
        self.open(&home, &id.namespace).objects.workload = Some(new.into());
        self.by_workload.insert(key, home.clone());
        self.homes.insert((Section::Workload, id.uid), home);
    }

    /// Whether a Workload that stood by itself now has a job to join.
    pub fn is_adopted(&self, id: &Identity, new: &Workload) -> bool {
        let awaits_it = |home: Name| self.jobs.get(&home).is_none_or(|it| it.objects.workload.is_none());
        self.homes.get(&(Section::Workload, id.uid.clone())) == Some(&id.uid)
            && entry::home_of(new).is_some_and(awaits_it)
    }

    pub fn entry_of(&mut self, workload: &WorkloadId) -> Option<&mut JobEntry> {
        Some(self.jobs.get_mut(self.by_workload.get(workload)?)?)
    }

    pub fn touch(&mut self, workloads: impl IntoIterator<Item = WorkloadId>) {
        self.touched.extend(workloads.into_iter().filter_map(|id| self.by_workload.get(&id).cloned()));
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
            let has_a_story = old.phase != PodPhase::Pending || old.disruption.is_some() || old.is_untracked;
            for id in self.entries_of(&old) {
                let departed = self.jobs.get_mut(&id).map(|entry| &mut entry.state.attempt.departed);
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
        let here = self.pods.all().filter(|pod| pod.node.as_ref().is_some_and(|node| nodes.contains(node)));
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
