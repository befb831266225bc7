//! Drives an AppWrapper's lifecycle, and the PyTorchJobs among its components.

use std::collections::BTreeMap;

use super::pytorch::Leeway;
use super::{Reconciler, Standing};
use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::write::Verb;
use crate::controller::watches::{REFUSAL_LASTS, State, service};
use crate::jobs::Job;
use crate::lifecycle::eviction;
use crate::lifecycle::layout::Layout;
use crate::lifecycle::request::{Request, Waiting};
use crate::lifecycle::slots::{FreeSlots, is_gated};
use crate::model::{Span, Time, after};
use crate::operators::appwrapper::{self, Permit, Refusal, Seen};

/// Of Services in one batch, so that an admission need not wait for all of a large gang's.
const MOST_DELETED: usize = 64;

impl Reconciler<'_> {
    /// Pods that waited for a leader to make or release them get their whole grace.
    fn start_timing(&mut self) {
        if self.state.attempt.observed.timed_from.is_none() {
            let has_waited = self.lacks_pods() || self.pods.live().any(is_gated);
            let from = if has_waited { self.clock.now } else { Time::UNIX_EPOCH };
            self.state.attempt.observed.timed_from = Some(from);
        }
    }

    /// `None` until the components' kinds are watched, and false if one cannot be.
    fn follow_parts(&mut self, layout: &[Layout]) -> Option<bool> {
        let now = self.clock.now;
        let states: Vec<State> =
            layout.iter().map(|each| self.watches.of_components(&each.kind, now)).collect();
        let mut may_create = true;
        for (state, each) in states.into_iter().zip(layout) {
            match state {
                State::Live | State::Absent => {}
                State::Starting | State::Down => return None,
                State::Refused { status, message, at } => {
                    let message = format!("{} of {}: {message}", each.kind.name, each.kind.api_version);
                    self.state.attempt.observed.component_refusal =
                        Some(Refusal { message, fatal: status == 404 });
                    self.clock.reached(after(at, REFUSAL_LASTS + Span::seconds(1)));
                    may_create = false;
                }
            }
        }
        Some(may_create)
    }

    pub(super) fn run_wrapper(
        &mut self,
        wrapper: &AppWrapper,
        standing: &Standing,
        stall: Option<&Waiting>,
        free: Option<&mut FreeSlots>,
    ) {
        let heard = &mut self.state.attempt.observed.heartbeat;
        if let Some(deletion) = appwrapper::keep_alive::abandon(wrapper, heard, &mut self.clock) {
            return self.sequences.push(deletion);
        }
        let Some(may_create) = self.follow_parts(self.layout) else { return };
        self.start_timing();
        self.delete_idle_services(wrapper);
        let seen = Seen {
            wrapper,
            policy: self.policy,
            config: self.config,
            permit: standing.permit,
            queued: standing.queued,
            waiting: standing.waiting.as_ref(),
            stall,
            eviction: self.workload().and_then(|workload| eviction::ending(workload.conditions())),
            layout: self.layout,
            parts: &self.objects.parts,
            pods: self.pods,
            groups: self.groups,
            observed: &self.state.attempt.observed,
        };
        let mut stages = appwrapper::step(&seen, &mut self.clock);
        for stage in stages.iter_mut().filter(|_| !may_create) {
            stage.retain(
                |request| !matches!(request, Request::Component(write) if write.verb == Verb::Create),
            );
        }
        let is_changing = stages.iter().flatten().any(|request| !matches!(request, Request::Listen { .. }));
        self.sequences.extend([appwrapper::reclaim(&seen), stages]);
        // The AppWrapper judges first, since a PyTorchJob deletes the pods that are the evidence.
        let leeway = match wrapper.phase() {
            _ if wrapper.metadata.deletion_timestamp.is_some() => return,
            _ if standing.permit == Permit::Notice && (is_changing || self.seems_to_fail()) => return,
            _ if standing.permit == Permit::Notice => Leeway::Report,
            Some(Phase::Resuming) if standing.permit != Permit::Stop && self.pods.disruption().is_none() => {
                Leeway::Run
            }
            _ if is_changing => return,
            Some(Phase::Running) => Leeway::Run,
            Some(Phase::Succeeded) => Leeway::All,
            Some(Phase::Failed) => Leeway::Report,
            _ => return,
        };
        self.run_wrapped_torch_jobs(wrapper, standing, leeway, free);
    }

    /// Services outlast their PyTorchJob only for a retry. Another operator could not take them over.
    fn delete_idle_services(&mut self, wrapper: &AppWrapper) {
        let is_deleted = wrapper.metadata.deletion_timestamp.is_some();
        let may_retry = matches!(wrapper.phase(), Some(Phase::Resuming | Phase::Running | Phase::Resetting));
        let existing = self.objects.all_jobs().filter(|it| self.operates(it)).map(Job::name);
        let components = self.layout.iter().zip(self.groups).filter(|(_, group)| may_retry && !group.is_done);
        let coming_again = components.map(|(it, _)| it.name.as_str());
        let used: Vec<&str> =
            existing.chain(coming_again).filter(|_| !is_deleted && self.config.pytorch.reconciler).collect();
        let namespace = &self.objects.namespace;
        let idle = self.services.of(&self.objects.id).filter(|(_, job)| !used.contains(&job.as_ref()));
        // It takes its components with it, even if it is deleted with `--cascade=orphan`.
        let components = self.layout.iter().enumerate().filter(|_| is_deleted);
        let orphans =
            components.flat_map(|(index, it)| self.services.orphans(namespace, it.name_in(wrapper, index)));
        let deletes =
            idle.chain(orphans).filter_map(|(name, _)| self.services.delete(service(), namespace, name));
        self.send(deletes.take(if is_deleted { usize::MAX } else { MOST_DELETED }).collect::<Vec<_>>());
    }

    fn run_wrapped_torch_jobs(
        &mut self,
        wrapper: &AppWrapper,
        standing: &Standing,
        leeway: Leeway,
        mut free: Option<&mut FreeSlots>,
    ) {
        let mut pod_sets = self.workload().into_iter().flat_map(|workload| &workload.spec.pod_sets);
        for (index, each) in self.layout.iter().enumerate() {
            let roles = each.pod_sets.iter().zip(pod_sets.by_ref()).filter_map(|(located, pod_set)| {
                Some((located.spec.as_ref()?.name.clone(), pod_set.name.as_str()))
            });
            let roles: BTreeMap<String, &str> = roles.collect();
            let part = each.find(wrapper, index, &self.objects.parts);
            if let Some(job) = part.and_then(|part| part.job.as_ref()) {
                self.run_torch_job(job, standing.queued.then_some(&roles), None, leeway, free.as_deref_mut());
            }
        }
    }
}
