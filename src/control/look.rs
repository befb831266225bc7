//! One look at one family: all that may be read, and the tasks that come of it.
//!
//! A look writes each object at most once, because every write is conditional on the version seen.

use kube::ResourceExt;

use super::Controller;
use super::agenda::Key;
use super::catalog::Catalog;
use super::family::{self, Family, Memo, Objects};
use super::feeds::Feeds;
use super::store::{Dependents, Shapes};
use crate::api::appwrapper::Phase;
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::write::{Verb, Write};
use crate::api::{conditions, names};
use crate::engine::Engine;
use crate::kinds::Job;
use crate::lifecycle::appwrapper::{self, Permit};
use crate::lifecycle::gang::Gang;
use crate::lifecycle::task::{Clock, Stages, Task, Waiting};
use crate::lifecycle::workload::{self, EVICTED, JobState, Owner};
use crate::lifecycle::{job, seats};
use crate::metrics::Sheet;
use crate::model::{Name, Pod, PodPhase, Time};

pub struct Look<'a> {
    pub objects: &'a Objects,
    pub memo: &'a mut Memo,
    pub gang: &'a Gang<'a>,
    pub catalog: &'a Catalog,
    pub config: &'a Config,
    pub services: &'a Dependents,
    pub autoscalers: &'a Dependents,
    pub shapes: &'a mut Shapes,
    pub engine: &'a mut Engine,
    pub feeds: &'a mut Feeds,
    pub counters: &'a mut Sheet,
    pub clock: Clock,
    pub strands: Vec<Stages>,
    /// Which of the departed pods still matter after this look.
    pub remember: fn(&Pod) -> bool,
    /// The look has learnt something that the engine must be told.
    pub rebook: bool,
}

/// What the queue allows a job, and what to tell its owner.
pub struct Standing {
    pub queued: bool,
    pub permit: Permit,
    pub waiting: Option<Waiting>,
    /// This look already writes the job.
    pub is_written: bool,
}

impl Controller {
    pub(super) fn look<T>(&mut self, id: &Name, now: Time, act: impl FnOnce(&mut Look) -> T) -> Option<T> {
        let Family { objects, memo } = &mut **self.store.families.get_mut(id)?;
        let pods = self.store.pods.of(objects);
        let mut departed = std::mem::take(&mut memo.attempt.departed);
        let mut look = Look {
            objects,
            memo,
            gang: &Gang { pods: &pods, departed: &departed, nodes: &self.catalog.health },
            catalog: &self.catalog,
            config: &self.config,
            services: &self.store.services,
            autoscalers: &self.store.autoscalers,
            shapes: &mut self.store.shapes,
            engine: &mut self.engine,
            feeds: &mut self.feeds,
            counters: &mut self.counters,
            clock: Clock::new(now),
            strands: Vec::new(),
            remember: |_| true,
            rebook: false,
        };
        let result = act(&mut look);
        let Look { clock, remember, rebook, .. } = look;
        departed.retain(remember);
        memo.attempt.departed = departed;
        if let Some(at) = clock.wake_at {
            self.agenda.wake(Key::Family(id.clone()), at);
        }
        if rebook {
            self.store.touched.insert(id.clone());
        }
        Some(result)
    }

    pub(super) fn visit_family(&mut self, id: &Name, now: Time) -> (Name, Vec<Stages>) {
        let visited = self.look(id, now, |look| {
            look.visit();
            look.skip_repeated_deletes();
            (look.objects.namespace.clone(), std::mem::take(&mut look.strands))
        });
        visited.unwrap_or_default()
    }
}

impl<'a> Look<'a> {
    fn visit(&mut self) {
        let job = self.objects.job();
        if let Some(job) = job.filter(|job| !matches!(job, Job::AppWrapper(_))) {
            self.watch_for_faults(job);
        }
        let mut seats = self.tend_placement();
        let Some(standing) = self.queue(job, seats.is_some()) else { return };
        seats.take_if(|_| standing.permit != Permit::Run);
        if let Some(seats) = &mut seats {
            self.ungate(seats);
        }
        match job {
            _ if standing.is_written => {}
            Some(Job::AppWrapper(wrapper)) => self.run_wrapper(wrapper, &standing, seats.as_mut()),
            Some(job) => self.run_unwrapped(job, &standing, seats.as_mut()),
            None => {}
        }
    }

    /// A delete that left no version to wait for would be repeated until the watch catches up.
    fn skip_repeated_deletes(&mut self) {
        let (deleted, mut any) = (&mut self.memo.attempt.deleted, false);
        for stage in self.strands.iter_mut().flatten() {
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

    /// Sends these side by side, whatever becomes of the look's other tasks.
    pub fn send(&mut self, writes: impl IntoIterator<Item = Write>) {
        let stage: Vec<Task> = writes.into_iter().map(Task::Write).collect();
        if !stage.is_empty() {
            self.strands.push(vec![stage]);
        }
    }

    pub fn workload(&self) -> Option<&'a Workload> {
        self.objects.workload.as_deref()
    }

    /// Whether a pod may be using quota. A gated pod whose job is gone never will.
    pub fn has_pods(&mut self) -> bool {
        let has_job = self.objects.job().is_some();
        let (gang, clock) = (self.gang, &mut self.clock);
        gang.unfinished().any(|pod| (has_job || !seats::is_gated(pod)) && !gang.is_abandoned(pod, clock))
    }

    pub fn owner(&self, workload: &Workload) -> Owner {
        match self.objects.job() {
            Some(job) if job.meta().deletion_timestamp.is_none() => Owner::Job(JobState {
                outcome: job.outcome(),
                held: job::is_flagged(job.meta().annotations.as_ref(), names::HOLD),
                stopped: workload::holds(workload, EVICTED)
                    && self.is_idle(job)
                    && job.stop(workload).is_none(),
                ready: self.config.wait_for_pods_ready.is_some() && self.is_ready(job, workload),
                times_itself: matches!(job, Job::AppWrapper(_)),
                reclaimable: job.reclaimable(),
            }),
            Some(_) => Owner::Gone,
            None if family::job_of(workload).is_some() => Owner::Gone,
            None if workload.owner_references().is_empty() => Owner::None,
            None => Owner::Foreign,
        }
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
        let ready = self.gang.pods.iter().filter(|pod| pod.ready || pod.phase == PodPhase::Succeeded);
        !job.is_suspended() && ready.count() as i64 >= wanted
    }
}
