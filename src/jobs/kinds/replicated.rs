//! The kinds that keep a number of independent replicas running.

use serde_json::{Value, json};

use super::field::Field;
use super::{Adapter, Inferred, Traits};
use crate::jobs::template::{items, list, section};

/// Its API group and kind.
pub struct Replicated(pub &'static str, pub &'static str);
pub struct Deployment;
pub struct StatefulSet;

fn replicas(object: &Value) -> Result<Inferred, String> {
    let spec = Field::spec(object);
    Ok(spec.pod_set(spec.count("replicas")?.unwrap_or(1), []))
}

impl Adapter for Replicated {
    fn name(&self) -> (&'static str, &'static str) {
        (self.0, self.1)
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String> {
        Ok(vec![replicas(object)?])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }
}

impl Adapter for Deployment {
    fn name(&self) -> (&'static str, &'static str) {
        ("apps", "Deployment")
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String> {
        Ok(vec![replicas(object)?])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }

    /// No surge pod is admitted, so a rollout must stop an old pod before it starts a new one.
    fn wrap(&self, object: &mut Value) {
        let strategy = &object["spec"]["strategy"];
        if strategy["type"] != "Recreate" && strategy["rollingUpdate"].is_null() {
            section(object, &["spec", "strategy"]).insert("rollingUpdate".into(), json!({"maxSurge": 0}));
        }
    }
}

impl Adapter for StatefulSet {
    fn name(&self) -> (&'static str, &'static str) {
        ("apps", "StatefulSet")
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<Inferred>, String> {
        let (set, is_ordered) = (replicas(object)?, object["spec"]["podManagementPolicy"] != "Parallel");
        Ok(vec![Inferred { late: if is_ordered { set.replicas.saturating_sub(1) } else { 0 }, ..set }])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }

    fn anticipate(&self, template: &mut Value, object: &Value, _: &Inferred) {
        for claim in items(&object["spec"]["volumeClaimTemplates"]) {
            list(template, &["spec"], "volumes")
                .push(json!({"name": claim["metadata"]["name"], "ephemeral": {}}));
        }
    }
}
