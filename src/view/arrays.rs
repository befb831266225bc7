//! An array as one job, with its members inside it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{GpuSeconds, JobView, State, Why};
use crate::api::appwrapper::AppWrapper;
use crate::api::array::{Array, Tally};
use crate::model::Fate;
use crate::sweeps::array;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ArrayView {
    pub indexes: String,
    pub width: Option<u32>,
    pub total: u32,
    pub running: u32,
    /// With those that have not been made yet.
    pub waiting: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
    pub failed_indexes: String,
    pub cancelled_indexes: String,
    /// Those that exist, by index.
    pub members: Vec<JobView>,
    #[serde(skip)]
    pub spec: Array,
    #[serde(skip)]
    pub tally: Tally,
}

#[derive(Clone, Debug, Serialize)]
pub struct Membership {
    pub array: String,
    pub index: u32,
    #[serde(skip)]
    pub array_uid: String,
}

impl Membership {
    pub(super) fn of(wrapper: &AppWrapper) -> Option<Self> {
        let (owner, index) = array::membership(&wrapper.metadata)?;
        Some(Self { array: owner.name.clone(), index, array_uid: owner.uid.clone() })
    }
}

impl ArrayView {
    pub(super) fn of(wrapper: &AppWrapper) -> Option<Self> {
        let (spec, tally) = (array::of(&wrapper.metadata)?.ok()?, array::tally(wrapper));
        Some(Self {
            indexes: spec.indexes.to_string(),
            width: spec.width,
            total: spec.indexes.count(),
            running: 0,
            waiting: spec.indexes.without(&tally.ended()).count(),
            succeeded: tally.succeeded.count(),
            failed: tally.failed.count(),
            cancelled: tally.cancelled.count(),
            failed_indexes: tally.failed.to_string(),
            cancelled_indexes: tally.cancelled.to_string(),
            members: Vec::new(),
            spec,
            tally,
        })
    }

    /// `2 running, 90 waiting, 8 succeeded`.
    pub fn summary(&self) -> String {
        let counts = [
            (self.running, "running"),
            (self.waiting, "waiting"),
            (self.succeeded, "succeeded"),
            (self.failed, "failed"),
            (self.cancelled, "cancelled"),
        ];
        Vec::from_iter(counts.iter().filter(|it| it.0 > 0).map(|(count, word)| format!("{count} {word}")))
            .join(", ")
    }
}

/// Moves each member into its array, if that is there.
pub(super) fn fold<T>(jobs: Vec<(JobView, T)>) -> Vec<(JobView, T)> {
    let arrays = jobs.iter().filter(|(job, _)| job.array.is_some());
    let mut members: BTreeMap<_, _> = arrays.map(|(job, _)| (job.uid.clone(), Vec::new())).collect();
    let mut others = Vec::with_capacity(jobs.len());
    for (job, rest) in jobs {
        match job.member_of.as_ref().and_then(|it| members.get_mut(&it.array_uid)) {
            Some(all) => all.push(job),
            None => others.push((job, rest)),
        }
    }
    for (job, _) in &mut others {
        members.remove(&job.uid).into_iter().for_each(|members| job.take_in(members));
    }
    others
}

impl JobView {
    fn index(&self) -> Option<u32> {
        self.member_of.as_ref().map(|it| it.index)
    }

    /// An array is shown as its member that has come furthest, with the size of all that have quota.
    fn take_in(&mut self, mut members: Vec<Self>) {
        let Some(mut array) = self.array.take() else { return };
        members.sort_by_key(Self::index);
        let is_open = |it: &&Self| {
            !it.state.is_over() && it.index().is_some_and(|at| !array.tally.fate(at).has_ended())
        };
        let live: Vec<_> = members.iter().filter(is_open).collect();
        let running = || live.iter().filter(|it| it.state < State::Waiting);
        let place = |it: &Self| it.position_in_namespace.unwrap_or(usize::MAX);
        self.why.take_if(|why| why.cause == "Unseen" && !members.is_empty());
        if let Some(first) =
            live.iter().min_by_key(|it| (it.state, place(it))).filter(|_| self.state != State::Stopping)
        {
            if first.state < State::Waiting || self.state != State::Held {
                self.state = first.state;
            }
            let of_member =
                |why: &Why| Why { message: format!("{}: {}", first.name, why.message), ..why.clone() };
            self.why = self.why.take().or_else(|| first.why.as_ref().map(of_member));
            (self.priority, self.time_limit_seconds) = (first.priority, first.time_limit_seconds);
            (self.estimated_start, self.wait_seconds) = (first.estimated_start, first.wait_seconds);
        }
        if let Some(next) = live.iter().min_by_key(|it| place(it)) {
            (self.position, self.position_in_namespace) = (next.position, next.position_in_namespace);
        }
        array.running = running().count() as u32;
        array.waiting = array.waiting.saturating_sub(array.running);
        if array.running > 0 {
            (self.pods, self.gpus) = (running().map(|it| it.pods).sum(), running().map(|it| it.gpus).sum());
            self.borrowed_gpus = running().map(|it| it.borrowed_gpus).sum();
            self.borrowing = running().map(|it| it.borrowing).max().flatten();
            self.is_admitted = running().any(|it| it.is_admitted);
        }
        self.retries = members.iter().map(|it| it.retries).sum();
        self.gpu_seconds = members.iter().filter_map(|it| it.gpu_seconds).reduce(GpuSeconds::plus);
        array.members = members;
        self.array = Some(array);
    }

    /// Itself, and then its members.
    pub fn with_members(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.array.iter().flat_map(|array| &array.members))
    }

    /// The jobs as queues count them: an array's members, once it has any, and else itself.
    pub fn singly(&self) -> &[Self] {
        let members = self.array.as_ref().map(|array| &array.members[..]);
        members.filter(|members| !members.is_empty()).unwrap_or(std::slice::from_ref(self))
    }

    /// Whether it is an object, and not what its array says of a member that is yet to be made or is gone.
    pub fn exists(&self) -> bool {
        !self.uid.is_empty()
    }

    /// A member of this array, whether or not it exists.
    pub fn member(&self, index: u32) -> Option<Self> {
        let array = self.array.as_ref().filter(|array| array.spec.indexes.contains(index))?;
        if let Some(member) = array.members.iter().find(|it| it.index() == Some(index)) {
            return Some(member.clone());
        }
        let gone = |cause| Some(Why::new(cause, "Only its array's record of it is left.", None));
        let (state, why) = match array.tally.fate(index) {
            Fate::Succeeded => (State::Succeeded, None),
            Fate::Failed => (State::Failed, gone("Failed")),
            Fate::Cancelled => (State::Stopped, gone("Cancelled")),
            Fate::Unfinished if array.members.is_empty() => (State::Waiting, self.why.clone()),
            Fate::Unfinished => {
                let message =
                    format!("It is made when its turn comes in array {}: {}.", self.name, array.summary());
                (State::Waiting, Some(Why::new("JobAhead", &message, None)))
            }
        };
        let each = i64::from(array.running.max(1));
        Some(Self {
            name: array::member_name(&self.name, index),
            uid: String::new(),
            member_of: Some(Membership { array: self.name.clone(), index, array_uid: self.uid.clone() }),
            state,
            why,
            pods: self.pods / array.running.max(1),
            gpus: self.gpus / each,
            array: None,
            position: None,
            position_in_namespace: None,
            estimated_start: None,
            gpu_seconds: None,
            borrowing: None,
            retries: 0,
            ..self.clone()
        })
    }

    /// The same job in a later list.
    pub fn again_in(&self, jobs: &[Self]) -> Option<Self> {
        let same = jobs.iter().flat_map(Self::with_members).find(|other| other.uid == self.uid);
        same.cloned().or_else(|| {
            let Membership { array_uid, index, .. } = self.member_of.as_ref()?;
            jobs.iter().find(|other| other.uid == *array_uid)?.member(*index)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::Cache;
    use super::super::samples::{Sample, at};
    use super::*;
    use crate::api::names;

    fn sweep(members: impl IntoIterator<Item = Sample>) -> JobView {
        let mut cache = Cache::whole();
        cache.add_local_queue("lab", "shared");
        let mut array = Sample::waiting("lab", "sweep", "Quota").annotated(names::ARRAY, "0-9999%3");
        array.wrapper["spec"]["suspend"] = json!(true);
        array.wrapper["status"] = json!({"phase": "Running", "array": {"succeeded": "0-6", "failed": "7"}});
        let owners = array.workload.take()["metadata"]["ownerReferences"].take();
        array.add_to(&mut cache);
        for mut member in members {
            member.wrapper["metadata"]["ownerReferences"] = owners.clone();
            member.wrapper["metadata"]["ownerReferences"][0]["apiVersion"] =
                json!("workload.codeflare.dev/v1beta2");
            member.add_to(&mut cache);
        }
        let [array] = cache.jobs(at(60)).try_into().unwrap();
        array
    }

    #[test]
    fn an_array_is_one_job_that_sums_up_its_members() {
        let running = ["sweep-8", "sweep-9"].map(|name| Sample::running("lab", name));
        let array = sweep(running.into_iter().chain([Sample::waiting("lab", "sweep-10", "Quota")]));
        assert_eq!(
            (array.state, array.gpus, array.position, array.cause()),
            (State::Running, 32, Some(1), "")
        );
        assert_eq!(array.array.as_ref().unwrap().summary(), "2 running, 9990 waiting, 7 succeeded, 1 failed");
        let member = |index| array.member(index).map(|it| (it.state, it.exists(), it.gpus));
        assert_eq!(
            [0, 7].map(member),
            [Some((State::Succeeded, false, 16)), Some((State::Failed, false, 16))]
        );
        assert_eq!(
            [8, 11].map(member),
            [Some((State::Running, true, 16)), Some((State::Waiting, false, 16))]
        );
        assert_eq!(member(10_000), None);
    }

    #[test]
    fn an_array_that_waits_says_what_its_first_member_waits_for() {
        let array = sweep([Sample::waiting("lab", "sweep-8", "Capacity")]);
        assert_eq!((array.state, array.cause()), (State::Waiting, "Capacity"));
        assert!(array.why.unwrap().message.starts_with("sweep-8: "));
    }
}
