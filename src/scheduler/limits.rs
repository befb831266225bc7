//! Follows up on what queues and their users hold, before anything else is decided.

use super::Scheduler;
use super::cache::Payer;
use super::queue::Item;
use crate::model::{Account, ClusterQueue, Event, LocalQueueId};

impl Scheduler {
    pub fn cluster_queue_account(&self, name: &str) -> Option<&Account> {
        Some(self.cache.account(Payer::Cluster(self.cache.config().queues().find(name)?)))
    }

    pub fn local_queue_account(&self, id: &LocalQueueId) -> Option<&Account> {
        Some(self.cache.account(Payer::Local(self.cache.config().locals().find(id)?)))
    }

    /// The stored account counts only for a queue that is new here. From then on the scheduler's is ahead.
    pub(super) fn set_cluster_queue(&mut self, mut queue: ClusterQueue) {
        let (name, stored) = (queue.name.clone(), std::mem::take(&mut queue.account));
        let find = |scheduler: &Self| scheduler.cache.config().queues().find(&name).map(Payer::Cluster);
        let is_new = find(self).is_none_or(|payer| self.cache.limits(payer).is_none());
        self.cache.apply(Event::ClusterQueue(queue));
        if let Some(payer) = find(self).filter(|_| is_new) {
            *self.cache.account_mut(payer) = stored;
        }
    }

    /// Any queue's limits may have changed.
    pub(super) fn doubt_all_limits(&mut self) {
        let config = self.cache.config();
        let queues = config.queues().ids().into_iter().map(Payer::Cluster);
        let payers = queues.chain(config.locals().ids().into_iter().map(Payer::Local));
        self.cache.due().accounts.extend(payers);
    }

    pub(super) fn follow_limits(&mut self) {
        while let Some(payer) = self.cache.due().accounts.pop_first() {
            let (is_news, limits) =
                (self.cache.meter(payer), self.cache.limits(payer).copied().unwrap_or_default());
            let alarm =
                limits.budget.and_then(|it| self.cache.account(payer).next_change(it, self.cache.now()));
            self.queues.set_alarm(payer, alarm);
            let is_limited = limits.budget.is_some() || limits.gpus_per_user.is_some();
            let is_reordered = is_news && limits.fair_users.is_some();
            if !(is_limited || is_reordered) {
                continue;
            }
            let config = self.cache.config();
            let (queue, locals) = match payer {
                Payer::Cluster(id) => (Some(id), config.queues()[id].locals.clone()),
                Payer::Local(id) => (config.locals()[id].parent, vec![id]),
            };
            let Some(queue) = queue else { continue };
            if is_reordered {
                self.queues.work_queue().add(Item::Queue(queue), None);
            }
            if is_limited {
                let promised = self
                    .cache
                    .nominations()
                    .in_queue(queue)
                    .chain(self.cache.reservations().holder_in(queue));
                for key in Vec::from_iter(promised) {
                    let gpus = self.cache.promise_to(key).map(|plan| plan.choice.pod_sets.gpus);
                    if gpus.is_some_and(|gpus| self.cache.limit_on(key, gpus).is_some()) {
                        self.undo_nomination(key);
                    }
                }
                locals.into_iter().for_each(|local| self.queues.follow_limits(&self.cache, local));
                self.cache.consider_growth();
            }
        }
    }
}
