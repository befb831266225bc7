//! Maintenance: which nodes a job may start on, and when it must leave one.
//!
//! The scheduler reads no calendar. Each pod's shape names the first maintenance that its job is sure to
//! be gone by, and a node takes the pod if its own starts no earlier. Jobs that are alike so stay alike.

use std::collections::BTreeMap;

use super::notice::Departure;
use super::request::Clock;
use crate::model::{Name, Node, Pod, Span, Time, Window, after};

/// From a decision to its admission, from which the time limit counts.
const MARGIN: Span = Span::seconds(5);

/// The nodes whose maintenance is not over, as the scheduler was told of them.
#[derive(Default)]
pub struct Calendar {
    nodes: BTreeMap<Window, BTreeMap<Name, Node>>,
    /// A window has come or gone, so any job may have another `ends_before`.
    pub has_changed: bool,
}

impl Calendar {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&Name, Window)> {
        self.nodes.iter().flat_map(|(window, nodes)| nodes.keys().map(|name| (name, *window)))
    }

    /// Files a node that had the window `before`. `None` is a node that is gone.
    pub fn set(&mut self, name: &Name, before: Option<Window>, node: Option<&Node>) {
        let now = node.and_then(|node| node.maintenance);
        if let Some((window, node)) = now.zip(node) {
            self.has_changed |= !self.nodes.contains_key(&window);
            self.nodes.entry(window).or_default().insert(name.clone(), node.clone());
        }
        if let Some(window) = before.filter(|_| before != now)
            && self
                .nodes
                .get_mut(&window)
                .is_some_and(|nodes| nodes.remove(name).is_some() && nodes.is_empty())
        {
            self.nodes.remove(&window);
            self.has_changed = true;
        }
    }

    pub fn next_end(&self) -> Option<Time> {
        self.nodes.keys().map(|window| window.end).min()
    }

    /// Takes out the nodes whose maintenance is over, and returns them without it.
    pub fn take_ended(&mut self, now: Time) -> Vec<Node> {
        let ended =
            self.nodes.extract_if(.., |window, _| window.end <= now).flat_map(|it| it.1.into_values());
        ended.map(|node| Node { maintenance: None, ..node }).collect()
    }

    fn first_start_from(&self, start: Time) -> Option<Time> {
        self.nodes.range(Window { start, end: Time::MIN_UTC }..).next().map(|(window, _)| window.start)
    }
}

/// How long a job stays on its nodes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stay {
    pub admitted: Option<Time>,
    /// What is left of its time limit, from its admission.
    pub limit: Option<Span>,
    /// It is preemptible, or has its nodes already. Either way it may stay until it has to be moved.
    pub is_movable: bool,
    pub notice: Span,
    /// How long its pods may take to stop.
    pub grace: Span,
}

impl Stay {
    /// When an admitted job is gone at the latest.
    fn end(&self) -> Option<Time> {
        Some(after(after(self.admitted?, self.limit?), self.grace))
    }

    /// The start of the first maintenance that pods which start now are sure not to run into.
    pub fn ends_before(&self, calendar: &Calendar, clock: &mut Clock) -> Option<Time> {
        let limit = self.limit.filter(|_| self.admitted.is_none());
        let shortest = limit.into_iter().chain(self.is_movable.then_some(self.notice)).min();
        let from_now = shortest.and_then(|span| {
            let gone = [span, self.grace, MARGIN].into_iter().fold(clock.now, after);
            let start = calendar.first_start_from(after(gone, Span::nanoseconds(1)))?;
            clock.reached(after(clock.now, start - gone));
            Some(start)
        });
        self.end().and_then(|end| calendar.first_start_from(end)).into_iter().chain(from_now).min()
    }

    /// Why a pod must leave its node, once its notice has to begin for the node to be empty in time. A notice
    /// is given in full even if the maintenance is announced too late for that.
    pub fn departure(&self, pod: &Pod, window: Window, clock: &mut Clock) -> Option<Departure> {
        let node = pod.node.as_ref().filter(|_| !pod.is_terminating())?;
        // kube-scheduler knows nothing of maintenance, and could send it there again and again.
        let came_unpinned = pod.pinned_to.is_none() && pod.created >= window.start;
        let lead = self.notice.checked_add(&self.grace).unwrap_or(Span::MAX);
        let begins = window.start.checked_sub_signed(lead).unwrap_or(Time::MIN_UTC);
        let is_due =
            !came_unpinned && self.end().is_none_or(|end| end > window.start) && clock.reached(begins);
        is_due
            .then(|| Departure { message: format!("node {node} has maintenance: {window}"), deadline: None })
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::{at, running};
    use super::*;

    fn window(start: i64) -> Window {
        Window { start: at(start), end: at(start + 500) }
    }

    fn calendar(starts: &[i64]) -> Calendar {
        let mut calendar = Calendar::default();
        for start in starts {
            let node =
                Node { name: start.to_string().into(), maintenance: Some(window(*start)), ..Node::default() };
            calendar.set(&node.name, None, Some(&node));
        }
        calendar
    }

    fn stay(limit: Option<i64>) -> Stay {
        Stay {
            limit: limit.map(Span::seconds),
            notice: Span::seconds(60),
            grace: Span::seconds(30),
            ..Stay::default()
        }
    }

    #[test]
    fn a_job_may_start_for_as_long_as_it_would_be_gone_in_time() {
        let ends_before = |stay: Stay, second| {
            let mut clock = Clock::new(at(second));
            (stay.ends_before(&calendar(&[1000, 2000]), &mut clock), clock.wake_at)
        };
        assert_eq!(ends_before(stay(None), 0), (None, None));
        assert_eq!(ends_before(stay(Some(600)), 0), (Some(at(1000)), Some(at(365))));
        assert_eq!(ends_before(stay(Some(600)), 365), (Some(at(2000)), Some(at(1365))));
        assert_eq!(ends_before(stay(Some(600)), 1365), (None, None));
        assert_eq!(
            ends_before(Stay { admitted: Some(at(364)), ..stay(Some(600)) }, 900),
            (Some(at(1000)), None)
        );
        assert_eq!(ends_before(Stay { is_movable: true, ..stay(None) }, 0), (Some(at(1000)), Some(at(905))));
    }

    #[test]
    fn a_notice_and_the_termination_grace_end_as_the_maintenance_starts() {
        let leaves = |stay: Stay, pod: &Pod, second| {
            let mut clock = Clock::new(at(second));
            (
                Stay { admitted: Some(at(0)), ..stay }.departure(pod, window(1000), &mut clock).is_some(),
                clock.wake_at,
            )
        };
        let pod = running("rank", "a");
        assert_eq!(leaves(stay(None), &pod, 0), (false, Some(at(910))));
        assert_eq!(leaves(stay(None), &pod, 910), (true, None));
        assert_eq!([970, 971].map(|limit| leaves(stay(Some(limit)), &pod, 950).0), [false, true]);
        assert!(!leaves(stay(None), &Pod { pinned_to: None, created: at(1100), ..pod }, 1200).0);
    }

    #[test]
    fn a_job_that_is_let_onto_a_node_is_not_sent_off_it_at_once_nor_within_its_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (starts, now) = ([(); 3].map(|()| random.i64(0..2000)), at(random.i64(0..1000)));
            let stay = Stay { is_movable: random.bool(), ..stay(random.bool().then(|| random.i64(1..900))) };
            let first = stay.ends_before(&calendar(&starts), &mut Clock::new(now));
            let (admitted, last) =
                (Stay { admitted: Some(now), ..stay }, if stay.is_movable { now } else { at(9999) });
            for start in starts.into_iter().filter(|start| first.is_some_and(|first| first <= at(*start))) {
                assert_eq!(
                    admitted.departure(&running("rank", "a"), window(start), &mut Clock::new(last)),
                    None
                );
            }
        }
    }

    #[test]
    fn a_node_leaves_the_calendar_when_its_window_ends_or_is_taken_away() {
        let mut calendar = calendar(&[1000, 2000]);
        assert_eq!((calendar.next_end(), calendar.take_ended(at(1499))), (Some(at(1500)), Vec::new()));
        assert_eq!(calendar.take_ended(at(1500)), [Node { name: "1000".into(), ..Node::default() }]);
        calendar.has_changed = false;
        calendar.set(&"2000".into(), Some(window(2000)), None);
        assert!(calendar.is_empty() && calendar.has_changed);
    }
}
