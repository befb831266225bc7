//! Removing an AppWrapper's components and pods. It is done only when no pod is left.

use std::collections::BTreeSet;

use super::{LiveComponent, Seen};
use crate::jobs::kinds::Hold;
use crate::lifecycle::group::{AFTERMATH, VERDICT_WAIT};
use crate::lifecycle::request::{Clock, Request, Sequence, pod_as_seen, pod_target};
use crate::lifecycle::slots::is_gated;
use crate::model::{Name, Pod, PodPhase, Time, after};
use crate::operators::pytorch;

pub fn is_done(seen: &Seen) -> bool {
    seen.parts.is_empty() && seen.pods.all.is_empty()
}

/// The pods are deleted directly, because the garbage collector can take most of a minute. Components go
/// before them, so that nothing makes them again. One whose pods muster makes goes after them, so that
/// the garbage collector does not race muster for each.
pub fn remove(seen: &Seen, since: Time, clock: &mut Clock) -> Sequence {
    let parts = seen.parts.iter().filter(|part| !part.deleting);
    let (last, first): (Vec<_>, Vec<_>) =
        parts.partition(|part| part.job.as_ref().is_some_and(|job| pytorch::operates(job, seen.config)));
    let deletes = |parts: Vec<&LiveComponent>| {
        parts.iter().map(|part| Request::Component(part.target.clone().any_version().delete())).collect()
    };
    let is_part = |pod: &Pod| seen.parts.iter().any(|part| *part.target.uid == *pod.uid);
    let pods = seen.pods.all.iter().copied().filter(|pod| pod.is_terminating() || !is_part(pod));
    vec![deletes(first), delete(seen, pods.collect(), since, clock), deletes(last)]
}

/// Removes a job that is stopped through no fault of its own, and may have succeeded just now.
pub fn remove_unless_done(seen: &Seen, since: Time, clock: &mut Clock) -> Sequence {
    let parts: Vec<_> = seen.parts.iter().filter(|part| !part.deleting).collect();
    let successes = seen.pods.everyone().filter(|pod| pod.has_succeeded());
    // A node's clock may be far ahead.
    let last_success =
        successes.map(|pod| pod.ended().unwrap_or(since).clamp(since, after(since, AFTERMATH))).max();
    match last_success.filter(|_| !parts.is_empty() && seen.pods.unfinished().next().is_none()) {
        // Only a component's controller knows of the pods that succeeded and were collected.
        Some(at) if !clock.elapsed(at, VERDICT_WAIT) => Vec::new(),
        // As they were seen, since the verdict may be stored and on its way.
        Some(_) => vec![parts.iter().map(|part| Request::Component(part.target.clone().delete())).collect()],
        None => [rule_out_success(seen), remove(seen, since, clock)].concat(),
    }
}

/// Stops one pod as it was seen. If it has just succeeded instead, nothing else is removed
/// before the job is judged again.
fn rule_out_success(seen: &Seen) -> Sequence {
    let is_open =
        seen.parts.iter().any(|part| !part.deleting) && !seen.pods.everyone().any(|pod| pod.told_to_stop);
    let live = seen.pods.live().filter(|_| is_open).min_by_key(|pod| pod.phase != PodPhase::Running);
    live.map(|pod| vec![Request::Write(pod_as_seen(pod).delete())]).into_iter().collect()
}

/// Finished pods stay, for their logs. A component that makes new ones in place of the others is suspended,
/// or else those stay at their gate.
pub fn stop_leftovers(seen: &Seen, succeeded_at: Time, clock: &mut Clock) -> Sequence {
    let leftovers =
        seen.pods.unfinished().filter(|pod| pod.created <= succeeded_at || pod.node.is_some() && seen.queued);
    let suspend = |part: &LiveComponent| {
        let job = part.job.as_ref().filter(|it| matches!(it.info().hold, Hold::Suspend(_)))?;
        let makes_more = job.outcome().is_none() && seen.groups.get(part.index?)?.pods.live().any(is_gated);
        (makes_more && !job.is_suspended())
            .then(|| Request::Component(job.target().patch(job.suspension(true))))
    };
    vec![
        seen.parts.iter().filter_map(suspend).collect(),
        delete(seen, leftovers.collect(), succeeded_at, clock),
    ]
}

fn delete(seen: &Seen, mut pods: Vec<&Pod>, since: Time, clock: &mut Clock) -> Vec<Request> {
    pods.retain(|pod| pod.deletion_grace != Some(0));
    let is_overdue = !pods.is_empty() && clock.elapsed(since, seen.policy.forceful_deletion_grace);
    let unfenced: BTreeSet<&Name> =
        seen.groups.iter().flat_map(|group| group.unfenced()).map(|pod| &pod.uid).collect();
    let deletes = pods.into_iter().filter_map(|pod| match is_overdue && !unfenced.contains(&pod.uid) {
        true => Some(pod_target(pod).force_delete()),
        false => (!pod.is_terminating()).then(|| pod_target(pod).delete()),
    });
    let lost = seen.groups.iter().filter(|_| !is_overdue).flat_map(|group| group.force_out(clock));
    deletes.chain(lost).map(Request::Write).collect()
}
