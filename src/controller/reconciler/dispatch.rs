//! A job that runs in another cluster, and so has no pods here; and a worker's side of being offered one.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::Reconciler;
use crate::api::kueue::{
    AdmissionCheck, AdmissionCheckState, CheckState, PROVISIONING_CONTROLLER, ReclaimablePod, Workload,
};
use crate::api::{conditions, time};
use crate::jobs::{Job, ownership};
use crate::lifecycle::dispatch::{self, Local, Route, Site};
use crate::lifecycle::eviction::{self, Evict};
use crate::lifecycle::request::Waiting;
use crate::lifecycle::workload::{self, ADMITTED, EVICTED, FINISHED};
use crate::model::{Blocker, Cause, LocalQueueId, Span, Time, after};
use crate::operators::appwrapper::keep_alive;

/// How often a Workload behind a preemption gate is asked what it would do if that were open.
const TRY_GATE_EVERY: Span = Span::seconds(5);

#[derive(Default)]
pub struct Memo {
    /// A digest of the last status that was mirrored and of the version that it went to, and whether
    /// the API server found no change in it.
    pub mirrored: Option<(u64, bool)>,
    /// Until when it is known whether only its gates are in its way, given its other reason.
    at_gate: Option<(Time, Cause, bool)>,
}

impl<'a> Reconciler<'a> {
    pub(super) fn is_dispatched(&self) -> bool {
        self.objects.job().is_some_and(Job::is_dispatched)
    }

    fn local(&self, workload: &'a Workload) -> Local<'a> {
        Local { workload, job: self.objects.job(), config: self.config }
    }

    fn site(&self, name: &'a str) -> Site<'a> {
        let checks = self.checks;
        checks.fleet.site(name, &self.objects.workload_id().unwrap_or_default(), self.objects.kind().as_ref())
    }

    /// Its Workload, and the cluster that was chosen for that.
    fn chosen(&self) -> Option<(Local<'a>, Site<'a>)> {
        let workload = self.workload()?;
        Some((self.local(workload), self.site(workload.cluster()?)))
    }

    pub(super) fn has_pods_elsewhere(&mut self) -> bool {
        self.chosen().is_some_and(|(local, site)| local.may_have_pods(&site, &mut self.clock))
    }

    pub(super) fn ended_elsewhere(&self) -> Option<Time> {
        let copy = self.chosen()?.1.copy.filter(|copy| workload::holds(copy, FINISHED))?;
        conditions::since(copy.conditions(), FINISHED)
    }

    /// Whether a queue hands all its jobs to other clusters.
    fn dispatches(&self, queue: &str) -> bool {
        let id = LocalQueueId { namespace: self.objects.namespace.clone(), name: queue.into() };
        let outer =
            self.setup_cache.cluster_queue_of(&id).and_then(|it| self.setup_cache.cluster_queues.get(it));
        let mut checks = outer.into_iter().flat_map(|queue| queue.common_checks());
        checks.any(|name| self.setup_cache.checks.get(name).is_some_and(AdmissionCheck::dispatches))
    }

    /// In any other queue, its `managedBy` only says that it is none of muster's business.
    pub(super) fn is_queued_for_dispatch(&self, job: &Job, is_managed: bool) -> bool {
        job.is_dispatched()
            && ownership::is_queued(job.info(), job.meta(), true, is_managed, self.config)
            && job.label(crate::api::names::QUEUE).is_some_and(|queue| self.dispatches(queue))
    }

    pub(super) fn dispatch_obstacle(&self, workload: &Workload) -> Option<Blocker> {
        let queue =
            workload.spec.queue_name.as_deref().filter(|it| self.is_dispatched() && !self.dispatches(it))?;
        Some(Blocker::Outside {
            cause: Cause::Never,
            message: format!(
                "its managedBy sends it to another cluster, and LocalQueue {queue} leads to none"
            ),
            advice: "submit it again, or have an admin give the queue its MultiKueue check.".into(),
        })
    }

    /// The Workload's MultiKueue checks, and what they are stored as.
    fn fleet_checks(&self, workload: &'a Workload) -> Vec<(&'a AdmissionCheck, &'a AdmissionCheckState)> {
        let (known, states) =
            (&self.setup_cache.checks, workload.status.iter().flat_map(|it| &it.admission_checks));
        let all = states.filter_map(|state| Some((known.get(&*state.name)?, state)));
        all.filter(|(check, _)| check.dispatches()).collect()
    }

    pub(super) fn reconcile_dispatched(&mut self, job: &Job) {
        let heard = &mut self.state.attempt.observed.heartbeat;
        if let Some(deletion) =
            self.objects.wrapper().and_then(|it| keep_alive::abandon(it, heard, &mut self.clock))
        {
            return self.sequences.push(deletion);
        }
        self.route = self.workload().and_then(|workload| self.plan_route(job, workload));
        let Some(standing) = self.queue(Some(job), false) else { return };
        let stall = self.route.as_ref().and_then(|route| route.stall.clone());
        self.announce(stall.as_ref());
        if standing.is_written || !standing.queued || job.is_deleted() {
            return;
        }
        if job.outcome().is_none() {
            self.mirror(job, stall.or(standing.waiting).as_ref());
        } else {
            let ended = self.workload().and_then(|it| conditions::since(it.conditions(), FINISHED));
            let is_due = ended.zip(job.unattended_ttl()).is_some_and(|(at, ttl)| self.clock.elapsed(at, ttl));
            self.send(is_due.then(|| job.target().any_version().delete()));
        }
    }

    fn plan_route(&mut self, job: &Job, workload: &'a Workload) -> Option<Route> {
        if !workload::is_reserved(workload) || workload::holds(workload, FINISHED) {
            return None;
        }
        let (check, state) = self.fleet_checks(workload).first().copied().unzip();
        let others = workload.status.iter().flat_map(|status| &status.admission_checks);
        let mut others = others.filter(|it| state.is_none_or(|own| own.name != it.name));
        let is_first_in_line = others.all(|it| it.state == CheckState::Ready);
        let checks = self.checks;
        let members = check.and_then(AdmissionCheck::fleet).map_or(&[][..], |it| checks.fleet.members(it));
        let sites: Vec<Site> = match workload.cluster() {
            Some(chosen) => vec![self.site(chosen)],
            None if is_first_in_line || check.is_none() => {
                members.iter().map(|name| self.site(name)).collect()
            }
            None => return None,
        };
        // The history numbers an AppWrapper's attempts by its status, which its last cluster may have left.
        let is_at_rest = self.objects.wrapper().and_then(|it| it.status.as_ref()?.attempt).is_none();
        let is_wanted = !self.is_held && !job.is_deleted() && workload::is_active(workload);
        let may_start = is_at_rest && is_wanted && self.state.assumed.evict.is_none();
        let route = dispatch::route(&self.local(workload), state, &sites, may_start, &mut self.clock);
        if route.is_out_of_time {
            eviction::at_limit(workload, self.policy.requeues_at_limit)
                .into_iter()
                .for_each(|it| self.evict(it));
        } else if check.is_none() && route.state != CheckState::Ready {
            self.evict(Evict::recalled(route.message.clone()));
        }
        Some(route)
    }

    fn mirror(&mut self, job: &Job, waiting: Option<&Waiting>) {
        let chosen = self.chosen();
        let copy = chosen.as_ref().and_then(|(local, site)| local.job_in(site));
        // Its copy's first status is on its way.
        if chosen.is_some()
            && copy.is_none()
            && waiting.is_none()
            && job.report().retries == 0
            && !job.report().is_running
        {
            return;
        }
        let Some(status) = dispatch::mirror(job, copy, chosen.is_some(), waiting, self.clock.now) else {
            return;
        };
        let digest = FxBuildHasher.hash_one((&job.meta().resource_version, status.to_string()));
        if self.state.dispatch.mirrored != Some((digest, true)) {
            self.state.dispatch.mirrored = Some((digest, false));
            self.send([job.replace_status(status)]);
        }
    }

    /// What its MultiKueue checks say now.
    pub(super) fn answer_fleet_checks(&self, workload: &'a Workload) -> Vec<AdmissionCheckState> {
        let is_held = workload::is_reserved(workload) && !workload::holds(workload, EVICTED);
        let all = if is_held { self.fleet_checks(workload) } else { Vec::new() };
        let answer = |(at, (_, stored)): (usize, (_, &AdmissionCheckState))| {
            let (state, message) = match (&self.route, self.objects.job()) {
                _ if all.len() > 1 && !workload::holds(workload, ADMITTED) => {
                    (CheckState::Rejected, "its queue has more than one MultiKueue check".into())
                }
                (Some(route), _) if at == 0 => (route.state, route.message.clone()),
                _ if workload::holds(workload, ADMITTED) => {
                    (CheckState::Ready, "it was admitted before its queue had this check".into())
                }
                (_, Some(job)) if job.is_dispatched() => return None,
                (_, Some(job)) => (CheckState::Rejected, job.info().why_not_dispatched()),
                // Its job's watch may be behind.
                (_, None) if workload.is_dispatched() => return None,
                (_, None) => {
                    (CheckState::Rejected, "only the Workload of a job can go to another cluster".into())
                }
            };
            let changed_at = (state != stored.state).then(|| time::from_model(self.clock.now));
            let last_transition_time = changed_at.or(stored.last_transition_time.clone());
            Some(AdmissionCheckState { state, message, last_transition_time, ..stored.clone() })
        };
        all.iter().copied().enumerate().filter_map(answer).collect()
    }

    /// The pods that it no longer needs in its cluster. The next would need them all.
    pub(super) fn reclaimable_elsewhere(&self, workload: &Workload) -> Vec<ReclaimablePod> {
        let Some((_, site)) = self.chosen().filter(|_| workload::is_reserved(workload)) else {
            return Vec::new();
        };
        let total = |all: &[ReclaimablePod]| all.iter().map(|pods| i64::from(pods.count)).sum::<i64>();
        // An AppWrapper that retries needs them again, and its cluster would not ask.
        let theirs = site
            .copy
            .filter(|_| self.objects.wrapper().is_none())
            .map_or(&[][..], Workload::reclaimable_pods);
        let own = workload.reclaimable_pods();
        if total(theirs) > total(own) { theirs.to_vec() } else { own.to_vec() }
    }

    /// Says so in place of `waiting`, if a Workload would preempt or have nodes added but for its gates.
    pub(super) fn blame_gate(&mut self, workload: &Workload, waiting: Waiting) -> Waiting {
        let asks_for_nodes = |state: &AdmissionCheckState| {
            let check = self.setup_cache.checks.get(&*state.name);
            state.state == CheckState::Pending
                && check.is_some_and(|it| it.spec.controller_name == PROVISIONING_CONTROLLER)
        };
        let is_at_gate = match (waiting.cause, self.state.dispatch.at_gate) {
            _ if !workload.has_closed_gate() => false,
            (Cause::Checks, _) => {
                workload.status.iter().flat_map(|it| &it.admission_checks).any(asks_for_nodes)
            }
            _ if workload::is_reserved(workload) => false,
            (cause, Some((until, then, known))) if cause == then && !self.clock.reached(until) => known,
            (cause, _) => {
                let until = after(self.clock.now, TRY_GATE_EVERY);
                let found =
                    self.objects.workload_id().is_some_and(|id| self.scheduler.waits_at_its_gate(&id));
                self.clock.reached(until);
                self.state.dispatch.at_gate = Some((until, cause, found));
                found
            }
        };
        let what = "It can start only by preempting, or on new nodes, and its preemption gate is closed";
        let advice = "nothing: its manager lets one cluster do that, if none has room.";
        if is_at_gate { Waiting::new(Cause::PreemptionGate, what, advice) } else { waiting }
    }
}
