//! A job's way from its admission to its next wait or its end.

use super::record::{Ending, Sequel, State};
use super::{World, id_of, time};
use crate::lifecycle::notice;
use crate::model::{Admission, Allocation, Assignment, Event, Name, Occupant, Span, Stage, Time};
use crate::simulate::Millis;
use crate::simulate::goodput::Setback;
use crate::simulate::scenario::POD_SET;

/// When a pod joins, torchrun kills its workers this long after their SIGTERM.
const TORCHRUN_GRACE: Span = Span::seconds(30);

impl World<'_> {
    /// Moves a job on whose timer is due.
    pub(super) fn advance(&mut self, index: usize) {
        let record = &self.records[index];
        match record.state {
            State::Starting(ready) if self.now >= ready => self.run(index),
            State::Running if self.now - record.since >= record.time_to_finish() => self.finish(index),
            State::Starting(_) | State::Running => self.reach_limit(index),
            State::Saving { completes, then } => {
                if completes {
                    self.records[index].keep_unsaved(&mut self.books);
                }
                self.stop(index, then);
            }
            State::Stopping(Sequel::Resize) => {
                self.drop_leaving(index);
                self.restart(index, self.scenario.training.restart_time);
            }
            State::Stopping(then) => self.leave(index, then),
            State::Stalled => self.recover(index),
            State::Absent | State::Waiting => {}
        }
    }

    pub(super) fn admit(&mut self, index: usize, admission: &Admission) {
        self.enter(index, State::Starting(self.now));
        self.admitted.insert(index);
        let record = &mut self.records[index];
        (record.admitted_at, record.resized_at) = (self.now, self.now);
        record.nodes = pod_nodes(admission);
        // The first start's loading is part of a job's duration.
        let loading = if record.ran > 0 { self.scenario.training.restart_time } else { Span::zero() };
        self.restart(index, self.scenario.delays.start + loading);
    }

    pub(super) fn restart(&mut self, index: usize, delay: Span) {
        let ready = self.now + delay.num_milliseconds();
        self.enter(index, State::Starting(ready));
        self.plan_within_limit(index, ready);
    }

    fn run(&mut self, index: usize) {
        self.enter(index, State::Running);
        self.records[index].setback = None;
        self.bind_pods(index);
        self.plan_within_limit(index, self.now.saturating_add(self.records[index].time_to_finish()));
    }

    fn plan_within_limit(&mut self, index: usize, at: Millis) {
        let record = &self.records[index];
        let warned = record.limit.map(|limit| {
            let lead = notice::lead(self.notice(index), Span::milliseconds(limit.max(0)));
            record.admitted_at + limit - lead.num_milliseconds()
        });
        self.plan(index, warned.map_or(at, |warned| warned.clamp(self.now, at)));
    }

    fn notice(&self, index: usize) -> Span {
        let record = &self.records[index];
        record.pace.checkpoints.notice_in(record.route.max_notice)
    }

    fn finish(&mut self, index: usize) {
        self.enter(index, State::Stopping(Sequel::End));
        self.records[index].keep_unsaved(&mut self.books);
        self.conclude(index, Ending::Finished(self.now));
        self.stop(index, Sequel::End);
        self.drain(index, self.now);
    }

    fn reach_limit(&mut self, index: usize) {
        let record = &self.records[index];
        let limit = record.admitted_at + record.limit.unwrap_or(0);
        let then = if self.scenario.training.requeues_at_limit { Sequel::NextSlot } else { Sequel::End };
        self.interrupt(index, Setback::TimeLimit, time(limit), then);
        self.drain(index, limit.max(self.now));
        if then == Sequel::End {
            self.conclude(index, Ending::TimedOut(self.now));
        }
    }

    fn drain(&mut self, index: usize, stop_at: Millis) {
        if let Some(allocation) = self.scheduler.allocation(&id_of(index)) {
            let stage = Stage::Draining(time(stop_at));
            self.tell(Event::Holds(id_of(index), Allocation { stage, ..allocation }));
        }
    }

    /// The scheduler has set the end of its notice.
    pub(super) fn evict(&mut self, index: usize) {
        if let Some(Allocation { stage: Stage::Draining(stop_at), .. }) =
            self.scheduler.allocation(&id_of(index))
            && !self.records[index].is_leaving()
        {
            self.counts.preemptions += 1;
            self.interrupt(index, Setback::Preemption, stop_at, Sequel::Requeue);
        }
    }

    /// A gang that is already stopping or stalled gives the pods up as it starts again.
    pub(super) fn shrink(&mut self, index: usize) {
        self.counts.shrinks += 1;
        let allocation = self.scheduler.allocation(&id_of(index));
        if let Some(stop_at) = allocation.and_then(|it| it.leaving.iter().map(|pod| pod.until).min())
            && matches!(self.records[index].state, State::Starting(_) | State::Running)
        {
            self.interrupt(index, Setback::Preemption, stop_at, Sequel::Resize);
        }
    }

    /// A job that takes notice also saves on SIGTERM, if it is quick enough.
    pub(super) fn grow(&mut self, index: usize, admission: &Admission) {
        self.counts.growths += 1;
        self.records[index].grown_at.push(self.now);
        let grace = if self.notice(index).is_zero() { Span::zero() } else { TORCHRUN_GRACE };
        self.interrupt(index, Setback::Growth, time(self.now) + grace, Sequel::Resize);
        self.records[index].nodes = pod_nodes(admission);
    }

    /// Ends a run. The job saves if it can by `stop_at`.
    fn interrupt(&mut self, index: usize, setback: Setback, stop_at: Time, then: Sequel) {
        let (was, window) = (self.records[index].state, stop_at.timestamp_millis() - self.now);
        let save_time = self.records[index].pace.save_time;
        match was {
            State::Running if window > 0 => {
                self.set_back(index, setback, State::Saving { completes: save_time <= window, then });
                self.plan(index, self.now + save_time.min(window));
            }
            State::Saving { completes, .. } => {
                self.set_back(index, setback, State::Saving { completes, then })
            }
            _ => {
                self.set_back(index, setback, State::Stopping(then));
                self.stop(index, then);
            }
        }
    }

    pub(super) fn set_back(&mut self, index: usize, setback: Setback, state: State) {
        self.enter(index, state);
        let record = &mut self.records[index];
        record.setback = Some(setback);
        record.setbacks += 1;
        self.most_setbacks = self.most_setbacks.max((record.setbacks, index));
    }

    /// Tells its pods to stop. What it has not saved by now is lost.
    pub(super) fn stop(&mut self, index: usize, then: Sequel) {
        self.enter(index, State::Stopping(then));
        let record = &mut self.records[index];
        if let Some(setback) = record.setback {
            record.discard_unsaved(setback, &mut self.books);
        }
        self.plan(index, self.now + self.scenario.delays.stop.num_milliseconds());
    }

    pub(super) fn drop_leaving(&mut self, index: usize) {
        let Some(mut allocation) = self.scheduler.allocation(&id_of(index)) else { return };
        allocation.drop_leaving(POD_SET);
        self.hold(index, allocation);
    }

    /// Gives a job that does not run another placement.
    pub(super) fn hold(&mut self, index: usize, allocation: Allocation) {
        self.enter(index, State::Starting(self.now));
        self.remove_pods(index);
        let record = &mut self.records[index];
        (record.nodes, record.resized_at) = (pod_nodes(&allocation.admission), self.now);
        self.tell(Event::Holds(id_of(index), allocation));
    }

    pub(super) fn leave(&mut self, index: usize, then: Sequel) {
        let stopped_at = self.records[index].since;
        self.enter(index, State::Absent);
        self.remove_pods(index);
        self.admitted.remove(&index);
        let record = &mut self.records[index];
        record.nodes.clear();
        record.lost_nodes.clear();
        record.faults_in_a_row = 0;
        match then {
            Sequel::End => return self.tell(Event::WorkloadGone(id_of(index))),
            Sequel::NextSlot => {
                (record.queued_at, record.limit) = (self.now, self.scenario.time_limit(record.job))
            }
            Sequel::Requeue | Sequel::Resize => {
                record.limit = record.limit.map(|limit| (limit - (stopped_at - record.admitted_at)).max(0));
            }
        }
        self.tell(Event::Released(id_of(index)));
        self.submit(index);
    }

    fn bind_pods(&mut self, index: usize) {
        self.remove_pods(index);
        let Ok(pod_set) = self.gang(index) else { return };
        let pod = |(rank, node): (usize, &Name)| Occupant {
            uid: format!("{index}-{rank}").into(),
            node: node.clone(),
            requests: pod_set.shape.requests.clone(),
            host_ports: Vec::new(),
            member_of: Some((id_of(index), pod_set.name.clone())),
            identity: None,
            spare: None,
        };
        let pods: Vec<_> = self.records[index].nodes.iter().flatten().enumerate().map(pod).collect();
        pods.iter().for_each(|pod| self.tell(Event::Occupant(pod.clone())));
        self.records[index].pods = pods;
    }

    fn remove_pods(&mut self, index: usize) {
        for pod in std::mem::take(&mut self.records[index].pods) {
            self.tell(Event::OccupantGone(pod.uid));
        }
    }
}

fn pod_nodes(admission: &Admission) -> Vec<Option<Name>> {
    admission.assignments.iter().flat_map(Assignment::pod_nodes).collect()
}
