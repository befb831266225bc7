//! A queue's limits, from its annotations, and its account, to and from its status.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::api::kueue::{GpuAccount, QueueStatus, UserAccount};
use crate::api::{duration, names, time};
use crate::model::{Account, Budget, Limits, LocalQueueId, Name, Period, RecentUse, Span, TimeLimits};

/// As in Slurm.
const HALF_LIFE: Span = Span::days(7);
const MOST_GPU_HOURS: f64 = 1e12;

pub fn gpus(text: &str) -> Result<u32, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not a whole number of GPUs"))
}

/// `true`, `false` or a half-life.
pub fn half_life(text: &str) -> Result<Option<Span>, String> {
    match text.trim().to_lowercase().as_str() {
        "true" => Ok(Some(HALF_LIFE)),
        "false" => Ok(None),
        _ => {
            let span = duration::parse(text).ok().filter(|span| *span >= Span::seconds(1));
            span.map(Some).ok_or_else(|| format!("{text:?} is not true, false or a half-life such as 7d"))
        }
    }
}

/// `5000/month`, or `5000 h per week`.
pub fn budget(text: &str) -> Result<Budget, String> {
    let lower = text.to_lowercase().replace(" per ", "/");
    let read = || {
        let (hours, period) = lower.split_once('/')?;
        let hours: f64 = hours.trim().trim_end_matches("hours").trim_end_matches('h').trim().parse().ok()?;
        let period = Period::ALL.into_iter().find(|it| it.word() == period.trim())?;
        (0.0..=MOST_GPU_HOURS)
            .contains(&hours)
            .then(|| Budget { gpu_seconds: (hours * 3600.0).round() as i64, period })
    };
    read().ok_or_else(|| format!("{text:?} is not a budget such as 5000/month, 1200/week or 2.5/day"))
}

/// A Workload keeps it as a number of seconds.
pub fn time_limit(text: &str) -> Result<Span, String> {
    let seconds = duration::parse(text)?.num_seconds();
    match (1..=i64::from(i32::MAX)).contains(&seconds) {
        true => Ok(Span::seconds(seconds)),
        false => Err(format!("{text:?} is not from one second to 68 years")),
    }
}

/// With what is wrong with the first annotation that makes no sense. The others still hold.
pub fn limits(queue: &ObjectMeta) -> (Limits, Option<String>) {
    fn read<T>(
        queue: &ObjectMeta,
        key: &str,
        parse: fn(&str) -> Result<T, String>,
        flaw: &mut Option<String>,
    ) -> Option<T> {
        let note = |why| _ = flaw.get_or_insert(format!("annotation {key}: {why}"));
        parse(queue.annotations.as_ref()?.get(key)?).map_err(note).ok()
    }
    let mut flaw = None;
    let limits = Limits {
        gpus_per_user: read(queue, names::MAX_GPUS_PER_USER, gpus, &mut flaw),
        fair_users: read(queue, names::FAIR_USERS, half_life, &mut flaw).flatten(),
        budget: read(queue, names::GPU_HOURS, budget, &mut flaw),
        time: TimeLimits {
            default: read(queue, names::DEFAULT_TIME_LIMIT, time_limit, &mut flaw),
            max: read(queue, names::MAX_TIME_LIMIT, time_limit, &mut flaw),
        },
    };
    (limits, flaw)
}

/// Why a job may not have this time limit, if it may not.
pub fn too_long(seconds: i64, max: Option<Span>, queue: &str) -> Option<String> {
    let asked = Span::try_seconds(seconds)?;
    let [asked, max] = [asked, max.filter(|max| asked > *max)?].map(duration::format);
    Some(format!("its time limit of {asked} is longer than {max}, the most that the queue {queue} allows"))
}

/// The time limits of all queues.
#[derive(Clone, Debug, Default)]
pub struct QueueTimeLimits {
    cluster_queues: BTreeMap<Name, TimeLimits>,
    local_queues: BTreeMap<LocalQueueId, (Name, TimeLimits)>,
}

impl QueueTimeLimits {
    pub fn of(&self, id: &LocalQueueId) -> TimeLimits {
        let Some((outer, own)) = self.local_queues.get(id) else { return TimeLimits::default() };
        own.within(self.cluster_queues.get(outer).copied().unwrap_or_default())
    }

    /// Both setters return whether that changes anything for jobs. `None` is for a queue that is gone.
    pub fn set_cluster_queue(&mut self, name: Name, queue: Option<&ObjectMeta>) -> bool {
        let new = queue.map(|queue| limits(queue).0.time);
        let old = match new {
            Some(new) => self.cluster_queues.insert(name, new),
            None => self.cluster_queues.remove(&name),
        };
        old.unwrap_or_default() != new.unwrap_or_default()
    }

    /// `queue` comes with the name of its ClusterQueue.
    pub fn set_local_queue(&mut self, id: &LocalQueueId, queue: Option<(&ObjectMeta, &str)>) -> bool {
        let before = self.of(id);
        match queue {
            Some((queue, outer)) => {
                self.local_queues.insert(id.clone(), (outer.into(), limits(queue).0.time))
            }
            None => self.local_queues.remove(id),
        };
        self.of(id) != before
    }
}

pub fn account(status: Option<&QueueStatus>) -> Account {
    let Some(stored) = status.and_then(|status| status.gpu_account.as_ref()) else {
        return Account::default();
    };
    let user = |it: &UserAccount| {
        let since = time::to_model(it.since.as_ref()?);
        Some((Name::from(&*it.name), RecentUse { since, gpus: it.gpus, gpu_seconds: it.gpu_seconds.max(0) }))
    };
    Account {
        since: stored.since.as_ref().map(time::to_model).unwrap_or_default(),
        gpus: stored.since.as_ref().map_or(0, |_| stored.gpus),
        spent: [stored.day, stored.week, stored.month].map(|spent| spent.max(0)),
        users: stored.users.iter().filter_map(user).collect(),
    }
}

/// `None` for a queue that has never held a GPU.
pub fn to_status(account: &Account) -> Option<GpuAccount> {
    let user = |(name, it): (&Name, &RecentUse)| UserAccount {
        name: name.to_string(),
        gpu_seconds: it.gpu_seconds,
        gpus: it.gpus,
        since: Some(time::from_model(it.since)),
    };
    let [day, week, month] = account.spent;
    (*account != Account::default()).then(|| GpuAccount {
        day,
        week,
        month,
        gpus: account.gpus,
        since: Some(time::from_model(account.since)),
        users: account.users.iter().map(user).collect(),
    })
}

/// The recent use by which a LocalQueue's workloads are ordered, if they are.
#[derive(Default)]
pub struct UserOrder {
    /// Whether it is the ClusterQueue's, and so spans its LocalQueues.
    pub is_shared: bool,
    half_life: Option<Span>,
    account: Account,
}

impl UserOrder {
    pub fn of(queue: &ObjectMeta, status: Option<&QueueStatus>) -> Self {
        let half_life = limits(queue).0.fair_users;
        Self {
            is_shared: queue.namespace.is_none(),
            half_life,
            account: account(status.filter(|_| half_life.is_some())),
        }
    }

    pub fn shared(queue: &crate::model::ClusterQueue) -> Self {
        Self { is_shared: true, half_life: queue.limits.fair_users, account: queue.account.clone() }
    }

    /// A ClusterQueue's order comes before that of its LocalQueue.
    pub fn or<'a>(&'a self, local: &'a Self) -> &'a Self {
        if self.half_life.is_some() { self } else { local }
    }

    pub fn score(&self, user: &str) -> Option<u64> {
        Some(self.account.score(user, self.half_life?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_read_as_people_write_it_or_refused() {
        for text in ["5000/month", " 5000 / Month ", "5000h/month", "5000 hours per month", "5e3/month"] {
            assert_eq!(budget(text), Ok(Budget { gpu_seconds: 18_000_000, period: Period::Month }), "{text}");
        }
        assert_eq!(budget("0.005/day").unwrap().to_string(), "0.005 GPU-hours a day");
        for text in ["5000", "5,000/month", "-1/day", "nan/day", "inf/week", "5000/year", "/month"] {
            assert!(budget(text).unwrap_err().contains("5000/month"), "{text}");
        }
    }

    #[test]
    fn the_stricter_maximum_holds_and_no_default_is_above_it() {
        let hours = |[default, max]: [Option<i64>; 2]| TimeLimits {
            default: default.map(Span::hours),
            max: max.map(Span::hours),
        };
        for (local, cluster, both) in [
            ([None, None], [None, Some(4)], [Some(4), Some(4)]),
            ([Some(2), None], [Some(1), Some(4)], [Some(2), Some(4)]),
            ([Some(8), Some(9)], [None, Some(4)], [Some(4), Some(4)]),
            ([None, None], [Some(1), None], [Some(1), None]),
        ] {
            assert_eq!(hours(local).within(hours(cluster)), hours(both));
        }
    }
}
