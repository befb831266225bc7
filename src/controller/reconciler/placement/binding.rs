//! Gives up on the pods that kube-scheduler does not bind: it knows constraints that muster does not.

use std::collections::BTreeMap;

use crate::api::duration;
use crate::controller::reconciler::Reconciler;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::request::Clock;
use crate::lifecycle::slots::{self, FreeSlots};
use crate::model::{Name, Pod, Span, Time};

/// How many deadlines a pod gets that kube-scheduler has not refused. By default, that is as long as
/// kube-scheduler itself waits for a volume.
const PATIENCE: i32 = 10;

/// The pods whose time is up, each with its node and what to say of it.
///
/// A pod's condition keeps the time at which it was gated, so `released` notes when each was first seen past its gate.
fn overdue<'a>(
    pods: &[&'a Pod],
    released: &mut BTreeMap<Name, Time>,
    deadline: Span,
    clock: &mut Clock,
) -> Vec<(&'a Pod, &'a Name, String)> {
    let (before, mut found) = (std::mem::take(released), Vec::new());
    let has_begun = pods.iter().any(|pod| pod.node.is_some());
    for &pod in pods.iter().filter(|pod| pod.node.is_none() && !slots::is_gated(pod)) {
        let Some(node) = &pod.pinned_to else { continue };
        let since = before.get(&pod.uid).copied().unwrap_or(clock.now);
        released.insert(pod.uid.clone(), since);
        let longer = deadline.checked_mul(PATIENCE).unwrap_or(Span::MAX);
        let (since, limit, why) = match (&pod.nominated_node, &pod.unschedulable) {
            (None, Some((refused, why))) => (since.max(*refused), deadline, why.as_str()),
            // While no pod is bound, kube-scheduler may be away, and a new placement would not help.
            _ if !has_begun => continue,
            (Some(_), _) => (since, longer, "the pods that were evicted for it have not stopped"),
            (None, None) => (since, longer, "it may be waiting for a volume or a ResourceClaim"),
        };
        if clock.elapsed(since, limit) {
            let within = duration::format(limit);
            found.push((
                pod,
                node,
                format!("pod {} was not bound to node {node} within {within}: {why}", pod.name),
            ));
        }
    }
    found
}

impl Reconciler<'_> {
    pub(super) fn enforce_bind_deadline(&mut self, free: &FreeSlots) {
        let gang = self.pods;
        let (pods, released) = (Vec::from_iter(gang.live()), &mut self.state.attempt.observed.unbound);
        for (pod, node, message) in overdue(&pods, released, self.config.bind_deadline, &mut self.clock) {
            if !self.can_do_without(pod.pod_set.as_deref(), free) || !self.is_remade(pod) {
                return self.evict(Evict::unbindable(node, message));
            }
            self.state.attempt.unbindable.push((node.clone(), self.clock.now));
            self.remove_blamelessly(pod);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> Time {
        Time::UNIX_EPOCH + Span::seconds(seconds)
    }

    /// How long after it left its gate, an hour after it was made, the first pod is given up.
    fn given_up_after(pods: &[&Pod]) -> Option<i64> {
        let mut released = BTreeMap::new();
        (0..1000_i64).find(|seconds| {
            !overdue(pods, &mut released, Span::seconds(60), &mut Clock::new(at(3600 + seconds))).is_empty()
        })
    }

    #[test]
    fn the_deadline_runs_from_the_gate_and_is_longer_for_a_pod_that_was_not_refused() {
        let silent = Pod { pinned_to: Some("a".into()), ..Pod::default() };
        let refused = Pod { unschedulable: Some((at(0), "no".into())), ..silent.clone() };
        let nominated = Pod { nominated_node: Some("a".into()), ..refused.clone() };
        let bound = Pod { node: Some("b".into()), ..Pod::default() };
        let pods = [&refused, &silent, &nominated];
        assert_eq!(pods.map(|pod| given_up_after(&[pod, &bound])), [Some(61), Some(601), Some(601)]);
        assert_eq!(pods.map(|pod| given_up_after(&[pod])), [Some(61), None, None]);
    }
}
