//! The history's database, which fails and loses its replies, and the check that it misses nothing.

use std::collections::BTreeMap;

use serde_json::Value;

use super::api_server::Change;
use super::leader::Signal;
use super::objects::Object;
use super::{Action, World};
use crate::api::history::{AttemptRecord, Entry, Outcome, Receipt};
use crate::api::names;
use crate::model::{Span, Time};

#[derive(Default)]
pub struct Archive {
    /// By the job's UID.
    jobs: BTreeMap<String, Entry>,
    /// With the job's UID, by the Workload's and their number.
    attempts: BTreeMap<(String, u32), (String, AttemptRecord)>,
    /// What the API server saw, by the Workload's UID.
    lives: BTreeMap<String, Life>,
    away_until: Time,
}

#[derive(Default)]
struct Life {
    name: String,
    job: String,
    user: String,
    /// When each admission began, and when it was seen to be over.
    admissions: Vec<(Time, Option<Time>)>,
    has_succeeded: bool,
    /// Someone took its finalizer, so a leader may never have seen its end.
    was_forced: bool,
}

fn admitted_at(workload: &Value) -> Option<Time> {
    let admitted = workload.items("/status/conditions").iter().find(|it| it["type"] == "Admitted")?;
    admitted.time("/lastTransitionTime").filter(|_| workload.holds("Admitted") && !workload.holds("Finished"))
}

impl World {
    /// It draws on randomness of its own, so that a seed's storm does not depend on it.
    pub(super) fn send_records(&mut self, entries: Vec<Entry>) {
        let at = self.api.now + Span::milliseconds(self.luck().i64(1..400));
        self.at(at, Action::Leader(self.leaders, Signal::Record(entries)));
    }

    fn luck(&self) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.api.now.timestamp_millis().unsigned_abs())
    }

    pub(super) fn record(&mut self, leader: u32, entries: Vec<Entry>) {
        let (now, mut luck) = (self.api.now, self.luck());
        if self.is_stormy && now >= self.archive.away_until && luck.u8(..25) == 0 {
            self.archive.away_until = now + Span::seconds(luck.i64(1..40));
        }
        let is_away = now < self.archive.away_until;
        for entry in entries.into_iter().filter(|_| !is_away) {
            for new in &entry.job.attempts {
                let key = (new.workload.clone(), new.number);
                if self.archive.attempts.get(&key).is_none_or(|(_, old)| new.supersedes(old)) {
                    self.archive.attempts.insert(key, (entry.job.uid.clone(), new.clone()));
                }
            }
            if self.archive.jobs.get(&entry.job.uid).is_none_or(|old| entry.supersedes(old)) {
                self.archive.jobs.insert(entry.job.uid.clone(), entry);
            }
        }
        let is_lost = is_away || (self.is_stormy && luck.u8(..10) == 0);
        let receipt = if is_lost { Receipt::Failed } else { Receipt::Stored };
        self.at(now + Span::milliseconds(5), Action::Leader(leader, Signal::Recorded(receipt)));
    }

    pub(super) fn note_admissions(&mut self, actor: super::Actor, change: &Change) {
        let [before, after] = [&change.before, &change.after].map(|object| object.as_deref());
        let Some(workload) = after.or(before).filter(|_| change.key.0 == "Workload") else { return };
        let life = self.archive.lives.entry(workload.uid().into()).or_default();
        let metadata = &workload["metadata"];
        life.name = workload.name().into();
        life.job = metadata["labels"][names::JOB_UID].as_str().unwrap_or(workload.uid()).into();
        life.user = metadata["annotations"][names::USER].as_str().unwrap_or_default().into();
        let is_held = |workload: Option<&Value>| {
            workload.is_some_and(|it| !it.items("/metadata/finalizers").is_empty())
        };
        life.was_forced |= actor == super::Actor::Others && is_held(before) && !is_held(after);
        let is_success = |it: &Value| it["type"] == "Finished" && it["reason"] == "Succeeded";
        life.has_succeeded |= workload.items("/status/conditions").iter().any(is_success);
        match (before.and_then(admitted_at), after.and_then(admitted_at)) {
            (None, Some(at)) => life.admissions.push((at, None)),
            (Some(_), None) => {
                life.admissions.last_mut().into_iter().for_each(|last| last.1 = Some(change.at))
            }
            _ => {}
        }
    }

    /// Every job is there and over, and the attempts of each admission follow each other with no gap or overlap.
    pub(super) fn check_history(&self) -> Result<(), String> {
        let Archive { jobs, attempts, lives, .. } = &self.archive;
        for (uid, life) in lives.iter().filter(|(_, life)| !life.was_forced) {
            let broken = |what: String| Err(format!("the history of {} {what}", life.name));
            let is_only_life = lives.values().filter(|other| other.job == life.job).count() == 1;
            match jobs.get(&life.job).map(|entry| &entry.job) {
                None => return broken("is missing".into()),
                Some(job) if is_only_life && (!job.state.is_over() || job.user != life.user) => {
                    return broken(format!("is {} and by {:?}", job.state, job.user));
                }
                Some(job) if is_only_life && life.has_succeeded && job.state != Outcome::Succeeded => {
                    return broken(format!("calls a success {}", job.state));
                }
                Some(_) => {}
            }
            let own = attempts.range((uid.clone(), 0)..=(uid.clone(), u32::MAX));
            let own: Vec<&AttemptRecord> = own.map(|(_, (_, attempt))| attempt).collect();
            // An attempt either follows the one before it, or is the first of the next admission.
            let mut admissions = life.admissions.iter().peekable();
            let mut current: Option<(Time, Option<Time>)> = None;
            for attempt in &own {
                let seen_over = match (admissions.next_if(|it| it.0 == attempt.started_at), current) {
                    (Some((_, seen_over)), _) => *seen_over,
                    (None, Some((reached, seen_over))) if reached == attempt.started_at => seen_over,
                    _ => return broken(format!("has an attempt that nothing admitted: {attempt:?}")),
                };
                let most = (attempt.ended_at - attempt.started_at).num_seconds() * i64::from(attempt.gpus);
                if !attempt.outcome.is_over()
                    || Some(attempt.ended_at) > seen_over
                    || attempt.gpu_seconds > most
                {
                    return broken(format!("counts more than was held: {attempt:?}"));
                }
                current = Some((attempt.ended_at, seen_over));
            }
            if let Some((at, _)) = admissions.next() {
                return broken(format!("lacks the admission at {at}: {own:?}"));
            }
        }
        Ok(())
    }
}
