//! Claims, volumes, their classes and their drivers, reduced to what decides where a pod can mount them.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{TopologySelectorTerm, VolumeNodeAffinity};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::fields::{List, OrEmpty, Quantities, Word, partial};
use crate::api::{Quantity, quantity};
use crate::model::{Amount, Labels, Name, Time};

#[derive(Clone, Debug, Default)]
pub struct Storage {
    pub claims: BTreeMap<(Name, Name), Claim>,
    pub volumes: BTreeMap<Name, Volume>,
    pub classes: BTreeMap<Name, StorageClass>,
    pub drivers: BTreeMap<Name, CsiDriver>,
    pub capacities: BTreeMap<(Name, Name), StorageCapacity>,
    /// What any node has said of each driver. A node that goes takes nothing back.
    pub on_nodes: BTreeMap<Name, DriverOnNodes>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DriverOnNodes {
    pub topology_keys: BTreeSet<String>,
    pub has_attach_limit: bool,
}

partial! {
    /// A PersistentVolumeClaim, or the template of one.
    pub struct Claim {
        pub(super) metadata: OrEmpty<ClaimMetadata>,
        pub(super) spec: OrEmpty<ClaimSpec>,
    }

    pub(super) struct ClaimMetadata {
        pub generate_name: Option<Name>,
        pub deletion_timestamp: Option<Time>,
        pub annotations: OrEmpty<ClaimAnnotations>,
    }

    pub(super) struct ClaimAnnotations {
        #[serde(rename = "volume.kubernetes.io/selected-node")]
        pub selected_node: Word,
        #[serde(rename = "volume.beta.kubernetes.io/storage-class")]
        pub class: Option<Name>,
    }

    pub(super) struct ClaimSpec {
        pub volume_name: Word,
        pub storage_class_name: Option<Name>,
        pub access_modes: List<Word>,
        pub volume_mode: Option<Word>,
        pub selector: Option<LabelSelector>,
        pub resources: OrEmpty<ClaimResources>,
    }

    pub(super) struct ClaimResources {
        pub requests: Quantities,
    }

    /// A PersistentVolume.
    pub struct Volume {
        pub(super) metadata: VolumeMetadata,
        pub(super) spec: VolumeSpec,
        pub(super) status: VolumeStatus,
    }

    pub(super) struct VolumeMetadata {
        pub labels: OrEmpty<Labels>,
        pub deletion_timestamp: Option<Time>,
    }

    pub(super) struct VolumeSpec {
        pub node_affinity: Option<VolumeNodeAffinity>,
        pub csi: Option<CsiSource>,
        pub claim_ref: Option<ClaimRef>,
        pub storage_class_name: Word,
        pub access_modes: List<Word>,
        pub volume_mode: Option<Word>,
        pub capacity: Quantities,
    }

    pub(super) struct CsiSource {
        pub driver: Word,
    }

    pub(super) struct ClaimRef {
        pub namespace: Word,
        pub name: Name,
    }

    pub(super) struct VolumeStatus {
        pub phase: Word,
    }

    pub struct StorageClass {
        metadata: ClassMetadata,
        pub(super) provisioner: Name,
        pub(super) volume_binding_mode: Word,
        pub(super) allowed_topologies: List<TopologySelectorTerm>,
    }

    struct ClassMetadata {
        creation_timestamp: Option<Time>,
        annotations: OrEmpty<ClassAnnotations>,
    }

    struct ClassAnnotations {
        #[serde(rename = "storageclass.kubernetes.io/is-default-class")]
        is_default: Word,
    }

    pub struct CsiDriver {
        pub(super) spec: CsiDriverSpec,
    }

    pub(super) struct CsiDriverSpec {
        pub attach_required: Option<bool>,
        pub storage_capacity: OrEmpty<bool>,
    }

    /// A CSIStorageCapacity.
    pub struct StorageCapacity {
        pub(super) storage_class_name: Word,
        pub(super) node_topology: Option<LabelSelector>,
        capacity: Option<Quantity>,
        maximum_volume_size: Option<Quantity>,
    }

    pub struct CsiNode {
        spec: CsiNodeSpec,
    }

    struct CsiNodeSpec {
        drivers: List<NodeDriver>,
    }

    struct NodeDriver {
        name: Word,
        topology_keys: List<String>,
        allocatable: OrEmpty<Allocatable>,
    }

    struct Allocatable {
        count: Option<u32>,
    }
}

impl Storage {
    /// The newest of those that say they are.
    pub(super) fn default_class(&self) -> Option<&Name> {
        let all = self.classes.iter().rev().filter(|it| &*it.1.metadata.annotations.is_default == "true");
        all.max_by_key(|(_, class)| class.metadata.creation_timestamp).map(|(name, _)| name)
    }

    /// The CSI driver of the volume that a claim is bound to.
    pub fn driver_of(&self, claim: &(Name, Name)) -> Option<Name> {
        let volume = self.volumes.get(&*self.claims.get(claim)?.spec.volume_name)?;
        Some(volume.spec.csi.as_ref()?.driver.0.clone())
    }

    /// Returns whether it told anything new of a driver.
    pub fn learn(&mut self, node: &CsiNode) -> bool {
        let mut is_news = false;
        for driver in node.spec.drivers.iter() {
            let known = self.on_nodes.entry(driver.name.0.clone()).or_default();
            let before = known.clone();
            known.topology_keys.extend(driver.topology_keys.iter().cloned());
            known.has_attach_limit |= driver.allocatable.count.is_some();
            is_news |= *known != before;
        }
        is_news
    }
}

impl Claim {
    pub(super) fn size(&self) -> Amount {
        self.spec.resources.requests.get("storage").unwrap_or_default()
    }

    /// What a ResourceQuota counts of a claim that is made from this template.
    pub(super) fn counted(&self, storage: &Storage) -> Vec<(Name, Amount)> {
        let named = self.metadata.annotations.class.as_ref().or(self.spec.storage_class_name.as_ref());
        let one = Amount::from_units(1);
        let mut counted = vec![("count/persistentvolumeclaims".into(), one)];
        for (key, amount) in [("persistentvolumeclaims", one), ("requests.storage", self.size())] {
            let of_class = |class: &Name| format!("{class}.storageclass.storage.k8s.io/{key}").into();
            let keys = named.or(storage.default_class()).map(of_class).into_iter().chain([Name::from(key)]);
            counted.extend(keys.map(|key| (key, amount)));
        }
        counted
    }
}

impl Volume {
    /// The namespace and name of the claim that it is kept for.
    pub fn claim(&self) -> Option<(Name, Name)> {
        self.spec.claim_ref.as_ref().map(|claim| (claim.namespace.0.clone(), claim.name.clone()))
    }
}

impl StorageCapacity {
    pub(super) fn largest_volume(&self) -> Option<Amount> {
        quantity::parse(&self.maximum_volume_size.as_ref().or(self.capacity.as_ref())?.0).ok()
    }
}

impl CsiNode {
    pub fn attach_limits(&self) -> Vec<(Name, u32)> {
        self.spec.drivers.iter().filter_map(|it| Some((it.name.0.clone(), it.allocatable.count?))).collect()
    }
}
