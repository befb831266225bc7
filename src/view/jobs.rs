//! One line of truth for each job, from the job, its Workload and its queue.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::gpu_time::{GpuSeconds, Preemption};
use super::records::{JobRecord, Kind, Member, WorkloadRecord};
use super::standing::Standing;
use super::timeline::Moments;
use super::{ArrayView, Cache, Dependency, ElasticView, Membership, Why, arrays, brief, counted, whole};
use crate::api::appwrapper::Phase;
use crate::api::attempt::Attempt;
use crate::api::{names, time};
use crate::jobs::kinds::Origin;
use crate::model::{Span, Time};
use crate::validation::syntax::to_label_value;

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

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobView {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub user: Option<String>,
    pub state: State,
    pub queue: Option<String>,
    pub cluster_queue: Option<String>,
    /// The worker cluster that was chosen for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    #[serde(skip)]
    pub server: Option<String>,
    #[serde(skip)]
    pub is_dispatched: bool,
    /// From 1, in the order in which its ClusterQueue tries jobs. If other namespaces are hidden, only the
    /// visibility API can tell.
    pub position: Option<usize>,
    /// The same, among the jobs of its own namespace.
    pub position_in_namespace: Option<usize>,
    pub priority: Option<i32>,
    pub pods: u32,
    pub gpus: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elastic: Option<Box<ElasticView>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<Box<ArrayView>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member_of: Option<Membership>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<Dependency>,
    pub retries: u32,
    /// Whether a part of what its ClusterQueue now borrows is laid on it, if that can be known.
    pub borrowing: Option<bool>,
    pub borrowed_gpus: u32,
    pub admitted_on_borrowed_quota: bool,
    pub time_limit_seconds: Option<i32>,
    pub wait_seconds: i64,
    pub created: Time,
    pub estimated_start: Option<Time>,
    /// When a back-off ends.
    pub retry_at: Option<Time>,
    pub admitted: Option<Time>,
    pub finished: Option<Time>,
    pub why: Option<Why>,
    /// When its notice ends.
    pub stop_at: Option<Time>,
    pub preemption: Option<Preemption>,
    pub gpu_seconds: Option<GpuSeconds>,
    /// It is past its queue, and `why` says what some of its pods still wait for.
    #[serde(skip)]
    pub has_pods_waiting: bool,
    pub attempt: Option<u32>,
    pub attempts: Vec<Attempt>,
    #[serde(skip)]
    pub held: bool,
    /// Its queue counts it as running: from admission until the quota is returned.
    #[serde(skip)]
    pub is_admitted: bool,
    #[serde(skip)]
    pub(super) moments: Moments,
    /// The names of its Workloads.
    #[serde(skip)]
    pub(super) workloads: Vec<String>,
}

impl Cache {
    /// Running jobs first, then waiting ones in their queues' order, then finished ones, newest first.
    pub fn jobs(&self, now: Time) -> Vec<JobView> {
        let by_pod = self.submitted.values().filter(|job| job.kind.0.queues_pod_by_pod);
        let by_pod: BTreeMap<_, _> =
            by_pod.map(|job| ((&job.namespace, to_label_value(&job.name)), &job.uid)).collect();
        let prebuilt = self
            .submitted
            .values()
            .filter_map(|job| Some(((&job.namespace, job.prebuilt.as_ref()?), &job.uid)));
        let (prebuilt, mut growths) = (BTreeMap::from_iter(prebuilt), BTreeMap::new());
        let (mut workloads, mut bare) = (BTreeMap::<&str, Vec<&WorkloadRecord>>::new(), Vec::new());
        for workload in self.workloads.values() {
            let own = &workload.own;
            let parent = own.part_of.clone().and_then(|name| by_pod.get(&(&own.namespace, name)).copied());
            let owner = own.owner.as_ref().and_then(|(kind, uid)| {
                let is_hidden =
                    Kind::parse(kind)?.subject().is_optional() && !self.submitted.contains_key(&**uid);
                (!is_hidden).then_some(uid)
            });
            if let Some((_, base)) = own.owner.as_ref().filter(|(kind, _)| kind == Kind::WORKLOAD.0.name) {
                growths.insert(base, own);
            }
            let adopter = prebuilt.get(&(&own.namespace, &own.name)).copied().filter(|_| own.owner.is_none());
            match parent.or(owner).or(adopter) {
                Some(job) => workloads.entry(job).or_default().push(workload),
                None => bare.push((own, vec![workload])),
            }
        }
        let groups: BTreeSet<_> = bare.iter().map(|(own, _)| (&own.namespace, &own.name)).collect();
        let is_in_a_listed_group =
            |job: &&JobRecord| job.group.as_ref().is_some_and(|it| groups.contains(&(&job.namespace, it)));
        let submitted = self.submitted.values().filter(|job| !is_in_a_listed_group(job)).filter_map(|job| {
            let workloads = workloads.remove(job.uid.as_str()).unwrap_or_default();
            let asks_for_a_queue = job.queue.is_some() || job.is_ungated;
            (job.kind.0.origin == Origin::Muster || asks_for_a_queue || !workloads.is_empty())
                .then_some((job, workloads))
        });
        let (routes, standings) = (self.routes(), self.standings(now));
        let outlasting: BTreeSet<_> = self.outlasting.values().collect();
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for pod in self.members.values() {
            members.entry((&pod.namespace, &pod.group)).or_default().push(pod);
        }
        let shown = submitted.chain(bare).filter(|(job, _)| self.shows(&job.namespace));
        let jobs: Vec<_> = shown
            .map(|(submitted, mut all)| {
                // A job with several Workloads is shown as the one that has come furthest.
                all.sort_by_key(|workload| {
                    (workload.own.outcome.is_some(), !workload.is_admitted(), workload.ticket.order)
                });
                let workload = all.first().copied();
                let standing = workload.and_then(|workload| standings.get(workload.own.uid.as_str()));
                let mut job = JobView::of(submitted, workload, standing.copied().unwrap_or_default(), now);
                let route = routes.cluster_queue(&job.namespace, job.queue.as_deref()).map(Into::into);
                job.cluster_queue = job.cluster_queue.or(route);
                job.gpu_seconds = GpuSeconds::of(&all, now);
                job.workloads = all.iter().map(|workload| workload.own.name.clone()).collect();
                all.retain(|workload| workload.own.outcome.is_none());
                // A job may be admitted in part, and gives back the quota of pods that it no longer needs.
                if let [only] = all[..]
                    && only.has_quota()
                    && only.own.pods > 0
                    && !job.kind.0.queues_pod_by_pod
                {
                    (job.pods, job.gpus) = (only.own.pods, whole(only.own.gpus).into());
                }
                let admitted = all.iter().filter(|it| it.has_quota()).map(|it| it.own.gpus);
                if let Some(gpus) = admitted.reduce(|a, b| a + b).filter(|_| job.kind.0.queues_pod_by_pod) {
                    job.gpus = whole(gpus).into();
                }
                if job.kind == Kind::WORKLOAD
                    && job.state == State::Running
                    && let Some(pods) = members.get(&(&submitted.namespace, &submitted.name))
                {
                    job.count_members(pods);
                }
                let growth = workload.and_then(|base| growths.get(&base.own.uid));
                // A job that runs has the place of its first pods that wait.
                let places = all
                    .iter()
                    .map(|it| &it.own)
                    .chain(growth.copied())
                    .filter_map(|it| standings.get(it.uid.as_str()));
                if let Some(first) = places
                    .filter(|it| it.position_in_namespace.is_some())
                    .min_by_key(|it| it.position_in_namespace)
                {
                    (job.position, job.position_in_namespace) = (first.position, first.position_in_namespace);
                }
                let growth = growth.copied().and_then(Why::of_growth);
                let of_others = growth.or_else(|| Why::of_replicas(&all).filter(|_| job.why.is_none()));
                if job.state < State::Stopping && of_others.is_some() {
                    (job.why, job.has_pods_waiting) = (of_others, true);
                }
                if job.state == State::Running && job.why.is_none() && outlasting.contains(&job.uid) {
                    job.why = Some(Why::outlasting_ranks());
                }
                if job.state == State::Running && job.why.is_none() {
                    job.why = job.elastic.as_ref().and_then(|elastic| elastic.why(job.pods));
                }
                (job, workload.map(|workload| workload.ticket.order))
            })
            .collect();
        let mut jobs = arrays::fold(jobs);
        jobs.sort_by_cached_key(|(job, order)| {
            let state = if job.state.is_over() { State::Succeeded } else { job.state };
            let place = job.position.or(job.position_in_namespace).unwrap_or(usize::MAX);
            (
                state,
                place,
                Reverse(job.finished),
                Reverse(job.priority),
                job.created,
                *order,
                job.name.clone(),
            )
        });
        jobs.into_iter().map(|(job, _)| job).collect()
    }
}

impl State {
    /// Whether it will do nothing more by itself.
    pub fn is_over(self) -> bool {
        self >= Self::Stopped
    }

    fn of(job: &JobRecord, workload: Option<&WorkloadRecord>) -> Self {
        let is_queued = workload.is_some() || job.queue.is_some();
        // A prebuilt Workload may finish before its job has started.
        let is_spent = job.suspended && workload.is_some_and(|it| it.own.holding("Finished").is_some());
        let is_admitted = !is_spent && workload.is_some_and(|it| it.own.holding("Admitted").is_some());
        let is_evicted = workload.is_some_and(|workload| workload.own.holding("Evicted").is_some());
        match (job.phase, &job.outcome) {
            (Some(Phase::Succeeded), _) | (_, Some((true, _))) => Self::Succeeded,
            (Some(Phase::Failed), _) | (_, Some((false, _))) => Self::Failed,
            (Some(Phase::Suspending | Phase::Terminating), _) => Self::Stopping,
            _ if job.deleting || (is_admitted && is_evicted) => Self::Stopping,
            _ if job.is_scaled_to_zero => Self::Stopped,
            _ if job.held && is_queued && !is_admitted => Self::Held,
            _ if workload.is_some_and(|workload| !workload.active) || (job.suspended && !is_queued) => {
                Self::Stopped
            }
            _ if !is_admitted && (workload.is_some() || job.suspended || job.group.is_some()) => {
                Self::Waiting
            }
            (Some(Phase::Resetting), _) => Self::Retrying,
            _ if job.holding("Restarting").is_some() => Self::Retrying,
            _ if job.has_running_pods => Self::Running,
            _ => Self::Starting,
        }
    }
}

impl JobView {
    fn of(job: &JobRecord, workload: Option<&WorkloadRecord>, standing: Standing, now: Time) -> Self {
        let state = State::of(job, workload);
        let since = |name: &str| workload?.own.since(name);
        let (admitted, evicted) = (since("Admitted"), since("Evicted"));
        let own_end = ["Succeeded", "Failed", "Complete"].iter().find_map(|name| job.since(name));
        let finished = since("Finished").or(own_end).or(evicted);
        let is_waiting = matches!(state, State::Waiting | State::Held);
        // After a second admission, the time in between was not all spent waiting.
        let history = job.history(workload);
        let first_start =
            history.attempts.first().and_then(|attempt| attempt.started_at.as_ref()).map(time::to_model);
        let wait = match first_start.into_iter().chain(admitted).min() {
            _ if is_waiting => now - evicted.unwrap_or(job.created),
            Some(start) => start - job.created,
            None => Span::zero(),
        };
        let estimate = workload.and_then(|workload| workload.own.estimated_start).or(job.estimated_start);
        Self {
            kind: job.kind,
            namespace: job.namespace.clone(),
            name: job.name.clone(),
            uid: job.uid.clone(),
            user: job.user.clone(),
            state,
            queue: job.queue.clone().or_else(|| workload?.own.queue.clone()),
            cluster_queue: workload.and_then(|workload| workload.admitted_to.clone()),
            cluster: workload.and_then(|workload| workload.cluster.clone()),
            server: workload.and_then(|workload| workload.server.clone()),
            is_dispatched: job.is_dispatched,
            position: standing.position.filter(|_| state == State::Waiting),
            position_in_namespace: standing.position_in_namespace.filter(|_| state == State::Waiting),
            priority: workload.map(|workload| workload.priority),
            pods: job.pods,
            // A job's own spec does not show the GPUs that it claims.
            gpus: i64::try_from(
                workload.filter(|_| job.gpus.millis() == 0).map_or(job, |it| &it.own).gpus.millis() / 1000,
            )
            .unwrap_or(i64::MAX),
            elastic: workload.and_then(|workload| workload.elastic.clone()),
            array: job.array.clone(),
            member_of: job.member_of.clone(),
            after: job.after.clone(),
            retries: job.retries,
            borrowing: standing.borrowing,
            borrowed_gpus: whole(standing.borrowed_gpus),
            admitted_on_borrowed_quota: state < State::Waiting && since(names::BORROWING).is_some(),
            time_limit_seconds: workload.and_then(|workload| workload.time_limit),
            wait_seconds: wait.num_seconds().max(0),
            created: job.created,
            estimated_start: estimate.filter(|_| state == State::Waiting),
            retry_at: workload
                .and_then(|workload| workload.ticket.retry_at)
                .filter(|at| is_waiting && *at > now),
            admitted,
            finished: finished.filter(|_| state.is_over()),
            why: Why::of(state, job, workload),
            stop_at: workload.and_then(|workload| workload.stop_at).filter(|at| *at > now),
            preemption: workload.and_then(Preemption::of),
            gpu_seconds: None,
            has_pods_waiting: Why::of_pods(state, job, workload).is_some(),
            attempt: history.attempt,
            attempts: history.attempts.clone(),
            held: job.held,
            is_admitted: workload.is_some_and(WorkloadRecord::is_admitted),
            moments: Moments::of(job, workload),
            workloads: Vec::new(),
        }
    }

    /// The Workload of a pod group does not say how its pods fare.
    fn count_members(&mut self, pods: &[&Member]) {
        let missing = self.pods.saturating_sub(pods.iter().filter(|pod| pod.is_alive).count() as u32);
        let running = pods.iter().filter(|pod| pod.is_running).count() as u32;
        if missing > 0 && self.why.is_none() {
            (self.why, self.has_pods_waiting) = (Some(Why::missing_pods(missing, self.pods)), true);
        }
        self.state = match (missing, running) {
            (0, _) if running >= self.pods => State::Running,
            (0, _) => State::Starting,
            _ => State::Retrying,
        };
    }

    /// `NAMESPACE/QUEUE`.
    pub fn local_queue(&self) -> Option<String> {
        Some(format!("{}/{}", self.namespace, self.queue.as_ref()?))
    }

    pub fn cause(&self) -> &str {
        self.why.as_ref().map_or("", |why| &why.cause)
    }

    /// `3 pods, 24 GPUs`, and the bounds of an elastic gang.
    pub fn size(&self) -> String {
        let bounds =
            self.elastic.as_ref().map(|it| format!(" (elastic: {} to {} pods)", it.min_pods, it.max_pods));
        format!("{}, {}{}", counted(self.pods, "pod"), counted(self.gpus, "GPU"), bounds.unwrap_or_default())
    }

    /// `3`, or `≥3` if hidden jobs may be ahead of it.
    pub fn place(&self) -> Option<String> {
        let at_least = self.position_in_namespace.map(|position| format!("≥{position}"));
        self.position.map(|position| position.to_string()).or(at_least)
    }

    /// What can truly be said of the quota that it borrows.
    pub fn loan(&self) -> Option<String> {
        match self.borrowing {
            Some(true) if self.borrowed_gpus > 0 => {
                Some(format!("borrowing {}", counted(self.borrowed_gpus, "GPU")))
            }
            Some(true) => Some("borrowing".into()),
            None if self.admitted_on_borrowed_quota => Some("admitted on borrowed quota".into()),
            Some(false) | None => None,
        }
    }

    /// `in 5m`, for the estimated start or the end of a back-off.
    pub fn starts_in(&self, now: Time) -> Option<String> {
        let start = self.estimated_start.or(self.retry_at)?;
        Some(if start > now { format!("in {}", brief(start - now)) } else { "now".into() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::samples::{Sample, at};
    use super::*;

    #[test]
    fn positions_go_by_priority_then_age_and_skip_jobs_that_do_not_compete() {
        let mut cache = Cache::whole();
        cache.add_local_queue("lab", "shared");
        cache.add_local_queue("other", "shared");
        Sample::waiting("lab", "old", "Quota").created(1).add_to(&mut cache);
        Sample::waiting("other", "young", "Quota").created(2).add_to(&mut cache);
        Sample::waiting("lab", "urgent", "Capacity").created(3).priority(9).add_to(&mut cache);
        Sample::waiting("lab", "huge", "Never").add_to(&mut cache);
        Sample::waiting("lab", "paused", "Held").annotated(names::HOLD, "true").add_to(&mut cache);
        Sample::running("lab", "busy").add_to(&mut cache);
        let jobs = cache.jobs(at(60));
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
    fn an_elastic_job_that_waits_to_grow_is_one_job_that_says_why() {
        let mut cache = Cache::whole();
        let (base, mut growth) =
            (Sample::running("lab", "ray"), Sample::waiting("lab", "ray-growth", "Quota"));
        let owner = json!({"kind": "Workload", "name": "ray", "uid": base.workload["metadata"]["uid"]});
        json_patch::merge(&mut growth.workload["metadata"]["ownerReferences"][0], &owner);
        growth.wrapper.take();
        [base, growth].into_iter().for_each(|sample| sample.add_to(&mut cache));
        let [job] = &cache.jobs(at(60))[..] else { panic!("there is one job") };
        assert_eq!((job.state, job.cause()), (State::Running, "Quota"));
        assert!(job.why.as_ref().unwrap().message.starts_with("It waits to grow"));
    }

    #[test]
    fn a_job_names_its_prebuilt_workload_until_that_exists_and_is_then_shown_with_it() {
        let (mut cache, mut sample) = (Cache::whole(), Sample::waiting("lab", "ready-made", "Quota"));
        let labels = json!({names::QUEUE: "main", names::PREBUILT: "ready-made"});
        let job = json!({"metadata": {"namespace": "lab", "name": "fit", "labels": labels}, "spec": {"suspend": true}});
        cache.put(Kind::parse("jobset").unwrap().subject(), &"1".into(), Some(&job.to_string()));
        let causes =
            |cache: &Cache| Vec::from_iter(cache.jobs(at(60)).iter().map(|job| job.cause().to_owned()));
        assert_eq!(causes(&cache), ["PrebuiltWorkload"]);
        sample.wrapper.take();
        sample.workload["metadata"]["ownerReferences"].take();
        sample.add_to(&mut cache);
        assert_eq!(causes(&cache), ["Quota"]);
    }

    #[test]
    fn a_copied_wrapper_label_hides_no_job() {
        let mut cache = Cache::whole();
        let labels = json!({names::QUEUE: "main", names::WRAPPER: "another"});
        let job = json!({"metadata": {"name": "copy", "labels": labels}});
        cache.put(Kind::parse("job").unwrap().subject(), &"1".into(), Some(&job.to_string()));
        assert_eq!(cache.jobs(at(60))[0].name, "copy");
    }

    #[test]
    fn a_job_that_cannot_be_decoded_is_still_listed() {
        let mut cache = Cache::whole();
        let mut sample = Sample::waiting("lab", "odd", "Never");
        sample.wrapper["spec"]["components"] = json!("none");
        sample.add_to(&mut cache);
        assert_eq!(cache.jobs(at(60))[0].name, "odd");
    }
}
