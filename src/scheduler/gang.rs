//! A workload's pod sets without their names, so that look-alike workloads share one value.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::anti_affinity::Marks;
use super::units::{Footprint, Units};
use crate::model::{Amount, PodSet, Shape};

/// A set of pod sets, by position. Kueue allows 18 pod sets.
pub type SetMask = u64;

pub fn bit(set: usize) -> SetMask {
    u32::try_from(set).ok().and_then(|set| 1u64.checked_shl(set)).unwrap_or(0)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Set {
    pub count: u32,
    /// The fewest pods that it can start with.
    pub least: u32,
    /// Without the topology group, which is a name.
    pub shape: Arc<Shape>,
    pub marks: Marks,
    /// The pod sets that it may not share a node with, whichever of the two said so.
    pub apart: SetMask,
    /// The first pod set of its topology group.
    pub group: Option<usize>,
}

/// Equal gangs are one allocation, so they compare by identity.
#[derive(Clone, Debug)]
pub struct Gang(Arc<Details>);

#[derive(Debug)]
pub struct Details {
    serial: u64,
    pub sets: Vec<Set>,
    pub pods: Vec<Arc<Footprint>>,
    pub gpus: Amount,
    pub may_preempt: bool,
}

impl std::ops::Deref for Gang {
    type Target = Details;
    fn deref(&self) -> &Details {
        &self.0
    }
}

impl PartialEq for Gang {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Gang {}

impl Hash for Gang {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.serial.hash(state);
    }
}

impl Details {
    /// How many pods partial admission may leave out.
    pub fn spare_pods(&self) -> u64 {
        self.sets.iter().map(|set| u64::from(set.count - set.least)).sum()
    }
}

#[derive(Default)]
pub struct Gangs {
    known: FxHashMap<Vec<Set>, Gang>,
    made: u64,
}

impl Gangs {
    /// `marks` has an entry for each pod set, or none at all.
    pub fn of(&mut self, pod_sets: &[PodSet], marks: &[Marks], units: &mut Units) -> Gang {
        let sets = pod_sets.iter().map(|set| {
            let group = &set.shape.topology.group;
            let mut shape = set.shape.clone();
            if group.is_some() {
                Arc::make_mut(&mut shape).topology.group = None;
            }
            Set {
                count: set.count,
                least: set.min_count.map_or(set.count, |least| least.max(1).min(set.count)),
                shape,
                marks: Marks::new(),
                apart: 0,
                group: pod_sets
                    .iter()
                    .position(|other| group.is_some() && other.shape.topology.group == *group),
            }
        });
        self.intern(with_marks(sets.collect(), marks), units)
    }

    pub fn marked(&mut self, gang: &Gang, marks: &[Marks], units: &mut Units) -> Gang {
        self.intern(with_marks(gang.sets.clone(), marks), units)
    }

    pub fn resized(&mut self, gang: &Gang, counts: impl Iterator<Item = u32>, units: &mut Units) -> Gang {
        let sets =
            gang.sets.iter().zip(counts).map(|(set, count)| Set { count, least: count, ..set.clone() });
        self.intern(sets.collect(), units)
    }

    /// The gang with about `fewer` pods left out, shared among its pod sets as they allow.
    pub fn reduced(&mut self, gang: &Gang, fewer: u64, units: &mut Units) -> Gang {
        let spare = u128::from(gang.spare_pods().max(1));
        let cut = |set: &Set| (u128::from(set.count - set.least) * u128::from(fewer) / spare) as u32;
        self.resized(gang, gang.sets.iter().map(|set| set.count - cut(set)), units)
    }

    pub fn forget_unused(&mut self) {
        self.known.retain(|_, gang| Arc::strong_count(&gang.0) > 1);
    }

    fn intern(&mut self, sets: Vec<Set>, units: &mut Units) -> Gang {
        let gang = self.known.entry(sets).or_insert_with_key(|sets| {
            self.made += 1;
            let pod =
                |set: &Set| Arc::new(units.footprint(&set.shape.requests, &set.shape.host_ports, &set.marks));
            let pods: Vec<_> = sets.iter().map(pod).collect();
            let gpus = sets.iter().zip(&pods).map(|(set, pod)| pod.gpus * set.count).sum();
            let may_preempt = sets.iter().all(|set| !set.shape.never_preempts);
            Gang(Arc::new(Details { serial: self.made, sets: sets.clone(), pods, gpus, may_preempt }))
        });
        gang.clone()
    }
}

fn with_marks(mut sets: Vec<Set>, marks: &[Marks]) -> Vec<Set> {
    for (set, own) in sets.iter_mut().zip(marks) {
        let repels =
            |theirs: &Marks| own.iter().filter_map(|mark| mark.opposite()).any(|mark| theirs.contains(&mark));
        set.apart = (0..marks.len()).filter(|&at| repels(&marks[at])).fold(0, |mask, at| mask | bit(at));
        set.marks.clone_from(own);
    }
    sets
}
