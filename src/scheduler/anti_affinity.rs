//! Required anti-affinity between any two pods, kept in the node ledger like a resource.
//!
//! A pod is marked `Avoids` for each term that it has, and `Selected` for each known term that selects
//! it. No node takes a pod whose mark meets its opposite there. Labels that no term selects leave no
//! mark, so they do not tell look-alike workloads apart.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Scheduler;
use super::choice::Choice;
use super::offer::Plan;
use super::table::{JobId, Table, TermId};
use super::units::Resource;
use crate::model::{AntiAffinityTerm, Labels, Name, PodIdentity, Test};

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

    fn learn(&mut self, term: &AntiAffinityTerm) -> TermId {
        self.known.find(term).unwrap_or_else(|| {
            let id = self.known.intern(term, || ());
            self.index(id);
            self.outdate(id);
            id
        })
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

    fn marks(&self, pod: &PodIdentity, namespace: Option<&Labels>) -> Marks {
        if self.by_label.is_empty() && self.broad.is_empty() {
            return Marks::new();
        }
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
        let mut marks: Marks = selected.chain(avoided).collect();
        marks.sort_unstable();
        marks.dedup();
        marks
    }
}

impl Scheduler {
    /// The marks of pods that are new to the scheduler, whose terms it learns first.
    pub(super) fn mark(&mut self, pods: &[Option<Arc<PodIdentity>>]) -> Vec<Marks> {
        for term in pods.iter().flatten().flat_map(|pod| &pod.anti_affinity) {
            self.terms.learn(term);
        }
        pods.iter().map(|pod| pod.as_ref().map(|pod| self.marks_of(pod)).unwrap_or_default()).collect()
    }

    fn marks_of(&self, pod: &PodIdentity) -> Marks {
        self.terms.marks(pod, self.config.namespaces.get(&pod.namespace))
    }

    /// Gives workloads and pods the marks of the terms that came, or went, after them.
    pub(super) fn refresh_marks(&mut self) {
        let outdated = std::mem::take(&mut self.terms.outdated);
        if outdated.is_empty() {
            return;
        }
        let (everywhere, namespaces) =
            (outdated.contains(&None), FxHashSet::from_iter(outdated.iter().flatten()));
        let in_doubt = |pod: &PodIdentity| everywhere || namespaces.contains(&pod.namespace);
        let pods = self.room.identities().filter(|(_, pod)| in_doubt(pod));
        for (uid, marks) in pods.map(|(uid, pod)| (uid.clone(), self.marks_of(pod))).collect::<Vec<_>>() {
            self.room.mark_pod(&uid, &marks);
        }
        let jobs =
            self.jobs.iter().filter(|(.., job)| job.identities.iter().flatten().any(|pod| in_doubt(pod)));
        for (job, identities) in jobs.map(|(id, _, job)| (id, job.identities.clone())).collect::<Vec<_>>() {
            let marks = self.mark(&identities);
            if !self.jobs[job].gang.sets.iter().map(|set| &set.marks).eq(&marks) {
                self.mark_workload(job, &marks);
            }
        }
    }

    /// It keeps what it was promised: somebody else's new term must not cost it a nomination or a reservation.
    fn mark_workload(&mut self, job: JobId, marks: &[Marks]) {
        let gang = self.gangs.marked(&self.jobs[job].gang, marks, &mut self.units);
        if self.jobs[job].held.is_some() {
            return self.revise(job, |job| job.spec.gang = gang);
        }
        match self.promise_to(job).cloned().and_then(|plan| self.marked_plan(plan, marks)) {
            Some(plan) if self.nominations.contains_key(&job) => self.restate_nomination(job, plan),
            Some(plan) => self.restate_reservation(job, plan),
            None => self.give_up_promises(job),
        }
        self.jobs[job].spec.gang = gang;
        self.reclassify(job);
    }

    fn marked_plan(&mut self, plan: Plan, marks: &[Marks]) -> Option<Plan> {
        let (old, gang) = (&plan.choice, self.gangs.marked(&plan.choice.gang, marks, &mut self.units));
        let is_same = |new: &&Arc<Choice>| {
            new.sets.iter().map(|set| &set.flavors).eq(old.sets.iter().map(|set| &set.flavors))
                && new.parts.iter().map(|part| &part.sets).eq(old.parts.iter().map(|part| &part.sets))
        };
        let choice = self.route(plan.queue, &gang).choices.iter().find(is_same)?.clone();
        Some(Plan { choice, ..plan })
    }

    pub(super) fn forget_unused_terms(&mut self) {
        let mut unused = BTreeSet::from_iter(self.terms.known.ids());
        if unused.is_empty() {
            return;
        }
        let of_jobs =
            self.jobs.iter().flat_map(|(.., job)| job.identities.iter().flatten()).map(|pod| &**pod);
        for pod in of_jobs.chain(self.room.identities().map(|(_, pod)| pod)) {
            for id in pod.anti_affinity.iter().filter_map(|term| self.terms.known.find(term)) {
                unused.remove(&id);
            }
        }
        let terms = &mut self.terms;
        for id in unused {
            terms.outdate(id);
            terms.known.remove(id);
        }
        (terms.by_label, terms.broad) = Default::default();
        terms.known.ids().into_iter().for_each(|id| terms.index(id));
        // At once, before the index of a forgotten term is used again.
        self.refresh_marks();
    }
}
