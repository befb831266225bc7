//! A workload's pod sets without their names, so that look-alike workloads share one value.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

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
    /// Without `apart_from` and the topology group, which hold names.
    pub shape: Arc<Shape>,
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
    pub fn of(&mut self, pod_sets: &[PodSet], units: &mut Units) -> Gang {
        let sets = pod_sets.iter().map(|set| {
            let apart = |other: &PodSet| {
                set.shape.apart_from.contains(&other.name) || other.shape.apart_from.contains(&set.name)
            };
            let group = &set.shape.topology.group;
            let mut shape = set.shape.clone();
            if group.is_some() || !shape.apart_from.is_empty() {
                let shape = Arc::make_mut(&mut shape);
                (shape.apart_from, shape.topology.group) = (Vec::new(), None);
            }
            Set {
                count: set.count,
                least: set.min_count.map_or(set.count, |least| least.max(1).min(set.count)),
                shape,
                apart: (0..pod_sets.len())
                    .filter(|&at| apart(&pod_sets[at]))
                    .fold(0, |mask, at| mask | bit(at)),
                group: pod_sets
                    .iter()
                    .position(|other| group.is_some() && other.shape.topology.group == *group),
            }
        });
        self.intern(sets.collect(), units)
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
            let pod = |set: &Set| Arc::new(units.footprint(&set.shape.requests, &set.shape.host_ports));
            let pods: Vec<_> = sets.iter().map(pod).collect();
            let gpus = sets.iter().zip(&pods).map(|(set, pod)| pod.gpus * set.count).sum();
            Gang(Arc::new(Details { serial: self.made, sets: sets.clone(), pods, gpus }))
        });
        gang.clone()
    }
}
