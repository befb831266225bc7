//! What each of a job's pods means for the job.

use std::collections::{BTreeMap, BTreeSet};

use super::Seen;
use super::blueprint::{Blueprint, Restart, Role, Success};
use super::conditions::{self, SUSPENDED};
use crate::api::indexes;
use crate::api::pytorchjob::{JobStatus, ReplicaStatus};
use crate::model::{Exit, Pod, PodPhase, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending,
    Running,
    Succeeded,
    /// Failed or being deleted, and to be made again.
    Replaceable,
    /// Failed or being deleted, and the job with it.
    Fatal,
    /// Lost by the cluster's fault. A fixed gang is requeued, and an elastic one has the pod made again.
    Disrupted,
}

pub struct Member<'a> {
    pub pod: &'a Pod,
    pub state: State,
}

pub struct Census<'a> {
    blueprint: &'a Blueprint<'a>,
    /// By the role's place in the blueprint, then by index.
    pub members: BTreeMap<(usize, u32), Member<'a>>,
    /// The replicas that have succeeded, whether or not their pods are still there.
    completed: BTreeSet<(usize, u32)>,
    /// Pods that the job should not have, as after scaling down.
    pub surplus: Vec<&'a Pod>,
}

impl<'a> Census<'a> {
    pub fn take(blueprint: &'a Blueprint, seen: &Seen<'a>, status: &JobStatus) -> Self {
        let recorded = blueprint.roles.iter().enumerate().flat_map(|(at, role)| {
            let text =
                status.replica_statuses.get(&role.title).and_then(|role| role.completed_indexes.as_deref());
            let runs = indexes::parse(text.unwrap_or_default());
            let indexes = runs.flat_map(|run| run.take_while(|index| *index < role.end()));
            indexes.filter(|index| role.has(*index)).map(move |index| (at, index))
        });
        let counted: BTreeSet<&str> = status.counted_pods.iter().map(String::as_str).collect();
        let succeeded = seen
            .pods
            .iter()
            .chain(seen.collected)
            .filter(|pod| pod.has_succeeded() && !counted.contains(&*pod.uid));
        let (told, untold): (Vec<&Pod>, Vec<&Pod>) =
            succeeded.copied().partition(|pod| pod.stop_at.is_some() && blueprint.success == Success::Any);
        let replica_of = |pod: &Pod| blueprint.replica(&pod.name);
        // One rank's success is an elastic job's, but after a notice it may only have saved.
        let mut completed: BTreeSet<_> = told.into_iter().filter_map(replica_of).collect();
        // A job that has been stopped no longer knows how many replicas it had.
        let has_stopped = blueprint.run_policy.suspend == Some(true) || conditions::holds(status, SUSPENDED);
        if !completed.is_empty() && (has_stopped || completed.len() < replicas(blueprint).count()) {
            completed.clear();
        }
        completed.extend(recorded.chain(untold.into_iter().filter_map(replica_of)));
        let mut census = Self { blueprint, members: BTreeMap::new(), completed, surplus: Vec::new() };
        let is_too_late = blueprint.roles.len() > 1 && census.has_leader_succeeded();
        for &pod in seen.pods {
            let Some(replica @ (role, _)) = blueprint.replica(&pod.name) else {
                census.surplus.push(pod);
                continue;
            };
            let state = match census.judge(pod, &blueprint.roles[role]) {
                // However such a pod then ends, it was told to stop.
                _ if counted.contains(&*pod.uid) => State::Replaceable,
                _ if census.completed.contains(&replica) || pod.has_succeeded() => State::Succeeded,
                // A rank that starts again would find no master to join.
                State::Replaceable if is_too_late => State::Fatal,
                State::Running if is_too_late && pod.waiting.as_deref() == Some("CrashLoopBackOff") => {
                    State::Fatal
                }
                state => state,
            };
            census.members.insert(replica, Member { pod, state });
        }
        census
    }

    fn judge(&self, pod: &Pod, role: &Role) -> State {
        let is_elastic = self.blueprint.success == Success::Any;
        let is_for_its_queue = self.blueprint.queued && (is_elastic || self.blueprint.wrapper().is_none());
        if pod.is_untracked || (pod.disruption.is_some() && is_for_its_queue) {
            return State::Disrupted;
        }
        match (pod.phase, role.restart) {
            (PodPhase::Pending, _) => State::Pending,
            (PodPhase::Running, _) if !pod.is_terminating() => State::Running,
            (_, Some(Restart::Never)) => State::Fatal,
            // Codes from 128 stand for signals, which are not the program's own verdict.
            (_, Some(Restart::ExitCode))
                if !pod.is_terminating()
                    && self.exit(pod).is_some_and(|exit| (1..128).contains(&exit.code)) =>
            {
                State::Fatal
            }
            _ => State::Replaceable,
        }
    }

    fn exit<'p>(&self, pod: &'p Pod) -> Option<&'p Exit> {
        pod.exits.iter().find(|exit| !exit.init && &*exit.container == self.blueprint.main_container)
    }

    pub fn pods(&self, state: State) -> impl Iterator<Item = &'a Pod> {
        self.members.values().filter(move |member| member.state == state).map(|member| member.pod)
    }

    fn of_role(&self, role: usize, state: State) -> impl Iterator<Item = &'a Pod> {
        let members = self.members.range((role, 0)..=(role, u32::MAX)).map(|(_, member)| member);
        members.filter(move |member| member.state == state).map(|member| member.pod)
    }

    fn completed_of(&self, role: usize) -> impl Iterator<Item = u32> {
        self.completed.range((role, 0)..=(role, u32::MAX)).map(|(_, index)| *index)
    }

    /// The replicas that have no pod and have not succeeded: the role's place, and the index.
    pub fn missing(&self) -> impl Iterator<Item = (usize, u32)> {
        replicas(self.blueprint).filter(|it| !self.members.contains_key(it) && !self.completed.contains(it))
    }

    pub fn is_complete(&self) -> bool {
        self.missing().next().is_none()
    }

    pub fn all_running(&self) -> bool {
        self.is_complete() && self.members.values().all(|member| member.state == State::Running)
    }

    pub fn all_started(&self) -> bool {
        self.is_complete()
            && self.members.values().all(|m| matches!(m.state, State::Running | State::Succeeded))
    }

    pub fn leader_runs(&self) -> bool {
        self.of_role(0, State::Running).next().is_some()
    }

    /// The pod whose failure ends the job. An elastic job may have succeeded before that.
    pub fn fatal(&self) -> Option<&'a Pod> {
        let first = self.pods(State::Fatal).min_by_key(|pod| pod.ended().unwrap_or(Time::MAX_UTC))?;
        let too_late =
            self.leader_ended().is_some_and(|success| first.ended().is_none_or(|failure| success < failure));
        (!(self.has_succeeded() && too_late)).then_some(first)
    }

    /// When the first role had done its part. One rank's success is an elastic job's.
    pub fn leader_ended(&self) -> Option<Time> {
        let ends = self.of_role(0, State::Succeeded).filter_map(Pod::ended);
        if self.blueprint.success == Success::Any { ends.min() } else { ends.max() }
    }

    /// Whether the first role has done its part.
    pub fn has_leader_succeeded(&self) -> bool {
        let succeeded = self.completed_of(0).count();
        succeeded > 0
            && (self.blueprint.success == Success::Any
                || succeeded == self.blueprint.roles[0].replicas as usize)
    }

    /// The replicas that have not succeeded.
    pub fn stragglers(&self) -> usize {
        replicas(self.blueprint).count() - self.completed.len()
    }

    /// A role whose containers are always restarted serves the others, and is not waited for.
    pub fn has_succeeded(&self) -> bool {
        let is_done = |(at, role): (usize, &Role)| {
            role.restart == Some(Restart::Always) || self.completed_of(at).count() == role.replicas as usize
        };
        self.has_leader_succeeded()
            && (self.blueprint.success == Success::Any
                || self.blueprint.roles.iter().enumerate().all(is_done))
    }

    /// Container failures in the pods that are not being replaced, one that awaits its restart included.
    /// A pod that has notice is expected to exit.
    pub fn restarts(&self) -> u32 {
        let in_place = self.members.iter().filter(|((role, _), member)| {
            self.blueprint.roles[*role].restart != Some(Restart::Never)
                && member.state != State::Replaceable
                && member.pod.stop_at.is_none()
        });
        let failures = |pod: &Pod| {
            pod.restarts.saturating_add((pod.waiting.as_deref() == Some("CrashLoopBackOff")).into())
        };
        in_place.fold(0, |sum, (_, member)| sum.saturating_add(failures(member.pod)))
    }

    /// What happened to a pod that failed or is being deleted.
    pub fn story(&self, pod: &Pod) -> String {
        let exit =
            self.exit(pod).filter(|exit| exit.code != 0).or(pod.exits.iter().find(|exit| exit.code != 0));
        match (&pod.disruption, exit) {
            (Some(reason), _) => format!("pod {} was disrupted ({reason})", pod.name),
            _ if pod.told_to_stop => format!("pod {} was deleted", pod.name),
            (None, Some(exit)) => format!("pod {} exited with code {}", pod.name, exit.code),
            (None, None) => format!("pod {} failed", pod.name),
        }
    }

    /// With `succeeded`, pods that still run are reported as having succeeded with the job.
    pub fn replica_statuses(&self, succeeded: bool) -> BTreeMap<String, ReplicaStatus> {
        let status = |(at, role): (usize, &Role)| {
            let count = |states: &[State]| {
                let pods: usize = states.iter().map(|state| self.of_role(at, *state).count()).sum();
                i32::try_from(pods).ok().filter(|pods| *pods > 0)
            };
            let completed: Vec<u32> = self.completed_of(at).collect();
            let done = completed.len() + self.of_role(at, State::Running).filter(|_| succeeded).count();
            let status = ReplicaStatus {
                active: count(&[State::Running]).filter(|_| !succeeded),
                succeeded: i32::try_from(done).ok().filter(|pods| *pods > 0),
                completed_indexes: (!completed.is_empty()).then(|| indexes::format(&completed)),
                failed: count(&[State::Replaceable, State::Fatal]),
                selector: Some(self.blueprint.selector(role)),
                ..ReplicaStatus::default()
            };
            (role.title.clone(), status)
        };
        self.blueprint.roles.iter().enumerate().map(status).collect()
    }
}

/// Each role's place in the blueprint, with each of its indexes.
pub fn replicas(blueprint: &Blueprint) -> impl Iterator<Item = (usize, u32)> {
    let roles = blueprint.roles.iter().enumerate();
    roles
        .flat_map(|(at, role)| (0..role.end()).filter(|index| role.has(*index)).map(move |index| (at, index)))
}
