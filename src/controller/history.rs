//! Hands news of jobs to the history, one batch at a time, and learns what has been kept.
//!
//! Nothing here is the only copy: a run stays in its Workload, and the Workload keeps its finalizer, until
//! a receipt has come. Quota returns without one. The exception is a Workload that someone removes by force.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::{JobEntry, Objects, workload_id};
use super::{Controller, Effect};
use crate::api::history::{Entry, REFRESH_EVERY, Receipt};
use crate::api::kueue::Workload;
use crate::api::watch::Identity;
use crate::jobs::Job;
use crate::lifecycle::history::{self, Stage};
use crate::lifecycle::runs::Facts;
use crate::lifecycle::{dispatch, growth};
use crate::metrics::names;
use crate::model::{Name, Span, Time, after};

const BATCH: usize = 250;
const RETRY_AFTER: Span = Span::seconds(2);

/// What the history has heard of an entry's Workload.
#[derive(Default)]
pub struct Progress {
    pub offered: Stage,
    pub kept: Stage,
    /// Where pods of its open run were seen.
    pub nodes: BTreeSet<Name>,
    /// When the last of them ended, once all have.
    pub pods_ended_at: Option<Time>,
    /// The version of the Workload and the attempt for which its runs were last worth a write.
    pub written_for: Option<(Option<String>, Option<u32>)>,
}

impl Progress {
    pub fn facts<'a>(&'a self, objects: &'a Objects, node_of: &'a dyn Fn(&str) -> Name) -> Facts<'a> {
        Facts {
            wrapper: latest_attempt(objects).map(|latest| (latest, objects.attempts())),
            report: objects.job().and_then(Job::own_report),
            pods_ended_at: self.pods_ended_at,
            nodes: &self.nodes,
            node_of,
            recorded: self.kept.closed,
        }
    }
}

/// That of an AppWrapper, which is 0 before its first.
pub fn latest_attempt(objects: &Objects) -> Option<u32> {
    Some(objects.wrapper()?.status.as_ref().and_then(|status| status.attempt).unwrap_or(0))
}

/// A Workload that only adds pods to another is counted with that one, and a manager's offer is no job yet.
pub fn has_history(workload: &Workload) -> bool {
    workload.metadata.uid.is_some() && growth::base_of(workload).is_none() && !dispatch::is_offer(workload)
}

#[derive(Default)]
pub struct Outbox {
    /// By the Workload's UID. Later news includes all of the earlier that has not been kept.
    waiting: BTreeMap<String, (Name, Stage, Entry)>,
    sent: BTreeMap<String, (Name, Stage, Entry)>,
    retry_at: Time,
    refresh_at: Time,
}

impl Outbox {
    pub fn offer(
        &mut self,
        objects: &Objects,
        progress: &mut Progress,
        stage: Stage,
        node_of: &dyn Fn(&str) -> Name,
        now: Time,
    ) {
        let Some(workload) = objects.workload.as_deref() else { return };
        let entry = history::entry(workload, objects.job(), stage, &progress.facts(objects, node_of), now);
        progress.offered = stage;
        self.waiting
            .insert(workload.metadata.uid.clone().unwrap_or_default(), (objects.id.clone(), stage, entry));
    }

    pub fn backlog(&self) -> usize {
        self.waiting.len() + self.sent.len()
    }
}

impl Controller {
    /// Returns when to call it again, if a batch has to wait.
    pub(super) fn send_history(&mut self, effects: &mut Vec<Effect>, now: Time) -> Option<Time> {
        let outbox = &mut self.outbox;
        if now >= outbox.refresh_at {
            outbox.refresh_at = after(now, REFRESH_EVERY);
            let node_of = |hostname: &str| self.setup_cache.node_of(hostname);
            for JobEntry { objects, state } in self.cache.jobs.values_mut().map(|entry| &mut **entry) {
                let stage = state.history.offered;
                if stage.is_open
                    && objects.workload.as_deref().is_some_and(|it| Stage::of(it, false) == stage)
                {
                    outbox.offer(objects, &mut state.history, stage, &node_of, now);
                }
            }
        }
        if outbox.waiting.is_empty() || !outbox.sent.is_empty() {
            return None;
        } else if now < outbox.retry_at {
            return Some(outbox.retry_at);
        }
        outbox.sent = std::iter::from_fn(|| outbox.waiting.pop_first()).take(BATCH).collect();
        effects.push(Effect::Record(outbox.sent.values().map(|(.., entry)| entry.clone()).collect()));
        None
    }

    pub(super) fn take_receipt(&mut self, receipt: Receipt, now: Time) {
        self.counters.add(&names::HISTORY_WRITES, &[("outcome", receipt.label())], 1.0);
        for (uid, (id, stage, entry)) in std::mem::take(&mut self.outbox.sent) {
            if receipt == Receipt::Failed {
                self.outbox.retry_at = after(now, RETRY_AFTER);
                self.outbox.waiting.entry(uid).or_insert((id, stage, entry));
            } else if let Some(home) = self.cache.jobs.get_mut(&id)
                && home.objects.workload.as_ref().is_some_and(|it| it.metadata.uid.as_ref() == Some(&uid))
            {
                home.state.history.kept = stage;
                self.cache.touched.extend(stage.is_over.then_some(id));
            }
        }
    }

    /// Ends the record of a Workload that has gone before its end was told.
    pub(super) fn record_removal(&mut self, gone: &Identity, now: Time) {
        let Some(JobEntry { objects, state }) =
            self.cache.entry_of(&workload_id(&gone.namespace, &gone.name))
        else {
            return;
        };
        let workload =
            objects.workload.as_deref().filter(|it| self.config.history.is_kept && has_history(it));
        let stage = workload.map(|workload| Stage::of(workload, true).ended());
        if let Some(stage) = stage.filter(|stage| *stage != state.history.offered) {
            let node_of = |hostname: &str| self.setup_cache.node_of(hostname);
            self.outbox.offer(objects, &mut state.history, stage, &node_of, now);
        }
    }
}
