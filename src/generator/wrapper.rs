//! Builds the AppWrapper that the chart makes from the same settings.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::launch::quote;
use super::settings::{Settings, TOPOLOGY_VARIABLE, Volume};
use crate::api::names;
use crate::model::HOSTNAME;

const TOPOLOGY_FOLDER: &str = "/var/run/nvidia-topologyd";

/// `before` are components to create ahead of the PyTorchJob.
pub fn build(settings: &Settings, command: &[String], before: Option<Value>) -> Result<Value, String> {
    let template = pod_template(settings, command)?;
    let role = |replicas: u32| json!({"replicas": replicas, "restartPolicy": settings.restart_policy, "template": template});
    let (mut annotations, pods) = (settings.policy.clone(), settings.pods);
    annotations.extend(settings.fewest_pods.map(|_| (names::RESIZE.into(), "true".into())));
    let spec = match settings.fewest_pods {
        Some(fewest) => json!({
            "elasticPolicy": {"rdzvBackend": "c10d", "minReplicas": fewest, "maxReplicas": pods},
            "pytorchReplicaSpecs": {"Worker": role(pods)},
        }),
        None => {
            json!({"pytorchReplicaSpecs": {"Master": role(1), "Worker": (pods > 1).then(|| role(pods - 1))}})
        }
    };
    let job = json!({
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": settings.name, "labels": settings.labels},
        "spec": spec,
    });
    let owned = |(key, value): (&&str, &String)| (key.to_string(), value.clone());
    annotations.extend(settings.queueing.annotations.iter().map(owned));
    let mut labels = settings.labels.clone();
    labels.extend(settings.queueing.labels.iter().map(owned));
    labels.extend(settings.queue.clone().map(|queue| (names::QUEUE.into(), queue)));
    let components: Vec<_> =
        before.into_iter().chain([job]).map(|object| json!({"template": object})).collect();
    let mut wrapper = json!({
        "apiVersion": "workload.codeflare.dev/v1beta2",
        "kind": "AppWrapper",
        "metadata": {
            "name": settings.name,
            "namespace": settings.namespace,
            "labels": labels,
            "annotations": annotations,
        },
        "spec": {"components": components},
    });
    drop_unset(&mut wrapper);
    Ok(wrapper)
}

fn pod_template(settings: &Settings, command: &[String]) -> Result<Value, String> {
    let mut labels = settings.labels.clone();
    if !settings.health_checks.is_empty() {
        let checks = settings.health_checks.iter().cloned().chain(["autopilot".into()]);
        labels.extend(checks.map(|check| (check, String::new())));
    }
    let (volumes, mounts) = volumes(settings)?;
    let locks_memory = settings.needs.roce > 0 || settings.service_account.as_deref() == Some("gdr");
    let nccl = settings.nccl_variables.iter().map(|name| json!({"configMapRef": {"name": name}}));
    let container = json!({
        "name": "pytorch",
        "image": settings.image,
        "imagePullPolicy": settings.pull_policy,
        "securityContext": locks_memory.then(|| json!({"capabilities": {"add": ["IPC_LOCK"]}})),
        "envFrom": settings.env_from.iter().cloned().chain(nccl).collect::<Value>(),
        "env": environment(settings),
        "volumeMounts": mounts,
        "resources": resources(settings),
        "command": command,
    });
    let mut template = json!({
        "metadata": {"labels": labels, "annotations": {"k8s.v1.cni.cncf.io/networks": settings.network}},
        "spec": {
            "serviceAccountName": settings.service_account,
            "imagePullSecrets": settings.pull_secrets.iter().map(|name| json!({"name": name})).collect::<Value>(),
            "initContainers": settings.init_containers,
            "terminationGracePeriodSeconds": settings.termination_grace,
            "schedulerName": settings.scheduler,
            "priorityClassName": settings.priority,
            "affinity": affinity(settings),
            "volumes": volumes,
            "containers": [container],
        },
    });
    settings.placing.apply(&mut template, settings.pods > 1 && settings.fewest_pods.is_none());
    if let Some(user) = settings.user {
        restrict(&mut template["spec"], user);
    }
    Ok(template)
}

fn restrict(spec: &mut Value, user: u32) {
    spec["securityContext"] =
        json!({"runAsNonRoot": true, "runAsUser": user, "seccompProfile": {"type": "RuntimeDefault"}});
    for list in ["initContainers", "containers"] {
        for container in spec[list].as_array_mut().into_iter().flatten() {
            container["securityContext"]["allowPrivilegeEscalation"] = false.into();
            container["securityContext"]["capabilities"]["drop"] = json!(["ALL"]);
        }
    }
}

fn affinity(settings: &Settings) -> Value {
    let mut tests =
        vec![json!({"key": names::GPU_HEALTH, "operator": "NotIn", "values": ["ERR", "TESTING", "EVICT"]})];
    if !settings.ignored_hosts.is_empty() {
        tests.push(json!({"key": HOSTNAME, "operator": "NotIn", "values": settings.ignored_hosts}));
    }
    json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
        "nodeSelectorTerms": [{"matchExpressions": tests}],
    }}})
}

fn resources(settings: &Settings) -> Value {
    let needs = &settings.needs;
    let side = |cpus: &str, memory: &str, gpus: u32| {
        let cpus = cpus.parse::<u32>().map_or(json!(cpus), Value::from);
        let [gpus, roce] = [gpus, needs.roce].map(|count| (count > 0 || !needs.omits_zeros).then_some(count));
        json!({"cpu": cpus, "memory": memory, "nvidia.com/gpu": gpus, &needs.roce_resource: roce})
    };
    json!({
        "requests": side(&needs.cpus.text, &needs.memory.text, needs.gpus),
        "limits": side(&needs.cpu_limit.text, &needs.memory_limit.text, needs.gpu_limit),
    })
}

fn environment(settings: &Settings) -> Vec<Value> {
    let mut env = Vec::new();
    if settings.scheduler.as_deref() == Some("sakkara") {
        let rank = json!({"fieldRef": {"fieldPath": "metadata.labels['sakkara.member.rank']"}});
        env.push(json!({"name": "SAKKARA_RANK", "valueFrom": rank}));
    }
    if settings.topology_file.is_some() {
        env.push(
            json!({"name": TOPOLOGY_VARIABLE, "value": format!("{TOPOLOGY_FOLDER}/virtualTopology.xml")}),
        );
    }
    if let Some(scratch) = &settings.scratch {
        env.push(json!({"name": "NVME_MOUNT_PATH", "value": scratch.path}));
    }
    env.extend(settings.env.iter().cloned());
    if let Some(git) = &settings.git {
        // Git hands this variable to a shell, so the paths are quoted.
        let key = quote(&format!("{}/id_rsa", git.key_folder));
        let hosts = quote(&format!("UserKnownHostsFile={}/known_hosts", git.hosts_folder));
        let command = git.command.clone().unwrap_or(format!("ssh -i {key} -o {hosts} -vv"));
        env.push(json!({"name": "GIT_SSH_COMMAND", "value": command}));
    }
    env
}

/// The pod's volumes and the container's mounts.
fn volumes(settings: &Settings) -> Result<(Vec<Value>, Vec<Value>), String> {
    let (first, last) = (system_volumes(settings), access_volumes(settings));
    let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
    let (mut sources, mut paths) = (BTreeMap::new(), BTreeSet::new());
    for Volume { name, source, path, sub_path, read_only } in
        first.iter().chain(&settings.volumes).chain(&last)
    {
        if !paths.insert(path.trim_end_matches('/')) {
            return Err(format!("volumes: two volumes are mounted at {path}"));
        }
        match sources.insert(name, source) {
            Some(other) if other != source => return Err(format!("volumes: the name {name} is taken")),
            Some(_) => {}
            None => {
                let mut volume = source.clone();
                volume["name"] = json!(name);
                volumes.push(volume);
            }
        }
        let read_only = read_only.then_some(true);
        mounts.push(json!({"name": name, "mountPath": path, "subPath": sub_path, "readOnly": read_only}));
    }
    Ok((volumes, mounts))
}

fn system_volumes(settings: &Settings) -> Vec<Volume> {
    let topology = (settings.topology_file.iter())
        .map(|name| Volume::new("topology-volume", json!({"configMap": {"name": name}}), TOPOLOGY_FOLDER));
    let scratch = settings.scratch.iter().map(|scratch| {
        let claim = json!({
            "storageClassName": "odf-lvm-vg1",
            "volumeMode": "Filesystem",
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": scratch.size.text}},
        });
        let source = json!({"ephemeral": {"volumeClaimTemplate": {"spec": claim}}});
        Volume::new("ephemeral-odf-lvm-vg1", source, &scratch.path)
    });
    topology.chain(scratch).collect()
}

fn access_volumes(settings: &Settings) -> Vec<Volume> {
    let mut volumes = Vec::new();
    if let Some(git) = &settings.git {
        let key = json!({"secret": {"secretName": git.secret, "optional": false}});
        volumes.push(Volume {
            read_only: true,
            ..Volume::new("private-ssh-git-deploy-key", key, &git.key_folder)
        });
        let hosts = json!({"configMap": {"name": git.config_map}});
        volumes.push(Volume::new("github-known-hosts", hosts, &git.hosts_folder));
    }
    if settings.shared_memory {
        volumes.push(Volume::new("dshm", json!({"emptyDir": {"medium": "Memory"}}), "/dev/shm"));
    }
    volumes
}

/// Removes keys that hold nothing. An empty `emptyDir` means something, and stays.
fn drop_unset(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_unset),
        Value::Object(map) => map.retain(|key, value| {
            drop_unset(value);
            key == "emptyDir" || !(value.is_null() || *value == json!([]) || *value == json!({}))
        }),
        _ => {}
    }
}
