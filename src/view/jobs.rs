//! One line of truth for each job, from the job, its Workload and its queue.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::records::{Kind, Mark, Marks, Submitted, Ticket};
use super::{Board, brief};
use crate::api::appwrapper::{Attempt, Phase};
use crate::api::{names, time};
use crate::model::{Span, Time};

/// In the order in which lists show them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
pub enum State {
    Running,
    /// Admitted, with pods that do not all run yet.
    Starting,
    Retrying,
    Stopping,
    Waiting,
    Held,
    /// Deactivated, as by its time limit, or suspended outside any queue.
    Stopped,
    Failed,
    Succeeded,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Why {
    /// A `model::Cause` while it waits, else the reason of the condition that tells most.
    pub cause: String,
    pub message: String,
    pub advice: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub user: Option<String>,
    pub state: State,
    pub queue: Option<String>,
    pub cluster_queue: Option<String>,
    /// From 1, among the jobs that were read and that wait in the same ClusterQueue.
    pub position: Option<usize>,
    pub priority: Option<i32>,
    pub pods: u32,
    pub gpus: i64,
    pub retries: u32,
    pub borrowing: bool,
    pub time_limit_seconds: Option<i32>,
    pub wait_seconds: i64,
    pub created: Time,
    pub estimated_start: Option<Time>,
    /// When a back-off ends.
    pub retry_at: Option<Time>,
    pub admitted: Option<Time>,
    pub finished: Option<Time>,
    pub why: Option<Why>,
    pub attempt: Option<u32>,
    pub attempts: Vec<Attempt>,
    #[serde(skip)]
    pub held: bool,
    #[serde(skip)]
    moments: Vec<(Time, String)>,
}

impl Board {
    /// Running jobs first, then waiting ones in their queues' order, then finished ones, newest first.
    pub fn jobs(&self, now: Time) -> Vec<Job> {
        let owned =
            self.tickets.values().filter_map(|ticket| Some((ticket.own.owner.as_ref()?.1.as_str(), ticket)));
        let tickets: BTreeMap<_, _> = owned.collect();
        let submitted = self.submitted.values().filter_map(|job| {
            let ticket = tickets.get(job.uid.as_str()).copied();
            (job.kind != Kind::Job || job.queue.is_some() || ticket.is_some()).then_some((job, ticket))
        });
        let is_bare =
            |ticket: &&Ticket| ticket.own.owner.as_ref().is_none_or(|(kind, _)| Kind::parse(kind).is_none());
        let bare = self.tickets.values().filter(is_bare).map(|ticket| (&ticket.own, Some(ticket)));
        let routes: BTreeMap<_, _> = (self.local_queues.values())
            .map(|queue| {
                (
                    (queue.metadata.namespace.as_deref(), queue.metadata.name.as_deref()),
                    &queue.spec.cluster_queue,
                )
            })
            .collect();
        let mut jobs: Vec<_> = submitted.chain(bare).map(|(job, ticket)| Job::of(job, ticket, now)).collect();
        for job in jobs.iter_mut().filter(|job| job.cluster_queue.is_none()) {
            let route = routes.get(&(Some(job.namespace.as_str()), job.queue.as_deref()));
            job.cluster_queue = route.and_then(|name| (*name).clone());
        }
        number(&mut jobs);
        jobs.sort_by_key(|job| {
            let state = if job.state.is_over() { State::Succeeded } else { job.state };
            (state, job.position.unwrap_or(usize::MAX), Reverse(job.finished))
        });
        jobs
    }
}

/// Gives each job that competes for its turn a position.
fn number(jobs: &mut [Job]) {
    jobs.sort_by_cached_key(|job| {
        (Reverse(job.priority), job.created, job.namespace.clone(), job.name.clone())
    });
    let mut lengths = BTreeMap::new();
    for job in jobs.iter_mut().filter(|job| job.state == State::Waiting && job.cause() != "Never") {
        if let (Some(queue), Some(_)) = (&job.cluster_queue, job.priority) {
            job.position = Some(*lengths.entry(queue.clone()).and_modify(|length| *length += 1).or_insert(1));
        }
    }
}

impl State {
    /// Whether it will do nothing more by itself.
    pub fn is_over(self) -> bool {
        self >= Self::Stopped
    }

    fn of(job: &Submitted, ticket: Option<&Ticket>) -> Self {
        let is_queued = ticket.is_some() || job.queue.is_some();
        let is_admitted = ticket.is_some_and(|ticket| ticket.own.marks.holding("Admitted").is_some());
        let is_evicted = ticket.is_some_and(|ticket| ticket.own.marks.holding("Evicted").is_some());
        match (job.phase, &job.outcome) {
            (Some(Phase::Succeeded), _) | (_, Some((true, _))) => Self::Succeeded,
            (Some(Phase::Failed), _) | (_, Some((false, _))) => Self::Failed,
            (Some(Phase::Suspending | Phase::Terminating), _) => Self::Stopping,
            _ if job.deleting || (is_admitted && is_evicted) => Self::Stopping,
            _ if job.held && is_queued && !is_admitted => Self::Held,
            _ if ticket.is_some_and(|ticket| !ticket.active) || (job.suspended && !is_queued) => {
                Self::Stopped
            }
            _ if !is_admitted && (ticket.is_some() || job.suspended) => Self::Waiting,
            (Some(Phase::Resetting), _) => Self::Retrying,
            _ if job.marks.holding("Restarting").is_some() => Self::Retrying,
            _ if job.has_running_pods => Self::Running,
            _ => Self::Starting,
        }
    }
}

impl Why {
    fn new(cause: &str, message: &str, advice: Option<&str>) -> Self {
        Self { cause: cause.into(), message: message.into(), advice: advice.map(Into::into) }
    }

    fn from(mark: &Mark) -> Self {
        let (message, advice) = mark.message.split_once(names::ADVICE).unzip();
        Self::new(&mark.reason, message.unwrap_or(&mark.message), advice)
    }

    fn of(state: State, job: &Submitted, ticket: Option<&Ticket>) -> Option<Self> {
        let none = Marks::default();
        let queued = ticket.map_or(&none, |ticket| &ticket.own.marks);
        let waiting = queued.holding(names::WAITING).or(job.marks.holding(names::WAITING));
        let unhealthy = job.marks.holding("Unhealthy").or(job.marks.holding("Restarting"));
        let last_attempt =
            job.attempts.last().map(|attempt| Self::new(&attempt.cause, &attempt.message, None));
        match state {
            State::Held => {
                let advice = format!("Run `muster release {}`.", job.name);
                Some(Self::new("Held", "The job is on hold.", Some(&advice)))
            }
            State::Waiting => {
                let refusal = queued.find("QuotaReserved").filter(|mark| !mark.holds);
                let silence = "The controller has not looked at this job yet.";
                let advice = "If this lasts, ask an administrator whether muster is running.";
                Some(waiting.or(refusal).map_or(Self::new("Unseen", silence, Some(advice)), Self::from))
            }
            State::Stopping if job.deleting => {
                Some(Self::new("Cancelled", "The job is being deleted.", None))
            }
            State::Stopping => queued.holding("Evicted").or(waiting).map(Self::from),
            State::Stopped if ticket.is_none() => Some(Self::new("Suspended", "Its spec suspends it.", None)),
            State::Stopped => {
                let advice = "Submit it again, or ask an administrator to set spec.active on its Workload.";
                let why = queued.holding("Evicted").map(Self::from);
                let why = why.unwrap_or(Self::new("Deactivated", "Its Workload is deactivated.", None));
                Some(Self { advice: Some(advice.into()), ..why })
            }
            State::Retrying => unhealthy.map(Self::from).or(last_attempt),
            State::Running | State::Starting => unhealthy.map(Self::from),
            State::Failed => {
                let outcome = job.outcome.as_ref().map(|(_, message)| Self::new("Failed", message, None));
                unhealthy.map(Self::from).or(last_attempt).or(outcome)
            }
            State::Succeeded => None,
        }
    }

    /// The cause in plain words, to follow "because".
    pub fn headline(&self) -> Option<&'static str> {
        Some(match self.cause.as_str() {
            "Quota" => "its queue's quota is in use",
            "Capacity" => "the nodes have too little room",
            "Fragmentation" => "of fragmentation: the free room is in pieces too small for it",
            "JobAhead" => "a job ahead of it comes first",
            "Preempting" => "it is preempting other jobs, which are still stopping",
            "Preempted" => "it was preempted",
            "Evicted" => "it was evicted",
            "Backoff" => "it is in back-off",
            "Held" => "it or its queue is held",
            "Checks" => "its admission checks are not ready",
            "Never" => "it can never start as things are",
            _ => return None,
        })
    }
}

impl Job {
    fn of(job: &Submitted, ticket: Option<&Ticket>, now: Time) -> Self {
        let state = State::of(job, ticket);
        let mark = |name: &str| ticket.and_then(|ticket| ticket.own.marks.holding(name));
        let admitted = mark("Admitted").and_then(|mark| mark.since);
        let evicted = mark("Evicted").and_then(|mark| mark.since);
        let own_end = ["Succeeded", "Failed", "Complete"].iter().find_map(|name| job.marks.holding(name));
        let finished = mark("Finished").or(own_end).and_then(|mark| mark.since).or(evicted);
        let is_waiting = matches!(state, State::Waiting | State::Held);
        // After a second admission, the time in between was not all spent waiting.
        let first_start =
            job.attempts.first().and_then(|attempt| attempt.started_at.as_ref()).map(time::to_model);
        let wait = match first_start.into_iter().chain(admitted).min() {
            _ if is_waiting => now - evicted.unwrap_or(job.created),
            Some(start) => start - job.created,
            None => Span::zero(),
        };
        let estimate = ticket.and_then(|ticket| ticket.own.estimated_start).or(job.estimated_start);
        Self {
            kind: job.kind,
            namespace: job.namespace.clone(),
            name: job.name.clone(),
            uid: job.uid.clone(),
            user: job.user.clone(),
            state,
            queue: job.queue.clone().or_else(|| ticket?.own.queue.clone()),
            cluster_queue: ticket.and_then(|ticket| ticket.admitted_to.clone()),
            position: None,
            priority: ticket.map(|ticket| ticket.priority),
            pods: job.pods,
            gpus: i64::try_from(job.gpus.millis() / 1000).unwrap_or(i64::MAX),
            retries: job.retries,
            borrowing: state < State::Waiting && mark(names::BORROWING).is_some(),
            time_limit_seconds: ticket.and_then(|ticket| ticket.time_limit),
            wait_seconds: wait.num_seconds().max(0),
            created: job.created,
            estimated_start: estimate.filter(|_| state == State::Waiting),
            retry_at: ticket.and_then(|ticket| ticket.retry_at).filter(|at| is_waiting && *at > now),
            admitted,
            finished: finished.filter(|_| state.is_over()),
            why: Why::of(state, job, ticket),
            attempt: job.attempt,
            attempts: job.attempts.clone(),
            held: job.held,
            moments: moments(job, ticket),
        }
    }

    pub fn cause(&self) -> &str {
        self.why.as_ref().map_or("", |why| &why.cause)
    }

    /// `in 5m`, for the estimated start or the end of a back-off.
    pub fn starts_in(&self, now: Time) -> Option<String> {
        let start = self.estimated_start.or(self.retry_at)?;
        Some(if start > now { format!("in {}", brief(start - now)) } else { "now".into() })
    }

    /// What is known to have happened, oldest first.
    pub fn timeline(&self) -> Vec<(Time, String)> {
        let by = self.user.as_ref().map(|user| format!(" by {user}")).unwrap_or_default();
        let mut timeline = vec![(self.created, format!("Submitted{by}"))];
        // Times have whole seconds, so ties keep the order in which things must have happened.
        let is_first =
            |time: &Time| self.attempts.first().is_none_or(|first| *time < time::to_model(&first.ended_at));
        timeline.extend(self.moments.iter().filter(|(time, _)| is_first(time)).cloned());
        for attempt in &self.attempts {
            let text = format!("Attempt {} ended: {}", attempt.number, attempt.message);
            timeline.push((time::to_model(&attempt.ended_at), text));
        }
        timeline.extend(self.moments.iter().filter(|(time, _)| !is_first(time)).cloned());
        timeline.extend(self.finished.map(|time| (time, format!("{:?}", self.state))));
        timeline.sort_by_key(|(time, _)| *time);
        timeline
    }
}

/// The changes of which conditions keep the time.
fn moments(job: &Submitted, ticket: Option<&Ticket>) -> Vec<(Time, String)> {
    let mark = |name: &str| ticket?.own.marks.holding(name);
    let queue = ticket.and_then(|ticket| ticket.admitted_to.as_deref()).unwrap_or("its queue");
    let running = job.marks.holding("PodsReady").or(job.marks.holding("Running"));
    let moments = [
        mark("Admitted").map(|mark| (mark.since, format!("Admitted to {queue}"))),
        running.map(|mark| (mark.since, "Running".into())),
        mark("Evicted").map(|mark| (mark.since, format!("Evicted: {}", mark.message))),
    ];
    moments.into_iter().flatten().filter_map(|(time, text)| Some((time?, text))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::samples::{Sample, at, condition};
    use super::*;

    #[test]
    fn positions_go_by_priority_then_age_and_skip_jobs_that_do_not_compete() {
        let mut board = Board::default();
        board.add_local_queue("lab", "shared");
        board.add_local_queue("other", "shared");
        Sample::waiting("lab", "old", "Quota").created(1).add_to(&mut board);
        Sample::waiting("other", "young", "Quota").created(2).add_to(&mut board);
        Sample::waiting("lab", "urgent", "Capacity").created(3).priority(9).add_to(&mut board);
        Sample::waiting("lab", "huge", "Never").add_to(&mut board);
        Sample::waiting("lab", "paused", "Held").annotated(names::HOLD, "true").add_to(&mut board);
        Sample::running("lab", "busy").add_to(&mut board);
        let jobs = board.jobs(at(60));
        let seen: Vec<_> = jobs.iter().map(|job| (job.name.as_str(), job.state, job.position)).collect();
        assert_eq!(
            seen,
            [
                ("busy", State::Running, None),
                ("urgent", State::Waiting, Some(1)),
                ("old", State::Waiting, Some(2)),
                ("young", State::Waiting, Some(3)),
                ("huge", State::Waiting, None),
                ("paused", State::Held, None),
            ]
        );
        assert_eq!((jobs[2].pods, jobs[2].gpus, jobs[2].wait_seconds), (2, 16, 59));
        assert_eq!(jobs[2].why, Some(Why::new("Quota", "Something is in the way.", Some("Wait."))));
    }

    #[test]
    fn a_job_that_ran_out_of_time_is_over_and_says_why() {
        let mut board = Board::default();
        let mut sample = Sample::waiting("lab", "slow", "Held");
        sample.workload["spec"]["active"] = json!(false);
        sample.workload["status"]["conditions"] = json!([condition("Evicted", "Deactivated", "out of time")]);
        sample.add_to(&mut board);
        let job = &board.jobs(at(60))[0];
        assert!(job.state.is_over());
        assert_eq!(job.why.as_ref().unwrap().message, "out of time");
    }

    #[test]
    fn a_job_that_cannot_be_decoded_is_still_listed() {
        let mut board = Board::default();
        let mut sample = Sample::waiting("lab", "odd", "Never");
        sample.wrapper["spec"]["components"] = json!("none");
        sample.add_to(&mut board);
        assert_eq!(board.jobs(at(60))[0].name, "odd");
    }
}
