//! What a queue would do now: start a workload, preempt for one, or reserve for one.

use super::base::{Charge, ClassId, OwnerId, WorkloadKey};
use super::cache::{Cache, Plan, Request};
use super::explain::Explainer;
use super::flavors::Choices;
use super::preemption::{History, Targets};
use super::queue::{Conditions, Queues, Rank, Timer, WakeCondition};
use super::resize::find_targets;
use super::workloads::Turn;
use crate::model::{Preemption, Span, Strategy, Victims, after};

pub struct Offer {
    pub workload: WorkloadKey,
    pub rank: Rank,
    pub act: Act,
}

pub enum Act {
    Admit(Plan),
    Preempt(Targets),
    Reserve,
}

pub struct Refusal {
    conditions: Vec<WakeCondition>,
    /// The best rank that it can have when one of them holds.
    rank: Rank,
}

/// One look at one queue. It parks what does not fit, and leaves the ledgers as they were.
pub struct Offers<'a> {
    pub queue: OwnerId,
    pub cache: &'a mut Cache,
    pub queues: &'a mut Queues,
    pub explainer: &'a mut Explainer,
    pub history: &'a History,
}

impl Offers<'_> {
    /// What the first workload of the line that can do anything would do. Those before it are parked.
    pub fn best(&mut self) -> Option<Offer> {
        let spec = self.cache.queue(self.queue);
        let (mut strict, mut may_reserve) =
            (spec.strategy == Strategy::StrictFifo, spec.reserve_after.is_some());
        let mut best: Option<Offer> = None;
        for (class, head) in self.queues.line_of(self.cache, self.queue) {
            if best.as_ref().is_some_and(|offer| self.place(offer.workload) <= self.place(head)) {
                break;
            }
            let is_awake =
                self.cache.nominations().of(head).is_none() && self.queues.try_waking(self.cache, class);
            let refusal = match is_awake.then(|| self.of(head)) {
                Some(Ok(offer)) => return Some(offer),
                tried => tried.and_then(Result::err),
            };
            if may_reserve && let Some(offer) = self.reservation(head, &mut may_reserve) {
                return Some(offer);
            }
            // Passing the holder of a reservation is what the reservation is for.
            strict = strict && self.cache.reservations().holder_in(self.queue).is_none();
            if let Some(mut refusal) = refusal {
                match (!strict).then(|| self.backfill(class, &mut refusal)).flatten() {
                    Some(offer) => {
                        best = best.into_iter().chain([offer]).min_by_key(|it| self.place(it.workload))
                    }
                    None => self.queues.park(class, refusal.rank, &refusal.conditions),
                }
            }
            if strict {
                self.queues.notice_head(class);
                break;
            }
        }
        best
    }

    fn place(&self, key: WorkloadKey) -> (u64, Turn) {
        self.queues.place_in_line(self.cache, self.queue, key)
    }

    /// With partial admission, it is the offer for the most pods that have one. An elastic gang asks for its fewest.
    pub fn of(&mut self, key: WorkloadKey) -> Result<Offer, Refusal> {
        let (mut too_few, mut enough) = (0, self.cache[key].pod_sets.spare_pods());
        if self.cache[key].elastic.is_some() {
            return self.without(key, enough);
        }
        let whole = match self.without(key, 0) {
            Err(refusal) if enough > 0 => refusal,
            settled => return settled,
        };
        let mut best = self.without(key, enough).map_err(|mut smallest| {
            // The whole gang may come to preempt while the smallest only waits for others to leave.
            smallest.conditions.extend(whole.conditions);
            Refusal { rank: smallest.rank.min(whole.rank), ..smallest }
        })?;
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            match self.without(key, middle) {
                Ok(offer) => (best, enough) = (offer, middle),
                Err(_) => too_few = middle,
            }
        }
        Ok(best)
    }

    /// Whether it would have an offer if its preemption gates were open.
    pub fn exists_ungated(&mut self, key: WorkloadKey) -> bool {
        let pod_sets = self.cache.ungated(key);
        let choices = self.cache.choices(self.queue, &pod_sets, u64::MAX);
        self.among(key, &choices).is_ok()
    }

    /// Leaves out `fewer` pods.
    fn without(&mut self, key: WorkloadKey, fewer: u64) -> Result<Offer, Refusal> {
        let choices = self.cache.choices(self.queue, &self.cache[key].pod_sets.clone(), fewer);
        self.among(key, &choices)
    }

    /// Goes through the flavors as the queue's `flavorFungibility` says.
    ///
    /// Nodes that are there come before nodes that an autoscaler would add, and those before preemption.
    fn among(&mut self, key: WorkloadKey, choices: &Choices) -> Result<Offer, Refusal> {
        if choices.list.first().is_some_and(|choice| self.cache.limit_on(key, choice.pod_sets.gpus).is_some())
        {
            let conditions = vec![WakeCondition::Usage(self.queue)];
            return Err(Refusal { conditions, rank: Rank::best(self.cache[key].turn) });
        }
        let (queue, rules) = (self.queue, self.cache.queue(self.queue).fungibility);
        let (mut conditions, mut unfit) = (Vec::new(), Vec::new());
        let (mut borrowing, mut by_both) = (Vec::new(), None);
        let scaling = choices.list.iter().filter(|choice| choice.scales()).map(|choice| (choice, true));
        for (choice, scales_up) in choices.list.iter().map(|choice| (choice, false)).chain(scaling) {
            let request = match scales_up {
                true => Request::before_scale_up(self.cache, key, queue, choice),
                false => Request::new(self.cache, key, queue, choice),
            };
            let offer = match request.fit(self.cache) {
                Some(slots) => Some(self.offer(&request, Act::Admit(request.plan(slots)))),
                None if choice.scales() && !scales_up && request.has_quota(self.cache) => None,
                None if rules.preempt_before_trying_next => self.preemption(&request, &mut conditions),
                None => None,
            };
            match offer {
                Some(offer) if !(offer.rank.borrows && rules.try_next_before_borrowing) => return Ok(offer),
                Some(offer @ Offer { act: Act::Admit(_), .. }) => {
                    borrowing.push((self.cache.ledger().borrowing_distance(queue, &choice.charge), offer))
                }
                Some(offer) => by_both = by_both.or(Some(offer)),
                None => unfit.push(request),
            }
        }
        // Quota from a nearer cohort has fewer others with a claim to it.
        let by_borrowing =
            borrowing.into_iter().min_by_key(|(distance, _)| *distance).map(|(_, offer)| offer);
        if !rules.preempt_before_trying_next && (by_borrowing.is_none() || rules.prefer_preemption) {
            for request in &unfit {
                match self.preemption(request, &mut conditions) {
                    Some(offer) if !offer.rank.borrows => return Ok(offer),
                    offer => by_both = by_both.or(offer),
                }
            }
        }
        by_borrowing.or(by_both).ok_or_else(|| {
            // Evicting others may bring its queue back within its quota.
            let plain = unfit.iter().filter(|_| conditions.is_empty()).map(|one| Rank::of(self.cache, one));
            let rank = plain.min().unwrap_or(Rank::best(self.cache[key].turn));
            unfit.iter().for_each(|request| WakeCondition::add_for(self.cache, request, &mut conditions));
            Refusal { conditions, rank }
        })
    }

    fn offer(&self, request: &Request, act: Act) -> Offer {
        Offer { workload: request.workload, rank: Rank::of(self.cache, request), act }
    }

    fn preemption(&mut self, request: &Request, conditions: &mut Conditions) -> Option<Offer> {
        // Not even an elastic gang's spare pods are taken.
        if request.choice.pod_sets.is_gated {
            return None;
        }
        let targets =
            find_targets(request, self.cache, self.explainer, self.queues, self.history, conditions)?;
        Some(Offer { workload: request.workload, rank: targets.rank, act: Act::Preempt(targets) })
    }

    /// The offer of the first member that is short enough to pass the reservations in its head's way.
    fn backfill(&mut self, class: ClassId, refusal: &mut Refusal) -> Option<Offer> {
        let members = &self.queues.classes()[class];
        let (mut last, &(shortest, quickest)) = (members.head()?, members.spans.first()?);
        let mut too_long = self.cache[last.workload].span.unwrap_or(Span::MAX);
        if self.cache.reservations().is_empty() || shortest >= too_long {
            return None;
        }
        let preempts = self.cache.queue(self.queue).preemption != Preemption::default();
        if !preempts && refusal.conditions.iter().all(WakeCondition::is_exempt) {
            return None;
        }
        if let Err(also) = self.of(quickest) {
            refusal.conditions.extend(also.conditions);
            return None;
        }
        loop {
            let next = self.queues.classes()[class].members.range(last..).find(|(_, span)| **span < too_long);
            let Some((&turn, &span)) = next else { return self.of(quickest).ok() };
            (last, too_long) = (turn, span);
            if let Ok(offer) = self.of(last.workload) {
                return Some(offer);
            }
        }
    }

    /// Called for the workloads of a line in order, while `open`, which it clears once the queue's
    /// reservation is spoken for.
    fn reservation(&mut self, key: WorkloadKey, open: &mut bool) -> Option<Offer> {
        let (cache, queue) = (&mut *self.cache, self.queue);
        let holder = cache.reservations().holder_in(queue);
        *open = holder.is_none_or(|holder| cache[holder].priority() < cache[key].priority());
        if !*open || cache[key].preemptible || cache.nominations().of(key).is_some() {
            return None;
        }
        let choices = cache.smallest_choices(queue, key);
        let choice =
            choices.list.iter().find(|choice| self.explainer.could_ever_fit(cache, queue, choice))?;
        *open = false;
        let wait = cache.queue(queue).reserve_after?;
        let earned_at = after(cache[key].turn.order.queued_at, wait);
        // The submitter's clock may be ahead of ours.
        if !wait.is_zero() && earned_at > cache.now() {
            self.queues.set_timer(earned_at, Timer::Queue(queue));
            return None;
        }
        let request = Request::new(cache, key, queue, choice);
        (!cache.reservations().is_denied(queue, key)).then(|| self.offer(&request, Act::Reserve))
    }

    /// What the first workload of a strict queue that can do nothing needs of the queue's own quota,
    /// unless it is sure to get that back from borrowers.
    ///
    /// That much is not lent. Otherwise each piece would be lent as it came free, and a workload that
    /// cannot take it back would never have all of them at once.
    pub fn awaited(&mut self) -> Option<Charge> {
        let (cache, queue) = (&mut *self.cache, self.queue);
        let key = self.queues.first_in(cache, queue)?;
        let reclaims =
            cache[key].pod_sets.may_preempt && cache.queue(queue).preemption.reclaim == Victims::Any;
        if reclaims || cache.ledger()[queue].parent.is_none() || cache.nominations().of(key).is_some() {
            return None;
        }
        let choices = cache.smallest_choices(queue, key);
        let is_owned =
            |(cell, amount)| cache.ledger()[queue].account(cell).is_some_and(|own| own.subtree >= amount);
        let mut owned = choices.list.iter().filter(|choice| choice.charge.iter().all(is_owned));
        Some(owned.find(|choice| self.explainer.could_ever_fit(cache, queue, choice))?.charge.clone())
    }
}
