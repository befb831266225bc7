//! How many pods a node takes: by its resources, then by its devices and volumes.

use super::{NodeInfo, Nodes};
use crate::model::Amount;
use crate::scheduler::base::{
    ClaimsId, Footprint, NodeId, ONE, PoolId, Resource, Stay, Tense, View, times_in,
};

/// Pods of one shape that look for room.
#[derive(Clone, Copy)]
pub struct Seeker<'a> {
    pub pod: &'a Footprint,
    pub pool: PoolId,
    /// It takes the room of spare pods whose priority is below this.
    pub displaces_below: i32,
    pub view: &'a View,
}

/// Devices and volumes are not interchangeable, so the worse of two figures says nothing about them.
/// Each moment is judged by itself.
#[derive(Clone, Copy)]
enum Moment {
    Now,
    Later,
    /// When the first reservation that is in the way starts.
    Reserved,
    Empty,
}

fn moments(view: &View, is_booked: bool) -> &'static [Moment] {
    let heeds = is_booked && view.heeds_reservations();
    match view.tense {
        Tense::Both if heeds => &[Moment::Now, Moment::Later, Moment::Reserved],
        Tense::Both => &[Moment::Now, Moment::Later],
        Tense::Later if heeds => &[Moment::Later, Moment::Reserved],
        Tense::Later => &[Moment::Later],
        Tense::Now => &[Moment::Now],
        Tense::Empty => &[Moment::Empty],
    }
}

impl NodeInfo {
    /// The devices and volumes that are in use or kept, and how many times.
    fn load<'a>(
        &'a self,
        moment: Moment,
        view: &View,
        beside: impl Iterator<Item = (&'a Footprint, u32)> + Clone,
    ) -> Vec<(Resource, u32)> {
        let slots = self.bookings.iter().map(|booking| &*booking.slot).chain(beside.clone().map(|it| it.0));
        let listed = self.resources.iter().map(|entry| entry.resource);
        let mut named: Vec<_> = listed
            .chain(slots.flat_map(|slot| slot.iter().map(|it| it.0)))
            .filter(|it| it.is_claim())
            .collect();
        named.sort_unstable();
        named.dedup();
        let used = |resource| {
            let entry = self.resource_of(resource);
            let in_ledger = match moment {
                Moment::Now => entry.allocatable - entry.now,
                Moment::Later => entry.allocatable - entry.later,
                Moment::Reserved => entry.allocatable - entry.later + self.booked(resource, view),
                Moment::Empty if view.stay == Stay::Planning => self.booked(resource, view),
                Moment::Empty => Amount::ZERO,
            };
            (resource, in_ledger + beside.clone().map(|(pod, n)| pod.get(resource) * n).sum())
        };
        let mut load: Vec<(Resource, Amount)> = named.into_iter().map(used).collect();
        // The slots that an elastic gang gives up count against the pods to come. They free their devices.
        for (claims, count) in load.clone().into_iter().filter(|entry| entry.1 < Amount::ZERO) {
            let sets = self.sets.iter().filter(|set| set.slot.get(claims) > Amount::ZERO);
            let leaving = sets.flat_map(|set| &set.pods).take(times_in(Amount::ZERO - count, ONE) as usize);
            leaving.flat_map(|pod| pod.1.devices()).for_each(|device| load.retain(|entry| entry.0 != device));
        }
        let counts = load.into_iter().map(|(resource, amount)| (resource, times_in(amount, ONE)));
        counts.filter(|entry| entry.1 > 0).collect()
    }

    /// Whether pods that are on the node have taken, or the node has lost, devices that these slots need.
    pub(super) fn lacks_devices(&self, slot: &Footprint, slots: u32) -> bool {
        let Some((needs, devices)) = slot.claims().zip(self.devices.as_ref()) else { return false };
        let pods = self.sets.iter().flat_map(|set| &set.pods).flat_map(|(_, pod)| pod.iter());
        devices.capacity_alone(needs, &Vec::from_iter(pods.map(|(resource, _)| (resource, 1)))) < slots
    }
}

impl Nodes {
    /// How many such pods fit on a node, beside those that a placement has put there already.
    pub fn capacity<'a>(
        &'a self,
        node: NodeId,
        seeker: Seeker,
        beside: impl Iterator<Item = (&'a Footprint, u32)> + Clone,
    ) -> u32 {
        let (info, Seeker { pod, displaces_below, view, .. }) = (&self.infos[node], seeker);
        let staying =
            info.spares.iter().filter(|it| it.priority >= displaces_below && view.tense != Tense::Empty);
        let others = beside.clone().chain(staying.map(|spare| (&spare.pod, 1)));
        let pods =
            info.capacity(pod, view, |resource| others.clone().map(|(it, n)| it.get(resource) * n).sum());
        if pods == 0 || !pod.has_claims() {
            pods
        } else {
            pods.min(self.claim_capacity(node, seeker, beside))
        }
    }

    fn claim_capacity<'a>(
        &'a self,
        node: NodeId,
        Seeker { pod, pool, view, .. }: Seeker,
        beside: impl Iterator<Item = (&'a Footprint, u32)> + Clone,
    ) -> u32 {
        let info = &self.infos[node];
        let local = if view.tense == Tense::Empty { &[] } else { self.filter(pool).local_volumes() };
        let at = |&moment: &Moment| {
            let load = info.load(moment, view, beside.clone());
            let by_devices = pod.claims().map_or(u32::MAX, |needs| self.device_capacity(info, needs, &load));
            by_devices.min(self.volume_capacity(node, pod, local, &load))
        };
        moments(view, !info.bookings.is_empty()).iter().map(at).min().unwrap_or(0)
    }

    pub fn device_capacity(&self, info: &NodeInfo, needs: ClaimsId, load: &[(Resource, u32)]) -> u32 {
        let mut requests = self.needs(needs).requests.iter();
        match &info.devices {
            Some(devices) => devices.capacity(needs, load),
            None if requests.all(|request| request.is_void_on(info.spec.as_deref())) => u32::MAX,
            None => 0,
        }
    }
}
