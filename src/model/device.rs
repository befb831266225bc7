//! Devices of dynamic resource allocation: those on nodes, those that pods ask for, and those that are taken.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Amount, Name, Node};

/// A driver, and the name of one of its pools.
pub type DevicePool = (Name, Name);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub pool: DevicePool,
    pub name: Name,
    /// These two are by `DOMAIN/NAME`.
    pub attributes: Vec<(Name, Attribute)>,
    pub capacity: Vec<(Name, Attribute)>,
    /// It shares hardware with others, so that taking one may rule out another.
    pub is_partition: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Attribute {
    Bool(bool),
    Int(i64),
    Text(Name),
    Version(Name),
    Quantity(Amount),
}

impl Device {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|entry| *entry.0 == *name).map(|entry| &entry.1)
    }
}

/// A device, with what the cluster's classes make of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeDevice {
    pub device: Arc<Device>,
    pub is_gpu: bool,
    /// The extended resources that it stands in for, on a node that has none of them.
    pub extended: Vec<Name>,
}

/// The error says why the test could not tell.
pub type DeviceTest = dyn Fn(&Device) -> Result<bool, String> + Send + Sync;

/// Two are the same if their expressions are.
#[derive(Clone)]
pub struct DeviceSelector {
    pub expression: Name,
    pub test: Arc<DeviceTest>,
}

impl PartialEq for DeviceSelector {
    fn eq(&self, other: &Self) -> bool {
        self.expression == other.expression
    }
}

impl Eq for DeviceSelector {}

impl Hash for DeviceSelector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.expression.hash(state);
    }
}

impl fmt::Debug for DeviceSelector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.expression.fmt(out)
    }
}

impl Device {
    /// Later selectors are not asked once one has said no.
    pub fn passes(&self, selectors: &[DeviceSelector]) -> Result<bool, String> {
        selectors.iter().map(|selector| (selector.test)(self)).find(|it| *it != Ok(true)).unwrap_or(Ok(true))
    }
}

/// All the devices that one pod asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceNeeds {
    pub requests: Vec<DeviceRequest>,
    pub constraints: Vec<MatchAttribute>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceRequest {
    /// What quota and messages call these devices.
    pub resource: Name,
    pub count: u32,
    /// Its class's, and then its own.
    pub selectors: Vec<DeviceSelector>,
    pub is_gpu: bool,
    /// It stands for a request of this extended resource, and so is void on a node that has that.
    pub extended: Option<Name>,
}

/// The devices of these requests, by position, all have one value of the attribute.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct MatchAttribute {
    pub attribute: Name,
    pub requests: Vec<usize>,
}

impl DeviceRequest {
    pub fn is_void_on(&self, node: Option<&Node>) -> bool {
        self.extended.as_ref().zip(node).is_some_and(|(name, node)| node.allocatable.get(name) > Amount::ZERO)
    }
}

impl DeviceNeeds {
    /// The GPUs that the pod's requests do not show.
    pub fn claimed_gpus(&self) -> Amount {
        let claimed = self.requests.iter().filter(|request| request.is_gpu && request.extended.is_none());
        claimed.map(|request| Amount::from_units(request.count.into())).sum()
    }
}

/// Anyone's ResourceClaim that has been allocated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceClaim {
    pub devices: Vec<(DevicePool, Name)>,
    /// The UID of the pod that it is reserved for, if that is its only consumer.
    pub pod: Option<Name>,
}
