//! Holds an admitted job to the devices that it was charged for.
//!
//! A pod's claims are made with the pod, from templates that anyone may replace at any time. So no pod starts
//! while the templates ask for more than was admitted, and what a pod is really given is checked too.

use super::SEEK_EVERY;
use crate::controller::reconciler::Reconciler;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::request::Waiting;
use crate::lifecycle::slots::FreeSlots;
use crate::model::{Admission, Amount, Assignment, Cause, Name, PodPhase, Shape, after, is_gpu};

/// Why no further pod of this shape may start on what its pod set holds.
fn lapse(shape: &Shape, held: &Assignment) -> Option<String> {
    if let Some(awaited) = shape.awaits.as_ref().filter(|it| it.cause == Cause::Never) {
        return Some(awaited.message.clone());
    }
    let is_short = |&(resource, each): &(&Name, Amount)| {
        each > shape.requests.get(resource) && each * held.count > held.usage.get(resource)
    };
    let (resource, _) = shape.charge.iter().filter(|_| shape.devices.is_some()).find(is_short)?;
    Some(format!("its resource claims now ask for more {resource} than it was admitted with"))
}

/// The most GPUs that the pod set's claims may have in all. Unknown where quota does not count them one by one.
fn admitted_gpus(shape: &Shape, held: &Assignment) -> Option<Amount> {
    let requests = &shape.devices.as_ref().filter(|_| shape.awaits.is_none())?.requests;
    let is_claimed = |resource: &Name| is_gpu(resource) || requests.iter().any(|it| it.resource == *resource);
    let charged: Amount = held.usage.iter().filter(|(it, _)| is_claimed(it)).map(|(_, all)| all).sum();
    let uncharged = requests.iter().filter(|it| held.usage.get(&it.resource) == Amount::ZERO);
    let uncharged =
        uncharged.map(|it| (!it.is_gpu).then(|| Amount::from_units(it.count.into()) * held.count));
    Some(charged + uncharged.sum::<Option<Amount>>()?)
}

fn outgrown(message: String) -> Evict {
    Evict { message, ..Evict::changed() }
}

impl Reconciler<'_> {
    /// Running pods are left alone when a template changes. Returns why the job runs with fewer.
    pub(super) fn enforce_claims(&mut self, admission: &Admission, free: &mut FreeSlots) -> Option<Waiting> {
        self.objects.job()?;
        let mut stall = None;
        for held in &admission.assignments {
            let pod_sets = self.state.translation.as_ref()?.pod_sets.as_ref().ok()?;
            let shape = &pod_sets.iter().find(|set| set.name == held.pod_set)?.shape;
            if let Some(excess) = admitted_gpus(shape, held).and_then(|most| self.excess(held, most)) {
                self.evict(outgrown(excess));
                return None;
            }
            let Some(why) = lapse(shape, held).filter(|_| self.wants(&held.pod_set) > 0) else { continue };
            let has_progress = self.objects.wrapper().is_some()
                || self.pods.live().any(|pod| pod.phase == PodPhase::Running);
            if !has_progress || !self.can_do_without(Some(&*held.pod_set), free) {
                self.evict(outgrown(why));
                return None;
            }
            free.close(&held.pod_set);
            // Waiting for its claims is no slow start of the job's.
            self.state.attempt.observed.timed_from = Some(self.clock.now);
            self.clock.reached(after(self.clock.now, SEEK_EVERY));
            let advice =
                "put the claim back as it was, or hold and release the job to have it admitted again.";
            stall = Some(Waiting::new(Cause::Quota, &format!("{why}, so it runs with fewer pods"), advice));
        }
        stall
    }

    /// Names a pod that has more than its share of `most` GPUs.
    fn excess(&self, held: &Assignment, most: Amount) -> Option<String> {
        self.pods.live().filter(|pod| pod.pod_set.as_ref() == Some(&held.pod_set)).find_map(|pod| {
            let gpus =
                Some(self.scheduler.gpus_claimed_by(&pod.uid)).filter(|gpus| *gpus * held.count > most)?;
            let cause = "its claim was made from another version of the ResourceClaimTemplate";
            Some(format!("pod {} was given {gpus} GPUs, more than it was admitted with: {cause}", pod.name))
        })
    }
}
