//! What one waiting workload could do now: start, preempt, or wait for some conditions.

use std::sync::Arc;

use super::Scheduler;
use super::choice::Choice;
use super::conditions::WakeCondition;
use super::gang::Gang;
use super::order::Rank;
use super::placement::{GangSlots, Placer};
use super::preemption::Victims;
use super::room::Slots;
use super::table::{ClassId, JobId, OwnerId};
use super::view::{PlannedStay, Tense, View};
use crate::model::Span;

pub struct Offer {
    pub job: JobId,
    pub rank: Rank,
    pub act: Act,
}

pub enum Act {
    Admit(Plan),
    Preempt(Plan, Victims),
    Reserve,
}

/// Quota and slots for a whole gang.
#[derive(Clone)]
pub struct Plan {
    pub queue: OwnerId,
    pub choice: Arc<Choice>,
    /// Empty if admission checks come first.
    pub slots: GangSlots,
}

impl Plan {
    pub fn slots(&self) -> impl Iterator<Item = Slots> {
        self.choice.parts.iter().zip(&self.slots).flat_map(|(part, run)| {
            run.iter().map(|&(node, count)| Slots { node, pod: part.demand.pod.clone(), count })
        })
    }
}

pub struct Refusal {
    pub conditions: Vec<WakeCondition>,
    /// The best rank that it can have when one of them opens.
    pub rank: Rank,
}

impl Scheduler {
    /// With partial admission, it is the offer for the largest gang that has one.
    pub(super) fn offer(&mut self, job: JobId, queue: OwnerId) -> Result<Offer, Refusal> {
        let gang = self.jobs[job].gang.clone();
        let whole = match self.offer_for(job, queue, &gang) {
            Err(refusal) if gang.spare_pods() > 0 => refusal,
            settled => return settled,
        };
        let (mut too_few, mut enough) = (0, gang.spare_pods());
        let without = |scheduler: &mut Self, pods| {
            let smaller = scheduler.gangs.reduced(&gang, pods, &mut scheduler.units);
            scheduler.offer_for(job, queue, &smaller)
        };
        let mut best = without(self, enough).map_err(|mut smallest| {
            // The whole gang may come to preempt while the smallest only waits for others to leave.
            smallest.conditions.extend(whole.conditions);
            Refusal { rank: smallest.rank.min(whole.rank), ..smallest }
        })?;
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            match without(self, middle) {
                Ok(offer) => (best, enough) = (offer, middle),
                Err(_) => too_few = middle,
            }
        }
        Ok(best)
    }

    /// Goes through the flavors as the queue's `flavorFungibility` says.
    fn offer_for(&mut self, job: JobId, queue: OwnerId, gang: &Gang) -> Result<Offer, Refusal> {
        let (route, turn) = (self.route(queue, gang), self.jobs[job].turn);
        let rules = self.queues[queue].spec.fungibility;
        let settles = |offer: &Offer| !(offer.rank.borrows && rules.try_next_before_borrowing);
        let (mut conditions, mut unfit) = (Vec::new(), Vec::new());
        let (mut by_borrowing, mut by_both) = (None, None);
        for choice in &route.choices {
            let offer = match self.fit(job, queue, choice, self.view(job, queue, choice)) {
                Some(slots) => {
                    let act = Act::Admit(Plan { queue, choice: choice.clone(), slots });
                    Some(Offer { job, rank: self.rank(queue, &choice.charge, turn), act })
                }
                None if rules.preempt_before_trying_next => {
                    self.preemption(job, queue, choice, &mut conditions)
                }
                None => None,
            };
            match offer {
                Some(offer) if settles(&offer) => return Ok(offer),
                Some(offer @ Offer { act: Act::Admit(_), .. }) => by_borrowing = by_borrowing.or(Some(offer)),
                Some(offer) => by_both = by_both.or(Some(offer)),
                None => unfit.push(choice),
            }
        }
        if !rules.preempt_before_trying_next && (by_borrowing.is_none() || rules.prefer_preemption) {
            for choice in &unfit {
                match self.preemption(job, queue, choice, &mut conditions) {
                    Some(offer) if !offer.rank.borrows => return Ok(offer),
                    offer => by_both = by_both.or(offer),
                }
            }
        }
        by_borrowing.or(by_both).ok_or_else(|| {
            // Evicting others may bring its queue back within its quota.
            let plain = unfit
                .iter()
                .filter(|_| conditions.is_empty())
                .map(|choice| self.rank(queue, &choice.charge, turn));
            let rank = plain.min().unwrap_or(Rank::best(turn));
            unfit.iter().for_each(|choice| self.condition_for(job, queue, choice, &mut conditions));
            Refusal { conditions, rank }
        })
    }

    /// The offer of the first member that is short enough to pass the reservations in its head's way.
    pub(super) fn backfill(
        &mut self,
        class: ClassId,
        queue: OwnerId,
        refusal: &mut Refusal,
    ) -> Option<Offer> {
        let members = &self.classes[class];
        let (mut last, &(shortest, quickest)) = (members.head()?, members.spans.first()?);
        let mut too_long = self.jobs[last.job].span.unwrap_or(Span::MAX);
        if self.reservations.is_empty() || shortest >= too_long {
            return None;
        }
        if let Err(also) = self.offer(quickest, queue) {
            refusal.conditions.extend(also.conditions);
            return None;
        }
        loop {
            let mut rest = self.classes[class].members.range(last..);
            let shorter =
                rest.find_map(|turn| Some((*turn, self.jobs[turn.job].span.filter(|s| *s < too_long)?)));
            let Some(next) = shorter else { return self.offer(quickest, queue).ok() };
            (last, too_long) = next;
            if let Ok(offer) = self.offer(last.job, queue) {
                return Some(offer);
            }
        }
    }

    /// Slots for the gang, if there is quota and room for it in this view.
    pub(super) fn fit(&self, job: JobId, queue: OwnerId, choice: &Choice, view: View) -> Option<GangSlots> {
        if let Some(plan) = self.reserved_plan(job, choice)
            && self.holds(plan, View { as_reserved: true, ..view })
        {
            return Some(plan.slots.clone());
        }
        self.has_quota(queue, choice, &view).then(|| self.find_slots(job, queue, choice, view))?
    }

    pub(super) fn has_quota(&self, queue: OwnerId, choice: &Choice, view: &View) -> bool {
        self.ledger.shortage(queue, &choice.charge, view).is_none()
            && !self.ledger.is_withheld(queue, &choice.charge)
    }

    pub(super) fn find_slots(
        &self,
        job: JobId,
        queue: OwnerId,
        choice: &Choice,
        view: View,
    ) -> Option<GangSlots> {
        let (avoid, parts) = (&self.jobs[job].avoid, self.queues[queue].parts(choice));
        let avoided = |node| avoid.contains(self.room.node_infos.key(node));
        let placer = Placer::new(&self.room, &self.pools, parts, view);
        Placer { avoid: if avoid.is_empty() { None } else { Some(&avoided) }, ..placer }.place()
    }

    pub(super) fn holds(&self, plan: &Plan, view: View) -> bool {
        self.ledger.shortage(plan.queue, &plan.choice.charge, &view).is_none()
            && Placer::new(&self.room, &self.pools, &plan.choice.parts, view).holds(&plan.slots)
    }

    /// Whether the configuration still allows a plan that was made for a waiting workload.
    pub(super) fn is_current(&mut self, job: JobId, plan: &Plan) -> bool {
        let Plan { queue, choice, slots } = plan;
        self.locals[self.jobs[job].local].open_to == Some(*queue)
            && self.queues[*queue].parts(choice).len() == slots.len()
            && self.route(*queue, &choice.gang).choices.iter().any(|current| current.serial == choice.serial)
    }

    /// What is free for the workload to start now.
    pub(super) fn view(&self, job: JobId, queue: OwnerId, choice: &Choice) -> View {
        let own = self.reservations.of(job).map(|reservation| reservation.seniority);
        View { own, ..View::new(Tense::Both, self.planned_stay(job, queue, choice).from(self.now)) }
    }

    pub(super) fn planned_stay(&self, job: JobId, queue: OwnerId, choice: &Choice) -> PlannedStay {
        let (job, queue) = (&self.jobs[job], &self.queues[queue]);
        // A time limit counts from admission, and nobody knows how long the checks take.
        let span = job.span.filter(|_| queue.checks(choice).next().is_none()).unwrap_or(Span::MAX);
        if job.preemptible {
            PlannedStay::Filler(queue.spec.min_runtime.unwrap_or_default().min(span))
        } else {
            PlannedStay::For(span)
        }
    }
}
