//! What a PyTorchJob's pods get beyond their template. Counting them and making them both use this.

use serde_json::{Value, json};

use super::Outcome;
use super::template::{items, list};
use crate::api::config::Config;
use crate::api::names::INIT_CONTAINER;
use crate::api::pytorchjob::PyTorchJob;

pub const MASTER: &str = "Master";
pub const WORKER: &str = "Worker";
pub const CONTAINER: &str = "pytorch";

pub const JOB_NAME: &str = "training.kubeflow.org/job-name";
pub const REPLICA_TYPE: &str = "training.kubeflow.org/replica-type";

const PORT_NAME: &str = "pytorchjob-port";
const DEFAULT_PORT: u64 = 23456;

/// Gives the main container the rendezvous port if it has none, and returns that port.
pub fn ensure_port(template: &mut Value) -> u64 {
    let mut containers = list(template, &["spec"], "containers").iter_mut();
    let Some(main) = containers.find(|container| container["name"] == CONTAINER) else {
        return DEFAULT_PORT;
    };
    if let Some(own) = items(&main["ports"]).iter().find(|port| port["name"] == PORT_NAME) {
        return own["containerPort"].as_u64().unwrap_or(DEFAULT_PORT);
    }
    // On the host's network, the API server refuses a pod that lists a port twice.
    if !items(&main["ports"]).iter().any(|port| port["containerPort"] == DEFAULT_PORT) {
        list(main, &[], "ports").push(json!({"name": PORT_NAME, "containerPort": DEFAULT_PORT}));
    }
    DEFAULT_PORT
}

/// Adds the init container with which a worker waits until the master's name resolves.
pub fn wait_for_master(template: &mut Value, master: &str, config: &Config) {
    let Some(image) = &config.pytorch.init_container_image else { return };
    let security = security_context(&template["spec"]);
    let containers = list(template, &["spec"], "initContainers");
    if containers.iter().any(|own| own["name"] == INIT_CONTAINER) {
        return;
    }
    // The job's name is a DNS label, so it is safe in a script. The exit code of nslookup is no use:
    // in recent BusyBox it is 1 unless the name exists under every search domain.
    let script = format!(
        "left={}; until nslookup {master} | grep ^Name:; do left=$((left - 1)); [ $left -gt 0 ] || exit 1; sleep 2; done",
        config.pytorch.init_container_max_tries
    );
    containers.push(json!({
        "name": INIT_CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", script],
        "securityContext": security,
        "resources": {"requests": {"cpu": "50m", "memory": "10Mi"}, "limits": {"cpu": "100m", "memory": "20Mi"}},
    }));
}

/// Meets the `restricted` standard whenever the job's own containers do. It asks for no more than
/// they have, because a policy may refuse a user or a profile that the job did not choose.
fn security_context(pod: &Value) -> Value {
    /// `nobody`. The image's own user is root, whom a kubelet refuses under `runAsNonRoot`.
    const NOBODY: u32 = 65_534;
    let main = items(&pod["containers"]).iter().find(|container| container["name"] == CONTAINER);
    let mut context = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    for key in ["runAsNonRoot", "runAsUser", "seccompProfile"] {
        if let Some(own) = main.map(|main| &main["securityContext"][key]).filter(|own| !own.is_null()) {
            context[key] = own.clone();
        }
    }
    let effective = |key: &str| context.get(key).unwrap_or(&pod["securityContext"][key]);
    if effective("runAsNonRoot") == true && effective("runAsUser").is_null() {
        context["runAsUser"] = NOBODY.into();
    }
    context
}

/// Adds to a copy of a template what its pods will get, as far as scheduling reads it.
pub(super) fn anticipate(template: &mut Value, follows_a_master: bool, config: &Config) {
    ensure_port(template);
    if follows_a_master {
        wait_for_master(template, "", config);
    }
}

pub(super) fn outcome(job: &PyTorchJob) -> Option<Outcome> {
    let mut holding = job.status.as_ref()?.conditions.iter().filter(|condition| condition.status == "True");
    let end = holding.find(|condition| matches!(condition.type_.as_str(), "Succeeded" | "Failed"))?;
    Some(Outcome { succeeded: end.type_ == "Succeeded", message: end.message.clone().unwrap_or_default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_init_container_is_as_restricted_as_the_job_and_is_never_root_where_root_is_refused() {
        let context = |pod: Value, main: Value| {
            let main = json!({"name": CONTAINER, "securityContext": main});
            security_context(&json!({"securityContext": pod, "containers": [main]}))
        };
        let strict = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        let own = context(Value::Null, strict.clone());
        assert!(["runAsNonRoot", "seccompProfile"].iter().all(|key| own[key] == strict[key]));
        assert_eq!([&own["runAsUser"], &context(strict.clone(), Value::Null)["runAsUser"]], [65_534; 2]);
        assert!(context(json!({"runAsUser": 1000}), strict)["runAsUser"].is_null());
        let plain = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        assert_eq!(context(Value::Null, Value::Null), plain);
    }
}
