//! Removing an AppWrapper's components and pods. It is done only when no pod is left.

use super::Seen;
use crate::api::write::Write;
use crate::lifecycle::task::{Clock, Stages, Task, pod_target};
use crate::model::Time;

pub fn is_done(seen: &Seen) -> bool {
    seen.parts.is_empty() && seen.gang.pods.is_empty()
}

/// Components go first, so that nothing makes the pods again. The pods are deleted directly,
/// because the garbage collector can take most of a minute.
pub fn remove(seen: &Seen, since: Time, clock: &mut Clock) -> Stages {
    let parts = seen.parts.iter().filter(|part| !part.deleting);
    let is_part = |uid: &str| seen.parts.iter().any(|part| part.target.uid == uid);
    let pods = seen.gang.pods.iter().filter(|pod| pod.deletion_grace != Some(0));
    let pod_writes: Vec<Write> = if clock.elapsed(since, seen.policy.forceful_deletion_grace) {
        pods.map(|pod| pod_target(pod).force_delete()).collect()
    } else {
        let untouched = pods.filter(|pod| !pod.is_terminating() && !is_part(&pod.uid));
        untouched.map(|pod| pod_target(pod).delete()).chain(force_out(seen, clock)).collect()
    };
    vec![
        parts.map(|part| Task::Component(part.target.clone().any_version().delete())).collect(),
        pod_writes.into_iter().map(Task::Write).collect(),
    ]
}

pub fn force_out(seen: &Seen, clock: &mut Clock) -> Vec<Write> {
    if !seen.config.faults.force_delete_on_lost_nodes {
        return Vec::new();
    }
    seen.gang.force_out(seen.policy.failure_grace, seen.policy.forceful_deletion_grace, clock)
}
