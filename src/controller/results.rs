//! What is learnt from how a batch ended. A reply never says what an object now is; the watch does.

use super::Controller;
use super::batch::{Report, Response};
use super::entry::JobEntry;
use super::work_queue::{EXPECTATION_LIMIT, Key};
use crate::api::names::PLACEHOLDER_PREFIX;
use crate::api::watch::version_number;
use crate::api::write::{Outcome, Target, Verb};
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::workload;
use crate::metrics::names;
use crate::model::{Time, after};
use crate::operators::appwrapper::Refusal;

impl Controller {
    pub(super) fn ended(&mut self, Report { key, lane, results }: Report, now: Time) {
        let failed = !results.iter().all(Response::is_success);
        let mut versions = Vec::new();
        for result in &results {
            if let Response::DryRun { digest, pod } = result {
                let pod = pod.as_ref().map(|pod| serde_json::from_str(pod.get()).unwrap_or_default());
                self.cache.touched.extend(self.cache.dry_runs.answered(*digest, pod, now));
            }
            let Response::Wrote { target, is_component, outcome, .. } = result else { continue };
            self.counters.add(&names::WRITES, &[("outcome", outcome.name())], 1.0);
            if let Outcome::Stored(version @ 1..) = outcome {
                versions.extend(
                    self.watches.carrying(&target.kind, *is_component).map(|watch| (watch, *version)),
                );
            }
        }
        if let Key::JobEntry(id) = &key
            && let Some(entry) = self.cache.jobs.get_mut(id)
        {
            results.into_iter().for_each(|result| learn(entry, result, now));
            // After a failure the work queue's pause applies.
            if !failed {
                self.cache.touched.insert(id.clone());
            }
        }
        self.work_queue.finish(key, lane, versions, failed, now);
    }
}

fn learn(entry: &mut JobEntry, result: Response, now: Time) {
    let attempt = &mut entry.state.attempt;
    let (verb, target, is_component, outcome) = match result {
        Response::Exists(exists) => return attempt.observed.missing |= exists == Some(false),
        Response::DryRun { .. } => return,
        Response::Heard(logs) => return attempt.observed.logs = Some(logs),
        Response::Wrote { verb, target, is_component, outcome } => (verb, target, is_component, outcome),
    };
    let refusal = match &outcome {
        Outcome::Refused { message, .. } => Some(message.clone()),
        _ => None,
    };
    if matches!(
        (verb, &*target.kind.name, &outcome),
        (Verb::Create | Verb::Patch, "Pod", Outcome::Unknown(_))
    ) {
        entry.state.pod_in_doubt_until = Some(after(now, EXPECTATION_LIMIT));
    }
    match (verb, target.kind.name.as_str()) {
        (Verb::Delete, _) => {
            let is_gone =
                outcome == Outcome::Stored(0) || (outcome == Outcome::Outdated && target.version.is_empty());
            attempt.deleted.extend(is_gone.then_some(target.uid));
        }
        (Verb::Create, _) if is_component => {
            attempt.observed.component_refusal = component_refusal(&target, outcome, &entry.objects.id);
        }
        (Verb::Patch, _) if is_component => attempt.observed.missing |= outcome == Outcome::Outdated,
        (Verb::Create | Verb::Apply, "PodTemplate" | "ProvisioningRequest" | "PriorityClass")
            if !is_component =>
        {
            entry.state.demand_refusal = refusal;
        }
        (Verb::Create, "Pod") if target.name.starts_with(PLACEHOLDER_PREFIX) => {
            entry.state.demand_refusal = refusal
        }
        (Verb::Create, "Pod" | "Service") => match outcome {
            Outcome::Refused { message, .. } => attempt.observed.pod_refusal = Some(message),
            Outcome::Taken { controller: None } if target.kind.name == "Pod" => {
                attempt.observed.pod_refusal = Some(taken(&target))
            }
            _ => {}
        },
        (Verb::Create, "Workload") => {
            // The Workload that exists may be from an earlier try, which had other answers.
            entry.state.answered.take_if(|_| !matches!(outcome, Outcome::Stored(_)));
            entry.state.job_refusal = refusal;
        }
        (Verb::Create, "AppWrapper") => entry.state.job_refusal = refusal,
        (Verb::PutStatus, "Workload") => status_ended(entry, outcome, now),
        (Verb::PutStatus | Verb::PatchStatus, _)
            if outcome == Outcome::Stored(version_number(&target.version)) =>
        {
            entry.state.dispatch.mirrored.iter_mut().for_each(|(_, is_futile)| *is_futile = true);
        }
        (Verb::Patch, _) if *target.uid == *entry.objects.id => {
            let is_start = entry.objects.workload.as_deref().is_some_and(workload::may_run)
                && entry.objects.job().is_some_and(|job| job.is_suspended());
            entry.state.job_refusal = refusal.filter(|_| is_start);
        }
        _ => {}
    }
}

fn taken(target: &Target) -> String {
    format!("{} {} already exists and belongs to something else", target.kind.name, target.name)
}

fn component_refusal(target: &Target, outcome: Outcome, wrapper: &str) -> Option<Refusal> {
    match outcome {
        Outcome::Refused { status, message } => {
            let message = format!("{} {}: {message}", target.kind.name, target.name);
            Some(Refusal { message, fatal: matches!(status, 404 | 405 | 422) })
        }
        // One that has another owner may be on its way out with that owner.
        Outcome::Taken { controller } if controller.as_deref() != Some(wrapper) => {
            Some(Refusal { message: taken(target), fatal: controller.is_none() })
        }
        _ => None,
    }
}

fn status_ended(JobEntry { state, .. }: &mut JobEntry, outcome: Outcome, now: Time) {
    match outcome {
        Outcome::Unknown(_) => state.commit.lose_reply(),
        Outcome::Refused { message, .. } if state.assumed.grant.is_some() => {
            state.commit.refuse(message, now)
        }
        Outcome::Refused { message, .. } if state.assumed.moved.is_some() => {
            state.assumed.evict.get_or_insert(Evict::unstorable(&message));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::write::Kind;

    #[test]
    fn a_pod_may_exist_if_its_create_got_no_reply() {
        let is_in_doubt = |outcome| {
            let mut entry = JobEntry { objects: Default::default(), state: Default::default() };
            let target = Target::named(Kind::pod(), "team", "train-master-0", "");
            let wrote = Response::Wrote { verb: Verb::Create, target, is_component: false, outcome };
            learn(&mut entry, wrote, Time::UNIX_EPOCH);
            entry.state.pod_in_doubt_until.is_some()
        };
        assert!(is_in_doubt(Outcome::Unknown("no reply".into())) && !is_in_doubt(Outcome::Stored(7)));
    }

    #[test]
    fn a_workload_that_exists_already_is_not_taken_to_have_the_latest_dry_run() {
        let keeps_answer = |outcome| {
            let mut entry = JobEntry { objects: Default::default(), state: Default::default() };
            entry.state.answered = Some(Default::default());
            let target = Target::named(Kind::new("kueue.x-k8s.io/v1beta2", "Workload"), "team", "train", "");
            learn(
                &mut entry,
                Response::Wrote { verb: Verb::Create, target, is_component: false, outcome },
                Time::UNIX_EPOCH,
            );
            entry.state.answered.is_some()
        };
        assert!(keeps_answer(Outcome::Stored(7)) && !keeps_answer(Outcome::Taken { controller: None }));
    }

    #[test]
    fn a_pod_may_run_unseen_if_its_create_or_release_got_no_reply() {
        let is_in_doubt = |verb| {
            let mut entry = JobEntry { objects: Default::default(), state: Default::default() };
            let (target, outcome) =
                (Target::named(Kind::new("v1", "Pod"), "team", "pod", "1"), Outcome::Unknown("lost".into()));
            learn(
                &mut entry,
                Response::Wrote { verb, target, is_component: false, outcome },
                Time::UNIX_EPOCH,
            );
            entry.state.pod_in_doubt_until.is_some()
        };
        assert_eq!([Verb::Create, Verb::Patch, Verb::Delete].map(is_in_doubt), [true, true, false]);
    }
}
