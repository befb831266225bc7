//! Nodes, and the pods that take room on them.

use std::sync::Arc;

use super::{Labels, Name, Pod, PodIdentity, Resources, Taint, Window, WorkloadId};

pub const HOSTNAME: &str = "kubernetes.io/hostname";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: Name,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Includes `pods`.
    pub allocatable: Resources,
    /// Ready, not cordoned and not set aside. A closed node keeps its pods and takes no new ones.
    pub open: bool,
    /// Until it is taken away, the node takes only pods whose shape `ends_before` it.
    pub maintenance: Option<Window>,
}

/// A host port. Addresses are not told apart, which errs on the side of a clash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPort {
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

/// Anyone's unfinished pod that is bound or nominated to a node, terminating or not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Occupant {
    pub uid: Name,
    pub node: Name,
    /// Without `pods`: every occupant takes one.
    pub requests: Resources,
    pub host_ports: Vec<HostPort>,
    /// The workload and pod set whose slot on this node the pod fills, if they have one there.
    pub member_of: Option<(WorkloadId, Name)>,
    pub identity: Option<Arc<PodIdentity>>,
    /// The negative priority of a pod that only keeps its node warm. kube-scheduler evicts it for a higher one.
    pub spare: Option<i32>,
}

impl Occupant {
    pub fn of(pod: &Pod, node: Name, member_of: Option<(WorkloadId, Name)>) -> Self {
        let Pod { uid, requests, host_ports, .. } = pod;
        // kube-scheduler evicts no pod for its devices.
        let is_spare = pod.priority < 0 && pod.workload.is_none() && !pod.has_device_claims;
        Self {
            spare: is_spare.then_some(pod.priority),
            uid: uid.clone(),
            node,
            requests: requests.clone(),
            host_ports: host_ports.clone(),
            member_of,
            identity: Some(pod.identity.clone()),
        }
    }
}
