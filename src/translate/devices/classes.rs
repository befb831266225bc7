//! DeviceClasses, and the resource that each is charged as.

use std::collections::{BTreeMap, BTreeSet};

use super::selector::Written;
use crate::api::config::Config;
use crate::model::{Device, DeviceSelector, Name, Time, is_gpu};
use crate::translate::fields::{List, partial};

partial! {
    pub struct DeviceClass {
        metadata: Metadata,
        spec: Spec,
    }

    struct Metadata {
        creation_timestamp: Option<Time>,
    }

    struct Spec {
        selectors: List<Written>,
        extended_resource_name: Option<Name>,
    }
}

impl DeviceClass {
    pub(super) fn selectors(&self) -> Vec<DeviceSelector> {
        self.spec.selectors.iter().map(|it| it.0.clone()).collect()
    }

    /// The one driver whose devices it selects, if it says so in the usual words.
    fn driver(&self) -> Option<&str> {
        self.spec.selectors.iter().find_map(|selector| {
            let (_, rest) = selector.0.expression.split_once("device.driver")?;
            let quoted = rest.trim_start().strip_prefix("==")?.trim_start().strip_prefix(['"', '\''])?;
            quoted.split(['"', '\'']).next()
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Classes {
    pub all: BTreeMap<Name, DeviceClass>,
    /// The GPU resources that some ClusterQueue has quota for.
    pub covered: BTreeSet<Name>,
}

/// A class, as the configuration and the queues make it.
pub(super) struct Named<'a> {
    pub class: &'a DeviceClass,
    pub resource: Option<Name>,
    pub is_gpu: bool,
    /// The extended resource that it stands for.
    pub extended: Option<&'a Name>,
}

impl Classes {
    /// Returns whether that changed anything.
    pub fn set_covered<'a>(&mut self, resources: impl Iterator<Item = &'a str>) -> bool {
        let covered = resources.filter(|name| is_gpu(name)).map(Name::from).collect();
        std::mem::replace(&mut self.covered, covered) != self.covered
    }

    pub(super) fn named(&self, name: &str, config: &Config) -> Option<Named<'_>> {
        let class = self.all.get(name)?;
        let own = class.spec.extended_resource_name.as_ref();
        let mapped = config.device_class_mappings.get(name).map(|it| Name::from(it.resource.as_str()));
        let resource = mapped.or(own.cloned()).or_else(|| self.of_vendor(class.driver()?));
        let says_gpu = |name: &str| ["gpu.", "mig.", "tpu."].iter().any(|kind| name.starts_with(kind));
        let is_gpu = resource.iter().chain(own).any(|name| is_gpu(name))
            || class.driver().into_iter().chain([name]).any(says_gpu);
        let extended = own.filter(|resource| self.standing_for(resource).is_some_and(|it| **it == *name));
        Some(Named { class, resource, is_gpu, extended })
    }

    /// An API server drops `extendedResourceName` unless a feature gate is on. Quota for `VENDOR/gpu` is
    /// surely meant for the devices of the driver `VENDOR` or `gpu.VENDOR`.
    fn of_vendor(&self, driver: &str) -> Option<Name> {
        let mut vendors = [Some(driver), driver.strip_prefix("gpu.")].into_iter().flatten();
        vendors.find_map(|vendor| self.covered.get(&*format!("{vendor}/gpu"))).cloned()
    }

    /// The class whose devices meet requests for an extended resource: the newest that names it.
    pub(super) fn standing_for(&self, resource: &str) -> Option<&Name> {
        if let Some(class) = resource.strip_prefix("deviceclass.resource.kubernetes.io/") {
            return self.all.get_key_value(class).map(|(name, _)| name);
        }
        let naming =
            self.all.iter().rev().filter(|it| it.1.spec.extended_resource_name.as_deref() == Some(resource));
        naming.max_by_key(|(_, class)| class.metadata.creation_timestamp).map(|(name, _)| name)
    }
}

impl Named<'_> {
    pub fn has(&self, device: &Device) -> bool {
        self.class.spec.selectors.iter().all(|selector| (selector.0.test)(device) == Ok(true))
    }
}
