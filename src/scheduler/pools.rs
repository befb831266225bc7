//! Which nodes a pod may use, worked out once for each distinct set of constraints, and how the
//! nodes are arranged in each topology.

use std::ops::Range;
use std::sync::Arc;

use fixedbitset::FixedBitSet;

use super::room::Room;
use super::table::{Id, NodeId, PoolId, Table};
use crate::model::{Flavor, HOSTNAME, Labels, Node, NodeTerm, Selector, Shape, Taint, Toleration};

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
        self.selector.matches(&node.labels)
            && self
                .affinity
                .iter()
                .all(|terms| terms.iter().any(|term| term.matches(&node.name, &node.labels)))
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
    positions: Vec<Option<usize>>,
}

impl Layout {
    fn new(levels: &[String], room: &Room) -> Self {
        let nodes =
            room.node_infos.iter().filter_map(|(id, _, node_info)| Some((id, node_info.spec.as_deref()?)));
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
        let mut positions = vec![None; order.iter().map(|node| node.index() + 1).max().unwrap_or(0)];
        order.iter().enumerate().for_each(|(at, node)| positions[node.index()] = Some(at));
        Self { domains: (0..levels.len()).map(runs).collect(), order, positions }
    }

    pub fn position(&self, node: NodeId) -> Option<usize> {
        self.positions.get(node.index()).copied().flatten()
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
pub struct Pools {
    /// Open and closed nodes alike.
    pub members: Table<PoolId, Arc<Filter>, FixedBitSet>,
    layouts: Vec<(Levels, Layout)>,
    /// A node's labels have changed since the layouts were made.
    stale: bool,
}

impl Pools {
    pub fn intern(&mut self, filter: Filter, room: &Room) -> PoolId {
        let filter = Arc::new(filter);
        self.members.intern(&filter, || {
            let nodes = room
                .node_infos
                .iter()
                .filter(|(.., node_info)| node_info.spec.as_ref().is_some_and(|n| filter.accepts(n)));
            nodes.map(|(id, ..)| id.index()).collect()
        })
    }

    pub fn update(&mut self, id: NodeId, node: Option<&Node>, relabelled: bool) {
        for (_, filter, members) in self.members.iter_mut() {
            members.grow(id.index() + 1);
            members.set(id.index(), node.is_some_and(|node| filter.accepts(node)));
        }
        self.stale |= relabelled;
    }

    pub fn add_layout(&mut self, levels: &Levels, room: &Room) {
        if self.layout(levels).is_none() {
            self.layouts.push((levels.clone(), Layout::new(levels, room)));
        }
    }

    pub fn refresh_layouts(&mut self, room: &Room) {
        if std::mem::take(&mut self.stale) {
            self.layouts.iter_mut().for_each(|(levels, layout)| *layout = Layout::new(levels, room));
        }
    }

    pub fn layout(&self, levels: &Levels) -> Option<&Layout> {
        self.layouts.iter().find(|(known, _)| known == levels).map(|(_, layout)| layout)
    }
}
