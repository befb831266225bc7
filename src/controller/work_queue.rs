//! Which key to reconcile next.
//!
//! A key has one batch of writes in flight at a time, and is not reconciled again until the watches
//! have delivered what that batch stored. Lanes keep status text from delaying admissions, and
//! within a lane namespaces take turns, so that one team's burst holds up no other.

use std::cmp::Reverse;
use std::collections::VecDeque;

use priority_queue::PriorityQueue;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::model::{LocalQueueId, Name, Span, Time, WorkloadId, after};

const FIRST_RETRY: Span = Span::milliseconds(50);
const LONGEST_RETRY: Span = Span::seconds(10);
/// A live watch that has not delivered a write after this long never will: its selector misses it.
pub const EXPECTATION_LIMIT: Span = Span::seconds(25);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// A job with its Workload, components and pods, by the job's UID.
    JobEntry(Name),
    ClusterQueue(Name),
    LocalQueue(LocalQueueId),
    Cohort(Name),
    Flavor(Name),
    Topology(Name),
    Check(Name),
    Node(Name),
    /// A MultiKueueCluster.
    Worker(Name),
    /// In the queue of a worker cluster: what that has of a Workload.
    Copy(WorkloadId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Jobs that hold quota or run.
    Running,
    /// Jobs that wait.
    Waiting,
    /// Queues, flavors and nodes.
    Setup,
}

impl Lane {
    const ALL: [Self; 3] = [Self::Running, Self::Waiting, Self::Setup];

    /// How many batches may be in flight. Under load, many a job starts before its wait is written.
    fn width(self, running_in_flight: usize) -> usize {
        match self {
            Self::Running => 32,
            Self::Waiting if running_in_flight > 0 => 1,
            Self::Waiting | Self::Setup => 4,
        }
    }
}

#[derive(Default)]
struct Line {
    turns: VecDeque<Name>,
    keys: FxHashMap<Name, VecDeque<Key>>,
    length: usize,
    /// The namespace of each batch in flight.
    writing: FxHashMap<Key, Name>,
}

impl Line {
    fn push(&mut self, namespace: Name, key: Key) {
        let keys = self.keys.entry(namespace.clone()).or_default();
        if keys.is_empty() {
            self.turns.push_back(namespace);
        }
        keys.push_back(key);
        self.length += 1;
    }

    /// With `only_idle`, from the next namespace that has no batch in flight.
    fn pop(&mut self, only_idle: bool) -> Option<Key> {
        let may_go = |namespace: &Name| !only_idle || !self.writing.values().any(|other| other == namespace);
        let namespace = self.turns.remove(self.turns.iter().position(may_go)?)?;
        let keys = self.keys.get_mut(&namespace)?;
        let key = keys.pop_front();
        self.length -= 1;
        if keys.is_empty() {
            self.keys.remove(&namespace);
        } else {
            self.turns.push_back(namespace);
        }
        key
    }
}

#[derive(Default)]
struct Entry {
    /// The lane and namespace in which it is to be looked at.
    due: Option<(Lane, Name)>,
    /// Its batch is in flight or not yet delivered.
    busy: bool,
    failures: u32,
}

/// A finished batch whose writes the watches have yet to deliver.
struct Expectation {
    key: Key,
    /// Each watch, and the version that it must reach.
    versions: Vec<(usize, u64)>,
    give_up_at: Time,
}

#[derive(Default)]
pub struct WorkQueue {
    entries: FxHashMap<Key, Entry>,
    lines: [Line; 3],
    expectations: Vec<Expectation>,
    timers: PriorityQueue<Key, Reverse<Time>, FxBuildHasher>,
}

impl WorkQueue {
    pub fn add(&mut self, key: Key, lane: Lane, namespace: Name) {
        let entry = self.entries.entry(key.clone()).or_default();
        if entry.due.as_ref().is_none_or(|(earlier, _)| lane < *earlier) {
            entry.due = Some((lane, namespace.clone()));
            if !entry.busy {
                self.lines[lane as usize].push(namespace, key);
            }
        }
    }

    /// The next key whose lane has room. Follow it with `start` or `rest`.
    pub fn next(&mut self) -> Option<(Key, Lane)> {
        for lane in Lane::ALL {
            let width = lane.width(self.lines[Lane::Running as usize].writing.len());
            let line = &mut self.lines[lane as usize];
            // One namespace whose pod webhook is slow can fill the lane, but not keep others out.
            let most = if lane == Lane::Running { 2 * width } else { width };
            while line.writing.len() < most
                && let Some(key) = line.pop(line.writing.len() >= width)
            {
                // A key that moved to a quicker lane leaves its old place behind.
                let entry = self.entries.get_mut(&key).filter(|entry| !entry.busy);
                if entry.and_then(|entry| entry.due.take_if(|(due_in, _)| *due_in == lane)).is_some() {
                    return Some((key, lane));
                }
            }
        }
        None
    }

    /// How many keys wait for their turn in a lane.
    pub fn line_length(&self, lane: Lane) -> usize {
        self.lines[lane as usize].length
    }

    pub fn start(&mut self, key: &Key, lane: Lane, namespace: &Name) {
        self.entries.entry(key.clone()).or_default().busy = true;
        self.lines[lane as usize].writing.insert(key.clone(), namespace.clone());
    }

    /// There was nothing to write.
    pub fn rest(&mut self, key: &Key) {
        if self.entries.get(key).is_some_and(|entry| entry.due.is_none()) {
            self.entries.remove(key);
        }
    }

    /// A batch has ended. One that failed is tried again after a pause that doubles.
    pub fn finish(&mut self, key: Key, lane: Lane, versions: Vec<(usize, u64)>, failed: bool, now: Time) {
        self.lines[lane as usize].writing.remove(&key);
        let entry = self.entries.entry(key.clone()).or_default();
        entry.failures = if failed { entry.failures.saturating_add(1) } else { 0 };
        if failed {
            let pause = (FIRST_RETRY * (1 << (entry.failures - 1).min(10))).min(LONGEST_RETRY);
            self.wake(key.clone(), after(now, pause));
        }
        self.expectations.push(Expectation { key, versions, give_up_at: after(now, EXPECTATION_LIMIT) });
    }

    /// Frees the keys whose writes have been delivered. Call it only while the watches are live.
    pub fn settle(&mut self, has_reached: impl Fn(usize, u64) -> bool, now: Time) {
        let delivered = |expectation: &mut Expectation| {
            now >= expectation.give_up_at
                || expectation.versions.iter().all(|(watch, version)| has_reached(*watch, *version))
        };
        for Expectation { key, .. } in self.expectations.extract_if(.., delivered) {
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            entry.busy = false;
            match &entry.due {
                Some((lane, namespace)) => self.lines[*lane as usize].push(namespace.clone(), key),
                None if entry.failures == 0 => drop(self.entries.remove(&key)),
                None => {}
            }
        }
    }

    /// The watches were down, which does not count against the time they have to deliver.
    pub fn extend_expectations(&mut self, now: Time) {
        self.expectations
            .iter_mut()
            .for_each(|expectation| expectation.give_up_at = after(now, EXPECTATION_LIMIT));
    }

    /// Keeps the earlier of this time and any that is set.
    pub fn wake(&mut self, key: Key, at: Time) {
        self.timers.push_increase(key, Reverse(at));
    }

    /// Whether its last batch is in flight, or the watches have yet to deliver it.
    pub fn is_busy(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.busy)
    }

    pub fn has_timer(&self, key: &Key) -> bool {
        self.timers.contains(key)
    }

    pub fn forget(&mut self, key: &Key) {
        self.timers.remove(key);
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Key> {
        self.timers.pop_if(|_, Reverse(at)| *at <= now).map(|(key, _)| key)
    }

    pub fn next_wake(&self) -> Option<Time> {
        let timer = self.timers.peek().map(|(_, Reverse(at))| *at);
        self.expectations.iter().map(|expectation| expectation.give_up_at).chain(timer).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time::UNIX_EPOCH;

    fn key(name: &str) -> Key {
        Key::JobEntry(name.into())
    }

    #[test]
    fn running_jobs_go_first_and_namespaces_take_turns() {
        let mut work_queue = WorkQueue::default();
        for (name, namespace) in [("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")] {
            work_queue.add(key(name), Lane::Waiting, namespace.into());
        }
        work_queue.add(key("a3"), Lane::Running, "a".into());
        let order: Vec<Key> = std::iter::from_fn(|| work_queue.next()).map(|(key, _)| key).collect();
        assert_eq!(order, ["a3", "a1", "b1", "a2"].map(key));
    }

    #[test]
    fn waiting_jobs_go_one_at_a_time_while_a_running_job_is_written() {
        let mut work_queue = WorkQueue::default();
        work_queue.start(&key("running"), Lane::Running, &"a".into());
        work_queue.start(&key("first"), Lane::Waiting, &"a".into());
        work_queue.add(key("second"), Lane::Waiting, "a".into());
        assert_eq!(work_queue.next(), None);
        work_queue.finish(key("running"), Lane::Running, Vec::new(), false, NOW);
        assert_eq!(work_queue.next(), Some((key("second"), Lane::Waiting)));
    }

    #[test]
    fn a_namespace_that_fills_the_running_lane_keeps_no_other_out() {
        let mut work_queue = WorkQueue::default();
        (0..32).for_each(|n| work_queue.start(&key(&n.to_string()), Lane::Running, &"slow".into()));
        work_queue.add(key("more"), Lane::Running, "slow".into());
        work_queue.add(key("other"), Lane::Running, "other".into());
        assert_eq!([work_queue.next(), work_queue.next()], [Some((key("other"), Lane::Running)), None]);
    }

    #[test]
    fn a_key_is_not_reconciled_until_its_write_has_been_observed() {
        let mut work_queue = WorkQueue::default();
        work_queue.start(&key("job"), Lane::Running, &"a".into());
        work_queue.add(key("job"), Lane::Running, "a".into());
        work_queue.finish(key("job"), Lane::Running, vec![(0, 7)], false, NOW);
        work_queue.settle(|_, version| version <= 6, NOW);
        assert_eq!(work_queue.next(), None);
        work_queue.settle(|_, version| version <= 7, NOW);
        assert_eq!(work_queue.next(), Some((key("job"), Lane::Running)));
    }
}
