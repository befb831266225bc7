//! The pods that show a gang's demand to an autoscaler.
//!
//! Autoscalers act only on pods that kube-scheduler finds unschedulable. A placeholder is built up from what
//! decides where its pod may run, and not cut down from the pod, so nothing else of the job can reach it: no
//! image, command, variable, volume or service account, and no label that a Service or a controller selects.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::eviction;
use crate::api::appwrapper::PodSetInfo;
use crate::api::kueue::{PodSet, Workload};
use crate::api::names;
use crate::api::write::{Kind, Write};
use crate::jobs::{REQUIRED, items, list, owner_reference, section};
use crate::model::{Labels, Level, NodeTerm, Pod, Shape, Test, Toleration};
use crate::translate::{self, quantity};

const PRIORITY_CLASS: &str = "muster-placeholder";
/// A label: which reservation of which Workload it stands for.
const GANG: &str = "muster.dev/placeholder";
/// A label: the pod set that it stands for.
const POD_SET: &str = "muster.dev/placeholder-pod-set";
/// A label: the placeholders that must share a domain.
const DOMAIN: &str = "muster.dev/placeholder-domain";
/// Each list of node terms multiplies their number.
const MOST_TERMS: usize = 64;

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

/// The placeholders of one reservation of quota.
pub struct Gang<'a> {
    workload: &'a Workload,
    token: String,
}

impl<'a> Gang<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        let uid = workload.metadata.uid.as_deref().unwrap_or_default();
        let digest = Sha256::digest(format!("{uid} {}", eviction::count(workload)));
        Self { workload, token: digest[..5].iter().map(|byte| format!("{byte:02x}")).collect() }
    }

    /// The same for every leader, so that none is made twice.
    pub fn name(&self, pod_set: &str, rank: u32) -> String {
        format!("{}{}-{pod_set}-{rank}", names::PLACEHOLDER_PREFIX, self.token)
    }

    /// `info` is what admission will add to the real pod.
    pub fn pod(&self, set: &PodSet, rank: u32, shape: &Shape, info: &PodSetInfo, image: &str) -> Value {
        let template = set.template.value();
        let mut selector = shape.node_selector.clone();
        selector.extend(info.node_selector.clone());
        let tolerations =
            shape.tolerations.iter().map(toleration).chain(info.tolerations.iter().map(|it| json!(it)));
        let mut annotations = Labels::from(names::KEEP_NODE.map(|(key, value)| (key.into(), value.into())));
        annotations.insert("linkerd.io/inject".into(), "disabled".into());
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": self.name(&set.name, rank),
                "labels": {GANG: self.token, POD_SET: set.name, "sidecar.istio.io/inject": "false"},
                "annotations": annotations,
                "ownerReferences": [owned_by(self.workload)],
            },
            "spec": {
                "containers": [container(shape, image)],
                "nodeSelector": selector,
                "tolerations": tolerations.collect::<Value>(),
                "priorityClassName": PRIORITY_CLASS,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 0,
                "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
            },
        });
        // A claim that pods share would be tied to the node of the first placeholder.
        let claims = items(&template["spec"]["resourceClaims"]).iter();
        for claim in claims.filter(|claim| claim["resourceClaimTemplateName"].is_string()) {
            list(&mut pod, &["spec"], "resourceClaims").push(claim.clone());
        }
        if !shape.affinity.is_empty() {
            *list(&mut pod, &["spec", "affinity", "nodeAffinity", REQUIRED], "nodeSelectorTerms") =
                node_terms(&shape.affinity);
        }
        self.relate(&mut pod, &template["spec"]);
        self.gather(&mut pod, &set.name, rank, shape);
        pod
    }

    /// Carries over what the pod asks of other pods. A term about the job's own pods is about their placeholders.
    fn relate(&self, pod: &mut Value, spec: &Value) {
        for kind in ["podAffinity", "podAntiAffinity"] {
            for term in items(&spec["affinity"][kind][REQUIRED]) {
                let own = self.among_placeholders(term);
                // Other jobs' pods with those labels must be kept away as well.
                let theirs = (own.is_none() || kind == "podAntiAffinity").then(|| term.clone());
                list(pod, &["spec", "affinity", kind], REQUIRED).extend(own.into_iter().chain(theirs));
            }
        }
        for spread in items(&spec["topologySpreadConstraints"]) {
            let spread = self.among_placeholders(spread).unwrap_or_else(|| spread.clone());
            list(pod, &["spec"], "topologySpreadConstraints").push(spread);
        }
    }

    /// The term for the placeholders of the pod sets that it selects, if it selects any.
    fn among_placeholders(&self, term: &Value) -> Option<Value> {
        let selector =
            translate::selector(&serde_json::from_value(term.get("labelSelector")?.clone()).ok()?).ok()?;
        let is_selected = |set: &&PodSet| {
            let labels = serde_json::from_value(set.template.value()["metadata"]["labels"].clone());
            let mut labels: Labels = labels.unwrap_or_default();
            labels.insert(names::POD_SET.into(), set.name.clone());
            selector.matches(&labels)
        };
        let sets: Vec<&String> =
            self.workload.spec.pod_sets.iter().filter(is_selected).map(|set| &set.name).collect();
        let mut term = term.clone();
        let about_others = ["matchLabelKeys", "mismatchLabelKeys", "namespaces", "namespaceSelector"];
        section(&mut term, &[]).retain(|key, _| !about_others.contains(&key.as_str()));
        term["labelSelector"] = json!({
            "matchLabels": {GANG: self.token},
            "matchExpressions": [{"key": POD_SET, "operator": "In", "values": sets}],
        });
        (!sets.is_empty()).then_some(term)
    }

    /// Says a topology request as pod affinity, which is the form that autoscalers know.
    fn gather(&self, pod: &mut Value, pod_set: &str, rank: u32, shape: &Shape) {
        let request = &shape.topology;
        let position = |name: &str| {
            let is_it = |set: &PodSet| {
                let group = set.topology_request.as_ref().and_then(|it| it.pod_set_group_name.as_deref());
                request.group.as_deref().map_or(set.name == name, |own| group == Some(own))
            };
            self.workload.spec.pod_sets.iter().position(is_it).unwrap_or_default()
        };
        let whole = position(pod_set).to_string();
        // kube-scheduler cannot nest domains, so only the widest that is required is asked for.
        let (level, domain, is_required) = match (&request.level, request.slices.first()) {
            (Level::Required(level), _) => (level, whole, true),
            (_, Some((level, size))) => (level, format!("{whole}-{}", rank / (*size).max(1)), true),
            (Level::Preferred(level), None) => (level, whole, false),
            (Level::Unconstrained, None) => return,
        };
        let term = json!({"topologyKey": level, "labelSelector": {"matchLabels": {GANG: self.token, DOMAIN: domain}}});
        pod["metadata"]["labels"][DOMAIN] = domain.into();
        let (key, term) = match is_required {
            true => (REQUIRED, term),
            false => (
                "preferredDuringSchedulingIgnoredDuringExecution",
                json!({"weight": 100, "podAffinityTerm": term}),
            ),
        };
        list(pod, &["spec", "affinity", "podAffinity"], key).push(term);
    }
}

/// A reference that has an object collected with its Workload.
pub fn owned_by(workload: &Workload) -> Value {
    let mut owner = owner_reference(Kind::of::<Workload>(), &workload.metadata);
    owner.block_owner_deletion = None;
    json!(owner)
}

/// One container that does nothing, and takes as much room as the whole pod.
fn container(shape: &Shape, image: &str) -> Value {
    let ports = shape.host_ports.iter().map(|port| {
        let protocol = format!("{:?}", port.protocol).to_uppercase();
        json!({"containerPort": port.number, "hostPort": port.number, "protocol": protocol})
    });
    let amounts = quantity::spell_all(&shape.requests);
    json!({
        "name": "placeholder",
        "image": image,
        "ports": ports.collect::<Value>(),
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    })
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
    let term = |NodeTerm { labels, name }: &NodeTerm| {
        json!({
            "matchExpressions": labels.0.iter().map(|(key, test)| requirement(key, test)).collect::<Value>(),
            "matchFields": name.iter().map(|test| requirement("metadata.name", test)).collect::<Value>(),
        })
    };
    joined.iter().map(term).collect()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Selector;

    fn placeholder(template: Value, shape: &Shape, rank: u32) -> Value {
        let sets = json!([{"name": "launcher"}, {"name": "worker", "template": template}]);
        let workload: Workload = serde_json::from_value(json!({"spec": {"podSets": sets}})).unwrap();
        Gang::new(&workload).pod(&workload.spec.pod_sets[1], rank, shape, &PodSetInfo::default(), "pause")
    }

    #[test]
    fn it_claims_devices_like_the_pod_and_has_nothing_else_of_it() {
        let own = json!({"name": "gpus", "resourceClaimTemplateName": "four"});
        let template = json!({"metadata": {"labels": {"app": "private"}}, "spec": {
            "serviceAccountName": "private",
            "containers": [{"name": "private", "image": "private", "env": [{"name": "private"}]}],
            "volumes": [{"name": "private", "secret": {"secretName": "private"}}],
            "resourceClaims": [own, {"name": "shared", "resourceClaimName": "private"}],
        }});
        let pod = placeholder(template, &Shape::default(), 0);
        assert_eq!(pod["spec"]["resourceClaims"], json!([own]));
        assert!(!pod.to_string().contains("private"), "{pod}");
    }

    #[test]
    fn a_term_about_the_jobs_own_pods_selects_their_placeholders() {
        let term = |app| json!({"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": app}}});
        let template = json!({"metadata": {"labels": {"app": "own"}}, "spec": {
            "affinity": {"podAffinity": {REQUIRED: [term("own"), term("store")]}, "podAntiAffinity": {REQUIRED: [term("own")]}},
            "topologySpreadConstraints": [term("own")],
        }});
        let pod = placeholder(template, &Shape::default(), 0);
        let own = json!({"topologyKey": "zone", "labelSelector": {
            "matchLabels": {GANG: pod["metadata"]["labels"][GANG]},
            "matchExpressions": [{"key": POD_SET, "operator": "In", "values": ["worker"]}],
        }});
        assert_eq!(pod["spec"]["affinity"]["podAffinity"][REQUIRED], json!([own, term("store")]));
        assert_eq!(pod["spec"]["affinity"]["podAntiAffinity"][REQUIRED], json!([own, term("own")]));
        assert_eq!(pod["spec"]["topologySpreadConstraints"], json!([own]));
    }

    #[test]
    fn each_slice_keeps_to_a_domain_of_its_own() {
        let mut shape = Shape::default();
        shape.topology.slices = vec![("rack".into(), 2)];
        let term = |rank| {
            placeholder(json!({}), &shape, rank)["spec"]["affinity"]["podAffinity"][REQUIRED][0].take()
        };
        assert_eq!(term(0)["topologyKey"], "rack");
        assert!(term(0) == term(1) && term(1) != term(2));
    }

    #[test]
    fn a_volumes_zone_is_added_to_each_term_of_the_pod() {
        let term =
            |key: &str| NodeTerm { labels: Selector(vec![(key.into(), Test::Exists)]), name: Vec::new() };
        let terms = node_terms(&[vec![term("a100"), term("h100")], vec![term("zone")]]);
        let keys = |term: &Value| {
            items(&term["matchExpressions"]).iter().map(|it| it["key"].clone()).collect::<Value>()
        };
        assert_eq!(terms.iter().map(keys).collect::<Value>(), json!([["a100", "zone"], ["h100", "zone"]]));
    }
}
