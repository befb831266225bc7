//! The pods that show a gang's demand to an autoscaler.
//!
//! Autoscalers act only on pods that kube-scheduler finds unschedulable. A placeholder is built up from what
//! decides where its pod may run, and not cut down from the pod, so nothing else of the job can reach it: no
//! image, command, variable, volume or service account, and no label that a Service or a controller selects.

mod neighbours;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::eviction;
use crate::api::kueue::Workload;
use crate::api::names;
use crate::api::write::{Kind, Write};
use crate::jobs::{PREFERRED, REQUIRED, Start, items, list, owner_reference};
use crate::model::{Amount, HOSTNAME, Labels, Name, NodeTerm, Pod, PodSet, Shape, Test, Toleration};
use crate::translate::{quantity, real_pods};

const PRIORITY_CLASS: &str = "muster-placeholder";
/// A label: which reservation of which Workload it stands for.
const GANG: &str = "muster.dev/placeholder";
/// A label: the pod set that it stands for.
const POD_SET: &str = "muster.dev/placeholder-pod-set";
/// A label: the placeholders that must share a domain.
const DOMAIN: &str = "muster.dev/placeholder-domain";
/// Each list of node terms multiplies their number.
const MOST_TERMS: usize = 64;
/// For one pod set. Each is a process on the node.
const MOST_CONTAINERS: usize = 32;

/// The Workload that a pod is a placeholder of.
pub fn owner(pod: &Pod) -> Option<&str> {
    let owner = pod.owner.as_ref().filter(|_| pod.name.starts_with(names::PLACEHOLDER_PREFIX))?;
    (*owner.kind == *"Workload").then_some(&owner.name)
}

pub fn stands_for(placeholder: &Pod, pod_set: &str) -> bool {
    placeholder.identity.label(POD_SET).is_some_and(|name| **name == *pod_set)
}

/// The write that makes their PriorityClass, unless it `exists`. Without it they would preempt running pods.
pub fn priority_class(exists: impl FnOnce(&str) -> bool) -> Option<Write> {
    let class = json!({
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": PRIORITY_CLASS},
        "value": 0,
        "preemptionPolicy": "Never",
        "description": "For the pods with which muster asks an autoscaler for nodes.",
    });
    (!exists(PRIORITY_CLASS)).then(|| Write::apply("", class))
}

/// Some pods of one pod set: its position in the Workload, and how many.
type Pods = (usize, u32);

pub struct Placeholder {
    /// The same for every leader, so that none is made twice.
    pub name: String,
    /// Of the first pod that it stands for.
    rank: u32,
    /// One pod, or all those that must share a node. Apart, the first would take any gap, and no new node
    /// could then help the others.
    pods: Vec<Pods>,
}

/// The placeholders of one reservation of quota.
pub struct Gang<'a> {
    workload: &'a Workload,
    sets: &'a [PodSet],
    token: String,
    /// The pod sets that ask for nodes. Those that share a node are listed together, and go by the first one's name.
    shown: Vec<Vec<Pods>>,
}

impl<'a> Gang<'a> {
    /// `sets` are all the Workload's pod sets, and `asking` has those that ask for nodes.
    pub fn new(workload: &'a Workload, sets: &'a [PodSet], asking: &[(Name, u32)]) -> Self {
        let uid = workload.metadata.uid.as_deref().unwrap_or_default();
        let digest = Sha256::digest(format!("{uid} {}", eviction::count(workload)));
        let mut shown = Vec::<Vec<Pods>>::new();
        for (name, pods) in asking.iter().filter(|(_, pods)| *pods > 0) {
            let Some(at) = sets.iter().position(|set| set.name == *name) else { continue };
            let is_with = |other: &Pods| neighbours::share_a_node(&sets[at], &sets[other.0]);
            match shown.iter_mut().find(|together| together.iter().any(is_with)) {
                Some(together) => together.push((at, *pods)),
                None => shown.push(vec![(at, *pods)]),
            }
        }
        let token = digest[..5].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { workload, sets, token, shown }
    }

    pub fn placeholders(&self) -> Vec<Placeholder> {
        let mut all = Vec::new();
        for together in &self.shown {
            let (at, count) = together[0];
            let set = &self.sets[at];
            let placeholder = |rank, pods| {
                let name = format!("{}{}-{}-{rank}", names::PLACEHOLDER_PREFIX, self.token, set.name);
                Placeholder { name, rank, pods }
            };
            if together.len() > 1 || neighbours::share_a_node(set, set) {
                all.push(placeholder(0, together.clone()));
                continue;
            }
            let slice = set.shape.topology.slices.iter().find(|(level, _)| level == HOSTNAME);
            let size = slice.map_or(1, |slice| slice.1.max(1));
            let ranks = (0..count).step_by(size as usize);
            all.extend(ranks.map(|rank| placeholder(rank, vec![(at, size.min(count - rank))])));
        }
        all
    }

    /// `starts` has what admission will add to the real pods.
    pub fn pod(&self, placeholder: &Placeholder, starts: &[Start], image: &str) -> Value {
        let first = placeholder.pods[0].0;
        let set = &self.sets[first];
        let added = starts.get(first).into_iter().flat_map(|start| &start.info.tolerations);
        let tolerations = set.shape.tolerations.iter().map(toleration).chain(added.map(|it| json!(it)));
        let mut annotations = Labels::from(names::KEEP_NODE.map(|(key, value)| (key.into(), value.into())));
        annotations.insert("linkerd.io/inject".into(), "disabled".into());
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": placeholder.name,
                "labels": {GANG: self.token, POD_SET: &*set.name, "sidecar.istio.io/inject": "false"},
                "annotations": annotations,
                "ownerReferences": [owned_by(self.workload)],
            },
            "spec": {
                "tolerations": tolerations.collect::<Value>(),
                "priorityClassName": PRIORITY_CLASS,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 0,
                "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
            },
        });
        let (real, mut selector, mut affinity) = (real_pods::of(self.workload), Labels::new(), Vec::new());
        for &(at, count) in &placeholder.pods {
            let shape = &self.sets[at].shape;
            selector.extend(shape.node_selector.clone());
            selector.extend(starts.get(at).into_iter().flat_map(|start| start.info.node_selector.clone()));
            affinity.extend(shape.affinity.iter().cloned());
            let template = real.spec.pod_sets.get(at).map(|set| set.template.value()).unwrap_or_default();
            add_containers(&mut pod, &template["spec"], shape, count, image);
            claim_devices(&mut pod, &template["spec"], count);
        }
        pod["spec"]["nodeSelector"] = json!(selector);
        affinity.dedup();
        if !affinity.is_empty() {
            *list(&mut pod, &["spec", "affinity", "nodeAffinity", REQUIRED], "nodeSelectorTerms") =
                node_terms(&affinity);
        }
        // Karpenter chooses among its kinds of machine by these.
        for (weight, term) in &set.shape.preferences {
            list(&mut pod, &["spec", "affinity", "nodeAffinity"], PREFERRED)
                .push(json!({"weight": weight, "preference": node_term(term)}));
        }
        self.relate(&mut pod, set);
        self.gather(&mut pod, set, placeholder.rank);
        pod
    }
}

/// A claim that pods share is left out: it would be tied to the node of the first placeholder.
fn claim_devices(pod: &mut Value, spec: &Value, count: u32) {
    for name in
        items(&spec["resourceClaims"]).iter().filter_map(|it| it["resourceClaimTemplateName"].as_str())
    {
        let all = list(pod, &["spec"], "resourceClaims");
        let numbers = all.len()..all.len() + count as usize;
        all.extend(numbers.map(|n| json!({"name": format!("claim-{n}"), "resourceClaimTemplateName": name})));
    }
}

/// A reference that has an object collected with its Workload.
pub fn owned_by(workload: &Workload) -> Value {
    let mut owner = owner_reference(Kind::of::<Workload>(), &workload.metadata);
    owner.block_owner_deletion = None;
    json!(owner)
}

/// Containers that do nothing, and take as much room as `count` whole pods. There are as many as those have, with
/// equal shares, so that a LimitRange which admits the job's containers admits these.
fn add_containers(pod: &mut Value, spec: &Value, shape: &Shape, count: u32, image: &str) {
    let sidecars = items(&spec["initContainers"]).iter().filter(|it| it["restartPolicy"] == "Always");
    let parts =
        ((items(&spec["containers"]).len() + sidecars.count()) * count as usize).clamp(1, MOST_CONTAINERS);
    let all = list(pod, &["spec"], "containers");
    for part in 0..parts {
        let ports = shape.host_ports.iter().filter(|_| part == 0).map(|port| {
            let protocol = format!("{:?}", port.protocol).to_uppercase();
            json!({"containerPort": port.number, "hostPort": port.number, "protocol": protocol})
        });
        let shares =
            shape.requests.iter().map(|(name, each)| (name.clone(), share(name, each * count, part, parts)));
        let amounts = quantity::spell_all(&shares.filter(|(_, amount)| *amount > Amount::ZERO).collect());
        all.push(json!({
            "name": format!("placeholder-{}", all.len()),
            "image": image,
            "ports": ports.collect::<Value>(),
            "resources": {"requests": amounts, "limits": amounts},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }));
    }
}

/// Devices and huge pages come in pieces, so the first container gets them all.
fn share(resource: &str, total: Amount, part: usize, parts: usize) -> Amount {
    let step = match resource {
        "cpu" => 1,
        "memory" | "ephemeral-storage" => 1000,
        _ => return if part == 0 { total } else { Amount::ZERO },
    };
    let steps = (total.millis() + step - 1) / step;
    Amount::from_millis((steps + (parts - 1 - part) as i128) / parts as i128 * step)
}

fn toleration(Toleration { key, value, effect }: &Toleration) -> Value {
    let operator = if value.is_some() { "Equal" } else { "Exists" };
    json!({"key": key, "operator": operator, "value": value, "effect": effect.map(|effect| format!("{effect:?}"))})
}

/// One list of terms that accepts the nodes that all of these do.
fn node_terms(lists: &[Vec<NodeTerm>]) -> Vec<Value> {
    let joined = lists.iter().fold(vec![NodeTerm::default()], |joined, terms| {
        let pairs = joined.iter().flat_map(|one| terms.iter().map(move |other| (one, other)));
        let both = pairs.take(MOST_TERMS.max(terms.len())).map(|(one, other)| {
            let mut both = one.clone();
            both.labels.0.extend(other.labels.0.iter().cloned());
            both.name.extend(other.name.iter().cloned());
            both
        });
        both.collect()
    });
    joined.iter().map(node_term).collect()
}

fn node_term(NodeTerm { labels, name }: &NodeTerm) -> Value {
    json!({
        "matchExpressions": labels.0.iter().map(|(key, test)| requirement(key, test)).collect::<Value>(),
        "matchFields": name.iter().map(|test| requirement("metadata.name", test)).collect::<Value>(),
    })
}

fn requirement(key: &str, test: &Test) -> Value {
    let (operator, values) = match test {
        Test::In(values) => ("In", values.clone()),
        Test::NotIn(values) => ("NotIn", values.clone()),
        Test::Exists => ("Exists", Vec::new()),
        Test::DoesNotExist => ("DoesNotExist", Vec::new()),
        Test::GreaterThan(bound) => ("Gt", vec![bound.to_string()]),
        Test::LessThan(bound) => ("Lt", vec![bound.to_string()]),
    };
    json!({"key": key, "operator": operator, "values": values})
}
