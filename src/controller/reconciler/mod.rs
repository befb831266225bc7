//! The reconciling of one job: all that may be read, and the tasks that come of it.
//!
//! It writes each object at most once, because every write is conditional on the version seen.

mod dry_runs;
mod faults;
mod groups;
mod resource_quotas;

use kube::ResourceExt;

pub use self::dry_runs::{Answered, DryRuns, RealPods};
pub use self::groups::Layouts;
pub use self::resource_quotas::Promises;
use super::Controller;
use super::job_entry::{self, JobEntry, Objects, ReconcileState};
use super::setup_cache::SetupCache;
use super::store::{Dependents, Shapes};
use super::watches::Watches;
use super::work_queue::Key;
use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::config::Config;
use crate::api::kueue::{ReclaimablePod, Workload};
use crate::api::policy::Policy;
use crate::api::write::{Verb, Write};
use crate::api::{conditions, names};
use crate::jobs::Job;
use crate::lifecycle::gang::Gang;
use crate::lifecycle::group::{AFTERMATH, Group};
use crate::lifecycle::layout::Layout;
use crate::lifecycle::loss::LossPolicy;
use crate::lifecycle::task::{Clock, Stages, Task, Waiting};
use crate::lifecycle::workload::{self, EVICTED, JobState, Owner};
use crate::lifecycle::{job, slots};
use crate::metrics::Registry;
use crate::model::{Name, Pod, Time};
use crate::operators::appwrapper::{self, Part, Permit};
use crate::operators::pytorch;
use crate::scheduler::Scheduler;
use crate::translate::{count, pod_loss};

pub struct Reconciler<'a> {
    pub objects: &'a Objects,
    pub state: &'a mut ReconcileState,
    pub gang: &'a Gang<'a>,
    /// Empty while the job waits.
    pub layout: &'a [Layout],
    pub parts: &'a [Part],
    /// One for each of `layout`.
    pub groups: &'a [Group<'a>],
    pub policy: &'a Policy,
    pub setup_cache: &'a SetupCache,
    pub config: &'a Config,
    pub services: &'a Dependents,
    pub autoscalers: &'a Dependents,
    pub shapes: &'a mut Shapes,
    pub dry_runs: &'a mut DryRuns,
    pub promises: &'a mut Promises,
    pub scheduler: &'a mut Scheduler,
    pub watches: &'a mut Watches,
    pub counters: &'a mut Registry,
    pub clock: Clock,
    pub sequences: Vec<Stages>,
    /// What holds up a job that has been started.
    pub stall: Option<Waiting>,
    /// It has learnt something that the scheduler must be told.
    pub needs_sync: bool,
}

/// What the queue allows a job, and what to tell its owner.
pub struct Standing {
    pub queued: bool,
    pub permit: Permit,
    pub waiting: Option<Waiting>,
    /// The job is being written already.
    pub is_written: bool,
}

impl Controller {
    pub(super) fn with_reconciler<T>(
        &mut self,
        id: &Name,
        now: Time,
        act: impl FnOnce(&mut Reconciler) -> T,
    ) -> Option<T> {
        let JobEntry { objects, state } = &mut **self.store.jobs.get_mut(id)?;
        let pods = self.store.pods.of(objects);
        let departed = std::mem::take(&mut state.attempt.departed);
        let layouts = groups::layouts(objects, !pods.is_empty(), state.layouts.take());
        let layout = layouts.as_ref().map_or(&[][..], |(_, layout)| layout);
        let (parts, policy) = (groups::parts(objects), groups::policy(objects, &self.config));
        let nodes = &self.setup_cache.health;
        let has_lost_nodes =
            pods.iter().filter_map(|pod| nodes.get(pod.node.as_ref()?)).any(|node| node.lost.is_some());
        let tolerates =
            has_lost_nodes && objects.workload.as_deref().is_some_and(pod_loss::has_own_tolerations);
        let loss = LossPolicy::new(&policy, &self.config, tolerates);
        let gang = Gang { pods, departed: departed.iter().collect(), nodes, policy: loss };
        let mut reconciler = Reconciler {
            objects,
            state,
            gang: &gang,
            layout,
            parts: &parts,
            groups: &groups::groups(objects, layout, &parts, &gang),
            policy: &policy,
            setup_cache: &self.setup_cache,
            config: &self.config,
            services: &self.store.services,
            autoscalers: &self.store.autoscalers,
            shapes: &mut self.store.shapes,
            dry_runs: &mut self.store.dry_runs,
            promises: &mut self.store.promises,
            scheduler: &mut self.scheduler,
            watches: &mut self.watches,
            counters: &mut self.counters,
            clock: Clock::new(now),
            sequences: Vec::new(),
            stall: None,
            needs_sync: false,
        };
        let result = act(&mut reconciler);
        let Reconciler { clock, needs_sync, .. } = reconciler;
        (state.attempt.departed, state.layouts) = (departed, layouts);
        self.store.touched.append(&mut self.store.promises.woken);
        if let Some(at) = clock.wake_at {
            self.work_queue.wake(Key::JobEntry(id.clone()), at);
        }
        if needs_sync {
            self.store.touched.insert(id.clone());
        }
        Some(result)
    }

    pub(super) fn reconcile_job(&mut self, id: &Name, now: Time) -> (Name, Vec<Stages>) {
        let visited = self.with_reconciler(id, now, |reconciler| {
            reconciler.reconcile();
            reconciler.skip_repeated_deletes();
            (reconciler.objects.namespace.clone(), std::mem::take(&mut reconciler.sequences))
        });
        self.store.jobs.get_mut(id).into_iter().for_each(|job_entry| forget_departed(job_entry, now));
        visited.unwrap_or_default()
    }
}

/// A pod that is gone is kept only while it can explain a fault or prove a success.
fn forget_departed(JobEntry { objects, state }: &mut JobEntry, now: Time) {
    let is_recent = |pod: &Pod| pod.deleted_by.is_some_and(|deleted| now - deleted < AFTERMATH);
    state.attempt.departed.retain(|pod| match objects.job() {
        Some(Job::AppWrapper(wrapper)) => {
            pod.has_succeeded()
                || is_recent(pod)
                || !conditions::holds(wrapper.conditions(), appwrapper::PODS_READY)
        }
        Some(Job::PyTorch(job)) => is_recent(pod) && !pytorch::is_suspended(job),
        Some(job) => is_recent(pod) && !job.is_suspended(),
        None => false,
    });
}

impl<'a> Reconciler<'a> {
    fn reconcile(&mut self) {
        let job = self.objects.job();
        if let Some(job) = job {
            self.watch_bare_job(job);
            self.tend_lost_pods(job);
        }
        let mut slots = self.tend_placement();
        let Some(standing) = self.queue(job, slots.is_some()) else { return };
        slots.take_if(|_| standing.permit != Permit::Run);
        if let Some(slots) = &mut slots {
            self.ungate(slots);
        }
        match job {
            _ if standing.is_written => {}
            Some(Job::AppWrapper(wrapper)) => self.run_wrapper(wrapper, &standing, slots.as_mut()),
            Some(job) => self.run_unwrapped(job, &standing, slots.as_mut()),
            None => {}
        }
    }

    /// A delete that left no version to wait for would be repeated until the watch catches up.
    fn skip_repeated_deletes(&mut self) {
        let (deleted, mut any) = (&mut self.state.attempt.deleted, false);
        for stage in self.sequences.iter_mut().flatten() {
            stage.retain(|task| match task {
                Task::Write(write) | Task::Component(write) if write.verb == Verb::Delete => {
                    any = true;
                    !deleted.contains(&write.target.uid)
                }
                _ => true,
            });
        }
        if !any {
            deleted.clear();
        }
    }

    /// Sends these side by side, whatever becomes of the other tasks.
    pub fn send(&mut self, writes: impl IntoIterator<Item = Write>) {
        let stage: Vec<Task> = writes.into_iter().map(Task::Write).collect();
        if !stage.is_empty() {
            self.sequences.push(vec![stage]);
        }
    }

    pub fn workload(&self) -> Option<&'a Workload> {
        self.objects.workload.as_deref()
    }

    /// Whether a pod may be using quota. A gated pod whose job has ended or is gone never will.
    pub fn has_pods(&mut self) -> bool {
        let has_job = self.objects.job().is_some_and(|job| job.outcome().is_none());
        let (gang, clock) = (self.gang, &mut self.clock);
        gang.unfinished().any(|pod| (has_job || !slots::is_gated(pod)) && !gang.is_abandoned(pod, clock))
    }

    pub fn owner(&self, workload: &Workload) -> Owner {
        match self.objects.job() {
            Some(job) if job.meta().deletion_timestamp.is_none() => {
                let stopped =
                    workload::holds(workload, EVICTED) && self.is_idle(job) && job.stop(workload).is_none();
                Owner::Job(JobState {
                    outcome: job.outcome(),
                    held: job::is_flagged(job.meta().annotations.as_ref(), names::HOLD),
                    stopped,
                    ready: self.config.wait_for_pods_ready.is_some() && self.is_ready(job, workload),
                    times_itself: matches!(job, Job::AppWrapper(_)),
                    reclaimable: match job {
                        Job::AppWrapper(wrapper) => self.reclaimable_parts(wrapper, workload, stopped),
                        bare => bare.reclaimable(),
                    },
                })
            }
            Some(_) => Owner::Gone,
            None if job_entry::job_of(workload).is_some() => Owner::Gone,
            None if workload.owner_references().is_empty() => Owner::None,
            None => Owner::Foreign,
        }
    }

    /// The pods that an AppWrapper's components will not need again in this attempt. The next needs them all.
    fn reclaimable_parts(
        &self,
        wrapper: &AppWrapper,
        workload: &Workload,
        has_stopped: bool,
    ) -> Vec<ReclaimablePod> {
        let stored = workload.status.as_ref().map_or(&[][..], |status| &status.reclaimable_pods);
        if !workload::is_reserved(workload) || has_stopped {
            return Vec::new();
        } else if wrapper.phase() != Some(Phase::Running) {
            return stored.to_vec();
        }
        let components =
            self.layout.iter().enumerate().flat_map(|(index, each)| each.pod_sets.iter().map(move |_| index));
        let spare = components.zip(&workload.spec.pod_sets).filter_map(|(index, set)| {
            let (group, part) = (&self.groups[index], self.layout[index].find(wrapper, index, self.parts));
            let job = part
                .and_then(|part| self.objects.batch_jobs.get(&*part.target.uid))
                .filter(|_| !group.is_gang());
            let count = match group.is_done && group.gang.unfinished().next().is_none() {
                true => set.count,
                false => job?.reclaimable(count(set.count))?.count,
            };
            Some(ReclaimablePod { name: set.name.clone(), count })
        });
        let spare: Vec<_> = spare.collect();
        let total = |all: &[ReclaimablePod]| all.iter().map(|pods| i64::from(pods.count)).sum::<i64>();
        if total(&spare) < total(stored) { stored.to_vec() } else { spare }
    }

    /// Whether nothing of the job will make another pod.
    pub fn is_idle(&self, job: Job) -> bool {
        let Job::AppWrapper(wrapper) = job else { return job.is_suspended() };
        job.is_suspended()
            && self.objects.parts.is_empty()
            && self.objects.torch_jobs.is_empty()
            && !matches!(wrapper.phase(), Some(Phase::Resuming | Phase::Running | Phase::Resetting))
    }

    fn is_ready(&self, job: Job, workload: &Workload) -> bool {
        if let Job::AppWrapper(wrapper) = job {
            return conditions::holds(wrapper.conditions(), appwrapper::PODS_READY);
        }
        let assignments =
            workload.admission().into_iter().flat_map(|admission| &admission.pod_set_assignments);
        let admitted: i64 = assignments.filter_map(|assignment| assignment.count).map(i64::from).sum();
        let wanted = match job {
            Job::PyTorch(job) => admitted.min(super::torch::replicas(job).into()),
            _ => admitted,
        };
        let ready = self.gang.unfinished().filter(|pod| pod.ready).count() as i64;
        let succeeded: i64 = self.groups.iter().map(|group| i64::from(group.succeeded())).sum();
        !job.is_suspended() && ready + succeeded >= wanted
    }
}
