//! How many volumes a node can still attach, and how many local ones it has left.
//!
//! A claim is attached once however many pods mount it, so pods carry a mark for each, and a limit counts
//! the distinct marks. A slot keeps a number of new volumes until its pod, with its own claims, fills it.

use std::collections::BTreeMap;

use super::Nodes;
use crate::model::{Amount, HOSTNAME, LocalVolumes, Name, PodIdentity, VolumeNeeds, claim_key};
use crate::scheduler::base::{Footprint, NodeId, ONE, Resource, SourceId, Table, VolumeId, times_in};

/// Where a new volume comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Source {
    Driver(Name),
    LocalClass(Name),
}

#[derive(Default)]
struct Claim {
    driver: Option<Name>,
    is_bound: bool,
}

#[derive(Default)]
pub(super) struct Volumes {
    claims: Table<VolumeId, Name, Claim>,
    sources: Table<SourceId, Source, ()>,
}

impl Volumes {
    fn driver_of(&self, resource: Resource) -> Option<&Name> {
        match resource {
            Resource::Volume(id) => self.claims.get(id)?.driver.as_ref(),
            Resource::NewVolumes(id) => match self.sources.key(id) {
                Source::Driver(driver) => Some(driver),
                Source::LocalClass(_) => None,
            },
            _ => None,
        }
    }
}

impl Nodes {
    /// The part of a slot's footprint that stands for these needs.
    pub fn ask_for_volumes(&mut self, needs: &VolumeNeeds) -> Vec<(Resource, Amount)> {
        let (Volumes { claims, sources }, mut asked) = (&mut self.volumes, BTreeMap::new());
        for (claim, driver) in &needs.shared {
            let id = claims.intern(claim, Claim::default);
            claims[id].driver = Some(driver.clone());
            asked.insert(Resource::Volume(id), ONE);
        }
        let local = needs.local.iter().map(|local| Source::LocalClass(local.class.clone()));
        for source in needs.own.iter().cloned().map(Source::Driver).chain(local) {
            *asked.entry(Resource::NewVolumes(sources.intern(&source, || ()))).or_default() += ONE;
        }
        asked.into_iter().collect()
    }

    pub(super) fn with_volumes(&mut self, pod: Footprint, identity: Option<&PodIdentity>) -> Footprint {
        let Some(identity) = identity.filter(|identity| !identity.claims.is_empty()) else { return pod };
        let keys = identity.claims.iter().map(|claim| claim_key(&identity.namespace, claim));
        let marks = keys.map(|key| (Resource::Volume(self.volumes.claims.intern(&key, Claim::default)), ONE));
        pod.replacing(|_| false, marks)
    }

    /// Notes the CSI driver of the volume that a claim is bound to, or that there is none.
    pub fn set_volume(&mut self, claim: &Name, driver: Option<Name>) {
        let claims = &mut self.volumes.claims;
        let Some(id) =
            claims.find(claim).or_else(|| driver.as_ref().map(|_| claims.intern(claim, Claim::default)))
        else {
            return;
        };
        claims[id].is_bound = driver.is_some();
        // A pod may still have it attached.
        claims[id].driver = driver.or(claims[id].driver.take());
    }

    /// Returns whether that changed anything.
    pub fn set_attach_limits(&mut self, name: &Name, limits: Vec<(Name, u32)>) -> bool {
        let node = self.intern(name);
        let is_news = *self.infos[node].attach_limits != *limits;
        if is_news {
            self.infos[node].attach_limits = limits.into();
            self.refile(node);
            self.grown.push(node);
        }
        is_news
    }

    pub(super) fn forget_volumes(&mut self, is_used: impl Fn(Resource) -> bool) {
        self.volumes.claims.retain(|id, claim| claim.is_bound || is_used(Resource::Volume(id)));
    }

    /// How many more such pods have their volumes on a node, beside `load`.
    pub(super) fn volume_capacity(
        &self,
        node: NodeId,
        pod: &Footprint,
        local: &[LocalVolumes],
        load: &[(Resource, u32)],
    ) -> u32 {
        let info = &self.infos[node];
        let used = |resource| load.iter().find(|entry| entry.0 == resource).map_or(0, |entry| entry.1);
        let within_limit = |(driver, limit): &(Name, u32)| {
            let is_drivers = |resource| self.volumes.driver_of(resource) == Some(driver);
            let attached = load.iter().filter(|entry| is_drivers(entry.0));
            let attached =
                attached.map(|&(it, count)| if matches!(it, Resource::Volume(_)) { 1 } else { count });
            let (mut once, mut each) = (0, Amount::ZERO);
            for (resource, amount) in pod.iter().filter(|entry| is_drivers(entry.0)) {
                match resource {
                    Resource::Volume(_) => once += u32::from(used(resource) == 0),
                    _ => each += amount,
                }
            }
            match limit.checked_sub(attached.fold(once, u32::saturating_add)) {
                Some(left) if each > Amount::ZERO => times_in(ONE * left, each),
                None if once > 0 || each > Amount::ZERO => 0,
                _ => u32::MAX,
            }
        };
        let host = info.spec.as_ref().and_then(|spec| spec.labels.get(HOSTNAME));
        let on_disks = local.iter().filter_map(|LocalVolumes { class, available }| {
            let new = Resource::NewVolumes(self.volumes.sources.find(&Source::LocalClass(class.clone()))?);
            let available = host.and_then(|host| available.get(host)).copied().unwrap_or(0);
            Some(times_in(ONE * available.saturating_sub(used(new)), pod.get(new)))
        });
        info.attach_limits.iter().map(within_limit).chain(on_disks).min().unwrap_or(u32::MAX)
    }
}
