//! GPUs that are devices of dynamic resource allocation, and so show in no node's status and no pod's requests.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cache, whole};
use crate::model::{DeviceClaim, Name, Pod};
use crate::translate::devices::{Classes, DeviceClass, Slices};

/// Each is by UID.
#[derive(Default)]
pub struct Devices {
    pub classes: BTreeMap<Name, (Name, DeviceClass)>,
    pub slices: Slices,
    pub claims: BTreeMap<Name, DeviceClaim>,
}

#[derive(Default)]
pub struct DeviceGpus<'a> {
    by_node: BTreeMap<&'a Name, u32>,
    by_pod: BTreeMap<&'a Name, u32>,
}

impl DeviceGpus<'_> {
    pub fn on(&self, node: &Name) -> u32 {
        self.by_node.get(node).copied().unwrap_or(0)
    }

    /// With those that it requests. A request that devices stand in for counts once.
    pub fn of(&self, pod: &Pod) -> u32 {
        whole(pod.requests.gpus()).max(self.by_pod.get(&pod.uid).copied().unwrap_or(0))
    }
}

impl Cache {
    pub(super) fn device_gpus(&self) -> DeviceGpus<'_> {
        let Devices { classes, slices, claims } = &self.devices;
        let mut classes = Classes { all: classes.values().cloned().collect(), ..Classes::default() };
        let groups = self.cluster_queues.values().flat_map(|queue| &queue.spec.resource_groups);
        classes.set_covered(groups.flat_map(|group| &group.covered_resources).map(String::as_str));
        let (mut found, mut gpus) = (DeviceGpus::default(), BTreeSet::new());
        for node in slices.nodes() {
            for gpu in slices.on(node, &classes, &self.config).into_iter().filter(|it| it.is_gpu) {
                *found.by_node.entry(node).or_default() += 1;
                gpus.insert((gpu.device.pool.clone(), gpu.device.name.clone()));
            }
        }
        for (pod, devices) in claims.values().filter_map(|it| Some((it.pod.as_ref()?, &it.devices))) {
            *found.by_pod.entry(pod).or_default() +=
                devices.iter().filter(|it| gpus.contains(it)).count() as u32;
        }
        found
    }
}
