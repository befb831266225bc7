//! Jobs that run after others: none starts too early, and none forgets an end that muster had time to see.

use serde_json::{Value, json};

use super::api_server::Change;
use super::checker::REACTION;
use super::edits::Edit;
use super::jobs::rank_of;
use super::objects::{OWNER_UID, Object};
use super::{Action, Actor, Situation, World};
use crate::api::names::{AFTER, AFTER_ANY, AFTER_FAILURE};
use crate::model::Time;

/// What the API server has shown of a job.
#[derive(Clone, Copy, Default)]
pub struct Shown {
    succeeded: Option<Time>,
    /// It has ended in any way, is being deleted, or has been stopped at its time limit.
    is_over: bool,
    gone: Option<Time>,
}

impl World {
    /// Half of the jobs wait for an earlier one of their team, which may be submitted later.
    pub(super) fn plan_chains(&mut self) {
        for job in 0..self.plans.len() {
            let can_chain = |other: &usize| {
                !self.plans[*other].is_gated() && self.plans[*other].team == self.plans[job].team
            };
            let earlier = Vec::from_iter((0..job).filter(can_chain).filter(|_| can_chain(&job)));
            if let Some(other) = self.random.choice(earlier).filter(|_| self.random.bool()) {
                let key = [AFTER, AFTER, AFTER_ANY, AFTER_FAILURE][self.random.usize(..4)];
                self.chains.insert(job, (key, self.plans[other].name.clone()));
            }
        }
    }

    pub(super) fn dependencies(&self, job: usize) -> Value {
        self.chains
            .get(&job)
            .map_or(json!({}), |(key, name)| json!({"metadata": {"annotations": {*key: name}}}))
    }

    /// What it asks of them, and the jobs that have, or have had, the name that it waits for.
    fn predecessors(&self, job: usize) -> Option<(&str, Vec<(usize, Shown)>)> {
        let (key, name) = self.chains.get(&job)?;
        let all = (0..self.plans.len()).filter(|other| self.plans[*other].name == *name);
        Some((*key, all.map(|other| (other, self.shown.get(&other).copied().unwrap_or_default())).collect()))
    }

    pub(super) fn follow_chains(&mut self, actor: Actor, Change { key, before, after, .. }: &Change) {
        let Some(object) = after.as_ref().or(before.as_ref()).filter(|_| !self.chains.is_empty()) else {
            return;
        };
        let now = self.api.now;
        if let Some((job, _)) = rank_of(object).filter(|_| key.0 == "Pod" && before.is_none()) {
            self.check_turn(job);
        } else if let Some(job) = self.job_with_uid(object.text(OWNER_UID)).filter(|_| key.0 == "Workload") {
            let is_active = |workload: &Value| workload["spec"]["active"] != false;
            let is_stopped = actor != Actor::Others
                && before.as_deref().is_some_and(is_active)
                && !is_active(object)
                && self.plans[job].time_limit.is_some();
            self.shown.entry(job).or_default().is_over |= is_stopped;
        } else if let Some(job) = self.job_with_uid(object.uid()) {
            let has_succeeded =
                object.phase() == "Succeeded" || object.holds("Succeeded") || object.holds("Complete");
            let has_failed = object.phase() == "Failed" || object.holds("Failed");
            let shown = self.shown.entry(job).or_default();
            let is_news = !shown.is_over && (has_succeeded || has_failed);
            shown.succeeded = shown.succeeded.or(has_succeeded.then_some(now));
            shown.gone = shown.gone.or((after.is_none() || object.is_terminating()).then_some(now));
            shown.is_over |= is_news || shown.gone.is_some();
            if is_news && self.mishap(2) {
                let slowest = if self.random.bool() { 300 } else { 400_000 };
                self.after(0..slowest, Action::Edit(job, Edit::DeleteJob));
            }
        }
    }

    fn check_turn(&mut self, job: usize) {
        let Some((key, all)) = self.predecessors(job) else { return };
        let allows = |(_, shown): &(usize, Shown)| match key {
            AFTER => shown.succeeded.is_some(),
            AFTER_ANY => shown.is_over,
            // A success that is deleted at once may never be seen.
            _ => shown.is_over && (shown.succeeded.is_none() || shown.gone.is_some()),
        };
        if all.iter().any(allows) {
            self.met.insert(Situation::ChainGoesOn);
        } else {
            self.checker.breaks(format!("{} starts before its turn in a chain", self.plans[job].name));
        }
    }

    /// Whether all that it waits for has come to rest, in no way that muster was bound to act on.
    pub(super) fn waits_in_vain(&self, job: usize) -> bool {
        let Some((key, all)) = self.predecessors(job).filter(|_| self.pods_of(job).is_empty()) else {
            return false;
        };
        let binds = |&(other, Shown { succeeded, is_over, gone }): &(usize, Shown)| {
            let is_met = match key {
                AFTER => succeeded.is_some(),
                AFTER_ANY => is_over,
                _ => is_over && succeeded.is_none(),
            };
            let since = [job, other]
                .into_iter()
                .filter_map(|it| self.checker.jobs[it].submitted)
                .chain(succeeded)
                .max();
            // A job that is replaced before it has stopped leaves the chain to its successor.
            let next = all.iter().find(|it| it.0 > other).and_then(|it| self.checker.jobs[it.0].submitted);
            let is_replaced =
                succeeded.is_none() && gone.zip(next).is_some_and(|(gone, next)| next - gone < REACTION);
            is_met && !is_replaced && gone.zip(since).is_none_or(|(gone, since)| gone - since > REACTION)
        };
        let rests = |&(other, shown): &(usize, Shown)| shown.is_over || self.waits_in_vain(other);
        let is_told = self.workload_of(job).is_some_and(|it| {
            let conditions = it.items("/status/conditions");
            conditions.iter().any(|it| it["reason"] == "Dependency" || it.text("/message").contains("chain"))
        });
        is_told && all.iter().all(rests) && !all.iter().any(binds)
    }
}
