//! Which nodes a pod may use, worked out once for each distinct set of constraints, and how the
//! nodes are arranged in each topology.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use fixedbitset::FixedBitSet;

use super::Nodes;
use super::node_info::{NodeInfo, NodeTable};
use crate::model::{Flavor, HOSTNAME, Labels, Node, NodeTerm, Selector, Shape, Taint, Toleration};
use crate::scheduler::base::{Column, Id, NodeId, PoolId, Table};

/// A pod's constraints together with those that its flavors add.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Filter {
    selector: Selector,
    affinity: Vec<Vec<NodeTerm>>,
    tolerations: Vec<Toleration>,
}

impl Filter {
    pub fn new(shape: &Shape, flavors: &[&Flavor]) -> Self {
        let mut selector = Selector::exactly(&shape.node_selector);
        let mut tolerations = shape.tolerations.clone();
        for flavor in flavors {
            selector.0.extend(Selector::exactly(&flavor.node_labels).0);
            tolerations.extend(flavor.tolerations.iter().cloned());
        }
        Self { selector, affinity: shape.affinity.clone(), tolerations }
    }

    pub fn accepts(&self, node: &Node) -> bool {
        self.selects(node) && self.untolerated(node).is_none()
    }

    pub fn selects(&self, node: &Node) -> bool {
        let matches = |terms: &Vec<NodeTerm>| terms.iter().any(|term| term.matches(&node.name, &node.labels));
        self.selector.matches(&node.labels) && self.affinity.iter().all(matches)
    }

    /// A closed node's own taints are left out, so that it reads as closed, not as a mismatch.
    pub fn untolerated<'a>(&self, node: &'a Node) -> Option<&'a Taint> {
        let mut taints =
            node.taints.iter().filter(|t| node.open || !t.key.starts_with("node.kubernetes.io/"));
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
        Self { domains: (0..levels.len()).map(runs).collect(), order, positions }
    }

    /// The index of the node's domain among those of a level.
    pub fn domain_of(&self, node: NodeId, level: usize) -> Option<usize> {
        let at = self.position(node)?;
        Some(self.domains[level].partition_point(|domain| domain.end <= at))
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
    labels.get(level).map(String::as_str).or((level == HOSTNAME).then_some(node))
}

#[derive(Default)]
pub(super) struct Pools {
    /// Open and closed nodes alike.
    pub members: Table<PoolId, Arc<Filter>, FixedBitSet>,
    layouts: Vec<(Levels, Layout)>,
    /// A node's labels have changed since the layouts were made.
    stale: bool,
}

impl Pools {
    pub(super) fn update(&mut self, id: NodeId, old: Option<&Node>, new: Option<&Node>) {
        for (_, filter, members) in self.members.iter_mut() {
            members.grow(id.index() + 1);
            members.set(id.index(), new.is_some_and(|node| filter.accepts(node)));
        }
        self.stale |= old.map(|node| &node.labels) != new.map(|node| &node.labels);
    }
}

impl Nodes {
    pub fn pool(&self, id: PoolId) -> &FixedBitSet {
        &self.pools.members[id]
    }

    pub fn in_pool(&self, id: PoolId) -> impl Iterator<Item = &NodeInfo> {
        self.pool(id).ones().map(|at| &self[NodeId::new(at)])
    }

    pub fn filter(&self, id: PoolId) -> &Filter {
        self.pools.members.key(id)
    }

    pub fn layout(&self, levels: &Levels) -> Option<&Layout> {
        self.pools.layouts.iter().find(|(known, _)| known == levels).map(|(_, layout)| layout)
    }

    /// The pool of a filter. The nodes are laid out by `levels` too from now on.
    pub fn pool_for(&mut self, filter: Filter, levels: Option<&Levels>) -> PoolId {
        if let Some(levels) = levels.filter(|levels| self.layout(levels).is_none()) {
            self.pools.layouts.push((levels.clone(), Layout::new(levels, &self.infos)));
        }
        let filter = Arc::new(filter);
        let accepts = |info: &NodeInfo| info.spec.as_ref().is_some_and(|node| filter.accepts(node));
        let members = self.infos.iter().filter(|(.., info)| accepts(info)).map(|(id, ..)| id.index());
        self.pools.members.intern(&filter, || members.collect())
    }

    pub fn refresh_layouts(&mut self) {
        if take(&mut self.pools.stale) {
            for (levels, layout) in &mut self.pools.layouts {
                *layout = Layout::new(levels, &self.infos);
            }
        }
    }
}
