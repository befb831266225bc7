//! The other objects that decide what a template's pods will really need.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use serde_json::Value;

use super::devices::{ClaimTemplate, Classes};
use super::fields::{List, OrEmpty, Quantities, partial};
use super::limit_range::LimitRange;
use super::resource_quota::ResourceQuota;
use super::storage::Storage;
use crate::api::config::Config;
use crate::api::kueue::PriorityClassRef;
use crate::model::{Labels, Name};

/// The caller keeps these current. Namespaced objects are keyed by namespace, then name.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub runtime_classes: BTreeMap<Name, RuntimeClass>,
    pub limit_ranges: BTreeMap<(Name, Name), LimitRange>,
    pub resource_quotas: BTreeMap<(Name, Name), ResourceQuota>,
    pub storage: Storage,
    pub time_limits: super::limits::QueueTimeLimits,
    pub device_classes: Classes,
    pub claim_templates: BTreeMap<(Name, Name), ClaimTemplate>,
    pub priority_classes: BTreeMap<Name, PriorityClass>,
    pub workload_priorities: BTreeMap<Name, i32>,
}

/// The object of this kind and name that a job makes as it starts.
pub type Components<'a> = &'a dyn Fn(&str, &str) -> Option<Value>;

/// Where a workload's claims are looked up.
pub(super) struct Surroundings<'a> {
    pub namespace: &'a str,
    pub component: Components<'a>,
    pub environment: &'a Environment,
    pub config: &'a Config,
}

partial! {
    pub struct RuntimeClass {
        pub(super) overhead: OrEmpty<Overhead>,
        pub(super) scheduling: OrEmpty<Scheduling>,
    }

    pub(super) struct Overhead {
        pub pod_fixed: Quantities,
    }

    pub(super) struct Scheduling {
        pub node_selector: OrEmpty<Labels>,
        pub tolerations: List<Toleration>,
    }

    pub struct PriorityClass {
        pub value: i32,
        pub global_default: bool,
        pub preemption_policy: Option<String>,
    }
}

impl Environment {
    /// For no name, the default one.
    pub(super) fn priority_class(&self, name: &str) -> Option<&PriorityClass> {
        let (_, class) = priority(None, Some(name), self).ok()?;
        self.priority_classes.get(class?.name.as_str())
    }

    pub(super) fn limit_ranges_in(&self, namespace: &str) -> Vec<(&Name, &LimitRange)> {
        within(&self.limit_ranges, namespace)
    }

    pub fn resource_quotas_in(&self, namespace: &str) -> Vec<(&Name, &ResourceQuota)> {
        within(&self.resource_quotas, namespace)
    }
}

fn within<'a, T>(all: &'a BTreeMap<(Name, Name), T>, namespace: &str) -> Vec<(&'a Name, &'a T)> {
    let from = all.range((Name::from(namespace), Name::default())..);
    from.take_while(|((of, _), _)| **of == *namespace).map(|((_, name), object)| (name, object)).collect()
}

/// A job's priority: its WorkloadPriorityClass's, else its pods' PriorityClass's, else the default.
pub fn priority(
    workload_class: Option<&str>,
    pod_class: Option<&str>,
    environment: &Environment,
) -> Result<(i32, Option<PriorityClassRef>), String> {
    let (for_workloads, for_pods) = (&environment.workload_priorities, &environment.priority_classes);
    if let Some(name) = workload_class.filter(|name| !name.is_empty()) {
        let value =
            for_workloads.get(name).ok_or_else(|| unknown("WorkloadPriorityClass", name, for_workloads))?;
        return Ok((*value, Some(PriorityClassRef::workload_class(name))));
    }
    let class = match pod_class.filter(|name| !name.is_empty()) {
        Some(name) => {
            Some(for_pods.get_key_value(name).ok_or_else(|| unknown("PriorityClass", name, for_pods))?)
        }
        None => {
            for_pods.iter().filter(|(_, class)| class.global_default).min_by_key(|(_, class)| class.value)
        }
    };
    Ok(class.map_or((0, None), |(name, class)| (class.value, Some(PriorityClassRef::pod_class(name)))))
}

/// Says that an object does not exist, and which of its kind do.
pub(super) fn unknown<T>(kind: &str, name: &str, known: &BTreeMap<Name, T>) -> String {
    const SHOWN: usize = 20;
    let names: Vec<&str> = known.keys().take(SHOWN).map(|name| &**name).collect();
    let others = match known.len() {
        0 => "the cluster has none".into(),
        1..=SHOWN => format!("the valid names are {}", names.join(", ")),
        all => format!("the valid names are {} and {} more", names.join(", "), all - SHOWN),
    };
    format!("{kind} {name:?} does not exist; {others}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priority_is_the_workload_class_then_the_pod_class_then_the_lowest_default() {
        let mut known = Environment::default();
        assert_eq!(priority(None, None, &known), Ok((0, None)));
        known.workload_priorities.insert("urgent".into(), 9);
        for (name, value, global_default) in [("high", 5, false), ("usual", 3, true), ("low", 2, true)] {
            known
                .priority_classes
                .insert(name.into(), PriorityClass { value, global_default, ..Default::default() });
        }
        assert_eq!(priority(Some("urgent"), Some("high"), &known).unwrap().0, 9);
        assert_eq!(priority(None, Some("high"), &known), Ok((5, Some(PriorityClassRef::pod_class("high")))));
        assert_eq!(priority(None, Some(""), &known).unwrap().0, 2);
        assert!(priority(None, Some("hihg"), &known).unwrap_err().ends_with("high, low, usual"));
    }
}
