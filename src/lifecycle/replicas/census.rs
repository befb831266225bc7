//! What each of a job's pods means for the job.

use std::collections::BTreeMap;

use super::blueprint::{Blueprint, Restart, Role, Success};
use crate::api::pytorchjob::ReplicaStatus;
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
    /// Lost by the cluster's fault. The queue deals with the whole gang.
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
    /// Pods that the job should not have, as after scaling down.
    pub surplus: Vec<&'a Pod>,
}

impl<'a> Census<'a> {
    /// `counted` are the UIDs of pods that were already found replaceable.
    pub fn take(blueprint: &'a Blueprint, pods: &[&'a Pod], counted: &[String]) -> Self {
        let mut census = Self { blueprint, members: BTreeMap::new(), surplus: Vec::new() };
        for &pod in pods {
            let Some((role, index)) = blueprint.replica(&pod.name) else {
                census.surplus.push(pod);
                continue;
            };
            // However such a pod then ends, it was told to stop.
            let is_counted = counted.iter().any(|uid| **uid == *pod.uid);
            let state =
                if is_counted { State::Replaceable } else { census.judge(pod, &blueprint.roles[role]) };
            census.members.insert((role, index), Member { pod, state });
        }
        census
    }

    fn judge(&self, pod: &Pod, role: &Role) -> State {
        if pod.disruption.is_some() && self.blueprint.queued && !self.blueprint.is_wrapped() {
            return State::Disrupted;
        }
        match (pod.phase, role.restart) {
            (PodPhase::Pending, _) => State::Pending,
            (PodPhase::Succeeded, _) => State::Succeeded,
            (PodPhase::Running, _) if !pod.is_terminating() => State::Running,
            (_, Some(Restart::Never)) => State::Fatal,
            // Codes from 128 stand for signals, which are not the program's own verdict.
            (_, Some(Restart::ExitCode))
                if !pod.is_terminating() && self.exit(pod).is_some_and(|exit| exit.code < 128) =>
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

    pub fn is_complete(&self) -> bool {
        self.members.len() == self.blueprint.roles.iter().map(|role| role.replicas as usize).sum::<usize>()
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

    /// The pod whose failure ends the job, unless the job had succeeded before that.
    pub fn fatal(&self) -> Option<&'a Pod> {
        let first = self.pods(State::Fatal).min_by_key(|pod| ended(pod).unwrap_or(Time::MAX_UTC))?;
        let succeeded_at = self.of_role(0, State::Succeeded).filter_map(ended).max();
        let too_late =
            succeeded_at.is_some_and(|success| ended(first).is_none_or(|failure| success < failure));
        (!(self.has_succeeded() && too_late)).then_some(first)
    }

    pub fn has_succeeded(&self) -> bool {
        let succeeded = self.of_role(0, State::Succeeded).count();
        succeeded > 0
            && (self.blueprint.success == Success::Any
                || succeeded == self.blueprint.roles[0].replicas as usize)
    }

    /// Container failures in the pods that are not being replaced, one that awaits its restart included.
    pub fn restarts(&self) -> u32 {
        let in_place = self.members.iter().filter(|((role, _), member)| {
            self.blueprint.roles[*role].restart != Some(Restart::Never) && member.state != State::Replaceable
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
            _ if pod.is_terminating() => format!("pod {} was deleted", pod.name),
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
            let status = ReplicaStatus {
                active: count(&[State::Running]).filter(|_| !succeeded),
                succeeded: count(if succeeded {
                    &[State::Succeeded, State::Running]
                } else {
                    &[State::Succeeded]
                }),
                failed: count(&[State::Replaceable, State::Fatal]),
                selector: Some(self.blueprint.selector(role)),
                ..ReplicaStatus::default()
            };
            (role.title.clone(), status)
        };
        self.blueprint.roles.iter().enumerate().map(status).collect()
    }
}

/// When the last of its containers ended.
pub fn ended(pod: &Pod) -> Option<Time> {
    pod.exits.iter().filter(|exit| !exit.init || exit.code != 0).filter_map(|exit| exit.at).max()
}
