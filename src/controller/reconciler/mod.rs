//! The reconciling of one job: all that may be read, and the requests that come of it.
//!
//! It writes each object at most once, because every write is conditional on the version seen.

mod autoscaling;
mod bare;
mod dispatch;
mod dry_runs;
mod elastic;
mod fate;
mod faults;
mod gated;
mod groups;
mod history;
mod holds;
mod maintenance;
mod meter;
mod notice;
mod placement;
mod prebuilt;
mod pytorch;
mod queueing;
mod resize;
mod resource_quotas;
mod status;
mod suspension;
mod sync;
mod wrapped;

use kube::ResourceExt;

pub use self::dispatch::Memo;
pub use self::dry_runs::{Answered, DryRuns, RealPods};
pub use self::fate::dependency;
pub use self::groups::Layouts;
pub use self::meter::Meter;
pub use self::resource_quotas::Promises;
use super::Controller;
use super::cache::{Related, Shapes};
use super::checks::Checks;
use super::dependents::Dependents;
use super::entry::{self, JobEntry, Objects, ReconcileState};
use super::history::Outbox;
use super::placeholders::Placeholders;
use super::setup_cache::SetupCache;
use super::watches::Watches;
use super::work_queue::Key;
use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::config::Config;
use crate::api::kueue::{ReclaimablePod, Workload};
use crate::api::policy::Policy;
use crate::api::write::{self, Target, Verb, Write};
use crate::api::{conditions, names, time};
use crate::jobs::kinds::Origin;
use crate::jobs::{Job, ownership};
use crate::lifecycle::chains::Chains;
use crate::lifecycle::dispatch::Route;
use crate::lifecycle::group::{AFTERMATH, Group};
use crate::lifecycle::layout::Layout;
use crate::lifecycle::loss::LossPolicy;
use crate::lifecycle::pods::{Fault, JobPods};
use crate::lifecycle::request::{Clock, Request, Sequence, Waiting};
use crate::lifecycle::resize::Size;
use crate::lifecycle::slots;
use crate::lifecycle::workload::{self, EVICTED, JobState, Owner};
use crate::metrics::Registry;
use crate::model::{Name, Pod, Span, Time, after};
use crate::operators::appwrapper::{self, Permit};
use crate::scheduler::Scheduler;
use crate::translate::{count, pod_loss, stored};

struct Reconciler<'a> {
    objects: &'a Objects,
    state: &'a mut ReconcileState,
    /// Its controller is a job that has a Workload.
    has_queued_parent: bool,
    is_held: bool,
    /// The cache may not show its last writes yet.
    is_behind: bool,
    /// See `Objects::related`.
    related: Option<&'a Related>,
    pods: &'a JobPods<'a>,
    placeholders: &'a [&'a Pod],
    all_placeholders: &'a Placeholders,
    /// Empty while the job waits.
    layout: &'a [Layout],
    /// One for each of `layout`.
    groups: &'a [Group<'a>],
    /// As it is stored, for an elastic gang that holds quota.
    size: Option<&'a Size>,
    policy: &'a Policy,
    setup_cache: &'a SetupCache,
    config: &'a Config,
    services: &'a Dependents,
    autoscalers: &'a Dependents,
    shapes: &'a mut Shapes,
    dry_runs: &'a mut DryRuns,
    promises: &'a mut Promises,
    scheduler: &'a mut Scheduler,
    chains: &'a Chains,
    checks: &'a Checks,
    watches: &'a mut Watches,
    counters: &'a mut Registry,
    outbox: &'a mut Outbox,
    /// For a job that holds quota to run in another cluster.
    route: Option<Route>,
    clock: Clock,
    sequences: Vec<Sequence>,
}

/// What the queue allows a job, and what to tell its owner.
struct Standing {
    queued: bool,
    permit: Permit,
    waiting: Option<Waiting>,
    /// The job is being written already.
    is_written: bool,
    writes_workload: bool,
}

impl Controller {
    fn with_reconciler<T>(
        &mut self,
        id: &Name,
        now: Time,
        act: impl FnOnce(&mut Reconciler) -> T,
    ) -> Option<T> {
        let parent = self.cache.jobs.get(id)?.objects.job().and_then(|job| ownership::controller(job.meta()));
        let parent =
            parent.filter(|owner| ownership::adapter_of(owner).is_some_and(|it| it.info().makes_jobs));
        let has_queued_parent = parent
            .and_then(|owner| self.cache.jobs.get(&*owner.uid))
            .is_some_and(|it| it.objects.workload.is_some());
        let is_held = self.is_held(&self.cache.jobs.get(id)?.objects);
        let related = self.cache.related(id);
        let JobEntry { objects, state } = &mut **self.cache.jobs.get_mut(id)?;
        let pods = self.cache.pods.of(objects);
        let mut size = objects.workload.as_deref().and_then(Size::stored);
        let mut departed = std::mem::take(&mut state.attempt.departed);
        size.iter_mut().for_each(|size| size.keep_finished(pods.iter().copied()));
        departed.retain(|pod| !size.as_ref().is_some_and(|size| size.has_given_up(pod)));
        let layouts = groups::layouts(objects, !pods.is_empty(), state.layouts.take());
        let layout = layouts.as_ref().map_or(&[][..], |(_, layout)| layout);
        let policy = groups::policy(objects, &self.config);
        let nodes = &self.setup_cache.health;
        let has_lost_nodes =
            pods.iter().filter_map(|pod| nodes.get(pod.node.as_ref()?)).any(|node| node.lost.is_some());
        let tolerates =
            has_lost_nodes && objects.workload.as_deref().is_some_and(pod_loss::has_own_tolerations);
        let loss = LossPolicy::new(&policy, &self.config, tolerates);
        let gang = JobPods { all: pods, departed: departed.iter().collect(), nodes, policy: loss };
        let mut reconciler = Reconciler {
            objects,
            state,
            pods: &gang,
            placeholders: &self.cache.placeholders.of(|| objects.workload_id()),
            all_placeholders: &self.cache.placeholders,
            layout,
            groups: &groups::groups(objects, layout, &gang, size.as_ref()),
            size: size.as_ref(),
            policy: &policy,
            setup_cache: &self.setup_cache,
            config: &self.config,
            services: &self.cache.services,
            autoscalers: &self.cache.autoscalers,
            shapes: &mut self.cache.shapes,
            dry_runs: &mut self.cache.dry_runs,
            promises: &mut self.cache.promises,
            scheduler: &mut self.scheduler,
            chains: &self.chains,
            checks: &self.checks,
            has_queued_parent,
            is_held,
            is_behind: self.work_queue.is_busy(&Key::JobEntry(id.clone())),
            related: related.as_ref(),
            watches: &mut self.watches,
            counters: &mut self.counters,
            outbox: &mut self.outbox,
            route: None,
            clock: Clock::new(now),
            sequences: Vec::new(),
        };
        let result = act(&mut reconciler);
        let clock = reconciler.clock;
        (state.attempt.departed, state.layouts) = (departed, layouts);
        self.cache.touched.append(&mut self.cache.promises.woken);
        if let Some(at) = clock.wake_at {
            self.work_queue.wake(Key::JobEntry(id.clone()), at);
        }
        Some(result)
    }

    pub(super) fn reconcile_job(&mut self, id: &Name, now: Time) -> (Name, Vec<Sequence>) {
        let Some(namespace) = self.cache.jobs.get(id).map(|entry| entry.objects.namespace.clone()) else {
            return Default::default();
        };
        let mut sequences = match self.is_awaited(id, now) {
            true => Vec::new(),
            false => self.reconcile_array(id, now).unwrap_or_else(|| self.reconcile_entry(id, now)),
        };
        self.store_seen(id, &mut sequences);
        (namespace, sequences)
    }

    fn reconcile_entry(&mut self, id: &Name, now: Time) -> Vec<Sequence> {
        let reconciled = self.with_reconciler(id, now, |reconciler| {
            let before = reconciler.state.sync_inputs();
            reconciler.reconcile();
            reconciler.skip_repeated_deletes();
            let has_learnt = reconciler.state.sync_inputs() != before;
            (std::mem::take(&mut reconciler.sequences), has_learnt)
        });
        let (sequences, has_learnt) = reconciled.unwrap_or_default();
        self.cache.touched.extend(has_learnt.then(|| id.clone()));
        self.cache.jobs.get_mut(id).into_iter().for_each(|entry| forget_departed(entry, now));
        sequences
    }
}

/// A pod that is gone is kept only while it can explain a fault or prove a success.
fn forget_departed(JobEntry { objects, state }: &mut JobEntry, now: Time) {
    let is_recent = |pod: &Pod| pod.deleted_by.is_some_and(|deleted| now - deleted < AFTERMATH);
    state.attempt.departed.retain(|pod| match (objects.wrapper(), objects.job()) {
        (Some(wrapper), _) => {
            pod.has_succeeded()
                || is_recent(pod)
                || !conditions::holds(wrapper.conditions(), appwrapper::PODS_READY)
        }
        (None, Some(job)) => {
            let is_suspended =
                job.typed().map_or(job.is_suspended(), crate::operators::pytorch::is_suspended);
            // A success may come to light only after the job was suspended.
            if is_suspended { pod.has_succeeded() && job.is_suspended() } else { is_recent(pod) }
        }
        (None, None) => false,
    });
}

impl<'a> Reconciler<'a> {
    fn reconcile(&mut self) {
        if self.is_unseen() {
            return;
        }
        if let Some(job) = self.objects.job().filter(|job| job.is_dispatched()) {
            return self.reconcile_dispatched(job);
        }
        if self.is_spent_growth() {
            let delete =
                |it| write::set_finalizer(it, names::IN_USE, false).unwrap_or(Target::of(it).delete());
            return self.send(self.workload().map(delete));
        }
        self.drop_kueues_finalizers();
        self.assign_roles();
        self.delete_surplus();
        self.tend_scale_up();
        let job = self.objects.job();
        let of_faults = job.and_then(|job| self.handle_faults(job));
        let of_size = job.and_then(|job| self.resize(job));
        job.and_then(|job| self.see_off_workers(job));
        let (mut slots, of_placement) = self.tend_placement();
        let Some(standing) = self.queue(job, slots.is_some()) else { return };
        slots.take_if(|_| standing.permit != Permit::Run);
        let of_pods = slots.as_mut().and_then(|slots| self.ungate(slots));
        // What holds up a job that has been started.
        let stall = of_faults.or(of_placement).or(of_pods).or(of_size);
        let flaw = standing.waiting.as_ref().filter(|_| self.has_no_voice());
        self.announce(stall.as_ref().or(flaw));
        if !standing.writes_workload {
            self.show_stall(stall.as_ref());
        }
        self.enforce_gates(&standing);
        match (job, self.objects.wrapper()) {
            _ if standing.is_written => {}
            (Some(job), Some(wrapper)) if job.is_ours() => {
                self.run_wrapper(wrapper, &standing, stall.as_ref(), slots.as_mut())
            }
            (Some(job), None) => {
                self.run_bare(job, standing.queued, stall.or(standing.waiting).as_ref(), slots.as_mut())
            }
            _ => {}
        }
    }

    /// Whether it has had no Workload for a while, and no status of its own in which to say why.
    fn has_no_voice(&mut self) -> bool {
        let job =
            self.objects.job().filter(|job| self.workload().is_none() && job.info().origin != Origin::Muster);
        let created = job.and_then(|job| job.meta().creation_timestamp.as_ref()).map(time::to_model);
        created.is_some_and(|created| self.clock.elapsed(created, Span::seconds(5)))
    }

    /// Whether the watch of its kind is down, so that the job may be other than the cache says.
    fn is_unseen(&self) -> bool {
        self.objects.kind().is_some_and(|kind| self.watches.sees(&kind) == Some(false))
    }

    /// A delete that left no version to wait for would be repeated until the watch catches up.
    fn skip_repeated_deletes(&mut self) {
        let (deleted, mut any) = (&mut self.state.attempt.deleted, false);
        for stage in self.sequences.iter_mut().flatten() {
            stage.retain(|request| match request {
                Request::Write(write) | Request::Component(write) if write.verb == Verb::Delete => {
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

    /// Sends these side by side, whatever becomes of the other requests.
    fn send(&mut self, writes: impl IntoIterator<Item = Write>) {
        let stage: Vec<Request> = writes.into_iter().map(Request::Write).collect();
        if !stage.is_empty() {
            self.sequences.push(vec![stage]);
        }
    }

    fn workload(&self) -> Option<&'a Workload> {
        self.objects.workload.as_deref()
    }

    /// Whether a pod may be using quota. A gated pod whose job has ended or is gone never will, and one
    /// that waits with its job has not begun to.
    fn has_pods(&mut self) -> bool {
        // Its Workload may have been removed while pods were being started.
        if self.is_behind && self.state.deleted_workload.is_some() {
            self.clock.reached(after(self.clock.now, Span::seconds(1)));
            return true;
        }
        if self.may_have_other_pods() || self.has_pods_elsewhere() {
            return true;
        }
        let has_job = self.objects.job().is_some_and(|job| job.outcome().is_none() && !job.is_gated());
        let (gang, clock) = (self.pods, &mut self.clock);
        gang.unfinished().any(|pod| (has_job || !slots::is_gated(pod)) && !gang.is_abandoned(pod, clock))
    }

    /// Whether it has placeholders, or a pod whose create or release got no reply.
    fn may_have_other_pods(&mut self) -> bool {
        self.state.pod_in_doubt_until.is_some_and(|until| !self.clock.reached(until))
            || !self.placeholders.is_empty()
    }

    fn owner(&self, workload: &Workload) -> Owner {
        match self.objects.job() {
            Some(job) if !job.is_deleted() => {
                let stopped =
                    workload::holds(workload, EVICTED) && self.is_idle(job) && job.stop(workload).is_none();
                let wrapper = self.objects.wrapper();
                Owner::Job(JobState {
                    outcome: job.outcome().cloned(),
                    held: self.is_held,
                    stopped,
                    ready: self.config.wait_for_pods_ready.is_some() && self.is_ready(job, workload),
                    is_wrapped: wrapper.is_some(),
                    failure: self.failure(job),
                    notice: self.useful_notice(job),
                    requeues_at_limit: self.policy.requeues_at_limit,
                    reclaimable: match wrapper {
                        _ if job.is_dispatched() => self.reclaimable_elsewhere(workload),
                        _ if job.is_elastic() && workload::may_run(workload) => {
                            elastic::reclaimable(workload)
                        }
                        _ if self.is_binding(workload) => workload.reclaimable_pods().to_vec(),
                        Some(wrapper) => self.reclaimable_parts(wrapper, workload, stopped),
                        None => job.reclaimable(workload),
                    },
                })
            }
            Some(_) => Owner::Gone,
            None if entry::home_of(workload).is_some()
                && self.objects.kind().is_none_or(|kind| self.watches.sees(&kind) == Some(true)) =>
            {
                Owner::Gone
            }
            None if workload.owner_references().is_empty() => Owner::None,
            None => Owner::Foreign,
        }
    }

    /// Whether a released pod has yet to get its node. The slot that is given back might be its own.
    fn is_binding(&self, workload: &Workload) -> bool {
        workload::is_reserved(workload)
            && self.pods.live().any(|pod| pod.node.is_none() && !slots::is_gated(pod))
    }

    /// What a bare job has failed of.
    fn failure(&self, job: &Job) -> Option<Fault> {
        let outcome =
            job.outcome().filter(|outcome| !outcome.succeeded && self.objects.wrapper().is_none())?;
        let of_pods = self.groups.first().and_then(|group| group.pods.first_failure());
        Some(of_pods.unwrap_or_else(|| Fault::of_job("Failed", &outcome.message)))
    }

    /// The pods that an AppWrapper's components will not need again in this attempt. The next needs them all.
    fn reclaimable_parts(
        &self,
        wrapper: &AppWrapper,
        workload: &Workload,
        has_stopped: bool,
    ) -> Vec<ReclaimablePod> {
        let before = workload.reclaimable_pods();
        if !workload::is_reserved(workload) || has_stopped {
            return Vec::new();
        } else if wrapper.phase() != Some(Phase::Running) {
            return before.to_vec();
        }
        let located = self
            .layout
            .iter()
            .enumerate()
            .flat_map(|(index, each)| each.pod_sets.iter().map(move |it| (index, it)));
        let spare = located.zip(&workload.spec.pod_sets).filter_map(|((index, located), set)| {
            let (group, part) =
                (&self.groups[index], self.layout[index].find(wrapper, index, &self.objects.parts));
            let job = part.and_then(|part| part.job.as_ref()).filter(|_| !group.is_gang());
            let count = match group.is_done && group.pods.unfinished().next().is_none() {
                true => set.count,
                false => Some(stored(job?.spare(&located.spec.as_ref()?.name, count(set.count))))
                    .filter(|pods| *pods > 0)?,
            };
            Some(ReclaimablePod { name: set.name.clone(), count })
        });
        let spare: Vec<_> = spare.collect();
        let total = |all: &[ReclaimablePod]| all.iter().map(|pods| i64::from(pods.count)).sum::<i64>();
        if total(&spare) < total(before) { before.to_vec() } else { spare }
    }

    /// Whether nothing of the job will make another pod, unless it is one that waits with it.
    fn is_idle(&self, job: &Job) -> bool {
        let is_deployed =
            |it: &AppWrapper| matches!(it.phase(), Some(Phase::Resuming | Phase::Running | Phase::Resetting));
        (job.is_suspended() || job.is_gated())
            && self.objects.parts.is_empty()
            && (job.is_dispatched() || !self.objects.wrapper().is_some_and(is_deployed))
    }

    fn is_ready(&self, job: &Job, workload: &Workload) -> bool {
        if job.is_dispatched() {
            return job.report().is_running;
        } else if let Some(wrapper) = self.objects.wrapper() {
            return conditions::holds(wrapper.conditions(), appwrapper::PODS_READY);
        }
        let assignments =
            workload.admission().into_iter().flat_map(|admission| &admission.pod_set_assignments);
        let admitted: i64 = assignments.filter_map(|assignment| assignment.count).map(i64::from).sum();
        // Pods that wait for others to be done may take any time.
        let due = self.groups.first().filter(|group| group.due < group.size).map(|group| group.due);
        // An elastic gang is ready while the pods by which it grows are still starting.
        let fewest = self.size.map(|size| size.pods() - size.spare() as u32);
        let wanted = fewest.or(due).or(job.pods()).map_or(admitted, |pods| admitted.min(pods.into()));
        let ready = self.pods.unfinished().filter(|pod| pod.ready).count() as i64;
        let succeeded: i64 = self.groups.iter().map(|group| i64::from(group.succeeded())).sum();
        !job.is_suspended() && ready + succeeded >= wanted
    }
}
