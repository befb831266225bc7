//! What a queue allows each user and each job, and how much GPU time it may spend.

use std::collections::BTreeMap;
use std::fmt;

use chrono::{Datelike, Days, Months, NaiveTime};

use super::{Amount, Cause, Name, Span, Time, counted};

/// What a user holds counts as used for this much longer, so that users take turns when much comes free at once.
const LOOK_AHEAD: f64 = 300.0;
/// The recent use that is forgotten, in GPU-seconds.
const NEGLIGIBLE: f64 = 1.0;
/// How many users a queue's status remembers, besides those whose jobs run.
const MOST_USERS: usize = 500;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub gpus_per_user: Option<u32>,
    /// Equal priorities go by their users' GPU time, which fades with this half-life.
    pub fair_users: Option<Span>,
    pub budget: Option<Budget>,
    pub time: TimeLimits,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeLimits {
    pub default: Option<Span>,
    pub max: Option<Span>,
}

impl TimeLimits {
    /// Those of a LocalQueue, with its ClusterQueue's. A job that names no limit gets the maximum at most.
    pub fn within(self, outer: Self) -> Self {
        let max = self.max.into_iter().chain(outer.max).min();
        Self { default: self.default.or(outer.default).into_iter().chain(max).min(), max }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub gpu_seconds: i64,
    pub period: Period,
}

/// By the calendar, in UTC. A week begins on Monday.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Day,
    Week,
    Month,
}

impl Period {
    pub const ALL: [Self; 3] = [Self::Day, Self::Week, Self::Month];

    pub fn word(self) -> &'static str {
        ["day", "week", "month"][self as usize]
    }

    /// Of the one that `time` is in.
    pub fn start(self, time: Time) -> Time {
        let day = time.date_naive();
        let past = [0, day.weekday().num_days_from_monday(), day.day0()][self as usize];
        day.checked_sub_days(Days::new(past.into())).unwrap_or(day).and_time(NaiveTime::MIN).and_utc()
    }

    pub fn end(self, time: Time) -> Time {
        let start = self.start(time);
        let end = match self {
            Self::Day => start.checked_add_days(Days::new(1)),
            Self::Week => start.checked_add_days(Days::new(7)),
            Self::Month => start.checked_add_months(Months::new(1)),
        };
        end.unwrap_or(Time::MAX_UTC)
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} a {}",
            counted((self.gpu_seconds as f64 / 3.6).round() / 1000.0, "GPU-hour"),
            self.period.word()
        )
    }
}

/// A queue's GPU time. It changes only when what is held does, and whoever reads it adds the time since.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Account {
    /// In whole seconds, as it is stored.
    pub since: Time,
    pub gpus: u32,
    /// GPU-seconds up to `since`, in each `Period` that `since` is in.
    pub spent: [i64; 3],
    /// Only where users are ordered by it.
    pub users: BTreeMap<Name, RecentUse>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecentUse {
    pub since: Time,
    pub gpus: u32,
    /// Up to `since`, and faded until then.
    pub gpu_seconds: i64,
}

impl RecentUse {
    fn at(self, now: Time, half_life: Span) -> f64 {
        let half_life = half_life.as_seconds_f64().max(1.0);
        let left = 0.5_f64.powf((now - self.since).as_seconds_f64().max(0.0) / half_life);
        self.gpu_seconds as f64 * left + f64::from(self.gpus) * half_life / 2_f64.ln() * (1.0 - left)
    }
}

impl Account {
    /// GPU-seconds in the period that `now` is in. Time never runs backwards for them.
    pub fn spent(&self, period: Period, now: Time) -> i64 {
        let now = now.max(self.since);
        let start = period.start(now);
        let earlier = if start <= self.since { self.spent[period as usize] } else { 0 };
        let seconds = now.timestamp() - self.since.max(start).timestamp();
        earlier.saturating_add(seconds.saturating_mul(self.gpus.into()))
    }

    pub fn has_spent(&self, budget: Budget, now: Time) -> bool {
        self.spent(budget.period, now) >= budget.gpu_seconds
    }

    /// The next time at which `has_spent` may give another answer.
    pub fn next_change(&self, budget: Budget, now: Time) -> Option<Time> {
        let now = now.max(self.since);
        let (left, renewal) = (budget.gpu_seconds - self.spent(budget.period, now), budget.period.end(now));
        if left <= 0 {
            return (budget.gpu_seconds > 0).then_some(renewal);
        }
        let lasts = (left - 1).checked_div(self.gpus.into())? + 1;
        Some(
            Time::from_timestamp(now.timestamp().saturating_add(lasts), 0)
                .map_or(renewal, |at| at.min(renewal)),
        )
    }

    /// From `now` on it holds so many GPUs, and each of `users` so many. Returns whether that is news.
    pub fn hold(
        &mut self,
        gpus: u32,
        users: &BTreeMap<Name, Amount>,
        half_life: Option<Span>,
        now: Time,
    ) -> bool {
        let now = Time::from_timestamp(now.timestamp(), 0).unwrap_or(now).max(self.since);
        let mut is_news = gpus != self.gpus;
        match half_life {
            Some(half_life) => is_news |= self.follow_users(users, half_life, now),
            None => is_news |= !std::mem::take(&mut self.users).is_empty(),
        }
        if is_news {
            (self.spent, self.since, self.gpus) =
                (Period::ALL.map(|period| self.spent(period, now)), now, gpus);
        }
        is_news
    }

    fn follow_users(&mut self, held: &BTreeMap<Name, Amount>, half_life: Span, now: Time) -> bool {
        let mut is_news = false;
        for user in held.keys() {
            self.users.entry(user.clone()).or_default();
        }
        for (user, recent) in &mut self.users {
            let gpus = held.get(user).map_or(0, |gpus| gpus.as_f64().ceil() as u32);
            if gpus != recent.gpus {
                *recent =
                    RecentUse { since: now, gpus, gpu_seconds: recent.at(now, half_life).round() as i64 };
                is_news = true;
            }
        }
        if is_news {
            let mut idle: Vec<f64> =
                self.users.values().filter(|it| it.gpus == 0).map(|it| it.at(now, half_life)).collect();
            idle.sort_by(|a, b| b.total_cmp(a));
            let least =
                idle.get(MOST_USERS).map_or(NEGLIGIBLE, |first_out| first_out.next_up().max(NEGLIGIBLE));
            self.users.retain(|_, it| it.gpus > 0 || it.at(now, half_life) >= least);
        }
        is_news
    }

    /// Orders users, lightest first. It is as of `since`, so the order changes only when the account does.
    pub fn score(&self, user: &str, half_life: Span) -> u64 {
        let of = |it: &RecentUse| it.at(self.since, half_life) + f64::from(it.gpus) * LOOK_AHEAD;
        self.users.get(user).map_or(0, |recent| of(recent) as u64)
    }
}

/// Hands the places that each group has in a line to its members afresh, the lowest score first.
pub fn deal_by_score<T: Copy, Group: Ord>(line: &mut [T], score: impl Fn(T) -> Option<(Group, u64)>) {
    let mut groups = BTreeMap::<Group, Vec<(usize, u64, T)>>::new();
    for (place, &member) in line.iter().enumerate() {
        if let Some((group, score)) = score(member) {
            groups.entry(group).or_default().push((place, score, member));
        }
    }
    for places in groups.into_values() {
        let mut members = places.clone();
        members.sort_by_key(|(_, score, _)| *score);
        places.iter().zip(members).for_each(|((place, ..), (.., member))| line[*place] = member);
    }
}

/// A queue's limit that keeps a workload out of its line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    /// `ClusterQueue` or `LocalQueue`.
    pub kind: &'static str,
    pub queue: Name,
    pub why: Excess,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excess {
    /// `held` includes what the user's preemptors are about to get.
    Gpus {
        needed: Amount,
        held: Amount,
        most: Amount,
    },
    Spent {
        budget: Budget,
        renews_at: Time,
    },
}

impl Limit {
    pub fn cause(&self) -> Cause {
        match self.why {
            Excess::Gpus { needed, most, .. } if needed > most => Cause::Never,
            Excess::Gpus { .. } => Cause::UserLimit,
            Excess::Spent { .. } => Cause::Budget,
        }
    }

    pub fn advice(&self) -> &'static str {
        match self.cause() {
            Cause::Never => "Ask for fewer GPUs, or ask an admin to raise muster.dev/max-gpus-per-user.",
            Cause::UserLimit => "Wait for one of that user's jobs to end, or cancel or hold one.",
            _ => "Wait for the budget to renew, or ask an admin to raise muster.dev/gpu-hours.",
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, queue, why } = self;
        match *why {
            Excess::Gpus { needed, held, most } => {
                let [needed, most] = [needed, most].map(|gpus| counted(gpus.as_f64(), "GPU"));
                write!(f, "It needs {needed}, and {kind} {queue} gives each user {most} at most")?;
                match self.cause() {
                    Cause::Never => f.write_str("."),
                    _ => write!(f, "; its submitter's other jobs have {}.", held.as_f64()),
                }
            }
            Excess::Spent { budget, .. } if budget.gpu_seconds == 0 => {
                write!(f, "{kind} {queue} has a budget of {budget}.")
            }
            Excess::Spent { budget, renews_at } => {
                let day = renews_at.date_naive();
                write!(
                    f,
                    "{kind} {queue} has spent its budget of {budget}, which renews on {day} at 00:00 UTC."
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> Time {
        text.parse().unwrap()
    }

    #[test]
    fn periods_follow_the_calendar() {
        let thursday = time("2024-02-29T13:00:00Z");
        let days = Period::ALL
            .map(|it| format!("{} {}", it.start(thursday).date_naive(), it.end(thursday).date_naive()));
        assert_eq!(days, ["2024-02-29 2024-03-01", "2024-02-26 2024-03-04", "2024-02-01 2024-03-01"]);
    }

    #[test]
    fn spending_is_what_was_held_in_the_period_and_runs_out_when_it_says() {
        for seed in 0..100 {
            let (mut random, mut account) = (fastrand::Rng::with_seed(seed), Account::default());
            let (mut now, mut stretches) = (time("2025-01-20T00:00:00Z"), Vec::new());
            for _ in 0..30 {
                let (gpus, lasts) = (random.u32(0..20), Span::seconds(random.i64(1..400_000)));
                account.hold(gpus, &BTreeMap::new(), None, now);
                let budget = Budget {
                    gpu_seconds: random.i64(1..3_000_000),
                    period: random.choice(Period::ALL).unwrap(),
                };
                let unchanged_until =
                    account.next_change(budget, now).map_or(now + lasts, |at| at - Span::seconds(1));
                assert!(unchanged_until >= now, "seed {seed}");
                assert_eq!(
                    account.has_spent(budget, unchanged_until),
                    account.has_spent(budget, now),
                    "seed {seed}"
                );
                stretches.push((now, now + lasts, i64::from(gpus)));
                now += lasts;
                for period in Period::ALL {
                    let within = |(from, to, gpus): &(Time, Time, i64)| {
                        (*to - period.start(now).max(*from)).num_seconds().max(0) * gpus
                    };
                    assert_eq!(
                        account.spent(period, now),
                        stretches.iter().map(within).sum::<i64>(),
                        "seed {seed}"
                    );
                }
            }
        }
    }

    #[test]
    fn recent_use_halves_with_each_half_life_and_is_then_forgotten() {
        let (mut account, start, day) = (Account::default(), time("2025-01-01T00:00:00Z"), Span::days(1));
        let mut hold = |user: &str, at| {
            account.hold(1, &[(user.into(), Amount::from_units(1))].into(), Some(day), at);
            (account.score("ada", day), account.users.len())
        };
        hold("ada", start);
        assert_eq!(hold("bob", start + Span::seconds(100)), (100, 2));
        assert_eq!(hold("eve", start + Span::seconds(100) + day), (50, 3));
        assert_eq!(hold("bob", start + day * 9), (0, 2));
    }
}
