//! What a Workload's standing among the others is: its place in line, and what it borrows.
//!
//! Both depend on other namespaces. Where those are hidden, neither is guessed: the place is the one that
//! the visibility API has told, if it has.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::records::WorkloadRecord;
use super::{Cache, Reach, tree};
use crate::api::kueue::LocalQueue;
use crate::model::{Amount, Time, deal_by_score, is_gpu};
use crate::translate::limits::UserOrder;
use crate::translate::queues;

#[derive(Clone, Copy, Default)]
pub struct Standing {
    pub position: Option<usize>,
    pub position_in_namespace: Option<usize>,
    pub borrowing: Option<bool>,
    pub borrowed_gpus: Amount,
}

/// LocalQueues by namespace and name.
pub struct Routes<'a>(BTreeMap<(&'a str, &'a str), &'a LocalQueue>);

impl<'a> Routes<'a> {
    fn local_queue(&self, namespace: &'a str, name: Option<&'a str>) -> Option<&'a LocalQueue> {
        self.0.get(&(namespace, name?)).copied()
    }

    pub fn cluster_queue(&self, namespace: &'a str, name: Option<&'a str>) -> Option<&'a str> {
        self.local_queue(namespace, name)?.spec.cluster_queue.as_deref()
    }
}

type Standings<'a> = BTreeMap<&'a str, Standing>;

impl Cache {
    pub(super) fn routes(&self) -> Routes<'_> {
        let named = self.local_queues.values().filter_map(|queue| {
            Some(((queue.metadata.namespace.as_deref()?, queue.metadata.name.as_deref()?), queue))
        });
        Routes(named.collect())
    }

    /// By the Workload's UID.
    pub(super) fn standings(&self, now: Time) -> Standings<'_> {
        let mut standings = Standings::new();
        self.number(&mut standings, now);
        if self.reach == Reach::Cluster {
            self.share_out_loans(&mut standings);
        }
        standings
    }

    /// Numbers the Workloads in the order in which the scheduler tries them.
    fn number<'a>(&'a self, standings: &mut Standings<'a>, now: Time) {
        let routes = self.routes();
        let strategies: BTreeMap<_, _> = (self.cluster_queues.values())
            .map(|queue| (queue.metadata.name.as_deref(), queues::cluster_queue(queue).strategy))
            .collect();
        let in_line = self.workloads.values().filter_map(|workload| {
            let local = routes.local_queue(&workload.own.namespace, workload.own.queue.as_deref())?;
            // Only the LocalQueues of a usage-based ClusterQueue report any usage.
            let turn = (queues::past_usage(local, &self.config), workload.ticket.order);
            let queue = local.spec.cluster_queue.as_deref()?;
            let strategy = strategies.get(&Some(queue)).copied().unwrap_or_default();
            workload.ticket.competes(strategy, now).then_some((turn, queue, workload))
        });
        let mut line: Vec<_> = in_line.collect();
        line.sort_by_key(|(turn, ..)| *turn);
        let of_clusters = self.cluster_queues.values().map(|queue| (&queue.metadata, &queue.status));
        let all = of_clusters.chain(self.local_queues.values().map(|queue| (&queue.metadata, &queue.status)));
        let orders: BTreeMap<_, _> = all
            .map(|(it, status)| {
                ((it.namespace.as_deref(), it.name.as_deref()), UserOrder::of(it, status.as_ref()))
            })
            .collect();
        deal_by_score(&mut line, |((past_usage, order), queue, workload)| {
            let local = (Some(&*workload.own.namespace), workload.own.queue.as_deref());
            let own = orders.get(&local)?;
            let users = orders.get(&(None, Some(queue))).map_or(own, |shared| shared.or(own));
            Some((
                (queue, (!users.is_shared).then_some(local), past_usage, order.priority),
                users.score(&workload.user)?,
            ))
        });
        let mut lengths = BTreeMap::new();
        for (_, queue, workload) in line {
            let mut next = |key| *lengths.entry(key).and_modify(|length| *length += 1).or_insert(1);
            let standing = standings.entry(&workload.own.uid).or_default();
            standing.position = match self.reach {
                Reach::Cluster => Some(next((queue, None))),
                _ => self.told.places.get(&workload.own.name).copied(),
            };
            standing.position_in_namespace = Some(next((queue, Some(&workload.own.namespace))));
        }
    }

    /// Lays what each ClusterQueue borrows on the Workloads that a lender would take it from first.
    fn share_out_loans<'a>(&'a self, standings: &mut Standings<'a>) {
        let mut loans: BTreeMap<_, _> = (self.cluster_queues.values())
            .map(|queue| (queue.metadata.name.as_deref(), tree::quota_and_use(queue)))
            .collect();
        let mut holders: Vec<&WorkloadRecord> =
            self.workloads.values().filter(|workload| workload.has_quota()).collect();
        holders.sort_by_key(|workload| {
            (workload.priority, Reverse((workload.reserved_at(), workload.ticket.order)))
        });
        for workload in holders {
            let Some(shares) = loans.get_mut(&workload.admitted_to.as_deref()) else { continue };
            let standing = standings.entry(&workload.own.uid).or_default();
            standing.borrowing = Some(false);
            for held in &workload.usage {
                let share = tree::entry(shares, &held.flavor, &held.resource);
                let part = (share.used - share.quota.unwrap_or_default()).min(held.used);
                if part > Amount::ZERO {
                    share.used -= part;
                    standing.borrowing = Some(true);
                    standing.borrowed_gpus += if is_gpu(&held.resource) { part } else { Amount::ZERO };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::samples::{Sample, at};
    use super::*;

    fn places(cache: &Cache) -> Vec<(String, Option<String>)> {
        cache.jobs(at(60)).into_iter().map(|job| (job.name.clone(), job.place())).collect()
    }

    fn place(name: &str, place: &str) -> (String, Option<String>) {
        (name.into(), Some(place.into()))
    }

    #[test]
    fn jobs_of_one_second_keep_the_order_of_their_submission() {
        let mut cache = Cache::whole();
        cache.add_local_queue("lab", "shared");
        for number in [10, 3, 100] {
            Sample::waiting("lab", &format!("sweep-{number}"), "Quota")
                .submitted(1, number)
                .add_to(&mut cache);
        }
        assert_eq!(places(&cache), [place("sweep-3", "1"), place("sweep-10", "2"), place("sweep-100", "3")]);
    }

    #[test]
    fn other_namespaces_count_or_else_the_position_is_a_lower_bound() {
        let mut cache = Cache { only: Some("lab".into()), ..Cache::whole() };
        for (namespace, name, second) in [("other", "a", 1), ("other", "b", 2), ("lab", "mine", 3)] {
            cache.add_local_queue(namespace, "shared");
            Sample::waiting(namespace, name, "Quota").created(second).add_to(&mut cache);
        }
        assert_eq!(places(&cache), [place("mine", "3")]);
        cache.reach = Reach::Namespace("lab".into());
        assert_eq!(places(&cache), [place("mine", "≥1")]);
        cache.told.places.insert("mine".into(), 3);
        assert_eq!(places(&cache), [place("mine", "3")]);
    }

    #[test]
    fn a_job_in_back_off_holds_no_place() {
        let mut cache = Cache::whole();
        cache.add_local_queue("lab", "shared");
        let mut resting = Sample::waiting("lab", "resting", "Backoff");
        resting.workload["status"]["requeueState"] = json!({"requeueAt": at(90)});
        resting.add_to(&mut cache);
        Sample::waiting("lab", "next", "Quota").created(5).add_to(&mut cache);
        assert_eq!(places(&cache), [place("next", "1"), ("resting".into(), None)]);
    }

    #[test]
    fn the_jobs_loans_add_up_to_the_queues() {
        let mut cache = Cache::whole();
        cache.add_cluster_queue("shared", "org", 28, 48);
        for (name, second) in [("a", 1), ("b", 2), ("c", 3)] {
            Sample::running("lab", name).created(second).admitted_borrowing().add_to(&mut cache);
        }
        let loans = |cache: &Cache| Vec::from_iter(cache.jobs(at(60)).iter().map(|job| job.loan()));
        assert_eq!(loans(&cache), [None, Some("borrowing 4 GPUs".into()), Some("borrowing 16 GPUs".into())]);
        cache.reach = Reach::Namespace("lab".into());
        assert_eq!(loans(&cache), vec![Some("admitted on borrowed quota".into()); 3]);
    }
}
