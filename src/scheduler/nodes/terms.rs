//! What pods require of each other, kept in the node ledger like a resource.
//!
//! A pod gets a mark for each term that it has, and another for each known term that selects it. For
//! anti-affinity by node, no node takes a pod whose mark meets its opposite there. Placement judges the
//! other terms, from the marks in each domain. Labels that no term selects leave no mark, so they do not
//! tell look-alike workloads apart.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{Labels, Name, PodIdentity, PodRule, PodSelector, PodTerm, Test};
use crate::scheduler::base::{Resource, Table, TermId, sorted};

/// The labels of each.
pub type Namespaces = BTreeMap<Name, Labels>;
/// Sorted.
pub type Marks = Vec<Resource>;

#[derive(Default)]
pub struct Terms {
    known: Table<TermId, PodTerm, ()>,
    /// Terms by a label that a pod must have to be selected. A claim that it must mount has the empty key.
    by_label: FxHashMap<(Name, Name), Vec<TermId>>,
    /// Terms that require no particular label.
    broad: Vec<TermId>,
    /// The namespaces whose pods may have the wrong marks. `None` stands for all.
    outdated: BTreeSet<Option<Name>>,
}

impl Terms {
    pub fn get(&self, id: TermId) -> &PodTerm {
        self.known.key(id)
    }

    pub fn knows(&self, id: TermId) -> bool {
        self.known.get(id).is_some()
    }

    pub fn is_outdated(&self) -> bool {
        !self.outdated.is_empty()
    }

    pub fn namespace_changed(&mut self, name: &Name) {
        if self.known.iter().any(|(_, term, _)| term.pods.iter().any(|it| it.namespace_selector.is_some())) {
            self.outdated.insert(Some(name.clone()));
        }
    }

    /// A test for the pods that may have the wrong marks, if there are any. The caller marks them again.
    pub fn take_outdated(&mut self) -> Option<impl Fn(&PodIdentity) -> bool + use<>> {
        let outdated = self.is_outdated().then(|| take(&mut self.outdated))?;
        let everywhere = outdated.contains(&None);
        let namespaces = FxHashSet::from_iter(outdated.into_iter().flatten());
        Some(move |pod: &PodIdentity| everywhere || namespaces.contains(&pod.namespace))
    }

    /// The marks of pods that may be new to the scheduler, whose terms it learns first.
    pub fn mark(&mut self, pods: &[Option<Arc<PodIdentity>>], namespaces: &Namespaces) -> Vec<Marks> {
        for term in pods.iter().flatten().flat_map(|pod| &pod.terms) {
            if self.known.find(term).is_none() {
                let id = self.known.intern(term, || ());
                self.index(id);
                self.outdate(id);
            }
        }
        pods.iter().map(|pod| pod.as_ref().map_or(Marks::new(), |pod| self.marks(pod, namespaces))).collect()
    }

    /// Forgets the terms that none of these pods has.
    pub fn forget_unused<'a>(&mut self, pods: impl Iterator<Item = &'a PodIdentity>) {
        let mut unused = BTreeSet::from_iter(self.known.ids());
        if unused.is_empty() {
            return;
        }
        for id in pods.flat_map(|pod| &pod.terms).filter_map(|term| self.known.find(term)) {
            unused.remove(&id);
        }
        for id in unused {
            self.outdate(id);
            self.known.remove(id);
        }
        (self.by_label, self.broad) = Default::default();
        self.known.ids().into_iter().for_each(|id| self.index(id));
    }

    fn index(&mut self, id: TermId) {
        let selectors = &self.known.key(id).pods;
        if let Some(claim) = selectors.iter().find_map(|pods| pods.claim.clone()) {
            return self.by_label.entry((Name::default(), claim)).or_default().push(id);
        }
        let required = selectors.iter().flat_map(|pods| &pods.labels.0).find_map(|(key, test)| match test {
            Test::In(values) => Some((Name::from(key.as_str()), values)),
            _ => None,
        });
        let Some((key, values)) = required else { return self.broad.push(id) };
        for value in values {
            self.by_label.entry((key.clone(), value.as_str().into())).or_default().push(id);
        }
    }

    fn outdate(&mut self, id: TermId) {
        for pods in &self.known.key(id).pods {
            self.outdated.extend(pods.namespaces.iter().cloned().map(Some));
            self.outdated.extend(pods.namespace_selector.is_some().then_some(None));
        }
    }

    pub fn marks(&self, pod: &PodIdentity, namespaces: &Namespaces) -> Marks {
        if self.by_label.is_empty() && self.broad.is_empty() {
            return Marks::new();
        }
        let namespace = namespaces.get(&pod.namespace);
        let is_among = |pods: &PodSelector| {
            let by_selector =
                || Some(pods.namespace_selector.as_ref()?.matches(namespace.unwrap_or(&Labels::new())));
            (pods.namespaces.contains(&pod.namespace) || by_selector() == Some(true))
                && pod.has_labels(&pods.labels)
                && pods.claim.as_ref().is_none_or(|claim| pod.claims.contains(claim))
        };
        let selects = |id: &TermId| {
            let PodTerm { pods, rule } = self.known.key(*id);
            pods.iter().all(is_among) && !(pod.is_terminating && matches!(rule, PodRule::Spread(_)))
        };
        let by_claim =
            pod.claims.iter().filter_map(|claim| self.by_label.get(&(Name::default(), claim.clone())));
        let likely = pod.labels.iter().filter_map(|label| self.by_label.get(label)).chain(by_claim).flatten();
        let by_node = |id| self.known.key(id).is_by_node();
        let selected = likely.chain(&self.broad).copied().filter(selects);
        let selected =
            selected.map(|id| if by_node(id) { Resource::Selected(id) } else { Resource::Matches(id) });
        let own = pod.terms.iter().filter_map(|term| self.known.find(term));
        sorted(
            selected.chain(own.map(|id| if by_node(id) { Resource::Avoids(id) } else { Resource::Owns(id) })),
        )
    }
}
