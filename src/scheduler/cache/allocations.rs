//! Workloads coming, going and holding quota. The scheduler's own admissions and stored ones enter the
//! ledgers the same way, which is why a rebuilt scheduler has the same ledgers.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{Cache, Ledgers};
use crate::model::{
    Allocation, PodIdentity, PodSet, QueueOrder, Span, Stage, Time, Workload, WorkloadId, after,
};
use crate::scheduler::base::{Change, Presence, WorkloadKey, sorted};
use crate::scheduler::flavors::{Choice, PodSets};
use crate::scheduler::nodes::{Marks, Outlook};
use crate::scheduler::workloads::{Held, Spec, Turn, WorkloadInfo};

impl Cache {
    /// For a new workload, the turn has the key that `add_workload` will give it.
    pub fn spec_of(&mut self, workload: Workload) -> Spec {
        let Workload { id, priority, queued_at, arrival, pod_sets, .. } = workload;
        let stop_grace = workload.stop_grace.max(Span::zero());
        let order = QueueOrder { priority: Reverse(priority), queued_at, arrival };
        Spec {
            local: self.config.local_named(&workload.queue),
            user: workload.user,
            turn: Turn { order, workload: self.workloads.find(&id).unwrap_or(self.workloads.next_id()) },
            pod_sets: self.pod_sets_of(&pod_sets),
            elastic: workload.elastic.map(Box::new),
            identities: identities_of(&pod_sets),
            names: pod_sets.into_iter().map(|set| set.name).collect(),
            span: workload.time_limit.and_then(|limit| limit.max(Span::zero()).checked_add(&stop_grace)),
            stop_grace,
            checkpoints: workload.checkpoints,
            restarted_at: workload.restarted_at,
            preemptible: workload.preemptible,
            cluster: workload.cluster,
            avoid: workload.avoid.into(),
            obstacle: workload.obstacle.map(Box::new),
        }
    }

    pub fn add_workload(&mut self, id: &WorkloadId, spec: Spec) {
        self.workloads.add(id, spec);
    }

    /// It must have no nomination or reservation.
    pub fn remove_workload(&mut self, key: WorkloadKey) {
        self.release(key);
        self.reservations.estimates.remove(&key);
        self.workloads.remove(key);
    }

    pub fn set_spec(&mut self, key: WorkloadKey, spec: Spec) {
        if self[key].held.is_none() && self[key].priority() < spec.priority() {
            self.due.nominations.extend(self.nominations.all.keys());
        }
        self.revise(key, |workload| workload.spec = spec);
    }

    /// Charges it this, in place of whatever it held. It must have no nomination or reservation.
    pub fn hold(&mut self, key: WorkloadKey, allocation: Allocation) {
        self.release(key);
        let queue = self.config.queue_named(&allocation.admission.cluster_queue);
        let usage_id = self.nodes.hold(self.workloads.key(key), key, queue);
        let (charge, outlook, shrunk) = Default::default();
        let held = Held { allocation, queue, usage_id, charge, outlook, shrunk };
        self.recharge(key, |workload| workload.held = Some(Box::new(held)));
        self.open_slots(key);
        self.due.taken.insert(queue);
        if !self.nominations.is_empty() {
            self.doubt_nominations_beside(queue);
            let nodes = sorted(self.nodes.used_by(usage_id).iter().copied());
            self.due.nominations.extend(self.nominations.affected_by(&nodes));
        }
        // A stored placement may be on nodes that have changed since.
        self.nodes.note_disturbed(usage_id);
    }

    pub fn release(&mut self, key: WorkloadKey) {
        let Some(&Held { queue, usage_id, .. }) = self[key].held.as_deref() else { return };
        self.recharge(key, |workload| workload.held = None);
        self.nodes.release(usage_id);
        self.due.freed.insert(queue);
        self.reservations.review_after_release(queue);
    }

    /// Changes what a workload holds, other than in its admission.
    pub fn revise_allocation(&mut self, key: WorkloadKey, edit: impl FnOnce(&mut Allocation)) {
        self.revise(key, |workload| workload.held.as_mut().map_or((), |held| edit(&mut held.allocation)));
    }

    /// Changes a workload, other than in its admission.
    pub(super) fn revise(&mut self, key: WorkloadKey, edit: impl FnOnce(&mut WorkloadInfo)) {
        let facts = |workload: &WorkloadInfo| {
            let Held { queue, usage_id, charge, outlook, allocation, .. } = workload.held.as_deref()?;
            let asks = (workload.priority(), workload.pod_sets.clone());
            Some((*queue, *usage_id, charge.clone(), *outlook, allocation.leaving.len(), asks))
        };
        let before = facts(&self[key]);
        self.recharge(key, edit);
        if facts(&self[key]) != before
            && let Some((queue, usage_id, .., (_, pod_sets))) = before
        {
            self.nodes.note_grown(self.nodes.used_by(usage_id).to_vec());
            self.due.freed.insert(queue);
            if pod_sets != self[key].pod_sets {
                self.open_slots(key);
            }
        }
    }

    fn recharge(&mut self, key: WorkloadKey, edit: impl FnOnce(&mut WorkloadInfo)) {
        self.exclude_leaving(key, Ledgers::BOTH, Change::Remove);
        self.charge_quota(key, Change::Remove);
        self.workloads.edit(key, |workload| {
            edit(workload);
            workload.appraise(&self.config, &mut self.units, self.now);
        });
        self.charge_quota(key, Change::Add);
        self.read_gang(key);
        self.exclude_leaving(key, Ledgers::BOTH, Change::Add);
        let Some(held) = &self.workloads[key].held else { return };
        self.nodes.set_outlook(held.usage_id, held.outlook);
        // With the first preemptible workload, those with reservations gain someone to evict.
        if self[key].preemptible && self.holders().preemptible.len() == 1 {
            self.reservations.review_all();
        }
    }

    pub(super) fn charge_quota(&mut self, key: WorkloadKey, change: Change) {
        let Some(held) = &self.workloads[key].held else { return };
        if !self.config.is_stale() {
            let Outlook { leaving, until } = held.outlook;
            self.ledger.change(held.queue, &held.charge, change, Presence::held(leaving), until);
        }
        self.due.reports.queues.insert(held.queue);
        self.due.reports.locals.insert(self.workloads[key].local);
        self.due.placing |= held.allocation.stage == Stage::Placing;
        self.note_accounts(key, held.queue);
    }

    /// All that hold quota, by queue and then by priority.
    pub fn all_holders(&self) -> Vec<WorkloadKey> {
        self.config.queues().iter().flat_map(|(queue, ..)| self.holders().of(queue)).collect()
    }

    /// When the first of the draining workloads should have left long ago.
    pub fn next_overdue(&self) -> Option<(Time, WorkloadKey)> {
        let &(until, key) = self.holders().leaving.first()?;
        Some((after(until, self.config.settings().nomination_timeout), key))
    }

    pub fn pod_sets_of(&mut self, pod_sets: &[PodSet]) -> PodSets {
        let marks = self.terms.mark(&identities_of(pod_sets), self.config.namespaces());
        self.pod_sets.of(pod_sets, &marks, &mut self.units, &mut self.nodes)
    }

    /// Lays the nodes out again, and gives pods the marks of the terms that came, or went,
    /// after them. Returns the workloads that need other marks too.
    pub fn refresh_nodes(&mut self) -> Vec<(WorkloadKey, Vec<Marks>)> {
        self.nodes.refresh_layouts();
        let Some(in_doubt) = self.terms.take_outdated() else { return Vec::new() };
        let namespaces = self.config.namespaces();
        let pods = self.nodes.identities().filter(|(_, pod)| in_doubt(pod));
        let pods: Vec<_> = pods.map(|(uid, pod)| (uid.clone(), self.terms.marks(pod, namespaces))).collect();
        pods.iter().for_each(|(uid, marks)| self.nodes.mark_pod(uid, marks));
        let outdated = self.workloads.iter().filter_map(|(key, _, workload)| {
            workload.identities.iter().flatten().find(|pod| in_doubt(pod))?;
            let marks = self.terms.mark(&workload.identities, namespaces);
            workload.pod_sets.sets.iter().map(|set| &set.marks).ne(&marks).then_some((key, marks))
        });
        outdated.collect()
    }

    pub fn mark_workload(&mut self, key: WorkloadKey, marks: &[Marks]) {
        let pod_sets = self.pod_sets.marked(&self.workloads[key].pod_sets, marks, &mut self.units);
        self.revise(key, |workload| workload.spec.pod_sets = pod_sets);
    }

    /// Puts the marks on what a workload is promised, if it has a plan that allows the same quota and slots.
    pub fn mark_promise(&mut self, key: WorkloadKey, marks: &[Marks]) -> Option<()> {
        let plan = self.promise_to(key)?.clone();
        let pod_sets = self.pod_sets.marked(&plan.choice.pod_sets, marks, &mut self.units);
        let is_same = |new: &&Arc<Choice>| {
            new.sets.iter().map(|set| &set.flavors).eq(plan.choice.sets.iter().map(|set| &set.flavors))
                && new.parts.iter().map(|part| &part.sets).eq(plan.choice.parts.iter().map(|part| &part.sets))
        };
        let choice = self.choices(plan.queue, &pod_sets, 0).list.iter().find(is_same)?.clone();
        self.nodes.note_grown(plan.nodes());
        self.restate_promise(key, choice);
        Some(())
    }

    /// Refresh the marks at once afterwards, before the index of a forgotten term is used again.
    pub fn forget_unused_terms(&mut self) {
        let of_workloads =
            self.workloads.iter().flat_map(|(.., workload)| workload.identities.iter().flatten());
        let of_pods = self.nodes.identities().map(|(_, pod)| pod);
        self.terms.forget_unused(of_workloads.map(|pod| &**pod).chain(of_pods));
        // A choice has the rules of its marks, whose indexes other terms may now take.
        self.assigner.forget_rules(|id| !self.terms.knows(id));
    }
}

fn identities_of(pod_sets: &[PodSet]) -> Box<[Option<Arc<PodIdentity>>]> {
    let has_identity = pod_sets.iter().any(|set| set.identity.is_some());
    pod_sets.iter().filter(|_| has_identity).map(|set| set.identity.clone()).collect()
}
