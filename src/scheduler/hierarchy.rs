//! The declared cohorts, and which of them reach a root within the depth limit.
//!
//! Nothing here walks further than that limit, so cohorts beyond it cost nothing but their memory.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;

use crate::model::{Cohort, MAX_COHORT_DEPTH, Name};

#[derive(Default)]
pub struct Hierarchy {
    declared: BTreeMap<Name, Cohort>,
    children: BTreeMap<Name, BTreeSet<Name>>,
    /// Cohorts without a parent, those that are only named as one included.
    roots: BTreeSet<Name>,
}

/// Why a cohort takes no part in any tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Cycle,
    TooDeep,
}

impl Flaw {
    /// The reason and message of `Active=False`.
    pub fn describe(self, cohort: &str) -> (&'static str, String) {
        match self {
            Self::Cycle => ("CohortCycle", format!("the parents of cohort {cohort} form a cycle")),
            Self::TooDeep => (
                "CohortTooDeep",
                format!("cohort {cohort} is nested deeper than the limit of {MAX_COHORT_DEPTH}"),
            ),
        }
    }
}

impl Hierarchy {
    /// Returns whether that changed anything.
    pub fn set(&mut self, name: &Name, cohort: Option<Cohort>) -> bool {
        if self.declared.get(name) == cohort.as_ref() {
            return false;
        }
        let old_parent = self.declared.remove(name).and_then(|old| old.parent);
        let new_parent = cohort.as_ref().and_then(|new| new.parent.clone());
        self.declared.extend(cohort.map(|cohort| (name.clone(), cohort)));
        if let Some(parent) = &old_parent
            && self.children.get_mut(parent).is_some_and(|others| others.remove(name) && others.is_empty())
        {
            self.children.remove(parent);
        }
        if let Some(parent) = &new_parent {
            self.children.entry(parent.clone()).or_default().insert(name.clone());
        }
        for name in old_parent.iter().chain(&new_parent).chain([name]) {
            let declared = self.declared.get(name);
            match declared.map_or(self.children.contains_key(name), |cohort| cohort.parent.is_none()) {
                true => self.roots.insert(name.clone()),
                false => self.roots.remove(name),
            };
        }
        true
    }

    /// A cycle that is longer than the limit reads as too deep.
    pub fn flaw(&self, name: &str) -> Option<Flaw> {
        let path = || successors(Some(name), |name| self.declared.get(*name)?.parent.as_deref());
        let beyond = path().nth(MAX_COHORT_DEPTH)?;
        let comes_round = path().take(MAX_COHORT_DEPTH).any(|name| name == beyond);
        Some(if comes_round { Flaw::Cycle } else { Flaw::TooDeep })
    }

    /// The declared cohorts that have no flaw.
    pub fn sound(&self) -> BTreeMap<&Name, &Cohort> {
        let (mut sound, mut level) = (BTreeMap::new(), Vec::from_iter(&self.roots));
        for _ in 0..MAX_COHORT_DEPTH {
            sound.extend(level.iter().filter_map(|&name| self.declared.get_key_value(name)));
            level = level.into_iter().filter_map(|name| self.children.get(name)).flatten().collect();
        }
        sound
    }
}
