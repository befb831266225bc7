//! A namespace's ResourceQuotas, and whether they have room for every pod of a gang.

use k8s_openapi::api::core::v1::ScopeSelector;

use super::environment::Surroundings;
use super::fields::{List, OrEmpty, Quantities, partial};
use super::template::Template;
use super::{Components, Environment, devices, real_pods};
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::model::{Amount, Name, Resources};

partial! {
    pub struct ResourceQuota {
        spec: OrEmpty<Spec>,
        status: OrEmpty<Status>,
    }

    struct Spec {
        hard: Quantities,
        scopes: List<String>,
        scope_selector: OrEmpty<ScopeSelector>,
    }

    struct Status {
        used: Quantities,
    }
}

/// What a ResourceQuota counts of one pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodDemand {
    requests: Resources,
    limits: Resources,
    /// Of the volume and device claims that are made for it, by the quota's keys.
    claims: Resources,
    priority_class: Name,
    has_deadline: bool,
    /// Each rank of a PyTorchJob has a Service.
    has_service: bool,
}

/// The pods of one pod set: how many it has been promised, and how many of them exist.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    pub pod: PodDemand,
    pub promised: u32,
    pub existing: u32,
    /// Its Services, which outlast their pods during a retry.
    pub kept_services: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortage {
    pub message: String,
    pub extent: Extent,
}

/// Ordered from the most lasting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    /// The gang alone is too large.
    Always,
    /// It does not fit beside the gangs that are admitted.
    BesideAdmitted,
    /// Only the quota's status says so, which lags behind pods that have just gone.
    ByStatus,
}

/// For each of the Workload's pod sets.
pub fn pod_demands(
    workload: &Workload,
    component: Components,
    environment: &Environment,
    config: &Config,
) -> Vec<PodDemand> {
    let namespace = workload.metadata.namespace.as_deref().unwrap_or_default();
    let around = Surroundings { namespace, component, environment, config };
    let demand = |text: &str| {
        let Template { metadata, mut spec } = Template::parse(text).ok()?;
        spec.admit(namespace, environment).ok()?;
        // A StatefulSet's claims outlast its pods, so the quota's status may count them already.
        let volumes =
            spec.volumes.iter().filter_map(|it| Some(&it.ephemeral.as_ref()?.volume_claim_template));
        let volumes = volumes.filter(|claim| claim.metadata.generate_name.is_none());
        let claims = volumes.flat_map(|claim| claim.counted(&environment.storage));
        Some(PodDemand {
            claims: claims.chain(devices::counted(&spec, &around)).collect(),
            requests: spec.requests(),
            limits: spec.limits(),
            has_deadline: spec.active_deadline_seconds.is_some(),
            has_service: metadata.labels.contains_key("training.kubeflow.org/replica-type")
                && spec.containers.iter().any(|container| &*container.name == "pytorch"),
            priority_class: spec.priority_class_name.0,
        })
    };
    real_pods::of(workload)
        .spec
        .pod_sets
        .iter()
        .map(|set| demand(set.template.text()).unwrap_or_default())
        .collect()
}

impl PodDemand {
    fn takes(&self, key: &str) -> Amount {
        match key.split_once('.') {
            _ if self.claims.get(key) > Amount::ZERO => self.claims.get(key),
            _ if matches!(key, "pods" | "count/pods") => Amount::from_units(1),
            _ if is_services(key) => Amount::from_units(self.has_service.into()),
            Some(("limits", resource)) => self.limits.get(resource),
            Some(("requests", resource)) => self.requests.get(resource),
            Some(_) => Amount::ZERO,
            None => self.requests.get(key),
        }
    }

    /// A scope that cannot be told from the Workload is taken not to apply.
    fn is_in(&self, scope: &str, operator: &str, values: &[String]) -> bool {
        let asks = [&self.requests, &self.limits]
            .iter()
            .any(|all| all.get("cpu") + all.get("memory") > Amount::ZERO);
        let is_listed = values.iter().any(|value| **value == *self.priority_class);
        match (scope, operator) {
            ("Terminating", _) => self.has_deadline,
            ("NotTerminating", _) => !self.has_deadline,
            ("BestEffort", _) => !asks,
            ("NotBestEffort", _) => asks,
            ("PriorityClass", "In") => is_listed,
            ("PriorityClass", "NotIn") => !is_listed,
            ("PriorityClass", operator) => self.priority_class.is_empty() == (operator == "DoesNotExist"),
            _ => false,
        }
    }
}

fn is_services(key: &str) -> bool {
    matches!(key, "services" | "count/services")
}

impl ResourceQuota {
    fn counts(&self, pod: &PodDemand) -> bool {
        let mut tests = self.spec.scope_selector.match_expressions.iter().flatten();
        self.spec.scopes.iter().all(|scope| pod.is_in(scope, "Exists", &[]))
            && tests.all(|test| {
                pod.is_in(&test.scope_name, &test.operator, test.values.as_deref().unwrap_or_default())
            })
    }

    /// Why a gang does not fit beside the other admitted gangs of its namespace, if it does not.
    pub fn shortage(&self, name: &str, own: &[Demand], others: &[&Demand]) -> Option<Shortage> {
        let own: Vec<&Demand> = own.iter().collect();
        let shortages = self.spec.hard.iter().filter_map(|(key, hard)| {
            let sum = |all: &[&Demand], pods: &dyn Fn(&Demand) -> u32| -> Amount {
                all.iter().filter(|set| self.counts(&set.pod)).map(|set| set.pod.takes(key) * pods(set)).sum()
            };
            let existing = |set: &Demand| set.existing.max(if is_services(key) { set.kept_services } else { 0 });
            let needed = Some(sum(&own, &|set| set.promised)).filter(|needed| *needed > Amount::ZERO)?;
            let admitted = sum(others, &|set| set.promised.max(existing(set)));
            let known = sum(others, &existing) + sum(&own, &existing);
            let foreign = (self.status.used.get(key).unwrap_or_default() - known).max(Amount::ZERO);
            let totals = [(Extent::Always, Amount::ZERO), (Extent::BesideAdmitted, admitted), (Extent::ByStatus, admitted + foreign)];
            let (extent, _) = totals.into_iter().find(|(_, taken)| needed + *taken > hard)?;
            let resource = key.rsplit("requests.").next().unwrap_or(key).trim_start_matches("limits.");
            let (needed, hard) = (needed.canonical(resource), hard.canonical(resource));
            let message =
                format!("its pods need {needed} of {key} at once, and ResourceQuota {name} allows its whole namespace {hard}");
            Some(Shortage { message, extent })
        });
        shortages.min_by_key(|shortage| shortage.extent)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn gpus(promised: u32, existing: u32) -> Demand {
        let requests = [(Name::from("nvidia.com/gpu"), Amount::from_units(8))].into_iter().collect();
        Demand { pod: PodDemand { requests, ..PodDemand::default() }, promised, existing, kept_services: 0 }
    }

    fn quota(used: u32, mut spec: Value) -> ResourceQuota {
        spec["hard"] = json!({"requests.nvidia.com/gpu": "24"});
        serde_json::from_value(json!({"spec": spec, "status": {"used": {"requests.nvidia.com/gpu": used}}}))
            .unwrap()
    }

    #[test]
    fn services_that_are_kept_for_a_retry_are_counted_once() {
        let quota = json!({"spec": {"hard": {"services": "5"}}, "status": {"used": {"services": "3"}}});
        let quota: ResourceQuota = serde_json::from_value(quota).unwrap();
        let ranks = |promised, kept_services| Demand {
            pod: PodDemand { has_service: true, ..PodDemand::default() },
            promised,
            existing: 0,
            kept_services,
        };
        let fits = |pods| quota.shortage("cap", &[ranks(pods, 0)], &[&ranks(3, 3)]).is_none();
        assert_eq!([2, 3].map(fits), [true, false]);
    }

    #[test]
    fn pods_that_are_promised_count_before_they_exist_and_only_once_afterwards() {
        let extent = |used, own, other: Demand| {
            quota(used, json!({})).shortage("cap", &[gpus(own, 0)], &[&other]).map(|shortage| shortage.extent)
        };
        assert_eq!(extent(0, 2, gpus(2, 0)), Some(Extent::BesideAdmitted));
        assert_eq!(extent(16, 1, gpus(2, 2)), None);
        assert_eq!(extent(24, 1, gpus(2, 2)), Some(Extent::ByStatus));
        assert_eq!(extent(0, 4, gpus(0, 0)), Some(Extent::Always));
    }

    #[test]
    fn a_quota_applies_only_to_the_pods_in_its_scope() {
        let is_short =
            |scope| quota(0, json!({"scopes": [scope]})).shortage("cap", &[gpus(4, 0)], &[]).is_some();
        assert_eq!(["Terminating", "NotTerminating"].map(is_short), [false, true]);
        let test = json!({"scopeName": "PriorityClass", "operator": "In", "values": ["high"]});
        let scoped = quota(0, json!({"scopeSelector": {"matchExpressions": [test]}}));
        assert_eq!(scoped.shortage("cap", &[gpus(4, 0)], &[]), None);
    }
}
