//! Required anti-affinity between any two pods, kept in the node ledger like a resource.
//!
//! A pod is marked `Avoids` for each term that it has, and `Selected` for each known term that selects
//! it. No node takes a pod whose mark meets its opposite there. Labels that no term selects leave no
//! mark, so they do not tell look-alike workloads apart.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{AntiAffinityTerm, Labels, Name, PodIdentity, Test};
use crate::scheduler::base::{Resource, Table, TermId, sorted};

/// The labels of each.
pub type Namespaces = BTreeMap<Name, Labels>;
/// Sorted.
pub type Marks = Vec<Resource>;

#[derive(Default)]
pub struct Terms {
    known: Table<TermId, AntiAffinityTerm, ()>,
    /// Terms by a label that a pod must have to be selected.
    by_label: FxHashMap<(Name, Name), Vec<TermId>>,
    /// Terms that require no particular label.
    broad: Vec<TermId>,
    /// The namespaces whose pods may have the wrong marks. `None` stands for all.
    outdated: BTreeSet<Option<Name>>,
}

impl Terms {
    pub fn is_outdated(&self) -> bool {
        !self.outdated.is_empty()
    }

    pub fn namespace_changed(&mut self, name: &Name) {
        if self.known.iter().any(|(_, term, _)| term.namespace_selector.is_some()) {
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
        for term in pods.iter().flatten().flat_map(|pod| &pod.anti_affinity) {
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
        for id in pods.flat_map(|pod| &pod.anti_affinity).filter_map(|term| self.known.find(term)) {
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
        let required = self.known.key(id).selector.0.iter().find_map(|(key, test)| match test {
            Test::In(values) => Some((Name::from(key.as_str()), values)),
            _ => None,
        });
        let Some((key, values)) = required else { return self.broad.push(id) };
        for value in values {
            self.by_label.entry((key.clone(), value.as_str().into())).or_default().push(id);
        }
    }

    fn outdate(&mut self, id: TermId) {
        let term = self.known.key(id);
        self.outdated.extend(term.namespaces.iter().cloned().map(Some));
        self.outdated.extend(term.namespace_selector.is_some().then_some(None));
    }

    pub fn marks(&self, pod: &PodIdentity, namespaces: &Namespaces) -> Marks {
        if self.by_label.is_empty() && self.broad.is_empty() {
            return Marks::new();
        }
        let namespace = namespaces.get(&pod.namespace);
        let selects = |id: &&TermId| {
            let term = self.known.key(**id);
            let by_selector =
                || Some(term.namespace_selector.as_ref()?.matches(namespace.unwrap_or(&Labels::new())));
            (term.namespaces.contains(&pod.namespace) || by_selector() == Some(true))
                && pod.has_labels(&term.selector)
        };
        let likely = pod.labels.iter().filter_map(|label| self.by_label.get(label)).flatten();
        let selected = likely.chain(&self.broad).filter(selects).map(|&id| Resource::Selected(id));
        let avoided = pod.anti_affinity.iter().filter_map(|term| self.known.find(term)).map(Resource::Avoids);
        sorted(selected.chain(avoided))
    }
}
