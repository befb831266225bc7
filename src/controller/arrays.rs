//! Knows each array's members, and reconciles an array in place of a job. It has no Workload.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Controller;
use super::entry::Objects;
use super::work_queue::{Key, Lane};
use crate::api::appwrapper::AppWrapper;
use crate::api::array::Array;
use crate::api::names;
use crate::lifecycle::array::{self as lifecycle, Member, Seen};
use crate::lifecycle::job::is_flagged;
use crate::lifecycle::request::{Clock, Request, Sequence, Waiting};
use crate::lifecycle::workload::{self, is_reserved};
use crate::metrics::{self, Registry};
use crate::model::{Cause, Fate, Name, Time};
use crate::sweeps::array;

/// What an array acts on. Any other change to a member is no news to it.
#[derive(PartialEq)]
struct Standing {
    array: Name,
    index: u32,
    fate: Fate,
    is_in_line: bool,
    is_marked: bool,
    is_deleted: bool,
}

/// By the UIDs of the AppWrappers.
#[derive(Default)]
pub struct Arrays {
    members: FxHashMap<Name, BTreeSet<Name>>,
    standings: FxHashMap<Name, Standing>,
    /// What members act on: whether their array is held, and whether it is being deleted.
    orders: FxHashMap<Name, (bool, bool)>,
}

/// An AppWrapper that ran before it got the annotation, past the webhook, stays a job.
fn array_in(objects: &Objects) -> Option<(&AppWrapper, Result<Array, String>)> {
    let has_not_run = |it: &&AppWrapper| it.status.as_ref().is_none_or(|status| status.attempt.is_none());
    let wrapper = objects.wrapper().filter(has_not_run).filter(|_| objects.workload.is_none())?;
    Some((
        wrapper,
        array::of(&wrapper.metadata)
            .filter(|_| objects.job().is_some_and(|job| job.is_ours() || job.is_dispatched()))?,
    ))
}

impl Controller {
    /// Takes in a change to an entry, which may be gone. Returns whether it is an array.
    pub(super) fn follow_array(&mut self, id: &Name) -> bool {
        self.follow_member(id);
        let objects = self.cache.jobs.get(id).map(|entry| &entry.objects);
        let found = objects.and_then(|objects| Some((array_in(objects)?, self.is_held(objects))));
        let orders =
            found.as_ref().map(|((it, _), is_held)| (*is_held, it.metadata.deletion_timestamp.is_some()));
        let before = match orders {
            Some(orders) => self.arrays.orders.insert(id.clone(), orders),
            None => self.arrays.orders.remove(id),
        };
        if let Some(((wrapper, Ok(spec)), _)) = found {
            self.chains.set_members(id, (spec.indexes, array::tally(wrapper)));
        }
        if before != orders {
            self.cache.touched.extend(self.arrays.members.get(id).into_iter().flatten().cloned());
        }
        // An array that is deleted has ended only once its members have.
        match (self.cache.jobs.contains_key(id), self.arrays.members.contains_key(id)) {
            (false, false) => self.chains.remove(id),
            (false, true) => {
                self.chains.set_fate(id, Fate::Unfinished, true);
                self.chains.set_dependencies(id, None);
            }
            (true, _) => {}
        }
        orders.is_some()
    }

    fn follow_member(&mut self, id: &Name) {
        let new = self.cache.jobs.get(id).and_then(|entry| {
            let (wrapper, workload) = (entry.objects.wrapper()?, entry.objects.workload.as_deref());
            let (owner, index) = array::membership(&wrapper.metadata)?;
            let is_held = is_flagged(wrapper.metadata.annotations.as_ref(), names::HOLD);
            Some(Standing {
                array: owner.uid.as_str().into(),
                index,
                fate: self.chains.job(id)?.fate,
                is_in_line: !is_held && workload.is_none_or(|it| !is_reserved(it) && workload::is_active(it)),
                is_marked: lifecycle::is_marked(wrapper),
                is_deleted: wrapper.metadata.deletion_timestamp.is_some(),
            })
        });
        let Arrays { members, standings, .. } = &mut self.arrays;
        if standings.get(id) == new.as_ref() {
            return;
        }
        let old = standings.remove(id).map(|old| old.array);
        if let Some(array) = &old
            && members.get_mut(array).is_some_and(|all| all.remove(id) && all.is_empty())
        {
            members.remove(array);
        }
        if let Some(new) = new {
            members.entry(new.array.clone()).or_default().insert(id.clone());
            self.cache.touched.insert(new.array.clone());
            standings.insert(id.clone(), new);
        }
        if let Some(array) =
            old.as_ref().filter(|it| !members.contains_key(*it) && !self.cache.jobs.contains_key(*it))
        {
            self.chains.remove(array);
        }
        self.cache.touched.extend(old);
    }

    /// Whether it is a member that was made after its index had ended, as by a deposed leader.
    fn is_surplus(&self, id: &Name) -> bool {
        let is_new = |it: &&Standing| it.is_marked && !it.is_deleted && !it.fate.has_ended();
        self.arrays.standings.get(id).filter(is_new).is_some_and(|member| {
            let members = self.chains.job(&member.array).and_then(|array| array.members.as_deref());
            members.is_some_and(|(_, tally)| tally.fate(member.index).has_ended())
        })
    }

    /// The lane of an entry whose writes others wait for.
    pub(super) fn hurried_lane(&self, id: &Name, is_array: bool) -> Option<Lane> {
        (is_array || self.chains.unstored(id).is_some()).then_some(Lane::Running)
    }

    /// The requests for an array, or for a member that has lost its array. `None` for any other job.
    pub(super) fn reconcile_array(&mut self, id: &Name, now: Time) -> Option<Vec<Sequence>> {
        let entry = self.cache.jobs.get(id)?;
        let (objects, wrapper) = (&entry.objects, entry.objects.wrapper()?);
        let wrapper_of = |id: &str| self.cache.jobs.get(id)?.objects.wrapper();
        let owner = array::membership(&wrapper.metadata).and_then(|(owner, _)| wrapper_of(&owner.uid));
        if let Some(write) = lifecycle::stray(wrapper, owner) {
            return Some(vec![vec![vec![Request::Write(write)]]]);
        }
        // Its array is about to delete it, and meanwhile it must not get a Workload.
        if self.is_surplus(id) {
            return Some(Vec::new());
        }
        let (_, spec) = array_in(objects)?;
        if wrapper.metadata.deletion_timestamp.is_some() {
            return Some(Vec::new());
        }
        let members = self.arrays.members.get(id).into_iter().flatten().filter_map(|id| {
            let &Standing { index, fate, is_in_line, .. } = self.arrays.standings.get(id)?;
            Some(Member { wrapper: wrapper_of(id)?, index, fate, is_in_line })
        });
        let is_taken = |name: &str| {
            self.chains
                .named(&(objects.namespace.clone(), name.into()))
                .iter()
                .any(|id| wrapper_of(id).is_some())
        };
        let held = self
            .is_held(objects)
            .then(|| Waiting::new(Cause::Held, "the array is on hold", "release it with `muster release`."));
        let seen = Seen {
            array: wrapper,
            members: &Vec::from_iter(members),
            obstacle: held
                .or_else(|| super::reconciler::dependency(objects, &self.chains).as_ref().map(Waiting::from)),
            refusal: entry.state.job_refusal.as_deref(),
            is_taken: &is_taken,
        };
        let mut clock = Clock::new(now);
        let sequences = lifecycle::step(&seen, &spec, &mut clock);
        clock.wake_at.into_iter().for_each(|at| self.work_queue.wake(Key::JobEntry(id.clone()), at));
        Some(sequences)
    }

    pub(super) fn read_arrays(&self, registry: &mut Registry) {
        for id in self.arrays.orders.keys() {
            let Some(job) = self.chains.job(id).filter(|job| !job.fate.has_ended()) else { continue };
            let Some((indexes, tally)) = job.members.as_deref() else { continue };
            let unfinished = indexes.without(&tally.ended());
            let all = [&unfinished, &tally.failed, &tally.cancelled, &tally.succeeded];
            for (fate, members) in Fate::ALL.into_iter().zip(all) {
                let labels = [
                    ("namespace", &*job.title.0),
                    ("array", &*job.title.1),
                    ("state", &fate.word().to_lowercase()),
                ];
                registry.add(&metrics::names::ARRAY_MEMBERS, &labels, members.count().into());
            }
        }
    }
}
