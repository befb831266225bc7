//! What each queue has spent and each of its users holds, and what its limits therefore allow.

use std::collections::BTreeMap;

use super::Cache;
use crate::model::{Account, Amount, Cause, Excess, Limit, Limits, Name};
use crate::scheduler::base::{Column, LocalId, OwnerId, WorkloadKey};
use crate::scheduler::flavors::PodSets;
use crate::scheduler::workloads::Totals;

/// A queue of either kind. Each has its own limits, and a workload is held to both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Payer {
    Cluster(OwnerId),
    Local(LocalId),
}

#[derive(Default)]
pub struct Accounts {
    of_queues: Column<OwnerId, Account>,
    of_locals: Column<LocalId, Account>,
}

impl Cache {
    /// `None` if it does not exist.
    pub fn limits(&self, payer: Payer) -> Option<&Limits> {
        match payer {
            Payer::Cluster(id) => {
                self.config.queues().get(id).filter(|it| it.exists).map(|it| &it.spec.limits)
            }
            Payer::Local(id) => self.config.locals().get(id)?.spec.as_ref().map(|spec| &spec.limits),
        }
    }

    pub fn account(&self, payer: Payer) -> &Account {
        match payer {
            Payer::Cluster(id) => &self.accounts.of_queues[id],
            Payer::Local(id) => &self.accounts.of_locals[id],
        }
    }

    pub fn account_mut(&mut self, payer: Payer) -> &mut Account {
        match payer {
            Payer::Cluster(id) => &mut self.accounts.of_queues[id],
            Payer::Local(id) => &mut self.accounts.of_locals[id],
        }
    }

    fn totals(&self, payer: Payer) -> &Totals {
        match payer {
            Payer::Cluster(id) => &self.holders().queue_totals[id],
            Payer::Local(id) => &self.holders().local_totals[id],
        }
    }

    /// Brings an account up to date with what is held, and says whether that changed it.
    pub fn meter(&mut self, payer: Payer) -> bool {
        let Some(half_life) = self.limits(payer).map(|limits| limits.fair_users) else { return false };
        let (mut account, totals) = (std::mem::take(self.account_mut(payer)), self.totals(payer));
        let admitted =
            totals.usage.iter().filter(|(cell, _)| cell.resource.is_gpu()).map(|(_, usage)| usage.1);
        let is_news =
            account.hold(admitted.sum::<Amount>().as_f64().ceil() as u32, &totals.users, half_life, self.now);
        *self.account_mut(payer) = account;
        match payer {
            _ if !is_news => {}
            Payer::Cluster(id) => _ = self.due.reports.queues.insert(id),
            Payer::Local(id) => _ = self.due.reports.locals.insert(id),
        }
        is_news
    }

    /// A workload has been given or promised something in this queue, or has lost it.
    pub(super) fn note_accounts(&mut self, key: WorkloadKey, queue: OwnerId) {
        self.due.accounts.extend([Payer::Cluster(queue), Payer::Local(self.workloads[key].local)]);
    }

    fn payers(&self, local: LocalId) -> impl Iterator<Item = (Payer, &Limits)> {
        let both =
            self.config.locals()[local].parent.map(Payer::Cluster).into_iter().chain([Payer::Local(local)]);
        both.filter_map(|payer| Some((payer, self.limits(payer)?)))
    }

    /// What keeps a user from getting so many more GPUs through a LocalQueue. The nomination of `own` is not in
    /// its way. A workload whose submitter is not known has no limit of its own.
    pub fn limit(
        &self,
        local: LocalId,
        user: &Name,
        needed: Amount,
        own: Option<WorkloadKey>,
    ) -> Option<Limit> {
        let excesses = self.payers(local).filter(|_| needed > Amount::ZERO).flat_map(|(payer, limits)| {
            let spent = limits.budget.filter(|budget| self.account(payer).has_spent(*budget, self.now));
            let spent = spent.map(|budget| Excess::Spent { budget, renews_at: budget.period.end(self.now) });
            let gpus = limits.gpus_per_user.filter(|_| !user.is_empty()).and_then(|most| {
                let (most, held) = (Amount::from_units(most.into()), self.held_by(payer, local, user, own));
                (held + needed > most).then_some(Excess::Gpus { needed, held, most })
            });
            spent.into_iter().chain(gpus).map(move |why| match payer {
                Payer::Cluster(id) => Limit { kind: "ClusterQueue", queue: self.queue(id).name.clone(), why },
                Payer::Local(id) => {
                    Limit { kind: "LocalQueue", queue: self.config.locals().key(id).name.clone(), why }
                }
            })
        });
        excesses.min_by_key(|limit| [Cause::Never, Cause::Budget].map(|first| limit.cause() != first))
    }

    fn held_by(&self, payer: Payer, local: LocalId, user: &Name, except: Option<WorkloadKey>) -> Amount {
        let parent = self.config.locals()[local].parent;
        let is_theirs = |key: &WorkloadKey| {
            let is_here = payer != Payer::Local(local) || self[*key].local == local;
            Some(*key) != except && self[*key].user == *user && is_here
        };
        let nominated =
            parent.into_iter().flat_map(|queue| self.nominations.in_queue(queue)).filter(is_theirs);
        let promised = nominated.filter_map(|key| self.promise_to(key)).map(|plan| plan.choice.pod_sets.gpus);
        let held: &BTreeMap<Name, Amount> = &self.totals(payer).users;
        promised.chain(held.get(user).copied()).sum()
    }

    /// What keeps a workload from getting so many GPUs, on top of what it holds.
    pub fn limit_on(&self, key: WorkloadKey, needed: Amount) -> Option<Limit> {
        self.limit(self[key].local, &self[key].user, needed, Some(key))
    }

    /// The queue by whose recent use a LocalQueue's users are ordered, if they are, and one user's score in it.
    pub fn user_score(&self, local: LocalId, user: &str) -> Option<(Payer, u64)> {
        self.payers(local)
            .find_map(|(payer, limits)| Some((payer, self.account(payer).score(user, limits.fair_users?))))
    }
}

/// The fewest with which it can start.
pub fn least_gpus(pod_sets: &PodSets) -> Amount {
    pod_sets.sets.iter().zip(&pod_sets.pods).map(|(set, pod)| pod.gpus * set.least).sum()
}
