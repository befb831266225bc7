//! Amounts by resource name.

use super::{Amount, Name};

/// The resource that counts pods, on nodes and in quota.
pub const PODS: &str = "pods";
/// The resource that counts a node's GPUs that are devices of any class. No quota names it.
pub const DEVICE_GPUS: &str = "resource.k8s.io/gpu";

/// Sorted by name, with no zero entries, so that equal requests compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resources(Vec<(Name, Amount)>);

impl Resources {
    pub fn get(&self, resource: &str) -> Amount {
        self.position(resource).map_or(Amount::ZERO, |at| self.0[at].1)
    }

    pub fn set(&mut self, resource: &Name, amount: Amount) {
        match (self.position(resource), amount == Amount::ZERO) {
            (Ok(at), true) => drop(self.0.remove(at)),
            (Ok(at), false) => self.0[at].1 = amount,
            (Err(at), false) => self.0.insert(at, (resource.clone(), amount)),
            (Err(_), true) => {}
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, Amount)> {
        self.0.iter().map(|(name, amount)| (name, *amount))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name) + amount);
        }
    }

    /// Keeps the larger amount of each resource.
    pub fn raise_to(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).max(amount));
        }
    }

    pub fn times(&self, count: u32) -> Self {
        self.iter().map(|(name, amount)| (name.clone(), amount * count)).collect()
    }

    /// All accelerators together.
    pub fn gpus(&self) -> Amount {
        self.iter().filter(|(name, _)| is_gpu(name)).map(|(_, amount)| amount).sum()
    }

    fn position(&self, resource: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(name, _)| (**name).cmp(resource))
    }
}

/// Repeated names add up.
impl<N: Into<Name>> FromIterator<(N, Amount)> for Resources {
    fn from_iter<I: IntoIterator<Item = (N, Amount)>>(entries: I) -> Self {
        let mut all = Self::default();
        for (name, amount) in entries {
            let name = name.into();
            all.set(&name, all.get(&name) + amount);
        }
        all
    }
}

/// Whether packing, metrics and reports count this resource as GPUs.
pub fn is_gpu(resource: &str) -> bool {
    resource.ends_with("/gpu")
        || resource.starts_with("nvidia.com/mig-")
        || matches!(
            resource,
            "gpu.intel.com/i915" | "gpu.intel.com/xe" | "habana.ai/gaudi" | "google.com/tpu"
        )
}
