//! The controllers that muster replaces. While one of them renews its Lease, muster changes nothing.
//!
//! Any team can make a Lease of any name in its own namespace. So a Lease counts only where the
//! controller could be: in a namespace that one of them is usually installed in and that has no
//! queue, or in one whose service accounts have that controller's rights across the cluster.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule};

use crate::api::config::Config;
use crate::api::watch::Change;
use crate::model::{Name, Span, Time, after};

struct Predecessor {
    lease: &'static str,
    title: &'static str,
    /// The group and the subresource that only this controller writes.
    writes: (&'static str, &'static str),
}

const TRAINING_OPERATOR: &str = "the training operator";
const PREDECESSORS: [Predecessor; 3] = [
    Predecessor {
        lease: "c1f6bfd2.kueue.x-k8s.io",
        title: "Kueue",
        writes: ("kueue.x-k8s.io", "workloads/status"),
    },
    Predecessor {
        lease: "f134c674.codeflare.dev",
        title: "the AppWrapper controller",
        writes: ("workload.codeflare.dev", "appwrappers/status"),
    },
    Predecessor {
        lease: "1ca428e5.training-operator.kubeflow.org",
        title: TRAINING_OPERATOR,
        writes: ("kubeflow.org", "pytorchjobs/status"),
    },
];
/// A controller that is run from outside the cluster has no service account, and often uses `default`.
const USUAL_NAMESPACES: [&str; 9] = [
    "appwrapper-system",
    "default",
    "kube-system",
    "kubeflow",
    "kueue-system",
    "mlbatch-system",
    "opendatahub",
    "openshift-kueue-operator",
    "redhat-ods-applications",
];

pub fn leases(config: &Config) -> impl Iterator<Item = &'static str> {
    let replaced = PREDECESSORS
        .iter()
        .filter(|predecessor| config.pytorch.reconciler || predecessor.title != TRAINING_OPERATOR);
    replaced.map(|predecessor| predecessor.lease)
}

#[derive(Debug)]
pub enum Evidence {
    Lease(Change<Box<Lease>>),
    /// A ClusterRole, with the Leases of the controllers whose work it allows.
    Role(Change<Vec<&'static str>>),
    Binding(Change<Binding>),
}

#[derive(Debug)]
pub struct Binding {
    role: Name,
    /// Of the service accounts that it names.
    namespaces: Vec<Name>,
}

impl Evidence {
    pub fn of_role(change: Change<ClusterRole>) -> Self {
        let allows = |rule: &PolicyRule, (group, resource): (&str, &str)| {
            let has = |list: &[String], any: &[&str]| list.iter().any(|it| it == "*" || any.contains(&&**it));
            has(rule.api_groups.as_deref().unwrap_or_default(), &[group])
                && has(rule.resources.as_deref().unwrap_or_default(), &[resource, "*/status"])
                && has(&rule.verbs, &["update", "patch"])
        };
        Self::Role(change.map(|role| {
            let allowed = PREDECESSORS
                .iter()
                .filter(|it| role.rules.iter().flatten().any(|rule| allows(rule, it.writes)));
            allowed.map(|predecessor| predecessor.lease).collect()
        }))
    }

    pub fn of_binding(change: Change<ClusterRoleBinding>) -> Self {
        Self::Binding(change.map(|binding| {
            let namespaces = binding.subjects.iter().flatten().filter_map(|subject| match &*subject.kind {
                "ServiceAccount" => subject.namespace.as_deref(),
                "Group" => subject.name.strip_prefix("system:serviceaccounts:"),
                _ => subject.name.strip_prefix("system:serviceaccount:")?.split(':').next(),
            });
            Binding {
                role: binding.role_ref.name.as_str().into(),
                namespaces: namespaces.map(Name::from).collect(),
            }
        }))
    }
}

#[derive(Default)]
pub struct Predecessors {
    /// By namespace and name: when each Lease runs out, and the renewal time that it states.
    leases: BTreeMap<(Name, Name), (Time, Option<Time>)>,
    roles: BTreeMap<Name, Vec<&'static str>>,
    bindings: BTreeMap<Name, Binding>,
}

impl Predecessors {
    pub fn observe(&mut self, evidence: Evidence, now: Time) {
        match evidence {
            Evidence::Lease(change) => self.observe_lease(change, now),
            Evidence::Role(Change::Set(id, leases)) => drop(self.roles.insert(id.name, leases)),
            Evidence::Role(Change::Gone(id)) => drop(self.roles.remove(&id.name)),
            Evidence::Binding(Change::Set(id, binding)) => drop(self.bindings.insert(id.name, binding)),
            Evidence::Binding(Change::Gone(id)) => drop(self.bindings.remove(&id.name)),
        }
    }

    fn observe_lease(&mut self, change: Change<Box<Lease>>, now: Time) {
        let (id, found) = change.split();
        let key = (id.namespace, id.name);
        let is_held =
            |spec: &LeaseSpec| spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty());
        let Some(spec) = found.and_then(|lease| lease.spec).filter(is_held) else {
            self.leases.remove(&key);
            return;
        };
        let renewed = spec.renew_time.and_then(|time| Time::from_timestamp_micros(time.0.as_microsecond()));
        let lasts = Span::seconds(spec.lease_duration_seconds.unwrap_or(15).into());
        // A renewal that is seen to happen is timed on this clock. Only the first sight trusts theirs.
        let until = match self.leases.get(&key) {
            Some((until, before)) if *before == renewed => *until,
            Some(_) => after(now, lasts),
            None => after(renewed.map_or(now, |renewed| renewed.min(now)), lasts),
        };
        self.leases.insert(key, (until, renewed));
    }

    /// A controller that still leads, and until when unless it renews.
    pub fn leading(&self, has_queue: impl Fn(&str) -> bool, now: Time) -> Option<(String, Time)> {
        let ((namespace, name), (until, _)) =
            self.leases.iter().find(|((namespace, name), (until, _))| {
                let is_usual = || USUAL_NAMESPACES.contains(&&**namespace) && !has_queue(namespace);
                *until > now && (is_usual() || self.has_the_rights(namespace, name))
            })?;
        let predecessor = PREDECESSORS.iter().find(|predecessor| *predecessor.lease == **name)?;
        Some((format!("{} still renews the Lease {namespace}/{name}", predecessor.title), *until))
    }

    fn has_the_rights(&self, namespace: &Name, lease: &str) -> bool {
        let bound = self.bindings.values().filter(|binding| binding.namespaces.contains(namespace));
        bound.filter_map(|binding| self.roles.get(&binding.role)).any(|leases| leases.contains(&lease))
    }
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, from_value, json};

    use super::*;

    const NOW: Time = Time::UNIX_EPOCH;

    fn set<T: DeserializeOwned>(namespace: &str, name: &str, object: Value) -> Change<T> {
        Change::Set(
            from_value(json!({"namespace": namespace, "name": name})).unwrap(),
            from_value(object).unwrap(),
        )
    }

    fn with_kueues_lease_in(namespace: &str) -> Predecessors {
        let mut predecessors = Predecessors::default();
        let lease = set(namespace, PREDECESSORS[0].lease, json!({"spec": {"holderIdentity": "someone"}}));
        predecessors.observe(Evidence::Lease(lease), NOW);
        predecessors
    }

    #[test]
    fn a_lease_counts_in_a_usual_namespace_unless_a_team_works_there() {
        let halts =
            |namespace, has_queue| with_kueues_lease_in(namespace).leading(|_| has_queue, NOW).is_some();
        assert!(halts("kueue-system", false) && halts("default", false));
        assert!(!halts("default", true) && !halts("team", true) && !halts("team", false));
    }

    #[test]
    fn a_lease_counts_wherever_an_account_has_that_controllers_rights() {
        let halts = |group: &str, resource: &str, namespace: &str| {
            let mut predecessors = with_kueues_lease_in("batch");
            let rules =
                json!({"rules": [{"apiGroups": [group], "resources": [resource], "verbs": ["update"]}]});
            let subject = json!({"kind": "ServiceAccount", "namespace": namespace, "name": "manager"});
            let binding = json!({"roleRef": {"name": "role"}, "subjects": [subject]});
            predecessors.observe(Evidence::of_role(set("", "role", rules)), NOW);
            predecessors.observe(Evidence::of_binding(set("", "binding", binding)), NOW);
            predecessors.leading(|_| true, NOW).is_some()
        };
        assert!(halts("kueue.x-k8s.io", "workloads/status", "batch") && halts("*", "*", "batch"));
        assert!(!halts("kueue.x-k8s.io", "workloads/status", "elsewhere"));
        assert!(!halts("kubeflow.org", "pytorchjobs/status", "batch"));
    }
}
