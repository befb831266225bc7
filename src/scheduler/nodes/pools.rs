//! Which nodes a pod may use, worked out once for each distinct set of constraints, and how the
//! nodes are arranged in each topology.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashSet;

use super::Nodes;
use super::node_info::{NodeInfo, NodeTable};
use crate::model::{
    Flavor, HOSTNAME, Labels, LocalVolumes, Node, NodeTerm, Selector, Shape, SpreadConstraint, Taint, Test,
    Time, Toleration, WHOLE_CLUSTER,
};
use crate::scheduler::base::{Column, Id, NodeId, PoolId, Table};

/// A pod's constraints together with those that its flavors add.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Filter {
    selector: Selector,
    affinity: Vec<Vec<NodeTerm>>,
    tolerations: Vec<Toleration>,
    ends_before: Option<Time>,
    /// It judges as kube-scheduler does: the taints that a node has for being closed rule it out, and maintenance does not.
    heeds_closure: bool,
    preferences: Vec<(i32, NodeTerm)>,
    local_volumes: Vec<LocalVolumes>,
    /// The nodes are laid out by each of these for as long as it has a pool.
    layouts: Vec<Levels>,
}

impl Filter {
    pub fn new(shape: &Shape, flavors: &[&Flavor]) -> Self {
        let mut selector = Selector::exactly(&shape.node_selector);
        let mut tolerations = shape.tolerations.clone();
        for flavor in flavors {
            // The two disagree only where a flavor was edited after its job had started, and pods keep their own.
            let labels = Selector::exactly(&flavor.node_labels).0.into_iter();
            selector.0.extend(labels.filter(|(key, _)| !shape.node_selector.contains_key(key)));
            tolerations.extend(flavor.tolerations.iter().cloned());
        }
        Self {
            selector,
            affinity: shape.affinity.clone(),
            tolerations,
            ends_before: shape.ends_before,
            ..Self::default()
        }
    }

    /// The same for pods that have no nodes yet.
    pub fn for_placing(shape: &Shape, flavors: &[&Flavor], layouts: Vec<Levels>) -> Self {
        let (preferences, local_volumes) = (shape.preferences.clone(), shape.volumes.local.clone());
        let mut filter = Self { preferences, local_volumes, layouts, ..Self::new(shape, flavors) };
        filter.affinity.extend(shape.volumes.supply.iter().cloned());
        filter
    }

    /// The nodes whose pods a spread constraint counts.
    pub fn for_spread(shape: &Shape, flavors: &[&Flavor], spread: &SpreadConstraint) -> Self {
        let own = Self::new(shape, flavors);
        let mut selector = if spread.node_affinity.is_some() { own.selector } else { Selector::default() };
        selector.0.extend(spread.all_keys.iter().map(|key| (key.clone(), Test::Exists)));
        Self {
            selector,
            affinity: spread.node_affinity.clone().unwrap_or_default(),
            tolerations: if spread.heeds_taints { own.tolerations } else { vec![Toleration::default()] },
            heeds_closure: true,
            ..Self::default()
        }
    }

    pub fn local_volumes(&self) -> &[LocalVolumes] {
        &self.local_volumes
    }

    fn liking(&self, node: &Node) -> i64 {
        let met = self.preferences.iter().filter(|(_, term)| term.matches(&node.name, &node.labels));
        met.map(|(weight, _)| i64::from(*weight)).sum()
    }

    pub fn accepts(&self, node: &Node) -> bool {
        self.suits(node) && !self.runs_into_maintenance(node)
    }

    fn suits(&self, node: &Node) -> bool {
        self.selects(node) && self.untolerated(node).is_none()
    }

    fn runs_into_maintenance(&self, node: &Node) -> bool {
        let window = node.maintenance.filter(|_| !self.heeds_closure);
        window.is_some_and(|window| self.ends_before.is_none_or(|gone| window.start < gone))
    }

    pub fn selects(&self, node: &Node) -> bool {
        let matches = |terms: &Vec<NodeTerm>| terms.iter().any(|term| term.matches(&node.name, &node.labels));
        self.selector.matches(&node.labels) && self.affinity.iter().all(matches)
    }

    /// A closed node's own taints are left out, so that it reads as closed, not as a mismatch.
    pub fn untolerated<'a>(&self, node: &'a Node) -> Option<&'a Taint> {
        let counts =
            |t: &&Taint| node.open || self.heeds_closure || !t.key.starts_with("node.kubernetes.io/");
        let mut taints = node.taints.iter().filter(counts);
        taints.find(|taint| taint.repels(&self.tolerations))
    }
}

/// The node labels of a topology, widest first.
pub type Levels = Arc<[String]>;

/// The nodes that have all of a topology's labels, ordered so that every domain is one run.
pub struct Layout {
    pub order: Vec<NodeId>,
    /// For each level, the runs of `order` that are its domains.
    pub domains: Vec<Vec<Range<usize>>>,
    positions: Column<NodeId, Option<usize>>,
    /// For each level, the index of each node's domain.
    homes: Vec<Column<NodeId, Option<u32>>>,
}

impl Layout {
    fn new(levels: &[String], infos: &NodeTable) -> Self {
        let nodes = infos.iter().filter_map(|(id, _, info)| Some((id, info.spec.as_deref()?)));
        let mut rows: Vec<(Vec<&str>, &str, NodeId)> = nodes
            .filter_map(|(id, node)| {
                let path = levels.iter().map(|level| domain_name(&node.labels, &node.name, level));
                Some((path.collect::<Option<_>>()?, &*node.name, id))
            })
            .collect();
        // Shorter names first, so that node-9 is next to node-10.
        fn natural<'a>(name: &&'a str) -> (usize, &'a str) {
            (name.len(), name)
        }
        rows.sort_unstable_by(|a, b| {
            a.0.iter().chain([&a.1]).map(natural).cmp(b.0.iter().chain([&b.1]).map(natural))
        });
        let runs = |level: usize| {
            let mut end = 0;
            let runs = rows.chunk_by(|a, b| a.0[..=level] == b.0[..=level]).map(|run| {
                end += run.len();
                end - run.len()..end
            });
            runs.collect()
        };
        let order: Vec<_> = rows.iter().map(|row| row.2).collect();
        let mut positions = Column::default();
        order.iter().enumerate().for_each(|(at, &node)| positions[node] = Some(at));
        let domains: Vec<Vec<Range<usize>>> = (0..levels.len()).map(runs).collect();
        let homes_in = |domains: &Vec<Range<usize>>| {
            let mut homes = Column::default();
            for (domain, index) in domains.iter().zip(0..) {
                order[domain.clone()].iter().for_each(|&node| homes[node] = Some(index));
            }
            homes
        };
        Self { homes: domains.iter().map(homes_in).collect(), domains, order, positions }
    }

    /// The index of the node's domain among those of a level.
    pub fn domain_of(&self, node: NodeId, level: usize) -> Option<usize> {
        self.homes[level][node].map(|index| index as usize)
    }

    pub fn position(&self, node: NodeId) -> Option<usize> {
        self.positions[node]
    }

    /// The domains of `level` inside a run. Below the last level, each node is its own domain.
    pub fn within(&self, level: usize, run: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (domains, nodes) = match self.domains.get(level) {
            Some(all) => {
                let [from, to] =
                    [run.start, run.end].map(|edge| all.partition_point(|domain| domain.start < edge));
                (&all[from..to], 0..0)
            }
            None => (&[][..], run.clone()),
        };
        domains.iter().cloned().chain(nodes.map(|at| at..at + 1))
    }
}

fn domain_name<'a>(labels: &'a Labels, node: &'a str, level: &str) -> Option<&'a str> {
    let implied = match level {
        HOSTNAME => Some(node),
        WHOLE_CLUSTER => Some(""),
        _ => None,
    };
    labels.get(level).map(String::as_str).or(implied)
}

/// The nodes that a filter accepts, open and closed alike.
#[derive(Default)]
struct Pool {
    all: FixedBitSet,
    /// The same, best liked first, if it has preferences.
    tiers: BTreeMap<Reverse<i64>, FixedBitSet>,
    /// The nodes that it would accept but for their maintenance.
    due: FixedBitSet,
}

impl Pool {
    fn update(&mut self, filter: &Filter, id: NodeId, node: Option<&Node>) {
        for nodes in
            self.tiers.values_mut().chain([&mut self.all, &mut self.due]).filter(|it| it.contains(id.index()))
        {
            nodes.remove(id.index());
        }
        let Some(node) = node.filter(|node| filter.suits(node)) else { return };
        if filter.runs_into_maintenance(node) {
            return self.due.grow_and_insert(id.index());
        }
        self.all.grow_and_insert(id.index());
        if !filter.preferences.is_empty() {
            self.tiers.entry(Reverse(filter.liking(node))).or_default().grow_and_insert(id.index());
        }
    }
}

#[derive(Default)]
pub(super) struct Pools {
    members: Table<PoolId, Arc<Filter>, Pool>,
    layouts: Vec<(Levels, Layout)>,
    /// A node's labels have changed since the layouts were made.
    stale: bool,
}

impl Pools {
    pub(super) fn update(&mut self, id: NodeId, old: Option<&Node>, new: Option<&Node>) {
        self.members.iter_mut().for_each(|(_, filter, pool)| pool.update(filter, id, new));
        self.stale |= old.map(|node| &node.labels) != new.map(|node| &node.labels);
    }

    pub(super) fn retain(&mut self, pools: &FxHashSet<PoolId>) {
        let Self { members, layouts, .. } = self;
        members.retain(|pool, _| pools.contains(&pool));
        layouts.retain(|(levels, _)| members.iter().any(|(_, filter, _)| filter.layouts.contains(levels)));
    }
}

impl Nodes {
    pub fn pool(&self, id: PoolId) -> &FixedBitSet {
        &self.pools.members[id].all
    }

    /// The same, in parts from the best liked to the least.
    pub fn tiers(&self, id: PoolId) -> impl Iterator<Item = &FixedBitSet> + Clone {
        let Pool { all, tiers, .. } = &self.pools.members[id];
        tiers.values().chain(tiers.is_empty().then_some(all))
    }

    /// How well the pool's pods like these nodes, on average.
    pub fn liking(&self, id: PoolId, nodes: impl Iterator<Item = NodeId>) -> i64 {
        let tiers = &self.pools.members[id].tiers;
        let of = |node: NodeId| Some(tiers.iter().find(|tier| tier.1.contains(node.index()))?.0.0 * 1000);
        let liked = nodes.take_while(|_| !tiers.is_empty()).filter_map(of);
        let (sum, count) = liked.fold((0, 0), |(sum, count), liking| (sum + liking, count + 1));
        sum / count.max(1)
    }

    pub fn in_pool(&self, id: PoolId) -> impl Iterator<Item = &NodeInfo> {
        self.pool(id).ones().map(|at| &self[NodeId::new(at)])
    }

    /// The nodes that only their maintenance keeps out of the pool.
    pub fn due_in(&self, id: PoolId) -> impl Iterator<Item = &NodeInfo> {
        self.pools.members[id].due.ones().map(|at| &self[NodeId::new(at)])
    }

    pub fn filter(&self, id: PoolId) -> &Filter {
        self.pools.members.key(id)
    }

    pub fn layout(&self, levels: &Levels) -> Option<&Layout> {
        self.pools.layouts.iter().find(|(known, _)| known == levels).map(|(_, layout)| layout)
    }

    pub fn pool_for(&mut self, filter: Filter) -> PoolId {
        for levels in &filter.layouts {
            if self.layout(levels).is_none() {
                self.pools.layouts.push((levels.clone(), Layout::new(levels, &self.infos)));
            }
        }
        let (filter, infos) = (Arc::new(filter), &self.infos);
        self.pools.members.intern(&filter, || {
            let mut pool = Pool::default();
            infos.iter().for_each(|(id, _, info)| pool.update(&filter, id, info.spec.as_deref()));
            pool
        })
    }

    pub fn refresh_layouts(&mut self) {
        if take(&mut self.pools.stale) {
            for (levels, layout) in &mut self.pools.layouts {
                *layout = Layout::new(levels, &self.infos);
            }
        }
    }
}
