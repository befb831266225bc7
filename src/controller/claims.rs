//! Volumes, devices and their claims. It keeps what jobs' pod sets are worked out from, and tells the scheduler
//! what nodes have.

use super::setup_cache::{Affected, SetupCache, name, namespaced, replace};
use super::watches::{Setup, WatchEvent, setup};
use crate::api::config::Config;
use crate::api::watch::{Change, Decode, Source};
use crate::api::write::Kind;
use crate::model::{Event, Name, claim_key};
use crate::translate::devices::{self, ClaimTemplate, DeviceClass, Slice};
use crate::translate::storage::{Claim, CsiDriver, CsiNode, StorageCapacity, StorageClass, Volume};

#[derive(Debug)]
pub enum Claimable {
    Claim(Change<Claim>),
    Volume(Change<Volume>),
    StorageClass(Change<StorageClass>),
    Driver(Change<CsiDriver>),
    Capacity(Change<StorageCapacity>),
    Node(Change<CsiNode>),
    DeviceClass(Change<DeviceClass>),
    Slice(Change<Slice>),
    Template(Change<ClaimTemplate>),
}

/// Older clusters have none of these kinds.
pub fn of_devices(kind: &str) -> Source {
    Source { optional: true, ..Source::all(Kind::new(devices::API_VERSION, kind)) }
}

pub fn watches() -> [(Source, Decode<WatchEvent>); 9] {
    fn event(change: Claimable) -> serde_json::Result<WatchEvent> {
        setup(Setup::Claimable(change))
    }
    let core = |kind| Source::all(Kind::new("v1", kind));
    let storage = |kind| Source::all(Kind::new("storage.k8s.io/v1", kind));
    [
        (core("PersistentVolumeClaim"), |c| event(Claimable::Claim(c.parse()?))),
        (core("PersistentVolume"), |c| event(Claimable::Volume(c.parse()?))),
        (storage("StorageClass"), |c| event(Claimable::StorageClass(c.parse()?))),
        (storage("CSIDriver"), |c| event(Claimable::Driver(c.parse()?))),
        (storage("CSIStorageCapacity"), |c| event(Claimable::Capacity(c.parse()?))),
        (storage("CSINode"), |c| event(Claimable::Node(c.parse()?))),
        (of_devices("DeviceClass"), |c| event(Claimable::DeviceClass(c.parse()?))),
        (of_devices("ResourceSlice"), |c| event(Claimable::Slice(c.parse()?))),
        (of_devices("ResourceClaimTemplate"), |c| event(Claimable::Template(c.parse()?))),
    ]
}

impl SetupCache {
    pub(super) fn claimable(
        &mut self,
        change: Claimable,
        config: &Config,
        mut tell: impl FnMut(Event),
    ) -> Affected {
        let (environment, mut claim, mut namespace) = (&mut self.environment, None, None);
        let storage = &mut environment.storage;
        let is_news = match change {
            Claimable::Claim(change) => {
                let key = namespaced(&change);
                (namespace, claim) = (Some(key.0.clone()), Some(key.clone()));
                replace(&mut storage.claims, key, change)
            }
            Claimable::Volume(change) => {
                let name = name(&change);
                let is_news = replace(&mut storage.volumes, name.clone(), change);
                claim = storage.volumes.get(&name).and_then(Volume::claim);
                is_news
            }
            Claimable::StorageClass(change) => replace(&mut storage.classes, name(&change), change),
            Claimable::Driver(change) => replace(&mut storage.drivers, name(&change), change),
            Claimable::Capacity(change) => replace(&mut storage.capacities, namespaced(&change), change),
            Claimable::Node(change) => {
                let (id, node) = change.split();
                tell(Event::AttachLimits(id.name, node.iter().flat_map(CsiNode::attach_limits).collect()));
                node.is_some_and(|node| storage.learn(&node))
            }
            Claimable::Template(change) => {
                let key = namespaced(&change);
                namespace = Some(key.0.clone());
                replace(&mut environment.claim_templates, key, change)
            }
            Claimable::Slice(change) => {
                let (id, slice) = change.split();
                self.slices.set(&id.name, slice).iter().for_each(|node| tell(self.devices_on(node, config)));
                return Affected::None;
            }
            Claimable::DeviceClass(change) => {
                if !replace(&mut environment.device_classes.all, name(&change), change) {
                    return Affected::None;
                }
                self.slices.nodes().for_each(|node| tell(self.devices_on(node, config)));
                // It may stand for an extended resource, which any job may ask for.
                return Affected::Jobs(None);
            }
        };
        claim
            .into_iter()
            .for_each(|key| tell(Event::Volume(claim_key(&key.0, &key.1), storage.driver_of(&key))));
        if is_news { Affected::Claims(namespace) } else { Affected::None }
    }

    /// Follows the GPU resources that queues cover, by which a DeviceClass may be charged. Returns whether
    /// that matters to any.
    pub(super) fn follow_quotas(&mut self, config: &Config, mut tell: impl FnMut(Event)) -> bool {
        let groups = self.cluster_queues.values().flat_map(|queue| &queue.spec.resource_groups);
        let (covered, classes) =
            (groups.flat_map(|it| &it.covered_resources), &mut self.environment.device_classes);
        let is_news = classes.set_covered(covered.map(String::as_str)) && !classes.all.is_empty();
        self.slices.nodes().filter(|_| is_news).for_each(|node| tell(self.devices_on(node, config)));
        is_news
    }

    fn devices_on(&self, node: &Name, config: &Config) -> Event {
        Event::Devices(node.clone(), self.slices.on(node, &self.environment.device_classes, config))
    }
}
