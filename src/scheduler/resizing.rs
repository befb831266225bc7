//! The part of a pass that makes elastic gangs grow and shrink.

use super::Scheduler;
use super::base::{WorkloadKey, sorted};
use super::queue::Timer;
use super::resize::{Growth, larger};
use crate::model::{Allocation, Decision, Leaving, Name};

impl Scheduler {
    /// A workload that was parked before a gang had spare pods does not know of them.
    pub(super) fn offer_spare_pods(&mut self) {
        let (cache, ledger) = (&self.cache, self.cache.ledger());
        let gangs = cache.gangs().filter(|(_, gang)| !gang.spare.is_empty());
        let roots = sorted(gangs.filter_map(|(key, _)| Some(ledger[cache[key].held.as_ref()?.queue].root)));
        let queues = roots.into_iter().flat_map(|root| ledger.queues_under(root));
        queues.for_each(|queue| self.queues.wake_queue(queue));
    }

    /// Gives what is idle to the gangs in the order of their turns, and lends only what no owner wants.
    pub(super) fn grow_gangs(&mut self) {
        let mut keys = Vec::from_iter(self.cache.gangs().map(|(key, _)| key));
        keys.retain(|&key| self.may_grow(key));
        keys.sort_by_key(|&key| self.cache[key].turn);
        for (may_borrow, &key) in
            [false, true].into_iter().flat_map(|it| keys.iter().map(move |key| (it, key)))
        {
            let id = self.id_of(key);
            let growth = Growth { workload: key, may_borrow, is_new: self.decisions.admits(&id) };
            let Some((admission, old)) = larger(&mut self.cache, growth).zip(self.allocation(&id)) else {
                continue;
            };
            self.set_allocation(key, Allocation { admission: admission.clone(), ..old });
            let borrowing = self.is_borrowing(&id);
            self.decisions.grow(id, admission, borrowing);
        }
    }

    fn may_grow(&mut self, key: WorkloadKey) -> bool {
        let (now, window) =
            (self.cache.now(), self.cache[key].elastic.as_ref().and_then(|it| it.grows.clone()));
        if let Some(window) = window.as_ref().filter(|window| now < window.start) {
            self.queues.set_timer(window.start, Timer::Growth);
        }
        window.is_some_and(|window| window.contains(&now)) || self.decisions.admits(&self.id_of(key))
    }

    pub(super) fn shrink(&mut self, key: WorkloadKey, pods: Vec<Option<Name>>, by: WorkloadKey) {
        let until = self.cache[key].stop_time(self.cache.config(), self.cache.now());
        let leaving = pods.iter().map(|node| Leaving { node: node.clone(), until });
        self.cache.revise_allocation(key, |allocation| allocation.leaving.extend(leaving));
        self.decisions.push(Decision::Shrink { workload: self.id_of(key), by: self.id_of(by), pods });
    }
}
