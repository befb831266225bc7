//! What a pod requires of the pods around it, and what they select it by.

use super::{HOSTNAME, Name, NodeTerm, Selector};

/// In place of a topology key: the one domain that holds every node.
pub const WHOLE_CLUSTER: &str = "";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodIdentity {
    pub namespace: Name,
    pub labels: Vec<(Name, Name)>,
    /// The PersistentVolumeClaims that it mounts.
    pub claims: Vec<Name>,
    pub is_terminating: bool,
    /// Of a real pod only the anti-affinity is kept, because nothing else binds those that come later.
    pub terms: Vec<PodTerm>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodTerm {
    /// It is about the pods that all of these select.
    pub pods: Vec<PodSelector>,
    pub rule: PodRule,
}

/// Selects the pods with matching labels, in the listed namespaces and in the selected ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodSelector {
    pub labels: Selector,
    /// Only those that mount this claim.
    pub claim: Option<Name>,
    pub namespaces: Vec<Name>,
    pub namespace_selector: Option<Selector>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PodRule {
    /// None of them is in its domain of this topology key, whichever comes first.
    Apart(String),
    /// One of them is in its domain of each of these keys. The first that selects itself goes anywhere.
    Near(Vec<String>),
    Spread(Box<SpreadConstraint>),
}

/// A `DoNotSchedule` topology spread constraint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SpreadConstraint {
    pub key: String,
    pub max_skew: u32,
    pub min_domains: u32,
    /// The keys of all the pod's constraints. A node that lacks one is in no domain.
    pub all_keys: Vec<String>,
    /// The pod's required node affinity, unless `nodeAffinityPolicy` is `Ignore`.
    pub node_affinity: Option<Vec<Vec<NodeTerm>>>,
    pub heeds_taints: bool,
}

impl PodIdentity {
    pub fn label(&self, key: &str) -> Option<&Name> {
        self.labels.iter().find(|label| *label.0 == *key).map(|label| &label.1)
    }

    pub fn has_labels(&self, selector: &Selector) -> bool {
        selector.0.iter().all(|(key, test)| test.passes(self.label(key).map(|value| &**value)))
    }
}

impl PodTerm {
    /// Whether one node's pods tell if it holds there.
    pub fn is_by_node(&self) -> bool {
        matches!(&self.rule, PodRule::Apart(key) if key == HOSTNAME)
    }

    /// What a user calls it.
    pub fn title(&self) -> String {
        let claim = self.pods.iter().find_map(|pods| pods.claim.as_ref());
        match (&self.rule, claim) {
            (PodRule::Apart(_), Some(claim)) => format!("volume claim {claim}, which one pod can mount"),
            (PodRule::Near(keys), Some(claim)) => {
                format!("volume claim {claim}, whose pods must share one {}", keys.join(" and "))
            }
            (PodRule::Apart(key), None) => format!("pod anti-affinity over {key}"),
            (PodRule::Near(keys), None) => format!("pod affinity over {}", keys.join(" and ")),
            (PodRule::Spread(spread), _) => format!("spread constraint over {}", spread.key),
        }
    }
}
