//! An array's indexes as people write them, such as `0-99:2,200%10`, and the record of how its members ended.

use std::fmt;
use std::str::FromStr;

use super::record::records;
use super::syntax::quoted;
use crate::model::Fate;

/// At worst, the record of this many fills half of the largest object that an API server stores.
pub const MOST_MEMBERS: u32 = 100_000;
const HIGHEST_INDEX: u32 = 999_999;

/// A set of indexes, as ascending runs with gaps between them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Indexes(Vec<(u32, u32)>);

impl Indexes {
    fn of_runs(runs: impl IntoIterator<Item = (u32, u32)>) -> Self {
        let mut runs = Vec::from_iter(runs);
        runs.sort();
        runs.dedup_by(|next, run| {
            let joins = next.0 <= run.1.saturating_add(1);
            run.1 = if joins { run.1.max(next.1) } else { run.1 };
            joins
        });
        Self(runs)
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|(first, last)| last - first + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, index: u32) -> bool {
        self.0.get(self.0.partition_point(|run| run.1 < index)).is_some_and(|run| run.0 <= index)
    }

    pub fn highest(&self) -> Option<u32> {
        self.0.last().map(|run| run.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    pub fn with(&self, others: &Self) -> Self {
        Self::of_runs(self.0.iter().chain(&others.0).copied())
    }

    pub fn without(&self, others: &Self) -> Self {
        let mut left = Vec::new();
        for &(mut first, last) in &self.0 {
            let cuts = &others.0[others.0.partition_point(|cut| cut.1 < first)..];
            for cut in cuts.iter().take_while(|cut| cut.0 <= last) {
                left.extend((first < cut.0).then(|| (first, cut.0 - 1)));
                first = cut.1.saturating_add(1);
            }
            left.extend((first <= last).then_some((first, last)));
        }
        Self(left)
    }
}

impl FromIterator<u32> for Indexes {
    fn from_iter<I: IntoIterator<Item = u32>>(indexes: I) -> Self {
        Self::of_runs(indexes.into_iter().map(|index| (index, index)))
    }
}

impl FromStr for Indexes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut runs, mut count) = (Vec::new(), 0);
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (first, last, step) = stepped(part)?;
            count += (last - first) / step + 1;
            if count > MOST_MEMBERS {
                return Err(format!("an array has at most {MOST_MEMBERS} members"));
            } else if step == 1 {
                runs.push((first, last));
            } else {
                runs.extend((first..=last).step_by(step as usize).map(|index| (index, index)));
            }
        }
        Ok(Self::of_runs(runs))
    }
}

fn whole(text: &str) -> Option<u32> {
    let digits =
        Some(text.trim()).filter(|it| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_digit()))?;
    Some(digits.parse().unwrap_or(u32::MAX))
}

/// `7`, `0-9` or `0-9:3`.
fn stepped(part: &str) -> Result<(u32, u32, u32), String> {
    let (range, step) = part.split_once(':').filter(|it| it.0.contains(['-', '–'])).unwrap_or((part, "1"));
    let (first, last) = range.split_once(['-', '–']).unwrap_or((range, range));
    let problem = match [first, last, step].map(whole) {
        [Some(_), Some(last), Some(_)] if last > HIGHEST_INDEX => &format!("goes above {HIGHEST_INDEX}"),
        [Some(first), Some(last), Some(_)] if first > last => "runs backwards",
        [Some(_), Some(_), Some(0)] => "has a step of 0",
        [Some(first), Some(last), Some(step)] => return Ok((first, last, step)),
        _ => "is not an index or a range, as in 7, 0-99 or 0-99:4; join them with commas",
    };
    Err(format!("{} {problem}", quoted(part)))
}

impl fmt::Display for Indexes {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut rest = self.0.as_slice();
        while let [(first, last), others @ ..] = rest {
            let step = others.first().map_or(0, |next| next.0 - first);
            let keeps_step =
                |pair: &&[(u32, u32)]| pair.iter().all(|it| it.0 == it.1) && pair[1].0 - pair[0].0 == step;
            let more = Some(rest.windows(2).take_while(keeps_step).count()).filter(|more| *more > 2);
            match more {
                Some(more) => write!(out, "{first}-{}:{step}", rest[more].0)?,
                None if first == last => write!(out, "{first}")?,
                None => write!(out, "{first}-{last}")?,
            }
            rest = &others[more.unwrap_or(0)..];
            out.write_str(if rest.is_empty() { "" } else { "," })?;
        }
        Ok(())
    }
}

/// The value of `names::ARRAY`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Array {
    pub indexes: Indexes,
    /// The most members that have been made and have not ended.
    pub width: Option<u32>,
}

impl FromStr for Array {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Slurm shows them in brackets.
        let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
        let (indexes, width) = bare.split_once('%').map_or((bare, None), |(left, right)| (left, Some(right)));
        let width = width.map(|text| whole(text).filter(|width| *width > 0));
        let width = width.map(|it| it.ok_or("after % comes how many may run at once, from 1, as in 0-99%10"));
        let array = Self { indexes: indexes.parse()?, width: width.transpose()? };
        if array.indexes.is_empty() {
            Err("it names no index; write a range such as 0-99".into())
        } else {
            Ok(array)
        }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.indexes, self.width.map(|width| format!("%{width}")).unwrap_or_default())
    }
}

records! {
    /// The indexes of an array's members that have ended, such as 0-4,7.
    pub struct ArrayStatus {
        pub succeeded: String,
        pub failed: String,
        pub cancelled: String,
    }
}

/// An `ArrayStatus`, read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub succeeded: Indexes,
    pub failed: Indexes,
    pub cancelled: Indexes,
}

impl Tally {
    pub fn of(status: Option<&ArrayStatus>) -> Self {
        let Some(ArrayStatus { succeeded, failed, cancelled }) = status else { return Self::default() };
        let [succeeded, failed, cancelled] =
            [succeeded, failed, cancelled].map(|it| it.parse().unwrap_or_default());
        Self { succeeded, failed, cancelled }
    }

    pub fn status(&self) -> ArrayStatus {
        let [succeeded, failed, cancelled] =
            [&self.succeeded, &self.failed, &self.cancelled].map(Indexes::to_string);
        ArrayStatus { succeeded, failed, cancelled }
    }

    pub fn fate(&self, index: u32) -> Fate {
        let all = [
            (&self.succeeded, Fate::Succeeded),
            (&self.failed, Fate::Failed),
            (&self.cancelled, Fate::Cancelled),
        ];
        all.into_iter()
            .find(|(indexes, _)| indexes.contains(index))
            .map_or(Fate::Unfinished, |(_, fate)| fate)
    }

    pub fn ended(&self) -> Indexes {
        self.succeeded.with(&self.failed).with(&self.cancelled)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn arrays_are_read_as_slurm_spells_them_and_as_people_type_them() {
        for (text, meant) in [
            ("0-99%10", "0-99%10"),
            ("0,6,16-32", "0,6,16-32"),
            ("0-15:4", "0-12:4"),
            (" [ 3, 1 - 2 ,2, % 2 ]\r\n", "1-3%2"),
            ("007", "7"),
            ("1–3", "1-3"),
            ("0-99999", "0-99999"),
        ] {
            assert_eq!(text.parse::<Array>().map(|it| it.to_string()).as_deref(), Ok(meant));
        }
    }

    #[test]
    fn a_refusal_names_the_cause() {
        for (text, cause) in [
            ("", "no index"),
            ("%3", "no index"),
            ("9-1", "backwards"),
            ("0-9:0", "step of 0"),
            ("0:9", "not an index"),
            ("1 2", "commas"),
            ("-1", "not an index"),
            ("0-9%0", "from 1"),
            ("0-9%2,11", "from 1"),
            ("0-100000", "at most 100000"),
            ("0-99999999999999999999", "above 999999"),
        ] {
            let error = text.parse::<Array>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn indexes_behave_as_sets_and_come_back_from_their_text() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let [a, b] = [(); 2].map(|()| {
                let (step, odds) = (random.usize(1..4), random.u8(2..12));
                BTreeSet::from_iter((0..40).step_by(step).filter(|_| random.u8(..odds) > 0))
            });
            let [left, right] = [&a, &b].map(|set| Indexes::from_iter(set.iter().copied()));
            assert_eq!(left.to_string().parse().as_ref(), Ok(&left));
            assert_eq!(left.with(&right), a.union(&b).copied().collect());
            assert_eq!(left.without(&right), a.difference(&b).copied().collect());
            assert!(left.iter().eq(a.iter().copied()) && left.count() as usize == a.len());
            assert!((0..42).all(|index| left.contains(index) == a.contains(&index)));
        }
    }
}
