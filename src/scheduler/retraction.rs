//! Takes back decisions that the same pass overturns, before the caller hears of them.
//!
//! One decision can give another workload the right to undo it: an admission makes a queue a borrower,
//! and a nomination can be taken by someone who could not have evicted its victims. Nothing is started only
//! to be stopped, and nobody is evicted for a preemptor that has already lost what they free.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use super::pass::Timer;
use super::table::{JobId, OwnerId};
use crate::model::{Decision, Eviction, Span, Stage, Time, after};

/// A workload whose plans have been overturned this often tries no others for the time being.
const MOST_SETBACKS: usize = 4;
/// Rights shift with every admission, but each new try costs several searches.
const SETBACKS_LAST: Span = Span::minutes(5);

/// What the present pass has decided.
#[derive(Default)]
pub struct Unsent {
    pub admitted: BTreeSet<JobId>,
    /// By the workload that has the nomination.
    pub evictions: BTreeMap<JobId, Vec<UnsentEviction>>,
}

pub struct UnsentEviction {
    pub victim: JobId,
    /// The workload that chose the victim.
    pub by: JobId,
    pub stage_before: Stage,
}

/// The victims that are no use to a workload, because others would take what they free.
pub struct Setbacks {
    pub until: Time,
    victims: BTreeSet<JobId>,
    takers: Vec<JobId>,
}

impl Setbacks {
    pub fn rules_out(&self, victim: JobId) -> bool {
        self.takers.len() >= MOST_SETBACKS || self.victims.contains(&victim)
    }
}

impl Scheduler {
    /// Returns whether its admission was still unsent. If so, it waits again as if it had had none.
    pub(super) fn retract_admission(&mut self, job: JobId) -> bool {
        if !self.unsent.admitted.remove(&job) {
            return false;
        }
        let id = self.jobs.key(job);
        self.decisions
            .retain(|decision| !matches!(decision, Decision::Admit { workload, .. } if workload == id));
        self.requeue(job);
        true
    }

    /// Lets the victims stay whose evictions for this workload are still unsent.
    pub(super) fn retract_evictions(&mut self, job: JobId) {
        for UnsentEviction { victim, stage_before, .. } in
            self.unsent.evictions.remove(&job).unwrap_or_default()
        {
            let id = self.jobs.key(victim);
            self.decisions
                .retain(|decision| !matches!(decision, Decision::Evict { workload, .. } if workload == id));
            self.revise(victim, |job| {
                job.strikes = job.strikes.saturating_sub(1);
                job.held.iter_mut().for_each(|held| held.holding.stage = stage_before);
            });
            self.due.taken.extend(self.jobs[victim].held.as_ref().map(|held| held.queue));
        }
    }

    /// If `taker` would take a nomination of another queue whose evictions are unsent, undoes that nomination
    /// and returns true. Both then plan again.
    pub(super) fn overturn(&mut self, loser: JobId, taker: JobId, queue: OwnerId) -> bool {
        if self.nominations.get(&loser).is_none_or(|nomination| nomination.plan.queue == queue) {
            return false;
        }
        let Some(evictions) = self.unsent.evictions.get(&loser) else { return false };
        let until = after(self.now, SETBACKS_LAST);
        self.timers.insert((until, Timer::Setbacks));
        for by in BTreeSet::from_iter(evictions.iter().map(|eviction| eviction.by)) {
            let setbacks = self.setbacks.entry(by).or_insert(Setbacks {
                until,
                victims: BTreeSet::new(),
                takers: Vec::new(),
            });
            setbacks.victims.extend(evictions.iter().filter(|one| one.by == by).map(|one| one.victim));
            setbacks.takers.push(taker);
        }
        self.retract_evictions(loser);
        self.drop_nomination(loser);
        true
    }

    /// Within a queue the quota goes where it was meant to, so the victims make room for the heir.
    pub(super) fn pass_on_evictions(&mut self, loser: JobId, heir: JobId) {
        let Some(evictions) = self.unsent.evictions.remove(&loser) else { return };
        self.unsent.evictions.entry(heir).or_default().extend(evictions);
        for decision in &mut self.decisions {
            if let Decision::Evict { why: Eviction::Preempted { by, .. }, .. } = decision
                && by == self.jobs.key(loser)
            {
                by.clone_from(self.jobs.key(heir));
            }
        }
    }

    /// Call it when a workload has stopped waiting, asks for something else, or is gone.
    pub(super) fn forget_setbacks_around(&mut self, job: JobId) {
        self.forget_setbacks(|loser, setbacks| {
            loser == job || setbacks.takers.contains(&job) || setbacks.victims.contains(&job)
        });
    }

    pub(super) fn forget_setbacks(&mut self, is_over: impl Fn(JobId, &Setbacks) -> bool) {
        let over: Vec<_> = self.setbacks.extract_if(.., |job, setbacks| is_over(*job, setbacks)).collect();
        for (job, _) in over {
            self.jobs.get(job).and_then(|job| job.class).into_iter().for_each(|class| self.wake(class));
        }
    }
}
