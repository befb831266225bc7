//! Elastic gangs: workloads that muster resizes as they run.

use std::iter::repeat_n;
use std::ops::Range;

use super::{Allocation, Amount, Assignment, Name, NodeAssignment, Span, Time};

/// How long after a start or a resize a gang may grow, unless its job says otherwise.
pub const RESIZE_INTERVAL: Span = Span::seconds(60);

/// How many of its resizes a gang keeps on record.
pub const RESIZES_REMEMBERED: usize = 10;

/// How long a gang must have run at one size before it grows. `growths` are the times at which it has.
///
/// Each growth restarts every rank, so one that keeps growing by a little is made to wait for more to come free.
pub fn growth_wait(interval: Span, growths: impl Iterator<Item = Time>, resized_at: Time) -> Span {
    let recent = growths.filter(|at| resized_at - *at < Span::hours(1)).count();
    interval.checked_mul(1 << recent.saturating_sub(1).min(5)).unwrap_or(Span::MAX)
}

/// It queues for its pod set's `min_count` alone. The pods above that are *spare*: they use only what
/// is idle, and give way.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Elastic {
    pub pod_set: Name,
    /// The most pods that the pod set may grow to.
    pub most: u32,
    /// When it may grow, once it runs.
    pub grows: Option<Range<Time>>,
    /// Nodes that it must not grow onto.
    pub shun: Vec<Name>,
}

/// A pod that a gang gives up. It stays charged until the admission is without it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leaving {
    /// `None` in a pod set that is admitted on quota alone.
    pub node: Option<Name>,
    /// When its notice ends.
    pub until: Time,
}

impl Assignment {
    /// The node of each pod, in rank order.
    pub fn pod_nodes(&self) -> Vec<Option<Name>> {
        let NodeAssignment::Placed(placement) = &self.node_assignment else {
            return vec![None; self.count as usize];
        };
        let nodes = placement.iter().flat_map(|(node, pods)| repeat_n(Some(node.clone()), *pods as usize));
        nodes.take(self.count as usize).collect()
    }

    /// Changes the count, and the usage with it. The placement is left to the caller.
    pub fn scale_to(&mut self, count: u32) {
        let share = |all: Amount| Amount::from_millis((all * count).millis() / i128::from(self.count.max(1)));
        self.usage = self.usage.iter().map(|(name, amount)| (name.clone(), share(amount))).collect();
        self.count = count;
    }

    /// Makes it the assignment of one pod on each of these nodes.
    pub fn set_pods(&mut self, nodes: &[Option<Name>]) {
        self.scale_to(nodes.len() as u32);
        if let NodeAssignment::Placed(placement) = &mut self.node_assignment {
            let runs = nodes.chunk_by(|a, b| a == b);
            *placement = runs.filter_map(|run| Some((run[0].clone()?, run.len() as u32))).collect();
        }
    }

    /// Takes out the last pod on each of these nodes, or else the last of all.
    pub fn remove_pods<'a>(&mut self, nodes: impl IntoIterator<Item = Option<&'a Name>>) {
        let (mut left, mut elsewhere) = (self.pod_nodes(), 0);
        for node in nodes {
            match left.iter().rposition(|it| it.as_ref() == node) {
                Some(at) => drop(left.remove(at)),
                None => elsewhere += 1,
            }
        }
        self.set_pods(&left[..left.len().saturating_sub(elsewhere)]);
    }
}

impl Allocation {
    /// What it holds once the pods that are leaving have left.
    pub fn drop_leaving(&mut self, pod_set: &str) {
        let leaving = std::mem::take(&mut self.leaving);
        for assignment in self.admission.assignments.iter_mut().filter(|it| *it.pod_set == *pod_set) {
            assignment.remove_pods(leaving.iter().map(|pod| pod.node.as_ref()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_from_the_second_growth_within_an_hour() {
        let now = Time::UNIX_EPOCH + Span::days(1);
        let wait = |minutes_ago: &[i64]| {
            growth_wait(RESIZE_INTERVAL, minutes_ago.iter().map(|ago| now - Span::minutes(*ago)), now)
                .num_minutes()
        };
        assert_eq!(
            [wait(&[]), wait(&[0]), wait(&[5, 0]), wait(&[70, 9, 5, 0]), wait(&[0; 10])],
            [1, 1, 2, 4, 32]
        );
    }
}
