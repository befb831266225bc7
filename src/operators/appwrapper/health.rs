//! Judging a running AppWrapper. The first of these that applies decides: success, a fault of the
//! cluster, a missing or failed component, a failed pod, a slow start, a hang.

use super::status::{Draft, PODS_READY, UNHEALTHY, has_started};
use super::{Permit, Seen, deploy, retries, retry};
use crate::api::appwrapper::Phase;
use crate::api::duration;
use crate::lifecycle::group::{Group, Verdict};
use crate::lifecycle::pods::Fault;
use crate::lifecycle::request::{Clock, Request, Sequence};
use crate::model::{Container, Pod, PodPhase, Span, Time, after};

/// How soon logs that could not be read are tried again.
const READ_AGAIN: Span = Span::seconds(30);

/// The last look at the gang's logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logs {
    LineAt(Time),
    /// Nothing was logged for a whole hang timeout.
    Silent,
    UnreadableAt(Time),
}

/// Each component that does work: its index, its pods and its verdict.
fn verdicts<'a>(seen: &Seen<'a>, clock: &mut Clock) -> Vec<(usize, &'a Group<'a>, Verdict)> {
    let working = seen.groups.iter().enumerate().filter(|(index, _)| seen.layout[*index].does_work());
    let (grace, is_stopping) = (seen.policy.success_grace, seen.permit == Permit::Stop);
    working.map(|(index, group)| (index, group, group.verdict(grace, is_stopping, clock))).collect()
}

/// Records the success of all the components, and says so, or else that of each that is done.
pub fn succeed(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> bool {
    let verdicts = verdicts(seen, clock);
    let done = || {
        verdicts.iter().filter_map(|(index, _, verdict)| match verdict {
            Verdict::Succeeded { stragglers } => Some((*index, *stragglers)),
            Verdict::Open | Verdict::Failed(_) => None,
        })
    };
    let has_succeeded = !verdicts.is_empty() && done().count() == verdicts.len();
    if has_succeeded {
        draft.succeed(done().map(|(_, stragglers)| stragglers).sum());
    } else if draft.status.phase == Some(Phase::Running) {
        done().for_each(|(index, _)| draft.component_succeeded(index));
    }
    has_succeeded
}

/// Whether nothing of it has been refused, has ended or has been told to stop.
pub fn is_untroubled(seen: &Seen) -> bool {
    let is_well = |pod: &Pod| !pod.is_finished() && !pod.is_terminating() && pod.disruption.is_none();
    seen.observed.pod_refusal.is_none()
        && seen.parts.iter().all(|part| !part.deleting && part.report.outcome.is_none())
        && seen.pods.everyone().all(is_well)
}

/// Whether all the pods that it needs for a start are ready.
pub fn is_ready(seen: &Seen, clock: &mut Clock) -> bool {
    verdicts(seen, clock).into_iter().all(|(_, group, _)| group.shortfall(false, clock).is_none())
}

pub fn check(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Sequence {
    retries::earn_back(draft, clock);
    let mut open = verdicts(seen, clock);
    open.retain(|(_, _, verdict)| !matches!(verdict, Verdict::Succeeded { .. }));
    let by_the_cluster = open.iter().find_map(|(_, group, verdict)| {
        let unwell = || group.pods.failing_node().filter(|_| group.is_gang());
        group.cluster_fault(*verdict != Verdict::Open, clock).or_else(unwell)
    });
    let failed = open.iter().find_map(|(index, group, verdict)| {
        let (layout, Verdict::Failed(why)) = (&seen.layout[*index], verdict) else { return None };
        let message = format!("{} {} failed: {why}", layout.kind.name, layout.name_in(seen.wrapper, *index));
        Some(group.pods.first_failure().unwrap_or_else(|| Fault::of_job("FailedComponent", message)))
    });
    let missing = deploy::missing(seen).find(|(_, part)| part.is_some() || seen.observed.missing);
    if let Some(fault) = by_the_cluster {
        retry(seen, draft, fault.cause, &fault);
    } else if let Some((index, _)) = missing.filter(|(index, _)| !draft.is_component_done(*index)) {
        let layout = &seen.layout[index];
        let message = format!("{} {} was deleted", layout.kind.name, layout.name_in(seen.wrapper, index));
        draft.fail(
            seen,
            "MissingComponent",
            &Fault::of_job("MissingComponent", message),
            "that is not retried",
        );
    } else if let Some(fault) = failed {
        retry(seen, draft, "FailedComponent", &fault);
    } else {
        let groups: Vec<&Group> = open.into_iter().map(|(_, group, _)| group).collect();
        return pods(seen, draft, &groups, clock);
    }
    Vec::new()
}

fn pods(seen: &Seen, draft: &mut Draft, groups: &[&Group], clock: &mut Clock) -> Sequence {
    let is_harmed = |group: &&&Group| {
        group.is_harmed(clock) || group.pods.exit_codes().any(|code| seen.policy.is_terminal(code))
    };
    let harmed = groups.iter().find(is_harmed);
    if let Some((group, fault)) = harmed.and_then(|group| Some((group, group.pods.first_failure()?))) {
        draft.set(UNHEALTHY, true, "FoundFailedPods", &fault.message);
        if clock.elapsed(draft.since(UNHEALTHY), seen.policy.failure_grace) {
            retry(seen, draft, "FoundFailedPods", &group.cluster_fault(true, clock).unwrap_or(fault));
        }
        return Vec::new();
    }
    if draft.holds(UNHEALTHY) {
        draft.set(UNHEALTHY, false, "FoundNoFailedPods", "");
    }
    let has_started = has_started(seen.wrapper);
    let short = groups.iter().filter_map(|group| Some((group, group.shortfall(has_started, clock)?)));
    let Some((group, shortfall)) = short.min_by_key(|(_, shortfall)| shortfall.grace(seen.policy)) else {
        draft.ready();
        return hang(seen, draft, clock);
    };
    if draft.holds(PODS_READY) {
        draft.not_ready("InsufficientPodsReady");
    }
    // Counted from the deployment, or from when a gang that had been whole lost a pod.
    let removed_at = seen.observed.removed_at.filter(|_| shortfall.lacks_pods());
    let since = draft.since(PODS_READY).max(seen.observed.timed_from.max(removed_at).unwrap_or_default());
    if let Some(fault) =
        group.overdue(shortfall, since, seen.policy, seen.observed.pod_refusal.as_deref(), clock)
    {
        retry(seen, draft, "InsufficientPodsReady", &fault);
    }
    Vec::new()
}

fn hang(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Sequence {
    let Some(timeout) = seen.policy.hang_timeout else { return Vec::new() };
    let running = || seen.pods.all.iter().filter(|pod| pod.phase == PodPhase::Running);
    let containers: Vec<Container> = running()
        .flat_map(|pod| {
            pod.containers.iter().map(|name| Container { pod: pod.name.clone(), name: name.clone() })
        })
        .collect();
    let look_again = match seen.observed.logs {
        Some(Logs::Silent) => {
            let message = format!("no pod has logged for {}", duration::format(timeout));
            let fault = Fault::of_job("Hang", message);
            retry(seen, draft, fault.cause, &fault);
            return Vec::new();
        }
        Some(Logs::LineAt(at)) => after(at, timeout),
        Some(Logs::UnreadableAt(at)) => after(at, READ_AGAIN.min(timeout)),
        None => clock.now,
    };
    if containers.is_empty() || !clock.elapsed(draft.since(PODS_READY), timeout) || !clock.reached(look_again)
    {
        return Vec::new();
    }
    vec![vec![Request::Listen { containers, since: after(clock.now, -timeout) }]]
}
