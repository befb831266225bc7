//! A training job in terms that fit any framework, and the objects that it stands for.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde_json::{Value, json};

use crate::api::Json;
use crate::api::pytorchjob::RunPolicy;
use crate::jobs::kinds::pytorchjob::{JOB_NAME, REPLICA_TYPE};
use crate::jobs::{list, ownership, section};

const OPERATOR_NAME: &str = "training.kubeflow.org/operator-name";
const REPLICA_INDEX: &str = "training.kubeflow.org/replica-index";
const JOB_ROLE: &str = "training.kubeflow.org/job-role";

/// The environment of one replica.
pub type Environment<'a> = Box<dyn Fn(&Role, u32) -> Vec<(&'static str, String)> + 'a>;

pub struct Blueprint<'a> {
    pub meta: &'a ObjectMeta,
    pub owner: OwnerReference,
    pub run_policy: &'a RunPolicy,
    /// The first role's first replica leads the job.
    pub roles: Vec<Role>,
    /// The container whose ports the Services have, and whose exit code counts.
    pub main_container: &'static str,
    pub success: Success,
    pub environment: Environment<'a>,
    pub autoscaling: Option<Autoscaling<'a>>,
    /// Its pods are admitted as a gang, and it may have no more than its roles say.
    pub queued: bool,
    /// Why the framework cannot run it.
    pub invalid: Option<String>,
    pub reasons: EventReasons,
}

pub struct EventReasons {
    pub failed: &'static str,
    pub restarting: &'static str,
}

pub struct Role {
    /// As the spec and the status spell it.
    pub title: String,
    /// In lower case, as labels and pod names spell it.
    pub name: String,
    pub replicas: u32,
    /// Which they are, where they need not be the first so many.
    pub chosen: Option<BTreeSet<u32>>,
    /// `None` for a policy that does not exist.
    pub restart: Option<Restart>,
    pub template: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    Always,
    OnFailure,
    Never,
    ExitCode,
}

/// Which pods of the first role must succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Success {
    All,
    Any,
}

pub struct Autoscaling<'a> {
    pub min: u32,
    pub max: u32,
    pub metrics: &'a [Json],
}

impl Restart {
    pub fn parse(policy: &str) -> Option<Self> {
        [Self::Always, Self::OnFailure, Self::Never, Self::ExitCode]
            .into_iter()
            .find(|each| format!("{each:?}") == policy)
    }
}

impl Role {
    pub fn has(&self, index: u32) -> bool {
        self.chosen.as_ref().map_or(index < self.replicas, |chosen| chosen.contains(&index))
    }

    /// One more than its highest index.
    pub fn end(&self) -> u32 {
        self.chosen.as_ref().and_then(BTreeSet::last).map_or(self.replicas, |last| last + 1)
    }

    pub fn pod_restart_policy(&self) -> &'static str {
        match self.restart {
            Some(Restart::Always) => "Always",
            Some(Restart::OnFailure) => "OnFailure",
            _ => "Never",
        }
    }
}

impl Blueprint<'_> {
    /// The name of both a replica's pod and its Service.
    pub fn replica_name(&self, role: &Role, index: u32) -> String {
        format!("{}-{}-{index}", self.owner.name, role.name)
    }

    /// The place in `roles` and the index of the replica with this name, if the job should have it.
    pub fn replica(&self, name: &str) -> Option<(usize, u32)> {
        let (role, index) = name.strip_prefix(&self.owner.name)?.strip_prefix('-')?.rsplit_once('-')?;
        let (at, index) = (self.roles.iter().position(|each| each.name == role)?, index.parse().ok()?);
        self.roles[at].has(index).then_some((at, index))
    }

    pub fn wrapper(&self) -> Option<&OwnerReference> {
        ownership::controller(self.meta).filter(|owner| ownership::is_wrapper(owner))
    }

    /// Why it could never run. Validation normally keeps such a job out.
    pub fn flaw(&self) -> Option<String> {
        let name = &self.owner.name;
        let is_label = name.starts_with(|first: char| first.is_ascii_lowercase())
            && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        let of_role = |role: &Role| {
            let containers = role.template["spec"]["containers"].as_array();
            if !is_label || self.replica_name(role, role.end().saturating_sub(1)).len() > 63 {
                Some(format!("the name {name:?} does not make valid names for the {} Services", role.title))
            } else if role.restart.is_none() {
                Some(format!(
                    "the {}'s restartPolicy is not Always, OnFailure, Never or ExitCode",
                    role.title
                ))
            } else if !containers
                .into_iter()
                .flatten()
                .any(|container| container["name"] == self.main_container)
            {
                Some(format!("the {} has no container named {}", role.title, self.main_container))
            } else {
                None
            }
        };
        self.invalid.clone().or_else(|| self.roles.iter().find_map(of_role))
    }

    fn operator(&self) -> String {
        format!("{}-controller", self.owner.kind.to_lowercase())
    }

    pub fn selector(&self, role: &Role) -> String {
        format!(
            "{JOB_NAME}={},{OPERATOR_NAME}={},{REPLICA_TYPE}={}",
            self.owner.name,
            self.operator(),
            role.name
        )
    }

    fn labels(&self, role: &Role, index: u32) -> Value {
        json!({OPERATOR_NAME: self.operator(), JOB_NAME: self.owner.name, REPLICA_TYPE: role.name, REPLICA_INDEX: index.to_string()})
    }

    fn metadata(&self, name: &str) -> Value {
        json!({"name": name, "namespace": self.meta.namespace, "ownerReferences": [self.owner]})
    }

    /// How many pods one plan may hold, so that it takes a few megabytes whatever their size.
    pub fn pods_per_plan(&self) -> usize {
        const PLAN_BYTES: usize = 4 << 20;
        (PLAN_BYTES / self.roles.iter().map(|role| weight(&role.template)).max().unwrap_or(1)).max(1)
    }

    pub fn pod(&self, role: &Role, index: u32) -> Value {
        let mut metadata = self.metadata(&self.replica_name(role, index));
        for key in ["labels", "annotations", "finalizers"] {
            if let Some(own) = role.template["metadata"].get(key).filter(|own| !own.is_null()) {
                metadata[key] = own.clone();
            }
        }
        json_patch::merge(&mut metadata["labels"], &self.labels(role, index));
        if index == 0 && role.name == self.roles[0].name {
            metadata["labels"][JOB_ROLE] = "master".into();
        }
        let mut pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": role.template["spec"]});
        section(&mut pod, &["spec"]).insert("restartPolicy".into(), role.pod_restart_policy().into());
        let environment = (self.environment)(role, index);
        for container in list(&mut pod, &["spec"], "containers") {
            let variables = environment.iter().map(|(name, value)| json!({"name": name, "value": value}));
            list(container, &[], "env").extend(variables);
        }
        pod
    }

    pub fn service(&self, role: &Role, index: u32) -> Value {
        let containers = role.template["spec"]["containers"].as_array().into_iter().flatten();
        let main = containers.filter(|container| container["name"] == self.main_container);
        let mut listed = BTreeSet::new();
        let ports = main.filter_map(|container| container["ports"].as_array()).flatten().filter_map(|port| {
            let (number, protocol) =
                (port["containerPort"].as_u64()?, port["protocol"].as_str().unwrap_or("TCP"));
            // A Service with several ports must name them all.
            let name = port["name"]
                .as_str()
                .map_or_else(|| format!("{}-{number}", protocol.to_lowercase()), String::from);
            listed
                .insert((number, protocol))
                .then(|| json!({"name": name, "port": number, "protocol": protocol}))
        });
        let mut metadata = self.metadata(&self.replica_name(role, index));
        metadata["labels"] = self.labels(role, index);
        // An AppWrapper makes its job anew for each attempt, and the Services are the same in all.
        metadata["ownerReferences"] = json!([self.wrapper().unwrap_or(&self.owner)]);
        let spec =
            json!({"clusterIP": "None", "selector": metadata["labels"], "ports": ports.collect::<Vec<_>>()});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    }

    pub fn autoscaler(&self) -> Option<Value> {
        let (Autoscaling { min, max, metrics }, job) = (self.autoscaling.as_ref()?, &self.owner);
        let target = json!({"apiVersion": job.api_version, "kind": job.kind, "name": job.name});
        let mut metadata = self.metadata(&job.name);
        metadata["labels"] = json!({OPERATOR_NAME: self.operator(), JOB_NAME: job.name});
        Some(json!({
            "apiVersion": "autoscaling/v2",
            "kind": "HorizontalPodAutoscaler",
            "metadata": metadata,
            "spec": {"scaleTargetRef": target, "minReplicas": min, "maxReplicas": max, "metrics": metrics},
        }))
    }
}

/// About how many bytes a value takes. The least part of a map has room for eleven entries.
fn weight(value: &Value) -> usize {
    match value {
        Value::Object(fields) => {
            640 + fields.iter().map(|(key, field)| key.len() + weight(field)).sum::<usize>()
        }
        Value::Array(items) => 32 + items.iter().map(weight).sum::<usize>(),
        other => 64 + other.as_str().map_or(0, str::len),
    }
}
