//! The shape of the cohort tree, and the quota that flows up it.
//!
//! An owner's `subtree` quota is its own plus what its children lend. The part that it does not
//! lend is `guaranteed`. A queue whose cohort has a flaw is cut loose.

use std::collections::BTreeMap;

use petgraph::Direction;
use petgraph::stable_graph::{NodeIndex, StableDiGraph};
use petgraph::visit::Dfs;

use super::hierarchy::Hierarchy;
use super::quota::{Account, Owner};
use super::table::{Id, OwnerId};
use super::units::{ONE, Units, supply};
use crate::model::{Amount, ClusterQueue, Name, ResourceGroup};

pub struct Forest {
    /// The queues at their own indexes, then the cohorts.
    pub owners: Vec<Owner>,
    pub cohorts: BTreeMap<Name, OwnerId>,
}

pub fn build(queues: &[(OwnerId, &ClusterQueue)], hierarchy: &Hierarchy, units: &mut Units) -> Forest {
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

    let mut owners: Vec<_> =
        (0..first_cohort + cohorts.len()).map(|at| Owner::new(OwnerId::new(at))).collect();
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
    owners[first_cohort..].iter_mut().for_each(|owner| owner.is_cohort = true);

    let downwards = link(&mut owners);
    downwards.iter().rev().for_each(|&id| lend(&mut owners, id));
    downwards.iter().for_each(|&id| bound(&mut owners, id));
    Forest { owners, cohorts }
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
    let mut graph = StableDiGraph::<(), ()>::new();
    let nodes: Vec<NodeIndex> = owners.iter().map(|_| graph.add_node(())).collect();
    for (owner, &node) in owners.iter().zip(&nodes) {
        if let Some(parent) = owner.parent {
            graph.add_edge(nodes[parent.index()], node, ());
        }
    }
    let mut downwards = Vec::with_capacity(owners.len());
    let mut walk = Dfs::empty(&graph);
    for root in graph.externals(Direction::Incoming) {
        walk.move_to(root);
        while let Some(node) = walk.next(&graph) {
            let id = OwnerId::new(node.index());
            owners[id.index()].root = OwnerId::new(root.index());
            if let Some(parent) = owners[id.index()].parent {
                owners[parent.index()].children.push(id);
            }
            downwards.push(id);
        }
    }
    downwards
}

fn lend(owners: &mut [Owner], id: OwnerId) {
    let Some(parent) = owners[id.index()].parent else { return };
    let mut accounts = std::mem::take(&mut owners[id.index()].accounts);
    for account in &mut accounts {
        let lent = account.lending_limit.map_or(account.subtree, |limit| limit.min(account.subtree));
        account.guaranteed = account.subtree - lent;
        owners[parent.index()].open(account.cell).subtree += lent;
    }
    owners[id.index()].accounts = accounts;
}

fn bound(owners: &mut [Owner], id: OwnerId) {
    let mut accounts = std::mem::take(&mut owners[id.index()].accounts);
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
