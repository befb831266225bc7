//! The kinds that keep a number of independent replicas running.

use k8s_openapi::api::apps::v1::{DeploymentSpec, StatefulSetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::{Value, json};

use super::field::{self, Field, number, text};
use super::{Adapter, Context, Hold, KindInfo, Member, Origin, PodSetSpec, Report, Traits, Workloads};
use crate::api::config::Config;
use crate::jobs::{items, list, section};
use crate::translate;
use crate::validation::pod;
use crate::validation::{FieldErrors, syntax};

pub static REPLICA_SET: Replicated = Replicated(built_in("apps/v1", "ReplicaSet"));
pub static REPLICATION_CONTROLLER: Replicated = Replicated(built_in("v1", "ReplicationController"));

pub static DEPLOYMENT: KindInfo = KindInfo {
    short_name: Some("deploy"),
    queues_pod_by_pod: true,
    hold: Hold::Gate,
    ..built_in("apps/v1", "Deployment")
};

pub struct Replicated(KindInfo);
pub struct Deployment;
pub struct StatefulSet;

const fn built_in(api_version: &'static str, kind: &'static str) -> KindInfo {
    KindInfo { origin: Origin::Kubernetes, hold: Hold::Never, ..KindInfo::new(api_version, kind) }
}

fn replicas(object: &Value) -> Result<PodSetSpec, String> {
    let spec = Field::spec(object);
    Ok(spec.pod_set("main", spec.count("replicas")?.unwrap_or(1), &[]))
}

fn report(status: &Value) -> Report {
    Report { is_running: number(&status["readyReplicas"]) > Some(0), ..Report::default() }
}

fn check_selector(path: &str, selector: Option<LabelSelector>, spec: &Value, errors: &mut FieldErrors) {
    let path = format!("{path}.spec.selector");
    let Some(selector) = selector.and_then(|it| errors.require(&path, translate::selector(&it))) else {
        return;
    };
    let labels = Deserialize::deserialize(&spec["template"]["metadata"]["labels"]).unwrap_or_default();
    if selector.0.is_empty() || !selector.matches(&labels) {
        errors.refuse(path, format!("{} does not select the pod template's labels", spec["selector"]));
    }
}

impl Adapter for Replicated {
    fn info(&self) -> &KindInfo {
        &self.0
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        Ok(vec![replicas(object)?])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }
}

impl Adapter for Deployment {
    fn info(&self) -> &KindInfo {
        &DEPLOYMENT
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        Ok(vec![replicas(object)?])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }

    fn report(&self, status: &Value) -> Report {
        report(status)
    }

    fn workloads(&self, _: &Value) -> Workloads {
        Workloads::Numbered(0)
    }

    /// No surge pod is admitted, so a rollout must stop an old pod before it starts a new one.
    fn wrap(&self, object: &mut Value) {
        let strategy = &object["spec"]["strategy"];
        if strategy["type"] != "Recreate" && strategy["rollingUpdate"].is_null() {
            section(object, &["spec", "strategy"]).insert("rollingUpdate".into(), json!({"maxSurge": 0}));
        }
    }

    fn validate(&self, path: &str, object: &Value, context: Context, errors: &mut FieldErrors) {
        if matches!(context, Context::Component) {
            let spec = pod::read_around_template::<DeploymentSpec>(path, object, &["Always"], errors);
            check_selector(path, spec.map(|spec| spec.selector), &object["spec"], errors);
            pod::check_mounts(&format!("{path}.spec.template"), &object["spec"]["template"], errors);
        }
    }
}

impl Adapter for StatefulSet {
    fn info(&self) -> &KindInfo {
        &const { KindInfo { short_name: Some("sts"), hold: Hold::Gate, ..built_in("apps/v1", "StatefulSet") } }
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        let (set, is_ordered) = (replicas(object)?, object["spec"]["podManagementPolicy"] != "Parallel");
        let first_index = number(&object["spec"]["ordinals"]["start"]).or(Some(0));
        Ok(vec![PodSetSpec {
            late: if is_ordered { set.replicas.saturating_sub(1) } else { 0 },
            first_index,
            ..set
        }])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }

    fn report(&self, status: &Value) -> Report {
        report(status)
    }

    fn workloads(&self, object: &Value) -> Workloads {
        if object["spec"]["replicas"] == 0 { Workloads::Numbered(0) } else { Workloads::One }
    }

    fn member(&self, pod: &Value) -> Option<Member> {
        let owner =
            items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true)?;
        Some(Member { job: text(&owner["name"]), workload: None, leads: true })
    }

    fn validate_update(&self, object: &Value, old: &Value, errors: &mut FieldErrors) {
        if self.info().is_held(old)
            && !self.info().is_elastic(old)
            && [object, old].iter().all(|it| it["spec"]["replicas"] != 0)
        {
            errors.immutable("spec.replicas", object, old, " in a queued StatefulSet, but to or from 0");
        }
    }

    fn anticipate(&self, template: &mut Value, object: &Value, _: &PodSetSpec, _: &Config) {
        for claim in items(&object["spec"]["volumeClaimTemplates"]) {
            let name = &claim["metadata"]["name"];
            let metadata = json!({"generateName": format!("{}-{}-", text(name), field::name(object))});
            let source = json!({"volumeClaimTemplate": {"metadata": metadata, "spec": claim["spec"]}});
            list(template, &["spec"], "volumes").push(json!({"name": name, "ephemeral": source}));
        }
    }

    fn validate(&self, path: &str, object: &Value, context: Context, errors: &mut FieldErrors) {
        if matches!(context, Context::Component) {
            errors.require(format!("{path}.metadata.name"), syntax::dns_label(&syntax::name_of(object)));
            let spec = pod::read_around_template::<StatefulSetSpec>(path, object, &["Always"], errors);
            check_selector(path, spec.map(|spec| spec.selector), &object["spec"], errors);
        }
    }
}
