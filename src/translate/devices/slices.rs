//! The devices that ResourceSlices offer on each node. Those that several nodes share are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::classes::{Classes, Named};
use crate::api::config::Config;
use crate::api::{Quantity, quantity};
use crate::model::{Amount, Attribute, Device, DevicePool, Name, NodeDevice, Resources};
use crate::translate::fields::{List, OrEmpty, Word, partial};

partial! {
    struct RawSlice {
        spec: Spec,
    }

    struct Spec {
        driver: Word,
        node_name: Word,
        pool: Pool,
        devices: List<RawDevice>,
    }

    struct Pool {
        name: Word,
        generation: i64,
    }

    struct RawDevice {
        name: Word,
        attributes: OrEmpty<BTreeMap<String, RawAttribute>>,
        capacity: OrEmpty<BTreeMap<String, Capacity>>,
        consumes_counters: List<IgnoredAny>,
        taints: List<Taint>,
    }

    struct RawAttribute {
        bool: Option<bool>,
        int: Option<i64>,
        string: Option<Word>,
        version: Option<Word>,
    }

    struct Capacity {
        value: Option<Quantity>,
    }

    struct Taint {
        effect: Word,
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "RawSlice")]
pub struct Slice {
    node: Option<Name>,
    pool: DevicePool,
    generation: i64,
    devices: Vec<Arc<Device>>,
}

impl From<RawSlice> for Slice {
    fn from(RawSlice { spec }: RawSlice) -> Self {
        let pool = (spec.driver.0.clone(), spec.pool.name.0);
        let qualified = |name: &str| match name.contains('/') {
            true => Word::from(name).0,
            false => Word::from(&*format!("{}/{name}", pool.0)).0,
        };
        let attribute = |(name, raw): (String, RawAttribute)| {
            let text =
                raw.string.map(|it| Attribute::Text(it.0)).or(raw.version.map(|it| Attribute::Version(it.0)));
            Some((qualified(&name), text.or(raw.int.map(Attribute::Int)).or(raw.bool.map(Attribute::Bool))?))
        };
        let capacity = |(name, raw): (String, Capacity)| {
            Some((qualified(&name), Attribute::Quantity(quantity::parse(&raw.value?.0).ok()?)))
        };
        let sound =
            spec.devices.0.into_iter().filter(|it| it.taints.iter().all(|taint| &*taint.effect == "None"));
        let devices = sound.map(|raw| Device {
            pool: pool.clone(),
            name: raw.name.0,
            attributes: raw.attributes.0.into_iter().filter_map(attribute).collect(),
            capacity: raw.capacity.0.into_iter().filter_map(capacity).collect(),
            is_partition: !raw.consumes_counters.is_empty(),
        });
        let devices = devices.map(Arc::new).collect();
        Self { node: spec.node_name.if_set(), pool, generation: spec.pool.generation, devices }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Slices {
    by_node: BTreeMap<Name, BTreeMap<Name, Slice>>,
    node_of: BTreeMap<Name, Name>,
}

impl Slices {
    /// Returns the nodes whose devices may have changed.
    pub fn set(&mut self, name: &Name, slice: Option<Slice>) -> BTreeSet<Name> {
        let mut nodes = BTreeSet::from_iter(self.node_of.remove(name));
        for node in &nodes {
            if self.by_node.get_mut(node).is_some_and(|all| all.remove(name).is_some() && all.is_empty()) {
                self.by_node.remove(node);
            }
        }
        if let Some((node, slice)) = slice.and_then(|slice| Some((slice.node.clone()?, slice))) {
            self.node_of.insert(name.clone(), node.clone());
            self.by_node.entry(node.clone()).or_default().insert(name.clone(), slice);
            nodes.insert(node);
        }
        nodes
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Name> {
        self.by_node.keys()
    }

    /// Only the slices of a pool's newest generation count, and a pool that names a device twice has none.
    fn devices(&self, node: &str) -> impl Iterator<Item = &Arc<Device>> {
        let slices = || self.by_node.get(node).into_iter().flat_map(BTreeMap::values);
        let is_current =
            |own: &&Slice| slices().all(|it| it.pool != own.pool || it.generation <= own.generation);
        let all: Vec<_> = slices().filter(is_current).flat_map(|slice| &slice.devices).collect();
        let mut seen = BTreeSet::new();
        let invalid = BTreeSet::from_iter(
            all.iter().filter(|it| !seen.insert((&it.pool, &it.name))).map(|it| it.pool.clone()),
        );
        all.into_iter().filter(move |device| !invalid.contains(&device.pool))
    }

    pub fn on(&self, node: &str, classes: &Classes, config: &Config) -> Vec<NodeDevice> {
        let named: Vec<Named> = classes.all.keys().filter_map(|name| classes.named(name, config)).collect();
        let classify = |device: &Arc<Device>| {
            let own: Vec<_> = named.iter().filter(|class| class.has(device)).collect();
            let extended = own.iter().filter_map(|class| class.extended.cloned()).collect();
            NodeDevice { device: device.clone(), is_gpu: own.iter().any(|class| class.is_gpu), extended }
        };
        self.devices(node).map(classify).collect()
    }

    /// A node's devices, as quota counts them.
    pub fn resources_on(&self, node: &str, classes: &Classes, config: &Config) -> Resources {
        let named: Vec<Named> = classes.all.keys().filter_map(|name| classes.named(name, config)).collect();
        let names = |device| {
            BTreeSet::from_iter(named.iter().filter(|it| it.has(device)).flat_map(|it| &it.resource))
        };
        self.devices(node)
            .flat_map(|it| names(it))
            .map(|name| (name.clone(), Amount::from_units(1)))
            .collect()
    }
}
