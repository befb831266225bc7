//! When and where a gang can start at the latest, if every workload runs to its time limit.

use std::sync::Arc;

use super::Scheduler;
use super::choice::Choice;
use super::offer::Plan;
use super::placement::{GangSlots, Placer};
use super::reservations::Reservation;
use super::table::{JobId, OwnerId};
use super::trial::{Ledgers, Trial};
use super::view::{Stay, Tense, View};
use crate::model::Time;

const PLANNING: View = View::new(Tense::Later, Stay::Planning);
const ON_EMPTY_NODES: View = View::new(Tense::Empty, Stay::Planning);
/// To better a reservation, this many of the workloads that end first are tried, and those on its own nodes.
const MOST_TRIED_ELSEWHERE: usize = 256;

pub struct Forecast {
    pub plan: Plan,
    pub start: Option<Time>,
}

impl Scheduler {
    /// The earliest plan that leaves other reservations alone, if it starts before `to_beat`.
    pub(super) fn forecast(
        &mut self,
        job: JobId,
        queue: OwnerId,
        to_beat: Option<&Reservation>,
    ) -> Option<Forecast> {
        let home = to_beat.map(|old| &old.plan);
        let mut to_beat = to_beat.map(|old| old.start.unwrap_or(Time::MAX_UTC));
        let gang = self.smallest_gang(&self.jobs[job].gang.clone());
        let mut best = None;
        for choice in &self.route(queue, &gang).choices {
            if let Some((plan, start)) = self.forecast_for(job, queue, choice, to_beat, home) {
                to_beat = Some(start);
                best = Some(Forecast { plan, start: Some(start).filter(|start| *start < Time::MAX_UTC) });
            }
        }
        best
    }

    fn forecast_for(
        &mut self,
        job: JobId,
        queue: OwnerId,
        choice: &Arc<Choice>,
        to_beat: Option<Time>,
        home: Option<&Plan>,
    ) -> Option<(Plan, Time)> {
        let in_time = |time: &Time| to_beat.is_none_or(|to_beat| *time < to_beat);
        // A reservation lets its holder pass what others withhold, so none is made on that.
        let takes_withheld = home.is_none() && self.ledger.is_withheld(queue, &choice.charge);
        if takes_withheld || !self.could_ever_fit(queue, choice) {
            return None;
        }
        let quota_at = self.quota_free_at(queue, choice).filter(in_time)?;
        let (slots, room_at) = self.room_free_at(job, queue, choice, &in_time, home)?;
        let plan = Plan { queue, choice: choice.clone(), slots };
        let start = self.leavers_gone_at(&plan).max(quota_at).max(room_at);
        in_time(&start).then_some((plan, start))
    }

    fn quota_free_at(&mut self, queue: OwnerId, choice: &Choice) -> Option<Time> {
        if self.ledger.shortage(queue, &choice.charge, &PLANNING).is_none() {
            return Some(self.now);
        }
        let mut ends = self.ends_in_tree(queue);
        ends.sort_unstable();
        let mut trial = self.trial();
        let enough = ends.into_iter().find(|&(_, job)| {
            trial.lift(job, Ledgers::QUOTA);
            trial.ledger.shortage(queue, &choice.charge, &PLANNING).is_none()
        });
        enough.map(|(end, _)| end)
    }

    fn room_free_at(
        &mut self,
        job: JobId,
        queue: OwnerId,
        choice: &Choice,
        in_time: &dyn Fn(&Time) -> bool,
        home: Option<&Plan>,
    ) -> Option<(GangSlots, Time)> {
        if let Some(slots) = self.find_slots(job, queue, choice, PLANNING) {
            return Some((slots, self.now));
        }
        self.find_slots(job, queue, choice, ON_EMPTY_NODES)?;
        let most = if home.is_some() { MOST_TRIED_ELSEWHERE } else { usize::MAX };
        let mut ends: Vec<_> = self.holders.by_end.iter().copied().take(most).collect();
        ends.extend(home.into_iter().flat_map(|plan| self.ends_on(plan)));
        ends.sort();
        ends.dedup();
        let mut ends = ends.into_iter().take_while(|next| in_time(&next.0)).peekable();
        let mut trial = self.trial();
        trial.watch(&choice.parts, PLANNING);
        // Under a topology, many placements may fail though there are slots. They are spaced out.
        let (mut failures, mut to_skip, mut changed) = (0, 0, false);
        while let Some((end, ending)) = ends.next() {
            if trial.is_in_the_way(ending, choice) {
                trial.lift(ending, Ledgers::ROOM);
                changed = true;
            }
            let next = ends.peek();
            let last_known = next.is_none_or(|next| next.0 == Time::MAX_UTC && end < next.0);
            if !changed || !trial.may_have_room() {
                continue;
            }
            if to_skip > 0 && !last_known {
                to_skip -= 1;
            } else if let Some(slots) = trial.find_slots(job, queue, choice, PLANNING) {
                return Some((slots, end));
            } else {
                (failures, changed) = (failures + 1, false);
                to_skip = (1usize << (failures / 4).min(16)) - 1;
            }
        }
        None
    }

    /// Whether a running workload is on a node that the gang could use if it were empty.
    fn is_in_the_way(&self, job: JobId, choice: &Choice) -> bool {
        let placer = Placer::new(&self.room, &self.pools, &[], ON_EMPTY_NODES);
        let usable =
            |&node: &_| choice.parts.iter().any(|part| placer.capacity_alone(&part.demand, node) > 0);
        self.jobs[job]
            .held
            .iter()
            .flat_map(|held| &self.room.workload_usages[held.usage_id].nodes)
            .any(usable)
    }

    /// *Later* leaves draining workloads out, but they take time to go.
    fn leavers_gone_at(&self, plan: &Plan) -> Time {
        let set_usages =
            plan.slots.iter().flatten().flat_map(|slot| &self.room.node_infos[slot.0].set_usages);
        let leavers = self.holders.leaving.iter().filter_map(|&job| self.jobs[job].held.as_ref());
        let in_tree = leavers.filter(|held| self.ledger[held.queue].root == self.ledger[plan.queue].root);
        let outlooks = set_usages.map(|set_usage| set_usage.outlook).chain(in_tree.map(|held| held.outlook));
        outlooks.filter(|outlook| outlook.leaving).map(|outlook| outlook.until).fold(self.now, Time::max)
    }

    fn ends_in_tree(&self, queue: OwnerId) -> Vec<(Time, JobId)> {
        let queues = self.ledger.queues_under(self.ledger[queue].root);
        let jobs = queues.into_iter().flat_map(|queue| self.queues[queue].held_jobs());
        jobs.filter_map(|job| Some((self.end_of(job)?, job))).collect()
    }

    fn ends_on(&self, plan: &Plan) -> Vec<(Time, JobId)> {
        let set_usages =
            plan.slots.iter().flatten().flat_map(|slot| &self.room.node_infos[slot.0].set_usages);
        let jobs = set_usages
            .filter_map(|set_usage| self.jobs.find(self.room.workload_usages.key(set_usage.usage_id()?)));
        let mut ends: Vec<_> = jobs.filter_map(|job| Some((self.end_of(job)?, job))).collect();
        ends.sort_unstable();
        ends.dedup();
        ends
    }

    fn end_of(&self, job: JobId) -> Option<Time> {
        self.jobs[job].held.as_ref().filter(|held| !held.outlook.leaving).map(|held| held.outlook.until)
    }

    /// The quota, and perhaps the nodes, of a plan as they will be at `time`.
    pub(super) fn trial_at(&mut self, plan: &Plan, time: Time, with_room: bool) -> Trial<'_> {
        let in_tree = self.ends_in_tree(plan.queue);
        let on_nodes = if with_room { self.ends_on(plan) } else { Vec::new() };
        let mut trial = self.trial();
        for (ends, ledgers) in [(in_tree, Ledgers::QUOTA), (on_nodes, Ledgers::ROOM)] {
            ends.into_iter().filter(|(end, _)| *end <= time).for_each(|(_, job)| trial.lift(job, ledgers));
        }
        trial
    }

    /// Whether the gang will fit where and when it has reserved.
    pub(super) fn still_stands(&mut self, Reservation { seniority, plan, start }: &Reservation) -> bool {
        let view =
            View { own: Some(*seniority), as_reserved: true, ..View::new(Tense::Later, View::FOR_EVER) };
        self.trial_at(plan, start.unwrap_or(Time::MAX_UTC), true).holds(plan, view)
    }
}
