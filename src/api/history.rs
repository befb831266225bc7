//! What is remembered of jobs once they are gone, and how it is asked for.
//!
//! Records may arrive twice and in any order. `supersedes` picks the same one whichever comes first.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::{Span, Time};

/// The resources that the aggregated API serves, for a namespace and for the whole cluster.
pub const JOBS: &str = "history";
pub const USAGE: &str = "usage";
/// The most jobs in one answer.
pub const PAGE: usize = 1000;
/// How often the record of a running job is brought up to date.
pub const REFRESH_EVERY: Span = Span::minutes(1);
/// After this long without that, nobody knows what became of it.
pub const STALE_AFTER: Span = Span::minutes(10);

/// How an attempt ended, or how far a job has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum Outcome {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
    Preempted,
    NodeFailure,
    Held,
    Evicted,
    #[serde(other)]
    Unknown,
}

impl Outcome {
    pub fn named(name: &str) -> Self {
        clap::ValueEnum::from_str(name, false).unwrap_or(Self::Unknown)
    }

    pub fn is_over(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobRecord {
    pub name: String,
    pub namespace: String,
    /// The array that it is a member of, or the Deployment that it is a pod of.
    pub part_of: String,
    pub uid: String,
    pub kind: String,
    /// Empty for a job that is older than the webhook that notes submitters.
    pub user: String,
    /// The LocalQueue.
    pub queue: String,
    pub priority: i32,
    pub image: String,
    pub command: String,
    pub gpus: u32,
    pub pods: u32,
    pub time_limit_seconds: Option<u32>,
    pub submitted_at: Time,
    /// Its end, once it is over.
    pub updated_at: Time,
    pub state: Outcome,
    pub cause: String,
    pub message: String,
    pub gpu_seconds: i64,
    /// Oldest first.
    pub attempts: Vec<AttemptRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttemptRecord {
    /// The UID of its Workload, within which `number` is unique.
    pub workload: String,
    pub number: u32,
    pub queue: String,
    pub cluster_queue: String,
    pub flavor: String,
    /// The worker cluster in which it ran. Empty if it was not dispatched.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cluster: String,
    /// The most that it held at once.
    pub gpus: u32,
    pub pods: u32,
    pub nodes: Vec<String>,
    pub started_at: Time,
    /// While it runs, the time up to which it is counted.
    pub ended_at: Time,
    pub gpu_seconds: i64,
    pub outcome: Outcome,
    pub cause: String,
    pub message: String,
    pub exit_code: Option<i32>,
}

impl JobRecord {
    pub fn started_at(&self) -> Option<Time> {
        self.attempts.first().map(|first| first.started_at)
    }

    pub fn ran(&self) -> Span {
        self.attempts.iter().map(|attempt| attempt.ended_at - attempt.started_at).sum()
    }

    /// Its state, or for what only an attempt can come to, the end of any of those.
    pub fn has_come_to(&self, outcome: Outcome) -> bool {
        use Outcome::{Evicted, Held, NodeFailure, Preempted};
        let is_passing = matches!(outcome, Preempted | NodeFailure | Held | Evicted);
        self.state == outcome || (is_passing && self.attempts.iter().any(|it| it.outcome == outcome))
    }

    /// Calls `Unknown` what was last heard of as running, long ago.
    pub fn doubt_stale(&mut self, now: Time) {
        let attempts = self.attempts.iter_mut().map(|it| (&mut it.outcome, it.ended_at));
        for (outcome, heard_at) in attempts.chain([(&mut self.state, self.updated_at)]) {
            if *outcome == Outcome::Running && now - heard_at > STALE_AFTER {
                *outcome = Outcome::Unknown;
            }
        }
    }
}

impl AttemptRecord {
    /// An attempt that has ended never changes again.
    pub fn supersedes(&self, old: &Self) -> bool {
        !old.outcome.is_over() && (self.outcome.is_over() || self.ended_at > old.ended_at)
    }
}

/// News of a job, with those of its attempts that may not have been recorded yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Grows as the job goes on. Clocks cannot order the news of two leaders.
    pub revision: i64,
    pub job: JobRecord,
}

impl Entry {
    pub fn supersedes(&self, old: &Self) -> bool {
        let is_later = !self.job.state.is_over() && self.job.updated_at > old.job.updated_at;
        self.revision > old.revision || (self.revision == old.revision && is_later)
    }

    /// Whether it tells of an end. Any other news is repeated anyway.
    pub fn must_be_kept(&self) -> bool {
        self.job.state.is_over() || self.job.attempts.iter().any(|attempt| attempt.outcome.is_over())
    }
}

/// What became of a batch of entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receipt {
    Stored,
    /// They wait in the cluster until the database is back.
    Spooled,
    Failed,
}

impl Receipt {
    pub const ALL: [Self; 3] = [Self::Stored, Self::Spooled, Self::Failed];

    pub fn label(self) -> &'static str {
        match self {
            Self::Stored => "stored",
            Self::Spooled => "spooled",
            Self::Failed => "failed",
        }
    }
}

/// Each field that is set narrows the answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// In a request, it is part of the path.
    pub namespace: Option<String>,
    /// Its own, or that of what it is part of.
    pub name: Option<String>,
    pub user: Option<String>,
    /// A LocalQueue or a ClusterQueue.
    pub queue: Option<String>,
    pub since: Option<Time>,
    pub until: Option<Time>,
}

/// Jobs, by their time of submission, newest first.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Page {
    pub items: Vec<JobRecord>,
    /// What to send as `continue` for the next page.
    #[serde(rename = "continue", skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

/// What usage is added up by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Group {
    User,
    /// The ClusterQueue
    Queue,
    Flavor,
    Namespace,
    LocalQueue,
    /// In UTC
    Day,
}

impl Group {
    pub fn word(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Queue => "queue",
            Self::Flavor => "flavor",
            Self::Namespace => "namespace",
            Self::LocalQueue => "local-queue",
            Self::Day => "day",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageRow {
    /// One for each `Group` that was asked for.
    pub keys: Vec<String>,
    pub gpu_seconds: i64,
    /// Those that started within the time asked for.
    pub attempts: i64,
}

/// Sorted by their keys.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub items: Vec<UsageRow>,
}
