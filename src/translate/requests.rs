//! What a pod takes from its node, by kube-scheduler's formula. Templates and real pods share it.

use super::fields::{List, OrEmpty, Quantities, Word, partial};
use crate::model::{Amount, HostPort, Protocol, Resources};

partial! {
    pub struct Container {
        pub name: Word,
        pub resources: OrEmpty<Requirements>,
        pub restart_policy: Word,
        ports: List<Port>,
        pub volume_mounts: List<Mount>,
        pub volume_devices: List<Mount>,
    }

    pub struct Mount {
        pub name: Word,
        pub read_only: OrEmpty<bool>,
    }

    pub struct Requirements {
        pub requests: Quantities,
        pub limits: Quantities,
    }

    struct Port {
        container_port: OrEmpty<u16>,
        host_port: OrEmpty<u16>,
        protocol: Word,
    }
}

impl Container {
    /// Meaningful for an init container only.
    pub fn is_sidecar(&self) -> bool {
        &*self.restart_policy == "Always"
    }
}

/// The most that the containers need at any one time, where `need` is what each needs.
pub fn peak(
    containers: &[Container],
    init: &[Container],
    need: impl Fn(&Container) -> Resources,
) -> Resources {
    let (mut running, mut most) = (Resources::default(), Resources::default());
    for container in init {
        let mut together = need(container);
        together.add(&running);
        most.raise_to(&together);
        if container.is_sidecar() {
            running = together;
        }
    }
    for container in containers {
        running.add(&need(container));
    }
    running.raise_to(&most);
    running
}

/// Pod-level amounts stand in for the containers', for the resources that allow it.
pub fn with_pod_level(mut containers: Resources, pod_level: &Quantities) -> Resources {
    for (resource, amount) in pod_level.iter() {
        if matches!(&**resource, "cpu" | "memory") || resource.starts_with("hugepages-") {
            containers.set(resource, amount);
        }
    }
    containers
}

/// The whole pod's requests, from the `peak` of its containers.
pub fn of_pod(containers: Resources, pod_level: &Quantities, overhead: &Quantities) -> Resources {
    let mut requests = with_pod_level(containers, pod_level);
    requests.add(&overhead.resources());
    rounded(requests)
}

/// Only cpu is counted in thousandths.
pub fn rounded(requests: Resources) -> Resources {
    let is_whole = |resource: &str, amount: Amount| resource == "cpu" || amount.millis() % 1000 == 0;
    if requests.iter().all(|(resource, amount)| is_whole(resource, amount)) {
        return requests;
    }
    let up = |amount: Amount| amount + Amount::from_millis(1000 - amount.millis() % 1000);
    requests
        .iter()
        .map(|(name, amount)| (name.clone(), if is_whole(name, amount) { amount } else { up(amount) }))
        .collect()
}

/// The host ports that the pod keeps while it runs, sorted.
pub fn host_ports(containers: &[Container], init: &[Container], host_network: bool) -> Vec<HostPort> {
    let lasting = containers.iter().chain(init.iter().filter(|container| container.is_sidecar()));
    let mut ports: Vec<_> = lasting
        .flat_map(|container| container.ports.iter())
        .map(|port| HostPort {
            number: if host_network { *port.container_port } else { *port.host_port },
            protocol: match &*port.protocol {
                "UDP" => Protocol::Udp,
                "SCTP" => Protocol::Sctp,
                _ => Protocol::Tcp,
            },
        })
        .filter(|port| port.number != 0)
        .collect();
    ports.sort_unstable();
    ports.dedup();
    ports
}
