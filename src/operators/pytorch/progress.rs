//! The next step of a training job.
//!
//! Whatever a deletion would erase is stored in the status first, so that a restart of the
//! controller neither forgets a failure nor counts it twice.

use std::collections::BTreeSet;

use super::blueprint::{Blueprint, Success};
use super::census::{self, Census, State};
use super::conditions::{self, CREATED, FAILED, RESTARTING, RUNNING, SUCCEEDED, SUSPENDED};
use super::{NewPod, Note, Plan, Seen};
use crate::api::pytorchjob::JobStatus;
use crate::api::time;
use crate::lifecycle::request::{SETTLING, STEADY_RUN, fault_pause};
use crate::model::{Name, Pod, Span, Time, after};

/// Bounds the memory of one plan, whatever the number of replicas.
const MOST_CREATED: usize = 256;

const RUNS: &str = "The job is running";
const OUTLASTED: &str = "The master has succeeded, and other ranks still run";
const SUCCESS: &str = "The job succeeded";
const ACCEPTED: &str = "The job was created";

struct Step<'a> {
    job: &'a Blueprint<'a>,
    seen: &'a Seen<'a>,
    now: Time,
    status: JobStatus,
    plan: Plan,
}

pub fn step(job: &Blueprint, seen: &Seen, now: Time) -> Plan {
    let old = seen.job.status.clone().unwrap_or_default();
    let mut step = Step { job, seen, now, status: old.clone(), plan: Plan::default() };
    if !step.has_ended() {
        step.advance(&old);
    }
    if step.has_ended() {
        step.clean_up();
    }
    Plan { status: Some(step.status).filter(|new| *new != old), ..step.plan }
}

impl<'a> Step<'a> {
    fn has_ended(&self) -> bool {
        conditions::holds(&self.status, SUCCEEDED) || conditions::holds(&self.status, FAILED)
    }

    fn is_suspended(&self) -> bool {
        self.job.run_policy.suspend == Some(true)
    }

    fn set(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        let reason = format!("{}{reason}", self.job.owner.kind);
        conditions::set(&mut self.status, kind, holds, reason, message.into(), self.now);
    }

    fn warn(&mut self, reason: &'static str, message: String) {
        self.plan.events.push(Note { warning: true, reason, message });
    }

    /// Whether the deadline has come. If not, the job is looked at again then.
    fn reached(&mut self, deadline: Time) -> bool {
        if self.now < deadline {
            self.plan.wake_at = Some(self.plan.wake_at.map_or(deadline, |other| other.min(deadline)));
        }
        self.now >= deadline
    }

    fn advance(&mut self, old: &JobStatus) {
        if conditions::find(old, CREATED).is_none() {
            self.announce();
        }
        if let Some(flaw) = self.job.flaw() {
            return self.end(FAILED, "FailedValidation", format!("The job cannot run: {flaw}"));
        }
        let census = Census::take(self.job, self.seen, old);
        // Pods that a suspension deleted must be gone before it resumes, or they would look like failures.
        let was_suspended = conditions::holds(old, SUSPENDED);
        let awaits_admission = self.seen.admitted.is_some_and(|roles| roles.values().all(|pods| *pods == 0));
        let is_stopped =
            self.is_suspended() || awaits_admission || (was_suspended && !self.seen.pods.is_empty());
        let has_lost_its_proof = self.seen.is_done && !census.is_complete();
        if has_lost_its_proof || ((is_stopped || was_suspended) && census.has_succeeded()) {
            conditions::end(&mut self.status, SUSPENDED, self.now);
            self.status.replica_statuses = census.replica_statuses(true);
            let message = if has_lost_its_proof { SUCCESS.into() } else { success(&census, self.job) };
            return self.end(SUCCEEDED, SUCCEEDED, message);
        }
        if is_stopped {
            return self.suspend(old, &census);
        }
        let census = if was_suspended { self.resume() } else { census };
        let first_pod = self.seen.pods.iter().map(|pod| pod.created).min();
        self.status.start_time.get_or_insert(time::from_model(first_pod.unwrap_or(self.now)));
        let newly_failed = self.count_failures(&census);
        match self.verdict(&census, newly_failed) {
            Some((kind, message)) => {
                self.status.replica_statuses = census.replica_statuses(kind == SUCCEEDED);
                // Pods that failed the job are not made again.
                (self.status.recreated_pods, self.status.past_restarts) =
                    (old.recreated_pods, old.past_restarts);
                self.end(kind, kind, message);
            }
            None => {
                self.report(&census, newly_failed);
                self.provide(&census);
                self.hold_back_report(&census, old);
            }
        }
    }

    /// `Created` goes first, even on a job that another controller began.
    fn announce(&mut self) {
        self.set(CREATED, true, CREATED, ACCEPTED);
        self.status.conditions.rotate_right(1);
        for role in &self.job.roles {
            let (own, used) = (role.template["spec"]["restartPolicy"].as_str(), role.pod_restart_policy());
            if let Some(own) = own.filter(|own| *own != used) {
                let message = format!(
                    "The {}'s restartPolicy gives its pods {used}, not the template's {own}",
                    role.title
                );
                self.warn("SettedPodTemplateRestartPolicy", message);
            }
        }
    }

    /// Every rank starts again, those that had succeeded included.
    fn resume(&mut self) -> Census<'a> {
        self.set(SUSPENDED, false, "Resumed", "The job was resumed");
        self.status.replica_statuses.clear();
        (self.status.start_time, self.status.retry_time, self.plan.status_first) = (None, None, true);
        Census::take(self.job, &Seen { collected: &[], ..*self.seen }, &self.status)
    }

    fn suspend(&mut self, old: &JobStatus, census: &Census) {
        if !conditions::holds(old, SUSPENDED) {
            self.status.past_restarts = add(self.status.past_restarts, census.restarts());
        }
        // A rank may yet succeed before it is told to stop.
        for (role, now) in
            census.replica_statuses(false).into_iter().filter(|(_, now)| now.succeeded.is_some())
        {
            self.status.replica_statuses.insert(role, now);
        }
        if conditions::holds(old, RUNNING) {
            self.set(RUNNING, false, SUSPENDED, "The job is suspended");
        }
        conditions::remove(&mut self.status, RESTARTING);
        self.set(SUSPENDED, true, SUSPENDED, "The job is suspended");
        self.status.replica_statuses.values_mut().for_each(|role| role.active = None);
        self.status.counted_pods.clear();
        self.plan.status_first = !conditions::holds(old, SUSPENDED);
        // Pods that have succeeded are the evidence, for as long as the others may yet succeed too.
        let may_succeed = self.seen.pods.iter().any(|pod| !pod.is_finished() && !pod.is_terminating());
        self.delete(if may_succeed { |pod| !pod.has_succeeded() } else { |_| true });
    }

    /// Adds the pods that must be replaced to the status, each once, and returns one that is new.
    fn count_failures<'c>(&mut self, census: &Census<'c>) -> Option<&'c Pod> {
        let counted = std::mem::take(&mut self.status.counted_pods);
        let mut newly_failed = None;
        for pod in census.pods(State::Replaceable) {
            self.status.counted_pods.push(pod.uid.to_string());
            if !counted.iter().any(|uid| **uid == *pod.uid) {
                self.status.recreated_pods = add(self.status.recreated_pods, 1);
                self.status.past_restarts = add(self.status.past_restarts, pod.restarts);
                newly_failed.get_or_insert(pod);
            }
        }
        // The job may be scaled up again before these are gone, and they must not then look like failures.
        for pod in &census.surplus {
            self.status.counted_pods.push(pod.uid.to_string());
            self.plan.status_first |= !counted.iter().any(|uid| **uid == *pod.uid);
        }
        newly_failed
    }

    /// The condition with which the job ends now, and its message.
    fn verdict(&mut self, census: &Census, newly_failed: Option<&Pod>) -> Option<(&'static str, String)> {
        if let Some(pod) = census.fatal() {
            return Some((FAILED, format!("The job failed because {}", census.story(pod))));
        }
        if census.has_succeeded() || (census.has_leader_succeeded() && self.stops_stragglers(census)) {
            return Some((SUCCEEDED, success(census, self.job)));
        }
        let policy = self.job.run_policy;
        let failures = [self.status.recreated_pods, self.status.past_restarts, Some(census.restarts())];
        let failures: i64 = failures.into_iter().flatten().map(i64::from).sum();
        if let Some(limit) = policy.backoff_limit.filter(|limit| failures > i64::from(*limit).max(0)) {
            let last = newly_failed.map_or("a container failed".into(), |pod| census.story(pod));
            self.status.cut_short = Some(true);
            return Some((FAILED, format!("The job has reached its backoff limit of {limit}: {last}")));
        }
        let (limit, started) = (policy.active_deadline_seconds?, self.status.start_time.as_ref()?);
        let deadline = after(time::to_model(started), seconds(limit));
        self.status.cut_short = self.reached(deadline).then_some(true);
        self.is_cut_short()
            .then(|| (FAILED, format!("The job was active for longer than its deadline of {limit} s")))
    }

    /// Whether the user has asked for the ranks that outlast the master to be stopped by now.
    fn stops_stragglers(&mut self, census: &Census) -> bool {
        let cleans_up = matches!(self.job.run_policy.clean_pod_policy.as_deref(), Some("All" | "Running"));
        let Some(grace) = self.seen.success_grace.or(cleans_up.then(Span::zero)) else { return false };
        let noted = || conditions::find(&self.status, RUNNING)?.last_update_time.as_ref().map(time::to_model);
        grace.is_zero()
            || self.reached(after(census.leader_ended().or_else(noted).unwrap_or(self.now), grace))
    }

    /// Counts a round of failures, unless the pod belongs to one that is counted, and says if it did.
    fn back_off(&mut self, failed: &Pod) -> bool {
        // Stored times have whole seconds, so there is at most one round in each.
        let began = self.status.retry_time.as_ref().map(time::to_model);
        let is_of_the_last_round =
            began.is_some_and(|at| failed.created < at || self.now - at < Span::seconds(1));
        if is_of_the_last_round && began.is_some_and(|at| self.now - at < STEADY_RUN) {
            return false;
        }
        let earlier = self.status.failures_in_a_row.filter(|_| self.now - failed.created < STEADY_RUN);
        self.status.failures_in_a_row = add(earlier, 1);
        let pause = fault_pause(self.status.failures_in_a_row.unwrap_or(0));
        self.status.retry_time = Some(time::from_model(after(self.now, pause)));
        true
    }

    fn end(&mut self, kind: &str, reason: &str, message: String) {
        conditions::end(&mut self.status, RUNNING, self.now);
        conditions::end(&mut self.status, RESTARTING, self.now);
        self.set(kind, true, reason, &message);
        self.status.completion_time = Some(time::from_model(self.now));
        self.status.counted_pods.clear();
        self.plan.status_first = true;
        if self.is_cut_short() {
            self.status.replica_statuses.values_mut().for_each(|role| role.active = None);
        }
        if kind == FAILED {
            self.plan.erases_logs =
                self.is_cut_short() || self.job.run_policy.clean_pod_policy.as_deref() == Some("All");
            self.warn(self.job.reasons.failed, message);
        }
    }

    fn is_cut_short(&self) -> bool {
        self.status.cut_short == Some(true)
    }

    fn report(&mut self, census: &Census, newly_failed: Option<&Pod>) {
        self.status.replica_statuses = census.replica_statuses(false);
        let mut taken = census.pods(State::Disrupted).filter(|_| self.job.success == Success::Any);
        self.plan.status_first |= taken.find(|pod| pod.is_finished()).is_some_and(|pod| self.back_off(pod));
        if let Some(pod) = newly_failed {
            let message = format!("The job is restarting a pod because {}", census.story(pod));
            conditions::remove(&mut self.status, RUNNING);
            self.set(RESTARTING, true, RESTARTING, &message);
            if self.back_off(pod) {
                self.warn(self.job.reasons.restarting, message);
            }
            self.plan.status_first = true;
        } else if (census.leader_runs() || census.has_leader_succeeded())
            && (census.all_started() || !conditions::holds(&self.status, RESTARTING))
        {
            conditions::remove(&mut self.status, RESTARTING);
            self.set(RUNNING, true, RUNNING, RUNS);
            if census.has_leader_succeeded() && conditions::message(&self.status, RUNNING) != OUTLASTED {
                conditions::reword(&mut self.status, RUNNING, OUTLASTED.into(), self.now);
            }
        }
    }

    /// Makes what is missing, and deletes what has failed or is not wanted.
    fn provide(&mut self, census: &Census) {
        let job = self.job;
        let retry_time = self.status.retry_time.as_ref().map(time::to_model);
        if census.is_complete() || retry_time.is_none_or(|at| self.reached(at)) {
            let new_pod = |(at, index): (usize, u32)| {
                let role = &job.roles[at];
                NewPod { body: job.pod(role, index), role: role.name.as_str().into(), index }
            };
            self.plan.create_pods =
                census.missing().take(MOST_CREATED.min(job.pods_per_plan())).map(new_pod).collect();
        }

        let served: BTreeSet<_> = self.seen.services.iter().filter_map(|name| job.replica(name)).collect();
        // Until every pod is made, only the Service that all ranks look up is.
        let planned = self.plan.create_pods.len();
        let due = if planned > 0 && census.missing().nth(planned).is_some() { 1 } else { usize::MAX };
        let missing = census::replicas(job).take(due).filter(|replica| !served.contains(replica));
        self.plan.create_services =
            missing.take(MOST_CREATED).map(|(at, index)| job.service(&job.roles[at], index)).collect();

        let disrupted =
            census.pods(State::Disrupted).filter(|pod| job.success == Success::Any && pod.is_finished());
        let unwanted = census.pods(State::Replaceable).chain(disrupted).chain(census.surplus.iter().copied());
        self.plan.delete_pods =
            unwanted.filter(|pod| !pod.is_terminating()).map(|pod| pod.name.clone()).collect();
        self.plan.delete_services =
            self.seen.services.iter().filter(|name| job.replica(name).is_none()).cloned().collect();

        let generation = job.autoscaling.as_ref().and(job.meta.generation);
        if !self.seen.has_autoscaler || self.status.autoscaler_generation != generation {
            self.plan.apply_autoscaler = job.autoscaler();
        }
        self.plan.delete_autoscaler = self.seen.has_autoscaler && job.autoscaling.is_none();
        self.status.autoscaler_generation = generation;
    }

    /// A gang's pods start and end within moments of each other, and one report can cover them all.
    fn hold_back_report(&mut self, census: &Census, old: &JobStatus) {
        let is_urgent =
            self.plan.status_first || self.plan.apply_autoscaler.is_some() || !self.plan.events.is_empty();
        if is_urgent || census.all_running() || self.status == *old {
            return;
        }
        let pods = self.seen.pods.iter();
        let states = |status: &JobStatus| {
            status.conditions.iter().map(|c| (c.type_.clone(), c.status.clone())).collect::<Vec<_>>()
        };
        let since = if states(&self.status) == states(old) {
            pods.flat_map(|pod| [Some(pod.created), pod.started, pod.ended()]).flatten().max()
        } else if conditions::find(old, CREATED).is_none() {
            self.job.meta.creation_timestamp.as_ref().map(time::to_model)
        } else {
            pods.filter_map(|pod| pod.started).min()
        };
        // A time from a clock that is well ahead of ours must not hold the report for long.
        if since
            .is_some_and(|since| since < after(self.now, SETTLING) && !self.reached(after(since, SETTLING)))
        {
            self.status = old.clone();
        }
    }

    fn clean_up(&mut self) {
        match self.job.run_policy.clean_pod_policy.as_deref() {
            _ if self.is_cut_short() => self.delete(|_| true),
            Some("All") => self.delete(|_| true),
            Some("Running") => self.delete(|pod| !pod.is_finished()),
            // Finished pods hold no room, and their logs are wanted.
            _ if self.is_suspended() || self.has_left_ranks_behind() => self.delete(|pod| !pod.is_finished()),
            _ => self.plan.delete_autoscaler = self.seen.has_autoscaler,
        }
        // The training operator left this out after some failures.
        let ended = time::to_model(self.status.completion_time.get_or_insert(time::from_model(self.now)));
        if let Some(ttl) = self.job.run_policy.ttl_seconds_after_finished.filter(|_| !self.is_suspended()) {
            self.plan.delete_job = self.reached(after(ended, seconds(ttl.into())));
        }
    }

    fn has_left_ranks_behind(&self) -> bool {
        conditions::holds(&self.status, SUCCEEDED)
            && self.job.success == Success::All
            && self.seen.pods.iter().any(|pod| !pod.is_finished())
    }

    /// Deletes the autoscaler, the unwanted pods, and every Service that is left without a pod.
    fn delete(&mut self, unwanted: fn(&Pod) -> bool) {
        let (going, staying): (Vec<&Pod>, Vec<&Pod>) = self.seen.pods.iter().partition(|pod| unwanted(pod));
        let staying: BTreeSet<&Name> = staying.iter().map(|pod| &pod.name).collect();
        self.plan.delete_pods =
            going.iter().filter(|pod| !pod.is_terminating()).map(|pod| pod.name.clone()).collect();
        self.plan.delete_services =
            self.seen.services.iter().filter(|name| !staying.contains(name)).cloned().collect();
        self.plan.delete_autoscaler = self.seen.has_autoscaler;
    }
}

fn add(total: Option<u32>, more: u32) -> Option<u32> {
    Some(total.unwrap_or(0).saturating_add(more)).filter(|sum| *sum > 0)
}

fn success(census: &Census, job: &Blueprint) -> String {
    match census.stragglers() {
        left if left > 0 && job.success == Success::All => {
            format!("The job succeeded with its master; {left} other ranks had not finished and were stopped")
        }
        _ => SUCCESS.into(),
    }
}

fn seconds(count: i64) -> Span {
    Span::try_seconds(count.max(0)).unwrap_or(Span::MAX)
}
