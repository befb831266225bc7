//! Keeps a Workload's runs: each opens in the write that admits it and closes in the one that ends it.
//!
//! So an attempt is noted exactly once, whichever leader sees it, at no cost in writes. The attempts of an
//! AppWrapper divide its admission between them, with no gap. A run is dropped once the history has it.

use std::collections::BTreeSet;

use super::eviction::{self, DEACTIVATED};
use super::workload::{self, ADMITTED, DEACTIVATION, EVICTED, FINISHED, PREEMPTED};
use crate::api::attempt::Attempt;
use crate::api::history::Outcome;
use crate::api::kueue::{PodSetAssignment, Workload, WorkloadStatus};
use crate::api::run::{Run, RunEnd};
use crate::api::{conditions, quantity, time};
use crate::jobs::kinds::Report;
use crate::model::{Amount, Name, NodeAssignment, Span, Time, is_gpu};
use crate::translate::{admission, count};

/// Runs that wait for the history behind this many lose their details, so that the Workload stays storable.
const DETAILED: usize = 16;
const MOST_NODES: usize = 1024;
const LONGEST_MESSAGE: usize = 512;
const CLOCK_SKEW: Span = Span::seconds(10);

/// What only the job and its pods can tell.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    /// For an AppWrapper: the number of its latest attempt, 0 before the first, and those that have ended.
    pub wrapper: Option<(u32, &'a [Attempt])>,
    /// It counts even if the job is being deleted.
    pub report: Option<&'a Report>,
    /// When the last of its pods ended, if all have.
    pub pods_ended_at: Option<Time>,
    /// Where pods of the open run were seen.
    pub nodes: &'a BTreeSet<Name>,
    pub node_of: &'a dyn Fn(&str) -> Name,
    /// The history has the runs up to this number.
    pub recorded: u32,
}

pub fn of(workload: &Workload) -> &[Run] {
    workload.status.as_ref().map_or(&[], |status| &status.runs)
}

pub fn open(workload: &Workload) -> Option<&Run> {
    of(workload).last().filter(|run| run.end.is_none())
}

fn is_running(status: &WorkloadStatus) -> bool {
    let holds = |kind| conditions::holds(&status.conditions, kind);
    status.admission.is_some() && holds(ADMITTED) && !holds(FINISHED)
}

/// Whether the runs are worth a write of their own: someone else admitted it, or its AppWrapper has retried.
pub fn are_behind(workload: &Workload, latest_attempt: Option<u32>) -> bool {
    workload.status.as_ref().is_some_and(is_running)
        && open(workload).is_none_or(|run| run.attempt.zip(latest_attempt).is_some_and(|(of, now)| of < now))
}

/// The runs to store with `status`, which is to replace that of `stored`.
pub fn next(stored: &Workload, status: &WorkloadStatus, facts: &Facts, now: Time) -> Vec<Run> {
    let mut runs = of(stored).to_vec();
    let latest = facts.wrapper.map(|(latest, _)| latest);
    let mut current = runs.pop_if(|run| run.end.is_none());
    if let Some(before) = stored.status.as_ref().filter(|before| current.is_none() && is_running(before)) {
        current = Some(begin(stored, before, runs.last(), latest.map(|latest| latest.max(1)), now));
    }
    match current {
        Some(mut run) => {
            let mut facts = *facts;
            let unseen = BTreeSet::new();
            while let Some(ended) = retried(&run, &facts) {
                let (done, following) = split(run, ended, nodes(stored, &facts));
                runs.push(done);
                (run, facts.nodes) = (following, &unseen);
            }
            match is_running(status) {
                true => run.resize(size(stored, status), now),
                false => close(&mut run, stored, status, &facts, now),
            }
            runs.push(run);
        }
        None if is_running(status) => {
            runs.push(begin(stored, status, runs.last(), latest.map(|it| it.saturating_add(1)), now));
        }
        None => {}
    }
    // The last one stays, because the next takes its number from it.
    let last = runs.last().map(|run| run.number);
    runs.retain(|run| run.number > facts.recorded || Some(run.number) == last);
    for end in runs.iter_mut().rev().skip(DETAILED).filter_map(|run| run.end.as_mut()) {
        end.nodes.truncate(1);
        end.message.clear();
    }
    runs
}

fn begin(
    workload: &Workload,
    status: &WorkloadStatus,
    last: Option<&Run>,
    attempt: Option<u32>,
    now: Time,
) -> Run {
    let admission = status.admission.clone().unwrap_or_default();
    let (gpus, pods) = size(workload, status);
    let before = last.map_or_else(|| eviction::count(workload), |last| last.number);
    Run {
        number: before.saturating_add(1).max(attempt.unwrap_or(0)),
        attempt,
        queue: workload.spec.queue_name.clone().unwrap_or_default(),
        flavor: flavor(&admission.pod_set_assignments),
        cluster_queue: admission.cluster_queue,
        cluster: status.cluster_name.clone(),
        gpus,
        pods,
        started_at: Some(time::from_model(conditions::since(&status.conditions, ADMITTED).unwrap_or(now))),
        ..Run::default()
    }
}

/// Those of its GPUs, or else of whatever it has.
fn flavor(assignments: &[PodSetAssignment]) -> String {
    let all = || assignments.iter().flat_map(|assignment| &assignment.flavors);
    let has_gpus = all().any(|(resource, _)| is_gpu(resource));
    let names =
        all().filter(|(resource, _)| !has_gpus || is_gpu(resource)).map(|(_, flavor)| flavor.as_str());
    Vec::from_iter(names.collect::<BTreeSet<_>>()).join("+")
}

/// The GPUs and the pods that it holds quota for.
fn size(workload: &Workload, status: &WorkloadStatus) -> (u32, u32) {
    let (mut gpus, mut pods) = (0.0, 0_u32);
    for assignment in status.admission.iter().flat_map(|admission| &admission.pod_set_assignments) {
        let declared =
            workload.spec.pod_sets.iter().find(|set| set.name == assignment.name).map(|set| set.count);
        let admitted = count(assignment.count.or(declared).unwrap_or(0));
        let spare = status.reclaimable_pods.iter().find(|pods| pods.name == assignment.name);
        let needed = declared.map_or(admitted, count).saturating_sub(spare.map_or(0, |it| count(it.count)));
        let all = quantity::parse_all(&assignment.resource_usage).map_or(Amount::ZERO, |usage| usage.gpus());
        gpus += all.as_f64() * f64::from(needed.min(admitted)) / f64::from(admitted.max(1));
        pods = pods.saturating_add(needed.min(admitted));
    }
    (gpus.ceil() as u32, pods)
}

/// The AppWrapper's record of the run's attempt, or of the next that it still has, once a later one has begun.
fn retried<'a>(run: &Run, facts: &Facts<'a>) -> Option<&'a Attempt> {
    let (own, (latest, ended)) = (run.attempt?, facts.wrapper?);
    ended.iter().find(|attempt| (own..latest).contains(&attempt.number))
}

fn split(mut run: Run, ended: &Attempt, nodes: Vec<String>) -> (Run, Run) {
    let (template, gpus) = (run.clone(), run.gpus_now.unwrap_or(run.gpus));
    run.finish(RunEnd { nodes, ..end_of(ended) }, time::to_model(&ended.ended_at));
    let following = Run {
        number: run.number.saturating_add(1),
        attempt: Some(ended.number.saturating_add(1)),
        gpus,
        started_at: run.end.as_ref().and_then(|end| end.at.clone()),
        gpus_now: None,
        resized_at: None,
        gpu_seconds: None,
        ..template
    };
    (run, following)
}

fn end(outcome: Outcome, cause: &str, message: &str) -> RunEnd {
    let message = message.chars().take(LONGEST_MESSAGE).collect();
    RunEnd { outcome: outcome.to_string(), cause: cause.into(), message, ..RunEnd::default() }
}

fn end_of(attempt: &Attempt) -> RunEnd {
    let outcome = match attempt.cause.as_str() {
        Attempt::TIME_LIMIT => Outcome::TimedOut,
        Attempt::SUSPENDED => Outcome::Evicted,
        _ if attempt.cluster_fault => Outcome::NodeFailure,
        _ => Outcome::Failed,
    };
    RunEnd { exit_code: attempt.exit_code, ..end(outcome, &attempt.cause, &attempt.message) }
}

fn close(run: &mut Run, stored: &Workload, status: &WorkloadStatus, facts: &Facts, now: Time) {
    let own_record = match facts.wrapper {
        Some((_, ended)) => ended.iter().find(|attempt| Some(attempt.number) == run.attempt),
        None => status.attempts.last().filter(|last| last.started_at == run.started_at),
    };
    let fault = own_record.filter(|attempt| attempt.is_fault()).map(end_of);
    let finished = conditions::find(&status.conditions, FINISHED).filter(|it| it.status == "True");
    let reported = facts.report.and_then(|report| report.outcome.as_ref()).filter(|_| finished.is_some());
    let ending = match (reported, fault) {
        (Some(outcome), _) if outcome.succeeded => end(Outcome::Succeeded, "", ""),
        (_, Some(fault)) => fault,
        (Some(outcome), None) => end(Outcome::Failed, "Failed", &outcome.message),
        (None, None) => stopped(stored),
    };
    // It may have ended while no leader ran. Pods' times are by their nodes' clocks, so a short lag is not believed.
    let of_pods = facts.pods_ended_at.filter(|at| now - *at > CLOCK_SKEW);
    let ends = reported.and(facts.report).into_iter().flat_map(|report| [report.ended_at, of_pods]).flatten();
    let at = ends.fold(now, Time::min);
    run.finish(RunEnd { nodes: nodes(stored, facts), ..ending }, at);
}

/// The end of a run that neither succeeded nor met a fault.
fn stopped(workload: &Workload) -> RunEnd {
    let evicted = conditions::find(workload.conditions(), EVICTED).filter(|it| it.status == "True");
    let Some(evicted) = evicted else { return cancelled() };
    let is_out_of_time =
        eviction::ending(workload.conditions()).is_some_and(|it| it.cause == Attempt::TIME_LIMIT);
    let outcome = match evicted.reason.as_str() {
        _ if is_out_of_time => return end(Outcome::TimedOut, Attempt::TIME_LIMIT, &evicted.message),
        DEACTIVATED if workload.metadata.deletion_timestamp.is_some() => return cancelled(),
        DEACTIVATED if !workload::holds(workload, DEACTIVATION) => Outcome::Held,
        PREEMPTED => Outcome::Preempted,
        eviction::NODE_FAILURES => Outcome::NodeFailure,
        _ => Outcome::Evicted,
    };
    end(outcome, &evicted.reason, &evicted.message)
}

pub fn cancelled() -> RunEnd {
    end(Outcome::Cancelled, "Deleted", "the job was deleted")
}

/// The open run of a Workload that someone else has finished or removed, closed at `at`.
pub fn cut_short(run: &Run, workload: &Workload, facts: &Facts, at: Time) -> Run {
    let mut run = run.clone();
    let finished = conditions::find(workload.conditions(), FINISHED).filter(|it| it.status == "True");
    let ending = match finished.map(|it| (Outcome::named(&it.reason), it)) {
        Some((outcome @ (Outcome::Succeeded | Outcome::Failed), it)) => end(outcome, "", &it.message),
        _ => stopped(workload),
    };
    run.finish(RunEnd { nodes: nodes(workload, facts), ..ending }, at);
    run
}

/// Where its pods were seen, or else where they were to go.
pub fn nodes(workload: &Workload, facts: &Facts) -> Vec<String> {
    let mut nodes = facts.nodes.clone();
    let stored = workload.admission().filter(|_| nodes.is_empty());
    let admission = stored.and_then(|stored| admission::from_api(stored, facts.node_of).ok());
    for assignment in admission.into_iter().flat_map(|admission| admission.assignments) {
        if let NodeAssignment::Placed(placement) = assignment.node_assignment {
            nodes.extend(placement.into_iter().map(|(node, _)| node));
        }
    }
    nodes.iter().take(MOST_NODES).map(ToString::to_string).collect()
}

impl Run {
    /// Its GPU-seconds up to `now`, and that time. Time never runs backwards for them.
    pub fn counted_to(&self, now: Time) -> (i64, Time) {
        if let Some(end) = &self.end {
            return (self.gpu_seconds.unwrap_or(0), end.at.as_ref().map_or(now, time::to_model));
        }
        let since = self.resized_at.as_ref().or(self.started_at.as_ref()).map_or(now, time::to_model);
        let until = time::to_model(&time::from_model(now.max(since)));
        let more = (until - since).num_seconds().saturating_mul(self.gpus_now.unwrap_or(self.gpus).into());
        (self.gpu_seconds.unwrap_or(0).saturating_add(more), until)
    }

    fn resize(&mut self, (gpus, pods): (u32, u32), now: Time) {
        if gpus != self.gpus_now.unwrap_or(self.gpus) {
            let (so_far, at) = self.counted_to(now);
            (self.gpu_seconds, self.resized_at) = (Some(so_far), Some(time::from_model(at)));
            (self.gpus_now, self.gpus) = (Some(gpus), self.gpus.max(gpus));
        }
        self.pods = self.pods.max(pods);
    }

    fn finish(&mut self, end: RunEnd, at: Time) {
        let (total, at) = self.counted_to(at);
        (self.gpu_seconds, self.gpus_now, self.resized_at) = (Some(total), None, None);
        self.end = Some(RunEnd { at: Some(time::from_model(at)), ..end });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::lifecycle::attempts;
    use crate::lifecycle::pods::Fault;
    use crate::lifecycle::samples::at;

    struct Story {
        workload: Workload,
        wrapper: Option<(u32, Vec<Attempt>)>,
        recorded: u32,
    }

    impl Story {
        fn new(is_wrapped: bool) -> Self {
            let spec = json!({"spec": {"queueName": "queue", "podSets": [{"name": "main", "count": 4}]}});
            let wrapper = is_wrapped.then(|| (0, Vec::new()));
            Self { workload: serde_json::from_value(spec).unwrap(), wrapper, recorded: 0 }
        }

        fn write(&mut self, second: i64, change: impl FnOnce(&mut WorkloadStatus)) {
            let mut status = self.workload.status.clone().unwrap_or_default();
            change(&mut status);
            let facts = Facts {
                wrapper: self.wrapper.as_ref().map(|(latest, ended)| (*latest, &ended[..])),
                report: None,
                pods_ended_at: None,
                nodes: &BTreeSet::new(),
                node_of: &|host| host.into(),
                recorded: self.recorded,
            };
            status.runs = next(&self.workload, &status, &facts, at(second));
            self.workload.status = Some(status);
        }

        fn size(&mut self, second: i64, pods: u32) {
            let usage = json!({"nvidia.com/gpu": (2 * pods).to_string(), "cpu": "1"});
            let flavors = json!({"nvidia.com/gpu": "h100", "cpu": "plain"});
            let sets = json!([{"name": "main", "count": pods, "resourceUsage": usage, "flavors": flavors}]);
            self.write(second, |status| {
                let admission = json!({"clusterQueue": "team", "podSetAssignments": sets});
                status.admission = serde_json::from_value(admission).unwrap();
                conditions::set(&mut status.conditions, ADMITTED, true, ADMITTED, "", at(second));
                status.conditions.retain(|it| it.type_ != EVICTED);
            });
        }

        fn preempt(&mut self, second: i64) {
            self.write(second, |it| {
                conditions::set(&mut it.conditions, EVICTED, true, PREEMPTED, "by x", at(second))
            });
            self.write(second, |status| {
                status.admission = None;
                conditions::set(&mut status.conditions, ADMITTED, false, "NoReservation", "", at(second));
            });
        }

        fn crash(&mut self, second: i64) {
            let (latest, ended) = self.wrapper.as_mut().unwrap();
            let fault = Fault { exit_code: Some(3), ..Fault::of_job("PodFailed", "rank 1 crashed") };
            attempts::push(ended, attempts::ended(*latest, &fault, None, at(second)));
            *latest += 1;
        }

        fn ends(&self) -> Vec<(u32, &str, Option<i64>)> {
            let runs = of(&self.workload).iter();
            runs.map(|run| (run.number, run.end.as_ref().map_or("", |end| &*end.outcome), run.gpu_seconds))
                .collect()
        }
    }

    #[test]
    fn an_appwrappers_attempts_divide_its_admission_even_if_nobody_looked_in_between() {
        let mut story = Story::new(true);
        story.size(0, 4);
        story.wrapper.as_mut().unwrap().0 = 1;
        assert!(!are_behind(&story.workload, Some(1)));
        story.crash(10);
        story.crash(30);
        assert!(are_behind(&story.workload, Some(3)));
        story.preempt(60);
        assert_eq!(
            story.ends(),
            [(1, "Failed", Some(80)), (2, "Failed", Some(160)), (3, "Preempted", Some(240))]
        );
        let first = &of(&story.workload)[0];
        assert_eq!((&*first.flavor, first.gpus, first.end.as_ref().unwrap().exit_code), ("h100", 8, Some(3)));
    }

    #[test]
    fn a_run_stays_until_it_is_recorded_and_its_number_is_not_used_again() {
        let mut story = Story::new(false);
        for second in [0, 10] {
            story.size(second, 1);
            story.preempt(second + 5);
        }
        story.recorded = 1;
        story.write(20, |_| {});
        assert_eq!(story.ends(), [(2, "Preempted", Some(10))]);
        story.recorded = 2;
        story.size(30, 1);
        assert_eq!(story.ends(), [(3, "", None)]);
    }

    #[test]
    fn every_gpu_second_that_is_held_is_in_exactly_one_run() {
        for seed in 0..200 {
            let (mut random, mut story) = (fastrand::Rng::with_seed(seed), Story::new(true));
            let (mut now, mut gpus, mut held) = (0, 0, 0);
            for _ in 0..40 {
                match random.u8(..4) {
                    0 if gpus > 0 => {
                        story.preempt(now);
                        gpus = 0;
                    }
                    1 if gpus > 0 => story.crash(now),
                    _ => {
                        let pods = random.u32(1..=4);
                        story.size(now, pods);
                        story.wrapper.as_mut().unwrap().0 += u32::from(gpus == 0);
                        gpus = i64::from(2 * pods);
                    }
                }
                let lasts = random.i64(0..100);
                (now, held) = (now + lasts, held + lasts * gpus);
            }
            story.write(now, |_| {});
            let runs = of(&story.workload);
            assert_eq!(runs.iter().map(|run| run.counted_to(at(now)).0).sum::<i64>(), held, "seed {seed}");
            assert!(
                runs.iter().map(|run| run.number).eq(1..=story.wrapper.as_ref().unwrap().0),
                "seed {seed}"
            );
        }
    }
}
