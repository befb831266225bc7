//! Cohorts, ClusterQueues and LocalQueues as one tree, with quota and use.
//!
//! A LocalQueue whose ClusterQueue cannot be read is a root, which is all that a researcher sees.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::{Serialize, Serializer};

use super::{Cache, JobView, Reach, State};
use crate::api::conditions;
use crate::api::kueue::{ClusterQueue, FlavorUsage, QueueStatus};
use crate::api::time::to_model;
use crate::model::{Amount, MAX_COHORT_DEPTH, ResourceGroup, is_gpu};
use crate::translate::{quantity, queues};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Level {
    Cohort,
    ClusterQueue,
    LocalQueue,
}

/// One resource of one flavor.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Share {
    pub flavor: String,
    pub resource: String,
    #[serde(serialize_with = "number")]
    pub used: Amount,
    /// Nominal, and for a cohort all that is below it. A LocalQueue has none of its own.
    #[serde(serialize_with = "optional_number")]
    pub quota: Option<Amount>,
    #[serde(serialize_with = "number")]
    pub borrowed: Amount,
}

#[derive(Clone, Debug, Serialize)]
pub struct Branch {
    #[serde(rename = "kind")]
    pub level: Level,
    pub name: String,
    pub namespace: Option<String>,
    pub parent: Option<String>,
    /// For each step down from the root, whether it was to the last child.
    #[serde(skip)]
    pub path: Vec<bool>,
    pub waiting: i64,
    pub running: i64,
    /// Why it admits nothing.
    pub inactive: Option<String>,
    #[serde(rename = "resources")]
    pub shares: Vec<Share>,
}

type Key = (Level, Option<String>, String);

/// Also the jobs that have quota, and wait for admission checks or nodes.
fn waiting(status: &QueueStatus) -> i64 {
    let count = |workloads: Option<i32>| i64::from(workloads.unwrap_or(0));
    count(status.pending_workloads)
        + (count(status.reserving_workloads) - count(status.admitted_workloads)).max(0)
}

impl Cache {
    /// Each branch follows its parent. The counts of jobs are those in the queues' status.
    pub fn tree(&self) -> Vec<Branch> {
        Self::grow(self.branches())
    }

    /// The tree with counts that agree with `jobs` at this instant. A status lags behind them.
    pub fn tree_counting(&self, jobs: &[JobView]) -> Vec<Branch> {
        let mut counts: BTreeMap<Key, (i64, i64)> = BTreeMap::new();
        let keys = |namespace: &str, local: &Option<String>, cluster: &Option<String>| {
            let local = local.clone().map(|name| (Level::LocalQueue, Some(namespace.to_owned()), name));
            local.into_iter().chain(cluster.clone().map(|name| (Level::ClusterQueue, None, name)))
        };
        for job in jobs.iter().flat_map(JobView::singly) {
            for key in keys(&job.namespace, &job.queue, &job.cluster_queue) {
                let (running, waiting) = counts.entry(key).or_default();
                *running += i64::from(job.is_admitted);
                *waiting += i64::from(job.state == State::Waiting);
            }
        }
        Self::grow(self.branches().map(|mut branch| {
            let is_seen_whole = match &branch.namespace {
                Some(namespace) => self.reach.covers(namespace),
                None => self.reach == Reach::Cluster && self.only.is_none(),
            };
            if is_seen_whole {
                (branch.running, branch.waiting) = counts.get(&branch.key()).copied().unwrap_or_default();
            }
            branch
        }))
    }

    /// The namespaces that have queues, from the one whose first queue is oldest.
    pub fn teams(&self) -> Vec<&str> {
        let mut queues = Vec::from_iter(self.local_queues.values().map(|queue| &queue.metadata));
        queues.sort_by_key(|meta| (meta.creation_timestamp.as_ref().map(to_model), &meta.namespace));
        queues.into_iter().filter_map(|meta| meta.namespace.as_deref()).collect()
    }

    fn grow(branches: impl Iterator<Item = Branch>) -> Vec<Branch> {
        let mut branches: BTreeMap<Key, Branch> = branches.map(|branch| (branch.key(), branch)).collect();
        let parents: Vec<_> = branches.values().filter_map(Branch::parent_key).collect();
        for key in parents.into_iter().filter(|key| key.0 == Level::Cohort) {
            branches.entry(key.clone()).or_insert_with(|| Branch::new(Level::Cohort, Some(&key.2), None));
        }
        let mut tree = arrange(branches);
        add_up(&mut tree);
        tree
    }

    fn branches(&self) -> impl Iterator<Item = Branch> {
        let cohorts = self.cohorts.values().map(|cohort| Branch {
            shares: shares(&queues::cohort(cohort).groups, &[]),
            ..Branch::new(Level::Cohort, cohort.metadata.name.as_ref(), cohort.spec.parent_name.as_ref())
        });
        let cluster_queues = self.cluster_queues.values().map(|queue| {
            let status = queue.status.clone().unwrap_or_default();
            Branch {
                waiting: waiting(&status),
                running: status.admitted_workloads.unwrap_or(0).into(),
                inactive: inactive(&status.conditions),
                shares: quota_and_use(queue),
                ..Branch::new(
                    Level::ClusterQueue,
                    queue.metadata.name.as_ref(),
                    queue.spec.cohort_name.as_ref(),
                )
            }
        });
        let local_queues = self.local_queues.values().map(|queue| {
            let status = queue.status.clone().unwrap_or_default();
            Branch {
                namespace: queue.metadata.namespace.clone(),
                waiting: waiting(&status),
                running: status.admitted_workloads.unwrap_or(0).into(),
                inactive: inactive(&status.conditions),
                shares: shares(&[], &status.flavors_reservation),
                ..Branch::new(
                    Level::LocalQueue,
                    queue.metadata.name.as_ref(),
                    queue.spec.cluster_queue.as_ref(),
                )
            }
        });
        let local_queues =
            local_queues.filter(|queue| self.shows(queue.namespace.as_deref().unwrap_or_default()));
        cohorts.chain(cluster_queues).chain(local_queues)
    }
}

/// Depth first from the roots. Cohorts in a cycle have no root, and come last. What is nested too deep
/// to admit anything starts again at the margin.
fn arrange(mut branches: BTreeMap<Key, Branch>) -> Vec<Branch> {
    let mut children: BTreeMap<Option<Key>, Vec<Key>> = BTreeMap::new();
    for (key, branch) in &branches {
        children
            .entry(branch.parent_key().filter(|key| branches.contains_key(key)))
            .or_default()
            .push(key.clone());
    }
    let roots = children.remove(&None).unwrap_or_default();
    let starts: Vec<_> = roots.into_iter().chain(branches.keys().cloned()).collect();
    let mut stack: Vec<_> = starts.into_iter().rev().map(|key| (key, Vec::new())).collect();
    let mut tree = Vec::new();
    while let Some((key, path)) = stack.pop() {
        let Some(branch) = branches.remove(&key) else { continue };
        let mut below = children.remove(&Some(key)).unwrap_or_default();
        below.retain(|child| branches.contains_key(child));
        let is_too_deep = branch.level == Level::Cohort && path.len() >= MAX_COHORT_DEPTH;
        for (from_end, child) in below.into_iter().rev().enumerate() {
            let path = if is_too_deep { Vec::new() } else { [path.as_slice(), &[from_end == 0]].concat() };
            stack.push((child, path));
        }
        tree.push(Branch { path, ..branch });
    }
    tree
}

/// Gives each cohort the sums of what is below it.
fn add_up(tree: &mut [Branch]) {
    let mut ancestors: Vec<usize> = Vec::new();
    let mut parents = Vec::new();
    for (index, branch) in tree.iter().enumerate() {
        ancestors.truncate(branch.path.len());
        parents.push(ancestors.last().copied().filter(|parent| tree[*parent].level == Level::Cohort));
        ancestors.push(index);
    }
    for (index, parent) in parents.into_iter().enumerate().rev() {
        let (above, rest) = tree.split_at_mut(index);
        let branch = &mut rest[0];
        for share in &mut branch.shares {
            share.borrowed = share.quota.map_or(Amount::ZERO, |quota| (share.used - quota).max(Amount::ZERO));
        }
        let Some(cohort) = parent.map(|parent| &mut above[parent]) else { continue };
        cohort.waiting += branch.waiting;
        cohort.running += branch.running;
        for share in &branch.shares {
            let sum = entry(&mut cohort.shares, &share.flavor, &share.resource);
            sum.used += share.used;
            sum.quota = Some(sum.quota.unwrap_or_default() + share.quota.unwrap_or_default());
        }
    }
}

impl Branch {
    fn new(level: Level, name: Option<&String>, parent: Option<&String>) -> Self {
        Self {
            level,
            name: name.cloned().unwrap_or_default(),
            namespace: None,
            parent: parent.filter(|parent| !parent.is_empty()).cloned(),
            path: Vec::new(),
            waiting: 0,
            running: 0,
            inactive: None,
            shares: Vec::new(),
        }
    }

    fn key(&self) -> Key {
        (self.level, self.namespace.clone(), self.name.clone())
    }

    fn parent_key(&self) -> Option<Key> {
        let level = if self.level == Level::LocalQueue { Level::ClusterQueue } else { Level::Cohort };
        Some((level, None, self.parent.clone()?))
    }

    pub fn title(&self) -> String {
        self.namespace.as_ref().map_or(self.name.clone(), |namespace| format!("{namespace}/{}", self.name))
    }

    /// GPUs, and whatever else is nearly used up. Without GPUs, everything.
    pub fn main_shares(&self) -> Vec<&Share> {
        let has_gpus = self.shares.iter().any(|share| is_gpu(&share.resource));
        let is_tight = |share: &Share| {
            share.used > Amount::ZERO && share.quota.is_some_and(|q| share.used * 10 >= q * 9)
        };
        self.shares.iter().filter(|share| !has_gpus || is_gpu(&share.resource) || is_tight(share)).collect()
    }

    /// The resource, with its flavor if the queue has several.
    pub fn label(&self, share: &Share) -> String {
        let flavors: BTreeSet<_> = self.shares.iter().map(|share| &share.flavor).collect();
        if flavors.len() > 1 {
            format!("{} ({})", share.resource, share.flavor)
        } else {
            share.resource.clone()
        }
    }
}

impl Share {
    /// The parts of a bar, from 0 to 1, that are used within quota and borrowed.
    pub fn fractions(&self) -> Option<(f64, f64)> {
        let whole = self.quota?.max(self.used).as_f64().max(f64::MIN_POSITIVE);
        Some(((self.used - self.borrowed).as_f64() / whole, self.borrowed.as_f64() / whole))
    }
}

pub(super) fn quota_and_use(queue: &ClusterQueue) -> Vec<Share> {
    let usage = queue.status.as_ref().map_or(&[][..], |status| &status.flavors_reservation);
    shares(&queues::cluster_queue(queue).groups, usage)
}

fn shares(groups: &[ResourceGroup], usage: &[FlavorUsage]) -> Vec<Share> {
    let mut shares = Vec::new();
    for flavor in groups.iter().flat_map(|group| &group.flavors) {
        for quota in &flavor.quotas {
            entry(&mut shares, &flavor.flavor, &quota.resource).quota = Some(quota.nominal);
        }
    }
    for flavor in usage {
        for resource in &flavor.resources {
            let total = resource.total.as_ref().and_then(|total| quantity::parse(&total.0).ok());
            entry(&mut shares, &flavor.name, &resource.name).used = total.unwrap_or_default();
        }
    }
    shares
}

pub(super) fn entry<'a>(shares: &'a mut Vec<Share>, flavor: &str, resource: &str) -> &'a mut Share {
    let found = shares.iter().position(|share| share.flavor == flavor && share.resource == resource);
    let index = found.unwrap_or_else(|| {
        shares.push(Share { flavor: flavor.into(), resource: resource.into(), ..Share::default() });
        shares.len() - 1
    });
    &mut shares[index]
}

fn inactive(conditions: &[Condition]) -> Option<String> {
    let active = conditions::find(conditions, "Active").filter(|active| active.status != "True")?;
    Some(if active.message.is_empty() { active.reason.clone() } else { active.message.clone() })
}

fn number<S: Serializer>(amount: &Amount, serializer: S) -> Result<S::Ok, S::Error> {
    match i64::try_from(amount.millis() / 1000) {
        Ok(units) if amount.millis() % 1000 == 0 => units.serialize(serializer),
        _ => amount.as_f64().serialize(serializer),
    }
}

fn optional_number<S: Serializer>(amount: &Option<Amount>, serializer: S) -> Result<S::Ok, S::Error> {
    match amount {
        Some(amount) => number(amount, serializer),
        None => serializer.serialize_none(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(cache: &Cache) -> Vec<String> {
        let line = |branch: &Branch| {
            let figures =
                branch.shares.iter().filter_map(|s| Some(format!(" {}/{}+{}", s.used, s.quota?, s.borrowed)));
            format!("{}{}{}", "-".repeat(branch.path.len()), branch.title(), figures.collect::<String>())
        };
        cache.tree().iter().map(line).collect()
    }

    #[test]
    fn cohorts_add_up_what_is_below_them() {
        let mut cache = Cache::default();
        cache.add_cohort("research", "company");
        cache.add_cluster_queue("speech", "research", 8, 20);
        cache.add_cluster_queue("vision", "research", 8, 0);
        cache.add_cluster_queue("slack", "company", 16, 2);
        cache.add_local_queue("lab", "speech");
        let expected = [
            "company 22/32+0",
            "-research 20/16+4",
            "--speech 20/8+12",
            "---lab/main",
            "--vision 0/8+0",
            "-slack 2/16+0",
        ];
        assert_eq!(outline(&cache), expected);
    }

    #[test]
    fn a_long_chain_of_cohorts_is_not_indented_without_end() {
        let mut cache = Cache::default();
        (1..200).for_each(|n| cache.add_cohort(&format!("c{n}"), &format!("c{}", n - 1)));
        let tree = cache.tree();
        assert_eq!(
            (tree.len(), tree.iter().map(|branch| branch.path.len()).max()),
            (200, Some(MAX_COHORT_DEPTH))
        );
    }

    #[test]
    fn a_cycle_and_a_hidden_cluster_queue_lose_no_branch() {
        let mut cache = Cache::default();
        cache.add_cohort("a", "b");
        cache.add_cohort("b", "a");
        cache.add_local_queue("lab", "unreadable");
        assert_eq!(outline(&cache), ["lab/main", "a", "-b"]);
    }
}
