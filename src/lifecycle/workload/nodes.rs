//! `status.unhealthyNodes`: the nodes of the placement on which pods are out of reach.
//!
//! The list also holds nodes that earlier evictions blamed, which are avoided. Those are in no placement.

use std::collections::BTreeSet;

use crate::api::kueue::{Admission, UnhealthyNode, WorkloadStatus};
use crate::model::{Name, NodeAssignment};
use crate::translate::admission::from_api;

/// As in Kueue's schema.
const MOST_LISTED: usize = 8;

/// Tells the node that has a host name.
pub type NodeOf<'a> = &'a dyn Fn(&str) -> Name;

/// Replaces what the list says of the nodes of the `stored` placement.
pub(super) fn list(
    status: &mut WorkloadStatus,
    stored: Option<&Admission>,
    silent: &[Name],
    node_of: NodeOf,
) {
    if silent.is_empty() && status.unhealthy_nodes.is_empty() {
        return;
    }
    let (before, now) = (placed_on(stored, node_of), placed_on(status.admission.as_ref(), node_of));
    status.unhealthy_nodes.retain(|listed| !before.contains(&*listed.name) && !now.contains(&*listed.name));
    let silent: BTreeSet<_> = silent.iter().filter(|node| now.contains(*node)).collect();
    let room = MOST_LISTED.saturating_sub(status.unhealthy_nodes.len());
    status
        .unhealthy_nodes
        .extend(silent.iter().take(room).map(|node| UnhealthyNode { name: node.to_string() }));
}

fn placed_on(admission: Option<&Admission>, node_of: NodeOf) -> BTreeSet<Name> {
    let assignments =
        admission.and_then(|it| from_api(it, node_of).ok()).into_iter().flat_map(|it| it.assignments);
    let placements = assignments.filter_map(|assignment| match assignment.node_assignment {
        NodeAssignment::Placed(placement) => Some(placement),
        NodeAssignment::QuotaOnly | NodeAssignment::Delayed => None,
    });
    placements.flatten().map(|(node, _)| node).collect()
}
