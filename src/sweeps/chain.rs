//! The jobs that a job waits for, and what has been seen of them. Both are in its annotations.

use std::collections::{BTreeMap, VecDeque};

use super::array;
use crate::api::names;
use crate::api::syntax::{object_name, quoted};
use crate::jobs::kinds::{self, KindInfo};
use crate::model::{Fate, Labels};

/// The record of this many fits an object's annotations with room to spare.
const MOST_DEPENDENCIES: usize = 500;
/// A longer cycle is shown by its beginning.
const LONGEST_SHOWN: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Success,
    AnyEnd,
    /// Any end but success.
    Failure,
}

impl Need {
    pub const ALL: [Self; 3] = [Self::Success, Self::AnyEnd, Self::Failure];

    pub fn key(self) -> &'static str {
        match self {
            Self::Success => names::AFTER,
            Self::AnyEnd => names::AFTER_ANY,
            Self::Failure => names::AFTER_FAILURE,
        }
    }

    /// What the other job is to do.
    pub fn verb(self) -> &'static str {
        match self {
            Self::Success => "succeed",
            Self::AnyEnd => "end",
            Self::Failure => "fail",
        }
    }

    pub fn is_met_by(self, fate: Fate) -> bool {
        fate.has_ended() && (self == Self::AnyEnd || (self == Self::Success) == (fate == Fate::Succeeded))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dependency {
    /// `NAME` or `KIND/NAME`.
    pub job: String,
    kind: Option<&'static KindInfo>,
    pub need: Need,
    /// `None` until such a job has been seen.
    pub seen: Option<Fate>,
}

impl Dependency {
    pub fn name(&self) -> &str {
        self.job.rsplit('/').next().unwrap_or_default()
    }

    pub fn allows(&self, kind: &KindInfo) -> bool {
        self.kind.is_none_or(|own| own == kind)
    }

    /// The array and the index, if the job may be a member of one.
    pub fn as_member(&self) -> Option<(&str, u32)> {
        array::split_name(self.name()).filter(|_| self.kind.is_none_or(KindInfo::is_wrapper))
    }

    pub fn is_met(&self) -> bool {
        self.seen.is_some_and(|fate| self.need.is_met_by(fate))
    }

    /// How the job has ended, if that is the wrong way.
    pub fn wrong_end(&self) -> Option<Fate> {
        self.seen.filter(|fate| fate.has_ended() && !self.need.is_met_by(*fate))
    }

    /// Takes in how the job of this name fares, if there is one. What has been met stays met. What has not
    /// follows the name, so a job that is submitted again mends its chain.
    pub fn see(&mut self, fate: Option<Fate>) {
        if !self.is_met() {
            self.seen = fate.or(self.seen.map(|last| if last.has_ended() { last } else { Fate::Cancelled }));
        }
    }
}

/// The jobs in one annotation.
pub fn parse(text: &str, need: Need) -> Result<Vec<Dependency>, String> {
    let mut all: Vec<Dependency> = Vec::new();
    for word in text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty()) {
        let job = word.to_lowercase();
        let (kind, name) = job.split_once('/').map_or((None, &*job), |(kind, name)| (Some(kind), name));
        object_name(name).map_err(|why| format!("{why}; list jobs as in a,b"))?;
        let known = |kind: &str| {
            let found = kinds::queueable().map(|it| it.info()).find(|info| info.is_called(kind));
            found.ok_or_else(|| {
                format!("{} is no kind of job; a chain stays within its namespace", quoted(kind))
            })
        };
        let kind = kind.map(known).transpose()?;
        if all.len() == MOST_DEPENDENCIES {
            return Err(format!("it names more than {MOST_DEPENDENCIES} jobs; make an array of them"));
        } else if all.iter().all(|earlier| earlier.job != job) {
            all.push(Dependency { job, kind, need, seen: None });
        }
    }
    Ok(all)
}

/// All that a job with these annotations waits for, or has waited for.
pub fn dependencies(annotations: Option<&Labels>) -> Result<Vec<Dependency>, String> {
    let said = |key| annotations.and_then(|all| all.get(key));
    let mut all: Vec<Dependency> = Vec::new();
    for (need, text) in Need::ALL.into_iter().filter_map(|need| Some((need, said(need.key())?))) {
        let within = |why| format!("metadata.annotations[{}]: {why}", need.key());
        let more = parse(text, need).map_err(within)?;
        if let Some(twice) = all.iter().find(|earlier| more.iter().any(|it| it.job == earlier.job)) {
            return Err(within(format!("{} is in {} too; name it once", twice.job, twice.need.key())));
        }
        all.extend(more);
    }
    let entries =
        said(names::AFTER_SEEN).filter(|_| !all.is_empty()).into_iter().flat_map(|it| it.split(','));
    let seen: BTreeMap<_, _> = entries.filter_map(|entry| entry.split_once('=')).collect();
    for each in &mut all {
        each.seen = Fate::ALL.into_iter().find(|fate| seen.get(&*each.job) == Some(&fate.word()));
    }
    Ok(all)
}

/// The value of `names::AFTER_SEEN`.
pub fn record(all: &[Dependency]) -> String {
    Vec::from_iter(all.iter().filter_map(|each| Some(format!("{}={}", each.job, each.seen?.word()))))
        .join(",")
}

/// The shortest way from `start` back to itself, with `start` at both ends.
pub fn cycle<T: Ord + Clone>(start: &T, next: impl Fn(&T) -> Vec<T>) -> Option<Vec<T>> {
    let (mut reached_from, mut open) = (BTreeMap::<T, T>::new(), VecDeque::from([start.clone()]));
    while !reached_from.contains_key(start) {
        let from = open.pop_front()?;
        for to in next(&from) {
            reached_from.entry(to.clone()).or_insert_with(|| {
                open.push_back(to);
                from.clone()
            });
        }
    }
    let mut way = vec![start.clone()];
    while way.len() == 1 || way.last() != Some(start) {
        way.push(reached_from.get(way.last()?)?.clone());
    }
    way.reverse();
    Some(way)
}

pub fn spell_cycle<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = (names.len() > LONGEST_SHOWN).then_some("...");
    let shown: Vec<_> = names.take(LONGEST_SHOWN).chain(more).collect();
    format!("jobs wait for each other in a cycle: {}", shown.join(" after "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(entries: &[(&str, &str)]) -> Result<Vec<Dependency>, String> {
        dependencies(Some(&entries.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()))
    }

    #[test]
    fn a_list_is_read_however_it_is_spaced() {
        let jobs = |text| Vec::from_iter(parse(text, Need::Success).unwrap().into_iter().map(|it| it.job));
        for text in ["a,job/b", " a ,\r\n Job/B, a,", "a job/b"] {
            assert_eq!(jobs(text), ["a", "job/b"]);
        }
        assert!(parse("team/a", Need::Success).unwrap_err().contains("within its namespace"));
        assert!(parse("afterok:12", Need::Success).unwrap_err().contains("a,b"));
        assert!(
            read(&[(names::AFTER, "a"), (names::AFTER_FAILURE, "a")]).unwrap_err().contains("name it once")
        );
    }

    #[test]
    fn each_need_is_met_by_its_own_ends() {
        let met = |need: Need| Fate::ALL.map(|fate| need.is_met_by(fate));
        assert_eq!(met(Need::Success), [false, false, false, true]);
        assert_eq!(met(Need::AnyEnd), [false, true, true, true]);
        assert_eq!(met(Need::Failure), [false, true, true, false]);
    }

    #[test]
    fn what_is_met_stays_met_and_what_is_not_follows_the_name() {
        let after = |fates: &[Option<Fate>]| {
            let mut all = read(&[(names::AFTER, "a")]).unwrap();
            fates.iter().for_each(|fate| all[0].see(*fate));
            read(&[(names::AFTER, "a"), (names::AFTER_SEEN, &record(&all))]).unwrap()[0].seen
        };
        let [unfinished, failed, cancelled, succeeded] = Fate::ALL.map(Some);
        assert_eq!(after(&[None]), None);
        assert_eq!(after(&[unfinished, None]), cancelled);
        assert_eq!(after(&[failed, None]), failed);
        assert_eq!(after(&[failed, None, unfinished]), unfinished);
        assert_eq!(after(&[succeeded, None, failed]), succeeded);
    }

    #[test]
    fn a_cycle_is_found_exactly_when_a_job_can_reach_itself() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let edges: Vec<Vec<usize>> =
                (0..7).map(|_| (0..7).filter(|_| random.u8(..6) == 0).collect()).collect();
            let mut reached = edges[0].clone();
            for _ in 0..7 {
                reached = (0..7)
                    .filter(|to| reached.iter().any(|it| it == to || edges[*it].contains(to)))
                    .collect();
            }
            let way = cycle(&0, |from| edges[*from].clone());
            assert_eq!(way.is_some(), reached.contains(&0));
            for way in way.iter() {
                assert!(
                    way[0] == 0
                        && way.ends_with(&[0])
                        && way.windows(2).all(|it| edges[it[0]].contains(&it[1]))
                );
            }
        }
    }
}
