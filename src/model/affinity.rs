//! Required pod anti-affinity by host name: whom a pod keeps off its node, and what others select it by.

use super::{Name, Selector};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodIdentity {
    pub namespace: Name,
    pub labels: Vec<(Name, Name)>,
    pub anti_affinity: Vec<AntiAffinityTerm>,
}

/// Selects the pods with matching labels, in the listed namespaces and in the selected ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct AntiAffinityTerm {
    pub selector: Selector,
    pub namespaces: Vec<Name>,
    pub namespace_selector: Option<Selector>,
}

impl PodIdentity {
    pub fn label(&self, key: &str) -> Option<&Name> {
        self.labels.iter().find(|label| *label.0 == *key).map(|label| &label.1)
    }

    pub fn has_labels(&self, selector: &Selector) -> bool {
        selector.0.iter().all(|(key, test)| test.passes(self.label(key).map(|value| &**value)))
    }
}
