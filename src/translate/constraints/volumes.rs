//! Where a pod can mount its volume claims: those that are bound, and those that get a volume with the pod.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;

use crate::model::{
    Amount, Awaited, Cause, HOSTNAME, LocalVolumes, Name, NodeTerm, PodIdentity, PodRule, PodSelector,
    PodTerm, Selector, Shape, Test, WHOLE_CLUSTER, claim_key, counted,
};
use crate::translate::environment::{Surroundings, unknown};
use crate::translate::fields::Word;
use crate::translate::matching;
use crate::translate::storage::{Claim, Storage, StorageClass, Volume};
use crate::translate::template::Spec;

const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// A volume with one of the first labels is for nodes with it or with the second.
const ZONE_LABELS: [(&str, &str); 4] = [
    ("topology.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ("topology.kubernetes.io/region", "topology.kubernetes.io/region"),
    ("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"),
];

/// The pods of one pod set.
pub struct Pods<'a> {
    pub count: u32,
    /// The fewest that it can start with.
    pub fewest: u32,
    /// Of those that were made before they were queued.
    pub names: &'a [&'a str],
}

/// How many ready-made volumes a gang's pod sets have asked for so far, by class and size.
pub type Wanted = BTreeMap<(Name, Amount), u32>;

struct Mounts<'a> {
    around: &'a Surroundings<'a>,
    storage: &'a Storage,
    pods: Pods<'a>,
    wanted: &'a mut Wanted,
    shape: &'a mut Shape,
    pod: &'a mut PodIdentity,
}

/// Adds what the pod's volumes ask for. The first that it must wait for is the error.
pub fn add(
    spec: &Spec,
    around: &Surroundings,
    (pods, wanted): (Pods, &mut Wanted),
    shape: &mut Shape,
    pod: &mut PodIdentity,
) -> Result<(), Awaited> {
    let mut mounts = Mounts { around, storage: &around.environment.storage, pods, wanted, shape, pod };
    let each = spec.volumes.iter().map(|volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(source), _) => mounts.shared(&source.claim_name.0),
        (_, Some(source)) => mounts.own(&volume.name, &source.volume_claim_template),
        _ => Ok(()),
    });
    Vec::from_iter(each).into_iter().collect()
}

fn never(message: String) -> Awaited {
    Awaited {
        cause: Cause::Never,
        message,
        advice: "create it, or correct its name. The job then starts by itself.",
    }
}

fn pending(message: String) -> Awaited {
    Awaited { cause: Cause::Volume, message, advice: "`kubectl describe pvc` says what the claim waits for." }
}

impl<'a> Mounts<'a> {
    /// A claim that every pod mounts.
    fn shared(&mut self, name: &Name) -> Result<(), Awaited> {
        if self.pod.claims.contains(name) {
            return Ok(());
        }
        self.pod.claims.push(name.clone());
        let stored = self.storage.claims.get(&(self.around.namespace.into(), name.clone()));
        let made = || Claim::deserialize((self.around.component)("PersistentVolumeClaim", name)?).ok();
        let claim = match stored.filter(|claim| claim.metadata.deletion_timestamp.is_none()) {
            Some(claim) => Cow::Borrowed(claim),
            None => Cow::Owned(made().ok_or_else(|| {
                let state = if stored.is_some() { "is being deleted" } else { "does not exist" };
                never(format!(
                    "its PersistentVolumeClaim {name:?} {state} in namespace {}",
                    self.around.namespace
                ))
            })?),
        };
        let unbound = || pending(format!("its PersistentVolumeClaim {name:?} is not bound yet"));
        let is_stored = matches!(claim, Cow::Borrowed(_));
        let volume = match &*claim.spec.volume_name {
            "" if is_stored => None,
            "" => self.reserved().find(|(claim, _)| *claim == name).map(|(_, volume)| volume),
            named => Some(self.storage.volumes.get(named).ok_or_else(unbound)?),
        };
        if let Some(volume) = volume {
            self.shape.affinity.extend(reach(volume));
            self.share(
                name,
                &claim,
                &volume.spec.access_modes,
                volume.spec.csi.as_ref().map(|it| &it.driver.0),
                vec![],
            );
            return Ok(());
        }
        let class = self.class_of(&claim, !is_stored)?;
        if is_stored && !class.is_some_and(|(_, class)| waits_for_a_pod(class)) {
            return Err(unbound());
        }
        let (mut driver, mut together) = (None, Vec::new());
        if let Some((class_name, class)) = class {
            let ready = self.find_supply(&claim, class_name, class)?;
            driver = self.driver(class, &ready);
            together = self.domain_keys(class, &ready);
        }
        let chosen = claim.metadata.annotations.selected_node.clone().if_set();
        let on = |node: Name| {
            vec![NodeTerm { name: vec![Test::In(vec![node.to_string()])], ..NodeTerm::default() }]
        };
        self.shape.volumes.supply.extend(chosen.map(on));
        self.share(name, &claim, &claim.spec.access_modes, driver, together);
        Ok(())
    }

    /// Says who may mount a claim at once. Its pods must share a domain of the keys `together`.
    fn share(
        &mut self,
        name: &Name,
        claim: &Claim,
        modes: &[Word],
        driver: Option<&Name>,
        together: Vec<String>,
    ) {
        let is_attached = driver.is_some_and(|driver| {
            self.storage.drivers.get(driver).is_none_or(|it| it.spec.attach_required != Some(false))
        });
        let is_for_one_node = is_attached && !modes.iter().any(|mode| mode.ends_with("Many"));
        let rule = match claim.spec.access_modes.iter().any(|mode| &**mode == "ReadWriteOncePod") {
            true => Some(PodRule::Apart(WHOLE_CLUSTER.into())),
            false if is_for_one_node => Some(PodRule::Near(vec![HOSTNAME.into()])),
            false => (!together.is_empty()).then_some(PodRule::Near(together)),
        };
        let namespaces = vec![self.pod.namespace.clone()];
        let pods = vec![PodSelector { claim: Some(name.clone()), namespaces, ..PodSelector::default() }];
        self.pod.terms.extend(rule.map(|rule| PodTerm { pods, rule }));
        let limited = driver.filter(|driver| self.is_limited(driver));
        self.shape
            .volumes
            .shared
            .extend(limited.map(|it| (claim_key(self.around.namespace, name), it.clone())));
    }

    /// A claim that is made for each pod.
    fn own(&mut self, volume: &str, template: &Claim) -> Result<(), Awaited> {
        let class = self.class_of(template, true);
        let is_bound_at_once = !matches!(class, Ok(Some((_, class))) if waits_for_a_pod(class));
        let earlier = match &template.metadata.generate_name {
            Some(prefix) => self.of_stateful_set(prefix),
            None if is_bound_at_once => self.of_waiting_pods(volume),
            None => Vec::new(),
        };
        let have = u32::try_from(earlier.len()).unwrap_or(u32::MAX);
        self.keep_to(&earlier, have >= self.pods.count);
        if let Some(first) = earlier.first().filter(|_| have >= self.pods.count) {
            let driver = first.spec.csi.as_ref().map(|it| &it.driver.0);
            self.shape.volumes.own.extend(driver.filter(|it| self.is_limited(it)).cloned());
            return Ok(());
        }
        let Some((class_name, class)) = class? else { return Ok(()) };
        let ready = self.find_supply(template, class_name, class)?;
        self.shape.volumes.own.extend(self.driver(class, &ready).filter(|it| self.is_limited(it)).cloned());
        if *class.provisioner != *NO_PROVISIONER {
            return Ok(());
        }
        let hosts: Option<Vec<_>> = ready.iter().map(|volume| host_of(volume)).collect();
        if let Some(hosts) = hosts.filter(|_| have == 0) {
            let mut available = BTreeMap::new();
            hosts.into_iter().for_each(|host| *available.entry(host).or_default() += 1);
            self.shape.volumes.local.push(LocalVolumes { class: class_name.clone(), available });
        }
        let wanted = self.wanted.entry((class_name.clone(), template.size())).or_default();
        *wanted = wanted.saturating_add(self.pods.fewest.saturating_sub(have));
        // Pods that wait at their gate may have taken volumes that are bound at once.
        if !is_bound_at_once && ready.len() < *wanted as usize {
            let (ready, size) = (counted(ready.len(), "volume"), template.size().canonical("storage"));
            let message =
                format!("StorageClass {class_name:?} has {ready} of {size}, and its pods need {wanted}");
            return Err(pending(message));
        }
        Ok(())
    }

    /// The volumes that an admin has set aside for claims of the namespace, each with its claim's name.
    fn reserved(&self) -> impl Iterator<Item = (&'a Name, &'a Volume)> + use<'a> {
        let (namespace, volumes) = (self.around.namespace, self.storage.volumes.values());
        volumes.filter(|volume| &*volume.status.phase == "Available").filter_map(move |volume| {
            let claim = volume.spec.claim_ref.as_ref().filter(|claim| *claim.namespace == *namespace)?;
            Some((&claim.name, volume))
        })
    }

    /// The volumes that a StatefulSet's pods have already, since its claims outlast them.
    fn of_stateful_set(&self, prefix: &Name) -> Vec<&'a Volume> {
        let (storage, namespace) = (self.storage, Name::from(self.around.namespace));
        let near = storage.claims.range((namespace.clone(), prefix.clone())..);
        let near = near.take_while(|((of, name), _)| *of == namespace && name.starts_with(&**prefix));
        let bound =
            near.filter_map(|((_, name), it)| Some((name, storage.volumes.get(&*it.spec.volume_name)?)));
        let ordinal = |name: &Name| name.strip_prefix(&**prefix)?.parse::<u32>().ok();
        let own = self.reserved().chain(bound).filter_map(|(name, volume)| Some((ordinal(name)?, volume)));
        BTreeMap::from_iter(own).into_values().collect()
    }

    /// The ephemeral volumes of this name that pods have been given while they wait.
    fn of_waiting_pods(&self, volume: &str) -> Vec<&'a Volume> {
        let (storage, namespace) = (self.storage, self.around.namespace);
        let claim = |pod: &&str| storage.claims.get(&(namespace.into(), format!("{pod}-{volume}").into()));
        let claims = self.pods.names.iter().filter_map(claim);
        claims.filter_map(|claim| storage.volumes.get(&*claim.spec.volume_name)).collect()
    }

    /// Pods that are tied to the same nodes are placed there. A placement cannot tie each to others.
    fn keep_to(&mut self, earlier: &[&Volume], is_of_every_pod: bool) {
        let mut reaches: Vec<_> = earlier.iter().map(|volume| reach(volume)).collect();
        reaches.dedup();
        match &reaches[..] {
            all if all.iter().all(Vec::is_empty) => {}
            [shared] if is_of_every_pod => self.shape.volumes.supply.extend(shared.iter().cloned()),
            _ => self.shape.unmodelled = Some("its pods keep volumes that are in different places".into()),
        }
    }

    /// A claim that is not `stored` yet gets the default class.
    fn class_of(&self, claim: &Claim, is_new: bool) -> Result<Option<(&'a Name, &'a StorageClass)>, Awaited> {
        let (storage, named) = (self.storage, claim.metadata.annotations.class.as_ref());
        let name =
            named.or(claim.spec.storage_class_name.as_ref()).or(storage.default_class().filter(|_| is_new));
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
        // Volumes can name a class that has no object, and are then bound at once.
        let is_plain_name =
            || storage.volumes.values().any(|volume| *volume.spec.storage_class_name == **name);
        match storage.classes.get_key_value(name) {
            None if !is_plain_name() => Err(never(unknown("StorageClass", name, &storage.classes))),
            found => Ok(found),
        }
    }

    /// Keeps the pods to the nodes on which a claim can get a volume. Returns those that are ready for it.
    fn find_supply(
        &mut self,
        claim: &Claim,
        name: &Name,
        class: &StorageClass,
    ) -> Result<Vec<&'a Volume>, Awaited> {
        let size = claim.size();
        let ready: Vec<_> = self.storage.volumes.values().filter(|it| suits(it, claim, name, size)).collect();
        let anywhere = || vec![NodeTerm::default()];
        let mut terms: Vec<_> = ready.iter().flat_map(|it| affinity(it).unwrap_or_else(anywhere)).collect();
        if *class.provisioner != *NO_PROVISIONER {
            let allowed = allowed_topologies(class);
            if ready.is_empty() {
                self.shape.affinity.extend(allowed.clone());
            }
            let has_room = self.with_capacity(name, class, size).unwrap_or_else(anywhere);
            for allowed in allowed.unwrap_or_else(anywhere) {
                let both = |room: &NodeTerm| Selector([&allowed.labels.0[..], &room.labels.0].concat());
                terms.extend(has_room.iter().map(|room| NodeTerm { labels: both(room), name: Vec::new() }));
            }
        }
        terms.sort_unstable();
        terms.dedup();
        if terms.is_empty() {
            let size = size.canonical("storage");
            return Err(pending(format!("StorageClass {name:?} has no volume of {size} to give")));
        }
        self.shape.volumes.supply.extend((!terms.contains(&NodeTerm::default())).then_some(terms));
        Ok(ready)
    }

    /// The nodes for which the driver reports room for a volume. `None` if it does not report.
    fn with_capacity(&self, name: &Name, class: &StorageClass, size: Amount) -> Option<Vec<NodeTerm>> {
        self.storage
            .drivers
            .get(&class.provisioner)
            .filter(|it| *it.spec.storage_capacity && waits_for_a_pod(class))?;
        let all = self.storage.capacities.values();
        let roomy = all.filter(|it| *it.storage_class_name == **name && it.largest_volume() >= Some(size));
        let labels = roomy.filter_map(|it| matching::selector(it.node_topology.as_ref()?).ok());
        Some(labels.map(|labels| NodeTerm { labels, name: Vec::new() }).collect())
    }

    fn driver(&self, class: &'a StorageClass, ready: &[&'a Volume]) -> Option<&'a Name> {
        match class.provisioner.starts_with("kubernetes.io/") {
            true => ready.iter().find_map(|volume| Some(&volume.spec.csi.as_ref()?.driver.0)),
            false => Some(&class.provisioner).filter(|it| {
                self.storage.drivers.contains_key(*it) || self.storage.on_nodes.contains_key(*it)
            }),
        }
    }

    fn is_limited(&self, driver: &Name) -> bool {
        self.storage.on_nodes.get(driver).is_some_and(|driver| driver.has_attach_limit)
    }

    /// The node labels that will say where a volume of the class is, once its first pod has a node.
    fn domain_keys(&self, class: &StorageClass, ready: &[&Volume]) -> Vec<String> {
        let terms =
            ready.iter().filter_map(|volume| affinity(volume)).chain(allowed_topologies(class)).flatten();
        let of_driver =
            self.storage.on_nodes.get(&class.provisioner).into_iter().flat_map(|it| &it.topology_keys);
        let mut keys: Vec<_> =
            terms.flat_map(|it| it.labels.0).map(|test| test.0).chain(of_driver.cloned()).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

fn waits_for_a_pod(class: &StorageClass) -> bool {
    &*class.volume_binding_mode == "WaitForFirstConsumer"
}

fn allowed_topologies(class: &StorageClass) -> Option<Vec<NodeTerm>> {
    let terms = class.allowed_topologies.iter().map(|term| {
        let tests = term.match_label_expressions.iter().flatten();
        let labels = Selector(tests.map(|it| (it.key.clone(), Test::In(it.values.clone()))).collect());
        NodeTerm { labels, name: Vec::new() }
    });
    Some(Vec::from_iter(terms)).filter(|terms| !terms.is_empty())
}

/// Whether kube-scheduler would bind the claim to a volume that exists.
fn suits(Volume { metadata, spec, status }: &Volume, claim: &Claim, class: &str, size: Amount) -> bool {
    let is_block = |mode: &Option<Word>| mode.as_deref() == Some("Block");
    let selects = |selector| matching::selector(selector).is_ok_and(|it| it.matches(&metadata.labels));
    (&*status.phase, &*spec.storage_class_name) == ("Available", class)
        && spec.claim_ref.is_none()
        && metadata.deletion_timestamp.is_none()
        && spec.capacity.get("storage") >= Some(size)
        && is_block(&spec.volume_mode) == is_block(&claim.spec.volume_mode)
        && claim.spec.access_modes.iter().all(|mode| spec.access_modes.contains(mode))
        && claim.spec.selector.as_ref().is_none_or(selects)
}

fn affinity(volume: &Volume) -> Option<Vec<NodeTerm>> {
    Some(matching::node_terms(volume.spec.node_affinity.as_ref()?.required.as_ref()?).unwrap_or_default())
}

/// The one node that a local volume is on.
fn host_of(volume: &Volume) -> Option<String> {
    let [term] = &affinity(volume)?[..] else { return None };
    term.labels.0.iter().find_map(|(key, test)| match test {
        Test::In(hosts) if key == HOSTNAME && hosts.len() == 1 => Some(hosts[0].clone()),
        _ => None,
    })
}

/// The nodes that can mount a volume: those that match one term of every list.
fn reach(volume: &Volume) -> Vec<Vec<NodeTerm>> {
    let term = |tests: Vec<(String, Test)>| NodeTerm { labels: Selector(tests), name: Vec::new() };
    let in_zones = ZONE_LABELS.iter().filter_map(|&(own, newer)| {
        let zones = Test::In(volume.metadata.labels.get(own)?.split("__").map(String::from).collect());
        let in_no_zone = ZONE_LABELS.iter().map(|labels| (labels.0.into(), Test::DoesNotExist)).collect();
        let by_newer = vec![(own.into(), Test::DoesNotExist), (newer.into(), zones.clone())];
        Some(vec![term(vec![(own.into(), zones)]), term(by_newer), term(in_no_zone)])
    });
    affinity(volume).into_iter().chain(in_zones).collect()
}

#[cfg(test)]
mod tests;
