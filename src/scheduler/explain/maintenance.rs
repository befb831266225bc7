//! Whether maintenance is what keeps a gang off the nodes.

use crate::model::{Amount, Blocker, Due, Window};
use crate::scheduler::base::View;
use crate::scheduler::nodes::Nodes;
use crate::scheduler::placement::Part;

/// `found` of the part's pods fit on the nodes that it may use.
pub fn in_the_way(nodes: &Nodes, part: &Part, view: &View, found: u32) -> Option<Blocker> {
    let (mut slots, mut due) = (found, None::<Due>);
    for info in nodes.due_in(part.demand.pool).filter(|info| info.open) {
        let (window, pods) =
            (info.spec.as_ref()?.maintenance?, info.capacity(&part.demand.pod, view, |_| Amount::ZERO));
        if pods > 0 {
            let Due { nodes, window: all } = due.get_or_insert(Due { nodes: 0, window });
            (*nodes, *all) =
                (*nodes + 1, Window { start: all.start.min(window.start), end: all.end.max(window.end) });
            slots = slots.saturating_add(pods);
        }
    }
    due.filter(|_| found < part.count && part.count <= slots).map(Blocker::Maintenance)
}
