//! Whether Kubernetes' Job controller counts a pod. One that muster stops must cost its Job nothing, and
//! one that did its work must not be run again.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::pods::JobPods;
use super::request::pod_as_seen;
use crate::api::write::Write;
use crate::api::{indexes, names};
use crate::jobs::Job;
use crate::jobs::kinds::Adapter;
use crate::jobs::kinds::batch_job::BatchJob;
use crate::model::Pod;

/// Kubernetes' Job controller counts a pod's end only while the pod has this finalizer.
const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";

/// The patch that takes a pod out of its Job's count, if it is in one.
pub fn untracked(pod: &Pod) -> Option<Value> {
    let others: Vec<_> = pod.finalizers.iter().filter(|name| &***name != JOB_TRACKING).collect();
    (others.len() < pod.finalizers.len())
        .then(|| json!({"metadata": {"finalizers": others, "annotations": {names::UNTRACKED: "true"}}}))
}

pub fn untrack(pod: &Pod) -> Option<Write> {
    untracked(pod).map(|patch| pod_as_seen(pod).patch(patch))
}

/// The write that has a Job count a pod after all, because it finished its work before it was stopped.
pub fn track_again(pod: &Pod) -> Option<Write> {
    // Nothing would take the finalizer off any other pod.
    let is_a_jobs = pod.owner.as_ref().is_some_and(|owner| *owner.kind == *BatchJob.info().name);
    let is_due = is_a_jobs && pod.is_untracked && pod.has_succeeded() && !pod.is_terminating();
    is_due.then(|| {
        let finalizers: Vec<_> = pod.finalizers.iter().map(|name| &**name).chain([JOB_TRACKING]).collect();
        let annotations = json!({names::UNTRACKED: null});
        pod_as_seen(pod).patch(json!({"metadata": {"finalizers": finalizers, "annotations": annotations}}))
    })
}

/// Whether a Job is to count the pod's end, or would have been.
fn is_due_a_count(pod: &Pod) -> bool {
    pod.is_untracked || pod.finalizers.iter().any(|name| &**name == JOB_TRACKING)
}

/// Whether one of `jobs` made the pod, and has its index on record as completed.
pub fn is_completed<'a>(pod: &Pod, mut jobs: impl Iterator<Item = &'a Job>) -> bool {
    let Some((owner, index)) = pod.owner.as_ref().zip(pod.index) else { return false };
    jobs.find(|job| job.meta().uid.as_deref() == Some(&owner.uid)).is_some_and(|job| {
        let stored = job.value();
        indexes::parse(job.adapter.completed_indexes(&stored["status"]).unwrap_or_default())
            .any(|run| run.contains(&index))
    })
}

/// Sorts out the `new` pods that a Job has made for work which is done, because it had yet to count that.
/// An index that it has counted and then dropped, as when it is scaled down and up, is to be run again.
pub fn repeats<'a>(
    gang: &JobPods<'a>,
    new: impl Iterator<Item = &'a Pod>,
    is_completed: impl Fn(&Pod) -> bool,
) -> (Vec<&'a Pod>, Vec<&'a Pod>) {
    let work = |pod: &'a Pod| Some((&pod.owner.as_ref()?.uid, pod.index?));
    let successes = gang.all.iter().copied().filter(|pod| pod.has_succeeded());
    let done = LazyCell::new(|| BTreeMap::from_iter(successes.filter_map(|pod| Some((work(pod)?, pod)))));
    new.partition(|pod| {
        let earlier = work(pod).filter(|_| is_due_a_count(pod)).and_then(|it| done.get(&it));
        earlier.is_some_and(|earlier| is_due_a_count(earlier) || is_completed(pod))
    })
}

#[cfg(test)]
mod tests {
    use super::super::notice::tell;
    use super::super::samples::{at, failed, gang, healthy, running, succeeded};
    use super::*;

    #[test]
    fn a_jobs_pod_is_counted_again_only_if_it_succeeds() {
        let pod = Pod { finalizers: vec![JOB_TRACKING.into()], ..running("rank", "a") };
        assert_eq!(tell(&pod, at(400)).unwrap().body["metadata"]["finalizers"], json!([]));
        assert_eq!(tell(&Pod { stop_at: Some(at(400)), ..pod }, at(500)), None);
        let of = |kind: &str, pod| {
            let owner = Some(crate::model::Owner { kind: kind.into(), name: "job".into(), uid: "1".into() });
            track_again(&Pod { is_untracked: true, owner, ..pod })
        };
        assert_eq!(of("PyTorchJob", succeeded("rank", "a")), None);
        let again = |pod| of("Job", pod);
        assert_eq!(
            again(succeeded("rank", "a")).unwrap().body["metadata"]["finalizers"],
            json!([JOB_TRACKING])
        );
        assert_eq!([again(running("rank", "a")), again(failed("rank", "a", 75, 5))], [None, None]);
    }

    #[test]
    fn a_jobs_new_pod_is_a_repeat_if_that_job_has_a_success_of_its_index() {
        let of = |job: &str, index, pod| Pod {
            owner: Some(crate::model::Owner { kind: "Job".into(), name: job.into(), uid: job.into() }),
            index: Some(index),
            finalizers: vec![JOB_TRACKING.into()],
            ..pod
        };
        let old = [of("a", 0, succeeded("done", "n")), of("a", 1, failed("crashed", "n", 1, 5))];
        let new = [("a", 0), ("a", 1), ("b", 0)].map(|(job, index)| of(job, index, running("new", "n")));
        let nodes = healthy(&["n"]);
        assert_eq!(
            repeats(&gang(&old, &nodes), new.iter(), |_| false),
            (vec![&new[0]], vec![&new[1], &new[2]])
        );
        // Its finalizer has been taken off, and the delete that follows has not arrived.
        let half_removed = [Pod { is_untracked: true, finalizers: Default::default(), ..new[0].clone() }];
        assert_eq!(repeats(&gang(&old, &nodes), half_removed.iter(), |_| false).0.len(), 1);
    }

    #[test]
    fn an_index_that_its_job_has_counted_and_dropped_is_run_again() {
        let owner = Some(crate::model::Owner { kind: "Job".into(), name: "a".into(), uid: "a".into() });
        let of_job = |pod| Pod { owner: owner.clone(), index: Some(2), ..pod };
        let (old, nodes) = ([of_job(succeeded("done", "n"))], healthy(&["n"]));
        let new = [Pod { finalizers: vec![JOB_TRACKING.into()], ..of_job(running("new", "n")) }];
        let is_repeat = |completed: &str| {
            let job = json!({
                "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a", "uid": "a"},
                "status": {"completedIndexes": completed},
            });
            let job = Job::of_value(&job).unwrap();
            let is_completed = |pod: &Pod| is_completed(pod, [&job].into_iter());
            repeats(&gang(&old, &nodes), new.iter(), is_completed).1.is_empty()
        };
        assert_eq!(["0-2", "0,1", ""].map(is_repeat), [true, false, false]);
    }
}
