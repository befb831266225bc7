//! Resources and flavors as small numbers, and requests in those terms.
//!
//! Amounts are clamped on the way in, so that no sum in a ledger saturates and every charge can
//! be taken back exactly.

use super::table::{
    ClaimsId, DeviceId, FlavorId, PortId, ResourceId, SourceId, Table, TermId, VolumeId, sorted,
};
use crate::model::{Amount, DEVICE_GPUS, HostPort, Name, PODS, Resources, is_gpu};

/// Far above anything that Kubernetes accepts, and small enough to be summed billions of times.
const MOST: Amount = Amount::from_millis(1 << 88);
pub const ONE: Amount = Amount::from_units(1);

/// Quota and room are kept below the largest request, so that a clamped request never fits.
pub fn supply(amount: Amount) -> Amount {
    amount.clamp(Amount::ZERO, MOST - ONE)
}

pub fn demand(amount: Amount) -> Amount {
    amount.clamp(Amount::ZERO, MOST)
}

/// How many times `each` fits into `free`.
pub fn times_in(free: Amount, each: Amount) -> u32 {
    if free < each {
        return 0;
    }
    let times = match (u64::try_from(free.millis()), u64::try_from(each.millis())) {
        (Ok(free), Ok(each)) => u128::from(free / each.max(1)),
        _ => (free.millis() / each.millis().max(1)).unsigned_abs(),
    };
    u32::try_from(times).unwrap_or(u32::MAX)
}

/// Something that a pod uses up. A host port is a resource of which every node has one.
///
/// The ledgers compare these all the time, which is quick only while every variant holds one index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Gpu(ResourceId),
    Plain(ResourceId),
    Port(PortId),
    /// The pod has this term of anti-affinity by node.
    Avoids(TermId),
    /// Such a term selects the pod.
    Selected(TermId),
    /// These two are the same for any other term.
    Owns(TermId),
    Matches(TermId),
    /// The pod has yet to be given devices for these needs.
    Claims(ClaimsId),
    /// It has been given this device of its node.
    Device(DeviceId),
    /// It mounts this claim.
    Volume(VolumeId),
    /// It will come with volumes of its own from this source.
    NewVolumes(SourceId),
}

impl Default for Resource {
    fn default() -> Self {
        Self::Plain(ResourceId::default())
    }
}

impl Resource {
    pub const DEVICE_GPUS: Self = Self::Gpu(ResourceId::FIRST);

    /// Whether a node has an amount of it. The others only record what is there.
    pub fn is_limited(self) -> bool {
        matches!(self, Self::Gpu(_) | Self::Plain(_) | Self::Port(_))
    }

    pub fn is_mark(self) -> bool {
        matches!(self, Self::Avoids(_) | Self::Selected(_) | Self::Owns(_) | Self::Matches(_))
    }

    /// Whether it is about devices or volumes.
    pub fn is_claim(self) -> bool {
        !self.is_limited() && !self.is_mark()
    }

    /// Whether a pod has it by its ResourceClaims.
    pub fn is_device(self) -> bool {
        matches!(self, Self::Device(_)) || self == Self::DEVICE_GPUS
    }

    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu(_))
    }

    /// For a mark of anti-affinity, the mark that may not be on the same node.
    pub fn opposite(self) -> Option<Self> {
        match self {
            Self::Avoids(term) => Some(Self::Selected(term)),
            Self::Selected(term) => Some(Self::Avoids(term)),
            _ => None,
        }
    }
}

/// One resource of one flavor: the unit of quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cell {
    pub resource: Resource,
    pub flavor: FlavorId,
}

/// The quota that a whole workload takes. Sorted, so GPUs come first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Charge(Vec<(Cell, Amount)>);

impl Charge {
    pub fn add(&mut self, cell: Cell, amount: Amount) {
        match self.0.binary_search_by_key(&cell, |entry| entry.0) {
            Ok(at) => self.0[at].1 = demand(self.0[at].1 + amount),
            Err(at) if amount > Amount::ZERO => self.0.insert(at, (cell, demand(amount))),
            Err(_) => {}
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        for (at, (cell, amount)) in other.iter().enumerate() {
            // Most charges have the same cells.
            match self.0.get_mut(at) {
                Some((same, sum)) if *same == cell => *sum = demand(*sum + amount),
                _ => self.add(cell, amount),
            }
        }
    }

    pub fn subtract(&mut self, other: &Self) {
        self.0.iter_mut().for_each(|(cell, amount)| *amount = demand(*amount - other.get(*cell)));
    }

    pub fn iter(&self) -> impl Iterator<Item = (Cell, Amount)> {
        self.0.iter().copied()
    }

    pub fn get(&self, cell: Cell) -> Amount {
        self.iter().find(|entry| entry.0 == cell).map_or(Amount::ZERO, |entry| entry.1)
    }
}

/// The room that one pod takes, `pods` and host ports included. Sorted, so GPUs come first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Footprint {
    amounts: Vec<(Resource, Amount)>,
    pub gpus: Amount,
}

impl Footprint {
    pub fn iter(&self) -> impl Iterator<Item = (Resource, Amount)> {
        self.amounts.iter().copied()
    }

    pub fn get(&self, resource: Resource) -> Amount {
        self.iter().find(|entry| entry.0 == resource).map_or(Amount::ZERO, |entry| entry.1)
    }

    pub fn marks(&self) -> impl Iterator<Item = Resource> {
        self.iter().map(|entry| entry.0).filter(|resource| resource.is_mark())
    }

    pub fn with_marks(&self, marks: &[Resource]) -> Self {
        self.replacing(Resource::is_mark, marks.iter().map(|&mark| (mark, ONE)))
    }

    /// The same without the resources that are `old`, and with those that are `new`.
    pub fn replacing(
        &self,
        old: impl Fn(Resource) -> bool,
        new: impl IntoIterator<Item = (Resource, Amount)>,
    ) -> Self {
        self.iter().filter(|entry| !old(entry.0)).chain(new).collect()
    }

    /// Whether it has or needs devices or volumes. Those sort last.
    pub fn has_claims(&self) -> bool {
        self.amounts.last().is_some_and(|entry| entry.0.is_claim())
    }

    /// The devices that it has yet to be given.
    pub fn claims(&self) -> Option<ClaimsId> {
        self.iter().find_map(|entry| if let Resource::Claims(id) = entry.0 { Some(id) } else { None })
    }

    pub fn devices(&self) -> impl Iterator<Item = Resource> {
        self.iter().map(|entry| entry.0).filter(|resource| matches!(resource, Resource::Device(_)))
    }

    /// Whether anti-affinity keeps the two pods off one node.
    pub fn repels(&self, other: &Self) -> bool {
        self.marks().filter_map(Resource::opposite).any(|mark| other.get(mark) > Amount::ZERO)
    }

    /// The same pod, if it needed nothing but one resource.
    pub fn only(&self, resource: Resource) -> Self {
        let amount = self.get(resource);
        let amounts = self.iter().filter(|entry| entry.0 == resource).collect();
        Self { amounts, gpus: if resource.is_gpu() { amount } else { Amount::ZERO } }
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.iter().all(|(resource, amount)| amount <= self.get(resource))
    }
}

impl FromIterator<(Resource, Amount)> for Footprint {
    fn from_iter<I: IntoIterator<Item = (Resource, Amount)>>(entries: I) -> Self {
        let amounts = sorted(entries.into_iter().filter(|entry| entry.1 > Amount::ZERO));
        let gpus = amounts.iter().filter(|entry| entry.0.is_gpu()).map(|entry| entry.1).sum();
        Self { amounts, gpus }
    }
}

pub struct Units {
    resources: Table<ResourceId, Name, ()>,
    flavors: Table<FlavorId, Name, ()>,
    ports: Table<PortId, HostPort, ()>,
}

impl Default for Units {
    fn default() -> Self {
        let (mut resources, flavors, ports) = (Table::default(), Table::default(), Table::default());
        resources.intern(&Name::from(DEVICE_GPUS), || ());
        Self { resources, flavors, ports }
    }
}

impl Units {
    pub fn resource(&mut self, name: &str) -> Resource {
        let id = self.resources.find(name).unwrap_or_else(|| self.resources.intern(&name.into(), || ()));
        if is_gpu(name) { Resource::Gpu(id) } else { Resource::Plain(id) }
    }

    pub fn cell(&mut self, flavor: &Name, resource: &str) -> Cell {
        Cell { resource: self.resource(resource), flavor: self.flavors.intern(flavor, || ()) }
    }

    pub fn footprint(&mut self, requests: &Resources, ports: &[HostPort], marks: &[Resource]) -> Footprint {
        let requests = requests.iter().filter(|(name, amount)| &***name != PODS && *amount > Amount::ZERO);
        let mut amounts: Vec<_> =
            requests.map(|(name, amount)| (self.resource(name), demand(amount))).collect();
        amounts.push((self.resource(PODS), ONE));
        amounts.extend(ports.iter().map(|port| (Resource::Port(self.ports.intern(port, || ())), ONE)));
        amounts.extend(marks.iter().map(|&mark| (mark, ONE)));
        amounts.into_iter().collect()
    }

    pub fn resource_name(&self, resource: Resource) -> Name {
        match resource {
            Resource::Gpu(id) | Resource::Plain(id) => self.resources.key(id).clone(),
            Resource::Avoids(_) | Resource::Selected(_) => "pod anti-affinity".into(),
            Resource::Owns(_) | Resource::Matches(_) => "pod affinity".into(),
            Resource::Claims(_) | Resource::Device(_) => "devices".into(),
            Resource::Volume(_) | Resource::NewVolumes(_) => "volumes".into(),
            Resource::Port(id) => {
                let HostPort { protocol, number } = self.ports.key(id);
                format!("host port {number}/{}", format!("{protocol:?}").to_uppercase()).into()
            }
        }
    }

    /// Its flavor and its resource.
    pub fn names(&self, cell: Cell) -> (Name, Name) {
        (self.flavors.key(cell.flavor).clone(), self.resource_name(cell.resource))
    }
}
