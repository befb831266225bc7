//! Judging a running AppWrapper. The first of these that applies decides: success, a fault of the
//! cluster, a missing or failed component, a failed pod, a slow start, a hang.

use super::status::{DEPLOYED, Draft, PODS_READY, QUOTA_RESERVED, UNHEALTHY};
use super::{Layout, Part, Seen, retry};
use crate::api::appwrapper::Phase;
use crate::api::duration;
use crate::api::write::Target;
use crate::lifecycle::gang::Fault;
use crate::lifecycle::task::{Clock, Stages, Task};
use crate::model::{Container, PodPhase, Span, Time, after};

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

type Component<'a> = (&'a Layout, Option<&'a Part>);

pub fn check(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Stages {
    let found = |(index, layout): (usize, &'_ Layout)| layout.find(seen.wrapper, index, seen.parts);
    let components: Vec<Component> =
        seen.layout.iter().zip(seen.layout.iter().enumerate().map(found)).collect();
    let gang = seen.gang;

    let was_cut_short = gang
        .pods
        .iter()
        .copied()
        .chain(gang.departed)
        .any(|pod| pod.disruption.is_some() && pod.phase == PodPhase::Succeeded);
    if let Some(ended_at) = success(seen, &components, clock.now).filter(|_| !was_cut_short) {
        if gang.unfinished().next().is_none() || clock.elapsed(ended_at, seen.config.faults.success_grace) {
            draft.status.phase = Some(Phase::Succeeded);
            draft.set(QUOTA_RESERVED, false, "Succeeded", "");
            draft.set(DEPLOYED, true, "Succeeded", "");
            draft.set(UNHEALTHY, false, "FoundNoFailedPods", "");
        }
        return Vec::new();
    }

    let failed_component = components.iter().find_map(|(_, part)| {
        let part = (*part)?;
        let (outcome, _) = part.outcome.as_ref().filter(|(outcome, _)| !outcome.succeeded)?;
        Some(format!("{} {} failed: {}", part.target.kind.name, part.target.name, outcome.message))
    });
    let has_failed_pod = gang.count(PodPhase::Failed) > 0;
    // A node that is not Ready is given its grace only while the gang is unharmed.
    let node_grace =
        if failed_component.is_some() || has_failed_pod { Span::zero() } else { seen.policy.failure_grace };
    if let Some(fault) =
        gang.disruption().or_else(|| gang.lost_node(node_grace, clock)).or_else(|| gang.failing_node())
    {
        retry(seen, draft, fault.cause, &fault);
        return Vec::new();
    }
    if let Some(index) = components.iter().position(|(_, part)| part.is_none_or(|part| part.deleting)) {
        return missing(seen, draft, index, components[index]);
    }
    if let Some(message) = failed_component {
        let fault = gang.first_failure().unwrap_or_else(|| Fault::of_job("FailedComponent", message));
        retry(seen, draft, "FailedComponent", &fault);
        return Vec::new();
    }
    if let Some(fault) = gang.first_failure().filter(|_| has_failed_pod) {
        draft.set(UNHEALTHY, true, "FoundFailedPods", &fault.message);
        if clock.elapsed(draft.since(UNHEALTHY), seen.policy.failure_grace) {
            retry(seen, draft, "FoundFailedPods", &fault);
        }
        return Vec::new();
    }
    if draft.holds(UNHEALTHY) {
        draft.set(UNHEALTHY, false, "FoundNoFailedPods", "");
    }
    readiness(seen, draft, &components, clock)
}

fn succeeded_pods(seen: &Seen) -> u32 {
    seen.gang.count(PodPhase::Succeeded)
        + seen.gang.departed.iter().filter(|pod| pod.phase == PodPhase::Succeeded).count() as u32
}

/// When the work was done. A PyTorchJob or a Job says so itself; for other kinds, their pods do.
fn success(seen: &Seen, components: &[Component], now: Time) -> Option<Time> {
    let (mut ended_at, mut all_report) = (None, true);
    for (layout, part) in components.iter().filter(|(layout, _)| !layout.pod_sets.is_empty()) {
        let reports = matches!(
            (layout.kind.api_version.as_str(), layout.kind.name.as_str()),
            ("kubeflow.org/v1", "PyTorchJob") | ("batch/v1", "Job")
        );
        match part.filter(|_| reports) {
            Some(part) => {
                ended_at =
                    ended_at.max(Some(part.outcome.as_ref().filter(|(outcome, _)| outcome.succeeded)?.1))
            }
            None => all_report = false,
        }
    }
    if all_report {
        return ended_at;
    }
    let expected = components.iter().map(|(layout, _)| u64::from(layout.replicas())).sum::<u64>().max(1);
    let is_quiet = seen.gang.pods.iter().all(|pod| pod.phase == PodPhase::Succeeded);
    (is_quiet && u64::from(succeeded_pods(seen)) >= expected).then_some(now)
}

fn missing(seen: &Seen, draft: &mut Draft, index: usize, (layout, part): Component) -> Stages {
    let name = layout.name_in(seen.wrapper, index);
    if part.is_none() && !seen.findings.missing {
        let namespace = seen.wrapper.metadata.namespace.as_deref().unwrap_or_default();
        return vec![vec![Task::Confirm(Target::named(layout.kind.clone(), namespace, name, ""))]];
    }
    let fault = Fault::of_job("MissingComponent", format!("{} {name} was deleted", layout.kind.name));
    draft.fail(seen, fault.cause, &fault, "that is not retried");
    Vec::new()
}

fn readiness(seen: &Seen, draft: &mut Draft, components: &[Component], clock: &mut Clock) -> Stages {
    let wanted = |(layout, part): &Component| {
        part.and_then(|part| part.replicas).unwrap_or(u32::MAX).min(layout.replicas())
    };
    let expected = components.iter().map(wanted).fold(0, u32::saturating_add);
    let started = seen.gang.count(PodPhase::Running) + succeeded_pods(seen);
    if started >= expected {
        draft.set(PODS_READY, true, "SufficientPodsReady", "");
        return hang(seen, draft, clock);
    }
    if draft.holds(PODS_READY) {
        draft.set(PODS_READY, false, "InsufficientPodsReady", "");
    }
    let pending = seen.gang.count(PodPhase::Pending);
    let all_exist = started + pending >= expected;
    let grace = if all_exist { seen.policy.warmup_grace } else { seen.policy.admission_grace };
    // Counted from the deployment, or from when a gang that had been whole lost a pod.
    if clock.elapsed(draft.since(PODS_READY), grace) {
        retry(seen, draft, "InsufficientPodsReady", &slow_start(seen, started, expected, grace));
    }
    Vec::new()
}

fn slow_start(seen: &Seen, started: u32, expected: u32, grace: Span) -> Fault {
    let message = format!("{started} of {expected} pods started within {}", duration::format(grace));
    if let Some(refusal) = &seen.findings.pod_refusal {
        return Fault::of_job("PodsRefused", format!("{message}; the API server refuses them: {refusal}"));
    }
    let pending = || seen.gang.pods.iter().filter(|pod| pod.phase == PodPhase::Pending);
    let Some(pod) = pending().next() else { return Fault::of_job("NeverStarted", message) };
    let why = pod
        .unschedulable
        .as_ref()
        .map(|(_, why)| why.as_str())
        .or(pod.waiting.as_deref())
        .unwrap_or("Pending");
    let fault = Fault::of_job("NeverStarted", format!("{message}; pod {}: {why}", pod.name)).at(pod);
    // A node is suspect only if the pods on all the others did start.
    let is_suspect = started > 0 && pending().all(|other| other.node == pod.node);
    Fault { node: fault.node.filter(|_| is_suspect), ..fault }
}

fn hang(seen: &Seen, draft: &mut Draft, clock: &mut Clock) -> Stages {
    let Some(timeout) = seen.policy.hang_timeout else { return Vec::new() };
    let running = || seen.gang.pods.iter().filter(|pod| pod.phase == PodPhase::Running);
    let containers: Vec<Container> = running()
        .flat_map(|pod| {
            pod.containers.iter().map(|name| Container { pod: pod.name.clone(), name: name.clone() })
        })
        .collect();
    let look_again = match seen.findings.logs {
        Some(Logs::Silent) => {
            let message = format!("no pod has logged for {}", duration::format(timeout));
            let fault = Fault { log: containers.into_iter().next(), ..Fault::of_job("Hang", message) };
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
    vec![vec![Task::Listen { containers, since: after(clock.now, -timeout) }]]
}
