//! Keeps an admitted gang's placement one that can be filled, and releases pods into it.

use super::look::Look;
use crate::api::appwrapper::Phase;
use crate::api::duration;
use crate::api::write::Target;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::seats::{self, Repair, Seats};
use crate::lifecycle::task::{Task, pod_target};
use crate::lifecycle::workload;
use crate::model::{Admission, Amount, Blocker, Kept, Name, Pod, Seating, WorkloadId};
use crate::translate::admission::to_api;

const MOST_UNGATED: usize = 256;

impl Look<'_> {
    /// The free slots, if the gang may run and its stored placement is sound.
    pub fn tend_placement(&mut self) -> Option<Seats> {
        self.workload().filter(|workload| workload::may_run(workload) && self.memo.intent.is_empty())?;
        let told = self.memo.told.as_ref()?;
        let (id, admission) = (told.workload.id.clone(), told.holding.as_ref()?.admission.clone());
        let broken = self.engine.broken_nodes(&id);
        match self.objects.wrapper.as_ref().and_then(|wrapper| wrapper.phase()) {
            Some(Phase::Resetting) => self.place_afresh(&id, &admission, &broken),
            Some(Phase::Succeeded | Phase::Failed) => {}
            _ if self.objects.job().is_some_and(|job| job.outcome().is_some()) => {}
            _ => self.repair(&id, &admission, &broken)?,
        }
        self.memo.intent.is_empty().then(|| Seats::free(&admission, self.gang.pods, &broken))
    }

    /// Between two attempts the whole gang may move. It stays if it has no reason to.
    fn place_afresh(&mut self, id: &WorkloadId, admission: &Admission, broken: &[Name]) {
        let Some(told) = &self.memo.told else { return };
        let is_used = |resource: &Name| {
            told.workload.pod_sets.iter().any(|set| set.shape.requests.get(resource) > Amount::ZERO)
        };
        let failing = self.catalog.health.iter().filter(|(_, health)| health.failing.iter().any(is_used));
        let shun: Vec<Name> = failing.map(|(node, _)| node.clone()).collect();
        let must_move = nodes(admission).any(|node| broken.contains(node) || shun.contains(node));
        let would_rather =
            !self.memo.attempt.replaced && nodes(admission).any(|node| told.workload.avoid.contains(node));
        if !must_move && !would_rather {
            return;
        }
        self.memo.attempt.replaced = true;
        if let Err(blocker) = self.replace(id, admission, &[], &shun)
            && must_move
        {
            self.evict(Evict::displaced(
                "NoRoomToRestart",
                format!("it lost a node and has no other room: {blocker}"),
            ));
        }
    }

    /// `None` while pods are being taken off slots that must move.
    fn repair(&mut self, id: &WorkloadId, admission: &Admission, broken: &[Name]) -> Option<()> {
        let lost = || format!("node {} can no longer take its pods", broken.first().map_or("", |node| node));
        match seats::repair(admission, self.gang.pods, broken) {
            Repair::NotNeeded => self.enforce_bind_deadline(),
            Repair::Stranded(pods) if pods.iter().all(|pod| self.is_remade(pod)) => {
                // At another version the pod may be bound after all.
                let delete =
                    |pod: &Pod| Target { version: pod.version.to_string(), ..pod_target(pod) }.delete();
                self.send(pods.into_iter().filter(|pod| !pod.is_terminating()).map(delete));
                return None;
            }
            Repair::Stranded(_) => self.evict(Evict::displaced("PlacementBroken", lost())),
            Repair::Move(kept) => {
                if let Err(blocker) = self.replace(id, admission, &kept, &[]) {
                    self.evict(Evict::displaced(
                        "PlacementBroken",
                        format!("{}, and there is no other room: {blocker}", lost()),
                    ));
                }
            }
        }
        Some(())
    }

    fn replace(
        &mut self,
        id: &WorkloadId,
        old: &Admission,
        kept: &[Kept],
        shun: &[Name],
    ) -> Result<(), Blocker> {
        let new = self.engine.replace(id, kept, shun, self.clock.now)?;
        if new != *old {
            tracing::info!(workload = %id.0, "moving its placement");
            self.memo.intend_move(to_api(&new, |node| self.catalog.hostname_of(node)));
        }
        Ok(())
    }

    /// Whether muster itself would make the pod again, at no cost to its job.
    fn is_remade(&self, pod: &Pod) -> bool {
        self.config.pytorch.reconciler
            && pod.owner.as_ref().is_some_and(|owner| self.objects.torch_jobs.contains_key(&owner.uid))
    }

    /// kube-scheduler knows constraints that muster does not.
    fn enforce_bind_deadline(&mut self) {
        let deadline = self.config.bind_deadline;
        for pod in self.gang.unfinished().filter(|pod| pod.node.is_none() && !pod.is_terminating()) {
            if let (Some(node), Some((since, why))) = (&pod.pinned_to, &pod.unschedulable)
                && self.clock.elapsed(*since, deadline)
            {
                let within = duration::format(deadline);
                let message = format!("pod {} was not bound to node {node} within {within}: {why}", pod.name);
                return self.evict(Evict::unbindable(node, message));
            }
        }
    }

    /// Pins and releases the pods of other controllers. A pod cannot be pinned once its last gate is gone.
    pub fn ungate(&mut self, seats: &mut Seats) {
        let gated = self
            .gang
            .unfinished()
            .filter(|pod| seats::is_gated(pod) && pod.gates.len() == 1 && !pod.is_terminating());
        let tasks = gated.filter_map(|pod| {
            let seat = seats.take(pod.pod_set.as_ref()?, pod.index)?;
            Some(Task::Ungate { pod: pod_target(pod), seat })
        });
        self.strands.push(vec![tasks.take(MOST_UNGATED).collect()]);
    }
}

fn nodes(admission: &Admission) -> impl Iterator<Item = &Name> {
    let placements = admission.assignments.iter().filter_map(|assignment| match &assignment.seating {
        Seating::Placed(placement) => Some(placement),
        Seating::QuotaOnly | Seating::Delayed => None,
    });
    placements.flatten().map(|(node, _)| node)
}
