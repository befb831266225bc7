//! Learns from dry runs how the cluster will change a job's pods. Look-alike jobs share an answer.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::Reconciler;
use crate::api::kueue::Workload;
use crate::api::write::{Outcome, Target, Write};
use crate::api::{Json, names};
use crate::controller::commit::{Awaited, Commit};
use crate::jobs::Job;
use crate::jobs::dry_run::{self, Question};
use crate::lifecycle::dispatch;
use crate::lifecycle::request::{Request, repeat_pause};
use crate::lifecycle::workload::{self, FINISHED};
use crate::model::{Blocker, Cause, Name, Span, Time, after};
use crate::translate::real_pods::{self, Patches};

/// How long an answer serves jobs that are submitted later.
const ANSWER_LASTS: Span = Span::minutes(1);
/// Where answers take longer, a job joins its queue before it has one, so that it keeps its turn.
const SLOW: Span = Span::milliseconds(500);
/// How long an answer that has expired is kept, in case the next is a refusal.
const FORGET_AFTER: Span = Span::minutes(5);

#[derive(Default)]
struct Entry {
    namespace: Name,
    /// The last answer. A refusal, as by a full ResourceQuota, leaves it standing.
    patch: Option<Json>,
    refusals: u32,
    /// Why the cluster would have no such pod, however few it had.
    forbidden: Option<String>,
    asked: Time,
    expires: Time,
    /// While it is being asked: the jobs that wait for the answer.
    askers: Vec<Name>,
}

#[derive(Default)]
pub struct DryRuns {
    entries: HashMap<u64, Entry>,
    slow_namespaces: HashSet<Name>,
}

impl DryRuns {
    /// Returns the jobs that waited for it.
    pub fn answered(&mut self, digest: u64, answer: Result<Value, &Outcome>, now: Time) -> Vec<Name> {
        let entry = self.entries.entry(digest).or_default();
        match now - entry.asked > SLOW {
            true => self.slow_namespaces.insert(entry.namespace.clone()),
            false => self.slow_namespaces.remove(&entry.namespace),
        };
        entry.forbidden = match answer {
            // The API server gives a full ResourceQuota no code of its own.
            Err(Outcome::Refused { status: 403, message }) if !message.contains("exceeded quota") => {
                Some(message.clone())
            }
            _ => None,
        };
        let pod = answer.ok();
        entry.refusals = if pod.is_some() { 0 } else { entry.refusals.saturating_add(1) };
        let lasts = if pod.is_some() { ANSWER_LASTS } else { repeat_pause(entry.refusals.saturating_add(2)) };
        entry.expires = after(now, lasts);
        entry.patch = pod.map(|pod| Json::new(&dry_run::answer(&pod))).or(entry.patch.take());
        std::mem::take(&mut entry.askers)
    }

    pub fn forget_old(&mut self, now: Time) {
        self.entries.retain(|_, entry| !entry.askers.is_empty() || now - entry.expires < FORGET_AFTER);
    }

    pub fn is_slow(&self, namespace: &Name) -> bool {
        self.slow_namespaces.contains(namespace)
    }

    /// What pods get has changed, in the namespaces that `is_affected`.
    pub fn expire(&mut self, is_affected: impl Fn(&Name) -> bool) {
        self.entries.retain(|_, entry| !entry.askers.is_empty() || !is_affected(&entry.namespace));
    }
}

/// For which generation of the job its Workload has the answers, and when a refused one is asked again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Answered {
    generation: Option<i64>,
    again_at: Option<Time>,
    at: Time,
}

pub enum RealPods {
    Pending,
    /// The annotation that the Workload should have.
    Known(Option<String>, Answered),
}

impl Reconciler<'_> {
    /// The write that gives a waiting Workload the pods that the cluster would make now.
    pub(super) fn sync_real_pods(&mut self, job: Option<&Job>, workload: &Workload) -> Option<Write> {
        let waits = !workload::is_reserved(workload) && !workload::holds(workload, FINISHED);
        let holds_up_grant = self.state.commit.awaits() == Some(Awaited::DryRun);
        if !waits || (self.state.assumed.grant.is_some() && !holds_up_grant) || !self.needs_dry_run(job) {
            return None;
        }
        let RealPods::Known(wanted, answered) = self.real_pods(job, workload) else { return None };
        if wanted.as_ref() == real_pods::stored(workload) {
            self.state.answered = Some(answered);
            return None;
        }
        Some(Target::of(workload).patch(json!({"metadata": {"annotations": {names::REAL_PODS: wanted}}})))
    }

    /// Whether it is a manager's copy, whose own templates stand in for its job's.
    pub(super) fn is_offer(&self) -> bool {
        self.objects.job().is_none() && self.workload().is_some_and(dispatch::is_offer)
    }

    /// An offer whose pods this cluster forbids is left to the others.
    pub(super) fn forbidden_offer(&mut self, workload: &Workload) -> Option<Blocker> {
        if !self.is_offer() || workload::is_reserved(workload) {
            return None;
        }
        let questions = dry_run::questions_of_offer(workload);
        let mut entries = questions.iter().filter_map(|it| self.dry_runs.entries.get(&it.digest));
        let (why, expires) = entries.find_map(|entry| Some((entry.forbidden.as_ref()?, entry.expires)))?;
        self.clock.reached(expires);
        Some(Blocker::Outside {
            cause: Cause::Never,
            message: format!("the cluster refuses its pods: {}", why.rsplit("is forbidden: ").next()?),
            advice: "correct the job, or have an admin give that cluster what it lacks.".into(),
        })
    }

    pub(super) fn needs_dry_run(&mut self, job: Option<&Job>) -> bool {
        self.state.answered.is_none_or(|answered| {
            answered.generation != job.and_then(|job| job.meta().generation)
                || answered.again_at.is_some_and(|at| self.clock.reached(at))
        })
    }

    /// A dry run that is old or was refused, as by a full ResourceQuota, is made again on admission.
    pub(super) fn check_dry_run(&mut self) {
        let Commit::Unsent { awaits: None, has_repeated_dry_run, .. } = &mut self.state.commit else {
            return;
        };
        let is_stale = |it: Answered| it.again_at.is_some() || self.clock.now - it.at > ANSWER_LASTS;
        if self.state.answered.is_some_and(is_stale) && !std::mem::replace(has_repeated_dry_run, true) {
            (self.state.answered, self.state.retries_dry_run) = (None, true);
        }
        let job = self.objects.job();
        if (job.is_some() || self.is_offer())
            && self.needs_dry_run(job)
            && let Commit::Unsent { awaits, .. } = &mut self.state.commit
        {
            *awaits = Some(Awaited::DryRun);
        }
    }

    pub(super) fn real_pods(&mut self, job: Option<&Job>, workload: &Workload) -> RealPods {
        let (mut patches, mut asks, mut is_pending, mut again_at) = (Patches::new(), Vec::new(), false, None);
        let retries = std::mem::take(&mut self.state.retries_dry_run);
        let may_ask = std::mem::take(&mut self.state.wants_dry_run);
        let (id, namespace) = (&self.objects.id, &self.objects.namespace);
        let questions = match job {
            // This cluster cannot say what another will make of its pods.
            Some(job) if job.is_dispatched() => Vec::new(),
            Some(job) => dry_run::questions(job, self.config).unwrap_or_default(),
            None => dry_run::questions_of_offer(workload),
        };
        for Question { pod_set, digest, pod } in questions {
            let entry = self.dry_runs.entries.entry(digest).or_default();
            if retries && entry.refusals > 0 {
                entry.expires = self.clock.now;
            }
            if self.clock.now >= entry.expires && entry.askers.is_empty() && !may_ask {
                // A slow pod webhook must not hold up the narrow lane that all waiting jobs share.
                (self.state.wants_dry_run, is_pending) = (true, true);
            } else if self.clock.now >= entry.expires {
                if entry.askers.is_empty() {
                    (entry.namespace, entry.asked) = (namespace.clone(), self.clock.now);
                    asks.push(Request::DryRun { digest, write: Write::create(namespace, pod) });
                }
                entry.askers.push(id.clone());
                is_pending = true;
            } else if entry.refusals > 0 {
                again_at = again_at.max(Some(entry.expires));
            }
            // With no answer, what the Workload has from an earlier one stands.
            let earlier = || real_pods::patches(workload)?.remove(&pod_set);
            let patch = entry.patch.as_ref().map(Json::value).or_else(earlier);
            patches.extend(patch.map(|patch| (pod_set, patch)));
        }
        self.sequences.push(vec![asks]);
        if is_pending {
            return RealPods::Pending;
        }
        again_at.into_iter().for_each(|at| _ = self.clock.reached(at));
        RealPods::Known(
            real_pods::annotation(workload, &patches, &self.setup_cache.environment, self.config),
            Answered { generation: job.and_then(|job| job.meta().generation), again_at, at: self.clock.now },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_forgotten_once_it_is_old_and_nobody_waits_for_it() {
        let (mut dry_runs, now) = (DryRuns::default(), Time::UNIX_EPOCH);
        for digest in 0..3 {
            dry_runs.answered(digest, Ok(json!({"spec": {}})), now);
        }
        dry_runs.entries.get_mut(&2).unwrap().askers.push("job".into());
        dry_runs.forget_old(now + ANSWER_LASTS);
        assert_eq!(dry_runs.entries.len(), 3);
        dry_runs.forget_old(now + ANSWER_LASTS + FORGET_AFTER);
        assert_eq!(Vec::from_iter(dry_runs.entries.keys()), [&2]);
    }
}
