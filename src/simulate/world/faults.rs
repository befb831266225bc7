//! Nodes that fail and programs that crash.
//!
//! When and where they strike follows from the seed alone, so two policies meet the same faults.

use super::record::{Sequel, State};
use super::{World, id_of};
use crate::lifecycle::request::{STEADY_RUN, fault_pause, retry_pause};
use crate::model::{Event, Name, Node, Span};
use crate::simulate::Millis;
use crate::simulate::goodput::Setback;

/// Kubernetes taints a node that has been silent for this long.
const DETECTION: Span = Span::seconds(50);

/// A Poisson process on each node.
pub(super) struct Strikes {
    random: fastrand::Rng,
    mean_gap: Option<f64>,
    pub next: Option<Millis>,
}

impl Strikes {
    pub fn new(seed: u64, mtbf: Option<Span>, nodes: usize, now: Millis) -> Self {
        let mean_gap = mtbf.map(|mtbf| mtbf.num_milliseconds() as f64 / nodes as f64);
        let mut strikes = Self { random: fastrand::Rng::with_seed(seed), mean_gap, next: None };
        strikes.draw_after(now);
        strikes
    }

    fn draw_after(&mut self, last: Millis) {
        let gap = self.mean_gap.map(|mean| -mean * (1.0 - self.random.f64()).ln());
        self.next = gap.map(|gap| last.saturating_add((gap as Millis).max(1)));
    }

    /// The node that is struck now, and where among its GPUs, from 0 to 1. Earlier strikes met no job.
    fn take(&mut self, now: Millis, nodes: usize) -> Option<(usize, f64)> {
        loop {
            let at = self.next.filter(|at| *at <= now)?;
            let strike = (self.random.usize(..nodes), self.random.f64());
            self.draw_after(at);
            if at == now {
                return Some(strike);
            }
        }
    }
}

impl World<'_> {
    pub(super) fn strike(&mut self) {
        let nodes = &self.scenario.nodes;
        while let Some(&(at, node)) = self.repairs.front()
            && at <= self.now
        {
            self.repairs.pop_front();
            self.tell(Event::Node(nodes[node].clone()));
        }
        if let Some((node, _)) = self.node_failures.take(self.now, nodes.len())
            && self.repairs.iter().all(|repair| repair.1 != node)
        {
            self.counts.node_failures += 1;
            self.repairs.push_back((self.now + self.scenario.faults.repair_time.num_milliseconds(), node));
            self.tell(Event::Node(Node { open: false, ..nodes[node].clone() }));
            self.jobs_on(&nodes[node].name)
                .into_iter()
                .for_each(|index| self.lose_node(index, &nodes[node].name));
        }
        if let Some((node, place)) = self.crashes.take(self.now, nodes.len()) {
            let mut gpus = place * nodes[node].allocatable.gpus().millis() as f64 / 1000.0;
            let struck = self.jobs_on(&nodes[node].name).into_iter().find(|&index| {
                gpus -= self.records[index].gpus_each();
                gpus < 0.0
            });
            if let Some(index) = struck.filter(|&index| self.records[index].state == State::Running) {
                self.crash(index);
            }
        }
    }

    /// A job for each pod there.
    fn jobs_on(&self, node: &Name) -> Vec<usize> {
        let pods = |&index: &usize| {
            self.records[index].nodes.iter().flatten().filter(|it| *it == node).map(move |_| index)
        };
        self.admitted.iter().flat_map(pods).collect()
    }

    /// The gang keeps its room through the pause.
    fn crash(&mut self, index: usize) {
        self.counts.crashes += 1;
        self.suffer(index);
        let backoff = retry_pause(self.records[index].faults_in_a_row);
        let pause = self.scenario.faults.retry_pause.unwrap_or(backoff);
        self.restart_after(index, pause.max(self.scenario.delays.stop));
    }

    fn lose_node(&mut self, index: usize, node: &Name) {
        let record = &mut self.records[index];
        match record.state {
            State::Saving { then, .. } if then != Sequel::Resize => {
                record.discard_unsaved(Setback::Fault, &mut self.books);
                self.stop(index, then);
            }
            State::Stopping(then) if then != Sequel::Resize => {}
            _ => {
                record.lost_nodes.push(node.clone());
                self.suffer(index);
                let delay = DETECTION + self.scenario.faults.lost_node_delay;
                self.plan(index, self.now + delay.num_milliseconds());
            }
        }
    }

    fn suffer(&mut self, index: usize) {
        let record = &mut self.records[index];
        let was_steady =
            record.state == State::Running && self.now - record.since >= STEADY_RUN.num_milliseconds();
        record.faults_in_a_row = if was_steady { 1 } else { record.faults_in_a_row + 1 };
        record.restarted_at = Some(self.now);
        self.set_back(index, Setback::Fault, State::Stalled);
        self.records[index].discard_unsaved(Setback::Fault, &mut self.books);
        self.describe(index);
    }

    /// It moves if there is room, else shrinks if it can, and else waits again.
    pub(super) fn recover(&mut self, index: usize) {
        self.drop_leaving(index);
        let (id, lost) = (id_of(index), std::mem::take(&mut self.records[index].lost_nodes));
        let has_moved = self.scheduler.replace(&id, &[], &lost, super::time(self.now)).is_ok();
        let Some(mut allocation) = self.scheduler.allocation(&id) else { return };
        if !has_moved {
            let mut survivors = self.records[index].nodes.clone();
            survivors.retain(|node| node.as_ref().is_none_or(|node| !lost.contains(node)));
            if self.elastic_range(index).is_none_or(|(least, _)| survivors.len() < least as usize) {
                return self.leave(index, Sequel::Requeue);
            }
            self.counts.shrinks += 1;
            allocation.admission.assignments.iter_mut().for_each(|it| it.set_pods(&survivors));
        }
        self.hold(index, allocation);
        self.restart_after(index, fault_pause(self.records[index].faults_in_a_row));
    }

    fn restart_after(&mut self, index: usize, pause: Span) {
        self.restart(index, pause + self.scenario.delays.start + self.scenario.training.restart_time);
    }
}
