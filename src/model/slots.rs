//! The room that the scheduler keeps for an admitted workload's pods.

use super::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodSetSlots {
    pub pod_set: Name,
    /// The most pods that it may have at once.
    pub count: u32,
    /// In rank order. `None` for a pod set that is admitted on quota alone.
    pub nodes: Option<Vec<NodeSlots>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeSlots {
    pub node: Name,
    /// The ranks that the placement gave this node.
    pub ranks: u32,
    /// The slots that are still kept. A job that needs fewer pods has given the others back.
    pub slots: u32,
    /// The node can take none of the pods that have yet to come.
    pub broken: bool,
}
