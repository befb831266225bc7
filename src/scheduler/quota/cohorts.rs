//! The shape of the cohort tree, and the quota that flows up it.
//!
//! An owner's `subtree` quota is its own plus what its children lend. The part that it does not
//! lend is `guaranteed`. A queue whose cohort has a flaw is cut loose.
//!
//! Nothing here walks further than the depth limit, so cohorts beyond it cost nothing but their memory.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;
use std::mem::take;

use super::{Account, Ledger, Owner};
use crate::model::{Amount, ClusterQueue, Cohort, MAX_COHORT_DEPTH, Name, ResourceGroup};
use crate::scheduler::base::{Id, ONE, OwnerId, Units, supply};

/// A ledger with this quota, and no usage.
pub fn build_ledger(queues: &[(OwnerId, &ClusterQueue)], hierarchy: &Hierarchy, units: &mut Units) -> Ledger {
    let first_cohort = queues.iter().map(|(id, _)| id.index() + 1).max().unwrap_or(0);
    let declared = hierarchy.sound();
    let cohort_of = |queue: &ClusterQueue| queue.cohort.clone().filter(|name| hierarchy.flaw(name).is_none());
    let named = queues.iter().filter_map(|(_, queue)| cohort_of(queue));
    let named = named.chain(declared.keys().map(|&name| name.clone()));
    let named = named.chain(declared.values().filter_map(|cohort| cohort.parent.clone()));
    let mut cohorts = BTreeMap::new();
    for name in named {
        let next = OwnerId::new(first_cohort + cohorts.len());
        cohorts.entry(name).or_insert(next);
    }

    let blank = |at| Owner { is_cohort: at >= first_cohort, weight: ONE, ..Owner::default() };
    let mut owners: Vec<_> = (0..first_cohort + cohorts.len()).map(blank).collect();
    let mut describe = |id: OwnerId, parent: &Option<Name>, groups: &[ResourceGroup], weight: Amount| {
        let owner = &mut owners[id.index()];
        owner.parent = parent.as_ref().map(|name| cohorts[name]);
        owner.weight = supply(weight);
        open_accounts(owner, groups, units);
    };
    for (id, queue) in queues {
        describe(*id, &cohort_of(queue), &queue.groups, queue.weight.unwrap_or(ONE));
    }
    for cohort in declared.values() {
        describe(cohorts[&cohort.name], &cohort.parent, &cohort.groups, cohort.weight);
    }

    let downwards = link(&mut owners);
    downwards.iter().rev().for_each(|&id| lend(&mut owners, id));
    downwards.iter().for_each(|&id| bound(&mut owners, id));
    Ledger { owners, cohorts, ..Ledger::default() }
}

fn open_accounts(owner: &mut Owner, groups: &[ResourceGroup], units: &mut Units) {
    for flavor in groups.iter().flat_map(|group| &group.flavors) {
        for quota in &flavor.quotas {
            let account = owner.open(units.cell(&flavor.flavor, &quota.resource));
            account.subtree = supply(quota.nominal);
            account.borrowing_limit = quota.borrowing_limit.map(supply);
            account.lending_limit = quota.lending_limit.map(supply);
        }
    }
}

/// Fills in children and roots. Returns every owner, parents before their children.
fn link(owners: &mut [Owner]) -> Vec<OwnerId> {
    let (mut downwards, mut stack) = (Vec::new(), Vec::new());
    for id in (0..owners.len()).map(OwnerId::new) {
        match owners[id.index()].parent {
            Some(parent) => owners[parent.index()].children.push(id),
            None => stack.push((id, id)),
        }
    }
    while let Some((id, root)) = stack.pop() {
        owners[id.index()].root = root;
        stack.extend(owners[id.index()].children.iter().map(|&child| (child, root)));
        downwards.push(id);
    }
    downwards
}

fn lend(owners: &mut [Owner], id: OwnerId) {
    let Some(parent) = owners[id.index()].parent else { return };
    let mut accounts = take(&mut owners[id.index()].accounts);
    for account in &mut accounts {
        let lent = account.lending_limit.map_or(account.subtree, |limit| limit.min(account.subtree));
        account.guaranteed = account.subtree - lent;
        owners[parent.index()].open(account.cell).subtree += lent;
    }
    owners[id.index()].accounts = accounts;
}

fn bound(owners: &mut [Owner], id: OwnerId) {
    let mut accounts = take(&mut owners[id.index()].accounts);
    let parent = owners[id.index()].parent.map(|parent| &owners[parent.index()]);
    for account in &mut accounts {
        let Some(parent) = parent else {
            (account.ceiling, account.potential) = (Some(account.subtree), account.subtree);
            continue;
        };
        let above = |wanted: &dyn Fn(&Account) -> bool| -> Amount {
            parent.accounts.iter().filter(|theirs| wanted(theirs)).map(|theirs| theirs.potential).sum()
        };
        let cell = account.cell;
        let reach = account.guaranteed + above(&|theirs| theirs.cell == cell);
        account.ceiling = account.borrowing_limit.map(|limit| account.subtree + limit);
        account.potential = account.ceiling.map_or(reach, |ceiling| ceiling.min(reach));
        account.lendable = above(&|theirs| theirs.cell.resource == cell.resource);
    }
    owners[id.index()].accounts = accounts;
}

/// The declared cohorts, and which of them reach a root within the depth limit.
#[derive(Default)]
pub struct Hierarchy {
    declared: BTreeMap<Name, Cohort>,
    children: BTreeMap<Name, BTreeSet<Name>>,
    /// Cohorts without a parent, those that are only named as one included.
    roots: BTreeSet<Name>,
}

/// The reason and message of `Active=False`.
pub type Inactive = (&'static str, String);

impl Hierarchy {
    /// Returns whether that changed anything.
    pub fn set(&mut self, name: &Name, cohort: Option<Cohort>) -> bool {
        if self.declared.get(name) == cohort.as_ref() {
            return false;
        }
        let old_parent = self.declared.remove(name).and_then(|old| old.parent);
        let new_parent = cohort.as_ref().and_then(|new| new.parent.clone());
        self.declared.extend(cohort.map(|cohort| (name.clone(), cohort)));
        if let Some(parent) = &old_parent
            && self.children.get_mut(parent).is_some_and(|others| others.remove(name) && others.is_empty())
        {
            self.children.remove(parent);
        }
        if let Some(parent) = &new_parent {
            self.children.entry(parent.clone()).or_default().insert(name.clone());
        }
        for name in old_parent.iter().chain(&new_parent).chain([name]) {
            let declared = self.declared.get(name);
            match declared.map_or(self.children.contains_key(name), |cohort| cohort.parent.is_none()) {
                true => self.roots.insert(name.clone()),
                false => self.roots.remove(name),
            };
        }
        true
    }

    /// Why a cohort takes no part in any tree. A cycle that is longer than the limit reads as too deep.
    pub fn flaw(&self, name: &str) -> Option<Inactive> {
        let path = || successors(Some(name), |name| self.declared.get(*name)?.parent.as_deref());
        let beyond = path().nth(MAX_COHORT_DEPTH)?;
        Some(if path().take(MAX_COHORT_DEPTH).any(|name| name == beyond) {
            ("CohortCycle", format!("the parents of cohort {name} form a cycle"))
        } else {
            ("CohortTooDeep", format!("cohort {name} is nested deeper than the limit of {MAX_COHORT_DEPTH}"))
        })
    }

    /// The declared cohorts that have no flaw.
    pub fn sound(&self) -> BTreeMap<&Name, &Cohort> {
        let (mut sound, mut level) = (BTreeMap::new(), Vec::from_iter(&self.roots));
        for _ in 0..MAX_COHORT_DEPTH {
            sound.extend(level.iter().filter_map(|&name| self.declared.get_key_value(name)));
            level = level.into_iter().filter_map(|name| self.children.get(name)).flatten().collect();
        }
        sound
    }
}
