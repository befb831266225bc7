//! A gang that holds quota while an autoscaler adds its nodes.

use std::fmt;

use super::{Flavor, HOSTNAME, Name, NodeTerm, Shape, Test, counted};

/// Whether an autoscaler adds nodes for pods of these flavors. A refusal by any of them wins.
pub fn autoscales<'a>(flavors: impl IntoIterator<Item = &'a Flavor>, has_autoscaler: bool) -> bool {
    flavors.into_iter().filter_map(|flavor| flavor.autoscale).min().unwrap_or(has_autoscaler)
}

impl Shape {
    /// Whether its pods, or their volumes, name the only nodes that will do. No new node is one of them.
    pub fn names_its_nodes(&self) -> bool {
        let names_some = |term: &NodeTerm| {
            let of_hostname = term.labels.0.iter().filter(|(key, _)| key == HOSTNAME).map(|(_, test)| test);
            of_hostname.chain(&term.name).any(|test| matches!(test, Test::In(_)))
        };
        self.node_selector.contains_key(HOSTNAME)
            || self.affinity.iter().any(|terms| terms.iter().all(names_some))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScaleUp {
    pub flavors: Vec<Name>,
    /// The pod sets for which nodes can be added, each with its number of pods.
    pub pod_sets: Vec<(Name, u32)>,
    /// For how many of those pods room is kept, and on how many nodes.
    pub found: u32,
    pub nodes: u32,
}

impl ScaleUp {
    pub fn pods(&self) -> u32 {
        self.pod_sets.iter().map(|set| set.1).fold(0, u32::saturating_add)
    }
}

impl fmt::Display for ScaleUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { found, nodes, .. }, pods) = (self, counted(self.pods(), "pod"));
        write!(
            f,
            "It has its quota, and waits for the autoscaler to add nodes to flavor {}: ",
            self.flavors.join("+")
        )?;
        if *found == 0 {
            return write!(f, "no node has come yet, so there is room for 0 of its {pods}.");
        }
        // Only the autoscaler knows how large the other nodes will be.
        let needed = (u64::from(self.pods()) * u64::from(*nodes)).div_ceil(u64::from(*found));
        let about = if found == nodes { "" } else { "about " };
        let have = if *nodes == 1 { "has" } else { "have" };
        write!(
            f,
            "{nodes} of {about}{} {have} come, with room for {found} of its {pods}.",
            counted(needed, "node")
        )
    }
}
