//! The settings of MLBatch's `pytorchjob-generator` chart and muster's own, checked and with defaults filled in.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::fields::Fields;
use super::log_dir::{self, LogDir};
use super::placing::Placing;
use super::queueing::Queueing;
use super::scalars::{self, Size};
use crate::api::names;
use crate::model::Amount;

pub const TOPOLOGY_VARIABLE: &str = "NCCL_TOPO_FILE";
const PRIORITIES: [&str; 3] = ["default-priority", "low-priority", "high-priority"];
const SCHEDULERS: [&str; 3] = ["sakkara", "scheduler-plugins-scheduler", "default-scheduler"];
const PERIODS: [&str; 7] = [
    "admissionGracePeriodDuration",
    "warmupGracePeriodDuration",
    "failureGracePeriodDuration",
    "retryPausePeriodDuration",
    "forcefulDeletionGracePeriodDuration",
    "deletionOnFailureGracePeriodDuration",
    "successTTLDuration",
];

pub struct Settings {
    pub name: String,
    pub namespace: Option<String>,
    pub queue: Option<String>,
    pub priority: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// The AppWrapper's fault-tolerance annotations.
    pub policy: BTreeMap<String, String>,
    pub pods: u32,
    /// Makes it an elastic gang, of which `pods` is the most.
    pub fewest_pods: Option<u32>,
    pub queueing: Queueing,
    pub placing: Placing,
    pub image: String,
    pub pull_policy: String,
    pub pull_secrets: Vec<String>,
    pub needs: Needs,
    /// Entries of the container's `env` and `envFrom`, and of the pod's `initContainers`.
    pub env: Vec<Value>,
    pub env_from: Vec<Value>,
    pub init_containers: Vec<Value>,
    pub setup: Vec<String>,
    pub main_program: Option<String>,
    /// A program and its arguments, in place of `main_program`.
    pub words: Vec<String>,
    /// A folder on the submitter's machine.
    pub code_dir: Option<String>,
    pub log_dir: Option<LogDir>,
    pub volumes: Vec<Volume>,
    pub git: Option<GitAccess>,
    pub scratch: Option<Scratch>,
    pub shared_memory: bool,
    pub topology_file: Option<String>,
    pub nccl_variables: Option<String>,
    pub network: Option<String>,
    pub health_checks: Vec<String>,
    pub ignored_hosts: Vec<String>,
    pub scheduler: Option<String>,
    pub service_account: Option<String>,
    pub restart_policy: String,
    pub termination_grace: Option<u32>,
    /// With one, the pods meet the `restricted` standard.
    pub user: Option<u32>,
}

/// What each pod asks for.
pub struct Needs {
    pub cpus: Size,
    pub cpu_limit: Size,
    pub memory: Size,
    pub memory_limit: Size,
    pub gpus: u32,
    pub gpu_limit: u32,
    pub roce_resource: String,
    pub roce: u32,
    /// A request of 0, as the chart writes it, still gets a flavor and its nodes.
    pub omits_zeros: bool,
}

/// A volume and one place where it is mounted. Entries with the same name share the volume.
pub struct Volume {
    pub name: String,
    /// The pod's volume, without its name.
    pub source: Value,
    pub path: String,
    pub sub_path: Option<String>,
    pub read_only: bool,
}

impl Volume {
    pub fn new(name: &str, source: Value, path: &str) -> Self {
        Self { name: name.into(), source, path: path.into(), sub_path: None, read_only: false }
    }

    pub fn claim(name: &str, claim: &str, path: &str) -> Self {
        Self::new(name, json!({"persistentVolumeClaim": {"claimName": claim}}), path)
    }

    pub fn claim_name(&self) -> Option<&str> {
        self.source["persistentVolumeClaim"]["claimName"].as_str()
    }
}

pub struct GitAccess {
    pub secret: String,
    pub config_map: String,
    pub key_folder: String,
    pub hosts_folder: String,
    pub command: Option<String>,
}

pub struct Scratch {
    pub size: Size,
    pub path: String,
}

impl Settings {
    pub fn read(fields: &mut Fields) -> Self {
        let settings = Self {
            name: fields.required("jobName", scalars::job_name),
            namespace: fields.optional("namespace", scalars::short_name),
            queue: (fields.optional("queueName", scalars::label_value))
                .or_else(|| unless_blanked(fields, "queueName", "default-queue")),
            priority: priority(fields),
            labels: fields.mappings("customLabels", label).into_iter().collect(),
            policy: policy(fields),
            pods: fields.optional("numPods", scalars::count).unwrap_or(1),
            fewest_pods: fields.optional("minPods", scalars::count),
            queueing: Queueing::read(fields),
            placing: Placing::read(fields),
            image: fields.required("containerImage", scalars::word),
            pull_policy: fields
                .optional("imagePullPolicy", |v| scalars::one_of(v, &["IfNotPresent", "Always", "Never"]))
                .unwrap_or("IfNotPresent".into()),
            pull_secrets: fields.mappings("imagePullSecrets", |f| f.required("name", scalars::name)),
            needs: needs(fields),
            env: fields.mappings("environmentVariables", variable),
            env_from: fields.mappings("envFrom", variable_source),
            init_containers: fields.mappings("initContainers", init_container),
            setup: fields.scalars("setupCommands", scalars::text),
            main_program: fields.optional("mainProgram", scalars::text),
            words: fields.scalars("command", scalars::text),
            code_dir: fields.optional("codeDir", scalars::text),
            log_dir: fields.optional("logDir", log_dir::parse),
            volumes: fields.mappings("volumes", volume),
            git: fields.mapping("sshGitCloneConfig", git_access),
            scratch: fields.mapping("mountNVMe", scratch),
            shared_memory: !fields.optional("disableSharedMemory", scalars::flag).unwrap_or(false),
            topology_file: fields.optional("topologyFileConfigMap", scalars::name),
            nccl_variables: fields.optional("ncclGdrEnvConfigMap", scalars::name),
            network: fields.optional("multiNicNetworkName", scalars::text),
            health_checks: fields.scalars("autopilotHealthChecks", scalars::label_key),
            ignored_hosts: fields.scalars("hostIgnoreList", scalars::label_value),
            scheduler: fields.optional("schedulerName", |v| scalars::one_of(v, &SCHEDULERS)),
            service_account: fields.optional("serviceAccountName", scalars::name),
            restart_policy: fields
                .optional("restartPolicy", |v| scalars::one_of(v, &["Never", "Always", "OnFailure"]))
                .unwrap_or("Never".into()),
            termination_grace: fields.optional("terminationGracePeriodSeconds", scalars::count),
            user: fields.optional("runAsUser", scalars::count),
        };
        settings.check_together(fields);
        settings
    }

    fn check_together(&self, fields: &Fields) {
        if self.pods == 0 {
            fields.refuse("numPods", "must be at least 1");
        }
        if self.fewest_pods.is_some_and(|fewest| !(1..=self.pods).contains(&fewest)) {
            fields.refuse("minPods", format_args!("must be from 1 to numPods, which is {}", self.pods));
        }
        if self.main_program.is_some() && !self.words.is_empty() {
            fields.refuse("command", "cannot be given together with mainProgram");
        }
        if self.placing.gpu_type.is_some() && self.needs.gpus == 0 {
            fields.refuse("gpuType", "the job asks for no GPUs; add --gpus, or numGpusPerPod");
        }
        if self.user == Some(0) {
            fields.refuse("runAsUser", "must not be 0, which is root");
        }
        if self.pods == 1 && self.needs.roce > 0 {
            fields.refuse("numRoceGdr", "must be 0 when numPods is 1");
        }
        if self.topology_file.is_some() && self.env.iter().any(|entry| entry["name"] == TOPOLOGY_VARIABLE) {
            let why = format!("cannot set {TOPOLOGY_VARIABLE}, because topologyFileConfigMap does");
            fields.refuse("environmentVariables", why);
        }
        let mut seen = BTreeSet::new();
        for volume in self.volumes.iter().filter(|volume| !volume.name.is_empty()) {
            if !seen.insert(&volume.name) {
                fields.refuse("volumes", format_args!("two are named {}", volume.name));
            }
        }
    }
}

/// As in Helm, a key that is written with no value takes its default away.
fn unless_blanked(fields: &Fields, key: &str, default: &str) -> Option<String> {
    (!fields.mentions(key)).then(|| default.into())
}

/// The chart's `priority` takes three classes, and `priorityClassName` any.
fn priority(fields: &mut Fields) -> Option<String> {
    let of_chart = fields.optional("priority", |value| {
        scalars::one_of(value, &PRIORITIES).map_err(|why| format!("{why}; priorityClassName takes any class"))
    });
    let own = fields.optional("priorityClassName", scalars::name);
    own.or(of_chart).or_else(|| unless_blanked(fields, "priority", PRIORITIES[0]))
}

fn policy(fields: &mut Fields) -> BTreeMap<String, String> {
    let mut set: Vec<_> = PERIODS.map(|key| (key, fields.optional(key, scalars::period))).into();
    let retries = fields.optional("retryLimit", scalars::count);
    if let Some(retries @ 101..) = retries {
        fields.refuse("retryLimit", format_args!("{retries} is above 100"));
    }
    set.push(("retryLimit", retries.map(|retries| retries.to_string())));
    set.into_iter()
        .filter_map(|(key, value)| Some((format!("{}{key}", names::POLICY_PREFIX), value?)))
        .collect()
}

fn needs(fields: &mut Fields) -> Needs {
    let size = |text: &str, units| Size { text: text.into(), amount: Amount::from_units(units) };
    let cpus = fields.optional("numCpusPerPod", scalars::cpus).unwrap_or(size("1", 1));
    let memory = fields.optional("totalMemoryPerPod", scalars::bytes).unwrap_or(size("1Gi", 1 << 30));
    let gpus = fields.optional("numGpusPerPod", scalars::count).unwrap_or(0);
    // A limit of zero means no separate limit.
    let mut limit = |key, rule, request: &Size| {
        let limit = fields.optional(key, rule).filter(|limit: &Size| limit.amount > Amount::ZERO);
        limit.unwrap_or_else(|| request.clone())
    };
    Needs {
        cpu_limit: limit("limitCpusPerPod", scalars::cpus, &cpus),
        memory_limit: limit("limitMemoryPerPod", scalars::bytes, &memory),
        gpu_limit: fields.optional("limitGpusPerPod", scalars::count).filter(|n| *n > 0).unwrap_or(gpus),
        roce_resource: (fields.optional("roceGdrResName", scalars::label_key))
            .unwrap_or("nvidia.com/roce_gdr".into()),
        roce: fields.optional("numRoceGdr", scalars::count).unwrap_or(0),
        omits_zeros: fields.optional("omitZeroRequests", scalars::flag).unwrap_or(false),
        cpus,
        memory,
        gpus,
    }
}

fn label(fields: &mut Fields) -> (String, String) {
    (fields.required("key", scalars::label_key), fields.required("value", scalars::label_value))
}

fn variable(fields: &mut Fields) -> Value {
    let key_of = |f: &mut Fields| json!({"name": f.required("name", scalars::name), "key": f.required("key", scalars::word)});
    let name = fields.required("name", scalars::variable);
    let value = fields.raw("value").map(|value| fields.scalar("value", value, scalars::text));
    match (value, fields.mapping("secret", key_of), fields.mapping("configmap", key_of)) {
        (Some(value), None, None) => json!({"name": name, "value": value}),
        (None, Some(key), None) => json!({"name": name, "valueFrom": {"secretKeyRef": key}}),
        (None, None, Some(key)) => json!({"name": name, "valueFrom": {"configMapKeyRef": key}}),
        _ => {
            fields.refuse("value", format_args!("{name} needs exactly one of value, secret and configmap"));
            Value::Null
        }
    }
}

fn variable_source(fields: &mut Fields) -> Value {
    let reference = |f: &mut Fields| json!({"name": f.required("name", scalars::name), "optional": f.optional("optional", scalars::flag)});
    let (secret, config_map) =
        (fields.mapping("secretRef", reference), fields.mapping("configMapRef", reference));
    if secret.is_some() == config_map.is_some() {
        fields.refuse("secretRef", "give either this or configMapRef, with `name` indented under it");
    }
    json!({"secretRef": secret, "configMapRef": config_map, "prefix": fields.optional("prefix", scalars::variable)})
}

fn init_container(fields: &mut Fields) -> Value {
    let command = match fields.raw("command") {
        // The chart pastes a string into its YAML, so a list in quotes works there.
        Some(Value::String(text)) => match crate::yaml::as_typed(text).as_deref() {
            Ok([Value::Array(words)]) => {
                words.iter().filter_map(|word| fields.scalar("command", word, scalars::text)).collect()
            }
            _ => Vec::new(),
        },
        _ => fields.scalars("command", scalars::text),
    };
    if command.is_empty() {
        fields.refuse("command", "must be a list of words such as [sh, -c, \"ls -l\"]");
    }
    json!({
        "name": fields.required("name", scalars::short_name),
        "image": fields.required("image", scalars::word),
        "command": command,
    })
}

fn volume(fields: &mut Fields) -> Volume {
    Volume::claim(
        &fields.required("name", scalars::short_name),
        &fields.required("claimName", scalars::name),
        &fields.required("mountPath", scalars::path),
    )
}

fn git_access(fields: &mut Fields) -> GitAccess {
    GitAccess {
        secret: fields.required("secretName", scalars::name),
        config_map: fields.required("configMapName", scalars::name),
        key_folder: fields.optional("secretMountPath", scalars::path).unwrap_or("/tmp/.ssh/keys".into()),
        hosts_folder: fields
            .optional("configMapMountPath", scalars::path)
            .unwrap_or("/tmp/.ssh/hosts".into()),
        command: fields.optional("sshCmd", scalars::text),
    }
}

fn scratch(fields: &mut Fields) -> Scratch {
    Scratch {
        size: fields.required("storage", scalars::bytes),
        path: fields.optional("mountPath", scalars::path).unwrap_or("/workspace/scratch-nvme".into()),
    }
}
