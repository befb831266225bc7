//! Queues that lead nowhere, or to which nothing leads. A queue that is held on purpose is neither.

use std::collections::BTreeSet;

use super::{Problem, Report, Setup};
use crate::scheduler::Scheduler;

pub fn check(setup: &Setup, scheduler: &Scheduler, report: &mut Report) {
    let mut dangling =
        |object, why: &str| report.add(Problem::DanglingQueue, object, format!("is dangling: {why}."));
    for local in &setup.local_queues {
        let (namespace, name) = (&local.id.namespace, &local.cluster_queue);
        let labels = setup.namespaces.get(namespace);
        let why = match setup.cluster_queues.get(name).map(|queue| &queue.namespaces) {
            None => format!("ClusterQueue \"{name}\" does not exist"),
            Some(None) => format!("ClusterQueue {name} has no namespaceSelector, and so admits no namespace"),
            Some(Some(selector)) if labels.is_some_and(|labels| !selector.matches(labels)) => {
                format!("the namespaceSelector of ClusterQueue {name} does not match {namespace}")
            }
            Some(Some(_)) => continue,
        };
        dangling(format!("LocalQueue {namespace}/{}", local.id.name), &why);
    }
    let fed: BTreeSet<_> = setup.local_queues.iter().map(|local| &local.cluster_queue).collect();
    // An invalid queue has been reported as that.
    for (name, queue) in setup.cluster_queues.iter().filter(|(_, queue)| queue.invalid.is_none()) {
        let object = format!("ClusterQueue {name}");
        match scheduler.cluster_queue(name).and_then(|report| report.inactive) {
            Some((reason, why)) if !matches!(reason, "Stopped" | "Terminating") => dangling(object, &why),
            _ if queue.cohort.is_none() && !fed.contains(name) => {
                dangling(object, "no LocalQueue leads to it, and it has no cohort to lend to")
            }
            _ => {}
        }
    }
}
