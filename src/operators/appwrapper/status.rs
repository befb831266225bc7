//! The next status of an AppWrapper: what each change of phase does to its conditions and history.

use super::Seen;
use crate::api::appwrapper::{AppWrapper, AppWrapperStatus, ComponentStatus, Phase};
use crate::api::attempt::Attempt;
use crate::api::write::Target;
use crate::api::{conditions, time};
use crate::lifecycle::layout::Layout;
use crate::lifecycle::pods::Fault;
use crate::lifecycle::request::{Request, Sequence, Waiting};
use crate::lifecycle::{attempts, workload};
use crate::model::{Cause, Span, Time};

pub const QUOTA_RESERVED: &str = "QuotaReserved";
pub const DEPLOYED: &str = "ResourcesDeployed";
pub const PODS_READY: &str = "PodsReady";
pub const UNHEALTHY: &str = "Unhealthy";
pub const DELETING: &str = "DeletingResources";
/// On a component that has done its work while others go on.
const SUCCEEDED: &str = "Succeeded";

/// Whether all its pods have run at some time in this attempt.
pub fn has_started(wrapper: &AppWrapper) -> bool {
    conditions::find(wrapper.conditions(), PODS_READY)
        .is_some_and(|ready| ready.status == "True" || ready.reason == "InsufficientPodsReady")
}

pub fn is_component_done(wrapper: &AppWrapper, index: usize) -> bool {
    wrapper.status.as_ref().is_some_and(|status| is_done(status, index))
}

fn is_done(status: &AppWrapperStatus, index: usize) -> bool {
    status.component_status.get(index).is_some_and(|it| conditions::holds(&it.conditions, SUCCEEDED))
}

pub struct Draft<'a> {
    wrapper: &'a AppWrapper,
    pub status: AppWrapperStatus,
    now: Time,
    /// Evidence to secure before the status is stored, since storing it starts the teardown.
    before: Vec<Request>,
    notes: Vec<Request>,
}

impl<'a> Draft<'a> {
    pub fn new(wrapper: &'a AppWrapper, now: Time) -> Self {
        Self {
            wrapper,
            status: wrapper.status.clone().unwrap_or_default(),
            now,
            before: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Stores the status if it has changed, and only then does the rest.
    pub fn finish(self, then: Sequence) -> Sequence {
        let is_stored =
            self.wrapper.status.as_ref().map_or(self.status.phase.is_none(), |stored| *stored == self.status);
        if is_stored {
            return then;
        }
        let write = Request::Write(Target::of(self.wrapper).put_status(&self.status));
        [self.before, vec![write]].into_iter().chain(then).chain([self.notes]).collect()
    }

    pub fn set(&mut self, kind: &str, status: bool, reason: &str, message: &str) {
        conditions::set(&mut self.status.conditions, kind, status, reason, message, self.now);
    }

    pub fn holds(&self, kind: &str) -> bool {
        conditions::holds(&self.status.conditions, kind)
    }

    pub fn since(&self, kind: &str) -> Time {
        conditions::since(&self.status.conditions, kind).unwrap_or(self.now)
    }

    pub fn ready(&mut self) {
        self.set(PODS_READY, true, "SufficientPodsReady", "");
    }

    /// The time for which it was ready still counts towards earning a retry back.
    pub fn not_ready(&mut self, reason: &str) {
        if self.holds(PODS_READY) && self.status.resetting_count > Some(0) {
            let lasted = (self.now - self.since(PODS_READY)).num_seconds().max(0);
            self.status.healthy_seconds =
                Some(self.status.healthy_seconds.unwrap_or(0).saturating_add(lasted));
        }
        self.set(PODS_READY, false, reason, "");
    }

    /// Sets a condition whose time must be now, even if its status stays the same.
    fn restart(&mut self, kind: &str, status: bool, reason: &str, message: &str) {
        self.status.conditions.retain(|condition| condition.type_ != kind);
        self.set(kind, status, reason, message);
    }

    fn note(&mut self, reason: &str, message: &str) {
        self.notes.push(Request::Note(Target::of(self.wrapper).event(true, reason, message, self.now)));
    }

    pub fn rest(&mut self, waiting: Option<&Waiting>) {
        self.status.phase = Some(Phase::Suspended);
        if waiting.is_some() || self.status.attempt.is_some() {
            self.set(QUOTA_RESERVED, false, "Suspended", waiting.map_or("", |it| &it.obstacle));
        }
        workload::show(&mut self.status.conditions, waiting, self.now);
        if let Some(never) = waiting.filter(|waiting| waiting.cause == Cause::Never) {
            self.note("Inadmissible", &never.message());
        }
    }

    pub fn resume(&mut self, layout: &[Layout]) {
        self.status.phase = Some(Phase::Resuming);
        self.status.attempt = Some(self.status.attempt.map_or(1, |attempt| attempt.saturating_add(1)));
        self.set(QUOTA_RESERVED, true, "Resuming", "");
        self.restart(DEPLOYED, true, "Resuming", "");
        self.restart(PODS_READY, false, "Resuming", "");
        self.set(UNHEALTHY, false, "Resuming", "");
        workload::show(&mut self.status.conditions, None, self.now);
        self.status.component_status = layout.iter().map(Layout::status).collect();
        for component in &mut self.status.component_status {
            conditions::set(
                &mut component.conditions,
                DEPLOYED,
                false,
                "ComponentCreationInitiated",
                "",
                self.now,
            );
            component.conditions[0].status = "Unknown".into();
        }
    }

    pub fn component_created(&mut self, index: usize, layout: &Layout, object: &Target) {
        let all = &mut self.status.component_status;
        all.resize(all.len().max(index + 1), ComponentStatus::default());
        all[index] = ComponentStatus {
            name: object.name.clone(),
            uid: Some(object.uid.clone()),
            conditions: all[index].conditions.clone(),
            ..layout.status()
        };
        conditions::set(
            &mut all[index].conditions,
            DEPLOYED,
            true,
            "ComponentCreatedSuccessfully",
            "",
            self.now,
        );
    }

    pub fn is_component_done(&self, index: usize) -> bool {
        is_done(&self.status, index)
    }

    pub fn component_succeeded(&mut self, index: usize) {
        if let Some(component) = self.status.component_status.get_mut(index) {
            conditions::set(&mut component.conditions, SUCCEEDED, true, SUCCEEDED, "", self.now);
        }
    }

    pub fn show_stall(&mut self, stall: Option<&Waiting>) {
        let shows_its_queue = matches!(self.status.phase, None | Some(Phase::Suspended | Phase::Suspending));
        if stall.is_some() || !shows_its_queue {
            workload::show(&mut self.status.conditions, stall, self.now);
        }
    }

    pub fn succeed(&mut self, stragglers: u32) {
        let message = match stragglers {
            0 => String::new(),
            _ => format!("{stragglers} of its ranks outlasted the first and were stopped, as the job asks"),
        };
        if matches!(self.status.phase, Some(Phase::Suspending | Phase::Resetting)) {
            let attempt = self.status.attempt;
            self.status.attempts.pop_if(|last| Some(last.number) == attempt);
        }
        self.status.phase = Some(Phase::Succeeded);
        self.set(QUOTA_RESERVED, false, "Succeeded", &message);
        self.set(DEPLOYED, true, "Succeeded", "");
        self.set(UNHEALTHY, false, "FoundNoFailedPods", "");
        workload::show(&mut self.status.conditions, None, self.now);
        if stragglers > 0 {
            self.note("StragglersStopped", &message);
        }
    }

    pub fn component_refused(&mut self, index: usize, message: &str) {
        if let Some(component) = self.status.component_status.get_mut(index) {
            conditions::set(
                &mut component.conditions,
                DEPLOYED,
                false,
                "ComponentCreationErrored",
                message,
                self.now,
            );
        }
    }

    pub fn start_deleting(&mut self) {
        self.set(DELETING, true, "DeletionInitiated", "");
    }

    pub fn undeployed(&mut self, reason: &str) {
        self.set(DEPLOYED, false, reason, "");
        self.set(DELETING, false, "DeletionComplete", "");
        for component in &mut self.status.component_status {
            conditions::set(&mut component.conditions, DEPLOYED, false, "ComponentDeleted", "", self.now);
        }
    }

    pub fn suspend(&mut self, seen: &Seen) {
        if self.status.phase != Some(Phase::Resetting) {
            let by_hand = || Fault { cluster: true, ..Fault::of_job(Attempt::SUSPENDED, "it was suspended") };
            self.end_attempt(seen, &seen.eviction.clone().unwrap_or_else(by_hand));
        }
        self.status.phase = Some(Phase::Suspending);
        self.not_ready("Suspended");
        self.set(UNHEALTHY, false, "Suspended", "");
        self.start_deleting();
        workload::show(&mut self.status.conditions, seen.stall.or(seen.waiting), self.now);
    }

    pub fn reset(&mut self, seen: &Seen, condition: &str, fault: &Fault) {
        self.end_attempt(seen, fault);
        self.status.phase = Some(Phase::Resetting);
        self.set(UNHEALTHY, true, condition, &fault.message);
        self.not_ready("Resetting");
        self.start_deleting();
        let cost = match fault.cluster {
            true => "no retry is spent".to_owned(),
            false => {
                format!("retry {} of {}", self.status.resetting_count.unwrap_or(0), seen.policy.retry_limit)
            }
        };
        self.note(condition, &format!("{}; the gang restarts ({cost})", fault.message));
    }

    pub fn fail(&mut self, seen: &Seen, condition: &str, fault: &Fault, verdict: &str) {
        let message = format!("{}; {verdict}", fault.message);
        self.end_attempt(seen, fault);
        self.status.phase = Some(Phase::Failed);
        self.set(UNHEALTHY, true, condition, &message);
        self.set(PODS_READY, false, "Failed", "");
        if seen.policy.deletion_on_failure_grace > Span::zero() {
            self.restart(
                DELETING,
                false,
                "DeletionPaused",
                "The pods and their quota are kept for debugging",
            );
        } else {
            self.start_deleting();
        }
        self.note(condition, &message);
    }

    /// Gives back the retry of the last attempt, which turns out to have ended by the cluster's fault.
    pub fn refund(&mut self, fault: &Fault) {
        let Some(last) = self.status.attempts.last_mut().filter(|last| !last.cluster_fault) else { return };
        let admitted_at = last.admitted_at.take();
        *last = attempts::ended(
            last.number,
            fault,
            last.started_at.as_ref().map(time::to_model),
            time::to_model(&last.ended_at),
        );
        last.admitted_at = admitted_at;
        self.status.resetting_count =
            self.status.resetting_count.map(|spent| spent - 1).filter(|spent| *spent > 0);
        self.set(UNHEALTHY, true, fault.cause, &fault.message);
        self.note(fault.cause, &format!("{}; the retry is given back", fault.message));
    }

    fn end_attempt(&mut self, seen: &Seen, fault: &Fault) {
        let number = *self.status.attempt.get_or_insert(1);
        let mut ended = attempts::ended(number, fault, Some(self.since(DEPLOYED)), self.now);
        ended.admitted_at = self.holds(QUOTA_RESERVED).then(|| time::from_model(self.since(QUOTA_RESERVED)));
        // Once the component is deleted, nothing else tells a rank that finished from one that was stopped.
        for (component, group) in self.status.component_status.iter_mut().zip(seen.groups) {
            component.succeeded_pods = group.report.succeeded_pods.map(|_| group.succeeded());
        }
        attempts::push(&mut self.status.attempts, ended);
        self.before.extend(attempts::keep_log(
            Target::of(self.wrapper),
            number,
            Some(fault),
            seen.pods,
            seen.config,
        ));
    }
}
