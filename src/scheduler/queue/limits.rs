//! Keeps the classes that a limit holds back out of their lines, so that they are in nobody's way.

use super::{Item, Queues, Timer};
use crate::model::Time;
use crate::scheduler::base::LocalId;
use crate::scheduler::cache::{Cache, Payer};

impl Queues {
    /// Takes a LocalQueue's classes out of their line, or puts them back, as its limits now say.
    pub fn follow_limits(&mut self, cache: &Cache, local: LocalId) {
        for id in Vec::from_iter(self.pending[local].classes.iter().copied()) {
            let (old, new) = (self.classes[id].queue, self.classes.key(id).queue(cache));
            let Some(head) = self.classes[id].head() else { continue };
            if old != new {
                if let Some(queue) = old {
                    self.lines[queue].remove(&(head, id));
                    self.work_queue.add(Item::Queue(queue), None);
                }
                new.into_iter().for_each(|queue| _ = self.lines[queue].insert((head, id)));
                self.classes[id].queue = new;
                self.wake(id);
                self.notice_class(id);
            }
        }
    }

    /// Replaces the time at which a budget is next looked at.
    pub fn set_alarm(&mut self, payer: Payer, at: Option<Time>) {
        if let Some(old) = self.alarms.remove(&payer) {
            self.timers.remove(&(old, Timer::Budget(payer)));
        }
        if let Some(at) = at {
            self.alarms.insert(payer, at);
            self.set_timer(at, Timer::Budget(payer));
        }
    }
}
