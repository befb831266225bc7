//! A workload's pod sets without their names, so that look-alike workloads share one value.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::model::{Amount, PodSet, Shape};
use crate::scheduler::base::{Footprint, Resource, Units};
use crate::scheduler::nodes::{Marks, Nodes};
use crate::scheduler::placement::SetMask;

pub fn bit(set: usize) -> SetMask {
    u32::try_from(set).ok().and_then(|set| 1u64.checked_shl(set)).unwrap_or(0)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodSetInfo {
    pub count: u32,
    /// The fewest pods that it can start with.
    pub least: u32,
    /// Without the topology group, which is a name.
    pub shape: Arc<Shape>,
    pub marks: Marks,
    /// What stands for its devices and volumes in a footprint.
    claims: Vec<(Resource, Amount)>,
    /// The pod sets that it may not share a node with, whichever of the two said so.
    pub apart: SetMask,
    /// The first pod set of its topology group.
    pub group: Option<usize>,
}

/// Equal ones are one allocation, so they compare by their serials.
pub type PodSets = Arc<Interned>;

#[derive(Debug)]
pub struct Interned {
    serial: u64,
    pub sets: Vec<PodSetInfo>,
    pub pods: Vec<Arc<Footprint>>,
    pub gpus: Amount,
    pub may_preempt: bool,
    pub is_gated: bool,
}

impl PartialEq for Interned {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl Eq for Interned {}

impl Hash for Interned {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.serial.hash(state);
    }
}

impl Interned {
    /// How many pods partial admission may leave out.
    pub fn spare_pods(&self) -> u64 {
        self.sets.iter().map(|set| u64::from(set.count - set.least)).sum()
    }
}

#[derive(Default)]
pub struct PodSetsCache {
    known: FxHashMap<Vec<PodSetInfo>, PodSets>,
    made: u64,
}

impl PodSetsCache {
    /// `marks` has an entry for each pod set, or none at all.
    pub fn of(
        &mut self,
        pod_sets: &[PodSet],
        marks: &[Marks],
        units: &mut Units,
        nodes: &mut Nodes,
    ) -> PodSets {
        let sets = pod_sets.iter().map(|set| {
            let group = &set.shape.topology.group;
            let mut shape = set.shape.clone();
            if group.is_some() {
                Arc::make_mut(&mut shape).topology.group = None;
            }
            let least = set.min_count.map_or(set.count, |least| least.max(1).min(set.count));
            let group =
                pod_sets.iter().position(|other| group.is_some() && other.shape.topology.group == *group);
            let mut claims = nodes.ask_for_volumes(&shape.volumes);
            claims.extend(shape.devices.iter().flat_map(|needs| nodes.ask_for_devices(needs)));
            PodSetInfo { count: set.count, least, shape, marks: Marks::new(), claims, apart: 0, group }
        });
        self.intern(with_marks(sets.collect(), marks), units)
    }

    pub fn marked(&mut self, pod_sets: &PodSets, marks: &[Marks], units: &mut Units) -> PodSets {
        self.intern(with_marks(pod_sets.sets.clone(), marks), units)
    }

    /// The same with their preemption gates open.
    pub fn ungated(&mut self, pod_sets: &PodSets, units: &mut Units) -> PodSets {
        let mut sets = pod_sets.sets.clone();
        sets.iter_mut().for_each(|set| Arc::make_mut(&mut set.shape).is_gated = false);
        self.intern(sets, units)
    }

    pub fn resized(&mut self, pod_sets: &PodSets, counts: &[u32], units: &mut Units) -> PodSets {
        let resize = |(set, &count): (&PodSetInfo, _)| PodSetInfo { count, least: count, ..set.clone() };
        self.intern(pod_sets.sets.iter().zip(counts).map(resize).collect(), units)
    }

    /// The pod sets with about `fewer` pods left out, shared among them as they allow, or as many as may be.
    pub fn reduced(&mut self, pod_sets: &PodSets, fewer: u64, units: &mut Units) -> PodSets {
        let (spare, fewer) = (pod_sets.spare_pods(), u128::from(fewer.min(pod_sets.spare_pods())));
        if fewer == 0 {
            return pod_sets.clone();
        }
        let cut = |set: &PodSetInfo| (u128::from(set.count - set.least) * fewer / u128::from(spare)) as u32;
        self.resized(pod_sets, &Vec::from_iter(pod_sets.sets.iter().map(|set| set.count - cut(set))), units)
    }

    pub fn forget_unused(&mut self) {
        self.known.retain(|_, pod_sets| Arc::strong_count(pod_sets) > 1);
    }

    pub fn footprints(&self) -> impl Iterator<Item = &Footprint> {
        self.known.values().flat_map(|pod_sets| &pod_sets.pods).map(|pod| &**pod)
    }

    fn intern(&mut self, sets: Vec<PodSetInfo>, units: &mut Units) -> PodSets {
        let pod_sets = self.known.entry(sets).or_insert_with_key(|sets| {
            self.made += 1;
            let pod = |set: &PodSetInfo| {
                let plain = units.footprint(&set.shape.requests, &set.shape.host_ports, &set.marks);
                Arc::new(plain.iter().chain(set.claims.iter().copied()).collect::<Footprint>())
            };
            let pods: Vec<_> = sets.iter().map(pod).collect();
            let gpus = sets.iter().zip(&pods).map(|(set, pod)| pod.gpus * set.count).sum();
            let is_gated = sets.iter().any(|set| set.shape.is_gated);
            let may_preempt = !is_gated && sets.iter().all(|set| !set.shape.never_preempts);
            Arc::new(Interned { serial: self.made, sets: sets.clone(), pods, gpus, may_preempt, is_gated })
        });
        pod_sets.clone()
    }
}

fn with_marks(mut sets: Vec<PodSetInfo>, marks: &[Marks]) -> Vec<PodSetInfo> {
    for (set, own) in sets.iter_mut().zip(marks) {
        let repels =
            |theirs: &Marks| own.iter().filter_map(|mark| mark.opposite()).any(|mark| theirs.contains(&mark));
        set.apart = (0..marks.len()).filter(|&at| repels(&marks[at])).fold(0, |mask, at| mask | bit(at));
        set.marks.clone_from(own);
    }
    sets
}
