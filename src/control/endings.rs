//! What is learnt from how a batch ended. A reply never says what an object now is; the watch does.

use super::Controller;
use super::agenda::Key;
use super::batch::{Ending, Report};
use super::family::Family;
use crate::api::write::{Outcome, Target, Verb};
use crate::lifecycle::appwrapper::Refusal;
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::workload;
use crate::metrics::names;
use crate::model::Time;

impl Controller {
    pub(super) fn ended(&mut self, Report { key, lane, endings }: Report, now: Time) {
        let failed = !endings.iter().all(Ending::is_success);
        let mut versions = Vec::new();
        for ending in &endings {
            if let Ending::DryRun { digest, pod } = ending {
                let pod = pod.as_ref().and_then(|pod| serde_json::from_str(pod.get()).ok());
                self.store.touched.extend(self.store.dry_runs.answered(*digest, pod, now));
            }
            let Ending::Wrote { target, is_component, outcome, .. } = ending else { continue };
            self.counters.add(&names::WRITES, &[("outcome", outcome.name())], 1.0);
            if let Outcome::Stored(version @ 1..) = outcome {
                versions
                    .extend(self.feeds.carrying(&target.kind, *is_component).map(|feed| (feed, *version)));
            }
        }
        if let Key::Family(id) = &key
            && let Some(family) = self.store.families.get_mut(id)
        {
            endings.into_iter().for_each(|ending| learn(family, ending, now));
            // After a failure the agenda's pause applies.
            if !failed {
                self.store.touched.insert(id.clone());
            }
        }
        self.agenda.finish(key, lane, versions, failed, now);
    }
}

fn learn(family: &mut Family, ending: Ending, now: Time) {
    let attempt = &mut family.memo.attempt;
    let (verb, target, is_component, outcome) = match ending {
        Ending::Exists(exists) => return attempt.findings.missing |= exists == Some(false),
        Ending::DryRun { .. } => return,
        Ending::Heard(logs) => return attempt.findings.logs = Some(logs),
        Ending::Wrote { verb, target, is_component, outcome } => (verb, target, is_component, outcome),
    };
    let refusal = match &outcome {
        Outcome::Refused { message, .. } => Some(message.clone()),
        _ => None,
    };
    match (verb, target.kind.name.as_str()) {
        (Verb::Delete, _) => {
            let is_gone =
                outcome == Outcome::Stored(0) || (outcome == Outcome::Outdated && target.version.is_empty());
            attempt.deleted.extend(is_gone.then_some(target.uid));
        }
        (Verb::Create, _) if is_component => {
            attempt.findings.component_refusal = component_refusal(&target, outcome, &family.objects.id);
        }
        // Its name is another object's now.
        (Verb::Patch, _) if is_component => {
            attempt.findings.missing |= match outcome {
                Outcome::Refused { status: 422, message } => message.contains("metadata.uid"),
                other => other == Outcome::Outdated,
            };
        }
        (Verb::Create, "Pod" | "Service") => match outcome {
            Outcome::Refused { message, .. } => attempt.findings.pod_refusal = Some(message),
            Outcome::Taken { controller: None } if target.kind.name == "Pod" => {
                attempt.findings.pod_refusal = Some(taken(&target))
            }
            _ => {}
        },
        (Verb::Create, "Workload") => family.memo.job_refusal = refusal,
        (Verb::PutStatus, "Workload") => status_ended(family, outcome, now),
        (Verb::Patch, _) if *target.uid == *family.objects.id => {
            let is_start = family.objects.workload.as_deref().is_some_and(workload::may_run)
                && family.objects.job().is_some_and(|job| job.is_suspended());
            family.memo.job_refusal = refusal.filter(|_| is_start);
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
            Some(Refusal { message, fatal: matches!(status, 404 | 405 | 422) })
        }
        // One that has another owner may be on its way out with that owner.
        Outcome::Taken { controller } if controller.as_deref() != Some(wrapper) => {
            Some(Refusal { message: taken(target), fatal: controller.is_none() })
        }
        _ => None,
    }
}

fn status_ended(Family { memo, .. }: &mut Family, outcome: Outcome, now: Time) {
    match outcome {
        Outcome::Unknown(_) => memo.commit.lose_reply(),
        Outcome::Refused { message, .. } if memo.intent.grant.is_some() => memo.commit.refuse(message, now),
        Outcome::Refused { message, .. } if memo.intent.moved.is_some() => {
            memo.intent.evict.get_or_insert(Evict::unstorable(&message));
        }
        _ => {}
    }
}
