//! Drives an AppWrapper's lifecycle, and the PyTorchJobs among its components.

use std::collections::BTreeMap;

use super::feeds::{REFUSAL_LASTS, State};
use super::look::{Look, Standing};
use super::torch::{self, Leeway};
use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::policy::Policy;
use crate::api::write::{Target, Verb};
use crate::api::{conditions, time};
use crate::kinds::{Job, component};
use crate::lifecycle::appwrapper::{self, Layout, Part, Permit, Refusal, Seen};
use crate::lifecycle::seats::Seats;
use crate::lifecycle::task::Task;
use crate::lifecycle::workload::EVICTED;
use crate::model::{PodPhase, Span, after};

impl Look<'_> {
    pub fn run_wrapper(&mut self, wrapper: &AppWrapper, standing: &Standing, seats: Option<&mut Seats>) {
        if !Job::AppWrapper(wrapper).is_ours() {
            return;
        }
        // Thousands may wait, and their templates are not parsed until they are needed.
        let is_active = appwrapper::is_deployed(wrapper) || standing.permit != Permit::Stop;
        let layout = self.memo.layout.take().filter(|_| is_active);
        let layout = layout.or_else(|| is_active.then(|| appwrapper::layout(wrapper)));
        if let Some(may_create) = self.follow_parts(layout.as_deref().unwrap_or_default()) {
            self.step_wrapper(wrapper, standing, layout.as_deref().unwrap_or_default(), may_create, seats);
        }
        self.memo.layout = layout;
    }

    /// `None` until the components' kinds are watched, and false if one cannot be.
    fn follow_parts(&mut self, layout: &[Layout]) -> Option<bool> {
        let now = self.clock.now;
        let states: Vec<State> = layout.iter().map(|each| self.feeds.of_parts(&each.kind, now)).collect();
        let mut may_create = true;
        for (state, each) in states.into_iter().zip(layout) {
            match state {
                State::Live => {}
                State::Starting | State::Down => return None,
                State::Refused { status, message, at } => {
                    let message = format!("{} of {}: {message}", each.kind.name, each.kind.api_version);
                    self.memo.attempt.findings.component_refusal =
                        Some(Refusal { message, fatal: status == 404 });
                    self.clock.reached(after(at, REFUSAL_LASTS + Span::seconds(1)));
                    may_create = false;
                }
            }
        }
        Some(may_create)
    }

    fn step_wrapper(
        &mut self,
        wrapper: &AppWrapper,
        standing: &Standing,
        layout: &[Layout],
        may_create: bool,
        seats: Option<&mut Seats>,
    ) {
        let (policy, _) =
            Policy::of(wrapper.metadata.annotations.as_ref().unwrap_or(&BTreeMap::new()), self.config);
        let parts = self.parts();
        let evicted = self.workload().and_then(|workload| conditions::find(workload.conditions(), EVICTED));
        let seen = Seen {
            wrapper,
            policy: &policy,
            config: self.config,
            permit: standing.permit,
            queued: standing.queued,
            waiting: standing.waiting.as_ref(),
            eviction: evicted.filter(|evicted| evicted.status == "True"),
            layout,
            parts: &parts,
            gang: self.gang,
            findings: &self.memo.attempt.findings,
        };
        let mut stages = appwrapper::step(&seen, &mut self.clock);
        for stage in stages.iter_mut().filter(|_| !may_create) {
            stage.retain(|task| !matches!(task, Task::Component(write) if write.verb == Verb::Create));
        }
        let is_changing =
            stages.iter().flatten().any(|task| !matches!(task, Task::Listen { .. } | Task::Confirm(_)));
        self.strands.push(stages);
        // The AppWrapper judges first, since a PyTorchJob deletes the pods that are the evidence.
        let leeway = match wrapper.phase() {
            _ if wrapper.metadata.deletion_timestamp.is_some() => return,
            Some(Phase::Resuming) if standing.permit != Permit::Stop => Leeway::Run,
            _ if is_changing => return,
            Some(Phase::Running) => Leeway::Run,
            Some(Phase::Succeeded) => Leeway::All,
            Some(Phase::Failed) => Leeway::Report,
            _ => return,
        };
        if conditions::holds(wrapper.conditions(), appwrapper::PODS_READY)
            && self.gang.count(PodPhase::Failed) == 0
        {
            // Pods that failed and were replaced are no cause of a later fault.
            self.remember = |pod| pod.phase == PodPhase::Succeeded;
        }
        self.run_wrapped_torch_jobs(wrapper, standing, layout, &parts, leeway, seats);
    }

    fn run_wrapped_torch_jobs(
        &mut self,
        wrapper: &AppWrapper,
        standing: &Standing,
        layout: &[Layout],
        parts: &[Part],
        leeway: Leeway,
        mut seats: Option<&mut Seats>,
    ) {
        let mut pod_sets = self.workload().into_iter().flat_map(|workload| &workload.spec.pod_sets);
        for (index, each) in layout.iter().enumerate() {
            let roles = each.pod_sets.iter().zip(pod_sets.by_ref()).filter_map(|(located, pod_set)| {
                let role = located.pointer.strip_suffix("/template")?.rsplit('/').next()?;
                Some((role.to_lowercase(), pod_set.name.as_str()))
            });
            let roles: BTreeMap<String, &str> = roles.collect();
            if let Some(job) = each
                .find(wrapper, index, parts)
                .and_then(|part| self.objects.torch_jobs.get(&*part.target.uid))
            {
                self.run_torch_job(
                    job,
                    standing.queued.then_some(&roles),
                    None,
                    leeway,
                    seats.as_deref_mut(),
                );
            }
        }
    }

    fn parts(&self) -> Vec<Part> {
        let now = self.clock.now;
        let others = self.objects.parts.iter().map(|(uid, part)| {
            let outcome = self.objects.batch_jobs.get(uid).and_then(|job| {
                Some((
                    Job::Batch(job).outcome()?,
                    job.status.completion_time.as_ref().map_or(now, time::to_model),
                ))
            });
            Part { outcome, ..Part::clone(part) }
        });
        let torch_jobs = self.objects.torch_jobs.values().map(|job| Part {
            target: Target::of(&**job),
            index: Job::PyTorch(job).label(component::INDEX).and_then(|index| index.parse().ok()),
            deleting: job.metadata.deletion_timestamp.is_some(),
            outcome: Job::PyTorch(job)
                .outcome()
                .map(|outcome| (outcome, torch::ended_at(job).unwrap_or(now))),
            replicas: Some(torch::replicas(job)),
        });
        others.chain(torch_jobs).collect()
    }
}
