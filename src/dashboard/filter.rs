//! The query string: which jobs or nodes a page shows. Every part is exact but `find`, and all must hold.

use std::collections::BTreeSet;

use clap::ValueEnum;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::{Snapshot, usage};
use crate::api::history::{self, Outcome};
use crate::view::{JobView, Kind, Level, State};

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    pub cohort: Option<String>,
    pub cluster_queue: Option<String>,
    pub namespace: Option<String>,
    pub queue: Option<String>,
    pub user: Option<String>,
    pub kind: Option<String>,
    pub uid: Option<String>,
    pub node: Option<String>,
    pub state: Option<String>,
    pub cause: Option<String>,
    /// One of `GROUPS`.
    pub group: Option<String>,
    /// One of `ONLY`.
    pub only: Option<String>,
    pub name: Option<String>,
    pub outcome: Option<String>,
    pub by: Option<String>,
    pub days: Option<String>,
    pub find: Option<String>,
    pub page: Option<String>,
}

/// The parts that each page applies.
pub const OF_JOBS: [&str; 13] = [
    "cohort",
    "clusterQueue",
    "namespace",
    "queue",
    "user",
    "kind",
    "node",
    "state",
    "cause",
    "group",
    "only",
    "find",
    "page",
];
pub const OF_A_JOB: [&str; 3] = ["kind", "uid", "page"];
pub const OF_HISTORY: [&str; 7] = ["namespace", "queue", "user", "name", "outcome", "find", "page"];
pub const OF_USAGE: [&str; 5] = ["namespace", "queue", "user", "by", "days"];
pub const OF_NODES: [&str; 5] = ["namespace", "node", "only", "find", "page"];

/// The values of `only`.
pub const ADMITTED: &str = "admitted";
pub const BORROWING: &str = "borrowing";
pub const FREE: &str = "free";
pub const GROUPS: [&str; 2] = ["arrays", "chains"];
const ONLY: [&str; 3] = [ADMITTED, BORROWING, FREE];

impl Filter {
    /// An empty value is none, as an empty field of a form gives one.
    pub fn parse(query: &str) -> Result<Self, String> {
        let mut pairs: Vec<(String, String)> = serde_urlencoded::from_str(query).unwrap_or_default();
        pairs.retain(|(_, value)| !value.trim().is_empty());
        let mut keys = BTreeSet::new();
        if let Some((key, _)) = pairs.iter().find(|(key, _)| !keys.insert(key)) {
            return Err(format!("It gives {key} twice."));
        }
        let mut filter = Self::of(&pairs);
        if let Some(state) = &mut filter.state {
            *state = variant::<State>("state", state)?;
        }
        if let Some(outcome) = &mut filter.outcome {
            *outcome = variant::<Outcome>("outcome", outcome)?;
        }
        let groups = usage::GROUPS.map(|(word, _)| word);
        match &filter {
            Self { by: Some(by), .. } if !groups.contains(&by.as_str()) => {
                Err(format!("After by= comes one of {}.", groups.join(", ")))
            }
            Self { days: Some(days), .. }
                if !days.parse::<u32>().is_ok_and(|n| (1..=usage::MOST_DAYS).contains(&n)) =>
            {
                Err(format!("The days must be a number from 1 to {}.", usage::MOST_DAYS))
            }
            Self { page: Some(page), .. } if page.parse::<usize>().is_err() => {
                Err("The page must be a number.".into())
            }
            Self { kind: Some(kind), .. } if Kind::parse(kind).is_none() => {
                Err(format!("There is no kind of job named {kind}."))
            }
            Self { only: Some(only), .. } if !ONLY.contains(&only.as_str()) => {
                Err(format!("After only= comes one of {}.", ONLY.join(", ")))
            }
            Self { group: Some(group), .. } if !GROUPS.contains(&group.as_str()) => {
                Err(format!("After group= comes one of {}.", GROUPS.join(", ")))
            }
            _ => Ok(filter),
        }
    }

    fn of(pairs: &[(String, String)]) -> Self {
        serde_urlencoded::from_str(&serde_urlencoded::to_string(pairs).unwrap_or_default())
            .unwrap_or_default()
    }

    fn pairs(&self) -> Vec<(String, String)> {
        serde_urlencoded::from_str(&serde_urlencoded::to_string(self).unwrap_or_default()).unwrap_or_default()
    }

    /// A part that the page would ignore, and so would seem to have applied.
    pub fn stray(&self, applied: &[&str]) -> Option<String> {
        self.pairs().into_iter().map(|(key, _)| key).find(|key| !applied.contains(&key.as_str()))
    }

    /// With one part set or removed, and back on the first page.
    pub fn with<'a>(&self, key: &str, value: impl Into<Option<&'a str>>) -> Self {
        let mut pairs = self.pairs();
        pairs.retain(|(other, _)| other != key && other != "page");
        pairs.extend(value.into().map(|value| (key.into(), value.into())));
        Self::of(&pairs)
    }

    pub fn link(&self, path: &str) -> String {
        let query = serde_urlencoded::to_string(self).unwrap_or_default();
        if query.is_empty() { path.into() } else { format!("{path}?{query}") }
    }

    /// The parts that the history applies itself.
    pub fn of_history(&self, snapshot: &Snapshot) -> history::Filter {
        let Self { namespace, name, user, queue, .. } = self.clone();
        let namespace = namespace.or_else(|| snapshot.namespace.clone());
        history::Filter { namespace, name, user, queue, ..history::Filter::default() }
    }

    pub fn is_only(&self, what: &str) -> bool {
        self.only.as_deref() == Some(what)
    }

    /// In the snapshot's order. An array is one job, unless the filter asks for what its members have of their own.
    pub fn jobs<'a>(&self, snapshot: &'a Snapshot) -> Vec<&'a JobView> {
        self.select(
            snapshot,
            [&self.state, &self.cause, &self.only, &self.node].iter().any(|it| it.is_some()),
        )
    }

    pub fn select<'a>(&self, snapshot: &'a Snapshot, singly: bool) -> Vec<&'a JobView> {
        let awaited = self.group.as_ref().map(|_| super::chains::awaited(snapshot)).unwrap_or_default();
        let is_in_group = |job: &JobView| match self.group.as_deref() {
            Some("arrays") => job.array.is_some() || job.member_of.is_some(),
            Some(_) => {
                !job.after.is_empty() || awaited.contains(&(job.namespace.as_str(), job.name.as_str()))
            }
            None => true,
        };
        let find = self.find.as_deref().unwrap_or_default().to_lowercase();
        let queues = self.cohort.as_ref().map(|cohort| queues_under(snapshot, cohort));
        let node =
            self.node.as_ref().map(|name| snapshot.gpus.nodes.iter().find(|node| *node.name == **name));
        let kind = self.kind.as_deref().and_then(Kind::parse);
        let is =
            |wanted: &Option<String>, value: Option<&str>| wanted.is_none() || wanted.as_deref() == value;
        let matches = |job: &&JobView| {
            is(&self.namespace, Some(&job.namespace))
                && is(&self.queue, job.queue.as_deref())
                && is(&self.cluster_queue, job.cluster_queue.as_deref())
                && is(&self.user, job.user.as_deref())
                && is(&self.cause, Some(job.cause()))
                && self.state.as_ref().is_none_or(|state| *state == format!("{:?}", job.state))
                && kind.is_none_or(|kind| kind == job.kind)
                && (job.is_admitted || !self.is_only(ADMITTED))
                && (job.loan().is_some() || !self.is_only(BORROWING))
                && queues
                    .as_ref()
                    .is_none_or(|all| job.cluster_queue.as_deref().is_some_and(|it| all.contains(it)))
                && node.is_none_or(|node| node.is_some_and(|node| node.runs(job)))
                && is_in_group(job)
                && find.split_whitespace().all(|word| mentions(job, word))
        };
        let mut jobs = Vec::new();
        for job in &snapshot.jobs {
            match singly || !matches(&job) {
                true => jobs.extend(job.singly().iter().filter(|it| matches(it))),
                false => jobs.push(job),
            }
        }
        jobs
    }

    /// A link that removes each part, and a search box if there is a `hint` for it. `apart` has controls of its own.
    pub fn controls(&self, path: &str, hint: Option<&str>, apart: &[&str]) -> Markup {
        let mut kept = self.pairs();
        kept.retain(|(key, _)| key != "find" && key != "page");
        html! {
            div #controls .filters {
                @for (key, value) in kept.iter().filter(|(key, _)| !apart.contains(&key.as_str())) {
                    a.chosen id={ "without-" (key) } href=(self.with(key, None).link(path))
                        aria-label={ "Remove the filter " (key) ": " (value) } {
                        span.faint { (key) ": " } (value) " ×"
                    }
                }
                @if let Some(hint) = hint { form #search action=(path) role="search" {
                    @for (key, value) in &kept { input type="hidden" name=(key) value=(value); }
                    input #find type="search" name="find" value=[&self.find] placeholder=(hint) aria-label=(hint);
                } }
            }
        }
    }

    /// One page of `items`, and links to the pages beside it.
    pub fn paginate<'a, T>(&self, path: &str, items: &'a [T], size: usize) -> (&'a [T], Markup) {
        let pages = items.len().div_ceil(size).max(1);
        let page = self.page.as_ref().and_then(|page| page.parse().ok()).unwrap_or(1_usize).clamp(1, pages);
        let (first, end) = ((page - 1) * size, items.len().min(page * size));
        let to = |page: usize| self.with("page", &*page.to_string()).link(path);
        let links = html! {
            @if pages > 1 {
                nav #pages .pages aria-label="Pages" {
                    @if page > 1 { a #previous href=(to(page - 1)) { "← Previous" } }
                    span { (first + 1) "–" (end) " of " (items.len()) }
                    @if page < pages { a #next href=(to(page + 1)) { "Next →" } }
                }
            }
        };
        (&items[first..end], links)
    }
}

/// The name of the variant, however its letters were typed.
fn variant<T: ValueEnum + std::fmt::Debug>(key: &str, text: &str) -> Result<String, String> {
    let known = Vec::from_iter(T::value_variants().iter().map(|it| format!("{it:?}")));
    let found = known.iter().find(|name| name.eq_ignore_ascii_case(text)).cloned();
    found.ok_or_else(|| format!("The {key} must be one of {}.", known.join(", ")))
}

fn queues_under<'a>(snapshot: &'a Snapshot, cohort: &str) -> BTreeSet<&'a str> {
    let mut below = snapshot.tree.iter().skip_while(|it| it.level != Level::Cohort || it.name != cohort);
    let depth = below.next().map_or(0, |cohort| cohort.path.len());
    let below = below.take_while(|it| it.path.len() > depth);
    below.filter(|it| it.level == Level::ClusterQueue).map(|it| it.name.as_str()).collect()
}

fn mentions(job: &JobView, word: &str) -> bool {
    let names = [Some(format!("{}/{}", job.namespace, job.name)), job.local_queue()];
    let others = [&job.cluster_queue, &job.user];
    names.iter().chain(others).flatten().any(|name| name.to_lowercase().contains(word))
}
