//! What a pod's volumes need of its node, beyond being within its reach.

use std::collections::BTreeMap;

use super::{Name, NodeTerm};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct VolumeNeeds {
    /// The claims that pods share, by `claim_key`, each with its driver, where that has an attach limit.
    pub shared: Vec<(Name, Name)>,
    /// The same driver of each volume that is made for one pod.
    pub own: Vec<Name>,
    pub local: Vec<LocalVolumes>,
    /// Where its unbound claims can get a volume now. A node must match one term of every list. Its own
    /// claims take from that as they are bound, so it says nothing against a node that was chosen earlier.
    pub supply: Vec<Vec<NodeTerm>>,
}

/// One volume for each pod, out of those that an administrator has made on single nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LocalVolumes {
    pub class: Name,
    /// How many that would do are unbound, by host name.
    pub available: BTreeMap<String, u32>,
}

pub fn claim_key(namespace: &str, claim: &str) -> Name {
    format!("{namespace}/{claim}").into()
}
