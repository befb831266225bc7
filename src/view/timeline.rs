//! What has happened to a job, from its attempts and its conditions.

use super::records::{JobRecord, WorkloadRecord};
use super::{JobView, Kind};
use crate::api::attempt::Attempt;
use crate::api::time::to_model;
use crate::model::Time;

type Entry = (Time, String);

/// The changes of which conditions keep the time. They all belong to the latest attempt.
#[derive(Clone, Debug)]
pub(super) struct Moments {
    deployed: Option<Time>,
    running: Option<Time>,
    evicted: Option<Entry>,
}

impl Moments {
    pub(super) fn of(job: &JobRecord, workload: Option<&WorkloadRecord>) -> Self {
        let eviction = workload.and_then(|workload| workload.own.holding("Evicted"));
        Self {
            deployed: job.since("ResourcesDeployed"),
            running: job.since("PodsReady").or(job.since("Running")),
            evicted: eviction
                .map(|it| (to_model(&it.last_transition_time), format!("Evicted: {}", it.message))),
        }
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.running.map(|time| (time, "Running".into())).into_iter().chain(self.evicted.clone())
    }
}

impl JobView {
    /// What is known to have happened, oldest first.
    pub fn timeline(&self) -> Vec<Entry> {
        let by = self.user.as_ref().map(|user| format!(" by {user}")).unwrap_or_default();
        // Times have whole seconds, so entries are made in the order in which things must have happened.
        let mut timeline = vec![(self.created, format!("Submitted{by}"))];
        let last = self.attempts.last();
        let open = self.attempt.filter(|number| last.is_none_or(|last| last.number < *number));
        let present = self.present_admission(open.is_some());
        let admitted = self.admitted.map(|time| {
            (time, format!("Admitted to {}", self.cluster_queue.as_deref().unwrap_or("its queue")))
        });
        for (at, attempt) in self.attempts.iter().enumerate() {
            let (number, started) = (attempt.number, attempt.started_at.as_ref().map(to_model));
            if present == Some(at) {
                timeline.extend(admitted.clone());
            } else if self.begins_an_admission(at) {
                timeline.extend(admission_of(attempt).map(|time| (time, "Admitted".into())));
            }
            timeline.extend(started.map(|time| (time, format!("Attempt {number} began"))));
            if open.is_none() && at + 1 == self.attempts.len() {
                timeline.extend(self.moments.entries());
            }
            timeline
                .push((to_model(&attempt.ended_at), format!("Attempt {number} ended: {}", attempt.message)));
        }
        timeline.extend(admitted.filter(|_| present.is_none()));
        if let Some(number) = open.filter(|_| last.is_some()) {
            let began = if self.kind == Kind::WRAPPER { self.moments.deployed } else { self.admitted };
            timeline.extend(began.map(|time| (time, format!("Attempt {number} began"))));
        }
        if open.is_some() || last.is_none() {
            timeline.extend(self.moments.entries());
        }
        let resizes = self.elastic.iter().flat_map(|elastic| &elastic.resizes);
        timeline.extend(resizes.filter_map(|it| Some((to_model(it.at.as_ref()?), it.sentence()))));
        timeline.extend(self.finished.map(|time| (time, format!("{:?}", self.state))));
        timeline.sort_by_key(|(time, _)| *time);
        timeline
    }

    /// Only an AppWrapper starts again within an admission, and only after a fault.
    fn may_restart_after(&self, attempt: &Attempt) -> bool {
        self.kind == Kind::WRAPPER && attempt.is_fault()
    }

    fn begins_an_admission(&self, at: usize) -> bool {
        let before = at.checked_sub(1).map(|before| &self.attempts[before]);
        before.is_none_or(|it| !self.may_restart_after(it) || it.admitted_at != self.attempts[at].admitted_at)
    }

    /// Where among the ended attempts the admission that it still has began.
    fn present_admission(&self, has_open_attempt: bool) -> Option<usize> {
        self.attempts.last().filter(|last| !has_open_attempt || self.may_restart_after(last))?;
        let first = (0..self.attempts.len()).rfind(|at| self.begins_an_admission(*at))?;
        (admission_of(&self.attempts[first])? >= self.admitted?).then_some(first)
    }
}

fn admission_of(attempt: &Attempt) -> Option<Time> {
    attempt.admitted_at.as_ref().or(attempt.started_at.as_ref()).map(to_model)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::Cache;
    use super::super::samples::{Sample, at, condition};

    /// Of a job that was last admitted at second 10. Each attempt is its cause, admission, start and end.
    fn story(attempts: &[(&str, i64, i64, i64)]) -> String {
        let (mut cache, mut sample) = (Cache::whole(), Sample::running("lab", "fit"));
        let attempt = |(number, (cause, admitted, started, ended)): (u32, &(&str, i64, i64, i64))| {
            json!({
                "number": number, "cause": cause, "message": cause, "clusterFault": false,
                "admittedAt": at(*admitted), "startedAt": at(*started), "endedAt": at(*ended),
            })
        };
        let status = &mut sample.wrapper["status"];
        status["attempts"] = (1..).zip(attempts).map(attempt).collect();
        status["attempt"] = json!(attempts.len() + 1);
        status["conditions"] = json!(["ResourcesDeployed", "PodsReady"].map(|name| condition(name, "", "")));
        sample.add_to(&mut cache);
        let timeline = cache.jobs(at(60))[0].timeline();
        Vec::from_iter(timeline.into_iter().map(|(_, text)| text.replace("Attempt ", ""))).join("; ")
    }

    #[test]
    fn every_admission_is_told_once_and_in_order() {
        assert_eq!(story(&[]), "Submitted; Admitted to shared; Running");
        assert_eq!(
            story(&[("Crash", 1, 1, 2), ("Lost", 1, 3, 4), ("Suspended", 6, 6, 7)]),
            "Submitted; Admitted; 1 began; 1 ended: Crash; 2 began; 2 ended: Lost; \
             Admitted; 3 began; 3 ended: Suspended; Admitted to shared; 4 began; Running"
        );
    }

    #[test]
    fn within_one_second_a_restart_is_no_admission_and_a_return_to_the_queue_is_one() {
        assert_eq!(
            story(&[("Crash", 10, 10, 10)]),
            "Submitted; Admitted to shared; 1 began; 1 ended: Crash; 2 began; Running"
        );
        assert_eq!(
            story(&[("Suspended", 10, 10, 10)]),
            "Submitted; Admitted; 1 began; 1 ended: Suspended; Admitted to shared; 2 began; Running"
        );
    }
}
