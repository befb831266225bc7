//! Joins devices, ResourceClaims and pods, which arrive in any order.
//!
//! A claim's devices are charged with its pod. While that pod is not in the ledger it is either about to be
//! bound or gone already, so they are taken now and not later. Any other claim keeps its devices for good.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::devices::{Devices, Matches};
use super::node_info::charge_resource;
use super::{NodeInfo, Nodes, PodInfo};
use crate::model::{Amount, DeviceClaim, DeviceNeeds, DevicePool, Name, NodeDevice};
use crate::scheduler::base::{
    Change, ClaimsId, DeviceId, Footprint, Id, NodeId, ONE, Presence, Resource, Table, Units, sorted,
};

#[derive(Default)]
pub(super) struct Claims {
    /// What pod sets ask for. Every node with devices has its matches for each.
    needs: Table<ClaimsId, Arc<DeviceNeeds>, ()>,
    allocated: FxHashMap<Name, DeviceClaim>,
    /// The nodes that have a pool's devices, and the claims that have some.
    pools: FxHashMap<DevicePool, (BTreeSet<NodeId>, BTreeSet<Name>)>,
}

impl Claims {
    fn edit_pool(
        &mut self,
        pool: &DevicePool,
        edit: impl FnOnce(&mut BTreeSet<NodeId>, &mut BTreeSet<Name>),
    ) {
        let (nodes, claims) = self.pools.entry(pool.clone()).or_default();
        edit(nodes, claims);
        if nodes.is_empty() && claims.is_empty() {
            self.pools.remove(pool);
        }
    }

    /// The claims that have devices of this node, with the positions of those.
    fn on<'a>(&'a self, devices: &Devices) -> Vec<(&'a DeviceClaim, Vec<usize>)> {
        let claims = pools_of(devices).into_iter().filter_map(|pool| self.pools.get(pool));
        let position = |(pool, name): &(DevicePool, Name)| {
            devices.list.iter().position(|it| it.device.name == *name && it.device.pool == *pool)
        };
        let claims = sorted(claims.flat_map(|pool| &pool.1)).into_iter().map(|uid| &self.allocated[uid]);
        claims.map(|claim| (claim, claim.devices.iter().filter_map(position).collect())).collect()
    }
}

fn pools_of(devices: &Devices) -> Vec<&DevicePool> {
    sorted(devices.list.iter().map(|it| &it.device.pool))
}

fn holding(pod: &Footprint, devices: &Devices, taken: Vec<usize>) -> Footprint {
    let taken = sorted(taken);
    let gpus = taken.iter().filter(|&&at| devices.list[at].is_gpu).count() as u32;
    let each = taken.into_iter().map(|at| (Resource::Device(DeviceId::new(at)), ONE));
    pod.replacing(Resource::is_device, each.chain([(Resource::DEVICE_GPUS, ONE * gpus)]))
}

impl Nodes {
    pub fn needs(&self, id: ClaimsId) -> &DeviceNeeds {
        self.claims.needs.key(id)
    }

    /// The part of a slot's footprint that stands for these needs.
    pub fn ask_for_devices(&mut self, needs: &Arc<DeviceNeeds>) -> [(Resource, Amount); 2] {
        let known = self.claims.needs.find(needs);
        let id = self.claims.needs.intern(needs, || ());
        for (.., NodeInfo { devices, spec, .. }) in self.infos.iter_mut().take_while(|_| known.is_none()) {
            if let Some(devices) = devices {
                devices.matches[id] = Matches::new(needs, &devices.list, spec.as_deref());
            }
        }
        [(Resource::DEVICE_GPUS, needs.claimed_gpus()), (Resource::Claims(id), ONE)]
    }

    pub(super) fn forget_needs(&mut self, is_used: impl Fn(Resource) -> bool) {
        self.claims.needs.retain(|id, ()| is_used(Resource::Claims(id)));
    }

    /// Returns whether that changed anything.
    pub fn set_devices(&mut self, name: &Name, list: Vec<NodeDevice>, units: &mut Units) -> bool {
        let node = self.intern(name);
        if self.infos[node].devices.as_ref().map_or(&[][..], |devices| &devices.list) == list {
            return false;
        }
        self.charge_unowned(node, Change::Remove);
        let new = (!list.is_empty()).then(|| Box::new(Devices { list, ..Devices::default() }));
        for (devices, change) in [(&self.infos[node].devices, Change::Remove), (&new, Change::Add)] {
            for pool in devices.iter().flat_map(|devices| pools_of(devices)) {
                self.claims.edit_pool(pool, |nodes, _| change.apply(nodes, node));
            }
        }
        self.infos[node].devices = new;
        self.recount(node, units);
        self.recharge_claims(node);
        true
    }

    /// Matches a node's devices again, and returns what they add to its allocatable resources.
    pub(super) fn match_devices(&mut self, node: NodeId, units: &mut Units) -> Vec<(Resource, Amount)> {
        let NodeInfo { devices: Some(devices), spec, .. } = &mut self.infos[node] else { return Vec::new() };
        for (id, needs, ()) in self.claims.needs.iter() {
            devices.matches[id] = Matches::new(needs, &devices.list, spec.as_deref());
        }
        let Some(spec) = spec else { return Vec::new() };
        let count =
            |test: &dyn Fn(&&NodeDevice) -> bool| ONE * devices.list.iter().filter(test).count() as u32;
        let names = sorted(devices.list.iter().flat_map(|it| &it.extended));
        let unlisted = names.into_iter().filter(|name| spec.allocatable.get(name) == Amount::ZERO);
        let mut added: Vec<_> =
            unlisted.map(|name| (units.resource(name), count(&|it| it.extended.contains(name)))).collect();
        let gpus = count(&|it| it.is_gpu);
        devices.stand_for = added.iter().map(|entry| entry.0).collect();
        added.push((Resource::DEVICE_GPUS, gpus));
        added
    }

    pub fn set_claim(&mut self, uid: &Name, claim: Option<DeviceClaim>) {
        if self.claims.allocated.get(uid) == claim.as_ref() {
            return;
        }
        let (old, mut touched) = (self.claims.allocated.remove(uid), BTreeSet::new());
        for (claim, change) in [(&old, Change::Remove), (&claim, Change::Add)] {
            for (pool, _) in claim.iter().flat_map(|claim| &claim.devices) {
                self.claims.edit_pool(pool, |nodes, claims| {
                    change.apply(claims, uid.clone());
                    touched.extend(nodes.iter());
                });
            }
        }
        self.claims.allocated.extend(claim.map(|claim| (uid.clone(), claim)));
        touched.into_iter().for_each(|node| self.recharge_claims(node));
    }

    /// A pod's footprint with the devices that its claims have on the node, and no others.
    pub(super) fn with_devices(&self, node: NodeId, uid: &Name, pod: Footprint) -> Footprint {
        let Some(devices) = &self.infos[node].devices else { return pod };
        let own = self.claims.on(devices).into_iter().filter(|(claim, _)| claim.pod.as_ref() == Some(uid));
        holding(&pod, devices, own.flat_map(|(_, taken)| taken).collect())
    }

    fn recharge_claims(&mut self, node: NodeId) {
        let pods = self.infos[node].sets.iter().flat_map(|set| &set.pods);
        let pods: Vec<_> =
            pods.map(|(uid, pod)| (uid.clone(), pod.replacing(Resource::is_device, []))).collect();
        for (uid, pod) in pods {
            let pod = self.with_devices(node, &uid, pod);
            self.edit_pod(&uid, |_| pod);
        }
        self.recharge_unowned(node);
    }

    pub(super) fn recharge_unowned(&mut self, node: NodeId) {
        let Some(devices) = &self.infos[node].devices else { return };
        let is_here = |uid: &Name| self.pods.get(uid).is_some_and(|pod: &PodInfo| pod.node == node);
        let unowned =
            self.claims.on(devices).into_iter().filter(|it| !it.0.pod.as_ref().is_some_and(is_here));
        let charge = |(claim, taken): (&DeviceClaim, _)| {
            (holding(&Footprint::default(), devices, taken), Presence::held(claim.pod.is_some()))
        };
        let unowned: Vec<_> = unowned.map(charge).collect();
        if unowned != devices.unowned {
            self.charge_unowned(node, Change::Remove);
            self.infos[node].devices.iter_mut().for_each(|devices| devices.unowned.clone_from(&unowned));
            self.charge_unowned(node, Change::Add);
            self.refile(node);
            self.grown.push(node);
        }
    }

    fn charge_unowned(&mut self, node: NodeId, change: Change) {
        let NodeInfo { devices, resources, .. } = &mut self.infos[node];
        for (claim, at) in devices.iter().flat_map(|devices| &devices.unowned) {
            claim
                .iter()
                .for_each(|(resource, each)| charge_resource(resources, resource, change.of(each), *at));
        }
    }

    /// The GPUs that one pod has through claims.
    pub fn gpus_claimed_by(&self, uid: &Name) -> Option<Amount> {
        let PodInfo { node, member, .. } = self.pods.get(uid)?;
        let (_, pod) = self.infos[*node].pods_of(member).iter().find(|pod| pod.0 == *uid)?;
        Some(pod.get(Resource::DEVICE_GPUS))
    }

    /// The pods that have GPUs through claims: the UID, the namespace and how many.
    pub fn claimed_gpus(&self) -> impl Iterator<Item = (&Name, &Name, Amount)> {
        let infos = self.infos.iter().filter(|(.., info)| info.devices.is_some());
        infos.flat_map(|(.., info)| &info.sets).flat_map(|set| &set.pods).filter_map(|(uid, pod)| {
            let gpus = Some(pod.get(Resource::DEVICE_GPUS)).filter(|gpus| *gpus > Amount::ZERO)?;
            Some((uid, &self.pods.get(uid)?.identity.as_ref()?.namespace, gpus))
        })
    }
}
