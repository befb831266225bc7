//! What parked classes wait for. A class cannot start while none of its wake conditions holds.

use crate::model::Amount;
use crate::scheduler::base::{Cell, NodeId, OwnerId, PlannedStay, Tense, View, sorted};
use crate::scheduler::cache::{Cache, Request};
use crate::scheduler::placement::{Demand, Part, Placer};
use crate::scheduler::quota::Short;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum WakeCondition {
    /// The owner has this much headroom.
    Quota { owner: OwnerId, cell: Cell, wanted: Amount, tense: Tense, planned_stay: PlannedStay },
    /// The cohort could take this much and stay within its nominal quota.
    Nominal { owner: OwnerId, cell: Cell, wanted: Amount },
    /// A member of the cohort has a larger share than this.
    Share { cohort: OwnerId, above: u64 },
    /// This many pods fit.
    Room { demand: Demand, pods: u32, planned_stay: PlannedStay },
    /// Fewer pods than this will fit once the workloads that are leaving have left.
    Scarce { demand: Demand, pods: u32 },
    /// Usage has changed at or below the owner. Nothing more exact is known.
    Usage(OwnerId),
    /// There is more room where this many pods might fit if all the workloads of the root's tree were gone.
    RoomBeside { root: OwnerId, demand: Demand, pods: u32 },
    /// Some node has more room. Nothing more exact is known.
    Nodes,
    /// Someone has taken quota or room, perhaps what was coming free.
    Taken,
}

/// Any one of them wakes the class.
pub type Conditions = Vec<WakeCondition>;

impl WakeCondition {
    /// The shortage is over.
    pub fn quota(Short { owner, cell, wanted, .. }: Short, tense: Tense, planned_stay: PlannedStay) -> Self {
        Self::Quota { owner, cell, wanted, tense, planned_stay }
    }

    /// An unmet condition for a request that does not fit: the most widely shared one that there is.
    pub fn add_for(cache: &Cache, request: &Request, conditions: &mut Conditions) {
        let has_reserved = request.view.own.is_some();
        // Shared conditions know nothing of a workload's own reservation.
        let heeds = !cache.reservations().is_empty() && !has_reserved;
        for planned_stay in [PlannedStay::Exempt].into_iter().chain(heeds.then_some(request.planned_stay)) {
            let short = request.in_view(view_for(cache, planned_stay)).shortage(cache);
            let quota = short.map(|short| Self::quota(short, Tense::Both, planned_stay));
            let room =
                |part: &Part| Self::Room { demand: part.demand.clone(), pods: part.count, planned_stay };
            if let Some(unmet) =
                quota.into_iter().chain(request.parts.iter().map(room)).find(|one| !one.holds(cache))
            {
                return conditions.push(unmet);
            }
        }
        match request.shortage(cache) {
            Some(short) => conditions.push(Self::Usage(short.owner)),
            None if request.is_withheld(cache) => {
                conditions.push(Self::Usage(cache.ledger()[request.queue].root));
                // Its own reservation would let it pass, once that has room.
                conditions.extend(has_reserved.then_some(Self::Nodes));
            }
            // The pods that it must be near, or that even out its spread, may come with any admission.
            None if request.parts.iter().any(|part| !part.demand.rules.is_empty()) => {
                conditions.extend([Self::Nodes, Self::Taken])
            }
            None => conditions.push(Self::for_holder(cache, request).unwrap_or(Self::Nodes)),
        }
    }

    /// The slots that the holder of a reservation needs beside its own, whose changes wake it anyway.
    fn for_holder(cache: &Cache, &Request { workload, parts, planned_stay, .. }: &Request) -> Option<Self> {
        let own = sorted(cache.reservations().of(workload)?.plan.nodes());
        let exempt = Placer::counter(cache.nodes(), View::exempt(Tense::Both));
        parts.iter().find_map(|part| {
            let demand = part.demand.without_topology();
            let slots = own.iter().map(|&node| exempt.capacity_alone(&demand, node));
            let pods = slots.fold(part.count, u32::saturating_sub);
            Some(Self::Room { demand, pods, planned_stay }).filter(|condition| !condition.holds(cache))
        })
    }

    /// Counting slots tells whether a gang fits only if its pods are alike.
    pub fn loss_of_room(request: &Request) -> Self {
        match request.parts {
            [part]
                if request.view.own.is_none() && !part.demand.is_sliced() && part.demand.rules.is_empty() =>
            {
                Self::Scarce { demand: part.demand.clone(), pods: part.count }
            }
            _ => Self::Taken,
        }
    }

    /// Whether it is a plain lack of quota or room, which no reservation has a part in.
    pub fn is_exempt(&self) -> bool {
        matches!(
            self,
            Self::Quota { planned_stay: PlannedStay::Exempt, .. }
                | Self::Room { planned_stay: PlannedStay::Exempt, .. }
        )
    }

    pub fn holds(&self, cache: &Cache) -> bool {
        let (ledger, counter) = (cache.ledger(), |view| Placer::counter(cache.nodes(), view));
        match *self {
            Self::Quota { owner, cell, wanted, tense, planned_stay } => {
                ledger.has_headroom(owner, cell, wanted, &View { tense, ..view_for(cache, planned_stay) })
            }
            Self::Nominal { owner, cell, wanted } => !ledger[owner].borrows(cell, wanted),
            Self::Share { cohort, above } => ledger.top_share_in(cohort) > above,
            Self::Room { ref demand, pods, planned_stay } => {
                counter(view_for(cache, planned_stay)).count(demand, pods) >= pods
            }
            Self::Scarce { ref demand, pods } => {
                counter(View::new(Tense::Later, View::FOR_EVER)).count(demand, pods) < pods
            }
            Self::Usage(_) | Self::RoomBeside { .. } | Self::Nodes | Self::Taken => false,
        }
    }

    /// Whether more room on these nodes can make it hold.
    pub(super) fn is_helped_by(&self, cache: &Cache, nodes: &[NodeId]) -> bool {
        /// With more changed nodes than this, asking the condition is cheaper than asking each node.
        const FEW_NODES: usize = 64;
        match *self {
            _ if nodes.len() > FEW_NODES => true,
            Self::Room { ref demand, planned_stay, .. } => {
                let counter = Placer::counter(cache.nodes(), view_for(cache, planned_stay));
                nodes.iter().any(|&node| counter.capacity_alone(demand, node) > 0)
            }
            Self::RoomBeside { root, ref demand, pods } => {
                nodes.iter().any(|&node| may_host(cache, root, demand, pods, node))
            }
            _ => true,
        }
    }
}

/// False only if no placement of these pods could use the node, even with all the workloads of a tree gone.
fn may_host(cache: &Cache, root: OwnerId, demand: &Demand, pods: u32, node: NodeId) -> bool {
    let slots = |&node: &NodeId| u64::from(cache.most_slots_without_tree(root, demand, node));
    let domain = || {
        let (layout, level) = demand.required_level(cache.nodes())?;
        Some(&layout.order[layout.domains[level][layout.domain_of(node, level)?].clone()])
    };
    let suffices = |domain: &[NodeId]| {
        let mut found = 0;
        domain.iter().map(slots).any(|more| {
            found += more;
            found >= u64::from(pods)
        })
    };
    slots(&node) > 0 && domain().is_none_or(suffices)
}

fn view_for(cache: &Cache, planned_stay: PlannedStay) -> View {
    View::new(Tense::Both, planned_stay.from(cache.now()))
}
