//! Which Workers an elastic gang has, and which it gives up.
//!
//! A shrink is stored in two steps. The first marks Workers as leaving, so that they are neither made
//! again nor judged. The second, once their pods are gone, takes them out of the admission. Worker 0
//! hosts the rendezvous: it never leaves, and has the first slot.

use std::collections::BTreeSet;

use super::workload::is_reserved;
use crate::api::kueue::{Admission, PodSet, Workload, WorkloadStatus};
use crate::api::resize::{LeavingWorker, Resize, ResizeStatus};
use crate::api::{indexes, time};
use crate::jobs::kinds::{appwrapper, pytorchjob};
use crate::jobs::ownership;
use crate::model::{Assignment, Leaving, Name, Pod, RESIZES_REMEMBERED, Time};
use crate::translate::count;

/// The pod set that is resized. On any other kind, `minCount` asks for partial admission.
pub fn pod_set(workload: &Workload) -> Option<&PodSet> {
    let set = workload.spec.pod_sets.iter().find(|set| set.min_count.is_some())?;
    let owner = ownership::controller(&workload.metadata)?;
    [appwrapper::INFO.name, pytorchjob::INFO.name].contains(&owner.kind.as_str()).then_some(set)
}

/// Each admission numbers its Workers afresh.
pub fn forget_workers(status: &mut WorkloadStatus) {
    let history = status.resize.take().map(|resize| resize.history);
    status.resize = history.map(|history| ResizeStatus { history, ..ResizeStatus::default() });
}

/// An elastic gang that holds quota.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Size {
    pub pod_set: Name,
    fewest: u32,
    /// The pods of its other pod sets.
    others: u32,
    /// The indexes of the Workers that stay.
    pub workers: BTreeSet<u32>,
    pub leaving: Vec<LeavingWorker>,
    history: Vec<Resize>,
}

impl Size {
    pub fn stored(workload: &Workload) -> Option<Self> {
        Self::of(workload, workload.admission().filter(|_| is_reserved(workload))?, None)
    }

    /// With this admission, and with `status` in place of the stored one.
    pub fn of(workload: &Workload, admission: &Admission, status: Option<&ResizeStatus>) -> Option<Self> {
        let (set, assignments) = (pod_set(workload)?, admission.pod_set_assignments.iter());
        let (own, others): (Vec<_>, Vec<_>) = assignments.partition(|it| it.name == set.name);
        let admitted = count(own.first()?.count?.min(set.count)) as usize;
        let mut status =
            status.or_else(|| workload.status.as_ref()?.resize.as_ref()).cloned().unwrap_or_default();
        if status.leaving.len() >= admitted {
            status.leaving.clear();
        }
        let listed = indexes::parse(status.workers.as_deref().unwrap_or_default());
        let listed = listed.flat_map(|run| run.take_while(|index| *index < count(set.count)));
        let (mut workers, mut candidates) = (BTreeSet::new(), [0].into_iter().chain(listed).chain(1..));
        while workers.len() + status.leaving.len() < admitted {
            workers.extend(candidates.find(|index| status.leaving.iter().all(|it| it.index != *index)));
        }
        Some(Self {
            pod_set: set.name.as_str().into(),
            fewest: set.min_count.map_or(1, count).max(1),
            others: others.iter().filter_map(|it| it.count).map(count).fold(0, u32::saturating_add),
            workers,
            leaving: status.leaving,
            history: status.history,
        })
    }

    pub fn status(&self) -> ResizeStatus {
        let workers = Some(indexes::format(&Vec::from_iter(self.workers.iter().copied())));
        ResizeStatus { workers, leaving: self.leaving.clone(), history: self.history.clone() }
    }

    /// The Workers that it is charged for.
    pub fn admitted(&self) -> u32 {
        (self.workers.len() + self.leaving.len()) as u32
    }

    /// The pods of the whole job, less those that are leaving.
    pub fn pods(&self) -> u32 {
        self.others.saturating_add(self.workers.len() as u32)
    }

    pub fn spare(&self) -> usize {
        self.workers.len().saturating_sub(self.fewest as usize)
    }

    pub fn resized_at(&self) -> Option<Time> {
        self.history.last()?.at.as_ref().map(time::to_model)
    }

    pub fn growths(&self) -> impl Iterator<Item = Time> {
        self.history.iter().filter(|it| it.to > it.from).filter_map(|it| it.at.as_ref().map(time::to_model))
    }

    /// Whether its last resize came with no warning.
    pub fn has_lost_a_node(&self) -> bool {
        self.history.last().is_some_and(|last| last.cause == Resize::NODE_LOST)
    }

    pub fn index_of(&self, pod: &Pod) -> Option<u32> {
        pod.index.filter(|_| pod.pod_set.as_ref() == Some(&self.pod_set))
    }

    /// Whether it is the pod of a Worker that is leaving or has left. How it ends means nothing.
    pub fn has_given_up(&self, pod: &Pod) -> bool {
        self.index_of(pod).is_some_and(|index| !self.workers.contains(&index))
    }

    /// Takes back the leaving Workers that finished their work before they were told. Their success is the gang's.
    /// Of a pod that is being deleted, a new leader could not tell which came first.
    pub fn keep_finished<'a>(&mut self, pods: impl Iterator<Item = &'a Pod>) {
        for pod in pods.filter(|pod| pod.has_succeeded() && pod.stop_at.is_none() && !pod.is_terminating()) {
            let index = self.index_of(pod);
            self.workers.extend(self.leaving.extract_if(.., |it| Some(it.index) == index).map(|it| it.index));
        }
    }

    pub fn is_leaving(&self, pod: &Pod) -> bool {
        self.leaving.iter().any(|worker| self.index_of(pod) == Some(worker.index))
    }

    pub fn leaving_slots(&self) -> Vec<Leaving> {
        let slot = |worker: &LeavingWorker| Leaving {
            node: worker.node.as_deref().map(Name::from),
            until: worker.until.as_ref().map(time::to_model).unwrap_or_default(),
        };
        self.leaving.iter().map(slot).collect()
    }

    /// Notes that it had `from` pods until now. `message` completes "Shrank from 4 to 3 pods".
    pub fn record(&mut self, from: u32, cause: &str, message: String, now: Time) {
        let at = Some(time::from_model(now));
        let earlier = self.history.pop_if(|last| (&last.at, &last.message) == (&at, &message));
        let from = earlier.map_or(from, |earlier| earlier.from);
        self.history.push(Resize { at, from, to: self.pods(), cause: cause.into(), message });
        self.history.drain(..self.history.len().saturating_sub(RESIZES_REMEMBERED));
    }

    /// Marks a Worker as leaving for a slot on each of these nodes, as far as its minimum allows.
    /// `node_of` tells where a Worker's pod is, if it has one.
    pub fn give_up(
        &mut self,
        slots: &[Option<Name>],
        assignment: &Assignment,
        node_of: impl Fn(u32) -> Option<Name>,
        until: Time,
    ) {
        let mut unfilled = assignment.pod_nodes();
        let leaving = self.leaving_slots().into_iter().map(|slot| slot.node);
        leaving.chain(self.workers.iter().filter_map(|&index| node_of(index)).map(Some)).for_each(|node| {
            take(&mut unfilled, &node);
        });
        for node in slots.iter().take(self.spare()) {
            let is_filled = take(&mut unfilled, node).is_none();
            let fitness =
                |&index: &u32| (is_filled && node_of(index) == *node, node_of(index).is_none(), index);
            let Some(index) = self.workers.range(1..).copied().max_by_key(fitness) else { return };
            let node = if is_filled { node_of(index).or(node.clone()) } else { node.clone() };
            self.let_go(index, node, until);
        }
    }

    /// Marks this Worker as leaving, unless it is the host or the gang is at its minimum. Returns whether it did.
    pub fn let_go(&mut self, index: u32, node: Option<Name>, until: Time) -> bool {
        let may_leave = index > 0 && self.spare() > 0 && self.workers.remove(&index);
        let (node, until) = (node.map(|name| name.to_string()), Some(time::from_model(until)));
        self.leaving.extend(may_leave.then_some(LeavingWorker { index, node, until }));
        may_leave
    }

    /// Takes the leaving Workers that `have_left` out of the assignment, and puts its slots in the order of
    /// the Workers. Returns whether there were any.
    pub fn release(
        &mut self,
        have_left: impl Fn(u32) -> bool,
        assignment: &mut Assignment,
        node_of: impl Fn(u32) -> Option<Name>,
    ) -> bool {
        let gone: Vec<_> = self.leaving.extract_if(.., |worker| have_left(worker.index)).collect();
        if gone.is_empty() {
            return false;
        }
        let mut free = assignment.pod_nodes();
        let nodes = self.workers.iter().map(|&index| node_of(index));
        let nodes: Vec<_> = nodes.chain(self.leaving_slots().into_iter().map(|slot| slot.node)).collect();
        let own: Vec<_> = nodes.iter().map(|node| take(&mut free, node)).collect();
        let needed = own.iter().filter(|slot| slot.is_none()).count();
        for worker in gone {
            if free.len() > needed {
                take(&mut free, &worker.node.map(Name::from));
            }
        }
        let mut free = free.into_iter();
        assignment.set_pods(&Vec::from_iter(own.into_iter().filter_map(|slot| slot.or_else(|| free.next()))));
        true
    }
}

fn take(slots: &mut Vec<Option<Name>>, node: &Option<Name>) -> Option<Option<Name>> {
    Some(slots.remove(slots.iter().rposition(|slot| slot == node)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Amount, NodeAssignment};

    /// A gang with a slot on each of the nodes that these letters name, and a minimum of two.
    fn gang(nodes: &str) -> (Size, Assignment) {
        let (count, node_assignment) = (1, NodeAssignment::Placed(Vec::new()));
        let usage = [("cpu", Amount::from_units(1))].into_iter().collect();
        let mut assignment = Assignment { count, usage, node_assignment, ..Assignment::default() };
        assignment.set_pods(&slots(nodes));
        (Size { fewest: 2, workers: (0..assignment.count).collect(), ..Size::default() }, assignment)
    }

    /// A dash is no node.
    fn slots(nodes: &str) -> Vec<Option<Name>> {
        nodes.chars().map(|node| (node != '-').then(|| node.to_string().into())).collect()
    }

    /// The Workers and the slots that are left, once a gang with pods here has given up these slots.
    fn shrunk(nodes: &str, pods: &str, given_up: &str) -> (String, Vec<Option<Name>>) {
        let ((mut size, mut assignment), pods) = (gang(nodes), slots(pods));
        let node_of = |index: u32| pods[index as usize].clone();
        size.give_up(&slots(given_up), &assignment, node_of, Time::UNIX_EPOCH);
        assert_eq!(size.admitted(), assignment.count);
        size.release(|_| true, &mut assignment, node_of);
        assert_eq!(assignment.usage.get("cpu"), Amount::from_units(size.admitted().into()));
        (size.status().workers.unwrap(), assignment.pod_nodes())
    }

    #[test]
    fn the_highest_worker_on_the_node_leaves() {
        assert_eq!(shrunk("abbc", "abbc", "b"), ("0-1,3".into(), slots("abc")));
    }

    #[test]
    fn a_worker_without_a_pod_goes_with_an_unfilled_slot() {
        assert_eq!(shrunk("abbc", "a-bc", "b"), ("0,2-3".into(), slots("abc")));
    }

    #[test]
    fn the_rendezvous_host_takes_the_slot_of_the_last_worker_when_it_has_lost_its_own() {
        assert_eq!(shrunk("abcd", "-bcd", "a"), ("0-2".into(), slots("dbc")));
    }

    #[test]
    fn no_shrink_takes_the_host_the_minimum_or_the_slot_of_a_pod_that_stays() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let nodes: String = (0..random.usize(2..8)).map(|_| random.char('a'..='d')).collect();
            let mut pods: Vec<_> =
                nodes.chars().map(|node| if random.u8(..4) == 0 { '-' } else { node }).collect();
            random.shuffle(&mut pods);
            let given_up: String = nodes.chars().filter(|_| random.bool()).collect();
            let (workers, left) = shrunk(&nodes, &String::from_iter(&pods), &given_up);
            let workers: Vec<_> = indexes::parse(&workers).flatten().collect();
            assert_eq!(
                (workers[0], workers.len()),
                (0, (nodes.len() - given_up.len()).max(2)),
                "seed {seed}"
            );
            if workers.len() == nodes.len() {
                // Nothing has left, so nothing is stored, and the slots keep their order.
                assert_eq!(left, slots(&nodes), "seed {seed}");
                continue;
            }
            for (index, slot) in workers.into_iter().zip(left) {
                let pod = pods[index as usize];
                assert!(pod == '-' || slot == Some(pod.to_string().into()), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_leaving_worker_that_finished_before_it_was_told_is_not_given_up() {
        let mut size =
            Size { pod_set: "worker".into(), fewest: 1, workers: [0, 1, 2, 3].into(), ..Size::default() };
        assert!([1, 2, 3].into_iter().all(|index| size.let_go(index, None, Time::UNIX_EPOCH)));
        let pod = |index, stop_at| Pod {
            pod_set: Some("worker".into()),
            index: Some(index),
            phase: crate::model::PodPhase::Succeeded,
            stop_at,
            ..Pod::default()
        };
        let pods = [
            pod(1, Some(Time::UNIX_EPOCH)),
            pod(2, None),
            Pod { deleted_by: Some(Time::UNIX_EPOCH), ..pod(3, None) },
        ];
        size.keep_finished(pods.iter());
        assert_eq!(pods.map(|pod| size.has_given_up(&pod)), [true, false, true]);
    }
}
