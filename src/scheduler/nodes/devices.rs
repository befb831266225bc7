//! One node's devices, and how many pods kube-scheduler is sure to find devices for among them.
//!
//! kube-scheduler picks the devices, not muster, so a pod that has yet to come may take any that it
//! matches. The count is exact for pods that ask alike. Pods that ask differently for the same devices are
//! taken to make the worst choice for each other, until they have theirs.

use fixedbitset::FixedBitSet;

use crate::model::{Attribute, DeviceNeeds, Node, NodeDevice};
use crate::scheduler::base::{ClaimsId, Column, Footprint, Id, Presence, Resource, connected};

/// A search through the values of matched attributes gives up after this many tries.
const MOST_TRIES: u32 = 4096;

#[derive(Default)]
pub struct Devices {
    /// In the order in which kube-scheduler tries them. `Resource::Device` is a position here.
    pub list: Vec<NodeDevice>,
    /// The extended resources that the node has only through these devices.
    pub stand_for: Vec<Resource>,
    /// What is charged for claims that no pod in the ledger holds.
    pub unowned: Vec<(Footprint, Presence)>,
    pub matches: Column<ClaimsId, Matches>,
}

/// What the node has for one pod's needs, or why that cannot be told.
pub struct Matches(Result<Vec<Bundle>, String>);

/// Requests whose devices have to be chosen together.
#[derive(Default)]
struct Bundle {
    /// The devices that each would take, and how many.
    requests: Vec<(FixedBitSet, u32)>,
    /// For each constraint: its requests, and the devices with each value.
    constraints: Vec<(Vec<usize>, Vec<FixedBitSet>)>,
    all: FixedBitSet,
}

impl Default for Matches {
    fn default() -> Self {
        Self(Ok(Vec::new()))
    }
}

impl Matches {
    pub fn new(needs: &DeviceNeeds, devices: &[NodeDevice], node: Option<&Node>) -> Self {
        Self(bundles(needs, devices, node))
    }

    pub fn error(&self) -> Option<&String> {
        self.0.as_ref().err()
    }

    fn bundles(&self) -> &[Bundle] {
        self.0.as_deref().unwrap_or_default()
    }
}

fn bundles(needs: &DeviceNeeds, devices: &[NodeDevice], node: Option<&Node>) -> Result<Vec<Bundle>, String> {
    let mut matched = Vec::new();
    for request in &needs.requests {
        let mut mask = FixedBitSet::with_capacity(devices.len());
        if request.is_void_on(node) {
            matched.push((mask, 0));
            continue;
        }
        for (at, NodeDevice { device, .. }) in devices.iter().enumerate() {
            match device.passes(&request.selectors)? {
                true if device.is_partition => return Err("they are partitions that share counters".into()),
                passes => mask.set(at, passes),
            }
        }
        matched.push((mask, request.count));
    }
    let tied = |a: usize, b: usize| {
        !matched[a].0.is_disjoint(&matched[b].0)
            || needs.constraints.iter().any(|it| it.requests.contains(&a) && it.requests.contains(&b))
    };
    let bundle = |members: Vec<usize>| {
        let mut bundle = Bundle::default();
        for &at in &members {
            bundle.all.union_with(&matched[at].0);
            bundle.requests.push(matched[at].clone());
        }
        for constraint in &needs.constraints {
            let bound = (0..members.len()).filter(|&at| constraint.requests.contains(&members[at]));
            let bound: Vec<usize> = bound.collect();
            if !bound.is_empty() {
                bundle.constraints.push((bound, by_value(devices, &bundle.all, &constraint.attribute)));
            }
        }
        bundle
    };
    let wanted = (0..matched.len()).filter(|&at| matched[at].1 > 0).collect();
    Ok(connected(wanted, tied).into_iter().map(bundle).collect())
}

fn by_value(devices: &[NodeDevice], among: &FixedBitSet, attribute: &str) -> Vec<FixedBitSet> {
    let mut groups = Vec::<(&Attribute, FixedBitSet)>::new();
    for (at, value) in among.ones().filter_map(|at| Some((at, devices[at].device.attribute(attribute)?))) {
        match groups.iter_mut().find(|group| group.0 == value) {
            Some(group) => group.1.grow_and_insert(at),
            None => groups.push((value, FixedBitSet::from_iter([at]))),
        }
    }
    groups.into_iter().map(|group| group.1).collect()
}

impl Bundle {
    fn each(&self) -> u32 {
        self.requests.iter().fold(0, |sum, request| sum.saturating_add(request.1))
    }

    /// How many pods fit in `free` after others have taken any `lost` of its devices.
    fn pods(&self, free: &FixedBitSet, lost: u32) -> u32 {
        if self.requests.len() == 1 && self.constraints.is_empty() {
            return (self.all.intersection_count(free) as u32).saturating_sub(lost) / self.each();
        }
        let (mut free, mut pods) = (free.clone(), 0u32);
        loop {
            let masks = self.requests.iter().map(|request| &request.0 & &free).collect();
            let Some(taken) = self.allocate(masks, 0, &mut { MOST_TRIES }) else { break };
            taken.into_iter().for_each(|device| free.remove(device));
            pods += 1;
        }
        pods.saturating_sub(lost)
    }

    /// Devices for one pod, with the constraints before `next` already applied to `masks`.
    fn allocate(&self, masks: Vec<FixedBitSet>, next: usize, tries: &mut u32) -> Option<Vec<usize>> {
        *tries = tries.checked_sub(1)?;
        if masks.iter().zip(&self.requests).any(|(mask, request)| (mask.count_ones(..) as u32) < request.1) {
            return None;
        }
        let Some((bound, values)) = self.constraints.get(next) else { return self.assign(&masks) };
        let mut values: Vec<_> = values.iter().collect();
        values.sort_by_key(|value| value.intersection(&masks[bound[0]]).next());
        values.into_iter().find_map(|value| {
            let mut narrowed = masks.clone();
            bound.iter().for_each(|&at| narrowed[at].intersect_with(value));
            self.allocate(narrowed, next + 1, tries)
        })
    }

    /// Each request takes the first free devices, and an earlier one moves only if it must.
    fn assign(&self, masks: &[FixedBitSet]) -> Option<Vec<usize>> {
        fn take(request: usize, masks: &[FixedBitSet], by: &mut [Option<usize>], seen: &mut [bool]) -> bool {
            if let Some(free) = masks[request].ones().find(|&device| by[device].is_none()) {
                by[free] = Some(request);
                return true;
            }
            masks[request].ones().any(|device| {
                let moves = !std::mem::replace(&mut seen[device], true)
                    && by[device].is_some_and(|other| other != request && take(other, masks, by, seen));
                if moves {
                    by[device] = Some(request);
                }
                moves
            })
        }
        let mut by = vec![None; self.all.len()];
        let mut wanted = self.requests.iter().enumerate().flat_map(|(at, it)| (0..it.1).map(move |_| at));
        let fits = wanted.all(|request| take(request, masks, &mut by, &mut vec![false; self.all.len()]));
        fits.then(|| (0..by.len()).filter(|&device| by[device].is_some()).collect())
    }
}

impl Devices {
    /// How many more pods with these needs fit beside `load`: the devices that are taken, and the pods
    /// that have yet to get theirs.
    pub fn capacity(&self, needs: ClaimsId, load: &[(Resource, u32)]) -> u32 {
        let (free, mut awaited) = (self.free(load), Vec::new());
        for &(resource, pods) in load {
            if let Resource::Claims(other) = resource {
                awaited.push((other, pods));
            }
        }
        let alike = awaited.iter().position(|it| it.0 == needs).map_or(0, |at| awaited.swap_remove(at).1);
        let most = self.room_for(needs, &free, &awaited).saturating_sub(alike);
        let touches = |other: ClaimsId| {
            let mut own = self.matches[needs].bundles().iter();
            own.any(|own| self.matches[other].bundles().iter().any(|it| !it.all.is_disjoint(&own.all)))
        };
        let rivals: Vec<_> = awaited.iter().filter(|other| touches(other.0)).collect();
        let leaves_enough = |&pods: &u32| {
            rivals.iter().all(|&&(rival, wanted)| {
                let others = awaited.iter().copied().filter(|other| other.0 != rival);
                self.room_for(rival, &free, &Vec::from_iter(others.chain([(needs, alike + pods)]))) >= wanted
            })
        };
        (1..=most).rev().find(leaves_enough).unwrap_or(0)
    }

    /// The same if no other pod were to come.
    pub fn capacity_alone(&self, needs: ClaimsId, load: &[(Resource, u32)]) -> u32 {
        self.room_for(needs, &self.free(load), &[])
    }

    fn free(&self, load: &[(Resource, u32)]) -> FixedBitSet {
        let mut free = FixedBitSet::with_capacity(self.list.len());
        free.insert_range(..);
        for (resource, _) in load {
            if let Resource::Device(device) = resource {
                free.remove(device.index());
            }
        }
        free
    }

    fn room_for(&self, needs: ClaimsId, free: &FixedBitSet, others: &[(ClaimsId, u32)]) -> u32 {
        let Matches(Ok(bundles)) = &self.matches[needs] else { return 0 };
        let pods = bundles.iter().map(|bundle| {
            let theirs = others.iter().flat_map(|&(other, pods)| {
                self.matches[other].bundles().iter().map(move |theirs| (theirs, pods))
            });
            let lost = theirs.map(|(theirs, pods)| {
                let shared = bundle.all.intersection(&theirs.all).filter(|&device| free.contains(device));
                theirs.each().saturating_mul(pods).min(shared.count() as u32)
            });
            bundle.pods(free, lost.sum())
        });
        pods.min().unwrap_or(u32::MAX)
    }
}
