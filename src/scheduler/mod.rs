//! The scheduler: events in, decisions out. It is synchronous and deterministic, and reads no clock.
//!
//! It keeps two ledgers, of quota and of room on nodes, and charges both in the step that decides.
//! Look-alike waiting workloads form a class. A class that does not fit is parked, and is not
//! tried again until one of its wake conditions holds.
//!
//! Each module imports only those that come before it here:
//!
//! 1. `base`: indexes, amounts, and what counts as free.
//! 2. `quota`, `nodes`, `placement`: the two ledgers, and the search for slots.
//! 3. `config`, `flavors`, `workloads`: what is configured, how a workload can start, and what it holds.
//! 4. `cache`: owns all of the above and keeps it in step, with the nominations and reservations.
//! 5. `explain`, `decisions`, `queue`: why a workload waits, what a pass has decided, and who waits for what.
//! 6. `preemption`, `resize`, `backfill`, `repair`, `scale_up`, `offer`: searches over those parts.
//! 7. This module, `pass`, `limits`, `resizing` and `reports`: `Scheduler`, which joins the parts.

mod backfill;
mod base;
mod cache;
mod config;
mod decisions;
mod explain;
mod flavors;
mod limits;
mod nodes;
mod offer;
mod pass;
mod placement;
mod preemption;
mod queue;
mod quota;
mod repair;
mod reports;
mod resize;
mod resizing;
mod scale_up;
#[cfg(test)]
mod tests;
mod workloads;

use self::base::{WorkloadKey, sorted};
use self::cache::{Cache, Payer};
use self::decisions::Decisions;
use self::explain::Explainer;
use self::preemption::{Backoff, History};
use self::queue::Queues;
pub use self::reports::Changed;
use crate::model::{
    Admission, Allocation, Blocker, Cause, Event, Kept, Labels, LocalQueue, Name, PodSetSlots, Resources,
    ScaleUp, Settings, Stage, Time, Workload, WorkloadId,
};

#[derive(Default)]
pub struct Scheduler {
    cache: Cache,
    queues: Queues,
    history: History,
    explainer: Explainer,
    decisions: Decisions,
    /// How many more workloads may be admitted, if that is limited.
    admissions_left: Option<u32>,
}

impl Scheduler {
    pub fn new(settings: Settings) -> Self {
        Self { cache: Cache::new(settings), ..Self::default() }
    }

    /// Leaves out the `Decision::Wait`s of workloads in line, and the figures that reports take from them. It decides
    /// the same, and `blocker` still answers.
    pub fn without_notices(mut self) -> Self {
        self.queues.silence();
        self
    }

    /// Updates the ledgers. Whatever follows from the event is decided by the next `pass`.
    pub fn apply(&mut self, event: Event, now: Time) {
        self.cache.set_time(now);
        match event {
            Event::Workload(workload) => self.set_workload(workload),
            Event::Holds(id, allocation) => {
                self.find(&id).map_or((), |key| self.set_allocation(key, allocation))
            }
            Event::Released(id) => self.find(&id).map_or((), |key| self.requeue(key)),
            Event::WorkloadGone(id) => self.find(&id).map_or((), |key| self.remove_workload(key)),
            Event::ClusterQueue(queue) => self.set_cluster_queue(queue),
            Event::LocalQueue(local) => self.set_local_queue(local),
            other => self.cache.apply(other),
        }
        if self.cache.due().nodes {
            self.explainer.forget();
        }
    }

    /// Whether another pass would do more, with no new event and at the same time.
    pub fn is_busy(&self) -> bool {
        !self.is_paused() && (self.cache.is_busy() || self.queues.is_busy())
    }

    /// Once so many have been admitted, nothing is admitted, preempted or reserved until the next call.
    pub fn limit_admissions(&mut self, most: u32) {
        self.admissions_left = Some(most);
    }

    fn is_paused(&self) -> bool {
        self.admissions_left == Some(0)
    }

    /// When a pass is next needed even if no event comes.
    pub fn next_wake(&self) -> Option<Time> {
        self.cache.next_overdue().map(|(at, _)| at).into_iter().chain(self.queues.next_timer()).min()
    }

    /// Tries everything that is parked again, and forgets what nothing refers to any more.
    pub fn sweep(&mut self) {
        self.refresh();
        self.cache.forget_unused_terms();
        self.refresh();
        self.wake_everything();
        self.cache
            .forget_unused(self.queues.classes().iter().map(|(_, alike, _)| (alike.local, &alike.pod_sets)));
        self.queues.forget_unused_usage(self.cache.config());
        self.explainer.forget();
    }

    /// Moves a workload to a new placement with the same flavors and quota, and charges that.
    ///
    /// Its own pods take no room in the search. `kept` slots stay, and as many others as can.
    pub fn replace(
        &mut self,
        id: &WorkloadId,
        kept: &[Kept],
        shun: &[Name],
        now: Time,
    ) -> Result<Admission, Blocker> {
        self.cache.set_time(now);
        self.refresh();
        let key = self.find(id).ok_or_else(repair::holds_nothing)?;
        let allocation = repair::place_again(&mut self.cache, key, kept, shun)?;
        self.set_allocation(key, allocation.clone());
        Ok(allocation.admission)
    }

    pub fn allocation(&self, id: &WorkloadId) -> Option<Allocation> {
        Some(self.cache[self.find(id)?].held.as_ref()?.allocation.clone())
    }

    /// What a workload waits for. `None` if it does not wait, or the next pass will start it.
    pub fn blocker(&mut self, id: &WorkloadId) -> Option<Blocker> {
        if let Some(scale_up) = self.scale_up(id) {
            return Some(Blocker::ScalingUp(Box::new(scale_up)));
        }
        let (key, cache) = (self.find(id)?, &mut self.cache);
        let open_to = cache.config().locals()[cache[key].local].open_to;
        let has_turn =
            open_to.and_then(|queue| self.queues.first_in(cache, queue)).is_none_or(|it| it == key);
        match cache[key].held.as_ref().map(|held| held.allocation.stage) {
            Some(Stage::Placing) => repair::place_again(cache, key, &[], &[]).err(),
            Some(_) => None,
            None => self.explainer.explain(cache, key, has_turn).or_else(|| {
                self.is_paused().then(|| Blocker::Outside {
                    cause: Cause::JobAhead,
                    message: "Jobs are admitted one at a time, and the pods of another are not all ready."
                        .into(),
                    advice: "Wait for that job to start, or to run out of time.".into(),
                })
            }),
        }
    }

    /// The workloads that hold quota and wait for room.
    pub fn placing(&self) -> impl Iterator<Item = WorkloadId> {
        self.cache.holders().placing.iter().map(|turn| self.cache.workloads().key(turn.workload).clone())
    }

    /// How far a workload has come that holds quota and waits for an autoscaler.
    pub fn scale_up(&mut self, id: &WorkloadId) -> Option<ScaleUp> {
        self.refresh();
        let key = self.find(id)?;
        let choice = scale_up::choice_of(&mut self.cache, key)?;
        Some(scale_up::progress(&self.cache, key, &choice))
    }

    /// Why a workload could not start even if nothing else ran and no queue or node were held.
    pub fn never(&mut self, workload: &Workload) -> Option<Blocker> {
        self.refresh();
        self.explainer.never(&mut self.cache, workload)
    }

    /// The slots that it has now. No other record of them may be kept.
    pub fn slots(&self, id: &WorkloadId) -> Vec<PodSetSlots> {
        self.find(id).map(|key| self.cache.slots_of(key)).unwrap_or_default()
    }

    /// The nodes of its placement that are gone, or cannot take the pods that have yet to come.
    pub fn broken_nodes(&self, id: &WorkloadId) -> Vec<Name> {
        let Some(key) = self.find(id) else { return Vec::new() };
        let nodes = self.cache.nodes_of(key);
        let broken = nodes.iter().filter(|&&node| self.cache.is_broken(key, node));
        sorted(broken.map(|&node| self.cache.nodes().key(node).clone()))
    }

    pub fn labels_of(&self, node: &Name) -> Option<&Labels> {
        let nodes = self.cache.nodes();
        Some(&nodes[nodes.find(node)?].spec.as_ref()?.labels)
    }

    /// Returns the first difference between the ledgers and a count from scratch.
    pub fn audit(&self) -> Result<(), String> {
        self.cache.audit().and_then(|()| self.queues.audit(&self.cache))
    }

    fn find(&self, id: &WorkloadId) -> Option<WorkloadKey> {
        self.cache.workloads().find(id)
    }

    /// Brings everything that is derived from the configuration and the nodes' labels up to date.
    fn refresh(&mut self) {
        for (key, marks) in self.cache.refresh_nodes() {
            // Somebody else's new term must not cost it a nomination or a reservation.
            if self.cache.mark_promise(key, &marks).is_none() {
                self.give_up_promises(key);
            }
            self.cache.mark_workload(key, &marks);
            self.reclassify(key);
        }
        if self.cache.config().is_stale() {
            self.cache.rebuild_quota().into_iter().for_each(|key| self.reclassify(key));
            self.queues.line_up_again(&self.cache);
            self.history.forget_trees(..).into_iter().for_each(|key| self.reclassify(key));
            self.history.end_backoffs(&mut self.queues, |_, _| true);
            self.wake_everything();
            self.queues.schedule_sampling(&self.cache);
            self.doubt_all_limits();
        }
    }

    fn wake_everything(&mut self) {
        self.queues.wake_everything(self.cache.config());
        self.cache.review_everything();
    }

    fn set_local_queue(&mut self, mut local: LocalQueue) {
        let (id, consumed, locals) = (local.id.clone(), local.consumed.take(), self.cache.config().locals());
        let is_new = locals.find(&id).is_none_or(|id| locals[id].spec.is_none());
        let account = std::mem::take(&mut local.account);
        self.cache.apply(Event::LocalQueue(local));
        if let Some(id) = self.cache.config().locals().find(&id).filter(|_| is_new) {
            *self.cache.account_mut(Payer::Local(id)) = account;
            self.queues.restore_usage(id, consumed.unwrap_or((Resources::default(), self.cache.now())));
        }
    }

    fn set_workload(&mut self, workload: Workload) {
        let id = workload.id.clone();
        let spec = self.cache.spec_of(workload);
        let key = spec.turn.workload;
        match self.cache.workloads().get(key) {
            Some(old) if old.spec == spec => return,
            Some(old) if old.held.is_some() => return self.cache.set_spec(key, spec),
            Some(old) => {
                let keeps_promises = (&old.pod_sets, old.local, old.preemptible, &old.obstacle)
                    == (&spec.pod_sets, spec.local, spec.preemptible, &spec.obstacle)
                    && old.user == spec.user
                    && old.priority() <= spec.priority();
                self.withdraw(key, keeps_promises);
                self.cache.set_spec(key, spec);
            }
            None => self.cache.add_workload(&id, spec),
        }
        self.enqueue(key);
    }

    fn set_allocation(&mut self, key: WorkloadKey, allocation: Allocation) {
        match self.cache[key].held.as_ref().map(|held| &held.allocation) {
            Some(old) if *old == allocation => return,
            Some(old) if old.admission == allocation.admission => {
                self.cache.revise_allocation(key, |old| *old = allocation)
            }
            _ => {
                self.withdraw(key, false);
                self.cache.hold(key, allocation);
            }
        }
        self.cache.due().drains |= self.cache[key].drain(self.cache.config()).is_some();
    }

    fn requeue(&mut self, key: WorkloadKey) {
        if self.cache[key].held.is_some() {
            self.cache.release(key);
            self.queues.forget_told(key);
            self.enqueue(key);
        }
    }

    fn remove_workload(&mut self, key: WorkloadKey) {
        self.withdraw(key, false);
        let owner = self.cache[key].held.as_ref().and_then(|held| self.cache.ledger().get(held.queue));
        if let Some(root) = owner.map(|owner| owner.root) {
            self.history.forget_trees(root..=root).into_iter().for_each(|key| self.reclassify(key));
        }
        self.history.forget(key);
        self.cache.remove_workload(key);
    }

    fn enqueue(&mut self, key: WorkloadKey) {
        self.queues.enqueue(&self.cache, key, self.history.stays_in_queue(key));
    }

    /// Takes a workload out of its line, if it is in one, because it starts, has changed or is gone.
    fn withdraw(&mut self, key: WorkloadKey, keeps_promises: bool) {
        let involved = |it: &Backoff| it.takers.contains(&key) || it.victims.contains(&key);
        self.history.end_backoffs(&mut self.queues, |loser, backoff| loser == key || involved(backoff));
        if !keeps_promises {
            self.give_up_promises(key);
            self.queues.forget_told(key);
        }
        self.queues.dequeue(&self.cache[key]);
    }

    fn give_up_promises(&mut self, key: WorkloadKey) {
        if self.cache.drop_promise(key) {
            self.reclassify(key);
        }
    }

    /// Moves a waiting workload to the class that it now belongs in.
    fn reclassify(&mut self, key: WorkloadKey) {
        if self.queues.dequeue(&self.cache[key]) {
            self.enqueue(key);
        }
    }
}
