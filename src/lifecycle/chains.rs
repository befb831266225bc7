//! Who waits for whom: every job's fate by its name, and what each job that waits has seen.
//!
//! A job is let into its queue by what is stored on it alone, so a new leader needs no job that is gone.

use std::collections::BTreeSet;
use std::mem::take;

use rustc_hash::FxHashMap;

use crate::api::array::{Indexes, Tally};
use crate::jobs::kinds::KindInfo;
use crate::model::{Blocker, Cause, Fate, Name, Span, Time, after};
use crate::sweeps::chain::{self, Dependency, Need};

/// How long a job that has ended is kept as it is, for those that wait for it to store that.
const STORING: Span = Span::seconds(10);
const MOST_NAMED: usize = 5;
/// Starts the reason of a job that waits in vain.
pub const DEAD_END: &str = "Its chain can never go on: ";

/// A namespace and a name.
pub type Title = (Name, Name);

pub struct Job {
    pub title: Title,
    pub kind: &'static KindInfo,
    pub fate: Fate,
    /// Another job of its name comes first.
    pub is_deleted: bool,
    /// For an array: its indexes, and how they have ended.
    pub members: Option<Box<(Indexes, Tally)>>,
}

/// A job with a dependency that is not met by what is stored.
struct Waiter {
    title: Title,
    stored: Vec<Dependency>,
    /// The same, as things are.
    seen: Vec<Dependency>,
    unstored_since: Option<Time>,
    /// It may be part of a cycle: it was when last asked, or has new dependencies.
    may_cycle: bool,
    /// Why the chain cannot go on, here or further up, and what would help.
    dead_end: Option<(String, String)>,
}

impl Waiter {
    /// The names whose jobs concern it.
    fn follows(&self) -> impl Iterator<Item = Title> {
        let unmet = self.stored.iter().filter(|it| !it.is_met());
        let names = unmet.flat_map(|it| [Some(it.name()), it.as_member().map(|(array, _)| array)]).flatten();
        names.map(|name| (self.title.0.clone(), name.into()))
    }
}

/// Jobs are known by their entries.
#[derive(Default)]
pub struct Chains {
    jobs: FxHashMap<Name, Job>,
    named: FxHashMap<Title, Vec<Name>>,
    waiters: FxHashMap<Name, Waiter>,
    followers: FxHashMap<Title, BTreeSet<Name>>,
    to_review: BTreeSet<Name>,
    /// Jobs that are gone, and are forgotten once their followers have seen how they ended.
    to_forget: BTreeSet<Name>,
    touched: BTreeSet<Name>,
}

impl Chains {
    pub fn job(&self, id: &str) -> Option<&Job> {
        self.jobs.get(id)
    }

    pub fn named(&self, title: &Title) -> &[Name] {
        self.named.get(title).map_or(&[], Vec::as_slice)
    }

    pub fn add(&mut self, id: &Name, job: Job) {
        self.named.entry(job.title.clone()).or_default().push(id.clone());
        self.to_review.extend(self.followers.get(&job.title).into_iter().flatten().cloned());
        self.jobs.insert(id.clone(), job);
    }

    /// A job that is deleted keeps the end that it had come to.
    pub fn set_fate(&mut self, id: &str, fate: Fate, is_deleted: bool) {
        self.to_forget.remove(id);
        let Some(job) = self.jobs.get_mut(id) else { return };
        let fate = if is_deleted && job.fate.has_ended() { job.fate } else { fate };
        if (job.fate, job.is_deleted) != (fate, is_deleted) {
            (job.fate, job.is_deleted) = (fate, is_deleted);
            self.to_review.extend(self.followers.get(&job.title).into_iter().flatten().cloned());
        }
    }

    pub fn set_members(&mut self, id: &str, members: (Indexes, Tally)) {
        if let Some(job) = self.jobs.get_mut(id).filter(|job| job.members.as_deref() != Some(&members)) {
            job.members = Some(Box::new(members));
            self.to_review.extend(self.followers.get(&job.title).into_iter().flatten().cloned());
        }
    }

    pub fn remove(&mut self, id: &Name) {
        self.set_fate(id, Fate::Cancelled, true);
        self.set_dependencies(id, None);
        self.to_forget.insert(id.clone());
    }

    /// What a job has stored, unless it waits for nobody.
    pub fn set_dependencies(&mut self, id: &Name, new: Option<(Title, Vec<Dependency>)>) {
        let new = new.filter(|(_, all)| !all.iter().all(Dependency::is_met));
        if self.waiters.get(id).map(|it| &it.stored) == new.as_ref().map(|it| &it.1) {
            return;
        }
        let old = self.waiters.remove(id);
        for title in old.iter().flat_map(Waiter::follows) {
            if self.followers.get_mut(&title).is_some_and(|all| all.remove(id) && all.is_empty()) {
                self.followers.remove(&title);
            }
            self.touched.extend(self.named.get(&title).into_iter().flatten().cloned());
        }
        let own = old.iter().filter_map(|old| self.followers.get(&old.title));
        self.to_review.extend(own.flatten().cloned());
        let Some((title, stored)) = new else { return };
        let earlier = |it: &Dependency| {
            let earlier = old.as_ref()?.seen.iter().find(|old| old.job == it.job && old.need == it.need)?;
            (!it.is_met() && earlier.seen.is_some()).then(|| earlier.clone())
        };
        let seen = stored.iter().map(|it| earlier(it).unwrap_or_else(|| it.clone())).collect();
        let waiter = Waiter { title, stored, seen, unstored_since: None, may_cycle: true, dead_end: None };
        for title in waiter.follows() {
            self.followers.entry(title).or_default().insert(id.clone());
        }
        self.waiters.insert(id.clone(), waiter);
        self.to_review.insert(id.clone());
    }

    /// Call it when every change has been told. Returns the jobs for which something is now different.
    pub fn settle(&mut self, now: Time) -> BTreeSet<Name> {
        while let Some(id) = self.to_review.pop_first() {
            self.review(&id, now);
        }
        for id in take(&mut self.to_forget) {
            let Some(Job { title, .. }) = self.jobs.remove(&id) else { continue };
            let others = self.named.entry(title.clone()).or_default();
            others.retain(|other| *other != id);
            if others.is_empty() {
                self.named.remove(&title);
            }
        }
        take(&mut self.touched)
    }

    /// The jobs that a dependency stands for. A member that has not been made, or is gone, stands in its array.
    fn find<'a>(&'a self, namespace: &Name, dependency: &Dependency) -> Vec<(&'a Name, Fate)> {
        let all = |name: &str| {
            let ids = self.named(&(namespace.clone(), name.into())).iter();
            ids.filter_map(|id| Some((id, self.jobs.get(id).filter(|job| dependency.allows(job.kind))?)))
        };
        let own = all(dependency.name()).map(|(id, job)| ((job.is_deleted, false), id, job.fate));
        let in_arrays = dependency.as_member().into_iter().flat_map(|(array, index)| {
            all(array).filter_map(move |(id, job)| {
                let (_, tally) = job.members.as_deref().filter(|(indexes, _)| indexes.contains(index))?;
                let fate = Some(tally.fate(index)).filter(|it| it.has_ended() || !job.fate.has_ended());
                Some(((job.is_deleted, true), id, fate.unwrap_or(Fate::Cancelled)))
            })
        });
        let found: Vec<_> = own.chain(in_arrays).collect();
        let best = found.iter().map(|(rank, ..)| *rank).min();
        found.into_iter().filter(|(rank, ..)| Some(*rank) == best).map(|(_, id, fate)| (id, fate)).collect()
    }

    /// Those of the jobs that it still waits for which wait themselves.
    fn waiters_before<'a>(&'a self, namespace: &Name, all: &[Dependency]) -> Vec<&'a Name> {
        let found = all.iter().filter(|it| !it.is_met()).flat_map(|it| self.find(namespace, it));
        found.map(|(id, _)| id).filter(|id| self.waiters.contains_key(*id)).collect()
    }

    fn review(&mut self, id: &Name, now: Time) {
        let Some((id, waiter)) = self.waiters.get_key_value(id) else { return };
        let (Waiter { title: title @ (namespace, name), .. }, mut seen) = (waiter, waiter.seen.clone());
        for each in &mut seen {
            each.see(self.find(namespace, each).into_iter().map(|(_, fate)| fate).min());
        }
        let next = |id: &&Name| self.waiters_before(namespace, &self.waiters[*id].seen);
        let is_followed = self.followers.contains_key(title);
        let cycle = (waiter.may_cycle && is_followed).then(|| chain::cycle(&id, next)).flatten().map(|way| {
            let names = way.iter().map(|id| &*self.waiters[*id].title.1);
            (chain::spell_cycle(names), "Take one of them out of its annotation, or cancel it.".to_owned())
        });
        let wrong_end = seen.iter().find_map(|it| {
            let what = format!(
                "{name} waits for {} to {}, and that {}",
                it.job,
                it.need.verb(),
                it.wrong_end()?.phrase()
            );
            let exists = self.find(namespace, it).iter().any(|(id, _)| !self.jobs[*id].is_deleted);
            let advice = match (it.need, &it.job) {
                (Need::Failure, _) => format!("Nothing; {name} is not needed, and can be cancelled."),
                (_, job) if exists => format!("Run `muster resubmit {job}`, or cancel this job."),
                (_, job) => format!("Submit {job} again under that name, or cancel this job."),
            };
            Some((what, advice))
        });
        let before = self.waiters_before(namespace, &seen);
        let upstream = || before.iter().find_map(|id| self.waiters[*id].dead_end.clone());
        // The job that closed a cycle names it, and asks again whenever one before it changes.
        let (may_cycle, dead_end) = (cycle.is_some(), cycle.or(wrong_end).or_else(upstream));
        let id = id.clone();
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        if waiter.dead_end != dead_end {
            self.to_review.extend(self.followers.get(&waiter.title).into_iter().flatten().cloned());
        }
        waiter.unstored_since = (seen != waiter.stored).then(|| waiter.unstored_since.unwrap_or(now));
        (waiter.seen, waiter.may_cycle, waiter.dead_end) = (seen, may_cycle, dead_end);
        self.touched.insert(id);
    }

    /// The record that a job has yet to store.
    pub fn unstored(&self, id: &str) -> Option<String> {
        self.waiters.get(id).filter(|it| it.unstored_since.is_some()).map(|it| chain::record(&it.seen))
    }

    /// Until when a job that has ended should be left as it is, so that it cannot be gone before that is on record.
    pub fn awaited_until(&self, id: &str) -> Option<Time> {
        let job = self.jobs.get(id).filter(|job| job.fate.has_ended())?;
        let followers = self.followers.get(&job.title)?.iter().filter_map(|id| self.waiters.get(id));
        followers.filter_map(|it| it.unstored_since).max().map(|since| after(since, STORING))
    }

    /// What keeps a job out of its queue.
    pub fn obstacle(&self, id: &str) -> Option<Blocker> {
        let Waiter { stored, seen, dead_end, .. } = self.waiters.get(id)?;
        if let Some((why, advice)) = dead_end {
            let message = format!("{DEAD_END}{why}.");
            return Some(Blocker::Outside { cause: Cause::Never, message, advice: advice.clone() });
        }
        let all = if seen.iter().all(Dependency::is_met) { stored } else { seen };
        let unmet: Vec<_> = all.iter().filter(|it| !it.is_met()).collect();
        let part = |it: &&Dependency| {
            format!(
                "{} to {}{}",
                it.job,
                it.need.verb(),
                if it.seen.is_none() { " (there is no such job yet)" } else { "" }
            )
        };
        let more = (unmet.len() > MOST_NAMED).then(|| format!("{} more", unmet.len() - MOST_NAMED));
        let parts: Vec<_> = unmet.iter().take(MOST_NAMED).map(part).chain(more).collect();
        let advice = match unmet.iter().find(|it| it.seen.is_none()) {
            Some(missing) => {
                format!("Submit {}, or correct the annotation {}.", missing.job, missing.need.key())
            }
            None => "Nothing; it then joins its queue.".into(),
        };
        Some(Blocker::Outside {
            cause: Cause::Dependency,
            message: format!("It waits for {}.", parts.join(", and for ")),
            advice,
        })
    }
}

#[cfg(test)]
mod tests;
