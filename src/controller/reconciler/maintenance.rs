//! Keeps a job off the nodes whose maintenance it would run into, and moves it off them in time.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::Reconciler;
use crate::api::kueue::Workload;
use crate::api::{conditions, names};
use crate::controller::Controller;
use crate::jobs::Job;
use crate::jobs::kinds::Coupling;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::job::is_flagged;
use crate::lifecycle::maintenance::Stay;
use crate::lifecycle::resize;
use crate::lifecycle::workload::{self, ADMITTED};
use crate::model::{Admission, Event, Name, NodeAssignment, Span, Time};
use crate::translate;

impl Controller {
    /// Opens the nodes whose maintenance is over, and has jobs look at a calendar that has changed.
    pub(in crate::controller) fn follow_calendar(&mut self, now: Time) {
        for node in self.setup_cache.calendar.take_ended(now) {
            self.setup_cache
                .health
                .get_mut(&node.name)
                .into_iter()
                .for_each(|health| health.maintenance = None);
            self.scheduler.apply(Event::Node(node), now);
        }
        if std::mem::take(&mut self.setup_cache.calendar.has_changed) {
            let can_end_before = self.cache.jobs.iter().filter(|(_, entry)| {
                let synced = entry.state.synced.as_ref();
                synced.is_some_and(|it| {
                    it.is_charged || it.workload.time_limit.is_some() || it.workload.preemptible
                })
            });
            self.cache.touched.extend(can_end_before.map(|(id, _)| id.clone()));
        }
    }
}

impl Reconciler<'_> {
    pub(super) fn is_preemptible(&self, workload: &Workload) -> bool {
        let meta = self.objects.job().map_or(&workload.metadata, |job| job.meta());
        [meta.annotations.as_ref(), meta.labels.as_ref(), Some(workload.annotations())]
            .into_iter()
            .any(|marks| is_flagged(marks, names::PREEMPTIBLE))
    }

    fn stay(&self, workload: &Workload) -> Stay {
        let known = self.state.translation.as_ref().map(|it| it.stop_grace);
        Stay {
            admitted: conditions::since(workload.conditions(), ADMITTED)
                .filter(|_| workload::holds(workload, ADMITTED)),
            limit: workload::time_left(workload),
            is_movable: self.is_preemptible(workload),
            notice: self.notice_in(workload),
            grace: known.unwrap_or_else(|| translate::workload::stop_grace(workload)),
        }
    }

    /// The notice that it gets, or would get, in its queue.
    fn notice_in(&self, workload: &Workload) -> Span {
        if workload.admission().is_some() {
            return self.notice();
        }
        let name = self.setup_cache.cluster_queue_of(&self.queue_of(workload));
        let queue = name.and_then(|name| self.setup_cache.cluster_queues.get(name));
        self.policy.checkpoints.notice_in(queue.and_then(|queue| translate::queues::max_notice(queue).ok()?))
    }

    /// See `Shape::ends_before`.
    pub(super) fn ends_before(&mut self, workload: &Workload) -> Option<Time> {
        let calendar = Some(&self.setup_cache.calendar).filter(|calendar| !calendar.is_empty())?;
        let mut stay = self.stay(workload);
        // An elastic gang would grow onto such nodes, and loses little by leaving them.
        stay.is_movable |= stay.admitted.is_some() && resize::pod_set(workload).is_none();
        stay.ends_before(calendar, &mut self.clock)
    }

    /// The nodes that it does not have, and on which it could not start now.
    pub(super) fn nodes_due(&mut self, own: &Admission) -> Vec<Name> {
        let calendar = &self.setup_cache.calendar;
        let Some(workload) = self.workload().filter(|_| !calendar.is_empty()) else { return Vec::new() };
        let gone = self.stay(workload).ends_before(calendar, &mut self.clock);
        let placements = own.assignments.iter().filter_map(|it| match &it.node_assignment {
            NodeAssignment::Placed(placement) => Some(placement),
            _ => None,
        });
        let own = BTreeSet::from_iter(placements.flatten().map(|(node, _)| node));
        let due = calendar.nodes().filter(|(_, window)| gone.is_none_or(|gone| window.start < gone));
        due.map(|(node, _)| node).filter(|node| !own.contains(node)).cloned().collect()
    }

    /// As from any node that is about to go, but a job that takes no notice has to leave too.
    pub(super) fn leave_for_maintenance(&mut self, job: &Job) {
        let runs = |it: &&Workload| workload::may_run(it) && self.is_deployed(job) && job.outcome().is_none();
        let Some(workload) = self.workload().filter(|_| !self.setup_cache.calendar.is_empty()).filter(runs)
        else {
            return;
        };
        let stay = self.stay(workload);
        for group in self.groups {
            for pod in group.pods.unfinished().filter(|pod| pod.stop_at.is_none()) {
                let window =
                    pod.node.as_ref().and_then(|node| self.setup_cache.health.get(node)?.maintenance);
                let Some(departure) = window.and_then(|it| stay.departure(pod, it, &mut self.clock)) else {
                    continue;
                };
                if group.traits.coupling != Coupling::Independent {
                    if !self.shrink_off(pod, &departure) {
                        return self
                            .evict(Evict { underlying: "Maintenance", ..Evict::departing(None, departure) });
                    }
                } else if stay.notice.is_zero() {
                    self.remove_blamelessly(pod);
                } else {
                    self.see_off(pod, Some(departure), stay.notice);
                }
            }
        }
    }
}
